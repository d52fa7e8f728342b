"""The report's figures for each policy and mode, and the replies that it shows as examples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations, pairwise

import numpy as np

from sys3.config.stages import STAGES
from sys3.harness.intervals import gain_over_best
from sys3.harness.report import (
    STOCK,
    Bracket,
    ChangedReply,
    Curve,
    Difference,
    Endings,
    Gain,
    Lever,
    Measure,
    Mistake,
    ModeExample,
    ModeSummary,
    Routing,
    Score,
    SourceScore,
)
from sys3.harness.results import ROUNDING_ERROR, Result
from sys3.outcomes.table import WrittenProbe, ending_of
from sys3.policies.table import Table, trace_numbers
from sys3.types import Ending, Outcome
from sys3.utility import utility

CURVE_POINTS = 40
_POLICY_LEVERS = {
    "router": "A router picks each problem's mode",
    "router:hidden": "A router reads the model's hidden state",
    "per_workload": "Each workload gets its best setting",
    "stop": "A rule stops the reasoning early",
    "vote": "Samples vote",
}
_STAGE_LEVERS = {"sft": "Choosing", "distill": "Shortening", "grpo": "GRPO"}


def _trace_leaders(table: Table) -> np.ndarray:
    """For each sample, the sample that represents its trace. That is the one in the smallest cell."""
    cells, numbers = table.cells, trace_numbers(table.samples)
    leaders, traced = np.arange(len(cells), dtype=np.int32), np.flatnonzero(numbers)
    traced = traced[np.argsort(table.counts.ravel()[cells[traced]], kind="stable")]
    keys = (cells[traced] // len(table.modes)).astype(np.int64) << 32 | numbers[traced]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    leaders[traced] = traced[first][inverse]
    return leaders


def _random_halves(table: Table, leaders: np.ndarray, seed: int) -> np.ndarray:
    """Puts each sample in half 0 or 1. A problem's traces alternate, and samples of one trace stay together."""
    place = table.counts.argsort(axis=1, kind="stable").argsort(axis=1)
    place += len(table.modes) * np.arange(len(table))[:, None]
    keys = np.random.default_rng(seed).random(len(leaders)) / 2 + np.repeat(place, table.counts.ravel())
    keys[leaders != np.arange(len(leaders))] = np.inf
    half = np.zeros(len(leaders), np.int8)
    half[np.argsort(keys)[1::2]] = 1
    return half[leaders]


class Oracle:
    """Brackets the utility of taking each problem's best mode.

    The high end chooses and scores on the same samples, so it counts luck. The low end chooses on half of the
    traces and scores on the other half, so it chooses less well than the truth would.
    """

    def __init__(self, table: Table, seed: int) -> None:
        self.table, cells, leaders = table, table.cells, _trace_leaders(table)
        slots = 2 * cells + _random_halves(table, leaders, seed)

        def totals(values: np.ndarray | None) -> np.ndarray:
            flat = np.bincount(slots, values, 2 * table.counts.size)
            return np.moveaxis(flat.reshape(*table.counts.shape, 2), 2, 0)

        def means(counted: np.ndarray) -> list[np.ndarray]:
            """Success and tokens, each (halves, problems, modes), and NaN where nothing is counted."""
            counts = totals(counted)
            counts[counts == 0] = np.nan
            return [totals(counted * table.samples[column]) / counts for column in ("correct", "tokens")]

        # A cell too small to halve is kept for scoring, so none of its traces may have a say in the choice.
        self.unhalved = (totals(None) == 0).any(axis=0)
        self.scoring = means(np.ones(len(cells), bool))
        self.choosing = means(~np.isin(leaders, leaders[self.unhalved.ravel()[cells]]))

    def bracket(self, price: float) -> Bracket:
        whole = self.table.utility(price)
        high = float(self.table.traffic.mean(whole.max(axis=1)))
        if self.unhalved.all():
            return Bracket(low=None, high=high)
        seen, unseen = (utility(success, tokens, price) for success, tokens in (self.choosing, self.scoring))
        # A mode with no sample to choose on is judged by how it does on the other problems.
        elsewhere = (whole.sum(axis=0) - whole) / max(len(whole) - 1, 1)
        chosen = np.where(np.isnan(seen), elsewhere, seen).argmax(axis=2)
        scored = np.take_along_axis(np.where(self.unhalved, whole, unseen[::-1]), chosen[..., None], axis=2)
        return Bracket(low=min(float(self.table.traffic.mean(scored.mean(axis=(0, 2)))), high), high=high)


