"""Reads and writes outcome tables. A run's replies can fill gigabytes, so they can stay on disk until they are read."""

import math
import os
import re
import reprlib
import sys
import tempfile
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any

from sys3.core.progress import warn
from sys3.core.storage import check_format, read_jsonl, write_jsonl
from sys3.errors import UserError
from sys3.grading import FINISHED
from sys3.grading.base import unpacked
from sys3.problems.files import read_rows
from sys3.problems.rows import THOUSANDS_OR_DECIMAL, BadCell, Row, as_split, as_text, refuse
from sys3.types import Ending, Outcome, Probe, Problem

OUTCOMES_FILE = "outcomes.jsonl"
MAX_MODES = 256
MAX_TOKENS = 1e12

_VERDICTS = {
    **dict.fromkeys(["true", "yes", "y", "t", "đúng"], True),
    **dict.fromkeys(["false", "no", "n", "f", "sai"], False),
}


@dataclass(frozen=True, slots=True)
class WrittenProbe(Probe):
    """A probe that keeps its reply: the first `characters` characters of the row's completion, then `text`."""

    characters: int = 0
    text: str = ""

    def reply(self, completion: str) -> str:
        return completion[: self.characters] + self.text


def _number(value: Any) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan


def _score(value: Any, column: str) -> float:
    """A score from 0 to 1. Exactly 0 or 1 becomes a boolean."""
    if type(value) is bool:
        return value
    score = _VERDICTS.get(str(value).strip().lower(), _number(value))
    if not 0 <= score <= 1:
        raise BadCell(
            f"'{column}' must be true, false or a score from 0 to 1; got {reprlib.repr(value)}. "
            "Give one row per sample, and leave out samples that failed"
        )
    return bool(score) if score in (0, 1) else score


def _token_count(value: Any, column: str) -> float:
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    if isinstance(value, str) and THOUSANDS_OR_DECIMAL.fullmatch(value.strip()):
        raise BadCell(
            f"'{column}' is {value.strip()}, which can be read two ways. Write it with no thousands separator, "
            "or with a fourth decimal"
        )
    count = _number(value)
    if not 0 <= count <= MAX_TOKENS:
        raise BadCell(f"'{column}' must be a number from 0 to {MAX_TOKENS:g}; got {reprlib.repr(value)}")
    return int(count) if count.is_integer() else count


def _text(value: Any, column: str) -> str | None:
    """Equal texts share their memory, since most of a large table is repeats."""
    text = as_text(value, column)
    return text and sys.intern(text)


def _name(value: Any, column: str) -> str:
    if not (name := _text(value, column)):
        raise BadCell(f"'{column}' is empty")
    return name


def _ending(value: Any, column: str) -> str:
    try:
        return Ending(str(value).strip().lower()).value
    except ValueError:
        raise BadCell(f"'{column}' must be finished, forced or cap; got {reprlib.repr(value)}") from None


def _probe(value: dict[str, Any]) -> Probe:
    at = _token_count(value["at"], "at")
    if at < 1 or at != int(at):
        raise BadCell(f"'at' must be a whole number of tokens, 1 or more; got {at}")
    tokens, correct = _token_count(value["tokens"], "tokens"), _score(value["correct"], "correct")
    answer = _text(value.get("answer"), "answer")
    if type(value.get("characters")) is int and isinstance(value.get("text"), str):
        return WrittenProbe(int(at), tokens, correct, answer, value["characters"], sys.intern(value["text"]))
    return Probe(int(at), tokens, correct, answer)


def _probes(value: Any, column: str) -> tuple[Probe, ...]:
    """In order of `at`. A spreadsheet holds the list as JSON text."""
    listed, keys = unpacked(value), {"at", "tokens", "correct"}
    if not isinstance(listed, list) or not all(isinstance(p, dict) and p.keys() >= keys for p in listed):
        example = '[{"at": 500, "tokens": 10, "correct": true}]'
        raise BadCell(f"'{column}' must be a JSON list such as {example}; got {reprlib.repr(value)}")
    try:
        probes = sorted(map(_probe, listed), key=lambda probe: probe.at)
    except BadCell as error:
        raise BadCell(f"in '{column}', {error}") from None
    if len({probe.at for probe in probes}) < len(probes):
        raise BadCell(f"two of the '{column}' have the same 'at'")
    return tuple(probes)


