"""`pack` on files: which ones, in what order, with what labels, and how many at once."""

import os
import runpy
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpuarr
from gpuarr.packing import prefetch, sources
from gpuarr.storage.local import LocalFile
from tests.support.samples import resources

torch = pytest.importorskip("torch")


def write_files(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))


def write_rows(folder, count):
    rows = np.arange(count * 3, dtype=np.float32).reshape(count, 3)
    for number, row in enumerate(rows):
        np.save(folder / f"{number}.npy", row)
    return rows


def packed(sources, path, **options):
    gpuarr.pack(sources, path, **options)
    return gpuarr.load(path, "cpu")


def test_the_embeddings_example_runs(capsys):
    example = Path(__file__).parents[2] / "examples" / "pack_embeddings.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "from protein0.pt to protein299.pt" in capsys.readouterr().out


def test_the_benchmark_runs_and_checks_its_results(tmp_path):
    from bench.options import Options
    from bench.report import Report
    from bench.suites import pack

    report = Report("pack", tmp_path)
    pack.run(Options(tmp_path, mib=0.05, repeats=1), report)
    assert report.failures == []
    assert [target.as_stated for target in report.targets] == [False] * 3


def test_a_folder_packs_in_natural_order_without_hidden_files(folder, out):
    names = ["a/2.jpg", "a/10.jpg", "a-b.jpg", "B1.jpg", "b02.jpg", "b2.jpg", "b10.jpg", "é.jpg"]
    write_files(folder, *names, ".DS_Store", "a/._2.jpg", ".git/x", "Thumbs.db", "__MACOSX/y")
    result = packed(folder, out)
    assert result == {"data": [name.encode() for name in names], "names": names}
    assert sorted(os.listdir(out.parent)) == ["in", "out.h5"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.jpg", ["9.jpg", "10.jpg"]),
        ("**/*.jpg", ["9.jpg", "10.jpg", "a/1.jpg"]),
        ("**", ["9.jpg", "10.jpg", "a/1.jpg", "a/2.png"]),
        ("a*", ["a/1.jpg", "a/2.png"]),
        ("a/?.png", ["2.png"]),
        ("9.jpg", ["9.jpg"]),
    ],
)
def test_globs(folder, out, pattern, names):
    write_files(folder, "10.jpg", "9.jpg", "a/1.jpg", "a/2.png", ".a.jpg")
    assert packed(folder / pattern, out)["names"] == names


def test_a_folder_whose_name_looks_like_a_glob(folder, out):
    write_files(folder, "run[1]/x")
    assert packed(folder / "run[1]", out)["names"] == ["x"]


@pytest.mark.parametrize("container", [list, tuple, iter, np.array, dict.fromkeys, set])
def test_paths_keep_their_order_unless_they_have_none(folder, out, container, monkeypatch):
    write_files(folder, "b/10", "a/1", "b/2", "b/.DS_Store")
    monkeypatch.chdir(folder.parent)
    paths = container(["in/b/10", "in/a/1", "in/b/.DS_Store", str(folder / "b/2")])
    names = packed(paths.keys() if isinstance(paths, dict) else paths, out)["names"]
    assert names == (["a/1", "b/2", "b/10"] if container is set else ["b/10", "a/1", "b/2"])


def test_links_are_followed_but_not_in_circles(folder, out, tmp_path):
    write_files(tmp_path, "elsewhere/1", "in/a/2")
    (folder / "b").symlink_to(tmp_path / "elsewhere")
    (folder / "a" / "up").symlink_to(folder)
    assert packed(folder, out)["names"] == ["a/2", "b/1"]


def test_a_name_that_is_not_utf8(folder, out):
    write_files(folder, os.fsdecode(b"caf\xe9"))
    assert packed(folder, out) == {"data": [b"caf\xe9"], "names": ["caf\\xe9"]}


@pytest.mark.parametrize("way", ["folder", "glob", "list"])
def test_the_output_inside_the_source_is_never_a_source(folder, way):
    rows = write_rows(folder, 4)
    (folder / "3.npy").write_bytes(b"")

    def pack():
        sources = {"folder": folder, "glob": folder / "*", "list": sorted(folder.iterdir())}[way]
        return gpuarr.pack(sources, folder / "0.h5")

    with pytest.raises(gpuarr.CorruptFileError):
        pack()
    np.save(folder / "3.npy", rows[3])
    assert [pack().resumed_rows, pack().resumed_rows] == [3, 0]
    np.testing.assert_array_equal(gpuarr.load(folder / "0.h5", "cpu", name="data"), rows)


@pytest.mark.parametrize("source", ["missing", "in", "in/*.pt"])
def test_nothing_to_pack(folder, out, source):
    with pytest.raises(FileNotFoundError, match="to pack"):
        gpuarr.pack(folder.parent / source, out)


