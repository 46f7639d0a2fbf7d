"""Checks for lab 3-1."""

from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect, returned
from labs.train.sweeps import Point


def factors(answer: Callable[..., Any]) -> None:
    got = returned(answer(1024, 64))
    aligned = {
        "An update's terms line up, so its sum grows by m, not √m.": 0.25,
        "Wider needs less: divide.": 16.0,
    }
    random = {
        "Random terms partly cancel, so their sum grows by √m only.": 1 / 16,
        "Wider needs less: divide.": 4.0,
    }
    for name, wanted, mistakes in [
        ("init_std", 0.25, random),
        ("lr", 1 / 16, aligned),
        ("logits", 1 / 16, aligned),
    ]:
        expect(f"For {name} at 16 times the base width", got[name], wanted, mistakes)
    mistakes = {"m need not be a whole number: divide with /.": 1.0}
    expect("For lr at 1.5 times the base width", answer(96, 64)["lr"], 1 / 1.5, mistakes)


def best_rates(answer: Callable[..., Any]) -> None:
    rows = [(True, 32, 0.1, 3.0), (True, 32, 0.2, 2.0), (True, 32, 0.4, None), (True, 64, 0.1, 1.5)]
    rows += [(True, 64, 0.2, 1.9), (False, 64, 0.4, 1.0)]
    points = [Point(mup, width, 0.02, lr, loss) for mup, width, lr, loss in rows]
    mistakes = {
        "Keep only the points whose .mup is the one asked for.": {32: 0.2, 64: 0.4},
        "The best has the lowest loss.": {32: 0.1, 64: 0.2},
        "A run that diverged has no loss, and cannot be the best.": {32: 0.4, 64: 0.1},
        "Those are the losses. Return the rates.": {32: 2.0, 64: 1.5},
    }
    expect("For a small sweep", answer(points, True), {32: 0.2, 64: 0.1}, mistakes)
