# %% [markdown]
# # 1-6 · Profile
#
# **The GPU is 85% idle. What is it waiting for?**
#
# You will mark a training step so that a profiler can see it, read real GPU timelines, speed up a
# run one change at a time, and watch two ranks talk. It ends with a challenge. **55 minutes.**

# %%
import time
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

from labs.course import begin, by_tier, check, materials, speed_challenge
from labs.course.pictures import strips
from labs.parallel import launch, rank_device
from labs.profiling import annotate, compare, read_trace, record, record_function, report
from labs.profiling.plots import plot_timeline

begin()

# %% [markdown]
# ## Two clocks
#
# Python, on the CPU or **host**, does not run a GPU operation. It **launches** a kernel, which
# joins a queue, and goes on. While kernels are long, the queue stays full. When they are shorter
# than the time that Python needs for the next launch, the GPU waits, and a faster GPU only waits
# more.

# %%
strips(
    {
        "host, long kernels": [("launch", 2, 1)] * 4 + [("", 14, None)],
        "GPU": [("", 2, None)] + [("kernel", 5, 0)] * 4,
        "host, short kernels": [("launch", 2, 1)] * 10 + [("", 2, None)],
        "GPU ": [("", 2, None)] + [("", 0.5, 0), ("", 1.5, None)] * 10,
    }
)

# %% [markdown]
# So a stopwatch in Python times the launches, not the work. A profiler records both clocks. To know
# which of thousands of kernels belongs to what, we name stretches of our code with **NVTX ranges**.
#
# ### Exercise 1: mark a step (6 min)
#
# This is a training step:
# ```python
# batch = next_batch()
# loss = model(batch)
# loss.backward()
# optimizer.step()
# optimizer.zero_grad()
# ```
# Using `with annotate(name):`, write it with a range named `step` around all of it, and inside that
# `data`, `forward`, `backward` and `optimizer`.
#
# <details><summary>Hint</summary>Ranges can be nested. Both calls on the optimizer belong in its
# range.</details>


# %%
def marked_step(model: Any, optimizer: Any, next_batch: Callable[[], Any]) -> None:
    # BEGIN SOLUTION
    with annotate("step"):
        with annotate("data"):
            batch = next_batch()
        with annotate("forward"):
            loss = model(batch)
        with annotate("backward"):
            loss.backward()
        with annotate("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
    # END SOLUTION


marked_step = check("1-6/marked-step", marked_step)

# %% [markdown]
# Here is a toy run with a fault in it. `record_function` runs it under NVIDIA's Nsight Systems
# (`nsys`), or under PyTorch's profiler if that is not installed; `bootcamp profile install` gets
# it. Find the fault in the picture before you read the report.


# %% tags=["nbval-ignore-output"]
def toy_run() -> None:
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).to(rank_device())
    optimizer = torch.optim.AdamW(layers.parameters())

    def from_a_slow_disk() -> torch.Tensor:
        time.sleep(0.05)
        return torch.randn(256, 512).to(rank_device())

    for _ in range(4):
        marked_step(lambda batch: layers(batch).square().mean(), optimizer, from_a_slow_disk)


toy = record_function(
    toy_run, 1, "profiles/toy", tool=by_tier(smoke="pytorch", cpu="auto", gpu="auto")
)
assert report(toy.path).ranks[0].range("data").count == 4
print(report(toy.path))
plot_timeline(toy.path, step=None)

# %% [markdown]
# The files in `profiles/toy` also open in a viewer where you can zoom: a `.nsys-rep` in the Nsight
# Systems program, and a `.json.gz` at ui.perfetto.dev.
#
# ## A real GPU timeline
#
# This is one step of GPT-2 124M on Megatron's plain layers, with a micro-batch of one sample. It
# was recorded on an H200, so everyone sees the same. The backward passes were not marked: they are
# the stretches after each `forward`.

# %%
naive = materials.profile("naive") / "h200"
plot_timeline(naive)

# %% [markdown]
# The GPU's row is mostly white. Zoom in on two milliseconds of the forward pass:

# %%
plot_timeline(naive, window_ms=(10, 12))

# %% [markdown]
# ### Exercise 2: how idle? (8 min)
#
# From the start of the first kernel to the end of the last, for what share of the time does none
# run? They come in any order, and two can run at once.
#
# <details><summary>Hint</summary>Sort by start. Keep the latest end that you have seen; a kernel
# that starts after it opens a gap.</details>


# %%
def idle_share(kernels: list[tuple[int, int]]) -> float:
    """[(start, end), ...] -> 0 to 1"""
    # BEGIN SOLUTION
    ordered = sorted(kernels)
    idle, busy_until = 0, ordered[0][0]
    for start, end in ordered:
        idle += max(0, start - busy_until)
        busy_until = max(busy_until, end)
    return idle / (busy_until - ordered[0][0])
    # END SOLUTION


idle_share = check("1-6/idle-share", idle_share)

# %%
[trace] = read_trace(naive)
print(f"yours: {idle_share([(op.start, op.end) for op in trace.ops]):.0%} idle\n")
print(report(naive))

