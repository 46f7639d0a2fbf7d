"""One tokenizer class for the whole toolkit.

`tokenizers` defines the right ids. For GPT-2-style byte-level BPE, gigatoken computes the same
ids many times faster, so it does the bulk encoding wherever the two are known to agree.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import gigatoken
import numpy as np
import tokenizers
from numpy.typing import NDArray

from data_prep.atomic import write_files
from data_prep.errors import BootcampError
from data_prep.inputs import PathLike, decoded_lines, decoded_text

EOD = "<|endoftext|>"

_EOD_NAMES = (EOD, "<|end_of_text|>", "</s>", "<eos>")

# Letters and digits that arrived with Unicode 17. gigatoken knows them and `tokenizers` does not,
# so they cut words differently there. A test sweeps every code point to keep this list whole.
_DISPUTED = re.compile(
    "[\u088f\u0c5c\u0cdc\ua7ce\ua7cf\ua7d2\ua7d4\ua7f1\U00010940-\U00010959\U00010ec5-\U00010ec7"
    "\U00011db0-\U00011de9\U00016ea0-\U00016ed3\U00016ff2-\U00016ff6\U000187f8-\U000187ff"
    "\U00018d09-\U00018df2\U0001e6c0-\U0001e6ff\U0002b73a-\U0002b73f\U0002cea2-\U0002cead"
    "\U000323b0-\U00033479]"
)


@cache
def byte_symbols() -> tuple[str, ...]:
    """The visible character that stands for each byte in vocab.json: a space is Ġ."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return tuple(chr(byte if byte in visible else next(stand_ins)) for byte in range(256))


def _digest(vocab: dict[str, int]) -> str:
    return hashlib.sha256(json.dumps(vocab).encode()).hexdigest()


def split_words(text: str) -> list[str]:
    """The pieces that merges never cross: words, numbers and punctuation, as GPT-2 cuts them."""
    return [word.decode() for word in gigatoken.pretokenizer(text.encode())]


