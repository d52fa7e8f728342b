"""The tasks `answer` and `choice`: the reply must give the gold answer, or the right option.

The answer is in the reply's last box, after its last marker, or else in its last sentences. The search is told
the gold answer's kind and length, but never its value, so it cannot pick the right one from a list of guesses.

`grade` is the place to start. It calls `find_answer`, and then `same_answer`.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from sys3.errors import UserError
from sys3.grading.answers.comparison import LETTER, Kind, cleaned, kind_of, same_answer
from sys3.grading.answers.markers import (
    Box,
    Reply,
    after_retraction,
    before_commentary,
    is_a_check,
    last_box,
    last_markers,
)
from sys3.grading.answers.numbers import MEASURE, NUMBER_IN_WORDS
from sys3.grading.answers.passages import HEDGE, MAX_ANSWER_CHARACTERS, NEGATION, OR, simplified
from sys3.grading.answers.picks import (
    candidates_like,
    closing_pick,
    find_pick,
    last_chosen,
    letters_of,
    opening_pick,
    yes_or_no,
)
from sys3.grading.answers.text import Shape, as_json, closing_words, opening_words
from sys3.grading.answers.values import Sought, closing_value, opening_value, rival_after, same_value
from sys3.grading.base import Attempt, TaskScorer, visible_text

_MARKED_NUMBER = re.compile(r"(?:####|A:|(?:Final answer|Answer|Đáp số):) ?(-?[0-9]{1,40}(?:\.[0-9]+)?)")
"""The most common last line. Only for speed: the full reading finds the same number."""
_LOOK_ALIKES = re.compile(r"[\xa0\u2000-\u200a\u202f\u3000\uff01-\uff5e\U0001d400-\U0001d7ff]+")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{1,100}>>")
_ANSWER_FIELDS = ("final_answer", "answer", "result")
_BETWEEN_BOXES = re.compile(rf"[$ ]*(?:,|,? ?(?P<or>{OR})|,? ?(?:and|và))[$ ]*(?:[a-z] ?= ?)?", re.IGNORECASE)
_OPTION_LABEL = re.compile(r"^\**(?:\([A-Z]\)|[A-Z][.)])\** (?=\S)")
_ANY_UNIT = re.compile(
    r"""["'](?![a-z])|(?: ?°|[ /]?(?!(?:in(?= (?!long|wide|tall|high|deep)\S)|on|at|to|for|from|of|and|or|is|are"""
    r"|was|after|because|since|so|which|each|left|remain\w*|total|altogether|now|that|with|by|as|if|when)\b)"
    r"[^\W\d_]++(?:\^?\{?[23]\}?)?){1,3}"
)
_UNIT_OF_MEASURE = re.compile(rf" ?(?:square |cubic )?{MEASURE}(?:/{MEASURE}|\^\{{?[23]\}}?)*")
_LETTER_FIRST = re.compile(
    r"\$?(?:[Oo]ption |[Cc]hoice )?(?:\([A-Z]\)|[A-Z](?!, ?[A-Z]\b)(?:[.,):$\n]| or |$| because| since| [-—(]))"
)
_VERDICT_FIRST = re.compile(r"\**(?:yes|no|true|false)\**(?:[,.!:;…\n]| [-—] |$)", re.IGNORECASE)
_ABSTENTION = re.compile(
    r"(?:it is |it's )?(?:unknown|uncertain|undetermined|unanswerable|maybe|not given"
    r"|(?:not enough|insufficient) info(?:rmation)?|cannot be determined)(?= ?(?:$|[\n.,;/(]|[-—] ))",
    re.IGNORECASE,
)
_SENTENCE = re.compile(
    r"\b(?:is|are|was|has|have|of|in|for|to|the|so|or|each|per|because|since|là|có)\b|[=\\(]|\. "
)


class Verdict(NamedTuple):
    correct: bool
    extracted: str | None
    """The answer that the reply commits to, if any."""


