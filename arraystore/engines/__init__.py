"""What moves bytes for every format: two engines, codecs, open files, locks and threads."""
