"""How a loader orders, shares out and prefetches the batches of an epoch."""
