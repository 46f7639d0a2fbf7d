"""A config checked against the files that it names. All that can be refused is refused here,
in a second, before a rank starts or a queue is waited for."""

import importlib.util
import os
from dataclasses import dataclass, fields
from pathlib import Path

from data_prep.errors import BootcampError
from data_prep.tokenizer import Tokenizer
from data_prep.tokenizer_types import load_tokenizer
from labs.estimate import Setup
from labs.spec.options import flag
from labs.train.checkpoints import Checkpoint, find_checkpoint, require_checkpoint, saved_steps
from labs.train.config import OptimizerOptions, TrainConfig
from labs.train.spans import require_sentinels
from labs.train.splits import Split, plan_splits


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    tokenizer: Tokenizer
    train: Split
    valid: Split | None
    test: Split | None
    start: Checkpoint | None
    resumes: bool  # False when `start` only lends its weights
    remarks: tuple[str, ...]

    @property
    def save(self) -> Path | None:
        return Path(self.config.save).expanduser() if self.config.save else None

    @property
    def setup(self) -> Setup:
        """For the estimator."""
        config, names = self.config, {entry.name for entry in fields(Setup)}
        settings = {name: value for name, value in config.changed().items() if name in names}
        fp32 = not (config.bf16 or config.fp16)
        return Setup(**settings, vocab_size=self.tokenizer.vocab_size, fp32=fp32)


def starting_point(
    load: str | Path | None,
    save: str | Path | None,
    step: int | None,
    pretrained: str | Path | None,
) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to start from, and whether it is --load's."""
    if load and (found := find_checkpoint(load, step)):
        return found, True
    # One script can start and resume a run with --save D --load D. Any other empty --load is a
    # typo.
    if load and not _same(load, save):
        require_checkpoint(load, step)
    if step is not None:
        raise BootcampError("--ckpt-step needs a --load folder that holds that step.")
    return (require_checkpoint(pretrained) if pretrained else None), False


def plan_job(config: TrainConfig) -> Job:
    start, loaded = starting_point(
        config.load, config.save, config.ckpt_step, config.pretrained_checkpoint
    )
    resumes = loaded and not config.finetune
    if start and resumes and start.batch_size and config.global_batch_size is None:
        # The default follows the layout. Here that would move the end of the schedule.
        config = config.replace(global_batch_size=start.batch_size)
    tokenizer = _tokenizer(config, start)
    if config.model_type == "t5":
        require_sentinels(config, tokenizer)
    train, valid, test = plan_splits(config, tokenizer)
    if config.train_epochs:
        tokens = int(config.train_epochs * (sum(train.tokens) - 1))
        config = config.replace(train_epochs=None, train_tokens=max(1, tokens))
    if start:
        _require_same_model(config, start)
    if config.save:
        _require_own_folder(Path(config.save).expanduser(), start if resumes else None)
    if config.early_stopping_patience and not (valid and config.save):
        raise BootcampError(
            "--early-stopping-patience needs --save and a validation split to evaluate."
        )
    if config.wandb_project and importlib.util.find_spec("wandb") is None:
        raise BootcampError(
            "--wandb-project needs wandb. Install it: bootcamp python -m pip install wandb"
        )
    remarks = _resume_remarks(config, start, train) if start and resumes else []
    if not config.save and (config.save_interval or config.exit_interval):
        remarks.append("There is no --save folder, so no checkpoint will be written.")
    return Job(config, tokenizer, train, valid, test, start, resumes, tuple(remarks))


def _same(a: str | Path, b: str | Path | None) -> bool:
    return b is not None and Path(a).expanduser().resolve() == Path(b).expanduser().resolve()


def _tokenizer(config: TrainConfig, start: Checkpoint | None) -> Tokenizer:
    files = (config.vocab_file, config.merge_file, config.tokenizer_model)
    if start and not any(files):
        return start.tokenizer()
    tokenizer = load_tokenizer(config.tokenizer_type, *files, config.vocab_extra_ids)
    if start and start.tokenizer().fingerprint != tokenizer.fingerprint:
        raise BootcampError(
            f"{start.path} was trained with another vocabulary. Leave the tokenizer flags out "
            "to use the checkpoint's own, and preprocess the data with that."
        )
    return tokenizer


def _require_same_model(config: TrainConfig, start: Checkpoint) -> None:
    ours = config.architecture()
    for name, theirs in start.model.architecture().items():
        if ours[name] != theirs:
            raise BootcampError(
                f"{start.path} holds a model with {flag(name)} {theirs}, not {ours[name]}. "
                "Use the checkpoint's value, or leave the shape flags out."
            )


def _require_own_folder(save: Path, resumed: Checkpoint | None) -> None:
    existing = next(
        folder for folder in (save, *save.absolute().parents) if os.access(folder, os.F_OK)
    )
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BootcampError(f"Cannot write to --save {save}. Choose a folder of your own.")
    if not saved_steps(save):
        return
    latest = require_checkpoint(save)
    if not (resumed and _same(resumed.path, latest.path)):
        raise BootcampError(
            f"{save} already holds a run, at step {latest.progress.iteration}. To go on with it, "
            "give that folder as --load too. For any other start, --save to a new folder."
        )


def _resume_remarks(config: TrainConfig, start: Checkpoint, train: Split) -> list[str]:
    if start.progress.iteration == 0:
        return []
    now = config.settings()
    changed = [
        f"{flag(entry.name)} {start.settings[entry.name]} -> {now[entry.name]}"
        for entry in fields(OptimizerOptions)
        if entry.name in start.settings
        and (start.settings[entry.name] or None) != (_as_json(now[entry.name]) or None)
    ]
    for name, then, today in [
        ("--global-batch-size", start.batch_size, config.batch_size),
        ("--seq-length", start.settings["seq_length"], config.seq_length),
    ]:
        changed += [f"{name} {then} -> {today}"] if then != today else []
    remarks = [f"Changed since the checkpoint: {', '.join(changed)}."] if changed else []
    decayed = start.progress.samples >= config.decay_samples and config.lr_decay_style != "constant"
    if decayed and start.progress.iteration < config.iterations:
        remarks.append(
            f"The decay is over, so the rest of the run has --min-lr {config.final_lr:g}. "
            "Megatron's schedule counts samples: --lr-decay-samples moves its end."
        )
    if start.data_fingerprint != train.fingerprint:
        remarks.append(
            "The training data is not the checkpoint's. For a new run on it, add --finetune."
        )
    if start.optimizer is None and not config.no_load_optim:
        remarks.append("The checkpoint holds weights only, so the optimizer starts afresh.")
    return remarks


def _as_json(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
