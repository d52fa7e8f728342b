"""At each probe, answers now if that is expected to be worth more than going on.

What going on is worth depends on the later choices, so the points are fitted from the last to the first,
each by a ridge regression on how the probed answers have behaved (Longstaff and Schwartz's method).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sys3.core.utility import utility
from sys3.eval.policies.table import Table
from sys3.eval.stopping.rule import Rule, Runs, best_runs
from sys3.eval.stopping.traces import Traces, probe_points
from sys3.rollout.stopping import StopRule, answer_signs

PENALTY = 0.3
"""Against a weight of one for each problem."""
_Fits = dict[int, tuple[np.ndarray, np.ndarray]]


def _ridge(signs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slopes (signs, prices) and intercepts (prices)."""
    centre = np.average(signs, axis=0, weights=weights)
    weighted = (signs - centre).T * weights
    slopes = np.linalg.solve(weighted @ (signs - centre) + PENALTY * np.eye(len(centre)), weighted @ targets)
    return slopes, np.average(targets, axis=0, weights=weights) - centre @ slopes


def _backwards(traces: Traces, prices: np.ndarray, fits: _Fits, learn: bool) -> Runs:
    """A stop at an earlier point overrides whatever would have followed, so one backward pass plays it."""
    correct, tokens = (np.tile(traces.samples[key][:, None], len(prices)) for key in ("correct", "tokens"))
    weights = 1 / np.bincount(traces.rows)[traces.rows]
    for point, signs in reversed(list(enumerate(answer_signs(traces.probed, traces.answers)))):
        probed = traces.probed[:, point]
        now, at = traces.correct[probed, point, None], traces.at[probed, point, None]
        if learn:
            advantage = utility(now, at, prices) - utility(correct[probed], tokens[probed], prices)
            fits[point] = _ridge(signs, advantage, weights[probed])
        slopes, intercepts = fits[point]
        stops = signs @ slopes + intercepts > 0
        correct[probed] = np.where(stops, now, correct[probed])
        tokens[probed] = np.where(stops, at, tokens[probed]) + traces.tokens[probed, point, None]
    return Runs(traces.rows, correct.T, tokens.T)


def _fit(train: Table, mode: int, prices: np.ndarray) -> tuple[np.ndarray, _Fits, Runs]:
    points, fits = probe_points(train, mode), _Fits()
    return points, fits, _backwards(Traces.of(train, mode, points), prices, fits, learn=True)


class Stop(Rule):
    name = "stop"
    needs = "a 'probes' column"

    def usable_modes(self, table: Table) -> list[int]:
        probed = [bool(outcome.probes) for outcome in table.samples["outcome"]]
        return np.unique(table.cells[probed] % len(table.modes)).tolist() if any(probed) else []

    def run(self, train: Table, scored: Table, mode: int, prices: np.ndarray) -> tuple[Runs, Runs]:
        points, fits, learnt = _fit(train, mode, prices)
        return learnt, _backwards(Traces.of(scored, mode, points), prices, fits, learn=False)

    def rules(
        self, train: Table, scored: Table, prices: Sequence[float], probe_tokens: Mapping[str, int]
    ) -> list[StopRule]:
        """For each price, what `play_rule` plays on `scored` after learning from `train`."""
        usable, grid = self.usable_modes(scored), np.array(prices)
        points, fits, learnt = zip(*(_fit(train, mode, grid) for mode in usable), strict=True)
        return [
            StopRule(
                mode=train.modes[usable[best]],
                probe_tokens=probe_tokens[train.modes[usable[best]]],
                points=points[best].tolist(),
                slopes=tuple(fit[0][:, price].tolist() for _, fit in sorted(fits[best].items())),
                intercepts=tuple(fit[1][price] for _, fit in sorted(fits[best].items())),
            )
            for price, best in enumerate(best_runs(learnt, grid))
        ]
