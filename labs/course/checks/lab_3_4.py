"""Checks for lab 3-4."""

import dis
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def is_held_out(answer: Callable[..., Any]) -> None:
    texts = [f"Dokument nummer {n} på svenska." for n in range(4000)]
    chosen = [bool(returned(answer(text, 0.1))) for text in texts]
    if chosen != [bool(answer(text, 0.1)) for text in reversed(texts)][::-1]:
        raise Wrong(
            "The same text got two answers. Decide from the text alone, not by chance or order."
        )
    steps = dis.get_instructions(answer) if hasattr(answer, "__code__") else ()
    if any(step.opname == "LOAD_GLOBAL" and step.argval == "hash" for step in steps):
        raise Wrong("Python's hash() of a string differs in every process. Use hashlib.")
    for share in (0.1, 0.5):
        got = sum(bool(answer(text, share)) for text in texts) / len(texts)
        if abs(got - share) > 0.03:
            raise Wrong(
                f"You hold out {got:.0%} where {share:.0%} is asked for. Turn the hash into a "
                f"number from 0 to 1."
            )


def in_shards(answer: Callable[..., Any]) -> None:
    read = 0

    def stream() -> Iterator[int]:
        nonlocal read
        for read in range(1, 8):
            yield read - 1

    shards = iter(returned(answer(stream(), 3)))
    first: list[int] = next(shards, [])
    if read > 4:
        raise Wrong(
            "You read the whole stream before giving the first shard. Take `size` items, and yield."
        )
    whole = [[0, 1, 2], [3, 4, 5]]
    expect(
        "For 7 items in shards of 3",
        [first, *shards],
        [*whole, [6]],
        {"The last, short shard is lost.": whole},
    )
    expect(
        "For 6 items in shards of 3",
        list(answer(iter(range(6)), 3)),
        whole,
        {"Do not yield an empty shard.": [*whole, []]},
    )


def documents_done(answer: Callable[..., Any]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            expect("For an empty folder", answer(folder), 0)
        except BootcampError:
            raise Wrong("Before the first run the folder is empty. That must give 0.") from None
        for file, lines in [("00000.jsonl", 3), ("00001.jsonl", 2), ("00002.partial", 1)]:
            (folder / file).write_text('{"text": "a\u2028b"}\n' * lines, encoding="utf-8")
        mistakes = {
            "A .partial file was cut off, and will be written again. Do not count it.": 6,
            "That is the number of shards. Count their lines.": 2,
            "splitlines() also cuts at U+2028, inside a text. Count b'\\n'.": 10,
        }
        expect("For shards of 3 and 2 documents and an unfinished one", answer(folder), 5, mistakes)
