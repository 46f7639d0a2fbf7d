"""A text as the set of its word n-grams, each hashed to 64 bits."""

import hashlib
import string
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

type Hashes = NDArray[np.uint64]

_ASCII_MARKS = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_OTHER_MARKS = "“”„‘’«»–—…\xa0"
_ODD = np.uint64(0x9E3779B97F4A7C15)


def shingles(text: str, n: int = 5) -> Hashes:
    """Sorted and distinct. Case and punctuation do not count. A shorter text is one n-gram."""
    lowered = text.lower()
    for mark in _OTHER_MARKS:
        if mark in lowered:
            lowered = lowered.replace(mark, " ")
    words = lowered.encode().translate(_ASCII_MARKS).split()
    if not words:
        return whole(text)
    codes = np.fromiter(map(crc32, words), np.uint64, len(words))
    count = max(1, len(words) - n + 1)
    hashes = np.zeros(count, np.uint64)
    for shift in range(min(n, len(words))):
        hashes += codes[shift : shift + count]
        hashes *= _ODD
        hashes ^= hashes >> np.uint64(29)
    hashes.sort()
    return hashes[np.concatenate(([True], hashes[1:] != hashes[:-1]))]


def whole(text: str) -> Hashes:
    """The text as one shingle, which only the very same text shares."""
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), np.uint64)


def jaccard(a: Hashes, b: Hashes) -> float:
    both = np.concatenate((a, b))
    both.sort(kind="stable")  # two sorted runs: this is a merge
    shared = np.count_nonzero(both[1:] == both[:-1])
    return float(shared / (len(both) - shared))
