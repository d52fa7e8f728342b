"""Reads one row of a problem file as a problem."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from glob import escape
from pathlib import Path, PureWindowsPath
from string import ascii_uppercase
from typing import Any

from sys3.config.data import Source
from sys3.core.instructions import TASKS
from sys3.grading import language_of
from sys3.grading.base import unpacked
from sys3.grading.code import question_with_call
from sys3.grading.sql import query_in, schema_of
from sys3.problems import choices, fields
from sys3.problems.fields import LAST_TURN, Gold
from sys3.problems.rows import BadCell, Row, as_split, as_text, whole_text
from sys3.types import Message, Problem, Split

_DATABASE_COLUMNS = ("database", "db_id", "db")
_JSON_OBJECT = re.compile(r'\s*(?:```(?:json)?\s*)?(?:\[\s*)?\{\s*"')
_SECRET_COLUMN = re.compile(r"(?i)headers?$|api.?key|authorization|cookie|secret|password|access.?token")


@dataclass(slots=True)
class Entry:
    """A problem on its way from a row to a split, with what the steps in between need to know."""

    problem: Problem
    row: Row
    asked: str
    """The earlier turns and the question as one text, which is the same for any order of the options."""
    group: str = ""
    """Rows of one group stay in one split."""
    gold: Gold = field(default_factory=Gold)
    pick: choices.Pick | None = None
    """A multiple-choice gold. Only the whole file shows whether it is a letter, an index or a text."""
    source_index: int = 0
    may_join: frozenset[Split] = frozenset()
    """The held-out splits that the problem's hash may send it to."""

    def update(self, **changes: Any) -> None:
        """Changes these fields of the problem."""
        self.problem = replace(self.problem, **changes)


def text_hash(text: str) -> str:
    return hashlib.sha256(unicodedata.normalize("NFC", text).encode()).hexdigest()[:16]


def whole_chat(history: Sequence[Message], question: str) -> str:
    """The earlier turns and the question as one text. Without earlier turns, just the question."""
    return "".join(f"{turn['role']}: {turn['content']}\n" for turn in history) + question


def request_details(problem: Problem) -> str:
    """All that tells two requests with the same chat apart, as one text. Empty if there is nothing."""
    names = ("tool_turns", "tools", "response_format", "sampling", "template_kwargs")
    details = [getattr(problem, name) for name in names]
    return json.dumps(details, sort_keys=True, default=str) if any(details) else ""


def task_in(row: Row) -> str | None:
    """The task that a row names. In many files, the `task` column names a subject instead."""
    name = str(row.find("task").get("task")).strip().lower()
    return name if name in TASKS else None


def _task_of_shape(row: Row, source: Source, chat: Problem) -> str:
    """The task of a row that names none and has no options."""
    if row.find("instruction_id_list"):
        return "instructions"
    gold = fields.find_gold(row, source.answer, "json", chat.answer)
    text = fields.without_thinking(gold.text)
    is_data_or_empty = not text or unpacked(text) is not text
    if "<tool_call>" in text or (chat.tools and is_data_or_empty):
        return "tool_call"
    if source.database or row.find(*_DATABASE_COLUMNS):
        for cell in map(unpacked, (text, *row.find("queries", "sql", "query").values())):
            if any(query_in(str(each)) for each in (cell if isinstance(cell, list) else [cell])):
                return "sql"
    # A cell that holds an object is as often a record about the answer, such as TriviaQA's list of aliases.
    is_written_json = isinstance(gold.cell, str) or "json" in f"{chat.system} {chat.question}".lower()
    if (_JSON_OBJECT.match(text) and is_written_json) or (chat.response_format and is_data_or_empty):
        return "json"
    # A chat with tools may end in prose, which only a judge can compare.
    return "judge" if chat.tools and gold.column == LAST_TURN and len(text.split()) > 6 else "answer"


@lru_cache(maxsize=1024)
def _database_path(name: str, data_file: str) -> str:
    """A path from the data file's folder or the working one, or a bare name as Spider and BIRD give it."""
    folder, given = Path(data_file).parent, Path(name).expanduser()
    candidates = [folder / given, given]
    for depth in ("", "*/", "*/*/") if data_file and given.name == name else ():
        nearby = sorted(folder.glob(f"{depth}{escape(name)}.*"))
        candidates += [path for path in nearby if path.suffix in (".sqlite", ".sqlite3", ".db", ".sql")]
    if not (found := next(filter(Path.is_file, candidates), None)):
        raise BadCell(f"the database {name!r} is neither beside the data nor in the working folder")
    return str(found.resolve())


def with_database(problem: Problem, default: str | None, file: str) -> Problem:
    """With the full path of its database in `row`."""
    name = Row(problem.row).text(*_DATABASE_COLUMNS) or default
    return replace(problem, row={**problem.row, "database": _database_path(name, file)}) if name else problem


