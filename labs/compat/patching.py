"""Named patches that last for the life of a rank."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

type Patch = Callable[[], Iterator[tuple[Any, str, Any]]]
"""Yields (owner, attribute, replacement)."""

_active: dict[str, list[Any]] = {}


def apply(*patches: Patch) -> None:
    for patch in patches:
        patchers = [mock.patch.object(*change, create=True) for change in patch()]
        _active[patch.__name__] = patchers
        for patcher in patchers:
            patcher.start()


def revert(name: str) -> None:
    """Undo one patch, to show what it is for."""
    for patcher in reversed(_active.pop(name)):
        patcher.stop()
