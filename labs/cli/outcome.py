"""What a command hands back to be printed."""

import argparse
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    values: dict[str, Any] | None  # for --json; None prints nothing at all
    text: str = ""
    status: int = 0


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
    )
