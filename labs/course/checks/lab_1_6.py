"""Checks for lab 1-6."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from data_prep.errors import BootcampError
from labs.course import speed_challenge
from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def marked_step(answer: Callable[..., Any]) -> None:
    open_ranges: list[str] = []
    calls: list[tuple[str, tuple[str, ...]]] = []

    def part(name: str, result: Any = None) -> Callable[..., Any]:
        def call(*_: Any, **__: Any) -> Any:
            calls.append((name, tuple(open_ranges)))
            return result

        return call

    model = part("forward", SimpleNamespace(backward=part("backward")))
    optimizer = SimpleNamespace(step=part("optimizer"), zero_grad=part("zero_grad"))
    with mock.patch.multiple("nvtx", push_range=open_ranges.append, pop_range=open_ranges.pop):
        answer(model, optimizer, part("data"))
    phases = ["data", "forward", "backward", "optimizer"]
    if [name for name, _ in calls if name in phases] != phases or "zero_grad" not in dict(calls):
        raise Wrong("The step must still read a batch, run both passes, update and zero_grad.")
    order = [name for name, _ in calls]
    if "zero_grad" in order[order.index("backward") : order.index("optimizer")]:
        raise Wrong("zero_grad wipes the gradients before the update, so nothing is learnt.")
    for name, inside in calls:
        if name in phases and inside != ("step", name):
            where = " > ".join(inside) or "no range"
            hint = "" if inside else " `annotate` does nothing without `with`."
            raise Wrong(f"The {name} work runs in: {where}. It belongs in: step > {name}.{hint}")


def idle_share(answer: Callable[..., Any]) -> None:
    mistakes = {
        "That is the busy share.": 0.4,
        "The span starts at the first kernel, not at 0.": 16 / 20,
    }
    expect("For kernels at 10-12 and 18-20", answer([(10, 12), (18, 20)]), 0.6, mistakes)
    mistakes = {
        "Two kernels can run at once: count that time once.": 0.1,
        "A kernel can end before one that started earlier: keep the latest end so far.": 0.6,
    }
    expect("For 0-6, 1-2 and 8-10", answer([(0, 6), (1, 2), (8, 10)]), 0.2, mistakes)
    expect("For 8-10, 0-4 and 2-5, in that order,", answer([(8, 10), (0, 4), (2, 5)]), 0.3)
    mistakes = {"The span ends with the kernel that ends last, not the last to start.": 1 / 3}
    expect("For 0-2, 4-10 and 5-6", answer([(0, 2), (4, 10), (5, 6)]), 0.2, mistakes)


def bus_bandwidth(answer: Callable[..., Any]) -> None:
    for ranks in (8, 2):
        one_round = 2.0 * (ranks - 1) / ranks
        mistakes = {
            "That is the tensor's size over the time. Count what a rank really sends.": 2.0,
            "There are two rounds: one to add up, one to hand the sums out.": one_round,
            "A rank sends pieces of 1 / ranks of the tensor, not all of it.": 4.0 * (ranks - 1),
        }
        case = f"For 1 GB in 0.5 s on {ranks} ranks"
        expect(case, answer(10**9, 0.5, ranks), 2 * one_round, mistakes)


def my_settings(answer: Callable[..., Any]) -> None:
    try:
        config = speed_challenge.allowed(dict(returned(answer())))
    except BootcampError as error:
        raise Wrong(str(error)) from None
    if config == speed_challenge.naive_config():
        raise Wrong("Those are the naive settings. Change at least one.")
