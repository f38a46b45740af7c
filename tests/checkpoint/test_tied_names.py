"""A checkpoint's tied array, under each of its paths."""

import enum
import shutil

import numpy as np
import pytest

import gpuarr
from gpuarr import checkpoint
from tests.support.samples import assert_same

W = np.arange(6.0)
Side = enum.Enum("Side", "LEFT")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    # Enough arrays for an index of several pages, of which a load by name reads one.
    others = [np.array(n) for n in range(600)]
    state = {"embed": W, "head": W, "more": {(Side.LEFT, 1): [W]}, "others": others}
    checkpoint.save(state, path := tmp_path_factory.mktemp("tied") / "c.h5", sync=False)
    return path


@pytest.fixture
def path(saved, tmp_path):
    return shutil.copyfile(saved, tmp_path / "c.h5")


def test_each_way_of_reading_finds_it(path):
    loaded = gpuarr.load(path, "cpu")
    for name in ("head", "more/LEFT,1/0"):
        assert loaded[name] is loaded["embed"]
        assert_same(gpuarr.load(path, "cpu", name=name), W)
        assert_same(gpuarr.load(path, out={name: np.zeros(6)})[name], W)
        with gpuarr.open(path) as file:
            assert name in file and "tail" not in file
            assert_same(file[name][2:], W[2:])
    with pytest.raises(KeyError, match="tail"):
        gpuarr.load(path, name="tail")


def test_an_edit_changes_it_under_every_name_or_is_refused(path):
    with gpuarr.open(path, mode="r+") as file:
        file["head"][...] = W + 1
        with pytest.raises(ValueError, match="tied to 'embed'"):
            file["head"] = W
        with pytest.raises(ValueError, match="tied to 'embed'"):
            del file["head"]
        file["new"] = W
    loaded = checkpoint.load(path)
    assert loaded["embed"] is loaded["head"]
    assert_same(loaded["head"], W + 1)


def test_a_copy_keeps_the_tie_unless_it_has_an_array_of_that_name(path):
    with gpuarr.open(path) as file:
        gpuarr.save(file, same := path.with_name("same.h5"))
        gpuarr.save({**file, "head": -W}, apart := path.with_name("apart.h5"))
    tied, untied = checkpoint.load(same), checkpoint.load(apart)
    assert tied["embed"] is tied["head"]
    assert_same(untied["embed"], W)
    assert_same(untied["head"], -W)
