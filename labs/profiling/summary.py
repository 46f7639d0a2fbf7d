"""One rank's time, added up by kind of kernel and by range."""

import statistics
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from labs.profiling.trace import RankTrace, length, merged, shared


@dataclass(frozen=True)
class Total:
    name: str
    count: int
    ns: int


@dataclass(frozen=True)
class RangeTotal:
    """Nested ranges count in their parents too."""

    name: str
    count: int
    host_ns: int
    gpu_ns: int  # of the work that any thread launched meanwhile
    gpu_ops: int
    idle_ns: int  # the GPU had nothing to do meanwhile


@dataclass(frozen=True)
class RankSummary:
    rank: int
    device: str | None
    steps: int
    span_ns: int
    kernels: int
    kernel_ns: int
    idle_ns: int  # no kernel and no copy ran
    compute_ns: int  # a kernel other than communication ran
    communication_ns: int  # without a GPU: the host waited for other ranks
    overlap_percent: float | None  # of communication, the part beside compute
    gaps: int
    median_gap_ns: int
    longest_gap_ns: int
    median_kernel_ns: int
    syncs: int
    kinds: list[Total]
    ranges: list[RangeTotal]

    def kind_share(self, *names: str) -> float:
        busy = sum(kind.ns for kind in self.kinds if kind.name != "communication")
        return sum(kind.ns for kind in self.kinds if kind.name in names) / max(busy, 1)

    def range(self, name: str) -> RangeTotal:
        found = (total for total in self.ranges if total.name == name)
        return next(found, RangeTotal(name, 0, 0, 0, 0, 0))


def totals(events: list[tuple[str, int]]) -> list[Total]:
    """From (name, duration), the longest first."""
    counts, times = Counter(name for name, _ in events), Counter[str]()
    for name, duration in events:
        times[name] += duration
    return [Total(name, counts[name], ns) for name, ns in times.most_common()]


def summarise(trace: RankTrace) -> RankSummary:
    first, last = trace.extent
    kernels = [op for op in trace.ops if op.kind != "memory"]
    gaps = [(before[1], after[0]) for before, after in pairwise(merged(trace.ops))]
    compute = merged(op for op in kernels if op.kind != "communication")
    talk = merged(op for op in kernels if op.kind == "communication")
    waits = merged(trace.named("communication"))
    return RankSummary(
        rank=trace.rank,
        device=trace.device,
        steps=len(trace.named("step")),
        span_ns=last - first,
        kernels=len(kernels),
        kernel_ns=sum(op.end - op.start for op in kernels),
        idle_ns=length(gaps),
        compute_ns=length(compute),
        communication_ns=length(talk) or shared(waits, [(first, last)]) * (not kernels),
        overlap_percent=100 * shared(talk, compute) / length(talk) if length(talk) else None,
        gaps=len(gaps),
        median_gap_ns=_median([end - start for start, end in gaps]),
        longest_gap_ns=max((end - start for start, end in gaps), default=0),
        median_kernel_ns=_median([op.end - op.start for op in kernels]),
        syncs=len(trace.syncs),
        kinds=totals([(op.kind, op.end - op.start) for op in trace.ops]),
        ranges=_range_totals(trace, gaps),
    )


def _median(values: list[int]) -> int:
    return round(statistics.median(values)) if values else 0


def _range_totals(trace: RankTrace, gaps: list[tuple[int, int]]) -> list[RangeTotal]:
    """`nsys stats` counts launches from a range's own thread only, and so misses the backward
    pass, which autograd launches from another."""
    work = sorted((op.launched, op.end - op.start) for op in trace.ops if op.launched is not None)
    moments = [moment for moment, _ in work]
    so_far = [0, *accumulate(duration for _, duration in work)]
    found = []
    for name, group in groupby(sorted(trace.ranges), key=lambda span: span.name):
        spans = list(group)
        stretches = merged(spans)
        cuts = [(bisect_left(moments, a), bisect_left(moments, b)) for a, b in stretches]
        near = slice(
            max(0, bisect_left(gaps, (stretches[0][0],)) - 1),
            bisect_left(gaps, (stretches[-1][1],)),
        )
        found.append(
            RangeTotal(
                name,
                len(spans),
                length(stretches),
                sum(so_far[b] - so_far[a] for a, b in cuts),
                sum(b - a for a, b in cuts),
                shared(stretches, gaps[near]),
            )
        )
    return sorted(found, key=lambda total: -total.host_ns)
