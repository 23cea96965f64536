"""What a family's exporter builds on: the output folder, and other tools' tensor names."""
