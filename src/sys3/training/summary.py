"""Accuracy, tokens and shares of a batch of graded replies."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from sys3.core.regulator import Regulator
from sys3.core.types import NO_MODE, Ending, Outcome


def _means(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        "accuracy": fmean(outcome.correct for outcome in outcomes),
        "tokens": fmean(outcome.tokens for outcome in outcomes),
        "cut_off": fmean(outcome.finish_reason == "length" for outcome in outcomes),
        "forced": fmean(outcome.ending == Ending.FORCED for outcome in outcomes),
    }


def rollout_metrics(outcomes: Sequence[Outcome], regulator: Regulator) -> dict[str, float]:
    metrics = _means(outcomes) | {"no_mode": fmean(outcome.mode == NO_MODE for outcome in outcomes)}
    for mode in regulator.modes:
        own = [outcome for outcome in outcomes if outcome.mode == mode.name]
        figures = {"share": len(own) / len(outcomes)} | (_means(own) if own else {})
        metrics |= {f"modes/{mode.name}/{name}": value for name, value in figures.items()}
    return metrics


def price_metrics(outcomes: Sequence[Outcome], prices: Sequence[float]) -> dict[str, float]:
    """Accuracy and length at each price, and within each mode there. `prices` has one entry an outcome."""
    groups = defaultdict(list)
    for outcome, price in zip(outcomes, prices, strict=True):
        groups[f"prices/{price:g}"].append(outcome)
        if outcome.mode != NO_MODE:
            groups[f"prices/{price:g}/{outcome.mode}"].append(outcome)
    means = {group: _means(own) for group, own in groups.items()}
    return {
        f"{group}/{name}": means[group][name] for group in sorted(means) for name in ("accuracy", "tokens")
    }
