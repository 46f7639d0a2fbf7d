# %% [markdown]
# # 00 · Start here
#
# **Can the machine in front of you train a GPT?** It can, and in a quarter of an hour it will have.
#
# You will check the machine, learn how the exercises work, run your own code on two processes at
# once, and take a real Megatron model through its first steps. **15 minutes.**
#
# Run each cell with Shift+Enter. You need Python and a little PyTorch, and no GPU: the labs are the
# same everywhere, and only the sizes change. If transformers are new to you, read the
# [primer](../docs/primer.md) first; the [glossary](../docs/glossary.md) explains the terms.

# %%
import math

import torch
import torch.distributed as dist

from labs.course import begin, by_tier, check, materials
from labs.course.pictures import flow
from labs.course.progress import progress
from labs.parallel import launch, rank_device
from labs.system.doctor import doctor
from labs.train import TrainConfig, train

begin()

# %% [markdown]
# `begin()` made your **workspace** and moved into it. All that you produce goes there, next to
# these notebooks, and an upgrade of the course never overwrites it.
#
# ## The map
#
# Pretraining is a pipeline. Every stage has a file format at its end, and most failed runs went
# wrong at one of those joints rather than in the model.

# %%
flow(
    [
        ("Raw text", "web pages,\nXML, subtitles", "labs 1-1, 2-1"),
        ("JSON Lines", "a document\na line", "lab 2-2"),
        ("Tokens", "byte-pair\nencoding", "labs 1-4, 2-3"),
        (".bin / .idx", "memory-mapped\nsamples", "labs 1-5, 2-4"),
        ("Ranks", "one model on\nmany devices", "labs 1-2, 1-3, 2-5"),
        ("A model", "loss curve\nand text", "labs 1-6, 2-6"),
    ]
)

# %% [markdown]
# Part 1 takes each piece apart on English text. Part 2 puts them together for Swedish, where
# nothing comes ready-made. Part 3 is electives. Every lab builds what it needs by itself, so you
# can skip one or come back to it.
#
# ## Your machine
#
# `doctor` looks at what training depends on. A *note* or a *warning* will not stop you; a
# *problem* will, and comes with its fix.

# %% tags=["nbval-ignore-output"]
report = doctor()
print(report)
assert report.ok, "Mend the lines marked 'problem' above, then run this cell again."

# %% [markdown]
# - **Size tier.** `cpu`, `gpu` or `multi-gpu`. It sets how large the models are.
# - **NVLink** and **topology** appear when there are several GPUs. `NV12` means that two GPUs are
#   joined by twelve NVLinks; `PHB` or `SYS` means that their traffic goes over PCIe, about ten
#   times slower. That decides how finely a model can be split between them.
# - **nsys** is NVIDIA's profiler. Lab 1-6 uses it if it is there.
#
# ## Ranks
#
# A large model is trained by many processes, one a GPU, which all run the same program. Each has a
# number, its **rank**; how many there are is the **world size**. `launch` starts them and runs a
# function in each. Without GPUs they are ordinary processes on your CPU.
#
# The first launch takes about ten seconds, to import Megatron. Later ones take one.


# %%
def introduce() -> int:
    print(f"I am rank {dist.get_rank()} of {dist.get_world_size()}.")
    return 10 * dist.get_rank()


launch(introduce, 2)

# %% [markdown]
# Ranks share no memory. They cooperate through **collectives**: calls that every rank must make, in
# the same order. The most used is `all_reduce`, which adds up one tensor from each rank and leaves
# the sum in all of them:
#
# | | rank 0 | rank 1 |
# |---|---|---|
# | before | `[1, 2]` | `[3, 6]` |
# | after `dist.all_reduce(x)` | `[4, 8]` | `[4, 8]` |
#
# ### Exercise 1: average a gradient (4 min)
#
# In **data parallelism** every rank has a copy of the model and its own part of the batch. The
# copies stay equal because all apply the *mean* of their gradients. Return that mean.
#
# Replace the `raise` line and run the cell. `check` tries your function on real ranks and tells you
# what is wrong, if anything. Until it passes, the lab carries on with the reference answer, so you
# are never stuck.
#
# <details><summary>Hint</summary><code>dist.all_reduce(gradient)</code> changes its argument and
# returns nothing. Then divide by the number of ranks, which is not always 2.</details>


