"""`transform`."""
