"""Reading the toolkit's own JSON files, each of which carries the version of its format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from data_prep.inputs import decoded_text


class Damaged(BootcampError):
    """The file is not what it should be. One from a newer release is not damaged."""


def require_version(found: Any, newest: int, path: Path) -> None:
    if found > newest:
        raise BootcampError(f"{path} was written by a newer release. Upgrade to read it.")


@contextmanager
def stored_json(path: Path, newest: int, problem: str, fix: str) -> Iterator[dict[str, Any]]:
    """The file's object, less its version. A missing or ill-typed value that the block meets
    becomes "PATH `problem` (why). `fix`"."""
    try:
        text = decoded_text(path)
    except BootcampError as error:
        if not os.access(path, os.R_OK):
            raise
        raise Damaged(f"{path} {problem} (it is not text). {fix}") from error
    try:
        document = dict(json.loads(text))
        if not isinstance(version := document.pop("version"), int | float):
            raise ValueError(f"version is {json.dumps(version)}, not a number")
        require_version(version, newest, path)
        yield document
    except BootcampError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Damaged(f"{path} {problem} ({why}). {fix}") from error
