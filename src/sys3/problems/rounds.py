"""Stores a run's problems, records which ones a model was trained on, and mixes earlier rounds into a new one."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, get_args

from sys3.config.data import DataSettings
from sys3.config.stages import TRAINING_STAGES
from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder, result_of
from sys3.core.storage import read_json, read_jsonl, sampled_digest, write_jsonl
from sys3.errors import UserError
from sys3.problems.choices import options_in
from sys3.problems.entries import text_hash, whole_chat
from sys3.problems.likeness import near_copies, template_of, wording_of
from sys3.types import LoggedReply, Problem, Split

SNAPSHOT = "split_problems.jsonl"


def save_problems(folder: RunFolder, problems: Iterable[Problem]) -> None:
    # A Parquet row may hold dates or bytes, which a custom grader then sees as text.
    rows = (asdict(p) | {"row": json.loads(json.dumps(dict(p.row), default=str))} for p in problems)
    write_jsonl(folder.path / SNAPSHOT, rows)
    folder.record_length(folder.path / SNAPSHOT)


def _stored_problem(row: dict[str, Any]) -> Problem:
    row |= {key: tuple(row[key]) for key in ("history", "tool_turns", "tools") if key in row}
    row["logged_reply"] = row.get("logged_reply") and LoggedReply(**row["logged_reply"])
    return Problem(**row)


def saved_problems(folder: RunFolder, split: Split) -> list[Problem]:
    rows = read_jsonl(folder.collected(folder.path / SNAPSHOT))
    return [_stored_problem(row) for row in rows if row["split"] == split]


SEEN_FILE = "sys3_seen.jsonl"
"""Not a .json file, since those count towards a model's identity, and its replies would be sampled again."""
PREVIOUS_FILE = "previous.jsonl"
"""In a run that started from a trained model: that model's path, and the problems that it had seen."""


def _text_key(problem: Problem, by_template: bool = False) -> str:
    """A hash of the problem's text. A problem that returns through a gateway has no id, task or columns."""
    question = problem.question
    if options := options_in(question):
        question = "\n".join([options.stem, *sorted(map(wording_of, options.texts))])
    return text_hash((template_of if by_template else wording_of)(whole_chat(problem.history, question)))


def _text_keys(problems: Iterable[Problem]) -> set[str]:
    return {_text_key(problem, by_template) for problem in problems for by_template in (False, True)}


@dataclass(frozen=True)
class Seen:
    """The `_text_key` of each problem that a model was trained or validated on, over all its rounds."""

    rounds: int = 0
    complete: bool = True
    """False once any round's problems were unknown."""
    train: frozenset[str] = frozenset()
    validation: frozenset[str] = frozenset()

    def barred(self, problem: Problem, by_template: bool = False) -> frozenset[Split]:
        """The splits that the problem may not enter. A validation problem chose a checkpoint, so it cannot test one."""
        keys = {_text_key(each, by_template) for each in {problem, replace(problem, history=())}}
        if not self.train.isdisjoint(keys):
            return frozenset(("validation", "test"))
        return frozenset(() if self.validation.isdisjoint(keys) else ("test",))

    def save(self, path: Path, **more: Any) -> None:
        keys = {"train": sorted(self.train), "validation": sorted(self.validation)}
        write_jsonl(path, [more | vars(self) | keys])

    @classmethod
    def load(cls, path: Path) -> "Seen":
        row = _record(path)
        return cls(row["rounds"], row["complete"], frozenset(row["train"]), frozenset(row["validation"]))


def _record(path: Path) -> dict[str, Any]:
    row = next(read_jsonl(path), {})
    if not row.keys() >= vars(Seen()).keys():
        raise UserError(f"{path} is cut short or damaged. Copy it again, or run the command that wrote it.")
    return row


def run_of(model: Path) -> RunFolder | None:
    """The run whose export, adapter or stage model this is, if it still lies there."""
    model = model.resolve()
    model = model.parent if (model.parent.name, model.name) == ("export", "adapter") else model
    home = {"export": model.parent, "adapter": model.parent, "model": model.parent.parent}.get(model.name)
    return RunFolder(home) if home and RunFolder(home).exists else None


def seen_before(run: RunFolder) -> Seen:
    """What the model that the run started from had seen."""
    path = run.path / PREVIOUS_FILE
    return Seen.load(path) if path.exists() else Seen()


def run_before(run: RunFolder) -> RunFolder | None:
    path = run.path / PREVIOUS_FILE
    return run_of(Path(_record(path)["model"])) if path.exists() else None


def seen_in(run: RunFolder) -> Seen:
    """What the models that the run trains have seen."""
    before = seen_before(run)
    return Seen(
        before.rounds + 1,
        before.complete,
        before.train | _text_keys(saved_problems(run, "train")),
        before.validation | _text_keys(saved_problems(run, "validation")),
    )


