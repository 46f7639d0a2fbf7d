"""Models by name: published shapes, a ladder for muP, and TinyStories."""

import difflib
import json
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from data_prep.inputs import decoded_text
from labs.spec.huggingface import shape_from_config
from labs.spec.model import LLAMA_STYLE

type Settings = dict[str, Any]

_NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
_UNTIED = {"untie_embeddings_and_output_weights": True}
_WARM_COSINE = {"lr_decay_style": "cosine", "lr_warmup_fraction": 0.05, "min_lr_fraction": 0.1}


def _shape(layers: int, hidden: int, heads: int, length: int, vocab: int) -> Settings:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "seq_length": length,
        "vocab_size": vocab,
    }


def _gpt2(layers: int, hidden: int, heads: int) -> Settings:
    return _shape(layers, hidden, heads, 1024, 50_257)


def _llama(layers: int, hidden: int, heads: int, groups: int, ffn: int, version: int) -> Settings:
    length, vocab = (4096, 32_000) if version == 2 else (8192, 128_256)
    rest = {"num_query_groups": groups, "ffn_hidden_size": ffn}
    rest |= {"rotary_base": 500_000} if version == 3 else {}
    return _shape(layers, hidden, heads, length, vocab) | LLAMA_STYLE | _UNTIED | _NO_DROPOUT | rest


def _pythia(layers: int, hidden: int, heads: int, vocab: int = 50_304) -> Settings:
    """The same matrices as Pythia's, whose two halves of a block run side by side."""
    rope = {"position_embedding_type": "rope"}
    return _shape(layers, hidden, heads, 2048, vocab) | rope | _UNTIED | _NO_DROPOUT


def _t5(layers: int, hidden: int, heads: int) -> Settings:
    """Google's T5. Megatron's, which `train --model t5` builds, has biases and learned
    positions."""
    return _shape(layers, hidden, heads, 512, 32_128) | {
        "model_type": "t5",
        "decoder_seq_length": 128,
        "position_embedding_type": "relative",
        "normalization": "RMSNorm",
        "disable_bias_linear": True,
    }


def _mup(hidden: int) -> Settings:
    """Only the width changes along the ladder: muP transfers across width, not depth."""
    scaling = {"use_mup": True, "mup_base_hidden_size": 256, "mup_base_head_dim": 64}
    recipe = _WARM_COSINE | _NO_DROPOUT | {"adam_beta2": 0.95}
    return _shape(16, hidden, hidden // 64, 1024, 32_000) | LLAMA_STYLE | _UNTIED | scaling | recipe


PRESETS: dict[str, Settings] = {
    "gpt": {},
    "t5": {"model_type": "t5"},
    "gpt2-small": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
    "gpt3-1.3b": _shape(24, 2048, 16, 2048, 50_257),
    "gpt3-175b": _shape(96, 12_288, 96, 2048, 50_257),
    "megatron-530b": _shape(105, 20_480, 128, 2048, 51_200),
    "megatron-1t": _shape(128, 25_600, 160, 2048, 51_200),
    "llama2-7b": _llama(32, 4096, 32, 32, 11_008, 2),
    "llama2-13b": _llama(40, 5120, 40, 40, 13_824, 2),
    "llama2-70b": _llama(80, 8192, 64, 8, 28_672, 2),
    "llama3-8b": _llama(32, 4096, 32, 8, 14_336, 3),
    "llama3-70b": _llama(80, 8192, 64, 8, 28_672, 3),
    "llama3.1-405b": _llama(126, 16_384, 128, 8, 53_248, 3),
    "mixtral-8x7b": _llama(32, 4096, 32, 8, 14_336, 2) | {"num_experts": 8},
    "pythia-70m": _pythia(6, 512, 8),
    "pythia-160m": _pythia(12, 768, 12),
    "pythia-410m": _pythia(24, 1024, 16),
    "pythia-1b": _pythia(16, 2048, 8),
    "pythia-1.4b": _pythia(24, 2048, 16),
    "pythia-2.8b": _pythia(32, 2560, 32),
    "pythia-6.9b": _pythia(32, 4096, 32, 50_432),
    "pythia-12b": _pythia(36, 5120, 40, 50_688),
    "t5-small": _t5(6, 512, 8),
    "t5-base": _t5(12, 768, 12),
    "t5-large": _t5(24, 1024, 16),
    "mup-5m": _mup(64),
    "mup-11m": _mup(128),
    "mup-28m": _mup(256),
    "mup-83m": _mup(512),
    "mup-265m": _mup(1024),
    "mup-930m": _mup(2048),
    "mup-3.5b": _mup(4096),
    "tinystories": _shape(6, 288, 6, 256, 32_000)
    | LLAMA_STYLE
    | _NO_DROPOUT
    | _WARM_COSINE
    | {"micro_batch_size": 32, "global_batch_size": 512, "lr": 5e-4, "adam_beta2": 0.95},
}
_ALIASES = {"gpt2": "gpt2-small", "gpt3": "gpt3-175b", "llama3-405b": "llama3.1-405b"}
_ALIASES |= {"llama3.1-8b": "llama3-8b", "llama3.1-70b": "llama3-70b"}


def preset(name: str) -> Settings:
    """A name from PRESETS, or a Hugging Face config.json or its folder. The settings are those of
    TrainConfig, and `vocab_size`."""
    key = name.lower().replace("_", "-").replace("llama-", "llama").replace("gpt-", "gpt")
    if (known := _ALIASES.get(key, key)) in PRESETS:
        return dict(PRESETS[known])
    path = Path(name).expanduser()
    if not (path.exists() or path.suffix == ".json"):
        close = "".join(f" Did you mean {it}?" for it in difflib.get_close_matches(key, PRESETS, 1))
        raise BootcampError(
            f"There is no model {name!r}.{close} Give a Hugging Face config.json, Megatron's shape "
            f"flags, or one of: {', '.join(PRESETS)}."
        )
    path = path / "config.json" if path.is_dir() else path
    if path.is_file() and path.stat().st_size > 2**24:
        raise BootcampError(f"{path} is over 16 MiB, so it is no config.json. Give the model's.")
    text = decoded_text(path)
    try:
        config = json.loads(text)
        return shape_from_config(config)
    except BootcampError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BootcampError(
            f"{path} is not a whole config.json ({error!r}). Copy it again from the model's folder."
        ) from error
