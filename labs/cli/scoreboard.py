"""Rank the challenge results in a shared folder, or hand in your own."""

import argparse
from dataclasses import asdict
from pathlib import Path

from labs.cli.outcome import Outcome
from labs.course.scoreboard import read_board, submit, write_board


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="one that the whole class can write to")
    parser.add_argument("--submit", metavar="NAME", help="copy your results there, under this name")
    parser.add_argument(
        "--output", type=Path, help="for the page and the CSV (default: the folder)"
    )


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.submit is not None:
        paths = submit(arguments.folder, arguments.submit)
        return Outcome({"submitted": paths}, f"Handed in {len(paths)} result(s).")
    board = read_board(arguments.folder)
    page, table = write_board(board, arguments.output or arguments.folder)
    lines = [
        f"{e.challenge:11}{e.tier:10}{e.place:3}. {e.score:15,.0f}  {e.name}" for e in board.entries
    ]
    lines += [f"Left out {name!r}: {why}" for name, why in board.rejected.items()]
    return Outcome(asdict(board) | {"page": page, "csv": table}, "\n".join([*lines, f"See {page}"]))
