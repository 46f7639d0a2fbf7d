# %% [markdown]
# # 1-5 · From JSON Lines to a memory map
#
# **How can a trainer pick any sample out of a terabyte, at once, on a machine with far less
# memory?**
#
# You will turn a folder of text into Megatron's `.bin` and `.idx`, read those files with nothing
# but `struct` and NumPy, and cut them into training samples exactly as Megatron does. **30
# minutes.**

# %%
import os
import struct
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from data_prep.convert import convert
from data_prep.indexed import Dataset
from data_prep.jsonl import read_texts
from data_prep.preprocess import preprocess
from data_prep.tokenizer import Tokenizer
from labs.course import begin, by_tier, check, materials
from labs.course.pictures import strips
from labs.parallel import launch

begin()

# %% [markdown]
# ## Text to JSON Lines
#
# Text usually arrives as a heap of files, so let us make one: a file for each State of the Union
# address. `convert` gathers it into **JSON Lines**, one object a line. A newline inside a document
# is written `\n`, so the file can be streamed, split or joined at any line.

# %%
heap = Path("dataset/EN/speeches")
heap.mkdir(parents=True, exist_ok=True)
speeches = list(read_texts(materials.corpus("EN")))
for number, speech in enumerate(speeches):
    (heap / f"{number:03}.txt").write_text(speech, encoding="utf-8")

jsonl = convert(heap, "dataset/EN/speeches.jsonl", document="file")
print(jsonl.documents, "documents. The first line begins:")
print(jsonl.path.read_text(encoding="utf-8")[:150])

# %% [markdown]
# `document="file"` matters. The model is told where each document ends, and documents are shuffled.
# Had each line been a document, it would never see one paragraph lead to the next.
#
# ## JSON Lines to tokens
#
# Tokenising during training would leave the GPUs waiting, and repeat the work in every run. So it
# is done once. `append_eod` puts `<|endoftext|>` after each document.

# %%
gpt2 = Tokenizer.load(materials.vocabulary("EN", "50k"))
done = preprocess(jsonl.path, "dataset/EN/50k/speeches", gpt2, append_eod=True)
(prefix,) = done.prefixes
idx_file, bin_file = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")

print(f"{done.documents} documents, {done.tokens:,} tokens")
for path in (jsonl.path, bin_file, idx_file):
    print(f"{path.stat().st_size:>12,} bytes  {path}")

# %% [markdown]
# The `.bin` is bare tokens, end to end, two bytes each while the vocabulary is under 65,500 and
# four above that. The small `.idx` says where each **sequence** lies in it. Here a document is one
# sequence; models such as BERT and T5 use one a sentence, hence the last array.

# %%
strips(
    {
        "header": [
            ("MMIDIDX\\0\\0\n9 bytes", 9, 0),
            ("version\nuint64", 8, 0),
            ("dtype code\nuint8", 5, 0),
            ("S: sequences\nuint64", 8, 0),
            ("D: documents + 1\nuint64", 9, 0),
        ],
        ".idx": [
            ("header", 5, 0),
            ("lengths, in tokens\nint32 × S", 10, 1),
            ("offsets, in bytes\nint64 × S", 12, 2),
            ("first sequence of each document\nint64 × D", 12, 3),
        ],
        ".bin": [("sequence 0", 13, 4), ("sequence 1", 8, 4), ("sequence 2", 14, 4), ("…", 4, 4)],
    }
)

# %% [markdown]
# ### Exercise 1: parse the header (6 min)
#
# All numbers are little-endian, with nothing between the fields. Python's
# [`struct`](https://docs.python.org/3/library/struct.html#format-characters) reads such fields.
# Mind what D counts.
#
# <details><summary>Hint</summary>For <code>struct.unpack_from(format, raw)</code>, <code>9s</code>
# is nine bytes, <code>Q</code> a uint64 and <code>B</code> a uint8. Start the format with
# <code>&lt;</code>, or struct will expect padding between them.</details>


# %%
def parse_header(raw: bytes) -> tuple[int, int, int]:
    """The bytes of an .idx -> (dtype code, number of sequences, number of documents)"""
    # BEGIN SOLUTION
    _magic, _version, code, sequences, boundaries = struct.unpack_from("<9sQBQQ", raw)
    return code, sequences, boundaries - 1
    # END SOLUTION


parse_header = check("1-5/parse-header", parse_header)

# %% [markdown]
# The header tells you the size of everything else, so you can test your reading of it:

# %%
raw = idx_file.read_bytes()
code, S, documents = parse_header(raw)
print(f"dtype code {code} (8 is uint16, 4 is int32), {S} sequences, {documents} documents")
assert len(raw) == 34 + 12 * S + 8 * (documents + 1)

