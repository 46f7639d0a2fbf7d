"""A parallel map for streams, which the standard library's would read to the end first."""

import ctypes
import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from data_prep.errors import BootcampError

MAX_WORKERS = 256
_PR_SET_PDEATHSIG = 1


def ordered_map[A, B](function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """Results in order, with only a few items in flight. More than one worker forks."""
    if not 1 <= workers <= MAX_WORKERS:
        raise BootcampError(f"--workers {workers} is out of range. Use 1 to {MAX_WORKERS}.")
    if workers == 1:
        yield from map(function, items)
        return
    pending: deque[Future[B]] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise BootcampError(
                "A worker was killed, perhaps for memory. Use fewer --workers."
            ) from None


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
