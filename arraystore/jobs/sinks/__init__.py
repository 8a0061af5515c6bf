"""Where a job's output goes: a store, a `.npy` file or an HDF5 file."""
