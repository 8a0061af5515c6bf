"""Zarr arrays: what their metadata says, and the memmap and sharded layouts of their files."""
