"""Progress bars and notices. Both go to standard error, never into a result."""

import sys
from typing import Any

from tqdm import tqdm


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def byte_bar(description: str, total: int | None = None, initial: int = 0) -> Any:
    return _bar(desc=description, total=total, initial=initial, unit="B", unit_scale=True)


def count_bar(description: str, unit: str, initial: int = 0) -> Any:
    return _bar(desc=description, initial=initial, unit=f" {unit}")


def _bar(**style: Any) -> Any:
    """It stays hidden for quick jobs, and updates seldom when written to a log."""
    watched = sys.stderr.isatty() or in_notebook()
    return tqdm(delay=1 if watched else 10, mininterval=0.2 if watched else 10, **style)
