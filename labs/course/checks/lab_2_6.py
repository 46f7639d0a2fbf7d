"""Checks for lab 2-6."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def bits_per_byte(answer: Callable[..., Any]) -> None:
    for loss, tokens, size in [(4.0, 100, 300), (2.5, 7, 10)]:
        nats = loss * tokens / size
        mistakes = {
            "That is nats per byte. Divide by ln 2.": nats,
            "A nat is more than a bit: divide by ln 2 instead of multiplying.": nats * math.log(2),
            "That is bits per token.": loss / math.log(2),
            "The loss is a mean. Multiply by the tokens to get the total.": loss
            / size
            / math.log(2),
        }
        case = f"For loss {loss} over {tokens} tokens and {size} bytes"
        expect(case, answer(loss, tokens, size), nats / math.log(2), mistakes)


def bigram_table(answer: Callable[..., Any]) -> None:
    tokens = np.array([0, 1, 0, 1, 0, 1, 2])
    counts = np.array([[0, 3, 0], [2, 0, 1], [0, 0, 0]]) + 0.5

    def by_row(table: np.ndarray) -> np.ndarray:
        return table / table.sum(axis=1, keepdims=True)

    mistakes = {
        "Those are counts. Make each row sum to 1.": counts,
        "You normalised the columns. It is each row that must sum to 1.": counts
        / counts.sum(axis=0),
        "You divided columns by row sums: pass keepdims=True.": counts / counts.sum(axis=1),
        "You normalised the whole table. Each row must sum to 1.": counts / counts.sum(),
        "The row is the earlier token, and the column the one that follows.": by_row(counts.T),
        "A repeated pair was counted once. Use np.add.at.": by_row(np.minimum(counts, 1.5)),
    }
    expect(f"For {tokens.tolist()} and alpha 0.5", answer(tokens, 3, 0.5), by_row(counts), mistakes)


def probabilities(answer: Callable[..., Any]) -> None:
    logits, kept = np.array([1.0, 3.0, -2.0, 2.0]), np.array([0, 1, 0, 1])

    def softmax(values: np.ndarray, mask: np.ndarray | int = 1) -> np.ndarray:
        return np.exp(values) * mask / (np.exp(values) * mask).sum()

    wanted = softmax(logits / 0.5, kept)
    mistakes = {
        "Divide the logits by the temperature; do not multiply.": softmax(logits * 0.5, kept),
        "The temperature has no effect: apply it before exp.": softmax(logits, kept),
        "All but the top k must get probability 0.": softmax(logits / 0.5),
        "Normalise after ruling tokens out, so that the rest sum to 1.": softmax(logits / 0.5)
        * kept,
        "You kept the worst tokens: argsort puts the smallest first.": softmax(
            logits / 0.5, 1 - kept
        ),
    }
    lent = logits.copy()
    expect(
        f"For {logits.tolist()}, temperature 0.5 and top 2", answer(lent, 0.5, 2), wanted, mistakes
    )
    if not np.array_equal(lent, logits):
        raise Wrong("You changed `logits` itself, which the next call needs. Work on a copy.")
    with np.errstate(all="ignore"):
        large = returned(answer(logits + 1000, 0.5, 2))
    if not np.isfinite(large).all():
        raise Wrong("With large logits exp overflows. Subtract the largest logit first.")
    expect("With temperature 2 and top 3", answer(lent, 2.0, 3), softmax(logits / 2, logits > 0))
