"""A bounded cache of decoded chunks, so that a loop of small reads decodes each chunk once.

An array keeps two things: a band of consecutive whole rows, which runs ahead of a loop, and single
chunks that were read in part. Results are always copies.

Nothing stale is served. The files that hold some elements are opened before those are decoded, and
are kept with them. Every later use first asks each file whether it `is_current`: that is true only
if its times and size are unchanged, and were already so old that any write had to move them. A
write through a mapping may move no time, so a source never lets unfiltered bytes be copied here.

Entries are never changed once they are made, so threads share them without a lock, and so does a
forked child.
"""

from arraystore.engines.decoded.chunks import DecodedChunks
from arraystore.engines.decoded.source import bypassed

__all__ = ["DecodedChunks", "bypassed"]
