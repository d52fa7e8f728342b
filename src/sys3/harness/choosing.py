"""Chooses the one policy and price that the report tests against the user's baseline.

The choice is made on other problems than the test, so that trying many options cannot flatter the result.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from sys3.config.stages import STAGES
from sys3.harness.intervals import MIN_SAVING, Z, loses_too_much, share_saved, standard_error, workload_tail
from sys3.harness.report import Interval, Kind
from sys3.harness.results import Result, Setup, run_policy
from sys3.harness.splits import Splits
from sys3.policies.registry import MAX_WORKLOADS
from sys3.policies.stopping import Rule, fixed_index
from sys3.policies.table import OnlinePolicy, PerWorkload, Table, rows_by

MIN_VALIDATION_PROBLEMS = 50
ALIKE = 0.02
"""Savings this close count as equal, however well they are measured."""
CAUTION = 2
"""An option is worth its saving times its chance of holding on the test problems, to this power."""
BASELINE_COSTS = np.geomspace(0.005, 2, 24)
"""Prices are also tried at which the baseline's mean reply costs so many right answers."""
EFFORT: dict[Kind, float] = {"fixed": 0, "policy": 2, "rule": 2, "checkpoint": 3}
"""How hard each kind of option is to deploy. A setting for each workload has an effort of 1."""


@dataclass(frozen=True)
class Option:
    """A policy at a price, compared with the baseline on the problems that make the choice."""

    policy: str
    kind: Kind
    price: float
    saved: Interval
    change: float
    """The mean change in accuracy."""
    variance: float
    """The variance of one problem's change in accuracy."""
    problems: float
    """The effective number of independent problems."""
    breaks_a_workload: bool = False

    @property
    def effort(self) -> float:
        return 1 if self.policy == PerWorkload.name else EFFORT[self.kind]

    def error(self, problems: float) -> float:
        """The standard error of the change on so many problems, with the extremes that `intervals` adds."""
        return math.sqrt((self.variance + 1 / problems) / problems)

    def is_less_accurate_than(self, other: "Option") -> bool:
        """Whether the other option is more accurate by more than noise."""
        noise = math.hypot(self.error(self.problems), other.error(other.problems))
        return other.change - self.change > Z * noise

    def log_chance(self, drop: float, scored: float) -> float:
        """The log of the chance that the interval on `scored` other problems stays within the drop."""
        noise = math.hypot(self.error(self.problems), self.error(scored))
        return float(special.log_ndtr((self.change + drop - Z * self.error(scored)) / noise))


class Choice(NamedTuple):
    baseline: str
    option: Option | None
    """None if no option saves enough tokens."""
    scored_ids: set[str]
    """The test problems that had no part in the choice."""
    problems: int
    """The number of problems that the choice was made on."""
    split: str
    """The split that those problems are from, as a message names it."""
    all_ruled_out: bool
    """The problems that made the choice already show that every option loses too much accuracy."""
    model: Result | None
    """The trained model at its best price, whether or not it was chosen."""
    model_ids: set[str]
    """The test problems that had no part in choosing that price. For a model with one price, that is all of them."""


