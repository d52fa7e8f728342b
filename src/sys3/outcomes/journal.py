"""Every reply and probe that was ever paid for, ungraded and append-only. The outcome table is derived from it.

A probe forces an answer part of the way through a trace. It runs as a copy of its mode with a lower budget
(a rung), which is cut from the same trace, so it costs only its answer.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock
from pydantic import ValidationError

from sys3.config.collection import CollectSettings
from sys3.core.modes import Mode
from sys3.core.progress import warn
from sys3.core.storage import Damaged, append_jsonl, locked, parse_object, read_jsonl
from sys3.engines.base import Engine
from sys3.errors import UserError
from sys3.outcomes.identity import ladders_of
from sys3.rollout.machine import Rollout, record
from sys3.types import Author, Ending, Failure, Problem, Segment, Trajectory

JOURNAL_FOLDER = "samples"
DEFAULT_ROOM = 64
"""The tokens that a probe may take for its cue and answer, if neither the recipe nor its mode says."""


class StoredProbe(NamedTuple):
    """A probe as the journal holds it: ungraded, and without the text that it shares with its trace."""

    at: int
    characters: int
    """How much of the trace's completion comes before the cue."""
    text: str
    """The cue and the answer."""
    tokens: int
    ending: str

    def reply(self, trace: Trajectory) -> Trajectory:
        whole = Segment(trace.completion[: self.characters] + self.text, self.at + self.tokens)
        return Trajectory((whole,), trace.mode, Ending(self.ending))


@dataclass(frozen=True)
class Probing:
    """How one mode is probed."""

    rungs: Sequence[Mode]
    room: int

    def rollouts(self, trace: Rollout, engine: Engine) -> list[Rollout]:
        cue = engine.cue(self.terms(trace)["cue"], trace.template_kwargs)
        if cue.tokens + 2 > self.room:
            raise UserError(
                f"a probe has no room to answer: its cue takes {cue.tokens} of {self.room} tokens. Raise probe_tokens."
            )
        return [
            replace(trace, modes=[rung], opening=replace(trace.opening, mode=rung.name))
            for rung in self.rungs
        ]

    def terms(self, trace: Rollout) -> dict[str, Any]:
        """What a stored probe depends on, beside its trace."""
        cue = self.rungs[0].cue_in(trace.lang, trace.task)
        return {"at": [rung.budget for rung in self.rungs], "cue": cue, "room": self.room}

    def is_met_by(self, stored: Mapping[str, Any], trace: Rollout) -> bool:
        wanted = self.terms(trace)
        return dict(stored, at=wanted["at"]) == wanted and set(stored.get("at", ())) >= set(wanted["at"])

    def probes(self, replies: Mapping[str | None, Trajectory]) -> list[StoredProbe]:
        """The probes among one trace's replies. A rung that needed no cue had stopped reasoning, so it is left out."""
        found = []
        for rung in self.rungs:
            reply = replies.get(rung.name, Trajectory())
            authors = [segment.author for segment in reply.after_prompt]
            if Author.FORCED in authors and reply.ending:
                cue = authors.index(Author.FORCED)
                before, after = Trajectory(reply.after_prompt[:cue]), Trajectory(reply.after_prompt[cue:])
                # The cost includes a forced head, since `at` leaves the head out, as a budget does.
                cost = reply.tokens - before.tokens
                # A native head is part of the completion, and a mode token is not.
                characters = len(reply.text) - len(after.text) if rung.native else len(before.text)
                found.append(StoredProbe(before.tokens, characters, after.text, cost, reply.ending))
        return found


def probe_room(mode: Mode, probe_tokens: int | None) -> int:
    return probe_tokens or (mode.max_tokens - mode.budget if mode.budget else DEFAULT_ROOM)


def _probing(mode: Mode, settings: CollectSettings) -> Probing:
    room = probe_room(mode, settings.probe_tokens)
    last = min(mode.max_tokens - room, (mode.budget or mode.max_tokens) - 1)
    try:
        rungs = [
            Mode.model_validate(mode.model_dump() | {"budget": at, "max_tokens": at + room}).model_copy(
                update={"name": f"{mode.name}@{at}"}
            )
            for at in sorted(set(settings.probe_at))
            if at <= last
        ]
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"probe_at: {cause}.") from None
    return Probing(rungs, room)


def probings(settings: CollectSettings) -> dict[str, Probing]:
    """How each mode is probed, by name. Of the modes cut from one trace, only the longest is probed.

    A plan or a tool's result may pass any given place, so such modes are not probed.
    """
    ladders = ladders_of(settings)
    by_reach = sorted(settings.modes, key=lambda mode: mode.budget or mode.max_tokens)
    tops = {ladders[mode.name]: mode for mode in by_reach if not mode.needs_rollout}.values()
    found = {mode.name: probing for mode in tops if (probing := _probing(mode, settings)).rungs}
    if settings.probe_at and not found:
        raise UserError(
            f"probe_at: no mode reasons past {min(settings.probe_at):,} tokens with room left for an answer. "
            "Probe earlier, or lower probe_tokens."
        )
    return found


