"""Either kind of model: building it, and running a micro-batch through it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from labs.model.gpt import build_gpt
from labs.model.loss import TokenLoss
from labs.model.t5 import build_t5, t5_logits
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec
from labs.spec.speed import Speed


def build_models(
    spec: ModelSpec, layout: Layout, config: Any, vocab_size: int, speed: Speed
) -> list[Any]:
    build = build_t5 if spec.model_type == "t5" else build_gpt
    return build(spec, layout, config, vocab_size, speed)


def forward_loss(model: Any, batch: Mapping[str, Tensor], loss: TokenLoss) -> Tensor:
    """Each token's loss on the last pipeline stage; activations on the others."""
    if "decoder_tokens" in batch:
        logits = t5_logits(model, batch["tokens"], batch["encoder_mask"], batch["decoder_tokens"])
        return loss.of_logits(logits, batch["labels"])
    return model(
        batch["tokens"], batch["position_ids"], None, labels=batch["labels"], output_processor=loss
    )
