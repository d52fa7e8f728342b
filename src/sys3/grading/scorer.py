"""The scorer that every stage calls. It hands each reply to a built-in task or to a user's function."""

import math
import pkgutil
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from sys3.config.data import TaskSettings
from sys3.core.instructions import TASKS
from sys3.core.storage import fingerprint
from sys3.core.user_code import load_named
from sys3.errors import UserError
from sys3.grading.base import NOT_JUDGED, Attempt, TaskScorer, compared_as, visible_text
from sys3.types import Ending, Failure, Problem, Trajectory


class UsersFunction(TaskScorer):
    """A `scorer` is called with a batch and returns scores. A `grader` is called with one reply and returns a bool."""

    def __init__(self, path: str, kind: Literal["grader", "scorer"] = "scorer") -> None:
        self._path, self._name, self._is_grader = path, f"the {kind} {path}", kind == "grader"
        self._function = load_named(path, kind)
        if not callable(self._function):
            raise UserError(f"{self._name} is not a function.")

    def needs_baseline(self, problem: Problem) -> bool:
        return False

    def verdict_inputs(self, problem: Problem) -> str | None:
        return None if self._is_grader else self._path

    def _call(self, subject: str, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except Exception as error:
            raise UserError(
                f"{self._name} failed on {subject}: {type(error).__name__}: {error}. It is called as "
                f"function({'completion, row' if self._is_grader else 'completions, rows'})."
            ) from None

    def _checked(self, problem: Problem, score: Any) -> float | Failure:
        got = f"problem {problem.id} got {reprlib.repr(score)}"
        is_number = isinstance(score, Real | np.bool_)
        if self._is_grader:
            if score not in (True, False):
                raise UserError(f"{self._name} must return True or False; {got}.")
            return bool(score)
        if score is None or (is_number and math.isnan(score)):
            return Failure(f"{self._name} gave no score")
        if not (is_number and 0 <= score <= 1):
            raise UserError(f"{self._name} must give scores from 0 to 1, or None; {got}.")
        return float(score)

    def scores(self, attempts: Sequence[Attempt]) -> list[float | Failure]:
        problems, texts = zip(*attempts, strict=True)
        rows = [
            {"id": p.id, "question": p.question, "answer": p.answer, "lang": p.lang, **p.row}
            for p in problems
        ]
        if self._is_grader:
            scores = list(map(self._call, (f"problem {problem.id}" for problem in problems), texts, rows))
        else:
            scores = self._call(f"the batch that starts at problem {problems[0].id}", list(texts), rows)
            scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(attempts):
            raise UserError(
                f"{self._name} must return a list of {len(attempts)} scores, one for each completion; "
                f"got {reprlib.repr(scores)}."
            )
        return list(map(self._checked, problems, scores))


class _NotJudged(TaskScorer):
    def scores(self, attempts: Sequence[Attempt]) -> list[Failure]:
        return [Failure("they have no gold answer, and only a judge could compare them")] * len(attempts)


def final_text(reply: Trajectory) -> str | None:
    """What a reply says after its thinking. None if it has no mode, was cut off, or only thought."""
    return visible_text(reply.last_turn, "stop") if reply.mode and reply.ending != Ending.CAP else None


class Scorer:
    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        self._tasks: dict[str, TaskScorer] = {NOT_JUDGED: _NotJudged(settings)}
        self._for_all: TaskScorer | None = None
        if path := settings.own_function:
            self._for_all = UsersFunction(path, "grader" if settings.grader else "scorer")

    def task_of(self, problem: Problem) -> TaskScorer:
        if self._for_all:
            return self._for_all
        name = compared_as(problem) or problem.task
        if name not in self._tasks:
            row = TASKS.get(name)
            task = pkgutil.resolve_name(row.scorer)(self._settings) if row else UsersFunction(name)
            self._tasks[name] = task
        return self._tasks[name]

    def is_users(self, problem: Problem) -> bool:
        """Whether a user's function scores the problem. It may have been edited since any stored verdict."""
        return self._for_all is not None or problem.task not in TASKS

    def needs_baseline(self, problem: Problem) -> bool:
        """Whether the problem has no reference, so that collection must take one from the baseline's replies."""
        return compared_as(problem) is not None or self.task_of(problem).needs_baseline(problem)

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses, before any work, what could not be scored."""
        by_task = defaultdict(list)
        for problem in problems:
            by_task[self.task_of(problem)].append(problem)
        for task, its_problems in by_task.items():
            task.check(its_problems)

    def verdict_inputs(self, problem: Problem) -> str | None:
        """A hash of the problem's tests, rubric, judge or reference. None if only the gold answer counts."""
        inputs = self.task_of(problem).verdict_inputs(problem)
        return inputs and fingerprint(problem.task, inputs)

    def __call__(self, replies: Sequence[tuple[Problem, Trajectory]]) -> list[float | Failure]:
        """A score from 0 to 1 for each reply, or a failure. A reply with no final text is wrong."""
        scores: list[float | Failure] = [False] * len(replies)
        # Equal replies to one problem are scored once. The key holds the row, which problems do not compare.
        places_by_task: dict[TaskScorer, dict[tuple[Attempt, int], list[int]]] = defaultdict(dict)
        for place, (problem, reply) in enumerate(replies):
            if text := final_text(reply):
                key = Attempt(problem, text), id(problem.row)
                places_by_task[self.task_of(problem)].setdefault(key, []).append(place)
        for task, places in places_by_task.items():
            attempts = [attempt for attempt, _ in places]
            for equal_places, score in zip(places.values(), task.scores(attempts), strict=True):
                for place in equal_places:
                    scores[place] = score
        return scores


def load_scorer(settings: TaskSettings) -> Scorer:
    return Scorer(settings)
