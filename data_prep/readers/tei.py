"""Texts in TEI: a document a chapter, a line a paragraph, without headers and notes."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from data_prep.jsonl import Record
from data_prep.readers.xml_stream import elements

_BLOCKS = ("head", "p", "l", "ab", "item", "cell", "speaker", "stage", "trailer", "signed")
_NOT_TEXT = ("note", "fw", "del", "figDesc")  # footnotes, running heads, what was struck out


def read_tei(path: Path, encoding: str | None = None) -> Iterator[Record]:
    for work in elements(path, "TEI", encoding):
        title = " ".join((work.findtext(".//titleStmt/title") or "").split())
        yield from (
            {"text": text, **({"title": title} if title else {})} for text in _chapters(work)
        )


def chapters(novel: bytes) -> Iterator[str]:
    """For a novel that is in memory."""
    work = ElementTree.fromstring(novel)
    for element in work.iter():
        element.tag = element.tag.rpartition("}")[2]
    return _chapters(work)


def _chapters(work: ElementTree.Element) -> Iterator[str]:
    """What stands outside the chapters, such as a prologue or a whole short text, comes first."""
    for body in work.iter("body"):
        for part in [body, *body.findall(".//div[@type='chapter']")]:
            blocks = list(_blocks(part))
            if any(tag != "head" and text for tag, text in blocks):
                yield "\n".join(text for _, text in blocks if text)


def _blocks(element: ElementTree.Element) -> Iterator[tuple[str, str]]:
    for child in element:
        own_text = child.text and child.text.strip() and child.tag not in ("div", *_NOT_TEXT)
        if child.tag in _BLOCKS or own_text:
            yield child.tag, " ".join("".join(_inline(child)).split())
        elif child.get("type") != "chapter" and child.tag not in _NOT_TEXT:
            yield from _blocks(child)


def _inline(element: ElementTree.Element) -> Iterator[str]:
    if element.tag == "choice" and len(element):  # several readings of the same words
        edited = (child for child in element if child.tag in ("corr", "reg", "expan"))
        yield from _inline(next(edited, element[0]))
        return
    yield element.text or ""
    for child in element:
        if child.tag in ("lb", *_BLOCKS) and child.get("break") != "no":
            yield " "
        if child.tag not in _NOT_TEXT:
            yield from _inline(child)
        yield child.tail or ""
