"""A web page's main text: without menus, footers and scripts, and with its paragraphs apart."""

import codecs
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import map_encoding_to_html5
from resiliparse.parse.html import HTMLTree

from data_prep.jsonl import Record

MAX_PAGE_BYTES = 2**24
MAX_TAGS = 200_000  # parsing takes time in the square of the depth, which this also bounds

_CHARSET = re.compile(r"""(?:charset|encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_OPENS_AND_CLOSES = re.compile(r"<(/?)(?:div|span|table|ul|ol|blockquote|section)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Page:
    title: str
    text: str
    links: list[str]
    robots: str  # what its <meta name="robots"> says

    def record(self, **more: str) -> Record:
        return {"text": self.text, **({"title": self.title} if self.title else {}), **more}


def decode_page(data: bytes, content_type: str = "") -> str:
    """Text that is valid UTF-8 is UTF-8, whatever it is labelled: labels are often wrong, and
    other encodings almost never pass for it. Otherwise the header decides, and then the page."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    text = data.decode("utf-8-sig", "replace")
    damaged = text.count("\ufffd")
    if not damaged or damaged < len(data) - len(text):  # more good sequences than stray bytes
        return text
    labels = _CHARSET.findall(f"{content_type} {data[:4096].decode('latin-1')}")
    names = (map_encoding_to_html5(label) or "utf-8" for label in labels)
    return data.decode(
        next((name for name in names if not name.startswith("utf")), "cp1252"), "replace"
    )


def parse_page(html: str, url: str = "") -> Page | None:
    """None for a page past the limits on tags and nesting."""
    if (
        html.count("<") > MAX_TAGS
        or sum(-1 if slash else 1 for slash in _OPENS_AND_CLOSES.findall(html)) > 2000
    ):
        return None
    tree: Any = HTMLTree.parse(html)
    find = tree.document.query_selector_all
    base = _join(url, next((node["href"] for node in find("base[href]")), "")) or url
    anchors = [node for node in find("a[href]") if "nofollow" not in node.getattr("rel", "")]
    links = [link for node in anchors if (link := _join(base, node["href"]))]
    robots = " ".join(node.getattr("content", "") for node in find('meta[name="robots" i]'))
    text = extract_plain_text(tree, main_content=True, list_bullets=False, alt_texts=False)
    return Page(" ".join((tree.title or "").split()), text.strip(), links, robots.lower())


def _join(base: str, link: str) -> str | None:
    try:
        return urljoin(base, link.strip())
    except ValueError:
        return None