def _normalised(text: str) -> str:
    """The text with plain characters and line ends, and without GSM8K's notes such as <<3+4=7>>."""
    if not text.isascii():
        # Only look-alikes: NFKC on the whole text would turn 2² into 22. Ð is often typed for Đ.
        text = _LOOK_ALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        text = unicodedata.normalize("NFC", text).replace("Ð", "Đ")
    text = text.replace("\r\n", "\n").replace("</answer> or <answer>", " or ")
    return _CALCULATOR_NOTE.sub("", text).strip()


def _with_json_field(text: str, gold: str | None) -> str:
    """A reply that ends in a JSON object is read by its answer field, unless the gold answer is JSON too."""
    fields = as_json(text.rpartition("```json")[2].strip("`\n ")) if text.endswith(("}", "```")) else None
    if not isinstance(fields, dict) or isinstance(as_json(gold or ""), dict):
        return text
    values = [value for name in _ANSWER_FIELDS for key, value in fields.items() if key.lower() == name]
    if not values and not (gold and len(fields) == 1):
        return text
    value = (values or [*fields.values()])[0]
    return f"<answer>{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}</answer>"


def _boxed(text: str, box: Box, sought: Sought) -> str:
    """The box's content, together with the boxes before it and the alternative or the unit after it."""
    before, contents, joint = text[max(0, box.start - MAX_ANSWER_CHARACTERS) : box.start], [box.content], ", "
    while (earlier := last_box(before)) and (
        link := _BETWEEN_BOXES.fullmatch(simplified(before[earlier.end :]))
    ):
        contents.insert(0, earlier.content)
        before, joint = before[: earlier.start], " or " if link["or"] else joint
    if not all(
        same_value(simplified(content), simplified(box.content), sought.lang) for content in contents[:-1]
    ):
        return joint.join(contents)
    rest = re.sub(r"^ ?(?:\$+|\\[)\]])", "", text[box.end : box.end + 80])  # without the formula's end
    if not HEDGE.search(rest):
        unit = sought.unit is _ANY_UNIT and box.content[-1].isdigit() and _UNIT_OF_MEASURE.match(rest)
        return box.content + (unit[0] if unit else "")
    if LETTER.fullmatch(cleaned(box.content)):
        return box.content + rest
    rival = rival_after(box.content, rest, sought)
    return f"{box.content} or {rival}" if rival else box.content


def _abstention(reply: Reply) -> str | None:
    """An answer such as "unknown", which many data sets allow beside yes and no, or beside a number.

    The other readers would skip the word, so that "unknown (yes)" would earn two of three possible golds.
    """
    lines = reply.statement.split("\n")
    line = simplified(lines[0 if reply.is_marked else -1][:80])
    found = _ABSTENTION.match(line)
    return found[0] if found and (reply.is_marked or len(line.split()) <= 5) else None


def _find_text(reply: Reply, gold: str, question: str) -> str | None:
    text, boxed, marker = reply.text, reply.boxed, reply.marker
    shape, limit = Shape.of(gold), 2 * max(MAX_ANSWER_CHARACTERS, len(gold))
    if marker:
        is_tagged = marker.name == "<answer>" and "</answer>" in text[marker.start :]
        words = opening_words(marker.rest[:limit], shape, question, is_enclosed=is_tagged)
        if not boxed or (words and shape.fits(words) and not LETTER.fullmatch(words)):
            return words
    if boxed:
        return opening_words(boxed, shape, question, is_enclosed=True)
    first_line = text[:limit].partition("\n")[0] + "\n\n" if len(text) > limit else ""
    return closing_words(first_line + text[-limit:], shape, question)


def _find_value(reply: Reply, sought: Sought) -> str | None:
    if not (marker := reply.marker):
        return reply.boxed or closing_value(reply.text, sought)
    rest = _OPTION_LABEL.sub("", marker.rest[:MAX_ANSWER_CHARACTERS])
    if marker.name == "<answer>" and re.fullmatch(r"\d[\w.\n]*", rest):
        return ", ".join(rest.split())  # in a tag, every line is part of the answer
    working = reply.text[max(0, marker.start - 200) : marker.start]
    return opening_value(rest, working, sought, reply.boxed, marker.is_label)