# %%
def average(gradient: torch.Tensor) -> torch.Tensor:
    """The mean of every rank's `gradient`."""
    # BEGIN SOLUTION
    dist.all_reduce(gradient)
    return gradient / dist.get_world_size()
    # END SOLUTION


average = check("00/average", average)


# %%
def exchange() -> list[float]:
    mine = [[1.0, 2.0], [3.0, 6.0]][dist.get_rank()]
    return average(torch.tensor(mine, device=rank_device())).tolist()


launch(exchange, 2)

# %% [markdown]
# ## A first run
#
# A GPT reads tokens and gives a probability to every token that could come next. Its **loss** is
# $-\ln p$, where $p$ is the probability that it gave the token that really came, averaged over the
# text. A perfect guess costs 0.
#
# ### Exercise 2: predict the first loss (3 min)
#
# Before training, the model knows nothing and spreads its probability evenly over the vocabulary.
# What loss should step 1 report? This is the cheapest test of a training set-up that there is.
#
# <details><summary>Hint</summary>With V tokens, p = 1 / V. PyTorch uses the natural
# logarithm.</details>


# %%
def first_loss(vocab_size: int) -> float:
    # BEGIN SOLUTION
    return math.log(vocab_size)
    # END SOLUTION


first_loss = check("00/first-loss", first_loss)

# %% [markdown]
# Now the real thing: a small GPT on two ranks, on the State of the Union addresses, with a
# vocabulary of 2,048 tokens. The settings have the names of Megatron's own flags. The first time,
# this also downloads and prepares the text.

# %% tags=["nbval-ignore-output"]
data = materials.dataset("EN", "2k")
config = TrainConfig(
    num_layers=2,
    hidden_size=by_tier(smoke=32, cpu=64, gpu=128),
    num_attention_heads=4,
    seq_length=64,
    micro_batch_size=8,
    world_size=2,
    train_iters=by_tier(smoke=15, cpu=100, gpu=300),
    lr=5e-3,
    eval_iters=4,
    data_path=data,
    tokenizer_model=data.parent,
)
run = train(config)

print(f"predicted first loss {first_loss(2048):.2f}, measured {run.losses[0]:.2f}")
print(f"after {run.iteration} steps, on text that it has not seen: {run.val_loss:.2f}")
assert abs(run.losses[0] - first_loss(2048)) < 0.1
assert run.val_loss < run.losses[0] - 0.3

# %% [markdown]
# The loss starts where you said and falls fast, then flattens. That first drop is only the model
# finding out which tokens are common. Learning which token follows *which* takes longer: you will
# see it happen in lab 2-6.
#
# ## Your progress
#
# Each exercise that you solve is noted in your workspace. Come back to this cell at any time, or
# type `bootcamp progress`. If you make a mess of a lab, `bootcamp reset 1-4` gives you a clean copy
# and keeps your old one.

# %% tags=["nbval-ignore-output"]
so_far = progress()
print(so_far)
assert so_far.labs[0].lab == "00_start_here"

# %% [markdown]
# ## Takeaways
#
# 1. Pretraining is a pipeline from text to tokens to samples to a model, and you can check each
#    joint.
# 2. Ranks run the same program and meet in collectives. Data parallelism is one `all_reduce`.
# 3. The first loss should be close to $\ln V$. If it is far off, stop and find out why.
#
# **At work:** `bootcamp doctor` on every new machine, before you book it for a week.
# Commands are written like that in every lab; in your clone, type `./bootcamp`.
#
# **Read next:** Shoeybi et al., *Megatron-LM* (arXiv:1909.08053), section 1, and PyTorch's tutorial
# *Writing Distributed Applications*.
