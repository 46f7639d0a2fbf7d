"""From a model, tokens and GPUs to days, GPU hours and cost."""

import math
from dataclasses import dataclass, field
from typing import Any

from data_prep.errors import BootcampError
from labs.estimate import counts
from labs.estimate.memory import GIB, memory
from labs.estimate.planner import plan, split_settings, usual_batch
from labs.estimate.setup import Request, Setup
from labs.estimate.step_time import step_time
from labs.spec.hardware import GpuSpec

TOKENS_A_PARAMETER = 20  # Hoffmann et al., 2022
MOST_PARAMETERS = 10**14

_SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    setup: Setup = field(repr=False)
    gpu: GpuSpec | None = field(repr=False)
    parameters: int
    parameters_padded: int
    tokens: int
    optimal_tokens: int
    model_flops: float
    hardware_flops: float
    memory_gib: float  # of the rank that needs most
    memory: dict[str, float]  # its parts, in GiB
    fits: bool | None
    # These need a throughput or a GPU:
    days: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    tokens_per_second: float | None = None
    tflops_per_gpu: float | None = None  # model FLOP/s
    hardware_tflops_per_gpu: float | None = None
    mfu: float | None = None
    step_seconds: float | None = None
    step: dict[str, float] | None = None  # its parts, when they were modelled
    remarks: list[str]

    def __str__(self) -> str:
        from labs.estimate.text import describe_estimate

        return describe_estimate(self)


def estimate(model: str = "gpt", *, parameters: int | None = None, **settings: Any) -> Estimate:
    """`model` is a preset or a config.json; `settings` are those of Setup and Request.

    With only `parameters`, FLOPs are 6PT (8PT with full recomputation) and a typical shape stands
    in for memory and speed.
    """
    request, given = split_settings(settings)
    gpu, remarks = request.hardware, []
    _require_throughput(request, gpu)
    if parameters is not None:
        given = _typical_shape(parameters, model, given)
        remarks.append(
            "Only the size is known, so a GPT of {num_layers} layers and width {hidden_size:,} "
            "stands in for memory and speed.".format(**given)
        )
    setup = _with_batch(Setup.of(model, **given))
    modelled = gpu is not None and not (request.tflops or request.mfu)
    if (
        gpu
        and modelled
        and memory(setup).total / GIB > gpu.usable_gib
        and not any(name in given for name in _SPLITS)
    ):
        cluster = {
            name: getattr(request, name) for name in ("gpu", "gpus_per_node", "network_gb_s")
        }
        held = {"recompute_granularity": None, "world_size": setup.ranks} | given
        if fitting := plan(model, **cluster, **held).fitting:
            setup = fitting[0].setup or setup
            remarks.append(
                "No layout was given and a whole copy does not fit a GPU, so this is `plan`'s "
                "choice."
            )

    count = parameters or counts.parameters(setup, setup.vocab_size)
    active = parameters or counts.active_parameters(setup, setup.vocab_size)
    tokens = request.tokens or TOKENS_A_PARAMETER * active
    useful = counts.flops_per_token(setup, setup.vocab_size)
    spent = counts.hardware_flops_per_token(setup, setup.vocab_size, setup)
    if parameters:
        useful, spent = 6 * count, round((6 + 2 * counts.recomputed_share(setup, setup)) * count)
    need = memory(setup)
    fits = need.total / GIB <= gpu.usable_gib if gpu else None
    if fits is False:
        remarks.append("It does not fit in this layout. `bootcamp plan` lists those that do.")

    timing: dict[str, Any] = {}
    speed, step_tokens = None, setup.batch_size * setup.seq_length  # tokens a second
    if request.tflops:
        speed = request.tflops * 1e12 * setup.ranks / spent
    elif gpu and request.mfu:
        speed = request.mfu * gpu.tflops * 1e12 * setup.ranks / useful
    elif gpu:
        step = step_time(setup, gpu, request.gpus_per_node)
        speed, timing["step"] = step_tokens / step.total, vars(step)
    else:
        remarks.append("For the time, give --gpu, or --tflops from a run that you have measured.")
    if speed:
        hours, tflops = tokens / speed / 3600, speed * useful / setup.ranks / 1e12
        timing |= {
            "days": hours / 24,
            "gpu_hours": hours * setup.ranks,
            "cost": None if request.price is None else request.price * hours * setup.ranks,
            "tokens_per_second": speed,
            "tflops_per_gpu": tflops,
            "hardware_tflops_per_gpu": tflops * spent / useful,
            "mfu": tflops / gpu.tflops if gpu else None,
            "step_seconds": step_tokens / speed,
        }
    return Estimate(
        setup=setup,
        gpu=gpu,
        parameters=count,
        parameters_padded=parameters or counts.parameters(setup, setup.padded_vocab),
        tokens=tokens,
        optimal_tokens=TOKENS_A_PARAMETER * active,
        model_flops=float(useful * tokens),
        hardware_flops=float(spent * tokens),
        memory_gib=need.total / GIB,
        memory=need.gib(),
        fits=fits,
        remarks=remarks,
        **timing,
    )


def _require_throughput(request: Request, gpu: GpuSpec | None) -> None:
    if request.tflops and request.mfu:
        raise BootcampError("--tflops and --mfu exclude each other. Keep one.")
    if request.mfu and not gpu:
        raise BootcampError("--mfu is a share of a GPU's peak. Add --gpu, such as --gpu A100.")
    if request.tflops and gpu and request.tflops > gpu.tflops:
        raise BootcampError(
            f"--tflops {request.tflops:g} is more than the {gpu.name}'s peak of {gpu.tflops:g}. "
            f"Good runs reach {0.35 * gpu.tflops:.0f} to {0.55 * gpu.tflops:.0f}."
        )


def _with_batch(setup: Setup) -> Setup:
    """Without a global batch, a usual one: the default of `train` would be far too small."""
    if setup.global_batch_size:
        return setup
    usual = usual_batch(counts.parameters(setup, setup.vocab_size), setup.seq_length)
    return setup.replace(global_batch_size=-(-usual // setup.batch_size) * setup.batch_size)


def _typical_shape(count: int, model: str, given: dict[str, Any]) -> dict[str, Any]:
    """12Lh² parameters, about 128 times as wide as deep, in numbers that split well."""
    if model != "gpt" or {"num_layers", "hidden_size", "num_attention_heads"} & set(given):
        raise BootcampError("--parameters is for when the shape is unknown. Give one or the other.")
    if not 1000 <= count <= MOST_PARAMETERS:
        raise BootcampError(
            f"--parameters {count:,} is out of range. Use 1K to 100T, such as 175B."
        )
    width = (count * 128 / 12) ** (1 / 3)
    tp, pp = (given.get(name, 1) for name in _SPLITS[:2])
    grain = math.lcm(8 if width > 3000 else 1, tp)
    heads = max(1, round(width / 128 / grain)) * grain
    depth = count / 12 / (128 * heads) ** 2
    grain = math.lcm(16 if depth > 72 else 4 if depth > 24 else 1, pp)
    shape = {"num_layers": max(1, round(depth / grain)) * grain, "hidden_size": 128 * heads}
    return {"seq_length": 2048} | given | shape | {"num_attention_heads": heads}
