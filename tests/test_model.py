"""Our model against Megatron's stock GPTModel, and our counts against the model."""

import pytest

from labs.estimate.counts import flops_per_token, parameters
from labs.parallel import launch
from labs.spec.hardware import find_gpu
from labs.spec.layout import Layout
from labs.spec.model import LLAMA_STYLE, ModelSpec

SHAPE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 16}
STYLES = {
    "gpt2": {},
    "llama": LLAMA_STYLE | {"num_query_groups": 2, "untie_embeddings_and_output_weights": True},
}


def both_losses(spec):
    import re

    import torch
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from labs.model.gpt import transformer_config
    from labs.model.loss import TokenLoss
    from labs.train.inference import build_whole

    ours = build_whole(spec, 128)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    config = transformer_config(spec, Layout())
    config.num_layers, config.is_hybrid_model = spec.num_layers, False
    stock = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=spec.normalization),
        128,
        spec.seq_length,
        position_embedding_type=spec.position_embedding_type,
        share_embeddings_and_output_weights=not spec.untie_embeddings_and_output_weights,
    ).eval()
    renamed = {
        re.sub(r"layers\.(\d+)", lambda n: f"layers.{int(n[1]) // 2}", name).replace(
            "final_norm", "final_layernorm"
        ): value
        for name, value in ours.state_dict().items()
    }
    stock.load_state_dict(renamed)
    tokens, labels = torch.randint(128, (2, 3, spec.seq_length))
    positions = torch.arange(spec.seq_length).expand(3, -1)
    future = torch.ones(1, 1, spec.seq_length, spec.seq_length).triu(1).bool()
    return (
        ours(tokens, positions, None, labels=labels, output_processor=TokenLoss(128))
        .flatten()
        .tolist(),
        stock(tokens, positions, future, labels=labels).flatten().tolist(),
    )


@pytest.mark.parametrize("style", STYLES)
def test_the_same_weights_give_the_loss_of_megatrons_gptmodel(style):
    [(ours, stock)] = launch(both_losses, 1, ModelSpec(**SHAPE, **STYLES[style]), device="cpu")
    assert ours == pytest.approx(stock, abs=1e-5)


def test_gpt2_small():
    spec = ModelSpec(num_layers=12, hidden_size=768, num_attention_heads=12, seq_length=1024)
    assert parameters(spec, 50_257) == 124_439_808
    assert (
        flops_per_token(spec, 50_257) == 72 * 12 * 768**2 + 12 * 12 * 768 * 1024 + 6 * 768 * 50_257
    )


def test_an_unlisted_gpu_is_not_taken_for_a_listed_one():
    names = [
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA L40S",
        "NVIDIA H100 NVL",
        "RTX A1000",
    ]
    assert [(gpu := find_gpu(name)) and gpu.tflops for name in names] == [
        312,
        989,
        756,
        None,
        None,
        None,
    ]
