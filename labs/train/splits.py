"""Which documents a run trains and evaluates on, checked before any rank starts."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from data_prep.errors import BootcampError
from data_prep.indexed import Dataset
from data_prep.tokenizer import Tokenizer
from labs.train.config import TrainConfig
from labs.train.spans import usable_tokens

NAMES = ("training", "validation", "test")


@dataclass(frozen=True)
class Split:
    name: str
    prefixes: tuple[Path, ...]
    weights: tuple[float, ...] | None  # None: in proportion to size
    span: tuple[float, float]  # the part of each dataset, as fractions of its sequences
    tokens: tuple[int, ...]  # in that part of each dataset
    fingerprint: str  # of all that decides the order of samples, seed and lengths aside


def parse_split(text: str) -> list[tuple[float, float]]:
    """ "90,10" -> [(0, 0.9), (0.9, 1), (1, 1)]"""
    words = re.split(r"\s*[,/]\s*|\s+", text.strip())
    plain = len(words) <= 3 and all(re.fullmatch(r"\d{1,12}(\.\d*)?|\.\d+", word) for word in words)
    if not plain or float(words[0]) == 0:
        problem = "leaves the training split empty" if plain else "is not up to three plain numbers"
        raise BootcampError(
            f"--split {text} {problem}. Give shares for training, validation and test, "
            "such as 90,10,0."
        )
    shares = [float(word) for word in words] + [0.0] * (3 - len(words))
    return list(pairwise(accumulate((share / sum(shares) for share in shares), initial=0.0)))


def split_range(span: tuple[float, float], sequences: int) -> tuple[int, int]:
    """The first sequence of a split and the one after its last, rounded as Megatron does."""
    return round(span[0] * sequences), round(span[1] * sequences)


def plan_splits(
    config: TrainConfig, tokenizer: Tokenizer
) -> tuple[Split, Split | None, Split | None]:
    """Training, validation and test data. A split that will not be read is None."""
    if config.data_path:
        if config.valid_data_path or config.test_data_path:
            raise BootcampError("--valid-data-path goes with --train-data-path, not --data-path.")
        blends, spans = [_open(config.data_path, tokenizer)] * 3, parse_split(config.split)
    elif config.train_data_path:
        paths = (config.train_data_path, config.valid_data_path, config.test_data_path)
        blends, spans = [_open(words, tokenizer) for words in paths], [(0.0, 1.0)] * 3
    else:
        raise BootcampError(
            "No data was given. Pass --data-path with a prefix that `preprocess` wrote."
        )

    t5 = config.model_type == "t5"
    evaluates = config.eval_iters > 0 or config.full_validation
    train, valid, test = (
        _measure(name, *blend, span, t5) if blend[0] and span[0] < span[1] else None
        for name, blend, span in zip(NAMES, blends, spans, strict=True)
    )
    assert train is not None
    # Evaluation pads its last sample, so two tokens will do. Training needs a whole sample.
    _require_tokens(train, 2 if t5 else config.seq_length + 1, config)
    if valid and evaluates:
        _require_tokens(valid, 2, config)
    if test and min(test.tokens) < 2:
        test = None
    return (train, valid, test) if evaluates else (train, None, None)


def _open(words: object, tokenizer: Tokenizer) -> tuple[list[Dataset], tuple[float, ...] | None]:
    assert isinstance(words, Sequence)
    weights = None
    if len(words) > 1 and any(map(_is_number, words)):
        if len(words) % 2 or not all(_is_number(w) and 0 < float(w) < math.inf for w in words[::2]):
            raise BootcampError(
                f"{' '.join(words)} is not a blend. Put a positive weight before every prefix "
                "(0.7 first 0.3 second), or before none."
            )
        weights, words = tuple(map(float, words[::2])), words[1::2]
    datasets = [Dataset(word) for word in words]
    for dataset in datasets:
        dataset.require_vocabulary(tokenizer)
    return datasets, weights if len(datasets) > 1 else None


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _measure(
    name: str,
    datasets: list[Dataset],
    weights: tuple[float, ...] | None,
    span: tuple[float, float],
    t5: bool,
) -> Split:
    tokens = [
        # Megatron splits T5's data by documents, and a GPT's by sequences.
        usable_tokens(data, *split_range(span, len(data)))
        if t5
        else int(data.lengths[slice(*split_range(span, len(data.lengths)))].sum())
        for data in datasets
    ]
    identity = repr(([data.index_sha256 for data in datasets], weights, span))
    prefixes = tuple(data.prefix.absolute() for data in datasets)
    return Split(
        name, prefixes, weights, span, tuple(tokens), hashlib.sha256(identity.encode()).hexdigest()
    )


def _require_tokens(split: Split, needed: int, config: TrainConfig) -> None:
    for prefix, tokens in zip(split.prefixes, split.tokens, strict=True):
        if tokens >= needed:
            continue
        state = (
            f"has only {tokens} tokens, and a sample needs {needed}" if tokens else "would be empty"
        )
        where = f"With --split {config.split}, the" if config.data_path else "The"
        other = "a shorter --seq-length" if split.name == "training" else "--eval-iters 0"
        raise BootcampError(
            f"{where} {split.name} split of {prefix} ({len(Dataset(prefix))} documents) {state}. "
            f"Give it a larger share or more text, or use {other}."
        )
