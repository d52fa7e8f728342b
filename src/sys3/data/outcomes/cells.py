"""Reads the cells that only outcome tables have: scores, token counts and probes."""

import json
import math
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from sys3.core.types import Probe
from sys3.data.files.cells import BadCell, as_text

_VERDICTS = {
    **dict.fromkeys(["true", "yes", "y", "t", "đúng"], True),
    **dict.fromkeys(["false", "no", "n", "f", "sai"], False),
}
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_PROBE_KEYS = {"at", "tokens", "correct"}
MAX_TOKENS = 1e12


@dataclass(frozen=True, slots=True)
class WrittenProbe(Probe):
    """With its reply: the first so many `characters` of the row's completion, and then `text`."""

    characters: int = 0
    text: str = ""

    def reply(self, completion: str) -> str:
        return completion[: self.characters] + self.text


def _number(value: Any) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan


def as_score(value: Any) -> float:
    """A boolean where it is 0 or 1."""
    if type(value) is bool:
        return value
    score = _VERDICTS.get(str(value).strip().lower(), _number(value))
    if not 0 <= score <= 1:
        raise BadCell(
            f"'correct' must be true, false or a score from 0 to 1; got {reprlib.repr(value)}. "
            "Give one row per sample, and leave out samples that failed"
        )
    return bool(score) if score in (0, 1) else score


def as_token_count(value: Any, column: str = "tokens") -> float:
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    text = str(value).strip()
    if isinstance(value, str) and _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise BadCell(
            f"'{column}' is {text}, which can be read two ways. Write it with no thousands separator, "
            "or with a fourth decimal"
        )
    count = _number(text)
    if not 0 <= count <= MAX_TOKENS:
        raise BadCell(f"'{column}' must be a number from 0 to {MAX_TOKENS:g}; got {reprlib.repr(value)}")
    return int(count) if count.is_integer() else count


def _probe(value: dict[str, Any]) -> Probe:
    at = as_token_count(value["at"], "at")
    if at < 1 or at != int(at):
        raise BadCell(f"'at' must be a whole number of tokens, 1 or more; got {at}")
    answer = as_text(value.get("answer"), "answer")
    fields = int(at), as_token_count(value["tokens"]), as_score(value["correct"]), answer
    if type(value.get("characters")) is int and isinstance(value.get("text"), str):
        return WrittenProbe(*fields, value["characters"], value["text"])
    return Probe(*fields)


def as_probes(value: Any) -> list[Probe] | None:
    """In order of `at`, or None for an empty cell. A spreadsheet holds the list as JSON text."""
    if not isinstance(value, list | dict) and (value := as_text(value, "probes")) is None:
        return None
    try:
        listed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list) or not all(
        isinstance(p, dict) and p.keys() >= _PROBE_KEYS for p in listed
    ):
        raise BadCell(
            """'probes' must be a JSON list such as [{"at": 500, "tokens": 10, "correct": true}]; """
            f"got {reprlib.repr(value)}"
        )
    try:
        probes = sorted(map(_probe, listed), key=lambda probe: probe.at)
    except BadCell as error:
        raise BadCell(f"in 'probes', {error}") from None
    if len({probe.at for probe in probes}) < len(probes):
        raise BadCell("two of the 'probes' have the same 'at'")
    return probes
