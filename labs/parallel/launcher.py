"""Run a function on several ranks, from a notebook cell, a script or torchrun.

- The function travels by value, so one written in a cell works.
- Ranks are forked from a server that has already imported torch and Megatron.
- They meet through a file, so two learners on one host never fight over a port.
- When one rank fails, or the launcher is interrupted or killed, all of them end.
"""

import linecache
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from labs.parallel import worker
from labs.parallel.rank import Placement, become_rank, under_torchrun
from labs.system.gpu_queue import holding_gpus, queue_folder
from labs.system.gpus import usable_gpus

MAX_LOCAL_RANKS = 64
DEVICES = ("auto", "cpu", "cuda")
BACKENDS = ("nccl", "gloo")

_starting = threading.Lock()


class RankError(ChildProcessError):
    """A rank raised an exception or died. The message holds its traceback."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def launch[T](
    function: Callable[..., T],
    world_size: int,
    *args: Any,
    device: str = "auto",
    backend: str | None = None,
    timeout_s: float = 600,
    on_event: Callable[[Any], None] | None = None,
) -> list[T]:
    """Call `function(*args)` on each rank and return the results in rank order.

    `torch.distributed` is ready when it is called, and megatron-core can be imported. Rank 0's
    prints appear at once and the others' afterwards, in order. `timeout_s` bounds how long a rank
    waits for another. Under torchrun this process is the rank, and the list holds its result only.
    """
    if device not in DEVICES or backend not in (None, *BACKENDS):
        raise BootcampError(f"device must be one of {DEVICES}, and backend one of {BACKENDS}.")
    placement = Placement(device, backend, timeout_s)
    if under_torchrun():
        if world_size != int(os.environ["WORLD_SIZE"]):
            raise BootcampError(
                f"torchrun started {os.environ['WORLD_SIZE']} ranks, but {world_size} are "
                f"asked for."
            )
        become_rank(placement, "env://", on_event)
        return [function(*args)]
    if not (isinstance(world_size, int) and 1 <= world_size <= MAX_LOCAL_RANKS):
        raise BootcampError(
            f"Cannot start {world_size} ranks on one machine. Use 1 to {MAX_LOCAL_RANKS}; "
            "for more, start the job with torchrun on several nodes."
        )
    task = _pack(function, args)
    ranks: dict[Connection, BaseProcess] = {}
    with (
        _turn_at_the_gpus(world_size, device) as turn,
        tempfile.TemporaryDirectory(prefix="bootcamp-", ignore_cleanup_errors=True) as folder,
    ):
        (Path(folder) / "task").write_bytes(task)
        try:
            for rank in range(world_size):
                ranks.update([_start(rank, world_size, Path(folder), placement, turn)])
            with _forwarding_sigterm(list(ranks.values())):
                return _collect(ranks, on_event)
        finally:
            _end(ranks)


@contextmanager
def _turn_at_the_gpus(world_size: int, device: str) -> Iterator[dict[str, str]]:
    """The environment that shows the ranks their GPUs: in a classroom, after a wait."""
    folder = None if device == "cpu" else queue_folder()
    gpus = [gpu.uuid for gpu in usable_gpus()] if folder else []
    if folder and gpus:
        with holding_gpus(folder, gpus, min(world_size, len(gpus))) as held:
            yield {"CUDA_VISIBLE_DEVICES": ",".join(held)}
    else:
        yield {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


def _pack(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    # The text of notebook cells goes along, so that a rank's traceback can quote it.
    cells = {
        name: entry
        for name, entry in linecache.cache.items()
        if len(entry) == 4 and entry[1] is None and "ipykernel" in name
    }
    try:
        return worker.dumps((function, args, cells))
    except (TypeError, pickle.PicklingError) as error:
        raise BootcampError(
            f"The function, or something that it uses, cannot be sent to the ranks ({error}). "
            "Create files, locks and process groups inside the function."
        ) from error


def _start(
    rank: int, world_size: int, folder: Path, placement: Placement, turn: dict[str, str]
) -> tuple[Connection, BaseProcess]:
    context: Any
    if "NSYS_PROFILING_SESSION_ID" in os.environ:  # nsys cannot follow a fork without an exec
        context = multiprocessing.get_context("spawn")
    else:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["labs.parallel.preload", "labs.parallel.worker"])
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",  # all ranks are here, so nothing need listen on the network
        "NCCL_SOCKET_IFNAME": "lo",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron relies on kernels starting in launch order
        **os.environ,
        **turn,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)),
    }
    ours, theirs = context.Pipe()
    process = context.Process(target=worker.work, args=(theirs, folder, environment, placement))
    with _starting, theirs:
        # multiprocessing would run the caller's script again in each rank. Nothing needs that.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main
    return ours, process


def _collect(ranks: dict[Connection, BaseProcess], on_event: Callable[[Any], None] | None) -> list:
    numbers = {connection: number for number, connection in enumerate(ranks)}
    results: dict[int, Any] = {}
    held_back = [""] * len(ranks)
    failure: Exception | None = None
    try:
        while len(results) < len(ranks):
            # A rank that was killed makes its peers fail too, so after an error look once more.
            ready: list[Any] = wait(list(ranks), timeout=0.2 if failure else None)
            if failure and not ready:
                raise failure
            for connection in ready:
                number = numbers[connection]
                try:
                    kind, value = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    raise _death(number, ranks[connection]) from None
                if failure:
                    raise failure
                if kind == "result":
                    results[number] = value
                elif kind == "refused":
                    failure = value
                elif kind == "failed":
                    failure = RankError(f"Rank {number} of {len(ranks)} failed.\n{value}")
                elif kind == "stdout" and number > 0:
                    held_back[number] += value
                elif kind != "event":
                    print(value, end="", file=getattr(sys, kind), flush=value.endswith("\n"))
                elif on_event is not None:
                    on_event(value)
    finally:
        print("".join(held_back), end="")
    return [results[number] for number in range(len(ranks))]


def _death(number: int, process: BaseProcess) -> RankError:
    process.join(5)
    code = process.exitcode or 0
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    advice = ""
    if code == -signal.SIGKILL:
        advice = (
            " Unless someone killed it, the machine ran out of memory: use a smaller "
            "--micro-batch-size, a smaller model or fewer ranks."
        )
    return RankError(f"Rank {number} {how}.{advice}")


@contextmanager
def _forwarding_sigterm(processes: list[BaseProcess]) -> Iterator[None]:
    """A scheduler's SIGTERM is the ranks' business: a trainer saves before it stops."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def forward(*_: object) -> None:
        for process in processes:
            process.terminate()

    previous = signal.signal(signal.SIGTERM, forward)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _end(ranks: dict[Connection, BaseProcess]) -> None:
    for connection in ranks:
        connection.close()
    deadline = time.monotonic() + 2
    for process in ranks.values():
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
