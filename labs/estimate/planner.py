"""Which layouts fit a cluster and how fast they are, or the largest model that fits at all."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

from data_prep.errors import BootcampError
from labs.estimate.counts import flops_per_token, parameters
from labs.estimate.memory import GIB, Memory, memory
from labs.estimate.setup import Request, Setup
from labs.estimate.step_time import step_time
from labs.spec.hardware import GpuSpec
from labs.spec.layout import Layout
from labs.spec.options import divisors
from labs.spec.presets import preset

LAYOUT_NAMES = tuple(entry.name for entry in fields(Layout))

_MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
_MOST_STAGES, _MOST_CHUNKS = 128, 4
_LONG = 16_384  # sequences from which context parallelism is tried
_HEAD, _MOST_HEADS = 128, 1024


@dataclass(frozen=True)
class Candidate:
    """The best way to use one split of the ranks, or the reason that there is none."""

    tp: int
    pp: int
    cp: int
    ep: int
    setup: Setup | None = None
    memory: Memory | None = None
    step_seconds: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Plan:
    gpu: GpuSpec
    fitting: list[Candidate]  # the fastest first
    failing: list[Candidate]


def usual_batch(count: int, seq_length: int) -> int:
    """Samples a step. GPT-3's sizes ran at 0.5 to 3.2 million tokens, and Llama's at 4."""
    tokens = 2**19 if count < 1e9 else 2**21 if count < 30e9 else 2**22
    return max(1, tokens // seq_length)


def plan(model: str = "gpt", **settings: Any) -> Plan:
    """`settings` are those of Setup and Request. A layout setting that is given is held fixed."""
    request, given = split_settings(settings)
    gpu, gpus = _cluster(request, given)
    fixed = {name: given.pop(name) for name in LAYOUT_NAMES if name in given}
    base = Setup.of(model, **given)
    fixed = {"global_batch_size": base.global_batch_size} | fixed | {"world_size": gpus}
    candidates = [
        _best(base, split | fixed, gpu, request.gpus_per_node)
        for split in _splits(base, gpus, request.gpus_per_node, fixed)
    ]
    fitting = [each for each in candidates if not each.problem]
    # By MFU, which is time for a token: the global batch can differ between them.
    fitting.sort(key=lambda each: -(each.mfu or 0))
    return Plan(gpu, fitting, [each for each in candidates if each.problem])


def split_settings(settings: Mapping[str, Any]) -> tuple[Request, dict[str, Any]]:
    names = {entry.name for entry in fields(Request)}
    request = Request(**{name: value for name, value in settings.items() if name in names})
    rest = {name: value for name, value in settings.items() if name not in names}
    if request.gpus and rest.setdefault("world_size", request.gpus) != request.gpus:
        raise BootcampError("--gpus and --world-size are the same thing, and differ. Keep one.")
    return request, rest


def _cluster(request: Request, given: Mapping[str, Any]) -> tuple[GpuSpec, int]:
    if not (request.hardware and given.get("world_size")):
        raise BootcampError("Which cluster? Give both, as in --gpus 64 --gpu H100.")
    return request.hardware, given["world_size"]


def _splits(
    base: Setup, gpus: int, per_node: int, fixed: Mapping[str, Any]
) -> Iterator[dict[str, int]]:
    sizes = divisors(gpus)
    choices = {
        "tensor_model_parallel_size": [n for n in sizes if n <= per_node],
        "pipeline_model_parallel_size": [
            n for n in sizes if n <= min(_MOST_STAGES, base.num_layers)
        ],
        "context_parallel_size": [n for n in sizes if n == 1 or base.seq_length // n >= _LONG // 2],
        "expert_model_parallel_size": [n for n in sizes if (base.num_experts or 1) % n == 0],
    }
    lists = [[fixed[name]] if name in fixed else values for name, values in choices.items()]
    combinations = list(product(*lists))
    whole = [c for c in combinations if gpus % (c[0] * c[1] * math.lcm(c[2], c[3])) == 0]
    for combination in whole or combinations[:1]:  # the one left in is refused, with the reason
        yield dict(zip(choices, combination, strict=True))


def _best(base: Setup, fixed: dict[str, Any], gpu: GpuSpec, per_node: int) -> Candidate:
    tp, pp, cp, ep = (
        fixed[f"{kind}_parallel_size"]
        for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
    )
    best: tuple[float, Setup, Memory] | None = None
    least, problem = math.inf, None
    for micro, virtual in _batchings(base, fixed):
        for recompute in (
            [fixed["recompute_granularity"]]
            if "recompute_granularity" in fixed
            else _recomputations(base)
        ):
            try:
                setup = _variant(base, fixed, micro, virtual, recompute)
            except BootcampError as error:
                problem = problem or str(error)
                break
            need = memory(setup)
            least = min(least, need.total / GIB)
            if need.total / GIB <= gpu.usable_gib:  # more recomputation would only be slower
                cost = step_time(setup, gpu, per_node).total / setup.batch_size
                if best is None or cost < 0.995 * best[0]:  # a tie goes to the simpler
                    best = cost, setup, need
                break
    if best is None:
        if least < math.inf:
            problem = (
                f"It needs {least:,.1f} GiB at the least, and {gpu.usable_gib:.1f} are usable."
            )
        return Candidate(tp, pp, cp, ep, problem=problem)
    cost, setup, need = best
    flops = flops_per_token(setup, setup.vocab_size) * setup.seq_length
    tflops = flops / cost / setup.ranks / 1e12
    return Candidate(
        tp, pp, cp, ep, setup, need, cost * setup.batch_size, tflops, tflops / gpu.tflops
    )


def _recomputations(base: Setup) -> list[str | None]:
    return [None, "full"] if base.flash else [None, "selective", "full"]


def _batchings(base: Setup, fixed: Mapping[str, Any]) -> Iterator[tuple[int, int | None]]:
    pp = fixed["pipeline_model_parallel_size"]
    per_stage = max(1, base.num_layers // pp)
    virtual = [per_stage // n for n in range(2, _MOST_CHUNKS + 1) if pp > 1 and per_stage % n == 0]
    return product(
        [fixed["micro_batch_size"]] if "micro_batch_size" in fixed else _MICRO_BATCHES,
        [fixed[key]]
        if (key := "num_layers_per_virtual_pipeline_stage") in fixed
        else [None, *virtual],
    )


def _variant(
    base: Setup, fixed: dict[str, Any], micro: int, virtual: int | None, recompute: str | None
) -> Setup:
    tp, pp = fixed["tensor_model_parallel_size"], fixed["pipeline_model_parallel_size"]
    replicas = max(1, fixed["world_size"] // (tp * pp))
    settings = {
        "micro_batch_size": micro,
        "num_layers_per_virtual_pipeline_stage": virtual,
        "recompute_granularity": recompute,
        "sequence_parallel": tp > 1 and base.model_type == "gpt",
        "use_distributed_optimizer": replicas > 1,
    } | fixed
    if not settings["global_batch_size"]:
        dp = max(1, replicas // fixed["context_parallel_size"])
        usual = usual_batch(parameters(base, base.vocab_size), base.seq_length)
        step = micro * dp * (pp if virtual else 1)
        settings["global_batch_size"] = size = -(-usual // step) * step
        if size > 1.5 * usual and step > dp:
            raise BootcampError("The batch would grow far beyond the usual.")
    return base.replace(**settings)


def largest(model: str = "gpt", **settings: Any) -> Plan:
    """The plan of the model with most parameters that fits, among shapes with heads of 128 and a
    width of 64 to 192 times the depth. `model` and `settings` give the rest, such as the block."""
    request, given = split_settings(settings)
    gpu, gpus = _cluster(request, given)
    shape = {"num_layers": 1, "hidden_size": _HEAD, "num_attention_heads": 1}
    free = dict.fromkeys(("ffn_hidden_size", "kv_channels", "num_query_groups"))
    if taken := [name for name in shape | free if name in given]:
        raise BootcampError(f"The search chooses the shape, so leave out {', '.join(taken)}.")
    fixed = {name: given.pop(name) for name in LAYOUT_NAMES if name in given}
    length = {} if preset(model).get("seq_length") else {"seq_length": 2048}
    style = Setup.of(model, **length | given | shape | free)
    frugal = {"micro_batch_size": 1, "recompute_granularity": "full", "global_batch_size": None}
    frugal |= fixed | {"num_layers_per_virtual_pipeline_stage": None}

    def size(setup: Setup | None) -> int:
        return parameters(setup, style.vocab_size) if setup else 0

    winner = None
    splits = _splits(style.replace(num_layers=_MOST_STAGES), gpus, request.gpus_per_node, fixed)
    for split in sorted(splits, key=lambda split: -math.prod(split.values())):
        # No parameter takes less than 6 bytes, and the most split usually wins, so few are tried.
        ceiling = gpu.usable_gib * GIB * math.prod(split.values()) / 6
        tp = split["tensor_model_parallel_size"]
        for heads in range(tp, _MOST_HEADS, tp) if ceiling > size(winner) else ():
            wide = style.replace(hidden_size=heads * _HEAD, num_attention_heads=heads)
            if size(wide) * 2 * heads > size(winner):
                found = _deepest(wide, split | frugal, gpu, request.gpus_per_node)
                winner = max(winner, found, key=size)
            if 12 * wide.hidden_size**2 * heads / 1.5 > ceiling:
                break
    if winner is None:
        raise BootcampError(
            f"Not even the smallest model fits {gpus} × {gpu.name}. Shorten --seq-length."
        )
    chosen = {name: getattr(winner, name) for name in (*shape, *free, "seq_length")}
    return plan(model, **settings | chosen)


def _deepest(wide: Setup, layout: dict[str, Any], gpu: GpuSpec, per_node: int) -> Setup | None:
    """With as many layers as fit, from two thirds of its heads to twice as many."""
    pp, heads = layout["pipeline_model_parallel_size"], wide.num_attention_heads
    depths = [layers for layers in range(pp, 2 * heads + 1, pp) if 3 * layers >= 2 * heads]

    def too_large(layers: int) -> bool:
        return bool(_best(wide.replace(num_layers=layers), layout, gpu, per_node).problem)

    if not depths or too_large(depths[0]):
        return None
    return wide.replace(num_layers=depths[bisect_left(depths, True, key=too_large) - 1])
