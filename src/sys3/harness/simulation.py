"""A synthetic stream whose true success rates are known, so that regret is exact. No model is involved."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from sys3.config.harness import HarnessSettings
from sys3.harness.evaluation import build_report
from sys3.harness.report import Report
from sys3.harness.results import Setup
from sys3.harness.splits import Splits
from sys3.policies.registry import build_policies, suited_to
from sys3.policies.table import Table
from sys3.policies.thompson import Thompson
from sys3.types import Outcome

Signal = Literal["length", "word", "plan"]

MODES = ("direct", "cot", "plan_verify")
DIFFICULTIES = ("easy", "medium", "hard")
SHARES = np.array([0.41, 0.315, 0.275])
SUCCESS = np.array([[0.92, 0.95, 0.96], [0.59, 0.905, 0.96], [0.29, 0.565, 0.745]])
MEAN_TOKENS = np.array([25.0, 158.0, 472.0])
PRICE = 0.0005
TOKEN_SHAPE = 16
"""The shape of the gamma distribution of a reply's length. It makes the spread a quarter of the mean."""

# Within each list the words are equally long, so that the `word` stream's questions are too.
NAMES = ("Anna", "Binh", "Carl", "Dana", "Emil", "Hana", "Ivan", "Linh", "Minh", "Omar", "Rosa", "Tuan")
THINGS = ("apples", "crates", "lemons", "stamps", "shells", "tokens", "bricks", "plates")
PLACES = ("market", "school", "garden", "museum", "office", "bakery")
VERBS = ("buys", "gets", "wins", "sees")
TELLING_WORDS = ("total", "share", "ratio")
CLAUSE_RANGES = ((1, 4), (3, 7), (5, 11))

PREPARATIONS = {
    "plain": (),
    "dated": ("lookup",),
    "large": ("calculate",),
    "taxed": ("lookup", "calculate"),
    "coded": ("calculate", "lookup"),
}
"""The word that marks a task of the `plan` stream, and the steps that its draft needs first, in order."""
SLIPS = dict(zip(TELLING_WORDS, (0.0, 0.3, 0.7), strict=True))
"""A second word, and the chance that the draft has a slip."""
STEP_TOKENS = {"lookup": 200.0, "calculate": 160.0, "draft": 100.0, "check": 200.0}
PREPARED, OUT_OF_ORDER, UNPREPARED = 0.95, 0.65, 0.45
MISSED_BY_A_CHECK = 0.4
PLANS = [(*first, "draft", *["check"] * checks) for first in PREPARATIONS.values() for checks in range(3)]


@dataclass(frozen=True)
class Stream:
    modes: dict[str, Sequence[str]]
    """Each mode's steps. Only a plan has any."""
    difficulties: Sequence[str]
    shares: np.ndarray
    success: np.ndarray
    """(difficulties, modes)"""
    mean_tokens: np.ndarray
    question: Callable[[int, np.random.Generator], str]


def _pick(words: Sequence[str], rng: np.random.Generator) -> str:
    return words[int(rng.integers(len(words)))]


def _clauses(count: int, rng: np.random.Generator) -> list[str]:
    pick = partial(_pick, rng=rng)
    return [
        f"{pick(NAMES)} {pick(VERBS)} {rng.integers(10, 100)} {pick(THINGS)} at the {pick(PLACES)}."
        for _ in range(count)
    ]


def _among(clauses: list[str], sentences: Sequence[str], rng: np.random.Generator) -> str:
    for sentence in sentences:
        clauses.insert(rng.integers(len(clauses) + 1), sentence)
    return " ".join(clauses)


def _told_by_length(level: int, rng: np.random.Generator) -> str:
    clauses = _clauses(int(rng.integers(*CLAUSE_RANGES[level])), rng)
    return _among(clauses, [f"Find the {_pick(TELLING_WORDS, rng)}."], rng)


def _told_by_a_word(level: int, rng: np.random.Generator) -> str:
    return _among(_clauses(2, rng), [f"Find the {TELLING_WORDS[level]}."], rng)


def _plan_success(kind: str, goal: str, plan: Sequence[str]) -> float:
    needed = PREPARATIONS[kind]
    taken = tuple(step for step in plan if step in needed)
    drafted = PREPARED if taken == needed else OUT_OF_ORDER if len(taken) == len(needed) else UNPREPARED
    return drafted * (1 - SLIPS[goal] * MISSED_BY_A_CHECK ** plan.count("check"))


