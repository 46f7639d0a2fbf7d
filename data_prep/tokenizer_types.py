"""WordPiece and SentencePiece, and choosing a tokenizer from Megatron's flags."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers.implementations import BertWordPieceTokenizer

from data_prep.errors import BootcampError
from data_prep.inputs import PathLike, decoded_lines
from data_prep.tokenizer import Tokenizer

TOKENIZER_TYPES = (
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "BertWordPieceLowerCase",
    "BertWordPieceCase",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
)
MAX_EXTRA_IDS = 10_000


def load_tokenizer(
    tokenizer_type: str | None = None,
    vocab_file: PathLike | None = None,
    merge_file: PathLike | None = None,
    tokenizer_model: PathLike | None = None,
    vocab_extra_ids: int = 0,
) -> Tokenizer:
    """Without a type, the files given decide it."""
    kind = tokenizer_type or ""
    if tokenizer_type not in (None, *TOKENIZER_TYPES):
        raise BootcampError(
            f"--tokenizer-type {kind} is not supported. Use {', '.join(TOKENIZER_TYPES)}."
        )
    if not 0 <= vocab_extra_ids <= MAX_EXTRA_IDS:
        raise BootcampError(
            f"--vocab-extra-ids {vocab_extra_ids} is out of range. Use 0 to {MAX_EXTRA_IDS}."
        )
    if tokenizer_model and (vocab_file or merge_file):
        raise BootcampError("Give --tokenizer-model or --vocab-file with --merge-file, not both.")
    if vocab_file and (kind.startswith("Bert") or (not kind and str(vocab_file).endswith(".txt"))):
        tokenizer = _wordpiece(Path(vocab_file), kind, bool(vocab_extra_ids))
    elif tokenizer_model and "SentencePiece" in kind:
        path = Path(tokenizer_model).expanduser()
        tokenizer = SentencePiece.from_model(path / "tokenizer.model" if path.is_dir() else path)
    elif tokenizer_model:
        tokenizer = Tokenizer.load(_on_disk(str(tokenizer_model), kind))
    elif vocab_file and merge_file and "SentencePiece" not in kind:
        tokenizer = Tokenizer.from_files(vocab_file, merge_file)
    else:
        raise BootcampError(
            "A tokenizer is needed: pass --vocab-file vocab.json with --merge-file merges.txt, "
            "--vocab-file vocab.txt for WordPiece, or --tokenizer-model with a tokenizer.json, a "
            "SentencePiece .model or a folder. `bootcamp fetch gpt2` gets one."
        )
    sentinels = [f"<extra_id_{n}>" for n in range(vocab_extra_ids)]
    return tokenizer.with_special_tokens(sentinels) if sentinels else tokenizer


def _on_disk(name: str, kind: str) -> str:
    """As in Megatron, a HuggingFaceTokenizer may be named by its place on the hub."""
    if (
        kind != "HuggingFaceTokenizer"
        or Path(name).expanduser().exists()
        or name.startswith(("/", ".", "~"))
    ):
        return name
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "tokenizer.json")
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise BootcampError(
            f"{name} is not a file or folder, and the hub gave no tokenizer.json for it. Check "
            f"the name."
        ) from error


def _wordpiece(path: Path, kind: str, for_t5: bool) -> Tokenizer:
    tokens = [line.rstrip("\n").strip(" \t") for _, line in decoded_lines(path)]
    while tokens and not tokens[-1]:
        tokens.pop()
    if not {"[UNK]", "[CLS]", "[SEP]"} <= set(tokens):
        raise BootcampError(
            f"{path} is not a WordPiece vocabulary: a token a line, with [UNK], [CLS] and [SEP]. "
            "`bootcamp fetch bert` gets one."
        )
    has_capitals = any(token != token.lower() for token in tokens if not token.startswith("["))
    lowercase = kind == "BertWordPieceLowerCase" if kind else not has_capitals
    backend = BertWordPieceTokenizer(
        {token: n for n, token in enumerate(tokens)}, lowercase=lowercase
    )
    # [CLS] and [SEP] are added when samples are built, so they do not belong in the data.
    backend.post_processor = None
    tokenizer = Tokenizer(backend.to_str())
    return tokenizer.with_special_tokens(["[BOS]", "[EOS]"]) if for_t5 else tokenizer


class SentencePiece(Tokenizer):
    """Through the sentencepiece library, which defines these ids. `definition` is its model."""

    def __init__(self, model: bytes, extra: Sequence[str] = ()) -> None:
        import sentencepiece

        self.definition = model  # type: ignore[assignment]
        self._extra = list(extra)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePiece, (self.definition, self._extra)

    @classmethod
    def from_model(cls, path: Path) -> Self:
        extra = path.with_name("extra_tokens.txt")
        try:
            return cls(
                path.read_bytes() or b"?", extra.read_text().split() if extra.exists() else ()
            )
        except (OSError, RuntimeError) as error:
            raise BootcampError(
                f"{path} is not a SentencePiece model ({error}). Check the path."
            ) from error

    def files(self) -> dict[str, bytes]:
        extra = {"extra_tokens.txt": "\n".join(self._extra).encode()} if self._extra else {}
        return {"tokenizer.model": self.definition, **extra}  # type: ignore[dict-item]

    def with_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        added = [token for token in tokens if token not in self.vocab]
        return SentencePiece(self.files()["tokenizer.model"], self._extra + added)

    def for_preprocessing(
        self, parse_special_tokens: bool, include_special_tokens: bool
    ) -> Tokenizer:
        return self  # its control tokens never come from text, and it adds none

    @cached_property
    def vocab(self) -> dict[str, int]:
        pieces = self._processor.id_to_piece(list(range(len(self._processor))))
        return {piece: number for number, piece in enumerate(pieces + self._extra)}

    @cached_property
    def eod(self) -> int | None:
        return None if self._processor.eos_id() < 0 else int(self._processor.eos_id())

    @cached_property
    def _config(self) -> dict[str, Any]:
        """As much of a tokenizer.json as says that this is no byte-level BPE."""
        return {"model": {"type": "SentencePiece"}, "pre_tokenizer": None, "decoder": None}

    def encode(self, text: str) -> list[int]:
        return list(self._processor.encode(text))

    def encode_utf8(
        self, texts: list[bytes], parallel: bool = True
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        rows = self._processor.encode(
            [text.decode() for text in texts], num_threads=-1 if parallel else 1
        )
        ids = np.fromiter(chain.from_iterable(rows), np.uint32)
        return ids, np.array(list(map(len, rows)), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._processor.decode([int(i) for i in ids if i < len(self._processor)]))

    def pieces(self, text: str) -> list[str]:
        return list(self._processor.id_to_piece(self.encode(text)))
