"""The two halves of a block as plain functions, which cost less Python and which torch.compile
can fuse.

Megatron's modules still own the parameters, so initialisation, DDP and checkpoints see no change.
Only `forward` is replaced: Megatron's is full of branches and custom autograd functions at which
the compiler has to stop.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from labs.compat.apex import add_weight_gradient
from labs.model.compiling import await_parameters, compiled
from labs.model.layers import normalise
from labs.model.matmul import times_transposed

_accumulating: list[Any] = []  # weights, by their `slot`


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    slot: Tensor | None  # set if the gradient goes straight into `weight.main_grad`


def _accumulate(inputs: Tensor, output_grad: Tensor, slot: Tensor) -> Tensor:
    weight = _accumulating[int(slot)]
    add_weight_gradient(inputs, output_grad, weight.main_grad)
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # never read, but it makes DDP's hook run


# A compiled backward pass may not change its inputs. So it gets an operator that the compiler
# cannot look into, which finds the gradient buffer by number.
_opaque_accumulate = torch.library.custom_op("bootcamp::accumulate", _accumulate, mutates_args=())


@_opaque_accumulate.register_fake
def _(inputs: Tensor, output_grad: Tensor, slot: Tensor) -> Tensor:
    return inputs.new_empty(output_grad.size(-1), inputs.size(-1))


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, slot: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, slot)
        return times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, slot = ctx.saved_tensors
        accumulate = _opaque_accumulate if torch.compiler.is_compiling() else _accumulate
        return times_transposed(grad, weight.T), accumulate(x, grad, slot), None


def _linear(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.slot is None:
        return F.linear(x, matrix.weight, matrix.bias)
    y = _AccumulatingLinear.apply(x, matrix.weight, matrix.slot)
    return y if matrix.bias is None else y + matrix.bias


class _Rotate(torch.autograd.Function):
    """RoPE. Its backward pass is the turn the other way, which autograd would take the long road
    to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _turn(x, cos, signed_sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _turn(grad, cos, -signed_sin), None, None


def _turn(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return x.roll(x.size(-1) // 2, -1).mul_(signed_sin).addcmul_(x, cos)


def _turns(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Megatron hands every layer the same angles, so the tables are kept on them."""
    if not hasattr(angles, "turns"):
        sin = angles.sin()
        sin[..., : sin.size(-1) // 2] *= -1
        angles.turns = angles.cos().to(dtype), sin.to(dtype)  # type: ignore[attr-defined]
    return angles.turns  # type: ignore[attr-defined]


def _attend(
    x: Tensor,
    qkv: Matrix,
    out: Matrix,
    turns: tuple[Tensor, Tensor] | None,
    groups: int,
    head_size: int,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """[s, b, h] -> [s, b, h]. Each query group's rows are its queries, its key and its value."""
    mixed = _linear(x, qkv).unflatten(-1, (groups, -1, head_size))
    parts = mixed.split([mixed.size(-2) - 2, 1, 1], dim=-2)
    query, key, value = (part.flatten(2, 3) for part in parts)
    if turns is not None:
        query, key = _Rotate.apply(query, *turns), _Rotate.apply(key, *turns)
    context = F.scaled_dot_product_attention(
        query.permute(1, 2, 0, 3),
        key.permute(1, 2, 0, 3),
        value.permute(1, 2, 0, 3),
        dropout_p=dropout,
        is_causal=True,
        scale=scale,
        enable_gqa=query.size(2) != groups,
    )
    return _linear(context.permute(2, 0, 1, 3).flatten(2), out)


def _mlp(x: Tensor, up: Matrix, down: Matrix, gated: bool) -> Tensor:
    wide = _linear(x, up)
    if not gated:
        return _linear(F.gelu(wide, approximate="tanh"), down)
    if not torch.compiler.is_compiling():
        return _linear(_SwiGlu.apply(wide), down)
    gate, wide = wide.chunk(2, dim=-1)
    return _linear(F.silu(gate) * wide, down)


class _SwiGlu(torch.autograd.Function):
    """Writes both halves of its gradient into one tensor, where autograd would join copies."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor) -> Tensor:
        gate, up = wide.chunk(2, dim=-1)
        ctx.save_for_backward(gate, up, opened := F.silu(gate))
        return opened * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        gate, up, opened = ctx.saved_tensors
        both = grad.new_empty(*grad.shape[:-1], 2 * grad.size(-1))
        to_gate, to_up = both.chunk(2, dim=-1)
        torch.mul(grad, opened, out=to_up)
        torch.mul(grad, up, out=to_gate)
        torch.ops.aten.silu_backward.grad_input(to_gate, gate, grad_input=to_gate)
        return both


def _add(x: Tensor, update: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    update = update if bias is None else update + bias
    return x + (F.dropout(update, dropout) if dropout else update)


def _half(x: Tensor, norm: tuple, core: Callable[..., Tensor], args: tuple, add: tuple) -> Tensor:
    return _add(x, core(normalise(x, *norm), *args), *add)


class _LeanHalf(TransformerLayer):
    def __init__(self, *args: Any, compile: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._wrap: Any = compiled if compile else lambda function: function

    def _matrices(self, first: Any, second: Any) -> tuple[Matrix, Matrix]:
        """The second one's bias is added after the all-reduce, so that it is added once."""
        return (
            Matrix(first.weight, first.bias, self._slot(first.weight)),
            Matrix(second.weight, None, self._slot(second.weight)),
        )

    def _slot(self, weight: Any) -> Tensor | None:
        if not self.config.gradient_accumulation_fusion:
            return None
        if not hasattr(weight, "slot"):
            weight.slot = torch.tensor([len(_accumulating)])
            _accumulating.append(weight)
        return weight.slot

    def _run(
        self, x: Tensor, norm: Any, core: Callable[..., Tensor], args: tuple, bias: Tensor | None
    ) -> tuple[Tensor, None]:
        await_parameters(self)
        norm_args = (norm.weight, norm.bias, norm.eps)
        add_args = (bias, self.hidden_dropout if self.training else 0.0)
        if self.config.tensor_model_parallel_size == 1:
            return self._wrap(_half)(x, norm_args, core, args, add_args), None
        # Megatron's f and g operators, with a piece before, between and after them.
        inner = tensor_parallel.copy_to_tensor_model_parallel_region(
            self._wrap(normalise)(x, *norm_args)
        )
        drops = core is _attend and args[-1]
        with tensor_parallel.get_cuda_rng_tracker().fork() if drops else nullcontext():
            inner = self._wrap(core)(inner, *args)
        update = tensor_parallel.reduce_from_tensor_model_parallel_region(inner)
        return self._wrap(_add)(x, update, *add_args), None


class LeanAttention(_LeanHalf):
    def forward(
        self, hidden_states: Tensor, *_: Any, rotary_pos_emb: Tensor | None = None, **__: Any
    ) -> tuple[Tensor, None]:
        attention, angles = self.self_attention, rotary_pos_emb
        args = (
            *self._matrices(attention.linear_qkv, attention.linear_proj),
            None if angles is None else _turns(angles, hidden_states.dtype),
            attention.num_query_groups_per_partition,
            attention.hidden_size_per_attention_head,
            attention.core_attention.scale,
            attention.core_attention.dropout if self.training else 0.0,
        )
        bias = attention.linear_proj.bias
        return self._run(hidden_states, self.input_layernorm, _attend, args, bias)


class LeanMlp(_LeanHalf):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        up, down = self.mlp.linear_fc1, self.mlp.linear_fc2
        args = (*self._matrices(up, down), self.config.gated_linear_unit)
        return self._run(hidden_states, self.pre_mlp_layernorm, _mlp, args, down.bias)
