"""`sys3 replay`: check a gateway's trace, or print it."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from sys3.core.errors import UserError, printable
from sys3.core.settings import Settings
from sys3.data.files.printing import print_rows
from sys3.pipeline.loader import load_settings
from sys3.serving.replay import replay
from sys3.serving.store import DEFAULT_STATE_DIR, Store, open_store

LINE_FORMAT = 1


class ReplaySettings(Settings):
    """Re-derive every decision and both ledgers from a gateway's trace, with no model.

    Exits with status 1 and names the first illegal or differing step, if there is one.
    """

    state_dir: Path = DEFAULT_STATE_DIR
    """The gateway's folder."""
    show: str | None = None
    """Print steps as JSON lines instead: those of one completion id, or `all`."""


def _show(store: Store, request: str) -> None:
    found = False
    for entry in store.entries() if request == "all" else store.entries_of(request):
        found = True
        try:
            step = json.loads(entry.step)
        except ValueError:
            raise UserError(f"step {entry.number} of the trace is damaged.") from None
        print_rows([{"format": LINE_FORMAT, **asdict(entry), "step": step}])
    if not found and request != "all":
        pruned = " It may have been pruned." if store.baseline()[0] else ""
        raise UserError(f"the trace has no request '{request}'.{pruned} Give a completion id, or all.")


def main(argv: Sequence[str]) -> None:
    settings = load_settings(ReplaySettings, argv, positional=("state_dir",))
    with open_store(settings.state_dir) as store:
        if settings.show is not None:
            _show(store, settings.show)
            return
        result = replay(store)
    if result.fault:
        print(printable(f"Fault: {result.fault}."))
        raise SystemExit(1)
    print(f"All {result.steps} steps replay, and the ledger agrees with them.")
    if result.pruned:
        print(f"They start from the balances after step {result.pruned}, where the trace was pruned.")
    for reason, count in (*result.stops.most_common(), ("still open", result.open_requests)):
        print(f"{count:>9} {reason}")
