"""Where samples lie: tar shards, tables and folders, each behind `samples.Reader`."""
