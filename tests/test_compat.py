"""Each patch is needed: without it a run that works with it fails, or is wrong."""

import subprocess
import sys

import pytest

from labs.parallel import RankError, launch
from labs.spec.model import LLAMA_STYLE
from labs.train import train
from labs.train.job import plan_job

PP = {"pipeline_model_parallel_size": 2}
NEEDED_BY = {
    "current_device": {},
    "streams": LLAMA_STYLE,
    "read_rng": {},
    "factories": {},
    "tensor_cuda": PP,
    "parameter_type": {"bf16": True},
    "rope_device": LLAMA_STYLE,
    "moe_splits": {"num_experts": 2, "disable_bias_linear": True, "expert_model_parallel_size": 2},
}


def train_without(patch, job):
    from labs.compat.patching import revert
    from labs.train.loop import run

    revert(patch)
    return run(job)


def without(patch, config):
    return launch(train_without, config.ranks, patch, plan_job(config), device="cpu")[0]


def test_every_cpu_patch_is_covered_here():
    def names():
        from labs.compat.cpu import PATCHES

        return {patch.__name__ for patch in PATCHES}

    assert launch(names, 1, device="cpu") == [{*NEEDED_BY, "restore_rng"}]


@pytest.mark.parametrize("patch", NEEDED_BY)
def test_a_run_fails_without(tiny, patch):
    with pytest.raises(RankError, match=r"(?i)cuda|accelerator|NVIDIA|device|split"):
        without(patch, tiny.replace(**NEEDED_BY[patch]))


def test_dropout_is_silently_wrong_without_restore_rng(tiny):
    config = tiny.replace(hidden_dropout=0.3, recompute_granularity="full")
    assert without("restore_rng", config).losses != pytest.approx(train(config).losses, abs=1e-4)


def test_the_meta_device_still_allocates_nothing():
    def device():
        import torch

        with torch.device("meta"):
            return torch.zeros(3).device.type

    assert launch(device, 1, device="cpu") == ["meta"]


def test_megatron_does_not_import_without_the_triton_stand_ins():
    hidden = "import sys; sys.modules['triton'] = None; import megatron.core"
    assert (
        "triton"
        in subprocess.run([sys.executable, "-c", hidden], capture_output=True, text=True).stderr
    )


def train_as_on_a_shared_gpu(job):
    from labs.compat.gloo_on_gpu import use_gloo_on_gpu
    from labs.train.loop import run

    use_gloo_on_gpu()
    return run(job)


@pytest.mark.parametrize("interleave", [None, 1])
def test_the_shared_gpu_patches_change_no_result(tiny, interleave):
    config = tiny.replace(
        **PP,
        world_size=4,
        use_distributed_optimizer=True,
        num_layers_per_virtual_pipeline_stage=interleave,
    )
    patched = launch(train_as_on_a_shared_gpu, 4, plan_job(config), device="cpu")[0]
    assert patched.losses == pytest.approx(train(tiny).losses, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("patch", "layout"),
    [
        ("no_coalescing", {"world_size": 2, "use_distributed_optimizer": True}),
        ("pipeline_through_host", PP),
    ],
)
def test_gloo_on_a_gpu_fails_without(tiny, patch, layout):
    job = plan_job(tiny.replace(**layout))
    with pytest.raises(RankError):
        launch(train_without, 2, patch, job, device="cuda", backend="gloo", timeout_s=30)
