"""Ways to cut a mode's replies short: a fixed budget, a learnt stop rule, and a vote that ends on agreement.

A probe is the answer that a trace would give if it were stopped at some token. Budgets and the stop rule are
scored from the table's probes, with no further replies.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge

from sys3.errors import UserError, suggest
from sys3.grading import group_answers
from sys3.policies.table import Budget, Table, table_of_samples, trace_numbers
from sys3.rollout.stopping import NO_ANSWER, StopRule, answer_signs
from sys3.types import Outcome, Probe
from sys3.utility import utility

MAX_POINTS = 128
RIDGE_PENALTY = 0.3
"""The stop rule's penalty, on the scale where each problem has a weight of one."""
MIN_VOTES, MAX_VOTES = 3, 5


def _probes(outcome: Outcome) -> list[Probe]:
    """The probes before the end of the trace. A later one could stop nothing."""
    return [probe for probe in outcome.probes or () if probe.at < outcome.tokens]


def probe_points(table: Table, mode: str) -> np.ndarray:
    """The token counts at which the mode was probed, thinned evenly to MAX_POINTS."""
    counts = Counter(probe.at for outcome in table.samples_of(mode)["outcome"] for probe in _probes(outcome))
    points = np.array(sorted(counts), int)
    if len(points) <= MAX_POINTS:
        return points
    weights, spread = [counts[point] for point in points], np.linspace(0, 1, MAX_POINTS)
    return np.unique(np.quantile(points, spread, weights=weights, method="inverted_cdf"))


@dataclass(frozen=True)
class Traces:
    """One mode's samples and their probes. `rows` and `samples` have one entry per trace.

    The other arrays are (traces, points). A cell describes the trace's first probe at or after that point and
    before the next point. `probed` says whether there is such a probe.
    """

    rows: np.ndarray
    samples: np.ndarray
    probed: np.ndarray
    at: np.ndarray
    """What the trace has cost up to the probe, with the charge for its prompt."""
    tokens: np.ndarray
    correct: np.ndarray
    answers: np.ndarray
    """Equal answers have equal numbers."""

    @classmethod
    def of(cls, table: Table, mode: str, points: np.ndarray) -> "Traces":
        samples = table.samples_of(mode)
        values = np.zeros((4, len(samples), len(points)))
        number_of: dict[str | None, int] = {None: NO_ANSWER}
        for trace, outcome in enumerate(samples["outcome"]):
            found = [
                (probe.at, probe.tokens, probe.correct, number_of.setdefault(probe.answer, len(number_of)))
                for probe in _probes(outcome)
                if len(points) and probe.at >= points[0]
            ]
            if found:
                probes = np.array(found).T
                places, first = np.unique(points.searchsorted(probes[0], "right") - 1, return_index=True)
                values[:, trace, places] = probes[:, first]
        at, tokens, correct, answers = values
        paid = at + samples["prompt_charge"][:, None]
        return cls(table.sample_rows(mode), samples, at > 0, paid, tokens, correct, answers)

    def under_budget(self, point: int) -> np.ndarray:
        """The samples if each trace answers at its first probe from that point on, or else runs to its end."""
        samples, cut = self.samples.copy(), self.probed[:, point:].any(axis=1)
        first = point + self.probed[cut, point:].argmax(axis=1)
        samples["correct"][cut] = self.correct[cut, first]
        samples["tokens"][cut] = self.at[cut, first] + self.tokens[cut, first]
        return samples


def _with_named_traces(table: Table) -> Table:
    """Gives every sample a trace name, so that its budgets are known to come from one reply."""
    samples = table.samples
    # Samples that differ only in their probes need an order too, or the file's order would move the oracle.
    probes = [hash(tuple((p.at, p.tokens, p.correct) for p in o.probes or ())) for o in samples["outcome"]]
    keys = np.array(probes), trace_numbers(samples), samples["tokens"], samples["correct"], table.cells
    samples = samples[np.lexsort(keys)]
    for index, outcome in enumerate(samples["outcome"]):
        if outcome.trace is None:
            samples["outcome"][index] = replace(outcome, trace=f"\0{index}")
    return replace(table, samples=samples)


def probed_budgets(table: Table) -> dict[str, Budget]:
    """A budget for each point at which a mode was probed, by its name."""
    budgets = (Budget(mode, int(at)) for mode in table.modes for at in probe_points(table, mode))
    return {name: each for each in budgets if (name := f"{each.mode}@{each.at}") not in table.modes}


