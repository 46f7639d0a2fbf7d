"""What holds a run back, in plain words: the evidence, and the setting to try next.

Each rule estimates the share of the time at stake, and the largest comes first.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from labs.profiling.summary import RankSummary, Total

WORTH_SAYING = 0.05
# The host needs tens of microseconds a launch. Longer gaps have other causes.
_SHORT_GAP_NS = 500_000
_FP32_MATMUL = re.compile(r"sgemm|tf32|gemm_f32f32|s1688gemm_(?!f16|bf16)|nvjet_sss", re.IGNORECASE)


@dataclass(frozen=True)
class Finding:
    name: str
    share: float
    evidence: str
    advice: str


def diagnose(ranks: list[RankSummary], kernels: list[Total]) -> list[Finding]:
    """A finding is made on the rank where it is worst."""
    found = [
        finding
        for rank in ranks
        for finding in (_on_gpu(rank, kernels) if rank.kernels else _on_host(rank))
        if finding.share >= WORTH_SAYING
    ]
    worst = {each.name: each for each in sorted(found, key=lambda each: each.share)}
    return sorted(worst.values(), key=lambda each: -each.share)


_OUTSIDE_THE_MODEL = {
    "data": (
        "data-bound",
        "Keep the dataset on a local disk, and read the next batch while this one runs.",
    ),
    "checkpoint": ("checkpoint-bound", "Raise --save-interval, or --save to a faster disk."),
    "evaluation": ("evaluation-bound", "Raise --eval-interval, or lower --eval-iters."),
}
_TALK_LESS = (
    "With data parallelism, try --overlap-grad-reduce or a larger --global-batch-size. With tensor "
    "parallelism or a pipeline, use less of it if the model fits."
)
_UPDATE_LESS = "Try --fused-adam, or a larger --global-batch-size for fewer updates."


def _on_gpu(rank: RankSummary, kernels: list[Total]) -> Iterator[Finding]:
    span, steps = max(rank.span_ns, 1), max(rank.steps, 1)
    a_step = " a step" if rank.steps else ""
    unexplained = rank.idle_ns
    for phase, (name, advice) in _OUTSIDE_THE_MODEL.items():
        idle = rank.range(phase).idle_ns
        unexplained -= idle
        yield Finding(
            name, idle / span, f"The GPU idles {idle / span:.0%} of the time in {phase}.", advice
        )
    idle_text = f"The GPU idles {rank.idle_ns / span:.0%} of the time, in {rank.gaps:,} gaps."
    # Either many short gaps or a few long ones: the longest tell which.
    if (
        rank.gaps
        and unexplained / rank.gaps < _SHORT_GAP_NS
        and 2 * rank.longest_gap_ns < rank.idle_ns
    ):
        yield Finding(
            "launch-bound",
            unexplained / span,
            f"{idle_text} It runs {rank.kernels // steps:,} kernels{a_step}, typically "
            f"{rank.median_kernel_ns / 1000:.0f} µs long, and finishes them faster than the host "
            "can launch them.",
            "Try a larger --micro-batch-size, then --compile-blocks and --cuda-graphs.",
        )
    else:
        yield Finding(
            "host-bound",
            unexplained / span,
            f"{idle_text} The longest is {rank.longest_gap_ns / 1e6:.1f} ms.",
            "Put NVTX ranges around what the host does in the long gaps, and record again.",
        )
    exposed = rank.communication_ns * (1 - (rank.overlap_percent or 0) / 100) / span
    yield Finding(
        "communication-bound",
        exposed,
        f"For {exposed:.0%} of the time the GPU only communicates or waits for another rank; "
        f"{rank.overlap_percent or 0:.0f}% of the communication is hidden behind compute.",
        _TALK_LESS,
    )
    update = rank.range("optimizer")
    share = (update.gpu_ns + update.idle_ns) / span
    if share > 2 * WORTH_SAYING:
        launches = f"{update.gpu_ops // max(update.count, 1):,} launches an update"
        yield Finding(
            "optimizer-bound",
            share,
            f"The optimizer takes {share:.0%} of the time, with {launches}.",
            _UPDATE_LESS,
        )

    working = rank.compute_ns / span
    if (softmax := rank.kind_share("softmax")) > 0.02 and not rank.kind_share("attention"):
        yield Finding(
            "unfused attention",
            max(WORTH_SAYING, softmax * working),
            f"Softmax kernels take {softmax:.0%} of the GPU's work and there is no fused attention "
            "kernel, so score matrices go through memory.",
            "Try --use-flash-attn.",
        )
    if (small := rank.kind_share("elementwise", "norm")) > 0.25:
        yield Finding(
            "memory-bound",
            small * working,
            f"Element-wise kernels and norms take {small:.0%} of the GPU's work, and matrix "
            f"multiplication {rank.kind_share('matmul'):.0%}.",
            "Try --compile-blocks, --cross-entropy-loss-fusion and --gradient-accumulation-fusion.",
        )
    in_fp32 = sum(kernel.ns for kernel in kernels if _FP32_MATMUL.search(kernel.name))
    wide = in_fp32 / max(sum(kernel.ns for kernel in kernels), 1)
    yield Finding(
        "fp32 matmuls",
        wide * working,
        f"{wide:.0%} of the GPU's work is matrix multiplication in 32 bits.",
        "Try --bf16.",
    )


def _on_host(rank: RankSummary) -> Iterator[Finding]:
    phases = _OUTSIDE_THE_MODEL | {
        "communication": ("communication-bound", _TALK_LESS),
        "optimizer": ("optimizer-bound", _UPDATE_LESS),
    }
    saving = rank.range("checkpoint").host_ns
    whole = max(rank.span_ns + saving, 1)
    time = "its steps and saves" if saving else "the time"
    for phase, (name, advice) in phases.items():
        # Ranks also wait for each other while they save, and that is the checkpoint's time.
        spent = rank.communication_ns if phase == "communication" else rank.range(phase).host_ns
        if (share := spent / whole) > 2 * WORTH_SAYING:
            yield Finding(
                name, share, f"Rank {rank.rank} spends {share:.0%} of {time} in {phase}.", advice
            )
