"""`convert` and `export`."""
