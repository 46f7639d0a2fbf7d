"""Parameters and FLOPs, summed matrix by matrix so that every block style comes out right."""

from dataclasses import dataclass

from labs.spec.layout import Layout
from labs.spec.model import ModelSpec

T5_POSITION_BUCKETS = 32


@dataclass(frozen=True)
class Matrix:
    inputs: int
    outputs: int
    by_column: bool  # how tensor parallelism splits it
    tokens: int  # of a sample, that pass through it

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Stack:
    """Blocks of one kind. A GPT has one stack, and T5 an encoder and a decoder."""

    layers: int
    length: int
    causal: bool
    contexts: tuple[int, ...]  # what each attention of a block looks at: itself, then the encoder
    attention: tuple[Matrix, ...]
    mlp: tuple[Matrix, ...]  # of one expert


def stacks(model: ModelSpec) -> list[Stack]:
    h, queries = model.hidden_size, model.num_attention_heads * model.head_size
    keys, wide = model.query_groups * model.head_size, model.ffn_size * (1 + model.swiglu)

    def stack(layers: int, length: int, causal: bool, encoded: int = 0) -> Stack:
        out = Matrix(queries, h, False, length)
        attention = [Matrix(h, queries + 2 * keys, True, length), out]
        if encoded:
            attention += [Matrix(h, queries, True, length), Matrix(h, 2 * keys, True, encoded), out]
        mlp = (Matrix(h, wide, True, length), Matrix(model.ffn_size, h, False, length))
        contexts = (length, encoded) if encoded else (length,)
        return Stack(layers, length, causal, contexts, tuple(attention), mlp)

    if model.model_type == "gpt":
        return [stack(model.num_layers, model.seq_length, True)]
    return [
        stack(model.num_layers, model.seq_length, False),
        stack(model.decoder_layers, model.target_length, True, model.seq_length),
    ]


def norm_parameters(model: ModelSpec) -> int:
    return model.hidden_size * (1 if model.normalization == "RMSNorm" else 2)


def block_parameters(model: ModelSpec, stack: Stack, tp: int = 1) -> tuple[int, int]:
    """What a tensor-parallel rank holds of one block: outside the experts, and in all of them."""

    def held(matrices: tuple[Matrix, ...]) -> int:
        biases = sum(matrix.outputs // (tp if matrix.by_column else 1) for matrix in matrices)
        return sum(matrix.size for matrix in matrices) // tp + biases * (
            not model.disable_bias_linear
        )

    dense = held(stack.attention) + (len(stack.contexts) + 1) * norm_parameters(model)
    if model.num_experts:  # each expert has a row in the router
        return dense + model.num_experts * model.hidden_size, model.num_experts * held(stack.mlp)
    return dense + held(stack.mlp), 0


def end_parameters(model: ModelSpec, vocab_rows: int, first: bool, last: bool) -> int:
    """Outside the blocks, on a pipeline stage that is the first, the last, both or neither."""
    untied, t5 = model.untie_embeddings_and_output_weights, model.model_type == "t5"
    tables = first + last if untied else first or last
    positions = {
        "learned_absolute": model.positions * model.hidden_size,
        "relative": 2 * T5_POSITION_BUCKETS * model.num_attention_heads,
    }.get(model.position_embedding_type, 0)
    megatrons_t5 = t5 and model.position_embedding_type != "relative"
    output_bias = vocab_rows if megatrons_t5 and not untied else 0
    return (
        tables * vocab_rows * model.hidden_size
        + first * positions
        + last * ((1 + t5) * norm_parameters(model) + output_bias)
    )


def parameters(model: ModelSpec, vocab_size: int) -> int:
    blocks = sum(stack.layers * sum(block_parameters(model, stack)) for stack in stacks(model))
    return blocks + end_parameters(model, vocab_size, True, True)


def active_parameters(model: ModelSpec, vocab_size: int) -> int:
    """Those that one token meets."""
    experts = sum(stack.layers * block_parameters(model, stack)[1] for stack in stacks(model))
    unmet = (
        experts - experts * model.moe_router_topk // model.num_experts if model.num_experts else 0
    )
    return parameters(model, vocab_size) - unmet


def score_flops(model: ModelSpec, stack: Stack) -> int:
    """Of one sample's forward pass through a block: QKᵀ, and the weighted sum of V."""
    return 4 * stack.length * sum(stack.contexts) * model.num_attention_heads * model.head_size


def block_flops(model: ModelSpec, stack: Stack) -> int:
    """Of one sample's forward pass through a block."""
    mlp = sum(2 * matrix.size * matrix.tokens for matrix in stack.mlp)
    if model.num_experts:
        mlp = model.moe_router_topk * mlp + 2 * model.hidden_size * model.num_experts * stack.length
    projections = sum(2 * matrix.size * matrix.tokens for matrix in stack.attention)
    return projections + score_flops(model, stack) + mlp


def flops_per_token(model: ModelSpec, vocab_size: int) -> int:
    """Model FLOPs of a training step: forward and backward, without recomputation.

    Attention counts the whole score matrix, not its causal half, as Megatron's papers do. For
    GPT-2's block this is 72Lh² + 12Lhs + 6hV. T5's tokens are those of its encoder.
    """
    blocks = sum(stack.layers * block_flops(model, stack) for stack in stacks(model))
    logits = 2 * model.target_length * model.hidden_size * vocab_size
    return 3 * (blocks + logits) // model.seq_length


def recomputed_share(model: ModelSpec, layout: Layout) -> float:
    """Of the blocks, those whose whole forward pass is made twice."""
    if layout.recompute_granularity != "full":
        return 0.0
    chunk = model.num_layers // layout.pp // layout.chunks(model)
    return (
        min(1, layout.recompute_num_layers / chunk) if layout.recompute_method == "block" else 1.0
    )


def hardware_flops_per_token(model: ModelSpec, vocab_size: int, layout: Layout) -> int:
    """With what is recomputed. Flash attention's own recomputation is by custom left out."""
    again = sum(
        stack.layers * score_flops(model, stack)
        if layout.recompute_granularity == "selective"
        else stack.layers * block_flops(model, stack) * recomputed_share(model, layout)
        for stack in stacks(model)
    )
    return flops_per_token(model, vocab_size) + round(again / model.seq_length)
