"""The commands that show how sys3 reads data: problems and grade."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from sys3.config.data import DataSettings, TaskSettings
from sys3.core.instructions import TASKS
from sys3.core.progress import note
from sys3.errors import UserError
from sys3.grading import FINISHED, Verdict, grade, language_of
from sys3.grading.scorer import Scorer, load_scorer
from sys3.pipeline.loader import load_settings
from sys3.problems.entries import with_database
from sys3.problems.fields import as_response_format, as_tools, gold_answer, verbatim, without_thinking
from sys3.problems.files import print_rows, read_rows
from sys3.problems.rows import BadCell, Row, as_text, errors_at
from sys3.problems.splits import entries_by_source, load_problems
from sys3.types import Ending, Failure, FinishReason, Problem, Segment, Trajectory


class ProblemsSettings(DataSettings):
    """Print a source's problems as read, one JSON line each, with id, question and answer."""

    split: Literal["train", "validation", "test", "all"] | None = None
    """Print the problems that a run would use in this split instead, each with its split and language."""


def _row(problem: Problem, with_split: bool) -> dict[str, Any]:
    fields = ["id", "question", "answer"] + ["split", "lang"] * with_split
    fields += ["task"] * (problem.task != "answer" or problem.logged)
    optional = ("system", "history", "tool_turns", "tools", "response_format", "sampling", "template_kwargs")
    fields += [field for field in (*optional, "workload") if getattr(problem, field)]
    fields += ["weight"] * problem.logged
    return {field: getattr(problem, field) for field in fields}


def problems_command(argv: Sequence[str]) -> None:
    settings = load_settings(ProblemsSettings, argv, positional=["data"])
    if settings.split is None:
        problems = [entry.problem for entries in entries_by_source(settings) for entry in entries]
    else:
        problems = [
            problem for problem in load_problems(settings) if settings.split in (problem.split, "all")
        ]
    print_rows(_row(problem, settings.split is not None) for problem in problems)


COLUMNS = ("completion", "answer", "lang", "finish_reason", "question", "id", "correct", "extracted")
UNFINISHED = frozenset(
    {"length", "max_tokens", "model_length", "content_filter", "abort", "error", "tool_calls"}
)


class GradeSettings(TaskSettings):
    """Print each row of a file of replies with `correct` and `extracted` added."""

    data: Path
    """A file with the columns completion and answer, and optionally lang, finish_reason and task. A task
    may need more, such as tests or database."""
    lang: str | None = None
    """The language of rows that name none. By default it is told from the question or the reply."""


def _finish_reason(row: Mapping[str, Any]) -> FinishReason:
    name = (as_text(row.get("finish_reason"), "finish_reason") or "stop").lower()
    if name not in FINISHED | UNFINISHED:
        raise BadCell(f"'finish_reason' must be stop or length; got {name[:40]!r}")
    return FinishReason.STOP if name in FINISHED else FinishReason.LENGTH


def _verdict(placed: Row, settings: GradeSettings, scorer: Scorer) -> Verdict:
    row, completion = placed.cells, as_text(placed.required("completion"), "completion") or ""
    question = as_text(row.get("question"), "question") or ""
    lang = language_of(as_text(row.get("lang"), "lang") or settings.lang, question or completion)
    named = str(row.get("task")).strip().lower()
    # The column may name a subject instead, so only a near miss of a task's name is refused.
    if named not in TASKS and (meant := get_close_matches(named, TASKS, 1, 0.85)):
        raise BadCell(f"there is no task '{named}'. Did you mean '{meant[0]}'?")
    if re.search(r"\.py:\w+$", named):
        raise BadCell("a row's task cannot name a function. Give it as --scorer FILE.py:NAME")
    task = named if named in TASKS.keys() - {"choice", "agreement"} else "answer"
    problem = Problem(
        id=str(row.get("id", f"at {placed.place}")),
        question=question,
        answer="" if task == "answer" else without_thinking(verbatim(row.get("answer"), "answer")),
        lang=lang,
        row=row,
        task=task,
        tools=as_tools(row.get("tools")),
        response_format=as_response_format(row.get("response_format")),
    )
    if task in ("json", "tool_call", "sql") and not problem.answer:
        raise BadCell("the answer is empty")
    if task == "sql":
        problem = with_database(problem, None, str(settings.data))
    if task != "answer" or scorer.is_users(problem):
        scorer.check([problem])
        ending = Ending.FINISHED if _finish_reason(row) == FinishReason.STOP else Ending.CAP
        (score,) = scorer([(problem, Trajectory((Segment(completion, 0),), "graded", ending))])
        if isinstance(score, Failure):
            raise BadCell(score.reason)
        return Verdict(bool(score) if score in (0, 1) else score, None)  # type: ignore[arg-type]
    answer = gold_answer(as_text(placed.required("answer"), "answer") or "", lang)
    if not answer:
        raise BadCell("the answer is empty")
    return grade(completion, answer, lang, _finish_reason(row), question=question)


def _graded_rows(settings: GradeSettings) -> Iterator[dict[str, Any]]:
    scorer = load_scorer(settings)
    right = total = 0
    for row in read_rows(settings.data, COLUMNS):
        with errors_at(row.place):
            verdict = _verdict(row, settings, scorer)
        right, total = right + verdict.correct, total + 1
        yield {**row.cells, **verdict._asdict()}
    if not total:
        raise UserError(f"{settings.data} holds no replies.")
    note(f"{round(right, 2):,} of {total:,} correct")


def grade_command(argv: Sequence[str]) -> None:
    print_rows(_graded_rows(load_settings(GradeSettings, argv, positional=["data"])))
