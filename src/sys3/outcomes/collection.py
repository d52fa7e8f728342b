"""Collection: samples the replies that are not stored yet, grades them all, and writes the outcome table."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from sys3.config.collection import CollectSettings
from sys3.core.manifest import Manifest
from sys3.core.progress import note, progress_bar, warn
from sys3.core.run_folder import RunFolder
from sys3.core.storage import fingerprint, read_json_or_nothing, write_json
from sys3.core.thinking import split_thinking
from sys3.core.tools import load_tool
from sys3.engines.base import Engine
from sys3.errors import UserError
from sys3.outcomes.adaptive import Tally, next_mode
from sys3.outcomes.identity import ModelPin, ladders_of, prompt_keys, request_seed, shard_of
from sys3.outcomes.journal import Cell, Delivery, Journal, Probing, probings
from sys3.outcomes.table import OUTCOMES_FILE, stored_rows, update_table
from sys3.outcomes.verdicts import Verdicts
from sys3.rollout.drivers import Order, Traces, roll_out_in_waves
from sys3.rollout.machine import in_mode
from sys3.types import Failure, Problem

_PROBLEMS_AT_ONCE = {"vllm": 128, "transformers": 128, "openai": 16}
_TRIES_PER_CELL = 2
_REPLIES_THAT_SHOW_NO_THINKING = 8
_THINK_TAG = re.compile(r"(think|thinking|thought)>")
OUT_OF_TIME_FILE = "out_of_time.json"


class TimeLimit(NamedTuple):
    max_hours: float | None = None
    until: float = math.inf
    """The `time.time()` by which collection should end."""


NO_LIMIT = TimeLimit()


class _Shortfall(NamedTuple):
    cell: Cell
    samples: int
    """How many more samples the cell needs."""


class _Ladder(NamedTuple):
    """Cells of one problem whose next samples are cut from the same traces."""

    name: str
    cells: list[Cell]
    samples: int


def _scored(cell: Cell, count: int) -> list[tuple[int, float]]:
    """The number and score of each of the cell's first `count` samples, unless its scoring failed."""
    scores = ((number, cell.scores[number]) for number in range(min(count, len(cell.replies))))
    return [(number, score) for number, score in scores if not isinstance(score, Failure)]


class _Needs:
    """What one problem needs: k samples of each mode, or, if adaptive, those that settle its label."""

    def __init__(
        self,
        problem: Problem,
        settings: CollectSettings,
        verdicts: Verdicts,
        probed: Mapping[str, Probing],
        trained: Manifest | None,
    ) -> None:
        self.voted = verdicts.is_voted(problem)
        # Where the baseline's replies are the reference, every mode is needed in full.
        may_skip = problem.split == "train" and not self.voted
        only = settings.train_modes if may_skip else ()
        rollouts = [(m, in_mode(problem, m, trained)) for m in settings.modes if not only or m.name in only]
        self.cells = [
            Cell(problem, mode, rollout, prompt_keys(rollout, problem, settings), probed.get(mode.name))
            for mode, rollout in rollouts
        ]
        self.adaptive = settings.adaptive and may_skip
        self.wanted = [0 if self.adaptive else settings.k] * len(self.cells)
        self._settings, self._verdicts = settings, verdicts

    @property
    def problem(self) -> Problem:
        return self.cells[0].problem

    def _want_next_sample(self) -> bool:
        """Asks for one more sample of the mode that is most in doubt. Returns False if none is needed now."""
        settings = self._settings
        cheap_first = sorted(range(len(self.cells)), key=lambda index: self.cells[index].mode.max_tokens)
        tallies = []
        for index in cheap_first:
            cell, count = self.cells[index], self.wanted[index]
            self._verdicts.score([(cell, count)])
            right = sum(score for _, score in _scored(cell, count))
            tallies.append(Tally(count, right, cell.replies.tokens(count)))
        if self.unscored():
            return False  # A later run goes on from here, once the failed scores are in.
        assert settings.prices != "auto"
        chosen = next_mode(tallies, settings.prices, settings.k, settings.adaptive_tolerance)
        if chosen is not None:
            self.wanted[cheap_first[chosen]] += 1
        return chosen is not None

    def shortfalls(self) -> list[_Shortfall]:
        """The cells to sample next. Stored samples count one by one, so a resumed run decides as a whole one does."""
        while True:
            lacking = [
                _Shortfall(c, c.replies.lacking(n)) for c, n in zip(self.cells, self.wanted, strict=True)
            ]
            shortfalls = [shortfall for shortfall in lacking if shortfall.samples > 0]
            if shortfalls or not self.adaptive or not self._want_next_sample():
                return shortfalls

    def unscored(self) -> list[Failure]:
        """The failures of a judge or a sandbox on the wanted samples."""
        scores = (
            c.scores.get(n) for c, count in zip(self.cells, self.wanted, strict=True) for n in range(count)
        )
        return [score for score in scores if isinstance(score, Failure)]

    def rows(self) -> Iterator[dict[str, Any]]:
        for cell, count in zip(self.cells, self.wanted, strict=True):
            for number, score in _scored(cell, count):
                yield self._verdicts.row(cell, number, score)


