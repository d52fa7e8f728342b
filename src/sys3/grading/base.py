"""What a task is. Each task is one file beside this one, and one row of `core.instructions.TASKS`."""

import ast
import json
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from sys3.config.data import TaskSettings
from sys3.core.thinking import split_thinking
from sys3.types import Failure, Problem

FINISHED = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "completed"})
"""The finish reasons, ours and other tools', of a reply that the model ended itself."""
NOT_JUDGED = "nothing"
"""In place of a task's name, it marks a problem with no gold answer whose replies only a judge could compare."""
_COMPARED_AS = "sys3_compared_as"
_MODE_TOKEN = re.compile(r"\s*<mode:[\w-]+>")
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|<(?:turn\||end_of_turn|eos)>|</s>\s*\Z")
_LANGUAGE = re.compile(r"[\w+-]{0,20}")


class Attempt(NamedTuple):
    problem: Problem
    text: str
    """A finished reply, with no mode token and no thinking."""


class TaskScorer:
    """The base class of the tasks. Grading, agreement and votes all use a task's `answer_in` and `same`.

    A task that has no answer to compare, such as one that runs tests, overrides `scores` instead.
    """

    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings

    def answer_in(self, problem: Problem, text: str) -> str | None:
        """The reply's whole answer, written so that it could be a gold answer. None if it gives none."""
        return None

    def same(self, problem: Problem, answer: str, reference: str) -> bool:
        """Whether an answer equals the reference, which is the gold or another reply's answer."""
        return answer == reference

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[float | Failure]:
        """A score from 0 to 1 for each attempt, or a `Failure` for one that could not be scored."""
        return [self._is_right(problem, text) for problem, text in attempts]

    def _is_right(self, problem: Problem, text: str) -> bool:
        answer = self.answer_in(problem, text)
        return bool(answer and problem.answer and self.same(problem, answer, problem.answer))

    def needs_baseline(self, problem: Problem) -> bool:
        """Whether the problem lacks a reference, so that its replies are compared with the baseline's."""
        return not problem.answer

    def check(self, problems: Sequence[Problem]) -> None:
        """Raises UserError for a problem that could not be scored."""

    def verdict_inputs(self, problem: Problem) -> Any:
        """What else a verdict depends on, such as the row's tests. A stored verdict is dropped when this changes."""
        return None


def visible_text(completion: str, finish_reason: str) -> str | None:
    """What a reply says after its mode token and its thinking. None if it was cut off, or only thought."""
    if finish_reason not in FINISHED:
        return None
    mode_token = _MODE_TOKEN.match(completion)
    answer = split_thinking(completion[mode_token.end() if mode_token else 0 :]).answer
    if "<" in answer:
        answer = answer.replace("<|begin_of_box|>", "\\boxed{").replace("<|end_of_box|>", "}")
        answer = _SPECIAL_TOKEN.sub("", answer)
    return answer.strip() or None


def with_reference(problem: Problem, answer: str, task: str) -> Problem:
    """The problem with one of the baseline's answers as its reference, which `task` will compare with."""
    return replace(problem, answer=answer, row={**problem.row, _COMPARED_AS: task})


def compared_as(problem: Problem) -> str | None:
    """The task that `with_reference` named. None for a problem with a reference of its own."""
    return problem.row.get(_COMPARED_AS)


def is_judged(problem: Problem) -> bool:
    return compared_as(problem) != NOT_JUDGED


def has_real_score(columns: Mapping[str, Any] | None) -> bool:
    """`is_judged` for a row of the outcome table. The score of a row that is not judged is a placeholder."""
    return not columns or columns.get("compared_as") != NOT_JUDGED


def named(problem: Problem) -> str:
    """Names the problem in a message. Its question is quoted, since an id may be only a hash."""
    return f"problem {problem.id} ({problem.question[:60]!r})"


def cell_of(problem: Problem, *names: str) -> Any:
    """The first of these columns that the problem's row fills, however its name is capitalised."""
    row = {str(key).strip().lower().replace(" ", "_"): value for key, value in problem.row.items()}
    return next((row[name] for name in names if row.get(name)), None)


def unpacked(cell: Any) -> Any:
    """The list or mapping that a text cell spells out, as JSON or as Python prints it. Else the cell itself."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            with suppress(*errors), warnings.catch_warnings(action="ignore"):
                return read(cell.strip())
    return cell


def code_blocks(text: str, *languages: str) -> list[str]:
    """The fenced blocks in one of `languages`, or else those that name none, or else the text itself.

    A fence that names a language always opens a block, since a token budget may have cut the one before short.
    """
    blocks: list[tuple[str, list[str]]] = []
    is_open = False
    for line in re.split(r"\r?\n", text):
        before, fence, language = line.rpartition("```")
        is_fence = fence and _LANGUAGE.fullmatch(language := language.strip().lower())
        if is_fence and not is_open and "```" in before:  # A whole block on one line.
            name, _, code = before.partition("```")[2].partition(" ")
            blocks.append((name, [code]) if name in languages else ("", [f"{name} {code}"]))
            continue
        if is_open:
            blocks[-1][1].append(before.rstrip("`") if is_fence else line)
        if is_fence and (is_open := bool(language) or not is_open):
            blocks.append((language, []))
    chosen = [lines for name, lines in blocks if name in languages] or [ls for name, ls in blocks if not name]
    codes = [textwrap.dedent("\n".join(lines)) for lines in chosen]
    # A reply that goes on from a fence in its prompt holds only the closing one.
    return [code for code in codes if code.strip()] or [text.strip("\n").removesuffix("```")]
