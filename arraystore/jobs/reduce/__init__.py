"""`reduce`, and the statistics of an array."""