class ThinkingStaysOn(UserError):
    """The model thinks in a mode that turns its thinking off."""


def _check_thinking(deliveries: Sequence[Delivery], settings: CollectSettings) -> None:
    """Takes one mode's first replies, and catches a thinking switch that did nothing.

    A mode that merely allows thinking may rightly skip it, but it then writes an empty think block.
    """
    mode, rollout = deliveries[0].cell.mode, deliveries[0].cell.rollout
    if rollout.mode_tokens or mode.steps or _THINK_TAG.search(str(rollout.messages)):
        return  # The model was taught, or is asked, to write what it writes.
    replies = [
        trace[mode.name].completion
        for cell, _, traces in deliveries
        for trace in traces
        if not mode.thinking or cell.rollout.template_kwargs.get("enable_thinking")
    ]
    parts = [split_thinking(reply) for reply in replies]
    thoughtful = sum(bool(part.thinking.strip()) for part in parts)
    if not mode.thinking and 2 * thoughtful > len(replies):
        message = (
            f"mode '{mode.name}' has thinking off, but {thoughtful} of its first {len(replies)} replies think. "
            "Either this model cannot stop thinking, or the server or chat template ignores enable_thinking. "
            "Put the server's own switch in extra_body, or give the mode thinking: true."
        )
        if settings.engine == "openai" and not settings.plain_api:
            raise ThinkingStaysOn(message)
        warn(message)
    has_blocks = any(part.answer != reply for part, reply in zip(parts, replies, strict=True))
    is_idle = not thoughtful and (rollout.opening.text or not has_blocks)
    if mode.thinking and is_idle and len(replies) >= _REPLIES_THAT_SHOW_NO_THINKING:
        warn(
            f"mode '{mode.name}' has thinking on, but none of its first {len(replies)} replies shows any. Either "
            "this is not a thinking model, or a prompt says /no_think, or the server hides the thinking, or it "
            "applies a schema from the first token because it has no reasoning parser."
        )


