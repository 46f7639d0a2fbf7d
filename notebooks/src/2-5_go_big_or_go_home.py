# %% [markdown]
# # 2-5 · Go big or go home
#
# **What is the largest model that your machine can train?**
#
# You will predict memory instead of crashing into it, choose a model and a layout, and prove the
# choice with real optimizer steps. Then you will do it for two A100s without having any. **40
# minutes.**

# %%
import shutil
from pathlib import Path
from typing import Any

from labs.course import begin, check, go_big
from labs.estimate import estimate, largest, plan
from labs.estimate.counts import parameters
from labs.estimate.memory import GIB, memory
from labs.estimate.plots import plot_layouts, plot_memory
from labs.train.dry_run import dry_run

begin()

# %% [markdown]
# ## What the forward pass leaves behind
#
# Lab 1-2 found 18 bytes a parameter. The rest is activations. Call one copy of the residual stream
# $sbh$ values: sequence × micro-batch × width. With fused attention and no dropout, a block keeps
# 16 such copies for its backward pass, at 2 bytes a value: 4 in and out of its norms, 4 in
# attention and 8 in the MLP. With **full recomputation** it keeps only its input, and one block at
# a time is run again.
#
# ### Exercise 1: activations (6 min)
#
# Return the GiB that `layers` blocks hold at the peak. With recomputation, that is while one of
# them is being run again.
#
# <details><summary>Hint</summary>With recomputation: one copy for each layer, plus all 16 of one
# block.</details>


# %%
def activation_gib(layers: int, sbh: int, recompute: bool) -> float:
    # BEGIN SOLUTION
    copies = layers + 16 if recompute else 16 * layers
    return copies * sbh * 2 / 2**30
    # END SOLUTION


activation_gib = check("2-5/activation-gib", activation_gib)

# %% [markdown]
# Is that what Megatron really keeps? A **dry run** builds one rank of the real model on *fake
# tensors*, which have shapes and no memory, and watches both passes. This is the model that won
# this challenge in the bootcamp of 2021, on two A100s of 40 GB.

# %%
record = {"num_layers": 32, "hidden_size": 2048, "num_attention_heads": 32, "micro_batch_size": 8}
setup = go_big.TWO_A100S.setup(**record)
traced = dry_run(setup)
print(f"{parameters(setup, 32_000) - 2 * 2048:,} parameters, the final norm aside")
print(f"your activations: {activation_gib(32, 512 * 8 * 2048, False):.1f} GiB")
print(f"saved in the dry run, logits included: {traced.saved_bytes / GIB:.1f} GiB")

# %% [markdown]
# Two GPUs can share that model in several ways. Which part of the bar does each one cut?

# %%
ways = {
    "two copies": {},
    "two copies, distributed optimizer": {"use_distributed_optimizer": True},
    "pipeline of 2": {"pipeline_model_parallel_size": 2, "global_batch_size": 16},
    "tensor parallel 2": {"tensor_model_parallel_size": 2},
    "tensor parallel 2, recomputation": {
        "tensor_model_parallel_size": 2,
        "recompute_granularity": "full",
    },
}
fixed = setup.changed() | {"gpu": "A100-40GB", "mfu": 0.4}
plot_memory({name: estimate(**fixed | way) for name, way in ways.items()})

# %% [markdown]
# Recomputation and a smaller micro-batch shrink the activations to almost nothing. In the end it is
# the state that limits the size, and only splitting the model divides all of it.
#
# ## The challenge
#
# These are the rules on your machine. A CPU trains in fp32, at 16 bytes a parameter, within a small
# budget that stands for a GPU's memory.

# %% tags=["nbval-ignore-output"]
rules = go_big.rules()
print(rules)
example = rules.setup(num_layers=2, hidden_size=256, num_attention_heads=4)
print(f"a small example needs {memory(example).total / GIB:.2f} GiB a rank")
assert memory(example).total / GIB < rules.budget_gib

