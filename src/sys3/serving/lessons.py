"""Turns a gateway's traffic into a problem file: one row for each chat, however often it was asked."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from sys3.core.progress import note, warn
from sys3.core.prompts import inert
from sys3.core.storage import fingerprint
from sys3.core.types import Problem
from sys3.data.files.cells import BadCell
from sys3.serving.store import Feedback, Reply, Store
from sys3.serving.traffic import problem_of, replies
from sys3.tasks.grading.extraction import find_answer
from sys3.tasks.grading.graders import extract_answer, visible_text

OpenTask = Literal["agreement", "judge"]
_LONGEST_BARE_ANSWER = 40


def _answer_in(reply: Reply, problem: Problem) -> str | None:
    """What a reply would teach if it were right. A number that prose merely mentions is no answer."""
    text = visible_text(reply.text or "", "stop") if reply.is_whole else None
    if text is None or problem.task == "judge":
        return text
    if len(text) > _LONGEST_BARE_ANSWER and not find_answer(text, problem.lang, marked_only=True):
        return None
    return extract_answer(text, problem.lang, question=problem.question)


def _confirmed(heard: Sequence[Feedback], problem: Problem) -> str | None:
    """The latest answer that got full marks, and no less since."""
    scores: dict[str, float | None] = {}
    for each in heard:
        if answer := _answer_in(each.reply, problem):
            scores.pop(answer, None)
            scores[answer] = each.score
    return next((answer for answer in reversed(scores) if scores[answer] == 1), None)


class Lessons:
    def __init__(self, store: Store, name: str | None, task: OpenTask) -> None:
        self._store = store
        self._name = name
        self._task = task
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._disputed = 0

    def _read(self, reply: Reply) -> Problem | None:
        if self._name in (None, reply.account):
            try:
                problem = problem_of(reply, task=self._task)
                if reply.request.startswith("cmpl-") and inert(problem.question) != problem.question:
                    raise BadCell("its prompt is in the model's template already")
                return problem
            except BadCell as error:
                self._left_out[str(error)].append(reply.request)
        return None

    def _with_gold(self, reply: Reply, gold: str) -> Problem:
        return problem_of(reply, gold, "judge" if self._task == "judge" else None)

    def _labelled(self, problem: Problem, heard: Sequence[Feedback]) -> Iterator[dict[str, Any]]:
        golds = [each for each in heard if each.answer]
        self._disputed += len({each.answer for each in golds}) > 1
        last, kind = (golds or heard)[-1], "with only a score"
        if last.answer:
            try:
                problem, kind = self._with_gold(last.reply, last.answer), "with a gold answer"
            except BadCell:
                reason = "its answer is no short one; --task judge keeps it as the reference"
                self._left_out[reason].append(last.reply.request)
                return
        elif answer := _confirmed(heard, problem):
            with suppress(BadCell):
                problem, kind = (
                    self._with_gold(last.reply, answer),
                    "with the answer of a reply that scored 1",
                )
        self._counts[kind] += 1
        reply = last.reply
        told = {"id": reply.request, "score": last.counted, "mode": reply.mode, "price": reply.price}
        yield {**problem.row, "feedback": told}

    def rows(self, unlabelled_too: bool) -> Iterator[dict[str, Any]]:
        chats: dict[str, tuple[Problem, list[Feedback]]] = {}
        labelled = set()
        for each in self._store.feedback():
            labelled.add(each.reply.request)
            if problem := self._read(each.reply):
                chats.setdefault(fingerprint(problem.messages), (problem, []))[1].append(each)
        for chat in chats.values():
            yield from self._labelled(*chat)
        seen = set(chats)
        for reply in replies(self._store.entries()) if unlabelled_too else ():
            problem = None if reply.repeat or reply.request in labelled else self._read(reply)
            if problem and (key := fingerprint(problem.messages)) not in seen:
                seen.add(key)
                self._counts["with no feedback"] += 1
                yield dict(problem.row)

    def report(self) -> None:
        for reason, requests in self._left_out.items():
            warn(f"{len(requests):,} requests are left out; first {requests[0]}: {reason}.")
        if self._disputed:
            warn(f"{self._disputed:,} questions were given different gold answers. The latest is used.")
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._counts.items())
        note(f"{self._counts.total():,} problems{kinds and ': '}{kinds}.")
