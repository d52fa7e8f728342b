"""Two trained models on the test problems that they have in common, paired."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sys3.core.storage import fingerprint, read_json, read_jsonl, write_jsonl
from sys3.errors import UserError
from sys3.harness.formatting import (
    change_text,
    effect_text,
    gain_text,
    gain_word,
    percent,
    print_table,
    saving_text,
    say,
)
from sys3.harness.intervals import gain_over_best, paired_change, share_saved
from sys3.harness.report import STOCK, Comparison, Gain
from sys3.policies.table import Traffic
from sys3.problems.entries import whole_chat
from sys3.problems.likeness import near_copies
from sys3.types import NO_MODE, CheckpointOutcomes, Outcome, Problem
from sys3.utility import utility

PER_PROBLEM_FILE = "per_problem.jsonl"
PREVIOUS = "previous"
"""The name in that file of the trained model that a run started from."""


def problem_key(asked: Outcome | Problem) -> str:
    """Identifies a problem by its text, since two runs may number their problems differently."""
    return fingerprint(asked.question or asked.id, asked.answer)


def means_by_problem(replies: Sequence[Outcome]) -> dict[str, list[float]]:
    samples = defaultdict(list)
    for reply in replies:
        samples[problem_key(reply)].append((0 if reply.mode == NO_MODE else reply.correct, reply.tokens))
    return {key: np.mean(figures, axis=0).tolist() for key, figures in samples.items()}


def write_per_problem(
    folder: Path,
    checkpoints: Sequence[CheckpointOutcomes],
    problems: Sequence[Problem] = (),
    grouped: bool = True,
) -> None:
    """Each model's mean score and tokens on each test problem, for `sys3 compare`."""
    rows = (
        {"model": checkpoint.name, "price": price, "problems": means_by_problem(replies)}
        for checkpoint in checkpoints
        for price, replies in checkpoint.free.items()
        if replies
    )
    sources = defaultdict(list)
    for problem in problems:
        sources[problem.source].append(problem_key(problem))
    chats = [whole_chat(problem.history, problem.question) for problem in problems]
    families = near_copies(chats, [problem.workload for problem in problems]).families.tolist()
    header = {
        "sources": sources if any(sources) else {},
        "families": dict(zip(map(problem_key, problems), families, strict=True)) if grouped else {},
        "weights": {problem_key(problem): problem.weight for problem in problems if problem.weight != 1},
    }
    write_jsonl(folder / PER_PROBLEM_FILE, [header, *rows] if problems else rows)


@dataclass(frozen=True)
class ScoredModel:
    """One model's part of PER_PROBLEM_FILE. Problems go by their keys."""

    label: str
    headline_price: float
    measure: str
    caveats: Sequence[str]
    by_price: Mapping[float, Mapping[str, Sequence[float]]]
    """Each problem's mean score and tokens."""
    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)
    families: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, label: str, folder: Path, name: str | None) -> "ScoredModel":
        """The model `name` of the report in the folder, or else its last."""
        return cls.of_report(label, read_json(folder / "report.json"), folder, name)

    @classmethod
    def of_report(
        cls, label: str, report: Mapping[str, Any], folder: Path, name: str | None
    ) -> "ScoredModel":
        rows = list(read_jsonl(folder / PER_PROBLEM_FILE))
        header = rows.pop(0) if rows and "sources" in rows[0] else {}
        models = (row["model"] for row in reversed(rows) if not row["model"].endswith(STOCK))
        name = name or next(models, None)
        by_price = {row["price"]: row["problems"] for row in rows if row["model"] == name}
        if not by_price:
            raise UserError(f"the report in {folder} scores no trained model.")
        previous = report.get(PREVIOUS, {})
        wanted = (previous if name == PREVIOUS and previous else report)["headline_price"]
        headline = min(by_price, key=lambda price: abs(price - wanted))
        measure, caveats = report.get("measure", "accuracy"), previous.get("caveats", ())
        return cls(label, headline, measure, caveats, by_price, **header)


