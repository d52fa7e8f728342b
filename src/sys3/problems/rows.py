"""A row of a user's file, and how its cells are read however the file spells columns and types values."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any, NoReturn

from sys3.errors import UserError, suggest
from sys3.grading.base import unpacked
from sys3.types import Split

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class BadCell(Exception):
    """What is wrong with a row. `errors_at` adds the file and line."""


class NoGold(BadCell):
    """The row is well formed, but its answer is known to be wrong. The row is left out, with a warning."""


class AmbiguousGold(BadCell):
    """Two columns could hold the answer. Skipping such rows would bias the rest, so the user must choose."""


OnBroken = Callable[[str, BadCell], None]
"""Takes a broken row's place, and what is wrong with the row."""


def data_flag(setting: str) -> str:
    """For messages: the flag that gives a source a setting, such as "answer: COLUMN"."""
    return f"--data '{{path: FILE, {setting}}}'"


def refuse(place: str, cause: object) -> NoReturn:
    raise UserError(f"{place}: {cause}.") from None


@contextmanager
def errors_at(place: str, on_broken: OnBroken = refuse) -> Iterator[None]:
    """Hands a `BadCell` from the block to `on_broken`, which by default stops the command."""
    try:
        yield
    except BadCell as error:
        on_broken(place, error)


def as_text(value: Any, column: str) -> str | None:
    """The cell without padding, or None if it is empty. The number 51.0 reads as 51."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # Fifteen digits drop the noise of a computed cell, such as 0.30000000000000004.
        return str(int(value)) if value.is_integer() else format(Decimal(f"{value:.15g}"), "f")
    if isinstance(value, list | dict | bytes):
        raise BadCell(f"'{column}' must be text or a number; got {reprlib.repr(value)}")
    return str(value)


def whole_text(value: Any, column: str) -> str:
    """`as_text` for a cell that goes into a prompt or a hash, and so must be valid Unicode."""
    text = as_text(value, column) or ""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadCell(f"'{column}' holds half of a character, as a cut emoji leaves") from None
    return text


def as_split(value: Any) -> Split | None:
    name = as_text(value, "split")
    if name and name.lower() not in SPLIT_NAMES:
        raise BadCell(f"'split' must be train, validation or test; got {reprlib.repr(name)}")
    return SPLIT_NAMES[name.lower()] if name else None


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Final Answer`, ` final_answer ` and `finalAnswer` share a key."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFC", name).casefold())


@lru_cache(maxsize=256)
def column_names(written: tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    """Gives known columns their known spelling. The others only lose their padding."""
    spelling = {column_key(name): name for name in known}
    names = tuple(spelling.get(column_key(name), name.strip()) for name in written)
    for name in names:
        if name and names.count(name) > 1:
            raise BadCell(f"two columns are named '{name}'. Rename or remove one")
    return names


@lru_cache(maxsize=4096)
def _routes(columns: tuple[str, ...], paths: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """For each path that starts at one of the columns: that column as written, then the steps within it."""
    written = {column_key(column): column for column in reversed(columns)}
    routes: dict[str, tuple[str, ...]] = {}
    for path in paths:
        head, *steps = path.split(".")
        if column_key(path) in written:
            routes[path] = (path if path in columns else written[column_key(path)],)
        elif column_key(head) in written:
            routes[path] = (written[column_key(head)], *steps)
    return routes


def _step(value: Any, step: str) -> Any:
    """Raises LookupError if the value has no such key or index."""
    value = unpacked(value)
    if isinstance(value, dict):
        return {column_key(str(key)): item for key, item in reversed(value.items())}[column_key(step)]
    if isinstance(value, list) and step.removeprefix("-").isdecimal():
        return value[int(step)]
    raise LookupError


@dataclass(slots=True)
class Row:
    """A cell is found by its path: a column's name in any spelling, or a dotted path such as question.stem."""

    cells: Mapping[str, Any]
    place: str = ""
    """For messages, such as "exam.csv, line 5"."""
    file: str = ""
    error: BadCell | None = None
    """Why the row could not be parsed. Such a row has no cells."""
    used: set[str] = field(default_factory=set)
    """The columns and dotted paths that have become part of the problem."""

    def find(self, *paths: str) -> dict[str, Any]:
        """The value at each of the paths that the row has, in the order given."""
        found = {}
        for path, (column, *steps) in _routes(tuple(self.cells), paths).items():
            with suppress(LookupError):
                found[path] = reduce(_step, steps, self.cells[column])
        return found

    def required(self, path: str) -> Any:
        if not (found := self.find(path)):
            columns = ", ".join(self.cells)[:200]
            raise BadCell(f"there is no '{path}'.{suggest(path, self.cells)} The row has: {columns}")
        return found[path]

    def use(self, path: str) -> Any:
        """Like `required`, and records the path as used."""
        value = self.required(path)
        column, *steps = _routes(tuple(self.cells), (path,))[path]
        self.used.add(path if steps else column)
        return value

    def take(self, *paths: str) -> Any:
        """Uses the first of the paths that the row has. None if the row has none."""
        return next(map(self.use, self.find(*paths)), None)

    def text(self, *usual: str, named: str | None = None) -> str | None:
        """Uses the text at the path that the user named, or else at the first usual path that is filled."""
        texts = (whole_text(self.use(path), path) for path in ([named] if named else self.find(*usual)))
        return next(filter(None, texts), None)

    def is_used(self, path: str) -> bool:
        return path in self.used or _routes(tuple(self.cells), (path,))[path][0] in self.used
