"""Check GPUs, NVLink, nsys, disk and versions. Exits 1 only if something would make a lab fail."""

import argparse
from dataclasses import asdict

from labs.cli.outcome import Outcome
from labs.system.doctor import doctor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> Outcome:
    report = doctor()
    values = asdict(report) | {"ok": report.ok, "gpus": len(report.gpus)}
    values["devices"] = [asdict(gpu) for gpu in report.gpus]
    return Outcome(values, str(report), 0 if report.ok else 1)