def test_every_kind_of_bad_file_is_listed_when_skipping(folder, out):
    rows = write_rows(folder, 12)
    np.save(folder / "0.npy", np.zeros(4, np.float32))  # the first does not set the shape
    np.save(folder / "2.npy", np.zeros(3, np.float64))
    (folder / "4.npy").write_bytes((folder / "4.npy").read_bytes()[:-1])
    torch.save(torch.full((3,), 1.5), folder / "flipped.pt")
    good = (folder / "flipped.pt").read_bytes()
    (folder / "flipped.pt").write_bytes(good.replace(b"\0\0\xc0\x3f", b"\0\0\xc1\x3f", 1))
    (folder / "cut.pt").write_bytes(good[:500])
    write_files(folder, "00README", "x.npz", "x.safetensors")
    (folder / "gone.npy").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.npy")
    report = gpuarr.pack(folder, out, on_error="skip")
    reasons = dict(report.skipped)
    expected = {
        "0.npy": "float32 (4,) here, but float32 (3,) in the others",
        "00README": "bytes here",
        "2.npy": "float64 (3,) here",
        "gone.npy": "No such file",
        "pipe.npy": "regular file",
    } | dict.fromkeys(["4.npy", "cut.pt", "flipped.pt", "x.npz", "x.safetensors"], "damaged")
    assert reasons.keys() == expected.keys()
    assert all(text in reasons[name] for name, text in expected.items()), reasons
    assert str(report).endswith("9 rows, 10 skipped")
    np.testing.assert_array_equal(gpuarr.load(out, "cpu")["data"], np.delete(rows, [0, 2, 4], 0))
    assert sorted(os.listdir(out.parent)) == ["in", "out.h5"]


def test_skipping_everything_is_an_error(folder, out):
    write_rows(folder, 2)
    with pytest.raises(ValueError, match=r"every sample was skipped: 0\.npy.*no key 'x'"):
        gpuarr.pack(folder, out, key="x", on_error="skip")
    assert os.listdir(out.parent) == ["in"]


def test_lengths_that_clearly_vary_are_ragged_and_a_stray_one_is_not(folder, out):
    def lengths(*counts, **options):
        for number, count in enumerate(counts):
            np.save(folder / f"{number}.npy", np.ones((count, 2)))
        return [len(row) for row in packed(folder, out, resume=False, **options)["data"]]

    assert lengths(1, 5, 0, 2) == [1, 5, 0, 2]
    assert lengths(2, 2, 3, 2, ragged=True) == [2, 2, 3, 2]
    with pytest.raises(ValueError, match=r"2\.npy: .*declare it ragged"):
        lengths(2, 2, 3, 2)
    with pytest.raises(ValueError, match=r"1\.npy"):
        lengths(1, 5, 0, 2, ragged=False)


def test_labels_from_folders_follow_their_rows_through_a_shuffle(folder, out):
    names = [f"{kind}/{'deep/' * (n % 2)}{n}.jpg" for kind in (1, 2, 10) for n in range(20)]
    write_files(folder, *names)
    result = packed(folder, out, labels="folder", shuffle=True)
    with gpuarr.open(out) as file:
        classes = file.attrs["classes"]
    assert classes == ["1", "2", "10"]
    assert result["labels"].dtype == np.int64
    assert sorted(result["names"]) == sorted(names)
    assert [classes[n] for n in result["labels"]] == [n.split("/")[0] for n in result["names"]]
    assert [data.decode() for data in result["data"]] == result["names"]
    assert set(result["labels"][:15]) == {0, 1, 2}
    assert packed(folder, out, shuffle=True)["names"] == result["names"]
    assert packed(folder, out, shuffle=True, seed=1)["names"] != result["names"]


def test_a_file_beside_the_class_folders_has_no_label(folder, out):
    write_files(folder, "cat/1.jpg", "notes.txt")
    with pytest.raises(ValueError, match=r"notes\.txt: .*no label"):
        gpuarr.pack(folder, out, labels="folder")


def test_a_mapping_of_labels_may_name_files_in_any_way(folder, out, monkeypatch):
    write_files(folder, *(f"a/{n}.jpg" for n in range(6)), "b/6.jpg")
    monkeypatch.chdir(folder.parent)
    keys = ["a/0.jpg", "1.jpg", 2, "a/3", folder / "a/4.jpg", "in/a/5.jpg", "6"]
    labels = dict(zip(keys, [0, 1, 2.5, 3, 4, 5, 6], strict=True))
    assert packed(folder, out, labels=labels)["labels"].tolist() == list(labels.values())


def test_labels_find_a_name_as_macos_spells_it(folder, out):
    write_files(folder, "e\u0301.jpg")
    assert packed(folder, out, labels={"\u00e9": 7})["labels"].tolist() == [7]


