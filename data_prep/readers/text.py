"""Plain text, cut into documents by line, by paragraph, by file or at `<|endoftext|>`."""

from collections.abc import Iterator
from pathlib import Path

from data_prep.inputs import decoded_lines, require_size

SEPARATOR = "<|endoftext|>"
UNITS = ("line", "paragraph", "file", "endoftext")


def read_text(path: Path, unit: str, encoding: str | None = None) -> Iterator[str]:
    """Documents without the white space around them. Blank ones are left out."""
    parts: list[str] = []
    chars = 0
    for number, line in decoded_lines(path, encoding):
        *endings, rest = _cut(line.removeprefix("\ufeff"), unit)
        for ending in endings:
            if text := "".join([*parts, ending]).strip():
                yield text
            parts, chars = [], 0
        parts.append(rest)
        chars += len(rest)
        require_size(chars, path, number)
    if text := "".join(parts).strip():
        yield text


def _cut(line: str, unit: str) -> list[str]:
    """The pieces of a line. Every piece but the last ends a document."""
    if unit == "endoftext":
        return line.split(SEPARATOR)
    if unit == "line" or (unit == "paragraph" and not line.strip()):
        return [line, ""]
    return [line]
