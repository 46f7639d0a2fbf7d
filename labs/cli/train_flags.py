"""From a pretrain_gpt.py command line, of today or of 2021, to a TrainConfig.

A flag is honoured, or named: with a notice if the model comes out the same without it, and with
an error otherwise.
"""

import argparse
import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from data_prep.errors import BootcampError
from data_prep.inputs import decoded_text
from labs.cli.option_flags import add_option_flags, given_options
from labs.parallel.rank import say, under_torchrun
from labs.spec.model import REQUIRED, require_shape
from labs.spec.options import flag, value_types
from labs.spec.presets import PRESETS, preset
from labs.spec.speed import SWITCHES
from labs.train import TrainConfig
from labs.train.config import with_preset
from labs.train.from_text import TextSource
from labs.train.job import starting_point

RENAMED = {
    "model_parallel_size": "tensor_model_parallel_size",
    "batch_size": "micro_batch_size",
    "encoder_seq_length": "seq_length",
    "encoder_num_layers": "num_layers",
    "warmup": "lr_warmup_fraction",
    "layernorm_epsilon": "norm_epsilon",
    "checkpoint_num_layers": "recompute_num_layers",
    "activations_checkpoint_method": "recompute_method",
    "activations_checkpoint_num_layers": "recompute_num_layers",
}
SHORTHANDS: dict[str, dict[str, Any]] = {
    "checkpoint_activations": {"recompute_granularity": "full"},
    "activations_checkpoint_method": {"recompute_granularity": "full"},
    "recompute_activations": {"recompute_granularity": "selective"},
    "use_rotary_position_embeddings": {"position_embedding_type": "rope"},
    "group_query_attention": {"num_query_groups": 1},
    "enable_cuda_graph": {"cuda_graphs": True},
    **{f"no_{name}": {name: False} for name in SWITCHES},
}
# These ask for what happens anyway, provided that their value is one of those listed.
ALREADY_SO: dict[str, tuple[str, ...]] = {
    "accumulate_allreduce_grads_in_fp32": (),
    "attention_backend": ("auto", "flash", "fused"),
    "calculate_per_token_loss": (),
    "ckpt_format": ("torch_dist",),
    "data_impl": ("mmap", "infer"),
    "dataloader_type": ("single",),
    "exit_signal_handler": (),
    "log_memory_to_tensorboard": (),
    "log_throughput": (),
    "log_validation_ppl_to_tensorboard": (),
    "log_batch_size_to_tensorboard": (),
    "moe_router_load_balancing_type": ("aux_loss",),
    "moe_token_dispatcher_type": ("alltoall",),
    "openai_gelu": (),
    "optimizer": ("adam",),
    "override_lr_scheduler": (),
    "override_opt_param_scheduler": (),
    "rotary_percent": ("1", "1.0"),
    "transformer_impl": ("local",),
    "use_dist_ckpt": (),
    "use_mcore_models": (),
}
_KERNELS = "it chooses between kernels, and PyTorch's are used"
_OVERLAP = "tensor-parallel communication is overlapped as the layers in use do it"
NO_EFFECT = {
    **dict.fromkeys(
        """attention_backend attention_softmax_in_fp32 moe_grouped_gemm
        moe_token_dispatcher_type no_bias_dropout_fusion no_bias_gelu_fusion no_bias_swiglu_fusion
        no_masked_softmax_fusion no_persist_layer_norm
        no_query_key_layer_scaling no_rope_fusion transformer_impl""".split(),  # noqa: SIM905
        _KERNELS,
    ),
    **dict.fromkeys(["no_async_tensor_model_parallel_allreduce", "tp_comm_overlap"], _OVERLAP),
    "DDP_impl": "Megatron's DDP is always used",
    "data_impl": "datasets are always memory-mapped",
    "local_rank": "it is read from LOCAL_RANK",
    "no_load_rng": "dropout follows from --seed and the step, so there is no state to load",
    "no_save_rng": "dropout follows from --seed and the step, so there is no state to save",
    "no_position_embedding": "--position-embedding-type alone decides that",
    "num_workers": "samples are read in the ranks, without loader processes",
    "use_cpu_initialization": "weights are always drawn on the CPU",
}


def add_train_flags(parser: argparse.ArgumentParser, shown: Collection[str] = ()) -> None:
    """Use with `parse_known_args`, and put the words left over in `other_words`."""
    parser.allow_abbrev = False  # --lr-warmup must not pass for --lr-warmup-init
    parser.usage = "%(prog)s [CONFIG.toml] [flags]"
    parser.add_argument("--model", help=f"a Hugging Face config.json, or: {', '.join(PRESETS)}")
    add_option_flags(parser, TrainConfig, shown=shown)
    if not shown:
        add_option_flags(parser, TextSource)


