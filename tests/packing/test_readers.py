"""What `pack` reads from a file of each format, and what it refuses."""

import contextlib
import os
import pickle
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr.packing import torch_files

torch = pytest.importorskip("torch")


def packed(sources, path, **options):
    gpuarr.pack(sources, path, **options)
    return gpuarr.load(path, "cpu")


def test_each_format_gives_its_array(folder, out):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    rows = np.arange(36, dtype=np.float16).reshape(6, 2, 3)
    np.save(folder / "0.npy", rows[0])
    np.save(folder / "1.npy", np.asfortranarray(rows[1]))
    np.savez_compressed(folder / "2.npz", x=rows[2])
    save_file({"x": rows[3]}, folder / "3.safetensors")
    torch.save(torch.from_numpy(rows)[4], folder / "4.PT")
    torch.save({"x": torch.tensor(rows[5])}, folder / "5.pth", _use_new_zipfile_serialization=False)
    data = packed(folder, out)["data"]
    assert data.dtype == rows.dtype
    np.testing.assert_array_equal(data, rows)


@pytest.mark.parametrize("key", ["a/33", ("a", 33), ["a", "33"]])
def test_a_key_reaches_into_each_format(folder, out, key):
    save_file = pytest.importorskip("safetensors.torch").save_file
    rows = torch.arange(8.0).reshape(4, 2)
    torch.save({"a": {33: rows[0]}, "b": None}, folder / "0.pt")
    torch.save({"a": [None] * 33 + [rows[1]]}, folder / "1.pt")
    np.savez(folder / "2.npz", **{"a/33": rows[2], "b": np.array([None])})
    save_file({"a/33": rows[3], "b": torch.zeros(3).bfloat16()}, folder / "3.safetensors")
    np.testing.assert_array_equal(packed(folder, out, key=key)["data"], rows)


def test_without_a_key_every_part_is_kept(folder, out):
    for number in range(2):
        torch.save({"id": f"p{number}", "m": {6: torch.ones(2) * number}}, folder / f"{number}.pt")
    result = packed(folder, out)
    assert list(result) == ["id", "m/6", "names"]
    assert (result["id"], result["m/6"].tolist()) == (["p0", "p1"], [[0, 0], [1, 1]])


def test_a_missing_key_lists_the_keys_there_are(folder, out):
    torch.save({"mean": {6: torch.ones(1), 33: torch.ones(1)}}, folder / "p.pt")
    with pytest.raises(KeyError, match=r"p\.pt: it has no key 34 under 'mean'.* are 6, 33"):
        gpuarr.pack(folder, out, key=("mean", 34))
    assert os.listdir(out.parent) == ["in"]


def tensors():
    base = torch.arange(24.0).reshape(4, 6)
    kinds = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128"
    yield from (base.to(getattr(torch, kind)) for kind in kinds.split())
    yield from (base.T, base[1:, ::2], base[2, 3], base[:0], base[1].expand(2, 6))
    yield torch.nn.Parameter(base)


def test_plain_tensors_need_no_torch_and_match_it(folder, monkeypatch):
    for tensor in tensors():
        torch.save({"x": tensor}, folder / "x.pt")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", None)
            found = torch_files.read_torch((folder / "x.pt").read_bytes())["x"]
        assert (f"torch.{found.dtype}", found.shape) == (str(tensor.dtype), tensor.shape)
        assert found.tolist() == tensor.tolist()


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor([1 + 2j]).conj(), np.array([1 - 2j], np.complex64)),
        (torch.tensor([1.5]).to(torch.float8_e5m2), np.array([1.5], ml_dtypes.float8_e5m2)),
        (torch.tensor([7], dtype=torch.uint16), np.array([7], np.uint16)),
    ],
)
def test_other_tensors_go_through_torch(folder, out, tensor, expected):
    torch.save(tensor, folder / "x.pt")
    data = packed(folder, out)["data"]
    assert (data.dtype, data.tobytes()) == (expected.dtype, expected.tobytes())


def test_a_dtype_is_not_taken_for_text(folder, out):
    for dtype in (torch.float8_e5m2, torch.uint16, torch.float32, torch.FloatStorage):
        torch.save({"x": torch.ones(2), "dtype": dtype}, folder / "x.pt")
        with pytest.raises(TypeError, match="'dtype'"):
            gpuarr.pack(folder, out)
        assert packed(folder, out, key="x")["data"].tolist() == [[1, 1]]


