"""Showing gloo's communication in a profile."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from labs.system.ranges import annotate


def visible_waits() -> Iterator[tuple[Any, str, Any]]:
    """NCCL's collectives are kernels, which a profiler sees. gloo's are not, and those of tensor
    parallelism lie deep inside Megatron's layers. All of them end in `Work.wait`."""
    wait = dist.Work.wait

    def annotated(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        with annotate("communication"):
            return wait(work, *args, **kwargs)

    yield dist.Work, "wait", annotated
