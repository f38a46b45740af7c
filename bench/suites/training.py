"""Feeding training: gpuarr.Loader beside PyTorch's DataLoader."""

import multiprocessing
import resource
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench import disk, machine, seeks, targets
from bench.memory import HostPeak
from bench.options import Options
from bench.report import Report, in_mib
from bench.results import Target
from bench.timing import median_seconds, timed
from bench.workloads import MIB, photos

BUFFER_MIB = 256
INTERPRETER_MIB = 64
STATED_MIB = 4 * (INTERPRETER_MIB + BUFFER_MIB + targets.EXTRA_MEMORY_MIB)
IMAGE_BATCH, CLASSES, PEER_IMAGES = 256, 1000, 16_384
SENTENCES, SENTENCE_BATCH, WORDS, WIDTH = 20_000, 64, 50_000, 300
FILES = 100
ORDER_ROWS, ORDER_ROW_BYTES = 12_000_000, 6_667


def run(options: Options, report: Report) -> None:
    """Shuffled images from one file and from many, padded sentences, and a long row order."""
    scale = (options.mib or STATED_MIB) / STATED_MIB
    if options.gpu:
        report.note("Batches stay in host memory, as the plain loaders' do.")
    for job in (_images, _many_files, _sentences, _row_order):
        report.progress(job.__name__.strip("_").replace("_", " "))
        job(options, report, scale)


@dataclass(frozen=True)
class ColdEpoch:
    tenths: list[float]  # Seconds.
    cpu_seconds: float
    extra_bytes: int
    seeks_per_4_mib: float
    labels: np.ndarray  # As delivered.
    pixels: np.ndarray  # The middle one of each image.


def cold_epoch(path: Path, buffer: int, limited: bool) -> ColdEpoch:
    """One epoch that gets no help from the page cache. Meant for a process of its own."""
    import gpuarr

    dataset = gpuarr.Dataset(path)
    labels, pixels = np.full(len(dataset), -1), np.full((len(dataset), 3), 1, np.uint8)
    peak = HostPeak.if_supported()
    if limited:
        threading.stack_size(MIB)  # The limit counts stacks in full, used or not.
        mapped = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        limit = mapped + buffer + targets.EXTRA_MEMORY_MIB * MIB
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    disk.drop_cache(path)
    times, cpu_start, done = [time.perf_counter()], time.process_time(), 0
    for batch in gpuarr.Loader(dataset, IMAGE_BATCH, buffer=buffer, device="cpu"):
        rows = slice(done, done := done + len(batch["labels"]))
        labels[rows], pixels[rows] = batch["labels"], batch["data"][:, 32, 32]
        while 10 * done >= len(times) * len(dataset):
            times.append(time.perf_counter())
            disk.drop_cache(path)
    cpu_seconds, extra_bytes = time.process_time() - cpu_start, peak.peak() if peak else 0
    with seeks.counting() as counted:  # The same epoch again, as counting takes time.
        for _ in gpuarr.Loader(dataset, IMAGE_BATCH, buffer=buffer, device="cpu"):
            pass
    tenths = np.diff(times).tolist()
    return ColdEpoch(tenths, cpu_seconds, extra_bytes, counted.per_4_mib, labels, pixels)


