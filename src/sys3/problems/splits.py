"""Puts every problem in exactly one split.

A problem's split is a hash of its question, or of its family: its group, and its near-copies. So it depends on
neither the order of the rows nor the seed. Only what an earlier round trained on overrides it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sys3.config.data import DataSettings, Source, grpo_only_count
from sys3.core.manifest import trained_folder
from sys3.core.progress import note, warn
from sys3.errors import UserError
from sys3.grading import same_answer
from sys3.problems.entries import Entry, text_hash, whole_chat
from sys3.problems.likeness import NearCopies, near_copies, template_of, wording_of
from sys3.problems.rounds import Seen, incomplete_record, old_problems, seen_by
from sys3.problems.sources import read_entries, source_name
from sys3.types import Problem, Split

SPLITS: tuple[Split, ...] = ("train", "validation", "test")


def _source_names(sources: Sequence[Source]) -> Iterator[str]:
    """a/train.csv and b/train.csv become train and train-2, so that the report does not merge them."""
    paths: dict[str, dict[str, int]] = defaultdict(dict)
    for source in sources:
        name = source_name(source)
        number = paths[name].setdefault(source.path.partition(":")[0], len(paths[name]) + 1)
        yield name if number == 1 or source.name else f"{name}-{number}"


def entries_by_source(settings: DataSettings) -> Iterator[list[Entry]]:
    """In the order of data, validation_data and test_data."""
    sources = [*settings.data, *settings.validation_data, *settings.test_data]
    if not sources:
        raise UserError("'data' is required: a file of problems, a Hub name or a short name such as gsm8k.")
    for source, name in zip(sources, _source_names(sources), strict=True):
        source = source.model_copy(update={"system": source.system or settings.system})
        yield read_entries(source, settings.own_function is None, settings.skip_bad_rows, name)


def _candidates(settings: DataSettings) -> list[Entry]:
    """The entries of all sources. A problem has a split only if its row or its recipe key names one."""
    held_out: dict[Split, list[Source]] = {"validation": settings.validation_data, "test": settings.test_data}
    open_splits = frozenset(split for split, sources in held_out.items() if not sources)
    roles: list[tuple[Split | None, Source]] = [(None, source) for source in settings.data]
    roles += [(split, source) for split, sources in held_out.items() for source in sources]
    candidates = []
    for index, entries in enumerate(entries_by_source(settings)):
        held_out_as, source = roles[index]
        lacking = open_splits - {entry.problem.split for entry in entries}
        if held_out_as:
            # A source that marks its own splits gives only the one asked for, as in test_data: gsm8k.
            entries = [entry for entry in entries if entry.problem.split == held_out_as] or entries
        if source.max_problems:
            entries = sorted(entries, key=lambda entry: text_hash(f"sample {entry.asked}"))
        for entry in entries[: source.max_problems]:
            entry.source_index = index
            if held_out_as:
                entry.update(split=held_out_as)
            else:
                entry.may_join = lacking if entry.problem.split else open_splits
            candidates.append(entry)
    return candidates


def _mark_taught_answers(entries: Sequence[Entry], settings: DataSettings) -> None:
    """Takes entries that have their splits. A request with no gold answer is collected like any other."""
    for entry in entries:
        problem = entry.problem
        if problem.split == "train" and problem.answer and settings.data[entry.source_index].teach_answers:
            if problem.task not in ("answer", "choice", "sql"):
                raise UserError(
                    f"{entry.row.place}: teach_answers is for the tasks answer, choice and sql, and this row's "
                    f"task is {problem.task}. Put such rows in another source."
                )
            entry.update(teach_answer=True)


def _near_copies(entries: Sequence[Entry], settings: DataSettings) -> NearCopies:
    texts, workloads = [entry.asked for entry in entries], [entry.problem.workload for entry in entries]
    return near_copies(texts, workloads, settings.split_ignores_passages)


def _without_seen_held_out(entries: Sequence[Entry], seen: Seen, settings: DataSettings) -> list[Entry]:
    """A problem that the model has seen goes to training, or is left out if its row asks to be held out."""
    kept, left_out, known = [], [], 0
    by_template = [settings.group_by_template is True] * len(entries)
    if settings.group_by_template == "auto":
        by_template = (~_near_copies(entries, settings).is_standing).tolist()
    for entry, has_template in zip(entries, by_template, strict=True):
        barred = seen.barred(entry.problem, has_template)
        entry.may_join -= barred
        if entry.problem.split in barred:
            left_out.append(entry.row.place)
        else:
            kept.append(entry)
            known += bool(barred)
    were_seen = "problems were trained or validated on in an earlier round"
    if known:
        note(f"{known:,} {were_seen}, so none is a test problem.")
    if left_out:
        warn(f"{len(left_out):,} held-out {were_seen}, and are left out; first {left_out[0]}.")
    return kept


def _copy_keys(entries: Sequence[Entry], settings: DataSettings) -> list[str]:
    """For each row, a text that it shares with the rows that must stay in its split."""
    likeness = template_of if settings.group_by_template is True else wording_of
    wordings = [likeness(entry.asked) for entry in entries]
    if settings.group_by_template != "auto":
        return wordings
    # A family takes its first wording in sorted order. Exact copies stay together even across families.
    first_of_family: dict[int, str] = {}
    first_of_wording: dict[str, str] = {}
    for wording, family in sorted(
        zip(wordings, _near_copies(entries, settings).families.tolist(), strict=True)
    ):
        first_of_wording.setdefault(wording, first_of_family.setdefault(family, wording))
    return [first_of_wording[wording] for wording in wordings]


def _families(entries: Sequence[Entry], settings: DataSettings) -> dict[str, list[Entry]]:
    """The rows that are linked by a question or a group, under the key that decides their split."""
    from scipy.cluster.hierarchy import DisjointSet

    wordings, groups = _copy_keys(entries, settings), [wording_of(entry.group) for entry in entries]
    linked = DisjointSet(wordings + groups)
    for wording, group in zip(wordings, groups, strict=True):
        linked.merge(wording, group or wording)
    members = defaultdict(list)
    for index, wording in enumerate(wordings):
        members[linked[wording]].append(index)
    # Named after its group, a family keeps its split when it gains a row.
    return {
        min(filter(None, (groups[i] for i in indices)), default=wording): [entries[i] for i in indices]
        for wording, indices in members.items()
    }


def _family_split(key: str, family: Sequence[Entry], settings: DataSettings) -> Split:
    """The held-out split that one of its rows names, or else the split that the key's hash falls in."""
    for split in ("test", "validation"):
        if any(entry.problem.split == split for entry in family):
            return split
    may_join = frozenset.intersection(*(entry.may_join for entry in family))
    position = int(text_hash(f"split {key}"), 16) / 16**16
    if "test" in may_join and position < settings.test_fraction:
        return "test"
    if "validation" in may_join and position >= 1 - settings.validation_fraction:
        return "validation"
    return "train"


