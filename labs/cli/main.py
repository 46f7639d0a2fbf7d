"""The `bootcamp` command. Only the module of the command being run is imported.

A command module has `add_arguments(parser)` and `run(arguments) -> Outcome`.
"""

import argparse
import contextlib
import difflib
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from data_prep.errors import BootcampError
from labs.cli.outcome import Outcome, add_json_flag

COMMANDS = {
    "start": "open the course in JupyterLab",
    "demo": "raw Swedish text to a trained GPT, in one go",
    "doctor": "check this machine and pick its size tier",
    "progress": "which exercises you have solved",
    "reset": "a clean copy of one lab, keeping your old one",
    "test": "run the notebooks and the tests",
    "python": "the environment's Python",
    "fetch": "download a catalogued corpus or vocabulary",
    "crawl": "a web site's main text to JSON Lines",
    "convert": "text, tables, web archives or XML to JSON Lines",
    "clean": "normalise, and filter by language and quality",
    "sentences": "split Swedish or English into sentences",
    "dedup": "remove exact and near duplicates",
    "overlap": "find validation text that is in the training data",
    "tokenizer": "train, extend or compare BPE vocabularies",
    "preprocess": "JSON Lines to Megatron's .bin/.idx",
    "inspect": "verify, describe and decode a .bin/.idx",
    "merge": "join .bin/.idx datasets",
    "pipeline": "convert, clean, dedup and preprocess shards, also on Slurm or Ray",
    "estimate": "parameters, memory, days and cost of a run",
    "plan": "the layouts that fit a cluster, or the largest model that does",
    "calibrate": "measure this machine, for estimate and plan",
    "train": "pretrain a GPT or T5, with Megatron's flags",
    "sweep": "find the learning rate at several widths, with or without muP",
    "generate": "sample text from a checkpoint",
    "export": "a checkpoint to a Hugging Face folder",
    "import": "a Hugging Face GPT-2 to a checkpoint",
    "profile": "record, read, compare and scrub Nsight or PyTorch profiles",
    "groups": "which ranks work together, on which nodes",
    "slurm": "write a multi-node sbatch script",
    "bundle": "pack or unpack the course's data, for a class without network",
    "slides": "make a deck from each lab",
    "queue": "who is using or waiting for a shared machine's GPUs",
    "scoreboard": "hand in and rank the challenges' results",
}
_MODULES = {"import": "import_model"}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "python":
        os.execv(sys.executable, [sys.executable, *rest])
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # an unset locale, as under cron, not a choice
    if name in ("-h", "--help", "help", "--version"):
        print(version("megatron-gpt-bootcamp") if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        guess = "".join(
            f" Did you mean {match}?" for match in difflib.get_close_matches(name, COMMANDS, 1)
        )
        print(f"bootcamp: there is no command {name!r}.{guess}\n\n{_overview()}", file=sys.stderr)
        return 2
    try:
        return _run(name, rest)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `bootcamp inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BootcampError, OSError) as error:
        print(f"bootcamp {name}: {error}", file=sys.stderr)
        return 1


def _run(name: str, words: list[str]) -> int:
    command = importlib.import_module(f"labs.cli.{_MODULES.get(name, name)}")
    parser = argparse.ArgumentParser(f"bootcamp {name}", description=command.__doc__)
    command.add_arguments(parser)
    add_json_flag(parser)
    if getattr(command, "TAKES_OTHER_WORDS", False):
        arguments, other_words = parser.parse_known_args(words)
        arguments.other_words = other_words
    else:
        arguments = parser.parse_args(words)
    as_json = getattr(arguments, "json", False)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        outcome: Outcome = command.run(arguments)
    if outcome.values is not None:
        print(json.dumps(outcome.values, default=str) if as_json else outcome.text, flush=True)
    return outcome.status


def _overview() -> str:
    lines = [f"  {name:12}{summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: bootcamp COMMAND [--help] [--json] ...", "", *lines])
