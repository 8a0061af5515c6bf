"""What lies behind an open file: libhdf5's handle, pending changes, and turns between processes."""
