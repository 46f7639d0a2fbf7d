# %% [markdown]
# # 3-5 · Pipelines, context and experts
#
# **Tensor parallelism stops at the edge of a node. What do the largest runs do next?**
#
# You will predict a pipeline's schedule and its idle time and hold both against a real run, then
# split the sequence, the experts and the optimizer. It builds on lab 1-3. **45 minutes.**

# %%
import matplotlib.pyplot as plt
import numpy as np

from labs.course import begin, by_tier, check, materials
from labs.course.pictures import strips
from labs.spec.model import LLAMA_STYLE
from labs.train import TrainConfig, train
from labs.train.job import Job, plan_job
from labs.train.run import launch_job
from labs.train.timeline import idle_share, plot_schedules, record_schedule

begin()
data = materials.dataset("EN", "2k")
base = TrainConfig(
    **LLAMA_STYLE,
    num_layers=4,
    hidden_size=64,
    num_attention_heads=4,
    seq_length=32,
    micro_batch_size=2,
    global_batch_size=8,
    train_iters=8,
    lr=1e-3,
    hidden_dropout=0,
    attention_dropout=0,
    eval_iters=0,
    log_interval=0,
    data_path=data,
    tokenizer_model=data.parent,
)

# %% [markdown]
# ## The pipeline schedule
#
# A stage cannot start until the one before it has finished, so with one batch only one rank would
# work at a time. The batch is therefore cut into **micro-batches**, which follow each other
# through.
#
# Running all the forwards and then all the backwards would keep every micro-batch's activations in
# memory at once. Megatron's schedule, **1F1B**, starts a backward as soon as it can. Each stage
# first runs one forward for every stage *after* it, to fill the pipe. Then it alternates one
# forward and one backward, and ends with the backwards that are left. For 3 stages and 4
# micro-batches, with a dot for each wait:

# %%
by_hand = [
    "F0 F1 F2 . . B0 F3 B1 . B2 . B3",
    ". F0 F1 . B0 F2 B1 F3 B2 . B3 .",
    ". . F0 B0 F1 B1 F2 B2 F3 B3 . .",
]
shade = {"F": 0, "B": 2, ".": None}
strips(
    {
        f"stage {n}": [(slot, 1, shade[slot[0]]) for slot in row.split()]
        for n, row in enumerate(by_hand)
    }
)

# %% [markdown]
# ### Exercise 1: the 1F1B order (8 min)
#
# Return what one stage does, in order and without the waits.
#
# <details><summary>Hint</summary>The warm-up is <code>stages - stage - 1</code> forwards, or all of
# them if there are fewer. After that, backward number n comes right after forward number
# n + warm-up, if there is one.</details>


# %%
def one_f_one_b(stage: int, stages: int, micro_batches: int) -> list[str]:
    """2, 3, 2 -> ["F0", "B0", "F1", "B1"]"""
    # BEGIN SOLUTION
    warm_up = min(stages - stage - 1, micro_batches)
    order = [f"F{n}" for n in range(warm_up)]
    for n in range(micro_batches):
        if n + warm_up < micro_batches:
            order.append(f"F{n + warm_up}")
        order.append(f"B{n}")
    return order
    # END SOLUTION


one_f_one_b = check("3-5/one-f-one-b", one_f_one_b)

# %% [markdown]
# `record_schedule` runs real training steps and notes when each pass begins and ends. Is your order
# Megatron's, on four stages?

# %%
timeline = record_schedule(
    base.replace(pipeline_model_parallel_size=4, global_batch_size=12), steps=1
)
for stage, passes in enumerate(timeline):
    order = [f"{each.kind}{each.micro_batch}" for each in passes]
    print(f"stage {stage}:", *order)
    assert order == one_f_one_b(stage, stages=4, micro_batches=6)

# %% [markdown]
# ## The bubble
#
# The dots in the picture are the **bubble**. With $p$ stages and $m$ micro-batches, each stage
# works for $m$ forward-backward pairs, and waits for as long as $p - 1$ of them while the pipe
# fills and drains.
#
# **Interleaving** gives each rank $v$ smaller chunks in place of one: with 4 layers on 2 ranks,
# rank 0 holds layers 0 and 2. The work is the same, but the pipe fills and drains $v$ times as
# fast.
#
# ### Exercise 2: the idle share (4 min)
#
# What part of the *whole step* does a rank spend waiting? Check it on the picture: 4 slots of 12.
#
# <details><summary>Hint</summary>Waiting over working plus waiting. Interleaving divides only the
# waiting.</details>


# %%
def bubble(stages: int, micro_batches: int, chunks: int = 1) -> float:
    # BEGIN SOLUTION
    waiting = (stages - 1) / chunks
    return waiting / (micro_batches + waiting)
    # END SOLUTION


