"""Finding near-duplicates: MinHash proposes, and the exact Jaccard similarity decides.

It works in two steps with files between them, so that shards can be sketched on many machines:
`write_sketch` for each shard, then `find_duplicates` over all of the sketches.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np

from data_prep.atomic import atomic_files
from data_prep.errors import BootcampError
from data_prep.pool import ordered_map
from data_prep.shingles import Hashes, jaccard, shingles, whole

PERMUTATIONS = 192
MIN_THRESHOLD = 0.3

# Pages made from one template share buckets by the thousand without being duplicates. Bounding
# what a bucket remembers and what a document is compared with keeps the time linear. A true
# pair still meets in the bands that hold its own words, where buckets are small.
_BUCKET_SIZE = 4
_COMPARISONS = 6
_SUFFIXES = (".shingles", ".sizes", ".bands")


@dataclass(frozen=True)
class Similarity:
    """When two documents count as the same. With no threshold, only when their texts are equal."""

    threshold: float | None = 0.8

    def __post_init__(self) -> None:
        if self.threshold is not None and not MIN_THRESHOLD <= self.threshold <= 1:
            raise BootcampError(
                f"--threshold {self.threshold} is out of range. It is a Jaccard similarity: "
                f"use {MIN_THRESHOLD} to 1, such as 0.8."
            )

    @property
    def bands_and_rows(self) -> tuple[int, int]:
        return (1, 1) if self.threshold is None else _banding(self.threshold)


@cache
def _banding(threshold: float) -> tuple[int, int]:
    """The longest bands that still propose 99.9% of the pairs right at the threshold."""
    options = [(min(64, PERMUTATIONS // rows), rows) for rows in range(1, 33)]
    return [(b, rows) for b, rows in options if (1 - threshold**rows) ** b < 1e-3][-1]


@cache
def _multipliers(count: int) -> np.ndarray:
    """Odd, so each permutes the 32-bit numbers. RandomState's stream is fixed for all time."""
    return np.random.RandomState(0).randint(2**32, size=(count, 1), dtype=np.uint32) | np.uint32(1)


def signature(hashes: Hashes, length: int) -> np.ndarray:
    """The smallest shingle under each of `length` permutations."""
    values, multipliers = hashes.astype(np.uint32), _multipliers(length)
    starts = range(0, len(values), 2048)  # in stretches that stay in the cache
    minima = [(multipliers * values[at : at + 2048]).min(axis=1) for at in starts]
    return minima[0] if len(minima) == 1 else np.min(minima, axis=0)


def _band_keys(hashes: Hashes, bands: int, rows: int) -> Hashes:
    if bands * rows == 1:
        return hashes[:1]
    weights = _multipliers(2 * rows).reshape(-1).view(np.uint64)
    by_band = signature(hashes, bands * rows).reshape(bands, rows)
    return (by_band * weights).sum(axis=1, dtype=np.uint64)


def write_sketch(texts: Iterable[str], stem: Path, similarity: Similarity, workers: int = 1) -> int:
    """Returns the number of documents. The files take about 8 bytes a word."""
    documents = 0
    with atomic_files(*(stem.with_suffix(suffix) for suffix in _SUFFIXES)) as files:
        for parts in ordered_map(partial(_sketch, similarity), batched(texts, 256), workers):
            for file, part in zip(files, parts, strict=True):
                file.write(part)
            documents += len(parts[1]) // 8
    return documents


def _sketch(similarity: Similarity, texts: Sequence[str]) -> tuple[bytes, bytes, bytes]:
    """What a batch adds to each of the three files."""
    bands, rows = similarity.bands_and_rows
    sets = list(map(whole if similarity.threshold is None else shingles, texts))
    sizes = np.array(list(map(len, sets)), np.int64)
    keys = np.concatenate([_band_keys(hashes, bands, rows) for hashes in sets])
    return np.concatenate(sets).tobytes(), sizes.tobytes(), keys.tobytes()


class _Sketch:
    def __init__(self, stem: Path, bands: int) -> None:
        self._stem = stem
        self.ends = np.fromfile(stem.with_suffix(".sizes"), np.int64).cumsum()
        self._bands = bands

    # Files are opened as they are needed, since there may be more shards than file descriptors.

    def keys(self) -> np.ndarray:
        if not len(self.ends):
            return np.zeros((0, self._bands), np.uint64)
        return np.asarray(np.memmap(self._stem.with_suffix(".bands"), np.uint64, "r")).reshape(
            -1, self._bands
        )

    def shingles(self, number: int) -> Hashes:
        start = int(self.ends[number - 1]) if number else 0
        with self._stem.with_suffix(".shingles").open("rb", buffering=0) as file:
            file.seek(8 * start)
            return np.frombuffer(file.read(8 * (int(self.ends[number]) - start)), np.uint64)


def find_duplicates(
    stems: Sequence[Path], similarity: Similarity
) -> Iterator[tuple[int, int, float]]:
    """(a document, the earlier one that it repeats, their similarity), numbered across sketches.

    A document is compared with earlier ones that were *kept*. So whatever is removed has a twin
    in the output, and a chain of small edits cannot join two unlike texts.
    """
    bands = similarity.bands_and_rows[0]
    sketches = [_Sketch(stem, bands) for stem in stems]
    starts = np.cumsum([0, *(len(sketch.ends) for sketch in sketches)])
    crowded = np.empty((starts[-1], bands), bool)
    for band in range(bands):
        column = np.concatenate([sketch.keys()[:, band].copy() for sketch in sketches])
        _, bucket, sizes = np.unique(column, return_inverse=True, return_counts=True)
        crowded[:, band] = sizes[bucket] > 1

    buckets: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for shard, sketch in enumerate(sketches):
        keys, shared = sketch.keys(), crowded[starts[shard] : starts[shard + 1]]
        for number in np.flatnonzero(shared.any(axis=1)).tolist():
            own = np.flatnonzero(shared[number])
            mine = [
                buckets[name] for name in zip(own.tolist(), keys[number, own].tolist(), strict=True)
            ]
            votes: Counter[tuple[int, int]] = Counter()
            for members in mine:  # meeting in a bucket that is not yet full says more
                votes.update(members if len(members) == _BUCKET_SIZE else members * bands)
            hashes = sketch.shingles(number) if votes else None
            for (other_shard, other), _ in votes.most_common(_COMPARISONS):
                assert hashes is not None
                score = jaccard(hashes, sketches[other_shard].shingles(other))
                if score >= (similarity.threshold or 1):
                    yield int(starts[shard]) + number, int(starts[other_shard]) + other, score
                    break
            else:
                for members in mine:
                    if len(members) < _BUCKET_SIZE:
                        members.append((shard, number))
