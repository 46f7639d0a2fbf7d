"""Checks for lab 2-1."""

import hashlib
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong
from labs.course.sprakbanken_sample import as_sprakbanken


def sha256(answer: Callable[..., Any]) -> None:
    data = bytes(range(256)) * 2**16 + b"\r\nend"  # 16 MiB and a bit
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "corpus"
        path.write_bytes(data)
        tracemalloc.start()
        try:
            got = answer(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    parts = {
        "You hashed nothing: call digest.update.": b"",
        "You hashed only the first chunk.": data[: 2**20],
    }
    mistakes = {why: hashlib.sha256(part).hexdigest() for why, part in parts.items()}
    expect("For a file of 16 MiB", got, hashlib.sha256(data).hexdigest(), mistakes)
    if peak >= len(data):
        raise Wrong(
            "The checksum is right, but you held the whole file in memory. Read it in chunks."
        )


def read_documents(answer: Callable[..., Any]) -> None:
    texts = ["Vi väntar ett tag. Kommer hon? Ja, snart!", "Två saker: bröd; smör."]
    got = returned(answer(ElementTree.fromstring(as_sprakbanken(texts))))
    if isinstance(got, str) or len(got) == 1:
        raise Wrong("You joined the whole corpus. Return a list, with a string for each <text>.")
    if len(got) == 4:
        raise Wrong("You made a document of each sentence. A document is a <text>.")
    mistakes = {
        "Take out the space before punctuation.": [
            "Vi väntar ett tag . Kommer hon ? Ja , snart !",
            "Två saker : bröd ; smör .",
        ],
        "Keep the space between sentences.": ["Vi väntar ett tag.Kommer hon?Ja, snart!", texts[1]],
    }
    expect("For two short texts", got, texts, mistakes)
