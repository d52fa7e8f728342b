"""`sys3 feedback`: a gateway's traffic as a problem file."""

from collections.abc import Sequence
from pathlib import Path

from sys3.core.errors import UserError, suggest
from sys3.core.settings import Settings
from sys3.data.files.printing import print_rows
from sys3.pipeline.loader import load_settings
from sys3.serving.lessons import Lessons, OpenTask
from sys3.serving.store import DEFAULT_STATE_DIR, open_store


class FeedbackSettings(Settings):
    """Print the requests that got feedback as JSON lines, which `sys3 run --data` reads."""

    state_dir: Path = DEFAULT_STATE_DIR
    """The gateway's folder."""
    all: bool = False
    """Add the answered requests that got no feedback."""
    task: OpenTask = "agreement"
    """The task of a problem with no gold answer. judge is given to every problem, with a gold as its reference."""
    name: str | None = None
    """Only the traffic of this key, by its name in SYS3_API_KEYS."""


def main(argv: Sequence[str]) -> None:
    settings = load_settings(FeedbackSettings, argv, positional=("state_dir",))
    with open_store(settings.state_dir) as store:
        names = [account.name for account in store.accounts()]
        if settings.name not in (None, *names):
            raise UserError(f"the ledger has no key of that name.{suggest(str(settings.name), names)}")
        lessons = Lessons(store, settings.name, settings.task)
        print_rows(lessons.rows(settings.all))
    lessons.report()
