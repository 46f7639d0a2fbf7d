"""Named ranges, which show in Nsight Systems and in the PyTorch profiler alike."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import nvtx


@contextmanager
def annotate(name: str) -> Iterator[None]:
    """Mark a stretch of code. With no profiler attached it costs about a microsecond."""
    profiler = sys.modules.get("torch.autograd.profiler")
    recording = profiler and profiler._is_profiler_enabled
    nvtx.push_range(name)
    try:
        with profiler.record_function(name) if profiler and recording else nullcontext():
            yield
    finally:
        nvtx.pop_range()
