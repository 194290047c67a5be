"""Many fits on parts of one table: groups and moving windows."""
