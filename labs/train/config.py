"""Everything about a training run, flat and under Megatron's names and defaults."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from data_prep.errors import BootcampError
from data_prep.tokenizer_types import TOKENIZER_TYPES
from labs.parallel.launcher import BACKENDS, DEVICES
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec
from labs.spec.options import Options, flag, one_of, option
from labs.spec.presets import preset
from labs.spec.speed import Speed
from labs.train.batches import BatchSchedule, parse_ramp, parse_steps
from labs.train.checkpoints import require_checkpoint

_LENGTHS = ("train_iters", "train_samples", "train_tokens", "train_epochs")
_WARM_UPS = ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
_RIVALS = [
    _LENGTHS,
    _WARM_UPS,
    ("lr_decay_iters", "lr_decay_samples"),
    ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    ("min_lr", "min_lr_fraction"),
    ("step_batch_size_schedule", "rampup_batch_size"),
    ("data_path", "train_data_path"),
    ("bf16", "fp16"),
]
_DECAYS = ("constant", "linear", "cosine", "inverse-square-root", "WSD")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Data and tokenizer"""

    data_path: Sequence[str | Path | float] | Path = option(
        "a dataset prefix, or a blend: WEIGHT PREFIX WEIGHT PREFIX ...", ()
    )
    split: str = option("shares of the documents for training, validation and test", "969,30,1")
    train_data_path: Sequence[str | Path | float] | Path = option(
        "training data, in place of --data-path and --split", ()
    )
    valid_data_path: Sequence[str | Path | float] | Path = option(
        "validation data to go with it", ()
    )
    test_data_path: Sequence[str | Path | float] | Path = option("test data to go with it", ())
    data_cache_path: str | Path | None = option(
        "where sample indices are kept (default: beside the data)", None
    )
    eod_mask_loss: bool = option("no loss for the token that follows a document's end", False)
    mask_prob: float = option("T5: the share of tokens to hide", 0.15, least=0.01, most=0.9)
    short_seq_prob: float = option("T5: the share of samples that are cut short", 0.1, most=1)
    tokenizer_type: str | None = option("(default: from the files)", None, choices=TOKENIZER_TYPES)
    vocab_file: str | Path | None = option("vocab.json, or WordPiece's vocab.txt", None)
    merge_file: str | Path | None = option("merges.txt", None)
    tokenizer_model: str | Path | None = option("a tokenizer.json, a .model or their folder", None)
    vocab_extra_ids: int = option("sentinel tokens to add to the vocabulary", 0)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    """Length, learning rate and optimizer"""

    train_iters: int | None = option("optimizer steps in the whole run", None, least=1)
    train_samples: int | None = option("or its length in samples", None, least=1)
    train_tokens: int | None = option("or in tokens, such as 300M", None, least=1)
    train_epochs: float | None = option("or in passes over the data", None, least=1e-9, most=10**6)
    step_batch_size_schedule: str | None = option(
        'grow the batch at token counts, as "0:16 2.4B:320"', None
    )
    rampup_batch_size: Sequence[str | int] = option("or evenly: START INCREMENT SAMPLES", ())
    lr: float = option("peak learning rate", 3e-4)
    min_lr: float = option("where the decay ends", 0.0)
    min_lr_fraction: float = option("or that as a share of --lr", 0.0, most=1)
    lr_decay_style: str = option("shape of the decay", "linear", choices=_DECAYS)
    lr_decay_iters: int | None = option("steps until the decay ends (default: all)", None, least=1)
    lr_decay_samples: int | None = option("or samples", None, least=1)
    lr_warmup_iters: int = option("steps of linear warm-up", 0)
    lr_warmup_samples: int = option("or samples", 0)
    lr_warmup_fraction: float = option("or a fraction of the decay's length", 0.0, most=1)
    lr_warmup_init: float = option("where the warm-up starts", 0.0)
    lr_wsd_decay_iters: int | None = option("with WSD: steps of the final decay", None, least=1)
    lr_wsd_decay_samples: int | None = option("or samples", None, least=1)
    lr_wsd_decay_style: str = option(
        "shape of that decay",
        "exponential",
        choices=("exponential", "linear", "cosine", "minus_sqrt"),
    )
    weight_decay: float = option("AdamW's decay, on matrices only", 0.01)
    clip_grad: float = option("largest gradient norm; 0 for no clipping", 1.0)
    adam_beta1: float = option("memory of the mean gradient", 0.9, most=0.999999)
    adam_beta2: float = option("memory of the squared gradient", 0.999, most=0.999999)
    adam_eps: float = option("added to Adam's denominator", 1e-8)
    init_method_std: float = option("spread of the initial weights", 0.02)
    hidden_dropout: float = option("dropout on the residual stream", 0.1, most=0.99)
    attention_dropout: float = option("dropout on attention weights", 0.1, most=0.99)
    moe_aux_loss_coeff: float = option("weight of the loss that balances experts", 0.0)
    seed: int = option("decides weights, data order and dropout", 1234, most=2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """Device and precision"""

    device: str = option("where ranks compute", "auto", choices=DEVICES)
    distributed_backend: str | None = option(
        "(default: NCCL when each rank has a GPU)", None, choices=BACKENDS
    )
    distributed_timeout_minutes: int = option(
        "how long a rank waits for another", 10, least=1, most=10_000
    )
    bf16: bool = option("bfloat16 weights with fp32 masters", False)
    fp16: bool = option("float16 weights with fp32 masters and loss scaling", False)
    loss_scale: float | None = option("a fixed loss scale (default: dynamic)", None, least=1e-9)
    initial_loss_scale: float = option("where the dynamic scale starts", 2.0**32, least=1)
    min_loss_scale: float = option("its floor", 1.0, least=1e-9)
    loss_scale_window: int = option("good steps before it doubles", 1000, least=1)
    hysteresis: int = option("overflows before it halves", 2, least=1)
    ddp_bucket_size: int = option(
        "parameters whose gradients go in one overlapped all-reduce", 40_000_000, least=1
    )
    max_gpu_temperature: int | None = option(
        "pause while a GPU is hotter than this, in °C", None, least=40, most=120
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """Logging and evaluation"""

    log_interval: int = option("steps between progress lines; 0 for none", 10)
    eval_interval: int = option(
        "steps between evaluations, besides the one at the end", 1000, least=1
    )
    eval_iters: int = option("global batches in an evaluation; 0 for none", 100)
    full_validation: bool = option("evaluate every held-out token once instead", False)
    early_stopping_patience: int | None = option(
        "stop after this many evaluations without a new best, and keep the best", None, least=1
    )
    metrics_file: str | Path | None = option("JSON Lines (default: metrics.jsonl in --save)", None)
    tensorboard_dir: str | Path | None = option("write TensorBoard events here", None)
    tensorboard_log_interval: int = option("steps between TensorBoard and wandb points", 1, least=1)
    wandb_project: str | None = option("log to this wandb project", None)
    wandb_exp_name: str | None = option("name of the wandb run", None)
    wandb_entity: str | None = option("its team", None)
    wandb_save_dir: str | Path | None = option("wandb's local folder (default: --save)", None)
    peak_tflops: float | None = option(
        "one device's peak, for MFU on unlisted hardware", None, least=1e-6
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    """Saving, loading and stopping"""

    save: str | Path | None = option("folder for checkpoints", None)
    save_interval: int | None = option(
        "steps between saves, besides the one at the end", None, least=1
    )
    no_save_optim: bool = option("save weights only", False)
    load: str | Path | None = option("resume from the latest checkpoint in this folder", None)
    ckpt_step: int | None = option("or from this step", None)
    no_load_optim: bool = option("resume with a fresh optimizer", False)
    finetune: bool = option("take only the weights, and count steps from 0", False)
    pretrained_checkpoint: str | Path | None = option(
        "weights to start from when --load holds no checkpoint yet", None
    )
    exit_interval: int | None = option("save and stop at a multiple of this step", None, least=1)
    exit_duration_in_mins: float | None = option("save and stop after this long", None, least=1e-6)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    CheckpointOptions,
    ReportOptions,
    Speed,
    DeviceOptions,
    OptimizerOptions,
    DataOptions,
    Layout,
    ModelSpec,
):
    """A run. A config that can be made is consistent; `train` then checks it against the files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_buildable()
        for rivals in _RIVALS:
            if len(given := [flag(name) for name in rivals if getattr(self, name)]) > 1:
                raise BootcampError(f"{' and '.join(given)} exclude each other. Keep one.")
        if not any(getattr(self, name) for name in _LENGTHS):
            raise BootcampError(
                f"How long should it train? Give {one_of([flag(name) for name in _LENGTHS])}."
            )
        self.require_fit(self)
        for _, size in self.batches.steps:
            self.require_batch(self, size, "In the batch schedule, size")
        # The length of an epoch is known only once the data has been opened.
        if self.iterations == 0 and not self.train_epochs:
            raise BootcampError(
                f"A run of {self.sample_budget} samples is less than one global batch of "
                f"{self.batches.size_at(0)}, so no step would run. Raise it, or shrink the batch."
            )
        if max(self.min_lr, self.lr_warmup_init) > self.lr:
            raise BootcampError(f"--min-lr and --lr-warmup-init must not exceed --lr {self.lr}.")
        if self.warmup_samples >= self.decay_samples and not self.train_epochs:
            raise BootcampError(
                f"The warm-up ({self.warmup_samples:,} samples) must end before the decay does "
                f"({self.decay_samples:,} samples). Shorten it, or train for longer."
            )
        if self.lr_decay_style == "WSD" and not self.wsd_samples:
            raise BootcampError("--lr-decay-style WSD needs --lr-wsd-decay-iters. Add it.")
        if self.min_loss_scale > self.initial_loss_scale:
            raise BootcampError("--min-loss-scale must not exceed --initial-loss-scale.")

    @classmethod
    def from_checkpoint(cls, load: str | Path, **settings: Any) -> Self:
        """A run that loads `load` and takes the model's shape from it."""
        shape = require_checkpoint(load, settings.get("ckpt_step")).model_settings
        return cls(**shape | settings, load=load)

    @classmethod
    def of(cls, model: str, **settings: Any) -> Self:
        """A preset or a Hugging Face config.json, with any changes. The vocabulary is the
        data's."""
        return cls(**with_preset(model, settings))

    def for_steps(self, steps: int) -> Self:
        """That many steps at the peak rate, whatever length and schedule it had."""
        plain = dict.fromkeys((*_LENGTHS, "lr_decay_iters", "lr_decay_samples"))
        rate = dict.fromkeys(_WARM_UPS, 0) | {"lr_decay_style": "constant"}
        return self.replace(**plain | rate | {"train_iters": steps})

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def batches(self) -> BatchSchedule:
        if self.step_batch_size_schedule:
            return parse_steps(self.step_batch_size_schedule, self.seq_length)
        if self.rampup_batch_size:
            return parse_ramp(self.rampup_batch_size, self.batch_size)
        return BatchSchedule(((0, self.batch_size),))

    @property
    def iterations(self) -> int:
        return self.train_iters or self.batches.iterations_within(self.sample_budget)

    @property
    def sample_budget(self) -> int:
        return self.train_samples or (self.train_tokens or 0) // self.seq_length

    @property
    def final_lr(self) -> float:
        return self.min_lr or self.min_lr_fraction * self.lr

    # Megatron's scheduler counts samples, and converts steps at the final batch size.

    @property
    def decay_samples(self) -> int:
        steps = self.lr_decay_iters or self.train_iters
        whole = self.train_samples or self.batches.samples_after(self.iterations)
        return self.lr_decay_samples or self._samples(steps) or whole

    @property
    def warmup_samples(self) -> float:
        fraction = self.lr_warmup_fraction * self.decay_samples
        return self.lr_warmup_samples or self._samples(self.lr_warmup_iters) or fraction

    @property
    def wsd_samples(self) -> int:
        return self.lr_wsd_decay_samples or self._samples(self.lr_wsd_decay_iters)

    def _samples(self, steps: int | None) -> int:
        return (steps or 0) * self.batches.final_size


def with_preset(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A setting also displaces the preset's other way of saying the same."""
    displaced = {name for rivals in _RIVALS if settings.keys() & set(rivals) for name in rivals}
    if settings.get("use_mup") is False:
        displaced |= {"mup_base_hidden_size", "mup_base_head_dim"}
    displaced.add("vocab_size")
    return {
        name: value for name, value in preset(model).items() if name not in displaced
    } | settings
