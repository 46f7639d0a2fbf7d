"""Checks for lab 2-3."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def count_pairs(answer: Callable[..., Any]) -> None:
    words = {("a", "b", "a", "b"): 3, ("a", "b"): 2, ("c",): 9}
    ab, ba = ("a", "b"), ("b", "a")
    mistakes = {
        "Weigh each pair by how often its word occurs.": {ab: 3, ba: 1},
        "A pair can occur twice in one word, and counts twice.": {ab: 5, ba: 3},
        "Add to the count; you are overwriting it.": {ab: 2, ba: 3},
        "Pairs overlap: every symbol but the last starts one.": {ab: 8},
    }
    got = answer(words)
    expect(f"For {words}", got, {ab: 8, ba: 3}, mistakes)
    if not isinstance(got, Counter):
        raise Wrong("The counts are right. Return them as a Counter, which the next cells need.")


def merge_pair(answer: Callable[..., Any]) -> None:
    cases = [
        ("h a n", "h a", "ha n", {"You lost the last symbol.": "ha"}),
        (
            "a b c a b",
            "a b",
            "ab c ab",
            {"Merge every occurrence, not only the first.": "ab c a b"},
        ),
        ("t t t", "t t", "tt t", {"A symbol can be in one merge only: step past both.": "tt tt"}),
        (
            "ca b a bc",
            "a b",
            "ca b a bc",
            {"Compare whole symbols, not letters inside them.": "cab abc"},
        ),
        ("a bc", "ab c", "a bc", {"Compare the two symbols, not what they spell.": "abc"}),
        ("a", "a b", "a", {}),
    ]
    for word, pair, wanted, mistakes in cases:
        arguments = tuple(word.split()), tuple(pair.split())
        got = answer(*arguments)
        results = {why: result.split() for why, result in mistakes.items()}
        expect(f"For {arguments[0]} and {arguments[1]}", got, tuple(wanted.split()), results)
        if not isinstance(got, tuple):
            raise Wrong("The symbols are right. Return a tuple, since words are dictionary keys.")


def extend(answer: Callable[..., Any]) -> None:
    vocab, merges = {"o": 0, "c": 1, "h": 2, "ch": 3, "<|endoftext|>": 4}, [("c", "h")]
    learnt = [("o", "ch"), ("h", "o")]
    lent = (dict(vocab), list(merges))
    new_vocab, new_merges = returned(answer(*lent, list(learnt)))
    if lent != (vocab, merges):
        raise Wrong("You changed the arguments, and so GPT-2 itself. Build a new dict and list.")
    for token, number in vocab.items():
        if new_vocab.get(token) != number:
            raise Wrong(
                f"{token!r} had id {number} and now has {new_vocab.get(token)}. That is a "
                f"vocabulary "
                "from scratch: a trained model would look up the wrong rows. Keep every old id."
            )
    clash = {"A new token shares an id with an old one.": vocab | {"och": 4, "ho": 5}}
    expect("As the vocabulary", new_vocab, vocab | {"och": 5, "ho": 6}, clash)
    mistakes = {
        "New merges go last. First, they would change how old text is cut.": learnt + merges,
        "Without the old merges this starts from scratch, and 'ch' is never made.": learnt,
    }
    expect("As the merges", new_merges, merges + learnt, mistakes)
