"""An outcome table as arrays, and the interface of the policies that learn from one."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sys3.errors import UserError
from sys3.labels.rules import NO_CHARGE, PromptCharge
from sys3.outcomes.table import MAX_MODES, MAX_TOKENS
from sys3.problems.fields import holds_gold
from sys3.problems.rows import column_key
from sys3.types import Outcome
from sys3.utility import utility

SAMPLE_FIELDS = [("correct", float), ("tokens", float), ("prompt_charge", float), ("outcome", object)]
MIN_TUNING_PROBLEMS = 200


@dataclass(frozen=True, slots=True)
class Task:
    """What a policy may know about a problem before it chooses. This is unrelated to the tasks that grade replies."""

    id: str
    question: str
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The table's other columns, without those that differ between the samples of a problem."""
    answer: str | None = None

    @property
    def workload(self) -> str:
        return str(self.columns.get("workload") or self.columns.get("system") or "(no system prompt)")

    def without_gold(self) -> "Task":
        columns = {key: value for key, value in self.columns.items() if not holds_gold(key)}
        return Task(self.id, self.question, columns)


@dataclass(frozen=True, eq=False)
class Traffic:
    """How much each problem counts in a mean, and which problems are not independent of each other."""

    weights: np.ndarray
    """The number of real requests that each problem stands for."""
    families: np.ndarray
    """A number for each problem. Near-copies are one family, and have the same number."""

    def __getitem__(self, rows: Any) -> "Traffic":
        return Traffic(self.weights[rows], self.families[rows])

    def mean(self, values: np.ndarray) -> Any:
        """The weighted mean over the first axis, which is that of the problems."""
        return np.average(values, axis=0, weights=self.weights)

    @cached_property
    def family_numbers(self) -> np.ndarray:
        """`families`, renumbered from 0 in the order of their first problems."""
        _, first, family_of = np.unique(self.families, return_index=True, return_inverse=True)
        return first.argsort().argsort()[family_of]

    @cached_property
    def family_weights(self) -> np.ndarray:
        return np.bincount(self.family_numbers, self.weights)

    @property
    def family_count(self) -> int:
        return len(self.family_weights)

    @property
    def effective_size(self) -> float:
        """How many independent problems of equal weight would tell as much (Kish's effective sample size)."""
        return float(self.family_weights.sum() ** 2 / (self.family_weights @ self.family_weights))

    def shuffled_families(self, rng: np.random.Generator) -> np.ndarray:
        """For each problem, the place of its family in a random order. Folds are cut from these."""
        return rng.permutation(self.family_count)[self.family_numbers]


class Budget(NamedTuple):
    """The column MODE@AT: the replies of a sampled mode, made to answer after `at` tokens."""

    mode: str
    at: int


