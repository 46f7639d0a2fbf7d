"""JSON Lines to .bin/.idx: the same bytes as Megatron's preprocess_data.py, in one pass.

This thread reads and parses the next batch while another encodes and writes the last one.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import BootcampError
from data_prep.indexed import DatasetWriter, token_dtype, write_dataset
from data_prep.inputs import Inputs, PathLike, find_inputs
from data_prep.jsonl import Counts, Record, read_records, sequences, text_of
from data_prep.progress import byte_bar, notice
from data_prep.sentences import require_language
from data_prep.sentences import split_sentences as split_by_rule
from data_prep.tokenizer import EOD, Tokenizer

type Splitter = Callable[[str], list[str]]
type Filter = Callable[[str], str | bool | None]

_BATCH_BYTES = 2**22
_BATCH_DOCUMENTS = 2**15


@dataclass(frozen=True)
class Preprocessed:
    prefixes: tuple[Path, ...]  # one for each key; this is what --data-path takes
    documents: int
    sequences: int
    tokens: int
    skipped: int  # documents without text, plus bad_lines and filtered
    bad_lines: int
    filtered: int
    replaced: int  # lone surrogates turned into U+FFFD


@dataclass
class _Batch:
    """One key's share of some records."""

    texts: list[bytes] = field(default_factory=list)
    per_document: list[int] = field(default_factory=list)


def preprocess(
    inputs: Inputs,
    output_prefix: PathLike,
    tokenizer: Tokenizer,
    *,
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    split_sentences: bool = False,
    lang: str = "en",
    keep_newlines: bool = False,
    splitter: Splitter | None = None,
    filter: Filter | None = None,
    encoding: str | None = None,
    skip_bad_lines: bool = False,
    parse_special_tokens: bool = False,
    include_special_tokens: bool = True,
    workers: int | None = None,
    log_interval: int | None = None,
) -> Preprocessed:
    """Write `{output_prefix}_{key}_document.bin` and `.idx` for each key (`_sentence` if split).

    `filter` sees each text first, and returns it changed, True to keep it, or None or False to
    drop it. `splitter` replaces the built-in sentence splitter. The output does not depend on
    `workers`. On any error the old files stay as they were.
    """
    keys = [json_keys] if isinstance(json_keys, str) else list(dict.fromkeys(json_keys))
    if not keys or any("/" in key for key in keys):
        raise BootcampError("--json-keys needs at least one key, and none may contain a slash.")
    require_eod(tokenizer, append_eod)
    if workers is not None:
        if not 1 <= workers <= 4096:
            raise BootcampError(f"--workers {workers} is out of range. Use 1 to 4096.")
        if workers > 1:  # the encoders size their thread pool once a process, from this
            os.environ["RAYON_NUM_THREADS"] = str(workers)
    tokenizer = tokenizer.for_preprocessing(parse_special_tokens, include_special_tokens)
    if split_sentences and splitter is None:
        splitter = _built_in_splitter(lang, keep_newlines)

    paths, counts = find_inputs(inputs), Counts()
    records = read_records(
        paths, keys, encoding=encoding, skip_bad_lines=skip_bad_lines, counts=counts
    )
    if filter or splitter:
        records = _through_hooks(records, keys, filter, splitter, counts)
    level = "sentence" if splitter else "document"
    prefixes = {key: Path(f"{output_prefix}_{key}_{level}").expanduser() for key in keys}
    dtype = token_dtype(tokenizer.vocab_size)
    vocabulary = tokenizer.vocab_size, tokenizer.fingerprint
    with ExitStack() as stack:
        writers = [
            stack.enter_context(write_dataset(prefixes[key], dtype, vocabulary)) for key in keys
        ]

        def write(batches: list[_Batch]) -> None:
            for batch, writer in zip(batches, writers, strict=True):
                _encode(batch, tokenizer, writer, append_eod, parallel=workers != 1)

        documents = _in_background(write, _batches(records, keys), log_interval)
        for key, writer in zip(keys, writers, strict=True):
            if not writer.tokens:
                raise BootcampError(
                    f'{paths[0]} holds no text under "{key}", so nothing was written. {counts} '
                    "Check the file and --json-keys."
                )
            if writer.documents < documents:
                notice(
                    f'{documents - writer.documents} documents have no "{key}" text, so that '
                    "dataset's numbering differs from the input's."
                )
    return Preprocessed(
        prefixes=tuple(prefixes.values()),
        documents=documents,
        sequences=sum(writer.sequences for writer in writers),
        tokens=sum(writer.tokens for writer in writers),
        skipped=counts.empty + counts.bad_lines + counts.filtered,
        bad_lines=counts.bad_lines,
        filtered=counts.filtered,
        replaced=counts.replaced,
    )


