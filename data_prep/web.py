"""One polite HTTP client for the crawler: spaced requests, retries, and bounds on size and time."""

import http.client
import time
import urllib.error
import urllib.request
import zlib
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

AGENT = "megatron-gpt-bootcamp"
ATTEMPTS = 3
MAX_WAIT_S = 60

_TRY_AGAIN = (408, 429, 500, 502, 503, 504)
_KEEP = "%/:=&?~+!$,;'@()*[]"


class Unreachable(Exception):
    """The server did not give an answer this time. It may later."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Message
    body: bytes | None  # None if it is over the limit, or of a kind that was not wanted


def canonical(url: str) -> str | None:
    """One spelling for each address, without its fragment. None unless it is plain http(s)."""
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not host or parts.username or len(url) > 2000:
        return None
    host = f"[{host}]" if ":" in host else host
    if port not in (None, {"http": 80, "https": 443}[parts.scheme]):
        host += f":{port}"
    query = "&".join(pair for pair in parts.query.split("&") if not pair.startswith("utm_"))
    return urlunsplit(
        (parts.scheme, host, quote(parts.path or "/", _KEEP), quote(query, _KEEP), "")
    )


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The crawler checks where a redirect leads before it goes there."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Client:
    def __init__(self, delay_s: float, max_bytes: int, timeout_s: float) -> None:
        self.delay_s = delay_s
        self._max_bytes, self._timeout_s = max_bytes, timeout_s
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._not_before = 0.0

    def slow_to(self, delay_s: float) -> None:
        if delay_s > self.delay_s:
            self._not_before += delay_s - self.delay_s
            self.delay_s = delay_s

    def get(self, url: str, kind: str = "") -> Response:
        """The body is read only if the content type contains `kind`."""
        problem = ""
        for attempt in range(ATTEMPTS):
            time.sleep(max(0, self._not_before - time.monotonic()))
            pause = self.delay_s
            try:
                response = self._request(url, kind)
                if response.status not in _TRY_AGAIN:
                    return response
                problem = f"status {response.status}"
                asked = response.headers.get("Retry-After", "")
                pause = max(pause * 2 ** (attempt + 1), int(asked[:6]) if asked.isdecimal() else 0)
            except (OSError, http.client.HTTPException, zlib.error) as error:
                problem, pause = str(error), pause * 2 ** (attempt + 1)
            finally:
                self._not_before = time.monotonic() + max(self.delay_s, min(pause, MAX_WAIT_S))
        raise Unreachable(problem)

    def _request(self, url: str, kind: str) -> Response:
        request = urllib.request.Request(url, headers={"User-Agent": AGENT})
        deadline = time.monotonic() + self._timeout_s
        try:
            answer = self._opener.open(request, timeout=self._timeout_s)
        except urllib.error.HTTPError as error:
            with error:
                return Response(error.code, error.headers, None)
        with answer:
            if kind not in answer.headers.get("Content-Type", kind).lower():
                return Response(answer.status, answer.headers, None)
            body = bytearray()
            while len(body) <= self._max_bytes and (chunk := answer.read1(2**16)):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the page took more than {self._timeout_s:g} s")
            if len(body) <= self._max_bytes and answer.length:
                raise ConnectionError("the connection closed in mid-page")
        data = bytes(body)
        if "gzip" in answer.headers.get("Content-Encoding", "") and len(data) <= self._max_bytes:
            data = zlib.decompressobj(wbits=31).decompress(data, self._max_bytes + 1)
        return Response(
            answer.status, answer.headers, data if len(data) <= self._max_bytes else None
        )
