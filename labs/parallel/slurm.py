"""An sbatch script that runs a command under one torchrun on each node."""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import BootcampError
from labs.spec.options import Options, flag, option

_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?")


@dataclass(frozen=True, kw_only=True)
class Allocation(Options):
    """Slurm"""

    nodes: int = option("nodes to ask for", 1, least=1, most=100_000)
    gpus_per_node: int = option("GPUs on each; 0 for a CPU job", 8, most=64)
    ranks_per_node: int | None = option("(default: one a GPU, or 1)", None, least=1, most=64)
    cpus_per_rank: int = option("cores for each rank", 4, least=1, most=1024)
    time: str = option("time limit, as sbatch takes it: 90, 4:00:00 or 2-12", "4:00:00")
    job_name: str = option("also names the log", "gpt")
    partition: str | None = option("(default: the cluster's)", None)
    account: str | None = option("(default: the user's)", None)
    mem: str | None = option("memory on each node, such as 400G; 0 for all", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("job_name", "partition", "account", "mem"):
            if (value := getattr(self, name)) is not None and not re.fullmatch(r"[\w.,+-]+", value):
                raise BootcampError(
                    f"{flag(name)} {value!r} may hold only letters, digits and .,+-_"
                )
        if self.minutes <= 0:
            raise BootcampError(
                f"--time {self.time} is not a time limit. Write 90, 4:00:00 or 2-12."
            )

    @property
    def local_ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def minutes(self) -> float:
        """Slurm reads a:b as minutes and seconds, but after days as hours and minutes."""
        if not (parts := _TIME.fullmatch(self.time)):
            return 0
        days, first, second, third = (int(part or 0) for part in parts.groups())
        if parts[1] or parts[4]:
            return 1440 * days + 60 * first + second + third / 60
        return first + second / 60

    @property
    def grace_s(self) -> int:
        """How long before the limit a run is told to save."""
        return round(min(300, 6 * self.minutes))


def sbatch_script(allocation: Allocation, module: str, arguments: Sequence[Sequence[str]]) -> str:
    """Runs `python -m module`, with each of `arguments` on a line, from the current folder."""
    directives = {
        "job-name": allocation.job_name,
        "nodes": allocation.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": allocation.gpus_per_node or None,
        "cpus-per-task": allocation.cpus_per_rank * allocation.local_ranks,
        "mem": allocation.mem,
        "time": allocation.time,
        "partition": allocation.partition,
        "account": allocation.account,
        "signal": f"TERM@{allocation.grace_s}",
        "output": "%x-%j.log",
        "open-mode": "append",
    }
    header = "\n".join(
        f"#SBATCH --{name}={value}" for name, value in directives.items() if value is not None
    )
    words = "\n".join(f"    {shlex.join(line)}" for line in arguments)
    return f"""#!/usr/bin/env bash
{header}
set -euo pipefail
cd {shlex.quote(str(Path.cwd()))}

arguments=(
{words}
)

# The ranks meet at the first node. The port differs from job to job, and lies below those that
# Linux hands to outgoing connections.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR=${{MASTER_ADDR:-$first}} MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

export CUDA_DEVICE_MAX_CONNECTIONS=1 OMP_NUM_THREADS={allocation.cpus_per_rank} PYTHONNOUSERSITE=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={allocation.grace_s} # time to save after SIGTERM

# One task a node: torchrun starts that node's ranks. Single quotes leave SLURM_NODEID to each node.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    exec "$0" -P -m torch.distributed.run --nproc-per-node {allocation.local_ranks} \\
        --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \\
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m {module} "$@"
' {shlex.quote(sys.executable)} "${{arguments[@]}}"
"""
