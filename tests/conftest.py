import os

import pytest
from hypothesis import HealthCheck, settings

from arraystore.engines.chunks import ChunkCoder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("ARRAYSTORE_EXAMPLES", "40")),
)
settings.load_profile("seeded")


@pytest.fixture(params=["memmap", "zarr"])
def layout(request):
    """Each of the two values of `format`."""
    return request.param


@pytest.fixture
def decoded(monkeypatch):
    """A list that gets the number of bytes of each decoding."""
    sizes, decode = [], ChunkCoder.decode

    def counting(self, stored, out):
        sizes.append(out.nbytes)
        decode(self, stored, out)

    monkeypatch.setattr(ChunkCoder, "decode", counting)
    return sizes