def _with_tables(problem: Problem, row: Row) -> Problem:
    """Shows the model the row's hint and the database's tables, unless the prompt describes them already."""
    question = "\n".join(filter(None, [problem.question, row.text("instructions", "evidence")]))
    system, database = problem.system, problem.row.get("database")
    if database and not system and "create table" not in question.lower():
        system = f"The SQLite database {Path(database).stem} has these tables:\n\n{schema_of(database)}"
    return replace(problem, question=question, system=system)


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_secrets(item) for key, item in value.items() if not _SECRET_COLUMN.search(str(key))}


def _read_answer(entry: Entry, named: str | None, reply: str, needs_answer: bool) -> str:
    """Sets `entry.gold`, and returns the answer as the problem's task reads it."""
    row, task = entry.row, entry.problem.task
    if task == "answer" and not needs_answer:
        # To a custom grader, a `label` or a list of one item may mean anything.
        gold = fields.first_gold(row, [named] if named else fields.PLAIN_GOLD_COLUMNS, "" if named else reply)
    else:
        gold = fields.find_gold(row, named, task, reply)
    if needs_answer and not named and task not in ("agreement", "code"):
        fields.check_gold(row, gold, task, reply)
    entry.gold = gold
    row.take(gold.column)
    is_short = task in ("answer", "choice")
    text = whole_text(gold.cell, gold.column) if is_short else gold.text
    text = fields.gold_answer(text, entry.problem.lang) if task == "answer" else fields.without_thinking(text)
    if is_short and not text:
        raise fields.missing(row, "answer", [named] if named else fields.ANSWER_COLUMNS)
    is_prose = gold.column == LAST_TURN and text and "<tool_call>" not in text and unpacked(text) is text
    return "[]" if task == "tool_call" and is_prose else text


def _add_options(entry: Entry, options: choices.Options, own_id: str | None) -> None:
    """Appends the lettered options to the question. If the row lists only wrong ones, the gold is shuffled in."""
    problem, gold = entry.problem, entry.problem.answer
    if options.are_wrong and (not gold or gold in options.texts):
        raise BadCell("the right answer is empty, or is also given as a wrong one")
    texts = [gold, *options.texts] if options.are_wrong else options.texts
    question = choices.lettered(options.stem, texts)
    unordered = whole_chat(problem.history, choices.lettered(options.stem, sorted(texts)))
    # Options that the question already held do not move it to another split.
    if question != problem.question:
        entry.asked = unordered
    if options.are_wrong:
        id = own_id or text_hash(unordered)
        texts = sorted(texts, key=lambda text: text_hash(f"{id} {text}"))
        letter = ascii_uppercase[texts.index(gold)]
        entry.update(id=id, question=choices.lettered(options.stem, texts), answer=letter)
    else:
        entry.update(id=own_id or text_hash(whole_chat(problem.history, question)), question=question)
        entry.pick = choices.read_pick(gold, options) if gold else None
        if entry.pick and not entry.pick.letters:
            with suppress(BadCell):
                entry.pick = choices.read_pick(fields.gold_answer(gold, problem.lang) or gold, options)
    fields.check_length(entry.problem)


def entry_of(row: Row, source: Source, name: str, needs_answer: bool) -> Entry:
    """Reads a row of the source called `name`. `needs_answer` is false for a custom grader, which needs no gold."""
    chat = fields.read_question(row, source.question)
    task, options = source.task or ("choice" if source.options else task_in(row)), None
    if task in (None, "choice"):
        gold = ""
        with suppress(BadCell):
            gold = as_text(fields.find_gold(row, source.answer, "choice", chat.answer).cell, "") or ""
        options = choices.choice_options(row, source, chat.question, gold, is_named=task == "choice")
    own_id, asked = row.text("id", "unique_id", named=source.id), whole_chat(chat.history, chat.question)
    own_source = row.cells.get("data_source")  # verl's files mix several sets.
    problem = replace(
        chat,
        id=own_id or text_hash(asked),
        split=as_split(row.cells.get("split")),
        lang=language_of(row.text("lang", "language") or source.lang, chat.question),
        system=chat.system or row.text("system", "system_prompt") or source.system,
        # A chat may have been cut from a log, with the request's keys and headers still beside it.
        row=_without_secrets(row.cells) if "messages" in row.cells else row.cells,
        source=source.name or (isinstance(own_source, str) and PureWindowsPath(own_source).name) or name,
        tools=fields.as_tools(row.take("tools", "functions")),
        response_format=fields.as_response_format(row.take("response_format")),
        workload=row.text("workload") or "",
    )
    if options:
        task = "choice"
    elif not task:
        task = _task_of_shape(row, source, problem) if needs_answer else "answer"
    entry = Entry(replace(problem, task=task, answer=""), row, asked)
    try:
        entry.update(answer=_read_answer(entry, source.answer, chat.answer, needs_answer))
    except BadCell:
        if needs_answer:
            raise
    group = row.use(source.group) if source.group else row.take("source_seed")
    entry.group = repr(group) if isinstance(group, dict | list) else whole_text(group, "group")
    # The id and the split come from the question as the file has it, before anything is added to it.
    if task == "code":
        entry.update(question=question_with_call(entry.problem))
    elif task == "sql":
        entry.problem = _with_tables(with_database(entry.problem, source.database, row.file), row)
    elif options:
        _add_options(entry, options, own_id)
    return entry
