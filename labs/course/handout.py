"""Copying the notebooks, profiles and manual into a workspace, where the learner's edits are safe
from upgrades."""

import hashlib
import itertools
import json
import os
from pathlib import Path

from data_prep.atomic import write_files, write_text
from data_prep.checksums import file_sha256
from data_prep.errors import BootcampError
from data_prep.progress import notice
from labs.system.paths import course_files

FORMAT_VERSION = 1


def lay_out(workspace: Path, source: Path | None = None) -> list[Path]:
    """Returns the learner notebooks, in order.

    An untouched copy is upgraded in place. A copy that the learner has changed is never written
    to: its new version goes beside it.
    """
    source = source or course_files() / "notebooks"
    folder = workspace / "notebooks"
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / ".handed-out.json"
    try:
        handed_out = dict(json.loads(ledger.read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):  # then every difference counts as an edit
        handed_out = {}
    notebooks = sorted(source.glob("*.ipynb"))
    beside_them = ("profiles/**/*.*", "docs/**/*.*")
    others = [path for pattern in beside_them for path in sorted(source.parent.glob(pattern))]
    for original in [*notebooks, *sorted(source.glob("solutions/*.ipynb")), *others]:
        name = os.path.relpath(original, source)
        content, copy = original.read_bytes(), folder / name
        newest = hashlib.sha256(content).hexdigest()
        if copy.exists() and file_sha256(copy) not in (newest, handed_out.get(name)):
            beside = copy.with_name(f"{copy.stem}.new-{newest[:6]}{copy.suffix}")
            if newest != handed_out.get(name) and not beside.exists():
                notice(
                    f"{name} has a new version. Yours is untouched; the new one is {beside.name}."
                )
                write_files(beside.parent, {beside.name: content})
        elif not copy.exists() or file_sha256(copy) != newest:
            write_files(copy.parent, {copy.name: content})
        handed_out[name] = newest
    write_text(ledger, json.dumps({"version": FORMAT_VERSION, "sha256": handed_out}, indent=1))
    return [folder / notebook.name for notebook in notebooks]


def reset(workspace: Path, lab: str) -> tuple[Path, Path | None]:
    """The clean notebook, and where the learner's own went if it differed."""
    originals = sorted(course_files().glob("notebooks/*.ipynb"))
    numbers = {path.name.partition("_")[0]: path for path in originals}
    original = numbers.get(Path(lab).name.partition("_")[0])
    if original is None:
        raise BootcampError(f"There is no lab {lab!r}. Use one of {', '.join(numbers)}.")
    copy, kept = workspace / "notebooks" / original.name, None
    if copy.exists() and file_sha256(copy) != file_sha256(original):
        names = (copy.with_name(f"{copy.stem}.old-{n}.ipynb") for n in itertools.count(1))
        kept = copy.rename(next(name for name in names if not name.exists()))
    lay_out(workspace)
    return copy, kept
