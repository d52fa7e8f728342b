"""Gathers a trained model's replies to the test problems: its own choices, and every mode forced."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean

import numpy as np

from sys3.config.harness import ScoringSettings
from sys3.core.instructions import TASKS
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.progress import progress_bar, warn
from sys3.core.run_folder import RunFolder
from sys3.core.storage import append_jsonl, fingerprint, read_jsonl
from sys3.engines.base import Engine
from sys3.errors import UserError
from sys3.grading.base import is_judged
from sys3.grading.scorer import Scorer, load_scorer
from sys3.harness.intervals import TAIL, paired_change
from sys3.policies.table import Table
from sys3.problems.fields import as_turns
from sys3.problems.rounds import SNAPSHOT, saved_problems
from sys3.problems.rows import BadCell
from sys3.rollout.drivers import WAVE_ITEMS, Order, Traces, roll_out_in_waves
from sys3.rollout.machine import Rollout, record
from sys3.rollout.scoring import mostly_unscored, scored_outcomes
from sys3.types import (
    CheckpointOutcomes,
    Failure,
    Message,
    Outcome,
    Problem,
    Trajectory,
)

PROMPTS_AT_ONCE = 1024
PROMPTS_AT_ONCE_AGAINST_THE_CLOCK = 256
SHARE_SERVED_OTHERWISE = 0.01
"""Above this share of replies in which the rollout stepped in, stock serving is scored too."""
LOOKS = (128, 512, 2048, 8192)
"""After so many test problems, scoring stops if the model is already shown to lose too much accuracy."""


@dataclass(frozen=True)
class _Case:
    problem: Problem
    price: float
    forced: Mode | None
    order: Order
    key: str


def _history(id: str, cell: object) -> tuple[Message, ...]:
    try:
        return tuple(as_turns(cell, "history") or ())
    except BadCell as error:
        raise UserError(f"the table's problem {id}: {error}.") from None


def scored_problems(outcomes: Sequence[Outcome], run: RunFolder | None) -> list[Problem]:
    """The table's test problems: a run's own copies, which keep system prompts and whole rows, if it has them."""
    rows = {outcome.id: outcome for outcome in outcomes if outcome.split == "test"}
    if not rows:
        raise UserError(
            "scoring a model needs test problems, and the outcome table has no rows with split 'test'."
        )
    saved = {p.id: p for p in saved_problems(run, "test")} if run and (run.path / SNAPSHOT).exists() else {}
    problems = []
    for id, row in rows.items():
        if id in saved:
            problems.append(saved[id])
        elif "scored_by" in (row.extra or {}) and (row.extra or {}).get("task") not in (
            None,
            "choice",
            "agreement",
        ):
            raise UserError(
                f"scoring problem {id} needs its whole row, which the table lacks. Give the run's --config."
            )
        elif row.question is None or row.answer is None:
            raise UserError(
                f"scoring a model needs each problem's question and answer; the table lacks those of {id}."
            )
        else:
            extra = row.extra or {}
            whole = {**extra, "id": id, "question": row.question, "answer": row.answer}
            problems.append(
                Problem(
                    id,
                    row.question,
                    row.answer,
                    "test",
                    extra.get("lang") or "en",
                    extra.get("system"),
                    whole,
                    task=extra["task"] if extra.get("task") in TASKS else "answer",
                    history=_history(id, extra.get("history")),
                )
            )
    if not (judged := list(filter(is_judged, problems))):
        raise UserError("no test problem could be judged. Add gold answers, or name a judge.")
    return judged


def _cases(
    problems: Sequence[Problem], manifest: Manifest, settings: ScoringSettings, stock: bool
) -> list[_Case]:
    prices = manifest.prices if settings.prices == "auto" else sorted(set(settings.prices))
    headline = manifest.headline_price if settings.headline_price is None else settings.headline_price
    if not manifest.prices[0] <= min(prices) <= max(prices) <= manifest.prices[-1]:
        raise UserError(
            f"the model was trained at prices {list(manifest.prices)}; score it within that range."
        )
    asks: list[tuple[float, Mode | None, int]] = [(price, None, settings.eval_k) for price in prices]
    asks += [(headline, mode, settings.routing_k) for mode in manifest.choices if settings.routing_k]
    cases = []
    for price, forced, n in asks:
        for problem in problems:
            asked = (problem.id, problem.question, problem.system, *problem.history)
            request = problem.tool_turns, problem.tools, problem.response_format, problem.sampling
            further = (*request, problem.template_kwargs) if any(request) or problem.template_kwargs else ()
            key = fingerprint(settings.seed, *asked, *further, price, forced and forced.name, n)
            rollout = Rollout.of_problem(problem, manifest, price, forced, stock=stock, verbatim=not stock)
            cases.append(_Case(problem, price, forced, Order([rollout], n, int(key, 16) % 2**30), key))
    return cases


@dataclass(frozen=True)
class AccuracyFloor:
    """What a model must not fall below: the baseline's accuracy on the same problems, less `drop`."""

    table: Table
    baseline: int
    """Its column in the table."""
    drop: float

    def is_broken_by(self, replies: Sequence[Outcome], tail: float) -> bool:
        scores = defaultdict(list)
        for reply in replies:
            scores[reply.id].append(reply.correct)
        if not len(rows := self.table.rows_of(scores)):
            return False
        own = np.array([fmean(scores[self.table.tasks[row].id]) for row in rows])
        before = self.table.success[rows, self.baseline]
        return paired_change(own - before, self.table.traffic[rows], tail)["high"] < -self.drop


