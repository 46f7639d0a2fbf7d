"""No switch of the fast path changes the run, and one that cannot serve says so."""

import pytest
from test_layouts import CP, FULL, INTERLEAVED, PP, SP, STYLES, TP, ZERO, assert_same_run, devices

from labs.parallel import RankError, launch
from labs.spec.layout import Layout
from labs.spec.speed import ALL_OFF, SWITCHES, Situation, Speed, choose_switches
from labs.train import train
from labs.train.job import plan_job

DEFAULTS = dict.fromkeys(SWITCHES)
OVERLAP = {"world_size": 2, "overlap_grad_reduce": True, "ddp_bucket_size": 5000}
GATHER = OVERLAP | ZERO | {"overlap_param_gather": True}
COMPILED = DEFAULTS | {"compile_blocks": True}


@pytest.fixture(scope="module")
def stock(tiny):
    return tiny.replace(**ALL_OFF, clip_grad=0.5)


@devices
@pytest.mark.parametrize(
    "change",
    [
        {"cross_entropy_loss_fusion": True},
        {"gradient_accumulation_fusion": True},
        DEFAULTS,
        TP | {"lean_blocks": True, "use_flash_attn": True},
        TP,
        OVERLAP,
        DEFAULTS | GATHER,
        DEFAULTS | GATHER | INTERLEAVED | {"world_size": 4},
    ],
    ids=[
        "loss",
        "accumulation",
        "defaults",
        "lean-tp2",
        "stock-tp2",
        "overlap",
        "gather",
        "gather-pipeline",
    ],
)
def test_switches_give_the_run_of_stock_layers(stock, device, change):
    assert_same_run(stock.replace(device=device), change)


@pytest.mark.slow
@devices
@pytest.mark.parametrize(
    ("style", "layout"), [("gpt2", GATHER), ("llama", TP | PP | FULL)], ids=["gpt2", "llama"]
)
def test_compiled_blocks_give_the_run_of_megatrons_layers(tiny, device, style, layout):
    """With dropout, which must fall on the same values, also when recomputed."""
    config = tiny.replace(device=device, hidden_dropout=0.1, **STYLES[style], **layout)
    config = config.replace(attention_dropout=0.1, lean_blocks=False)
    assert "compile_blocks" in assert_same_run(config, COMPILED).switches


def test_a_loss_too_large_for_a_probability(stock):
    wild = stock.replace(init_method_std=20, train_iters=1)
    [loss] = train(wild.replace(cross_entropy_loss_fusion=True)).losses
    assert loss == pytest.approx(train(wild).losses[0], rel=1e-5)
    assert loss > 100


def test_the_cpus_rms_norm_is_pytorchs():
    def largest_gap():
        import torch

        from labs.model.layers import normalise

        x, weight = torch.randn(5, 3, 16, requires_grad=True), torch.randn(16, requires_grad=True)
        pull = torch.randn(3, 5, 16).transpose(0, 1) + 1
        ours, theirs = (
            torch.cat(
                [y.flatten(), *(g.flatten() for g in torch.autograd.grad(y, (x, weight), pull))]
            )
            for y in (normalise(x, weight, None, 0.1), torch.rms_norm(x, (16,), weight, 0.1))
        )
        return (ours - theirs).abs().max().item()

    assert launch(largest_gap, 1, device="cpu")[0] < 1e-4


def test_both_cpu_libraries_give_the_product():
    """A machine uses only one of them, so the other tests never see both."""

    def largest_gaps():
        import torch

        from labs.model import matmul

        x, weight = torch.randn(3, 5, 16).transpose(0, 1), torch.randn(16, 24).T
        exact, gaps = x.double() @ weight.double().T, []
        for onednn in (False, True):
            matmul._PREFER_ONEDNN = onednn
            gaps.append((matmul.times_transposed(x, weight) - exact).abs().max().item())
        return gaps

    assert max(launch(largest_gaps, 1, device="cpu")[0]) < 1e-4


def test_a_checkpoint_moves_between_the_paths(stock, tmp_path):
    fast = stock.replace(**DEFAULTS | GATHER, save=tmp_path)
    losses = train(fast.replace(exit_interval=2)).losses
    losses += train(stock.replace(save=tmp_path, load=tmp_path, exit_interval=3)).losses
    losses += train(fast.replace(load=tmp_path)).losses
    assert losses == pytest.approx(train(stock).losses, abs=1e-5)


def run_with_replays(job, recording_fails):
    """All of the graph path but CUDA's own recording: a replay runs the recorded code again."""
    from dataclasses import replace

    from labs.train import graphs, loop
    from labs.train.engine import Engine

    def capture(work):
        work()
        if recording_fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return work

    class Replaying(Engine):
        def __init__(self, *args):
            super().__init__(*args)
            self.speed = replace(self.speed, cuda_graphs=True)

    graphs.capture = capture
    return loop.run(job, Replaying)