def _assigned(entries: Sequence[Entry], settings: DataSettings) -> list[Entry]:
    """Sets each problem's split. If a row overlaps a held-out one, only the held-out row stays."""
    assigned, overlaps = [], []
    for key, family in _families(entries, settings).items():
        split = _family_split(key, family, settings)
        if len(family) > max(20, len(entries) / 2):
            warn(
                f"{len(family):,} of {len(entries):,} problems share the group or question '{key[:60]}', "
                f"so they all go to the {split} split."
            )
        held_out = next((entry for entry in family if entry.problem.split == split != "train"), None)
        for entry in family:
            given = entry.problem.split
            if held_out is None or given == split or (given is None and split in entry.may_join):
                entry.update(split=split)
                assigned.append(entry)
            else:
                overlaps.append(f"{entry.row.place} and the {split} problem at {held_out.row.place}")
    if overlaps:
        overlap = f"{len(overlaps)} problems overlap held-out ones, by likeness or group; first {overlaps[0]}"
        if all(entry.problem.split != "train" for entry in assigned):
            raise UserError(
                f"{overlap}. No training problem is left. If your traffic is a few templates by nature, "
                "set group_by_template to false."
            )
        warn(f"{overlap}. Only the held-out copies are used.")
    return assigned


def _contradicts(first: Problem, again: Problem) -> bool:
    """Whether two copies have different golds. Only short answers count, since two programs may both be right."""
    if not (first.answer and again.answer) or first.answer == again.answer:
        return False
    if again.task == "answer":
        return not same_answer(again.answer, first.answer, again.lang)
    return again.task == "choice"


