"""Bytes on one rank at its fullest, as megatron-core lays them out.

Activations are those that Megatron's layers save with CUDA's kernels. With stock attention,
16 bits and dropout, a block's come to Korthikanti et al.'s sbh(34 + 5as/h). Compiled blocks keep
no more than that.
"""

from dataclasses import astuple, dataclass

from labs.estimate.counts import Stack, block_parameters, end_parameters, recomputed_share, stacks
from labs.estimate.setup import Setup

GIB = 2**30
_LOSS_PIECE = 2**25  # logits that the fused loss holds in fp32 at once


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # of the blocks, for all micro-batches in flight
    logits: int  # with the final norm's inputs
    buffers: int  # masks, Megatron's scratch space, and outputs that a pipeline has sent on
    temporary: int  # on top of those, at the worst moment

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def gib(self) -> dict[str, float]:
        return {name: size / GIB for name, size in vars(self).items()}


def memory(setup: Setup) -> Memory:
    """Of the rank that needs most, which is on the first or the last stage."""
    return max((stage_memory(setup, stage) for stage in {0, setup.pp - 1}), key=lambda m: m.total)


def rank_parameters(setup: Setup, stage: int) -> tuple[int, int]:
    """Outside the experts, and in this rank's experts."""
    dense = end_parameters(setup, setup.padded_vocab // setup.tp, stage == 0, stage == setup.pp - 1)
    experts = 0
    for stack in stacks(setup):
        own, in_experts = block_parameters(setup, stack, setup.tp)
        dense += own * stack.layers // setup.pp
        experts += in_experts * stack.layers // setup.pp // setup.ep
    return dense, experts


def optimizer_shard(setup: Setup, stage: int) -> int:
    """The parameters that this rank updates."""
    dense, experts = rank_parameters(setup, stage)
    if not setup.use_distributed_optimizer:
        return dense + experts
    replicas = setup.dp * setup.cp
    return dense // replicas + experts // (replicas // setup.ep)


def in_flight(setup: Setup, stage: int) -> int:
    """Forward passes through a chunk of this stage that still await their backward pass."""
    chunks, later = setup.chunks(setup), setup.pp - 1 - stage
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * setup.pp
    return min(ahead + 1, setup.micro_batches * chunks)


def stage_memory(setup: Setup, stage: int) -> Memory:
    held, updated = sum(rank_parameters(setup, stage)), optimizer_shard(setup, stage)
    flying = in_flight(setup, stage)
    activations = flying * chunk_bytes(setup)
    first, last = stage == 0, stage == setup.pp - 1
    logits, buffers = last * logit_bytes(setup), _buffer_bytes(setup, flying, first)
    # The candidates for the worst moment: in the loss, in a block, in the embedding, in Adam.
    table = setup.bytes_each * setup.padded_vocab // setup.tp * setup.hidden_size
    # Where a table is used twice, its first gradient waits for the second and is added to it.
    tied = first and last and not setup.untie_embeddings_and_output_weights
    twice = setup.model_type == "t5" or (tied and not _fused_loss(setup))
    moments = [
        activations + logits + last * _loss_temporaries(setup),
        activations + _block_temporaries(setup) + twice * table,
        activations - chunk_bytes(setup) + first * table * (3 if twice else 1),
        4 * updated * (setup.fused_adam is False),
    ]
    return Memory(
        weights=setup.bytes_each * held,
        gradients=4 * held,
        optimizer=(8 if setup.fp32 else 12) * updated,  # Adam's two moments, and a master
        activations=activations,
        logits=logits,
        buffers=buffers,
        temporary=max(moments) - activations - logits,
    )


def chunk_bytes(setup: Setup) -> int:
    """What one micro-batch's forward pass through a chunk of blocks leaves for the backward."""
    total, share = 0.0, recomputed_share(setup, setup)
    for stack in stacks(setup):
        layers = stack.layers // setup.pp // setup.chunks(setup)
        units = -(-layers // setup.recompute_num_layers)
        if setup.recompute_method == "block":  # each half of a GPT's block is then a unit
            units = layers * (2 if setup.model_type == "gpt" else 1)
        kept_inputs = share * units
        total += kept_inputs * _stream_bytes(setup, stack.length)
        total += (1 - share) * layers * block_bytes(setup, stack)
    return round(total)


def block_bytes(setup: Setup, stack: Stack, keep_scores: bool = False) -> int:
    """What a block saves of one micro-batch."""
    e, tokens = setup.bytes_each, _tokens(setup, stack.length)
    queries = setup.num_attention_heads * setup.head_size // setup.tp
    keys = setup.query_groups * setup.head_size // setup.tp
    stream = _stream_bytes(setup, stack.length)
    halves = len(stack.contexts) + 1
    # Each half keeps its norm's input, its first matrix's input and its dropout mask.
    total = halves * (2 * stream + (stream // e if setup.hidden_dropout else 0))
    selective = setup.recompute_granularity == "selective" and not keep_scores
    for number, context in enumerate(stack.contexts):
        q, kv = e * tokens * queries, e * _tokens(setup, context) * keys
        total += 2 * q + 2 * kv  # Q, K, V, and the input of the output projection
        rope = setup.position_embedding_type == "rope" and number == 0
        if setup.cp > 1 and not selective:  # the gathered K and V take the place of this rank's
            total -= 2 * kv * (rope or keys < queries)
        elif setup.flash or selective:  # V is a view, which keeps the unrotated Q and K alive
            total += q * (rope or keys < queries) + kv * rope
        elif keys < queries:  # K and V are repeated for each head of their group
            total += 2 * (q - kv) * context // stack.length
        else:
            total += (q + kv) * rope
        if selective:
            continue
        rows = tokens * setup.num_attention_heads // setup.tp
        if not setup.flash:  # probabilities; with dropout also a mask and what it left
            total += rows * context * (2 * e + 1 if setup.attention_dropout else e)
        else:
            total += 4 * rows
            if setup.cp > 1:  # everyone's K and V, and the mask that says who sees what
                total += 2 * kv * setup.cp + e * stack.length // setup.cp * context
    wide = e * tokens * setup.ffn_size // setup.tp * (5 if setup.swiglu else 2)
    if setup.num_experts:  # each token is copied to its experts, and scaled inside them
        copies = e * tokens * setup.hidden_size
        return total + setup.moe_router_topk * (wide + wide // (5 if setup.swiglu else 2) + copies)
    return total + wide


def logit_bytes(setup: Setup) -> int:
    """The final norm, the output layer and the loss, for one micro-batch."""
    stream, fused = _stream_bytes(setup, setup.target_length), _fused_loss(setup)
    gathered = setup.tp if fused and setup.splits_sequence else 1
    encoder = 2 * _stream_bytes(setup, setup.seq_length) * (setup.model_type == "t5")
    return stream * (1 + gathered) + encoder + _logits(setup) * (setup.bytes_each if fused else 4)


def _buffer_bytes(setup: Setup, flying: int, first: bool) -> int:
    stream = _stream_bytes(setup, setup.seq_length)
    total = flying * stream * (setup.pp > 1)
    if first and setup.hidden_dropout:  # the embedding's
        masks = sum(_stream_bytes(setup, stack.length) for stack in stacks(setup))
        total += min(flying, 2 * setup.pp) * masks // setup.bytes_each
    if not setup.flash and setup.recompute_granularity != "selective":  # a causal mask a block
        layers = stacks(setup)[-1].layers / setup.pp / setup.chunks(setup)
        kept = flying * layers * (1 - recomputed_share(setup, setup))
        total += round(kept * setup.target_length**2)
    return total + max(_score_bytes(setup), stream * setup.tp * setup.splits_sequence)


def _score_bytes(setup: Setup) -> int:
    """One copy of a block's attention scores."""
    heads = setup.micro_batch_size * setup.num_attention_heads // setup.tp
    return 0 if setup.flash else setup.bytes_each * heads * setup.seq_length**2


def _loss_temporaries(setup: Setup) -> int:
    if not _fused_loss(setup):
        return _logits(setup) * (8 if setup.tp == 1 else 2 * setup.bytes_each)
    table = setup.bytes_each * setup.padded_vocab // setup.tp * setup.hidden_size
    in_backward = (
        2 * (setup.bytes_each + 2) * _tokens(setup, setup.target_length) * setup.hidden_size
    )
    untied = setup.untie_embeddings_and_output_weights or setup.pp > 1
    in_backward += table * (untied or setup.gradient_accumulation_fusion is False)
    return max(min(_logits(setup), _LOSS_PIECE) * 4, in_backward)


def _block_temporaries(setup: Setup) -> int:
    """Gradients of the widest activations and of one matrix, and whatever is being recomputed."""
    stack, e = stacks(setup)[0], setup.bytes_each
    tokens = _tokens(setup, stack.length)
    stream, whole = _stream_bytes(setup, stack.length), block_bytes(setup, stack, True)
    mlp = e * (tokens * stack.mlp[0].outputs + stack.mlp[1].size) // setup.tp + stream
    # By the time that stock attention needs four copies of its scores, the rest has been freed.
    scores = 4 * _score_bytes(setup) - (whole - 6 * stream)
    share, layers = recomputed_share(setup, setup), stack.layers // setup.pp // setup.chunks(setup)
    decoder = sum(each.layers * block_bytes(setup, each) for each in stacks(setup)[1:])
    scores -= round((1 - share) * decoder)
    if setup.recompute_granularity != "full":
        return max(0, whole - block_bytes(setup, stack)) + max(scores, mlp)
    unit = setup.recompute_num_layers if setup.recompute_method == "uniform" else 1
    again = min(unit, layers) * whole - round((1 - share) * layers * whole)
    return max(again, 0) + max(scores, mlp)


def _fused_loss(setup: Setup) -> bool:
    return setup.cross_entropy_loss_fusion is not False and setup.model_type == "gpt"


def _logits(setup: Setup) -> int:
    return _tokens(setup, setup.target_length) * setup.padded_vocab // setup.tp


def _tokens(setup: Setup, length: int) -> int:
    return setup.micro_batch_size * length // setup.cp


def _stream_bytes(setup: Setup, length: int) -> int:
    """One copy of this rank's residual stream."""
    shares = setup.tp if setup.splits_sequence else 1
    return setup.bytes_each * _tokens(setup, length) * setup.hidden_size // shares