@pytest.mark.parametrize("fails", [False, True])
def test_replays_and_their_fallback_give_the_schedules_result(tiny, fails, capfd):
    config = tiny.replace(world_size=2, hidden_dropout=0.1, fp16=True, initial_loss_scale=256)
    got = launch(run_with_replays, 2, plan_job(config), fails, device="cpu")[0]
    assert got.losses == pytest.approx(train(config).losses, abs=1e-5)
    assert ("cuda_graphs" in got.switches) != fails
    assert ("recording failed" in capfd.readouterr().err) == fails


@pytest.mark.gpu
@pytest.mark.parametrize("style", STYLES)
def test_the_whole_fast_path_on_a_gpu(stock, style):
    config = stock.replace(device="cuda", **STYLES[style])
    fast = COMPILED | {"cuda_graphs": True}
    assert set(assert_same_run(config, fast).switches) == set(SWITCHES[:7])
    half = train(config.replace(**fast, bf16=True))
    assert set(half.switches) == set(SWITCHES[:7])
    assert half.losses == pytest.approx(train(config).losses, abs=1e-2)


def test_without_a_compiler_the_run_says_so_and_goes_on(tiny, capfd):
    def run(job):
        import torch._inductor.config

        from labs.train.loop import run

        torch._inductor.config.cpp.cxx = ("/no/such/compiler",)
        torch._inductor.config.force_disable_caches = True
        return run(job)

    [result] = launch(run, 1, plan_job(tiny.replace(compile_blocks=True)), device="cpu")
    assert "compile_blocks" not in result.switches
    assert "--compile-blocks is off: its trial failed" in capfd.readouterr().err


ON_GPU = Situation(on_gpu=True, nccl=True)


@pytest.mark.parametrize(
    ("layout", "now", "off", "remark"),
    [
        ({}, ON_GPU, [], ""),
        (TP, ON_GPU, ["cuda_graphs"], "ranks talk"),
        (SP, ON_GPU, ["lean_blocks", "compile_blocks", "cuda_graphs"], "split the sequence"),
        (FULL, ON_GPU, ["cuda_graphs"], "recomputation"),
        ({}, Situation(on_gpu=True, steps=5), ["compile_blocks", "cuda_graphs"], "too short"),
        ({}, Situation(), ["compile_blocks", "cuda_graphs"], ""),
    ],
)
def test_the_default_is_all_that_can_serve(tiny, layout, now, off, remark):
    speed, remarks = choose_switches(Speed(), tiny, Layout(**layout), now)
    assert [name for name in SWITCHES[:7] if not getattr(speed, name)] == off
    assert remark in " ".join(remarks)
    assert bool(remarks) == bool(remark)


def test_graphs_or_overlap_by_the_distance_between_ranks(tiny):
    for several_nodes in (False, True):
        now = Situation(on_gpu=True, nccl=True, several_nodes=several_nodes)
        speed = choose_switches(Speed(), tiny, Layout(world_size=4), now)[0]
        assert (speed.cuda_graphs, speed.overlap_grad_reduce) == (not several_nodes, several_nodes)
    speed, [remark] = choose_switches(Speed(use_flash_attn=False), tiny, Layout(**CP), Situation())
    assert speed.use_flash_attn
    assert "context parallelism" in remark


def test_megatrons_spellings_flip_the_switches(cli, tiny_flags):
    flags = "--train-iters 1 --attention-backend unfused --no-gradient-accumulation-fusion"
    ran = cli(
        "train", *tiny_flags, *flags.split(), "--overlap-param-gather", "--device=cpu", "--json"
    )
    assert ran.json["switches"] == ["cross_entropy_loss_fusion", "fused_adam"]
    assert "--overlap-param-gather is off: it needs --use-distributed-optimizer" in ran.err


def step_without(patch, job):
    from torch.profiler import profile

    from labs.compat.patching import revert
    from labs.train import engine, loop

    settle = engine.settle_switches
    engine.settle_switches = lambda *args: (settle(*args), patch and revert(patch))[0]
    with profile() as profiler:
        loop.run(job)
    return sum(event.count for event in profiler.key_averages() if event.key == "aten::item")


def test_each_stand_in_for_apex_is_needed(tiny):
    job = plan_job(tiny.replace(train_iters=1, eval_iters=0))
    with pytest.raises(RankError, match="fused_weight_gradient_mlp_cuda"):
        launch(step_without, 1, "weight_gradients", job, device="cpu")
    patched, stock = (
        launch(step_without, 1, patch, job, device="cpu")[0]
        for patch in (None, "many_tensors_at_once")
    )
    assert stock > patched + 40  # on a GPU, each is a wait
