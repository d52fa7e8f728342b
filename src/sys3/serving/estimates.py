"""Think-or-answer: estimates of a trained model's modes, and the search that weighs a further sample.

Problems are modelled as a mixture of a few kinds. Each kind has its own chance of a right answer, a wrong one
or none in every mode, so one reply says something about the next. Expectation maximisation fits the mixture,
even to a table with missing samples. The export stores the fitted numbers and no text.

An array's suffix names its axes, so `counts_pmv` is indexed by problem, mode and verdict. The other axes are
k for kinds, a for answers, and u for unique patterns of counts.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from pathlib import Path

import numpy as np

from sys3.core.manifest import Manifest
from sys3.core.migrations import FORMER_ESTIMATES_FILE
from sys3.core.settings import Settings, validate
from sys3.core.storage import read_json, write_jsonl
from sys3.grading import extract_answer, group_answers, language_of
from sys3.types import FinishReason, Outcome
from sys3.utility import utility

ESTIMATES_FILE = "sys3_estimates.jsonl"
"""Not .json, because such files are hashed into the model's identity, and a new hash discards stored samples."""


class ModeEstimates(Settings):
    """One mode's behaviour. Each tuple has one entry per kind of problem."""

    name: str
    samples: int
    """Samples per problem in the table, and so the most that a request may take in this mode."""
    right: tuple[float, ...]
    wrong: tuple[float, ...]
    """A sample that is neither right nor wrong gave no answer."""
    tokens: tuple[float, ...]
    repeats: float
    """The chance that two wrong samples of one problem agree."""
    kinds_if_chosen: tuple[tuple[float, ...], ...]
    """For each trained price, the mix of kinds among the problems on which this mode is the best choice."""


class Estimates(Settings):
    kinds: tuple[float, ...]
    """The share of each kind of problem."""
    modes: tuple[ModeEstimates, ...]
    """From the shortest to the longest."""
    coincides: float
    """The chance that wrong samples of two different modes agree."""
    of_trained_model: bool = False
    """False in exports of earlier releases, whose estimates came from the base model's replies."""

    @classmethod
    def load(cls, folder: Path) -> "Estimates | None":
        path = next(filter(Path.is_file, (folder / ESTIMATES_FILE, folder / FORMER_ESTIMATES_FILE)), None)
        return validate(cls, read_json(path)) if path else None


RIGHT, WRONG, NO_ANSWER = range(3)
KINDS = 12
EM_ROUNDS = 200
PSEUDO_COUNT = 0.1
CHOICE_NOISE = 0.02
"""The share of the model's mode choices that are assumed to be random."""


