"""The two layers that replace Megatron's local ones, and why."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from torch import Tensor, nn

from labs.model.matmul import is_plain_cpu


class Norm(nn.Module):
    """LayerNorm or RMSNorm. Megatron's own refuses sequence parallelism without Apex."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        centred = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if centred else None
        for parameter in self.parameters():
            # Each rank sees a slice of the sequence. This tag has their gradients summed.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weight, self.bias, self.eps)


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is not None:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    if is_plain_cpu(x):
        return _CpuRmsNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _CpuRmsNorm(torch.autograd.Function):
    """PyTorch has no CPU kernel for RMSNorm, and its dozen small operations take three times as
    long as LayerNorm's one. So the backward pass borrows that one, with a mean of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (x.norm(dim=-1, keepdim=True).square_() / len(weight) + eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        # That kernel also takes off the gradient's mean, for a centring that never happened.
        return (
            x_grad.add_((grad @ weight)[..., None].mul_(scale), alpha=1 / len(weight)),
            weight_grad,
            None,
        )


def context_positions(length: int, rank: int, ranks: int) -> Tensor:
    """The positions that a context-parallel rank holds. An early piece is paired with a late one,
    which has more to attend to, so that all ranks do equal work."""
    positions = torch.arange(length)
    if ranks == 1:
        return positions
    pieces = positions.chunk(2 * ranks)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


class Attention(nn.Module):
    """Attention through PyTorch's fused kernel.

    Megatron's own keeps the whole score matrix in memory and refuses context parallelism.
    """

    def __init__(
        self, config: Any, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.dropout = config.attention_dropout
        self.scale = softmax_scale
        self.context_group = pg_collection.cp
        self.shares_heads = config.tensor_model_parallel_size > 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, *_: Any, **__: Any
    ) -> Tensor:
        """[s, b, heads, d] and twice [s, b, groups, d] -> [s, b, heads * d]

        It is causal, unless `hidden` says which keys are not to be seen.
        """
        mask = None if hidden is None else ~hidden
        if self.context_group.size() > 1:
            key, value, mask = self._whole_context(key, value)
        dropout = self.dropout if self.training else 0.0
        # Tensor-parallel ranks hold different heads, so each draws from a generator of its own.
        forks = dropout and self.shares_heads
        with get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            output = F.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=mask,
                dropout_p=dropout,
                is_causal=mask is None,
                scale=self.scale,
                enable_gqa=query.size(2) != key.size(2),
            )
        return output.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _whole_context(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every rank's keys and values, and which of them each of our queries may see."""
        group = self.context_group
        ranks = group.size()
        both = gather_from_sequence_parallel_region(torch.stack([key, value], dim=1), group=group)
        held = [context_positions(len(both), rank, ranks).to(key.device) for rank in range(ranks)]
        mask = held[dist.get_rank(group)][:, None] >= torch.cat(held)[None, :]
        return both[:, 0], both[:, 1], mask
