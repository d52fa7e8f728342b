"""The training table as it would be if each trace had stopped where the price advises.

A trace stops once its probed answer has held for some tokens, or at a limit. Each mode and price gets the hold
and the limit with the best mean utility. Neither looks ahead or at the gold answer: a model taught to stop
wherever it happened to be right learns to guess, and does so at every price.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sys3.core.modes import END_OF_THINKING, Mode
from sys3.core.types import Outcome
from sys3.core.utility import utility
from sys3.data.outcomes.cells import WrittenProbe

_BREAK = re.compile(r"\n|(?<=[.!?]) (?=[A-Z])|(?<=[。！？])")


class _Stop(NamedTuple):
    """One way to end a trace: its first so many `characters`, and then `text`."""

    correct: float
    tokens: float
    held: float
    characters: int | None = None
    text: str = ""


def _stops(outcome: Outcome, probes: Sequence[WrittenProbe], points: Sequence[int]) -> list[_Stop]:
    """One for each point, then the whole reply. Where a trace cannot stop, the next place stands in."""
    completion, found, since, answer = outcome.completion or "", {}, 0, None
    for probe in probes:
        if probe.answer is None or probe.answer != answer:
            since, answer = probe.at, probe.answer
        # A model cannot count tokens, but it can learn to stop at the end of a line or a sentence.
        if probe.characters and (end := _BREAK.search(completion, probe.characters)):
            tokens = probe.at * end.start() / probe.characters + probe.tokens
            if tokens < outcome.tokens and END_OF_THINKING not in completion[probe.characters : end.start()]:
                found[probe.at] = _Stop(probe.correct, tokens, probe.at - since, end.start(), probe.text)
    stops = [_Stop(outcome.correct, outcome.tokens, np.inf)]
    for point in reversed(points):
        stops.append(found.get(point, stops[-1]))
    return stops[::-1]


def _best_stops(stops: Sequence[Sequence[_Stop]], points: Sequence[int], price: float) -> list[_Stop]:
    correct, tokens, held = np.array([[stop[:3] for stop in row] for row in stops], float).transpose(2, 0, 1)
    worth, best, chosen = utility(correct, tokens, price), -np.inf, []
    for hold in sorted({np.inf, *points, *np.diff(points)}, reverse=True):
        # By trace and limit.
        places = np.minimum((held >= hold).argmax(1)[:, None], np.arange(len(points) + 1))
        means = np.take_along_axis(worth, places, 1).mean(0)
        if means.max() > best:
            best, chosen = means.max(), places[:, means.argmax()].tolist()
    return [row[place] for row, place in zip(stops, chosen, strict=True)]


def _written(outcome: Outcome) -> list[WrittenProbe]:
    return [probe for probe in outcome.probes or () if isinstance(probe, WrittenProbe)]


def _only_shortest(rows: Sequence[Outcome], stops: Sequence[_Stop], min_score: float) -> Iterator[Outcome]:
    """Every row keeps its score and cost, but only a problem's shortest correct one has its text."""
    solved = set()
    for row, stop in sorted(zip(rows, stops, strict=True), key=lambda pair: pair[1].tokens):
        text = None
        if stop.correct >= min_score and row.id not in solved and (completion := row.completion):
            solved.add(row.id)
            text = completion[: stop.characters] + stop.text
        yield Outcome(row.id, row.mode, stop.correct, stop.tokens, completion=text)


def shortened_tables(
    train: Sequence[Outcome], modes: Sequence[Mode], prices: Sequence[float], min_score: float
) -> dict[float, list[Outcome]]:
    # Only a ladder's top rung is probed, and the others share its trace up to their budgets.
    by_trace = {(row.id, row.trace): _written(row) for row in train if row.trace and row.probes}
    tables = defaultdict(list)
    for mode in modes:
        rows, reach = [row for row in train if row.mode == mode.name], mode.budget or np.inf
        probes = [[p for p in by_trace.get((row.id, row.trace or ""), ()) if p.at < reach] for row in rows]
        points = sorted({probe.at for own in probes for probe in own})
        stops = [_stops(row, own, points) for row, own in zip(rows, probes, strict=True)]
        for price in prices if rows else ():
            tables[price] += _only_shortest(rows, _best_stops(stops, points, price), min_score)
    return dict(tables)
