"""The challenge of lab 2-2: real text with near-duplicates planted in it, and the truth about
them."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from data_prep.minhash import signature
from data_prep.shingles import jaccard, shingles
from labs.course.materials import documents
from labs.course.results import keep_result

THRESHOLD = 0.8
PRECISION, RECALL = 0.99, 0.97
BUDGET = 1500  # exact comparisons; all pairs would take about half a million

type Pair = tuple[int, int]


@dataclass(frozen=True)
class Challenge:
    texts: list[str]
    signatures: np.ndarray
    truth: frozenset[Pair]

    def attempt(self, answer: Callable[..., Iterable[Pair]]) -> tuple[float, float, int]:
        """Precision, recall, and the number of exact comparisons that the answer asked for."""
        sets, asked = list(map(shingles, self.texts)), 0

        def similarity(i: int, j: int) -> float:
            nonlocal asked
            asked += 1
            return jaccard(sets[i], sets[j]) if asked <= BUDGET else 0

        found = {(min(pair), max(pair)) for pair in answer(self.signatures.copy(), similarity)}
        right = len(found & self.truth)
        return right / max(1, len(found)), right / len(self.truth), asked


def keep_score(precision: float, recall: float, comparisons: int) -> None:
    evidence = {"precision": precision, "recall": recall, "comparisons": comparisons}
    keep_result("duplicates", BUDGET - comparisons, evidence)


@cache
def challenge() -> Challenge:
    chance = random.Random(0)
    words = " ".join(documents("SV")[0][:400]).split()
    # Texts from one site end alike, so short bands propose thousands of unrelated pairs.
    footers = [words[at : at + 25] for at in range(len(words) - 125, len(words), 25)]
    pieces = [words[at : at + 125] + chance.choice(footers) for at in range(0, 125 * 700, 125)]
    for piece in pieces[:300]:  # from a word changed to a dozen
        places = chance.sample(range(len(piece)), chance.choice([1, 1, 2, 2, 3, 3, 4, 5, 6, 9, 12]))
        pieces.append(
            [chance.choice(words) if n in places else word for n, word in enumerate(piece)]
        )
    chance.shuffle(pieces)
    texts = [" ".join(piece) for piece in pieces]
    sets = list(map(shingles, texts))
    holders: dict[int, list[int]] = {}
    for number, hashes in enumerate(sets):
        for value in hashes.tolist():
            holders.setdefault(value, []).append(number)
    # Two texts that share no shingle have similarity 0, so this misses no pair.
    sharing = {(i, j) for numbers in holders.values() for i in numbers for j in numbers if i < j}
    truth = frozenset(
        pair for pair in sharing if jaccard(sets[pair[0]], sets[pair[1]]) >= THRESHOLD
    )
    return Challenge(texts, np.array([signature(hashes, 128) for hashes in sets]), truth)
