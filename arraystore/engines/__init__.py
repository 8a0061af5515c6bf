"""What moves elements for every format: two engines, codecs and threads."""
