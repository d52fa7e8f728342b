"""Intervals and tests for paired gains: the Bayesian bootstrap over problems, in closed form.

A plain bootstrap cannot resample a loss that it has not seen. A policy that saves a few tokens on twenty
problems and loses a whole answer on one in twenty often looks like a sure winner. So imagined problems
at the extremes join the real ones: half of one at each end for an interval, and a whole worst case for
a test, which is Gaffke's bound and equals Clopper-Pearson's on yes/no data.

With a `Traffic`, problems are weighted, and the bootstrap resamples families of near-copies in their place.
"""

import math
from typing import Any

import numpy as np
from scipy import optimize, special

from sys3.harness.report import Comparison, Gain, Interval
from sys3.policies.table import Traffic

TAIL = 0.025
"""The chance that the truth lies beyond one end of an interval."""
Z = float(special.ndtri(1 - TAIL))
POWER = 0.8
MIN_SAVING = 0.05
"""A smaller share of the tokens is not worth a change."""
FALSELY_BROKEN = 0.1
"""The chance, at most, that any sound workload is called broken."""


def _mean(values: np.ndarray, traffic: Traffic | None) -> Any:
    return values.mean(axis=0) if traffic is None else traffic.mean(values)


def _by_family(differences: np.ndarray, traffic: Traffic | None) -> tuple[np.ndarray, float]:
    """One independent value for each family, with the same mean, and the size of an imagined extreme one."""
    extreme = max(1.0, float(np.abs(differences).max()))
    if traffic is None or (traffic.family_count == len(differences) and not np.ptp(traffic.weights)):
        return differences, extreme
    # A weighted mean is a ratio of two sums over families. These are its linearised terms.
    mean, sizes = traffic.mean(differences), traffic.family_weights
    values = mean + np.bincount(traffic.family_numbers, traffic.weights * (differences - mean)) / sizes.mean()
    # The imagined family is as large as the family of a typical request.
    return values, max(extreme * len(sizes) / traffic.effective_size, float(np.abs(values).max()))


def standard_error(differences: np.ndarray, traffic: Traffic | None = None) -> float:
    values, _ = _by_family(differences, traffic)
    return float(values.std()) / math.sqrt(len(values))


def bounds(
    differences: np.ndarray, traffic: Traffic | None = None, tail: float = TAIL
) -> tuple[float, float]:
    """The interval, by default of 95%, from a gamma curve with the bootstrap's exact mean, variance and skew."""
    differences, extreme = _by_family(differences, traffic)
    values = np.append(differences, [-extreme, extreme]) / extreme
    weights = np.append(np.ones(len(differences)), [0.5, 0.5])
    total = weights.sum()
    mean = weights @ values / total
    centred = values - mean
    spread = math.sqrt(weights @ centred**2 / (total * (total + 1)))
    skew = 2 * (weights @ (centred**2 * centred)) / (total * (total + 1) * (total + 2)) / spread**3
    tails = np.array([tail, 1 - tail])
    if abs(skew) < 1e-4:
        quantiles = special.ndtri(tails)
    else:
        shape = 4 / skew**2
        quantiles = np.sort((special.gammaincinv(shape, tails) - shape) * skew / 2)
    low, high = extreme * (mean + spread * quantiles)
    return float(low), float(high)


def paired_change(differences: np.ndarray, traffic: Traffic | None = None, tail: float = TAIL) -> Interval:
    """The mean change in a share. Where no problem differs, the interval still allows for a rare one that would."""
    mean, (low, high) = float(_mean(differences, traffic)), bounds(differences, traffic, tail)
    return Interval(mean=mean, low=max(min(low, mean), -1.0), high=min(max(high, mean), 1.0))


