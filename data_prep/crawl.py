"""A polite, resumable crawler for one site.

Every address and what came of it is kept in a small SQLite file beside the output. So an
interrupted crawl goes on where it was, and the output is always written whole, never appended to.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from protego import Protego

from data_prep.errors import BootcampError
from data_prep.inputs import PathLike
from data_prep.jsonl import write_records
from data_prep.locks import sole_writer
from data_prep.progress import count_bar
from data_prep.readers.html import MAX_PAGE_BYTES, decode_page, parse_page
from data_prep.web import AGENT, Client, Unreachable, canonical

FORMAT_VERSION = 1
SCOPES = ("site", "folder")
MAX_DELAY_S = 300
MAX_FAILURES_IN_A_ROW = 10

_SCHEMA = """
CREATE TABLE IF NOT EXISTS crawl (settings TEXT);
CREATE TABLE IF NOT EXISTS pages (url TEXT UNIQUE, outcome TEXT, digest BLOB, record TEXT);
CREATE INDEX IF NOT EXISTS by_outcome ON pages (outcome);
CREATE INDEX IF NOT EXISTS by_digest ON pages (digest);
"""


@dataclass(frozen=True)
class Crawled:
    path: Path
    documents: int
    outcomes: dict[str, int]  # how many addresses ended each way
    waiting: int  # found, but beyond max_pages


def crawl(
    url: str,
    output: PathLike,
    *,
    max_pages: int = 1000,
    delay_s: float = 1.0,
    scope: str = "site",
    licence: str | None = None,
    max_page_bytes: int = 2**22,
    timeout_s: float = 30,
    restart: bool = False,
) -> Crawled:
    """Write the main text of each page, with its "url" and "title", breadth first from `url`.

    `max_pages` counts the addresses requested, in this call and earlier ones. robots.txt may
    lengthen `delay_s`. `licence` is recorded with each document.
    """
    start = canonical(url)
    if start is None:
        raise BootcampError(
            f"{url} is not a web address. Give one that starts with http:// or https://."
        )
    if not (
        max_pages >= 1 and 0 <= delay_s <= MAX_DELAY_S and 0 < timeout_s <= 3600 and scope in SCOPES
    ):
        raise BootcampError(
            f"--max-pages takes 1 or more, --delay 0 to {MAX_DELAY_S} seconds, "
            "--timeout up to 3600, and --scope site or folder."
        )
    if not 1 <= max_page_bytes <= MAX_PAGE_BYTES:
        raise BootcampError(f"--max-page-bytes takes 1 to {MAX_PAGE_BYTES:,}.")
    output = Path(output)
    with _state(output, json.dumps([start, scope]), restart) as state:
        crawler = _Crawler(start, scope, Client(delay_s, max_page_bytes, timeout_s), state)
        crawler.run(max_pages)
        outcomes = dict(state.execute("SELECT outcome, count(*) FROM pages GROUP BY 1 ORDER BY 1"))
        waiting = outcomes.pop(None, 0)
        if "kept" not in outcomes:
            raise BootcampError(
                f"The crawl of {start} found no text ({crawler.explain(outcomes)})."
            )
        extra = {"licence": licence} if licence else {}
        kept = state.execute("SELECT record FROM pages WHERE outcome = 'kept' ORDER BY rowid")
        documents = write_records((json.loads(record) | extra for (record,) in kept), output)
    return Crawled(output, documents, outcomes, waiting)


@contextmanager
def _state(output: Path, settings: str, restart: bool) -> Iterator[sqlite3.Connection]:
    path = output.with_name(f".{output.name}.crawl")
    busy = f"Another crawl is writing {output}. Wait for it to finish."
    again = "Choose another --output, or pass --restart to begin again."
    try:
        with sole_writer(Path(f"{path}.lock"), busy):
            if restart:
                path.unlink(missing_ok=True)
            with closing(sqlite3.connect(path)) as state:
                if state.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                    raise BootcampError(f"{path} was written by a newer release. {again}")
                state.executescript(f"{_SCHEMA} PRAGMA user_version = {FORMAT_VERSION};")
                # A crawl that kept nothing, as after a mistyped address, leaves nothing to resume.
                if not state.execute("SELECT 1 FROM pages WHERE outcome = 'kept'").fetchone():
                    state.executescript("DELETE FROM crawl; DELETE FROM pages;")
                    state.execute("INSERT INTO crawl VALUES (?)", [settings])
                (earlier,) = state.execute("SELECT settings FROM crawl").fetchone()
                if earlier != settings:
                    raise BootcampError(f"{output} holds the crawl of {earlier}. {again}")
                yield state
    except sqlite3.Error as error:
        raise BootcampError(f"Cannot use {path} ({error}). {again}") from error


class _Crawler:
    def __init__(self, start: str, scope: str, client: Client, state: sqlite3.Connection) -> None:
        self._start, self._client, self._state = start, client, state
        self._folder = urlsplit(start).path.rpartition("/")[0] + "/" if scope == "folder" else "/"
        self._robots: dict[str, Protego] = {}
        self._detail = "check the address"

    def run(self, max_pages: int) -> None:
        state = self._state
        with state:
            # To the back of the queue, or pages that always fail would stop every later call.
            failed = state.execute("SELECT url FROM pages WHERE outcome = 'unreachable'").fetchall()
            state.execute("DELETE FROM pages WHERE outcome = 'unreachable'")
            self._enqueue(url for (url,) in failed)
            self._enqueue([self._start])
        (done,) = state.execute(
            "SELECT count(*) FROM pages WHERE outcome != 'disallowed'"
        ).fetchone()
        failures = 0
        with count_bar("Crawling", "pages", done) as bar:
            while done < max_pages and failures < MAX_FAILURES_IN_A_ROW:
                row = state.execute(
                    "SELECT url FROM pages WHERE outcome IS NULL ORDER BY rowid"
                ).fetchone()
                if row is None:
                    break
                with state:  # a page and its links are recorded together or not at all
                    outcome = self._visit(row[0])
                    state.execute("UPDATE pages SET outcome = ? WHERE url = ?", [outcome, row[0]])
                failures = failures + 1 if outcome == "unreachable" else 0
                done += outcome != "disallowed"
                bar.update()

    def explain(self, outcomes: dict[str, int]) -> str:
        return f"{', '.join(f'{count} {name}' for name, count in outcomes.items())}: {self._detail}"

    def _visit(self, url: str) -> str:
        if not self._rules(url).can_fetch(url, AGENT):
            self._detail = "robots.txt does not allow it, so ask the site's owner"
            return "disallowed"
        try:
            response = self._client.get(url, "html")
        except Unreachable as problem:
            self._detail = f"{problem}; try again later"
            return "unreachable"
        if 300 <= response.status < 400 and (target := response.headers.get("Location")):
            target = _redirect_target(url, target)
            self._detail = f"it leads to {target}; crawl that address if you mean it"
            return "redirect" if self._enqueue([target]) else "redirect out of scope"
        if response.status != 200:
            return f"status {response.status}"
        kind = response.headers.get("Content-Type", "html")
        if "html" not in kind.lower():
            return "not HTML"
        page = None if response.body is None else parse_page(decode_page(response.body, kind), url)
        if page is None:
            return "too large"
        said = f"{page.robots} {response.headers.get('X-Robots-Tag', '')}"
        wishes = said.lower().replace(",", " ").split()
        if not ("nofollow" in wishes or "none" in wishes):
            self._enqueue(page.links)
        if "noindex" in wishes or "none" in wishes:
            return "noindex"
        if not page.text:
            self._detail = "pages that JavaScript fills in cannot be read"
            return "no text"
        digest = hashlib.sha256(page.text.encode()).digest()
        if self._state.execute("SELECT 1 FROM pages WHERE digest = ?", [digest]).fetchone():
            return "repeat"
        record = json.dumps(page.record(url=url))
        self._state.execute(
            "UPDATE pages SET digest = ?, record = ? WHERE url = ?", [digest, record, url]
        )
        return "kept"

    def _enqueue(self, links: Iterable[str]) -> int:
        """Returns how many of them are in scope."""
        urls = [
            url for link in links if (url := canonical(link)) and _site(url) == _site(self._start)
        ]
        rows = [[url] for url in urls if urlsplit(url).path.startswith(self._folder)]
        self._state.executemany("INSERT OR IGNORE INTO pages (url) VALUES (?)", rows)
        return len(rows)

    def _rules(self, url: str) -> Protego:
        """As RFC 9309 has it: no robots.txt allows all, and one that cannot be read allows
        nothing."""
        origin = urljoin(url, "/robots.txt")
        if origin not in self._robots:
            rules = Protego.parse(self._robots_text(origin))
            asked = rules.crawl_delay(AGENT) or 0
            if asked > MAX_DELAY_S:
                raise BootcampError(
                    f"{origin} asks for {asked:g} s between requests. Ask the site for a dump."
                )
            self._client.slow_to(asked)
            self._robots[origin] = rules
        return self._robots[origin]

    def _robots_text(self, url: str) -> str:
        try:
            for _ in range(6):
                response = self._client.get(url)
                if response.body is not None:
                    return response.body.decode("utf-8-sig", "replace")
                if 400 <= response.status < 500:
                    return ""
                target = canonical(_redirect_target(url, response.headers.get("Location", "")))
                if response.status >= 400 or not target or _site(target) != _site(self._start):
                    raise Unreachable(f"status {response.status}, leading to {target}")
                url = target
            raise Unreachable("too many redirects, or too large")
        except Unreachable as problem:
            raise BootcampError(
                f"Cannot read {url} ({problem}), so what may be crawled is unknown. Check the "
                "address and the network, and run this again."
            ) from None


def _site(url: str) -> str:
    return urlsplit(url).netloc.removeprefix("www.")


def _redirect_target(url: str, location: str) -> str:
    try:  # headers arrive read as Latin-1, and servers put raw UTF-8 there
        return urljoin(url, location.encode("latin-1").decode(errors="replace"))
    except ValueError:
        return ""
