"""A function for worker processes, apart from the peers so that they need not import those."""

import numpy as np


def busy(block):
    """Holds the GIL, as a loop in Python does."""
    return np.array([sum(i * value % 7 for i in range(400)) for value in block.tolist()])
