"""Checks for lab 2-4."""

from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect
from labs.course.checks.lab_2_2 import lossless
from labs.course.exercises import Wrong

_LONG = (
    "Kungen kom till staden och hälsades av en stor skara människor som hade väntat i regnet sedan "
    "tidigt på morgonen."
)


def tidy(answer: Callable[..., Any]) -> None:
    for text, wanted, mistakes in [
        (f"{_LONG} Tack. Tack. Tack. Slut.", f"{_LONG} Tack. Slut.", {}),
        (f"Hej. Hej. {_LONG}", f"Hej. {_LONG}", {}),
        (
            f"{_LONG}\n\nSlut.\n",
            f"{_LONG}\n\nSlut.\n",
            {
                "Keep the white space between sentences as it is.": f"{_LONG} Slut.",
                "Keep the white space at the ends too.": f"{_LONG}\n\nSlut.",
            },
        ),
        (
            f"Ja. {_LONG} Ja.",
            f"Ja. {_LONG} Ja.",
            {"Drop a sentence only if it repeats the one just before.": f"Ja. {_LONG}"},
        ),
    ]:
        mistakes |= {
            "The repeats are still there. Compare sentences without the space around them.": text
        }
        got = answer(text)
        if not isinstance(got, str):
            raise Wrong(f"For a text of over 20 words you return {got!r}. Return the text, tidied.")
        short = {why: result.replace(_LONG, "...") for why, result in mistakes.items()}
        expect(
            f"For {text.replace(_LONG, '...')!r}",
            got.replace(_LONG, "..."),
            wanted.replace(_LONG, "..."),
            short,
        )
    if answer(" ".join(["ord"] * 19)) is not None:
        raise Wrong("A document of under 20 words must be dropped: return None.")
    if answer(" ".join(["ord"] * 20)) is None:
        raise Wrong("A document of exactly 20 words stays.")
    if answer(" ".join(["Tack så mycket."] * 30)) is not None:
        raise Wrong("One sentence said 30 times is still 3 words. Count the words after tidying.")


def short_sentences(answer: Callable[..., Any]) -> None:
    text = "Kort mening. " + " ".join(["Ord"] + ["ord"] * 94) + ".\nSlut.\n"
    pieces = lossless(text, answer(text))
    lengths = [len(piece.split()) for piece in pieces]
    mistakes = {
        "The long sentence is still whole. Cut it every 40 words.": [2, 95, 1],
        "Split into sentences first, and cut only those that are too long.": [40, 40, 18],
    }
    expect("For sentences of 2, 95 and 1 words, as lengths", lengths, [2, 40, 40, 15, 1], mistakes)
    if any(piece.endswith(" ") for piece in pieces):
        raise Wrong("A piece ends in a space. Cut before it: it is part of the next word's token.")
