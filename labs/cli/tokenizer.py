"""Train a byte-level BPE vocabulary, extend one, or compare several on the same text."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from data_prep.bpe import compare_tokenizers, train_tokenizer
from data_prep.errors import BootcampError
from data_prep.jsonl import read_texts
from data_prep.tokenizer import Tokenizer
from labs.cli.data_flags import add_input_flags, counted, reading
from labs.cli.outcome import Outcome, add_json_flag
from labs.system.paths import cache

_NAME = "a folder, a tokenizer.json or gpt2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    train = actions.add_parser("train", help="write vocab.json, merges.txt and tokenizer.json")
    train.add_argument("--vocab-size", type=int, required=True, help="tokens in all")
    train.add_argument("--output", type=Path, required=True, help="folder to write")
    train.add_argument(
        "--extend", metavar="BASE", help=f"keep this one's ids and add to it: {_NAME}"
    )
    compare = actions.add_parser("compare", help="bytes per token and tokens per word")
    compare.add_argument(
        "tokenizers", nargs="+", metavar="TOKENIZER", help=f"{_NAME}; put these first"
    )
    for action in (train, compare):
        add_input_flags(action)
        add_json_flag(action)


def run(arguments: argparse.Namespace) -> Outcome:
    return _train(arguments) if arguments.action == "train" else _compare(arguments)


def _train(arguments: argparse.Namespace) -> Outcome:
    output = arguments.output
    if arguments.extend and Path(arguments.extend).resolve() in (
        output.resolve(),
        output.resolve() / "tokenizer.json",
    ):
        raise BootcampError(
            "--output would replace the vocabulary being extended. Choose a new folder."
        )
    base = _load(arguments.extend) if arguments.extend else None
    tokenizer = train_tokenizer(_texts(arguments), arguments.vocab_size, extend=base)
    tokenizer.save(output)
    values = {"vocab_size": tokenizer.vocab_size, "merges": len(tokenizer.merges), "path": output}
    return Outcome(values, "{vocab_size:,} tokens and {merges:,} merges in {path}".format(**values))


def _compare(arguments: argparse.Namespace) -> Outcome:
    rows = compare_tokenizers(
        {name: _load(name) for name in arguments.tokenizers}, _texts(arguments)
    )
    lines = [f"{'vocabulary':>10}{'tokens':>14}{'bytes/token':>13}{'tokens/word':>13}"] + [
        f"{row.vocab_size:>10,}{row.tokens:>14,}{row.bytes_per_token:>13.2f}"
        f"{row.tokens_per_word:>13.2f}  {row.name}"
        for row in rows
    ]
    return Outcome({"tokenizers": [asdict(row) for row in rows]}, "\n".join(lines))


def _load(name: str) -> Tokenizer:
    if name == "gpt2" and not Path(name).exists():
        from data_prep.corpora import fetch

        return Tokenizer.load(fetch(name, cache()).path)
    return Tokenizer.load(name)


def _texts(arguments: argparse.Namespace) -> Iterator[str]:
    with counted() as counts:
        yield from read_texts(arguments.input, counts=counts, **reading(arguments))
