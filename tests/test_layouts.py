"""Every layout gives the answer of one rank."""

from functools import cache

import pytest

from labs.spec.model import LLAMA_STYLE
from labs.train import train

TP, PP, CP, EP = (
    {f"{kind}_parallel_size": 2}
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)
SP = TP | {"sequence_parallel": True}
INTERLEAVED = PP | {"num_layers_per_virtual_pipeline_stage": 1}
ZERO = {"use_distributed_optimizer": True}
FULL = {"recompute_granularity": "full"}

STYLES = {
    "gpt2": {},
    "llama": LLAMA_STYLE | {"num_query_groups": 2, "untie_embeddings_and_output_weights": True},
}
LAYOUTS = {
    "tp2": TP,
    "dp2": {"world_size": 2},
    "sp2": SP,
    "pp2": PP,
    "interleaved": INTERLEAVED,
    "cp2": CP,
    "distributed-optimizer": ZERO | {"world_size": 2},
    "full-recompute": FULL,
    "selective-recompute": {"recompute_granularity": "selective"},
    "no-accumulation": {"micro_batch_size": 8},
    "tp2-pp2-dp2": TP | PP | {"world_size": 8},
    "sp2-cp2-interleaved-zero-recompute": SP | CP | INTERLEAVED | ZERO | FULL,
}
EXPERT_LAYOUTS = {"ep2": EP, "ep2-pp2-zero": EP | PP | ZERO, "ep2-sp2": EP | SP, "ep2-cp2": EP | CP}

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
one_rank = cache(train)


def assert_same_run(config, layout):
    wanted, got = one_rank(config), train(config.replace(**layout))
    assert wanted.losses[-1] < wanted.losses[0] - 0.1, "a model that learns nothing proves nothing"
    assert got.losses == pytest.approx(wanted.losses, abs=1e-5, rel=0)
    assert got.grad_norms == pytest.approx(wanted.grad_norms, abs=1e-4, rel=0)
    assert got.val_loss == pytest.approx(wanted.val_loss, abs=1e-5, rel=0)
    assert got.val_bits_per_byte == pytest.approx(wanted.val_bits_per_byte, abs=1e-5, rel=0)
    return got


@devices
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tiny, device, style, layout):
    assert_same_run(tiny.replace(device=device, **STYLES[style]), LAYOUTS[layout])


@devices
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_experts(tiny, device, style, layout):
    experts = {
        "num_experts": 4,
        "num_layers": 2,
        "disable_bias_linear": True,
    }
    assert_same_run(tiny.replace(device=device, **STYLES[style] | experts), EXPERT_LAYOUTS[layout])


def test_a_rank_that_holds_only_padding_rows(tiny):
    assert_same_run(tiny, {"tensor_model_parallel_size": 4})  # 300 tokens in 4 × 128 rows


def test_masked_tokens_are_weighed_alike_on_every_layout(tiny):
    masked = tiny.replace(eod_mask_loss=True, seq_length=64, num_layers=2, full_validation=True)
    assert_same_run(masked, CP | {"world_size": 4})
    assert one_rank(masked).losses != one_rank(masked.replace(eod_mask_loss=False)).losses


@devices
@pytest.mark.parametrize("recompute", ["full", "selective"])
def test_recomputation_replays_the_same_dropout(tiny, device, recompute):
    config = tiny.replace(device=device, hidden_dropout=0.2, attention_dropout=0.2, **SP)
    assert_same_run(config, {"recompute_granularity": recompute})


@devices
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(tiny, device, style, precision):
    config = tiny.replace(device=device, initial_loss_scale=1024, **STYLES[style])
    half = train(config.replace(**{precision: True}, **SP | PP | ZERO))
    assert half.losses == pytest.approx(one_rank(config).losses, abs=1e-2)
    assert half.losses != pytest.approx(one_rank(config).losses, abs=1e-6, rel=0)


def test_fp16_skips_overflowing_steps_and_lowers_its_scale(tiny):
    records = []
    config = tiny.replace(fp16=True, initial_loss_scale=2**22, hysteresis=1, train_iters=12, **PP)
    result = train(config, on_record=records.append)
    assert result.grad_norms[0] is None
    assert result.grad_norms[-1] is not None
    assert records[1]["loss_scale"] == 2**21