_Readers = Mapping[str, Callable[[Any, str], Any]]
"""For each column, the function that reads a cell of it as the `Outcome` field of the same name."""
_REQUIRED: _Readers = {"id": _name, "mode": _name, "correct": _score, "tokens": _token_count}
_OPTIONAL: _Readers = {
    **dict.fromkeys(["question", "answer", "finish_reason"], _text),
    "split": lambda value, _: as_split(value),
    "completion": lambda value, column: value if isinstance(value, str) else as_text(value, column),
}
_NEWER: _Readers = {
    **dict.fromkeys(["trace", "extracted"], _text),
    **{"ending": _ending, "probes": _probes, "prompt_tokens": _token_count},
}
"""An older table may use these names for columns of its own. A cell that does not fit stays in `extra`."""


def ending_of(ending: str | None, finish_reason: str | None) -> str | None:
    """A row that does not say how it ended was never forced to answer."""
    if ending or not finish_reason:
        return ending
    return "finished" if finish_reason in FINISHED else "cap"


class _OutcomeReader:
    def __init__(self) -> None:
        self._modes: set[str] = set()
        self._warned_columns: set[str] = set()
        self._last_extra: dict[str, Any] = {}

    def _add_mode(self, mode: str) -> None:
        """A mode typed two ways would be scored as two modes, each with holes."""

        def folded(name: str) -> str:
            return unicodedata.normalize("NFKC", name).casefold().rstrip(".")

        for other in self._modes:
            if folded(other) == folded(mode):
                raise BadCell(f"the mode '{mode}' is spelt '{other}' further up. Use one spelling")
        if len(self._modes) == MAX_MODES:
            raise BadCell(f"there are more than {MAX_MODES} modes. Check what the 'mode' column holds")
        self._modes.add(mode)

    def _read_newer(self, column: str, cell: Any, values: dict[str, Any], extra: dict[str, Any]) -> None:
        try:
            is_filled = isinstance(cell, list | dict) or as_text(cell, column)
            values[column] = _NEWER[column](cell, column) if is_filled else None
        except BadCell as error:
            if column == "probes" and re.search(r"""['"]at['"]""", str(cell)):
                raise
            if column not in self._warned_columns:
                self._warned_columns.add(column)
                warn(f"{error}. Such cells of the table are taken for a column of your own.")
            extra[column] = cell

    def outcome(self, row: Row) -> Outcome:
        values: dict[str, Any] = {}
        extra: dict[str, Any] = {}
        for column, cell in row.cells.items():
            if read := _REQUIRED.get(column) or _OPTIONAL.get(column):
                values[column] = read(cell, column)
            elif column in _NEWER:
                self._read_newer(column, cell, values, extra)
            elif column == "format" and str(cell).isdecimal():  # Another tool's "latex" is not our version.
                check_format({"format": int(cell)}, row.place)
            else:
                extra[column] = cell
        for column in _REQUIRED:
            if column not in values:
                row.required(column)
        if values["mode"] not in self._modes:
            self._add_mode(values["mode"])
        values["ending"] = ending_of(values.get("ending"), values.get("finish_reason"))
        if extra != self._last_extra:  # The rows of one problem share one mapping.
            self._last_extra = extra
        return Outcome(**values, extra=self._last_extra or None)


def iter_outcomes(path: Path | str) -> Iterator[Outcome]:
    path = Path(path)
    if path.is_dir():
        path /= OUTCOMES_FILE
        if not path.exists():
            raise UserError(f"{path.parent} has no {OUTCOMES_FILE}. Run sys3 collect first.")
    reader, outcome = _OutcomeReader(), None
    for row in read_rows(path, (*_REQUIRED, *_OPTIONAL, *_NEWER)):
        try:
            yield (outcome := reader.outcome(row))
        except BadCell as error:
            refuse(row.place, error)
    if outcome is None:
        raise UserError(f"{path} holds no outcomes.")


