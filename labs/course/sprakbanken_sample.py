"""Writes text in Språkbanken's format, so that lab 2-1 has a sample without a large download."""

import re
from collections.abc import Iterable
from xml.sax.saxutils import escape

_WORD = re.compile(r"\w+(?:[-:.,'/]\w+)*-?|\S")


def as_sprakbanken(texts: Iterable[str]) -> str:
    lines = ["<!-- A generated sample. It is not one of Språkbanken's corpora. -->", "<corpus>"]
    for number, text in enumerate(texts):
        lines.append(f'  <text id="{number}">')
        for sentence in re.split(r"(?<=[.!?])\s+", text):
            words = [f"      <w>{escape(word)}</w>" for word in _WORD.findall(sentence)]
            lines += ["    <sentence>", *words, "    </sentence>"]
        lines.append("  </text>")
    return "\n".join([*lines, "</corpus>", ""])
