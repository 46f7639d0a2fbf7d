"""Runs whose step times have been published, to hold the step-time model against."""

from dataclasses import dataclass
from typing import Any

from labs.estimate.counts import flops_per_token, hardware_flops_per_token
from labs.estimate.planner import plan
from labs.estimate.setup import Setup
from labs.estimate.step_time import step_time
from labs.spec.hardware import require_gpu

# A row: layers, width, heads, TP, PP, layers in a chunk, GPUs, micro-batch, batch; then the result.

# arXiv:2104.04473, table 1, and Megatron-LM's sc21 scripts. Hardware TFLOP/s
_NARAYANAN: dict[str, tuple[Any, ...]] = {
    "1.7B": (24, 2304, 24, 1, 1, None, 32, 16, 512, 137),
    "3.6B": (30, 3072, 32, 2, 1, None, 64, 16, 512, 138),
    "7.5B": (36, 4096, 32, 4, 1, None, 128, 16, 512, 142),
    "18B": (40, 6144, 48, 8, 1, None, 256, 8, 1024, 135),
    "39B": (48, 8192, 64, 8, 2, None, 512, 4, 1536, 138),
    "76B": (60, 10_240, 80, 8, 4, 5, 1024, 2, 1792, 140),
    "145B": (80, 12_288, 96, 8, 8, 5, 1536, 2, 2304, 148),
    "310B": (96, 16_384, 128, 8, 16, 3, 1920, 1, 2160, 155),
    "530B": (105, 20_480, 128, 8, 35, 1, 2520, 1, 2520, 163),
    "1T": (128, 25_600, 160, 8, 64, None, 3072, 1, 3072, 163),
}
_KORTHIKANTI = {  # arXiv:2205.05198, table 5. Seconds with full, and with selective recomputation
    "22B": (48, 6144, 64, 8, 1, None, 8, 4, 4, (1.42, 1.10)),
    "175B": (96, 12_288, 96, 8, 8, 4, 64, 1, 64, (18.13, 13.75)),
    "530B": (105, 20_480, 128, 8, 35, 1, 280, 1, 280, (49.05, 37.83)),
    "1T": (128, 25_600, 160, 8, 64, None, 512, 1, 512, (94.42, 71.49)),
}
# Megatron-LM@d98e8a64, images/model_table.png. Model TFLOP/s. It gives no micro-batch and no
# chunks, so the planner chooses them.
_H100: dict[str, tuple[Any, ...]] = {
    "1.7B": (24, 2048, 16, 1, 1, None, 48, None, 192, 408.8),
    "7.1B": (30, 4096, 32, 2, 1, None, 96, None, 192, 465.9),
    "16B": (32, 6144, 48, 4, 1, None, 192, None, 192, 489.1),
    "32B": (48, 7168, 56, 8, 1, None, 384, None, 192, 459.6),
    "70B": (84, 8192, 64, 8, 2, None, 768, None, 384, 419.7),
    "119B": (92, 10_240, 80, 8, 4, None, 1536, None, 768, 420.5),
    "177B": (96, 12_288, 96, 8, 6, None, 2304, None, 1152, 432.8),
    "314B": (96, 16_384, 128, 8, 8, None, 3072, None, 1536, 474.4),
    "462B": (112, 18_432, 144, 8, 16, None, 6144, None, 3072, 459.9),
}
_COLUMNS = (
    *("num_layers", "hidden_size", "num_attention_heads", "tensor_model_parallel_size"),
    *("pipeline_model_parallel_size", "num_layers_per_virtual_pipeline_stage", "world_size"),
    *("micro_batch_size", "global_batch_size"),
)
# Megatron's loss makes fp32 logits, fused or not. Our switch stands for a loss that never does.
_MEGATRONS_LOSS: dict[str, Any] = {"cross_entropy_loss_fusion": False}
_IN_2021 = _MEGATRONS_LOSS | {
    "seq_length": 2048,
    "vocab_size": 51_200,
    "use_flash_attn": False,
    "overlap_grad_reduce": False,
}
_IN_2024: dict[str, Any] = _MEGATRONS_LOSS | {
    "seq_length": 4096,
    "vocab_size": 131_072,
    "sequence_parallel": True,
    "use_distributed_optimizer": True,
    "overlap_param_gather": True,
    "tp_comm_overlap": True,
}


@dataclass(frozen=True)
class PublishedRun:
    source: str
    name: str
    setup: Setup
    gpu: str
    seconds: float

    @property
    def predicted_seconds(self) -> float:
        return step_time(self.setup, require_gpu(self.gpu)).total


def published_runs() -> list[PublishedRun]:
    def setup(row: list[Any], **settings: Any) -> Setup:
        return Setup(**dict(zip(_COLUMNS, row, strict=True)) | settings)

    def seconds(run: Setup, flops: int, tflops: Any) -> float:
        return flops * run.batch_size * run.seq_length / (run.ranks * tflops * 1e12)

    runs = []
    for name, (*row, tflops) in _NARAYANAN.items():
        run = setup(row, **_IN_2021, recompute_granularity="full")
        flops = hardware_flops_per_token(run, run.vocab_size, run)
        runs.append(PublishedRun("Narayanan 2021", name, run, "A100", seconds(run, flops, tflops)))
    for name, (*row, (full, selective)) in _KORTHIKANTI.items():
        for kind, taken in [("full", full), ("selective", selective)]:
            run = setup(
                row, **_IN_2021, recompute_granularity=kind, sequence_parallel=kind != "full"
            )
            runs.append(PublishedRun("Korthikanti 2022", f"{name} {kind}", run, "A100", taken))
    for name, (*row, tflops) in _H100.items():
        known = {key: value for key, value in zip(_COLUMNS, row, strict=True) if value}
        best = plan(gpu="H100", recompute_granularity=None, **known, **_IN_2024).fitting[0].setup
        assert best is not None
        taken = seconds(best, flops_per_token(best, best.vocab_size), tflops)
        runs.append(PublishedRun("Megatron-LM on H100", name, best, "H100", taken))
    return runs
