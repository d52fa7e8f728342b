"""A rule acts on one mode's replies as they come, where a policy only picks the mode."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sys3.core.utility import utility
from sys3.eval.policies.table import Table
from sys3.eval.scores import Play
from sys3.eval.splits import Splits


class Runs(NamedTuple):
    """What a rule got, starting from each sample of a mode. `correct` and `tokens` are (prices, samples)."""

    rows: np.ndarray
    correct: np.ndarray
    tokens: np.ndarray

    def per_problem(self, values: np.ndarray) -> np.ndarray:
        """The means of the problems that have samples."""
        counts = np.bincount(self.rows)
        return np.bincount(self.rows, values)[counts > 0] / counts[counts > 0]


class Rule(ABC):
    name: str
    needs: str
    """What a table must have for it."""
    any_price = True

    @abstractmethod
    def usable_modes(self, table: Table) -> list[int]: ...

    @abstractmethod
    def run(self, train: Table, scored: Table, mode: int, prices: np.ndarray) -> tuple[Runs, Runs]:
        """Learn from `train` alone, and run on both."""


def _worth(runs: Runs, prices: np.ndarray) -> list[float]:
    if not len(runs.rows):
        return [-np.inf] * len(prices)
    return [runs.per_problem(row).mean() for row in utility(runs.correct, runs.tokens, prices[:, None])]


def best_runs(candidates: Sequence[Runs], prices: np.ndarray) -> np.ndarray:
    """For each price, the index of those with the highest utility."""
    return np.argmax([_worth(runs, prices) for runs in candidates], axis=0)


def play_rule(
    rule: Rule, splits: Splits, against: Table, prices: Sequence[float], folds: int, seed: int
) -> Iterator[Play]:
    """At each price, the rule runs the mode that it did best with on the problems that it learnt from."""
    test, grid, usable = splits.test, np.array(prices), rule.usable_modes(splits.test)
    success, tokens = np.empty((2, len(prices), len(test)))
    chosen = np.empty((len(prices), len(test)), int)
    lengths: list[list[np.ndarray]] = [[] for _ in prices]
    for rows, train in splits.folds(folds, seed):
        learnt, scored = zip(*(rule.run(train, test.take(rows), mode, grid) for mode in usable), strict=True)
        for index, best in enumerate(best_runs(learnt, grid)):
            runs = scored[best]
            success[index, rows] = runs.per_problem(runs.correct[index])
            tokens[index, rows] = runs.per_problem(runs.tokens[index])
            chosen[index, rows] = usable[best]
            lengths[index].append(np.stack([rows[runs.rows], runs.tokens[index]]))
    for index, price in enumerate(prices):
        shares = np.eye(len(test.modes))[chosen[index]]
        yield Play(
            against, price, success[index, None], tokens[index, None], shares, np.hstack(lengths[index])
        )
