"""Seeded permutations that are evaluated position by position, in constant time and little memory.

They use no random number generator of NumPy's, whose streams may change between its releases:
a split or a checkpoint has to mean the same for ever.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np

_ROUNDS = 6
_LARGEST_LISTED = 4096


def _noise(numbers: np.ndarray, *key: object) -> np.ndarray:
    """Pseudo-random 64-bit numbers: these members of the SplitMix64 sequence from a hash of the key."""
    start = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
    x = (numbers + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def uniform(numbers: np.ndarray, *key: int | str) -> np.ndarray:
    """A float in [0, 1) for each number, which depends on that number and the key alone."""
    return (_noise(numbers, *key) >> 12) * 2.0**-52


class Permutation:
    """A shuffle of `range(count)`. Large ones are a Feistel network over a near-square grid."""

    def __init__(self, count: int, *key: int | str) -> None:
        self._count = count
        if count <= _LARGEST_LISTED:
            self._listed = np.argsort(_noise(np.arange(count), *key), kind="stable")
            return
        self._side = side = math.isqrt(count - 1) + 1
        shifts = _noise(np.arange(_ROUNDS * side), *key) % np.uint64(side)
        self._shifts = shifts.astype(np.int32).reshape(_ROUNDS, side)
        self._wrapped = np.tile(np.arange(side, dtype=np.int32), 2)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if self._count <= _LARGEST_LISTED:
            return self._listed[positions]
        return self._walked(self._scrambled, positions)

    def inverse(self, numbers: np.ndarray) -> np.ndarray:
        """The position of each number."""
        if self._count <= _LARGEST_LISTED:
            return self._listed.argsort()[numbers]
        return self._walked(self._unscrambled, numbers)

    def _walked(self, step: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
        found = step(start)
        # The grid is a little larger than `count`. Going round again always leads back inside.
        while len(outside := np.flatnonzero(found >= self._count)):
            found[outside] = step(found[outside])
        return found

    def _scrambled(self, positions: np.ndarray) -> np.ndarray:
        left = positions // self._side
        right = positions - left * self._side
        for shift in self._shifts:
            left, right = right, self._wrapped.take(left + shift.take(right))
        return left.astype(np.intp) * self._side + right

    def _unscrambled(self, numbers: np.ndarray) -> np.ndarray:
        left = numbers // self._side
        right = numbers - left * self._side
        for shift in self._side - self._shifts[::-1]:
            left, right = self._wrapped.take(right + shift.take(left)), left
        return left.astype(np.intp) * self._side + right
