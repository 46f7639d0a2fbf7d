"""Make a deck of slides from each lab. Arrow keys turn them; print one for a PDF."""

import argparse
from pathlib import Path

from labs.cli.outcome import Outcome
from labs.course.slides import write_slides
from labs.system.paths import workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="folder (default: slides/ in the workspace)")


def run(arguments: argparse.Namespace) -> Outcome:
    decks = write_slides(arguments.output or workspace() / "slides")
    return Outcome({"decks": decks}, f"{len(decks)} decks. Open {decks[0]} in a browser.")
