"""Write a checkpoint's model and tokenizer as a folder that transformers loads."""

import argparse

from labs.cli.outcome import Outcome
from labs.train.exchange import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--load", required=True, help="a --save folder, or one iter_ folder in it")
    parser.add_argument("--ckpt-step", type=int, help="default: the latest")
    parser.add_argument("--output", required=True, help="folder to write")


def run(arguments: argparse.Namespace) -> Outcome:
    path = export(arguments.load, arguments.output, ckpt_step=arguments.ckpt_step)
    return Outcome({"path": path}, f'transformers.pipeline("text-generation", "{path}")')
