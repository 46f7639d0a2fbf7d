"""What a checkpoint folder holds, read without torch. `state.py` writes and loads the tensors.

SAVE/latest_checkpointed_iteration.txt     as Megatron names it
SAVE/best_checkpointed_iteration.txt       with early stopping
SAVE/iter_0000100/                         a Megatron distributed checkpoint, with
    bootcamp.json, tokenizer.json          our manifest and the vocabulary
"""

import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from data_prep.atomic import write_text
from data_prep.errors import BootcampError
from data_prep.inputs import PathLike
from data_prep.stored import stored_json
from data_prep.tokenizer import Tokenizer
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec

FORMAT_VERSION = 1
MANIFEST = "bootcamp.json"
LATEST = "latest_checkpointed_iteration.txt"
BEST = "best_checkpointed_iteration.txt"


@dataclass
class Progress:
    """How far a run has come. The schedule, data position and dropout all follow from this."""

    iteration: int = 0
    samples: int = 0
    best_loss: float | None = None
    best_iteration: int | None = None
    stale_evaluations: int = 0


@dataclass(frozen=True)
class OptimizerRecord:
    """The optimizer's state other than tensors."""

    adam_steps: int
    has_masters: bool
    loss_scaler: dict[str, float] | None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: dict[str, Any]
    progress: Progress = field(default_factory=Progress)
    optimizer: OptimizerRecord | None = None
    data_fingerprint: str | None = None

    @property
    def model_settings(self) -> dict[str, Any]:
        """To build a TrainConfig on. Learned positions stay as many if --seq-length changes."""
        names = {entry.name for entry in fields(ModelSpec)}
        shape = {name: value for name, value in self.settings.items() if name in names}
        spec = ModelSpec(**shape)
        if spec.position_embedding_type == "learned_absolute":
            shape["max_position_embeddings"] = spec.positions
        return shape

    @property
    def model(self) -> ModelSpec:
        return ModelSpec(**self.model_settings)

    @property
    def batch_size(self) -> int | None:
        """The run's global batch. None for a model that was imported, not trained."""
        names = {entry.name for entry in fields(Layout)} & set(self.settings)
        return Layout(**{name: self.settings[name] for name in names}).batch_size if names else None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.path)

    def write_manifest(self, folder: Path) -> None:
        sizes = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
        manifest = {"version": FORMAT_VERSION, **asdict(self), "files": sizes}
        del manifest["path"]
        write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def step_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_steps(root: Path) -> list[int]:
    found = (re.fullmatch(r"iter_(\d+)", folder.name) for folder in root.glob("iter_*"))
    return sorted(int(match[1]) for match in found if match)


def find_checkpoint(load: PathLike, step: int | None = None) -> Checkpoint | None:
    """`load` is a --save folder or one iter_ folder in it. None if it holds no checkpoint."""
    root = Path(load).expanduser()
    if step is None and ((root / MANIFEST).exists() or (root / "metadata.json").exists()):
        return _read(root)
    steps = saved_steps(root)
    if not steps and not (root / LATEST).exists():
        return None
    if step is None:
        marked = (
            (root / LATEST).read_text(errors="replace").strip() if (root / LATEST).exists() else ""
        )
        step = int(marked) if marked.isdecimal() else max(steps, default=0)
    if step not in steps:
        raise BootcampError(
            f"{root} has no checkpoint of step {step}. It has: "
            f"{', '.join(map(str, steps)) or 'none'}. "
            "Choose one with --ckpt-step."
        )
    return _read(step_folder(root, step))


def require_checkpoint(load: PathLike, step: int | None = None) -> Checkpoint:
    checkpoint = find_checkpoint(load, step)
    if checkpoint is None:
        fix = "Give a folder that `bootcamp train --save` wrote"
        if (Path(load) / "config.json").exists():
            fix = "It looks like a Hugging Face model: convert it with `bootcamp import` first"
        raise BootcampError(f"{load} holds no checkpoint. {fix}.")
    return checkpoint


def _read(folder: Path) -> Checkpoint:
    earlier = "Copy it again, or choose an earlier step with --ckpt-step."
    if not (folder / MANIFEST).exists():
        raise BootcampError(
            f"{folder} has no {MANIFEST}: another trainer wrote it, or it is incomplete. {earlier}"
        )
    with stored_json(folder / MANIFEST, FORMAT_VERSION, "is damaged", earlier) as manifest:
        optimizer = manifest.get("optimizer")
        checkpoint = Checkpoint(
            folder,
            dict(manifest["settings"]),
            Progress(**manifest["progress"]),
            optimizer and OptimizerRecord(**optimizer),
            manifest["data_fingerprint"],
        )
        sizes = dict(manifest["files"])
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise BootcampError(f"{folder} is damaged: {name} is missing or cut short. {earlier}")
    return checkpoint
