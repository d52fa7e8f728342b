"""What a fixed mode, a policy, a rule or a trained model gets on each test problem at one price."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sys3.config.harness import HarnessSettings
from sys3.errors import UserError
from sys3.harness.intervals import TAIL, gain_over_best, paired_change, share_saved
from sys3.harness.report import STOCK, Comparison, Gain, Kind, TableOf
from sys3.harness.splits import Splits, with_every_mode
from sys3.labels.rules import PromptCharge
from sys3.policies.registry import AnyPolicy
from sys3.policies.stopping import Rule
from sys3.policies.table import SAMPLE_FIELDS, OnlinePolicy, Policy, Table, Task, table_of_samples
from sys3.policies.thompson import Thompson, checked_buckets
from sys3.types import NO_MODE, CheckpointOutcomes, Outcome
from sys3.utility import utility

ROUNDING_ERROR = 1e-9
MAX_REPLAYED = 20_000_000
"""The limit on problems × orders of arrival, which bounds the memory that bandits take."""
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Setup:
    """Everything that a report is built from. `evaluate` describes the fields that are about training."""

    splits: Splits
    policies: Sequence[AnyPolicy]
    prices: Sequence[float]
    """Ascending. The headline price is among them."""
    headline: float
    settings: HarnessSettings
    checkpoints: Sequence[CheckpointOutcomes] = ()
    progress: Sequence[Mapping[str, Any]] = ()
    gpu_hours: float | None = None
    table_of: TableOf = "base"
    shipped: str | None = None

    @property
    def model(self) -> CheckpointOutcomes | None:
        """The checkpoint that the report may recommend."""
        models = (each for each in reversed(self.checkpoints) if not each.name.endswith(STOCK))
        return next((each for each in models if self.shipped in (None, each.name)), None)


@dataclass(frozen=True)
class Result:
    """What one way of answering scores and spends on each test problem, at one price."""

    name: str
    kind: Kind
    table: Table
    """The problems that were answered, with the fixed modes and budgets that the result is measured against."""
    price: float
    shares: np.ndarray
    """(problems, modes): how often each column of `table` was used. A reply in another mode is in no column."""
    success: np.ndarray
    """The mean score on each problem."""
    tokens: np.ndarray
    """The mean tokens on each problem."""
    choices: np.ndarray | None = None
    """(runs, problems): the column that a policy chose. A bandit has one run for each order of arrival."""
    replies: Table | None = None
    """The replies of a rule or a trained model, which `table` does not hold."""
    routing: "Result | None" = None
    """A trained model's choices, scored on its own replies with each mode forced."""

    @classmethod
    def of_shares(cls, name: str, kind: Kind, table: Table, price: float, shares: np.ndarray) -> "Result":
        success, tokens = (shares * table.success).sum(axis=1), (shares * table.tokens).sum(axis=1)
        return cls(name, kind, table, price, shares, success, tokens)

    @classmethod
    def of_choices(cls, name: str, kind: Kind, table: Table, price: float, choices: np.ndarray) -> "Result":
        cells = np.arange(len(table)) * len(table.modes) + choices
        picks = np.bincount(cells.ravel(), minlength=table.counts.size).reshape(table.counts.shape)
        # Averaging equal runs can round, and a policy that matches a fixed mode must gain exactly nothing.
        runs = table.success.take(cells), table.tokens.take(cells)
        success, tokens = (values[0] + (values - values[0]).mean(axis=0) for values in runs)
        return cls(name, kind, table, price, picks / len(choices), success, tokens, choices)

    @classmethod
    def of_replies(cls, name: str, kind: Kind, table: Table, price: float, replies: Table) -> "Result":
        """A reply that chose no mode is wrong, and pays for its tokens."""
        shares, sampled = replies.sample_shares, len(table.sampled_modes)
        success = np.nansum((shares * replies.success)[:, np.array(replies.modes) != NO_MODE], axis=1)
        tokens = np.nansum(shares * replies.tokens, axis=1)
        shares = np.pad(shares[:, :sampled], [(0, 0), (0, len(table.budgets))])
        return cls(name, kind, table, price, shares, success, tokens, replies=replies)

    @classmethod
    def of_fixed(cls, table: Table, price: float, mode: str) -> "Result":
        choices = np.full((1, len(table)), table.modes.index(mode))
        return cls.of_choices(f"fixed:{mode}", "fixed", table, price, choices)

    @classmethod
    def in_hindsight(cls, table: Table, price: float) -> "Result":
        best = table.utility(price).argmax(axis=1)
        return cls.of_choices("the oracle", "privileged", table, price, best[None])

    @property
    def utilities(self) -> np.ndarray:
        return utility(self.success, self.tokens, self.price)

    @property
    def fixed_utilities(self) -> np.ndarray:
        """(problems, modes): the utility of each fixed mode and budget."""
        return self.table.utility(self.price)

    @property
    def oracle_utilities(self) -> np.ndarray:
        """The utility of each problem's best mode in hindsight."""
        return self.fixed_utilities.max(axis=1)

    @property
    def best_fixed(self) -> str:
        return self.table.modes[self.table.best_fixed(self.price)]

    @cached_property
    def gain(self) -> Gain:
        return gain_over_best(self.utilities, self.fixed_utilities, self.table.traffic)

    @property
    def shares_by_mode(self) -> np.ndarray:
        """(problems, sampled modes): a budget counts as the mode that it is cut from."""
        sampled = self.table.sampled_modes
        origins = [*sampled, *(budget.mode for budget in self.table.budgets.values())]
        return self.shares @ np.array([[origin == mode for mode in sampled] for origin in origins], float)

    def mean(self, values: np.ndarray, rows: Any = ALL_ROWS) -> float:
        """The mean of one value per problem, over the traffic at `rows`."""
        return float(self.table.traffic[rows].mean(values[rows]))

    def mode_share(self, rows: Any = ALL_ROWS) -> dict[str, float]:
        """How often each mode was used. A mode that the table lacks is listed only if it was used."""
        modes, shares = self.table.sampled_modes, self.shares_by_mode
        if self.replies:
            modes, shares = self.replies.modes, self.replies.sample_shares
        means = zip(modes, self.table.traffic[rows].mean(shares[rows]).tolist(), strict=True)
        return {mode: share for mode, share in means if share or mode in self.table.modes}

    def accuracy_changes(self, baseline: str) -> np.ndarray:
        return self.success - self.table.success[:, self.table.modes.index(baseline)]

    def against(self, baseline: str, rows: Any, tail: float = TAIL) -> Comparison:
        """The saving and the change in accuracy against a fixed mode or budget, on the problems at `rows`."""
        before, traffic = self.table.tokens[rows, self.table.modes.index(baseline)], self.table.traffic[rows]
        return Comparison(
            tokens_saved=share_saved(self.tokens[rows], before, traffic, tail),
            accuracy_change=paired_change(self.accuracy_changes(baseline)[rows], traffic, tail),
        )


