"""Byte-to-byte codecs that release the GIL, and chains of them."""

from arraystore.engines.codecs.base import LARGEST_RAGGED_CHUNK as LARGEST_RAGGED_CHUNK
from arraystore.engines.codecs.base import Codec as Codec
from arraystore.engines.codecs.chain import Chain as Chain
from arraystore.engines.codecs.chain import Skipping as Skipping
from arraystore.engines.codecs.checksums import Crc32c as Crc32c
from arraystore.engines.codecs.checksums import Fletcher32 as Fletcher32
from arraystore.engines.codecs.compression import Blosc as Blosc
from arraystore.engines.codecs.compression import Deflate as Deflate
from arraystore.engines.codecs.compression import Shuffle as Shuffle
from arraystore.engines.codecs.zstd import Zstd as Zstd
