"""Where samples lie: tar shards, tables and folders, each behind `reader.ShardReader`."""
