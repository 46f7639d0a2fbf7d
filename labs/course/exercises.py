"""Checking a learner's answer, and going on with the reference when it is not right yet."""

import importlib
import traceback
from collections.abc import Callable
from typing import Any

from data_prep.errors import BootcampError
from data_prep.progress import in_notebook
from labs.course.answers import exercise_names, reference
from labs.course.progress import mark_solved
from labs.parallel import RankError

own_answers: set[str] = set()
"""Exercises on which this notebook now runs with the learner's answer, not the reference."""


class Wrong(AssertionError):
    """What is wrong with an answer, in words that help to mend it."""


def check[T](exercise: str, answer: T, *, strict: bool | None = None) -> T:
    """Say whether `answer` is right. Returns it if so and the reference if not, so that the rest
    of the lab runs either way. With `strict`, the default outside a notebook, a failure raises."""
    problem = find_problem(exercise, answer)
    strict = not in_notebook() if strict is None else strict
    own_answers.discard(exercise)
    if problem is None:
        print(f"✓ {exercise}: correct.")
        if not strict:  # running a solution notebook is not solving it
            own_answers.add(exercise)
            mark_solved(exercise)
        return answer
    if strict:
        raise Wrong(f"{exercise}: {problem}")
    print(f"✗ {exercise}: {problem}\n  The lab goes on with the reference until this cell passes.")
    return reference(exercise)


def find_problem(exercise: str, answer: Any) -> str | None:
    checker = _checker(exercise)
    try:
        checker(answer)
    except Wrong as wrong:
        return str(wrong)
    except (NotImplementedError, RankError) as error:
        if isinstance(error, NotImplementedError) or "NotImplementedError" in str(error):
            return "Not written yet."
        return "\n".join(str(error).strip().splitlines()[-4:]).strip()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if "ipykernel" in frame.filename and frame.line]
        where = f" at `{theirs[-1].line}`" if theirs else ""
        return f"Trying your answer raised {type(error).__name__}{where}: {error}"
    return None


def _checker(exercise: str) -> Callable[[Any], None]:
    """ "1-4/apply-merges" is checked by `apply_merges` in checks/lab_1_4.py."""
    if exercise not in exercise_names():
        raise BootcampError(f"There is no exercise {exercise!r}. Restore the cell's last line.")
    lab, name = exercise.replace("-", "_").split("/")
    return getattr(importlib.import_module(f"labs.course.checks.lab_{lab}"), name)