@dataclass(frozen=True, eq=False)
class Table:
    """An outcome table as arrays. A cell holds the samples of one problem in one mode.

    `counts`, `success` and `tokens` are (problems, modes): each cell's number of samples, mean score and mean
    tokens. The means are NaN in a cell with no sample.
    """

    tasks: Sequence[Task]
    modes: tuple[str, ...]
    counts: np.ndarray
    success: np.ndarray
    tokens: np.ndarray
    samples: np.ndarray
    """One record of SAMPLE_FIELDS per sample, cell after cell. `tokens` includes the `prompt_charge`."""
    traffic: Traffic
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    """Those of `modes` that were not sampled but read off probes. They are the last columns."""

    def __post_init__(self) -> None:
        # Every policy is handed the same training table.
        for array in (self.counts, self.success, self.tokens, self.samples):
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.tasks)

    def utility(self, price: float) -> np.ndarray:
        return utility(self.success, self.tokens, price)

    def best_fixed(self, price: float) -> int:
        """The column with the highest mean utility."""
        return int(self.traffic.mean(self.utility(price)).argmax())

    @property
    def sampled_modes(self) -> tuple[str, ...]:
        return self.modes[: len(self.modes) - len(self.budgets)]

    @property
    def has_every_mode(self) -> np.ndarray:
        return self.counts.min(axis=1) > 0

    @property
    def sample_shares(self) -> np.ndarray:
        """(problems, modes): the share of each problem's samples that are in each mode."""
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    @property
    def starts(self) -> np.ndarray:
        """Where each cell begins in `samples`."""
        return self.counts.cumsum().reshape(self.counts.shape) - self.counts

    @property
    def cells(self) -> np.ndarray:
        """For each sample, the flat index of its cell: problem × modes + mode."""
        return np.repeat(np.arange(self.counts.size, dtype=np.int32), self.counts.ravel())

    def samples_of(self, mode: str) -> np.ndarray:
        return self.samples[self.cells % len(self.modes) == self.modes.index(mode)]

    def sample_rows(self, mode: str) -> np.ndarray:
        """The problem that each of `samples_of(mode)` belongs to."""
        return np.repeat(np.arange(len(self)), self.counts[:, self.modes.index(mode)])

    @cached_property
    def ids(self) -> set[str]:
        return {task.id for task in self.tasks}

    def rows_of(self, ids: Container[str]) -> np.ndarray:
        return np.flatnonzero([task.id in ids for task in self.tasks])

    def column(self, name: str) -> list[str]:
        """Each problem's value as text, however the user's file spells the column's name."""
        present = {key for task in self.tasks for key in task.columns}
        keys = sorted(key for key in present if column_key(key) == name)
        cells = (next((task.columns[key] for key in keys if key in task.columns), "") for task in self.tasks)
        return [str(cell).strip() for cell in cells]

    @cached_property
    def rows_by_source(self) -> dict[str, np.ndarray]:
        return rows_by(source or "(no source)" for source in self.column("source"))

    def take(self, rows: Any) -> "Table":
        """The table of the problems at these indices, or under this mask."""
        rows = np.arange(len(self))[rows]
        if np.array_equal(rows, np.arange(len(self))):
            return self
        sizes = self.counts[rows].sum(axis=1)
        shift = self.starts[rows, 0] - (sizes.cumsum() - sizes)
        return replace(
            self,
            tasks=[self.tasks[row] for row in rows],
            counts=self.counts[rows],
            success=self.success[rows],
            tokens=self.tokens[rows],
            samples=self.samples[np.repeat(shift, sizes) + np.arange(sizes.sum())],
            traffic=self.traffic[rows],
        )

    @classmethod
    def from_outcomes(
        cls, outcomes: Sequence[Outcome], modes: Sequence[str] | None = None, charge: PromptCharge = NO_CHARGE
    ) -> "Table":
        """Sorts problems by id, and modes by their tokens unless given, so the rows' order changes nothing."""
        samples = np.empty(len(outcomes), SAMPLE_FIELDS)
        samples["correct"] = [outcome.correct for outcome in outcomes]
        samples["tokens"] = [outcome.tokens for outcome in outcomes]
        samples["outcome"] = np.fromiter(outcomes, object, len(outcomes))
        _check_values(samples)
        samples["prompt_charge"] = [charge(outcome) for outcome in outcomes]
        samples["tokens"] += samples["prompt_charge"]
        modes = _cheapest_first(outcomes, samples["tokens"]) if modes is None else modes
        tasks = _tasks(outcomes)
        row_of = {task.id: row for row, task in enumerate(tasks)}
        column_of = {mode: column for column, mode in enumerate(modes)}
        cells = np.fromiter((row_of[o.id] * len(modes) + column_of[o.mode] for o in outcomes), np.int32)
        order = np.lexsort((trace_numbers(samples), samples["tokens"], samples["correct"]))
        independent = Traffic(np.ones(len(tasks)), np.arange(len(tasks)))
        return table_of_samples(tasks, independent, modes, cells[order], samples[order])


