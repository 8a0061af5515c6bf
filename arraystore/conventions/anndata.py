"""AnnData's encodings: two attributes that say how a group or array is to be read."""

from collections.abc import Iterable, Mapping

from arraystore.errors import some, warn
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode, Node

TYPE, VERSION = "encoding-type", "encoding-version"
INDEX, COLUMNS = "_index", "column-order"  # of a data frame
RECORDS = "rec-array"
NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")
_SECOND_VERSION = {"array", "string-array", "categorical", "dataframe", RECORDS}
_SECOND_VERSION |= {"string", "numeric-scalar"}


def text_of(attributes: Mapping[str, Attribute], name: str) -> str:
    """An attribute that holds one string, or "" if there is none such."""
    value = attributes[name].plain() if name in attributes else ""
    return value if isinstance(value, str) else ""


def encoding_of(node: Node) -> str:
    return text_of(node.attributes(), TYPE)


def encoded(encoding: str) -> dict[str, Attribute]:
    """The attributes that declare an encoding, in its latest version."""
    version = "0.2.0" if encoding in _SECOND_VERSION else "0.1.0"
    return {TYPE: Attribute(encoding), VERSION: Attribute(version)}


def is_anndata(node: Node) -> bool:
    """Whether a node is a whole AnnData. Before version 0.8, anndata did not mark that."""
    if not isinstance(node, GroupNode):
        return False
    if encoding := encoding_of(node):
        return encoding == "anndata"
    return all(_is_frame(node.entry(name)) for name in ("obs", "var"))


def _is_frame(entry: object) -> bool:
    if isinstance(entry, GroupNode):
        return encoding_of(entry) == "dataframe"
    # Before version 0.7, a data frame was an array of records that began with its index.
    fields = getattr(getattr(entry, "dtype", None), "names", None)
    return fields is not None and fields[0] in ("index", "obs_names", "var_names", "smp_names")


def warn_of_records(nodes: Iterable[tuple[str, Node]]) -> None:
    """For a copy into a store, given each object with its path and each group before its members.

    Zarr has no standard type for records, so other readers see their bytes, and anndata fails.
    """
    roots, found = list[str](), []
    for path, node in nodes:
        if is_anndata(node):
            roots.append(path.rstrip("/") + "/")
        elif isinstance(node, ArrayNode) and node.dtype.names and path.startswith(tuple(roots)):
            found.append(path)
    if found:
        warn(
            f"anndata.read_zarr cannot read this store, since Zarr has no type for the record arrays "
            f"{some(found, 8)}. They are kept exactly, and "
            "export restores them. For a store that anndata reads, convert the file in a list of "
            "one, as in convert([source], dest), which writes each field as an array"
        )
