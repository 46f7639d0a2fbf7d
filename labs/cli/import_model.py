"""Turn a Hugging Face GPT-2 into a checkpoint that `train --load` goes on from."""

import argparse

from data_prep.tokenizer import Tokenizer
from labs.cli.outcome import Outcome
from labs.train.exchange import import_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, or a hub name such as openai-community/gpt2")
    parser.add_argument("--output", required=True, help="folder for the checkpoint")
    parser.add_argument("--tokenizer-model", help="an extension of the model's vocabulary")


def run(arguments: argparse.Namespace) -> Outcome:
    tokenizer = Tokenizer.load(arguments.tokenizer_model) if arguments.tokenizer_model else None
    path = import_model(arguments.model, arguments.output, tokenizer=tokenizer)
    return Outcome(
        {"path": path}, f"Go on from it with: bootcamp train --load {path} --save NEW ..."
    )
