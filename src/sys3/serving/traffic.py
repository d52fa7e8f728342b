"""Reads served requests back out of the trace, and as the problems that they pose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sys3.core.types import FinishReason, Problem
from sys3.data.files.cells import BadCell
from sys3.data.problems.chats import as_chat, as_turns
from sys3.data.problems.entries import read_entry
from sys3.data.problems.settings import Source
from sys3.serving.steps import Observe, Reflect, Step, Think
from sys3.serving.store import Reply, StoredStep

_SOURCE = Source(path="traffic")


def _reply(entry: StoredStep, steps: Sequence[Step]) -> Reply:
    think, last = steps[0], steps[-1]
    assert isinstance(think, Think) and isinstance(last, Reflect) and entry.request
    calls = [(a, b) for a, b in pairwise(steps) if isinstance(a, Observe) and isinstance(b, Reflect)]
    observe, reading = calls[-1 if last.best_call is None else last.best_call]
    prompt = think.prompt or {}
    # The completions route has a text in place of a chat.
    in_place = (
        [{"role": "user", "content": prompt["prompt"]}] if isinstance(prompt.get("prompt"), str) else None
    )
    return Reply(
        request=entry.request,
        account=entry.account,
        messages=prompt.get("messages") or in_place,
        text=None if observe.error or observe.text is None else observe.text[observe.last_turn :],
        mode=reading.mode,
        price=think.trained_price,
        is_whole=observe.finish_reason == FinishReason.STOP,
        repeat=prompt.get("repeat", 0),
    )


def replies(entries: Iterable[StoredStep]) -> Iterator[Reply]:
    """The requests that have ended, if the model wrote anything for them."""
    begun: dict[str | None, list[Step]] = {}
    for entry in entries:
        step = entry.parsed()
        if isinstance(step, Think):
            begun[entry.request] = [step]
        elif entry.request in begun:
            begun[entry.request].append(step)
            if isinstance(step, Reflect) and step.stop:
                steps = begun.pop(entry.request)
                if step.tokens:
                    yield _reply(entry, steps)


def problem_of(reply: Reply, answer: str = "", task: str | None = None) -> Problem:
    """The problem that the reply answered. Its `row` is read as just that problem, in any file.

    Raises BadCell for a chat or an answer that a problem file cannot hold.
    """
    if not (turns := as_turns(reply.messages, "messages")):
        raise BadCell("its text was not stored")
    chat = as_chat(turns, "messages")
    # A question that spells out a chat would be read as that chat.
    question = (
        [{"role": "user", "content": chat.question}] if chat.question.startswith("[") else chat.question
    )
    context = {"system": chat.system, "history": list(chat.history)}
    row: dict[str, Any] = {"question": question, "answer": answer, "task": task}
    row |= {column: value for column, value in context.items() if value}
    entry = read_entry(row, reply.request, "", _SOURCE, _SOURCE.path, needs_answer=True)
    problem = entry.problem
    if entry.pick:
        answer = entry.pick.letters.get("letter") or entry.pick.letters["text"]
        problem = replace(problem, answer=answer)
    return replace(problem, row={"id": problem.id, **row, "answer": answer, "task": problem.task})