bubble = check("3-5/bubble", bubble)

# %% [markdown]
# Now measure. We use two stages, so that each can have a core or a GPU of its own, and layers large
# enough to outweigh the messages between them.

# %% tags=["nbval-ignore-output"]
pipeline = base.replace(
    pipeline_model_parallel_size=2,
    device=by_tier(smoke="cpu", cpu="cpu", gpu="cpu", multi_gpu="auto"),  # never one GPU for both
    hidden_size=by_tier(smoke=64, cpu=384, gpu=384, multi_gpu=2048),
    seq_length=by_tier(smoke=32, cpu=128, gpu=128, multi_gpu=1024),
)
interleaved = pipeline.replace(num_layers_per_virtual_pipeline_stage=1)
timelines = {"1F1B": record_schedule(pipeline), "interleaved": record_schedule(interleaved)}
assert [len(timeline[0]) for timeline in timelines.values()] == [8, 16]
print(f"predicted idle: 1F1B {bubble(2, 4):.0%}, interleaved {bubble(2, 4, chunks=2):.0%}")
plot_schedules(timelines)

# %% [markdown]
# A backward pass takes about twice as long as a forward one. Interleaving shortens the gaps at both
# ends, but it passes three times as many messages here, and a rank waits for each. Look for those
# gaps in the middle: on a small machine they can eat all of the gain. The surer cure is more
# micro-batches:

# %% tags=["nbval-ignore-output"]
counts = [1, 2, 4, 8]
measured = [idle_share(record_schedule(pipeline.replace(global_batch_size=2 * m))) for m in counts]
assert all(0 < share < 1 for share in measured)

_, axes = plt.subplots()
axes.plot(range(1, 9), [bubble(2, m) for m in range(1, 9)], label="your formula")
axes.plot(counts, measured, "o", label="measured")
axes.set(xlabel="micro-batches in a step, on 2 stages", ylabel="idle share", ylim=(0, None))
_ = axes.legend()

# %% [markdown]
# The formula assumes equal stages and free messages. A real pipeline also waits for messages and
# for its slowest stage, and the last one has the output layer to compute as well.
#
# ## Splitting the sequence
#
# Two kinds of parallelism cut along the tokens.
#
# - **Sequence parallelism** is an addition to tensor parallelism. Between $g$ and the next $f$,
#   every rank holds the same activations and repeats the same norm and dropout. Let each keep only
#   its part of the sequence there, and the all-reduce becomes a reduce-scatter and an all-gather:
#   the same traffic, and less memory.
# - **Context parallelism** keeps the sequence split everywhere, for contexts too long for one GPU.
#   Only attention needs the other ranks' keys and values.
#
# A *reduce-scatter* is an all-reduce in which each rank gets only its piece of the sum. An
# *all-gather* gives every rank all the pieces.
#
# Attention is causal, so token 7 looks at 8 tokens and token 0 at one. Give rank 1 the second half,
# and rank 0 would mostly wait for it. Megatron cuts the sequence into 2 pieces a rank, and pairs
# the first with the last, the second with the last but one, and so on:

# %%
owners = {"halves": [0, 0, 0, 0, 1, 1, 1, 1], "paired": [0, 0, 1, 1, 1, 1, 0, 0]}
strips(
    {
        name: [(f"token {t}\nrank {r}", 1, r) for t, r in enumerate(row)]
        for name, row in owners.items()
    }
)

# %% [markdown]
# ### Exercise 3: deal out the positions (6 min)
#
# <details><summary>Hint</summary>Pieces are <code>length // (2 * cp)</code> long. A rank takes
# number <code>rank</code> from the front and number <code>rank</code> from the back.</details>


# %%
def positions(length: int, rank: int, cp: int) -> list[int]:
    """8, 0, 2 -> [0, 1, 6, 7]"""
    # BEGIN SOLUTION
    pieces = np.arange(length).reshape(2 * cp, -1)
    return [*pieces[rank].tolist(), *pieces[-1 - rank].tolist()]
    # END SOLUTION


positions = check("3-5/positions", positions)

# %%
contiguous = np.arange(4096).reshape(4, -1)
paired = [positions(4096, rank, cp=4) for rank in range(4)]
for name, held in [("contiguous", contiguous), ("paired", paired)]:
    work = np.array([np.sum(np.add(mine, 1)) for mine in held])
    print(
        f"{name:10} share of attention on each of 4 ranks:",
        *(f"{w:4.0%}" for w in work / work.sum()),
    )

