"""Get a clean copy of one lab. Your old one is kept beside it, and so is your progress."""

import argparse

from labs.cli.outcome import Outcome
from labs.course.handout import reset
from labs.system.paths import workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lab", help="such as 1-4")


def run(arguments: argparse.Namespace) -> Outcome:
    fresh, kept = reset(workspace(), arguments.lab)
    text = f"{fresh} is clean." + (
        f" Yours is now {kept.name}. If the lab is open, close it without saving." if kept else ""
    )
    return Outcome({"path": fresh, "kept": kept}, text)
