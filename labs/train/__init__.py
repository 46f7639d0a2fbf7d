"""Training and sampling. Importing this loads no torch: that happens in the ranks."""

from labs.train.budget import budget
from labs.train.config import TrainConfig
from labs.train.exchange import export, import_model
from labs.train.from_text import prepare_text
from labs.train.generation import generate
from labs.train.metrics import read_metrics
from labs.train.result import TrainResult
from labs.train.run import train
from labs.train.sweeps import sweep
from labs.train.widths import coordinate_check

__all__ = [
    "TrainConfig",
    "TrainResult",
    "budget",
    "coordinate_check",
    "export",
    "generate",
    "import_model",
    "prepare_text",
    "read_metrics",
    "sweep",
    "train",
]
