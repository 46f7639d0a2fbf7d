"""A deck for each lab, made from its own text and recorded outputs. One HTML file, no network."""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mistune
from latex2mathml.converter import convert as to_mathml

from data_prep.atomic import write_text
from labs.system.paths import course_files

_ROOM = 13  # lines of text that fit a slide
_PICTURE = 8  # of those, what a figure takes
_LONGEST_OUTPUT = 22  # lines
_STYLE = """
html{scroll-snap-type:y mandatory}body{margin:0;font:3.3vh/1.35 system-ui;color:#1c2430}
section{height:100vh;box-sizing:border-box;padding:4vh 7vw;scroll-snap-align:start;overflow:auto;
display:flex;flex-direction:column;justify-content:safe center;break-after:page}
h1{font-size:2.2em}h1,h2,h3{color:#1f5f99;margin:.3em 0}p,ul,ol{margin:.4em 0}
img{min-height:22vh;max-width:100%;flex:0 1 55vh;object-fit:contain}
pre{background:#f3f5f7;padding:.6em;font-size:.75em;white-space:pre-wrap}code{font-size:.92em}
table{border-collapse:collapse;font-size:.8em}td,th{padding:.15em .7em;border-top:1px solid #ccd}
footer{color:#889;font-size:.55em;margin-top:1.5em}@page{size:16in 9in;margin:0}
"""
_KEYS = """
addEventListener("keydown", event => {
  const step = {ArrowRight: 1, ArrowLeft: -1}[event.key];
  if (step) scrollBy(0, step * innerHeight);
});
"""


class _Renderer(mistune.HTMLRenderer):
    def inline_math(self, text: str) -> str:
        return to_mathml(text)

    def block_math(self, text: str) -> str:
        return to_mathml(text, display="block")


_markdown = mistune.create_markdown(renderer=_Renderer(escape=False), plugins=["math", "table"])


def write_slides(folder: Path) -> list[Path]:
    decks = []
    for path in sorted(course_files().glob("notebooks/solutions/*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"][1:-1]  # less the label and the links
        title = html.escape("".join(cells[0]["source"]).splitlines()[0].lstrip("# "))
        body = "".join(
            f"<section>{slide}<footer>{title} · {number}</footer></section>\n"
            for number, slide in enumerate(_slides(cells), 1)
        )
        decks.append(folder / f"{path.stem}.html")
        head = f"<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title>"
        write_text(
            decks[-1], f"{head}<style>{_STYLE}</style>\n{body}<script>{_KEYS}</script></html>\n"
        )
    return decks


def _slides(cells: list[dict[str, Any]]) -> Iterator[str]:
    """A heading starts a slide, and so does running out of room. What follows a figure usually
    gives away its lesson, so it waits for the next."""
    slide, used = "", 0
    for piece, lines, starts in _pieces(cells):
        only_heading = used <= 2 and slide.startswith("<h")
        if slide and (starts or used + lines > _ROOM) and not only_heading:
            yield slide
            slide, used = "", 0
        slide, used = slide + piece, used + (_ROOM if piece.startswith("<img") else lines)
    yield from filter(None, [slide])


def _pieces(cells: list[dict[str, Any]]) -> Iterator[tuple[str, int, bool]]:
    """HTML, its height in lines, and whether it starts a slide. Code and solutions are left out."""
    for cell in cells:
        if cell["cell_type"] == "markdown":
            text = "".join(cell["source"])
            for block in re.findall(
                r"(?:```.*?```|<details>.*?</details>|[^\n]|\n(?!\n))+", text, re.DOTALL
            ):
                if block := block.strip():
                    lines = 1 if block.startswith("<details") else block.count("\n") + 2
                    yield str(_markdown(block)), lines, block.startswith("#")
        for output in cell.get("outputs", []):
            printed = "".join(output.get("text", "")).strip("\n")
            if printed.startswith("✓"):  # an exercise ends here, and keeps its slide to itself
                yield "", 0, True
            elif 0 < len(lines_printed := printed.splitlines()) <= _LONGEST_OUTPUT:
                yield f"<pre>{html.escape(printed)}</pre>", 1 + len(lines_printed) * 3 // 4, False
            if picture := output.get("data", {}).get("image/png"):
                source = "".join(picture).replace("\n", "")
                yield (
                    f'<img alt="A figure from the lab" src="data:image/png;base64,{source}">',
                    _PICTURE,
                    False,
                )
