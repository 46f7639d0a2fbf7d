"""A check-up of the machine, with a fix for each problem. Having no GPU is not a problem."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from labs.system import gpus, nsys
from labs.system.paths import cache, workspace
from labs.system.tier import cpu_cores, tier

MIN_DISK_GIB = 5
MIN_MEMORY_GIB = 7  # what a machine sold with 8 reports

_VERSIONS = {  # the releases that pyproject.toml allows
    "megatron-core": ("0.21.0",),
    "torch": ("2.11.", "2.12.", "2.13.", "2.14."),
    "tokenizers": ("0.23.",),
    "gigatoken": ("0.10.",),
}
_REBUILD = "Delete .bootcamp-env and run ./bootcamp again, or reinstall the package with pip."


@dataclass(frozen=True)
class Finding:
    topic: str
    status: str  # "ok", "note" (works, with less), "warning" or "problem" (labs will fail)
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Report:
    tier: str
    gpus: tuple[gpus.Gpu, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"{finding.status:8}{finding.topic:15}{finding.detail}")
            if finding.fix:
                lines.append(f"{'':23}-> {finding.fix}")
        return "\n".join([*lines, "", f"Size tier: {self.tier} (BOOTCAMP_TIER overrides it)"])


def doctor() -> Report:
    answered, listing = gpus.query_gpus()
    present = gpus.parse_gpus(listing)
    visible = gpus.visible(present)
    findings = [_cpu(), _gpus(answered, listing, present, visible)]
    if len(visible) > 1:
        findings.append(nvlink_finding(gpus.run_tool("nvidia-smi", "nvlink", "--status")[1]))
        topology = gpus.run_tool("nvidia-smi", "topo", "-m")[1]
        findings.append(topology_finding(topology, {gpu.index for gpu in visible}))
    findings.append(_nsys())
    findings.append(_disk("workspace", workspace(), "BOOTCAMP_WORKSPACE"))
    findings.append(_disk("cache", cache(), "BOOTCAMP_CACHE"))
    return Report(tier(), tuple(visible), (*findings, *_versions()))


def _cpu() -> Finding:
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    detail = f"{cpu_cores()} cores, {memory_gib:.0f} GiB of memory, {platform.machine()}"
    if memory_gib < MIN_MEMORY_GIB:
        fix = "Several ranks need 8 GiB. Under WSL2 or Docker, raise the memory limit."
        return Finding("CPU", "warning", detail, fix)
    return Finding("CPU", "ok", detail)


def _gpus(
    answered: bool, listing: str, present: list[gpus.Gpu], visible: list[gpus.Gpu]
) -> Finding:
    if not answered and not present and shutil.which("nvidia-smi"):
        reason = listing.strip().partition("\n")[0]
        fix = (
            "If this machine has a GPU, reboot or reinstall its driver. Until then the CPU is used."
        )
        return Finding("GPU", "warning", f"nvidia-smi failed: {reason}", fix)
    if not present:
        return Finding("GPU", "note", "none; every lab runs on the CPU, at a smaller size")
    if not visible:
        detail = f"{len(present)} present, but hidden by CUDA_VISIBLE_DEVICES"
        return Finding("GPU", "warning", detail, "Unset CUDA_VISIBLE_DEVICES to use them.")
    names = [f"{g.name} ({g.memory_gib:.0f} GiB)" if g.memory_gib else g.name for g in visible]
    detail = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    detail += f", driver {visible[0].driver}"
    cuda = gpus.torch_cuda_version()
    if cuda is None:
        fix = f"This PyTorch is a CPU build, installed where no GPU was seen. {_REBUILD}"
        return Finding("GPU", "warning", detail, fix)
    oldest_driver = {"12": 525, "13": 580}.get(cuda.partition(".")[0], 0)
    if int(visible[0].driver.partition(".")[0]) < oldest_driver:
        fix = f"PyTorch's CUDA {cuda} needs driver {oldest_driver} or newer. Upgrade the driver."
        return Finding("GPU", "problem", detail, fix)
    return Finding("GPU", "ok", f"{detail}, CUDA {cuda}")


def nvlink_finding(status: str) -> Finding:
    link = gpus.parse_nvlink(status)
    if link.state == "up":
        detail = f"{link.links_up} links up, {link.gb_s_per_gpu:.0f} GB/s a GPU each way"
        return Finding("NVLink", "ok", detail)
    if link.state == "absent":
        return Finding(
            "NVLink", "note", "absent; the GPUs talk over PCIe, so tensor parallelism is slower"
        )
    if link.state == "down":
        fix = (
            "PCIe cards need a bridge fitted. On an SXM board, start nvidia-fabricmanager "
            "or reboot."
        )
        return Finding("NVLink", "warning", "down: the GPUs have links, but none is active", fix)
    fix = (
        "Normal on a board that wires only some links. Otherwise reseat the bridge, or show an "
        "administrator `nvidia-smi nvlink --status`."
    )
    return Finding("NVLink", "warning", f"partly down: only {link.links_up} links are active", fix)


def topology_finding(matrix: str, indices: set[int]) -> Finding:
    pairs = {
        pair: link for pair, link in gpus.parse_topology(matrix).items() if set(pair) <= indices
    }
    if not pairs:
        return Finding("topology", "note", "`nvidia-smi topo -m` gave no matrix (usual under WSL2)")
    kinds = " or ".join(sorted(set(pairs.values())))
    fast = [pair for pair, link in pairs.items() if link.startswith("NV")]
    if len(fast) == len(pairs):
        return Finding("topology", "ok", f"every pair of GPUs is joined by NVLink ({kinds})")
    if fast:
        fix = (
            f"For tensor parallelism pick a joined pair: "
            f"CUDA_VISIBLE_DEVICES={fast[0][0]},{fast[0][1]}."
        )
        return Finding("topology", "note", f"only some pairs are joined by NVLink ({kinds})", fix)
    fix = "Prefer data or pipeline parallelism to tensor parallelism here."
    return Finding("topology", "note", f"the GPUs are joined by PCIe ({kinds})", fix)


def _nsys() -> Finding:
    path = nsys.find_nsys()
    if path is None:
        fix = f"Profiling falls back on PyTorch's profiler. {nsys.INSTALL}."
        return Finding("nsys", "note", "not found", fix)
    works, version = gpus.run_tool(str(path), "--version")
    if not works:
        return Finding("nsys", "warning", f"does not start: {version.strip()}", "Reinstall it.")
    if not nsys.sampling_works(gpus.run_tool(str(path), "status", "-e")[1]):
        fix = "Timelines work without it. To allow it: sudo sysctl kernel.perf_event_paranoid=2"
        return Finding("nsys", "note", f"{version.strip()}, without CPU sampling", fix)
    return Finding("nsys", "ok", version.strip())


def _disk(topic: str, path: Path, variable: str) -> Finding:
    existing = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        # A cache that someone else has filled can be read-only.
        status = "note" if topic == "cache" and path.is_dir() else "problem"
        return Finding(
            topic, status, f"cannot write to {path}", f"Set {variable} to your own folder."
        )
    free_gib = shutil.disk_usage(existing).free / 2**30
    detail = f"{free_gib:.0f} GiB free"
    if free_gib < MIN_DISK_GIB:
        fix = f"Free {MIN_DISK_GIB} GiB at {path}, or set {variable} to a larger disk."
        return Finding(topic, "warning" if free_gib > 1 else "problem", detail, fix)
    return Finding(topic, "ok", detail)


def _versions() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    for package, allowed in _VERSIONS.items():
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, "problem", "not installed", _REBUILD)
            continue
        if version.startswith(allowed):
            yield Finding(package, "ok", version)
        else:
            wanted = ", ".join(release.rstrip(".") for release in allowed)
            yield Finding(package, "problem", f"{version}, but {wanted} is needed", _REBUILD)
