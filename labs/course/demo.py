"""The whole course in one call, from raw Swedish text to a model that writes some."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.progress import notice
from data_prep.tokenizer import Tokenizer
from labs.course import materials
from labs.spec.model import LLAMA_STYLE
from labs.system.paths import set_aside, workspace
from labs.system.tier import by_tier
from labs.train import TrainConfig, generate, read_metrics, train
from labs.train.baselines import baselines
from labs.train.curves import plot_run, save_figure

PROMPT = "I Stockholm"


@dataclass(frozen=True)
class Demo:
    steps: int
    world_size: int
    val_bits_per_byte: float
    baselines: dict[str, float]
    sample: str
    plot: Path
    checkpoint: Path
    seconds: float


def swedish_sizes() -> dict[str, Any]:
    """The model and run that this tier can finish in a few minutes."""
    return {
        "num_layers": by_tier(smoke=1, cpu=2, gpu=4),
        "hidden_size": by_tier(smoke=32, cpu=128, gpu=256),
        "num_attention_heads": 4,
        "seq_length": by_tier(smoke=64, cpu=64, gpu=256),
        "micro_batch_size": 16,
        "train_iters": by_tier(smoke=20, cpu=1400, gpu=2000),
        "lr": by_tier(smoke=1e-2, cpu=3e-3, gpu=2e-3),
        # Megatron's 0.02 suits a width of thousands. A narrow model learns far slower from it.
        "init_method_std": by_tier(smoke=0.06, cpu=0.06, gpu=0.04),
    }


def demo_config(steps: int | None = None) -> TrainConfig:
    data, sizes = materials.dataset("SV", "2k"), swedish_sizes()
    sizes["train_iters"] = steps = sizes["train_iters"] if steps is None else steps
    return TrainConfig(
        **LLAMA_STYLE,
        **sizes,
        untie_embeddings_and_output_weights=True,
        world_size=2,
        data_path=data,
        tokenizer_model=data.parent,
        split=materials.SPLIT,
        lr_warmup_fraction=0.05,
        adam_beta2=0.95,
        hidden_dropout=0,
        attention_dropout=0,
        full_validation=True,
        eval_interval=max(10, steps // 5),
        log_interval=max(1, steps // 20),
    )


def demo(steps: int | None = None) -> Demo:
    began = time.monotonic()
    notice("1/5 Fetching Swedish text")
    source = materials.fetch("swedish")
    notice(f"    {source.name}, {source.path.stat().st_size / 1e6:.0f} MB, {source.licence}")
    notice("2/5 Training a BPE vocabulary")
    tokenizer = Tokenizer.load(materials.vocabulary("SV", "2k"))
    notice("3/5 Writing .bin/.idx")
    config = demo_config(steps)
    notice("4/5 Training")
    folder = set_aside(workspace() / "demo")
    result = train(config.replace(save=folder))
    notice("5/5 Plotting and sampling")
    scores = baselines(materials.dataset("SV", "2k"), materials.SPLIT, tokenizer)
    save_figure(plot_run(read_metrics(folder), scores), folder / "loss.png")
    (sample,) = generate(folder, PROMPT, max_new_tokens=120, temperature=0.7)
    assert result.val_bits_per_byte is not None
    return Demo(
        result.iteration,
        result.world_size,
        result.val_bits_per_byte,
        scores,
        sample,
        folder / "loss.png",
        folder,
        time.monotonic() - began,
    )
