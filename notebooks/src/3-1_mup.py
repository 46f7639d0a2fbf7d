# %% [markdown]
# # 3-1 · muP
#
# **You can afford to train the large model once. What learning rate do you give it?**
#
# You will see why the best rate shifts when a model gets wider, change three scalings so that it
# stays put, and test that with a sweep. **40 minutes.**

# %%
import math
from pathlib import Path

from labs.course import begin, by_tier, check, materials
from labs.train import TrainConfig, coordinate_check, prepare_text, sweep
from labs.train.sweep_plots import plot_coordinates, plot_sweep
from labs.train.sweeps import Point, read_sweep
from labs.train.widths import parametrised

begin()

# %% [markdown]
# ## Why width matters
#
# A layer's output is a sum over its $n$ inputs. At the start the weights are random, the terms
# cancel, and the sum grows as $\sqrt{n}$. An update is not random: it is made to push all terms the
# same way, and Adam moves every weight by about the learning rate $\eta$. So a step changes the
# output by about $\eta n$. Make the model 8 times wider and the same rate hits 8 times harder.
#
# The **maximal update parametrisation**, muP, cancels that. Take a model $m$ times as wide as a
# *base* model, and ask that everything keeps the size that it has there.
#
# ### Exercise 1: the three factors (7 min)
#
# Return what to multiply by: a hidden matrix's initial standard deviation, its learning rate, and
# the logits. The output layer keeps the base rate, so its factor has to do the same job.
#
# <details><summary>Hint</summary>Random sums grow by √m, and aligned ones by m.</details>


# %%
def factors(width: int, base_width: int) -> dict[str, float]:
    """-> {"init_std": ..., "lr": ..., "logits": ...}"""
    # BEGIN SOLUTION
    m = width / base_width
    return {"init_std": 1 / math.sqrt(m), "lr": 1 / m, "logits": 1 / m}
    # END SOLUTION


factors = check("3-1/factors", factors)

# %% [markdown]
# Embeddings, norms and biases sum over nothing, and stay as they are. megatron-core applies all of
# this under `use_mup`.
#
# ## The coordinate check
#
# A wrong muP trains well enough to fool you, so test it: take three steps at each width, and
# measure how far the residual stream has moved. Predict both panels.

# %% tags=["nbval-ignore-output"]
# A token a byte, so that the blocks do the work.
data = prepare_text([materials.corpus("EN")], vocab_size=257)
config = TrainConfig.of(
    "mup-5m",  # Llama's block; the rate warms up, then falls along a cosine to 10%
    num_layers=2,
    hidden_size=32,
    num_attention_heads=2,
    mup_base_hidden_size=32,
    mup_base_head_dim=16,
    seq_length=32,
    micro_batch_size=16,
    train_iters=by_tier(smoke=4, cpu=40, gpu=49),
    lr=1e-3,
    init_method_std=0.06,
    eval_iters=10,
    **data,
)
widths = by_tier(smoke=[32, 256], cpu=[32, 64, 128, 256], gpu=[32, 64, 128, 256, 512, 1024])
checks = {mup: coordinate_check(parametrised(config, mup), widths) for mup in (False, True)}

spread = {}
for mup, moved in checks.items():
    last = [sizes[-1] for sizes in moved.values()]
    spread[mup] = max(last) / min(last)
print(f"largest over smallest: {spread[False]:.1f} without muP, {spread[True]:.2f} with it")
assert spread[True] < 1.5 and spread[False] > 5
plot_coordinates(checks)

# %% [markdown]
# Flat lines mean that a step does the same to every width. That is the property; the rate that
# carries over is its consequence.
#
# ## A sweep
#
# `sweep` trains a grid of short runs. It writes each result to a file as it comes, so you can
# interrupt this cell and run it again, or add rates.

# %% tags=["nbval-ignore-output"]
rates = by_tier(smoke=[0.01], cpu=[0.002, 0.008, 0.032], gpu=[0.001 * 2**n for n in range(8)])
output = Path(f"sweeps/mup-{config.train_iters}-steps.json")
points = sweep(config, output, rates, widths=[32, 128], mup=[False, True])
assert len(points) == 4 * len(rates)
plot_sweep(points)

# %% [markdown]
# ### Exercise 2: the best rate (6 min)
#
# A point has `.mup`, `.width`, `.lr` and `.val_loss`, which is `None` if the run *diverged*: its
# loss blew up. For one parametrisation, return the best rate at each width.
#
# <details><summary>Hint</summary>Filter first. Then <code>min(..., key=...)</code> for each
# width.</details>


# %%
def best_rates(points: list[Point], mup: bool) -> dict[int, float]:
    # BEGIN SOLUTION
    finished = [point for point in points if point.mup == mup and point.val_loss is not None]
    return {
        width: min((p for p in finished if p.width == width), key=lambda p: p.val_loss).lr
        for width in sorted({point.width for point in finished})
    }
    # END SOLUTION


best_rates = check("3-1/best-rates", best_rates)

# %% [markdown]
# Three rates and a few dozen steps are too coarse to decide anything. This sweep of the same model
# has 400 steps a run, and rates a factor of 2 apart. It was recorded on one core of an AMD EPYC
# with:
# ```
# bootcamp sweep --model mup-5m --num-layers 2 --hidden-size 32 --num-attention-heads 2 \
#     --mup-base-hidden-size 32 --mup-base-head-dim 16 --seq-length 32 --micro-batch-size 16 \
#     --init-method-std 0.06 --train-iters 400 --eval-iters 20 --text sotu.v2.jsonl \
#     --vocab-size 257 --parametrisation both --widths 32 256 \
#     --lrs 0.0005 0.001 0.002 0.004 0.008 0.016 0.032
# ```

# %%
recorded = read_sweep(materials.RECORDED_SWEEP)
loss = {(point.mup, point.width, point.lr): point.val_loss for point in recorded}
drift, carried = {}, {}
for name, mup in [("standard", False), ("muP", True)]:
    best = best_rates(recorded, mup)
    drift[mup] = max(best.values()) / min(best.values())
    carried[mup] = loss[mup, 256, best[32]]
    print(f"{name:9} best rates {best}; wide, at the narrow one's rate: loss {carried[mup]:.2f}")
assert drift[True] <= 2 < drift[False]
assert carried[True] < loss[True, 32, best[32]] < carried[False]
plot_sweep(recorded)

# %% [markdown]
# On the left, the narrow model's best rate makes the wide model *worse* than the narrow one. On the
# right the curves have the same shape and the wide one is lower throughout, so you can tune the
# narrow model and keep the answer. Each point is one seed: a best rate is good to a factor of 2.
#
# muP promises that the rate carries over, not that the recipe is the best: the wide standard model,
# at a rate that only a sweep of the wide model could find, does a little better still. So sweep the
# initial scale too, with `init_stds`.
#
# What transfers is *width*: after a change of depth, batch size or length, sweep again.
#
# ## Takeaways
#
# 1. With Adam, a step's effect grows with the width. muP divides it out.
# 2. Run the coordinate check before you trust an implementation. It takes seconds.
# 3. Sweep narrow, train wide, and keep everything else the same.
#
# **At work:** the presets `mup-5m` to `mup-3.5b` differ only in width.
# ```
# bootcamp sweep data.toml --model mup-28m --lrs 0.002 0.004 0.008 0.016
# bootcamp train data.toml --model mup-3.5b --lr THE_BEST
# ```
#
# **Read next:** Yang et al., *Tensor Programs V: Tuning Large Neural Networks via Zero-Shot
# Hyperparameter Transfer* (arXiv:2203.03466).
