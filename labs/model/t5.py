"""megatron-core's T5Model, with our norm and attention."""

from copy import copy
from typing import Any

from megatron.core.models.T5 import T5Model
from megatron.core.models.T5.t5_spec import (
    decoder_model_with_local_spec,
    encoder_model_with_local_spec,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from labs.model.layers import Attention, Norm
from labs.parallel.rank import rank_device
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec, padded_vocab_size
from labs.spec.speed import Speed


def build_t5(
    spec: ModelSpec, layout: Layout, config: TransformerConfig, vocab_size: int, speed: Speed
) -> list[T5Model]:
    """`config` becomes the decoder's. Here a layer is a whole block, not half of one."""
    config.is_hybrid_model, config.num_layers = False, spec.decoder_layers
    if config.recompute_num_layers:
        config.recompute_num_layers = layout.recompute_num_layers
    encoder_config = copy(config)
    encoder_config.num_layers = spec.num_layers
    model = T5Model(
        config,
        encoder_config,
        _stack(encoder_model_with_local_spec(), spec.num_layers, speed),
        _stack(decoder_model_with_local_spec(), spec.decoder_layers, speed),
        vocab_size=padded_vocab_size(vocab_size, layout.tp, spec.make_vocab_size_divisible_by),
        max_sequence_length=spec.positions,
        share_embeddings_and_output_weights=not spec.untie_embeddings_and_output_weights,
        position_embedding_type=spec.position_embedding_type,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    model.position_embeddings = None  # a second name for the table, which would be saved twice
    return [model.to(rank_device(), config.params_dtype)]


def _stack(layer: ModuleSpec, layers: int, speed: Speed) -> TransformerBlockSubmodules:
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    attentions = [parts.self_attention]
    if isinstance(parts.cross_attention, ModuleSpec):
        parts.pre_cross_attn_layernorm = Norm
        attentions.append(parts.cross_attention)
    for attention in attentions if speed.use_flash_attn else ():
        attention.submodules.core_attention = Attention
    return TransformerBlockSubmodules([layer] * layers, layer_norm=Norm)


def t5_logits(model: Any, tokens: Tensor, is_text: Tensor, decoder_tokens: Tensor) -> Tensor:
    """[b, s], [b, s] and [b, t] -> [b, t, V / tp]. The decoder's padding comes last, so its causal
    mask already hides it."""
    padding = (is_text == 0)[:, None, None, :]
    return model(tokens, decoder_tokens, padding, None, padding)
