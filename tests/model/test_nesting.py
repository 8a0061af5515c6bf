"""Which levels of a nested value are axes, and which belong to its ragged elements."""

import numpy as np

from arraystore.model import elements


def test_depth_is_judged_by_every_item_and_not_by_the_first_ones():
    rows = elements.objects([[]] * 100 + [[[1, 2]]], (101,))
    dtype = np.dtype(object, metadata={"vlen": np.dtype(("i4", (2,)))})
    found = elements.as_array([rows], dtype)
    assert found.shape == (1, 101)
    assert found[0, 100] == [[1, 2]]
