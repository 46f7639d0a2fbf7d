"""Checks for lab 1-3. The last two run the answer on two real ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from labs.course.checks.compare import RETURNS_NOTHING, close, expect, returned
from labs.course.exercises import Wrong
from labs.parallel import groups, launch
from labs.spec.layout import Layout

type _Probe = dict[str, tuple[float, bool]]


def rank_groups(answer: Callable[..., Any]) -> None:
    for world, tp, pp in [(8, 2, 2), (16, 2, 4), (12, 3, 1)]:
        layout = Layout(
            world_size=world, tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp
        )
        wanted, got = groups.rank_groups(layout), returned(answer(world, tp, pp))
        for kind in ("tp", "dp", "pp"):
            if kind not in got:
                raise Wrong(f"Your dictionary has no {kind!r}. It needs 'tp', 'dp' and 'pp'.")
            if not all(isinstance(group, list | tuple) for group in got[kind]):
                raise Wrong(f"Each {kind} group must be a list of ranks. `.tolist()` makes lists.")
            order = "The tensor index changes fastest, then the data index, and the stage slowest."
            mistakes = {
                f"Those are the {other} groups. {order}": wanted[other]
                for other in ("tp", "dp", "pp")
            }
            case = f"For {world} ranks at TP {tp} and PP {pp}, as the {kind} groups"
            expect(case, sorted(map(sorted, got[kind])), wanted[kind], mistakes)


def shard(answer: Callable[..., Any]) -> None:
    weight = torch.arange(1024 * 512).reshape(1024, 512)
    for rank, tp in [(0, 2), (1, 2), (5, 2), (14, 4)]:
        for dim, what in [(1, "columns"), (0, "rows")]:
            try:
                got = returned(answer(weight, dim, rank, 16, tp))
            except IndexError:
                got = weight.narrow(dim, 0, 0)
            size, wanted = weight.size(dim), weight.chunk(tp, dim)[rank % tp]
            if torch.equal(got, wanted):
                continue
            case = f"For rank {rank} of 16 at TP {tp}, your shard"
            if got.size(dim) == size // 16:
                raise Wrong(
                    f"{case} has {size // 16} {what}; expected {size // tp}. You divided by the "
                    "world size (16), but a weight is split only across its tensor-parallel "
                    f"group ({tp})."
                )
            if torch.equal(got, weight.index_select(dim, torch.arange(rank % tp, size, tp))):
                raise Wrong(
                    f"{case} is strided. Megatron's are contiguous, so that a head stays whole."
                )
            if got.shape != wanted.shape and got.numel():
                raise Wrong(
                    f"{case} of {what} has shape {tuple(got.shape)}; expected "
                    f"{tuple(wanted.shape)}."
                )
            raise Wrong(
                f"{case} is not piece {rank % tp}. `rank` is global: find its place in its group."
            )


def _probe(operator: Any) -> _Probe | None:
    """Rank r sends r + 1 forward and 10 (r + 1) backward: what comes out, and is the input
    whole? None if a direction returns nothing."""
    mine = dist.get_rank() + 1.0
    x, gradient = torch.tensor([mine], requires_grad=True), torch.tensor([10 * mine])
    if (y := operator.apply(x)) is None:
        return None
    (back,) = torch.autograd.grad(y, x, gradient, allow_unused=True)
    if back is None:
        return None
    return {
        "forward": (y.item(), x.item() == mine),
        "backward": (back.item() / 10, gradient.item() == 10 * mine),
    }


def operators(answer: Any) -> None:
    probes = launch(lambda: [_probe(each) for each in answer], 2, device="cpu", timeout_s=20)
    for rank, (f, g) in enumerate(probes):
        if f is None or g is None:
            raise Wrong(f"Each of the four methods must return a tensor. {RETURNS_NOTHING}")
        _judge_operators(rank, f, g)


def _judge_operators(rank: int, f: _Probe, g: _Probe) -> None:
    for name, (value, intact), wanted, why in [
        (
            "f's forward",
            f["forward"],
            rank + 1,
            "Every rank has X already, so it must pass it on as it is.",
        ),
        (
            "f's backward",
            f["backward"],
            3,
            "Each rank knows only its part of X's gradient: sum them, on every rank.",
        ),
        (
            "g's forward",
            g["forward"],
            3,
            "Each rank holds a partial result: sum them, on every rank.",
        ),
        (
            "g's backward",
            g["backward"],
            rank + 1,
            "Every rank has Y's whole gradient already: pass it on.",
        ),
    ]:
        expect(
            f"With 1 on rank 0 and 2 on rank 1, in {name} on rank {rank}",
            value,
            wanted,
            {why: value},
        )
        if not intact:
            raise Wrong(f"{name} overwrites its argument. All-reduce a clone of it.")


def _run_mlp(answer: Callable[..., Any]) -> str | None:
    from megatron.core.tensor_parallel import mappings

    def f(x: Tensor) -> Tensor:
        return mappings.copy_to_tensor_model_parallel_region(x, dist.group.WORLD)

    def g(x: Tensor) -> Tensor:
        return mappings.reduce_from_tensor_model_parallel_region(x, dist.group.WORLD)

    torch.manual_seed(0)
    x, first, second = torch.randn(5, 4, requires_grad=True), torch.randn(4, 16), torch.randn(16, 4)
    a, b = first.chunk(2, 1)[dist.get_rank()], second.chunk(2, 0)[dist.get_rank()]
    got, wanted = answer(x, a, b, f, g), F.gelu(x @ first) @ second
    if not (isinstance(got, Tensor) and got.shape == wanted.shape and got.grad_fn):
        return "Run x through both shards and return the result, of shape [tokens, h]."
    if not close(got.detach(), wanted.detach(), 1e-4):
        mistakes = {
            "That is this rank's half of the sum. Apply g at the end.": F.gelu(x @ a) @ b,
            "The GeLU is missing.": x @ first @ second,
            "That is a ReLU. Use F.gelu.": F.relu(x @ first) @ second,
            "The order is right, but the next cell compares with plain F.gelu, not its tanh "
            "form.": F.gelu(x @ first, approximate="tanh") @ second,
        }
        named = (why for why, y in mistakes.items() if close(got.detach(), y.detach(), 1e-4))
        return next(named, "The output is not the uncut MLP's. The order is f, a, GeLU, b, g.")
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted))
    if not close(ours, theirs, 1e-4):
        return (
            "The output is right, but x gets only this rank's part of its gradient. Apply f to x."
        )
    return None


def parallel_mlp(answer: Callable[..., Any]) -> None:
    for problem in filter(None, launch(_run_mlp, 2, answer, device="cpu", timeout_s=20)):
        raise Wrong(problem)
