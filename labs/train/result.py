"""What a training run hands back."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError


class Diverged(BootcampError):
    """The loss or its gradient stopped being a number."""


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats a token
    bits_per_byte: float | None  # None unless the tokenizer is byte-level
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    def record(self, split: str) -> dict[str, Any]:
        return {
            f"{split}_loss": self.loss,
            f"{split}_perplexity": self.perplexity,
            f"{split}_bits_per_byte": self.bits_per_byte,
        }


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    iteration: int  # steps done in all, counting those before a resume
    stopped_by: str  # finished, exit_interval, exit_duration, signal or early_stopping
    losses: list[float] = field(repr=False)  # one for each step of this call
    grad_norms: list[float | None] = field(repr=False)  # None where fp16 skipped the step
    val_loss: float | None = None
    val_perplexity: float | None = None
    val_bits_per_byte: float | None = None
    test_loss: float | None = None
    test_perplexity: float | None = None
    test_bits_per_byte: float | None = None
    tokens_per_second: float | None  # of training steps alone, the first left out
    mfu: float | None
    memory_gib: float  # the peak of the rank that needed most
    parameters: int
    world_size: int
    device: str
    checkpoint: Path | None
    best_checkpoint: Path | None
    switches: list[str] = field(default_factory=list)  # the speed switches that were on