def share_saved(
    tokens: np.ndarray, baseline: np.ndarray, traffic: Traffic | None = None, tail: float = TAIL
) -> Interval:
    """1 − the ratio of two means over the same problems, by the delta method."""
    if not baseline.any():
        return Interval(mean=0.0, low=0.0, high=0.0)
    ratio = float(_mean(tokens, traffic) / _mean(baseline, traffic))
    residuals = (ratio * baseline - tokens) / _mean(baseline, traffic)
    # Token counts have no known extreme, so the imagined problems are like the furthest one seen.
    furthest = float(np.abs(residuals).max())
    low, high = bounds(residuals / furthest, traffic, tail) if furthest else (0, 0)
    return Interval(
        mean=1 - ratio, low=1 - ratio + furthest * low, high=min(1 - ratio + furthest * high, 1.0)
    )


def holds(comparison: Comparison, drop: float) -> bool:
    """Whether, over its whole intervals, an option saves tokens and stays within the allowed drop."""
    return comparison["tokens_saved"]["low"] > 0 and comparison["accuracy_change"]["low"] >= -drop


def loses_too_much(comparison: Comparison, drop: float) -> bool:
    return comparison["accuracy_change"]["high"] < -drop


def workload_tail(workloads: int) -> float:
    """Widens each workload's interval where there are so many that one would look broken by chance."""
    return min(TAIL, FALSELY_BROKEN / workloads)


def gain_over_best(scored: np.ndarray, rivals: np.ndarray, traffic: Traffic | None = None) -> Gain:
    """The gain of `scored` (problems) over the best of `rivals` (problems, rivals).

    Which rival is truly best is uncertain too, so the lower bound has to clear every one of them.
    """
    best = _mean(rivals, traffic).argmax()
    differences = scored - rivals[:, best]
    mean = float(_mean(differences, traffic))
    if not differences.any():
        return Gain(mean=0.0, low=0.0, high=0.0, sd=0.0)
    intervals = [bounds(scored - rival, traffic) for rival in rivals.T]
    low, high = min(low for low, _ in intervals), intervals[best][1]
    sd = standard_error(differences, traffic) * math.sqrt(len(differences))
    return Gain(mean=mean, low=min(low, mean), high=max(high, mean), sd=sd)


def _p_value(differences: np.ndarray, traffic: Traffic | None) -> float:
    """The bootstrap's probability of a mean at or below zero, by the saddlepoint: exact far into the tail."""
    differences, extreme = _by_family(differences, traffic)
    values = np.append(differences / extreme, -1.0)
    if values.sum() <= 0.1 * math.sqrt(values @ values):
        return 1.0
    tilt = optimize.brentq(lambda t: (values / (1 + t * values)).sum(), 0, 1 - 1e-12)
    root = math.sqrt(2 * np.log1p(tilt * values).sum())
    curvature = tilt * math.sqrt(((values / (1 + tilt * values)) ** 2).sum())
    return float(special.ndtr(-root - math.log(curvature / root) / root))


def p_value_over_best(scored: np.ndarray, rivals: np.ndarray, traffic: Traffic | None = None) -> float:
    """One-sided, against "some rival is at least as good"."""
    return max(_p_value(scored - rival, traffic) for rival in rivals.T)


def detectable_gain(sd: float, problems: int, tests: int = 1) -> float:
    """The smallest true gain that so many problems show with probability POWER."""
    return float(special.ndtri(1 - TAIL / tests) + special.ndtri(POWER)) * sd / math.sqrt(problems)


def problems_needed(gain: float, sd: float, have: int, tests: int = 1, per_independent: float = 1) -> int:
    """How many problems would show a true gain of this size, rounded up to two digits.

    Among near-copies, it takes `per_independent` problems to tell as much as one independent problem.
    """
    by_noise = (detectable_gain(sd, 1, tests) / gain) ** 2
    by_worst_case = math.log(tests / TAIL) / gain
    needed = math.ceil(max((by_noise + by_worst_case) * per_independent, 1.25 * have))
    step = 10 ** max(len(str(needed)) - 2, 0)
    return -(-needed // step) * step