def _in_random_order(cases: Sequence[_Case]) -> list[_Case]:
    """Every model gets the same problems first, so that figures stay paired if scoring ends early."""
    return sorted(cases, key=lambda case: fingerprint(case.problem.id))


class _Replies:
    """Raw replies are kept in `store`, so a second evaluation starts no engine and only grades them again."""

    def __init__(self, name: str, engine: Callable[[], Engine], store: Path | None) -> None:
        self._name, self._engine, self._store = name, engine, store
        of_all_shards = sorted(store.parent.glob(f"{store.name.partition('.')[0]}*.jsonl")) if store else []
        self._records = {row["key"]: row["replies"] for path in of_all_shards for row in read_jsonl(path)}
        self._tried: set[str] = set()

    def _keep(self, wave: Sequence[tuple[_Case, list[Traces | Failure]]]) -> None:
        served = {
            case.key: [record(reply) for (reply,) in result]
            for case, (result,) in wave
            if not isinstance(result, Failure)
        }
        # The last wave may hold only a few refusals.
        if not served and (len(wave) > WAVE_ITEMS or not self._records):
            raise UserError(f"{self._name} answered no request: {getattr(wave[0][1][0], 'reason', '')}")
        if self._store and served:
            self._store.parent.mkdir(parents=True, exist_ok=True)
            append_jsonl(self._store, ({"key": key, "replies": records} for key, records in served.items()))
        self._records |= served
        self._tried.update(case.key for case, _ in wave)

    def _generate(
        self, cases: list[_Case], total: int, until: float, enough: Callable[[], Sequence[_Case]]
    ) -> list[_Case]:
        """Returns the cases that there was no time for."""
        engine, at_once, sent = self._engine(), PROMPTS_AT_ONCE, 0
        if until < math.inf:
            cases, at_once = _in_random_order(cases), PROMPTS_AT_ONCE_AGAINST_THE_CLOCK
        with progress_bar(f"eval {self._name}", total, "prompt", total - len(cases)) as bar:
            for wave in roll_out_in_waves(engine, cases, lambda case: [case.order], at_once, until):
                self._keep(wave)
                bar.update(len(wave))
                sent += len(wave)
                if enough():
                    break
        return cases[sent:]

    def have_ended(self, cases: Sequence[_Case]) -> bool:
        return all(case.key in self._records or case.key in self._tried for case in cases)

    def stored(self, cases: Sequence[_Case]) -> list[tuple[_Case, Trajectory]]:
        return [
            (case, case.order.rollouts[0].recalled(**values))
            for case in cases
            for values in self._records.get(case.key, ())
        ]

    def get_or_generate(
        self,
        cases: Sequence[_Case],
        until: float = math.inf,
        enough: Callable[[], Sequence[_Case]] = tuple,
    ) -> list[tuple[_Case, Trajectory]]:
        """Leaves out the problems that there is no time for before `until`.

        Generation ends once `enough` returns some cases, and only their replies are then returned.
        """
        missing = [case for case in cases if case.key not in self._records]
        whole = {case.problem.id for case in cases} - {case.problem.id for case in missing}
        is_late = time.time() > until and whole
        unsent = missing
        if missing and not (is_late or enough()):
            unsent = self._generate(missing, len(cases), until, enough)
        if unsent and enough():
            warn(f"{self._name} is shown to lose more than max_accuracy_drop, so its scoring ends early.")
            cases, unsent = enough(), []
        if left_out := {case.problem.id for case in unsent}:
            warn(f"{self._name}: max_hours leaves no time to score {len(left_out):,} of the test problems.")
            cases = [case for case in cases if case.problem.id not in left_out]
        if failed := sum(case.key not in self._records for case in cases):
            warn(
                f"{self._name}: {failed} of {len(cases)} requests failed; they are left out, not counted as wrong."
            )
        return self.stored(cases)


