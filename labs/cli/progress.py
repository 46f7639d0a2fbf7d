"""Which exercises you have solved, lab by lab."""

import argparse
from dataclasses import asdict

from labs.cli.outcome import Outcome
from labs.course.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> Outcome:
    found = progress()
    return Outcome(asdict(found), str(found))