def best_mix(accuracy: np.ndarray, tokens: np.ndarray, budget: float) -> np.ndarray:
    """Weights on the modes with the best accuracy for at most `budget` mean tokens, or else the cheapest."""
    budget = max(budget, tokens.min())
    single = np.eye(len(tokens))
    mixes = list(single[tokens <= budget])
    for cheap, costly in combinations(np.argsort(tokens), 2):
        if tokens[cheap] < budget < tokens[costly]:
            share = (budget - tokens[cheap]) / (tokens[costly] - tokens[cheap])
            mixes.append((1 - share) * single[cheap] + share * single[costly])
    return max(mixes, key=lambda mix: mix @ accuracy)


def random_mix(table: Table, price: float, tokens: float) -> Result:
    """The most accurate random mix of fixed modes that spends at most so many tokens on average."""
    mix = best_mix(table.traffic.mean(table.success), table.traffic.mean(table.tokens), tokens)
    return Result.of_shares("random_mix", "mix", table, price, np.tile(mix, (len(table), 1)))


def measure_of(table: Table) -> Measure:
    """What to call the scores. A problem with no gold answer is scored by agreement, which is not accuracy."""
    agreeing = [
        name.lower() == "agreement" or "compared_as" in task.columns
        for name, task in zip(table.column("task"), table.tasks, strict=True)
    ]
    return "accuracy" if not any(agreeing) else "agreement" if all(agreeing) else "score"


def endings(outcomes: Iterable[Outcome]) -> Endings | None:
    """The share of each ending, among the replies that record one."""
    counts = Counter(ending_of(outcome.ending, outcome.finish_reason) for outcome in outcomes)
    finished, forced, cap = counts[Ending.FINISHED], counts[Ending.FORCED], counts[Ending.CAP]
    total = finished + forced + cap
    return Endings(finished=finished / total, forced=forced / total, cap=cap / total) if total else None


def mode_summaries(table: Table) -> dict[str, ModeSummary]:
    """Accuracy and tokens are means over the traffic. The counts and endings are of samples."""
    summaries = {}
    for column, mode in enumerate(table.sampled_modes):
        samples = table.samples_of(mode)
        ended, solved = endings(samples["outcome"]), float(samples["correct"].sum())
        summaries[mode] = ModeSummary(
            accuracy=float(table.traffic.mean(table.success[:, column])),
            tokens=float(table.traffic.mean(table.tokens[:, column])),
            cut_off=ended["cap"] if ended else None,
            solved=int(solved) if solved.is_integer() else solved,
            samples=len(samples),
            endings=ended,
            prompt_charge=float(samples["prompt_charge"].mean()),
        )
    return summaries


def _gap_closed(result: Result) -> float | None:
    """The result's gain over the best fixed mode, as a share of the oracle's gain."""
    gap = result.mean(result.oracle_utilities) - result.table.traffic.mean(result.fixed_utilities).max()
    return float(result.gain["mean"] / gap) if gap > ROUNDING_ERROR else None


def _chosen_against_best(result: Result) -> dict[str, dict[str, float]]:
    modes, weights = result.table.sampled_modes, result.table.traffic.weights
    best = Result.in_hindsight(result.table, result.price)
    joint = result.shares_by_mode.T * (weights / weights.sum()) @ best.shares_by_mode
    return {mode: dict(zip(modes, row, strict=True)) for mode, row in zip(modes, joint.tolist(), strict=True)}


def _curve(result: Result, orders: np.ndarray) -> Curve:
    fixed, rows = result.fixed_utilities, np.arange(len(result.table))
    utilities = result.utilities if result.choices is None else fixed[rows, result.choices]
    regret = result.oracle_utilities - utilities
    running = np.take_along_axis(np.broadcast_to(regret, orders.shape), orders, axis=1).cumsum(axis=1)
    counts = np.unique(np.linspace(0, len(rows), CURVE_POINTS + 1).round().astype(int))[1:]
    points = running[:, counts - 1]
    mean, low, high = np.vstack([points.mean(axis=0), np.quantile(points, [0.05, 0.95], axis=0)]).round(4)
    return Curve(problems=counts.tolist(), mean=mean.tolist(), low=low.tolist(), high=high.tolist())


