"""The training table as it would be if each trace had stopped where the price advises.

A trace stops once its probed answer has held for some tokens, or at a limit. Each mode and price gets the hold
and the limit with the best mean utility. Neither looks ahead or at the gold answer: a model taught to stop
wherever it happened to be right learns to guess, and does so at every price.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sys3.core.modes import Mode
from sys3.core.progress import warn
from sys3.core.thinking import END_OF_THINKING
from sys3.outcomes.table import WrittenProbe
from sys3.types import Outcome
from sys3.utility import utility

_BREAK = re.compile(r"\n|(?<=[.!?])(?<!\b[DM][rs]\.)(?<!\bMrs\.) (?=[A-Z])|(?<=[。！？])")


class _Stop(NamedTuple):
    """One way to end a trace: its first so many `characters`, and then `text`."""

    correct: float
    tokens: float
    held: float
    characters: int | None = None
    text: str = ""


def _stops(outcome: Outcome, probes: Sequence[WrittenProbe], points: Sequence[int]) -> list[_Stop]:
    """One for each point, then the whole reply. A point where the trace cannot stop gets the next stop."""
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


def _with_best_text(
    rows: Sequence[Outcome], stops: Sequence[_Stop], price: float, min_score: float
) -> Iterator[Outcome]:
    """Every row keeps its score and cost, but of a problem's correct ones only the best has its text."""
    pairs = sorted(zip(rows, stops, strict=True), key=lambda pair: pair[1].tokens)
    best: dict[str, Outcome] = {}
    for row, stop in sorted(pairs, key=lambda pair: -utility(pair[1].correct, pair[1].tokens, price)):
        if stop.correct >= min_score and row.completion is not None:
            best.setdefault(row.id, row)
    for row, stop in pairs:
        text = (row.completion or "")[: stop.characters] + stop.text if best.get(row.id) is row else None
        yield Outcome(row.id, row.mode, stop.correct, stop.tokens, completion=text, extra=row.extra)


def shortened_tables(
    train: Sequence[Outcome], modes: Sequence[Mode], prices: Sequence[float], min_score: float
) -> dict[float, list[Outcome]]:
    # Of modes that differ only in budget, the longest is probed. The others share its trace up to their budgets.
    by_trace = {(row.id, row.trace): _written(row) for row in train if row.trace and row.probes}
    earliest = min((probe.at for probes in by_trace.values() for probe in probes), default=0)
    tables: dict[float, list[Outcome]] = {price: [] for price in prices}
    uncut = []
    for mode in modes:
        rows = [row for row in train if row.mode == mode.name]
        # A plan shares its trace with its first step's mode, but that mode's probes do not cut the plan.
        reach = 0 if mode.needs_rollout else mode.budget or np.inf
        probes = [[p for p in by_trace.get((row.id, row.trace or ""), ()) if p.at < reach] for row in rows]
        if not any(probe.answer for own in probes for probe in own):
            # Code, a judge and a user's grader name no answer, so the whole text must hold.
            probes = [[replace(probe, answer=probe.text) for probe in own] for own in probes]
        points = sorted({probe.at for own in probes for probe in own})
        if not (points or mode.needs_rollout) and any(row.tokens > earliest for row in rows):
            uncut.append(mode.name)
        stops = [_stops(row, own, points) for row, own in zip(rows, probes, strict=True)]
        for price in prices if rows else ():
            tables[price] += _with_best_text(rows, _best_stops(stops, points, price), price, min_score)
    if uncut:
        warn(
            f"shorten: no probes to cut by in {', '.join(uncut)}, so each price teaches the same solutions there. "
            "Collect with probe_at. A ladder's lower rungs need that from the start, and without `adaptive`."
        )
    return tables
