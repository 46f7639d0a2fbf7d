"""What each GPU can do at best. Figures are dense: datasheets headline twice as much, for
sparsity."""

import json
import math
import re
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path

from data_prep.errors import BootcampError
from data_prep.stored import stored_json
from labs.spec.options import one_of

FORMAT_VERSION = 1

_BEKMAN = "stas00/ml-engineering@744d01e, compute/accelerator and network"
_SPECS = "winston-zhang-orz/gpu-specs, specs.md"
_NANOCHAT = "karpathy/nanochat, nanochat/common.py"
_UNCHECKED = "from memory, not checked:"
_TYPICAL_MATMUL = 0.8  # of the peak, where no measurement is published


def usable_gib(memory_gib: float) -> float:
    """For tensors: less the driver's and NCCL's share, and gaps in the allocator."""
    return 0.95 * memory_gib - 1


@dataclass(frozen=True)
class GpuSpec:
    name: str
    tflops: float  # 16-bit matrix multiplication
    source: str
    matmul_tflops: float | None  # the best that has been measured
    fp32_tflops: float  # without tensor cores
    memory_gib: float
    memory_gb_s: float
    link_gb_s: float  # to the other GPUs of a node, one way: NVLink, or else PCIe
    network_gb_s: float  # one card a GPU, of the same generation
    slowdown: float = 1.0  # of a real step against the model's, from `calibrate`

    @property
    def best_matmul_tflops(self) -> float:
        return self.matmul_tflops or _TYPICAL_MATMUL * self.tflops

    @property
    def usable_gib(self) -> float:
        return usable_gib(self.memory_gib)

    def as_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"


_A100 = GpuSpec("A100 80GB", 312, _BEKMAN, 271.2, 19.5, 80, 2000, 300, 25)
_H100 = GpuSpec("H100", 989, _BEKMAN, 794.5, 67, 80, 3350, 450, 50)
_V100 = GpuSpec("V100 32GB", 125, _SPECS, None, 15.7, 32, 900, 150, 12.5)
GPUS = (  # a bare name means the first that has it
    _V100,
    replace(_V100, name="V100 16GB", memory_gib=16),
    _A100,
    replace(
        _A100,
        name="A100 40GB",
        memory_gib=40,
        memory_gb_s=1555,
        source=f"{_SPECS}; {_UNCHECKED} memory bandwidth",
    ),
    _H100,
    GpuSpec("H100 PCIe", 756, _BEKMAN, None, 51, 80, 2000, 64, 50),
    replace(_H100, name="H200", memory_gib=140, memory_gb_s=4800),
    GpuSpec("B200", 2250, _BEKMAN, 1745, 75, 179, 8000, 900, 50),
    GpuSpec("L4", 121, f"{_NANOCHAT}; {_SPECS}", None, 30.3, 22.5, 300, 32, 12.5),
    GpuSpec("T4", 65, _SPECS, None, 8.1, 15, 300, 16, 12.5),
    GpuSpec("RTX 4090", 165.2, f"{_NANOCHAT}; {_UNCHECKED} memory", None, 82.6, 24, 1010, 32, 12.5),
)
"""`source` covers the 16-bit peak, matmul, memory and NVLink. The fp32 peaks, and the nominal
rates of PCIe and of InfiniBand (EDR, HDR, NDR), are from memory and have not been checked."""


def _words(name: str) -> set[str]:
    spaced = re.sub(r"[-_:/]", " ", name.upper()).replace("RTX", "RTX ")
    return set(re.sub(r"\b(\d\d+) ?(GB|GIB|G)\b", r"\1GB", spaced).split())


def find_gpu(device_name: str) -> GpuSpec | None:
    """By the name that the driver reports. An unknown card is never taken for a known one."""
    words = _words(device_name)
    if words & {"NVL", "MIG", "LAPTOP"}:  # the same chip with another peak
        return None
    exact = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    sized = any(word.endswith("GB") for word in words)
    bare = [gpu for gpu in GPUS if not sized and gpu.name.split()[0] in words - {"RTX"}]
    return max(exact, key=lambda gpu: len(gpu.name), default=next(iter(bare), None))


def require_gpu(name: str) -> GpuSpec:
    """A name from the table, or a file that `calibrate` wrote."""
    if name.lower().endswith(".json"):
        return _read(Path(name).expanduser())
    gpu, words = find_gpu(name), _words(name)
    sizes = [int(word[:-2]) for word in words if re.fullmatch(r"\d+GB", word)]
    if (
        gpu is None
        or ("PCIE" in words and "PCIe" not in gpu.name and "100" in gpu.name)
        or any(abs(size - gpu.memory_gib) > 2 for size in sizes)
    ):
        raise BootcampError(
            f"The GPU {name!r} is not in the table. Use {one_of([gpu.name for gpu in GPUS])}; or "
            "measure yours with `bootcamp calibrate`; or give --tflops in place of --gpu."
        )
    return gpu


def _read(path: Path) -> GpuSpec:
    fix = "Correct it, or write one with `bootcamp calibrate`."
    with stored_json(path, FORMAT_VERSION, "does not describe a GPU", fix) as values:
        known = {field.name: field for field in fields(GpuSpec)}
        for name, field in known.items():
            if field.default is MISSING and name not in values:
                raise KeyError(name)
        for name, value in values.items():
            if name not in known:
                raise ValueError(f"{name!r} is not a known key")
            unmeasured = name == "matmul_tflops" and value is None
            if known[name].type is str:
                if not isinstance(value, str):
                    raise ValueError(f"{name} is {json.dumps(value)}, not text")
            elif not (unmeasured or (isinstance(value, int | float) and 0 < value < math.inf)):
                raise ValueError(f"{name} is {json.dumps(value)}, not a number above 0")
        return GpuSpec(**values)
