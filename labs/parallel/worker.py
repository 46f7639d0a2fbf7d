"""The life of one launched process. It talks to the launcher over one pipe, in (kind, value)."""

import contextlib
import dis
import faulthandler
import io
import linecache
import marshal
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from data_prep.errors import BootcampError
from labs.parallel.rank import Placement, become_rank

# cloudpickle sends along the globals that a function reads, but misses those that the body of a
# class inside it reads, such as `torch` in a method's annotation.
cloudpickle.cloudpickle.GLOBAL_OPS += (dis.opmap["LOAD_NAME"],)


class _HostPickler(cloudpickle.Pickler):
    """Tensors travel as CPU tensors, so that reading one never starts CUDA in a notebook."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its cell
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and (value.is_cuda or value.grad_fn):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if torch and isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            # Megatron puts its own loader in torch's place, which would pull all of it in.
            return _load_storage, value.__reduce__()[1]
        return super().reducer_override(value)


def _load_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), weights_only=False)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _HostPickler(buffer).dump(value)
    return buffer.getvalue()


class _Line:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()

    def send(self, kind: str, value: Any) -> None:
        message = dumps((kind, value))
        with self._lock, contextlib.suppress(OSError):  # if the launcher is gone, so are we
            self._connection.send_bytes(message)


class _Forwarded(io.TextIOBase):
    """Stands in for sys.stdout or sys.stderr, so that prints reach the notebook cell."""

    def __init__(self, line: _Line, kind: str) -> None:
        self._line, self._kind = line, kind

    def write(self, text: str) -> int:
        self._line.send(self._kind, text)
        return len(text)

    def fileno(self) -> int:
        return 2


def work(
    connection: Connection, folder: Path, environment: dict[str, str], placement: Placement
) -> None:
    line = _Line(connection)
    watchdog = threading.Thread(target=_leave_with_launcher, args=(connection, folder), daemon=True)
    watchdog.start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides what an interrupt means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(2, 1)  # what C++ libraries print must not end up in --json output
    faulthandler.enable(2)
    sys.stdout, sys.stderr = _Forwarded(line, "stdout"), _Forwarded(line, "stderr")
    try:
        become_rank(placement, f"file://{folder}/store", lambda event: line.send("event", event))
        function, args, cells = pickle.loads((folder / "task").read_bytes())
        linecache.cache.update(cells)
        line.send("result", function(*args))
    except BootcampError as error:
        line.send("refused", error)
    except BaseException as error:
        assert error.__traceback__ is not None
        lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
        line.send("failed", "".join(lines))
    # Leaving now would break the other ranks' connections and bury the first error in theirs.
    watchdog.join()


def _leave_with_launcher(connection: Connection, folder: Path) -> None:
    """The pipe closes when the launcher is done, and also when it is killed."""
    with contextlib.suppress(EOFError, OSError):
        connection.recv_bytes()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
