"""JSON Lines: one object a line, the format that every stage reads and writes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson

from data_prep.atomic import atomic_files
from data_prep.errors import BootcampError
from data_prep.inputs import SURROGATE, Inputs, find_inputs, require_decoded, utf8_lines

type Record = dict[str, Any]

_SKIP_HINT = "or pass --skip-bad-lines to skip and count such lines"


@dataclass
class Counts:
    """What a reader met on its way. It adds to these as it goes."""

    empty: int = 0  # documents with no text
    bad_lines: int = 0
    filtered: int = 0
    replaced: int = 0  # lone surrogates turned into U+FFFD

    def __str__(self) -> str:
        notes = {
            "Skipped {:,} empty documents.": self.empty,
            "Skipped {:,} bad lines.": self.bad_lines,
            "The filter dropped {:,}.": self.filtered,
            "Replaced {:,} lone surrogates with U+FFFD.": self.replaced,
        }
        return " ".join(note.format(count) for note, count in notes.items() if count)


class _BadLine(Exception):
    pass


def read_lines(
    inputs: Inputs,
    keys: Sequence[str] = ("text",),
    *,
    encoding: str | None = None,
    skip_bad_lines: bool = False,
    counts: Counts | None = None,
) -> Iterator[tuple[Record, bytes | None]]:
    """Objects that have text under at least one of `keys`, a string or a list of strings. Each
    comes with its line, unless that had to be repaired."""
    counts = counts or Counts()
    for path in find_inputs(inputs):
        for number, line in utf8_lines(path, encoding):
            intact: bytes | None = line
            try:
                try:
                    record = orjson.loads(line)
                except orjson.JSONDecodeError:
                    text = line.decode(errors="surrogateescape")
                    require_decoded(text, path, number)
                    text = text.strip().lstrip("\ufeff")  # `cat` leaves a BOM in mid-file
                    if not text:
                        continue
                    record, intact = _parse_leniently(text, counts), None
                has_text = _require_text(record, keys)
            except _BadLine as problem:
                if not skip_bad_lines:
                    raise BootcampError(f"{path}, line {number}: {problem}.") from None
                counts.bad_lines += 1
                continue
            if has_text:
                yield record, intact
            else:
                counts.empty += 1


def read_records(
    inputs: Inputs, keys: Sequence[str] = ("text",), **reading: Any
) -> Iterator[Record]:
    return (record for record, _ in read_lines(inputs, keys, **reading))


def read_texts(
    inputs: Inputs,
    key: str = "text",
    *,
    encoding: str | None = None,
    skip_bad_lines: bool = False,
    counts: Counts | None = None,
) -> Iterator[str]:
    """The text of each document."""
    for record in read_records(
        inputs, [key], encoding=encoding, skip_bad_lines=skip_bad_lines, counts=counts
    ):
        yield text_of(record[key])


def text_of(text: str | list[str] | None) -> str:
    """A list of sentences is joined, with a space only where they have none of their own."""
    if isinstance(text, str):
        return text
    parts = sequences(text)
    spaced = (b if a[-1].isspace() or b[0].isspace() else f" {b}" for a, b in pairwise(parts))
    return "".join([*parts[:1], *spaced])


def sequences(text: str | list[str] | None) -> list[str]:
    """Megatron makes one sequence of a string, and one of each item of a list."""
    if not text:
        return []
    return [text] if isinstance(text, str) else [item for item in text if item]


def write_records(
    records: Iterable[Record | bytes], output: Path, allow_empty: bool = False
) -> int:
    """Write records or ready lines atomically, and count them. With none, nothing is replaced."""
    count = 0
    with atomic_files(output) as (file,):
        for record in records:
            file.write((record.strip() if isinstance(record, bytes) else _dumps(record)) + b"\n")
            count += 1
        if not (count or allow_empty):
            raise BootcampError(
                f"The input holds no text, so {output} was not written. Check the input."
            )
    return count


def _dumps(record: Record) -> bytes:
    try:
        return orjson.dumps(record, default=str)
    except TypeError:  # a very large number, or very deep nesting
        return json.dumps(record, ensure_ascii=False, default=str).encode()


def _parse_leniently(line: str, counts: Counts) -> Any:
    """For what Python's json writes and orjson refuses: NaN, and halves of an emoji."""
    try:
        record = json.loads(line, strict=False)
        repaired, replaced = SURROGATE.subn("\ufffd", json.dumps(record, ensure_ascii=False))
    except RecursionError:
        raise _BadLine(f"JSON nested too deeply. Mend the line, {_SKIP_HINT}") from None
    except ValueError as error:
        if line == "{" or line.startswith("["):
            raise _BadLine(
                "this is indented JSON or a JSON array, but one object a line is expected. "
                "Rewrite it with `bootcamp convert --format json`"
            ) from None
        if not line.startswith("{"):
            raise _BadLine(
                "not a JSON object. Plain text and XML go through `bootcamp convert` first; "
                f"otherwise mend the line, {_SKIP_HINT}"
            ) from None
        detail = str(error).replace("line 1 ", "")
        raise _BadLine(
            f"broken JSON ({detail}); one object a line is expected. Mend the line, {_SKIP_HINT}"
        ) from None
    counts.replaced += replaced
    return json.loads(repaired) if replaced else record


def _require_text(record: Any, keys: Sequence[str]) -> bool:
    """Whether any of the texts is not empty."""
    has_text = False
    if not isinstance(record, dict):
        kind = "array" if isinstance(record, list) else "value"
        raise _BadLine(f'a JSON {kind}, but one object a line is expected: {{"text": "..."}}')
    for key in keys:
        if key not in record:
            present = ", ".join(json.dumps(name[:40]) for name in list(record)[:12]) or "no keys"
            texts = [name for name, value in record.items() if isinstance(value, str)]
            guess = max(texts, key=lambda name: len(record[name]), default="KEY")[:40]
            raise _BadLine(
                f'no "{key}" key (it has {present}). Pass --json-keys {guess}, {_SKIP_HINT}'
            )
        text = record[key]
        if text is None or isinstance(text, str):
            has_text = has_text or bool(text)
        elif isinstance(text, list) and all(isinstance(item, str) for item in text):
            has_text = has_text or any(text)
        else:
            raise _BadLine(
                f'"{key}" is neither a string nor a list of strings. Mend the line, {_SKIP_HINT}'
            )
    return has_text
