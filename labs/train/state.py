"""Saving and loading tensors through Megatron's distributed checkpointing.

Only tensors go there, each under its name in the whole model. The few other values are in our
manifest. So a checkpoint loads under any layout, precision and learning rate, with the distributed
optimizer on or off.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import LocalNonpersistentObject
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch.distributed.checkpoint import CheckpointException

from data_prep.atomic import write_files, write_text
from data_prep.errors import BootcampError
from data_prep.tokenizer import Tokenizer
from labs.model.weights import sharding_metadata
from labs.train.checkpoints import LATEST, Checkpoint, OptimizerRecord

_MASTER = "optimizer.state.fp32_param."
_TENSORS = (ShardedTensor, ShardedTensorFactory)


def save(
    checkpoint: Checkpoint, models: Sequence[Any], tokenizer: Tokenizer, optimizer: Any = None
) -> None:
    """All ranks call this. The folder gets its name only when everything is on disk."""
    root = checkpoint.path.parent
    partial = root / ".saving"
    state: dict[str, Any] = {"model": _model_state(models)}
    if optimizer is not None:
        state["optimizer"] = _optimizer_state(optimizer, models, loading=False)
        checkpoint = replace(checkpoint, optimizer=_record(optimizer, state["optimizer"]))
    try:
        if dist.get_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        dist.barrier()
        dist_checkpointing.save(_tensors_only(state), str(partial))
        if dist.get_rank() == 0:
            write_files(partial, tokenizer.files())
            checkpoint.write_manifest(partial)
            _sync(*partial.iterdir(), partial)
            if checkpoint.path.exists():  # left by a run that was killed before it marked this
                checkpoint.path.rename(partial / "superseded")
                shutil.rmtree(partial / "superseded")
            partial.rename(checkpoint.path)
            _sync(root)
            write_text(root / LATEST, str(checkpoint.progress.iteration))
    except (OSError, CheckpointException) as error:
        shutil.rmtree(partial, ignore_errors=True)
        reason = str(error).strip().rpartition("\n")[2]
        raise BootcampError(
            f"Could not save to {root} ({reason}). Earlier checkpoints are whole. "
            "Check the free space, then resume with --load."
        ) from error
    dist.barrier()


def load_weights(checkpoint: Checkpoint, models: Sequence[Any]) -> None:
    loaded = _load(_model_state(models), checkpoint)
    for chunk, model in enumerate(models):
        model.load_state_dict(loaded[f"chunk{chunk}"])


def load_optimizer(checkpoint: Checkpoint, models: Sequence[Any], optimizer: Any) -> None:
    record = checkpoint.optimizer
    assert record is not None
    template = _optimizer_state(optimizer, models, loading=True)
    if not record.has_masters:  # an fp32 run: its weights are the masters
        for tensor in _tensors(template):
            tensor.key = tensor.key.removeprefix(_MASTER)
    optimizer.load_state_dict(_load({"optimizer": template}, checkpoint)["optimizer"])
    for part in _parts(optimizer):
        # A tensor each: Megatron's distributed optimizer would leave all sharing one, which
        # Adam then advances once a parameter.
        for parameter, state in part.optimizer.state.items():
            state["step"] = _step_count(record.adam_steps, parameter, part)
        scaler = getattr(part, "grad_scaler", None)
        if record.loss_scaler and scaler is not None and scaler.state_dict():
            scale = scaler.scale.new_tensor([record.loss_scaler["scale"]])
            scaler.load_state_dict({**record.loss_scaler, "scale": scale})


def _load(template: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    return dist_checkpointing.load(
        _tensors_only(template), str(checkpoint.path), validate_access_integrity=False
    )


def _model_state(models: Sequence[Any]) -> dict[str, Any]:
    state = {
        f"chunk{chunk}": model.sharded_state_dict(metadata=sharding_metadata())
        for chunk, model in enumerate(models)
    }
    for tensor in _tensors(state):  # the vocabulary's padding depends on the layout
        if "output_layer" in tensor.key:
            tensor.allow_shape_mismatch = True
    return state


def _optimizer_state(optimizer: Any, models: Sequence[Any], loading: bool) -> dict[Any, Any]:
    for part in _parts(optimizer):  # Adam makes its state on the first step; Megatron needs it now
        for group in part.optimizer.param_groups:
            for parameter in group["params"]:
                if not part.optimizer.state[parameter]:
                    part.optimizer.state[parameter].update(
                        step=_step_count(0, parameter, part),
                        exp_avg=torch.zeros_like(parameter),
                        exp_avg_sq=torch.zeros_like(parameter),
                    )
    metadata = {
        **sharding_metadata(),
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
        "checkpoint_version": 3.1,
    }
    state = optimizer.sharded_state_dict(
        _model_state(models), is_loading=loading, metadata=metadata
    )
    for tensor in _tensors(state):  # the distributed optimizer has its own name for masters
        tensor.key = tensor.key.replace("optimizer.state.param.", _MASTER)
    return state


def _step_count(steps: int, parameter: torch.Tensor, part: Any) -> torch.Tensor:
    """Fused Adam keeps it beside the parameter, and the plain one on the host."""
    fused = part.optimizer.param_groups[0]["fused"]
    return torch.tensor(float(steps), device=parameter.device if fused else "cpu")


def _record(optimizer: Any, state: dict[Any, Any]) -> OptimizerRecord:
    parts = _parts(optimizer)
    steps = (int(adam["step"]) for part in parts for adam in part.optimizer.state.values())
    scaler = getattr(parts[0], "grad_scaler", None)
    scaler_state = scaler.state_dict() if scaler else {}
    return OptimizerRecord(
        adam_steps=next(steps),
        has_masters=any(tensor.key.startswith(_MASTER) for tensor in _tensors(state)),
        loss_scaler={name: float(value) for name, value in scaler_state.items()} or None,
    )


def _parts(optimizer: Any) -> list[Any]:
    """Experts have an optimizer of their own."""
    return [part for part in optimizer.chained_optimizers if part.optimizer is not None]


def _tensors(state: dict[Any, Any]) -> list[Any]:
    return [value for value in nested_values(state) if isinstance(value, _TENSORS)]


def _tensors_only(state: dict[str, Any]) -> dict[str, Any]:
    """Other values are not saved, and come back from a load as this run has them."""

    def keep_local(value: Any) -> Any:
        if isinstance(value, (*_TENSORS, LocalNonpersistentObject)):
            return value
        return LocalNonpersistentObject(value.data if isinstance(value, ShardedObject) else value)

    dict_list_map_inplace(keep_local, state)
    return state


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
