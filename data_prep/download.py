"""Downloads that resume where they stopped and are checked before they are used."""

import http.client
import json
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from data_prep.checksums import file_sha256
from data_prep.errors import BootcampError
from data_prep.progress import byte_bar

ATTEMPTS = 4
TIMEOUT_S = 60
MAX_BYTES = 2**34


def download(
    url: str, target: Path, sha256: str | None, digest: Callable[[Path], str] = file_sha256
) -> None:
    """`target` appears only when it is whole and `digest` of it is `sha256`, if that is known."""
    partial = target.with_name(f".{target.name}.partial")
    problem = ""
    for attempt in range(ATTEMPTS):
        resumed = partial.exists()
        try:
            _append_rest(url, partial, target.name)
        except (OSError, http.client.HTTPException) as error:
            problem = str(error)
            if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404, 410):
                break
            time.sleep(0.5 * attempt)
            continue
        found = digest(partial)
        if sha256 in (found, None):
            partial.replace(target)
            return
        partial.unlink()
        problem = f"its checksum is {found}, not {sha256}"
        if not resumed:  # otherwise the old part may be to blame
            break
    raise BootcampError(
        f"Could not download {url}: {problem}. Check the network and run this again to resume, "
        f"or fetch the file on another machine and save it as {target}."
    )


def _append_rest(url: str, partial: Path, name: str) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_S)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and have:
            return  # nothing is left to fetch
        raise
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        have = 0
    length = response.headers.get("Content-Length")
    total = have + int(length) if length else None
    with response, partial.open("ab" if have else "wb") as file, byte_bar(name, total, have) as bar:
        while chunk := response.read(2**16):
            have += file.write(chunk)
            bar.update(len(chunk))
            if have > MAX_BYTES:
                partial.unlink()
                raise BootcampError(f"{url} sent more than {MAX_BYTES:,} bytes. Check the proxy.")
    if total is not None and have < total:
        raise ConnectionError(f"the connection closed after {have:,} of {total:,} bytes")


def wheel_url(requirement: str, target: Path) -> str:
    """Where the user's own package index keeps a wheel.

    pip is asked because it knows their mirror. Nothing is installed, built or imported.
    """
    command = [sys.executable, "-m", "pip", "install", requirement, "--dry-run", "--no-deps"]
    command += ["--only-binary=:all:", "--ignore-installed", "--break-system-packages"]
    command += ["--quiet", "--no-input", "--retries=2", f"--timeout={TIMEOUT_S}"]
    with tempfile.NamedTemporaryFile() as file:  # on standard output, Jupyter has it coloured
        answer = subprocess.run([*command, "--report", file.name], capture_output=True, text=True)
        report = Path(file.name).read_bytes()
    if answer.returncode:
        reason = answer.stderr.strip().rpartition("\n")[2]
        raise BootcampError(
            f"pip could not find {requirement} ({reason}). Check the network, or run `pip download "
            f"--no-deps {requirement}` on another machine and save the wheel as {target}."
        )
    return str(json.loads(report)["install"][0]["download_info"]["url"])
