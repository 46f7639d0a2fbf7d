"""How a model and its batch are spread over ranks, and which spreads are possible."""

import math
from dataclasses import dataclass

from data_prep.errors import BootcampError
from labs.spec.model import ModelSpec
from labs.spec.options import Options, divisors, nearest_multiples, one_of, option

MAX_RANKS = 2**20


@dataclass(frozen=True, kw_only=True)
class Layout(Options):
    """Layout"""

    world_size: int | None = option(
        "ranks in all (default: the fewest that the layout needs)", None, least=1, most=MAX_RANKS
    )
    tensor_model_parallel_size: int = option("ranks that share each layer", 1, least=1)
    pipeline_model_parallel_size: int = option("pipeline stages", 1, least=1)
    num_layers_per_virtual_pipeline_stage: int | None = option(
        "interleave the pipeline in chunks of this many layers", None, least=1
    )
    context_parallel_size: int = option("ranks that share each sequence", 1, least=1)
    expert_model_parallel_size: int = option("ranks that share the experts", 1, least=1)
    sequence_parallel: bool = option("split norms and dropout along the sequence too", False)
    use_distributed_optimizer: bool = option("shard Adam's state over data-parallel ranks", False)
    recompute_granularity: str | None = option(
        "recompute whole layers, or attention alone", None, choices=("full", "selective")
    )
    recompute_method: str = option(
        "with full: every layer, or the first few of a stage",
        "uniform",
        choices=("uniform", "block"),
    )
    recompute_num_layers: int = option("layers in a recomputed unit", 1, least=1)
    micro_batch_size: int = option("samples that a rank works on at once", 1, least=1)
    global_batch_size: int | None = option(
        "samples in a step (default: one micro-batch a data-parallel rank)", None, least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        tp, pp, cp, ep = self.tp, self.pp, self.cp, self.ep
        for size, what in [
            (tp * pp * cp, "tensor × pipeline × context"),
            (tp * pp * ep, "tensor × pipeline × expert"),
        ]:
            if self.ranks % size:
                raise BootcampError(
                    f"{self.ranks} ranks cannot be split into groups of {size} ({what} parallel "
                    f"size). Use a world size of {nearest_multiples(self.ranks, size)}."
                )
        if self.num_layers_per_virtual_pipeline_stage and pp == 1:
            raise BootcampError(
                "--num-layers-per-virtual-pipeline-stage interleaves a pipeline, and there is "
                "none. Add --pipeline-model-parallel-size 2, or leave it out."
            )

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def ranks(self) -> int:
        """Experts are spread over the ranks of data and context parallelism, not over new ones."""
        return self.world_size or self.tp * self.pp * math.lcm(self.cp, self.ep)

    @property
    def batch_size(self) -> int:
        return self.global_batch_size or self.micro_batch_size * self.dp

    @property
    def splits_sequence(self) -> bool:
        """--sequence-parallel means nothing without tensor parallelism."""
        return self.sequence_parallel and self.tp > 1

    def chunks(self, model: ModelSpec) -> int:
        """Pieces of the model on each pipeline rank: more than one when interleaved."""
        per_stage = model.num_layers // self.pp
        return per_stage // (self.num_layers_per_virtual_pipeline_stage or per_stage)

    def require_fit(self, model: ModelSpec) -> None:
        """Refuse a model that this layout cannot split, naming values that work."""
        if model.model_type == "t5" and (self.pp > 1 or self.cp > 1 or self.splits_sequence):
            raise BootcampError(
                "Megatron's T5 runs under tensor and data parallelism only. Leave out pipeline, "
                "context and sequence parallelism."
            )
        tp_flag = "--tensor-model-parallel-size"
        _require_split(model.num_attention_heads, "attention heads", tp_flag, self.tp)
        _require_split(model.query_groups, "query groups", tp_flag, self.tp)
        _require_split(model.ffn_size, "MLP columns (--ffn-hidden-size)", tp_flag, self.tp)
        _require_split(model.num_layers, "layers", "--pipeline-model-parallel-size", self.pp)
        _require_split(
            model.num_layers // self.pp,
            "layers of a pipeline stage",
            "--num-layers-per-virtual-pipeline-stage",
            self.num_layers_per_virtual_pipeline_stage or 1,
        )
        if self.ep > 1 and not model.num_experts:
            raise BootcampError("--expert-model-parallel-size needs experts. Add --num-experts.")
        if model.num_experts:
            _require_split(model.num_experts, "experts", "--expert-model-parallel-size", self.ep)
            if self.tp > 1 and not self.sequence_parallel:
                raise BootcampError(
                    "Megatron splits experts across tensor-parallel ranks only with "
                    "--sequence-parallel. Add it."
                )
        # Context parallelism deals out two pieces a rank, one early and one late.
        pieces = (2 * self.cp if self.cp > 1 else 1) * (self.tp if self.splits_sequence else 1)
        if model.seq_length % pieces:
            raise BootcampError(
                f"--seq-length {model.seq_length} cannot be cut into the {pieces} pieces that "
                "context and sequence parallelism need here. "
                f"Use {nearest_multiples(model.seq_length, pieces)}."
            )
        self.require_batch(model, self.batch_size, "--global-batch-size")

    def require_batch(self, model: ModelSpec, size: int, name: str) -> None:
        step = self.micro_batch_size * self.dp
        parts = f"--micro-batch-size {self.micro_batch_size} × {self.dp} data-parallel ranks"
        if self.chunks(model) > 1:
            step *= self.pp
            parts += f" × {self.pp} interleaved stages"
        if size % step:
            raise BootcampError(
                f"{name} {size} is not a multiple of {step} ({parts}). "
                f"Use {nearest_multiples(size, step)}."
            )


def _require_split(count: int, what: str, name: str, parts: int) -> None:
    if count % parts:
        raise BootcampError(
            f"{count} {what} cannot be split across {name} {parts}. "
            f"Use {one_of(divisors(count)[:12])}."
        )
