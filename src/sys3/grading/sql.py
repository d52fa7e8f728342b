"""The task `sql`: the reply's query must return the reference's rows from a read-only SQLite database."""

import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sys3.core.storage import sampled_digest
from sys3.errors import UserError
from sys3.grading.base import TaskScorer, cell_of, code_blocks, named, unpacked
from sys3.types import Problem

GOLD_SECONDS = 30.0
REPLY_SECONDS = 1.0
"""CPU time that a reply's query gets, beyond ten times what the reference took."""
MOST_ROWS = 1_000_000
MOST_BYTES_IN_A_VALUE = 1_000_000

_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|[\w.]+|[<>=!|]+|\S""", re.DOTALL
)
_QUERY_START = re.compile(r"\s*(?:select|with)\b", re.IGNORECASE)
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}

Row = tuple[Any, ...]


class Result(NamedTuple):
    rows: list[Row]
    width: int
    columns_read: set[tuple[str | None, str | None]]
    seconds: float


def _tokens(query: str) -> list[str]:
    """Without comments and closing semicolons, and in lower case outside quotes."""
    found = (token for token in _TOKEN.findall(query) if not token.startswith(("--", "/*")))
    tokens = [token if token[0] in "'\"`" else token.lower() for token in found]
    while tokens[-1:] == [";"]:
        tokens.pop()
    return tokens


def _literals(query: str) -> set[str]:
    return {token for token in _tokens(query) if token[0] == "'" or token[0].isdigit()}


def query_in(text: str) -> str | None:
    """The reply's last block, or the reply itself, if that is a query."""
    blocks = [block.strip() for block in code_blocks(text, "sql", "sqlite")]
    return next((block for block in reversed(blocks) if _QUERY_START.match(" ".join(_tokens(block)))), None)


@lru_cache(maxsize=16)
def _built_from_script(path: Path, modified: int) -> bytes:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # So that the script can write no file.
        connection.executescript(path.read_text(encoding="utf-8-sig"))
        return connection.serialize()


def _connect(path: Path) -> sqlite3.Connection:
    if path.suffix.lower() != ".sql":
        return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    image = _built_from_script(path, path.stat().st_mtime_ns)
    connection = sqlite3.connect(":memory:")
    connection.deserialize(image)
    return connection


@lru_cache(maxsize=256)
def schema_of(database: str) -> str:
    """The statements that create its tables and views, for a prompt."""
    try:
        with closing(_connect(Path(database))) as connection:
            listed = (
                "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
            )
            return "\n".join(f"{statement};" for (statement,) in connection.execute(listed))
    except (sqlite3.Error, OSError, ValueError) as error:
        raise UserError(f"cannot open the database {database}: {error}.") from None


def _rounded(value: Any) -> Any:
    """Sums of floats differ in their last digits with the order of the terms."""
    return float(f"{value:.10g}") if isinstance(value, float) and not value.is_integer() else value


def _run(database: Path, query: str, seconds: float, most_rows: int) -> Result:
    """Raises sqlite3.Error for a query that writes, fails, or passes a limit."""
    columns_read = set()

    def authorize(action: int, table: str | None, column: str | None, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            columns_read.add((table, column))
        return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY

    with closing(_connect(database)) as connection:
        start = time.thread_time()
        connection.text_factory = bytes
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_BYTES_IN_A_VALUE)
        connection.set_authorizer(authorize)
        connection.set_progress_handler(lambda: time.thread_time() - start > seconds, 1000)
        cursor = connection.execute(query.encode(errors="replace").decode())
        rows = [tuple(map(_rounded, row)) for row in cursor.fetchmany(most_rows + 1)]
        if len(rows) > most_rows or not cursor.description:
            raise sqlite3.DataError(f"it is not a query, or returns over {most_rows:,} rows")
        return Result(rows, len(cursor.description), columns_read, time.thread_time() - start)


