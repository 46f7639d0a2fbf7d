"""A ModelSpec as the config.json of `transformers`, and back."""

from typing import Any

from data_prep.errors import BootcampError
from labs.spec.model import LLAMA_STYLE, ModelSpec


def to_config(spec: ModelSpec) -> dict[str, Any]:
    """GPT-2, Llama or Mixtral: whichever computes exactly what this model does."""
    if spec.model_type == "t5":
        raise BootcampError(
            "Megatron's T5 has biases and learned positions, which transformers' lacks, so it "
            "cannot be exported. `bootcamp generate` runs it."
        )
    llama_traits = [
        spec.position_embedding_type == "rope",
        spec.normalization == "RMSNorm",
        spec.swiglu,
    ]
    plain_heads = (
        spec.query_groups * spec.head_size == spec.hidden_size
        and spec.query_groups == spec.num_attention_heads
    )
    common: dict[str, Any] = {"tie_word_embeddings": not spec.untie_embeddings_and_output_weights}
    if not any(llama_traits) and plain_heads and not spec.num_experts:
        return common | {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_layer": spec.num_layers,
            "n_embd": spec.hidden_size,
            "n_head": spec.num_attention_heads,
            "n_inner": spec.ffn_size,
            "n_positions": spec.positions,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": spec.norm_epsilon,
        }
    if not all(llama_traits) or (spec.num_experts and spec.moe_router_topk == 1):
        raise BootcampError(
            "transformers has no class for this mix of layers. It has GPT-2 (the defaults), Llama "
            "(--position-embedding-type rope --normalization RMSNorm --swiglu) and Mixtral (those, "
            "with experts at top 2 or more). `bootcamp generate` runs any."
        )
    common |= {
        "num_hidden_layers": spec.num_layers,
        "hidden_size": spec.hidden_size,
        "num_attention_heads": spec.num_attention_heads,
        "num_key_value_heads": spec.query_groups,
        "head_dim": spec.head_size,
        "intermediate_size": spec.ffn_size,
        "max_position_embeddings": spec.positions,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_epsilon,
        "rope_theta": float(spec.rotary_base),
    }
    if spec.num_experts:
        experts = {
            "num_local_experts": spec.num_experts,
            "num_experts_per_tok": spec.moe_router_topk,
        }
        return common | experts | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), not spec.disable_bias_linear)
    return common | biases | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


def from_gpt2_config(config: dict[str, Any]) -> ModelSpec:
    """Keys that are left out have the defaults of `transformers`."""
    if config.get("model_type") != "gpt2":
        raise BootcampError(
            f"This model's type is {config.get('model_type')!r}, and only 'gpt2' can be imported. "
            "Try openai-community/gpt2."
        )
    for key, supported in [
        ("activation_function", ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")),
        ("scale_attn_weights", (True,)),
        ("scale_attn_by_inverse_layer_idx", (False,)),
        ("add_cross_attention", (False,)),
    ]:
        if config.get(key, supported[0]) not in supported:
            raise BootcampError(
                f"This GPT-2 has {key} = {config[key]}, which our block does not compute. "
                f"Choose a model with {supported[0]}."
            )
    return ModelSpec(**_gpt2_shape(config))


def _gpt2_shape(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_layers": config.get("n_layer", 12),
        "hidden_size": config.get("n_embd", 768),
        "num_attention_heads": config.get("n_head", 12),
        "ffn_hidden_size": config.get("n_inner"),
        "seq_length": config.get("n_positions", 1024),
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "untie_embeddings_and_output_weights": not config.get("tie_word_embeddings", True),
    }


def shape_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Settings with the same matrices, and `vocab_size`: enough to count, not to load weights."""
    kind = config["model_type"]
    if kind == "gpt2":
        return _gpt2_shape(config) | {"vocab_size": config.get("vocab_size", 50_257)}
    if kind not in ("llama", "mistral", "mixtral", "gpt_neox", "t5"):
        raise BootcampError(
            f"The model type {kind!r} is not known, and a guess could miscount. Known are gpt2, "
            "llama, mistral, mixtral, gpt_neox and t5. For another, give Megatron's shape flags."
        )
    shape = {
        "vocab_size": config["vocab_size"],
        "untie_embeddings_and_output_weights": not config.get("tie_word_embeddings", kind == "t5"),
    }
    if kind == "t5":
        if config.get("relative_attention_num_buckets", 32) != 32:
            raise BootcampError("Only a T5 with the usual 32 position buckets can be counted.")
        return shape | {
            "model_type": "t5",
            "num_layers": config["num_layers"],
            "decoder_num_layers": config.get("num_decoder_layers"),
            "hidden_size": config["d_model"],
            "num_attention_heads": config["num_heads"],
            "kv_channels": config["d_kv"],
            "ffn_hidden_size": config["d_ff"],
            "seq_length": 512,
            "decoder_seq_length": 128,
            "swiglu": config.get("feed_forward_proj", "relu").startswith("gated"),
            "position_embedding_type": "relative",
            "normalization": "RMSNorm",
            "disable_bias_linear": True,
        }
    biased = config.get("attention_bias", kind == "gpt_neox")
    if biased != config.get("mlp_bias", kind == "gpt_neox"):
        raise BootcampError(
            "This model has biases in only half of a block, and Megatron's flags here are for all "
            "or none. Give its shape as flags, with --disable-bias-linear."
        )
    return (
        shape
        | (LLAMA_STYLE if kind != "gpt_neox" else {"position_embedding_type": "rope"})
        | {
            "num_layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "num_attention_heads": config["num_attention_heads"],
            "num_query_groups": config.get("num_key_value_heads"),
            "kv_channels": config.get("head_dim"),
            "ffn_hidden_size": config["intermediate_size"],
            # The limit that a model was later stretched to says little about its pretraining.
            "seq_length": min(config.get("max_position_embeddings", 2048), 8192),
            "disable_bias_linear": not biased,
            "num_experts": config.get("num_local_experts"),
            "moe_router_topk": config.get("num_experts_per_tok", 2),
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
        }
    )
