"""Continue a prompt with a trained model. The checkpoint brings its own shape and vocabulary."""

import argparse

from labs.cli.option_flags import add_option_flags, given_options
from labs.cli.outcome import Outcome
from labs.parallel.launcher import DEVICES
from labs.train.generation import Sampling, generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--load", required=True, help="a --save folder, or one iter_ folder in it")
    parser.add_argument("--ckpt-step", type=int, help="default: the latest")
    parser.add_argument("--prompt", default="", help="default: start a new document")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    add_option_flags(parser, Sampling)


def run(arguments: argparse.Namespace) -> Outcome:
    texts = generate(
        arguments.load,
        arguments.prompt,
        ckpt_step=arguments.ckpt_step,
        device=arguments.device,
        **given_options(arguments, Sampling),
    )
    return Outcome({"text": texts[0], "texts": texts}, "\n\n".join(texts))