def _find_like_text(reply: Reply, gold: str, sought: Sought) -> str | None:
    """The answer for a gold that is text: a label, a yes or no, or any other words."""
    statement = reply.statement.partition("\n\n")[0] if reply.marker else reply.statement
    if candidates := candidates_like(gold, statement):
        return _abstention(reply) or find_pick(reply._replace(markers=reply.markers[:1]), candidates)
    words = _find_text(reply, gold, sought.question)
    # A code or a time that a sentence only mentions is found as a formula would be.
    is_in_a_sentence = words and not Shape.of(gold).fits(words) and re.search("[a-z]{2} ", words)
    if is_in_a_sentence and gold[:1].isdigit() and not reply.boxed:
        return _find_value(reply, sought)
    return words


# With no gold answer, the looks of the reply must tell what kind of answer it gives.


def _evident_answer(statement: str, line: str, lang: str) -> str | None:
    """An answer whose looks tell its kind: JSON, a yes or no, or a line such as "14 March" or "A, C"."""
    if as_json(unfenced := statement.removeprefix("```json").strip("`\n ")) is not None:
        return unfenced
    if _VERDICT_FIRST.match(statement) and (verdict := opening_pick(statement, yes_or_no())):
        return verdict
    is_bare = len(line) < 200 and re.search(r"\d|^[A-Z], ?[A-Z]\b", line) and not _SENTENCE.search(line)
    return cleaned(line) if is_bare and kind_of(line, lang) is Kind.TEXT else None


def _marked_of_any_kind(reply: Reply, sought: Sought) -> str | None:
    boxed, marker = reply.boxed, reply.marker
    statement = marker.rest[:MAX_ANSWER_CHARACTERS].strip() if marker else boxed
    if _LETTER_FIRST.match(simplified(statement)) and (letter := opening_pick(statement, letters_of(""))):
        return letter
    if not marker:
        return boxed
    line = statement.partition("\n")[0] if re.search("[a-z]{3}", statement) else statement
    if evident := _evident_answer(statement, "" if boxed else line, sought.lang):
        return evident
    if not boxed and re.fullmatch(r"[^\W\d]{3}[^\d$\\=]*", line) and not NUMBER_IN_WORDS.search(line):
        return opening_words(statement, Shape())
    value = _find_value(reply, sought)
    return value or (None if re.search(r"\d", statement) else opening_words(statement, Shape()))


def _unmarked_of_any_kind(text: str, sought: Sought) -> str | None:
    """A letter or a word counts only if it stands out, or if the reply has no value."""
    line = text.rpartition("\n")[2]
    found = (
        (_LETTER_FIRST.match(simplified(line[:80])) and closing_pick(text, letters_of("")))
        or _evident_answer(text, line if line == text and len(text.split()) <= 3 else "", sought.lang)
        or (not re.fullmatch(r"\*\*[^\d*]+\*\*\.?", line) and closing_value(text, sought))
        or last_chosen(text, letters_of(""))
    )
    if found or "$" in line:
        return found or closing_value(text, sought._replace(is_number=False))
    # Two replies that say "hello there" or "I cannot tell" have not agreed on an answer.
    phrase = closing_words(text[-2 * MAX_ANSWER_CHARACTERS :], Shape()) or ""
    phrase = _evident_answer(phrase, "", sought.lang) or phrase
    is_chatter = " " in phrase and phrase == text.rstrip(".!") and not phrase.istitle() and "," not in phrase
    return None if is_chatter or len(phrase.split()) > 3 or NEGATION.search(phrase) else phrase or None


def _sought(like: str | None, lang: str, question: str, marked_only: bool) -> Sought:
    """A number keeps its unit if the gold has one. With no gold, it keeps only a unit of measure."""
    if like is None:
        return Sought(lang, question, unit=None if marked_only else _UNIT_OF_MEASURE)
    is_number = kind_of(like, lang) is Kind.NUMBER
    has_unit = is_number and like.strip("-0123456789.,/ ")
    return Sought(lang, question, is_number, _ANY_UNIT if has_unit else None)


