"""What a source's keys do to a captioned image: triggers, tags, flips, crops and loss masks."""