def stream_orders(problems: int, settings: HarnessSettings) -> np.ndarray:
    """(orders, problems): each row lists the problems in one order of arrival."""
    if problems * settings.stream_orders > MAX_REPLAYED:
        raise UserError(
            f"{problems:,} problems × {settings.stream_orders} stream_orders is over the limit of "
            f"{MAX_REPLAYED:,}. Lower stream_orders."
        )
    rng = np.random.default_rng([settings.seed, 1])
    return np.array([rng.permutation(problems) for _ in range(settings.stream_orders)])


def orders_within(orders: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The same orders of arrival for the problems at `rows` alone, numbered by their place in `rows`."""
    return orders.argsort(axis=1)[:, rows].argsort(axis=1)


def _copy(policy: Any) -> Any:
    try:
        return deepcopy(policy)
    except TypeError as error:
        raise UserError(
            f"policy '{policy.name}' cannot be copied ({error}). Keep files and connections at module level."
        ) from None


def _chosen_columns(policy: Policy, tasks: Sequence[Task], price: float, modes: Sequence[str]) -> list[int]:
    names = policy.choose(list(tasks), price)
    if isinstance(names, str) or not hasattr(names, "__len__") or len(names) != len(tasks):
        raise UserError(
            f"policy '{policy.name}' must return one mode name for each of its {len(tasks)} tasks."
        )
    if unknown := [name for name in names if name not in modes]:
        raise UserError(f"policy '{policy.name}' chose {unknown[0]!r}; the modes are {', '.join(modes)}.")
    return [modes.index(name) for name in names]


def _choices(policy: Policy, table: Table, orders: np.ndarray, price: float, seed: int) -> Any:
    """The column that a fitted policy chooses for each problem. An online policy starts afresh in each order."""
    if not isinstance(policy, OnlinePolicy):
        return _chosen_columns(policy, table.tasks, price, table.modes)
    rng = np.random.default_rng([seed, 2])
    if isinstance(policy, Thompson):
        return policy.replay(table, orders, price, rng)
    choices, starts = np.empty_like(orders), table.starts
    for run, order in enumerate(orders):
        learner = _copy(policy)
        for row in order:
            (mode,) = _chosen_columns(learner, [table.tasks[row]], price, table.modes)
            sample = table.samples[starts[row, mode] + rng.integers(table.counts[row, mode])]
            score = float(sample["correct"])
            correct = bool(score) if score in (0, 1) else score
            learner.observe(table.tasks[row], table.modes[mode], correct, sample["tokens"])
            choices[run, row] = mode
    return choices


def _run_mode_chooser(
    policy: Policy, splits: Splits, prices: Sequence[float], settings: HarnessSettings
) -> Iterator[Result]:
    """Fits a copy of the policy on each fold, and scores its choices by the table's samples."""
    seen = splits.with_budgets() if policy.takes_budgets else splits
    folds, count = seen.folds(settings.folds, settings.seed), len(seen.test)
    if isinstance(policy, Thompson):
        checked_buckets(policy.features, seen.test.tasks)
        if not policy.warm:
            # A cold bandit learns nothing beforehand, so it meets all problems as one stream, with no folds.
            folds = iter([(np.arange(count), seen.train)])
    orders = stream_orders(count, settings) if isinstance(policy, OnlinePolicy) else np.arange(count)[None]
    choices = np.empty((len(prices), *orders.shape), np.int16)
    for rows, train in folds:
        fitted, fold, fold_orders = _copy(policy), seen.test.take(rows), orders_within(orders, rows)
        fitted.fit(train, seen.validation, prices)
        if not policy.privileged:
            fold = replace(fold, tasks=[task.without_gold() for task in fold.tasks])
        for chosen, price in zip(choices, prices, strict=True):
            chosen[:, rows] = _choices(fitted, fold, fold_orders, price, settings.seed)
    kind: Kind = "privileged" if policy.privileged else "policy"
    for chosen, price in zip(choices, prices, strict=True):
        yield Result.of_choices(policy.name, kind, splits.scored, price, chosen)


def _run_rule(
    rule: Rule, splits: Splits, prices: Sequence[float], settings: HarnessSettings
) -> Iterator[Result]:
    """At each price, the rule runs the mode that did best on the problems that it learnt from."""
    test, grid, folds = splits.test, np.array(prices), []
    for rows, train in splits.folds(settings.folds, settings.seed):
        modes = rule.best_modes(train, test, grid)
        runs_by_mode = {mode: rule.run(train, test.take(rows), mode, grid) for mode in set(modes)}
        folds.append((rows, modes, runs_by_mode))
    for index, price in enumerate(prices):
        cells, samples = [], []
        for rows, modes, runs_by_mode in folds:
            runs = runs_by_mode[modes[index]]
            cells.append(rows[runs.rows] * len(test.modes) + test.modes.index(modes[index]))
            samples.append(np.zeros(len(runs.rows), SAMPLE_FIELDS))
            samples[-1]["correct"], samples[-1]["tokens"] = runs.correct[:, index], runs.tokens[:, index]
        replies = table_of_samples(test.tasks, test.traffic, test.modes, np.hstack(cells), np.hstack(samples))
        yield Result.of_replies(rule.name, "rule", splits.scored, price, replies)


def run_policy(
    policy: AnyPolicy, splits: Splits, prices: Sequence[float], settings: HarnessSettings
) -> Iterator[Result]:
    """One result for each price. No problem is scored by a fit that has seen it."""
    if isinstance(policy, Rule):
        return _run_rule(policy, splits, prices, settings)
    return _run_mode_chooser(policy, splits, prices, settings)


def _reply_table(
    outcomes: Sequence[Outcome], test: Table, modes: Sequence[str], what: str, charge: PromptCharge
) -> Table:
    """A trained model's replies to the problems of `test`, weighted and grouped as those are."""
    kept = [outcome for outcome in outcomes if outcome.id in test.ids]
    if not kept:
        raise UserError(f"none of the {what} is to a problem that the outcome table scores.")
    if unknown := {outcome.mode for outcome in kept} - set(modes):
        known = ", ".join(test.sampled_modes)
        raise UserError(f"the {what} use the mode {min(unknown)!r}, but the outcome table has {known}.")
    table = Table.from_outcomes(kept, modes, charge)
    rows = test.rows_of(table.ids)
    return replace(table, tasks=[test.tasks[row] for row in rows], traffic=test.traffic[rows])


def run_checkpoint(checkpoint: CheckpointOutcomes, splits: Splits, price: float, notes: list[str]) -> Result:
    """Scores a trained model's free replies, and its choices of mode on its own forced replies.

    Training changes how the model solves, so its choices are never scored on the base model's replies.
    """
    test, name, whose = splits.scored, checkpoint.name, f"of '{checkpoint.name}' at price {price:g}"
    modes = list(dict.fromkeys([*test.sampled_modes, *checkpoint.further_modes, NO_MODE]))
    free = _reply_table(checkpoint.free[price], test, modes, f"replies {whose}", splits.charge)
    if len(free) < len(test):
        notes.append(
            f"The replies {whose} cover {len(free):,} of the {len(test):,} problems; "
            "its gain and regret are paired on those."
        )
    result = Result.of_replies(name, "checkpoint", test.take(test.rows_of(free.ids)), price, free)
    if not (outcomes := checkpoint.forced.get(price)):
        return result

    # The table may have a mode that the model cannot choose, such as the base model as it is served.
    used = {outcome.mode for outcome in (*outcomes, *free.samples["outcome"])}
    own = [mode for mode in test.sampled_modes if mode in used]
    forced = _reply_table(outcomes, result.table, own, f"forced replies {whose}", splits.charge)
    forced = with_every_mode(forced, f"forced problems {whose}", notes)
    rows = free.rows_of(forced.ids)
    shares = result.shares[rows][:, np.isin(test.modes, own)]
    routing = Result.of_shares(name, "checkpoint", forced, price, shares)
    spent_on_no_mode = np.nan_to_num(free.tokens[:, -1]) * free.sample_shares[:, -1]
    return replace(result, routing=replace(routing, tokens=routing.tokens + spent_on_no_mode[rows]))