def _fit_mixture(counts_pmv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each problem's membership of each kind, and each kind's verdict chances per mode."""
    patterns_umv, pattern_p, weight_u = np.unique(counts_pmv, axis=0, return_inverse=True, return_counts=True)
    member_uk = np.random.default_rng(0).dirichlet(np.full(KINDS, 0.3), len(patterns_umv))
    for _ in range(EM_ROUNDS):
        mass_uk = member_uk * weight_u[:, None]
        seen_kmv = np.tensordot(mass_uk.T, patterns_umv, 1) + PSEUDO_COUNT
        chance_kmv = seen_kmv / seen_kmv.sum(2, keepdims=True)
        log_uk = np.log(mass_uk.sum(0) + 1e-9) + np.tensordot(
            patterns_umv, np.log(chance_kmv).T, ([2, 1], [0, 1])
        )
        member_uk = np.exp(log_uk - log_uk.max(1, keepdims=True))
        member_uk /= member_uk.sum(1, keepdims=True)
    return member_uk[pattern_p.ravel()], chance_kmv


def _agreement(wrong_answers: Sequence[Sequence[Counter[str]]], modes: int) -> tuple[list[float], float]:
    """How often two wrong answers agree: within each mode, and between modes."""
    agreeing, pairs = np.zeros(modes + 1), np.zeros(modes + 1)
    for cells in wrong_answers:
        for mode, cell in enumerate(cells):
            agreeing[mode] += sum(n * (n - 1) / 2 for n in cell.values())
            pairs[mode] += cell.total() * (cell.total() - 1) / 2
        for one, other in combinations(cells, 2):
            agreeing[modes] += sum(n * other[answer] for answer, n in one.items())
            pairs[modes] += one.total() * other.total()
    *repeats, coincides = ((agreeing + 1) / (pairs + 2)).tolist()
    return repeats, coincides


def fit_estimates(outcomes: Sequence[Outcome], manifest: Manifest) -> Estimates | None:
    """`outcomes` are the trained model's own. None when they hold no answers that could be compared."""
    lengths = defaultdict(list)
    known = {mode.name for mode in manifest.modes}
    rows = [row for row in outcomes if row.mode in known and row.completion is not None]
    for row in rows:
        lengths[row.mode].append(row.tokens)
    names = sorted(lengths, key=lambda name: np.mean(lengths[name]))
    problems = {id: index for index, id in enumerate(sorted({row.id for row in rows}))}

    counts_pmv = np.zeros((len(problems), len(names), 3))
    tokens_pm = np.zeros((len(problems), len(names)))
    wrong_answers: list[list[Counter[str]]] = [[Counter() for _ in names] for _ in problems]
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        cell = problems[row.id], names.index(row.mode)
        lang = language_of(None, row.question or "")
        answer = extract_answer(row.completion or "", lang, row.finish_reason or FinishReason.STOP)
        # A score between 0 and 1 counts as that share of a right answer.
        counts_pmv[cell] += (0, 0, 1) if answer is None else (row.correct, 1 - row.correct, 0)
        tokens_pm[cell] += row.tokens
        if answer is not None and row.correct < 0.5:
            spellings[row.id].append(answer)
            wrong_answers[cell[0]][cell[1]][group_answers(spellings[row.id], lang)[-1] or answer] += 1
    if not counts_pmv[..., RIGHT].any():
        return None

    member_pk, chance_kmv = _fit_mixture(counts_pmv)
    samples_pm = counts_pmv.sum(2).round()
    kinds_k = member_pk.mean(0)
    tokens_km = (member_pk.T @ tokens_pm + tokens_pm.sum(0) / samples_pm.sum(0)) / (
        member_pk.T @ samples_pm + 1
    )
    repeats, coincides = _agreement(wrong_answers, len(names))

    def kinds_if_chosen(mode: int, price: float) -> tuple[float, ...]:
        mean_pm = utility(counts_pmv[..., RIGHT], tokens_pm, price) / np.maximum(samples_pm, 1)
        chosen_p = np.where(samples_pm > 0, mean_pm, -np.inf).argmax(1) == mode
        among_k = (member_pk[chosen_p].sum(0) + kinds_k) / (chosen_p.sum() + 1)
        return tuple((1 - CHOICE_NOISE) * among_k + CHOICE_NOISE * kinds_k)

    modes = [
        ModeEstimates(
            name=name,
            # Greedy decoding would only repeat itself.
            samples=int(np.median(samples_pm[samples_pm[:, m] > 0, m])) if manifest.temperature else 1,
            right=chance_kmv[:, m, RIGHT].tolist(),
            wrong=chance_kmv[:, m, WRONG].tolist(),
            tokens=tokens_km[:, m].tolist(),
            repeats=repeats[m],
            kinds_if_chosen=tuple(kinds_if_chosen(m, price) for price in manifest.prices),
        )
        for m, name in enumerate(names)
    ]
    return Estimates(kinds=kinds_k.tolist(), modes=tuple(modes), coincides=coincides, of_trained_model=True)


def write_estimates(outcomes: Sequence[Outcome], folder: Path) -> None:
    """Stores estimates beside a trained model's manifest, from that model's own replies in each mode.

    The base model's table would not do, since training changes what each mode gets right and costs.
    """
    if estimates := fit_estimates(outcomes, Manifest.load(folder)):
        write_jsonl(folder / ESTIMATES_FILE, [estimates.model_dump(mode="json")])
    else:
        (folder / ESTIMATES_FILE).unlink(missing_ok=True)


HORIZON = 3
"""Samples looked ahead at each decision: enough to see a lead of two votes overturned."""

Vote = tuple[str, int | None]
"""A sample's mode and answer. Answers are numbered as they first appear; None is no answer."""


@dataclass(frozen=True, slots=True)
class Appraisal:
    best_answer: int | None
    gains: dict[str, float]
    """For each mode that can be sampled next, its expected utility less that of answering now."""


@dataclass(frozen=True, slots=True)
class _State:
    belief_ka: np.ndarray
    votes_am: np.ndarray
    samples_left: tuple[int, ...]

    @property
    def chance_right(self) -> float:
        return float(self.belief_ka[:, :-1].sum(0).max(initial=0))


class Lookahead:
    """Expectimax over the next few samples.

    A belief is a joint weight over the kind of problem and the true answer: one column per answer seen so far,
    and a last one for "not seen yet". Wrong answers attract each other as in a Chinese restaurant process,
    strongly within a mode and weakly between modes, so a mode that repeats its mistake does not outvote a
    better one. Beliefs stay unnormalised, which makes a state's value the plain sum of its successors' values.
    """

    def __init__(self, estimates: Estimates, manifest: Manifest, horizon: int = HORIZON) -> None:
        self._estimates = estimates
        self._boundaries = manifest.price_boundaries
        self._horizon = horizon
        self._index = {mode.name: index for index, mode in enumerate(estimates.modes)}
        self._right_mk = np.array([mode.right for mode in estimates.modes])
        self._wrong_mk = np.array([mode.wrong for mode in estimates.modes])
        self._tokens_mk = np.array([mode.tokens for mode in estimates.modes])
        # Few histories are common, so nearly every decision is a look-up.
        self.appraise = lru_cache(maxsize=20_000)(self._appraise)

    def _appraise(
        self, price: float, chosen: str | None, votes: Sequence[Vote], excluded: frozenset[str]
    ) -> Appraisal:
        """`chosen` is the mode that the model picked for itself, which says how hard it found the problem."""
        modes = self._estimates.modes
        kinds = self._estimates.kinds
        if chosen in self._index:
            kinds = modes[self._index[chosen]].kinds_if_chosen[bisect_left(self._boundaries, price)]
        left = tuple(0 if mode.name in excluded else mode.samples for mode in modes)
        state = _State(np.array(kinds)[:, None], np.zeros((0, len(modes))), left)
        for mode, answer in votes:
            state = self._successors(state, self._index[mode])[-1 if answer is None else answer]
            state = _State(state.belief_ka / state.belief_ka.sum(), state.votes_am, state.samples_left)
        gains = {
            # Rounded, so that rounding noise is a tie and replays agree between machines.
            mode.name: round(self._sample_value(state, m, price, self._horizon) - state.chance_right, 9)
            for m, mode in enumerate(modes)
            if state.samples_left[m] > 0
        }
        best = int(state.belief_ka[:, :-1].sum(0).round(12).argmax()) if len(state.votes_am) else None
        return Appraisal(best, gains)

    def knows(self, mode: str | None) -> bool:
        return mode in self._index

    def _successors(self, state: _State, mode: int) -> list[_State]:
        """The state after each result of one more sample: each seen answer, a new one, and none."""
        belief_ka, votes_am = state.belief_ka, state.votes_am
        seen = len(votes_am)
        right_k1, wrong_k1 = self._right_mk[mode][:, None], self._wrong_mk[mode][:, None]
        is_true_aa = np.eye(seen, seen + 1)
        own_aa = votes_am[:, [mode]] * (1 - is_true_aa)
        any_aa = (votes_am > 0).sum(1, keepdims=True) * (1 - is_true_aa)
        novelty = 1 / self._estimates.modes[mode].repeats - 1
        shared_aa = any_aa / (any_aa.sum(0) + 1 / self._estimates.coincides - 1)
        lands_aa = (own_aa + novelty * shared_aa) / (own_aa.sum(0) + novelty)

        # No shorter mode is sampled after this one.
        left = (0,) * mode + (state.samples_left[mode] - 1, *state.samples_left[mode + 1 :])
        one_m = np.eye(votes_am.shape[1])[mode]
        states = [
            _State(
                belief_ka * (right_k1 * is_true_aa[answer] + wrong_k1 * lands_aa[answer]),
                votes_am + np.outer(is_true_aa[answer, :seen], one_m),
                left,
            )
            for answer in range(seen)
        ]
        new_wrong_ka = belief_ka * wrong_k1 * (1 - lands_aa.sum(0))
        new_ka = np.hstack([new_wrong_ka[:, :-1], belief_ka[:, -1:] * right_k1, new_wrong_ka[:, -1:]])
        return [
            *states,
            _State(new_ka, np.vstack([votes_am, one_m]), left),
            _State(belief_ka * (1 - right_k1 - wrong_k1), votes_am, left),
        ]

    def _sample_value(self, state: _State, mode: int, price: float, horizon: int) -> float:
        after = sum(self._value(next_, price, horizon - 1) for next_ in self._successors(state, mode))
        return float(utility(after, state.belief_ka.sum(1) @ self._tokens_mk[mode], price))

    def _value(self, state: _State, price: float, horizon: int) -> float:
        best = state.chance_right
        if horizon:
            kinds_k = state.belief_ka.sum(1)
            if_certain_m = utility(kinds_k.sum(), self._tokens_mk @ kinds_k, price)
            for mode, left in enumerate(state.samples_left):
                if left > 0 and if_certain_m[mode] > best:
                    best = max(best, self._sample_value(state, mode, price, horizon))
        return best