class _Sampler:
    """Sends what is lacking to the engine, and stores each wave of replies as it ends."""

    def __init__(
        self, settings: CollectSettings, journal: Journal, verdicts: Verdicts, pin: ModelPin
    ) -> None:
        self._at_once = settings.collect_batch_size or max(
            _PROBLEMS_AT_ONCE[settings.engine], settings.max_concurrency
        )
        self.is_out_of_time = False
        self._settings, self._journal, self._verdicts, self._pin = settings, journal, verdicts, pin
        self._checked_modes: set[str] = set()
        self._short_deliveries: Counter[int] = Counter()
        self.failures: Counter[str] = Counter()
        self._ladders = ladders_of(settings)

    def _pending(self, needs: Sequence[_Needs]) -> list[list[_Shortfall]]:
        """The shortfalls of each problem that has any, without the cells that the engine keeps failing on."""
        still_tried = (
            [each for each in need.shortfalls() if self._short_deliveries[id(each.cell)] < _TRIES_PER_CELL]
            for need in needs
        )
        return [shortfalls for shortfalls in still_tried if shortfalls]

    def _ladders_of(self, shortfalls: Sequence[_Shortfall]) -> list[_Ladder]:
        alike = defaultdict(list)
        for cell, count in shortfalls:
            alike[len(cell.replies), self._ladders[cell.mode.name], count].append(cell)
        return [
            _Ladder("+".join(cell.mode.name for cell in cells), cells, count)
            for (*_, count), cells in alike.items()
        ]

    def _order(self, ladder: _Ladder, engine: Engine) -> Order:
        first = ladder.cells[0]
        seed = request_seed(self._settings.seed, first.problem.id, ladder.name, len(first.replies))
        return Order(
            [rollout for cell in ladder.cells for rollout in cell.rollouts(engine)], ladder.samples, seed
        )

    def _receive(self, ladder: _Ladder, result: Traces | Failure) -> Iterator[Delivery]:
        if isinstance(result, Failure):
            self.failures[result.reason] += 1
            result = []
        for delivery in Delivery.each(ladder.cells, ladder.name, result):
            self._short_deliveries[id(delivery.cell)] += len(delivery.traces) < ladder.samples
            if delivery.traces:
                yield delivery

    def _store(self, delivered: Sequence[Delivery]) -> None:
        """A mode that fails its check is not stored, or its replies would outlast the repair."""
        self._pin.require_unchanged()
        for name in sorted({each.cell.mode.name for each in delivered} - self._checked_modes):
            try:
                _check_thinking([each for each in delivered if each.cell.mode.name == name], self._settings)
            except ThinkingStaysOn:
                self._journal.add([each for each in delivered if each.cell.mode.thinking])
                raise
            self._checked_modes.add(name)
        self._journal.add(delivered)

    def _score_batch(self, cells: Sequence[Cell]) -> None:
        k, verdicts = self._settings.k, self._verdicts
        verdicts.score((cell, k) for cell in cells if not verdicts.is_voted(cell.problem))

    def _round(self, engine: Engine, pending: Sequence[list[_Shortfall]], until: float) -> bool:
        """Samples all that is pending. Returns False if time ran out, or if the engine failed on a whole batch."""
        settings = self._settings
        total = sum(count for shortfalls in pending for _, count in shortfalls)
        grading: list[Future[None]] = []
        waves = roll_out_in_waves(
            engine,
            map(self._ladders_of, pending),
            lambda ladders: [self._order(ladder, engine) for ladder in ladders],
            self._at_once,
            until,
        )
        unsent, has_delivered = len(pending), False
        with progress_bar("collect", total, "sample") as bar, ThreadPoolExecutor(1) as background:
            for wave in waves:
                unsent -= len(wave)
                results = [pair for ladders, results in wave for pair in zip(ladders, results, strict=True)]
                delivered = [delivery for pair in results for delivery in self._receive(*pair)]
                self._store(delivered)
                batch = [cell for ladder, _ in results for cell in ladder.cells]
                has_delivered |= bool(delivered)
                # Timeouts end last, so a last wave of failures alone is no sign that the engine is down.
                if not delivered and len(batch) > len(settings.modes) and (unsent or not has_delivered):
                    return False
                bar.update(sum(len(delivery.traces) for delivery in delivered))
                while grading and grading[0].done():
                    grading.pop(0).result()  # A judge's wrong key should not wait for the last sample.
                if not self._verdicts.by_users_code:
                    grading.append(background.submit(self._score_batch, batch))
                else:
                    # Users' graders often time out by signal, which works on the main thread alone.
                    self._score_batch(batch)
        for batch_graded in grading:
            batch_graded.result()
        self.is_out_of_time = unsent > 0
        return not unsent

    def fill(self, needs: Sequence[_Needs], open_engine: Callable[[], Engine], until: float) -> None:
        """Starts no further problem after the time `until`, unless none is complete yet."""
        # Adaptive collection returns to a problem in many rounds. Against the clock it finishes one block of
        # problems before the next, or the cheapest mode alone would be sampled when time ran out.
        in_blocks = until < math.inf and any(need.adaptive for need in needs)
        size = self._at_once if in_blocks else max(len(needs), 1)
        with ExitStack() as stack:
            engine = None
            for block in (needs[start : start + size] for start in range(0, len(needs), size)):
                if time.time() > until and self._pending(block) and len(self._pending(needs)) < len(needs):
                    self.is_out_of_time = True
                    return
                while pending := self._pending(block):
                    engine = engine or stack.enter_context(closing(open_engine()))
                    if not self._round(engine, pending, math.inf if in_blocks else until):
                        return


