"""Values of every kind of type that h5py can write."""

import ctypes

import h5py
import numpy as np


def libhdf5(name, *arguments):
    """Call a function that h5py does not offer, in the library that it loaded."""
    given = [ctypes.c_int64(a.id) if hasattr(a, "id") else a for a in arguments]
    assert ctypes.PyDLL(h5py.h5p.__file__)[name](*given) >= 0


def objects(values, dtype):
    found = np.empty(len(values), dtype)
    for place, value in enumerate(values):
        found[place] = value
    return found


def sample(dtype, shape, rng):
    """Random values of any dtype without references. An array type adds its axes."""
    dtype = np.dtype(dtype)
    if dtype.subdtype:
        return sample(dtype.subdtype[0], shape + dtype.subdtype[1], rng)
    count = int(np.prod(shape))
    if dtype.names:
        records = np.zeros(shape, dtype)
        for name in dtype.names:
            records[name][...] = sample(dtype[name], shape, rng)
        return records
    if text := h5py.check_string_dtype(dtype):
        words = ["", "a", "four", "é" if text.encoding == "utf-8" else "e ", "a b"]
        chosen = [words[i].encode() for i in rng.integers(len(words), size=count)]
        return objects(chosen, dtype).reshape(shape)
    if dtype.hasobject:
        rows = [sample(h5py.check_vlen_dtype(dtype), (n,), rng) for n in rng.integers(1, 4, count)]
        return objects(rows, dtype).reshape(shape)
    if labels := h5py.check_enum_dtype(dtype):
        return np.array(rng.choice(list(labels.values()), shape), dtype)
    if dtype.kind == "b" or dtype.char in "gG":
        return np.array(rng.integers(3, size=shape) / np.longdouble(3)).astype(dtype)
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).reshape(shape).copy()


TEXT = h5py.string_dtype()
PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", ">f8"], "offsets": [1, 8], "itemsize": 24}
)

SIMPLE_TYPES = {
    "int8": "i1",
    "uint64": "<u8",
    "big-endian int": ">i4",
    "big-endian float": ">f8",
    "float16": "f2",
    "float32": "f4",
    "long double": np.longdouble,
    "complex": "c8",
    "big-endian complex": ">c16",
    "long complex": np.clongdouble,
    "bool": "?",
    "enum": h5py.enum_dtype({"red": 0, "green": 7, "blue": -3}, "i2"),
    "opaque": "V5",
    "fixed ascii": "S4",
    "fixed utf-8": h5py.string_dtype("utf-8", 6),
    "variable ascii": h5py.string_dtype("ascii"),
    "variable utf-8": TEXT,
    "ragged ints": h5py.vlen_dtype("i2"),
    "ragged floats": h5py.vlen_dtype("f8"),
}
TYPES = SIMPLE_TYPES | {
    "enum with a binary label": h5py.enum_dtype({b"\xff": 0, b"\xfe": 1}),
    "dates": h5py.opaque_dtype("M8[s]"),
    "array": ("f4", (2, 3)),
    "array of strings": (TEXT, (2,)),
    "padded compound": PADDED,
    "nested compound": [("inner", PADDED), ("many", PADDED, (2,)), ("flag", "?"), ("z", "c8")],
    "compound with a string": [("name", TEXT), ("id", "u1", (8,)), ("grid", "f8", (5, 5))],
    "compound with ragged": [("n", "i4"), ("rows", h5py.vlen_dtype("f4")), ("code", "S3")],
    "ragged compounds": h5py.vlen_dtype(np.dtype([("a", "i2"), ("b", "f4")])),
}


def put_dataset(group, name, dtype, shape, rng, **options):
    dataset = group.create_dataset(name, shape, np.dtype(dtype), **options)
    if dataset.size:
        write(dataset, sample(dtype, shape, rng))
    return dataset


def write(dataset, values, corner=None):
    """Write a box. h5py's own assignment guesses at the shape of ragged values."""
    space = memory = h5py.h5s.ALL
    if corner:
        space, memory = dataset.id.get_space(), h5py.h5s.create_simple(values.shape[: len(corner)])
        space.select_hyperslab(corner, memory.shape)
    kind = h5py.h5t.py_create(dataset.dtype) if dataset.dtype.subdtype else None
    dataset.id.write(memory, space, values, kind)


def put_attribute(owner, name, dtype, shape, rng):
    dtype = np.dtype(dtype)
    if shape is None:
        kind = h5py.h5t.py_create(dtype, logical=True)
        h5py.h5a.create(owner.id, name.encode(), kind, h5py.h5s.create(h5py.h5s.NULL))
    else:
        owner.attrs.create(name, sample(dtype, shape, rng), dtype=dtype)
