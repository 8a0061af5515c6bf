"""A `.npy` file, as NumPy reads it."""

import numpy as np

from arraystore.errors import DamagedError
from arraystore.formats.npy import LARGEST_HEADER, NpyArray
from arraystore.indexing.selection import Box
from arraystore.jobs.verify.readers.base import Reader


class NpyReader(Reader[NpyArray]):
    def check(self) -> None:
        self.node.stored_bytes()  # This raises if the file was replaced or cut short.

    def _read(self, box: Box) -> np.ndarray:
        try:
            mapped = np.load(self.node.location.local_path(), "r", max_header_size=LARGEST_HEADER)
        except (OSError, ValueError, EOFError) as error:
            raise DamagedError(f"NumPy cannot read {self.label}: {error}") from None
        # Our node presents a file in Fortran order with its axes reversed, under a view.
        mapped = mapped.T if self.node.header.fortran else mapped
        if (mapped.shape, mapped.dtype) != (self.shape, self.dtype):
            raise DamagedError(f"NumPy reads {self.label} as {mapped.dtype} {mapped.shape}")
        return np.array(mapped[(*box, ...)], order="C")
