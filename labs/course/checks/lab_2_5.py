"""Checks for lab 2-5."""

from collections.abc import Callable
from typing import Any

from data_prep.errors import BootcampError
from labs.course import go_big
from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong
from labs.estimate import Setup
from labs.estimate.counts import parameters
from labs.estimate.memory import GIB, memory

_SAFE_SHARE = 0.9


def activation_gib(answer: Callable[..., Any]) -> None:
    mistakes = {
        "Every one of the layers keeps its activations.": 0.25,
        "Those are GB, not GiB.": 2.5 * GIB / 1e9,
    }
    expect("For 10 layers without recomputation", answer(10, 2**23, False), 2.5, mistakes)
    mistakes = {
        "The block that is being recomputed needs all of its own.": 10 / 64,
        "Each layer still keeps its input.": 0.25,
        "Count all 16 of the recomputed block on top of the inputs.": 9 / 64 + 0.25,
    }
    expect("With recomputation", answer(10, 2**23, True), 10 / 64 + 0.25, mistakes)


def _within(choices: Any, rules: go_big.Rules) -> tuple[Setup, float]:
    try:
        setup = rules.setup(**returned(choices))
    except BootcampError as error:
        raise Wrong(str(error)) from None
    need = memory(setup).total / GIB
    if need > rules.budget_gib:
        raise Wrong(f"A rank would need {need:.2f} GiB, and has {rules.budget_gib:g}.")
    return setup, need


def my_model(answer: Callable[..., Any]) -> None:
    rules = go_big.rules()
    _, need = _within(answer(rules), rules)
    if need < rules.budget_gib / 2:
        raise Wrong(f"That uses {need:.2f} GiB of {rules.budget_gib:g}. Go bigger.")
    if need > _SAFE_SHARE * rules.budget_gib:
        raise Wrong(
            f"That is {need / rules.budget_gib:.0%} of the budget, and a real run takes a little "
            f"more than its estimate. Stay under {_SAFE_SHARE:.0%}."
        )


def on_two_a100s(answer: Callable[..., Any]) -> None:
    setup, _ = _within(answer(), go_big.TWO_A100S)
    if (count := parameters(setup, setup.vocab_size)) < 2 * go_big.RECORD_2021:
        raise Wrong(
            f"{count:,} parameters fit, but that is not twice the record. Make it wider or "
            "deeper, and split it across both GPUs."
        )
