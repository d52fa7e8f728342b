"""Reads one source as problems. A source is a file, a folder or a published set, of problems or of logs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sys3.config.data import Source
from sys3.core.progress import warn
from sys3.errors import UserError
from sys3.problems import doubts, fields, files, logs, published
from sys3.problems.choices import OPTION_COLUMNS, GoldForms
from sys3.problems.entries import Entry, entry_of, request_details, text_hash
from sys3.problems.rows import SPLIT_NAMES, AmbiguousGold, BadCell, NoGold, OnBroken, Row, errors_at, refuse
from sys3.problems.traffic import LogReader
from sys3.problems.workloads import assign_workloads
from sys3.types import Problem, Split

_OTHER_COLUMNS = ("id", "unique_id", "body", "split", "lang", "language", "system", "system_prompt")
_ROWS_TO_DETECT_A_LOG = 100
_LABELS, _MOST_LABELS = "{labels}", 500


def _columns(source: Source) -> files.Columns:
    """Only the commonest columns are respelt, since users' graders look for the others in `Problem.row`."""
    usual = (*fields.PLAIN_QUESTION_COLUMNS, *fields.PLAIN_GOLD_COLUMNS, *_OTHER_COLUMNS, "source_seed")
    named = filter(None, [*source.question, *source.options, source.answer, source.id, source.group])
    also = (*fields.QUESTION_COLUMNS, *fields.CONTEXT_COLUMNS, *fields.ANSWER_COLUMNS, *OPTION_COLUMNS)
    return files.Columns(("question", "answer", *usual, *named), (*also, *logs.LOG_COLUMNS), source.header)


def _local_path(name: str) -> tuple[Path | None, Split | None]:
    """The file or folder that a name stands for, if any, and the split that FOLDER:SPLIT picks."""
    path = Path(name).expanduser()
    base, _, split = name.rpartition(":")
    # A folder named gsm8k in the working directory must not hide the short name.
    if (base or name).lower() in published.SHORT_NAMES and not path.is_file():
        return None, None
    if not path.exists() and base and split in SPLIT_NAMES and Path(base).expanduser().is_dir():
        return Path(base).expanduser(), SPLIT_NAMES[split]
    is_path = (
        files.format_suffix(path) in files.READERS or name.startswith(("/", ".", "~")) or name[-1] == "/"
    )
    return path if is_path or path.exists() else None, None


def source_name(source: Source) -> str:
    """Short, and free of the machine's paths."""
    path, _ = _local_path(source.path)
    if source.name or not path:
        return source.name or source.path.partition(":")[0]
    return path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def _is_bare_request(row: Row) -> bool:
    """Whether the row is a chat with nothing to grade it by."""
    has_gold = any(map(fields.holds_gold, row.cells)) or row.find(*fields.ANSWER_COLUMNS)
    return logs.awaits_reply(row.cells) and "task" not in row.cells and not has_gold


def _is_log(first_rows: Sequence[Row], source: Source, needs_answer: bool) -> bool:
    rows = [row for row in first_rows if not row.error]
    if source.question or not rows:
        return False
    if any(logs.is_log_row(row.cells) for row in rows):
        return True
    return needs_answer and not (source.task or source.answer) and all(map(_is_bare_request, rows))


def _rows(source: Source, needs_answer: bool, log_reader: LogReader) -> Iterator[Row]:
    """Yields the source's rows of problems. A file that is a log goes to `log_reader` instead."""
    (path, chosen), columns = _local_path(source.path), _columns(source)
    if not path:
        yield from published.published_rows(source.path, columns.known)
        return
    labels = source.labels and Path(source.labels).expanduser().resolve()
    for file, split in (files.row_files(path) if path.is_dir() else {path: None}).items():
        if chosen not in (None, split or "train") or file.resolve() == labels:
            continue
        rows = files.all_rows(file, columns)
        if split and not chosen:
            rows = (replace(row, cells={**row.cells, "split": split}) for row in rows)
        first_rows = list(islice(rows, _ROWS_TO_DETECT_A_LOG))
        if _is_log(first_rows, source, needs_answer):
            log_reader.read(file, chain(first_rows, rows))
        else:
            yield from published.in_ordinary_layout(file, chain(first_rows, rows))


def _entries(
    rows: Iterable[Row], source: Source, name: str, needs_answer: bool, on_broken: OnBroken = refuse
) -> list[Entry]:
    """Reads the rows, and then their multiple-choice golds, whose form only all the rows together show."""
    read, kept = [], []
    for row in rows:
        with errors_at(row.place, on_broken):
            if row.error:
                raise row.error
            read.append(entry_of(row, source, name, needs_answer))
    forms = GoldForms((entry.pick for entry in read if entry.pick), source.answer_is)
    for entry in read:
        try:
            if entry.pick:
                entry.update(answer=forms.letter(entry.pick, entry.row.place))
        except BadCell as error:
            if needs_answer:
                on_broken(entry.row.place, error)
                continue
        kept.append(entry)
    return kept