def with_budgets(table: Table, budgets: Mapping[str, Budget]) -> Table:
    """Adds a column for each of the budgets."""
    if not budgets:
        return table
    table, names = _with_named_traces(table), [*table.modes, *budgets]
    cells = [table.sample_rows(mode) * len(names) + column for column, mode in enumerate(table.modes)]
    samples = [table.samples_of(mode) for mode in table.modes]
    for mode in table.modes:
        if points := {name: budget.at for name, budget in budgets.items() if budget.mode == mode}:
            traces = Traces.of(table, mode, np.array(list(points.values())))
            cells += [traces.rows * len(names) + names.index(name) for name in points]
            samples += map(traces.under_budget, range(len(points)))
    wider = table_of_samples(table.tasks, table.traffic, names, np.hstack(cells), np.hstack(samples))
    return replace(wider, budgets=budgets)


def missing_probe_notes(table: Table) -> Iterator[str]:
    for mode in table.modes:
        if len(points := probe_points(table, mode)):
            traces = Traces.of(table, mode, points)
            unprobed = [o.probes is None and o.tokens > points[0] for o in traces.samples["outcome"]]
            skipped = (traces.probed[:, 1:] > traces.probed[:, :-1]).any(axis=1)
            if (gaps := np.logical_or(skipped, unprobed)).any():
                yield (
                    f"{gaps.sum():,} of the {len(gaps):,} {mode} traces lack a probe at some budget. There they "
                    "run on to their next probe or their end, and pay for it."
                )


def fixed_index(table: Table, name: str, what: str) -> int:
    """The column of MODE or MODE@AT, with or without `fixed:` before it."""
    for mode in (name, name.removeprefix("fixed:")):
        if mode in table.modes:
            return table.modes.index(mode)
    known, budgets = ", ".join(table.sampled_modes), list(table.budgets)
    known += f", and budgets from {budgets[0]} to {budgets[-1]}" if budgets else ""
    raise UserError(f"{what} '{name}' is not in the table, which has {known}.{suggest(mode, table.modes)}")


class Runs(NamedTuple):
    """What a rule got, starting from each sample of a mode. `correct` and `tokens` are (samples, prices)."""

    rows: np.ndarray
    correct: np.ndarray
    tokens: np.ndarray

    def utilities(self, prices: np.ndarray) -> np.ndarray:
        """The mean at each price, in which every problem counts once."""
        if not len(self.rows):
            return np.full(len(prices), -np.inf)
        weights = 1 / np.bincount(self.rows)[self.rows]
        return np.average(utility(self.correct, self.tokens, prices), axis=0, weights=weights)


class Rule(ABC):
    """Acts on one mode's replies as they come, where a `Policy` chooses before any reply."""

    name: str
    needs: str
    """What a table must hold for the rule to be scored, as a message says it."""

    @abstractmethod
    def usable_modes(self, table: Table) -> list[str]: ...

    @abstractmethod
    def run(self, train: Table, scored: Table, mode: str, prices: np.ndarray) -> Runs:
        """Learns from `train`, and runs on `scored`."""

    def best_modes(self, train: Table, scored: Table, prices: np.ndarray) -> list[str]:
        """For each price, the mode that does best on `train`, of those that the rule can run on `scored`."""
        modes = self.usable_modes(scored)
        if len(modes) == 1:
            return modes * len(prices)
        utilities = [self.run(train, train, mode, prices).utilities(prices) for mode in modes]
        return [modes[best] for best in np.argmax(utilities, axis=0)]


def _play_stop_rule(traces: Traces, prices: np.ndarray, fits: dict[int, Ridge]) -> Runs:
    """Plays the stop rule from the last point to the first, since an earlier stop overrides what would follow.

    A point that `fits` lacks is fitted on the way: a ridge regression predicts the advantage of stopping there
    from how the probed answers have behaved so far (Longstaff and Schwartz's method).
    """
    correct, tokens = (np.tile(traces.samples[key][:, None], len(prices)) for key in ("correct", "tokens"))
    weights = 1 / np.bincount(traces.rows)[traces.rows]
    for point, signs in reversed(list(enumerate(answer_signs(traces.probed, traces.answers)))):
        probed = traces.probed[:, point]
        now, at = traces.correct[probed, point, None], traces.at[probed, point, None]
        if point not in fits:
            advantage = utility(now, at, prices) - utility(correct[probed], tokens[probed], prices)
            fits[point] = Ridge(RIDGE_PENALTY).fit(signs, advantage, weights[probed])
        stops = signs @ np.atleast_2d(fits[point].coef_).T + fits[point].intercept_ > 0
        correct[probed] = np.where(stops, now, correct[probed])
        tokens[probed] = np.where(stops, at, tokens[probed]) + traces.tokens[probed, point, None]
    return Runs(traces.rows, correct, tokens)


