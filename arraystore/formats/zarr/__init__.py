"""Zarr hierarchies: our own stores in both layouts, and those that others wrote."""
