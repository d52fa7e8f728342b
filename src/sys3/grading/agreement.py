"""The task `agreement`: with no gold, a reply must give the commonest answer of the baseline mode.

This file compares short answers, and chooses another task for longer ones. `outcomes.verdicts` counts the votes.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from sys3.grading import answers_agree, extract_answer, last_box, marked_answer
from sys3.grading.base import TaskScorer, code_blocks
from sys3.grading.json import json_in
from sys3.grading.sql import query_in
from sys3.types import Problem

MOST_WORDS, MOST_CHARACTERS = 6, 80
"""A longer reply is prose, unless it marks its answer."""
_AT_MOST_A_UNIT = re.compile(r"[^\w\s,;]*(?: [^\W\d]+){0,2}\W*")


def _is_short(text: str) -> bool:
    return len(text) <= MOST_CHARACTERS and len(text.split()) <= MOST_WORDS


def _short_answer(problem: Problem, text: str) -> str | None:
    """A boxed or marked answer, or the whole of a short reply. None for prose."""
    lang, question = problem.lang, problem.question
    if problem.task == "choice":
        return extract_answer(text, lang, question=question, task="choice")
    if marked := marked_answer(text, lang):
        line = next((line for line in reversed(text.splitlines()) if marked in line), text)
        stated = re.split(r":\W*\s", line, maxsplit=1)[-1].strip()
        before, _, after = stated.rpartition(marked)
        # In "Answer: No, see [1]" the 1 is a fragment. Only a unit may stand beside a whole answer.
        has_words_before = stated != line.strip() and re.search(r"\w", before)
        if last_box(text) or (_AT_MOST_A_UNIT.fullmatch(after) and not has_words_before):
            return extract_answer(text, lang, question=question)
        text = stated
    return text if _is_short(text) else None


def _task_of_reply(problem: Problem, text: str) -> str:
    if "<tool_call>" in text:
        return "tool_call"
    with suppress(ValueError):
        data, block = json_in(text), code_blocks(text, "json")[-1].strip()
        # Brackets inside a sentence are more often a citation, such as [1], than a list.
        if (data and isinstance(data, dict)) or (
            isinstance(data, dict | list) and block[0] + block[-1] in ("[]", "{}")
        ):
            return "json"
    # Prose can start with "With" or "Select" too, but it ends in a full stop.
    if (query := query_in(text)) and re.search(r"(?is)\bselect\b.*\bfrom\b.*[^.!?]\Z", query[:10_000]):
        return "sql"
    if _short_answer(problem, text):
        return "answer"
    return "judge"


def task_of(problem: Problem, replies: Iterable[str]) -> str:
    """The task that suits a request, from its shape and from some replies, given without their thinking."""
    if problem.tools and not problem.tool_turns:
        return "tool_call"
    if (problem.response_format or {}).get("type") in ("json_object", "json_schema"):
        return "json"
    counts = Counter(_task_of_reply(problem, text.strip()) for text in replies if text.strip())
    return max(counts, key=counts.__getitem__, default="tool_call" if problem.tools else "agreement")


def majority(task: TaskScorer, problem: Problem, answers: Iterable[str | None]) -> str:
    """The commonest answer, or the earliest of those that tie. With no answers it is "", which no reply equals."""
    counts: Counter[str] = Counter()
    for answer in filter(None, answers):
        counts[next((seen for seen in counts if task.same(problem, answer, seen)), answer)] += 1
    return max(counts, key=counts.__getitem__, default="")


class AgreementScorer(TaskScorer):
    def answer_in(self, problem: Problem, text: str) -> str | None:
        return _short_answer(problem, text)

    def same(self, problem: Problem, answer: str, reference: str) -> bool:
        lang = problem.lang
        if answers_agree(answer, reference, lang):
            return True
        # "It is 8" gives the bare number 8. Two sentences never agree by a number that both mention.
        bare, sentence = sorted((answer, reference), key=len)
        is_number = re.fullmatch(r"-?[\d.,/]+", bare)
        return bool(is_number) and answers_agree(extract_answer(sentence, lang) or "", bare, lang)

    def needs_baseline(self, problem: Problem) -> bool:
        return True

    def verdict_inputs(self, problem: Problem) -> list[str]:
        return [problem.answer]
