"""The software that wrote a file reads its export, and xarray reads a converted netCDF file."""

import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from hdf5_oracle import assert_same_file, there_and_back

netCDF4 = pytest.importorskip("netCDF4")
tables = pytest.importorskip("tables")


@pytest.fixture
def netcdf(tmp_path):
    with netCDF4.Dataset(tmp_path / "original.nc", "w") as file:
        file.title = "Weather"
        for name, length in {"time": None, "lat": 3, "bounds": 2, "site": 2, "letters": 4}.items():
            file.createDimension(name, length)

        def variable(name, kind, dimensions, values, fill_value=None, **attributes):
            made = file.createVariable(name, kind, dimensions, fill_value=fill_value)
            made.setncatts(attributes)
            made[...] = values

        gaps = np.ma.masked_equal(np.arange(12.0).reshape(4, 3), 5)
        variable("time", "f8", ["time"], range(4), units="days since 2000-01-01")
        variable("lat", "f4", ["lat"], [-1, 0, 1], np.nan)
        variable("site", "S1", ["site", "letters"], np.array([list("Oslo"), list("Lima")], "S1"))
        variable("edges", "i4", ["lat", "bounds"], np.ones((3, 2)))
        variable("height", "f8", [], 2.0)
        variable("label", str, ["lat"], np.array(["a", "é", ""], object))
        variable("rain", "f4", ["time", "lat"], gaps, 1e20, coordinates="height")
        packing = {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}
        variable("packed", "i2", ["time", "lat"], gaps, -999, **packing)
        variable("bounds", "i1", ["lat"], [1, 2, 3], missing_value=np.int8(2))
        inner = file.createGroup("inner")
        inner.createVariable("wind", "f8", ["time"], compression="zlib")[:] = range(4)
    return tmp_path / "original.nc"


@pytest.mark.parametrize("group", [None, "inner"])
def test_netcdf_reads_the_export_of_its_file(netcdf, layout, group):
    _, copy = there_and_back(netcdf, layout)
    options = {"engine": "netcdf4", "group": group}
    xr.testing.assert_identical(
        xr.load_dataset(copy, **options), xr.load_dataset(netcdf, **options)
    )
    with netCDF4.Dataset(copy, "a") as file:
        assert file.dimensions["time"].isunlimited()
        file["time"][4] = 4


@pytest.mark.parametrize("group", [None, "inner"])
def test_xarray_sees_the_same_dataset_in_a_converted_netcdf_file(netcdf, layout, group):
    there_and_back(netcdf, layout)
    got = xr.open_zarr(netcdf.with_suffix(".zarr"), group=group, consolidated=False, chunks=None)
    want = xr.load_dataset(netcdf, engine="netcdf4", group=group)
    assert dict(got.sizes) == dict(want.sizes) and set(got.coords) == set(want.coords)
    assert set(got.variables) == set(want.variables)
    for name, variable in want.variables.items():
        assert got[name].dims == variable.dims
        if variable.dtype.kind == "f":
            # JSON cannot say that a scale factor is float32, so xarray unpacks to float64.
            np.testing.assert_allclose(got[name], variable, 0, 1e-6 if name == "packed" else 0)
        else:
            assert got[name].values.tolist() == variable.values.tolist()


def test_plugin_filters_work_although_netcdf4_was_imported_first(tmp_path):
    plugins = {"blosc": hdf5plugin.Blosc(), "bzip2": hdf5plugin.BZip2(), "zstd": hdf5plugin.Zstd()}
    with h5py.File(tmp_path / "original.h5", "w") as file:
        for name, options in plugins.items():
            file.create_dataset(name, data=np.arange(1000), **options)
    program = "import netCDF4, arraystore; arraystore.export('original.h5', 'out.h5')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same_file(tmp_path / "out.h5", tmp_path / "original.h5")


def test_pandas_reads_and_queries_the_export_of_its_file(tmp_path, layout):
    frame = pd.DataFrame(
        {"n": range(5), "text": list("abcde"), "when": pd.date_range("2020", periods=5)}
    )
    frame.to_hdf(tmp_path / "original.h5", key="fixed")
    frame.to_hdf(
        tmp_path / "original.h5", key="table", format="table", data_columns=["n"], complevel=3
    )
    _, copy = there_and_back(tmp_path / "original.h5", layout)
    pd.testing.assert_frame_equal(pd.read_hdf(copy, "fixed"), frame)
    pd.testing.assert_frame_equal(pd.read_hdf(copy, "table", where="n > 2"), frame[3:])


def test_pytables_reads_and_extends_the_export_of_its_file(tmp_path, layout):
    with tables.open_file(tmp_path / "original.h5", "w", title="Made by PyTables") as file:
        blosc = tables.Filters(5, "blosc:zstd")
        file.create_earray("/", "grows", obj=np.ones((3, 2)), filters=blosc).attrs.note = {"a": 1}
        file.create_vlarray("/", "objects", tables.ObjectAtom()).append({"b": 2})
        columns = {"flag": tables.BoolCol(), "time": tables.Time64Col()}
        file.create_table("/", "table", columns).append([(True, 1.5)])
    with tables.open_file(there_and_back(tmp_path / "original.h5", layout)[1], "a") as file:
        file.root.grows.append(np.zeros((1, 2)))
        assert file.root.grows[:, 0].tolist() == [1, 1, 1, 0]
        assert (file.title, file.root.grows.attrs.note) == ("Made by PyTables", {"a": 1})
        assert file.root.objects[0] == {"b": 2} and file.root.table[:].tolist() == [(True, 1.5)]
