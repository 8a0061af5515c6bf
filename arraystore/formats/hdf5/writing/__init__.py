"""Creating HDF5 objects, with the types, chunks and filters that they had."""
