"""Choose an array's codec by compressing a sample of it.

The sample is only a guess at the whole. That is safe, since every candidate keeps every bit: a wrong
guess costs space and nothing else. The choice depends on the values and the chunks alone, not on the
clock, the workers or the budget, so a job that is run again makes the same one.
"""

import math
from collections.abc import Iterator

import numpy as np

from arraystore.engines import decoded
from arraystore.engines.codecs import Codec
from arraystore.formats.chunking import codec_for
from arraystore.indexing import blocks
from arraystore.indexing.selection import Box, Shape, chunk_box, grid_shape, run_shape, whole_box
from arraystore.model.nodes import ArrayNode
from arraystore.storage.file import as_bytes
from arraystore.units import KIB, MIB
from arraystore.virtual.derived import Derived
from arraystore.virtual.memory import MemoryArray, StreamedArray, is_dask

# From the quickest to the slowest. Small chunks are decoded in batches, which bit shuffling is not.
_FOR_SMALL_CHUNKS = ("zstd:1", "blosc-zstd:1", "blosc-zstd:5")
_FOR_LARGE_CHUNKS = ("zstd:1", "blosc-zstd:1", "blosc-zstd-bitshuffle:1", "blosc-zstd:5")
_LARGE_CHUNK = 32 * KIB
_TOLERANCE = 1.08  # A quicker codec wins unless its output is this much larger than the smallest.
_MOST_PLACES = 8
_LEAST_AT_A_PLACE, _MOST_AT_A_PLACE = 32 * KIB, 256 * KIB
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and follow no period that data may have.


def chosen_codec(node: ArrayNode, chunks: Shape) -> Codec | None:
    """The best codec for storing `node` in these chunks, or None if no sample can tell."""
    if isinstance(node, StreamedArray):
        return None if node.first_rows is None else chosen_codec(node.first_rows, chunks)
    itemsize = node.dtype.itemsize
    # Single bytes have nothing to shuffle, and one block of the disk cannot become less.
    if node.dtype.hasobject or not 1 < itemsize < 256 or node.nbytes <= 4 * KIB or _is_lazy(node):
        return None
    size = min(math.prod(chunks) * itemsize, _MOST_AT_A_PLACE // itemsize * itemsize)
    with decoded.bypassed():  # The job's memory budget has no room for cached chunks.
        sample = [as_bytes(node.read_box(box)) for box in _sample_boxes(node, chunks)]
    pieces = [run[at : at + size] for run in sample for at in range(0, len(run), size)]
    names = _FOR_SMALL_CHUNKS if size < _LARGE_CHUNK else _FOR_LARGE_CHUNKS
    codecs = filter(None, (codec_for(name, itemsize) for name in names))
    sizes = {codec: sum(len(codec.encode(piece)) for piece in pieces) for codec in codecs}
    return next(c for c, found in sizes.items() if found <= _TOLERANCE * min(sizes.values()))


def _is_lazy(node: ArrayNode) -> bool:
    """Whether reading a little of it may run a whole Dask graph."""
    if isinstance(node, Derived):
        return any(map(_is_lazy, node.bases))
    return isinstance(node, MemoryArray) and is_dask(node.data)


def _sample_boxes(node: ArrayNode, chunks: Shape) -> Iterator[Box]:
    """Runs of chunks from all over the array, as many as are cheap to decode from the source."""
    shape, itemsize, stored = node.shape, node.dtype.itemsize, node.stored()
    chunks = blocks.clipped(chunks, shape)
    height = chunks[0] * max(1, _LEAST_AT_A_PLACE // (math.prod(chunks) * itemsize))
    box = run_shape(blocks.clipped((height, *chunks[1:]), shape), itemsize, _MOST_AT_A_PLACE)
    if stored is None and node.nbytes <= _MOST_AT_A_PLACE and chunks[1:] == shape[1:]:
        yield whole_box(shape)
        return
    # The least that the source reads at once is a chunk, or else a page.
    unit = blocks.clipped(node.chunks or run_shape(shape, itemsize, 4 * KIB), shape)
    allowed = min(64 * MIB, max(node.nbytes // 32, min(4 * MIB, node.nbytes // 4)))

    def cover(box: Shape) -> Shape:
        return tuple(n * u for n, u in zip(grid_shape(box, unit), unit, strict=True))

    while math.prod(cover(box)) * itemsize > allowed and box[0] > unit[0]:
        box = (max(unit[0], box[0] // 2), *box[1:])
    if math.prod(cover(box)) * itemsize > allowed:  # The two grids cross, so keep to one chunk.
        box = run_shape(unit, itemsize, _MOST_AT_A_PLACE)
    # What was never written would make every codec look alike.
    cell = stored[0] if stored else cover(box)
    grid = (len(stored[1]),) if stored else grid_shape(shape, cell)
    affordable = max(1, allowed // (math.prod(cover(box)) * itemsize))
    count = min(_MOST_PLACES, affordable, math.prod(grid))
    for step in range(count):
        # One place in each of `count` equal parts.
        number = int((step + (0.5 + step * _GOLDEN) % 1) / count * math.prod(grid))
        place = stored[1][number] if stored else np.unravel_index(number, grid)
        around = chunk_box(tuple(map(int, place)), cell, shape)
        yield tuple(
            slice(part.start, min(part.stop, part.start + n), 1)
            for part, n in zip(around, box, strict=True)
        )
