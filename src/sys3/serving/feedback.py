"""Takes a score or a gold answer for a served reply, and turns served requests into problems to train on."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from sys3.config.data import Source, TaskSettings
from sys3.core.progress import note, warn
from sys3.core.prompts import inert
from sys3.core.storage import fingerprint
from sys3.errors import UserError
from sys3.grading import extract_answer
from sys3.grading.scorer import final_text, load_scorer
from sys3.problems.entries import entry_of
from sys3.problems.fields import as_chat, as_turns
from sys3.problems.rows import BadCell, Row, as_text
from sys3.serving.protocol import ApiError, refusal
from sys3.serving.steps import Observe, Reflect, Step, Think
from sys3.serving.store import Feedback, Reply, Store, StoredStep
from sys3.types import NO_MODE, Ending, Failure, FinishReason, Problem, Segment, Trajectory

OpenTask = Literal["agreement", "judge"]
_SOURCE = Source(path="traffic")


def _replies(entries: Iterable[StoredStep]) -> Iterator[Reply]:
    """The requests that have ended, if the model wrote anything for them."""
    begun: defaultdict[str | None, list[Step]] = defaultdict(list)
    for entry in entries:
        begun[entry.request].append(last := entry.parsed())
        if not (isinstance(last, Reflect) and last.stop):
            continue
        think, *steps = begun.pop(entry.request)
        if not (isinstance(think, Think) and last.tokens):
            continue
        calls = [(a, b) for a, b in pairwise(steps) if isinstance(a, Observe) and isinstance(b, Reflect)]
        observe, reflect = calls[-1 if last.best_call is None else last.best_call]
        prompt = think.prompt or {}
        text = prompt.get("prompt")  # /v1/completions has a text in place of a chat.
        yield Reply(
            request=str(entry.request),
            account=entry.account,
            messages=[{"role": "user", "content": text}] if isinstance(text, str) else prompt.get("messages"),
            text=None if observe.error or observe.text is None else observe.text[observe.last_turn :],
            mode=reflect.mode,
            price=think.trained_price,
            is_whole=observe.finish_reason == FinishReason.STOP,
            tools=prompt.get("tools"),
            response_format=prompt.get("constraint", {}).get("response_format"),
            repeat=prompt.get("repeat", 0),
        )


def _trajectory(reply: Reply) -> Trajectory:
    """The reply as the scorer takes it."""
    ending = Ending.FINISHED if reply.is_whole else Ending.CAP
    return Trajectory((Segment(reply.text or "", 0),), reply.mode or NO_MODE, ending)


def _problem(reply: Reply, answer: str = "", task: str | None = None) -> Problem:
    """The problem that the reply answered. Its `row`, written to a problem file, is read back as the same problem.

    Raises BadCell for a chat or an answer that a problem file cannot hold.
    """
    if not (turns := as_turns(reply.messages, "messages")):
        raise BadCell("its text was not stored")
    chat = as_chat(turns, "messages")
    row: dict[str, Any] = {"question": chat.question, "answer": answer, "task": task}
    if chat.question.startswith("["):  # A question that spells out a chat would be read as that chat.
        row["question"] = [{"role": "user", "content": chat.question}]
    context = {"system": chat.system, "history": [*chat.history], "tool_turns": [*chat.tool_turns]}
    request = {"tools": reply.tools, "response_format": reply.response_format}
    row |= {column: value for column, value in {**context, **request}.items() if value}
    entry = entry_of(Row(row, reply.request), _SOURCE, _SOURCE.path, needs_answer=True)
    problem = entry.problem
    if entry.pick:
        answer = entry.pick.letters.get("letter") or entry.pick.letters["text"]
        problem = replace(problem, answer=answer)
    return replace(problem, row={"id": problem.id, **row, "answer": answer, "task": problem.task})


class FeedbackBody(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """The body of POST /v1/feedback. A field that is absent stays as it was, and null withdraws it."""

    id: str = Field(min_length=1, max_length=200)
    index: int | None = Field(None, ge=0)
    score: float | None = Field(None, ge=0, le=1, strict=False)
    answer: str | None = Field(None, min_length=1, max_length=100_000)

    @field_validator("answer", mode="before")
    @classmethod
    def _as_text(cls, answer: object) -> object:
        return as_text(answer, "answer") or "" if isinstance(answer, str | int | float) else answer


def record(
    store: Store, account: str, body: FeedbackBody, store_text: bool
) -> list[tuple[Feedback, Feedback]]:
    """Stores the feedback, and returns each choice's feedback before and after."""
    if not (given := body.model_dump(include={"score", "answer"}, exclude_unset=True)):
        raise refusal("score", "or 'answer' is required.", "missing_required_parameter")
    changes = []
    for before in _chosen(_choices(store, account, body.id), body):
        reply = before.reply
        if not (store_text or before.time):
            reply = replace(reply, messages=None, text=None, tools=None, response_format=None)
        if body.answer is not None and not (store_text and reply.messages):
            raise refusal("answer", "cannot be used: the gateway did not store the question. Send a score.")
        after = replace(before, reply=reply, time=time.time(), **given)
        if after.answer != before.answer:
            after = replace(after, graded=_graded(reply, after.answer))
        changes.append((before, after))
    with store.transaction():
        for _, after in changes:
            store.put_feedback(after)
    return changes


