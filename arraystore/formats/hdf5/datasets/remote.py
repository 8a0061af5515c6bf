"""A dataset in a remote file, from which libhdf5 cannot open any other file."""

from h5py import h5d, h5s

from arraystore.formats.hdf5.datasets import virtual
from arraystore.formats.hdf5.datasets.dataset import Hdf5Dataset


class RemoteDataset(Hdf5Dataset):
    def _space(self, dataset: h5d.DatasetID) -> h5s.SpaceID:
        """The size of an unlimited virtual dataset follows from those of its sources."""
        if virtual.has_unlimited_mappings(dataset.get_create_plist()):
            return self._virtual.space
        return super()._space(dataset)
