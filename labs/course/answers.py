"""The reference answers, which the build extracts from notebooks/src."""

import json
from functools import cache
from pathlib import Path
from typing import Any

ANSWERS = Path(__file__).with_name("answers.json")


def reference(exercise: str, source: str | None = None) -> Any:
    """The reference answer. `source` stands in for its code, to try a variation of it."""
    entry = _answers()[exercise]
    namespace = {"__name__": "reference"}  # no such module, so it travels to ranks by value
    code = "\n".join([*entry["context"], source or reference_source(exercise)])
    exec(compile(code, f"<reference {exercise}>", "exec"), namespace)
    return namespace[entry["name"]]


def reference_source(exercise: str) -> str:
    return "\n".join(_answers()[exercise]["solution"])


def exercise_names() -> list[str]:
    """In the order of the course."""
    return list(_answers())


@cache
def _answers() -> dict[str, Any]:
    return dict(json.loads(ANSWERS.read_text(encoding="utf-8")))
