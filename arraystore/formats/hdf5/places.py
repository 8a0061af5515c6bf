"""Where the files that an HDF5 file names are looked for, and which of them may be followed.

In a tree of symbolic links, as git-annex, DVC and the Hugging Face cache make, a file's neighbours
lie beside the link and not beside its target. So a file is known by both paths.
"""

import os
from typing import NamedTuple

from arraystore.errors import UnsupportedError
from arraystore.storage.files import is_within


def _anchored(path: str) -> str:
    """An absolute path in which only the last name may be a link."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


class Place(NamedTuple):
    named: str  # as the user or another file gave it, anchored
    real: str  # free of links
    # The directories of the link that the user named and of its target; None to follow anything.
    trees: tuple[str, str] | None

    @classmethod
    def of(cls, path: str, confined: bool) -> "Place":
        named = _anchored(path)
        real = os.path.realpath(named) if os.path.islink(named) else os.path.normpath(named)
        trees = os.path.dirname(named), os.path.dirname(real)
        return cls(named, real, trees if confined else None)

    @property
    def home(self) -> str:
        return self.named.rpartition("/")[0] or "/"

    def is_current(self) -> bool:
        """Whether the name still leads to the same path."""
        return self.named == self.real or os.path.realpath(self.named) == self.real

    def candidates(self, name: str) -> list[str]:
        """Where libhdf5 looks for a file that this one names, less the working directory."""
        first, name = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
        beside = dict.fromkeys([self.home, os.path.dirname(self.real)])
        return first + [os.path.join(directory, name) for directory in beside]

    def locate(self, name: str) -> "Place | None":
        """The file that this one means by `name`, if it exists. Refuses one outside the tree."""
        candidates = self.candidates(name)
        found = next(filter(os.path.exists, candidates), None)
        if found is None:
            if broken := next(filter(os.path.islink, candidates), None):
                raise UnsupportedError(
                    f"it needs {broken}, a symbolic link whose target is missing; fetch that file"
                )
            return None
        place = Place(_anchored(found), os.path.realpath(found), self.trees)
        if self.trees is not None and not place._is_allowed(*self.trees):
            raise UnsupportedError(
                f"it needs {place.real}, which lies outside {self.trees[0]}; to allow that, open or "
                "convert it with follow_external=True (--follow-external)"
            )
        return place

    def _is_allowed(self, links: str, targets: str) -> bool:
        """A link beside the user's may lead as far out as the user's own does, and no further."""
        return is_within(self.real, targets) or (
            is_within(self.named, links)
            and is_within(self.real, os.path.commonpath([links, targets]))
        )
