"""Samples one mode until two answers agree."""

import numpy as np

from sys3.eval.policies.table import Table
from sys3.eval.stopping.rule import Rule, Runs
from sys3.rollout.stopping import NO_ANSWER

MIN_SAMPLES, MAX_SAMPLES = 3, 5


def _ballots(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's answer as a number, and what it cost. With none extracted, its last probe is read."""
    outcomes, tokens = samples["outcome"], samples["tokens"]
    answers = [outcome.extracted for outcome in outcomes]
    if not any(answers):
        answers = [outcome.probes[-1].answer if outcome.probes else None for outcome in outcomes]
        tokens = tokens + [outcome.probes[-1].tokens if outcome.probes else 0 for outcome in outcomes]
    number_of = {answer: number for number, answer in enumerate(sorted(set(answers) - {None}))}
    return np.array([number_of.get(answer, NO_ANSWER) for answer in answers], int), tokens


def _vote(table: Table, mode: int, prices: int, seed: int) -> Runs:
    """Each cell is shuffled once, and each of its samples starts one vote that goes round from there."""
    rows, modes = np.divmod(table.cells, len(table.modes))
    kept = (modes == mode) & (table.counts[rows, mode] >= MIN_SAMPLES)
    rows, samples = rows[kept], table.samples[kept]
    answers, costs = _ballots(samples)
    order = np.lexsort((answers, costs, samples["correct"], rows))
    order = order[np.lexsort((np.random.default_rng(seed).random(len(rows)), rows))]

    turns, size, start = (
        np.arange(MAX_SAMPLES),
        table.counts[rows, mode, None],
        rows.searchsorted(rows)[:, None],
    )
    drawn = order[start + (np.arange(len(rows))[:, None] - start + turns) % size]
    given = np.where(turns < size, answers[drawn], NO_ANSWER)
    answered = given != NO_ANSWER
    seconded = np.tril(given[:, :, None] == given[:, None, :], -1).any(axis=2) & answered
    agreed = seconded.any(axis=1)
    last = np.where(agreed, seconded.argmax(axis=1), np.minimum(size[:, 0], MAX_SAMPLES) - 1)
    # Where no two agree, the first answer stands.
    winner = drawn[np.arange(len(rows)), np.where(agreed, last, answered.argmax(axis=1))]
    tokens = (costs[drawn] * (turns <= last[:, None])).sum(axis=1)
    return Runs(
        rows, *(np.broadcast_to(each, (prices, len(rows))) for each in (samples["correct"][winner], tokens))
    )


class Vote(Rule):
    name = "vote"
    needs = (
        f"{MIN_SAMPLES} samples in every cell of a mode, with an 'extracted' column or probes with answers"
    )

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def usable_modes(self, table: Table) -> list[int]:
        answered = [
            bool(outcome.extracted or (outcome.probes and outcome.probes[-1].answer))
            for outcome in table.samples["outcome"]
        ]
        modes = np.unique(table.cells[answered] % len(table.modes)).tolist() if any(answered) else []
        return [mode for mode in modes if table.counts[:, mode].min() >= MIN_SAMPLES]

    def run(self, train: Table, scored: Table, mode: int, prices: np.ndarray) -> tuple[Runs, Runs]:
        return _vote(train, mode, len(prices), self.seed), _vote(scored, mode, len(prices), self.seed)
