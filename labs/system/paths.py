"""Where things are kept: the learner's workspace, and the download cache outside it."""

import itertools
import os
from pathlib import Path

from data_prep.progress import notice

PACKAGE_ROOT = Path(__file__).resolve().parents[2]


def checkout() -> Path | None:
    """The git clone that this code runs from, if it does."""
    return PACKAGE_ROOT if (PACKAGE_ROOT / "notebooks" / "src").is_dir() else None


def course_files() -> Path:
    """The folder that holds notebooks/ and profiles/. A wheel has them inside the package."""
    return checkout() or PACKAGE_ROOT / "labs" / "course" / "files"


def workspace() -> Path:
    """BOOTCAMP_WORKSPACE, or workspace/ in the clone (when installed, in the current folder).
    If the clone is someone else's, each user has one at home."""
    clone = checkout()
    default = (clone or Path.cwd()) / "workspace"
    if (
        clone
        and (clone.stat().st_uid != os.getuid() or not os.access(clone, os.W_OK))
        and not _owned(default)
    ):
        default = Path("~/bootcamp-workspace")
    return Path(os.environ.get("BOOTCAMP_WORKSPACE") or default).expanduser().absolute()


def _owned(folder: Path) -> bool:
    return folder.is_dir() and folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK)


def cache() -> Path:
    """BOOTCAMP_CACHE, or megatron-bootcamp/ in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "megatron-bootcamp"
    return Path(os.environ.get("BOOTCAMP_CACHE") or default).expanduser().absolute()


def set_aside(folder: Path) -> Path:
    """Make room for a new run without losing the last one, which becomes NAME.1, NAME.2, ..."""
    if folder.exists():
        names = (folder.with_name(f"{folder.name}.{n}") for n in itertools.count(1))
        kept = folder.rename(next(name for name in names if not name.exists()))
        notice(f"Your earlier {folder.name} is now {kept}.")
    return folder
