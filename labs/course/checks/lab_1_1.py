"""Checks for lab 1-1."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from labs.course.checks.compare import expect, returned
from labs.course.exercises import Wrong
from labs.course.site import page


def follow(answer: Callable[..., Any]) -> None:
    base, here = "http://site.test", "http://site.test/a/b.html"
    for link, wanted, mistakes in [
        ("c.html", f"{base}/a/c.html", {"Make it a whole address, with urljoin.": "c.html"}),
        (
            "../d.html#top",
            f"{base}/d.html",
            {"What follows # is a place in the same page.": f"{base}/d.html#top"},
        ),
        (
            f"{base}/e?page=2",
            f"{base}/e?page=2",
            {"A query can name another page: keep it.": f"{base}/e"},
        ),
    ]:
        expect(f"For {link!r} on {here}", answer(here, link) or "None", wanted, mistakes)
    for link in ("https://other.test/", "http://site.test.other.test/", "mailto:me@site.test"):
        if answer(here, link) is not None:
            raise Wrong(f"{link} is not on site.test, so return None. Compare the two hosts whole.")


def main_text(answer: Callable[..., Any]) -> None:
    html = page("Title", ["Peace & trade.", "The end."]).replace("trade", "<b>free</b> trade")
    got = returned(answer(html))
    if any(junk in got for junk in ("Glossary", "public domain", "visits")):
        raise Wrong(
            "Your text has the menu, the footer or a script in it. Take only what is in <main>."
        )
    mistakes = {
        "The paragraphs are glued together. Put a blank line "
        "between them.": "Peace & free trade.The end.",
        "The paragraphs have run into one. Put a blank line "
        "between them.": "Peace & free trade. The end.",
        "A blank line is two line ends.": "Peace & free trade.\nThe end.",
    }
    expect("For a page of two paragraphs", got, "Peace & free trade.\n\nThe end.", mistakes)


def save(answer: Callable[..., Any]) -> None:
    texts = {"http://site.test/a": 'Två "rader"\noch mer.', "http://site.test/b": "B"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "out.jsonl"
        for _ in range(2):
            answer(texts, "CC0", path)
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    try:
        records = [json.loads(line) for line in lines]
    except ValueError:
        raise Wrong(
            "A line is not JSON. Use json.dumps for each, and end it with a newline."
        ) from None
    if len(records) == 4:
        raise Wrong(
            "After two runs every page is there twice. Replace the file; do not append to it."
        )
    keys = ["licence", "text", "url"]
    for record in records:
        mistakes = {"The key is spelt licence, with a c.": ["license", "text", "url"]}
        expect("As a line's keys", sorted(record), keys, mistakes)
    wanted = [{"text": text, "url": url, "licence": "CC0"} for url, text in texts.items()]
    expect("For two pages", records, wanted)
