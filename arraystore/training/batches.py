"""The forms that a batch takes: stacked from samples, padded, and as tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arraystore.errors import UsageError
from arraystore.formats import items
from arraystore.formats.memory import in_memory


def native(values: np.ndarray) -> np.ndarray:
    """Our own array in this machine's byte order, which is all that PyTorch takes."""
    if values.dtype.isnative or values.dtype.names:
        return values
    return values.byteswap(inplace=True).view(values.dtype.newbyteorder())


def _rebuilt(like: Any, fields: list[Any]) -> Any:
    if isinstance(like, Mapping):
        return dict(zip(like, fields, strict=True))
    return type(like)(*fields) if hasattr(like, "_fields") else tuple(fields)


def stacked(samples: Sequence[Any]) -> Any:
    """One batch of like samples. Arrays that differ in length stay apart, in an array of objects."""
    first = samples[0]
    if isinstance(first, Mapping | tuple):
        keys = first if isinstance(first, Mapping) else range(len(first))
        return _rebuilt(first, [stacked([sample[key] for sample in samples]) for key in keys])
    if first is None:
        raise UsageError("the dataset's transform returned None; it must return the sample")
    if isinstance(first, str | bytes):
        return items.objects(list(samples), (len(samples),))
    arrays = [in_memory(sample) for sample in samples]
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return items.objects(arrays, (len(arrays),))


def _is_ragged(values: Any) -> bool:
    if not (isinstance(values, np.ndarray) and values.dtype == object and values.size):
        return False
    first = values.flat[0]
    return isinstance(first, np.ndarray) and first.ndim > 0 and not first.dtype.hasobject


def _padded_field(values: np.ndarray, pad: Any) -> tuple[np.ndarray, np.ndarray]:
    rows = values.ravel().tolist()
    if len(shapes := {row.shape[1:] for row in rows}) > 1:
        raise UsageError(
            f"only the first axis of a sample can be padded, and the others differ too: {sorted(shapes)}. "
            "Resize in the dataset's transform, or pass pad=None"
        )
    lengths, joined = np.fromiter(map(len, rows), np.int64, len(rows)), np.concatenate(rows)
    try:
        out = np.full(
            (len(rows), lengths.max(), *joined.shape[1:]), pad, joined.dtype.newbyteorder("=")
        )
    except (OverflowError, ValueError) as error:
        raise UsageError(f"cannot pad {joined.dtype} with {pad!r}: {error}") from None
    out[np.arange(out.shape[1]) < lengths[:, None]] = joined
    return out.reshape(*values.shape, *out.shape[1:]), lengths.reshape(values.shape)


def padded(batch: Any, pad: Any) -> Any:
    """Pad ragged fields. In a dict "x" gains "x_lengths"; elsewhere a field becomes a pair."""
    if isinstance(batch, tuple):
        return _rebuilt(batch, [padded(field, pad) for field in batch])
    if not isinstance(batch, dict):
        return _padded_field(batch, pad) if _is_ragged(batch) else batch
    found = {}
    for name, field in batch.items():
        if not _is_ragged(field):
            found[name] = padded(field, pad)
        elif f"{name}_lengths" in batch:
            raise UsageError(
                f"the lengths of {name!r} would hide the field '{name}_lengths'; rename it"
            )
        else:
            found[name], found[f"{name}_lengths"] = _padded_field(field, pad)
    return found


def tensor_maker(torch: Any) -> Callable[[Any], Any]:
    """A function that turns a batch's numeric arrays into tensors on the same memory."""
    pin = torch.cuda.is_available()

    def convert(batch: Any) -> Any:
        if isinstance(batch, Mapping | tuple):
            return _rebuilt(
                batch, list(map(convert, batch.values() if isinstance(batch, Mapping) else batch))
            )
        if isinstance(batch, np.ndarray) and batch.dtype == object and batch.ndim:
            return [convert(item) for item in batch]
        if (
            isinstance(batch, np.ndarray)
            and batch.dtype.kind in "biufc"
            and batch.dtype.char not in "gG"
        ):
            usable = (
                batch.dtype.isnative
                and batch.flags.writeable
                and min(batch.strides, default=0) >= 0
            )
            batch = torch.from_numpy(
                batch if usable else batch.astype(batch.dtype.newbyteorder("="), "C")
            )
        return batch.pin_memory() if pin and torch.is_tensor(batch) and batch.is_cpu else batch

    return convert
