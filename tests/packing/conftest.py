import os
from pathlib import Path

import pytest

import gpuarr


@pytest.fixture
def touch(tmp_path, monkeypatch):
    """Makes files in an empty working folder. Each holds its own path."""
    monkeypatch.chdir(tmp_path)

    def touch(*paths):
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(path))
        return list(paths)

    return touch


@pytest.fixture
def labelled(touch):
    """Packs, and returns the labels and the classes."""

    def pack(sources, path="out.h5", **options):
        gpuarr.pack(sources, path, **options)
        with gpuarr.open(path) as file:
            return file["labels"][:].tolist(), file.attrs.get("classes")

    return pack


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"
