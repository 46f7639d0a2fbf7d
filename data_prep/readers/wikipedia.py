"""A MediaWiki dump: the prose of each article, without tables, templates, images and references."""

import re
from collections.abc import Iterator
from pathlib import Path

import mwparserfromhell

from data_prep.jsonl import Record
from data_prep.readers.xml_stream import elements

_NOT_PROSE = r"ref|gallery|timeline|math|imagemap|table|score|references"
_TAGS = re.compile(
    rf"<({_NOT_PROSE})\b[^<>]*/>|<({_NOT_PROSE})\b[^<>]*>.{{0,100000}}?</\2\s*>",
    re.DOTALL | re.IGNORECASE,
)
_SPECIAL_LINK = re.compile(
    r"\s*((?i:file|image|category|media|fil|bild|kategori):|[a-z]{2,3}(-[a-z]+)*:(?! ))"
)
_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)


def read_wikipedia(path: Path, encoding: str | None = None) -> Iterator[Record]:
    for page in elements(path, "page", encoding):
        if page.findtext("ns", "0") == "0" and page.find("redirect") is None:
            revisions = page.findall("revision/text")
            markup = revisions[-1].text if revisions else None
            yield {"text": plain_text(markup or ""), "title": page.findtext("title", "")}


def plain_text(markup: str) -> str:
    markup = _LINE_BREAK.sub(" ", markup)
    # Bold and italic marks are often unbalanced, which would make the parser give up on a table.
    code = mwparserfromhell.parse(_without_tables(_TAGS.sub("", markup)), skip_style_tags=True)
    code.nodes[:] = [
        node
        for node in code.nodes
        if not (
            isinstance(node, mwparserfromhell.nodes.Wikilink)
            and _SPECIAL_LINK.match(str(node.title))
        )
    ]
    text = re.sub(r"'{2,}|__[A-Z]+__", "", code.strip_code())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.strip() for line in text.split("\n"))).strip()


def _without_tables(markup: str) -> str:
    kept, depth = [], 0
    for line in markup.split("\n"):
        start = line.lstrip(": ")
        if start.startswith("=="):  # a template may have closed the table, unseen by us
            depth = 0
        depth += start.startswith("{|")
        if not depth:
            kept.append(line)
        depth -= depth > 0 and start.startswith("|}") and not start.startswith("|}}")
        depth -= depth > 0 and start.lower().startswith("{{end")
    return "\n".join(kept)
