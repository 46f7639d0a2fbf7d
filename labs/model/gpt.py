"""A GPT as megatron-core's HybridModel, whose pattern `*-` is one attention layer and one MLP."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from labs.model.blocks import LeanAttention, LeanMlp
from labs.model.layers import Attention, Norm
from labs.parallel.rank import rank_device
from labs.spec.layout import Layout
from labs.spec.model import ModelSpec, padded_vocab_size
from labs.spec.speed import Speed


def start_model_parallel(spec: ModelSpec, layout: Layout, timeout_minutes: int = 10) -> None:
    """Make Megatron's process groups: its "MPU"."""
    parallel_state.destroy_model_parallel()
    chunks = layout.chunks(spec)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        distributed_timeout_minutes=timeout_minutes,
        create_gloo_process_groups=torch.distributed.get_backend() != "fake",
    )


def transformer_config(
    spec: ModelSpec, layout: Layout, dtype: torch.dtype = torch.float32, **settings: Any
) -> TransformerConfig:
    chunks = layout.chunks(spec)
    if layout.recompute_granularity == "full":
        settings["recompute_method"] = layout.recompute_method
        settings["recompute_num_layers"] = 2 * layout.recompute_num_layers
    if spec.num_experts:
        settings["num_moe_experts"] = spec.num_experts
        settings["moe_router_topk"] = spec.moe_router_topk
        # Under tensor parallelism the all-to-all gathers pieces of unequal size, which gloo cannot.
        even = layout.tp > 1 and torch.distributed.get_backend() == "gloo"
        settings["moe_token_dispatcher_type"] = "allgather" if even else "alltoall"
        # A softmax over the one chosen expert is always 1, and the router would never learn.
        settings["moe_router_pre_softmax"] = spec.moe_router_topk == 1
    return TransformerConfig(
        is_hybrid_model=True,
        transformer_impl="local",
        cuda_graph_modules=[],  # the default is a deprecated spelling of this
        num_layers=2 * spec.num_layers,  # a hybrid model counts each half of a block
        hidden_size=spec.hidden_size,
        num_attention_heads=spec.num_attention_heads,
        num_query_groups=spec.query_groups,
        kv_channels=spec.head_size,
        ffn_hidden_size=spec.ffn_size,
        moe_ffn_hidden_size=spec.ffn_size if spec.num_experts else None,
        normalization=spec.normalization,
        layernorm_epsilon=spec.norm_epsilon,
        gated_linear_unit=spec.swiglu,
        # GPT-2's GELU is the tanh form, which is also what Megatron's fused kernel computes.
        activation_func=F.silu if spec.swiglu else partial(F.gelu, approximate="tanh"),
        use_mup=spec.use_mup,
        mup_base_hidden_size=spec.mup_base_hidden_size,
        mup_base_head_dim=spec.mup_base_head_dim,
        attention_softmax_in_fp32=False,  # as pretrain_gpt.py has it
        add_bias_linear=not spec.disable_bias_linear,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        # With two interleaved stages, one batch of sends could swap activations and gradients.
        batch_p2p_comm=chunks == 1,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        sequence_parallel=layout.splits_sequence,
        recompute_granularity=layout.recompute_granularity,
        **settings,
    )


def build_gpt(
    spec: ModelSpec, layout: Layout, config: TransformerConfig, vocab_size: int, speed: Speed
) -> list[HybridModel]:
    """This rank's pieces of the model: one, or several in an interleaved pipeline."""
    chunks = layout.chunks(spec)
    stages = layout.pp * chunks
    block = "*E" if spec.num_experts else "*-"
    pattern = "|".join([block * (spec.num_layers // stages)] * stages)
    HybridModel.mup_warning_printed = True  # that muP is experimental: the manual says so once
    models = []
    for chunk in range(chunks):
        stage = chunk * layout.pp + parallel_state.get_pipeline_model_parallel_rank()
        model = HybridModel(
            config,
            _stack_spec(spec, speed),
            vocab_size=padded_vocab_size(vocab_size, layout.tp, spec.make_vocab_size_divisible_by),
            max_sequence_length=spec.positions,
            hybrid_layer_pattern=pattern,
            pre_process=stage == 0,
            post_process=stage == stages - 1,
            share_embeddings_and_output_weights=not spec.untie_embeddings_and_output_weights,
            position_embedding_type=spec.position_embedding_type,
            rotary_base=spec.rotary_base,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=chunk if chunks > 1 else None,
        )
        models.append(model.to(rank_device(), config.params_dtype))
    return models


def _stack_spec(spec: ModelSpec, speed: Speed) -> ModuleSpec:
    """Megatron's local GPT layer, cut into its two halves, with our norm and attention."""
    stock = get_gpt_layer_local_submodules(num_experts=spec.num_experts, moe_grouped_gemm=False)
    if speed.use_flash_attn:
        stock.self_attention.submodules.core_attention = Attention

    def half(lean: type, submodules: TransformerLayerSubmodules) -> ModuleSpec:
        if speed.lean_blocks:
            return ModuleSpec(lean, {"compile": speed.compile_blocks}, submodules)
        return ModuleSpec(TransformerLayer, submodules=submodules)

    attention = TransformerLayerSubmodules(
        input_layernorm=Norm, self_attention=stock.self_attention, self_attn_bda=stock.self_attn_bda
    )
    mlp = TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=stock.mlp, mlp_bda=stock.mlp_bda)
    submodules = HybridStackSubmodules(
        attention_layer=half(LeanAttention, attention),
        mlp_layer=half(LeanMlp, mlp),
        moe_layer=ModuleSpec(module=TransformerLayer, submodules=mlp),
        final_norm=Norm,
    )
    return ModuleSpec(module=HybridStack, submodules=submodules)
