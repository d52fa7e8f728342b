"""The samples of one mode and their probes, as arrays."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sys3.core.types import Outcome, Probe
from sys3.eval.policies.table import Table
from sys3.rollout.stopping import NO_ANSWER

MAX_POINTS = 128


def _probes(outcome: Outcome) -> Iterator[Probe]:
    """A trace that has ended cannot be stopped."""
    return (probe for probe in outcome.probes or () if probe.at < outcome.tokens)


def probe_points(table: Table, mode: int) -> np.ndarray:
    """Where the mode was probed. Of too many places, as when each trace has its own, an even spread."""
    samples = table.samples["outcome"][table.cells % len(table.modes) == mode]
    counts = Counter(probe.at for outcome in samples if outcome.probes for probe in _probes(outcome))
    points = np.array(sorted(counts), int)
    if len(points) > MAX_POINTS:
        weights = [counts[point] for point in points]
        spread = np.linspace(0, 1, MAX_POINTS)
        points = np.unique(np.quantile(points, spread, weights=weights, method="inverted_cdf"))
    return points


@dataclass(frozen=True)
class Traces:
    """`rows` and `samples` have one entry a trace. The others are (traces, points), and hold the first
    probe from each point up to the next, where `probed`."""

    rows: np.ndarray
    samples: np.ndarray
    probed: np.ndarray
    at: np.ndarray
    tokens: np.ndarray
    correct: np.ndarray
    answers: np.ndarray
    """Equal answers have equal numbers."""

    @classmethod
    def of(cls, table: Table, mode: int, points: np.ndarray) -> "Traces":
        rows, modes = np.divmod(table.cells, len(table.modes))
        rows, samples = rows[modes == mode], table.samples[modes == mode]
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
        return cls(rows, samples, values[0] > 0, *values)
