"""Checks for lab 3-5."""

from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect


def one_f_one_b(answer: Callable[..., Any]) -> None:
    every_forward = "F0 F1 F2 F3 B0 B1 B2 B3"
    late = (
        "That holds more activations than it must. Warm up with one forward for each later stage."
    )
    early = "This stage would wait for every micro-batch to come back. Warm up first."
    cases = [
        (
            (2, 3, 4),
            "F0 B0 F1 B1 F2 B2 F3 B3",
            {late: every_forward, f"{late} ": "F0 F1 B0 F2 B1 F3 B2 B3"},
        ),
        ((0, 3, 4), "F0 F1 F2 B0 F3 B1 B2 B3", {early: "F0 B0 F1 B1 F2 B2 F3 B3"}),
        ((1, 3, 4), "F0 F1 B0 F2 B1 F3 B2 B3", {}),
        (
            (0, 4, 2),
            "F0 F1 B0 B1",
            {"The warm-up cannot be longer than the batch.": "F0 F1 F2 B0 B1"},
        ),
    ]
    for arguments, wanted, mistakes in cases:
        case = "For stage {} of {} and {} micro-batches".format(*arguments)
        expect(
            case,
            answer(*arguments),
            wanted.split(),
            {why: m.split() for why, m in mistakes.items()},
        )


def bubble(answer: Callable[..., Any]) -> None:
    for stages, count, chunks in [(3, 4, 1), (8, 32, 1), (4, 8, 2)]:
        waiting = (stages - 1) / chunks
        mistakes = {
            "That is waiting over working. Divide by the whole step.": waiting / count,
            "That is the busy share.": count / (count + waiting),
            "Interleaving divides the waiting by `chunks`.": (stages - 1) / (count + stages - 1),
        }
        case = f"For {stages} stages, {count} micro-batches and {chunks} chunk(s)"
        expect(case, answer(stages, count, chunks), waiting / (count + waiting), mistakes)


def positions(answer: Callable[..., Any]) -> None:
    for length, rank, cp, wanted in [
        (8, 0, 2, [0, 1, 6, 7]),
        (8, 1, 2, [2, 3, 4, 5]),
        (12, 1, 3, [2, 3, 8, 9]),
        (12, 0, 2, [0, 1, 2, 9, 10, 11]),
    ]:
        share = length // cp
        front = wanted[: share // 2]
        mistakes = {
            "One contiguous piece leaves the last rank most of the work.": range(
                rank * share, (rank + 1) * share
            ),
            "A piece is length // (2 * cp) long, which is not always 2.": wanted[:2] + wanted[-2:],
            "Count the second piece from the back.": front + [p + length // 2 for p in front],
        }
        expect(
            f"For rank {rank} of {cp} and {length} tokens",
            answer(length, rank, cp),
            wanted,
            mistakes,
        )


def bytes_per_parameter(answer: Callable[..., Any]) -> None:
    for dp in (4, 1, 8):
        mistakes = {
            "Weights and gradients stay whole on every rank.": 18 / dp,
            "The fp32 master weights are shared out too.": 10 + 8 / dp,
            "Megatron keeps the gradients in fp32: 4 bytes.": 4 + 12 / dp,
        }
        expect(f"At DP {dp}", answer(dp), 6 + 12 / dp, mistakes)
