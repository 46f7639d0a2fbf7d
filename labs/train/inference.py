"""A whole model on one rank, in fp32, for sampling and for conversion."""

from typing import Any

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from labs.model.build import build_models
from labs.model.gpt import start_model_parallel, transformer_config
from labs.model.t5 import t5_logits
from labs.parallel.rank import rank_device
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec
from labs.spec.speed import Speed
from labs.train import state
from labs.train.checkpoints import Checkpoint


def build_whole(spec: ModelSpec, vocab_size: int) -> Any:
    layout = Layout()
    start_model_parallel(spec, layout)
    model_parallel_cuda_manual_seed(0)
    config = transformer_config(spec, layout, perform_initialization=False)
    (model,) = build_models(spec, layout, config, vocab_size, Speed(use_flash_attn=True))
    return model.eval()


class LoadedModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec, self.tokenizer = checkpoint.model, checkpoint.tokenizer()
        self.model = build_whole(self.spec, self.tokenizer.vocab_size)
        state.load_weights(checkpoint, [self.model])

    @torch.no_grad()
    def logits(self, ids: Tensor, last: int | None = None) -> Tensor:
        """[b, s] -> [b, s, vocabulary] on the CPU, or only the `last` few positions."""

        def project(
            *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor, **_: Any
        ) -> Tensor:
            hidden_states = self.model._scale_logits(hidden_states)  # muP's factor
            return output_layer(hidden_states[-(last or 0) :], weight=output_weight)[0]

        ids = ids.to(rank_device())
        positions = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
        logits = self.model(ids, positions, None, output_processor=project)
        return logits.transpose(0, 1)[..., : self.tokenizer.vocab_size].cpu()

    @torch.no_grad()
    def last_logits(self, ids: Tensor, encoded: list[int] | None = None) -> Tensor:
        """[b, s] -> [b, vocabulary]. The model sees no more context than it was trained on.

        `encoded` is what T5's encoder reads.
        """
        if encoded:
            source = torch.tensor([encoded] * len(ids), device=rank_device())
            logits = t5_logits(self.model, source, torch.ones_like(source), ids.to(rank_device()))
            return logits[:, -1, : self.tokenizer.vocab_size].cpu()
        return self.logits(ids[:, -self.spec.seq_length :], last=1)[:, 0]
