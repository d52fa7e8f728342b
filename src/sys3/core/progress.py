"""Progress and warnings go to standard error, so that standard output holds results alone."""

import sys
import threading
from typing import Any, ClassVar

from tqdm import tqdm

from sys3.errors import printable

REDRAW_SECONDS = {"terminal": 1.0, "log": 20.0}


def note(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


class _Bar(tqdm):
    """Redraws itself by the clock, because one engine call can take an hour."""

    generations: ClassVar[int] = 0
    """How many generations have ended in this process."""

    def __init__(self, seconds: float, **options: Any) -> None:
        self._closed, self._generations_before = threading.Event(), _Bar.generations
        super().__init__(**options)
        threading.Thread(target=self._redraw, args=[seconds], daemon=True).start()

    def _redraw(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self.refresh()

    @property
    def format_dict(self) -> dict[str, Any]:
        values = super().format_dict
        if ended := _Bar.generations - self._generations_before:
            values["postfix"] = ", ".join(filter(None, [values.get("postfix"), f"{ended:,} generations"]))
        return values

    def close(self) -> None:
        self._closed.set()
        super().close()


def count_generations(ended: int) -> None:
    """An engine calls this during its work, and every open bar shows the count."""
    _Bar.generations += ended


def progress_bar(description: str, total: int, unit: str = "it", done: int = 0) -> tqdm:
    """A bar with the time left. In a log file it updates three times a minute."""
    on_terminal = sys.stderr.isatty()
    return _Bar(
        REDRAW_SECONDS["terminal" if on_terminal else "log"],
        desc=printable(description),
        total=total,
        initial=done,
        unit=unit,
        mininterval=0.2 if on_terminal else 30,
        maxinterval=60,
    )