def _reweight(collected: Sequence[_Needs], wanted: Sequence[_Needs]) -> None:
    """Scales the weights of the collected problems, so that each workload keeps its number of requests."""

    def requests(needs: Sequence[_Needs]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for need in needs:
            totals[need.problem.workload] += need.problem.weight
        return totals

    all_requests, collected_requests = requests(wanted), requests(collected)
    for need in collected:
        problem = need.problem
        weight = problem.weight * all_requests[problem.workload] / collected_requests[problem.workload]
        for cell in need.cells:
            cell.problem = replace(problem, weight=weight)


def _fill_in_time(
    sampler: _Sampler,
    needs: list[_Needs],
    open_engine: Callable[[], Engine],
    until: float,
    asked: str,
    folder: Path,
) -> list[_Needs]:
    """Returns the needs that there was time for. `asked` identifies the work and its limit."""
    # A repeat of a command that ran out of time samples nothing, since new samples would restart training.
    is_repeat = read_json_or_nothing(folder / OUT_OF_TIME_FILE).get("asked") == asked
    # In hash order, every split and source has its share wherever the time runs out.
    in_order = sorted(needs, key=lambda need: fingerprint(need.problem.id))
    sampler.fill(in_order, open_engine, 0 if is_repeat else until)
    if not sampler.is_out_of_time:
        return needs
    with FileLock(folder / ".record.lock"):  # Shards end together.
        write_json(folder / OUT_OF_TIME_FILE, {"asked": asked})
    met = [need for need in needs if not need.shortfalls()]
    note(f"max_hours leaves time for {len(met):,} of {len(needs):,} problems. A higher limit collects more.")
    _reweight(met, needs)
    return met


def _report_missing(needs: Sequence[_Needs], failures: Counter[str], settings: CollectSettings) -> None:
    """Warns of samples that have no reply or no score. Past `max_missing_share`, they are an error."""
    unsampled = sum(count for need in needs for _, count in need.shortfalls())
    unscored = Counter(failure.reason for need in needs for failure in need.unscored())
    missing, wanted = unsampled + unscored.total(), sum(sum(need.wanted) for need in needs)
    if not missing:
        return
    causes = [
        f"{who} failed: "
        + ("; ".join(reason for reason, _ in reasons.most_common(3)) or "it gave fewer replies than asked")
        for who, count, reasons in (("the engine", unsampled, failures), ("scoring", unscored, unscored))
        if count
    ]
    message = (
        f"{missing:,} of {wanted:,} samples are missing, because {', and '.join(causes)}. "
        f"None counts as a wrong answer. Run the same command again to {'collect' if unsampled else 'score'} only those"
    )
    if missing > settings.max_missing_share * wanted:
        raise UserError(f"{message}, or raise max_missing_share to go on without them.")
    warn(f"{message}.")


def _warn_of_lost_samples(needs: Sequence[_Needs], journal: Journal, table: Path) -> bool:
    """Warns, and returns True, if the journal lacks samples that the table was made from."""
    short = [cell for need in needs for cell, _ in need.shortfalls() if not cell.changed]
    counts = Counter((row.get("id"), row.get("mode")) for row in (stored_rows(table) if short else ()))
    if lost := sum(counts[cell.problem.id, cell.mode.name] > len(cell.replies) for cell in short):
        files = ", ".join(map(str, journal.files or [journal.folder]))
        warn(f"samples of {lost:,} cells in {table} are gone from {files}, so they are collected again.")
    return bool(lost)


def _set_stale_table_aside(needs: Sequence[_Needs], table: Path) -> None:
    """Moves a table of outdated samples to stale/, so that no later stage reads it if collection ends early."""
    causes = Counter(
        cell.changed for need in needs for cell, _ in need.shortfalls() if cell.changed and not cell.replies
    )
    for cause, count in causes.items():
        warn(
            f"{cause} changed, so {count:,} cells are collected anew. Their old samples stay stored, unused."
        )
    if causes:
        (table.parent / "stale").mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            table.replace(table.parent / "stale" / table.name)


def check_collectable(settings: CollectSettings, problems: Sequence[Problem]) -> Path:
    """Refuses settings that collection cannot start with. Returns the run folder."""
    if settings.output_dir is None:
        raise UserError("'output_dir' is required.")
    if not problems:
        raise UserError("there are no problems to collect. Check the max_*_problems keys.")
    if settings.adaptive and settings.prices == "auto":
        raise UserError("adaptive collection needs explicit 'prices', since they decide what is in doubt.")
    if settings.train_modes and (settings.prices == "auto" or not settings.is_native):
        raise UserError("train_modes needs explicit 'prices' and the native reply format.")
    taught = [mode.name for mode in settings.taught_modes]
    if unknown := [name for name in settings.train_modes if name not in taught]:
        raise UserError(f"train_modes names '{unknown[0]}', but the modes to teach are {', '.join(taught)}.")
    if trained := Manifest.of(settings.model_name_or_path):
        known = [mode.name for mode in trained.modes]
        if added := [mode.name for mode in settings.modes if mode.name not in known]:
            raise UserError(
                f"{settings.model_name_or_path} has the modes {', '.join(known)}, and none named '{added[0]}'. "
                "To add a mode, start from the base model."
            )
    for step in (step for mode in settings.modes for step in mode.each_step):
        for tool in step.tools:
            load_tool(tool.name)
    return settings.output_dir


def collect(
    settings: CollectSettings,
    problems: Sequence[Problem],
    open_engine: Callable[[], Engine],
    limit: TimeLimit = NO_LIMIT,
) -> list[Problem]:
    """Bring the run folder's outcome table up to date. The engine starts only if a sample is missing.

    A shard only fills the journal; a later call without shards writes the table. Returns the problems that there was
    time for, with the majority as the answer where the task is agreement.
    """
    folder = check_collectable(settings, problems)
    verdicts, probed = Verdicts(settings, problems), probings(settings)
    pin = ModelPin(settings, folder)
    journal = Journal(folder, pin.key, settings.shard_index, settings.num_shards)
    table = folder / OUTCOMES_FILE
    if table.exists() and not journal.folder.exists():
        raise UserError(
            f"{table} has no {journal.folder.name}/ folder beside it, so collection would overwrite it. "
            "Copy that folder too, or use another output_dir."
        )
    own = [
        problem for problem in problems if shard_of(problem.id, settings.num_shards) == settings.shard_index
    ]
    trained = Manifest.of(settings.model_name_or_path)
    needs = [_Needs(problem, settings, verdicts, probed, trained) for problem in own]
    cells = [cell for need in needs for cell in need.cells]
    journal.restore(cells)
    audit = settings.audit_dir
    if audit and (reused := journal.borrow(audit, pin.key_in(audit), cells)):
        note(f"{reused:,} samples are reused from the audit in {audit}.")
    verdicts.reuse_stored([cell for need in needs if not need.voted for cell in need.cells], table)
    # Scoring stored samples in one batch is faster than letting adaptive collection score each in turn.
    verdicts.score((cell, settings.k) for need in needs if need.adaptive for cell in need.cells)
    _set_stale_table_aside(needs, table)
    lost = _warn_of_lost_samples(needs, journal, table)
    sampler = _Sampler(settings, journal, verdicts, pin)
    if limit.max_hours is None:
        sampler.fill(needs, open_engine, math.inf)
    else:
        asked = fingerprint(
            limit.max_hours,
            pin.key,
            [p.messages for p in problems],
            settings.model_dump(mode="json", include={"k", "modes"}),
            *settings.train_modes,
        )
        needs = _fill_in_time(sampler, needs, open_engine, limit.until, asked, folder)
    if lost:
        # Fail now, or a partial table would replace the whole one.
        _report_missing(needs, sampler.failures, settings)
    if settings.num_shards > 1:
        note("When every shard has ended, run sys3 collect without num_shards to write the table.")
    elif any(cell.replies for need in needs for cell in need.cells):
        voted = [need.cells for need in needs if need.voted]
        verdicts.set_references(voted)
        verdicts.reuse_stored([cell for cells in voted for cell in cells], table)
        verdicts.score(pair for need in needs for pair in zip(need.cells, need.wanted, strict=True))
        update_table(table, lambda: (row for need in needs for row in need.rows()))
        RunFolder(folder).record_length(table)
    _report_missing(needs, sampler.failures, settings)
    return [need.problem for need in needs]
