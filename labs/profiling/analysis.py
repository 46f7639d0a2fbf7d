"""A profile's report: its sums, and what they mean."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.inputs import PathLike
from labs.profiling.diagnosis import Finding, diagnose
from labs.profiling.files import SUMMARY, read_trace
from labs.profiling.summary import RankSummary, Total, summarise, totals


@dataclass(frozen=True)
class Report:
    path: Path
    kernels: int  # of all ranks
    kernel_ns: int
    tokens_per_step: int | None
    tokens_per_second: float | None  # with the profiler attached
    findings: list[Finding]
    ranks: list[RankSummary] = field(repr=False)
    by_kernel: list[Total] = field(repr=False)

    def __str__(self) -> str:
        from labs.profiling.text import describe

        return describe(self)


def report(path: PathLike) -> Report:
    """Of a .nsys-rep, its SQLite export, a PyTorch trace, or a folder of one run's ranks."""
    traces, path = read_trace(path), Path(path).expanduser()
    ranks = [summarise(trace) for trace in traces]
    by_kernel = totals(
        [
            (op.name, op.end - op.start)
            for trace in traces
            for op in trace.ops
            if op.kind != "memory"
        ]
    )
    tokens, steps = _tokens_per_step(path), ranks[0].range("step")
    return Report(
        path,
        sum(rank.kernels for rank in ranks),
        sum(rank.kernel_ns for rank in ranks),
        tokens,
        1e9 * tokens * steps.count / steps.host_ns if tokens and steps.host_ns else None,
        diagnose(ranks, by_kernel),
        ranks,
        by_kernel,
    )


def _tokens_per_step(path: Path) -> int | None:
    """A trace does not know, but `record` leaves a summary beside it."""
    try:
        run = json.loads(((path if path.is_dir() else path.parent) / SUMMARY).read_bytes())
        return int(run["tokens_per_step"]) if path.is_dir() or path.name in run["files"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
