"""Checkpoints to Hugging Face folders, and GPT-2 to a checkpoint. Neither needs `transformers`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_prep.atomic import write_files
from data_prep.errors import BootcampError
from data_prep.inputs import PathLike, decoded_text
from data_prep.tokenizer import Tokenizer
from labs.parallel.launcher import launch
from labs.spec.huggingface import from_gpt2_config, to_config
from labs.train.checkpoints import Checkpoint, require_checkpoint, saved_steps, step_folder

_OURS = "bootcamp_step"  # in config.json; marks a folder that a later export may replace


def export(load: PathLike, output: PathLike, *, ckpt_step: int | None = None) -> Path:
    """Write a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""
    checkpoint, folder = require_checkpoint(load, ckpt_step), Path(output).expanduser()
    existing = folder / "config.json"
    if any(folder.glob("[!.]*")) and not (existing.is_file() and _OURS in existing.read_text()):
        raise BootcampError(
            f"{folder} holds other files than an earlier export. Choose a new folder."
        )
    tokenizer = checkpoint.tokenizer()
    if "tokenizer.json" not in tokenizer.files():
        raise BootcampError(
            "A SentencePiece model cannot be exported as it is. Train with the same vocabulary "
            "as a tokenizer.json."
        )
    settings = checkpoint.settings
    dtype = "bfloat16" if settings.get("bf16") else "float16" if settings.get("fp16") else "float32"
    config = to_config(checkpoint.model) | {
        "vocab_size": tokenizer.vocab_size,
        "bos_token_id": tokenizer.eod,
        "eos_token_id": tokenizer.eod,
        "dtype": dtype,
        _OURS: checkpoint.progress.iteration,
    }
    launch(_export_on_rank, 1, checkpoint, config, folder, device="cpu")
    return folder


def import_model(model: PathLike, output: PathLike, *, tokenizer: Tokenizer | None = None) -> Path:
    """Make a checkpoint at step 0 from a GPT-2 folder or hub name, and return its folder.

    `tokenizer` may extend the model's own; its new tokens get new embedding rows.
    """
    root = Path(output).expanduser()
    if saved_steps(root):
        raise BootcampError(f"{root} already holds checkpoints. Choose a new --output.")
    folder = _local_folder(str(model))
    try:
        config = dict(json.loads(decoded_text(folder / "config.json")))
    except (json.JSONDecodeError, TypeError) as error:
        raise BootcampError(f"{folder}/config.json is damaged ({error}). Copy it again.") from None
    spec, own = from_gpt2_config(config), Tokenizer.load(folder)
    tokenizer = tokenizer or own
    if not tokenizer.vocab.items() >= own.vocab.items():
        raise BootcampError(
            "That tokenizer does not keep the model's ids. Make one that does with "
            f"`bootcamp tokenizer train --extend {folder}`."
        )
    if not any(folder.glob("*.safetensors")):
        raise BootcampError(
            f"{folder} has no .safetensors file. Load the model in transformers and call "
            "save_pretrained to get one."
        )
    checkpoint = Checkpoint(step_folder(root, 0), asdict(spec))
    launch(_import_on_rank, 1, folder, checkpoint, tokenizer, device="cpu")
    return root


def _local_folder(model: str) -> Path:
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    from huggingface_hub import hf_hub_download

    try:
        names = ("config.json", "tokenizer.json", "model.safetensors")
        files = [hf_hub_download(model, name) for name in names]
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise BootcampError(
            f"{model} is not a folder, and could not be fetched from the hub "
            f"({str(error).strip().splitlines()[0]}). Check the name, or download it and give "
            f"the folder."
        ) from error
    return Path(files[0]).parent


def _export_on_rank(checkpoint: Checkpoint, config: dict[str, Any], folder: Path) -> None:
    import safetensors.torch
    import torch

    from labs.model.huggingface import to_gpt2, to_llama, without_mup
    from labs.train.inference import LoadedModel

    loaded = LoadedModel(checkpoint)
    rename = to_gpt2 if config["model_type"] == "gpt2" else to_llama
    weights = rename(
        without_mup(dict(loaded.model.named_parameters()), loaded.spec),
        loaded.spec,
        config["vocab_size"],
    )
    dtype = getattr(torch, config["dtype"])
    weights = {
        name: value.detach().to(dtype, copy=True).contiguous() for name, value in weights.items()
    }
    eod = loaded.tokenizer.eod
    end = None if eod is None else loaded.tokenizer.decode([eod])
    # The generic class takes tokenizer.json as it is. Llama's would add a token in front.
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": end,
        "eos_token": end,
    }
    contents = {
        "config.json": json.dumps(config, indent=2).encode(),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2).encode(),
        **loaded.tokenizer.files(),
        "model.safetensors": safetensors.torch.save(weights, {"format": "pt"}),
    }
    write_files(folder, contents)


def _import_on_rank(folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    import safetensors.torch

    from labs.model.huggingface import from_gpt2
    from labs.model.weights import fill
    from labs.train import state
    from labs.train.inference import build_whole

    model = build_whole(checkpoint.model, tokenizer.vocab_size)
    try:
        theirs = {}
        for file in sorted(folder.glob("*.safetensors")):
            theirs.update(safetensors.torch.load_file(file))
        ours = from_gpt2(theirs, checkpoint.model, tokenizer.vocab_size)
        for name, parameter in model.named_parameters():
            padded = "word_embeddings" in name or "output_layer" in name
            if ours[name].shape[padded:] != parameter.shape[padded:]:
                raise KeyError(f"{name} of shape {tuple(parameter.shape)}")
    except (KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise BootcampError(
            f"The weights in {folder} are damaged or do not match its config.json ({error!r}). "
            "Copy the model again."
        ) from error
    fill([model], lambda name, shape: ours[name])
    state.save(checkpoint, [model], tokenizer)
