"""A contextual bandit: Thompson sampling over buckets of problems, and the featurizers that make the buckets."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from sys3.errors import UserError, suggest
from sys3.policies.table import OnlinePolicy, Table, Task, imputed
from sys3.problems.fields import holds_gold
from sys3.utility import utility

Featurizer = Callable[[Task], str]

SOLUTION_COLUMNS = ("solution", "chain_of_thought")
MAX_BUCKETS = 1000
MAX_STEPS = 8
_DIGIT = re.compile(r"\d")
_STEP_END = re.compile(r"\n+|(?<=[.!?])\s+")


def _octave(count: int) -> str:
    """The range between powers of two that holds the count, such as 16-31."""
    top = 1 << count.bit_length()
    return f"{top // 2}-{top - 1}"


def _counts(question: str) -> str:
    return f"{_octave(len(question))} characters, {_octave(len(_DIGIT.findall(question)))} digits"


def _steps(task: Task) -> str:
    worked_answers = (text for text in (task.columns.get("answer"), task.answer) if "\n" in str(text))
    solution = next(filter(None, [*map(task.columns.get, SOLUTION_COLUMNS), *worked_answers]), None)
    if solution is None:
        return ""
    steps = solution if isinstance(solution, list) else _STEP_END.split(str(solution).strip())
    return f"{min(len(steps), MAX_STEPS)} steps"


def _column(name: str, task: Task) -> str:
    return str(task.columns.get(name, ""))


def featurizer(name: str) -> Featurizer:
    """The featurizer gives the empty string for a problem that lacks what it reads."""
    if name.startswith("column:"):
        return partial(_column, name.removeprefix("column:"))
    counts = cache(_counts)
    return {"none": lambda task: "all", "counts": lambda task: counts(task.question), "steps": _steps}[name]


def checked_buckets(name: str, tasks: Sequence[Task]) -> list[str]:
    """Each task's bucket, if the featurizer suits these tasks."""
    buckets = list(map(featurizer(name), tasks))
    if name == "steps" and not any(buckets):
        raise UserError(
            f"the featurizer 'steps' needs gold solutions: a column named {' or '.join(SOLUTION_COLUMNS)}, "
            "or answers of several lines."
        )
    if not any(buckets):
        column, usable = name.removeprefix("column:"), {key for task in tasks for key in task.columns}
        raise UserError(
            f"the featurizer '{name}' needs a column '{column}' that is the same in all rows of a problem."
            + suggest(column, usable)
        )
    if len(set(buckets)) > MAX_BUCKETS:
        raise UserError(
            f"the featurizer '{name}' finds {len(set(buckets)):,} different values; "
            f"the limit is {MAX_BUCKETS:,}. Use a coarser column."
        )
    return buckets


PRIOR_TOKEN_SPREAD = 0.5
"""Until samples say otherwise, a reply's length varies by this share of its mean."""


def _evidence(correct: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """(..., 4): what one reply adds to the pulls, successes, tokens and squared tokens."""
    return np.stack([np.ones_like(tokens), correct, tokens, tokens**2], axis=-1)


def _sample_best(evidence: np.ndarray, price: float, rng: np.random.Generator) -> np.ndarray:
    """For summed evidence (..., modes, 4), the mode that is best in one draw from the beliefs."""
    pulls, solved, tokens, squared = np.moveaxis(evidence, -1, 0)
    success = rng.beta(1 + solved, 1 + np.maximum(pulls - solved, 0))
    # A mode that was never tried counts as free, so it gets tried.
    divisor = np.maximum(pulls, 1)
    mean = tokens / divisor
    variance = (np.maximum(squared - tokens * mean, 0) + (PRIOR_TOKEN_SPREAD * mean) ** 2) / divisor
    length = np.maximum(mean + np.sqrt(variance / divisor) * rng.standard_normal(mean.shape), 0)
    return utility(success, length, price).argmax(axis=-1)


class Thompson(OnlinePolicy):
    """Keeps beliefs about each mode's success and length in each bucket. They hold no price, so they serve any."""

    def __init__(self, name: str, features: str = "counts", warm: bool = False, seed: int = 0) -> None:
        self.name = name
        self.features = features
        self.warm = warm
        self.privileged = features == "steps" or holds_gold(features.removeprefix("column:"))
        self.bucket_of = featurizer(features)
        self.rng = np.random.default_rng(seed)
        self.start(())

    def start(self, modes: Sequence[str]) -> None:
        """Forget everything."""
        self.modes = tuple(modes)
        self.buckets: dict[str, int] = {}
        self.evidence = np.zeros((0, len(modes), 4))

    def _bucket_numbers(self, tasks: Sequence[Task]) -> np.ndarray:
        numbers = [self.buckets.setdefault(self.bucket_of(task), len(self.buckets)) for task in tasks]
        if added := len(self.buckets) - len(self.evidence):
            self.evidence = np.pad(self.evidence, [(0, added), (0, 0), (0, 0)])
        return np.array(numbers, int)

    def fit(self, train: Table, validation: Table, prices: Sequence[float]) -> None:
        self.start(train.modes)
        if self.warm and len(train):
            # Samples of one problem are alike, so a problem counts once however many it has.
            buckets = self._bucket_numbers(train.tasks)
            np.add.at(self.evidence, buckets, _evidence(*imputed(train)))

    def choose(self, tasks: Sequence[Task], price: float) -> Sequence[str]:
        buckets = self._bucket_numbers(tasks)
        return [self.modes[mode] for mode in _sample_best(self.evidence[buckets], price, self.rng)]

    def observe(self, task: Task, mode: str, correct: float, tokens: float) -> None:
        (bucket,) = self._bucket_numbers([task])
        self.evidence[bucket, self.modes.index(mode)] += _evidence(np.array(correct), np.array(float(tokens)))

    def replay(self, table: Table, orders: np.ndarray, price: float, rng: np.random.Generator) -> np.ndarray:
        """`choose` and `observe` over all `orders` (runs, problems) at once; the chosen modes, by problem.

        To stay in numpy, feedback comes after each of the first 100 problems, then after every 1% more.
        """
        buckets = self._bucket_numbers(table.tasks)
        evidence = np.repeat(self.evidence[None], len(orders), axis=0)
        runs, starts = np.arange(len(orders))[:, None], table.starts
        choices = np.empty(orders.shape, np.int16)
        seen = 0
        while seen < len(table):
            rows = orders[:, seen : seen + 1 + seen // 100]
            modes = _sample_best(evidence[runs, buckets[rows]], price, rng)
            drawn = starts[rows, modes] + rng.integers(table.counts[rows, modes])
            feedback = _evidence(table.samples["correct"][drawn], table.samples["tokens"][drawn])
            np.add.at(evidence, (runs, buckets[rows], modes), feedback)
            choices[runs, rows] = modes
            seen += rows.shape[1]
        return choices