# %% [markdown]
# The cure for a **launch-bound** run is more work for each launch, or fewer launches: a **fused**
# kernel does several operations in one. The second recording has a micro-batch of 16, fused
# attention, compiled blocks and a fused optimizer. Its GPU is idle about half of the time. Predict:
# how many times more tokens does it train a second?

# %%
tuned = materials.profile("2ndrun") / "h200"
both = compare(naive, tuned)
busy = [1 - each.ranks[0].idle_ns / each.ranks[0].span_ns for each in (both.before, both.after)]
print(both)
print(f"The GPU is {busy[1] / busy[0]:.1f} times as busy.")
plot_timeline({"naive: 2,048 tokens": naive, "2ndrun: 32,768 tokens": tuned})

# %% [markdown]
# **Utilisation is not throughput.** A GPU counts as busy whether it multiplies matrices or copies a
# tensor that nobody needed, and that is all that `nvidia-smi` shows. Judge by tokens a second.
# A profiler also slows the host, so take the final figure from a run without one.
#
# ## One change at a time
#
# Now on your machine. Each rung below adds one setting to those before it. If you change nine
# things at once, you will not see that two of them did harm.
#
# | setting | what it saves |
# |---|---|
# | `micro_batch_size` | launches: the same kernels serve more tokens. It costs memory |
# | `use_flash_attn` | writing each head's s × s scores to memory |
# | `cross_entropy_loss_fusion` | copies of the logits, the largest tensor of a small model |
# | `fused_adam` | several launches for each parameter tensor |
# | `gradient_accumulation_fusion` | a pass over each gradient, to add it to the step's total |
# | `lean_blocks` | Python and copies: the blocks run as plain functions |
# | `bf16` | half of the bytes; and tensor cores multiply it far faster than fp32 |
# | `compile_blocks` | trips to memory between small operations. It takes a while to start |
# | `cuda_graphs` | nearly all launches: a recorded micro-batch is replayed with one |
#
# Guess which rung gains most. Without a GPU, the last three are left out.

# %% tags=["nbval-ignore-output"]
changes = [
    {"micro_batch_size": 4},
    {"use_flash_attn": True},
    {"cross_entropy_loss_fusion": True},
    {"fused_adam": True},
    {"gradient_accumulation_fusion": True},
    {"lean_blocks": True},
    {"bf16": True},
    {"compile_blocks": True},
    {"cuda_graphs": True},
][: by_tier(smoke=1, cpu=6, gpu=9)]

settings: dict[str, Any] = {}
ladder = {"naive": speed_challenge.attempt(settings)}
for change in changes:
    settings |= change
    ladder[f"+ {next(iter(change))}"] = rung = speed_challenge.attempt(settings)
    assert abs(rung.loss / ladder["naive"].loss - 1) < 0.01, "faster, but not the same run"
ladder["naive again"] = speed_challenge.attempt({})

bars = plt.barh(list(ladder), [rung.tokens_per_second for rung in ladder.values()])
plt.bar_label(bars, [f" loss {rung.loss:.3f}" for rung in ladder.values()], size=9)
plt.gca().set(xlabel="tokens a second", xmargin=0.2)
plt.gca().invert_yaxis()

# %% [markdown]
# The loss stays and the speed moves. The first and last bars are the same run, so the gap between
# them is noise. On a shared machine it can exceed what a rung gains: run the cell again before you
# believe a small step, up or down. A CPU has no queue to keep full, so it gains far less than a GPU
# does. The trainer has the ranges built in; here are your naive run and your top rung.

# %% tags=["nbval-ignore-output"]
config = speed_challenge.naive_config()
first = record(config, "profiles/naive/mine", tool="pytorch")
second = record(config.replace(**settings), "profiles/2ndrun/mine", tool="pytorch")
assert report(first.path).tokens_per_step == report(second.path).tokens_per_step
plot_timeline({"naive": first.path, "top rung": second.path})

# %% [markdown]
# ## Two ranks
#
# With several ranks there is a third thing to wait for: the others. An all-reduce goes round a
# ring. The tensor is cut into a piece for each rank. In `ranks - 1` hops each piece collects its
# sum, and in as many more the sums reach everyone. At each hop, each rank sends one piece.
#
# ### Exercise 3: bus bandwidth (5 min)
#
# Return the GB (10⁹ bytes) that one rank sends a second. This is the figure to hold against a
# link's data sheet.
#
# <details><summary>Hint</summary>Hops × the size of a piece, over the time.</details>


# %%
def bus_bandwidth(size_bytes: int, seconds: float, ranks: int) -> float:
    # BEGIN SOLUTION
    return 2 * (ranks - 1) * (size_bytes / ranks) / seconds / 1e9
    # END SOLUTION


bus_bandwidth = check("1-6/bus-bandwidth", bus_bandwidth)


