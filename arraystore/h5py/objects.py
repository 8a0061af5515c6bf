"""What groups, datasets and named types have in common."""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Never, Self, TypeVar

import h5py
import numpy as np

from arraystore.errors import ArrayStoreError, UsageError
from arraystore.formats import detect
from arraystore.formats.hdf5.group import borrow
from arraystore.h5py.handles import Handle
from arraystore.h5py.sessions.session import READ, WRITE, Name, Need, Place, Real, Unnamed
from arraystore.model.nodes import GroupNode, Node

if TYPE_CHECKING:
    from arraystore.h5py.attributes import AttributeManager
    from arraystore.h5py.file import File
    from arraystore.h5py.group import Group

T = TypeVar("T")
kinds: dict[type, type["HLObject"]] = {}  # our class for each of h5py's


class NotOfferedError(ArrayStoreError, NotImplementedError, ValueError):
    """A part of h5py that cannot work through this interface."""


class NoLowLevelError(NotOfferedError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` can probe for the low-level interface."""


def no_low_level(what: str) -> NoLowLevelError:
    return NoLowLevelError(
        f"{what} belongs to h5py's low-level interface, which arraystore.h5py does not offer, since "
        "an identifier is valid in one process only. `bool(f)` tells whether a file is open; for all "
        "else close the file and open it with h5py itself"
    )


def no_mpi(what: str) -> NoLowLevelError:
    return NoLowLevelError(
        f"{what} needs MPI, which arraystore.h5py does not offer; pass the file's objects to other "
        "processes instead, and write to them there"
    )


class Forwarded(Generic[T]):
    """A read-only property that h5py's object answers."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: "HLObject | None", owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        with instance._using() as real:
            return getattr(real, self._name)  # type: ignore[no-any-return]

    def __set__(self, instance: object, value: Never) -> None:
        raise AttributeError(f"{self._name} cannot be set")


class _Call:
    """A block in which h5py's object is valid. This is quicker than a generator would be."""

    __slots__ = ("_block", "_owner")

    def __init__(self, owner: "HLObject", need: Need) -> None:
        self._owner, self._block = owner, owner._handle.using(need)

    def __enter__(self) -> Real:
        self._block.__enter__()
        try:
            return self._owner._handle.session.bind(self._owner._place)
        except BaseException as error:
            self._block.__exit__(type(error), error, error.__traceback__)
            raise

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)


class HLObject:
    """An object of a file. It pickles by reference, and may be used after a fork."""

    _handle: Handle
    _place: Place
    _called: str  # h5py's word for this kind of object

    def __init__(self, bind: object) -> None:
        raise no_low_level(f"making a {type(self).__name__} from an identifier")

    @classmethod
    def _at(cls, handle: Handle, place: Place) -> Self:
        self = object.__new__(cls)
        self._handle, self._place = handle, place
        if handle.session.writable:
            handle.session.places.add(place)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._at, (self._handle, self._place)

    def _using(self, need: Need = READ) -> _Call:
        return _Call(self, need)

    def _wrap(self, real: Real, address: int | None = None) -> Any:
        """Our object for one that h5py has given, in a call on this one."""
        return kinds[type(real)]._at(self._handle, self._handle.session.place(real, address))

    @contextmanager
    def _changing(self, *attributes: Name) -> Iterator[Real]:
        """A call that changes these attributes."""
        session = self._handle.session
        with self._using(WRITE) as real:
            session.note("other", self._place)
            try:
                yield real
            except Exception:
                # h5py deletes an attribute before it makes the new one, which may fail.
                if lost := [
                    n for n in attributes if isinstance(n, Name) and n and n not in real.attrs
                ]:
                    session.changed_attributes(real, *lost)
                raise
            session.changed_attributes(real, *attributes)

    @property
    def id(self) -> Any:
        """libhdf5's identifier, which only a file in memory or in a file object can give."""
        if not isinstance(self._handle.session, Unnamed):
            raise no_low_level("id")
        with self._using() as real:
            return real.id

    @property
    def file(self) -> "File":
        self._handle.check_open()
        return kinds[h5py.File]._root_of(self._handle)  # type: ignore[attr-defined,no-any-return]

    @property
    def name(self) -> Any:
        """The path by which it was reached, or None if it has no name or is closed."""
        if not self:
            return None
        with _Call(self, READ) as real:
            return real.name

    @property
    def parent(self) -> "Group":
        if (name := self.name) is None:
            raise UsageError("Parent of an anonymous object is undefined")
        return self.file[posixpath.dirname(name)]  # type: ignore[no-any-return]

    ref = Forwarded[h5py.Reference]()

    @property
    def regionref(self) -> "_Regions":
        return _Regions(self)

    @property
    def attrs(self) -> "AttributeManager":
        return kinds[h5py.AttributeManager](self)  # type: ignore[return-value]

    def _as_node(self, follow_external: bool) -> Node:
        """What `convert`, `Loader` and their kin read. Pending changes go into the file first."""
        session = self._handle.session
        with self._using() as real:
            if isinstance(session, Unnamed):
                return borrow(real, follow_external)
            if (path := session.path_of(real)) is None:
                raise UsageError("an object without a name cannot be a source; link it first")
        session.flush()
        root = detect.open_given(session.path, follow_external=follow_external)
        assert isinstance(root, GroupNode)
        return root.find(path)

    def _identity(self) -> tuple[str, int]:
        return self._handle.session.identity, self._place.address

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HLObject):
            return NotImplemented
        return self._identity() == other._identity()

    def __bool__(self) -> bool:
        return not self._handle.closed

    def __repr__(self) -> str:
        if not self:
            return f"<Closed HDF5 {self._called}>"
        with self._using() as real:
            return repr(real)


class _Regions:
    """Index it to make a region reference."""

    def __init__(self, owner: HLObject) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> h5py.RegionReference:
        handle = self._owner._handle
        # The selection is kept in the file's heap.
        with self._owner._using(READ if handle.mode == "r" else WRITE) as real:
            if handle.mode != "r":
                handle.session.note("other", self._owner._place)
            return real.regionref[key]

    def shape(self, ref: h5py.RegionReference) -> tuple[int, ...]:
        with self._owner._using() as real:
            return real.regionref.shape(ref)  # type: ignore[no-any-return]

    def selection(self, ref: h5py.RegionReference) -> tuple[int, ...] | None:
        with self._owner._using() as real:
            return real.regionref.selection(ref)  # type: ignore[no-any-return]


class Datatype(HLObject):
    """A type that is stored under a name."""

    _called = "named type"
    dtype = Forwarded[np.dtype]()


kinds[h5py.Datatype] = Datatype


@contextmanager
def together(
    changed: HLObject, need: Need, *others: Any, their_need: Need = READ
) -> Iterator[list[Real]]:
    """h5py's objects for several of ours, which may be of several files. Other values pass as they are.

    Files are locked in the order of their paths, so that two such calls cannot wait for each other.
    """
    needs = {changed._handle.session: (changed._handle, need)}
    for other in others:
        if isinstance(other, HLObject):
            other._handle.check_open()
            needs.setdefault(other._handle.session, (other._handle, their_need))
    with ExitStack() as stack:
        for session in sorted(needs, key=lambda session: session.path):
            handle, its_need = needs[session]
            stack.enter_context(handle.using(its_need))
        yield [
            each._handle.session.bind(each._place) if isinstance(each, HLObject) else each
            for each in (changed, *others)
        ]


def materialised(value: Any, dtype: Any = None) -> Any:
    """Read a lazy array before a call begins, since reading it may take threads, or this very file."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__array__"):
        return value
    return np.asarray(value, dtype)
