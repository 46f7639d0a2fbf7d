"""Run `pytest --nbval` over the notebooks and tests, in a fresh workspace. Other words go to
pytest."""

import argparse
import subprocess
import sys

from data_prep.errors import BootcampError
from labs.cli.outcome import Outcome
from labs.system.paths import checkout

TAKES_OTHER_WORDS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("--all", action="store_true", help="add the slow system tests")


def run(arguments: argparse.Namespace) -> Outcome:
    root = checkout()
    if root is None:
        raise BootcampError("The tests are in the repository. Clone it and run ./bootcamp test.")
    command = [sys.executable, "-m", "pytest", "--nbval", *["--all"] * arguments.all]
    status = subprocess.call(command + arguments.other_words, cwd=root, stdout=sys.stdout)
    return Outcome({"passed": status == 0}, "Passed." if status == 0 else "Failed.", status)