def _as_stock(free: Sequence[tuple[_Case, Trajectory]], replies: _Replies) -> list[tuple[_Case, Trajectory]]:
    """The same replies, left to go on where the rollout stepped in. Empty if that was rare."""
    alike, shorter = [], 0
    rests: list[_Case] = []
    numbers: Counter[str] = Counter()
    for case, reply in free:
        numbers[case.key] += 1
        (rollout,) = case.order.rollouts
        start = rollout.as_far_as_stock(reply)
        if start.ending:
            alike.append((case, start))
            shorter += start != reply
        else:
            key = fingerprint(case.key, "stock", numbers[case.key])
            order = Order([replace(rollout, stock=True)], 1, int(key, 16) % 2**30, start)
            rests.append(replace(case, order=order, key=key))
    return (
        alike + replies.get_or_generate(rests)
        if len(rests) + shorter > SHARE_SERVED_OTHERWISE * len(free)
        else []
    )


def _outcomes(name: str, replies: Sequence[tuple[_Case, Trajectory]], scorer: Scorer) -> CheckpointOutcomes:
    free: dict[float, list[Outcome]] = defaultdict(list)
    forced: dict[float, list[Outcome]] = defaultdict(list)
    scored = scored_outcomes(scorer, [(case.problem, reply) for case, reply in replies])
    if mostly_unscored(scored):
        raise UserError(
            f"most replies of {name} could not be scored. Mend that, and run the same command again."
        )
    for (case, _), outcome in zip(replies, scored, strict=True):
        (forced if case.forced else free)[case.price] += [outcome] if outcome else []
    return CheckpointOutcomes(name, dict(free), dict(forced))


