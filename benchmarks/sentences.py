"""Sentence boundaries inside paragraphs: our splitter against NLTK's Punkt.

    NLTK_DATA=... ./bootcamp python benchmarks/sentences.py --lang sv sv_talbanken-ud-test.conllu

Needs nltk and its `punkt_tab` or `punkt` data. A .conllu file gives gold boundaries. JSON Lines
with a paragraph a line (--paragraphs) gives some: each paragraph's end must be found once the line
break is gone. That shows recall on other genres. A cut before lower case is nearly always wrong.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

from data_prep.inputs import decoded_lines
from data_prep.jsonl import read_texts
from data_prep.sentences import split_sentences

type Splitter = Callable[[str], list[str]]


def paragraphs(conllu: Path) -> Iterator[list[str]]:
    sentences: list[str] = []
    for _, line in decoded_lines(conllu):
        if line.startswith(("# newpar", "# newdoc")) and sentences:
            yield sentences
            sentences = []
        elif line.startswith("# text = "):
            sentences.append(line.removeprefix("# text = ").strip())
    yield sentences


def boundaries(sentences: list[str]) -> set[int]:
    """Counted in characters other than white space, and without the paragraph's own end."""
    return set(accumulate(len("".join(sentence.split())) for sentence in sentences[:-1]))


def score(split: Splitter, gold: list[list[str]]) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    right = found = wanted = 0
    for sentences in gold:
        truth, ours = boundaries(sentences), boundaries(split(" ".join(sentences)))
        right, found, wanted = right + len(truth & ours), found + len(ours), wanted + len(truth)
    return right / found, right / wanted, 2 * right / (found + wanted)


def punkt(lang: str) -> Splitter:
    import pickle

    import nltk

    name = {"sv": "swedish", "en": "english"}[lang]
    try:
        return nltk.tokenize.PunktTokenizer(name).tokenize
    except LookupError:
        older = nltk.data.find(f"tokenizers/punkt/PY3/{name}.pickle")
        return pickle.loads(Path(str(older)).read_bytes()).tokenize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conllu", nargs="*", type=Path)
    parser.add_argument("--paragraphs", type=Path)
    parser.add_argument("--lang", choices=["sv", "en"], required=True)
    arguments = parser.parse_args()
    splitters = {
        "ours": partial(split_sentences, lang=arguments.lang),
        "Punkt": punkt(arguments.lang),
    }
    for name, split in splitters.items():
        for path in arguments.conllu:
            print(
                "{:6}{}: precision {:.3f}, recall {:.3f}, F1 {:.3f}".format(
                    name, path.name, *score(split, list(paragraphs(path)))
                )
            )
        if arguments.paragraphs:
            texts = [text.split("\n") for text in read_texts(arguments.paragraphs)]
            ended = [[line for line in lines if re.search(r"[.!?…]\W?$", line)] for lines in texts]
            cuts = [sentence for lines in ended for sentence in split(" ".join(lines))[1:]]
            wrong = sum(bool(re.match(r"\W*[a-zåäö]", sentence)) for sentence in cuts)
            print(
                f"{name:6}paragraph ends found {score(split, ended)[1]:.3f}; cuts before lower "
                f"case {wrong / len(cuts):.3f}"
            )


if __name__ == "__main__":
    main()
