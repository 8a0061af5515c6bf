"""The metadata file of one array or group: read with suspicion, kept current, replaced atomically.

A `Document` also guards against replacement. It remembers the random id of the node that it was
opened on, and whoever opens another file of the node calls `confirm` afterwards. If the id is
still the same, that file belongs to the same node.
"""

import base64
import copy
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from arraystore.errors import (
    DamagedError,
    NoSuchFileError,
    StaleError,
    UnsupportedError,
    interpreting,
    naming,
)
from arraystore.storage import files, locks, system
from arraystore.storage.cache import Cache
from arraystore.storage.files import Buffer, File
from arraystore.units import GIB, MIB, show_size

FORMAT_VERSION = 1
ARRAY_FIELD, GROUP_ATTRIBUTE = "arraystore", "_nc_arraystore"
_EXTENSION = {"name": "arraystore", "must_understand": False, "version": FORMAT_VERSION}
METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
LARGEST_DOCUMENT = 64 * MIB
MOST_CONTAINERS = 2_000_000  # lists and objects in one document, at about 100 bytes of memory each
LARGEST_INLINE = MIB // 4
LARGEST_SIDE_FILE = GIB

Json = dict[str, Any]


class Store(NamedTuple):
    """Where a hierarchy lies and how it was opened."""

    root: str
    writable: bool = False
    use_map: bool = True
    fill_missing: bool = False


def metadata_file(directory: str) -> str | None:
    paths = (f"{directory}/{name}" for name in METADATA_FILES)
    return next((path for path in paths if os.path.lexists(path)), None)


def new_private() -> Json:
    return {**_EXTENSION, "id": os.urandom(8).hex()}


def _holder(document: Json) -> tuple[Json, str]:
    if document.get("node_type") == "array":
        return document, ARRAY_FIELD
    return document.setdefault("attributes", {}), GROUP_ATTRIBUTE


def private(document: Json) -> Json:
    """Our own field of a document; empty if someone else wrote it."""
    holder, key = _holder(document)
    return holder.get(key, {})


def ensure_private(document: Json) -> Json:
    holder, key = _holder(document)
    return holder.setdefault(key, dict(_EXTENSION))


def _too_large(path: str, size: int) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is too large, at {show_size(size)}: the metadata of one array or group is limited "
        f"to {show_size(LARGEST_DOCUMENT)} and {MOST_CONTAINERS} JSON lists and objects"
    )


def _checked(raw: bytes, path: str) -> bytes:
    if len(raw) > LARGEST_DOCUMENT or raw.count(b"[") + raw.count(b"{") > MOST_CONTAINERS:
        raise _too_large(path, len(raw))
    return raw


def read_raw(file: File) -> bytes:
    if file.status.st_size > LARGEST_DOCUMENT:
        raise _too_large(file.path, file.status.st_size)
    return file.read(0, file.status.st_size)


def parse(raw: bytes, path: str) -> Json:
    with interpreting(path):
        document = json.loads(_checked(raw, path))
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
    return document


def serialise(document: Json, path: str) -> bytes:
    return _checked(json.dumps(document, separators=(",", ":")).encode() + b"\n", path)


