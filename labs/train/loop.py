"""The training loop, as every rank runs it: step, record, evaluate, save, and decide to stop."""

import math
import resource
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from data_prep.atomic import write_text
from data_prep.errors import BootcampError
from data_prep.locks import sole_writer
from data_prep.progress import notice
from labs.estimate.counts import flops_per_token, parameters
from labs.estimate.memory import GIB, memory
from labs.parallel.rank import rank_device, report, say
from labs.spec.hardware import find_gpu
from labs.spec.speed import SWITCHES
from labs.system.ranges import annotate
from labs.train import metrics, state, thermal
from labs.train.budget import job_budget
from labs.train.checkpoints import BEST, Checkpoint, Progress, step_folder
from labs.train.datasets import MicroBatch, build_dataset, micro_batches
from labs.train.engine import Engine, StepResult
from labs.train.job import Job
from labs.train.result import Diverged, TrainResult
from labs.train.splits import Split


def run(
    job: Job, engine: type[Engine] = Engine, before_step: Callable[[int], object] = lambda _: None
) -> TrainResult:
    """`before_step` is told how many steps this call has made."""
    with ExitStack() as stack:
        loop = Loop(job)
        previous = signal.signal(signal.SIGTERM, loop.on_sigterm)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        if dist.get_rank() == 0:
            if job.save:
                busy = f"Another run is saving to {job.save}. Wait, or choose a new --save."
                # The ranks of a killed run need a moment to go.
                stack.enter_context(sole_writer(job.save / ".lock", busy, wait_s=3))
            loop.sinks = stack.enter_context(
                metrics.open_sinks(job.config, loop.progress.iteration)
            )
        try:
            return loop.run(engine, before_step)
        except (RuntimeError, MemoryError) as error:
            on_cpu = "allocate memory" in str(error)  # a plain RuntimeError there
            if on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise BootcampError(_out_of_memory(job)) from error
            raise


class Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        resumed = job.start if job.resumes else None
        self.progress = replace(resumed.progress) if resumed else Progress()
        self.sinks: list[metrics.Sink] = []
        self._checkpoint = resumed.path if resumed else None
        self._started = time.monotonic()
        self._signalled = False
        self._steps: list[metrics.Record] = []
        self._scores: metrics.Record = {}
        self._held_out: dict[str, Any] = {}
        self._memory_gib = 0.0
        device = rank_device()
        self._device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.thermometer = None
        if self.config.max_gpu_temperature and device.type == "cuda":
            self.thermometer = thermal.gpu_thermometer(
                f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            )
        gpu = find_gpu(self._device_name)
        self._peak_tflops = self.config.peak_tflops or (gpu.tflops if gpu else None)

    def on_sigterm(self, *_: object) -> None:
        self._signalled = True

    def run(
        self, engine: type[Engine] = Engine, before_step: Callable[[int], object] = lambda _: None
    ) -> TrainResult:
        config, progress, batches = self.config, self.progress, self.config.batches
        iterations = config.iterations
        total_samples = batches.samples_after(
            max(0, iterations - progress.iteration), progress.samples
        )
        self._introduce()
        self._recover_best()
        data = build_dataset(self.job, self.job.train, total_samples)
        self.engine = engine(self.job, progress.samples)
        ready: list[list[MicroBatch]] = []

        def read(first: int) -> None:
            if first < total_samples:
                with annotate("data"):
                    size = batches.size_at(first)
                    ready.append(micro_batches(data, first, total_samples, size, self.job))

        read(progress.samples)
        stop = self._finished(iterations)
        if stop:
            self._evaluate("val", self.job.valid)
        while not stop:
            before_step(len(self._steps))
            began, size = time.perf_counter(), batches.size_at(progress.samples)
            with annotate("step"):
                read_next = partial(read, progress.samples + size)
                step = self.engine.train_step(ready.pop(), progress.iteration, read_next)
                self._require_finite(step)
                progress.iteration += 1
                progress.samples += size
                interruption, temperature = self._poll()
            self._record_step(step, size, time.perf_counter() - began, temperature)

            stop = self._finished(iterations) or interruption or self._cool_down(temperature)
            if not stop and _due(progress.iteration, config.exit_interval):
                stop = "exit_interval"
            # After SIGTERM time is short, so an evaluation is made only if the run depends on it.
            hurried = stop == "signal" and not config.early_stopping_patience
            scheduled = _due(progress.iteration, config.eval_interval) and not hurried
            if scheduled or stop not in (None, "signal"):
                self._evaluate("val", self.job.valid)
            former_best = progress.best_iteration
            if scheduled or stop == "finished":
                self._judge()
            stop = self._finished(iterations) or stop
            if (
                stop
                or _due(progress.iteration, config.save_interval)
                or progress.best_iteration != former_best
            ):
                self._save(former_best)
        if stop in ("finished", "early_stopping"):
            self._evaluate("test", self.job.test)
        return self._result(stop)

    def _recover_best(self) -> None:
        root, progress = self.job.save, self.progress
        if not (root and progress.best_iteration):
            return
        if not step_folder(root, progress.best_iteration).exists():  # it stayed in another folder
            progress.best_loss = progress.best_iteration = None
        elif dist.get_rank() == 0:  # a kill may have come between the save and this mark
            write_text(root / BEST, str(progress.best_iteration))

    def _finished(self, iterations: int) -> str | None:
        if self.progress.iteration >= iterations:
            return "finished"
        patience = self.config.early_stopping_patience
        return (
            "early_stopping" if patience and self.progress.stale_evaluations >= patience else None
        )

    def _introduce(self) -> None:
        config, job = self.config, self.job
        remarks = list(job.remarks)
        if config.max_gpu_temperature and not self.thermometer:
            remarks.append("There is no GPU, so --max-gpu-temperature has nothing to watch.")
        if self._device_name != "CPU" and not self._peak_tflops:
            remarks.append(
                f"The peak of {self._device_name} is not known. For MFU, give --peak-tflops."
            )
        if config.log_interval:
            remarks.append(
                f"On {config.ranks} × {self._device_name} (TP {config.tp}, PP {config.pp}, CP "
                f"{config.cp}, DP {config.dp}): {job_budget(job)}"
            )
            if job.start:
                verb = "Resuming" if job.resumes else "Taking the weights of"
                remarks.append(f"{verb} {job.start.path}.")
        for remark in remarks:
            say(remark)

    def _poll(self) -> tuple[str | None, float]:
        """Ranks hear signals and see clocks at different moments, so they compare notes."""
        limit = self.config.exit_duration_in_mins
        late = limit is not None and time.monotonic() - self._started > 60 * limit
        temperature = self.thermometer() if self.thermometer else 0.0
        notes: list[Any] = [self._signalled, late, temperature, peak_memory_gib()]
        if self.config.ranks > 1:
            largest = torch.tensor(notes, device=rank_device())
            dist.all_reduce(largest, dist.ReduceOp.MAX)
            notes = largest.tolist()
        signalled, late, temperature, self._memory_gib = notes
        return "signal" if signalled else "exit_duration" if late else None, temperature

    def _cool_down(self, temperature: float) -> str | None:
        limit = self.config.max_gpu_temperature
        if limit is None or temperature <= limit:
            return None
        say(
            f"A GPU is at {temperature:.0f} °C. Pausing until it is down to "
            f"{limit - thermal.COOL_BY}."
        )

        def hottest() -> float | None:
            interruption, temperature = self._poll()
            return None if interruption else temperature

        if not thermal.wait_until_cool(limit, hottest):
            self._save(self.progress.best_iteration)
            raise BootcampError(
                f"The GPU did not cool in {thermal.MAX_PAUSE_S // 60} minutes. Check its fans, or "
                f"raise --max-gpu-temperature. {self._way_back()}"
            )
        return self._poll()[0]

    def _require_finite(self, step: StepResult) -> None:
        if not math.isfinite(step.loss + (step.grad_norm or 0)):
            precision = ", or use --bf16 in place of --fp16" if self.config.fp16 else ""
            raise Diverged(
                f"Training diverged at step {self.progress.iteration + 1}: loss {step.loss}, "
                f"gradient norm {step.grad_norm}. Lower --lr or lengthen the warm-up{precision}. "
                f"{self._way_back()}"
            )

    def _way_back(self) -> str:
        if self._checkpoint is None:
            return "No checkpoint has been saved."
        return f"The last good checkpoint is {self._checkpoint}."

    def _record_step(self, step: StepResult, size: int, seconds: float, temperature: float) -> None:
        tokens_per_second = size * self.config.seq_length / seconds
        record = {
            "tokens": self.progress.samples * self.config.seq_length,
            "batch_size": size,
            **vars(step),
            "seconds": seconds,
            "tokens_per_second": tokens_per_second,
            "mfu": self._mfu(tokens_per_second),
            "memory_gib": self._memory_gib,
        }
        self._steps.append(record)
        extra = {"gpu_temperature": temperature} if self.thermometer else {}
        self._record(record | extra, _due(self.progress.iteration, self.config.log_interval))

    def _record(self, record: metrics.Record, show: bool) -> None:
        if dist.get_rank() == 0:
            record = {"step": self.progress.iteration, **record}
            for sink in (*self.sinks, report):
                sink(record)
            if show:
                notice(metrics.describe(record, self.config.iterations))

    def _mfu(self, tokens_per_second: float | None) -> float | None:
        if not (self._peak_tflops and tokens_per_second):
            return None
        flops = tokens_per_second * flops_per_token(self.config, self.job.tokenizer.vocab_size)
        return flops / (self._peak_tflops * 1e12 * self.config.ranks)

    def _evaluate(self, name: str, split: Split | None) -> None:
        if split is None:
            return
        wanted = self.config.eval_iters * self.config.batches.final_size
        samples = None if self.config.full_validation else wanted
        if name not in self._held_out:  # only a blend's weights can call for repeating a sample
            self._held_out[name] = build_dataset(
                self.job, split, samples if split.weights else None
            )
        dataset = self._held_out[name]
        with annotate("evaluation"), self.engine.settled():
            scores = self.engine.evaluate(dataset, min(samples or len(dataset), len(dataset)))
        record = scores.record(name)
        if not math.isfinite(record[f"{name}_loss"]):
            raise Diverged(
                f"Training diverged: the held-out loss at step {self.progress.iteration} is not a "
                f"number. Lower --lr or lengthen the warm-up. {self._way_back()}"
            )
        self._scores |= record
        if self._steps:  # otherwise the run was over already, and has recorded this
            self._record(record, show=self.config.log_interval > 0)

    def _judge(self) -> None:
        progress = self.progress
        if not self.config.early_stopping_patience:
            return
        if progress.best_loss is None or self._scores["val_loss"] < progress.best_loss:
            progress.best_loss = self._scores["val_loss"]
            progress.best_iteration = progress.iteration
            progress.stale_evaluations = 0
        else:
            progress.stale_evaluations += 1

    def _save(self, former_best: int | None) -> None:
        root, progress = self.job.save, self.progress
        if root is None:
            return
        path = step_folder(root, progress.iteration)
        checkpoint = Checkpoint(
            path, self.config.settings(), progress, None, self.job.train.fingerprint
        )
        optimizer = None if self.config.no_save_optim else self.engine.optimizer
        with annotate("checkpoint"), self.engine.settled():
            state.save(checkpoint, self.engine.models, self.job.tokenizer, optimizer)
        self._checkpoint = path
        if dist.get_rank() == 0 and progress.best_iteration != former_best:
            write_text(root / BEST, str(progress.iteration))
            # A checkpoint that was saved only for being the best has lost its reason.
            if former_best and not _due(former_best, self.config.save_interval):
                shutil.rmtree(step_folder(root, former_best), ignore_errors=True)

    def _result(self, stop: str) -> TrainResult:
        timed = self._steps[1:] or self._steps  # the first step also warms up
        tokens = sum(step["batch_size"] for step in timed) * self.config.seq_length
        speed = tokens / sum(step["seconds"] for step in timed) if timed else None
        best = self.progress.best_iteration
        best_path = step_folder(self.job.save, best) if self.job.save and best else None
        return TrainResult(
            iteration=self.progress.iteration,
            stopped_by=stop,
            losses=[step["loss"] for step in self._steps],
            grad_norms=[step["grad_norm"] for step in self._steps],
            **self._scores,
            tokens_per_second=speed,
            mfu=self._mfu(speed),
            memory_gib=self._memory_gib,
            parameters=parameters(self.config, self.job.tokenizer.vocab_size),
            world_size=self.config.ranks,
            device=self._device_name,
            switches=[name for name in SWITCHES if getattr(self.engine.speed, name)],
            checkpoint=self._checkpoint,
            best_checkpoint=best_path if best_path and best_path.exists() else None,
        )


def _due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


def peak_memory_gib() -> float:
    if rank_device().type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _out_of_memory(job: Job) -> str:
    config, need = job.config, memory(job.setup)
    parts = ", ".join(f"{name} {size:,.1f}" for name, size in need.gib().items())
    advice = {
        f"--micro-batch-size {config.micro_batch_size // 2} (with the same "
        f"--global-batch-size)": config.micro_batch_size > 1,
        "--bf16": not (config.bf16 or config.fp16),
        "--recompute-granularity full": config.recompute_granularity != "full",
        "--use-distributed-optimizer": config.dp > 1 and not config.use_distributed_optimizer,
        "more tensor or pipeline parallelism": True,
        "a smaller model": True,
    }
    return (
        f"Out of memory on {rank_device()}, with {parameters(config, job.tokenizer.vocab_size):,} "
        f"parameters. A rank needs about {need.total / GIB:,.1f} GiB ({parts}). "
        "`bootcamp plan` finds layouts that fit. Try, in this order: "
        f"{'; '.join(tip for tip, helps in advice.items() if helps)}."
    )
