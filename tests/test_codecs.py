"""Each codec that we run ourselves, against another implementation."""

import gzip
import zlib

import numcodecs
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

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
