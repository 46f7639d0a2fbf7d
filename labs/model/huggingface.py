"""Our weights under the names and in the layouts of `transformers`, and GPT-2's the other way.

Three things differ. Megatron interleaves Q, K and V group by group, so that a tensor-parallel
slice holds whole heads. It keeps SwiGLU's two input matrices as one. And GPT-2 stores its
matrices transposed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from labs.spec.model import ModelSpec

type Weights = dict[str, Tensor]

_WORDS = "embedding.word_embeddings.weight"


def without_mup(ours: Weights, spec: ModelSpec) -> Weights:
    """The same function under the standard scalings: muP's two factors go into the weights."""
    if not spec.use_mup:
        return ours
    folded = {name: value.detach().clone() for name, value in ours.items()}
    queries = spec.num_attention_heads // spec.query_groups * spec.head_size
    for name, value in folded.items():
        if "final_norm" in name:
            value /= spec.width_multiplier
        elif "linear_qkv" in name:
            by_group = value.unflatten(0, (spec.query_groups, -1))
            by_group[:, :queries] *= ((spec.mup_base_head_dim or 1) / spec.head_size) ** 0.5
    return folded


def to_gpt2(ours: Weights, spec: ModelSpec, vocab_size: int) -> Weights:
    theirs = {"transformer.wte.weight": ours[_WORDS][:vocab_size]}
    theirs["transformer.wpe.weight"] = ours["embedding.position_embeddings.weight"]
    for our_name, their_name in _gpt2_layers(spec):
        weight = ours[f"{our_name}.weight"]
        bias = ours.get(f"{our_name}.bias", weight.new_zeros(len(weight)))
        if our_name.endswith("linear_qkv"):
            weight, bias = (torch.cat(_split_qkv(tensor, spec)) for tensor in (weight, bias))
        theirs[f"transformer.{their_name}.weight"] = weight.t()
        theirs[f"transformer.{their_name}.bias"] = bias
    return theirs | _head(ours, spec, vocab_size)


def from_gpt2(theirs: Weights, spec: ModelSpec, vocab_size: int) -> Weights:
    """Rows beyond GPT-2's own, for an extended vocabulary, start as the mean row. At zero they
    would outscore every real token, whose logits lie far below zero."""
    theirs = {name.removeprefix("transformer."): value.float() for name, value in theirs.items()}

    def table(name: str) -> Tensor:
        rows = theirs[name][:vocab_size]
        return torch.cat([rows, rows.mean(0).expand(vocab_size - len(rows), -1)])

    ours = {_WORDS: table("wte.weight")}
    ours["embedding.position_embeddings.weight"] = theirs["wpe.weight"]
    if spec.untie_embeddings_and_output_weights:
        ours["output_layer.weight"] = table("lm_head.weight")
    for our_name, their_name in _gpt2_layers(spec):
        for kind in ("weight", "bias"):
            tensor = theirs[f"{their_name}.{kind}"].t()
            if our_name.endswith("linear_qkv"):
                by_head = tensor.unflatten(0, (3, spec.num_attention_heads, spec.head_size))
                tensor = by_head.transpose(0, 1).flatten(0, 2)
            ours[f"{our_name}.{kind}"] = tensor
    return ours


def to_llama(ours: Weights, spec: ModelSpec, vocab_size: int) -> Weights:
    """With experts, the names are Mixtral's."""
    theirs = {"model.embed_tokens.weight": ours[_WORDS][:vocab_size]}
    theirs["model.norm.weight"] = ours["decoder.final_norm.weight"]

    def put(source: str, targets: list[str], split: Any = None) -> None:
        for kind in ("weight", "bias"):
            if (tensor := ours.get(f"{source}.{kind}")) is not None:
                parts = split(tensor, spec) if split else tensor.chunk(len(targets))
                theirs.update({f"{t}.{kind}": p for t, p in zip(targets, parts, strict=True)})

    for n in range(spec.num_layers):
        first, second, block = *_halves(n), f"model.layers.{n}"
        put(f"{first}.input_layernorm", [f"{block}.input_layernorm"])
        qkv = [f"{block}.self_attn.{name}_proj" for name in "qkv"]
        put(f"{first}.self_attention.linear_qkv", qkv, _split_qkv)
        put(f"{first}.self_attention.linear_proj", [f"{block}.self_attn.o_proj"])
        put(f"{second}.pre_mlp_layernorm", [f"{block}.post_attention_layernorm"])
        put(f"{second}.mlp.linear_fc1", [f"{block}.mlp.gate_proj", f"{block}.mlp.up_proj"])
        put(f"{second}.mlp.linear_fc2", [f"{block}.mlp.down_proj"])
        put(f"{second}.mlp.router", [f"{block}.block_sparse_moe.gate"])
        for e in range(spec.num_experts or 0):
            source = f"{second}.mlp.experts.local_experts.{e}"
            expert = f"{block}.block_sparse_moe.experts.{e}"
            put(f"{source}.linear_fc1", [f"{expert}.w1", f"{expert}.w3"])
            put(f"{source}.linear_fc2", [f"{expert}.w2"])
    return theirs | _head(ours, spec, vocab_size)


def _halves(block: int) -> tuple[str, str]:
    return f"decoder.layers.{2 * block}", f"decoder.layers.{2 * block + 1}"


def _gpt2_layers(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    for n in range(spec.num_layers):
        first, second = _halves(n)
        yield f"{first}.input_layernorm", f"h.{n}.ln_1"
        yield f"{first}.self_attention.linear_qkv", f"h.{n}.attn.c_attn"
        yield f"{first}.self_attention.linear_proj", f"h.{n}.attn.c_proj"
        yield f"{second}.pre_mlp_layernorm", f"h.{n}.ln_2"
        yield f"{second}.mlp.linear_fc1", f"h.{n}.mlp.c_fc"
        yield f"{second}.mlp.linear_fc2", f"h.{n}.mlp.c_proj"
    yield "decoder.final_norm", "ln_f"


def _split_qkv(tensor: Tensor, spec: ModelSpec) -> list[Tensor]:
    queries = spec.num_attention_heads // spec.query_groups * spec.head_size
    parts = tensor.unflatten(0, (spec.query_groups, -1)).split([queries, *[spec.head_size] * 2], 1)
    return [part.flatten(0, 1) for part in parts]


def _head(ours: Weights, spec: ModelSpec, vocab_size: int) -> Weights:
    untied = spec.untie_embeddings_and_output_weights
    return {"lm_head.weight": ours["output_layer.weight"][:vocab_size]} if untied else {}