@pytest.mark.parametrize("second", ["again", "pickle"])
@pytest.mark.parametrize("first", ["zip", "old", "npz"])
def test_a_file_with_more_data_after_it_is_refused(folder, out, first, second):
    with open(folder / ("a.npz" if first == "npz" else "a.pt"), "wb") as file:
        for _ in range(2 if second == "again" else 1):
            if first == "npz":
                np.savez(file, x=np.ones(2))
            else:
                torch.save(torch.ones(2), file, _use_new_zipfile_serialization=first == "zip")
        if second == "pickle":
            pickle.dump({"step": 3}, file)
    with pytest.raises(gpuarr.UnsupportedError, match="holds more data"):
        gpuarr.pack(folder, out)


def test_a_pt_file_saved_without_checksums(folder, out):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), folder / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert packed(folder, out)["data"].tolist() == [[1, 1, 1]]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_file_runs(folder, out, tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    torch.save({"x": payload}, folder / "1.pt")
    (folder / "2.pt").write_bytes(pickle.dumps(payload, 2))
    np.save(folder / "3.npy", np.array([payload]))
    np.savez(folder / "4.npz", x=np.array([payload]))
    for path in folder.iterdir():
        with pytest.raises(gpuarr.UnsupportedError, match=r"weights_only|never unpickles"):
            gpuarr.pack([path], out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_a_tensor_larger_than_its_storage(folder, out, tmp_path, kept_bytes):
    torch.save(torch.ones(100), tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as old, zipfile.ZipFile(folder / "x.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: kept_bytes if name.endswith("/0") else None])
    with pytest.raises(gpuarr.CorruptFileError, match="outside its storage"):
        gpuarr.pack(folder, out)


def test_a_damaged_pt_file_never_gives_other_values(folder):
    torch.save({"x": torch.arange(6.0)}, folder / "x.pt")
    good = (folder / "x.pt").read_bytes()
    for position in range(0, len(good), 3):
        damaged = good[:position] + bytes([good[position] ^ 0x21]) + good[position + 1 :]
        with contextlib.suppress(gpuarr.GpuarrError):
            assert torch_files.read_torch(damaged)["x"].tolist() == list(range(6)), position


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_bare_storage_is_not_taken_for_a_pair(folder, out):
    torch.save(torch.ones(2).storage(), folder / "a.pt")
    with pytest.raises(TypeError, match="a torch storage"):
        gpuarr.pack(folder, out)


@pytest.mark.parametrize("numbers", [[2**63 + 1, -1], [[0.5], [2**53 + 1]]])
def test_integers_in_a_list_are_never_rounded(folder, out, numbers):
    torch.save(numbers, folder / "a.pt")
    with pytest.raises(ValueError, match="would round"):
        gpuarr.pack(folder, out)
    torch.save([2**60, 1e300, np.inf], folder / "a.pt")
    gpuarr.pack(folder, out)
    assert gpuarr.load(out, "cpu")["data"].tolist() == [[2**60, 1e300, np.inf]]


@pytest.mark.parametrize("suffix", ["jpg", "pt", "npy", "npz", "safetensors"])
def test_a_git_lfs_pointer_is_named(folder, out, suffix):
    (folder / f"1.{suffix}").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(gpuarr.UnsupportedError, match=rf"1\.{suffix}: .*git lfs pull"):
        gpuarr.pack(folder, out)


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("dtype", ["float32", "uint16", "float8_e5m2"])
def test_plain_tensors_in_any_pickle_protocol(folder, out, protocol, dtype):
    tensor = torch.arange(7).to(getattr(torch, dtype))[1::2]
    torch.save(tensor, folder / "1.pt", pickle_protocol=protocol)
    data = packed(folder, out)["data"]
    assert (data.dtype.name, data.tolist()) == (dtype, [[1, 3, 5]])


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_protocol_that_torch_refuses_is_not_called_damage(folder, out, zipped):
    options = {"pickle_protocol": 4, "_use_new_zipfile_serialization": zipped}
    torch.save({"x": torch.ones(2), "size": torch.Size([2])}, folder / "1.pt", **options)
    with pytest.raises(gpuarr.UnsupportedError, match="protocol 4"):
        gpuarr.pack(folder, out)
