"""A Zarr array, as zarr-python reads it, with the types that Zarr lacks restored from their bytes."""

import asyncio
import base64
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from arraystore.caching import cached_property
from arraystore.errors import ArrayStoreError, DamagedError
from arraystore.forking import imported_blosc
from arraystore.formats.zarr.arrays.array import ZarrArray
from arraystore.formats.zarr.documents import Json, private
from arraystore.indexing.selection import Box, Selection, Shape
from arraystore.jobs.verify.readers import vlen
from arraystore.jobs.verify.readers.base import Reader
from arraystore.jobs.verify.readers.zarr_files import ZarrFiles
from arraystore.model import elements


class _InlineLoop(asyncio.SelectorEventLoop):
    """Runs at once what zarr-python would hand to a thread, which costs more than a small chunk."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        future.set_result(func(*args))
        return future


def _opened(store: Any, document: Json) -> Any:
    import zarr

    imported_blosc()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of types and codecs outside the core.
        return zarr.Array.from_dict(zarr.storage.StorePath(store), document)


def _as_array(found: object, dtype: np.dtype) -> np.ndarray:
    """zarr-python gives a scalar without its exact type."""
    return found if isinstance(found, np.ndarray) else np.array(found, dtype)


def _get(array: Any, box: Box) -> np.ndarray:
    import zarr

    if getattr(array.store, "is_remote", False):  # Its requests need threads to run side by side.
        return _as_array(array[box], array.dtype)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A thread can run only one loop, and in a notebook it has one already.
        return _as_array(array[box], array.dtype)
    # Batches save a third of the time on small chunks. The setting is global, so only one thread
    # may change it and put it back.
    alone = threading.current_thread() is threading.main_thread()
    settings = {"codec_pipeline.batch_size": 256} if alone else {}
    with zarr.config.set(settings), asyncio.Runner(loop_factory=_InlineLoop) as runner:
        found: list[Any] = []

        async def read() -> None:  # Returning the block would have asyncio build its repr.
            found.append(await array.async_array.getitem(box))

        runner.run(read())
    return _as_array(found[0], array.dtype)


class ZarrReader(Reader[ZarrArray]):
    def __init__(self, node: ZarrArray) -> None:
        self._document = node.document.current()
        super().__init__(node)  # The node refuses metadata that names a codec which unpickles.
        own = private(self._document) if self._document["zarr_format"] == 3 else {}
        self._own: Json = own if "id" in own else {}

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ("_array", "_files", "_store")}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with self.node.document.unreplaced():
            try:
                yield
            except ArrayStoreError:
                raise
            except Exception as error:  # Each codec has errors of its own.
                raise DamagedError(f"zarr-python cannot read {self.label}: {error!r}") from None

    def _open(self, **changes: object) -> Any:
        document = self._document | changes
        if document["zarr_format"] == 2:
            del document["node_type"]
        return _opened(self._store, document)

    @cached_property
    def _store(self) -> Any:
        return self.node.location.zarr_store(self.node.document.store.boundary)

    @cached_property
    def _array(self) -> Any:
        return self._open()

    @cached_property
    def _files(self) -> ZarrFiles | None:
        try:
            return ZarrFiles(self.node.location, self._array, self._document, self._own)
        except NotImplementedError:  # Its chunks differ in size, so it is not ours.
            return None

    @property
    def _has_byte_axis(self) -> bool:
        return bool(self._own and self._array.ndim > len(self.shape))

    def check(self) -> None:
        super().check()
        with self._reporting():
            if self._array.shape != self.shape + (self.dtype.itemsize,) * self._has_byte_axis:
                raise ValueError(f"it finds the shape {self._array.shape}, not {self.shape}")

    def stored(self) -> tuple[Shape, np.ndarray] | None:
        if not (rank := len(self.shape)) or 0 in self.shape:
            return None
        with self._reporting():
            found = self._files.stored() if self._files else None
        return found and (found[0][:rank], found[1][:, :rank])

    def _read(self, box: Box) -> np.ndarray:
        with self._reporting():
            if self._files:
                self._files.check(box, self.node.document.store.fill_missing)
            found = self._stored_form(self._get(box), Selection.of_box(box).shape)
            if "fill" in self._own:
                found = self._with_exact_fill(found, box)
            if not self.dtype.hasobject:
                return found
            return vlen.decoded(found.ravel().tolist(), self.dtype).reshape(found.shape)

    def _get(self, box: Box) -> np.ndarray:
        """zarr-python drops the trailing NULs of a scalar, so it is shown as an array of one."""
        array = self._array
        if array.ndim or not self.dtype.hasobject or array.metadata.zarr_format != 3:
            return _get(array, box)
        from zarr.buffer import default_buffer_prototype
        from zarr.storage import MemoryStore

        grid = {"name": "regular", "configuration": {"chunk_shape": [1]}}
        changes = {"shape": [1], "chunk_grid": grid, "dimension_names": None}
        chunk, files = self.node.location / array.metadata.encode_chunk_key(()), {}
        if chunk.exists():
            with chunk.stream() as stream:
                buffer = default_buffer_prototype().buffer.from_bytes(stream.read())
            files[array.metadata.encode_chunk_key((0,))] = buffer
        twin = _opened(MemoryStore(files), self._document | changes)
        return _get(twin, (slice(0, 1),))

    def _stored_form(self, found: np.ndarray, shape: Shape) -> np.ndarray:
        """What zarr-python gave as elements of our type, or as `bytes` if they vary in length."""
        if self._has_byte_axis:
            return np.ascontiguousarray(found).view(self.dtype).reshape(shape)
        if not self.dtype.hasobject:
            return found.astype(self.dtype, casting="equiv", copy=False)
        flat = found.ravel().tolist()
        return elements.objects([v.encode() if isinstance(v, str) else v for v in flat], shape)

    def _with_exact_fill(self, found: np.ndarray, box: Box) -> np.ndarray:
        """Put the recorded fill value into the holes, where Zarr's `fill_value` cannot spell it.

        The holes are the elements that change when zarr-python is given another `fill_value`.
        """
        exact, declared = base64.b64decode(self._own["fill"]), self._array.fill_value
        if self.dtype.hasobject:
            fill, other = np.array(exact, object), ""
            spelled = declared.encode() if isinstance(declared, str) else bytes(declared)
        else:
            fill, other = np.frombuffer(exact, self.dtype).reshape(()), self._other_fill()
            repeated = np.full(self._array.shape[len(self.shape) :], declared, self._array.dtype)
            spelled = self._stored_form(repeated, ()).tobytes()
        if spelled == exact:
            return found
        again = self._stored_form(_get(self._open(fill_value=other), box), found.shape)
        found = found.copy()
        if self.dtype.hasobject:
            found[(found == np.array(spelled, object)) & (again == np.array(b"", object))] = fill
        else:
            found[elements.differing(found, again)] = fill
        return found

    def _other_fill(self) -> Any:
        """Only an axis of bytes and a NaN with a payload come here, and neither means zero."""
        if self._has_byte_axis:
            return int(not self._array.fill_value)
        return [0, 0] if self.dtype.kind == "c" else 0