# %% tags=["nbval-ignore-output"]
def time_all_reduce(sizes: list[int]) -> list[float]:
    best = []
    for size in sizes:
        tensor, times = torch.zeros(size // 4, device=rank_device()), []
        for _ in range(6):
            dist.barrier()
            began = time.perf_counter()
            dist.all_reduce(tensor)
            torch.cuda.synchronize()  # or we would time the launch
            times.append(time.perf_counter() - began)
        best.append(min(times))
    return best


sizes = [4**power for power in range(4, by_tier(smoke=10, cpu=13, gpu=13, multi_gpu=15))]
seconds = launch(time_all_reduce, 2, sizes)[0]
rates = [bus_bandwidth(size, taken, 2) for size, taken in zip(sizes, seconds, strict=True)]
assert len(rates) == len(sizes) and min(rates) > 0
print(f"smallest: {seconds[0] * 1e6:.0f} µs; best rate: {max(rates):.1f} GB/s")
plt.loglog(sizes, rates, "o-")
_ = plt.gca().set(xlabel="bytes in the tensor", ylabel="bus bandwidth, GB/s")

# %% [markdown]
# A small message costs a fixed **latency**, whatever its size, and only a large one gets the link's
# bandwidth. Two A100s have 300 GB/s each way over NVLink, and about a tenth of that over PCIe. With
# fewer than two GPUs, you have measured gloo, PyTorch's library for collectives on CPUs, copying
# through the host.
#
# Data parallelism all-reduces the gradients once a step. Tensor parallelism all-reduces activations
# four times a layer, for every micro-batch. Which picture will have more red in it?

# %% tags=["nbval-ignore-output"]
config = config.replace(**settings)
data_parallel = record(config.replace(world_size=2), "profiles/dp2", tool="pytorch")
tensor_parallel = record(
    config.replace(tensor_model_parallel_size=2), "profiles/tp2", tool="pytorch"
)

counts = []
for name, made in [("DP 2", data_parallel), ("TP 2", tensor_parallel)]:
    rank = report(made.path).ranks[0]
    kernels = sum(kind.count for kind in rank.kinds if kind.name == "communication")
    counts.append((kernels or rank.range("communication").count) // rank.steps)
    print(
        f"{name}: {counts[-1]} waits a step, {rank.communication_ns / rank.span_ns:.0%} of the time"
    )
assert counts[1] > 2 * counts[0]
plot_timeline({"DP 2": data_parallel.path, "TP 2": tensor_parallel.path})

# %% [markdown]
# The counts include a few small exchanges, of the loss and the gradient norm. Its many waits are
# why tensor parallelism stays inside a node, on the fastest link, and is used only when the model
# does not fit otherwise. A long red stretch often means that the *other* rank was late.
#
# ## Challenge: beat the par
#
# ### Exercise 4: your fastest settings (12 min)
#
# The model, the data and the global batch of 16 are fixed. Return the settings to change: any from
# the table above, and `world_size`, `overlap_grad_reduce` (exchange gradients during the backward
# pass) or a model-parallel size. The judge makes sure that every step ran and that the loss ends
# within 1% of the naive run's. The par is one rank with the whole batch at once and the trainer's
# defaults. The check only sees that your settings are allowed; the cell after it times them. On two
# cores, matching the par is a good result.
#
# <details><summary>Hint</summary>Start from the top of your ladder, then try the micro-batch, a
# second rank, and <code>bf16</code>, which some CPUs have instructions for and others crawl
# through.</details>


# %%
def my_settings() -> dict[str, Any]:
    # BEGIN SOLUTION
    gpus = torch.cuda.device_count()
    return {
        "world_size": 1 if gpus == 1 else 2,
        "micro_batch_size": 8,
        "use_flash_attn": True,
        "cross_entropy_loss_fusion": True,
        "fused_adam": True,
        "lean_blocks": True,
        "gradient_accumulation_fusion": True,
        **dict.fromkeys(["bf16", "compile_blocks", "cuda_graphs"], gpus > 0),
    }
    # END SOLUTION


my_settings = check("1-6/my-settings", my_settings)

# %% tags=["nbval-ignore-output"]
yours, par = speed_challenge.judge(my_settings(), ladder["naive"])
for name, run in [("naive", ladder["naive"]), ("par", par), ("yours", yours)]:
    print(f"{name:6}{run.tokens_per_second:10,.0f} tokens/s, loss {run.loss:.3f}")
    assert len(run.seconds) == config.train_iters

# %% [markdown]
# ## Takeaways
#
# 1. Look before you tune. The white in a timeline says more than the kernels do.
# 2. Change one thing, measure tokens a second, and check that the loss is the same.
# 3. Small kernels and small messages both pay a fixed price. Make them fewer and larger.
#
# **At work:** `train` turns the switches on by itself, where they help. To see what is left:
# ```
# bootcamp profile record run.toml --output before
# bootcamp profile report before --plot timeline.png
# bootcamp profile scrub before/trace.nsys-rep --output shareable.sqlite
# ```
# Scrub before you share: a report holds your environment variables, tokens and keys included.
#
# **Read next:** Horace He, *Making Deep Learning Go Brrrr From First Principles*, and Dao et al.,
# *FlashAttention* (arXiv:2205.14135).