def _merge_repeat(kept: Entry, again: Problem) -> None:
    """Keeps the copy that has an answer. In a log, that copy stands for the requests of both."""
    first = kept.problem
    if again.answer and not first.answer and (first.logged or again.task == "answer"):
        kept.problem = again
    weight = first.weight + again.weight if first.logged and again.logged else kept.problem.weight
    kept.update(split=first.split, weight=weight)


def _chat(problem: Problem) -> str:
    return whole_chat(problem.history, problem.question)


def _request_setup(problem: Problem) -> str:
    """What a request holds besides its chat."""
    further = [problem.tools, problem.response_format, problem.tool_turns]
    return f"{problem.system} {json.dumps(further, sort_keys=True)}" if any(further) else str(problem.system)


def _distinct(entries: Sequence[Entry], skip_bad_rows: bool) -> list[Problem]:
    """One problem per id. Repeats are dropped, and an id that two different problems share is lengthened."""
    kept: dict[str, Entry] = {}
    contradicted: dict[str, str] = {}
    repeats = 0
    for entry in sorted(entries, key=lambda entry: entry.source_index):
        problem, id = entry.problem, entry.problem.id
        if first := kept.get(id):
            same_question = wording_of(_chat(first.problem)) == wording_of(_chat(problem))
            same_file = first.source_index == entry.source_index and first.row.file == entry.row.file
            if same_file and not same_question:
                clash = f"{entry.row.place}: the id '{id}' is already that of another question, at {first.row.place}."
                if not skip_bad_rows:
                    raise UserError(clash)
                warn(f"{clash} It is left out.")
                continue
            if not same_question or _request_setup(first.problem) != _request_setup(problem):
                id = f"{id}-{text_hash(f'{_chat(problem)} {_request_setup(problem)}')[:8]}"
        if id in kept and kept[id].problem.task != problem.task:
            id = f"{id}-{problem.task}"
        if id not in kept:
            kept[id] = entry
        elif _contradicts(kept[id].problem, problem):
            contradicted[id] = f"{kept[id].row.place} and {entry.row.place}"
        else:
            _merge_repeat(kept[id], problem)
            repeats += 1
    if repeats:
        note(f"{repeats} repeated problems are used once.")
    if contradicted:
        example = next(iter(contradicted.values()))
        warn(
            f"{len(contradicted)} questions are given two different answers and are left out; first {example}."
        )
    return [replace(entry.problem, id=id) for id, entry in kept.items() if id not in contradicted]


def grpo_only(problems: Sequence[Problem], share: float) -> list[Problem]:
    """The training problems kept for GRPO. On problems that SFT has learnt by heart, GRPO overrates guessing."""
    train = [problem for problem in problems if problem.split == "train"]
    kept = train[len(train) - grpo_only_count(len(train), share) :]
    if any(problem.task == "agreement" for problem in kept):
        raise UserError(
            "grpo_only_share must be 0 with the task agreement, whose answers come from collection."
        )
    return kept


def load_problems(settings: DataSettings) -> list[Problem]:
    """Train, validation, then test problems. Each split is in hash order, so any prefix is a fair sample."""
    entries = _candidates(settings)
    if model := trained_folder(settings.model_name_or_path):
        seen = seen_by(model)
        if not seen.complete:
            warn(incomplete_record(model))
        entries = _without_seen_held_out(entries, seen, settings)
    entries = _assigned(entries, settings)
    _mark_taught_answers(entries, settings)
    problems = _distinct(entries, settings.skip_bad_rows)
    if model:
        if all(problem.split != "test" for problem in problems):
            warn("no new problem is left for the test, so nothing will show whether the model gains on them.")
        problems += old_problems(settings, model, seen, problems)
    problems.sort(key=lambda problem: text_hash(f"order {problem.id}"))
    limits = (settings.max_train_problems, settings.max_validation_problems, settings.max_test_problems)
    return [
        problem
        for split, limit in zip(SPLITS, limits, strict=True)
        for problem in [each for each in problems if each.split == split][:limit]
    ]
