"""Datasets, the order of their samples, and a loader. None of it needs PyTorch."""
