"""The size tier: how large the labs' models and runs are on this machine."""

import os
import re
from pathlib import Path

from data_prep.errors import BootcampError
from labs.system.gpus import usable_gpus

TIERS = ("smoke", "cpu", "gpu", "multi-gpu")


def tier() -> str:
    """BOOTCAMP_TIER, or what the GPUs allow. `smoke` is for tests: it only proves that all runs."""
    chosen = os.environ.get("BOOTCAMP_TIER")
    if not chosen:
        return ("cpu", "gpu", "multi-gpu")[min(len(usable_gpus()), 2)]
    if chosen not in TIERS:
        raise BootcampError(f"BOOTCAMP_TIER={chosen} is not a tier. Use: {', '.join(TIERS)}.")
    return chosen


def by_tier[T](*, smoke: T, cpu: T, gpu: T, multi_gpu: T | None = None) -> T:
    """The value for this machine's tier. Several GPUs take `gpu` unless they have their own."""
    values = (smoke, cpu, gpu, gpu if multi_gpu is None else multi_gpu)
    return values[TIERS.index(tier())]


def cpu_cores() -> int:
    """Cores that this process may use, counting a container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:  # noqa: PTH123
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return cores
    return max(1, min(cores, round(quota / period)))


def hardware_name() -> str:
    if gpus := usable_gpus():
        return f"{len(gpus)} × {gpus[0].name}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{cpu_cores()} CPU cores ({model[1] if model else 'unknown model'})"