def _ordered_runs(database: Path, query: str, result: Result) -> Iterator[slice]:
    """Splits the result into runs of rows that the query leaves in no particular order.

    Ties are found by breaking them both ways: a run ends where both orders have given the same rows.
    """
    tokens, depth, outer = _tokens(query), 0, {}
    for place, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if depth == 0:
            outer[token] = place
    start = 0
    if "order" in outer:
        limit, orders = outer.get("limit", len(tokens)), []
        for way in ("asc", "desc"):
            ties = [f", {column + 1} {way}" for column in range(result.width)]
            tie_broken = " ".join([*tokens[:limit], *ties, *tokens[limit:]])
            try:
                orders.append(_run(database, tie_broken, GOLD_SECONDS, MOST_ROWS).rows)
            except sqlite3.Error:
                orders.append(result.rows)
        balance = 0  # It is zero whenever the two orders have given the same rows so far.
        for end, (rising, falling) in enumerate(zip(*orders, strict=False), start=1):
            if (balance := balance + hash(rising) - hash(falling)) == 0:
                yield slice(start, end)
                start = end
    yield slice(start, None)


def _same_rows(rows: list[Row], wanted: list[Row], runs: Sequence[slice]) -> bool:
    """Columns may come in any order, so each wanted column is paired with one that holds the same values."""
    columns, aligned = list(zip(*rows, strict=True)), []
    for target in zip(*wanted, strict=True):
        alike = [column for column in columns if Counter(column) == Counter(target)]
        if not alike:
            return False
        aligned.append(target if target in alike else alike[0])
        columns.remove(aligned[-1])
    rows = list(zip(*aligned, strict=True))
    return all(Counter(rows[run]) == Counter(wanted[run]) for run in runs)


def _same_result(database: Path, query: str, reference: str) -> bool:
    wanted = _run(database, reference, GOLD_SECONDS, MOST_ROWS)
    found = _run(database, query, REPLY_SECONDS + 10 * wanted.seconds, len(wanted.rows))
    if (len(found.rows), found.width) != (len(wanted.rows), wanted.width):
        return False
    if wanted.columns_read and not found.columns_read:
        return False  # It only states values, as SELECT 5 does.
    # Countless wrong queries return nothing, so an empty result also needs the reference's tables and literals.
    is_empty = len(wanted.rows) <= 1 and not any(value for row in wanted.rows for value in row)
    if is_empty and not (
        {table for table, _ in wanted.columns_read} <= {table for table, _ in found.columns_read}
        and _literals(reference) - {"1"} <= _literals(query)
    ):
        return False
    return _same_rows(found.rows, wanted.rows, list(_ordered_runs(database, reference, wanted)))


def _database(problem: Problem) -> Path | None:
    cell = cell_of(problem, "database")
    return Path(str(cell)).expanduser() if cell else None


def _queries(reference: str) -> list[str]:
    """A gold may list several queries, of which any is right."""
    listed = unpacked(reference)
    return [
        query_in(str(each)) or str(each) for each in (listed if isinstance(listed, list) else [reference])
    ]


def gold_sql_reply(reference: str) -> str:
    """A reply that gives the gold's first query, in the block that chat models use."""
    return f"```sql\n{_queries(reference)[0].strip()}\n```"


class SqlScorer(TaskScorer):
    def answer_in(self, problem: Problem, text: str) -> str | None:
        return query_in(text)

    def same(self, problem: Problem, answer: str, reference: str) -> bool:
        """With no database to run them on, two queries are equal only if they have the same words."""
        database = _database(problem)
        for query in _queries(reference):
            with suppress(sqlite3.Error):
                if _tokens(answer) == _tokens(query) or (database and _same_result(database, answer, query)):
                    return True
        return False

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if not (database := _database(problem)):
                if problem.answer:
                    raise UserError(f"{named(problem)} needs a 'database': a SQLite file, or a .sql script.")
                continue
            if not database.is_file():
                raise UserError(f"{named(problem)}: its database {database} is not a file.")
            for query in _queries(problem.answer or "SELECT count(*) FROM sqlite_master"):
                try:
                    _run(database, query, GOLD_SECONDS, MOST_ROWS)
                except (sqlite3.Error, OSError, ValueError) as error:
                    raise UserError(
                        f"{named(problem)}: {query[:60]!r} fails on {database}: {error}."
                    ) from None

    def verdict_inputs(self, problem: Problem) -> list[Any]:
        database = _database(problem)
        return [problem.answer, database and sampled_digest(database)]
