"""xarray reads from a store, and from an export, what it read from the source."""

import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from xarray.testing import assert_identical

import arraystore as ars
from hdf5_oracle import assert_same_file

netCDF4 = pytest.importorskip("netCDF4")
pytest.importorskip("h5netcdf")
pytestmark = [
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
]
TYPES = ["?", "u1", "i2", "i8", "f4", "f8", "U3", "S3", "M8[ns]", "m8[ns]"]
ENGINES = ("netcdf4", "h5netcdf")


def in_store(path, **options):
    return xr.open_zarr(path, consolidated=False, chunks=None, **options).load()


def assert_netcdf(path, want, **options):
    for engine in ENGINES:
        assert_identical(xr.load_dataset(path, engine=engine, **options), want)


def assert_survives(source, want, directory, layout="memmap"):
    """In a store, in that store's export, and in an export of the source itself."""
    store = ars.convert(source, directory / "out.zarr", format=layout)
    assert_identical(in_store(directory / "out.zarr"), want)
    for name, given_source in {"stored.nc": store, "direct.nc": source}.items():
        ars.export(given_source, directory / name)
        assert_netcdf(directory / name, want)


def weather():
    rain = np.arange(24.0).reshape(4, 3, 2)
    rain[1, 1] = np.nan
    data = xr.Dataset(
        {
            "rain": (("time", "lat", "member"), rain, {"units": "mm", "range": [0.5, 2.5]}),
            "count": (("member", "time"), np.arange(8, dtype="i2").reshape(2, 4)),
            "crs": ((), 4326, {"name": "WGS 84"}),
        },
        coords={
            "time": pd.date_range("2001-02-03", periods=4, freq="6h"),
            "lat": ("lat", np.array([-1, 0, 1], "f4"), {"axis": "Y"}),
            "height": 2.0,
            "area": (("lat", "member"), np.ones((3, 2))),
        },
        attrs={"title": "Wéather", "version": 3, "empty": ""},
    )
    data["rain"].encoding["_FillValue"] = -9999.0
    return data


def odd_types():
    when = np.array(["2001-01-01T00:00:00.000000001", "NaT", "1970-01-02"], "M8[ns]")
    return xr.Dataset(
        {
            "flag": ("site", [True, False, True], {"checked": True}),
            "label": ("site", np.array(["a", "é", ""], object)),
            "code": ("site", np.array([b"ab", b"", b"xyz"])),
            "half": ("site", np.array([0.5, 1, np.nan], "f2")),
            "when": ("site", when),
            "wait": ("site", np.array([1, 36, 2], "m8[h]").astype("m8[ns]")),
            "grid": (("y", "x"), np.eye(2)),
            "nothing": ("none", np.zeros(0)),
        },
        coords={"site": ["Oslo", "Lima", "Ōsaka"], "model": ("run", [1, 2])},
    )


@pytest.mark.parametrize("make", [weather, odd_types])
@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_own_zarr_keeps_its_meaning(make, version, layout, tmp_path):
    make().to_zarr(tmp_path / "in.zarr", zarr_format=version)
    assert_survives(tmp_path / "in.zarr", in_store(tmp_path / "in.zarr"), tmp_path, layout)
    assert ars.verify(tmp_path / "in.zarr", tmp_path / "out.zarr")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["out.nc", "out.h5"])
def test_a_fill_value_is_exported_in_the_type_of_its_variable(version, name, tmp_path):
    data = weather()
    data["packed"] = data["rain"] / 2
    data["packed"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9999}
    data.to_zarr(tmp_path / "in.zarr", zarr_format=version)
    assert ars.open(tmp_path / "in.zarr")["rain"].attrs["_FillValue"] == -9999
    ars.export(tmp_path / "in.zarr", tmp_path / name)
    assert_netcdf(tmp_path / name, data)
    assert not ars.verify(tmp_path / "in.zarr", tmp_path / name).problems
    with netCDF4.Dataset(tmp_path / name, "a") as file:
        assert file["packed"]._FillValue.dtype == "i2" and file["packed"][1, 1].mask.all()
        file.createVariable("more", "f4", ("time", "member"))[:] = 1
    assert xr.load_dataset(tmp_path / name, engine="h5netcdf")["more"].dims == ("time", "member")


def test_verify_sees_that_dimensions_differ(tmp_path):
    xr.Dataset({"a": (("x", "y"), np.eye(2))}).to_zarr(tmp_path / "in.zarr")
    ars.export(xr.Dataset({"a": (("y", "x"), np.eye(2))}), tmp_path / "out.nc")
    assert "dimensions differ" in str(ars.verify(tmp_path / "in.zarr", tmp_path / "out.nc"))


