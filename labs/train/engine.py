"""One rank's model and optimizer, and the two things to do with them: a step and an evaluation.

This is the part of pretrain_gpt.py that matters, on Megatron's DDP, optimizer, scheduler and
pipeline schedules.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from labs.model.build import build_models, forward_loss
from labs.model.gpt import start_model_parallel, transformer_config
from labs.model.loss import TokenLoss
from labs.model.weights import derived_seed, initialise
from labs.parallel.rank import rank_device, say
from labs.system.ranges import annotate
from labs.train import graphs, state
from labs.train.config import TrainConfig
from labs.train.datasets import MicroBatch, micro_batches
from labs.train.job import Job
from labs.train.optimizer import build_optimizer, build_scheduler, replicate
from labs.train.result import Evaluation
from labs.train.switches import settle_switches
from labs.train.timers import RangeTimers


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float | None  # None when fp16 overflowed and the step was skipped
    loss_scale: float


class Engine:
    def __init__(self, job: Job, samples_seen: int = 0) -> None:
        self.job, config = job, job.config
        self.dtype = _dtype(config)
        self.speed = speed = settle_switches(config, self.dtype)
        if speed.cuda_graphs:
            graphs.leave_default_stream()
        self._replay: graphs.Replay | None = None
        start_model_parallel(config, config, config.distributed_timeout_minutes)
        self._seed(0)
        megatron_config = transformer_config(
            config,
            config,
            self.dtype,
            hidden_dropout=config.hidden_dropout,
            attention_dropout=config.attention_dropout,
            moe_aux_loss_coeff=config.moe_aux_loss_coeff,
            gradient_accumulation_fusion=speed.gradient_accumulation_fusion,
            # Without this, data-parallel ranks would never exchange gradients, and say nothing.
            finalize_model_grads_func=finalize_model_grads if config.ranks > 1 else None,
            timers=RangeTimers(),
        )
        self.models = self.build(megatron_config)
        self._replicas = replicate(self.models, config, speed)
        self.optimizer = build_optimizer(self._replicas, config, speed)
        megatron_config.grad_scale_func = self.optimizer.scale_loss
        if job.start and job.start.optimizer and job.resumes and not config.no_load_optim:
            state.load_optimizer(job.start, self.models, self.optimizer)
        self._scheduler = build_scheduler(config, self.optimizer)
        self._scheduler.step(samples_seen)
        self._token_loss = TokenLoss(
            job.tokenizer.vocab_size,
            fused=bool(speed.cross_entropy_loss_fusion),
            compile=bool(speed.compile_blocks),
        )
        # One rank of each model replica speaks for it when losses are added up.
        self._reports = (
            self.models[-1].post_process and not parallel_state.get_tensor_model_parallel_rank()
        )

    def build(self, megatron_config: Any) -> list[Any]:
        """This rank's pieces of the model, with the weights that the run starts from."""
        config, vocab_size = self.job.config, self.job.tokenizer.vocab_size
        models = build_models(config, config, megatron_config, vocab_size, self.speed)
        if self.job.start:
            state.load_weights(self.job.start, models)
        else:
            initialise(models, config, vocab_size, config.seed, config.init_method_std)
        return models

    def train_step(
        self,
        batches: list[MicroBatch],
        iteration: int,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> StepResult:
        """`meanwhile` is called when the passes are queued, and a GPU is busy with them."""
        config = self.job.config
        for replica in self._replicas:
            if not replica.training:
                replica.train()
        if self.speed.cuda_graphs and self._replay is None:
            self._capture(batches[0])
        if config.hidden_dropout or config.attention_dropout:
            self._seed(iteration)
        for replica in self._replicas:
            replica.zero_grad_buffer()
        self.optimizer.zero_grad()

        samples = len(batches) * config.micro_batch_size * config.dp
        tokens = float(samples * config.seq_length)
        if config.eod_mask_loss or config.model_type == "t5":
            (tokens,) = self._total(
                torch.stack([batch["loss_mask"].sum() for batch in batches]).sum()[None]
            )
        # Megatron averages over micro-batches and replicas. Undoing that gives the mean over the
        # step's tokens, whichever rank they fell on.
        scale = len(batches) * config.dp / max(tokens, 1)
        if self._replay:
            losses = self._run_replays(self._replay, batches, scale)
        else:
            losses = self._run_schedule(batches, scale, forward_only=False)
        meanwhile()

        with annotate("optimizer"):
            lr = self._scheduler.get_lr({})  # muP scales it for some parameters
            loss_scale = float(self.optimizer.get_loss_scale())
            updated, grad_norm, _ = self.optimizer.step()
            self._scheduler.step(samples)
        (loss,) = self._total(
            torch.stack([loss.sum() for loss in losses]).sum()[None] if losses else None
        )
        return StepResult(
            loss / max(tokens, 1), lr, float(grad_norm) if updated else None, loss_scale
        )

    @contextmanager
    def settled(self) -> Iterator[None]:
        """For evaluating and saving. An overlapped all-gather would wait for the next step."""
        waiting = self._replicas if self.speed.overlap_param_gather else []
        for replica in waiting:
            replica.disable_forward_pre_hook()
        yield
        for replica in waiting:
            replica.enable_forward_pre_hook()

    @torch.no_grad()
    def evaluate(self, dataset: Any, samples: int) -> Evaluation:
        """Over the first `samples` samples: always the same ones, so evaluations compare."""
        size, lengths = self.job.config.batches.final_size, self.job.tokenizer.token_lengths
        token_bytes = None if lengths is None else torch.from_numpy(lengths).to(rank_device())
        for replica in self._replicas:
            replica.eval()
        totals = torch.zeros(3, dtype=torch.float64, device=rank_device())
        for first in range(0, samples, size):
            batches = micro_batches(dataset, first, samples, size, self.job)
            for loss in self._run_schedule(batches, 1.0, forward_only=True):
                totals[0] += loss
            for batch in batches:
                totals[1] += batch["loss_mask"].sum()
                if token_bytes is not None:
                    totals[2] += (token_bytes[batch["labels"]] * batch["loss_mask"]).sum()
        nats, tokens, text_bytes = self._total(totals, 3)
        bits_per_byte = nats / math.log(2) / text_bytes if text_bytes else None
        return Evaluation(nats / max(tokens, 1), bits_per_byte, int(tokens))

    def forward(self, model: Any, batch: MicroBatch) -> Tensor:
        return forward_loss(model, batch, self._token_loss)

    def _run_schedule(
        self, batches: list[MicroBatch], scale: float, forward_only: bool
    ) -> list[Tensor]:
        """The summed loss of each micro-batch; nothing on stages that do not compute it."""

        def forward_step(data: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(data)

            def reduce(losses: Tensor) -> tuple[Tensor, Tensor]:
                total = (losses.float() * batch["loss_mask"]).sum()
                return total * scale, total.detach().double()

            return self.forward(model, batch), reduce

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in self._replicas],
            model=self._replicas,
            num_microbatches=len(batches),
            seq_length=self.job.config.seq_length,
            micro_batch_size=self.job.config.micro_batch_size,
            forward_only=forward_only,
        )

    def _capture(self, example: MicroBatch) -> None:
        try:
            self._replay = graphs.Replay(partial(self.forward, self._replicas[0]), example)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            say(f"--cuda-graphs is off: recording failed ({reason}). Kernels go one by one.")
            self.speed = replace(self.speed, cuda_graphs=False)

    def _run_replays(
        self, replay: graphs.Replay, batches: list[MicroBatch], scale: float
    ) -> list[Tensor]:
        """What Megatron's schedule does where there is no pipeline."""
        factor = self.optimizer.get_loss_scale() * (scale / len(batches))
        with annotate("forward and backward"):
            losses = [replay(batch, factor) for batch in batches]
        if self.job.config.ranks > 1:
            finalize_model_grads(self._replicas)
        return losses

    def _total(self, values: Tensor | None, count: int = 1) -> list[float]:
        """Sum over the model's replicas. Every rank gets the answer."""
        total = torch.zeros(count, dtype=torch.float64, device=rank_device())
        if self._reports and values is not None:
            total += values
        if self.job.config.ranks > 1:
            dist.all_reduce(total)
        return total.tolist()

    def _seed(self, iteration: int) -> None:
        """Dropout is seeded anew each step, so a resumed run needs no saved generator state."""
        config = self.job.config
        # Tensor-parallel ranks that hold copies of the residual stream must drop the same values.
        stream = dist.get_rank() // (1 if config.splits_sequence else config.tp)
        model_parallel_cuda_manual_seed(derived_seed(config.seed, iteration, stream))


def _dtype(config: TrainConfig) -> torch.dtype:
    on_gpu = rank_device().type == "cuda"
    if config.bf16 and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        say("This GPU has no bf16, so fp32 is used. --fp16 is the fast choice here.")
        return torch.float32
    return torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else torch.float32
