"""Checks for lab 00."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from labs.course.checks.compare import RETURNS_NOTHING, expect
from labs.course.exercises import Wrong
from labs.parallel import RankError, launch, rank_device


def _average_on_rank(answer: Callable[..., Any]) -> Any:
    import torch

    rank = torch.distributed.get_rank()
    return answer(torch.tensor([1.0 + rank, 6.0 * rank], device=rank_device()))


def average(answer: Callable[..., Any]) -> None:
    try:
        results = launch(_average_on_rank, 3, answer, timeout_s=20)
    except RankError as error:
        if "NoneType" in str(error):
            raise Wrong(f"A NoneType got into your arithmetic. {RETURNS_NOTHING}") from None
        raise
    for rank, got in enumerate(results):
        own = np.array([1.0 + rank, 6.0 * rank])
        alone = "The ranks have not exchanged anything: call dist.all_reduce."
        mistakes = {
            "That is the sum. Divide it by the number of ranks.": [6.0, 18.0],
            "You divided by 2, but this world has 3 ranks. Ask dist.get_world_size().": [3.0, 9.0],
            alone: own,
            f"{alone} Dividing is not enough.": own / 3,
        }
        case = f"Three ranks hold [1, 0], [2, 6] and [3, 12]. On rank {rank}"
        expect(case, got, np.array([2.0, 6.0]), mistakes)


def first_loss(answer: Callable[..., Any]) -> None:
    for size in (1000, 50_257):
        mistakes = {
            "That is in bits. The loss uses the natural logarithm.": math.log2(size),
            "That is base 10. The loss uses the natural logarithm.": math.log10(size),
            "Mind the sign: the loss is minus the logarithm of p.": -math.log(size),
            "That is p. The loss is minus its logarithm.": 1 / size,
        }
        expect(f"For {size} tokens", answer(size), math.log(size), mistakes)
