"""Shortening can collapse into guessing, and dear prices reward that enough to lift the mean utility.

So accuracy is watched at the lowest price, where users expect the model's best.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

from sys3.core.progress import warn
from sys3.core.run_folder import RunFolder
from sys3.data.labels.rules import MeanOutcome, best_utility
from sys3.data.outcomes.spool import without_completions


def has_fallen(before: float, after: float, problems: int, allowed: float) -> bool:
    """By more than `allowed` and one standard error, so that luck seldom costs a sound checkpoint."""
    noise = math.sqrt((before * (1 - before) + after * (1 - after)) / problems)
    return before - after > allowed + noise


class AccuracyGuard:
    def __init__(self, folder: RunFolder, problem_ids: Collection[str], allowed: float) -> None:
        self._folder, self._ids, self._allowed = folder, problem_ids, allowed

    def refuses(self, row: Mapping[str, Any]) -> bool:
        """Whether the checkpoint with this validation row, the lowest price's, has lost the SFT model's accuracy."""
        if row["step"] == 0:
            self._compare_with_base(row)
            return False
        # From the log, since a resumed run does not score its start again.
        start = ("grpo", "validation", 0, row["price"])
        for old in self._folder.logged():
            if (old["stage"], old["split"], old["step"], old.get("price")) == start and self._fell(
                old["accuracy"], row
            ):
                warn(
                    f"grpo step {row['step']}: {_drop(row, old['accuracy'])} after SFT, so this checkpoint will "
                    "not be exported. Lower grpo.learning_rate or the dearest price, or raise max_accuracy_loss."
                )
                return True
        return False

    def _fell(self, before: float, row: Mapping[str, Any]) -> bool:
        return has_fallen(before, row["accuracy"], len(self._ids), self._allowed)

    def _compare_with_base(self, row: Mapping[str, Any]) -> None:
        by_mode = defaultdict(list)
        for outcome in without_completions(self._folder.outcomes):
            if outcome.id in self._ids:
                by_mode[outcome.mode].append((outcome.correct, outcome.tokens))
        means = {mode: MeanOutcome(*map(fmean, zip(*rows, strict=True))) for mode, rows in by_mode.items()}
        if means and self._fell(means[mode := best_utility(means, row["price"])].accuracy, row):
            warn(
                f"after SFT, {_drop(row, means[mode].accuracy)} for the untrained model in '{mode}'. GRPO starts "
                "from there. Train SFT longer, or set label_weighting: stake."
            )


def _drop(row: Mapping[str, Any], before: float) -> str:
    return f"accuracy at the lowest price, {row['price']:g}, is {row['accuracy']:.1%} against {before:.1%}"