def _fit_stops(train: Table, mode: str, prices: np.ndarray) -> tuple[np.ndarray, dict[int, Ridge]]:
    """The points at which to probe, and the regression of each."""
    points, fits = probe_points(train, mode), dict[int, Ridge]()
    _play_stop_rule(Traces.of(train, mode, points), prices, fits)
    return points, fits


class Stop(Rule):
    """Answers at a probe if that has a higher expected utility than going on."""

    name = "stop"
    needs = "a 'probes' column"

    def usable_modes(self, table: Table) -> list[str]:
        return [mode for mode in table.modes if any(o.probes for o in table.samples_of(mode)["outcome"])]

    def run(self, train: Table, scored: Table, mode: str, prices: np.ndarray) -> Runs:
        points, fits = _fit_stops(train, mode, prices)
        return _play_stop_rule(Traces.of(scored, mode, points), prices, fits)

    def servable(
        self, train: Table, scored: Table, prices: np.ndarray, probe_tokens: Mapping[str, int]
    ) -> Iterator[StopRule]:
        """For each price, the rule that `run` plays, in the form that the gateway serves."""
        modes = self.best_modes(train, scored, prices)
        fitted = {mode: _fit_stops(train, mode, prices) for mode in set(modes)}
        for index, mode in enumerate(modes):
            points, fits = fitted[mode]
            yield StopRule(
                mode=mode,
                probe_tokens=probe_tokens[mode],
                points=points.tolist(),
                slopes=tuple(np.atleast_2d(fits[point].coef_)[index].tolist() for point in sorted(fits)),
                intercepts=tuple(fits[point].intercept_[index] for point in sorted(fits)),
            )


def _numbered_answers(samples: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the samples' answers, and gives their tokens. A table with no extracted answers uses the last probes."""
    outcomes, tokens = samples["outcome"], samples["tokens"]
    answers = [outcome.extracted for outcome in outcomes]
    if not any(answers):
        answers = [outcome.probes[-1].answer if outcome.probes else None for outcome in outcomes]
        tokens = tokens + [outcome.probes[-1].tokens if outcome.probes else 0 for outcome in outcomes]
    starts = np.unique(rows, return_index=True)[1].tolist()
    for start, end in pairwise([*starts, len(rows)]):
        if len(set(answers[start:end])) > 1:
            lang = (outcomes[start].extra or {}).get("lang") or "en"
            answers[start:end] = group_answers(answers[start:end], lang)
    number_of = {answer: number for number, answer in enumerate(sorted(set(answers) - {None}))}
    return np.array([number_of.get(answer, NO_ANSWER) for answer in answers], int), tokens


class Vote(Rule):
    """Samples until two answers agree. Where no two do, the first answer stands."""

    name = "vote"
    needs = f"{MIN_VOTES} samples in every cell of a mode, with an 'extracted' column or probes with answers"

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def usable_modes(self, table: Table) -> list[str]:
        def has_answers(mode: str) -> bool:
            outcomes = table.samples_of(mode)["outcome"]
            return any(each.extracted or (each.probes and each.probes[-1].answer) for each in outcomes)

        fewest = dict(zip(table.modes, table.counts.min(axis=0), strict=True))
        return [mode for mode in table.modes if fewest[mode] >= MIN_VOTES and has_answers(mode)]

    def run(self, train: Table, scored: Table, mode: str, prices: np.ndarray) -> Runs:
        """Shuffles each cell once. Each of its samples then starts one vote, which goes round the cell."""
        rows, counts = scored.sample_rows(mode), scored.counts[:, scored.modes.index(mode)]
        enough = counts[rows] >= MIN_VOTES
        rows, samples = rows[enough], scored.samples_of(mode)[enough]
        answers, costs = _numbered_answers(samples, rows)
        order = np.lexsort((answers, costs, samples["correct"], rows))
        order = order[np.lexsort((np.random.default_rng(self.seed).random(len(rows)), rows))]

        votes, turns = np.arange(len(rows)), np.arange(MAX_VOTES)
        size, start = counts[rows, None], rows.searchsorted(rows)[:, None]
        drawn = order[start + (votes[:, None] - start + turns) % size]
        given = np.where(turns < size, answers[drawn], NO_ANSWER)
        answered = given != NO_ANSWER
        repeats = np.tril(given[:, :, None] == given[:, None, :], -1).any(axis=2) & answered
        agreed = repeats.any(axis=1)
        last = np.where(agreed, repeats.argmax(axis=1), np.minimum(size[:, 0], MAX_VOTES) - 1)
        correct = samples["correct"][drawn[votes, np.where(agreed, last, answered.argmax(axis=1))]]
        tokens = (costs[drawn] * (turns <= last[:, None])).sum(axis=1)
        return Runs(rows, np.tile(correct[:, None], len(prices)), np.tile(tokens[:, None], len(prices)))