def require_eod(tokenizer: Tokenizer, append_eod: bool) -> None:
    if append_eod and tokenizer.eod is None:
        raise BootcampError(
            f"--append-eod needs an end-of-document token such as {EOD}, and this vocabulary "
            "has none. Leave the flag out, or use a vocabulary that has one."
        )


def _built_in_splitter(lang: str, keep_newlines: bool) -> Splitter:
    require_language(lang)

    def split(text: str) -> list[str]:
        sentences = split_by_rule(text, lang)
        if keep_newlines:
            return sentences
        # One space stays, or a byte-level tokenizer would glue the sentences together.
        return [" " * (n > 0) + sentence.strip() for n, sentence in enumerate(sentences)]

    return split


def _through_hooks(
    records: Iterable[Record],
    keys: list[str],
    filter: Filter | None,
    splitter: Splitter | None,
    counts: Counts,
) -> Iterator[Record]:
    for record in records:
        for key in keys:
            text = text_of(record[key])
            if filter and text:
                verdict = _call(filter, "filter", text)
                if not isinstance(verdict, str | bool | np.bool_ | None):
                    raise BootcampError(
                        f"The filter returned {verdict!r:.60}. Return a text, True or None."
                    )
                if isinstance(verdict, str) or not verdict:
                    record[key] = text = verdict if isinstance(verdict, str) else ""
            if splitter and text:
                record[key] = pieces = _call(splitter, "splitter", text)
                if not (
                    isinstance(pieces, list) and all(isinstance(piece, str) for piece in pieces)
                ):
                    raise BootcampError(
                        f"The splitter returned {pieces!r:.60}. Return a list of strings."
                    )
        if any(sequences(record[key]) for key in keys):
            yield record
        else:
            counts.filtered += 1


def _call(hook: Callable[[str], Any], role: str, text: str) -> Any:
    try:
        return hook(text)
    except Exception as error:
        raise BootcampError(
            f"The {role} raised {error!r} on the document that begins {text[:60]!r}. "
            "Mend it; nothing was written."
        ) from error


def _batches(records: Iterable[Record], keys: list[str]) -> Iterator[tuple[list[_Batch], int, int]]:
    """Bounded batches, each with its number of records and of bytes."""
    batches, size, weight = [_Batch() for _ in keys], 0, 0
    for record in records:
        for key, batch in zip(keys, batches, strict=True):
            if texts := [text.encode() for text in sequences(record[key])]:
                batch.texts += texts
                batch.per_document.append(len(texts))
                weight += sum(map(len, texts))
        size += 1
        if weight >= _BATCH_BYTES or size >= _BATCH_DOCUMENTS:
            yield batches, size, weight
            batches, size, weight = [_Batch() for _ in keys], 0, 0
    yield batches, size, weight


def _in_background(
    write: Callable[[list[_Batch]], None],
    batches: Iterable[tuple[list[_Batch], int, int]],
    log_interval: int | None,
) -> int:
    """One batch is written while the next is read. Returns the number of records."""
    documents = 0
    pending: Future[None] | None = None
    with ThreadPoolExecutor(1) as thread, byte_bar("Tokenising") as bar:
        for batch, size, weight in batches:
            if pending:
                pending.result()
            pending = thread.submit(write, batch)
            if log_interval and (documents + size) // log_interval > documents // log_interval:
                notice(f"Read {documents + size:,} documents")
            documents += size
            bar.update(weight)
        assert pending is not None
        pending.result()
    return documents


def _encode(
    batch: _Batch, tokenizer: Tokenizer, writer: DatasetWriter, append_eod: bool, parallel: bool
) -> None:
    if not batch.texts:
        return
    ids, lengths = tokenizer.encode_utf8(batch.texts, parallel)
    # A normaliser can leave a text without tokens. Megatron gives such a text no sequence.
    owners = np.repeat(np.arange(len(batch.per_document)), batch.per_document)[lengths > 0]
    lengths = lengths[lengths > 0]
    per_document = np.unique(owners, return_counts=True)[1]
    if append_eod:
        assert tokenizer.eod is not None
        last = np.cumsum(per_document) - 1
        ids = np.insert(ids, np.cumsum(lengths)[last], tokenizer.eod)
        lengths[last] += 1
    writer.add(ids, lengths, per_document)
