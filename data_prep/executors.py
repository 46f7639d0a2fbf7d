"""Running one step over many shards: in this process, or on datatrove's executors."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError

KINDS = ("process", "local", "slurm", "ray")


@dataclass(frozen=True)
class Executor:
    kind: str = "process"
    workers: int | None = None  # shards at once; by default the cores, or as the cluster allows
    partition: str | None = None
    time: str = "4:00:00"
    account: str | None = None
    memory_gb: int = 4  # for each task, on a cluster

    def __post_init__(self) -> None:
        if (
            self.kind not in KINDS
            or (self.workers is not None and self.workers < 1)
            or self.memory_gb < 1
        ):
            raise BootcampError(
                f"--executor takes {', '.join(KINDS)}; --workers and --memory-gb take 1 or more."
            )
        if self.kind == "slurm" and not self.partition:
            raise BootcampError("--executor slurm needs --partition. `sinfo` lists them.")

    def run(self, step: Callable[[int], None], shards: list[int], logs: Path, name: str) -> None:
        """Returns when no task is left. Whether each succeeded is for the caller to see."""
        if self.kind == "process":
            for shard in shards:
                step(shard)
            return
        try:
            import datatrove.executor as executors
        except ImportError:
            raise BootcampError(
                f"--executor {self.kind} needs datatrove: bootcamp python -m pip install datatrove"
            ) from None
        # The steps keep their own record of what is done, which all executors share.
        common = {"pipeline": [_Task(step, shards)], "tasks": len(shards), "skip_completed": False}
        common["logging_dir"] = str(logs)
        if self.kind == "local":
            workers = min(len(shards), self.workers or len(os.sched_getaffinity(0)))
            executors.LocalPipelineExecutor(**common, workers=workers, start_method="spawn").run()
        elif self.kind == "ray":
            _connect_to_ray()
            executors.RayPipelineExecutor(
                **common, workers=self.workers or -1, mem_per_cpu_gb=self.memory_gb
            ).run()
        else:
            self._run_on_slurm(executors.SlurmPipelineExecutor, common, name)

    def _run_on_slurm(self, executor: Any, common: dict[str, Any], name: str) -> None:
        if any(character.isspace() for character in common["logging_dir"]):
            raise BootcampError(
                "datatrove's Slurm scripts cannot have a space in --output. Rename it."
            )
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            raise BootcampError(
                "--executor slurm submits its own arrays. Run it outside an array job."
            )
        _wait_for_jobs(name)  # those of a driver that was killed may still be at work
        job = executor(
            **common,
            workers=self.workers or -1,
            job_name=name,
            partition=self.partition,
            time=self.time,
            qos=None,
            mem_per_cpu_gb=self.memory_gb,
            sbatch_args={"account": self.account} if self.account else None,
            env_command=f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
        )
        job.launch_merge_stats = _nothing  # a further job, for statistics that we do not keep
        try:
            job.run()
        except subprocess.CalledProcessError as error:
            raise BootcampError(
                "sbatch refused the job. Check --partition, --time and --account."
            ) from error
        _wait_for_jobs(name)


@dataclass(frozen=True)
class _Task:
    """Our step in the shape of one of datatrove's."""

    step: Callable[[int], None]
    shards: list[int]

    def __post_init__(self) -> None:
        from loguru import logger

        logger.disable("datatrove")  # it prints a page for each task; errors are raised anyway

    def __reduce__(self) -> tuple[Any, ...]:
        return _Task, (self.step, self.shards)  # so that the above runs in each worker too

    def __call__(self, data: object, rank: int = 0, world_size: int = 1) -> None:
        self.step(self.shards[rank])


def _nothing() -> None:
    pass


def _wait_for_jobs(name: str) -> None:
    pause = 0.5
    while True:
        try:
            queue = subprocess.check_output(["squeue", "--noheader", "--me", f"--name={name}"])
        except (OSError, subprocess.CalledProcessError) as error:
            raise BootcampError(f"Cannot ask Slurm ({error}). Run this on a login node.") from error
        if not queue.strip():
            return
        time.sleep(pause := min(30, pause * 1.2))


def _connect_to_ray() -> None:
    """Only to a cluster that is running: starting one is its owner's business."""
    try:
        import ray
    except ImportError:
        raise BootcampError(
            "--executor ray needs Ray: bootcamp python -m pip install ray"
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
        except ConnectionError:
            raise BootcampError(
                "No Ray cluster was found. Set RAY_ADDRESS, or start one with `ray start --head`."
            ) from None
