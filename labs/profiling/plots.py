"""Timelines, as Nsight draws them: what the host was in, and under it what the GPU ran."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from data_prep.errors import BootcampError
from data_prep.inputs import PathLike
from labs.profiling.files import read_trace
from labs.profiling.trace import KINDS, GpuOp, RankTrace, Span

MAX_RANKS, MAX_DEPTH = 8, 3

_KIND_COLOURS = dict(
    zip(KINDS, ["C3", "C4", "C6", "C9", "C0", "C5", "C8", "C2", "C1", "0.6", "0.2"], strict=True)
)
_RANGE_COLOURS = {
    "step": "#e4e4e4",
    "data": "#f3efc4",
    "forward": "#b5d4f2",
    "backward": "#b9e2c0",
    "optimizer": "#e6d9f0",
    "communication": "#f2a0a0",
    "checkpoint": "#fde0c2",
}


def plot_timeline(
    paths: PathLike | Mapping[str, PathLike],
    *,
    step: int | None = -1,
    window_ms: tuple[float, float] | None = None,
) -> Figure:
    """One recording, or several by name on one scale.

    `step` picks a "step" range, counting from 0; None, or a trace without any, shows everything.
    `window_ms` zooms in, counting from the start of that.
    """
    named = paths if isinstance(paths, Mapping) else {"": paths}
    shown = {name: read_trace(path)[:MAX_RANKS] for name, path in named.items()}
    bounds = {name: _bounds(traces, step) for name, traces in shown.items()}
    left, right = window_ms or (0, max(end - start for start, end in bounds.values()) / 1e6)
    if not left < right:
        raise BootcampError(
            f"The window {left} to {right} ms is empty. Give its start, then its end."
        )
    lanes = {name: _lanes(traces, *bounds[name]) for name, traces in shown.items()}
    heights = [len(rows) + 1 for rows in lanes.values()]
    figure = Figure(figsize=(10, 0.27 * sum(heights) + 0.95), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    legend: dict[str, str] = {}
    for panel, (name, rows) in zip(panels, lanes.items(), strict=True):
        for y, (_, events) in enumerate(rows):
            legend |= _draw(panel, y, events, bounds[name][0], left, right)
        panel.set_yticks(range(len(rows)), [label for label, _ in rows], size=9)
        panel.set(xlim=(left, right), ylim=(len(rows) - 0.4, -0.6))
        panel.set_title(name, loc="left", size=10, parse_math=False)
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlabel("milliseconds")
    handles = [Patch(color=colour, label=name) for name, colour in legend.items()]
    if handles:
        figure.legend(
            handles=handles, loc="outside lower center", ncols=7, frameon=False, fontsize=8
        )
    return figure


def _bounds(traces: list[RankTrace], step: int | None) -> tuple[int, int]:
    steps = [trace.named("step") for trace in traces]
    if step is None or not all(steps):
        spans: list[Span | GpuOp] = [op for trace in traces for op in trace.ops]
        spans += [span for trace in traces for span in trace.ranges]
    elif all(-len(each) <= step < len(each) for each in steps):
        spans = [each[step] for each in steps]
    else:
        raise BootcampError(f"There is no step {step}. Use 0 to {min(map(len, steps)) - 1}.")
    return min(span.start for span in spans), max(span.end for span in spans)


def _lanes(
    traces: list[RankTrace], start: int, end: int
) -> list[tuple[str, Sequence[Span | GpuOp]]]:
    lanes: list[tuple[str, Sequence[Span | GpuOp]]] = []
    for trace in traces:
        prefix = f"rank {trace.rank} " if len(traces) > 1 else ""
        ours = bool(trace.named("forward"))
        levels: list[list[Span]] = []
        for span in sorted(trace.ranges, key=lambda span: (span.start, -span.end)):
            # PyTorch's own ranges, such as gloo:all_reduce, repeat ours from other threads.
            theirs = span.name.startswith(("gloo:", "nccl:", "Optimizer."))
            speck = span.name not in _RANGE_COLOURS and span.end - span.start < (end - start) / 200
            if start <= span.start < end and not (theirs and ours) and not speck:
                free = next((level for level in levels if level[-1].end <= span.start), None)
                if free is not None:
                    free.append(span)
                elif len(levels) < MAX_DEPTH:
                    levels.append([span])
        lanes += [("" if n else f"{prefix}host", level) for n, level in enumerate(levels)]
        ops = [op for op in trace.ops if op.end > start and op.start < end]
        talk = [op for op in ops if op.kind == "communication"]
        lanes += [(f"{prefix}GPU", [op for op in ops if op.kind != "communication"])] * bool(ops)
        lanes += [(f"{prefix}NCCL", talk)] * bool(talk)
    return lanes


def _draw(
    panel: Axes, y: int, events: Sequence[Span | GpuOp], zero: int, left: float, right: float
) -> dict[str, str]:
    """Returns the legend's entries."""
    bars, legend = defaultdict(list), {}
    for event in events:
        start, end = max(left, (event.start - zero) / 1e6), min(right, (event.end - zero) / 1e6)
        if start >= end:
            continue
        if isinstance(event, GpuOp):
            colour = legend[f"GPU: {event.kind}"] = _KIND_COLOURS[event.kind]
        else:
            colour = _RANGE_COLOURS.get(event.name, "#d5e8e8")
            if end - start > 0.0075 * (right - left) * (len(label := event.name[:24]) + 1):
                panel.text(
                    (start + end) / 2, y, label, ha="center", va="center", size=8, parse_math=False
                )
                panel.vlines(start, y - 0.42, y + 0.42, "white", linewidth=1)  # steps touch
            elif event.name in _RANGE_COLOURS:
                legend[event.name] = colour
        bars[colour].append((start, end - start))
    for colour, pieces in bars.items():
        panel.broken_barh(pieces, (y - 0.42, 0.84), facecolor=colour, linewidth=0, snap=False)
    return legend
