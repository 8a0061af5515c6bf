"""The former place of `arrays.array`, until its last importers have followed."""

from arraystore.formats.zarr.arrays.array import *  # noqa: F403