def test_labels_that_are_missing_or_ambiguous(folder, out):
    write_files(folder, "a/1.jpg", "b/1.jpg")
    with pytest.raises(ValueError, match="fits several files"):
        gpuarr.pack(folder, out, labels={"1.jpg": 0})
    with pytest.raises(KeyError, match=r"no entry for 'b/1\.jpg'"):
        gpuarr.pack(folder, out, labels={"a/1.jpg": 0})
    with pytest.raises(TypeError, match="mixes text with nan"):
        gpuarr.pack(folder, out, labels={"a/1.jpg": "cat", "b/1.jpg": float("nan")})


def test_many_reads_are_in_flight_once_one_is_slow(folder, out, monkeypatch):
    rows = write_rows(folder, 65)
    together, real = threading.Barrier(32, timeout=30), LocalFile.for_reading

    def open_together(path):
        if path.endswith("/0.npy"):
            time.sleep(0.02)
        elif path.endswith(".npy"):
            together.wait()
        return real(path)

    monkeypatch.setattr(LocalFile, "for_reading", open_together)
    np.testing.assert_array_equal(packed(folder, out)["data"], rows)


def test_reads_in_flight_stay_within_the_budget(folder, out, monkeypatch):
    sizes, read, parsed, ahead = [3] * 20 + [0, 50, 0] + [3] * 20, [], [], []
    rows = [np.full(size * 100_000, number, np.uint8) for number, size in enumerate(sizes)]
    for number, row in enumerate(rows):
        np.save(folder / f"{number}.npy", row)
    read_to_mapping, read_value = sources._read_to_mapping, sources.read_value

    def noting_reads(file, size):
        read.append(size)
        return read_to_mapping(file, size)

    def noting_parses(name, data, key):
        parsed.append(len(data))
        ahead.append(sum(read) - sum(parsed))
        return read_value(name, data, key)

    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 1_000_000)
    monkeypatch.setattr(sources, "_read_to_mapping", noting_reads)
    monkeypatch.setattr(sources, "read_value", noting_parses)
    found = packed(folder, out, workers=8, ragged="data")["data"]
    assert all(np.array_equal(*pair) for pair in zip(found, rows, strict=True))
    assert len(read) == 41
    assert sum(size > 1_000_000 for size in ahead) <= 1  # the one that is larger than the budget
    assert not resources()[0]


def test_progress(folder, out, capsys):
    write_rows(folder, 3)
    calls = []
    gpuarr.pack(folder, out, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 3), (2, 3), (3, 3)]
    assert capsys.readouterr() == ("", "")
    gpuarr.pack(folder, out, progress=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "ignore"},
        {"workers": 0},
        {"labels": "folders"},
        {"key": 1.5},
        {"ragged": "typo"},
        {"codec": "brotli"},
        {"seed": -1},
        {"progress": "yes"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_named(folder, out, options):
    write_rows(folder, 1)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gpuarr.pack(folder, out, **options)
    assert os.listdir(out.parent) == ["in"]


def test_large_files_stay_out_of_the_reading_threads_heaps(folder, out, monkeypatch):
    contents = [np.random.default_rng(n).bytes(300_000 + n) for n in range(6)]
    for number, content in enumerate(contents):
        (folder / f"{number}.bin").write_bytes(content)
    read_at, threads = LocalFile.read_at, set()

    def noting_thread(file, offset, size):
        threads.add(threading.current_thread())
        return read_at(file, offset, size)

    monkeypatch.setattr(LocalFile, "read_at", noting_thread)
    gpuarr.pack(folder, out, workers=3)
    assert threads <= {threading.current_thread()}
    assert gpuarr.load(out, "cpu")["data"] == contents


def test_labels_that_conflict_or_look_alike_do_not_pass_silently(folder, out):
    pandas = pytest.importorskip("pandas")
    write_files(folder, "a.jpg", "b.jpg")
    with pytest.raises(ValueError, match="'a' has two labels, 'cat' and 'dog'"):
        gpuarr.pack(folder, out, labels=pandas.Series(["cat", "dog", "dog"], ["a", "a", "b"]))
    with pytest.warns(UserWarning, match="look alike") as warned:
        gpuarr.pack(folder, out, labels={"a": "cat", "b": "cat "})
    assert warned[0].filename == __file__


def test_a_glob_in_a_folder_with_brackets(folder, out):
    write_files(folder, "scans [2]/a/1.jpg", "scans 2/a/2.jpg")
    assert packed(folder / "scans [2]/*/*.jpg", out)["names"] == ["a/1.jpg"]
    assert packed(folder / "scans [0-9]/*/*.jpg", out)["names"] == ["scans 2/a/2.jpg"]
    with pytest.raises(FileNotFoundError, match=r"glob\.escape"):
        gpuarr.pack(folder / "*[2]/b", out)
