"""Reading HDF5 datasets: their metadata, chunk tables, virtual mappings and external storage."""
