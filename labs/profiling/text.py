"""Reports as text: one, or two side by side."""

import textwrap
from dataclasses import dataclass

from data_prep.inputs import PathLike
from labs.profiling.analysis import Report, report
from labs.profiling.summary import RankSummary

_ROWS, _RANKS_IN_FULL = 8, 2


def describe(profile: Report) -> str:
    parts = []
    if not profile.kernels:
        parts.append(
            "There are no GPU events, so this is the host's time in each range. If the run had a "
            "GPU, record again with CUDA tracing on."
        )
    for rank in profile.ranks:
        parts.append(_headline(rank))
        if rank in profile.ranks[:_RANKS_IN_FULL]:
            parts += filter(None, [_kinds(rank), _ranges(rank)])
    if profile.tokens_per_second:
        parts.append(f"{profile.tokens_per_second:,.0f} tokens/s with the profiler attached.")
    for number, finding in enumerate(profile.findings, 1):
        text = f"{number}. {finding.name.capitalize()}. {finding.evidence} {finding.advice}"
        parts.append(textwrap.fill(text, 96, subsequent_indent="   ", break_on_hyphens=False))
    if not profile.findings:
        parts.append("Nothing stands out.")
    return "\n\n".join(parts)


def _headline(rank: RankSummary) -> str:
    span = max(rank.span_ns, 1)
    text = f"Rank {rank.rank}" + (f" on {rank.device}" if rank.device else "")
    text += f": {span / 1e6:,.1f} ms" + (
        f", {rank.steps} step{'s' * (rank.steps > 1)}" if rank.steps else ""
    )
    if rank.kernels:
        text += f", {rank.kernels:,} kernels. Computing {rank.compute_ns / span:.0%}"
        text += f", idle {rank.idle_ns / span:.0%}"
    if rank.communication_ns:
        text += f", communicating {rank.communication_ns / span:.0%}"
    if rank.overlap_percent is not None:
        text += f" ({rank.overlap_percent:.0f}% of that overlapped)"
    return text + "."


def _kinds(rank: RankSummary) -> str:
    whole = max(sum(kind.ns for kind in rank.kinds), 1)
    rows = [
        f"  {kind.name:24}{kind.count:8,}{kind.ns / 1e6:10,.1f}{kind.ns / whole:10.0%}"
        for kind in rank.kinds[:_ROWS]
    ]
    return "\n".join(
        [f"  {'kind of GPU work':24}{'count':>8}{'ms':>10}{'share':>10}", *rows] if rows else []
    )


def _ranges(rank: RankSummary) -> str:
    head = f"  {'range':24}{'count':>8}{'host ms':>10}"
    rows = [head + f"{'GPU ms':>10}{'idle ms':>10}" * bool(rank.kernels)]
    for total in rank.ranges[:_ROWS]:
        name = "".join(filter(str.isprintable, total.name))[:23]
        gpu = f"{total.gpu_ns / 1e6:10,.1f}{total.idle_ns / 1e6:10,.1f}" * bool(rank.kernels)
        rows.append(f"  {name:24}{total.count:8,}{total.host_ns / 1e6:10,.1f}{gpu}")
    return "\n".join(rows) if rank.ranges else ""


@dataclass(frozen=True)
class Comparison:
    before: Report
    after: Report
    rows: dict[str, tuple[float | None, float | None]]  # of the first rank
    speedup: float | None  # in tokens a second, where both recordings say how many a step has

    def __str__(self) -> str:
        def cell(value: float | None) -> str:
            return f"{'-' if value is None else f'{value:,.1f}':>14}"

        lines = [f"{'':36}{'before':>14}{'after':>14}"]
        lines += [f"{name:36}{cell(a)}{cell(b)}" for name, (a, b) in self.rows.items()]
        lines.append(
            f"\n{self.speedup:.2f} times the tokens a second."
            if self.speedup
            else "\nThe traces do not say how many tokens a step has: compare only equal steps."
        )
        for label, profile in (("Before", self.before), ("After", self.after)):
            names = ", ".join(finding.name for finding in profile.findings)
            lines.append(f"{label}: {names or 'nothing stands out'}.")
        return "\n".join(lines)


def compare(before: PathLike, after: PathLike) -> Comparison:
    a, b = report(before), report(after)
    per_step = bool(a.ranks[0].steps and b.ranks[0].steps)
    first, second = _figures(a, per_step), _figures(b, per_step)
    speeds = (a.tokens_per_second, b.tokens_per_second)
    return Comparison(
        a,
        b,
        {
            name: (first.get(name), second.get(name))
            for name in sorted(first | second, key=lambda name: name.startswith("in "))
        },
        speeds[1] / speeds[0] if speeds[0] and speeds[1] else None,
    )


def _figures(profile: Report, per_step: bool) -> dict[str, float]:
    rank = profile.ranks[0]
    steps, each = (rank.steps, " a step") if per_step else (1, "")
    figures = {f"ms{each}": rank.span_ns / steps / 1e6}
    if profile.tokens_per_step and profile.tokens_per_second:
        figures["tokens a step"] = profile.tokens_per_step
        figures["tokens/s"] = profile.tokens_per_second
    if rank.kernels:
        figures[f"kernels{each}"] = rank.kernels / steps
        figures["GPU idle, %"] = 100 * rank.idle_ns / max(rank.span_ns, 1)
    for kind in rank.kinds[:_ROWS]:
        figures[f"GPU {kind.name}, ms{each}"] = kind.ns / steps / 1e6
    for total in rank.ranges[:_ROWS]:
        if total.name != "step" and total.name.isprintable() and total.host_ns > rank.span_ns / 100:
            figures[f"in {total.name[:20]}, ms{each}"] = total.host_ns / steps / 1e6
    return figures