lengths = np.frombuffer(raw, np.int32, count=S, offset=34)
offsets = np.frombuffer(raw, np.int64, count=S, offset=34 + 4 * S)
print("lengths:", lengths[:4], " offsets:", offsets[:4])
assert bin_file.stat().st_size == 2 * lengths.sum()

# %% [markdown]
# ## Reading without loading
#
# A **memory map** makes a file look like an array. Opening it reads nothing. When you touch an
# element, the operating system fetches the part of the file around it and keeps it in its cache,
# where every rank on the machine shares the one copy.
#
# ### Exercise 2: read a sequence (5 min)
#
# <details><summary>Hint</summary>Lengths count tokens, but offsets count bytes.
# <code>tokens.itemsize</code> is the bytes in a token.</details>


# %%
def read_sequence(
    tokens: np.ndarray, lengths: np.ndarray, offsets: np.ndarray, n: int
) -> np.ndarray:
    """Sequence number `n` of the mapped .bin file `tokens`."""
    # BEGIN SOLUTION
    start = offsets[n] // tokens.itemsize
    return tokens[start : start + lengths[n]]
    # END SOLUTION


read_sequence = check("1-5/read-sequence", read_sequence)

# %%
tokens = np.memmap(bin_file, np.uint16, mode="r")
ids = read_sequence(tokens, lengths, offsets, 100)
print(repr(gpt2.decode(ids[:16])), "...", repr(gpt2.decode(ids[-10:])))
assert gpt2.decode(ids) == speeches[100] + "<|endoftext|>"

# %% [markdown]
# ## Documents to samples
#
# Documents come in all lengths, and a batch is a rectangle. Padding would spend compute on nothing,
# so Megatron **packs**: it shuffles the documents, joins them and cuts the stream into equal
# samples, without regard to where a document ends.
#
# Each position must predict the *next* token, so a sample of `seq_length` inputs needs one token
# more. That last token is also the first of the next sample. With `seq_length` 4:

# %%
stream = "We the people (end) Four score and seven (end) I have a dream (end)".split()  # noqa: SIM905
shades = [0] * 4 + [1] * 5 + [2] * 5
blocks = [(word, 1, shade) for word, shade in zip(stream, shades, strict=True)]
strips(
    {"stream": blocks}
    | {f"sample {n}": [("", 4 * n, None), *blocks[4 * n : 4 * n + 5]] for n in range(3)}
)

# %% [markdown]
# ### Exercise 3: pack (6 min)
#
# Return every whole sample, as in the picture. What is left over at the end is dropped.
#
# <details><summary>Hint</summary>Samples start <code>seq_length</code> apart and are
# <code>seq_length + 1</code> long. N tokens hold <code>(N - 1) // seq_length</code> of
# them.</details>


# %%
def pack(stream: np.ndarray, seq_length: int) -> np.ndarray:
    """[tokens] -> [samples, seq_length + 1]"""
    # BEGIN SOLUTION
    starts = range(0, len(stream) - seq_length, seq_length)
    return np.array([stream[start : start + seq_length + 1] for start in starts])
    # END SOLUTION


pack = check("1-5/pack", pack)

# %% [markdown]
# Now ask Megatron. Its `GPTDataset` never builds the stream. It keeps three small indices: the
# order of the documents, where each sample starts, and the order of the samples. If you have
# understood it, your `pack` gives the same samples from the same orders.


