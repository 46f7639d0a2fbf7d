"""Keeping a second run away from what a first one is writing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from data_prep.errors import BootcampError


@contextmanager
def sole_writer(lock_file: Path, refusal: str, wait_s: float = 0) -> Iterator[None]:
    """The system drops the lock when its process ends, so a killed run blocks nobody."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_file).acquire(timeout=wait_s)
    except Timeout:
        raise BootcampError(refusal) from None
    with held:
        yield
