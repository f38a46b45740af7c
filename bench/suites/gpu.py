"""The whole verdict on one GPU: correctness, its ceilings, both engines and the peers."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import targets
from bench.compare import compare
from bench.contenders import OURS, OURS_GPU, SAVEZ, everyone, named
from bench.options import Options
from bench.report import Report
from bench.results import Target
from bench.sources import Source, digest, staged
from bench.timing import median_seconds
from bench.workloads import GENERATED, MIB

# Design goals for the kernels on an H100, in GB/s of the array's bytes.
KERNEL_GOALS = {"runs": 500, "planes": 100}
SIZE_GOAL = 1.03
CHECKED_MIB = 32
CALLS_PER_TIMING = 5  # Queued back to back, so that the one wait at the end weighs little.
ENGINES = ("cpu", "gpu")
SALT = 1


def run(options: Options, report: Report) -> None:
    """On a GPU: correctness, bus and memory ceilings, kernels alone, both engines and peers."""
    if not options.gpu:
        raise SystemExit(
            "The gpu suite needs an NVIDIA GPU and CuPy (cupy-cuda12x or cupy-cuda13x), and "
            "cannot run with --device cpu. Nothing was measured."
        )
    import cupy

    mib, repeats = options.mib or targets.STATED_MIB, options.repeats or 5
    nvcomp = [each.name for each in everyone(gpu=True) if each.name.startswith("nvcomp")]
    contenders = named(options.contenders or [OURS, OURS_GPU, *nvcomp, SAVEZ], gpu=True)
    _measure_ceilings(int(mib * MIB), repeats, report)
    for name in options.arrays or GENERATED:
        with staged(name, mib, options.scratch) as source:
            if not _engines_agree(source, options.scratch, report):
                continue
            _measure_kernels(source, repeats, report)
            cupy.get_default_memory_pool().free_all_blocks()  # For the contenders' processes.
            comparison = compare(source, contenders, options, report, repeats=3)
        report.add_results(comparison.results)
        on_gpu, as_stated = comparison.of(OURS_GPU), mib == targets.STATED_MIB
        targets.smaller(report, on_gpu, comparison.of(OURS), SIZE_GOAL, as_stated)
        targets.lean(report, on_gpu, as_stated)
    report.note(
        "Kernels alone: the whole array as one batch, from GPU memory to GPU memory, with the "
        "choice of recipe and the checksums. Their goals are stated for an H100."
    )
    report.note("The GPU engine never picks the `general` recipe, which can make files smaller.")


def _rates(jobs: Mapping[str, Callable[[], object]], nbytes: int, repeats: int) -> dict[str, float]:
    """GB/s of jobs that each queue work on `nbytes`."""
    import cupy

    def finish(job: Callable[[], object]) -> None:
        for _ in range(CALLS_PER_TIMING):
            job()
        cupy.cuda.Device().synchronize()

    seconds = median_seconds({name: partial(finish, job) for name, job in jobs.items()}, repeats)
    return {name: CALLS_PER_TIMING * nbytes / each / 1e9 for name, each in seconds.items()}


def _measure_ceilings(nbytes: int, repeats: int, report: Report) -> None:
    import cupy

    pinned = cupy.cuda.alloc_pinned_memory(nbytes)
    first, second = cupy.cuda.alloc(nbytes), cupy.cuda.alloc(nbytes)
    jobs = {
        "PCIe, pinned host to GPU": partial(first.copy_from_host_async, pinned.ptr, nbytes),
        "PCIe, GPU to pinned host": partial(first.copy_to_host_async, pinned.ptr, nbytes),
        "copy within the GPU": partial(second.copy_from_device_async, first, nbytes),
        "fill within the GPU": partial(second.memset_async, 0, nbytes),
    }
    for name, rate in _rates(jobs, nbytes, repeats).items():
        report.add_row("Ceilings", {"transfer": name, "MiB": nbytes / MIB, "GB/s": rate})


def _as_integers(x: np.ndarray) -> np.ndarray:
    """The same bits in a type that CuPy holds, since the codecs see only bytes."""
    return x.view(f"u{x.itemsize}") if x.dtype.kind == "V" and x.itemsize <= 2 else x


def _engines_agree(source: Source, scratch: Path, report: Report) -> bool:
    """Each engine's files of the first rows must load bit-exact in both, and in stock readers."""
    import blosc2
    import cupy
    import h5py
    import hdf5plugin  # noqa: F401  (registers the filter)

    import gpuarr

    def read_hdf5(path: Path) -> np.ndarray:
        with h5py.File(path) as file:
            return file["data"][...]

    stock = {".h5": read_hdf5, ".b2nd": lambda path: blosc2.open(str(path), mode="r")[...]}
    x = _as_integers(source.make())
    x = x[: max(1, CHECKED_MIB * MIB * len(x) // x.nbytes)]
    expected, failures = digest(x), len(report.failures)
    for writer in ENGINES:
        for suffix, read_stock in stock.items():
            path = scratch / f"checked{suffix}"
            load = partial(gpuarr.load, device=0, progress=False)
            readers = {f"engine={engine}": partial(load, engine=engine) for engine in ENGINES}
            row = {"array": source.name, "written by": f"engine={writer}", "format": suffix}
            for reader, read in {**readers, "stock reader": read_stock}.items():
                try:
                    if not path.exists():
                        gpuarr.save(cupy.asarray(x), path, engine=writer, progress=False)
                    row[reader] = "exact" if digest(read(path)) == expected else "WRONG"
                except Exception as error:  # A failure is this table's result.
                    row[reader] = f"{type(error).__name__}: {error}"
                if row[reader] != "exact":
                    report.fail(
                        f"{source.name}{suffix}, engine={writer} to {reader}: {row[reader]}"
                    )
                    row[reader] = "FAILED"
            path.unlink(missing_ok=True)
            report.add_row("Correctness", row)
    return len(report.failures) == failures


class _OneBatch:
    """An array in GPU memory, and the calls that encode and decode all of it at once."""

    def __init__(self, x: np.ndarray) -> None:
        import cupy

        from gpuarr.codecs.cuda import decoder, encoder
        from gpuarr.codecs.spec import Compression, plan_array

        spec = plan_array("data", x.shape, x.dtype, "blosc2", Compression(), None)
        layout, count, stream = spec.layout, spec.grid.count, cupy.cuda.get_current_stream()
        self.raw = cupy.asarray(x.reshape(-1).view(np.uint8))
        sizes = np.array([spec.grid.filled_bytes(index) for index in range(count)])
        starts = np.cumsum(sizes) - sizes

        rows = np.rec.fromarrays([self.raw.data.ptr + starts, sizes], encoder.CHUNK_SOURCE)
        sources, kernels = (
            cupy.asarray(np.frombuffer(rows, np.uint8)),
            encoder.Encoder(layout, SALT),
        )
        scratch = cupy.empty(kernels.scratch_bytes(count), np.uint8)
        self.encode = lambda: kernels.encode(sources.data.ptr, count, 0, scratch.data.ptr, stream)
        encoded = self.encode()
        stored_sizes = scratch[encoded.sizes - scratch.data.ptr :][: 4 * count].get().view("u4")
        stored_starts = np.cumsum(stored_sizes) - stored_sizes
        self.stored_bytes = int(stored_sizes.sum())
        stored = scratch[encoded.chunks - scratch.data.ptr :][: decoder.aligned(self.stored_bytes)]
        stored = stored.copy()
        # The recipe is the last byte of the mark, which follows the header and the block starts.
        recipes = [stored[int(start) + 35 + 4 * layout.blocks].item() for start in stored_starts]
        self.recipe = int(np.bincount(recipes).argmax())

        columns = [np.arange(count), stored_starts, starts, stored_sizes, sizes]
        jobs = cupy.asarray(np.frombuffer(np.rec.fromarrays(columns, decoder.JOB), np.uint8))
        self.decoded, self.statuses = cupy.empty_like(self.raw), cupy.empty(count, decoder.STATUS)
        self.decoded.data.memset(0xA5, x.nbytes)
        work = cupy.empty(decoder.scratch_bytes(layout, count), np.uint8)
        arguments = (jobs, stored, self.decoded, self.statuses, work, stream)
        self.decode = partial(decoder.Decoder(layout, SALT).decode, *arguments)


def _measure_kernels(source: Source, repeats: int, report: Report) -> None:
    from gpuarr._native import Recipe

    try:
        batch = _OneBatch(source.make())
    except MemoryError:
        report.note(f"{source.name} and its scratch do not fit the GPU as one batch; see --mib.")
        return
    rates = _rates({"encode": batch.encode, "decode": batch.decode}, source.nbytes, repeats)
    if batch.statuses.get().any() or digest(batch.decoded) != digest(batch.raw):
        report.fail(f"the kernels alone on {source.name}: decoding does not give the array back")
        return
    recipe = Recipe(batch.recipe).name
    _add_kernel_row(report, source, f"gpuarr, mostly {recipe}", rates, batch.stored_bytes)
    if goal := KERNEL_GOALS.get(recipe):
        as_stated = "H100" in report.machine.get("arrays start and end in", "")
        for step, rate in rates.items():
            name = f"{source.name}: {step} kernels, {recipe}"
            report.targets.append(Target(name, rate, goal, "GB/s", as_stated=as_stated))
    _measure_nvcomp(source, batch.raw, repeats, report)


def _measure_nvcomp(source: Source, raw: Any, repeats: int, report: Report) -> None:
    import cupy

    try:
        from nvidia import nvcomp
    except ImportError:
        return  # `compare` notes that it is missing.
    for algorithm in ("LZ4", "Zstd"):
        try:
            codec, array = nvcomp.Codec(algorithm=algorithm), nvcomp.as_array(raw)
            packed = codec.encode(array)
            unpacked = codec.decode(packed)
            cupy.cuda.Device().synchronize()
            if digest(cupy.asarray(unpacked).view(np.uint8)) != digest(raw):
                raise ValueError("decoding does not give the array back")
            jobs = {"encode": partial(codec.encode, array), "decode": partial(codec.decode, packed)}
            rates = _rates(jobs, source.nbytes, repeats)
        except Exception as error:  # One failure must not cost the other results.
            report.fail(f"nvCOMP {algorithm} alone on {source.name}: {error}")
        else:
            _add_kernel_row(report, source, f"nvCOMP {algorithm}", rates, packed.buffer_size)
            report.note("nvCOMP alone is timed through its Python calls, which allocate.")


def _add_kernel_row(
    report: Report, source: Source, codec: str, rates: Mapping[str, float], stored_bytes: int
) -> None:
    speeds = {f"{step} GB/s": rate for step, rate in rates.items()}
    row = {"array": source.name, "codec": codec, **speeds, "ratio": source.nbytes / stored_bytes}
    report.add_row("Kernels alone", row)