class Document:
    """One node's metadata."""

    def __init__(self, store: Store, directory: str) -> None:
        path = metadata_file(directory)
        if path is None:
            raise DamagedError(f"{directory} has no zarr.json, so it is not a Zarr array or group")
        self.store, self.directory, self.path = store, directory, path
        self._open = Cache()
        self._loaded: tuple[bytes, Json] = (b"", {})
        self.token: Any = None
        self._load()

    def __getstate__(self) -> Json:
        return {**vars(self), "_loaded": (b"", {})}

    def current(self) -> Json:
        """The metadata as it is now: the same object for as long as it has not changed."""
        held = self._open.get(0)
        return self._load() if held is None or held[0].changed() else held[1]

    def confirm(self) -> Json:
        """Like `current`, but also notices at once that the directory was swapped for another."""
        held = self._open.get(0)
        same = held is not None and held[0].still_named() and not held[0].changed()
        return held[1] if held is not None and same else self._load()

    @contextmanager
    def unreplaced(self) -> Iterator[None]:
        """Confirm after the block, also if it fails: a replacement can look like damage or loss."""
        try:
            yield
        except Exception:
            self.confirm()
            raise
        self.confirm()

    def _stale(self) -> StaleError:
        return StaleError(
            f"{self.directory} was replaced, moved or removed after it was opened; open it again"
        )

    def _load(self) -> Json:
        self._open.pop(0, None)
        try:
            file = File(self.path, within=self.store.root)
        except NoSuchFileError:
            if self.token is None:
                raise
            raise self._stale() from None
        raw = read_raw(file)
        known, document = self._loaded
        if raw != known or not document:
            document = self._interpret(parse(raw, self.path))
        with naming(self.directory):
            token = private(document).get("id") or os.stat(self.directory).st_ino
        if self.token not in (None, token):
            raise self._stale()
        self.token, self._loaded = token, (raw, document)
        self._open.keep(0, (file, document))
        return document

    def _interpret(self, document: Json) -> Json:
        with interpreting(self.path):
            if not self.path.endswith("zarr.json"):
                document["node_type"] = "array" if self.path.endswith(".zarray") else "group"
            expected = 3 if self.path.endswith("zarr.json") else 2
            if document["zarr_format"] != expected or document["node_type"] not in (
                "array",
                "group",
            ):
                raise ValueError(f"it does not describe a Zarr v{expected} array or group")
            document["attributes"] = dict(document.get("attributes") or {})
            own = private(document)
            if not isinstance(own, dict) or (own and type(own["version"]) is not int):
                raise ValueError("arraystore's own field is malformed")
        if own and own["version"] > FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.path} has format version {own['version']}, and this arraystore reads up to "
                f"version {FORMAT_VERSION}; upgrade arraystore"
            )
        return document

    @contextmanager
    def locked(self) -> Iterator[Json]:
        """Exclude other changes to the metadata, and give it as it then is.

        A group locks its `zarr.json` itself, because zarr-python warns about any other file in a
        group. That lock ends when the file is replaced, so a holder saves once, last.
        """
        document = self.confirm()
        if document["zarr_format"] == 2:
            raise UnsupportedError(
                f"{self.directory} is in Zarr v2, where only elements can be changed; convert it"
            )
        is_array = document["node_type"] == "array"
        with locks.locked(f"{self.directory}/.lock" if is_array else self.path, create=is_array):
            yield self.confirm()

    @contextmanager
    def edit(self) -> Iterator[Json]:
        """Give a copy of the metadata to change, and save it if the block ends well."""
        with self.locked() as before:
            with interpreting(self.path):
                document = copy.deepcopy(before)
            yield document
            if document != before:
                self.replace_file(self.path, [serialise(document, self.path)])
                self._load()

    def replace_file(self, path: str, parts: Sequence[Buffer]) -> None:
        """Replace one of the node's files, whose lock the caller holds."""
        # That lock reaches neither other hosts nor the writers of a node that replaces this one.
        tag = f"{system.host_id()}{zlib.crc32(ascii(self.token).encode()):08x}"
        files.replace(path, parts, self.confirm, tag)

    def blob(self, record: Any) -> bytes:
        """The bytes that `keep_blob` recorded."""
        with interpreting(self.path):
            if isinstance(record, str):
                return base64.b64decode(record, validate=True)
            if not re.fullmatch("[0-9a-f]{32}", record["file"]):
                raise ValueError(f"{record['file']!r} cannot be the name of a side file")
        with self.unreplaced():
            file = File(f"{self.directory}/.blob-{record['file']}", within=self.store.root)
        if file.status.st_size != record.get("size") or file.status.st_size > LARGEST_SIDE_FILE:
            raise DamagedError(f"{file.path} is damaged: it has the wrong size")
        with interpreting(file.path):
            data = file.read(0, file.status.st_size)
        if _digest(data) != record["file"]:
            raise DamagedError(f"{file.path} is damaged: its checksum does not match")
        return data


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def keep_blob(data: bytes, directory: str) -> Any:
    """A JSON record of some bytes: base64, or for many the name of a side file that has them."""
    if len(data) <= LARGEST_INLINE:
        return base64.b64encode(data).decode()
    if len(data) > LARGEST_SIDE_FILE:
        raise UnsupportedError(
            f"cannot keep an attribute of {show_size(len(data))} in {directory}: the limit is "
            f"{show_size(LARGEST_SIDE_FILE)}; store it as an array"
        )
    name = _digest(data)
    files.create(f"{directory}/.blob-{name}", data).sync()
    files.sync_paths([directory])
    return {"file": name, "size": len(data)}
