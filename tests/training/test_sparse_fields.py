"""Sparse fields give, through every sampler and loader, what the same rows give when dense."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import arraystore as ars

RNG = np.random.default_rng(0)
DENSE = (RNG.integers(1, 99, (240, 400)) * (RNG.random((240, 400)) < 0.3)).astype("f4")
DENSE[::7] = 0
LABELS = np.arange(240) % 3
SAMPLERS = {
    "rows": lambda data: data,
    "subset": lambda data: data.subset([9, 3, 9, 200]),
    "split": lambda data: data.split(0.7, 0.3, stratify="y")[1],
    "folds": lambda data: data.folds(3)[1][0],
    "mixture": lambda data: ars.concat([data, data.subset([1, 2])], weights=[0.5, 0.5]),
    "windows": lambda data: data.windows({"x": [-1, 0]}, pad=5),
    "next row": lambda data: data.windows({"x": 1}),
    "patches": lambda data: data.patches(16),
}


@pytest.fixture(scope="module", params=[{}, {"chunks": (3000,)}], ids=["memmap", "zarr"])
def group(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "x"
    return ars.convert(scipy.sparse.csr_array(DENSE), path, **request.param)


def assert_same_batches(found, expected, kind):
    for own, other in zip(found, expected, strict=True):
        assert own.keys() == other.keys()
        assert type(own["x"]) is kind
        values = own["x"] if kind is np.ndarray else own["x"].toarray()
        np.testing.assert_array_equal(values, other["x"], strict=True)
        np.testing.assert_array_equal(own["y"], other["y"])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_gives_the_rows_of_the_dense_matrix(group, name, dense):
    found, expected = (
        ars.Loader(SAMPLERS[name](ars.Dataset({"x": x, "y": LABELS})), 50, shuffle=True)
        for x in (ars.SparseArray(group, dense=dense), DENSE)
    )
    is_dense = dense or name in ("windows", "patches")
    assert_same_batches(found, expected, np.ndarray if is_dense else scipy.sparse.csr_array)


@pytest.mark.parametrize(
    "options",
    [
        {"buffer": "100KiB", "shuffle": True},
        {"buffer": "100KiB", "shuffle": "blocks"},
        {"workers": 0, "pad": {"x": 0}},
        {"workers": 1, "executor": "processes", "buffer": "100KiB"},
    ],
)
@pytest.mark.parametrize("transform", [None, dict])
def test_an_epoch_has_each_row_once_beside_its_label(group, options, transform):
    data = pickle.loads(pickle.dumps(ars.Dataset({"x": group, "y": np.arange(240)}, transform)))
    batches = list(ars.Loader(data, 17, **options))
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(240))
    expected = [{"x": DENSE[batch["y"]], "y": batch["y"]} for batch in batches]
    assert_same_batches(batches, expected, scipy.sparse.csr_array)


def test_scipy_matrices_and_groups_that_hold_one_are_fields(tmp_path):
    fields = {"x": scipy.sparse.coo_matrix(DENSE), "y": LABELS}
    for data in (ars.Dataset(fields), ars.Dataset(ars.convert(fields, tmp_path / "a"))):
        expected = [{"x": DENSE[[5]], "y": 2}, {"x": DENSE[[8, 1]], "y": [2, 1]}]
        assert_same_batches([data[5], data[[8, 1]]], expected, scipy.sparse.csr_array)


def test_sparse_and_dense_datasets_do_not_mix(group):
    with pytest.raises(ars.ArrayStoreError, match="dense=True"):
        ars.concat([ars.Dataset(group), ars.Dataset(DENSE)])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dense", [False, True])
def test_pytorch_gets_tensors_from_both_loaders(group, dense):
    torch = pytest.importorskip("torch")
    data = ars.Dataset((ars.SparseArray(group, dense=dense), LABELS))
    loaders = [torch.utils.data.DataLoader(data, 100, num_workers=n) for n in (1, 0)]
    for loader in (*loaders, ars.Loader(data, 100, to="torch")):
        batches = [x for x, _ in loader]
        assert {x.layout for x in batches} == {torch.strided if dense else torch.sparse_csr}
        np.testing.assert_array_equal(torch.cat([x.to_dense() for x in batches]), DENSE)