class _Line(NamedTuple):
    path: Path
    start: int
    checksum: int
    """Part of the cache key of `_row_on`, so that a rewritten file is read again."""


@lru_cache(maxsize=4)
def _row_on(line: _Line) -> dict[str, Any]:
    with line.path.open("rb") as file:
        file.seek(line.start)
        return parse_object(file.readline(), line.path)


class _Sample(NamedTuple):
    line: _Line
    position: int
    """Among the line's replies."""
    tokens: int


class Replies:
    """A cell's samples, by number. If one is lost, the later ones are hidden until it is collected again.

    The texts can fill gigabytes, so each is read from the journal when it is asked for.
    """

    __slots__ = ("_rollout", "_samples")

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._samples: dict[int, _Sample] = {}

    def __len__(self) -> int:
        return next(number for number in count() if number not in self._samples)

    def _row(self, number: int) -> dict[str, Any]:
        return _row_on(self._samples[number].line)

    def __getitem__(self, number: int) -> Trajectory:
        return self._rollout.recalled(*self._row(number)["replies"][self._samples[number].position])

    def probes(self, number: int) -> list[StoredProbe]:
        return [
            StoredProbe(*values) for values in self._row(number)["probes"][self._samples[number].position]
        ]

    def trace(self, number: int) -> str:
        """The name of the trace that the reply was cut from."""
        row = self._row(number)
        return f"{row.get('ladder', row['mode'])}/{number}"

    def prompt_tokens(self, number: int) -> int | None:
        return self._row(number).get("prompt_tokens")

    def tokens(self, first: int) -> int:
        """The total cost of the first `first` samples."""
        return sum(self._samples[number].tokens for number in range(min(first, len(self))))

    def lacking(self, wanted: int) -> int:
        """How many samples are missing before the next stored one, or before there are `wanted`."""
        return next(n for n in count(len(self)) if n >= wanted or n in self._samples) - len(self)

    def take(self, row: Mapping[str, Any], line: _Line) -> None:
        """Adds the samples of a journal row, or none if it is damaged. A sample is never replaced."""
        samples = {}
        for index, values in enumerate(row["replies"]):
            for probe in row["probes"][index] if "probed" in row else ():
                StoredProbe(*probe)  # raises if it is damaged
            samples[row["first_sample"] + index] = _Sample(
                line, index, self._rollout.recalled(*values).tokens
            )
        self._samples = samples | self._samples


ReplyKey = int | tuple[int, int]
"""A sample's number; or, for one of its probes, that number and the probe's `at`."""


@dataclass(slots=True)
class Cell:
    """One problem in one mode."""

    problem: Problem
    mode: Mode
    rollout: Rollout
    prompt_keys: Sequence[str]
    """The prompt's key, then the keys of older wordings whose samples can still be used."""
    probing: Probing | None = None
    replies: Replies = field(init=False)
    scores: dict[ReplyKey, float | Failure] = field(default_factory=dict)
    extracted: dict[ReplyKey, str | None] = field(default_factory=dict)
    """The answer that each scored reply gave."""
    changed: str | None = None
    """Why replies stored under this cell's name are not used."""

    def __post_init__(self) -> None:
        self.replies = Replies(self.rollout)

    def rollouts(self, engine: Engine) -> list[Rollout]:
        """The cell's own rollout, and one for each of its probes."""
        return [self.rollout, *(self.probing.rollouts(self.rollout, engine) if self.probing else [])]

    def probes(self, number: int) -> list[StoredProbe]:
        """A reply's probes, without any that are stored but no longer asked for."""
        places = {rung.budget for rung in self.probing.rungs} if self.probing else ()
        return [probe for probe in self.replies.probes(number) if probe.at in places] if places else []


def _prompt_tokens(reply: Trajectory) -> int:
    """0 where the engine did not tell. A forced opening is left out, since the reply's cost includes it."""
    first, opening = reply.after_prompt[0], reply.tokens - Trajectory(reply.after_prompt).tokens
    return max(0, (first.prompt_tokens or len(first.prompt_ids or ())) - opening)


class Delivery(NamedTuple):
    """The new samples that one batch brought for one cell."""

    cell: Cell
    ladder: str
    traces: Sequence[Mapping[str | None, Trajectory]]
    """For each trace, the replies cut from it by mode name. These include the cell's own and its probes."""

    @classmethod
    def each(cls, cells: Sequence[Cell], ladder: str, traces: Sequence[Sequence[Trajectory]]) -> list[Self]:
        """One delivery per cell. Traces that serve every cell come first, so that the cells' samples stay paired."""
        by_mode = [{reply.mode: reply for reply in trace} for trace in traces]
        by_mode.sort(key=lambda trace: sum(cell.mode.name not in trace for cell in cells))
        return [cls(cell, ladder, [trace for trace in by_mode if cell.mode.name in trace]) for cell in cells]

    def row(self, solver_key: str) -> dict[str, Any]:
        """The journal's line. It holds a trace and its probes together, so a crash cannot separate them."""
        cell = self.cell
        row = {
            "id": cell.problem.id,
            "mode": cell.mode.name,
            "solver": solver_key,
            "prompt": cell.prompt_keys[0],
            "first_sample": len(cell.replies),
            "ladder": self.ladder,
            "replies": [list(record(trace[cell.mode.name]).values()) for trace in self.traces],
        }
        if prompt_tokens := _prompt_tokens(self.traces[0][cell.mode.name]):
            row["prompt_tokens"] = prompt_tokens
        if cell.probing:
            row["probed"] = cell.probing.terms(cell.rollout)
            row["probes"] = [cell.probing.probes(trace) for trace in self.traces]
        return row


