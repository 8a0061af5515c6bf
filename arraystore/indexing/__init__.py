"""NumPy indices turned into plans for reading and writing. Nothing here does I/O."""
