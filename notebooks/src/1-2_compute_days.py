# %% [markdown]
# # 1-2 · Compute days
#
# **You have 1,024 GPUs. How long until you have GPT-3?**
#
# You will count a model's parameters and FLOPs, turn them into days, find out what fills a GPU's
# memory, and write a request for compute that you can defend. **35 minutes.**

# %%
import matplotlib.pyplot as plt

from labs.course import begin, check
from labs.course.pictures import strips
from labs.estimate import estimate
from labs.estimate.counts import parameters as exact_parameters
from labs.estimate.plots import plot_days, plot_memory
from labs.estimate.published import published_runs

begin()

# %% [markdown]
# ## Parameters
#
# A GPT-2 block of width $h$ has four matrices, drawn here to scale. Each has a bias with a value
# for each output, and the block has two LayerNorms with a scale and a shift of $h$ each.

# %%
strips(
    {
        "attention": [("query, key, value: h × 3h", 3, 0), ("out: h × h", 1, 0)],
        "MLP": [("up: h × 4h", 4, 1), ("down: 4h × h", 4, 1)],
    }
)

# %% [markdown]
# ### Exercise 1: count them (6 min)
#
# Outside the $L$ blocks there is a row of $h$ for each of the $V$ tokens and for each of the $s$
# positions, and one last LayerNorm. The output layer reuses the token table.
#
# <details><summary>Hint</summary>The matrices of a block come to 12h². Its biases add
# 3h + h + 4h + h, and its norms 4h.</details>


# %%
def count_parameters(layers: int, h: int, vocab: int, positions: int) -> int:
    # BEGIN SOLUTION
    return layers * (12 * h**2 + 13 * h) + (vocab + positions) * h + 2 * h
    # END SOLUTION


count_parameters = check("1-2/count-parameters", count_parameters)

# %%
for name, layers, h, positions in [("gpt2-small", 12, 768, 1024), ("gpt3-175b", 96, 12_288, 2048)]:
    count = count_parameters(layers, h, 50_257, positions)
    assert count == estimate(name).parameters
    print(f"{name:11}{count:16,} parameters, of which 12Lh² is {12 * layers * h**2 / count:.1%}")

# %% [markdown]
# ## FLOPs
#
# In the forward pass each weight meets each token once, in a multiplication and an addition:
# **2** floating-point operations. The backward pass makes two such products, one for the gradient
# of the input and one for that of the weight: **4** more. So $P$ parameters and $T$ tokens cost
# $6PT$. These are the **model FLOPs**.
#
# A run that is short of memory throws its activations away and **recomputes** the forward pass
# when it needs them. The GPU then does $8PT$ **hardware FLOPs**, and the model learns no more.
#
# ### Exercise 2: days (5 min)
#
# `tflops` is what one GPU was measured to do, in 10¹² hardware FLOPs a second.
#
# <details><summary>Hint</summary>All FLOPs, over the FLOPs a second of all GPUs, over
# 86,400.</details>


# %%
def days(parameters: float, tokens: float, gpus: int, tflops: float, recompute: bool) -> float:
    # BEGIN SOLUTION
    return (8 if recompute else 6) * parameters * tokens / (gpus * tflops * 1e12) / 86_400
    # END SOLUTION


days = check("1-2/days", days)

# %% [markdown]
# Narayanan et al. measured 140 and 163 TFLOP/s on A100s in 2021, with recomputation:

# %%
print(f"175B on 300B tokens, 1,024 GPUs: {days(175e9, 300e9, 1024, 140, True):.1f} days")
print(f"1T on 450B tokens, 3,072 GPUs:   {days(1e12, 450e9, 3072, 163, True):.1f} days")

# %% [markdown]
# Newer papers give **MFU**, model FLOPs utilisation, instead: *model* FLOPs a second, as a share of
# the GPU's peak.
#
# ### Exercise 3: days from MFU (4 min)
#
# Think before you type: does `recompute` change the answer?
#
# <details><summary>Hint</summary>Recomputation is not in MFU's count. It has already made the MFU
# lower.</details>


# %%
def days_from_mfu(
    parameters: float, tokens: float, gpus: int, peak_tflops: float, mfu: float, recompute: bool
) -> float:
    # BEGIN SOLUTION
    return days(parameters, tokens, gpus, peak_tflops * mfu, recompute=False)
    # END SOLUTION


days_from_mfu = check("1-2/days-from-mfu", days_from_mfu)

# %%
mfu = 140 * 6 / 8 / 312  # the same run of 2021; an A100 peaks at 312 TFLOP/s
right = days_from_mfu(175e9, 300e9, 1024, 312, mfu, True)
wrong = days(175e9, 300e9, 1024, 312 * mfu, True)
print(
    f"MFU {mfu:.0%}: {right:.1f} days. With the 8 it would be {wrong:.1f}, "
    f"{wrong / right - 1:.0%} too many."
)

