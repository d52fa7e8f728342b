"""Writes figures as text, and prints text and tables to the terminal."""

import re
import sys
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from sys3.harness.report import Bracket, Comparison, Gain, Interval

LONGEST_LABEL = 60
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Row = Mapping[str, str]
"""One row of a table: its cells, by the titles of their columns."""


def percent(share: float | None, digits: int = 0) -> str:
    return "–" if share is None else f"{share:z.{digits}%}"


def shares_text(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{mode} {percent(share)}" for mode, share in shares.items())


def gain_text(gain: Gain | None) -> str:
    if gain is None:
        return "–"
    return "{mean:+z.3f} [{low:+.3f}, {high:+.3f}]".format(**gain) if gain["high"] > gain["low"] else "0"


def gain_word(gain: Gain | None) -> str:
    if gain is None:
        return "at another price"
    return "better" if gain["low"] > 0 else "worse" if gain["high"] < 0 else "no clear change"


def bracket_text(bracket: Bracket) -> str:
    low, high = bracket["low"], f"{bracket['high']:.3f}"
    if low is None:
        return f"{high} (hindsight only)"
    return high if f"{low:.3f}" == high else f"{low:.3f} to {high}"


def saving_text(saved: Interval) -> str:
    mean, low, high = (100 * share for share in (saved["mean"], saved["low"], saved["high"]))
    if mean < 0:
        return f"{-mean:.0f}% more tokens ({-high:z.0f} to {-low:z.0f})".replace("-", "−")
    return f"{mean:z.0f}% fewer tokens ({low:z.0f} to {high:z.0f})".replace("-", "−")


def change_text(change: Interval | None) -> str:
    if change is None:
        return "–"
    mean, low, high = (100 * share for share in (change["mean"], change["low"], change["high"]))
    return f"{mean:+z.1f} points ({low:+z.1f} to {high:+z.1f})".replace("-", "−")


def effect_text(compared: Comparison, measure: str) -> str:
    saving, change = saving_text(compared["tokens_saved"]), change_text(compared["accuracy_change"])
    return f"uses {saving} and changes {measure} by {change}"


def shortened(name: str) -> str:
    """The start of a text, on one line. A workload may be named by its whole system prompt."""
    line = " ".join(name.split())
    return line if len(line) <= LONGEST_LABEL else f"{line[: LONGEST_LABEL - 1]}…"


def _printable(text: str) -> str:
    """Replaces control codes, and any character that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return _UNPRINTABLE.sub("\ufffd", text).encode(encoding, errors="replace").decode(encoding)


def say(text: str = "") -> None:
    """Prints one line, which may hold text from a user's data."""
    print(_printable(text))


def table_text(rows: Iterable[Row]) -> str:
    """Aligns the rows under their titles. Cells are never read as markup, and never cut to fit the terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    rows = list(rows)
    for index, title in enumerate(rows[0]):
        table.add_column(_printable(title), justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(_printable, row.values()))
    console = Console(markup=False, emoji=False, highlight=False, color_system=None, width=10_000)
    with console.capture() as captured:
        console.print(table, end="")
    return captured.get().rstrip("\n")


def print_table(rows: Iterable[Row]) -> None:
    print(table_text(rows))
