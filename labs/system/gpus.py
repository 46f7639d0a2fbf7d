"""What nvidia-smi says about the GPUs and the links between them."""

import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory_gib: float | None  # unknown where GPU and CPU share their memory
    driver: str


@dataclass(frozen=True)
class Nvlink:
    state: str  # "up", "partly down", "down" or "absent"
    links_up: int
    links_down: int
    gb_s_per_gpu: float  # one direction, on the GPU with the least


def run_tool(*command: str, timeout_s: float = 20) -> tuple[bool, str]:
    """Whether a command succeeded, and all that it printed. A wedged driver does not hang us."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {timeout_s:.0f} s"
    except OSError as error:
        return False, str(error)
    return done.returncode == 0, done.stdout + done.stderr


def query_gpus() -> tuple[bool, str]:
    fields = "index,uuid,name,memory.total,driver_version"
    return run_tool("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits")


def parse_gpus(text: str) -> list[Gpu]:
    rows = [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]
    return [
        Gpu(int(index), uuid, name, int(mib) / 1024 if mib.isdigit() else None, driver)
        for index, uuid, name, mib, driver in (row for row in rows if len(row) == 5)
        if index.isdigit()
    ]


def visible(gpus: list[Gpu]) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names nothing."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return gpus
    chosen = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if entry.startswith("MIG-"):  # a process can use one slice only
            return gpus[:1]
        named = [
            gpu
            for gpu in gpus
            if entry == str(gpu.index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if not named:
            break
        chosen.append(named[0])
    return chosen


def torch_cuda_version() -> str | None:
    """Read from PyTorch's version file, which takes milliseconds where importing takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    text = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"""^cuda\b[^=]*=\s*['"]([\d.]+)""", text, re.MULTILINE)
    return found[1] if found else None


def usable_gpus() -> list[Gpu]:
    """Visible GPUs, provided that this PyTorch was built to use them."""
    return visible(parse_gpus(query_gpus()[1])) if torch_cuda_version() else []


def parse_nvlink(text: str) -> Nvlink:
    """From `nvidia-smi nvlink --status`."""
    speeds: list[float] = []
    up = down = 0
    for section in re.split(r"^GPU \d+:", text, flags=re.MULTILINE)[1:] or [text]:
        rates = [float(rate) for rate in re.findall(r"Link \d+: *([\d.]+) *GB/s", section)]
        up += len(rates)
        down += len(re.findall(r"Link \d+: *<inactive>", section, re.IGNORECASE))
        speeds.append(sum(rates))
    any_down = down > 0 or "all links are inactive" in text.lower()
    states = {(True, False): "up", (True, True): "partly down", (False, True): "down"}
    return Nvlink(states.get((up > 0, any_down), "absent"), up, down, min(speeds))


def parse_topology(text: str) -> dict[tuple[int, int], str]:
    """From `nvidia-smi topo -m`: how each pair of GPUs is joined, such as NV12 or PHB."""
    rows = [line.split() for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines()]
    rows = [row for row in rows if row and re.fullmatch(r"GPU\d+", row[0]) and "X" in row]
    numbers = [int(row[0].removeprefix("GPU")) for row in rows]
    return {
        (a, b): link
        for a, row in zip(numbers, rows, strict=True)
        for b, link in zip(numbers, row[1:], strict=False)
        if a < b
    }