def _by_source(result: Result) -> dict[str, SourceScore]:
    utilities, rival = result.utilities, result.fixed_utilities[:, [result.table.best_fixed(result.price)]]
    return {
        source: SourceScore(
            problems=len(rows),
            accuracy=result.mean(result.success, rows),
            tokens=result.mean(result.tokens, rows),
            utility=result.mean(utilities, rows),
            gain=gain_over_best(utilities[rows], rival[rows], result.table.traffic[rows]),
        )
        for source, rows in result.table.rows_by_source.items()
    }


def score(result: Result, orders: np.ndarray, by_source: bool) -> Score:
    scored = Score(
        kind=result.kind,
        problems=len(result.table),
        accuracy=result.mean(result.success),
        tokens=result.mean(result.tokens),
        utility=result.mean(result.utilities),
        regret=result.mean(result.oracle_utilities - result.utilities),
        gain=result.gain,
        gap_closed=_gap_closed(result),
        mode_share=result.mode_share(),
        curve=_curve(result, orders),
    )
    if by_source:
        scored["sources"] = _by_source(result)
    if result.kind not in ("fixed", "mix"):
        mix = random_mix(result.table, result.price, scored["tokens"])
        scored["accuracy_over_mix"] = scored["accuracy"] - mix.mean(mix.success)
    if result.kind in ("policy", "privileged") or result.routing:
        scored["chosen_against_best"] = _chosen_against_best(result.routing or result)
    if result.kind == "checkpoint" and (replies := result.replies):
        overall = endings(replies.samples["outcome"])
        by_mode = {mode: endings(replies.samples_of(mode)["outcome"]) for mode in replies.modes}
        scored["cut_off"] = overall["cap"] if overall else None
        scored["endings"] = {mode: ended for mode, ended in by_mode.items() if ended}
    if routing := result.routing:
        scored["routing"] = Routing(
            problems=len(routing.table),
            utility=routing.mean(routing.utilities),
            gain=routing.gain,
            best_fixed=f"fixed:{routing.best_fixed}",
            gap_closed=_gap_closed(routing),
            modes=mode_summaries(routing.table),
        )
    return scored


def _paired_gain(later: Result, earlier: Result) -> Gain | None:
    """The gain of `later` on the problems that both answered, or None if there are none."""
    if not (shared := later.table.ids & earlier.table.ids):
        return None
    rows, before = later.table.rows_of(shared), earlier.utilities[earlier.table.rows_of(shared)]
    return gain_over_best(later.utilities[rows], before[:, None], later.table.traffic[rows])


def differences(results: Mapping[str, Result]) -> list[Difference]:
    """Each checkpoint over the one before it and over its NAME:stock row, and the last over every other."""
    names = [name for name, each in results.items() if each.kind == "checkpoint" and not name.endswith(STOCK)]
    pairs = [*pairwise(names), *((name, names[-1]) for name in names[:-2])]
    pairs += [(name + STOCK, name) for name in names if name + STOCK in results]
    return [
        Difference(policy=later, against=earlier, gain=gain)
        for earlier, later in pairs
        if (gain := _paired_gain(results[later], results[earlier]))
    ]


def _stage_levers(results: Mapping[str, Result]) -> Iterator[Lever]:
    """Each stage of training over the stage before it, and the first over the best fixed mode or budget."""
    stages = [results[name] for name in STAGES if name in results and results[name].kind == "checkpoint"]
    if stages and (first := stages[0]).name == STAGES[0]:
        what = f"{_STAGE_LEVERS[first.name]}, over fixed:{first.best_fixed}"
        yield Lever(lever=what, policy=first.name, gain=first.gain)
    for earlier, later in pairwise(stages):
        if gain := _paired_gain(later, earlier):
            what = f"{_STAGE_LEVERS.get(later.name, 'A further stage')}, over {earlier.name}"
            yield Lever(lever=what, policy=later.name, gain=gain)


