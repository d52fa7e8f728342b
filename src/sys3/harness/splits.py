"""Decides which problems of an outcome table are scored, and which a policy may learn from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sys3.config.harness import HarnessSettings
from sys3.errors import UserError
from sys3.grading.base import has_real_score
from sys3.labels.rules import NO_CHARGE, PromptCharge
from sys3.policies.stopping import missing_probe_notes, probed_budgets, with_budgets
from sys3.policies.table import Table, Task, Traffic
from sys3.problems.likeness import near_copies
from sys3.types import Outcome

SPLITS = ("train", "validation", "test")
SHARE_WORTH_A_NOTE = 0.1
MAX_WEIGHT = 1e12


@dataclass(frozen=True)
class Splits:
    """The problems to score, and those that a policy may learn from and tune on."""

    test: Table
    """Each of these problems has a sample of every mode."""
    train: Table
    """If this is empty, policies are cross-validated on `test`."""
    validation: Table
    notes: Sequence[str] = ()
    charge: PromptCharge = NO_CHARGE
    known_templates_only: bool = False
    """The test problems fill templates that were not held out, so they say nothing about new ones."""
    seen_in_training: bool = False
    """The table's own training split holds near-copies of many test problems."""
    all_tasks: Sequence[Task] = ()
    """Every problem of the table, whatever its split, and whether or not it was judged."""

    @cached_property
    def scored(self) -> Table:
        """`test` with a column for each probed budget. Every result is measured against its columns."""
        return with_budgets(self.test, probed_budgets(self.test))

    def with_budgets(self) -> "Splits":
        """The same splits with a column for each probed budget, for a policy that may choose one."""
        budgets = self.scored.budgets
        return Splits(self.scored, with_budgets(self.train, budgets), with_budgets(self.validation, budgets))

    def folds(self, count: int, seed: int) -> Iterator[tuple[np.ndarray, Table]]:
        """For each fold, the rows of `test` to score and the table to learn from. A training split makes one fold."""
        if len(self.train):
            yield np.arange(len(self.test)), self.train
            return
        fold_of = self.test.traffic.shuffled_families(np.random.default_rng(seed)) % count
        for fold in np.unique(fold_of):
            yield np.flatnonzero(fold_of == fold), self.test.take(fold_of != fold)


def with_every_mode(table: Table, what: str, notes: list[str]) -> Table:
    """The problems that have every mode. Comparisons are paired, so the others cannot be used."""
    if (complete := table.has_every_mode).all():
        return table
    row, mode = np.argwhere(table.counts == 0)[0]
    example = f"id {table.tasks[row].id!r} has no sample of mode {table.modes[mode]!r}"
    if not complete.any():
        raise UserError(f"none of the {what} has a sample of every mode: {example}.")
    notes.append(
        f"{(~complete).sum():,} of the {len(table):,} {what} lack a mode and are left out ({example}). "
        "If cells are missing because of how hard a problem is, the figures are biased."
    )
    return table.take(complete)


def request_counts(tasks: Sequence[Task], notes: list[str]) -> np.ndarray:
    """How many real requests each problem stands for: its `weight`, or one."""
    cells = (task.columns.get("weight", "") for task in tasks)
    with suppress(TypeError, ValueError, OverflowError):
        weights = np.array([1 if cell == "" else float(cell) for cell in cells], float)
        if ((weights >= 1 / MAX_WEIGHT) & (weights <= MAX_WEIGHT)).all():
            return weights
    notes.append("The 'weight' column is not a positive number in every row, so every problem counts once.")
    return np.ones(len(tasks))


def with_traffic(table: Table, grouped: bool, notes: list[str]) -> tuple[Table, np.ndarray]:
    """Returns the table with its problems' weights and families, and a mask of the near-copies left ungrouped."""
    chats = [f"{task.columns.get('history') or ''} {task.question}" for task in table.tasks]
    copies = near_copies(chats, [task.workload for task in table.tasks])
    families, ungrouped = copies.families, copies.is_standing
    if not grouped:
        families, ungrouped = np.arange(len(table)), ungrouped | (np.bincount(families)[families] > 1)
    return replace(table, traffic=Traffic(request_counts(table.tasks, notes), families)), ungrouped


