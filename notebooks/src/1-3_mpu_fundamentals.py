# %% [markdown]
# # 1-3 · MPU fundamentals
#
# **How do you cut one model across many GPUs, and how do you know that it is still the same
# model?**
#
# You will arrange ranks into groups, split a layer the way Megatron does, write the two operators
# that hold it together, and train one model under four layouts to one loss curve. **50 minutes.**

# %%
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from labs.course import begin, by_tier, check, materials
from labs.course.pictures import flow, strips
from labs.parallel import launch, rank_device
from labs.parallel.group_plot import plot_groups
from labs.train import TrainConfig, train

begin()

# %% [markdown]
# ## Three ways to cut
#
# | | each rank holds | ranks exchange | how often |
# |---|---|---|---|
# | **data** parallel (DP) | the whole model, part of the batch | gradients | once a step |
# | **pipeline** parallel (PP) | some of the layers | activations | twice a micro-batch |
# | **tensor** parallel (TP) | a slice of every layer | activations | four times a *layer* |
#
# The **global batch** is all the samples of one step. A rank works through its share in smaller
# **micro-batches**. A **node** is one machine, typically with 8 GPUs.
#
# The cuts combine: world size = TP × PP × DP. Each rank then belongs to three **groups**, one of
# each kind, and Megatron's *model parallel unit*, the MPU, is what keeps track of them.
#
# Tensor parallelism talks by far the most, so its groups get neighbouring ranks, which share a node
# and its NVLink. Pipelines talk little, so their stages are furthest apart. For 8 ranks at TP 2 and
# PP 2:

# %%
strips(
    {
        "rank": [(str(rank), 1, 5) for rank in range(8)],
        "tensor slice": [(str(rank % 2), 1, rank % 2) for rank in range(8)],
        "data replica": [(str(n % 2), 2, n % 2) for n in range(4)],
        "pipeline stage": [(str(n), 4, n) for n in range(2)],
    }
)

# %% [markdown]
# A group is the ranks that differ in one of those rows and agree in the other two. Rank 0 shares
# its layers' slices with rank 1, its gradients with rank 2, and its pipeline with rank 4.
#
# ### Exercise 1: build the groups (10 min)
#
# Return the groups of each kind, as lists of ranks. Their order does not matter.
#
# <details><summary>Hint</summary>The picture is
# <code>grid = np.arange(world_size).reshape(pp, dp, tp)</code>. A group is a line along one axis:
# move that axis last with <code>transpose</code>, then <code>reshape(-1, size).tolist()</code>.
# </details>


# %%
def rank_groups(world_size: int, tp: int, pp: int) -> dict[str, list[list[int]]]:
    """-> {"tp": [[0, 1], ...], "dp": [...], "pp": [...]}"""
    # BEGIN SOLUTION
    dp = world_size // (tp * pp)
    grid = np.arange(world_size).reshape(pp, dp, tp)
    return {
        "tp": grid.reshape(-1, tp).tolist(),
        "dp": grid.transpose(0, 2, 1).reshape(-1, dp).tolist(),
        "pp": grid.transpose(1, 2, 0).reshape(-1, pp).tolist(),
    }
    # END SOLUTION


rank_groups = check("1-3/rank-groups", rank_groups)

# %% [markdown]
# Here are yours for two nodes of 8 GPUs, at TP 2 and PP 4. Which kind has to use the network?

# %%
groups = {kind: sorted(found) for kind, found in rank_groups(16, tp=2, pp=4).items()}
for kind in ("tp", "dp", "pp"):
    print(kind, groups[kind][:4], "...")
assert groups["dp"][:3] == [[0, 2], [1, 3], [4, 6]] and groups["pp"][0] == [0, 4, 8, 12]
plot_groups(groups, gpus_per_node=8)

# %% [markdown]
# Now start the 8 ranks of the first picture, and ask Megatron's MPU which groups it really made.