def test_xarray_reads_a_fill_value_that_was_set_by_hand(tmp_path):
    store = ars.convert({"a": np.array([1.0, -9999])}, tmp_path / "s")
    ars.open(tmp_path / "s", "r+")["a"].attrs["_FillValue"] = -9999
    assert store["a"].attrs["_FillValue"] == -9999
    np.testing.assert_array_equal(in_store(tmp_path / "s")["a"], [1, np.nan])


@pytest.mark.parametrize("make", [weather, odd_types])
@pytest.mark.parametrize("dask", [False, True])
def test_a_dataset_in_memory_keeps_its_meaning(make, dask, tmp_path):
    assert_survives(
        make().chunk(2) if dask else make(), make(), tmp_path, "zarr" if dask else "memmap"
    )


def test_a_dataset_is_stored_with_the_values_that_it_shows(tmp_path):
    data = weather()
    data["third"] = data["rain"] / 3
    data["third"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": 1}
    data["time"].encoding = {"units": "hours since 2001-01-01", "dtype": "i4"}
    data["late"] = data["time"].drop_vars("height") + np.timedelta64(1, "s")
    data["late"].encoding = {"units": "days since 1900-01-01", "dtype": "f4"}
    data.encoding["unlimited_dims"] = {"time", "member"}
    assert_survives(data, data, tmp_path)
    np.testing.assert_array_equal(ars.open(tmp_path / "out.zarr")["third"], data["third"])
    with netCDF4.Dataset(tmp_path / "stored.nc") as file:
        assert (file["time"].units, file["time"].dtype) == ("hours since 2001-01-01", "i4")
        assert file["rain"]._FillValue == -9999
        assert [d.name for d in file.dimensions.values() if not d.isunlimited()] == ["lat"]


def test_other_calendars_and_bounds_survive(tmp_path):
    days = xr.date_range("2000-02-28", periods=4, calendar="360_day", use_cftime=True).values
    data = xr.Dataset(
        {"edges": (("time", "side"), np.stack([days[:3], days[1:]], 1))},
        {"time": ("time", days[1:], {"bounds": "edges"})},
    )
    assert_survives(data, data, tmp_path)
    store = ars.open(tmp_path / "out.zarr")
    assert store["edges"][:, 1].tolist() == store["time"][:].tolist()


def test_a_dataset_that_xarray_opened_is_not_loaded_whole(tmp_path):
    weather().to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc") as data:
        assert_survives(data, weather(), tmp_path)
        assert not data["rain"].variable._in_memory


def test_a_tree_keeps_its_groups_and_their_shared_dimensions(tmp_path):
    child = xr.Dataset({"wind": (("time", "level"), np.ones((4, 2)))}, attrs={"kind": "child"})
    other = xr.Dataset({"depth": ("level", [1, 2, 3])})
    tree = xr.DataTree.from_dict({"/": weather(), "air": child, "sea/deep": other})
    ars.export(ars.convert(tree, tmp_path / "out.zarr"), tmp_path / "out.nc")
    assert_identical(xr.open_datatree(tmp_path / "out.zarr", consolidated=False), tree)
    for engine in ENGINES:
        assert_identical(xr.load_datatree(tmp_path / "out.nc", engine=engine), tree)


@pytest.mark.parametrize("name", ["rain", None, "lat"])
def test_a_data_array_is_one_array_in_a_store_and_whole_in_netcdf(name, tmp_path):
    rain = weather()["rain"].rename(name)
    with pytest.warns(UserWarning, match=r"area, height, lat, time.*to_dataset"):
        stored = ars.convert({"rain": rain}, tmp_path / "out.zarr")
    np.testing.assert_array_equal(stored["rain"], rain)
    assert_identical(in_store(tmp_path / "out.zarr")["rain"].variable, rain.variable)
    ars.export(rain, tmp_path / "out.nc")
    for engine in ENGINES:
        assert_identical(xr.load_dataarray(tmp_path / "out.nc", engine=engine), rain)


def test_datasets_in_a_list_are_joined(tmp_path):
    data = weather()
    ars.convert([data.isel(time=[0, 1]), data.isel(time=[2, 3])], tmp_path / "s", along="time")
    xr.testing.assert_equal(in_store(tmp_path / "s"), data)


def test_a_dataset_for_training_has_only_the_data_variables():
    sample = ars.Dataset(weather()[["rain"]])[2]
    assert list(sample) == ["rain"]


def test_what_cannot_be_stored_is_refused_by_name(tmp_path):
    with pytest.raises(ars.ArrayStoreError, match="reset_index"):
        ars.convert(weather().stack(cell=["lat", "member"]), tmp_path / "s")
    with pytest.raises(ars.ArrayStoreError, match="'things'"):
        ars.convert(xr.Dataset({"things": ("x", np.array(["a", None], object))}), tmp_path / "s")


def test_attributes_that_netcdf_lacks_become_text(tmp_path):
    data = xr.Dataset({"a": ("x", [1], {"grid": np.eye(2)})}, attrs={"run": {"seed": 1}})
    with pytest.warns(UserWarning, match="'run' of /, 'grid' of /a"):
        ars.export(data, tmp_path / "out.nc")
    data.attrs["run"], data["a"].attrs["grid"] = '{"seed": 1}', "[[1.0, 0.0], [0.0, 1.0]]"
    assert_netcdf(tmp_path / "out.nc", data)


def test_plain_arrays_get_dimensions_of_their_own_in_netcdf(tmp_path):
    when = np.array(["2020-01-01", "NaT"], "M8[D]")
    ars.export({"a": np.eye(2), "when": when}, tmp_path / "out.nc")
    want = {"a": (("a_dim0", "a_dim1"), np.eye(2)), "when": ("when_dim0", when)}
    assert_netcdf(tmp_path / "out.nc", xr.Dataset(want))


def test_plain_hdf5_is_exported_as_it_was_under_a_netcdf_name(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["g/flags"], file["g"].attrs["grid"] = [True, False], np.eye(2)
    ars.export(ars.convert(tmp_path / "in.h5", tmp_path / "s"), tmp_path / "out.nc")
    assert_same_file(tmp_path / "out.nc", tmp_path / "in.h5")
    with h5py.File(tmp_path / "out.nc") as file:
        assert not file["g"].id.get_create_plist().get_link_creation_order()


def test_one_name_with_two_lengths_is_two_dimensions(tmp_path):
    levels = {"fine": xr.Variable("x", np.arange(4)), "coarse": xr.Variable("x", np.arange(2))}
    with pytest.warns(UserWarning, match="'x' as /x_2"):
        ars.export(levels, tmp_path / "out.nc")
    want = xr.Dataset({"fine": levels["fine"], "coarse": ("x_2", np.arange(2))})
    assert_netcdf(tmp_path / "out.nc", want)
    ars.export(levels, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert [file[name].dims[0].label for name in file] == ["x", "x"]


def test_a_variable_may_be_named_like_a_dimension_that_it_does_not_have(tmp_path):
    data = {"x": xr.Variable("y", [1, 2, 3]), "a": xr.Variable("x", [4, 5])}
    ars.export(data, tmp_path / "out.nc")
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert {n: v.dimensions for n, v in file.variables.items()} == {"x": ("y",), "a": ("x",)}
    assert ars.verify(data, tmp_path / "out.nc")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("make", [weather, odd_types])
def test_a_netcdf_file_is_identical_in_its_store_and_export(make, engine, tmp_path):
    data = make().drop_vars("half", errors="ignore")
    for variable in data.variables.values():
        variable.attrs = {"level": np.float32(0.1), "step": 2, "words": ["a", "b"], "blank": ""}
    data.to_netcdf(tmp_path / "in.nc", engine=engine)
    assert_survives(tmp_path / "in.nc", xr.load_dataset(tmp_path / "in.nc"), tmp_path)
    assert ars.verify(tmp_path / "in.nc", tmp_path / "stored.nc")


def test_chosen_variables_and_views_keep_their_dimensions(tmp_path):
    data = weather()
    data.to_netcdf(tmp_path / "in.nc")
    with pytest.warns(UserWarning, match="references"):
        ars.export(tmp_path / "in.nc", tmp_path / "some.nc", include=["count", "time"])
    want = data[["count"]].drop_vars("height")
    assert_netcdf(tmp_path / "some.nc", want.drop_attrs(deep=False).assign_attrs(data.attrs))
    file = ars.open(tmp_path / "in.nc")
    views = {"count": file["count"].lazy[1, [3, 0]], "time": file["time"].lazy[[3, 0]]}
    assert_survives(views, want.isel(member=1, time=[3, 0]).drop_attrs(deep=False), tmp_path)


@pytest.fixture
def uneven(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        for name, length in {"time": None, "x": 2, "step": None}.items():
            file.createDimension(name, length)
        file.createVariable("long", "f8", ("time", "step"))[:] = np.ones((4, 3))
        file.createVariable("time", "i4", ("time",))[:3] = [5, 6, 7]
        file.createVariable("short", "f4", ("time", "x"), fill_value=-1)[:2] = np.eye(2)
        file.createVariable("unfilled", "i2", ("time",), fill_value=False)[:1] = 9
        file.createVariable("text", str, ("time",))[0] = "a"
        file.createVariable("empty", "u1", ("step",))
    return tmp_path / "in.nc"


def test_short_variables_are_padded_in_a_store_and_not_in_its_export(uneven, layout, tmp_path):
    ars.export(ars.convert(uneven, tmp_path / "out.zarr", format=layout), tmp_path / "stored.nc")
    assert_identical(in_store(tmp_path / "out.zarr"), xr.load_dataset(uneven, engine="netcdf4"))
    with h5py.File(uneven) as before, h5py.File(tmp_path / "stored.nc") as after:
        assert {n: d.shape for n, d in after.items()} == {n: d.shape for n, d in before.items()}
    assert ars.verify(uneven, tmp_path / "out.zarr") and ars.verify(uneven, tmp_path / "stored.nc")


def test_padding_goes_along_the_right_axis(uneven, tmp_path):
    with netCDF4.Dataset(uneven, "a") as file:
        file.createVariable("across", "f4", ("x", "time"), fill_value=-1)[:, :2] = np.eye(2)
    store = ars.convert(uneven, tmp_path / "s")
    assert store["across"][:].tolist() == [[1, 0, -1, -1], [0, 1, -1, -1]]


def test_what_is_written_in_the_padding_is_exported(uneven, tmp_path):
    ars.convert(uneven, tmp_path / "s")
    ars.open(tmp_path / "s", "r+")["short"][3, 1] = 8
    assert not ars.verify(uneven, tmp_path / "s")
    assert ars.export(tmp_path / "s", tmp_path / "out.nc")["short"][:, 1].tolist() == [0, 1, -1, 8]


def test_names_that_no_directory_can_have_are_reported(tmp_path):
    data = xr.Dataset({"T": ("t", [1.0, 2]), "u:mean": ("t", [3, 4])}, {"t": [10, 20]})
    data.to_netcdf(tmp_path / "in.nc")
    with pytest.warns(UserWarning, match="'T' as '~T~.*'u:mean' as '~u_mean~"):
        store = ars.convert(tmp_path / "in.nc", tmp_path / "s")
    seen = in_store(tmp_path / "s")
    assert_identical(seen.rename(dict(zip(sorted(seen), ["T", "u:mean"], strict=True))), data)
    ars.export(store, tmp_path / "out.nc")
    assert_netcdf(tmp_path / "out.nc", data)


@st.composite
def datasets(draw):
    sizes = {name: draw(st.integers(1, 3)) for name in "xyz"}
    rng, variables = np.random.default_rng(draw(st.integers(0, 99))), {}
    for name in draw(st.lists(st.sampled_from("abcxy"), min_size=1, max_size=4, unique=True)):
        axes = draw(st.permutations("xyz"))[: draw(st.integers(0, 3))]
        axes = [name] if name in sizes else axes
        dtype = np.dtype(draw(st.sampled_from(TYPES)))
        values = np.asarray(rng.integers(0, 200, [sizes[axis] for axis in axes])).astype(dtype)
        encoding = {}
        if dtype.kind == "f":
            values = np.where(values < 50, dtype.type("nan"), values)
            encoding = draw(st.sampled_from([{}, {"_FillValue": -9999}, {"_FillValue": None}]))
        attrs = draw(st.dictionaries(st.sampled_from("pq"), st.sampled_from([1, 0.1, "é", [1, 2]])))
        variables[name] = xr.Variable(axes, values, attrs, encoding)
    data = xr.Dataset(variables)
    return data.set_coords(draw(st.lists(st.sampled_from(sorted(variables)), max_size=1)))


@settings(max_examples=max(10, settings.default.max_examples // 2))
@given(
    datasets(), st.sampled_from(["memory", "netcdf4", 2, 3]), st.sampled_from(["memmap", "zarr"])
)
def test_generated_datasets_survive_from_every_source(tmp_path_factory, data, form, layout):
    directory = tmp_path_factory.mktemp("generated")
    source, want = directory / "in", data
    if form == "netcdf4":
        data.to_netcdf(source, engine=form)
        want = xr.load_dataset(source, engine=form)
    elif form != "memory":
        data.to_zarr(source, zarr_format=form)
        want = in_store(source)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="arraystore")
        assert_survives(data if form == "memory" else source, want, directory, layout)
