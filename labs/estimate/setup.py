"""A run as far as its cost depends on it, and the cluster that it is to run on."""

import shlex
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from labs.spec.hardware import GpuSpec, require_gpu
from labs.spec.layout import MAX_RANKS, Layout
from labs.spec.model import ModelSpec, padded_vocab_size, require_shape
from labs.spec.options import Options, as_flags, option
from labs.spec.presets import preset
from labs.spec.speed import Speed


@dataclass(frozen=True, kw_only=True)
class Assumptions(Options):
    """Vocabulary, precision and dropout"""

    vocab_size: int = option("tokens in the vocabulary", 50_257, least=1, most=10**8)
    fp32: bool = option("train in fp32, not in 16 bits with fp32 masters", False)
    hidden_dropout: float = option("any at all costs a mask", 0.1, most=0.99)
    attention_dropout: float = option("likewise, with stock attention", 0.1, most=0.99)
    tp_comm_overlap: bool = option("as Transformer Engine can, and this trainer cannot", False)


@dataclass(frozen=True, kw_only=True)
class Setup(Assumptions, Speed, Layout, ModelSpec):
    """A speed switch is taken to be on unless it is False."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_fit(self)

    @classmethod
    def of(cls, model: str = "gpt", **settings: Any) -> Self:
        """From a preset or a config.json, with any changes."""
        names = {entry.name for entry in fields(cls)}
        settings = {
            name: value for name, value in preset(model).items() if name in names
        } | settings
        require_shape(settings)
        return cls(**settings)

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def bytes_each(self) -> int:
        """Of a weight or an activation."""
        return 4 if self.fp32 else 2

    @property
    def padded_vocab(self) -> int:
        return padded_vocab_size(self.vocab_size, self.tp, self.make_vocab_size_divisible_by)

    @property
    def flash(self) -> bool:
        return self.use_flash_attn is not False or self.cp > 1

    @property
    def micro_batches(self) -> int:
        return self.batch_size // (self.micro_batch_size * self.dp)

    def train_command(self, tokens: int | None = None) -> str:
        """With DATA and VOCABULARY left to fill in."""
        lines = as_flags(self, skip=("vocab_size", "fp32", "tp_comm_overlap"))
        lines += [] if self.fp32 else [["--bf16"]]
        steps = max(1, tokens // (self.batch_size * self.seq_length)) if tokens else "STEPS"
        lines += [["--train-iters", str(steps)], ["--data-path", "DATA"]]
        lines += [["--tokenizer-model", "VOCABULARY"]]
        return "bootcamp train " + " ".join(shlex.join(line) for line in lines)


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    """Hardware and budget"""

    gpus: int | None = option("GPUs in all", None, least=1, most=MAX_RANKS)
    gpu: str | None = option("such as A100-40GB or H100, or a file from `calibrate`", None)
    gpus_per_node: int = option("GPUs that share the fast link", 8, least=1, most=1024)
    network_gb_s: float | None = option("of a GPU, between nodes", None, least=0.01, most=10_000)
    tokens: int | None = option("to train on (default: 20 a parameter)", None, least=1, most=10**17)
    tflops: float | None = option(
        "measured hardware TFLOP/s of a GPU, recomputation included", None, least=1e-4, most=100_000
    )
    mfu: float | None = option("or model FLOP/s over the peak, as 0.4", None, least=1e-4, most=1)
    price: float | None = option("of a GPU hour", None, most=10_000)

    @property
    def hardware(self) -> GpuSpec | None:
        gpu = require_gpu(self.gpu) if self.gpu else None
        return replace(gpu, network_gb_s=self.network_gb_s) if gpu and self.network_gb_s else gpu