# %%
def my_groups() -> dict[str, list[int]]:
    from megatron.core import parallel_state as mpu

    mpu.initialize_model_parallel(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    return {
        "tp": dist.get_process_group_ranks(mpu.get_tensor_model_parallel_group()),
        "dp": dist.get_process_group_ranks(mpu.get_data_parallel_group()),
        "pp": dist.get_process_group_ranks(mpu.get_pipeline_model_parallel_group()),
    }


for rank, real in enumerate(launch(my_groups, 8, device="cpu")):
    print(f"rank {rank}: {real}")
    assert all(group in rank_groups(8, tp=2, pp=2)[kind] for kind, group in real.items())

# %% [markdown]
# ## Splitting a layer
#
# Two thirds of a block's weights are in its MLP, $Y = \mathrm{GeLU}(XA)\,B$. GeLU is a smooth ReLU,
# applied to each number by itself. There are two ways to cut $A$ in half:
#
# - by **columns**, $XA = [XA_1, XA_2]$: each rank gets finished numbers, half of them;
# - by **rows**, $XA = X_1A_1 + X_2A_2$: each rank gets all the numbers, half finished.
#
# GeLU comes next. With which cut can a rank apply it without asking the other? Decide, then run.

# %%
torch.manual_seed(0)
X, A = torch.randn(4, 6), torch.randn(6, 8)
by_columns = torch.cat([F.gelu(X @ A[:, :4]), F.gelu(X @ A[:, 4:])], dim=1)
by_rows = F.gelu(X[:, :3] @ A[:3]) + F.gelu(X[:, 3:] @ A[3:])
for name, result in [("columns", by_columns), ("rows", by_rows)]:
    print(f"by {name}: same as uncut? {torch.allclose(result, F.gelu(X @ A), atol=1e-5)}")

# %% [markdown]
# GeLU of a sum is not the sum of GeLUs. So $A$ is cut by columns. That leaves each rank with half
# of the hidden units, which is just what half of the *rows* of $B$ need. Only the end has to be
# added up:
#
# $$Y = \mathrm{GeLU}(XA_1)\,B_1 + \mathrm{GeLU}(XA_2)\,B_2$$
#
# ### Exercise 2: take this rank's shard (6 min)
#
# Return the part of `weight` that global rank `rank` holds: columns for `dim=1`, rows for `dim=0`.
# Look at the groups again before you use every argument.
#
# <details><summary>Hint</summary>Megatron's shards are contiguous: <code>weight.chunk(n,
# dim)</code>. How many pieces are there, and which is rank 5's at TP 2?</details>


# %%
def shard(weight: Tensor, dim: int, rank: int, world_size: int, tp: int) -> Tensor:
    """`weight` is [in, out]."""
    # BEGIN SOLUTION
    return weight.chunk(tp, dim)[rank % tp]
    # END SOLUTION


shard = check("1-3/shard", shard)

# %%
weight = torch.zeros(1024, 512)
shapes = [tuple(shard(weight, dim, rank=5, world_size=16, tp=2).shape) for dim in (1, 0)]
print("1024 × 512 at TP 2: column shard {}, row shard {}".format(*shapes))
assert shapes == [(1024, 256), (512, 512)]

# %% [markdown]
# ## The operators f and g
#
# The Megatron paper puts all the communication into two operators, one at each end of the block.

# %%
flow(
    [
        ("f", "X goes to\nevery rank", "all ranks hold X"),
        ("× A shard", "column\nparallel", "half the hidden units"),
        ("GeLU", "nothing is\nexchanged", ""),
        ("× B shard", "row\nparallel", "half of a sum"),
        ("g", "add up\nthe halves", "all ranks hold Y"),
    ]
)

# %% [markdown]
# Going forward, $f$ has nothing to do, since every rank has $X$ already, and $g$ is an all-reduce.
# Going backward they swap roles. Every rank computes the same loss from the same $Y$, so its
# gradient needs no adding up. But $X$ went into both halves, so its gradient is the sum of both.
#
# ### Exercise 3: write f and g (10 min)
#
# An `autograd.Function` lets you say what happens in each direction. Here the tensor-parallel group
# is the whole world, so `dist.all_reduce(tensor)` will do. It works in place, and autograd may
# still need what it hands you: leave the arguments as they are.
#
# <details><summary>Hint</summary>Two of the four return their argument. The other two all-reduce a
# <code>clone()</code> of it.</details>


# %%
class OperatorF(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        # BEGIN SOLUTION
        return x
        # END SOLUTION

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        # BEGIN SOLUTION
        summed = gradient.clone()
        dist.all_reduce(summed)
        return summed
        # END SOLUTION


class OperatorG(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        # BEGIN SOLUTION
        total = x.clone()
        dist.all_reduce(total)
        return total
        # END SOLUTION

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        # BEGIN SOLUTION
        return gradient
        # END SOLUTION


operators = (OperatorF, OperatorG)
operators = check("1-3/operators", operators)

# %% [markdown]
# ### Exercise 4: a tensor-parallel MLP (7 min)
#
# Follow the picture. `a` and `b` are this rank's shards, and `f` and `g` are called like functions.
#
# <details><summary>Hint</summary>One line, with <code>F.gelu</code> and <code>@</code>.</details>


# %%
def parallel_mlp(x: Tensor, a: Tensor, b: Tensor, f: Callable, g: Callable) -> Tensor:
    """x: [tokens, h], a: [h, 4h / tp], b: [4h / tp, h] -> [tokens, h]"""
    # BEGIN SOLUTION
    return g(F.gelu(f(x) @ a) @ b)
    # END SOLUTION


parallel_mlp = check("1-3/parallel-mlp", parallel_mlp)

# %% [markdown]
# ## Yours, Megatron's and the uncut one
#
# Megatron's `ColumnParallelLinear` has $f$ built in, and `RowParallelLinear` has $g$. Give all
# three versions the same weights on two real ranks, and compare outputs *and gradients*: a wrong
# backward pass raises no error, it only trains a worse model.


# %%
def megatron_mlp(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = ModelParallelConfig(tensor_model_parallel_size=2, perform_initialization=False)
    plain = {"config": config, "init_method": None, "bias": False, "skip_bias_add": False}
    plain["tp_group"] = parallel_state.get_tensor_model_parallel_group()
    column = ColumnParallelLinear(64, 256, **plain)  # the sizes of the whole layer
    row = RowParallelLinear(256, 64, input_is_parallel=True, **plain)
    column.weight.data.copy_(a.T)  # PyTorch stores weights as [out, in]
    row.weight.data.copy_(b.T)
    return row(F.gelu(column(x)[0]))[0]


def compare() -> None:
    torch.manual_seed(0)  # so that both ranks draw the same whole matrices
    x, A, B = (torch.randn(size).to(rank_device()) / 8 for size in [(10, 64), (64, 256), (256, 64)])
    a, b = shard(A, 1, dist.get_rank(), 2, 2), shard(B, 0, dist.get_rank(), 2, 2)
    f, g = (operator.apply for operator in operators)

    x.requires_grad_()
    outputs = [F.gelu(x @ A) @ B, parallel_mlp(x, a, b, f, g), megatron_mlp(x, a, b)]
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in outputs]
    for other in (1, 2):
        torch.testing.assert_close(outputs[other], outputs[0])
        torch.testing.assert_close(gradients[other], gradients[0])
    print(f"rank {dist.get_rank()} holds {tuple(a.shape)} and {tuple(b.shape)}: all three agree")


_ = launch(compare, 2)

# %% [markdown]
# Attention is split the same way, with whole heads as the columns. So a block costs two all-reduces
# forward and two backward: the four of the table at the top.
#
# ## One model, four layouts
#
# Now a whole GPT. Only the layout changes between these runs: the seed, the data and the global
# batch are the same. Predict how far apart the curves will be after the last step.

# %% tags=["nbval-ignore-output"]
data = materials.dataset("EN", "2k")
config = TrainConfig(
    num_layers=2,
    hidden_size=by_tier(smoke=32, cpu=64, gpu=256),
    num_attention_heads=4,
    seq_length=64,
    micro_batch_size=4,
    global_batch_size=8,
    train_iters=by_tier(smoke=5, cpu=40, gpu=40),
    lr=by_tier(smoke=2e-3, cpu=2e-3, gpu=5e-4),
    hidden_dropout=0,  # each layout would draw other random numbers
    attention_dropout=0,
    eval_iters=0,
    log_interval=0,
    data_path=data,
    tokenizer_model=data.parent,
)
layouts = {
    "one rank": {},
    "TP 2": {"tensor_model_parallel_size": 2},
    "PP 2": {"pipeline_model_parallel_size": 2},
    "DP 2": {"world_size": 2},
}
runs = {name: train(config.replace(**layout), live=False) for name, layout in layouts.items()}

_, axes = plt.subplots()
for n, ((name, run), style) in enumerate(zip(runs.items(), ("-", "o", "s", "^"), strict=True)):
    axes.plot(range(1, run.iteration + 1), run.losses, style, label=name, markevery=(n % 3, 3))
    gap = np.abs(np.subtract(run.losses, runs["one rank"].losses)).max()
    print(f"{name:9} largest gap {gap:.1e} {run.tokens_per_second:>10,.0f} tokens/s")
    assert gap < 1e-4
axes.set(xlabel="step", ylabel="loss")
_ = axes.legend()

# %% [markdown]
# One curve. The gaps are rounding, since floating-point sums depend on their order. A layout
# changes where the numbers live and how long they take, never what is computed, and a gap much
# larger than this is a bug.
#
# The speeds do differ. A model this small gains nothing from being cut, and on a CPU the ranks only
# share the cores that one rank had to itself. Cut a model because it does not fit.
#
# ## Takeaways
#
# 1. World size = TP × PP × DP. Keep tensor parallelism inside a node; let pipelines cross nodes.
# 2. Columns first and rows second need one all-reduce each way, and f and g are those two.
# 3. Test a layout against one rank, gradients included. Parallelism bugs do not crash.
#
# **At work:**
# ```
# bootcamp groups --world-size 16 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4
# ```
#
# **Read next:** Shoeybi et al., *Megatron-LM* (arXiv:1909.08053), section 3; then lab 3-5.
