"""AnnData and sparse matrices as sources, and the rules by which they join."""