def train_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the files and flags say, under our names."""
    files, other = _parse_other_words(arguments.other_words)
    remarks: list[str] = []
    settings: dict[str, Any] = {}
    for file in files:
        settings |= _translate(_read_toml(Path(file)), remarks, f"{file}: ")
    settings |= _translate(other, remarks, "")
    settings |= given_options(arguments, TrainConfig) | given_options(arguments, TextSource)
    for remark in remarks:
        say(remark)
    return settings | ({"model": arguments.model} if arguments.model else {})


def train_config(arguments: argparse.Namespace, ranks: int | None = None) -> TrainConfig:
    """`ranks` is the world size, where an allocation has already fixed it."""
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun() else ranks
    settings = train_settings(arguments)
    model = str(settings.pop("model", "gpt"))
    source = TextSource(
        **{name: settings.pop(name) for name in value_types(TextSource) if name in settings}
    )
    if ranks and settings.setdefault("world_size", ranks) != ranks:
        raise BootcampError(
            f"--world-size is {settings['world_size']}, but the job has {ranks} ranks. "
            f"Leave it out."
        )
    settings = with_preset(model, settings)
    if any(name not in settings for name in REQUIRED):
        where = [
            settings.get(name) for name in ("load", "save", "ckpt_step", "pretrained_checkpoint")
        ]
        if start := starting_point(*where)[0]:
            settings = start.model_settings | settings
    require_shape(settings)
    return source.applied_to(TrainConfig(**settings), preset(model).get("vocab_size"))


def _parse_other_words(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """TOML files, and flags that TrainConfig lacks, each with its value or True."""
    files: list[str] = []
    other: dict[str, Any] = {}
    name = None
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            other[name] = value or True
        elif word.endswith(".toml") or name is None:
            files.append(word)
        else:
            other[name] = word if other[name] is True else f"{other[name]} {word}"
    return files, {
        name: _number(value) if name.replace("-", "_") in RENAMED else value
        for name, value in other.items()
    }


def _number(value: Any) -> Any:
    try:
        return value if value is True else float(value)
    except ValueError:
        return value


def _read_toml(path: Path) -> dict[str, Any]:
    """Tables only group keys, so they are flattened."""
    try:
        document = tomllib.loads(decoded_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BootcampError(
            f"{path} is not TOML ({error}). Write a flag a line, as num-layers = 12 or split = "
            f'"90,10,0".'
        ) from None
    flat: dict[str, Any] = {}
    for name, value in document.items():
        for key, item in value.items() if isinstance(value, dict) else [(name, value)]:
            key = key.lstrip("-").replace("-", "_")
            if key in flat:
                raise BootcampError(f"{path} sets {flag(key)} twice. Keep one.")
            flat[key] = item
    return flat


def _translate(given: dict[str, Any], remarks: list[str], where: str) -> dict[str, Any]:
    known = value_types(TrainConfig) | value_types(TextSource) | {"model": str}
    implied: dict[str, Any] = {}
    settings, refused = {}, []
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if name in SHORTHANDS and value:
            implied |= SHORTHANDS[name]
        if name == "attention_backend" and value in ("unfused", "local"):
            implied["use_flash_attn"] = False
        elif name in known or name in RENAMED:
            if name in known and not where:  # argparse left it over, so it is misspelt
                refused.append(f"--{spelling} (did you mean {flag(name)}?)")
            settings[RENAMED.get(name, name)] = value
        elif name in SHORTHANDS or (
            name in ALREADY_SO and str(value) in (ALREADY_SO[name] or ["True"])
        ):
            continue
        elif name in NO_EFFECT:
            remarks.append(f"{where}{flag(name)} has no effect: {NO_EFFECT[name]}.")
        elif name in ALREADY_SO:
            refused.append(
                f"{flag(name)} {value} (only {' or '.join(ALREADY_SO[name]) or 'the bare flag'} is)"
            )
        else:
            close = difflib.get_close_matches(name, known, 1, cutoff=0.8)
            refused.append(
                f"--{spelling}" + "".join(f" (did you mean {flag(match)}?)" for match in close)
            )
    if refused:
        raise BootcampError(
            f"{where}not supported: {', '.join(refused)}. Leave that out; `bootcamp train --help` "
            "lists what is."
        )
    return implied | settings
