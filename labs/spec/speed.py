"""The switches of the fast path, and which of them a given run can have.

None of them changes the parameters or the checkpoint, and the loss only by rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from labs.spec.layout import Layout
from labs.spec.model import ModelSpec
from labs.spec.options import Options, flag, option

STEPS_WORTH_COMPILING = 50

_SHORT = "the run is too short to repay it, unless you ask"


@dataclass(frozen=True, kw_only=True)
class Speed(Options):
    """Speed (each is on where it helps; --no-NAME turns it off)"""

    use_flash_attn: bool | None = option("PyTorch's fused attention (SDPA)", None)
    lean_blocks: bool | None = option("run the blocks as plain functions", None)
    compile_blocks: bool | None = option("torch.compile those and the loss", None)
    cross_entropy_loss_fusion: bool | None = option("turn logits into gradients in place", None)
    fused_adam: bool | None = option("clip and update all tensors in a few kernels", None)
    gradient_accumulation_fusion: bool | None = option("add up gradients inside the matmul", None)
    cuda_graphs: bool | None = option("replay a micro-batch in one launch", None)
    overlap_grad_reduce: bool | None = option("all-reduce during the backward pass", None)
    overlap_param_gather: bool | None = option("all-gather during the forward pass", None)


SWITCHES = tuple(entry.name for entry in fields(Speed))
ALL_OFF: Mapping[str, bool] = dict.fromkeys(SWITCHES, False)


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What the choice depends on besides the model and the layout."""

    on_gpu: bool = False
    nccl: bool = False
    several_nodes: bool = False
    steps: int = STEPS_WORTH_COMPILING
    broken: Mapping[str, str] = field(default_factory=dict)  # a switch that failed its trial: why


def choose_switches(
    asked: Speed, model: ModelSpec, layout: Layout, now: Situation
) -> tuple[Speed, list[str]]:
    """Every switch as True or False, and a remark on each that is wanted but cannot serve."""
    chosen: dict[str, bool] = {}
    remarks = []

    def decide(name: str, default: bool, instead: str, obstacles: Mapping[str, object]) -> None:
        wanted = default if getattr(asked, name) is None else getattr(asked, name)
        why = next((why for why, holds in obstacles.items() if holds), now.broken.get(name))
        chosen[name] = wanted and not why
        if wanted and why:
            remarks.append(f"{flag(name)} is off: {why}. {instead}.")

    chosen["use_flash_attn"] = asked.use_flash_attn is not False or layout.cp > 1
    if asked.use_flash_attn is False and layout.cp > 1:
        remarks.append("--use-flash-attn stays on: stock attention has no context parallelism.")
    short = now.steps < STEPS_WORTH_COMPILING
    gpt = model.model_type == "gpt"
    unlean = {
        "T5 has no such blocks": not gpt,
        "it has only fused attention": not chosen["use_flash_attn"],
        "it cannot split the sequence": layout.splits_sequence or layout.cp > 1,
        "it cannot recompute attention alone": layout.recompute_granularity == "selective",
    }
    decide(
        "compile_blocks",
        now.on_gpu and asked.lean_blocks is not False,
        "Operations run one by one",
        unlean | {_SHORT: short and not asked.compile_blocks},
    )
    # A model is split over CPU ranks to study Megatron's layers, so there they are what runs.
    whole = now.on_gpu or layout.tp * layout.pp == 1
    decide("lean_blocks", whole and not any(unlean.values()), "Megatron's own layers run", unlean)
    chosen["lean_blocks"] |= chosen["compile_blocks"]
    if chosen["compile_blocks"] and model.num_experts:
        remarks.append("--compile-blocks covers attention only: experts' shapes keep changing.")
    decide(
        "cross_entropy_loss_fusion",
        gpt,
        "The logits are copied to fp32",
        {"T5 makes its own logits": not gpt},
    )
    decide("fused_adam", True, "Tensors are updated one by one", {})
    decide("gradient_accumulation_fusion", True, "Gradients are added after the matmul", {})

    replicated = layout.dp * layout.cp > 1
    overlap_first = asked.overlap_grad_reduce or (
        now.several_nodes and not asked.cuda_graphs and asked.overlap_grad_reduce is None
    )
    decide(
        "cuda_graphs",
        now.on_gpu,
        "Kernels are launched one by one",
        {
            "there is no GPU": not now.on_gpu,
            "ranks talk in mid-pass": layout.tp * layout.pp * layout.cp > 1,
            "experts' shapes keep changing": model.num_experts,
            "recomputation reads the random generator": layout.recompute_granularity,
            "stock attention swaps random generators": not chosen["use_flash_attn"],
            "a replay cannot start an overlapped all-reduce": replicated and overlap_first,
            _SHORT: short and not asked.cuda_graphs,
        },
    )
    decide(
        "overlap_grad_reduce",
        now.nccl and replicated and not chosen["cuda_graphs"],
        "Nothing is overlapped",
        {"there is one data-parallel rank": not replicated},
    )
    decide(
        "overlap_param_gather",
        False,
        "Any weights to gather are gathered after the update",
        {
            "it needs --use-distributed-optimizer": not layout.use_distributed_optimizer,
            "it needs --overlap-grad-reduce": not chosen["overlap_grad_reduce"],
        },
    )
    return Speed(**chosen), remarks
