"""Checks for lab 3-2."""

from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def corrupt(answer: Callable[..., Any]) -> None:
    encoder, target = returned(answer(list("abcdefg"), [(1, 3), (4, 5)]))
    case = "For a to g with spans (1, 3) and (4, 5), as the"
    mistakes = {
        "The tokens after the last span are lost.": ["a", "<0>", "d", "<1>"],
        "Each gap has a sentinel of its own.": ["a", "<0>", "d", "<0>", "f", "g"],
    }
    expect(f"{case} encoder's input", encoder, ["a", "<0>", "d", "<1>", "f", "g"], mistakes)
    mistakes = {
        "The target ends with [EOS], or the decoder never learns to stop.": [
            "<0>",
            "b",
            "c",
            "<1>",
            "e",
        ],
        "Without sentinels, nobody can tell where a span ends.": ["b", "c", "e", "[EOS]"],
    }
    expect(f"{case} target", target, ["<0>", "b", "c", "<1>", "e", "[EOS]"], mistakes)
    expect(
        "With a span at the very start",
        answer(["a", "b"], [(0, 1)]),
        (["<0>", "b"], ["<0>", "a", "[EOS]"]),
    )


def accumulation(answer: Callable[..., Any]) -> None:
    mistakes = {
        "Tensor-parallel ranks share their samples: divide the ranks by tp.": 4,
        "Count the GPUs of all nodes.": 32,
    }
    expect(
        "For 4 × 8 GPUs, TP 2, micro-batch 16 and batch 2,048",
        answer(4, 8, 2, 16, 2048),
        8,
        mistakes,
    )
    if (got := answer(3, 8, 2, 16, 2048)) is not None:
        raise Wrong(
            f"On 3 nodes you give {got}, but 2,048 is no multiple of 192: samples would be dropped."
        )
    if (got := answer(4, 8, 2, 16, 2064)) is not None:
        raise Wrong(
            f"For a batch of 2,064 you give {got}, but a rank's 129 are no whole micro-batches."
        )
