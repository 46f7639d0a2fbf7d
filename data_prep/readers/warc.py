"""Web archives: the HTML pages of a WARC file, or the ready text of a WET file."""

from collections.abc import Iterator
from pathlib import Path

from warcio.archiveiterator import ArchiveIterator
from warcio.exceptions import ArchiveLoadFailed
from warcio.statusandheaders import StatusAndHeadersParserException

from data_prep.errors import BootcampError
from data_prep.inputs import open_binary
from data_prep.jsonl import Record
from data_prep.progress import notice
from data_prep.readers.html import MAX_PAGE_BYTES, decode_page, parse_page


def read_warc(path: Path) -> Iterator[Record]:
    oversized = 0
    with open_binary(path) as stream:
        archive = ArchiveIterator(stream)
        try:
            for entry in archive:
                url = entry.rec_headers.get_header("WARC-Target-URI", "")
                http = entry.http_headers
                kind = http.get_header("Content-Type", "") if http else entry.content_type or ""
                is_page = entry.rec_type in ("response", "resource") and "html" in kind.lower()
                wanted = entry.rec_type == "conversion" or (
                    is_page and (not http or http.get_statuscode() == "200")
                )
                data = entry.content_stream().read(MAX_PAGE_BYTES + 1) if wanted else b""
                archive.read_to_end()
                if getattr(entry.raw_stream, "limit", 0) or archive.err_count:
                    raise ArchiveLoadFailed(
                        f"the record of {url or 'one page'} has the wrong length"
                    )
                if not wanted:
                    continue
                text = decode_page(data, kind) if len(data) <= MAX_PAGE_BYTES else None
                page = parse_page(text) if text is not None and is_page else None
                if text is None or (is_page and page is None):
                    oversized += 1
                else:
                    yield page.record(url=url) if page else {"text": text.strip(), "url": url}
        except (ArchiveLoadFailed, StatusAndHeadersParserException, AttributeError) as error:
            raise BootcampError(
                f"{path} is not a whole WARC file ({str(error).strip()[:200]}). Download it again."
            ) from error
    if oversized:
        notice(f"{path}: left out {oversized:,} pages that are too large or too deeply nested.")
