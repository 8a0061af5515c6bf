"""HDF5 files: read in place, and written by `export`.

Importing this package imports h5py, so the rest of arraystore does so only when it meets HDF5.
"""