class _EarlyStop:
    """Looks at a model's replies at each of `LOOKS`. Only a loss ends scoring, since a model that may be shipped
    needs every problem for its workloads' verdicts.

    A look waits for all of its problems, or short replies would be over-represented. The looks share the
    chance of error that one test would have.
    """

    def __init__(
        self, name: str, cases: Sequence[_Case], replies: _Replies, scorer: Scorer, floor: AccuracyFloor
    ) -> None:
        self._name, self._replies, self._scorer, self._floor = name, replies, scorer, floor
        by_problem = [list(own) for _, own in groupby(cases, lambda case: case.problem.id)]
        self._waiting = [list(chain(*by_problem[:size])) for size in LOOKS if size < len(by_problem)]
        self._tail = TAIL / max(len(self._waiting), 1)
        self._settled_by: list[_Case] = []

    def enough(self) -> list[_Case]:
        """The cases that show the loss at every price. Empty while scoring has to go on."""
        while not self._settled_by and self._waiting and self._replies.have_ended(self._waiting[0]):
            look = self._waiting.pop(0)
            free = self._replies.stored([case for case in look if not case.forced])
            by_price = _outcomes(self._name, free, self._scorer).free.values() if free else ()
            if by_price and all(self._floor.is_broken_by(replies, self._tail) for replies in by_price):
                self._settled_by = look
        return self._settled_by


def _opened_once(open_engine: Callable[[ExitStack], Engine], stack: ExitStack) -> Callable[[], Engine]:
    return cache(lambda: stack.enter_context(closing(open_engine(stack))))


def stored_replies(
    name: str,
    asked: Sequence[tuple[Problem, Rollout]],
    open_engine: Callable[[ExitStack], Engine],
    store: Path | None,
) -> list[Trajectory | None]:
    """One reply to each, or None where the engine failed. It starts only for those that `store` lacks."""
    cases = []
    for problem, rollout in asked:
        key = fingerprint(rollout.messages, rollout.template_kwargs, rollout.longest, rollout.sampling)
        cases.append(_Case(problem, 0, None, Order([rollout], 1, int(key, 16) % 2**30), key))
    with ExitStack() as stack:
        replies = {
            c.key: reply
            for c, reply in _Replies(name, _opened_once(open_engine, stack), store).get_or_generate(cases)
        }
    return [replies.get(case.key) for case in cases]


def store_shard(
    name: str,
    problems: Sequence[Problem],
    manifest: Manifest,
    settings: ScoringSettings,
    open_engine: Callable[[ExitStack], Engine],
    store: Path,
    shard: tuple[int, int],
    until: float = math.inf,
) -> None:
    """Generates the replies of shard (index, count) beside `store`, where `checkpoint_outcomes` finds them."""
    index, count = shard
    with ExitStack() as stack:
        own = store.with_suffix(f".shard-{index}-of-{count}.jsonl")
        cases = _cases(problems[index::count], manifest, settings, stock=False)
        _Replies(name, _opened_once(open_engine, stack), own).get_or_generate(cases, until)


def checkpoint_outcomes(
    name: str,
    problems: Sequence[Problem],
    manifest: Manifest,
    settings: ScoringSettings,
    open_engine: Callable[[ExitStack], Engine],
    store: Path | None = None,
    stock: bool = False,
    until: float = math.inf,
    floor: AccuracyFloor | None = None,
) -> list[CheckpointOutcomes]:
    """The model's outcomes, after those of NAME:stock where stock vLLM would serve it otherwise.

    With `stock` the engine is such a server, and its replies are taken as they come. With a `floor`, scoring
    ends as soon as the model is shown to be below it.
    """
    cases, scorer = _cases(problems, manifest, settings, stock), load_scorer(settings)
    scorer.check(problems)
    with ExitStack() as stack:
        replies = _Replies(name, _opened_once(open_engine, stack), store)
        # Other models may be scored a second time below, as stock vLLM would serve them.
        if floor and (stock or manifest.is_native):
            cases = _in_random_order(cases)
            own = replies.get_or_generate(
                cases, until, _EarlyStop(name, cases, replies, scorer, floor).enough
            )
        else:
            own = replies.get_or_generate(cases, until)
        helped = [(case, reply) for case, reply in own if not (case.forced or case.order.rollouts[0].stock)]
        served = _as_stock(helped, replies)
    return [
        _outcomes(label, found, scorer) for label, found in ((f"{name}:stock", served), (name, own)) if found
    ]