def byte_level(model: Any) -> Any:
    """A `tokenizers.Tokenizer` that cuts words as GPT-2 does, with no space put in front."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


class Tokenizer:
    """Text to ids and back. `<|endoftext|>` inside a text stays text unless asked otherwise."""

    def __init__(
        self, definition: str, parse_special: bool = False, add_special: bool = False
    ) -> None:
        """`definition` is the content of a tokenizer.json. See `load` and `from_files`."""
        self.definition = definition
        self._parse_special, self._add_special = parse_special, add_special
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = not parse_special

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self._parse_special, self._add_special)

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size})"

    @classmethod
    def load(cls, path: PathLike) -> "Tokenizer":
        """From a tokenizer.json or a SentencePiece .model, or a folder with one of those or with
        vocab.json and merges.txt."""
        path = Path(path).expanduser()
        model = path if path.suffix == ".model" else path / "tokenizer.model"
        if model.is_file() and not (path / "tokenizer.json").exists():
            from data_prep.tokenizer_types import SentencePiece

            return SentencePiece.from_model(model)
        if path.is_dir():
            if not (path / "tokenizer.json").exists():
                if (path / "vocab.json").exists():
                    return cls.from_files(path / "vocab.json", path / "merges.txt")
                raise BootcampError(
                    f"{path} holds neither tokenizer.json nor vocab.json. Give the folder that "
                    "`bootcamp tokenizer train` or `bootcamp fetch gpt2` wrote."
                )
            path /= "tokenizer.json"
        definition = decoded_text(path)
        try:
            return cls(definition)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise BootcampError(
                f"{path} is not a tokenizer.json ({error}). For a vocab.json, give its folder, "
                "or --vocab-file with --merge-file."
            ) from error

    @classmethod
    def from_files(cls, vocab_file: PathLike, merge_file: PathLike) -> Self:
        """From GPT-2's pair of files."""
        vocab = _read_vocab(Path(vocab_file))
        merges = []
        for number, line in decoded_lines(Path(merge_file)):
            parts = line.split()
            if not parts or line.startswith("#version"):
                continue
            if len(parts) != 2 or not all(token in vocab for token in [*parts, "".join(parts)]):
                raise BootcampError(
                    f"{merge_file}, line {number}: {line.strip()[:40]!r} is not a merge of two "
                    f"tokens of {vocab_file}. Use the two files that were made together."
                )
            merges.append((parts[0], parts[1]))
        if 2 * len(merges) < len(vocab) - 2048:
            raise BootcampError(
                f"{merge_file} has {len(merges):,} merges for the {len(vocab):,} tokens of "
                f"{vocab_file}. It is cut short or belongs to another vocabulary: copy it again."
            )
        return cls.from_merges(vocab, merges)

    @classmethod
    def from_merges(cls, vocab: dict[str, int], merges: list[tuple[str, str]]) -> Self:
        backend = byte_level(tokenizers.models.BPE(vocab, merges))
        if EOD in vocab:
            backend.add_special_tokens([EOD])
        return cls(backend.to_str())

    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Those that it lacks get the next ids."""
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.add_special_tokens(list(tokens))
        return Tokenizer(backend.to_str())

    def for_preprocessing(
        self, parse_special_tokens: bool, include_special_tokens: bool
    ) -> "Tokenizer":
        """Megatron includes what a tokenizer.json puts around each text, such as Llama's <s>."""
        adds = include_special_tokens and self._backend.num_special_tokens_to_add(False) > 0
        if (parse_special_tokens, adds) == (self._parse_special, self._add_special):
            return self
        return Tokenizer(self.definition, parse_special_tokens, adds)

    def files(self) -> dict[str, bytes]:
        """The least from which `load` makes this tokenizer again."""
        return {"tokenizer.json": self.definition.encode()}

    def save(self, folder: PathLike) -> None:
        """Write tokenizer.json and, for byte-level BPE, vocab.json and merges.txt."""
        contents = self.files()
        if self.is_gpt2_style:
            merges = "".join(f"{left} {right}\n" for left, right in self.merges)
            contents["vocab.json"] = json.dumps(self.vocab, ensure_ascii=False).encode()
            contents["merges.txt"] = f"#version: 0.2\n{merges}".encode()
        write_files(Path(folder), contents)

    @cached_property
    def vocab(self) -> dict[str, int]:
        return dict(sorted(self._backend.get_vocab().items(), key=lambda entry: entry[1]))

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        return [(left, right) for left, right in self._config["model"].get("merges", [])]

    @cached_property
    def vocab_size(self) -> int:
        return max(self.vocab.values()) + 1

    @cached_property
    def eod(self) -> int | None:
        """The id that ends a document, if the vocabulary has one."""
        return next((self.vocab[name] for name in _EOD_NAMES if name in self.vocab), None)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers exactly when each id means the same in both."""
        return _digest(self.vocab)

    def extends(self, size: int, fingerprint: str) -> bool:
        """Whether it is that vocabulary, perhaps with T5's special tokens added at the end."""
        entries = list(self.vocab.items())
        added = all(re.fullmatch(r"<extra_id_\d+>|\[[BE]OS\]", name) for name, _ in entries[size:])
        return added and _digest(dict(entries[:size])) == fingerprint

    @cached_property
    def is_gpt2_style(self) -> bool:
        """Byte-level BPE with GPT-2's word boundaries and nothing else."""
        config, model = self._config, self._config["model"]
        words = config["pre_tokenizer"] or {}
        extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
        return bool(
            model["type"] == "BPE"
            and not any(model.get(extra) for extra in extras)
            and config["normalizer"] is None
            and words.get("type") == "ByteLevel"
            and words["use_regex"]
            and not words["add_prefix_space"]
            and all(symbol in model["vocab"] for symbol in byte_symbols())
            and all(
                token["special"]
                and not (token["lstrip"] or token["rstrip"] or token["single_word"])
                for token in config["added_tokens"]
            )
        )

    @cached_property
    def token_lengths(self) -> NDArray[np.int64] | None:
        """Bytes of text in each id (0 in a special token). None unless tokens are bytes."""
        if (self._config["decoder"] or {}).get("type") != "ByteLevel":
            return None
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(self.vocab.values())] = [len(token) for token in self.vocab]
        for token in self._config["added_tokens"]:
            lengths[token["id"]] = 0 if token["special"] else len(token["content"].encode())
        return lengths

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_batch(
        self, texts: Sequence[str], parallel: bool = True
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids of all texts end to end, and the number that each text has."""
        return self.encode_utf8([text.encode() for text in texts], parallel)

    def encode_utf8(
        self, texts: list[bytes], parallel: bool = True
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        if texts and self._fast is not None and not any(map(is_disputed, texts)):
            rows = self._fast.encode_batch(texts, parallel=parallel).layout
            return np.asarray(rows.content.data), np.diff(rows.offsets.data)
        encodings = self._backend.encode_batch_fast(
            [text.decode() for text in texts], add_special_tokens=self._add_special
        )
        ids = np.fromiter(chain.from_iterable(row.ids for row in encodings), np.uint32)
        return ids, np.array([len(row) for row in encodings], np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes are joined before they are read as UTF-8, so a letter may span tokens."""
        return str(self._backend.decode([int(i) for i in ids], skip_special_tokens=False))

    def pieces(self, text: str) -> list[str]:
        """The tokens of a text as vocab.json spells them."""
        return [str(self._backend.id_to_token(i)) for i in self.encode(text)]

    @cached_property
    def _config(self) -> dict[str, Any]:
        return dict(json.loads(self._backend.to_str()))

    @cached_property
    def _fast(self) -> Any:
        if self._add_special or not self.is_gpt2_style:
            return None
        special = self._config["added_tokens"] if self._parse_special else []
        config = self._config | {"added_tokens": special, "post_processor": None}
        return gigatoken.Tokenizer.from_json(json.dumps(config))


def is_disputed(utf8: bytes) -> bool:
    # Looking for the three possible lead bytes first costs next to nothing.
    return (0xE0 in utf8 or 0xEA in utf8 or 0xF0 in utf8) and bool(_DISPUTED.search(utf8.decode()))


def _read_vocab(path: Path) -> dict[str, int]:
    text = decoded_text(path)
    try:
        vocab = json.loads(text)
    except (ValueError, RecursionError):
        vocab = None
    if not isinstance(vocab, dict) or not all(
        type(i) is int and 0 <= i < 2**24 for i in vocab.values()
    ):
        raise BootcampError(
            f"{path} is not a vocab.json, which maps each token to an id. Check --vocab-file; "
            "a tokenizer.json goes to --tokenizer-model."
        )
    if len(set(vocab.values())) < len(vocab):
        raise BootcampError(f"{path} gives two tokens the same id. Use the unedited file.")
    if not all(symbol in vocab for symbol in byte_symbols()):
        raise BootcampError(
            f"{path} lacks some of the 256 byte tokens, so it would drop text silently. "
            "Use a byte-level vocabulary, such as one from `bootcamp tokenizer train`."
        )
    return vocab