def _own_splits(outcomes: Sequence[Outcome], table: Table, notes: list[str]) -> tuple[Table, Table, Table]:
    """Train, validation and test, by the table's `split` column. With no test problems, all are scored."""
    split_of: dict[str, str] = {}
    for row, outcome in enumerate(outcomes, 1):
        if outcome.split and split_of.setdefault(outcome.id, outcome.split) != outcome.split:
            raise UserError(
                f"outcome row {row}: id {outcome.id!r} is in both the {split_of[outcome.id]} and the "
                f"{outcome.split} split. A problem belongs to one."
            )
    for task in table.tasks:
        if split_of and split_of.get(task.id) not in SPLITS:
            raise UserError(
                f"id {task.id!r} has the split {split_of.get(task.id)!r}. "
                "Give every problem train, validation or test, or give none a split."
            )
    splits = np.array([split_of.get(task.id, "") for task in table.tasks])
    train, validation, test = (table.take(splits == name) for name in SPLITS)
    if not len(test):
        if split_of:
            notes.append("The table has no test split, so all of its problems are scored.")
        return table.take([]), table.take([]), table
    return (train, validation, test) if len(train) else (validation, table.take([]), test)


def _notes_on(test: Table, train: Table, known_templates_only: bool, prompt_weight: float) -> Iterator[str]:
    if test.traffic.family_count < (1 - SHARE_WORTH_A_NOTE) * len(test):
        yield (
            f"The {len(test):,} scored problems are near-copies of {test.traffic.family_count:,} templates, "
            "and the intervals count each template once. If your traffic is these templates by nature, set "
            "group_by_template to false."
        )
    if known_templates_only:
        yield "Many problems fill the same few templates. The figures cover those templates, not new ones."
    if np.ptp(test.traffic.weights):
        yield "Each problem is weighted by the number of real requests that it stands for."
    if test.samples["prompt_charge"].any():
        yield (
            f"Tokens include each mode's extra prompt tokens, such as its examples, at {prompt_weight:g} of a "
            "completion token each (prompt_token_weight)."
        )
    for mode, count in zip(train.modes, train.counts.sum(axis=0), strict=True):
        if len(train) and not count:
            yield f"No training problem has a sample of mode {mode!r}, so policies cannot learn it."
    if len(test.modes) > 1 and not any(task.question for task in test.tasks):
        yield "The table has no 'question' column, so policies that read the text have nothing to go on."
    yield from missing_probe_notes(test)


def split_outcomes(outcomes: Sequence[Outcome], settings: HarnessSettings) -> Splits:
    if not outcomes:
        raise UserError("the outcome table has no rows.")
    charge, notes = PromptCharge(outcomes, settings.prompt_token_weight), list[str]()
    table = Table.from_outcomes(outcomes, charge=charge)
    all_tasks, table = table.tasks, table.take([has_real_score(task.columns) for task in table.tasks])
    if not len(table):
        raise UserError("no reply in the outcome table could be judged. Add gold answers, or name a judge.")
    table, ungrouped = with_traffic(table, settings.group_by_template is not False, notes)
    train, validation, test = _own_splits(outcomes, table, notes)
    test = with_every_mode(test, "problems to score", notes)
    if len(train) and not train.counts.any(axis=0).all() and validation.has_every_mode.any():
        # Policies could never pick the missing mode, and so would be too easy to beat.
        notes.append(
            "A mode has no sample on a training problem, so policies learn from the validation problems."
        )
        train, validation = validation, table.take([])

    seen_in_training = np.isin(test.traffic.families, train.traffic.families).mean() > SHARE_WORTH_A_NOTE
    if (copied := np.isin(train.traffic.families, test.traffic.families)).any():
        train = train.take(~copied)
        if copied.mean() > 0.5:
            train = validation = table.take([])
        notes.append(
            f"{copied.sum():,} training problems are near-copies of scored ones, so policies do not learn from "
            + ("those." if len(train) else "the training split, and are cross-validated instead.")
        )
    known_templates_only = ungrouped[table.rows_of(test.ids)].mean() > SHARE_WORTH_A_NOTE
    notes += _notes_on(test, train, known_templates_only, settings.prompt_token_weight)
    return Splits(test, train, validation, notes, charge, known_templates_only, seen_in_training, all_tasks)
