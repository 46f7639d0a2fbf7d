"""Checks for lab 1-5."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from data_prep.indexed import HEADER, MAGIC
from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong


def parse_header(answer: Callable[..., Any]) -> None:
    for code, sequences, documents in [(8, 7, 3), (4, 2**33, 5)]:
        try:
            got = answer(HEADER.pack(MAGIC, 1, code, sequences, documents + 1) + bytes(200))
        except struct.error as error:
            raise Wrong(
                f"struct says: {error}. `raw` goes on after the header, so use unpack_from."
            ) from None
        got = returned(got)
        case = f"For dtype code {code}, {sequences} sequences and {documents} documents"
        if (got[0] != code and max(got) > 2**40) or got[0] == 0:
            raise Wrong(
                f"{case} you give {got}, so you are reading at the wrong bytes. Does your format "
                "start with '<'? Without that, struct skips padding that is not there."
            )
        mistakes = {
            "D is the number of documents plus one.": (code, sequences, documents + 1),
            "A document may have many sequences: take it from D.": (code, sequences, sequences),
        }
        expect(case, got, (code, sequences, documents), mistakes)


def read_sequence(answer: Callable[..., Any]) -> None:
    lengths = np.array([3, 2, 4, 11], np.int32)
    for dtype in (np.uint16, np.int32):
        tokens = np.arange(100, 120, dtype=dtype)
        starts = np.cumsum(lengths) - lengths
        offsets = starts * tokens.itemsize
        for n in (1, 0, 3):
            unscaled, halved = (tokens[offsets[n] // size :][: lengths[n]] for size in (1, 2))
            mistakes = {
                "Offsets count bytes, not tokens.": unscaled,
                "A token is not always 2 bytes: use tokens.itemsize.": halved,
            }
            case = (
                f"For sequence {n} of {tokens.dtype} tokens 100, 101, ... with lengths "
                f"{lengths.tolist()}"
            )
            expect(
                case,
                answer(tokens, lengths, offsets, n),
                tokens[starts[n] :][: lengths[n]],
                mistakes,
            )


def pack(answer: Callable[..., Any]) -> None:
    for size, length in [(11, 3), (10, 3), (9, 3), (5, 4)]:
        stream = np.arange(size)
        windows = np.lib.stride_tricks.sliding_window_view(stream, length + 1)
        got = returned(answer(stream, length))
        if not isinstance(got, np.ndarray):
            raise Wrong(f"You return a {type(got).__name__}. Make it one array, with np.array.")
        unlabelled = stream[: size // length * length].reshape(-1, length)
        mistakes = {
            "A sample's last token is also the next one's first: start them "
            "seq_length apart.": windows[:: length + 1],
            "Windows that shift by 1 repeat each token many times: shift by seq_length.": windows,
            "A sample needs seq_length + 1 tokens, since the last is a label.": unlabelled,
            "You dropped a sample that fits exactly.": windows[::length][:-1],
        }
        expect(
            f"For tokens 0 to {size - 1} and seq_length {length}", got, windows[::length], mistakes
        )


def read_samples(answer: Callable[..., Any]) -> None:
    tokens = np.arange(50_000, 50_100, dtype=np.uint16)
    got = returned(answer(tokens, np.array([0, 50]), 4))
    if not isinstance(got, int | float | np.number):
        raise Wrong("You return slices, and making a slice reads no byte. Return their sum.")
    mistakes = {
        "That counts the tokens, which can be done without reading them.": 8,
        "The sum wrapped around in uint16. A slice's .sum() widens it first.": 400_212 % 2**16,
        "You read only the first token of each sample.": 100_050,
        "You read the whole file. Read only the samples.": int(tokens.sum()),
    }
    expect("For two samples of 4 tokens, from 50000 and 50050,", got, 400_212, mistakes)
