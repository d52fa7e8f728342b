"""`sys3 prune`: shorten a gateway's trace."""

import time
from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeFloat

from sys3.core.settings import Settings
from sys3.pipeline.loader import load_settings
from sys3.serving.pruning import prune
from sys3.serving.store import DATABASE, DEFAULT_STATE_DIR


class PruneSettings(Settings):
    """Drop a trace's old steps and give their disk space back. The balances stay, and so does feedback.

    The gateway may be running.
    """

    state_dir: Path = DEFAULT_STATE_DIR
    """The gateway's folder."""
    keep_days: NonNegativeFloat
    """Keep the steps of so many days. 0 keeps only the requests that are being served."""
    drop_feedback: bool = False
    """Drop feedback of that age too. Save it first, with `sys3 feedback`."""


def _megabytes(state_dir: Path) -> str:
    # The log comes and goes with the file's users, so only the file itself is measured.
    return f"{(state_dir / DATABASE).stat().st_size / 1e6:,.1f} MB"


def main(argv: Sequence[str]) -> None:
    settings = load_settings(PruneSettings, argv, positional=("state_dir",))
    pruned = prune(settings.state_dir, time.time() - settings.keep_days * 86_400, settings.drop_feedback)
    print(
        f"Dropped {pruned.steps:,} steps. The ledgers and the trace now take {_megabytes(settings.state_dir)}."
    )
    if pruned.feedback_dropped:
        print(f"Dropped {pruned.feedback_dropped:,} replies with feedback.")
    if pruned.feedback_kept:
        print(f"Kept {pruned.feedback_kept:,} replies with feedback, for sys3 feedback.")
