"""`update=True`: add or replace members of an HDF5 file or a store, and leave the rest as it is."""
