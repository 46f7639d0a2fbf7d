"""Flags that several data commands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from data_prep.jsonl import Counts
from data_prep.progress import notice
from data_prep.tokenizer import Tokenizer
from data_prep.tokenizer_types import TOKENIZER_TYPES, load_tokenizer


def add_input_flags(
    parser: argparse.ArgumentParser, *names: str, required: bool = True, several_keys: bool = False
) -> None:
    for name in names or ["--input"]:
        parser.add_argument(
            name,
            nargs="+",
            action="extend",
            required=required,
            metavar="FILE",
            help="files, folders or globs, plain or compressed (gz, bz2, xz, zst)",
        )
    parser.add_argument(
        "--json-keys",
        nargs="+" if several_keys else 1,
        default=["text"],
        metavar="KEY",
        help="the field or column that holds the text (default: text)",
    )
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")
    parser.add_argument(
        "--skip-bad-lines",
        action="store_true",
        help="skip and count broken JSON lines instead of stopping",
    )


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that those flags stand for."""
    return {
        "key": arguments.json_keys[0],
        "encoding": arguments.encoding,
        "skip_bad_lines": arguments.skip_bad_lines,
    }


@contextmanager
def counted() -> Iterator[Counts]:
    """Tells the user afterwards what the reader skipped or repaired."""
    counts = Counts()
    yield counts
    if str(counts):
        notice(str(counts))


def add_tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer-type", help=f"{', '.join(TOKENIZER_TYPES)} (default: from the files)"
    )
    parser.add_argument("--vocab-file", "--vocab", help="vocab.json, or WordPiece's vocab.txt")
    parser.add_argument("--merge-file", help="merges.txt")
    parser.add_argument(
        "--tokenizer-model", help="a tokenizer.json, a SentencePiece .model or their folder"
    )
    parser.add_argument(
        "--vocab-extra-ids", type=int, default=0, metavar="N", help="sentinel tokens to add"
    )


def tokenizer_from(arguments: argparse.Namespace) -> Tokenizer:
    files = (arguments.vocab_file, arguments.merge_file, arguments.tokenizer_model)
    return load_tokenizer(arguments.tokenizer_type, *files, arguments.vocab_extra_ids)
