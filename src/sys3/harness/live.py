"""The bandit online against a server. Its state is its log: every run replays the replies so far."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from sys3.config.engine import EngineSettings, environment
from sys3.config.harness import LiveSettings
from sys3.core.progress import progress_bar, warn
from sys3.core.storage import append_jsonl, fingerprint, locked, read_json, read_jsonl, write_json
from sys3.engines.base import Engine
from sys3.engines.http import HttpEngine
from sys3.errors import UserError
from sys3.grading.scorer import Scorer, load_scorer
from sys3.harness.formatting import percent, print_table, say, shares_text
from sys3.policies.table import Task
from sys3.policies.thompson import Thompson, checked_buckets
from sys3.problems.sources import read_problems
from sys3.rollout.drivers import Order, roll_out
from sys3.rollout.machine import Rollout
from sys3.types import Failure, FinishReason, Problem, Trajectory
from sys3.utility import utility

SETUP_FILE, LOG_FILE = "live.json", "live.jsonl"
FAILURES_THAT_END_A_RUN = 8
_LOG_TYPES = {
    "id": str,
    "mode": str,
    "bucket": str,
    "correct": bool | float,
    "tokens": int,
    "price": float | int,
}

Row = Mapping[str, Any]


def _check_setup(settings: LiveSettings) -> None:
    """Statistics of one model and set of modes say nothing about another. The price may change freely."""
    keys = {"modes", "features", "grader", "temperature", "top_p", "top_k"}
    setup = settings.model_dump(mode="json", include=keys)
    setup["scoring"] = settings.reward_changes or None
    setup["model"] = settings.model_name_or_path or environment("SYS3_SOLVER_MODEL")
    path = settings.output_dir / SETUP_FILE
    if not (settings.output_dir / LOG_FILE).exists():
        write_json(path, setup)
    stored = read_json(path)
    if changed := [key for key in setup if stored.get(key) != setup[key]]:
        raise UserError(
            f"the bandit in {settings.output_dir} learned with a different {' and '.join(changed)}. "
            "Restore that, or start afresh with another --output_dir."
        )


def _read_log(path: Path, modes: Sequence[str]) -> list[Row]:
    rows: list[Row] = list(read_jsonl(path)) if path.exists() else []
    for number, row in enumerate(rows, 1):
        is_well_typed = all(isinstance(row.get(key), kind) for key, kind in _LOG_TYPES.items())
        if not is_well_typed or row["mode"] not in modes:
            raise UserError(
                f"{path}, line {number}, is damaged: it is not a reply of this bandit. Delete it."
            )
    return rows


def _stream(problems: Sequence[Problem], history: Sequence[Row], settings: LiveSettings) -> Iterator[int]:
    """Indices in a seeded order, the least asked first, so a later run goes on where the last one ended."""
    asked = Counter(row["id"] for row in history)
    keys = [(asked[problem.id], fingerprint(settings.seed, problem.id)) for problem in problems]
    return islice(cycle(sorted(range(len(problems)), key=keys.__getitem__)), settings.count)


def _cost(row: Row) -> float:
    return row["tokens"] + row.get("prompt_charge", 0)


def _in_bucket(bucket: str) -> Task:
    return Task("", "", {"bucket": bucket})


class _Session:
    def __init__(self, settings: LiveSettings, engine: Engine, scorer: Scorer) -> None:
        self.settings, self.engine, self.scorer = settings, engine, scorer
        self.modes = {mode.name: mode for mode in settings.modes}
        self.log = settings.output_dir / LOG_FILE
        self.rows = _read_log(self.log, list(self.modes))
        self.failures_in_a_row = 0
        self.bandit = Thompson("thompson", "column:bucket")
        self.bandit.start(list(self.modes))
        self.bandit.rng = np.random.default_rng([settings.seed, len(self.rows)])
        for row in self.rows:
            self._learn(row)

    def _learn(self, row: Row) -> None:
        self.bandit.observe(_in_bucket(row["bucket"]), row["mode"], row["correct"], _cost(row))

    def _prompt_charge(self, problem: Problem, mode: str, reply: Trajectory) -> float:
        """The server counts only the prompt that was sent, so the other modes' prompts are sized by characters."""
        sizes = {
            name: sum(len(turn["content"]) for turn in Rollout.instructed(problem, each).messages)
            for name, each in self.modes.items()
        }
        extra_share = 1 - min(sizes.values()) / sizes[mode]
        return self.settings.prompt_token_weight * extra_share * reply.after_prompt[0].prompt_tokens

    def ask(self, problems: Sequence[Problem], buckets: Sequence[str]) -> None:
        price = self.settings.price
        chosen = self.bandit.choose([_in_bucket(bucket) for bucket in buckets], price)
        orders = [
            Order([Rollout.instructed(p, self.modes[m])]) for p, m in zip(problems, chosen, strict=True)
        ]
        results = roll_out(self.engine, orders)
        replies = [(p, r[0][0]) for p, r in zip(problems, results, strict=True) if not isinstance(r, Failure)]
        scores = iter(self.scorer(replies))
        for problem, bucket, mode, result in zip(problems, buckets, chosen, results, strict=True):
            score = result if isinstance(result, Failure) else next(scores)
            if isinstance(result, Failure) or isinstance(score, Failure):
                lack = f"{mode} reply" if score is result else "score"
                warn(
                    f"problem {problem.id!r} got no {lack}, and is not counted: {getattr(score, 'reason', '')}"
                )
                self.failures_in_a_row += 1
                continue
            ((reply,),) = result
            row = {
                "id": problem.id,
                "mode": mode,
                "correct": score,
                "tokens": reply.tokens,
                "prompt_charge": self._prompt_charge(problem, mode, reply),
                "price": price,
                "bucket": bucket,
                "finish_reason": reply.finish_reason,
                "question": problem.question,
                "answer": problem.answer,
                "completion": reply.completion,
            }
            append_jsonl(self.log, [row])
            self.rows.append(row)
            self._learn(row)
            self.failures_in_a_row = 0


