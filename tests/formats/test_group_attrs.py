"""Stock readers find a group's attributes on the group, and gpuarr among the file's."""

import h5py
import hdf5plugin  # noqa: F401  (registers the Blosc2 filter)
import numpy as np
import pytest

import gpuarr
from tests.support import cli_runner

run = cli_runner.run

ATTRS = {"title": "sea", "run/step": 0.5, "run/tags": ["a", "bc"], "about/lab/room": 7}


@pytest.fixture
def copy(run):
    with h5py.File("in.h5", "w") as file:
        file["run/x"] = np.arange(4)
        file.attrs["title"] = "sea"
        file["run"].attrs.update(step=np.float32(0.5), tags=["a", "bc"])
        file.create_group("about/lab").attrs["room"] = 7
    assert run("convert in.h5 a.h5").status == 0


def shown(path, group):
    with h5py.File(path) as file:
        return {n: v for n, v in file[group].attrs.items() if not n.startswith("__gpuarr")}


def test_a_copy_of_a_copy_has_them_on_the_groups(run, copy):
    assert run("convert a.h5 b.h5").status == 0
    gpuarr.save(gpuarr.open("b.h5"), "c.h5")
    for path in ("a.h5", "b.h5", "c.h5"):
        assert gpuarr.open(path).attrs == ATTRS
        assert (shown(path, "/"), shown(path, "about/lab")) == ({"title": b"sea"}, {"room": 7})
        assert shown(path, "run")["step"].dtype == "f4"
        assert shown(path, "run")["tags"].tolist() == [b"a", b"bc"]
        assert run(f"verify {path}").status == 0
    assert run("convert a.h5 bare.h5 --drop-attrs").status == 0
    with h5py.File("bare.h5") as file:
        assert (list(file), dict(file["run"].attrs)) == (["run"], {})


def test_edits_reach_the_groups(run, copy):
    with gpuarr.open("a.h5", mode="r+") as file:
        file.attrs["run/step"] = 2
        del file.attrs["about/lab/room"], file.attrs["run/tags"], file["run/x"]
    assert (shown("a.h5", "/"), shown("a.h5", "run")) == ({"title": b"sea"}, {"step": 2})
    assert gpuarr.open("a.h5").attrs == {"title": "sea", "run/step": 2}
    with gpuarr.open("a.h5", mode="r+") as file:
        del file.attrs["run/step"]
    with gpuarr.open("a.h5", mode="r+") as file:
        file["run"], file.attrs["run/step"] = np.ones(2), 3
    assert gpuarr.open("a.h5").attrs == {"title": "sea", "run/step": 3}


def test_another_programs_edits_stand(run, copy):
    with h5py.File("a.h5", "a") as file:
        file["run"].attrs.update(step=3, new=4)
        del file["about"]
    expected = {"title": "sea", "run/step": 3, "run/tags": ["a", "bc"], "run/new": 4}
    assert gpuarr.open("a.h5").attrs == expected
    with gpuarr.Writer("a.h5", mode="a") as writer:
        writer.append({"run/x": np.arange(2)})
    assert run("convert a.h5 b.h5").status == 0
    assert gpuarr.open("a.h5").attrs == gpuarr.open("b.h5").attrs == expected


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_netcdfs_readers_find_the_same_tree(run, engine):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip({"netcdf4": "netCDF4"}.get(engine, engine))
    tree = xarray.DataTree.from_dict(
        {
            "/": xarray.Dataset({"depth": ("z", [1.0, 2])}, attrs={"title": "sea"}),
            "run": xarray.Dataset({"t": ("x", [3, 4, 5])}, attrs={"step": np.float32(0.5)}),
            "about/lab": xarray.Dataset(attrs={"room": "B7"}),
        }
    )
    tree.to_netcdf("in.nc", engine=engine)
    assert run("convert in.nc converted.h5 --codec gzip").status == 0
    gpuarr.save(tree, "saved.h5", codec="gzip")
    for path in ("converted.h5", "saved.h5"):
        with xarray.open_datatree(path, engine=engine) as found:
            for owner in (found, found["depth"], found["run/t"]):
                owner.attrs = {n: v for n, v in owner.attrs.items() if "__gpuarr" not in n}
            xarray.testing.assert_identical(found, tree)
