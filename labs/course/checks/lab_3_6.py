"""Checks for lab 3-6."""

import math
from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong
from labs.parallel import launch, rank_device

_CLUES = {
    "A": ("unfinalised", "Look at its trace: what does it do less of?"),
    "B": ("leak", "Its validation loss is better than a healthy run's. How could that be?"),
    "C": ("summed", "Divide its first gradient norm by the healthy one."),
    "D": ("rng", "It is exact up to one step. What happened at that step?"),
    "E": ("stale", "Its training loss is too good, and its validation loss is bad."),
}


def first_difference(answer: Callable[..., Any]) -> None:
    mistakes = {
        "Steps count from 1.": 2,
        "That difference is within the tolerance.": 1,
        "A difference can go either way.": 4,
    }
    expect("For lists that part at step 3", answer([1.0, 2, 3, 9], [1.00001, 2, 4, 4]), 3, mistakes)
    if answer([1.0, 2.0], [1.0, 2.0]) is not None:
        raise Wrong("For equal lists, return None.")
    if answer([1.0, math.nan], [1.0, 2.0]) != 2:
        raise Wrong("A NaN slipped through: abs(nan) > tolerance is false.")


def diagnosis(answer: Callable[..., Any]) -> None:
    got = dict(returned(answer()))
    for patient, (fault, clue) in _CLUES.items():
        if got.get(patient) != fault:
            raise Wrong(f"Patient {patient} is not {got.get(patient)!r}. {clue}")


def copies_agree(answer: Callable[..., Any]) -> None:
    def on_rank() -> tuple[bool, bool, bool]:
        import torch

        same = torch.tensor([1.0, 2.0], device=rank_device())
        other = same.flip(0) if torch.distributed.get_rank() else same.clone()
        before = torch.cat([same, other])
        verdicts = bool(answer(other)), bool(answer(same))
        return *verdicts, torch.equal(torch.cat([same, other]), before)

    for unequal, equal, untouched in launch(on_rank, 2):
        if not untouched:
            raise Wrong("You changed the weight. all_reduce works in place: give it a clone.")
        if unequal:
            raise Wrong("For [1, 2] and [2, 1], a rank says that they agree. Compare every value.")
        if not equal:
            raise Wrong("For equal weights, a rank says that they differ.")