def _third_and_rest(table: Table, seed: int) -> tuple[Table, Table]:
    """A random third of the families, and the remainder. A single family goes in both."""
    count = table.traffic.family_count
    picked = np.random.default_rng([seed, 4]).permutation(count)[: max(count // 3, 1)]
    in_third = np.isin(table.traffic.family_numbers, picked)
    return table.take(in_third), table.take(~in_third if count > 1 else in_third)


def _choosing_splits(splits: Splits, has_model: bool, has_figures: bool, seed: int) -> Splits:
    """Splits whose `test` makes the choice: the validation problems, or a third of the training or test problems."""
    train, validation = splits.train, splits.validation.take(splits.validation.has_every_mode)
    if len(validation) and (has_figures if has_model else len(validation) >= MIN_VALIDATION_PROBLEMS):
        return Splits(test=validation, train=train, validation=splits.validation)
    # Adaptive collection completes only the hard training problems.
    if not has_model and train.has_every_mode.all() and len(train) >= len(splits.test) / 2:
        third, rest = _third_and_rest(train, seed)
        return Splits(test=third, train=rest, validation=splits.validation)
    third, rest = _third_and_rest(splits.test, seed)
    return Splits(test=third, train=train if len(train) else rest, validation=splits.validation)


def _measured_option(result: Result, baseline: str, drop: float, rows: np.ndarray) -> Option:
    """An option from a result on the problems at `rows`."""
    compared, traffic = result.against(baseline, rows), result.table.traffic[rows]
    size = traffic.effective_size
    variance = standard_error(result.accuracy_changes(baseline)[rows], traffic) ** 2 * size
    workloads = rows_by(result.table.tasks[row].workload for row in rows.tolist()).values()
    parts = (result.against(baseline, rows[own], workload_tail(len(workloads))) for own in workloads)
    breaks = 1 < len(workloads) <= MAX_WORKLOADS and any(loses_too_much(part, drop) for part in parts)
    saved, change = compared["tokens_saved"], compared["accuracy_change"]["mean"]
    return Option(result.name, result.kind, result.price, saved, change, variance, size, breaks)


def _logged_option(name: str, row: Mapping[str, Any], table: Table, baseline: str) -> Option:
    """An option from training's validation log, which holds only means.

    The variance assumes one reply a problem, with a correlation of 0.5 to the baseline's score.
    """
    before = Result.of_fixed(table, 0, baseline)
    own, theirs = row["accuracy"] * (1 - row["accuracy"]), float(before.success.var())
    saved = share_saved(np.full(len(table), row["tokens"]), before.tokens)
    change, variance = row["accuracy"] - float(before.success.mean()), own + theirs - math.sqrt(own * theirs)
    return Option(name, "checkpoint", row["price"], saved, change, variance, table.traffic.effective_size)


def _simplest_of_the_best(options: Sequence[Option], drop: float, scored: float) -> Option:
    """Of the options that noise cannot tell from the best one, the simplest to deploy."""

    def worth(option: Option, margin: float = 0) -> float:
        return math.log(option.saved["mean"] + margin) + CAUTION * option.log_chance(drop, scored)

    options = [option for option in options if not option.breaks_a_workload] or options
    best = max(options, key=worth)
    margin = max(ALIKE, best.saved["mean"] - best.saved["low"])
    alike = [option for option in options if worth(option, margin) >= worth(best)]
    most_accurate = max(alike, key=lambda option: option.change)
    alike = [option for option in alike if not option.is_less_accurate_than(most_accurate)]
    return max(alike, key=lambda option: (-option.effort, worth(option)))


def _untrained_results(setup: Setup, choosing: Splits, baseline: str) -> Iterator[Result]:
    """The results of all that could be shipped with no training. A policy that serves any price is tried at many."""
    table, splits = choosing.scored, setup.splits
    yield from (Result.of_fixed(table, 0, mode) for mode in table.modes if mode in splits.scored.modes)
    if setup.table_of != "base":
        return  # A trained model picks its own modes, so nothing is served in front of one.
    further = BASELINE_COSTS / max(table.tokens[:, table.modes.index(baseline)].mean(), 1)
    finer = [*setup.prices, *sorted({float(f"{price:.2g}") for price in further} - set(setup.prices))]
    on_validation = table.ids <= splits.validation.ids
    for policy in setup.policies:
        if isinstance(policy, Rule):
            if policy.usable_modes(choosing.test):
                yield from run_policy(policy, choosing, finer, setup.settings)
        elif policy.privileged or isinstance(policy, OnlinePolicy):
            continue  # One reads the gold answer, and the other has no fixed behaviour to ship.
        elif policy.any_price:
            yield from run_policy(policy, choosing, finer, setup.settings)
        elif on_validation:
            # A user's policy is asked only about whole splits, and at the report's prices.
            yield from run_policy(policy, choosing, setup.prices, setup.settings)


def _model_evidence(setup: Setup, trained: Sequence[Result]) -> tuple[dict[float, Result], dict[float, Any]]:
    """By price: the model's results where it can be served, and the validation figures of exactly its weights."""
    if (model := setup.model) is None:
        return {}, {}
    results = {r.price: r for r in trained if r.name == model.name and model.adapter_price in (None, r.price)}
    step = STAGES[-1], model.validation_step
    logged = (row for row in setup.progress if (row["stage"], row["step"]) == step)
    usable = (row for row in logged if row["price"] in results and math.isfinite(row["utility"]))
    return results, {row["price"]: row for row in usable}


def choose(setup: Setup, trained: Sequence[Result]) -> Choice:
    """Chooses among the fixed modes, the policies and the trained model. `trained` has the checkpoints' results."""
    test, settings, drop = setup.splits.scored, setup.settings, setup.settings.max_accuracy_drop
    servable, figures = _model_evidence(setup, trained)
    choosing = _choosing_splits(setup.splits, bool(servable), bool(figures), settings.seed)
    table, choosing_ids = choosing.scored, choosing.test.ids & test.ids
    if settings.baseline is None:
        baseline = table.modes[choosing.test.traffic.mean(choosing.test.success).argmax()]
    else:
        baseline = test.modes[fixed_index(test, settings.baseline, "the baseline")]
    # If no trace in `table` is as long as the baseline's budget, that budget equals its uncut mode.
    baseline_column = baseline if baseline in table.modes else test.budgets[baseline].mode

    untrained = _untrained_results(setup, choosing, baseline_column)
    options = [_measured_option(result, baseline_column, drop, np.arange(len(table))) for result in untrained]
    for price, result in servable.items():
        if not choosing_ids and price in figures:
            options.append(_logged_option(result.name, figures[price], table, baseline_column))
        elif 0 < len(rows := result.table.rows_of(choosing_ids)) < len(result.table):
            options.append(_measured_option(result, baseline, drop, rows))
    options = [option for option in options if option.saved["mean"] >= MIN_SAVING]
    of_model = [option for option in options if option.kind == "checkpoint"]
    scored_ids = test.ids - choosing_ids or test.ids
    size = test.traffic[test.rows_of(scored_ids)].effective_size
    other_split = "validation" if table.ids <= setup.splits.validation.ids else "training"
    return Choice(
        baseline=baseline,
        option=_simplest_of_the_best(options, drop, size) if options else None,
        scored_ids=scored_ids,
        problems=len(table),
        split="test" if choosing_ids else other_split,
        all_ruled_out=all(option.change + Z * option.error(option.problems) < -drop for option in options),
        model=servable[_simplest_of_the_best(of_model, drop, size).price] if of_model else None,
        model_ids=scored_ids if len(servable) > 1 else test.ids,
    )
