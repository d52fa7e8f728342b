"""Which modes earn their place: those that raise a fitted router's held-out utility by more than noise."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from sys3.errors import UserError
from sys3.grading.base import has_real_score
from sys3.harness.formatting import table_text
from sys3.harness.intervals import gain_over_best, p_value_over_best
from sys3.harness.report import Gain
from sys3.harness.splits import Splits, with_every_mode, with_traffic
from sys3.policies.router import Router
from sys3.policies.table import Table
from sys3.types import Outcome
from sys3.utility import utility

FALSE_ADMISSIONS = 0.05
"""The chance, in each round, that some useless mode gets in."""


class Admission(TypedDict):
    mode: str
    admitted: bool
    gain: float
    """The utility that the mode adds to those admitted before it, averaged over the prices."""
    low: float
    high: float


def _table_without_test(outcomes: Sequence[Outcome], grouped: bool, notes: list[str]) -> Table:
    held = {outcome.id for outcome in outcomes if outcome.split == "test"}
    kept = [outcome for outcome in outcomes if outcome.id not in held and has_real_score(outcome.extra)]
    if not kept:
        raise UserError("every problem of the table is in the test split, which choosing modes must not use.")
    table, _ = with_traffic(Table.from_outcomes(kept), grouped, notes)
    if not any(task.question for task in table.tasks):
        notes.append("The table has no 'question' column, so a mode can earn its place only at some price.")
    return with_every_mode(table, "problems", notes)


def _expected_utilities(table: Table, prices: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Predicted utilities, (prices, problems, modes). Each comes from a router that has not seen the problem."""
    expected, nothing = np.empty((len(prices), *table.counts.shape)), table.take([])
    router = Router(seed=seed)
    for rows, train in Splits(test=table, train=nothing, validation=nothing).folds(folds, seed):
        router.fit(train, nothing, prices.tolist())
        expected[:, rows] = utility(*router.predict(table.take(rows).tasks), prices[:, None, None])
    return expected


def admit_modes(
    outcomes: Sequence[Outcome],
    prices: Sequence[float],
    folds: int,
    seed: int,
    notes: list[str],
    grouped: bool = True,
) -> list[Admission]:
    """Starts from the best fixed mode, and adds the one that gains most for as long as a gain is shown."""
    table, grid = _table_without_test(outcomes, grouped, notes), np.array(prices)
    expected = _expected_utilities(table, grid, folds, seed)
    actual = utility(table.success, table.tokens, grid[:, None, None])

    def routed(modes: list[int]) -> np.ndarray:
        """Each problem's utility if the router may pick only among these modes."""
        picks = expected[..., modes].argmax(axis=2, keepdims=True)
        return np.take_along_axis(actual[..., modes], picks, axis=2).mean(axis=(0, 2))

    def line(mode: int, admitted: bool, gain: Gain) -> Admission:
        return Admission(
            mode=table.modes[mode], admitted=admitted, gain=gain["mean"], low=gain["low"], high=gain["high"]
        )

    kept = [int(table.traffic.mean(actual.mean(axis=0)).argmax())]
    lines = [line(kept[0], True, Gain(mean=0.0, low=0.0, high=0.0, sd=0.0))]
    while others := [mode for mode in range(len(table.modes)) if mode not in kept]:
        before, after = routed(kept)[:, None], {mode: routed([*kept, mode]) for mode in others}
        gains = {mode: gain_over_best(after[mode], before, table.traffic) for mode in others}
        risk = FALSE_ADMISSIONS / len(others)
        shown = [mode for mode in others if p_value_over_best(after[mode], before, table.traffic) <= risk]
        if not shown:
            return lines + [line(mode, False, gains[mode]) for mode in others]
        kept.append(max(shown, key=lambda mode: gains[mode]["mean"]))
        lines.append(line(kept[-1], True, gains[kept[-1]]))
    return lines


def admission_text(lines: Sequence[Admission]) -> str:
    gain = "{gain:+z.3f} ({low:+z.3f} to {high:+z.3f})"
    return table_text(
        {
            "mode": line["mode"],
            "admitted": "yes" if line["admitted"] else "no",
            "gain in utility": gain.format(**line) if index else "the best fixed mode",
        }
        for index, line in enumerate(lines)
    )
