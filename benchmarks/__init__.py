"""arraystore beside its peers and the physical limits. Run with `make bench`."""
