"""Build a thing once, and again whenever its inputs, its settings or the code behind it change."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from data_prep.atomic import write_text
from data_prep.checksums import code_sha256, file_sha256

FORMAT_VERSION = 1


def ensure(
    outputs: Sequence[Path],
    build: Callable[[], object],
    inputs: Sequence[Path] = (),
    settings: Mapping[str, object] | None = None,
) -> None:
    """Call `build` unless `outputs` are, byte for byte, what it made last time from the same
    things. Pass the source of any code outside data_prep, such as a hook, in `settings`."""
    stamp = outputs[0].with_name(f".{outputs[0].name}.stamp")
    stamp.parent.mkdir(parents=True, exist_ok=True)

    def description() -> str:
        return json.dumps(
            {
                "version": FORMAT_VERSION,
                "code": code_sha256(),
                "settings": settings,
                "inputs": [file_sha256(path) for path in inputs],
                "outputs": [path.is_file() and file_sha256(path) for path in outputs],
            }
        )

    with FileLock(stamp.with_suffix(".lock")):  # two notebooks may ask at once
        if not stamp.exists() or stamp.read_text() != description():
            build()
            write_text(stamp, description())