def _images(options: Options, report: Report, scale: float) -> None:
    import gpuarr
    from bench import plain_loaders as plain

    tiles = photos(STATED_MIB * scale)
    rows = max(len(tiles), int(STATED_MIB * scale * MIB) // tiles[0].nbytes)
    labels = np.arange(rows) * CLASSES // rows
    path, buffer = options.scratch / "images.h5", int(BUFFER_MIB * scale * MIB)
    with gpuarr.Writer(path) as writer:
        for start in range(0, rows, len(tiles)):
            writer.append({"data": tiles[: rows - start], "labels": labels[start:][: len(tiles)]})
    disk.flush(path)
    if options.in_process:
        epoch = cold_epoch(path, buffer, limited=False)
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            epoch = child.submit(cold_epoch, path, buffer, limited=True).result()
    stored_bytes = disk.stored_bytes(path)
    path.unlink()
    saved = np.column_stack([labels, tiles[:, 32, 32][np.arange(rows) % len(tiles)]])
    if not _same_rows(np.column_stack([epoch.labels, epoch.pixels]), saved):
        return report.fail("the epoch's images and labels are not those that were saved")

    title, ours = "Images, 64 x 64 RGB", rows / sum(epoch.tenths)
    report.add_row(title, {"loader": "gpuarr.Loader, cold", "samples": rows, "samples/s": ours})
    few = tiles[:PEER_IMAGES], labels[: min(len(tiles), PEER_IMAGES)]
    peers: dict[str, tuple[Callable[[], Any], float]] = {
        "one JPEG per sample": (lambda: plain.JpegFiles(options.scratch / "jpeg", *few), 5),
        "h5py rows, gzip": (lambda: plain.H5pyRows(options.scratch / "gzip.h5", *few, "gzip"), 3),
        "h5py rows, lzf": (lambda: plain.H5pyRows(options.scratch / "lzf.h5", *few, "lzf"), 3),
    }
    found = []
    for name, (make, goal) in peers.items():
        theirs = _best_data_loader(report, title, name, make(), IMAGE_BATCH, options)
        found.append(Target(f"images: speed against {name}", ours / theirs, goal))
    beyond = (epoch.extra_bytes - buffer) / MIB
    found += [
        Target("images: last tenth against the first", epoch.tenths[0] / epoch.tenths[-1], 1),
        Target("images: seeks per 4 MiB read", epoch.seeks_per_4_mib, 1, "seeks", at_most=True),
    ]
    if not options.in_process:
        name, goal = "images: memory beyond the buffer", targets.EXTRA_MEMORY_MIB
        found.append(Target(name, beyond, goal, "MiB", at_most=True))
    report.targets += [replace(target, as_stated=scale == 1) for target in found]
    _describe_epoch(report, epoch, rows * tiles[0].nbytes, stored_bytes, buffer)


def _many_files(options: Options, report: Report, scale: float) -> None:
    import gpuarr

    tiles = photos(STATED_MIB * scale)
    each = max(1, int(STATED_MIB * scale * MIB) // tiles[0].nbytes // FILES)
    (folder := options.scratch / "parts").mkdir()
    one, attrs = options.scratch / "whole.h5", {"classes": list(map(str, range(CLASSES)))}
    with gpuarr.Writer(one, attrs=attrs) as writer:
        for number in range(FILES):
            rows = np.arange(number * each, (number + 1) * each)
            arrays = {"data": tiles[rows % len(tiles)], "labels": rows % CLASSES}
            writer.append(arrays)
            gpuarr.save(arrays, folder / f"{number}.h5", attrs=attrs, sync=True)
    disk.flush(one)
    rows = np.arange(FILES * each)
    whole, parts = gpuarr.Dataset(one), gpuarr.Dataset(folder / "*.h5")

    def epoch(dataset: Any, weights: Any = None) -> np.ndarray:
        buffer = int(BUFFER_MIB * scale * MIB)
        loader = gpuarr.Loader(dataset, IMAGE_BATCH, buffer=buffer, device="cpu", weights=weights)
        return np.concatenate([batch["labels"] for batch in loader])

    if not np.array_equal(np.sort(epoch(parts)), np.sort(rows % CLASSES)):
        return report.fail("the labels of many files are not those that were saved")
    jobs: dict[str, Callable[[], object]] = {
        "one file": lambda: epoch(whole),
        f"{FILES} files": lambda: epoch(parts),
        f"{FILES} files, opened anew": lambda: epoch(gpuarr.Dataset(folder / "*.h5")),
        "one file, weighted": lambda: epoch(whole, np.where(rows % 10, 1, 9)),
    }
    seconds = median_seconds(jobs, options.repeats or 7)
    for name, taken in seconds.items():
        row = {"epoch of": name, "s": taken, "samples/s": len(rows) / taken}
        report.add_row("The same images in one file and in many, cached", row)
    rate = seconds["one file"] / seconds[f"{FILES} files"]
    report.targets.append(Target("many files: speed against one", rate, 0.9, as_stated=scale == 1))
    shutil.rmtree(folder)
    one.unlink()


def _describe_epoch(report: Report, epoch: ColdEpoch, raw: int, stored: int, buffer: int) -> None:
    sizes = {"rows": raw, "file": stored, "buffer": buffer, "extra": epoch.extra_bytes}
    row = {f"{name} MiB": in_mib(size) for name, size in sizes.items()}
    report.add_row("The cold epoch", row | {"s": sum(epoch.tenths), "CPU s": epoch.cpu_seconds})
    rates = {str(n + 1): len(epoch.labels) / 10 / max(s, 1e-9) for n, s in enumerate(epoch.tenths)}
    report.add_row("Samples a second in each tenth of the cold epoch", rates)
    _add_mixing(report, "the cold epoch's", epoch.labels)
    report.note("The first tenth includes filling a window, and the last has none to read ahead.")
    report.note(
        "The cold epoch runs in a process whose RLIMIT_DATA lets it grow by the buffer plus "
        "256 MiB. No cgroup limits the page cache: the file is dropped from it before the epoch "
        "and after each tenth. The plain loaders read a small set that stays in the cache."
    )
    report.note(
        "A seek is any move back, or forward by over 1 MiB. Seeks are counted from the ranges "
        "that are read, and cost only what this machine's disk makes them cost."
    )


def _add_mixing(report: Report, data: str, labels: np.ndarray) -> None:
    def per_batch(labels: np.ndarray) -> float:
        batches = np.sort(np.resize(labels, (max(1, len(labels) // IMAGE_BATCH), IMAGE_BATCH)))
        return float(1 + np.count_nonzero(np.diff(batches), axis=1).mean())

    shuffled = np.random.default_rng(0).permutation(labels)
    row = {"rows": data, "gpuarr.Loader": per_batch(labels), "true shuffle": per_batch(shuffled)}
    report.add_row(f"Distinct classes in a batch of {IMAGE_BATCH}, of {CLASSES} stored sorted", row)


def _same_rows(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a[np.lexsort(a.T)], b[np.lexsort(b.T)])


def _best_data_loader(
    report: Report, title: str, name: str, dataset: Any, batch_size: int, options: Options
) -> float:
    """Samples a second with no workers or with one for each core, whichever is faster."""
    from bench import plain_loaders as plain

    collate = plain.pad if isinstance(dataset, plain.Sentences) else None
    rates = []
    for workers in (0,) if options.in_process else (machine.cores(), 0):
        rates.append(plain.samples_per_second(dataset, batch_size, workers, collate))
        loader = f"DataLoader, {name}, {workers} workers"
        report.add_row(title, {"loader": loader, "samples": len(dataset), "samples/s": rates[-1]})
    return max(rates)


def _corpus(count: int) -> tuple[list[str], list[str], list[str], np.ndarray]:
    """Sentences of about 20 words, as frequent as Zipf's law has them, with a tag for each."""
    rng = np.random.default_rng(0)
    words = [f"word{number}" for number in range(min(WORDS, 10 * count))]
    lengths = np.clip(rng.gamma(4, 5, count).astype(int), 1, 100)
    weights = 1 / np.arange(1, len(words) + 1)
    drawn = rng.choice(len(words), lengths.sum(), p=weights / weights.sum())
    sentences = [numbers.tolist() for numbers in np.split(drawn, np.cumsum(lengths)[:-1])]
    texts = [" ".join(words[number] for number in numbers) for numbers in sentences]
    tags = [" ".join(f"tag{number % 17}" for number in numbers) for numbers in sentences]
    return texts, tags, words, rng.standard_normal((len(words), WIDTH), np.float32)


def _sentences(options: Options, report: Report, scale: float) -> None:
    import gpuarr
    from bench import plain_loaders as plain

    corpus = _corpus(max(SENTENCE_BATCH, int(SENTENCES * scale)))
    sentences = plain.Sentences(*corpus)
    path, count = options.scratch / "sentences.h5", len(sentences)
    with gpuarr.Writer(path) as writer:
        for start in range(0, count, 1000):
            vectors, tags = zip(*(sentences[n] for n in range(count)[start:][:1000]), strict=True)
            writer.append({"vectors": list(vectors), "tags": list(tags)})

    raw = options.scratch / "uncompressed.h5"
    gpuarr.save(gpuarr.open(path), raw, codec="none")

    def new_loader(shuffle: bool = True, path: Path = path) -> Any:
        return gpuarr.Loader(path, SENTENCE_BATCH, shuffle, device="cpu", framework="torch")

    for number, batch in enumerate(new_loader(shuffle=False)):
        rows = range(count)[number * SENTENCE_BATCH :][:SENTENCE_BATCH]
        expected = plain.pad([sentences[row] for row in rows])
        found = batch["vectors"], batch["tags"], batch["tags_lengths"]
        if not all(a.equal(b) for a, b in zip(found, expected, strict=True)):
            return report.fail("the padded sentences differ from the plain loader's")

    def epoch(loader: Any) -> int:
        return sum(len(batch["tags"]) for batch in loader)

    used = new_loader()
    jobs = {"first epoch": lambda: epoch(new_loader()), "later epochs": lambda: epoch(used)}
    jobs["first epoch, uncompressed"] = lambda: epoch(new_loader(path=raw))
    jobs["gpuarr.load alone"] = lambda: len(gpuarr.load(path, "cpu")["tags"])
    seconds = median_seconds(jobs, options.repeats or 5)
    title = f"Sentences, padded, {WIDTH} floats a word"
    for name, taken in seconds.items():
        loader = name if name.startswith("gpuarr") else f"gpuarr.Loader, {name}"
        report.add_row(title, {"loader": loader, "samples": count, "samples/s": count / taken})
    theirs = _best_data_loader(report, title, "looking up", sentences, SENTENCE_BATCH, options)
    for name, taken in list(seconds.items())[:2]:
        name = f"sentences: speed of the {name} against looking up"
        report.targets.append(Target(name, count / taken / theirs, 10, as_stated=scale == 1))
    gathered = plain.GatheredSentences(*corpus)
    _best_data_loader(report, title, "one gather a sentence", gathered, SENTENCE_BATCH, options)
    report.note("The target's loader looks up word by word. One gather a sentence is quicker.")
    report.note("The sentences fit the default buffer, so only the first epoch reads and decodes.")


def _row_order(options: Options, report: Report, scale: float) -> None:
    from torch.utils.data import RandomSampler

    from gpuarr.datasets import order
    from gpuarr.datasets.planning import plan_reads
    from gpuarr.formats.arrays import InMemoryArray

    rows = int(ORDER_ROWS * scale)

    def whole_order(row_bytes: int) -> np.ndarray:
        # The order depends on an array's shape, so no values are needed.
        data = InMemoryArray("", "data", np.broadcast_to(np.uint8(0), (rows, row_bytes)))
        layout = plan_reads([data], range(rows), int(1e9 * scale)).layout
        epoch = order.Epoch(layout, order.Batches.of(rows, IMAGE_BATCH, 0, 1, False), (0, 0))
        return np.concatenate([order.pick(*epoch.rows(window)) for window in epoch.windows()])

    jobs: dict[str, Callable[[], Any]] = {
        "gpuarr, 80 GB in runs": lambda: whole_order(ORDER_ROW_BYTES),
        "gpuarr, rows that fit the buffer": lambda: whole_order(8),
        "torch's RandomSampler": lambda: list(RandomSampler(range(rows))),
    }
    for name, job in jobs.items():
        seconds = median(timed(job)[0] for _ in range(options.repeats or 3))
        report.add_row("A whole epoch's row order", {"order": name, "rows": rows, "s": seconds})
        if name.startswith("gpuarr"):
            name = f"row order: {name}"
            report.targets.append(Target(name, seconds, 1, "s", at_most=True, as_stated=scale == 1))
    labels = whole_order(ORDER_ROW_BYTES) * CLASSES // rows
    _add_mixing(report, "80 GB that does not shrink, with a buffer of 1 GB", labels)
