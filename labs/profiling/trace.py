"""What happened when, whichever profiler saw it. Times are nanoseconds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

MAX_EVENTS = 20_000_000

# The first match wins. Names are those of CUDA and ROCm builds of PyTorch, cuBLAS, cuDNN and NCCL.
_KINDS = {
    "communication": r"^(void )?[nr]ccl.*kernel",
    "attention": r"flash|fmha|sdpa|cudnn::fusion|attn|attention",
    "loss": r"nll_loss|cross_entropy|log_?softmax",
    "compiled": r"^triton_(poi|red|per)",
    "matmul": r"gemm|gemv|nvjet|splitkreduce|cutlass|cijk_|xmma|triton_tem",
    "softmax": r"softmax",
    "norm": r"layer_?norm|rms_?norm|gammabeta",
    "optimizer": r"multi_tensor|adam",
    "elementwise": r"elementwise|reduce_kernel|catarray|copy|dropout",
}
KINDS = (*_KINDS, "other", "memory")


class Span(NamedTuple):
    name: str
    start: int
    end: int


class GpuOp(NamedTuple):
    name: str
    start: int
    end: int
    kind: str  # "memory" for a copy or a fill, which is not a kernel
    launched: int | None  # when the host asked for it


@dataclass
class RankTrace:
    rank: int
    device: str | None = None
    ops: list[GpuOp] = field(default_factory=list)
    ranges: list[Span] = field(default_factory=list)
    syncs: list[Span] = field(default_factory=list)  # the host waiting for the GPU

    def named(self, name: str) -> list[Span]:
        return sorted((span for span in self.ranges if span.name == name), key=lambda s: s.start)

    @property
    def extent(self) -> tuple[int, int]:
        """From the first to the last GPU work or, without any, range."""
        events = self.ops or self.named("step") or self.ranges
        return min(event.start for event in events), max(event.end for event in events)


@cache
def kernel_kind(name: str) -> str:
    return next((kind for kind, mark in _KINDS.items() if re.search(mark, name.lower())), "other")


def range_name(text: str) -> str:
    """PyTorch numbers its own ranges, which would make each one a name of its own."""
    return re.sub(r", (seq|op_id|sizes|input_op_ids) = .*|#\d+$", "", text)


type Intervals = list[tuple[int, int]]


def merged(events: Iterable[Span | GpuOp]) -> Intervals:
    """The stretches in which at least one of them is under way, in order."""
    stretches: Intervals = []
    for start, end in sorted((event.start, event.end) for event in events):
        if stretches and start <= stretches[-1][1]:
            start, before = stretches.pop()
            end = max(end, before)
        stretches.append((start, end))
    return stretches


def length(stretches: Intervals) -> int:
    return sum(end - start for start, end in stretches)


def shared(a: Intervals, b: Intervals) -> int:
    """The time that lies in both."""
    total = i = j = 0
    while i < len(a) and j < len(b):
        total += max(0, min(a[i][1], b[j][1]) - max(a[i][0], b[j][0]))
        i, j = (i + 1, j) if a[i][1] < b[j][1] else (i, j + 1)
    return total
