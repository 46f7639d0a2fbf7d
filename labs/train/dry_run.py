"""One rank of the real Megatron model, on tensors that have shapes and no memory.

It confirms an estimate for hardware that is not at hand. The blocks are Megatron's, uncompiled.
"""

from dataclasses import dataclass

from data_prep.errors import BootcampError
from labs.estimate import Setup
from labs.estimate.memory import GIB, in_flight, optimizer_shard, rank_parameters, stage_memory
from labs.parallel.launcher import launch

MOST_RANKS, MOST_LAYERS = 32_768, 512


@dataclass(frozen=True)
class DryRun:
    stage: int
    parameters: int  # on this rank
    saved_bytes: int  # for the backward pass, with the pipeline at its fullest
    memory_gib: float  # the traced peak of both passes, plus weights, gradients and optimizer


def dry_run(setup: Setup, stage: int | None = None) -> DryRun:
    """Of a pipeline stage: by default the one that the estimate finds fullest."""
    return launch(trace_stage, 1, setup, _checked_stage(setup, stage), device="cpu")[0]


def _checked_stage(setup: Setup, stage: int | None) -> int:
    if setup.num_experts:
        raise BootcampError("Where tokens go depends on their values, so experts have no dry run.")
    setup.require_buildable()
    if setup.ranks > MOST_RANKS or setup.num_layers > MOST_LAYERS * setup.pp:
        raise BootcampError(
            f"A dry run takes up to {MOST_RANKS:,} ranks and {MOST_LAYERS} layers a stage. Use "
            "fewer data-parallel ranks, or more stages."
        )
    if stage is None:
        return max({0, setup.pp - 1}, key=lambda stage: stage_memory(setup, stage).total)
    if not 0 <= stage < setup.pp:
        raise BootcampError(f"There is no stage {stage}. Use 0 to {setup.pp - 1}.")
    return stage


def trace_stage(setup: Setup, stage: int) -> DryRun:
    from labs.train.tracing import trace_passes

    held, saved, peak = trace_passes(setup, stage, in_flight(setup, stage))
    updated = held * optimizer_shard(setup, stage) // sum(rank_parameters(setup, stage))
    state = (setup.bytes_each + 4) * held + (8 if setup.fp32 else 12) * updated
    peak = max(peak, 4 * updated * (setup.fused_adam is False))
    return DryRun(stage, held, saved, (state + peak) / GIB)
