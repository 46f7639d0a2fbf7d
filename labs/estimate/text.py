"""Estimates and plans as text."""

from labs.estimate.counts import parameters
from labs.estimate.memory import GIB
from labs.estimate.planner import Candidate, Plan
from labs.estimate.request import Estimate
from labs.estimate.setup import Setup


def layout_name(setup: Setup) -> str:
    sizes = {"TP": setup.tp, "PP": setup.pp, "CP": setup.cp, "EP": setup.ep, "DP": setup.dp}
    return " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"


def describe_estimate(found: Estimate) -> str:
    setup, gpu = found.setup, found.gpu
    flops = f"{found.model_flops:.3g}"
    if setup.recompute_granularity:
        flops += f", or {found.hardware_flops:.3g} with recomputation"
    rows = {
        "parameters": f"{found.parameters:,} ({found.parameters_padded:,} with padding)",
        "tokens": f"{found.tokens:,} (compute-optimal: about {found.optimal_tokens:.2g})",
        "FLOPs": flops,
        "layout": f"{layout_name(setup)}, {_details(setup)}",
        "memory a rank": f"{found.memory_gib:,.1f} GiB"
        + (f" of the {gpu.usable_gib:.1f} usable on {gpu.name}" if gpu else ""),
        **{f"  {name}": f"{size:8,.2f}" for name, size in found.memory.items()},
    }
    if found.days is not None:
        mfu = f", MFU {found.mfu:.0%}" if found.mfu else ""
        rows["speed"] = (
            f"{found.tflops_per_gpu:,.4g} model TFLOP/s a GPU{mfu}; {found.step_seconds:,.3g} s a "
            "step"
        )
        for name, seconds in (found.step or {}).items():
            if (share := seconds / (found.step_seconds or 1)) >= 0.005:
                rows[f"  {name.replace('_', ' ')} "] = f"{share:8.0%}"
        taken = f"{found.days:,.1f} days" if found.days >= 1 else f"{24 * found.days:.2g} hours"
        rows["time"] = f"{taken} on {setup.ranks:,} GPU(s), {found.gpu_hours:,.0f} GPU hours"
    if found.cost is not None:
        rows["cost"] = f"{found.cost:,.0f}"
    return "\n".join([*(f"{name:18}{text}" for name, text in rows.items()), *found.remarks])


def describe_plan(found: Plan, tokens: int | None = None, shown: int = 8) -> str:
    lines = []
    if found.fitting and (best := found.fitting[0].setup):
        lines.append(
            f"{parameters(best, best.vocab_size):,} parameters ({best.num_layers} layers, width "
            f"{best.hidden_size:,}) on {best.ranks:,} × {found.gpu.name}"
        )
        lines.append(
            f"{'layout':26}{'GiB':>6}{'s/step':>8}{'MFU':>5}" + f"{'days':>8}" * bool(tokens)
        )
    for each in found.fitting[:shown]:
        assert each.setup and each.memory and each.step_seconds
        time = f"{days(each, tokens):8,.1f}" if tokens else ""
        figures = f"{each.memory.total / GIB:6.1f}{each.step_seconds:8.2f}{each.mfu:5.0%}{time}"
        lines.append(f"{layout_name(each.setup):26}{figures}  {_details(each.setup)}")
    if not found.fitting:
        lines.append("No layout fits. Take more GPUs, a smaller model or a shorter sequence.")
    reasons: dict[str | None, list[str]] = {}
    for each in found.failing:
        name = f"TP {each.tp} × PP {each.pp}" + f" × CP {each.cp}" * (each.cp > 1)
        reasons.setdefault(each.problem, []).append(name + f" × EP {each.ep}" * (each.ep > 1))
    lines += ["\nThese fail:"] * bool(reasons)
    for problem, names in list(reasons.items())[-shown:]:
        lines.append(f"  {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {problem}")
    if max(len(reasons), len(found.fitting)) > shown:
        lines.append("--json lists them all.")
    if found.fitting and best:
        lines.append(f"\n{best.train_command(tokens)}")
    return "\n".join(lines)


def days(candidate: Candidate, tokens: int) -> float:
    assert candidate.setup and candidate.step_seconds
    steps = tokens / (candidate.setup.batch_size * candidate.setup.seq_length)
    return steps * candidate.step_seconds / 86_400


def _details(setup: Setup) -> str:
    parts = {
        f"batch {setup.batch_size:,}, micro-batch {setup.micro_batch_size}": True,
        f"{setup.chunks(setup)} chunks": setup.chunks(setup) > 1,
        f"{setup.recompute_granularity} recomputation": setup.recompute_granularity,
        "distributed optimizer": setup.use_distributed_optimizer,
    }
    return ", ".join(part for part, applies in parts.items() if applies)
