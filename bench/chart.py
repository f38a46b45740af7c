"""The chart of a comparison: one panel per array, one bar per contender."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.contenders import OURS
from bench.report import format_value
from bench.results import Result
from bench.workloads import MIB

OURS_COLOUR, PEER_COLOUR, MUTED = "#1f6feb", "#aab2bd", "#57606a"


def draw(results: Sequence[Result], title: str, machine: dict[str, str], stem: Path) -> None:
    """Write `stem`.svg and `stem`.png."""
    from matplotlib.figure import Figure

    arrays = list(dict.fromkeys(result.array for result in results))
    labels = list(dict.fromkeys(result.label for result in results))
    columns = 3 if len(arrays) > 4 or len(arrays) == 3 else min(2, len(arrays))
    rows = -(-len(arrays) // columns)
    size = (max(8.0, 1.8 + 3.2 * columns), 1.0 + rows * (0.45 + 0.24 * len(labels)))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for panel, array in zip(panels, arrays, strict=False):
        _draw_panel(panel, [result for result in results if result.array == array], labels)
    for panel in panels[len(arrays) :]:
        panel.set_visible(False)
    figure.suptitle(f"{title}: GB/s of save plus load (compression ratio)", fontweight="bold")
    figure.supxlabel(
        "Array size over the median save plus load time; each panel has its own scale.\n"
        f"{machine['cpu']}; {machine['filesystem']}; "
        f"from and to {machine['arrays start and end in']}.",
        fontsize=8,
        color=MUTED,
    )
    figure.savefig(f"{stem}.svg", metadata={"Date": None})
    figure.savefig(f"{stem}.png", dpi=130)


def _draw_panel(panel: Any, results: Sequence[Result], labels: list[str]) -> None:
    rates = [result.rate / 1e9 for result in results]
    bars = panel.barh(
        [labels.index(result.label) for result in results],
        rates,
        height=0.72,
        color=[OURS_COLOUR if r.contender.startswith(OURS) else PEER_COLOUR for r in results],
    )
    texts = [f"{format_value(r.rate / 1e9)}  ({format_value(r.ratio)}x)" for r in results]
    panel.bar_label(bars, texts, padding=3, fontsize=8)
    heading = f"{results[0].array}, {results[0].raw_bytes / MIB:,.0f} MiB"
    panel.set_title(heading, loc="left", fontsize=10)
    panel.set(xlim=(0, max(rates) * 1.5), ylim=(len(labels) - 0.4, -0.6), xticks=[])
    panel.set_yticks(range(len(labels)), labels, fontsize=9)
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.spines["left"].set_color(MUTED)