# %% [markdown]
# ## Memory
#
# Days mean nothing if the model does not fit. In **mixed precision** the passes use 16-bit numbers,
# and Adam updates a 32-bit *master* copy. The **distributed optimizer** gives each data-parallel
# rank only a share of Adam's part. Each parameter costs:
#
# | what | bytes | with the distributed optimizer |
# |---|---|---|
# | the weight, in 16 bits | 2 | on every data-parallel rank |
# | its gradient, in fp32 | 4 | on every data-parallel rank |
# | an fp32 master copy, and Adam's two averages | 12 | divided among them |
#
# ### Exercise 4: a rank's state (5 min)
#
# `shards` ranks each hold a part of the model (lab 1-3 shows how), and there are `copies` of that
# group. Return GiB, which are 2³⁰ bytes.
#
# <details><summary>Hint</summary>All 18 bytes are divided by <code>shards</code>. Only 12 of them
# are ever divided by <code>copies</code>.</details>


# %%
def state_gib(parameters: float, shards: int, copies: int, distributed_optimizer: bool) -> float:
    # BEGIN SOLUTION
    bytes_each = 6 + 12 / (copies if distributed_optimizer else 1)
    return parameters / shards * bytes_each / 2**30
    # END SOLUTION


state_gib = check("1-2/state-gib", state_gib)

# %% [markdown]
# On top of that come the **activations**, which the forward pass keeps for the backward pass. They
# grow with the length of a sample, and with the **micro-batch**: the samples that a GPU works on at
# once. Here is Llama 2 7B on eight A100s. Each bar adds one remedy to those above it; predict which
# part each one shrinks.

# %%
remedies = {
    "as it is": {},
    "+ distributed optimizer": {"use_distributed_optimizer": True},
    "+ recomputation": {"recompute_granularity": "full"},
    "+ 2 shards": {"tensor_model_parallel_size": 2},
}
settings, estimates = {"gpus": 8, "gpu": "A100", "tensor_model_parallel_size": 1}, {}
for name, remedy in remedies.items():
    settings |= remedy
    estimates[name] = estimate("llama2-7b", **settings)

last = estimates["+ 2 shards"]
theirs = sum(last.memory[part] for part in ("weights", "gradients", "optimizer"))
print(
    f"state of the last bar: yours {state_gib(last.parameters, 2, 4, True):.1f} GiB, the "
    f"estimator's {theirs:.1f}"
)
plot_memory(estimates)

# %% [markdown]
# ## When nobody has measured it
#
# Before you have the machines you have no TFLOP/s to put in. `estimate` then models a step: its
# matrix multiplications, its trips to memory, its messages and its waiting. A model is worth what
# it has predicted, so here it is against published runs.

# %%
runs = published_runs()
for source in dict.fromkeys(run.source for run in runs):
    chosen = [run for run in runs if run.source == source]
    sizes = [exact_parameters(run.setup, run.setup.vocab_size) / 1e9 for run in chosen]
    errors = [100 * (run.predicted_seconds / run.seconds - 1) for run in chosen]
    mean, worst = sum(map(abs, errors)) / len(errors), max(errors, key=abs)
    print(f"{source}: {len(chosen)} runs, off by {mean:.1f}% on average, {worst:+.0f}% at worst")
    plt.semilogx(sizes, errors, "o", label=source)
plt.axhline(0, color="0.6", linewidth=1, zorder=0)
plt.gca().set(xlabel="billions of parameters", ylabel="error in seconds a step, %")
_ = plt.legend()

# %% [markdown]
# Below the line, the real run was slower than predicted. The averages hide a pattern: for small
# models on H100s the estimate is too hopeful. Keep that in mind for the next one.
#
# ## A request
#
# For a fixed amount of compute, the best loss comes at about **20 tokens a parameter**. A model
# that will be used a lot is trained far beyond that, since a smaller one is cheaper to run. Say
# that you want a Swedish Llama of 8B parameters at 20, on 64 H100s at 2.50 a GPU hour:

# %%
print(estimate("llama3-8b", gpus=64, gpu="H100", price=2.5))

# %% [markdown]
# The FLOPs exceed $6PT$ because attention's scores are counted too. In the layout, TP is the number
# of shards and DP that of copies; lab 1-3 explains both.
#
# Ask for more than that. First correct it by the error of the published run that is most like
# yours. And steps are not all there is: failures, restarts, evaluations and trial runs easily add
# a third. Would more GPUs help? The batch stays the same, so each GPU gets less to do between two
# exchanges of gradients:

# %%
plot_days(
    "llama3-8b", 160 * 10**9, [8, 32, 128, 512, 2048], ["A100", "H100"], global_batch_size=512
)

# %% [markdown]
# ## Takeaways
#
# 1. $P \approx 12Lh^2$, and training costs $6PT$. The 8 belongs only with a hardware figure from a
#    run that recomputes.
# 2. A parameter takes 18 bytes before the first activation is stored.
# 3. Say in a request which throughput you assumed, and where it came from.
#
# **At work:**
# ```
# bootcamp estimate --parameters 175B --tokens 300B --gpus 1024 --tflops 140 \
#     --recompute-granularity full
# bootcamp estimate --model llama3-8b --gpus 64 --gpu H100 --price 2.5
# ```
#
# **Read next:** Narayanan et al., *Efficient Large-Scale Language Model Training on GPU Clusters*
# (arXiv:2104.04473), section 5.1.
