"""Megatron's datasets and blends, and the part of each global batch that this rank reads."""

import hashlib
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.t5_dataset import (
    T5MaskedWordPieceDataset,
    T5MaskedWordPieceDatasetConfig,
)
from torch import Tensor

from labs.model.layers import context_positions
from labs.parallel.rank import rank_device
from labs.system.paths import cache
from labs.train.job import Job
from labs.train.spans import SPECIAL, most_masked, sentinels
from labs.train.splits import NAMES, Split

type MicroBatch = dict[str, Tensor]

# Our names for what a sample holds, and Megatron's.
_FIELDS = {
    "gpt": {name: name for name in ("tokens", "labels", "loss_mask", "position_ids")},
    "t5": {
        "tokens": "text_enc",
        "encoder_mask": "enc_mask",
        "decoder_tokens": "text_dec",
        "labels": "labels",
        "loss_mask": "loss_mask",
    },
}


@dataclass
class _OneSplit:
    """Megatron builds all three splits at once, and hangs on one that has no tokens."""

    only: tuple[int, tuple[float, float]] = (0, (0.0, 1.0))

    @property
    def split_matrix(self) -> list[tuple[float, float] | None]:
        return [self.only[1] if index == self.only[0] else None for index in range(3)]


@dataclass
class _GptSplit(_OneSplit, GPTDatasetConfig):
    pass


@dataclass
class _T5Split(_OneSplit, T5MaskedWordPieceDatasetConfig):
    pass


def build_dataset(job: Job, split: Split, samples: int | None) -> Any:
    """At least `samples` samples, repeating the data if need be; or, with None, one pass."""
    config, index = job.config, NAMES.index(split.name)
    weights = None
    repeats = samples is not None or config.model_type == "t5"
    if repeats and len(split.prefixes) > 1:  # unweighted, a blend would not repeat
        weights = [float(weight) for weight in split.weights or split.tokens]
    # Megatron's own cache ignores content, so data rewritten under one name would keep old indices.
    identity = (
        split.fingerprint,
        split.name,
        split.prefixes,
        samples,
        config.seq_length,
        config.seed,
        *([config.mask_prob, config.short_seq_prob] if config.model_type == "t5" else []),
    )
    folder = _cache_root(job, split) / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    common = {
        # Only a validation split may end in a partial sample, so test data is built as one.
        "only": (min(index, 1), split.span),
        "random_seed": config.seed,
        "sequence_length": config.seq_length,
        "blend": ([str(prefix) for prefix in split.prefixes], weights),
        "split": "1,1,1",
        "path_to_cache": str(folder),
    }
    if config.model_type == "t5":  # it makes whole passes, so asking for one sample gives one pass
        kind, dataset_config = T5MaskedWordPieceDataset, _t5_config(job, common)
        samples = samples or (max(1, sum(split.tokens) // config.seq_length) if weights else 1)
    else:
        kind, dataset_config = GPTDataset, _gpt_config(job, common)
    builder = BlendedMegatronDatasetBuilder(kind, [samples] * 3, lambda: True, dataset_config)
    with ExitStack() as stack:
        if dist.get_rank() == 0:  # it writes the indices, and the others then read them
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
            if not (folder / "complete").exists():
                shutil.rmtree(folder, ignore_errors=True)
        dataset = builder.build()[min(index, 1)]
        if dist.get_rank() == 0:
            (folder / "complete").touch()
    return dataset


def _gpt_config(job: Job, common: dict[str, Any]) -> Any:
    return _GptSplit(
        **common,
        tokenizer=SimpleNamespace(
            vocab_size=job.tokenizer.vocab_size,
            eod=job.tokenizer.eod,
            unique_identifiers=job.tokenizer.fingerprint,
        ),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=job.config.eod_mask_loss,
        create_attention_mask=False,
        drop_last_partial_validation_sequence=False,
    )


def _t5_config(job: Job, common: dict[str, Any]) -> Any:
    """With the settings of pretrain_t5.py."""
    config, vocab = job.config, job.tokenizer.vocab
    return _T5Split(
        **common,
        tokenizer=SimpleNamespace(
            **{role: vocab[token] for role, token in SPECIAL.items()},
            vocab_size=job.tokenizer.vocab_size,
            inv_vocab={number: token for token, number in vocab.items()},
            additional_special_tokens_ids=sentinels(job.tokenizer),
            unique_identifiers=job.tokenizer.fingerprint,
        ),
        # Room for any draw of spans, on which Megatron would stop the run. It is cut off later.
        sequence_length_decoder=max(config.target_length, 2 * most_masked(config) + 2),
        masking_probability=config.mask_prob,
        short_sequence_probability=config.short_seq_prob,
        masking_max_ngram=10,
        masking_do_full_word=True,
        masking_do_permutation=False,
        masking_use_longer_ngrams=False,
        masking_use_geometric_distribution=True,
    )


def _cache_root(job: Job, split: Split) -> Path:
    if job.config.data_cache_path:
        return Path(job.config.data_cache_path).expanduser()
    beside = split.prefixes[0].parent
    return beside / ".sample-indices" if os.access(beside, os.W_OK) else cache() / "sample-indices"


def micro_batches(dataset: Any, first: int, stop: int, size: int, job: Job) -> list[MicroBatch]:
    """This rank's share of the global batch of `size` samples that starts at `first`.

    Samples from `stop` on are stand-ins without loss, so that every rank does the same work.
    """
    config = job.config
    positions = context_positions(
        config.seq_length, parallel_state.get_context_parallel_rank(), config.cp
    )
    start = first + parallel_state.get_data_parallel_rank() * config.micro_batch_size
    batches = []
    for at in range(start, first + size, config.micro_batch_size * config.dp):
        indices = range(at, at + config.micro_batch_size)
        samples = [dataset[index if index < stop else 0] for index in indices]
        batch = {
            ours: torch.stack([torch.as_tensor(sample[theirs]) for sample in samples])
            for ours, theirs in _FIELDS[config.model_type].items()
        }
        if config.model_type == "t5":  # its padding has the label -1
            for name in ("decoder_tokens", "labels", "loss_mask"):
                batch[name] = batch[name][:, : config.target_length].clamp(min=0)
        batch["loss_mask"][max(0, stop - at) :] = 0
        if config.cp > 1:
            batch = {name: tensor[:, positions] for name, tensor in batch.items()}
        batches.append({name: _to_device(tensor) for name, tensor in batch.items()})
    return batches


def _to_device(tensor: Tensor) -> Tensor:
    """From pinned memory the copy is queued. Otherwise it would wait for the GPU to finish."""
    if rank_device().type == "cpu":
        return tensor
    return tensor.pin_memory().to(rank_device(), non_blocking=True)