class Paired(Comparison):
    """The second model against the first. Each pair holds the first's figure, then the second's."""

    prices: tuple[float, float]
    problems: int
    accuracy: list[float]
    tokens: list[float]
    gain: Gain | None
    """None if the prices differ."""


def _paired(
    first: ScoredModel, second: ScoredModel, prices: tuple[float, float], among: Collection[str] | None = None
) -> Paired | None:
    """The two models on the problems that both answered, or None if there are none."""
    before, after = first.by_price[prices[0]], second.by_price[prices[1]]
    if not (keys := sorted(before.keys() & after.keys() & set(among or after))):
        return None
    old_scores, old_tokens = np.array([before[key] for key in keys]).T
    scores, tokens = np.array([after[key] for key in keys]).T
    families = [second.families.get(key, -row - 1) for row, key in enumerate(keys)]
    traffic = Traffic(np.array([second.weights.get(key, 1.0) for key in keys]), np.array(families))
    utilities, rival = utility(scores, tokens, prices[1]), utility(old_scores, old_tokens, prices[0])
    return Paired(
        prices=prices,
        problems=len(keys),
        accuracy=[float(traffic.mean(old_scores)), float(traffic.mean(scores))],
        tokens=[float(traffic.mean(old_tokens)), float(traffic.mean(tokens))],
        tokens_saved=share_saved(tokens, old_tokens, traffic),
        accuracy_change=paired_change(scores - old_scores, traffic),
        gain=gain_over_best(utilities, rival[:, None], traffic) if prices[0] == prices[1] else None,
    )


def compare(first: ScoredModel, second: ScoredModel) -> list[Paired]:
    """Compares the models each at its own headline price, and then both at every other price that they share."""
    shared = [(price, price) for price in sorted(first.by_price.keys() & second.by_price.keys())]
    pairs = dict.fromkeys([(first.headline_price, second.headline_price), *shared])
    rows = [row for prices in pairs if (row := _paired(first, second, prices))]
    if len(rows) < len(pairs):
        raise UserError(
            f"{first.label} and {second.label} have no test problem in common. Score both on one run's "
            "problems: sys3 eval --model RUN/export OTHER/export"
        )
    return rows


def compare_by_source(first: ScoredModel, second: ScoredModel) -> dict[str, Paired]:
    """Compares each source at the second model's headline price, or else each model at its own."""
    price = second.headline_price
    prices = price if price in first.by_price else first.headline_price, price
    parts = {source: _paired(first, second, prices, keys) for source, keys in sorted(second.sources.items())}
    return {source: part for source, part in parts.items() if part}


def print_comparison(first: ScoredModel, second: ScoredModel) -> None:
    rows, measure = compare(first, second), first.measure if first.measure == second.measure else "score"

    def cells(row: Paired) -> dict[str, str]:
        return {
            "price": " → ".join(f"{price:g}" for price in dict.fromkeys(row["prices"])),
            measure: " → ".join(percent(share, 1) for share in row["accuracy"]),
            "change": change_text(row["accuracy_change"]),
            "tokens": " → ".join(f"{tokens:,.1f}" for tokens in row["tokens"]),
            "saving": saving_text(row["tokens_saved"]),
            "gain in utility": gain_text(row["gain"]),
        }

    say(
        f"Against {first.label}, {second.label} {effect_text(rows[0], measure)}, on {rows[0]['problems']:,} "
        "common test problems, each at its headline price."
    )
    say()
    print_table(map(cells, sorted(rows, key=lambda row: row["prices"])))
    if len(sources := compare_by_source(first, second)) > 1:
        say()
        print_table(
            {
                "source": name,
                "problems": f"{row['problems']:,}",
                **cells(row),
                "verdict": gain_word(row["gain"]),
            }
            for name, row in sources.items()
        )
    for caveat in dict.fromkeys([*first.caveats, *second.caveats]):
        say(f"Note: {caveat}")