# %%
def megatron_datasets(prefixes: list[Path], weights: list[float] | None, sizes: list) -> list:
    """Megatron's training, validation and test sets. It runs inside a rank."""
    from tempfile import TemporaryDirectory
    from types import SimpleNamespace

    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder as Builder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    with TemporaryDirectory() as indices:
        config = GPTDatasetConfig(
            blend=([str(prefix) for prefix in prefixes], weights),
            split="90,8,2",
            sequence_length=128,
            random_seed=1234,
            path_to_cache=indices,
            tokenizer=SimpleNamespace(vocab_size=50_257, eod=50_256, unique_identifiers="gpt2"),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        return Builder(GPTDataset, sizes, lambda: True, config).build()


def look_inside() -> tuple:
    splits = megatron_datasets([prefix], None, [None, None, None])  # None: one pass over the data
    for name, split in zip(("training", "validation", "test"), splits, strict=True):
        print(
            f"{name:10} documents {split.indices[0]:>3} to {split.indices[-1]}: "
            f"{len(split):>6,} samples"
        )
    return splits[0].document_index, splits[0].shuffle_index, splits[0][0]


[(document_order, sample_order, first)] = launch(look_inside, 1)
joined = np.concatenate([read_sequence(tokens, lengths, offsets, n) for n in document_order])
samples = pack(joined, 128)[sample_order]
assert samples[0, :-1].tolist() == first["tokens"].tolist()
assert samples[0, 1:].tolist() == first["labels"].tolist()
print(f"You packed {len(samples):,} training samples too, and your first is Megatron's.")

# %% [markdown]
# Look at the document numbers. `--split 90,8,2` takes **consecutive ranges, before any shuffling**.
# If a file is sorted by year or by source, the validation set is the last years or the last source.
# The course's corpora are shuffled as they are fetched, for that reason.
#
# ## Blends
#
# `--data-path 0.75 english 0.25 swedish` mixes datasets by weight, whatever their sizes. Predict:
# are the sources of the samples drawn at random?

# %%
swedish = materials.dataset("SV", "50k")  # a blend needs one vocabulary for all its parts


def sources() -> list[int]:
    blend = megatron_datasets([prefix, swedish], [0.75, 0.25], [1000, 8, 8])[0]
    return blend.dataset_index.tolist()


[drawn] = launch(sources, 1)
print(" ".join(("en", "SV")[source] for source in drawn[:24]))
print(f"{drawn.count(0)} English and {drawn.count(1)} Swedish samples")
print(f"from {len(tokens):,} and {len(Dataset(swedish).tokens):,} tokens")

# %% [markdown]
# They are not. Megatron always takes from the source that is furthest behind its share, so even a
# single batch has the right mix. A small dataset with a large weight is repeated, silently.
#
# ## Stretch: time it fairly
#
# It is easy to "prove" that a memory map is thousands of times faster than loading a file: time
# the opening, which reads nothing. A fair race makes both sides deliver the same bytes.
#
# ### Exercise 4: really read the samples (4 min)
#
# Return the sum of all the tokens in the samples that begin at `starts`. Nothing can compute that
# without reading them.
#
# <details><summary>Hint</summary>A slice of a memory map is still only a promise.
# <code>int(slice.sum())</code> keeps it.</details>


# %%
def read_samples(tokens: np.ndarray, starts: np.ndarray, length: int) -> int:
    # BEGIN SOLUTION
    return sum(int(tokens[start : start + length].sum()) for start in starts)
    # END SOLUTION


read_samples = check("1-5/read-samples", read_samples)

# %% [markdown]
# We race on a larger file, for one batch of 8 samples. *Cold* means that the operating system has
# been asked to drop the file from its cache first.

# %% tags=["nbval-ignore-output"]
big = Path("dataset/EN/race.bin")
np.tile(tokens, by_tier(smoke=2, cpu=100, gpu=200)).tofile(big)
starts = np.random.default_rng(0).integers(big.stat().st_size // 2 - 1024, size=8)
openers = {
    "load it all": np.fromfile,
    "memory map": lambda path, dtype: np.memmap(path, dtype, "r"),
}

milliseconds, sums = {}, set()
for name, opener in openers.items():
    with big.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for state in ("cold", "warm"):
        began = time.perf_counter()
        sums.add(read_samples(opener(big, np.uint16), starts, 1024))
        milliseconds[f"{name}, {state}"] = 1000 * (time.perf_counter() - began)
assert len(sums) == 1, "every contestant must have read the same tokens"

_, axes = plt.subplots(figsize=(6.5, 2.2))
axes.bar_label(axes.barh(list(milliseconds), list(milliseconds.values())), fmt="%.1f", padding=3)
axes.set(xlabel=f"milliseconds to the first batch of a {big.stat().st_size / 1e6:.0f} MB file")
axes.invert_yaxis()
big.unlink()

# %% [markdown]
# Loading costs in proportion to the file; mapping, to what you touch. A map does not make the disk
# faster, as the gap between cold and warm shows. It lets you start at once, on a file of any size.
#
# ## Takeaways
#
# 1. The `.bin` is bare tokens and the `.idx` is three arrays. You can debug them with NumPy.
# 2. Samples are packed across documents and overlap by one token, so nothing is padded.
# 3. Splits are consecutive ranges and blends follow their weights. Shuffle the file first.
#
# **At work:**
# ```
# bootcamp preprocess --input my.jsonl --output-prefix my --tokenizer-model vocab/ --append-eod
# bootcamp inspect my_text_document --tokenizer-model vocab/ --document 0
# ```
#
# **Read next:** `megatron/core/datasets/readme.md` in the Megatron-LM repository.
