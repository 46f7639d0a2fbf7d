"""Joining datasets. The result equals converting their texts one after the other."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.errors import BootcampError
from data_prep.indexed import Dataset, write_dataset
from data_prep.inputs import Inputs, PathLike

_CHUNK = 2**24


@dataclass(frozen=True)
class Merged:
    prefix: Path
    documents: int
    sequences: int
    tokens: int


def merge(inputs: Inputs, output_prefix: PathLike) -> Merged:
    """`inputs` are prefixes, in order. A folder stands for its datasets, sorted by name."""
    prefix, names = Path(output_prefix).expanduser(), []
    for name in map(Path, [inputs] if isinstance(inputs, str | Path) else inputs):  # type: ignore[arg-type]
        inside = [index.with_suffix("") for index in sorted(name.glob("*.idx"))]
        # An earlier result in the folder must not be merged into the next one.
        names += [each for each in inside if each.resolve() != prefix.resolve()] or [name]
    kinds: dict[np.dtype, Path] = {}
    vocabularies: dict[tuple[int, str] | None, Path] = {}
    prefixes: list[Path] = []
    for dataset in map(Dataset, names):  # one at a time: each holds files open
        # A shell's `part*` names each dataset by all of its files.
        if not prefixes or dataset.prefix != prefixes[-1] or dataset.prefix in names:
            prefixes.append(dataset.prefix)
        kinds[dataset.dtype] = vocabularies[dataset.vocabulary] = dataset.prefix
    if not prefixes or prefix.resolve() in [each.resolve() for each in prefixes]:
        raise BootcampError(
            "Give at least one input, and an --output-prefix that is not one of them."
        )
    known = {vocabulary: where for vocabulary, where in vocabularies.items() if vocabulary}
    for found in (kinds, known):
        if len(found) > 1:
            first, second = list(found.values())[:2]
            raise BootcampError(
                f"{first} and {second} were tokenised with different vocabularies. "
                "Preprocess both with the same one."
            )
    vocabulary = None if None in vocabularies else next(iter(known))
    with write_dataset(prefix, next(iter(kinds)), vocabulary) as writer:
        for dataset in map(Dataset, prefixes):
            dataset.verify()
            writer.add(
                dataset.tokens[:0], np.array(dataset.lengths), np.diff(dataset.document_index)
            )
            for start in range(0, len(dataset.tokens), _CHUNK):
                writer.add(dataset.tokens[start : start + _CHUNK], [], [])
    return Merged(prefix, writer.documents, writer.sequences, writer.tokens)
