"""What a survey or a join does only for objects that are in HDF5, or came from it."""
