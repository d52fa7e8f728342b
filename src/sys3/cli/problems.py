"""`sys3 problems`: prints problems as sys3 reads them."""

from collections.abc import Sequence
from typing import Any, Literal

from sys3.core.types import Problem
from sys3.data.files.printing import print_rows
from sys3.data.problems.settings import DataSettings
from sys3.data.problems.splits import entries_by_source, load_problems
from sys3.pipeline.loader import load_settings


class ProblemsSettings(DataSettings):
    """Print a source's problems as read, one JSON line each, with id, question and answer."""

    split: Literal["train", "validation", "test", "all"] | None = None
    """Print the problems that a run would use in this split instead, each with its split and language."""


def _row(problem: Problem, with_split: bool) -> dict[str, Any]:
    fields = ["id", "question", "answer"] + ["split", "lang"] * with_split
    fields += ["task"] * (problem.task != "answer")
    fields += [field for field in ("system", "history") if getattr(problem, field)]
    return {field: getattr(problem, field) for field in fields}


def main(argv: Sequence[str]) -> None:
    settings = load_settings(ProblemsSettings, argv, positional=["data"])
    if settings.split is None:
        problems = [entry.problem for entries in entries_by_source(settings) for entry in entries]
    else:
        problems = [
            problem for problem in load_problems(settings) if settings.split in (problem.split, "all")
        ]
    print_rows(_row(problem, settings.split is not None) for problem in problems)