# %% [markdown]
# ### Exercise 2: your largest model (14 min)
#
# Return `num_layers`, `hidden_size`, `num_attention_heads` and any layout settings. Try candidates
# as in the cell above, by hand or in a loop. Use 50% to 90% of the budget: memory is handed out in
# blocks, so a real run needs a little more than its estimate. The heads must divide the width, and
# the tensor-parallel size the heads.
#
# <details><summary>Hint</summary>Set <code>tensor_model_parallel_size</code> to
# <code>rules.ranks</code> and recompute. Fix a width, and add layers while the estimate stays under
# 80% of the budget.</details>


# %%
def my_model(rules: go_big.Rules) -> dict[str, Any]:
    # BEGIN SOLUTION
    heads = 4 if rules.fp32 else 16
    choice = {
        "hidden_size": heads * (96 if rules.fp32 else 160),
        "num_attention_heads": heads,
        "tensor_model_parallel_size": rules.ranks,
        "recompute_granularity": "full",
    }
    layers = 1
    while memory(rules.setup(**choice, num_layers=layers + 1)).total / GIB < 0.8 * rules.budget_gib:
        layers += 1
    return choice | {"num_layers": layers}
    # END SOLUTION


my_model = check("2-5/my-model", my_model)

# %% [markdown]
# An estimate wins nothing, and nor does a model that was only built: Adam makes its state during
# the first step, so the second is the first to need everything at once. The judge reads your run's
# own records for two updates and their memory, and then loads the checkpoint.

# %% tags=["nbval-ignore-output"]
choice = my_model(rules)
count, used = go_big.prove(choice, Path("go_big"))
print(choice)
print(f"{count:,} parameters took two steps")
print(
    f"predicted {memory(rules.setup(**choice)).total / GIB:.2f} GiB, used {used:.2f} of "
    f"{rules.budget_gib}"
)
assert used <= rules.budget_gib
shutil.rmtree("go_big")  # it is large, and has learned nothing

# %% [markdown]
# If there was room left, go back and take it. Your best result is kept for the scoreboard.
#
# ## Two A100s
#
# ### Exercise 3: double the record (7 min)
#
# The same, under `go_big.TWO_A100S`: 37 usable GiB on each of two GPUs, in mixed precision. Reach
# twice the parameters of 2021.
#
# <details><summary>Hint</summary>Use tensor parallelism 2 and full recomputation. With 32 layers,
# solve 12Lh² = 3.4 billion for h and round up to a multiple of 256. Take h / 128 heads.</details>


# %%
def on_two_a100s() -> dict[str, Any]:
    # BEGIN SOLUTION
    return {
        "num_layers": 32,
        "hidden_size": 3072,
        "num_attention_heads": 24,
        "tensor_model_parallel_size": 2,
        "recompute_granularity": "full",
    }
    # END SOLUTION


on_two_a100s = check("2-5/on-two-a100s", on_two_a100s)

# %%
planned = largest(gpus=2, gpu="A100-40GB", seq_length=512, vocab_size=32_000).fitting[0].setup
for name, setup in [
    ("yours", go_big.TWO_A100S.setup(**on_two_a100s())),
    ("the planner's", planned),
]:
    print(
        f"{name:14}{parameters(setup, 32_000):,} parameters: estimated "
        f"{memory(setup).total / GIB:.0f} GiB, dry run {dry_run(setup).memory_gib:.0f}"
    )

# %% [markdown]
# ## Fitting is not all
#
# On a real cluster many layouts fit, and the question is which is fastest. Here is GPT-3 on 1,024
# A100s. Too little splitting does not fit; with too much, the ranks talk and wait.

# %%
plot_layouts(plan("gpt3-175b", gpus=1024, gpu="A100"))

# %% [markdown]
# ## Takeaways
#
# 1. State sets the size that fits. Activations set the micro-batch, and recomputation buys them off
#    for a third more compute.
# 2. Estimate, dry-run, and only then queue. The proof is two optimizer steps and a checkpoint.
# 3. The largest model that fits is seldom the one to train: lab 1-2 tells how long it would take.
#
# **At work:**
# ```
# bootcamp plan --largest --gpus 2 --gpu A100-40GB --seq-length 512 --vocab-size 32000
# bootcamp estimate run.toml --gpu A100-40GB --dry-run
# ```
#
# **Read next:** Korthikanti et al., *Reducing Activation Recomputation in Large Transformer Models*
# (arXiv:2205.05198), section 4.
