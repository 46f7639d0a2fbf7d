"""A rank's side of a recording. Under nsys, `main` is the program that it starts."""

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from labs.parallel.launcher import RankError, launch
from labs.parallel.rank import rank_device, under_torchrun
from labs.parallel.worker import dumps
from labs.profiling.nsight import RANK_MARK, WINDOW
from labs.system.ranges import annotate


@dataclass(frozen=True)
class Task:
    """`work(start)` runs on each rank, and is recorded from when it calls `start`."""

    work: Callable[[Callable[[], None]], Any]
    world_size: int
    placement: dict[str, Any]
    folder: Path
    nsys: bool

    def run(self) -> list[Any]:
        return launch(self._on_rank, self.world_size, **self.placement)

    def _on_rank(self) -> Any:
        import torch
        import torch.distributed as dist

        from labs.compat.patching import apply, revert
        from labs.compat.waits import visible_waits

        def together() -> None:
            torch.cuda.synchronize()
            dist.barrier()

        with ExitStack() as window:

            def start() -> None:
                together()
                if self.nsys:
                    self._open_nsys(window)
                else:
                    self._open_pytorch(window)
                window.callback(together)
                together()
                if self.nsys:
                    with annotate(f"{RANK_MARK}{dist.get_rank()}"):
                        pass
                if dist.get_backend() == "gloo":
                    apply(visible_waits)
                    window.callback(revert, visible_waits.__name__)

            return self.work(start)

    def _open_nsys(self, window: ExitStack) -> None:
        """One nsys watches all ranks of a launch, and under torchrun each rank has its own."""
        if os.environ["RANK"] == "0" or under_torchrun():
            window.enter_context(annotate(WINDOW))

    def _open_pytorch(self, window: ExitStack) -> None:
        from torch.profiler import ProfilerActivity, profile

        on_gpu = rank_device().type == "cuda"
        warnings.filterwarnings("ignore", message=".*clears events at the end of each cycle")
        os.environ.setdefault("KINETO_LOG_LEVEL", "10")
        profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
        name = f"rank{os.environ['RANK']}.json.gz"
        window.callback(profiler.export_chrome_trace, str(self.folder / name))
        window.enter_context(profiler)


def main() -> None:
    task_file = Path(sys.argv[1])
    try:
        outcome = pickle.loads(task_file.read_bytes()).run()
    except (BootcampError, RankError) as error:
        outcome = error
    task_file.with_name("outcome").write_bytes(dumps(outcome))
