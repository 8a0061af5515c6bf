"""`Group.copy`, between any of HDF5 files, stores and files that h5py itself has open."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import h5py
import numpy as np

from arraystore.errors import UnsupportedError
from arraystore.h5py.objects import HLObject, together
from arraystore.h5py.sessions.session import Name, Need
from arraystore.indexing.selection import Box
from arraystore.model.sizes import stored_boxes


class Flags(NamedTuple):
    shallow: bool
    expand_soft: bool
    expand_external: bool
    expand_refs: bool
    without_attrs: bool


def copy(source: Any, dest: Any, name: Name, flags: Flags) -> None:
    """libhdf5 makes the copy. A store's skeleton has no elements, so those follow afterwards."""
    from_store = isinstance(source, HLObject) and source._handle.session.is_store
    if from_store and (flags.expand_refs or flags.expand_external):
        raise UnsupportedError(
            "expand_refs and expand_external do not work from a store; export it, and copy from that"
        )
    reading = Need(settled=True, native=flags.expand_external)
    with ExitStack() as stack:
        if isinstance(dest, HLObject):
            session = dest._handle.session
            is_own = isinstance(source, HLObject) and source._handle.session is session
            need = reading._replace(write=True) if is_own else Need(write=True)
            group, real = stack.enter_context(together(dest, need, source, their_need=reading))
            session.note("other", dest._place, name if isinstance(name, Name) else None)
            stack.enter_context(session.linking(group, name))
        elif isinstance(source, HLObject):
            group, real = dest, stack.enter_context(source._using(reading))
        else:
            group, real = dest, source
        group.copy(real, group, name, **flags._asdict())
    if from_store:
        try:
            _fill(source, dest[name])
        except BaseException:
            del dest[name]
            raise


def _fill(source: Any, made: Any) -> None:
    if not hasattr(made, "visititems"):
        for box in _stored_boxes(source) if hasattr(made, "shape") else ():
            _write(made, box, source[box])
        return

    def fill(name: Name, member: Any) -> None:
        if hasattr(member, "shape"):
            _fill(source[name], member)

    made.visititems(fill)


def _stored_boxes(dataset: Any) -> list[Box]:
    with dataset._using() as real:
        reader = dataset._handle.session.reader(dataset._place)
        boxes = stored_boxes(reader.array._node) if reader else ()
        return [box[: real.ndim] for box in boxes]


def _write(made: Any, box: Box, values: Any) -> None:
    if isinstance(h5py.check_vlen_dtype(made.dtype), type | None) or not box:
        made[box] = values
    else:  # h5py mistakes ragged rows of equal length for one more axis
        for place, row in zip(np.ndindex(values.shape), values.flat, strict=True):
            made[tuple(axis.start + n for axis, n in zip(box, place, strict=True))] = row
