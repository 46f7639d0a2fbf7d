"""From the last hidden states to each token's loss.

Rows that only pad the vocabulary are masked. Otherwise they would take probability from real
tokens, and the loss would depend on the tensor-parallel size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from labs.compat.apex import add_weight_gradient
from labs.model.compiling import await_parameters, compiled
from labs.model.matmul import is_plain_cpu, times_transposed

# Uncompiled, logits go through fp32 a piece at a time: what fits a core's cache, or keeps a GPU
# busy.
PIECE = {"cpu": 2**19, "cuda": 2**25}


@dataclass(frozen=True)
class TokenLoss:
    """The model's `output_processor`: hidden states [s, b, h] -> the loss of each token [b, s]."""

    vocab_size: int
    fused: bool = False
    compile: bool = False

    def __call__(
        self,
        *,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        labels: Tensor,
        scale_logits: Callable[[Tensor], Tensor],
        **_: Any,
    ) -> Tensor:
        hidden_states = scale_logits(hidden_states)  # muP's factor; the layer is linear
        labels = labels.T.contiguous()
        if not self.fused:
            return self.of_logits(output_layer(hidden_states, weight=output_weight)[0], labels).T
        await_parameters(output_layer)
        if output_layer.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        else:
            hidden_states = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states)
        losses = _LinearCrossEntropy.apply(
            hidden_states.flatten(0, 1),
            output_layer.weight if output_weight is None else output_weight,
            labels.flatten(),
            self,
            output_layer.gradient_accumulation_fusion,
        )
        return losses.view_as(labels).T

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """This rank's columns [s, b, V / tp] and labels [s, b] -> [s, b]"""
        group = parallel_state.get_tensor_model_parallel_group()
        real_rows = self.vocab_size - group.rank() * logits.size(-1)
        if real_rows < logits.size(-1):
            padding = torch.arange(logits.size(-1), device=logits.device) >= real_rows
            logits = logits.masked_fill(padding, -torch.inf)
        if group.size() > 1:
            return tensor_parallel.vocab_parallel_cross_entropy(logits, labels)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return losses.view_as(labels)


def _masked_logits(hidden: Tensor, weight: Tensor, real_rows: int) -> Tensor:
    logits = times_transposed(hidden, weight)
    logits[:, max(0, real_rows) :] = -torch.inf
    return logits


def _log_total(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=1, keepdim=True)


def _to_probabilities(logits: Tensor, log_total: Tensor) -> None:
    logits.copy_((logits - log_total).exp_())


class _LinearCrossEntropy(torch.autograd.Function):
    """The logits are the largest tensor of a small model, and the plain way holds three copies of
    them, two in fp32. Here there is one, which is overwritten with its own gradient: the softmax,
    less 1 at the label."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, how: TokenLoss, accumulate: bool
    ) -> Tensor:
        group = parallel_state.get_tensor_model_parallel_group()
        first = group.rank() * len(weight)
        logits = _masked_logits(hidden, weight, how.vocab_size - first)
        column = (labels[:, None] - first).clamp(0, len(weight) - 1)
        ours = column + first == labels[:, None]
        picked = logits.gather(1, column).float()

        right = torch.where(ours, picked, 0.0)
        log_total = None
        if is_plain_cpu(logits) and group.size() == 1 and not how.compile:
            # Nothing to convert or wait for: one kernel will do, unless a label's chance
            # underflows.
            chance = torch.softmax(logits, dim=1, out=logits).gather(1, column)
            if chance.min() > torch.finfo(chance.dtype).tiny:
                log_total = picked - chance.log()
            else:
                logits = _masked_logits(hidden, weight, how.vocab_size)
        if log_total is None:
            rows = len(logits) if how.compile else max(1, PIECE[logits.device.type] // len(weight))
            pieces = logits.split(rows)
            wrap = compiled if how.compile else lambda function: function
            log_total = torch.cat([wrap(_log_total)(piece) for piece in pieces])
            if group.size() > 1:  # two numbers a token cross the wire, not the logits
                shares = [log_total.new_empty(2, *log_total.shape) for _ in range(group.size())]
                dist.all_gather(shares, torch.stack([log_total, right]), group)
                totals, rights = torch.stack(shares).unbind(1)
                log_total, right = totals.logsumexp(dim=0), rights.sum(dim=0)
            for piece, total in zip(pieces, log_total.split(rows), strict=True):
                wrap(_to_probabilities)(piece, total)

        at_label = (picked - log_total).exp() - ours.float()
        logits.scatter_(1, column, at_label.to(logits.dtype))
        ctx.save_for_backward(hidden, weight, logits)
        ctx.accumulate = accumulate
        return (log_total - right)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, logit_grad = ctx.saved_tensors
        # Each token's factor goes on the narrow side of the matmuls, not on the logits.
        hidden_grad = (times_transposed(logit_grad, weight.T) * grad[:, None]).to(hidden.dtype)
        scaled = (hidden * grad[:, None]).to(hidden.dtype)
        if not ctx.accumulate:
            return hidden_grad, logit_grad.T @ scaled, None, None, None
        add_weight_gradient(scaled, logit_grad, weight.main_grad)
        # Megatron marks a weight that also embeds on this rank. Its real gradient is still to come.
        if getattr(weight, "zero_out_wgrad", False):
            return hidden_grad, None, None, None, None
        weight.grad_added_to_main_grad = True
        return hidden_grad, torch.empty_like(weight), None, None, None