def table_of_samples(
    tasks: Sequence[Task], traffic: Traffic, modes: Sequence[str], cells: np.ndarray, samples: np.ndarray
) -> Table:
    """`cells` has the flat index of each sample's cell. Within a cell, samples keep their order."""

    def total(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(cells, values, len(tasks) * len(modes)).reshape(len(tasks), len(modes))

    counts, order = total(None), cells.argsort(kind="stable")
    divisor = np.where(counts > 0, counts, np.nan)
    success, tokens = total(samples["correct"]) / divisor, total(samples["tokens"]) / divisor
    return Table(tasks, tuple(modes), counts, success, tokens, samples[order], traffic)


def rows_by(names: Iterable[str]) -> dict[str, np.ndarray]:
    """The indices at which each name occurs, sorted by name."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return {name: np.array(rows[name]) for name in sorted(rows)}


def trace_numbers(samples: np.ndarray) -> np.ndarray:
    """Each sample's trace, numbered by name from 1, or 0 for none. A name counts within one problem only."""
    names = sorted({outcome.trace for outcome in samples["outcome"]} - {None})
    number_of = {name: number for number, name in enumerate([None, *names])}
    return np.fromiter((number_of[outcome.trace] for outcome in samples["outcome"]), np.int32, len(samples))


def _check_values(samples: np.ndarray) -> None:
    for column, limit, expected in (
        ("correct", 1, "true, false or from 0 to 1"),
        ("tokens", MAX_TOKENS, f"from 0 to {MAX_TOKENS:g}"),
    ):
        if not (valid := (samples[column] >= 0) & (samples[column] <= limit)).all():
            row = int(valid.argmin())
            outcome = samples["outcome"][row]
            raise UserError(
                f"outcome row {row + 1} (id {outcome.id!r}, mode {outcome.mode!r}): "
                f"'{column}' must be {expected}; got {getattr(outcome, column)!r}."
            )


def _cheapest_first(outcomes: Sequence[Outcome], tokens: np.ndarray) -> list[str]:
    rows = rows_by(outcome.mode for outcome in outcomes)
    if len(rows) > MAX_MODES:
        raise UserError(f"the 'mode' column holds {len(rows):,} names; the limit is {MAX_MODES}.")
    return sorted(rows, key=lambda mode: tokens[rows[mode]].mean())


def _tasks(outcomes: Sequence[Outcome]) -> list[Task]:
    questions: dict[str, str] = {}
    answers = {outcome.id: outcome.answer for outcome in outcomes if outcome.answer}
    extras: dict[str, Mapping[str, Any]] = {}
    # A column that differs between a problem's samples, or that only some of them have, can tell a policy
    # the outcome. A reward, a latency and an error message are such columns.
    hidden = {"tool_calls", "insertions"}
    for outcome in outcomes:
        if outcome.question and questions.setdefault(outcome.id, outcome.question) != outcome.question:
            raise UserError(f"id {outcome.id!r} stands for two different questions; give each its own id.")
        own = outcome.extra or {}
        if (first := extras.setdefault(outcome.id, own)) != own:
            hidden.update(key for key in {*first, *own} if first.get(key) != own.get(key))

    def columns(id_: str) -> dict[str, Any]:
        return {key: value for key, value in extras[id_].items() if key not in hidden and value is not None}

    return [Task(id_, questions.get(id_, ""), columns(id_), answers.get(id_)) for id_ in sorted(extras)]


class CellMeans(NamedTuple):
    """Both are (problems, modes)."""

    success: np.ndarray
    tokens: np.ndarray


def imputed(table: Table) -> CellMeans:
    """The table's means, with an estimate in every missing cell.

    Adaptive collection skips a costly mode where a cheaper one succeeds, so the cells that remain are the
    hard ones and their mean is too low. A skipped mode is taken to do as well as the cheaper ones did.
    """
    success, tokens = np.nan_to_num(table.success), np.nan_to_num(table.tokens)
    cheaper_success = np.maximum.accumulate(success, axis=1)
    size = np.array([[1.0, len(task.question)] for task in table.tasks])
    for mode, seen in enumerate(table.counts.T > 0):
        if not seen.any():
            tokens[:, mode] = tokens.max(initial=0)
        elif not seen.all():
            success[~seen, mode] = np.maximum(cheaper_success[~seen, mode], success[seen, mode].mean())
            lengths = tokens[seen, mode]
            line = np.linalg.lstsq(size[seen], lengths)[0]
            tokens[~seen, mode] = np.clip(size[~seen] @ line, lengths.min(), lengths.max())
    return CellMeans(success, tokens)


def tuning_rows(train: Table, validation: Table, rng: np.random.Generator) -> np.ndarray:
    """A mask of the training problems to tune on: a quarter, or none if `validation` is large enough."""
    if len(validation) >= MIN_TUNING_PROBLEMS:
        return np.zeros(len(train), bool)
    return train.traffic.shuffled_families(rng) < train.traffic.family_count // 4


class Policy(ABC):
    """Picks a mode for each problem. The harness works on copies, so no state passes between folds."""

    name: str
    privileged: bool = False
    """The policy reads the gold answer. The report shows its score, but never recommends it."""
    any_price: bool = False
    """One fit serves every price, so the search for the operating point may try further ones."""
    takes_budgets: bool = False
    """The policy's tables also have a column MODE@AT for each probed budget, which it may choose like a mode."""

    def fit(self, train: Table, validation: Table, prices: Sequence[float]) -> None:  # noqa: B027
        """Learn from problems that will not be scored. Either table may be empty or have missing cells."""

    @abstractmethod
    def choose(self, tasks: Sequence[Task], price: float) -> Sequence[str]:
        """One mode name per task."""


class OnlinePolicy(Policy):
    """A policy that goes on learning from its own choices while it is scored."""

    @abstractmethod
    def observe(self, task: Task, mode: str, correct: float, tokens: float) -> None:
        """One sample of the chosen mode. What the other modes would have done stays hidden.

        `correct` is True or False, unless the sample has a score between the two.
        """


class PerWorkload(Policy):
    """Gives each workload the fixed mode or budget that did best on its training problems."""

    name = "per_workload"
    any_price = takes_budgets = True

    def fit(self, train: Table, validation: Table, prices: Sequence[float]) -> None:
        self.modes, self.means, self.most_accurate = train.modes, {}, train.sampled_modes[-1]
        if len(train):
            outcomes = np.stack(imputed(train), axis=1)
            workloads = rows_by(task.workload for task in train.tasks)
            self.means = {name: train.traffic[rows].mean(outcomes[rows]) for name, rows in workloads.items()}
            self.most_accurate = train.modes[train.traffic.mean(outcomes[:, 0]).argmax()]

    def choose(self, tasks: Sequence[Task], price: float) -> Sequence[str]:
        best = {
            name: self.modes[utility(success, tokens, price).argmax()]
            for name, (success, tokens) in self.means.items()
        }
        return [best.get(task.workload, self.most_accurate) for task in tasks]
