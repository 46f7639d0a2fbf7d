"""From text files straight to what `train` needs, made once and reused."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.bpe import train_tokenizer
from data_prep.convert import convert
from data_prep.errors import BootcampError
from data_prep.indexed import dataset_file
from data_prep.inputs import PathLike
from data_prep.jsonl import read_texts
from data_prep.preprocess import preprocess
from data_prep.tokenizer import Tokenizer
from data_prep.tokenizer_types import load_tokenizer
from labs.spec.options import Options, option
from labs.system.artifacts import ensure
from labs.system.paths import workspace
from labs.train.config import TrainConfig


def prepare_text(
    files: Sequence[PathLike],
    valid_files: Sequence[PathLike] = (),
    *,
    vocab_size: int = 32_000,
    tokenizer: Tokenizer | None = None,
) -> dict[str, Any]:
    """The data and tokenizer settings of a TrainConfig. The files may be in any format that
    `convert` knows. Without `tokenizer`, one is learned from `files`."""
    training, held_out = (
        [Path(file).expanduser().absolute() for file in each] for each in (files, valid_files)
    )
    if missing := [file for file in training + held_out if not file.is_file()]:
        raise BootcampError(f"There is no file {missing[0]}. Check the path.")
    settings = {"vocabulary": tokenizer.fingerprint if tokenizer else vocab_size}
    key = hashlib.sha256(repr((training, held_out, settings)).encode()).hexdigest()[:8]
    folder = workspace() / "dataset" / "text" / f"{training[0].stem}-{key}"
    parts = {"train": training} | ({"valid": held_out} if held_out else {})

    def build() -> None:
        for name, sources in parts.items():
            convert(sources, folder / f"{name}.jsonl")
        chosen = tokenizer or train_tokenizer(read_texts(folder / "train.jsonl"), vocab_size)
        chosen.save(folder)
        for name in parts:
            preprocess(folder / f"{name}.jsonl", folder / name, chosen, append_eod=True)
            (folder / f"{name}.jsonl").unlink()

    prefixes = {name: folder / f"{name}_text_document" for name in parts}
    outputs = [
        dataset_file(prefix, end) for prefix in prefixes.values() for end in (".bin", ".idx")
    ]
    ensure([*outputs, folder / "tokenizer.json"], build, training + held_out, settings)
    paths = {f"{name}_data_path": prefix for name, prefix in prefixes.items()}
    return (paths if held_out else {"data_path": prefixes["train"]}) | {"tokenizer_model": folder}


@dataclass(frozen=True, kw_only=True)
class TextSource(Options):
    """Raw text, in place of --data-path"""

    text: Sequence[str | Path] = option("files to prepare and train on, such as TinyStories'", ())
    valid_text: Sequence[str | Path] = option("files to validate on (default: by --split)", ())
    vocab_size: int | None = option(
        "of the vocabulary to learn (default: the model's)", None, least=257
    )

    def applied_to(self, config: TrainConfig, usual_size: int | None) -> TrainConfig:
        if not self.text:
            if self.valid_text or self.vocab_size:
                raise BootcampError(
                    "--valid-text and --vocab-size go with --text. Otherwise the tokenizer has "
                    "the size."
                )
            return config
        if config.data_path or config.train_data_path or config.model_type == "t5":
            raise BootcampError("--text is for a GPT, in place of --data-path. Keep one.")
        files = (config.vocab_file, config.merge_file, config.tokenizer_model)
        own = (
            load_tokenizer(config.tokenizer_type, *files, config.vocab_extra_ids)
            if any(files)
            else None
        )
        size = self.vocab_size or usual_size or 32_000
        made = prepare_text(self.text, self.valid_text, vocab_size=size, tokenizer=own)
        return config.replace(**made, vocab_file=None, merge_file=None, tokenizer_type=None)