def _choices(store: Store, account: str, id: str) -> dict[int, Feedback]:
    """The feedback so far, which may be empty, on each choice of the reply `id`."""
    if len(id) <= 32:  # No id is so short, and a bare prefix would match every reply.
        return {}
    with store.transaction(write=False):
        entries = [entry for entry in store.entries_of(id) if entry.account == account]
        stored = [each for each in store.feedback(id) if each.reply.account == account]
        if any(map(store.is_open, {entry.request for entry in entries})):
            raise ApiError(409, "reply_not_finished", "That reply is still being written.", "id")
    found = [*(Feedback(reply, time=0) for reply in _replies(entries)), *stored]
    choices = {int(each.reply.request.removeprefix(id).lstrip("-") or 0): each for each in found}
    for index, each in choices.items():
        if not each.reply.messages and (first := choices.get(index - each.reply.repeat)):
            prompt = {key: getattr(first.reply, key) for key in ("messages", "tools", "response_format")}
            choices[index] = replace(each, reply=replace(each.reply, **prompt))
    return choices


def _chosen(choices: dict[int, Feedback], body: FeedbackBody) -> list[Feedback]:
    """A score is about one choice. A gold answer may be about all choices of one prompt."""
    if not choices:
        # Another key's id gets the same message, which therefore reveals nothing about that reply.
        message = "This key has no reply with that id. It may have been pruned from the log."
        raise ApiError(404, "reply_not_found", message, "id")
    if body.index is not None:
        if body.index not in choices:
            raise refusal("index", f"must be one of the reply's choices: {sorted(choices)}.")
        return [choices[body.index]]
    prompts = {str(each.reply.messages) for each in choices.values()}
    if len(prompts) > 1 or (len(choices) > 1 and body.score is not None):
        raise refusal("index", "must say which of the reply's choices this is about.")
    return [choices[index] for index in sorted(choices)]


def _graded(reply: Reply, answer: str | None) -> float | None:
    """The reply's score against a gold answer. None if the scorer cannot tell, as when it would need a judge."""
    if answer is not None and reply.text is not None:
        with suppress(BadCell, UserError):
            (score,) = load_scorer(TaskSettings())([(_problem(reply, answer), _trajectory(reply))])
            return None if isinstance(score, Failure) else float(score)
    return None


class TrafficProblems:
    """Turns the log into the rows of a problem file, with one row for each distinct request."""

    def __init__(self, store: Store, account: str | None, task: OpenTask) -> None:
        self._store, self._account, self._task = store, account, task
        self._scorer = load_scorer(TaskSettings())
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._disputed = 0

    def rows(self, unlabelled_too: bool) -> Iterator[dict[str, Any]]:
        problems: dict[str, Problem] = {}
        feedback: defaultdict[str, list[Feedback]] = defaultdict(list)
        labelled = set()
        for each in self._store.feedback():
            labelled.add(each.reply.request)
            if problem := self._unlabelled(each.reply):
                problems.setdefault(key := _request_key(problem), problem)
                feedback[key].append(each)
        for key, problem in problems.items():
            yield from self._labelled(problem, feedback[key])
        seen = set(problems)
        for reply in _replies(self._store.entries()) if unlabelled_too else ():
            problem = None if reply.repeat or reply.request in labelled else self._unlabelled(reply)
            if problem and (key := _request_key(problem)) not in seen:
                seen.add(key)
                self._counts["with no feedback"] += 1
                yield dict(problem.row)

    def _unlabelled(self, reply: Reply) -> Problem | None:
        if self._account not in (None, reply.account):
            return None
        try:
            problem = _problem(reply, task=self._task)
            if reply.request.startswith("cmpl-") and inert(problem.question) != problem.question:
                raise BadCell("its prompt is in the model's template already")
        except BadCell as error:
            self._left_out[str(error)].append(reply.request)
            return None
        return problem

    def _labelled(self, problem: Problem, feedback: Sequence[Feedback]) -> Iterator[dict[str, Any]]:
        golds = [each for each in feedback if each.answer]
        self._disputed += len({each.answer for each in golds}) > 1
        last, kind = (golds or feedback)[-1], "with only a score"
        if answer := last.answer or self._confirmed_answer(problem, feedback):
            try:
                problem = _problem(last.reply, answer, "judge" if self._task == "judge" else None)
                kind = "with a gold answer" if golds else "with the answer of a reply that scored 1"
            except BadCell:
                if golds:
                    reason = "its answer is not a short one; --task judge keeps it as the reference"
                    self._left_out[reason].append(last.reply.request)
                    return
        self._counts[kind] += 1
        reply = last.reply
        summary = {"id": reply.request, "score": last.counted, "mode": reply.mode, "price": reply.price}
        yield {**problem.row, "feedback": summary}

    def _confirmed_answer(self, problem: Problem, feedback: Sequence[Feedback]) -> str | None:
        """The latest answer that scored 1, and has not scored less since."""
        doubted = set()
        for each in reversed(feedback):
            answer = final_text(_trajectory(each.reply))
            if answer and self._task != "judge":
                # The agreement task tells a short answer from prose, which merely mentions its numbers.
                is_short = self._scorer.task_of(problem).answer_in(problem, answer)
                answer = extract_answer(answer, problem.lang, question=problem.question) if is_short else None
            if answer and each.score == 1 and answer not in doubted:
                return answer
            doubted.add(answer)
        return None

    def report(self) -> None:
        for reason, requests in self._left_out.items():
            warn(f"{len(requests):,} requests are left out; first {requests[0]}: {reason}.")
        if self._disputed:
            warn(f"{self._disputed:,} questions were given different gold answers. The latest is used.")
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._counts.items())
        note(f"{self._counts.total():,} problems{kinds and ': '}{kinds}.")


def _request_key(problem: Problem) -> str:
    return fingerprint(problem.messages, problem.tools, problem.response_format)
