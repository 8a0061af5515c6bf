"""An HDF5 file at a URL. libhdf5 reads its structure, and our engines fetch its elements."""

from collections.abc import Iterator
from contextlib import contextmanager

import h5py
from h5py import h5f

from arraystore.errors import UsageError
from arraystore.formats.hdf5 import library, remote
from arraystore.formats.hdf5.group import Hdf5Group
from arraystore.h5py.sessions.session import READ, Exclusive, Need, Options, Session
from arraystore.h5py.sessions.stores import StoreSession
from arraystore.storage.location import Location


class RemoteFileSession(StoreSession):
    """It is read as a store is, with the file itself for a skeleton."""

    is_store = False

    @contextmanager
    def using(self, need: Need = READ) -> Iterator[None]:
        """libhdf5 may take a failed request for a missing object, so the failure itself is raised."""
        with Exclusive():
            earlier = len(library.failures)
            try:
                yield
            finally:
                library.raise_failure(earlier)

    def _open(self) -> h5py.File:
        root = self.store._node
        assert isinstance(root, Hdf5Group)
        self.lineage = str(root.file.stamp)
        return h5py.File(remote.open_file(root.file.raw(), h5f.ACC_RDONLY))


def session_for(url: Location, options: Options) -> Session:
    session = StoreSession(url, options)
    if isinstance(session.store._node, Hdf5Group):
        if given := [name for name, value in options.items() if value not in (None, False)]:
            raise UsageError(f"{given[0]} applies to local files, and {url} is a URL; leave it out")
        store, session = session.store, RemoteFileSession(url, {})
        session._store = store
    return session
