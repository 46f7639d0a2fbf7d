"""Formats made of records: CSV, Parquet, JSON and the `datasets` library's sources."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from data_prep.inputs import MAX_DOCUMENT_CHARS, decoded_lines, decoded_pieces
from data_prep.jsonl import Record, text_of

_HEADER_WITHIN = 30  # lines; a spreadsheet may have a title above its header
_DELIMITERS = ",;\t|"


def as_document(record: Any, key: str, where: str) -> Record:
    """The record with its text under "text". Plain values beside it are kept."""
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, dict) or key not in record:
        present = ", ".join(map(repr, list(record)[:12])) if isinstance(record, dict) else "none"
        raise BootcampError(
            f"{where}: no {key!r} field (it has {present}). Name one with --json-keys."
        )
    text = record[key]
    if not (
        text is None
        or isinstance(text, str)
        or (isinstance(text, list) and all(isinstance(s, str) for s in text))
    ):
        raise BootcampError(f"{where}: {key!r} is not text. Name another field with --json-keys.")
    plain = (str, int, float, bool, dict, list)
    others = {
        name: v for name, v in record.items() if name not in (key, "text") and isinstance(v, plain)
    }
    return {"text": text_of(text), **others}


def read_csv(
    path: Path, key: str, encoding: str | None = None, quoted: bool = True
) -> Iterator[Record]:
    """Spreadsheets quote cells. In plain tab-separated text, a quote is just a character."""
    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    lines = (line for _, line in decoded_lines(path, encoding))
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter, names = _find_header(path, head, key)
    rows = csv.reader(
        itertools.chain(head[skipped + 1 :], lines),
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    header = next(csv.reader([head[skipped]], delimiter=delimiter, skipinitialspace=True))
    try:
        for row in rows:
            if row == header or not any(cell.strip() for cell in row):  # files joined with `cat`
                continue
            if any(cell.strip() for cell in row[len(names) :]) or len(row) <= names.index(key):
                raise csv.Error(f"{len(row)} cells under a header of {len(names)}")
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise csv.Error("a quotation mark joins several rows")
            cells = {name: cell.strip() for name, cell in zip(names, row, strict=False) if name}
            yield as_document(cells, key, str(path))
    except csv.Error as error:
        raise BootcampError(
            f"{path}, line {skipped + 1 + rows.line_num}: {error}. A text that holds the "
            f"delimiter, "
            "a quote or a line break must be in quotes, with its own quotes doubled. "
            "For tab-separated text without quoting, pass --format tsv."
        ) from None


def _find_header(path: Path, head: list[str], key: str) -> tuple[int, str, list[str]]:
    """The first line that has the wanted column, under any usual delimiter."""
    for number, line in enumerate(head):
        for delimiter in _DELIMITERS:
            cells = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            names = [key if cell.casefold() == key.casefold() else cell for cell in cells]
            if names.count(key) > 1:
                raise BootcampError(f"{path} has two {key!r} columns. Rename one.")
            if key in names:
                # With one column, no character separates anything.
                return number, delimiter if len(names) > 1 else "\x1f", names
    raise BootcampError(
        f"{path}: no {key!r} column (it begins {head[0].strip()[:80]!r}). Name one with "
        f"--json-keys; "
        "the file needs a header row."
    )


def read_json(path: Path, key: str, encoding: str | None = None) -> Iterator[Record]:
    """An array, objects one after the other however indented, or an object around one array."""
    import ijson

    start = next(decoded_pieces(path, encoding), "").lstrip()
    try:
        prefix = "item" if start.startswith("[") else ""
        if start.startswith("{"):
            prefix = _array_in_object(
                ijson.parse(_Utf8(path, encoding), multiple_values=True), key, path
            )
        items = (
            ijson.items(_Utf8(path, encoding), prefix, multiple_values=True, use_float=True)
            if start
            else []
        )
        for number, item in enumerate(items, 1):
            yield as_document(item, key, f"{path}, record {number}")
    except (ijson.JSONError, UnicodeError) as error:
        said = error.args[0]  # bytes, if the parser stopped inside a letter
        reason = (
            said.decode(errors="replace") if isinstance(said, bytes) else str(error)
        ).splitlines()[0]
        raise BootcampError(
            f"{path} is not valid JSON ({reason}). Mend it, or download it again."
        ) from None


def _array_in_object(events: Iterable[tuple[str, str, Any]], key: str, path: Path) -> str:
    """Where the records are: "" if the object is one itself, "data.item" for {"data": [...]}."""
    arrays = set()
    for prefix, event, value in events:
        if event == "map_key" and value == key:
            if not prefix:
                return ""
            if prefix.split(".")[1:] == ["item"]:
                arrays.add(prefix)
        elif event == "end_map" and not prefix:
            break
    if len(arrays) > 1:
        names = " and ".join(sorted(name.removesuffix(".item") for name in arrays))
        raise BootcampError(f"{path} has documents under {names}. Save each in a file of its own.")
    return arrays.pop() if arrays else ""


class _Utf8:
    """What ijson reads from."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._pieces = decoded_pieces(path, encoding)

    def read(self, size: int = -1) -> bytes:
        return next(self._pieces, "").encode() if size else b""


def read_parquet(path: Path, key: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(256):
                yield from (as_document(row, key, str(path)) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise BootcampError(
            f"{path} is not a whole Parquet file ({error}). Download it again."
        ) from None


def read_dataset(name: str, config: str | None, split: str, key: str) -> Iterator[Record]:
    """Streams a hub dataset or a local folder, without downloading more than is read."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even local use
    datasets.disable_progress_bars()
    try:
        for row in datasets.load_dataset(name, config, split=split, streaming=True):
            yield as_document(row, key, name)
    except BootcampError:
        raise
    except Exception as error:  # the hub's, the HTTP client's and Arrow's share no base class
        raise BootcampError(
            f"Cannot read the dataset {name} ({str(error).strip()[:400]}). Check its name, "
            "--dataset-config, --dataset-split and the network."
        ) from error