def _list_labels(entries: Sequence[Entry], source: Source) -> None:
    """Fills in {labels} in the system prompt that the user gave, so that a classifier knows its choices."""
    if not source.system or _LABELS not in source.system:
        return
    labels = sorted({entry.problem.answer for entry in entries} - {""})
    if not 0 < len(labels) <= _MOST_LABELS:
        raise UserError(
            f"{_LABELS} in 'system' lists 1 to {_MOST_LABELS} answers, but {source.path} has {len(labels):,}."
        )
    filled = source.system.replace(_LABELS, ", ".join(labels))
    for entry in entries:
        if entry.problem.system == source.system:
            entry.update(system=filled)


def _in_workloads(entries: list[Entry], source: Source, needs_answer: bool) -> Iterator[Entry]:
    """Plain questions with no system prompt, tools or schema of their own belong to no workload."""
    as_read = [entry.problem for entry in entries]
    if any(
        p.workload or p.system != source.system or request_details(p) or source.workloads for p in as_read
    ):
        assign_workloads(entries, source.workloads)
    for entry, before in zip(entries, as_read, strict=True):
        problem = entry.problem
        if problem.task != before.task or problem.row is not before.row:
            # The user gave the workload a task or a database, and each task reads the gold in its own way.
            row = Row(problem.row, entry.row.place, entry.row.file)
            system = problem.system if _LABELS in (source.system or "") else source.system
            retasked = source.model_copy(update={"task": problem.task, "system": system})
            [entry] = _entries([row], retasked, problem.source, needs_answer)
            entry.update(workload=problem.workload)
        yield entry


def _lengthen_shared_ids(entries: Iterable[Entry]) -> None:
    """An id is made from the chat alone, so it is lengthened if only the tools or the schema differ."""
    first_details: dict[tuple[str, str], str] = {}
    for entry in entries:
        id, details = entry.problem.id, request_details(entry.problem)
        if first_details.setdefault((id, entry.asked), details) != details:
            entry.update(id=f"{id}-{text_hash(details)[:8]}")


def read_entries(
    source: Source, needs_answer: bool = True, skip_bad_rows: bool = False, name: str | None = None
) -> list[Entry]:
    """A broken row of a problem file is an error. In a log or a published set, it is left out."""
    name, is_local = name or source_name(source), bool(_local_path(source.path)[0])
    broken = []

    def on_broken(place: str, error: BadCell) -> None:
        if isinstance(error, AmbiguousGold):
            refuse(place, error)
        if is_local and not skip_bad_rows and not isinstance(error, NoGold):
            refuse(place, f"{error}. To go on past broken rows, set --skip_bad_rows true")
        broken.append(f"{place}: {error}.")

    log_reader, entries = LogReader(source, name), []
    for entry in _entries(_rows(source, needs_answer, log_reader), source, name, needs_answer, on_broken):
        with errors_at(entry.row.place, on_broken):
            if needs_answer and entry.problem.task == "answer":
                doubts.check_spreadsheet_damage(entry)
            entries.append(entry)
    logged = log_reader.entries()
    if not (entries or logged) or (len(broken) > len(entries) and not (is_local or skip_bad_rows)):
        raise UserError(broken[0] if broken else f"{source.path} holds no problems.")
    if broken:
        named = "\n  ".join(["", *broken]) if skip_bad_rows else f" The first: {broken[0]}"
        warn(f"{len(broken):,} rows of {source.path} cannot be used and are left out.{named}")
    if (source.labels or source.model) and not logged:
        raise UserError(f"{source.path} is not a request log, so it takes neither 'labels' nor 'model'.")
    if needs_answer:
        doubts.correct_numbers(entries, source)
    doubts.warn_of_doubts(entries, source, task_is_guessed=needs_answer and not source.task)
    _list_labels(entries, source)
    entries = list(_in_workloads(entries, source, needs_answer))
    _lengthen_shared_ids(entries)
    return entries + logged


def problems_of_rows(
    rows: Sequence[dict[str, Any]], source: Source, needs_answer: bool, on_broken: OnBroken = refuse
) -> list[Problem]:
    """Reads a Python caller's rows as a file's would be."""
    entries = _entries((Row(row, source.path) for row in rows), source, source.path, needs_answer, on_broken)
    return [entry.problem for entry in entries]


def read_problems(source: Source | str | Path) -> list[Problem]:
    """One source's problems in the order read. `split` is set only where rows give it.

    A problem file's repeats are included. A log's are merged, and a large log is sampled.
    """
    return [entry.problem for entry in read_entries(Source.model_validate(source))]
