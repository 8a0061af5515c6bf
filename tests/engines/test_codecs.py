"""Each codec that we run ourselves, against another implementation."""

import gzip
import zlib

import numcodecs
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from arraystore.engines.chunks import frame, item_at
from arraystore.engines.codecs import Blosc, Chain, Crc32c, Deflate, Fletcher32, Shuffle, Zstd

CHAINS = [
    [Zstd()],
    [Deflate()],
    [Deflate(6, "gzip")],
    [Blosc(), Crc32c()],
    [Fletcher32(), Shuffle(4), Deflate()],
]


@given(st.binary(min_size=1, max_size=3000))
@example(b"\xff" * 200_001)
@example(bytes(10))
def test_fletcher32_matches_numcodecs(data):
    assert Fletcher32().encode(data) == bytes(numcodecs.Fletcher32().encode(data))


@given(st.integers(1, 20), st.integers(1, 50))
def test_shuffle_matches_numcodecs(itemsize, count):
    data = np.random.default_rng(count).bytes(itemsize * count)
    shuffled = bytes(Shuffle(itemsize).encode(data))
    assert shuffled == bytes(numcodecs.Shuffle(itemsize).encode(data))
    assert bytes(Shuffle(itemsize).decode(shuffled, len(data), None)) == data


def test_other_libraries_decode_what_we_encode():
    data = bytes(range(256)) * 9
    assert zlib.decompress(Deflate().encode(data)) == data
    assert gzip.decompress(Deflate(4, "gzip").encode(data)) == data
    assert numcodecs.Zstd().decode(Zstd().encode(data)) == data
    frames = Chain([Zstd()]).encode_rows(np.frombuffer(data, "u1").reshape(9, 256))
    assert [numcodecs.Zstd().decode(bytes(frame)) for frame in frames] == [bytes(range(256))] * 9
    assert all(bytes(frame)[4] & 4 for frame in frames)  # the flag for a checksum


@pytest.mark.parametrize("steps", CHAINS, ids=str)
@pytest.mark.parametrize("fault", ["short", "long", "flipped", "cut"])
def test_one_bad_chunk_among_many_is_an_error(steps, fault):
    chain, data = Chain(steps), np.random.default_rng(0).bytes(400)
    good = bytes(chain.encode(data))
    bad = {
        "short": bytes(chain.encode(data[:396])),
        "long": bytes(chain.encode(data + data)),
        "flipped": good[:100] + bytes([good[100] ^ 1]) + good[101:],
        "cut": good[:-5],
    }[fault]
    out = np.empty((3, 400), "u1")
    chain.decode_into([good] * 3, out)
    assert out.tobytes() == data * 3
    with pytest.raises(ValueError):
        chain.decode_into([good, bad, good], out)


@pytest.mark.parametrize("checksum", [True, False])
def test_large_zstd_frame_decodes_whole_or_not_at_all(checksum):
    rng, size = np.random.default_rng(0), 150_000
    # Stored, repeated and compressed blocks.
    data = rng.bytes(size) + bytes(2 * size) + rng.integers(0, 9, size, "u1").tobytes()
    stored, chain = bytes(Zstd(1, checksum).encode(data)), Chain([Zstd()])
    damaged = [stored[:-cut] for cut in (1, 2, 3, 4, 5, 1000)] + [stored + b"\0", stored + stored]
    # Byte 5 only declares the size of the window, and a larger one decodes the same.
    for at in [4, *range(6, 16), *rng.integers(0, len(stored), 40), -1] if checksum else ():
        changed = bytearray(stored)
        changed[at] ^= 4
        damaged.append(bytes(changed))
    out = np.empty(len(data), "u1")
    for bad in damaged:
        with pytest.raises(ValueError):
            chain.decode(bad, len(data), out)
        assert chain.decode(memoryview(stored), len(data), out).tobytes() == data
    skippable = b"\x50\x2a\x4d\x18\1\0\0\0?"
    assert chain.decode(stored + skippable, len(data)).tobytes() == data


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=9))
def test_one_framed_item_is_found_or_the_chunk_is_refused(items):
    data, count = frame(items), len(items)
    assert [item_at(data, count, place) for place in range(count)] == items
    for damaged, expected in ((data[:-1], count), (data, count + 1), (b"", count)):
        with pytest.raises(ValueError):
            item_at(damaged, expected, count - 1)