def run_live(settings: LiveSettings) -> tuple[list[Row], list[Row]]:
    """The replies of this run, and those of all runs."""
    scorer = load_scorer(settings)
    shared = settings.model_dump(include=set(EngineSettings.model_fields))
    with closing(HttpEngine(EngineSettings(engine="openai", **shared))) as engine:
        problems = read_problems(str(settings.jsonl or settings.hf))
        if any(problem.task == "agreement" and not scorer.is_users(problem) for problem in problems):
            raise UserError("the task agreement needs several samples of each problem. Use sys3 collect.")
        scorer.check(problems)
        tasks = [Task(problem.id, problem.question, problem.row, problem.answer) for problem in problems]
        buckets = checked_buckets(settings.features, tasks)
        with locked(settings.output_dir, "live"), progress_bar("live", settings.count, "problem") as bar:
            _check_setup(settings)
            session = _Session(settings, engine, scorer)
            earlier = len(session.rows)
            stream = _stream(problems, session.rows, settings)
            while session.failures_in_a_row < FAILURES_THAT_END_A_RUN and (
                batch := list(islice(stream, settings.batch_size))
            ):
                session.ask([problems[index] for index in batch], [buckets[index] for index in batch])
                bar.update(len(batch))
    if session.failures_in_a_row >= min(FAILURES_THAT_END_A_RUN, settings.count):
        raise UserError(
            f"the last {session.failures_in_a_row} requests failed, as shown above. "
            f"The {len(session.rows):,} replies so far are kept in {session.log}."
        )
    return session.rows[earlier:], session.rows


def _summary(name: str, rows: Sequence[Row]) -> dict[str, str]:
    return {
        "": name,
        "problems": f"{len(rows):,}",
        "accuracy": percent(fmean(row["correct"] for row in rows), 1),
        "mean tokens": f"{fmean(row['tokens'] for row in rows):.1f}",
        "total tokens": f"{sum(row['tokens'] for row in rows):,}",
        "utility": f"{fmean(utility(row['correct'], _cost(row), row['price']) for row in rows):.3f}",
        "cut off": percent(fmean(row.get("finish_reason") == FinishReason.LENGTH for row in rows), 1),
    }


def print_live(this_run: Sequence[Row], all_runs: Sequence[Row]) -> None:
    groups = {"this run": this_run, "all runs": all_runs}
    for mode in sorted({row["mode"] for row in all_runs}):
        groups[f"all runs, {mode}"] = [row for row in all_runs if row["mode"] == mode]
    print_table(_summary(name, rows) for name, rows in groups.items())
    say()
    for bucket in sorted({row["bucket"] for row in this_run}):
        counts = Counter(row["mode"] for row in this_run if row["bucket"] == bucket)
        shares = {mode: count / counts.total() for mode, count in counts.most_common()}
        say(f"{bucket or '(no value)'} ({counts.total():,} in this run): {shares_text(shares)}")
    say()
    say("Each mode met different problems, so their rows do not compare. With no oracle, there is no regret.")
