"""Groups: names, links, and the making and copying of members."""

import copy
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
from h5py import h5g, h5o

from arraystore.errors import ExistsError, NoSuchMemberError, UsageError, WrongTypeError
from arraystore.h5py import copying, links
from arraystore.h5py.dataset import Dataset
from arraystore.h5py.handles import Handle
from arraystore.h5py.mappings import Members
from arraystore.h5py.objects import HLObject, kinds, materialised, together
from arraystore.h5py.sessions.mirror import holds_own_elements
from arraystore.h5py.sessions.session import READ, WRITE, Name, Options, Real, high_level, raw, text
from arraystore.model.nodes import MOST_LINKS_IN_A_ROW


class Group(HLObject, Members):
    """Datasets, groups and named types by name or path."""

    _called = "group"

    @classmethod
    def _root_of(cls, handle: Handle) -> Any:
        session = handle.session
        with session.using():
            return cls._at(handle, session.place(h5py.Group(h5g.open(session.file.id, b"/"))))

    def _resolve(
        self, name: Any, last: bool = False, mode: str | None = None, options: Options | None = None
    ) -> tuple["Group", Any]:
        """The group and path that mean the same and cross no external link, but perhaps at the end.

        libhdf5 must not cross one itself: it would open the other file in place, for writing.
        """
        group = self
        for _ in range(MOST_LINKS_IN_A_ROW):
            if not isinstance(name, Name):
                return group, name
            with group._using() as real:
                crossing = links.first_external(real, raw(name), last)
            if crossing is None:
                return group, name
            filename, name = crossing
            group = Group._root_of(group._handle.linked(filename, mode, options or {}))
        raise NoSuchMemberError(f"{text(name)!r} leads through too many external links")

    def __getitem__(self, name: Name | h5py.Reference) -> Any:
        if not isinstance(name, Name):
            with self._using() as real:
                return self._wrap(real[name])
        if self._handle.session.follows_links:
            with self._using() as real:
                found = h5o.open(real.id, raw(name))
                info = h5g.get_objinfo(found)
                if info.fileno == self._handle.session.fileno:
                    low, high = info.objno
                    return self._wrap(
                        high_level(found, self._handle.mode == "r"), low + (high << 32)
                    )
                found.close()
        return self._open(*self._resolve(name, last=True))

    @staticmethod
    def _open(group: "Group", name: Name) -> Any:
        with group._using() as real:
            found = h5o.open(real.id, raw(name))
            return group._wrap(high_level(found, not group._handle.session.writable))

    def get(  # type: ignore[override]
        self,
        name: Name,
        default: Any = None,
        getclass: bool = False,
        getlink: bool = False,
        elink_mode: str | None = None,
        elink_locking: bool | str | None = None,
        elink_swmr: bool | None = None,
    ) -> Any:
        """A member, its class, its link or its link's class; `default` if there is none."""
        self._handle.check_open()
        options = links.options_for(self._handle.mode, elink_mode, elink_locking, elink_swmr)
        try:
            if not (getclass or getlink or options or elink_mode):
                return self[name]
            group, path = self._resolve(name, not getlink, elink_mode, options)
            if not (getclass or getlink):
                return self._open(group, path)
        except KeyError:
            return default
        with group._using() as real:
            found = real.get(path, links, getclass, getlink)
        return default if found is links else kinds.get(found, found) if getclass else found

    def __contains__(self, name: object) -> bool:
        if not self:
            return False
        try:
            group, path = self._resolve(name)
        except KeyError:
            return False
        with group._using() as real:
            return path in real

    def __len__(self) -> int:
        with self._using() as real:
            return len(real)

    def __iter__(self) -> Iterator[str]:
        with self._using() as real:
            return iter(links.names(real))

    @contextmanager
    def _adding(self, name: Any, *others: Any) -> Iterator[list[Real]]:
        """A call that makes a member. It gives h5py's group, and its objects for `others`."""
        session = self._handle.session
        with together(self, WRITE, *others) as reals:
            known = name if isinstance(name, Name) else None
            session.note("other", self._place, known)
            with session.linking(reals[0], known):
                yield reals

    def __setitem__(self, name: Name, obj: Any) -> None:
        group, name = self._resolve(name)
        obj = obj if isinstance(obj, HLObject) else materialised(obj)
        if group._takes_later(name, obj):
            if name in group:
                raise ExistsError(f"Unable to create link ({text(name)!r} already exists)")
            group.create_dataset(name, data=obj)
            return
        with group._adding(name, obj) as (real, value):
            real[name] = value

    def __delitem__(self, name: Name) -> None:
        group, name = self._resolve(name)
        session = group._handle.session
        with group._using(WRITE._replace(settled=True)) as real:
            session.note("removed", group._place, raw(name))
            with session.unlinking(real, name):
                del real[name]

    def move(self, source: Name, dest: Name) -> None:
        """Give a link another name in the same file."""
        if source == dest:
            return
        (group, source), (other, dest) = self._resolve(source), self._resolve(dest)
        if group != other:
            raise UsageError("cannot move between files; copy, and then delete")
        session = group._handle.session
        with group._using(WRITE) as real:
            session.note("removed", group._place, raw(source))
            with session.unlinking(real, source, dest):
                real.move(source, dest)

    def create_group(
        self,
        name: Name | None,
        track_order: bool | None = None,
        *,
        track_times: bool | None = False,
    ) -> "Group":
        """Make a group, and any that are missing above it."""
        group, name = self._resolve(name)
        with group._adding(name) as (real,):
            return group._wrap(real.create_group(name, track_order, track_times=track_times))  # type: ignore[no-any-return]

    def require_group(self, name: Name) -> "Group":
        """Open a group, or make it."""
        if name not in self:
            return self.create_group(name)
        if not isinstance(found := self[name], Group):
            raise WrongTypeError(f"Incompatible object ({type(found).__name__}) already exists")
        return found

    def _takes_later(self, name: Any, data: Any) -> bool:
        """Whether to write the data afterwards, straight to a store and not through its skeleton."""
        is_numbers = type(data) is np.ndarray and data.dtype.kind in "biufc" and data.size > 1
        return bool(self._handle.session.is_store and name and is_numbers)

    def create_dataset(
        self, name: Name | None, shape: Any = None, dtype: Any = None, data: Any = None, **kwds: Any
    ) -> Dataset:
        """Make a dataset. The arguments are those of h5py."""
        group, name = self._resolve(name)
        if kwds.get("external") is not None and group._handle.session.is_store:
            raise holds_own_elements()  # libhdf5 would write those files before we could refuse.
        data, later, access = materialised(data, dtype), None, links.access_options(kwds)
        if shape is None and dtype is None and group._takes_later(name, data):
            shape, dtype, data, later = data.shape, data.dtype, None, data
        with group._adding(name, dtype) as (real, kind):
            made: Dataset = group._wrap(real.create_dataset(name, shape, kind, data, **kwds))
            made._place.access = access
        if later is not None:
            made[...] = later
        return made

    def require_dataset(
        self, name: Name, shape: Any, dtype: Any, exact: bool = False, **kwds: Any
    ) -> Dataset:
        """Open a dataset whose shape and type fit these, or make it."""
        if name not in self:
            return self.create_dataset(name, shape, dtype, **kwds)
        group, path = self._resolve(name, last=True)
        if (kind := group.get(path, getclass=True)) is not Dataset:
            raise WrongTypeError(f"Incompatible object ({kind.__name__}) already exists")
        access = links.access_options(kwds)
        need = READ._replace(native=links.seeks_files(access))
        need = need if need.native else self._open(group, path)._need(need)
        dtype = dtype.dtype if isinstance(dtype, HLObject) else dtype  # type: ignore[attr-defined]
        with group._using(need) as real:
            dataset: Dataset = group._wrap(real.require_dataset(path, shape, dtype, exact, **kwds))
            dataset._place.access = access
        return dataset

    def create_dataset_like(self, name: Name | None, other: Dataset, **kwupdate: Any) -> Dataset:
        """Make a dataset with the shape, type and storage of another, but not its values."""
        asking = SimpleNamespace(create_dataset=lambda name, **arguments: arguments)
        if isinstance(other, Dataset):
            with other._using() as real:
                arguments = h5py.Group.create_dataset_like(asking, name, real, **kwupdate)
        else:
            arguments = h5py.Group.create_dataset_like(asking, name, other, **kwupdate)
        return self.create_dataset(name, **arguments)

    def create_virtual_dataset(
        self, name: Name | None, layout: h5py.VirtualLayout, fillvalue: Any = None
    ) -> Dataset:
        """Make a dataset that maps parts of others."""
        group, name = self._resolve(name)
        here = SimpleNamespace(filename=group._handle.filename)
        with group._adding(name, layout.dtype) as (real, kind):
            typed = copy.copy(layout)
            typed.dtype = kind

            def make_dataset(parent: Real, **arguments: Any) -> Any:
                # The layout compares its sources with the file's name, which is not the draft's.
                return typed.make_dataset(SimpleNamespace(id=parent.id, file=here), **arguments)

            maker = SimpleNamespace(make_dataset=make_dataset)
            return group._wrap(real.create_virtual_dataset(name, maker, fillvalue))  # type: ignore[no-any-return]

    @contextmanager
    def build_virtual_dataset(
        self, name: Name, shape: Any, dtype: Any, maxshape: Any = None, fillvalue: Any = None
    ) -> Iterator[h5py.VirtualLayout]:
        """Give a layout to fill in, and make the dataset when the block ends."""
        yield (layout := h5py.VirtualLayout(shape, dtype, maxshape, self._handle.filename))
        self.create_virtual_dataset(name, layout, fillvalue)

    def copy(
        self,
        source: Any,
        dest: Any,
        name: Name | None = None,
        shallow: bool = False,
        expand_soft: bool = False,
        expand_external: bool = False,
        expand_refs: bool = False,
        without_attrs: bool = False,
    ) -> None:
        """Copy an object or path to a path, or into a group, of any open file or store."""
        origin = self[source] if isinstance(source, Name) else source
        if isinstance(dest, Group | h5py.Group):
            name = posixpath.basename(origin.name) if name is None else name
        elif isinstance(dest, HLObject | h5py.HLObject):
            raise WrongTypeError("Destination must be path or Group object")
        else:
            dest, name = self, dest
        if isinstance(dest, Group):
            dest, name = dest._resolve(name)
        flags = copying.Flags(shallow, expand_soft, expand_external, expand_refs, without_attrs)
        copying.copy(origin, dest, name, flags)

    def _visit(self, method: str, func: Callable[[str], Any]) -> Any:
        """The names are gathered first, so that `func` runs with no lock held."""
        names: list[str] = []
        with self._using() as real:
            getattr(real, method)(names.append)
        return next((found for found in map(func, names) if found is not None), None)

    def visit(self, func: Callable[[str], Any]) -> Any:
        """Call `func(name)` for every object under this group, until it returns something."""
        return self._visit("visit", func)

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        """Call `func(name, object)` for every object under this group, until it returns something."""
        return self._visit("visit", lambda name: func(name, self[name]))

    def visit_links(self, func: Callable[[str], Any]) -> Any:
        """Call `func(name)` for every link under this group, until it returns something."""
        return self._visit("visit_links", func)

    def visititems_links(self, func: Callable[[str, Any], Any]) -> Any:
        """Call `func(name, link)` for every link under this group, until it returns something."""
        return self._visit("visit_links", lambda name: func(name, self.get(name, getlink=True)))


kinds[h5py.Group] = Group