class Journal:
    """Reads the files of all shards, and writes only its own."""

    def __init__(self, run_folder: Path, solver_key: str, shard_index: int, num_shards: int) -> None:
        self.folder = run_folder / JOURNAL_FOLDER
        self._solver_key = solver_key
        name = "all" if num_shards == 1 else f"shard-{shard_index}-of-{num_shards}"
        self._own_file = self.folder / f"{name}.jsonl"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.jsonl"))

    def _load(self, path: Path, start: int, cells: Sequence[Cell]) -> list[int]:
        """Gives the cells their replies from byte `start` on, and returns the numbers of damaged lines."""
        by_name, damaged = {(cell.problem.id, cell.mode.name): cell for cell in cells}, []
        with path.open("rb") as file:
            file.seek(start)
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    break
                line = _Line(path, start, hash(text))
                start += len(text)
                try:
                    row = parse_object(text, path)
                    if (cell := by_name.get((row["id"], row["mode"]))) is None:
                        continue
                    if row["solver"] != self._solver_key:
                        cell.changed = "the model, the seed or a sampling setting"
                    elif row["prompt"] not in cell.prompt_keys:
                        cell.changed = "a prompt or a token cap"
                    elif cell.probing and not cell.probing.is_met_by(row.get("probed", {}), cell.rollout):
                        cell.changed = "probe_at or probe_tokens"
                    else:
                        cell.replies.take(row, line)
                except (Damaged, LookupError, TypeError, ValueError):
                    damaged.append(number)
        return damaged

    def restore(self, cells: Sequence[Cell]) -> None:
        """Gives each cell the replies stored for its present model, sampling and prompt."""
        for path in self.files:
            if damaged := self._load(path, 0, cells):
                more = f" (and {len(damaged) - 1:,} more)" if damaged[1:] else ""
                warn(
                    f"{path}, line {damaged[0]}{more}, is damaged. It is passed over, and you may delete it "
                    "after this command ends; its samples are collected once more."
                )

    def borrow(self, other_folder: Path, solver_key: str | None, cells: Sequence[Cell]) -> int:
        """Copies another run's samples of this model into the cells that have none. Returns how many."""
        empty = {
            (c.problem.id, c.mode.name, c.prompt_keys[0]): c for c in cells if not (c.replies or c.probing)
        }
        rows: list[dict[str, Any]] = []
        for path in sorted((other_folder / JOURNAL_FOLDER).glob("*.jsonl")) if empty and solver_key else ():
            with suppress(Damaged, KeyError):
                for row in read_jsonl(path):
                    if row["solver"] == solver_key and (row["id"], row["mode"], row["prompt"]) in empty:
                        rows.append(row | {"solver": self._solver_key})
        if rows:
            self._store(rows, list(empty.values()))
        return sum(len(row["replies"]) for row in rows)

    def _store(self, rows: Iterable[Mapping[str, Any]], cells: Sequence[Cell]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._load(self._own_file, append_jsonl(self._own_file, rows), cells)

    def add(self, deliveries: Sequence[Delivery]) -> None:
        """Stores each cell's new replies durably, then gives them to it."""
        self._store((each.row(self._solver_key) for each in deliveries), [each.cell for each in deliveries])
        probed = [(cell.probing.rungs, traces) for cell, _, traces in deliveries if cell.probing]
        if lost := sum(
            rung.name not in trace for rungs, traces in probed for rung in rungs for trace in traces
        ):
            warn(f"the engine failed on {lost:,} probes. Their traces are kept without them.")


@contextmanager
def collection_lock(folder: Path, shard_index: int, num_shards: int) -> Iterator[None]:
    """A shard holds a lock of its own; a call without shards holds the folder's."""
    folder.mkdir(parents=True, exist_ok=True)
    peers = f"shard-of-{num_shards}-"
    with ExitStack() as held:
        # Looking at a lock takes it for a moment, so processes that start together look in turn.
        with FileLock(folder / ".starting.lock"):
            for path in folder.glob(".shard-*.lock"):
                name = path.stem.removeprefix(".")
                if not name.startswith(peers):
                    with locked(folder, name):
                        pass
            if num_shards == 1:
                held.enter_context(locked(folder))
            else:
                with locked(folder):
                    held.enter_context(locked(folder, f"{peers}{shard_index}"))
        yield