def levers(test: Table, price: float, results: Mapping[str, Result], shipped: str | None) -> Iterator[Lever]:
    """What each way of saving tokens was worth by itself, at one price. `shipped` names the trained model."""
    fixed, sampled = test.utility(price), len(test.sampled_modes)
    if test.budgets:
        best = sampled + int(test.traffic.mean(fixed[:, sampled:]).argmax())
        gain = gain_over_best(fixed[:, best], fixed[:, :sampled], test.traffic)
        yield Lever(lever="The best budget, over none", policy=f"fixed:{test.modes[best]}", gain=gain)
    for name, what in _POLICY_LEVERS.items():
        if name in results:
            yield Lever(lever=what, policy=name, gain=results[name].gain)
    yield from _stage_levers(results)
    if model := results.get(shipped or ""):
        if routing := model.routing:
            own_best = routing.fixed_utilities[:, routing.table.best_fixed(price)]
            solver = gain_over_best(own_best, fixed[test.rows_of(routing.table.ids)], routing.table.traffic)
            lever = "The best fixed mode after training, over the best before"
            yield Lever(lever=lever, policy=model.name, gain=solver)
            yield Lever(lever="The trained model picks its mode", policy=model.name, gain=routing.gain)
        yield Lever(lever="Training in all", policy=model.name, gain=model.gain)


SHOWN = 10
MAX_CHARACTERS = 2000
WORST, TYPICAL, BEST = 0.0, 0.5, 1.0
"""Which sample of a cell is shown, as a quantile of their scores."""


def _excerpt(text: str | None) -> str | None:
    if text and len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
    return text or None


def _example(table: Table, row: int, column: int, rank: float) -> ModeExample:
    """A cell's means, with the text of one of its samples. A stop rule's or a vote's samples have none."""
    start, count, mode = table.starts[row, column], table.counts[row, column], table.modes[column]
    cell = table.samples[start : start + count]
    outcome = cell["outcome"][np.argsort(cell["correct"], kind="stable")[min(int(rank * count), count - 1)]]
    text = outcome.completion if outcome else None
    if budget := table.budgets.get(mode):
        # Under a budget, the reply is that of the first probe from there on.
        probe = next((p for p in outcome.probes or () if budget.at <= p.at < outcome.tokens), None)
        text = probe.reply(text or "") if isinstance(probe, WrittenProbe) else probe.answer if probe else text
    accuracy, tokens = float(table.success[row, column]), float(table.tokens[row, column])
    return ModeExample(mode=mode, accuracy=accuracy, tokens=tokens, completion=_excerpt(text))


def _example_of(result: Result, row: int, rank: float) -> ModeExample:
    if result.replies:
        success = result.replies.success[row]
        shown = _example(result.replies, row, int(np.nanargmax(success if rank == BEST else -success)), rank)
    else:
        shown = _example(result.table, row, int(result.shares[row].argmax()), rank)
    shown["accuracy"], shown["tokens"] = float(result.success[row]), float(result.tokens[row])
    return shown


def changed_replies(result: Result, baseline: str, rows: np.ndarray) -> list[ChangedReply]:
    """Of the problems at `rows`, those whose score fell most, then any whose score rose."""
    table, changes = result.table, result.accuracy_changes(baseline)
    changed = rows[np.abs(changes[rows]) > ROUNDING_ERROR]
    return [
        ChangedReply(
            id=table.tasks[row].id,
            workload=table.tasks[row].workload,
            question=_excerpt(table.tasks[row].question),
            answer=_excerpt(table.tasks[row].answer),
            baseline=_example(table, row, table.modes.index(baseline), BEST if changes[row] < 0 else WORST),
            chosen=_example_of(result, row, WORST if changes[row] < 0 else BEST),
        )
        for row in changed[np.lexsort((-table.traffic.weights[changed], changes[changed]))][:SHOWN]
    ]


def costliest_mistakes(result: Result) -> list[Mistake]:
    table, fixed = result.table, result.fixed_utilities
    chosen, best = result.shares.argmax(axis=1), fixed.argmax(axis=1)
    regret = (result.oracle_utilities - fixed[np.arange(len(table)), chosen]) * result.shares.any(axis=1)
    return [
        Mistake(
            policy=result.name,
            id=table.tasks[row].id,
            question=_excerpt(table.tasks[row].question),
            answer=_excerpt(table.tasks[row].answer),
            regret=float(regret[row]),
            chosen=_example(table, row, chosen[row], TYPICAL),
            best=_example(table, row, best[row], TYPICAL),
        )
        for row in np.argsort(-regret, kind="stable")[:SHOWN]
        if regret[row] > ROUNDING_ERROR
    ]
