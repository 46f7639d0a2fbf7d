"""Settling a run's speed switches on its ranks. What may not work here is tried out first."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from labs.compat import apex
from labs.compat.patching import apply
from labs.model.compiling import compiled
from labs.parallel.rank import rank_device, say
from labs.spec.speed import Situation, Speed, choose_switches
from labs.train.config import TrainConfig


def settle_switches(config: TrainConfig, dtype: torch.dtype) -> Speed:
    now = Situation(
        on_gpu=rank_device().type == "cuda",
        nccl=dist.get_backend() == "nccl",
        several_nodes=int(os.environ["LOCAL_WORLD_SIZE"]) < config.ranks,
        steps=config.iterations,
    )
    hoped = choose_switches(config, config, config, now)[0]
    trials = {"compile_blocks": _try_compiling, "gradient_accumulation_fusion": _try_accumulating}
    broken = {
        name: why
        for name, trial in trials.items()
        if getattr(hoped, name) and (why := _failure(trial, dtype))
    }
    speed, remarks = choose_switches(config, config, config, replace(now, broken=broken))
    for remark in remarks:
        say(remark)
    if speed.gradient_accumulation_fusion:
        apply(apex.weight_gradients)
    if speed.fused_adam:
        apply(apex.many_tensors_at_once)
    return speed


def _failure(trial: Callable[[torch.Tensor], None], dtype: torch.dtype) -> str | None:
    try:
        trial(torch.ones(16, 16, dtype=dtype, device=rank_device()))
    except (RuntimeError, TypeError, AssertionError) as error:
        reason = f"{error}\n".strip().partition("\n")[0]
        return f"its trial failed here ({reason})"
    return None


def _double(x: torch.Tensor) -> torch.Tensor:
    return x + x


def _try_compiling(ones: torch.Tensor) -> None:
    """It needs a C++ compiler on a CPU, and Triton and a C compiler on a GPU."""
    compiled(_double)(ones)


def _try_accumulating(ones: torch.Tensor) -> None:
    total = ones.float().clone()
    apex.add_weight_gradient(ones, ones, total)
    assert total.eq(1 + len(ones)).all(), "the sum is wrong"