def unseen_in(run: RunFolder, problems: Sequence[Problem], group_by_template: bool | str) -> list[Problem]:
    """The problems that are neither copies nor near-copies of the run's training and validation problems."""
    seen, every = seen_in(run), [*problems, *saved_problems(run, "train"), *saved_problems(run, "validation")]
    chats = [whole_chat(problem.history, problem.question) for problem in every]
    families = near_copies(chats, [problem.workload for problem in every]).families.tolist()
    taken = set(families[len(problems) :] if group_by_template else ())
    apart = (problem for problem, family in zip(problems, families, strict=False) if family not in taken)
    return [problem for problem in apart if not seen.barred(problem, group_by_template is True)]


def _is_current(model: Path, run: RunFolder) -> bool:
    """Whether these weights were trained on the problems that the run holds now."""
    origin = model / "origin.json"
    stage = read_json(origin)["stage"] if origin.is_file() else model.resolve().parent.name
    if stage not in TRAINING_STAGES:
        return False
    try:
        result_of(run, stage)
    except UserError:
        return False
    own, runs = (
        [sampled_digest(path) for path in sorted(folder.glob("*.safetensors"))]
        for folder in (model, run.model(stage))
    )
    return own == runs


def seen_by(model: Path) -> Seen:
    """What a trained model has seen. An export of format 1 has no record, so its run folder is read."""
    if (model / SEEN_FILE).exists():
        return Seen.load(model / SEEN_FILE)
    run = run_of(model)
    if run is None or not (run.path / SNAPSHOT).exists():
        return Seen(rounds=1, complete=False)
    seen = seen_in(run)
    return seen if _is_current(model, run) else replace(seen, complete=False)


def record_previous(run: RunFolder, model: Path | None) -> None:
    """Copies the starting model's record into the run, so that it outlives that model's folder."""
    if model is None:
        (run.path / PREVIOUS_FILE).unlink(missing_ok=True)
    else:
        seen_by(model).save(run.path / PREVIOUS_FILE, model=str(model.resolve()))


def incomplete_record(model: object) -> str:
    """The warning for a model whose `Seen` is not complete."""
    return (
        f"It is not known which problems {model} was trained on: it, or a model before it, comes from an older "
        "sys3 and was parted from its finished run. Test problems may be among them, which flatters every score. "
        "To rule that out, start from the export inside that run's folder."
    )


FEWEST_OLD_PROBLEMS = 200
"""In each split, so that even a handful of feedback cannot hide a large loss on the old traffic."""
_OF_A_ROUND = re.compile(r"round \d+: ")


def _runs(model: Path) -> Iterator[tuple[int, RunFolder]]:
    """The runs that led to the model, with their round numbers: latest first, until a folder is missing."""
    run, later = run_of(model), math.inf
    # A folder that was used again holds a later round, and would make this loop endless.
    while run and (run.path / SNAPSHOT).exists() and (number := seen_before(run).rounds + 1) < later:
        yield number, run
        run, later = run_before(run), number


def _earlier_problems(model: Path) -> Iterator[Problem]:
    """The problems of earlier rounds. Their ids and source names say which round first had them."""
    for number, run in _runs(model):
        for problem in chain.from_iterable(saved_problems(run, split) for split in get_args(Split)):
            if _OF_A_ROUND.match(problem.source):
                yield problem
            else:
                source = f"round {number}: {problem.source or run.path.name}"
                yield replace(problem, id=f"round{number}-{problem.id}", source=source)


def old_problems(settings: DataSettings, model: Path, seen: Seen, new: Sequence[Problem]) -> list[Problem]:
    """The earlier problems to mix in, each in its old split. Sources take turns, so that none crowds out another."""
    if not settings.old_per_new:
        return []
    by_template = settings.group_by_template is True
    asked, ids = {_text_key(problem) for problem in new}, {problem.id for problem in new}
    split_of = {_text_key(problem, by_template): problem.split for problem in new}
    pools: dict[Split | None, dict[str, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in _earlier_problems(model):
        split, own = problem.split, _text_key(problem)
        if own in asked or problem.id in ids or split in seen.barred(problem, by_template):
            continue
        if not by_template or split_of.get(_text_key(problem, by_template), split) == split:
            asked.add(own)
            ids.add(problem.id)
            pools[split][problem.source].append(problem)
    old: list[Problem] = []
    for split, by_source in pools.items():
        wanted = math.ceil(settings.old_per_new * sum(problem.split == split for problem in new))
        in_turn = filter(None, chain.from_iterable(zip_longest(*by_source.values())))
        old += islice(in_turn, max(wanted, FEWEST_OLD_PROBLEMS))
    if old:
        note(f"{len(old):,} problems of earlier rounds join the {len(new):,} new ones; see old_per_new.")
    elif not next(_runs(model), None):
        warn(
            f"{model} lies outside its run folder, so no old problems are mixed in, and the model may forget "
            "them. List them in --data beside the new ones; --old_per_new 0 ends this warning."
        )
    return old
