"""Memory as stacks, days against GPUs, and a map of layouts."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from labs.estimate.memory import GIB
from labs.estimate.planner import Plan, plan
from labs.estimate.request import Estimate
from labs.estimate.text import days


def plot_memory(estimates: Mapping[str, Estimate]) -> Figure:
    figure = Figure(figsize=(9, 0.42 * len(estimates) + 1.4), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(estimates)
    first = next(iter(estimates.values()))
    for part in first.memory:
        sizes = [max(0, each.memory[part]) for each in estimates.values()]
        bars = axes.barh(list(estimates), sizes, left=ends, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    totals = [f"{each.memory_gib:,.1f}" for each in estimates.values()]
    over_the_line = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, totals, padding=4, size=9, bbox=over_the_line)
    if first.gpu:
        label = f"usable on {first.gpu.name}"
        axes.axvline(first.gpu.usable_gib, color="black", linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="GiB on the fullest rank", xlim=(0, 1.1 * max(axes.get_xlim()[1], *ends)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        loc="outside upper center",
        ncols=8,
        frameon=False,
        fontsize=8.5,
        columnspacing=1,
        handlelength=1.2,
    )
    return figure


def plot_days(
    model: str, tokens: int, gpus: Sequence[int], kinds: Sequence[str], **settings: Any
) -> Figure:
    """With the best layout at each size. A size at which nothing fits has no point."""
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for kind in kinds:
        plans = {count: plan(model, gpus=count, gpu=kind, **settings) for count in gpus}
        points = {
            count: days(each.fitting[0], tokens) for count, each in plans.items() if each.fitting
        }
        if points:
            (line,) = axes.loglog(list(points), list(points.values()), "o-", label=kind)
            least = min(points)
            ideal = [points[least] * least / count for count in points]
            axes.loglog(list(points), ideal, ":", color=line.get_color())
    axes.plot([], [], ":", color="0.4", label="perfect scaling")
    axes.set_xticks(gpus, [f"{count:,}" for count in gpus])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="GPUs", ylabel="days")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure


def plot_layouts(found: Plan) -> Figure:
    """Each cell is the best that its tensor- and pipeline-parallel sizes can do."""
    cells = {(each.tp, each.pp): each for each in [*found.failing, *reversed(found.fitting)]}
    tps, pps = (sorted({key[axis] for key in cells}) for axis in (0, 1))
    figure = Figure(figsize=(1.1 * len(pps) + 1.6, 0.62 * len(tps) + 1.1), layout="constrained")
    axes, best = figure.subplots(), max((each.mfu or 0 for each in found.fitting), default=1)
    for (tp, pp), each in cells.items():
        x, y = pps.index(pp), tps.index(tp)
        if each.mfu and each.memory:
            text = f"MFU {each.mfu:.0%}\n{each.memory.total / GIB:.0f} GiB"
            colour = (0.25, 0.62, 0.36, 0.1 + 0.7 * (each.mfu / best) ** 3)
        elif "GiB" in (each.problem or ""):
            text, colour = "too large", (0.85, 0.3, 0.3, 0.25)
        else:
            text, colour = "does not\ndivide", (0.5, 0.5, 0.5, 0.15)
        axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, color=colour, linewidth=0))
        axes.text(
            x,
            y,
            text,
            ha="center",
            va="center",
            size=9,
            weight="bold" if each.mfu == best else "normal",
        )
    axes.set_xticks(range(len(pps)), map(str, pps))
    axes.set_yticks(range(len(tps)), map(str, tps))
    axes.set(xlim=(-0.5, len(pps) - 0.5), ylim=(-0.5, len(tps) - 0.5))
    axes.set(xlabel="pipeline stages", ylabel="tensor-parallel size")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure
