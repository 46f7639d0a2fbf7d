"""The shape of a GPT or a T5, in Megatron's words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from data_prep.errors import BootcampError
from labs.spec.options import Options, divisors, flag, one_of, option

REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length")
LLAMA_STYLE: dict[str, Any] = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "disable_bias_linear": True,
}
"""What turns GPT-2's block, the default, into Llama's."""


def padded_vocab_size(vocab_size: int, tensor_parallel: int = 1, multiple: int = 128) -> int:
    """Each rank gets an equal share of the rows, of a size that suits the matrix units."""
    step = multiple * tensor_parallel
    return -(-vocab_size // step) * step


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Options):
    """Model"""

    num_layers: int = option("transformer blocks", least=1, most=10_000)
    hidden_size: int = option("width of the residual stream", least=1, most=2**20)
    num_attention_heads: int = option("attention heads", least=1, most=2**14)
    seq_length: int = option("tokens in a sample", least=1, most=2**24)
    max_position_embeddings: int | None = option(
        "positions the model knows (default: the sequence length)", None, least=1, most=2**24
    )
    ffn_hidden_size: int | None = option(
        "width of the MLP (default: 4h, or about 8h/3 with SwiGLU)", None, least=1, most=2**23
    )
    kv_channels: int | None = option("width of a head (default: h / heads)", None, least=1)
    num_query_groups: int | None = option("key-value heads (default: one a head)", None, least=1)
    position_embedding_type: str = option(
        "how the model learns order (relative is Google's T5, for estimates only)",
        "learned_absolute",
        choices=("learned_absolute", "rope", "relative"),
    )
    rotary_base: int = option("base period of RoPE", 10_000, least=2)
    normalization: str = option("kind of norm", "LayerNorm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = option("added to the variance in a norm", 1e-5, most=1)
    swiglu: bool = option("a gated SiLU MLP in place of GELU", False)
    disable_bias_linear: bool = option("no biases in linear layers", False)
    untie_embeddings_and_output_weights: bool = option("a separate output matrix", False)
    make_vocab_size_divisible_by: int = option("pad each rank's vocabulary to this", 128, least=1)
    num_experts: int | None = option("experts in each MLP (default: dense)", None, least=2)
    moe_router_topk: int = option("experts that each token visits", 2, least=1)
    model_type: str = option("T5's encoder has the sizes above", "gpt", choices=("gpt", "t5"))
    decoder_seq_length: int | None = option("T5: tokens for the decoder", None, least=2, most=2**24)
    decoder_num_layers: int | None = option(
        "T5: (default: as the encoder)", None, least=1, most=10_000
    )
    use_mup: bool = option("scale with the width so that learning rates transfer", False)
    mup_base_hidden_size: int | None = option(
        "the width at which muP changes no rate", None, least=1
    )
    mup_base_head_dim: int | None = option(
        "the head width at which it changes no score", None, least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_kind()
        heads = self.num_attention_heads
        if self.kv_channels is None and self.hidden_size % heads:
            raise BootcampError(
                f"--hidden-size {self.hidden_size} cannot be split into {heads} heads. "
                f"Use --num-attention-heads {one_of(divisors(self.hidden_size)[:12])}."
            )
        if heads % self.query_groups:
            raise BootcampError(
                f"{heads} attention heads cannot form --num-query-groups {self.query_groups}. "
                f"Use {one_of(divisors(heads))}."
            )
        if self.position_embedding_type == "rope" and self.head_size % 2:
            raise BootcampError(
                f"RoPE turns pairs of channels, and a head has {self.head_size}. "
                "Change --hidden-size or --num-attention-heads to make that even."
            )
        if self.positions < max(self.seq_length, self.target_length):
            raise BootcampError(
                f"--seq-length {max(self.seq_length, self.target_length)} is more than "
                "--max-position-embeddings "
                f"{self.positions}. Shorten the first or raise the second."
            )
        if self.num_experts and not self.disable_bias_linear:
            raise BootcampError(
                "Megatron's plain PyTorch experts cannot train biases. Add --disable-bias-linear."
            )
        if self.num_experts and self.moe_router_topk > self.num_experts:
            raise BootcampError(
                f"--moe-router-topk {self.moe_router_topk} is more than the {self.num_experts} "
                f"experts. Use 1 to {self.num_experts}."
            )

    def _require_one_kind(self) -> None:
        t5 = self.model_type == "t5"
        if not t5 and (
            self.decoder_seq_length
            or self.decoder_num_layers
            or self.position_embedding_type == "relative"
        ):
            raise BootcampError(
                "A GPT has no separate decoder or relative positions. Add --model t5, or leave "
                "those out."
            )
        if t5 and (
            self.num_experts or self.use_mup or self.query_groups != self.num_attention_heads
        ):
            raise BootcampError(
                "Megatron's T5 has no experts, muP or grouped queries. Leave those out."
            )
        if not self.use_mup and (self.mup_base_hidden_size or self.mup_base_head_dim):
            raise BootcampError(
                "The --mup- settings do nothing alone. Add --use-mup, or leave them out."
            )

    def require_buildable(self) -> None:
        if self.position_embedding_type == "relative":
            raise BootcampError(
                "Google's T5 can be estimated but not built: Megatron's plain attention takes no "
                "relative positions. Add --position-embedding-type learned_absolute."
            )

    @property
    def decoder_layers(self) -> int:
        return self.decoder_num_layers or self.num_layers

    @property
    def target_length(self) -> int:
        """The tokens of a sample that get a loss, padding included."""
        t5_default = self.seq_length // 4 + 4
        return self.decoder_seq_length or (
            t5_default if self.model_type == "t5" else self.seq_length
        )

    @property
    def width_multiplier(self) -> float:
        """muP's m: 1 without it."""
        return self.hidden_size / (self.mup_base_hidden_size or self.hidden_size)

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def positions(self) -> int:
        return self.max_position_embeddings or max(self.seq_length, self.target_length)

    @property
    def ffn_size(self) -> int:
        """SwiGLU has three matrices for GELU's two, so Megatron narrows it to about 2/3."""
        gated = max(64, 8 * self.hidden_size // 3 // 64 * 64)
        return self.ffn_hidden_size or (gated if self.swiglu else 4 * self.hidden_size)

    def architecture(self) -> dict[str, Any]:
        """What two runs must agree on to share weights, with every default worked out."""
        learned = self.position_embedding_type == "learned_absolute"
        return {
            "model_type": self.model_type,
            "decoder_num_layers": self.decoder_layers if self.model_type == "t5" else None,
            "use_mup": self.use_mup,
            "mup_base_hidden_size": self.mup_base_hidden_size
            or (self.hidden_size if self.use_mup else None),
            "mup_base_head_dim": self.mup_base_head_dim,
            "num_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "num_attention_heads": self.num_attention_heads,
            "num_query_groups": self.query_groups,
            "kv_channels": self.head_size,
            "swiglu": self.swiglu,
            "ffn_hidden_size": self.ffn_size,
            "position_embedding_type": self.position_embedding_type,
            "max_position_embeddings": self.positions if learned else None,
            "normalization": self.normalization,
            "disable_bias_linear": self.disable_bias_linear,
            "untie_embeddings_and_output_weights": self.untie_embeddings_and_output_weights,
            "num_experts": self.num_experts,
        }


def require_shape(settings: Mapping[str, Any]) -> None:
    if missing := [flag(name) for name in REQUIRED if name not in settings]:
        raise BootcampError(
            f"The model's shape is incomplete. Add {', '.join(missing)}, or name a --model."
        )