def read_outcomes(path: Path | str) -> list[Outcome]:
    """The rows of an outcome table, or of the table in a run folder, in file order."""
    return list(iter_outcomes(path))


LONGEST_HELD = 500
"""Characters. A shorter reply stays in memory."""
_values = attrgetter(*(field.name for field in fields(Outcome)))


class _Spool:
    """A nameless temporary file, so that it serves a table of any format and no kill leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, text: str) -> "SpooledText":
        return SpooledText(self, self.file.tell(), self.file.write(text.encode(errors="surrogatepass")))


@dataclass(frozen=True, slots=True)
class SpooledText:
    """A text that is kept in a spool file. `str(text)` reads it back."""

    spool: _Spool
    start: int
    size: int

    def __str__(self) -> str:
        return os.pread(self.spool.file.fileno(), self.size, self.start).decode(errors="surrogatepass")


class _SpooledOutcome(Outcome):
    """An outcome whose `completion` is read from the spool file on each use."""

    __slots__ = ("text",)
    text: SpooledText | str | None

    @property
    def completion(self) -> str | None:
        return None if self.text is None else str(self.text)

    @completion.setter
    def completion(self, text: str | None) -> None:
        object.__setattr__(self, "text", text)


def spooled_outcomes(path: Path) -> list[Outcome]:
    """The rows of `read_outcomes`, but a long `completion` is read each time that it is asked for."""
    spool, outcomes = _Spool(), []
    for outcome in iter_outcomes(path):
        if outcome.completion and len(outcome.completion) > LONGEST_HELD:
            text = spool.add(outcome.completion)
            outcome = _SpooledOutcome(*_values(outcome))
            object.__setattr__(outcome, "text", text)
        outcomes.append(outcome)
    spool.file.flush()
    return outcomes


def unread_completion(outcome: Outcome) -> SpooledText | str | None:
    return outcome.text if isinstance(outcome, _SpooledOutcome) else outcome.completion


def without_completions(path: Path) -> Iterator[Outcome]:
    return (replace(outcome, completion=None) for outcome in iter_outcomes(path))


_WRITTEN_COLUMNS = (
    *_REQUIRED,
    "split",
    "question",
    "answer",
    "completion",
    "finish_reason",
    "ending",
    "trace",
)
_MEANINGFUL_IF_ABSENT = {"scored_by", "probes", "workload", "weight", "insertions"}
"""A row that lacks one of these columns says something else than a row that has it."""


def table_row(outcome: Outcome, problem: Problem, **more: Any) -> dict[str, Any]:
    """The row that collection writes. Beyond the usual columns, an empty or default value is left out."""
    further = {
        "lang": problem.lang,
        "system": problem.system,
        "history": list(problem.history),
        "task": problem.task != "answer" and problem.task,
        "logged": problem.logged,
        "workload": problem.workload,
        "weight": problem.weight != 1 and problem.weight,
        **more,
    }
    return {key: getattr(outcome, key) for key in _WRITTEN_COLUMNS} | {
        key: value for key, value in further.items() if value
    }


def stored_rows(path: Path) -> Iterator[Mapping[str, Any]]:
    """The table's rows up to any damage, which does no harm since the journal can rebuild them."""
    with suppress(FileNotFoundError, UserError):
        yield from read_jsonl(path)


def update_table(path: Path, rows: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
    """Replaces the table atomically if a row changed. It is left alone if it only lacks newer columns."""
    if all(
        old and new and old.items() <= new.items() and not (old.keys() ^ new.keys()) & _MEANINGFUL_IF_ABSENT
        for old, new in zip_longest(stored_rows(path), rows())
    ):
        return
    write_jsonl(path, rows())
