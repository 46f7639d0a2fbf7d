"""Checks for lab 3-3."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from labs.course.checks.compare import close, expect, returned
from labs.course.exercises import Wrong


def epoch_steps(answer: Callable[..., Any]) -> None:
    mistakes: dict[str, float] = {
        "The last window has no token left for its label.": 10,
        "The window at 0 counts too.": 8,
    }
    expect("For 100 tokens, length 10, stride 10 and batch 1", answer(100, 10, 10, 1), 9, mistakes)
    mistakes = {
        "That is the windows. A step takes a batch of them.": 90,
        "Count whole steps only.": 22.5,
        "The stride is not always the length.": 2,
    }
    expect("With stride 1 and batch 4", answer(100, 10, 1, 4), 22, mistakes)


def accumulate(answer: Callable[..., Any]) -> None:
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(10, 4, generator=generator), torch.randint(3, (10,), generator=generator)
    model = torch.nn.Linear(4, 3)
    (wanted,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), model.weight)
    for micro in (5, 4):
        model.zero_grad()
        answer(model, x, y, micro)
        if model.weight.grad is None:
            raise Wrong("There is no gradient. Call backward() on each piece's loss.")
        if close(model.weight.grad, 2 * wanted):
            raise Wrong("With two pieces your gradient is twice too large: means were added up.")
        if not close(model.weight.grad, wanted):
            uneven = " The last piece is smaller, and must count for less." * (micro == 4)
            raise Wrong(f"With 10 rows in pieces of {micro}, the gradient differs.{uneven}")


def fit(answer: Callable[..., Any]) -> None:
    tokens = np.array([1e3, 1e4, 1e5])
    scale, alpha = returned(answer(tokens, 20 * tokens**-0.25))
    expect("For L = 20 / T^0.25, as alpha", alpha, 0.25, {"alpha is minus the slope.": -0.25})
    expect("As A", scale, 20.0, {"That is ln A.": float(np.log(20))})
    # The middle point lies above the line, which raises A and leaves the slope alone.
    scale, _ = answer(tokens, 20 * tokens**-0.25 * [1, 1.331, 1])
    expect("With the middle loss a third higher, as A", scale, 22.0, {"Use every point.": 20.0})
