"""The directory in which a member of a group is kept.

A name that every file system and Zarr can take is used as it is. Any other gets a made-up
directory, and the group's metadata has the table from names to those directories.
"""

import hashlib
import re
import unicodedata

# netCDF dimensions that are not variables lie one level down, where xarray does not list them.
DIMENSIONS = "~dimensions"

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^[.~ ]|^__|[. ]$')


def folded(name: str) -> str:
    """Equal for names that a case-insensitive or normalising file system would confuse."""
    return unicodedata.normalize("NFD", name).casefold()


def is_plain(name: str) -> bool:
    unsafe = not name or _UNSAFE.search(name) or folded(name) == "zarr.json"
    return not unsafe and len(name.encode()) <= 200


def directory_for(name: str, taken: set[str]) -> str:
    """Choose a directory for `name`, and add it to the folded names that are `taken`."""
    if not is_plain(name) or folded(name) in taken:
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:16]
        name = f"~{re.sub(r'[^A-Za-z0-9_-]', '_', name[:40])}~{digest}"
    taken.add(folded(name))
    return name


def is_member_directory(directory: object) -> bool:
    """Whether an entry of the table is one that we could have written."""
    if not isinstance(directory, str):
        return False
    inner = directory.removeprefix(DIMENSIONS + "/")
    return is_plain(inner) or bool(re.fullmatch(r"~[A-Za-z0-9_-]*~[0-9a-f]{16}", inner))