def find_answer(
    text: str, lang: str, marked_only: bool = False, *, like: str | None = None, question: str = ""
) -> str | None:
    """The reply's answer of the same kind as the gold `like`, or of any kind if there is no gold.

    With `marked_only`, an answer counts only in a box or after a marker.
    """
    kind = None if like is None else kind_of(like, lang)
    if kind in (Kind.NUMBER, None) and (plain := _MARKED_NUMBER.fullmatch(text, text.rfind("\n") + 1)):
        return plain[1]
    text = _normalised(text if marked_only else after_retraction(text))
    if len(body := before_commentary(text)) < len(text):
        found = find_answer(body, lang, marked_only, like=like, question=question)
        if found and (kind is not Kind.TEXT or Shape.of(like or "").fits(found)):
            return found

    text, sought = _with_json_field(text, like), _sought(like, lang, question, marked_only)
    box = last_box(text)
    if box and box.content:
        box = box._replace(content=_boxed(text, box, sought))
    allow_checks = kind is Kind.TEXT and is_a_check(like or "")
    reply = Reply(text, box, last_markers(text, box, allow_checks))

    if kind is Kind.LETTER:
        return find_pick(reply, letters_of(question, lang))
    if not reply.is_marked and (marked_only or box):  # an empty or unclosed box takes back all before it
        return None
    if like is None:
        return _marked_of_any_kind(reply, sought) if reply.is_marked else _unmarked_of_any_kind(text, sought)
    if kind is Kind.TEXT:
        return _find_like_text(reply, like, sought)
    return _abstention(reply) or _find_value(reply, sought)


def marked_answer(text: str, lang: str = "en") -> str | None:
    """The answer that the text gives in a box or after a marker such as `Answer:`. None for plain prose."""
    return find_answer(text, lang, marked_only=True)


def _is_choice(task: str) -> bool:
    if task not in ("answer", "choice"):
        raise UserError(f"the built-in grader's task is answer or choice; got {task[:40]!r}.")
    return task == "choice"


def extract_answer(
    completion: str,
    lang: str = "en",
    finish_reason: str = "stop",
    *,
    question: str = "",
    task: str = "answer",
) -> str | None:
    """The answer that a reply commits to, with no gold answer to go by. Compare two with `answers_agree`.

    It is an option's letter if the task is `choice`, or if the question has lettered options.
    """
    text = visible_text(completion, finish_reason)
    if text is None:
        return None
    if _is_choice(task):
        return find_answer(text, lang, like="A", question=question)
    letter = letters_of(question, lang).options and find_answer(text, lang, like="A", question=question)
    return letter or find_answer(text, lang, question=question)


def grade(
    completion: str,
    answer: str,
    lang: str = "en",
    finish_reason: str = "stop",
    *,
    question: str = "",
    task: str = "answer",
) -> Verdict:
    """Whether a reply gives `answer`. A hedged, unfinished or thinking-only reply never does.

    For the task `choice`, `answer` is a letter, and `question` may hold the options as lines "A. text".
    """
    if "\n" in answer:  # perhaps a worked solution
        answer = marked_answer(answer, lang) or answer
    is_choice = _is_choice(task) or kind_of(answer, lang) is Kind.LETTER
    letter = cleaned(answer[:40]).strip("()").upper() if is_choice else ""
    if is_choice and not re.fullmatch("[A-Z]", letter):
        raise UserError(f"a multiple-choice answer must be a letter from A to Z; got {answer[:40]!r}.")
    text = visible_text(completion, finish_reason)
    repeats_the_question = text == question.strip() and text != answer
    if text is None or repeats_the_question:
        return Verdict(False, None)
    extracted = find_answer(text, lang, like=letter or answer, question=question)
    if is_choice:
        return Verdict(extracted == letter, extracted)
    if extracted is not None and same_answer(extracted, answer, lang, question):
        return Verdict(True, extracted)
    # A reply that is nothing but the answer needs no reading, whatever its form.
    if (whole := text.rstrip(".")) and whole == answer.strip().rstrip("."):
        return Verdict(True, text)
    return Verdict(False, extracted)


class GoldScorer(TaskScorer):
    def scores(self, attempts: Sequence[Attempt]) -> list[bool]:
        return [
            grade(text, problem.answer, problem.lang, question=problem.question, task=problem.task).correct
            for problem, text in attempts
        ]