# %% [markdown]
# ## Experts, and the optimizer
#
# A **mixture of experts** has several MLPs in each block, and a router that sends each token to two
# of them. The parameters multiply while the compute for a token hardly grows. **Expert
# parallelism** puts different experts on different data-parallel ranks, and tokens travel to theirs
# and back by *all-to-all*, in which each rank sends every other a different piece.
#
# Data-parallel ranks also repeat each other in a costly way: each keeps the whole of Adam's state,
# to compute the very same update. With the **distributed optimizer** each keeps and updates one
# share, and they gather the new weights afterwards. Large runs compute in *bf16*, two bytes a
# number. That is too coarse for small updates, so Adam works on a four-byte *master* copy. A
# parameter then takes:

# %%
model_part = [("weight\n2", 2, 0), ("gradient, fp32\n4", 4, 1)]
adam_part = [("fp32 master\n4", 4, 2), ("Adam's mean\n4", 4, 2), ("Adam's variance\n4", 4, 2)]
strips({"bytes": model_part + adam_part, "at DP 4": [*model_part, ("its share", 3, 2)]})

# %% [markdown]
# ### Exercise 4: bytes for a parameter (3 min)
#
# Lab 1-2 gave you this as a table. Write it for one parameter; the next cell weighs real tensors.
#
# <details><summary>Hint</summary>Every rank still runs the whole model forward and backward. Only
# the green parts are shared out.</details>


# %%
def bytes_per_parameter(dp: int) -> float:
    """On each rank, in bf16, with the distributed optimizer."""
    # BEGIN SOLUTION
    return 6 + 12 / dp
    # END SOLUTION


bytes_per_parameter = check("3-5/bytes-per-parameter", bytes_per_parameter)

# %% [markdown]
# Count the real tensors, on real ranks, after one step:


# %%
def held(job: Job) -> float:
    from labs.train.datasets import build_dataset, micro_batches
    from labs.train.engine import Engine

    engine = Engine(job)
    engine.train_step(micro_batches(build_dataset(job, job.train, 8), 0, 8, 8, job), 0)
    weights = list(engine.models[0].parameters())
    tensors = weights + [weight.main_grad for weight in weights]
    for master, adam in engine.optimizer.chained_optimizers[0].optimizer.state.items():
        tensors += [master, adam["exp_avg"], adam["exp_avg_sq"]]
    return sum(t.nbytes for t in tensors) / sum(weight.numel() for weight in weights)


for dp in (1, 2, 4):
    # On the CPU, since not every GPU has bf16.
    config = base.replace(bf16=True, use_distributed_optimizer=True, world_size=dp, device="cpu")
    counted = np.mean(launch_job(held, plan_job(config)))
    print(f"DP {dp}: predicted {bytes_per_parameter(dp):.1f}, counted {counted:.1f} bytes")
    assert abs(counted - bytes_per_parameter(dp)) < 0.1

# %% [markdown]
# ## Still the same model?
#
# The test of lab 1-3, for everything in this lab. Experts make another model, so they get their own
# run on one rank to compare with.

# %% tags=["nbval-ignore-output"]
experts = base.replace(num_experts=4, num_layers=2)
one_rank = {model: train(model, live=False).losses for model in (base, experts)}
for name, model, layout in [
    (
        "interleaved",
        base,
        {"pipeline_model_parallel_size": 2, "num_layers_per_virtual_pipeline_stage": 1},
    ),
    ("sequence", base, {"tensor_model_parallel_size": 2, "sequence_parallel": True}),
    ("context", base, {"context_parallel_size": 2}),
    ("distributed optimizer", base, {"world_size": 2, "use_distributed_optimizer": True}),
    ("expert", experts, {"expert_model_parallel_size": 2}),
]:
    losses = train(model.replace(**layout), live=False).losses
    gap = np.abs(np.subtract(losses, one_rank[model])).max()
    print(f"{name:22} loss {losses[0]:.3f} to {losses[-1]:.3f}, largest gap to one rank {gap:.0e}")
    assert gap < 1e-4

# %% [markdown]
# ## Takeaways
#
# 1. A pipeline needs many more micro-batches than stages. Interleave when the batch cannot grow.
# 2. Sequence parallelism and the distributed optimizer save memory for no extra traffic: turn them
#    on whenever you use tensor or data parallelism.
# 3. Context and expert parallelism are for long sequences and for experts. All of them keep the
#    loss.
#
# **At work:**
# ```
# bootcamp slurm run.toml --nodes 4 --tensor-model-parallel-size 8 --sequence-parallel \
#     --pipeline-model-parallel-size 2 --use-distributed-optimizer --output run.sbatch
# ```
#
# **Read next:** Narayanan et al., arXiv:2104.04473, section 2.2, on the schedules; Korthikanti et
# al., arXiv:2205.05198, on sequence parallelism.