def _plan_stream() -> Stream:
    """Fifteen kinds of task, each with a best plan of its own."""
    kinds = list(itertools.product(PREPARATIONS, SLIPS))

    def question(level: int, rng: np.random.Generator) -> str:
        kind, goal = kinds[level]
        return _among(_clauses(2, rng), [f"The bill is {kind}.", f"Find the {goal}."], rng)

    return Stream(
        {"-".join(plan): plan for plan in PLANS},
        [" ".join(kind) for kind in kinds],
        np.full(len(kinds), 1 / len(kinds)),
        np.array([[_plan_success(*kind, plan) for plan in PLANS] for kind in kinds]),
        np.array([sum(STEP_TOKENS[step] for step in plan) for plan in PLANS]),
        question,
    )


_three_modes = partial(Stream, dict.fromkeys(MODES, ()), DIFFICULTIES, SHARES, SUCCESS, MEAN_TOKENS)
STREAMS: dict[Signal, Stream] = {
    "length": _three_modes(_told_by_length),
    "word": _three_modes(_told_by_a_word),
    "plan": _plan_stream(),
}


def draw_stream(tasks: int, k: int, signal: Signal, rng: np.random.Generator, prefix: str) -> list[Outcome]:
    """The difficulties come in their exact shares, in random order."""
    stream = STREAMS[signal]
    edges = np.round(np.cumsum([0, *stream.shares]) * tasks).astype(int)
    levels = rng.permutation(np.repeat(np.arange(len(stream.shares)), np.diff(edges)))
    shape = (tasks, len(stream.modes), k)
    correct = (rng.random(shape) < stream.success[levels, :, None]).tolist()
    tokens = rng.gamma(TOKEN_SHAPE, stream.mean_tokens[:, None] / TOKEN_SHAPE, shape).round().tolist()
    outcomes = []
    for task, level in enumerate(levels):
        id_, question = f"{prefix}-{task}", stream.question(level, rng)
        columns = {"difficulty": stream.difficulties[level]}
        outcomes += [
            Outcome(id_, mode, right, length, question, extra=columns)
            for mode, rights, lengths in zip(stream.modes, correct[task], tokens[task], strict=True)
            for right, length in zip(rights, lengths, strict=True)
        ]
    return outcomes


def _with_true_means(table: Table, stream: Stream) -> Table:
    """Scores then use the true expectations, while bandits still draw from the samples."""
    levels = [stream.difficulties.index(task.columns["difficulty"]) for task in table.tasks]
    return replace(table, success=stream.success[levels], tokens=np.tile(stream.mean_tokens, (len(table), 1)))


def simulate(settings: HarnessSettings, tasks: int = 2000, k: int = 8, signal: Signal = "length") -> Report:
    """Policies learn on one stream of `tasks` and are scored on another."""
    informed = Thompson("thompson:true_difficulty", "column:difficulty", seed=settings.seed)
    informed.privileged = True
    stream = STREAMS[signal]
    named = build_policies(settings.policies, settings.seed, stream.modes)

    rng = np.random.default_rng([settings.seed, 3])
    train, test = (
        Table.from_outcomes(draw_stream(tasks, k, signal, rng, name), list(stream.modes))
        for name in ("train", "task")
    )
    policies = suited_to(test, [*named, informed], settings)
    splits = Splits(test=_with_true_means(test, stream), train=train, validation=train.take([]))
    grid = sorted({PRICE} if settings.prices == "auto" else set(settings.prices))
    headline = grid[(len(grid) - 1) // 2] if settings.headline_price is None else settings.headline_price
    report = build_report(Setup(splits, policies, sorted({*grid, headline}), headline, settings))

    # The notes on sampling noise do not apply to true expectations.
    note = "Every figure is simulated: success rates and lengths are assumed, and no model was run."
    report["simulated"], report["notes"] = True, [note]
    report["verdict"]["text"] = f"Simulated. {report['verdict']['text']}"
    report["recommendation"]["opening"] = f"Simulated. {report['recommendation']['opening']}"
    for entry in report["prices"]:
        entry["oracle"]["low"], entry["headroom"]["low"] = entry["oracle"]["high"], entry["headroom"]["high"]
        for score in entry["policies"].values():
            score["regret"] *= tasks
    return report
