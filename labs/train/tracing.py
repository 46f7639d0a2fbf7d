"""The dry run's rank: a fake process group, fake tensors, and a count of the bytes alive."""

import weakref
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from labs.compat import apex
from labs.compat.fake import use_fake_tensors
from labs.compat.patching import apply
from labs.estimate import Setup
from labs.model.build import build_models, forward_loss
from labs.model.gpt import start_model_parallel, transformer_config
from labs.model.loss import PIECE, TokenLoss
from labs.spec.speed import Situation, choose_switches


class Meter(TorchDispatchMode):
    """Counts each storage from its birth until it is freed."""

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self._seen = {id(tensor.untyped_storage()) for tensor in known}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            # PyTorch works out some dtypes on meta and zero tensors, which hold nothing.
            if not isinstance(tensor, Tensor) or tensor.is_meta or tensor._is_zerotensor():
                continue
            if id(storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, key: int, size: int) -> None:
        self._seen.discard(key)
        self.alive -= size


def trace_passes(setup: Setup, stage: int, in_flight: int) -> tuple[int, int, int]:
    """Parameters, bytes saved by `in_flight` forward passes, and the peak with a backward."""
    import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    dist.destroy_process_group()
    dist.init_process_group(
        "fake", store=dist.HashStore(), rank=stage * setup.ranks // setup.pp, world_size=setup.ranks
    )
    start_model_parallel(setup, setup)
    model_parallel_cuda_manual_seed(0)
    speed = choose_switches(
        setup.replace(compile_blocks=False, lean_blocks=False), setup, setup, Situation()
    )[0]
    apply(apex.weight_gradients)
    use_fake_tensors()
    PIECE["cpu"] = PIECE["cuda"]
    dtype = torch.float32 if setup.fp32 else torch.bfloat16
    config = transformer_config(
        setup,
        setup,
        dtype,
        hidden_dropout=setup.hidden_dropout,
        attention_dropout=setup.attention_dropout,
        gradient_accumulation_fusion=speed.gradient_accumulation_fusion,
        perform_initialization=False,
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        models = build_models(setup, setup, config, setup.vocab_size, speed)
        weights = [weight for model in models for weight in model.parameters()]
        for weight in weights:
            _as_under_ddp(weight)
        loss = TokenLoss(setup.vocab_size, fused=bool(speed.cross_entropy_loss_fusion))
        batch = blank_batch(setup)
        known = [*weights, *(weight.main_grad for weight in weights), *batch.values()]

        def forward(model: Any) -> Tensor:
            shares = setup.cp * (setup.tp if setup.splits_sequence else 1)
            if not model.pre_process:
                shape = (setup.seq_length // shares, setup.micro_batch_size, setup.hidden_size)
                model.set_input_tensor(torch.empty(shape, dtype=dtype, requires_grad=True))
            output = forward_loss(model, batch, loss)
            model.decoder.input_tensor = None
            return output

        # Passes through a chunk all save the same, so two are traced and the second is multiplied.
        with Meter(known) as meter:
            waiting = [forward(models[0])] if in_flight > 1 else []
            first = meter.alive
            waiting += [forward(models[0])] if in_flight > 2 else []
            others = (meter.alive - first) * max(0, in_flight - 3)
            output = forward(models[-1] if models[-1].post_process else models[0])
            saved = meter.alive + others
            torch.autograd.backward(output, torch.ones_like(output))
        return sum(map(Tensor.numel, weights)), saved, meter.peak + others


def _as_under_ddp(weight: Any) -> None:
    """A gradient is added to an fp32 buffer as soon as it is made, and dropped."""
    weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
    weight.grad_added_to_main_grad = False
    weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))


def blank_batch(setup: Setup) -> dict[str, Tensor]:
    def ids(length: int) -> Tensor:
        return torch.ones(setup.micro_batch_size, length // setup.cp, dtype=torch.long)

    batch = {"tokens": ids(setup.seq_length), "labels": ids(setup.target_length)}
    if setup.model_type == "gpt":
        return batch | {"position_ids": ids(setup.seq_length)}
    return batch | {
        "encoder_mask": ids(setup.seq_length),
        "decoder_tokens": ids(setup.target_length),
    }
