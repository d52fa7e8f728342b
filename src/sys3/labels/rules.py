"""Which mode a problem should take at a price, and the grid of prices at which the best modes change."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from sys3.core.progress import warn
from sys3.core.settings import PriceSettings
from sys3.errors import UserError
from sys3.types import Outcome
from sys3.utility import PROMPT_TOKEN_WEIGHT, utility


@dataclass(frozen=True)
class MeanOutcome:
    """The mean outcome of one problem in one mode."""

    accuracy: float
    tokens: float


@dataclass(frozen=True)
class Label:
    id: str
    price: float
    mode: str


class PromptCharge:
    """What an outcome pays for its mode's instruction and examples, in completion tokens.

    The request itself costs the same in every mode, so only what exceeds the problem's shortest prompt is
    charged. A row without `prompt_tokens` pays nothing.
    """

    def __init__(self, table: Iterable[Outcome] = (), weight: float = 0) -> None:
        self._weight = weight
        lengths: dict[str, dict[str, float]] = defaultdict(dict)
        for outcome in table if weight else ():
            if (length := outcome.prompt_tokens) is not None:
                by_mode = lengths[outcome.id]
                by_mode[outcome.mode] = min(length, by_mode.get(outcome.mode, length))
        self._shortest = {problem: min(by_mode.values()) for problem, by_mode in lengths.items()}

        # A problem may lack the mode with the shortest prompt. The complete problems then tell its length.
        modes = {mode for by_mode in lengths.values() for mode in by_mode}
        if complete := [problem for problem, by_mode in lengths.items() if len(by_mode) == len(modes)]:
            usual_extra = {m: fmean(lengths[p][m] - self._shortest[p] for p in complete) for m in modes}
            for problem in lengths.keys() - complete:
                self._shortest[problem] = min(n - usual_extra[mode] for mode, n in lengths[problem].items())

    def __call__(self, outcome: Outcome) -> float:
        if outcome.prompt_tokens is None or outcome.id not in self._shortest:
            return 0
        return self._weight * max(outcome.prompt_tokens - self._shortest[outcome.id], 0)


NO_CHARGE = PromptCharge()
"""For what a model is trained on: a trained model reads no instruction or examples, whichever mode it picks."""


def cell_means(
    outcomes: Iterable[Outcome], charge: PromptCharge = NO_CHARGE
) -> dict[str, dict[str, MeanOutcome]]:
    """By problem, then by mode."""
    samples: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        samples[outcome.id][outcome.mode].append(outcome)

    def mean(rows: Sequence[Outcome]) -> MeanOutcome:
        return MeanOutcome(
            fmean([row.correct for row in rows]), fmean([row.tokens + charge(row) for row in rows])
        )

    return {problem: {mode: mean(rows) for mode, rows in modes.items()} for problem, modes in samples.items()}


def best_utility(cells: Mapping[str, MeanOutcome], price: float) -> str:
    """Ties go to the cheaper mode. Rounding keeps floating-point noise from breaking them."""

    def rank(mode: str) -> tuple[float, float, str]:
        return -round(utility(cells[mode].accuracy, cells[mode].tokens, price), 12), cells[mode].tokens, mode

    return min(cells, key=rank)


def cheapest_correct(cells: Mapping[str, MeanOutcome], price: float) -> str:
    """The cheapest mode that is right at least half the time, or the cheapest of all when none is."""
    return min(cells, key=lambda mode: (cells[mode].accuracy < 0.5, cells[mode].tokens, mode))


RULES = {"best_utility": best_utility, "cheapest_correct": cheapest_correct}


def label_problems(
    outcomes: Iterable[Outcome],
    prices: Sequence[float],
    rule: str = "best_utility",
    prompt_token_weight: float = PROMPT_TOKEN_WEIGHT,
) -> list[Label]:
    """One label per problem and price, among the modes that the problem has samples of."""
    table = list(outcomes)
    return [
        Label(problem, price, RULES[rule](cells, price))
        for problem, cells in cell_means(table, PromptCharge(table, prompt_token_weight)).items()
        for price in prices
    ]


def _switch_prices(cells: Mapping[str, MeanOutcome]) -> list[float]:
    """The prices at which the best of these modes changes."""
    crossings = sorted(
        {
            (a.accuracy - b.accuracy) / (a.tokens - b.tokens)
            for a, b in itertools.permutations(cells.values(), 2)
            if a.accuracy > b.accuracy and a.tokens > b.tokens
        }
    )
    return [p for p in crossings if best_utility(cells, p * 0.999) != best_utility(cells, p * 1.001)]


def _auto_grid(outcomes: Sequence[Outcome], prompt_token_weight: float) -> list[float]:
    """Each price at which the best fixed mode changes, and one price beyond each end.

    Where two fixed modes tie, choosing per problem has the most to gain. The outer prices give the
    model a range in which the dearest and the cheapest mode are clearly right.
    """
    problems = list(cell_means(outcomes, PromptCharge(outcomes, prompt_token_weight)).values())
    modes = {mode for cells in problems for mode in cells}
    # Adaptive collection skips modes on easy problems, so only whole rows compare the modes fairly.
    whole = [cells for cells in problems if len(cells) == len(modes)] or problems
    fixed = {
        mode: MeanOutcome(*np.mean([(c[mode].accuracy, c[mode].tokens) for c in whole if mode in c], axis=0))
        for mode in modes
        if any(mode in cells for cells in whole)
    }
    switches = _switch_prices(fixed)
    if not switches:
        # One mode is both the cheapest and the most accurate: price the dearest at a tenth of an answer.
        switches = [0.1 / max(1.0, *(cell.tokens for cell in fixed.values()))]
        warn(
            "with one mode, the grid of `prices: auto` is arbitrary. Set `prices`."
            if len(fixed) == 1
            else f"no price separates the modes: on average '{best_utility(fixed, 0)}' wins at every price, so the "
            "grid of `prices: auto` is arbitrary. Routing needs a mode that buys accuracy with tokens: try other "
            "modes, higher caps or harder problems."
        )
    return [float(f"{price:.2g}") for price in (switches[0] / 4, *switches, switches[-1] * 4)]


def price_grid(outcomes: Sequence[Outcome], settings: PriceSettings) -> tuple[list[float], float]:
    """The ascending grid and the headline price. `auto` never looks at test problems that are marked so."""
    headline = settings.headline_price
    if settings.prices == "auto":
        # Validation rows stand in where collection thinned the training rows out.
        adaptive = getattr(settings, "adaptive", False)
        splits = ("validation", "train", None) if adaptive else ("train", "validation", None)
        rows = next((rows for split in splits if (rows := [o for o in outcomes if o.split == split])), None)
        if rows is None:
            raise UserError("'prices: auto' needs train or validation rows. Give the grid with --prices.")
        prices = [*_auto_grid(rows, settings.prompt_token_weight), *([] if headline is None else [headline])]
    else:
        prices = settings.prices
    grid = sorted(set(prices))
    if headline is None:
        return grid, grid[(len(grid) - 1) // 2]
    if headline not in grid:
        raise UserError(
            f"headline_price {headline:g} is not one of the prices {grid}. Set it to one of them."
        )
    return grid, headline


def training_grid(outcomes: Sequence[Outcome], settings: PriceSettings) -> tuple[list[float], float]:
    """`price_grid` for a model that will be trained, which then reads no instruction or examples."""
    return price_grid(outcomes, settings.model_copy(update={"prompt_token_weight": 0}))


def headrooms(outcomes: Sequence[Outcome], prices: Sequence[float]) -> list[float]:
    """At each price, what the best mode for each problem gains over the best fixed mode.

    Half of the samples choose and the other half score, or luck would pass for headroom. With one sample
    in a cell there is only hindsight.
    """
    seen: Counter[tuple[str, str]] = Counter()
    halves: tuple[list[Outcome], list[Outcome]] = ([], [])
    for outcome in outcomes:
        halves[seen[outcome.id, outcome.mode] % 2].append(outcome)
        seen[outcome.id, outcome.mode] += 1
    modes = {mode for _, mode in seen}
    even = cell_means(halves[0])
    odd = cell_means(halves[1]) or even
    whole = [problem for problem, cells in odd.items() if len(cells) == len(modes)]
    pairs = [
        pair for problem in whole for pair in ((even[problem], odd[problem]), (odd[problem], even[problem]))
    ]

    def headroom(price: float) -> float:
        def worth(cell: MeanOutcome) -> float:
            return utility(cell.accuracy, cell.tokens, price)

        routed = fmean(worth(scoring[best_utility(choosing, price)]) for choosing, scoring in pairs)
        return routed - max(fmean(worth(scoring[mode]) for _, scoring in pairs) for mode in modes)

    return [headroom(price) if pairs else 0.0 for price in prices]


def run_prices(
    outcomes: Sequence[Outcome], settings: PriceSettings, earlier: Mapping[str, Any]
) -> tuple[list[float], float]:
    """A run's grid and headline price. Under `auto` the headline is where routing has the most to gain.

    `earlier` is the stamp of the run's last labels. Their headline stands while the grid does, since a new
    one would have the run trained again.
    """
    grid, middle = training_grid(outcomes, settings)
    if settings.prices != "auto" or settings.headline_price is not None:
        return grid, middle
    if earlier.get("prices") == grid:
        return grid, earlier["headline_price"]
    gains = headrooms([outcome for outcome in outcomes if outcome.split != "test"], grid)
    # If routing gains nothing at any price, the middle price is used.
    best = max(zip(gains, grid, strict=True), key=lambda pair: (max(0, round(pair[0], 9)), pair[1] == middle))
    return grid, best[1]
