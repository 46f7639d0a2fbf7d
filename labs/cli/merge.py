"""Join datasets that share a vocabulary, in the order given."""

import argparse
from dataclasses import asdict

from data_prep.merge import merge
from labs.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        help="prefixes, or folders of datasets",
    )
    parser.add_argument("--output-prefix", required=True, help="writes PREFIX.bin and PREFIX.idx")


def run(arguments: argparse.Namespace) -> Outcome:
    done = merge(arguments.input, arguments.output_prefix)
    return Outcome(
        asdict(done),
        f"{done.documents:,} documents, {done.tokens:,} tokens.\n--data-path {done.prefix}",
    )
