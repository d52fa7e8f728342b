"""The SQLite file that holds the accounts, the log of steps and the feedback; and how it is pruned.

A step commits together with its effect on an account.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from sys3.core.progress import note, warn
from sys3.core.storage import locked
from sys3.errors import UserError
from sys3.serving.ledger import Account, Forecast, IllegalStep, apply, require_equal
from sys3.serving.steps import STEP, Reflect, Setup, Step, Think

DATABASE = "gateway.sqlite"
FORMAT = 2

_FORMAT_1_TABLES = """
CREATE TABLE IF NOT EXISTS accounts (
    name TEXT PRIMARY KEY, granted INTEGER NOT NULL, spent INTEGER NOT NULL, reserved INTEGER NOT NULL,
    own_target REAL, allowance REAL NOT NULL, target REAL, rho REAL NOT NULL, forecast TEXT NOT NULL
) STRICT;
CREATE TABLE IF NOT EXISTS steps (
    number INTEGER PRIMARY KEY, time REAL NOT NULL, account TEXT NOT NULL, request TEXT, step TEXT NOT NULL,
    budget INTEGER, reserved INTEGER NOT NULL, allowance REAL NOT NULL
) STRICT;
CREATE TABLE IF NOT EXISTS setups (id TEXT PRIMARY KEY, setup TEXT NOT NULL) STRICT;
CREATE TABLE IF NOT EXISTS open_requests (request TEXT PRIMARY KEY, first_step INTEGER NOT NULL) STRICT;
"""
_FORMAT_2_TABLES = """
CREATE TABLE IF NOT EXISTS {db}.feedback (
    request TEXT PRIMARY KEY, time REAL NOT NULL, mode TEXT, price REAL NOT NULL, counted REAL,
    feedback TEXT NOT NULL
) STRICT;
CREATE TABLE IF NOT EXISTS {db}.baseline (number INTEGER PRIMARY KEY, accounts TEXT NOT NULL) STRICT;
CREATE TABLE IF NOT EXISTS {db}.probe (id INTEGER PRIMARY KEY, filler BLOB NOT NULL) STRICT;
"""
_TABLES = _FORMAT_1_TABLES + _FORMAT_2_TABLES.format(db="main") + f"PRAGMA user_version = {FORMAT};"
_INDEX = "CREATE INDEX IF NOT EXISTS steps_by_request ON steps (request);"
_INCREMENTAL_VACUUM = 2

_NEXT_NUMBER = (
    "1 + max(coalesce((SELECT max(number) FROM steps), 0), coalesce((SELECT max(number) FROM baseline), 0))"
)
_OF_REPLY = "(request = :id OR request > :id || '-' AND request < :id || '.')"
"""A reply with several choices is several requests: its id, a dash and the choice's index."""


class StoredStep(NamedTuple):
    """A step as JSON, with its account's balances after it."""

    number: int
    time: float
    account: str
    request: str | None
    step: str
    budget: int | None
    reserved: int
    allowance: float

    def parsed(self) -> Step:
        with _reading(f"step {self.number} of the log"):
            return STEP.validate_json(self.step)

    def applied_to(self, account: Account, step: Step) -> Account:
        """The account after this step. Raises IllegalStep unless it has the balances that were stored."""
        after = apply(account, step)
        derived = {"budget": after.budget, "reserved": after.reserved, "allowance": after.allowance}
        require_equal(self._asdict(), derived)
        return after


class Baseline(NamedTuple):
    """Where the log starts after pruning."""

    last_pruned_step: int
    accounts: dict[str, Account]


@dataclass(frozen=True, slots=True)
class Reply:
    """A request that has ended, and the reply that it got."""

    request: str
    account: str
    messages: list[Any] | None
    """None, like `text`, if it was not stored."""
    text: str | None
    mode: str | None
    price: float
    """The trained price."""
    is_whole: bool
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None
    repeat: int = 0
    """Its index among the choices of one prompt. The prompt is stored with the first of them."""


@dataclass(frozen=True, slots=True)
class Feedback:
    """The latest feedback on a reply. It holds a copy of the reply, so that it outlives the steps."""

    reply: Reply
    time: float
    score: float | None = None
    answer: str | None = None
    graded: float | None = None
    """The reply's score against `answer`."""

    @property
    def counted(self) -> float | None:
        """The score for /metrics: the client's own, or else the graded one."""
        return self.graded if self.score is None else self.score


_FEEDBACK = TypeAdapter(Feedback)
_ACCOUNTS = TypeAdapter(dict[str, Account])


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ValidationError:
        raise UserError(f"{what} is damaged. Restore the state folder from a copy.") from None


def _account(row: tuple[Any, ...]) -> Account:
    return Account(*row[:-1], forecast=Forecast.model_validate_json(row[-1]))  # type: ignore[misc]


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """Inside a transaction, no other process, such as `sys3 budget`, can change what has been read."""
        with self.db:
            self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield

    def put(self, table: str, *row: Any) -> None:
        self.db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    def account(self, name: str) -> Account:
        row = self.db.execute("SELECT * FROM accounts WHERE name = ?", (name,)).fetchone()
        return _account(row) if row else Account(name)

    def accounts(self) -> list[Account]:
        return [_account(row) for row in self.db.execute("SELECT * FROM accounts ORDER BY name")]

    def append(self, name: str, request: str | None, step: Step) -> Account:
        """Adds a step, inside a transaction, and returns the account after it."""
        assert self.db.in_transaction
        before = self.account(name)
        after = apply(before, step)
        if after is not before:
            *plain, forecast = vars(after).values()
            self.put("accounts", *plain, forecast.model_dump_json())
        balances = after.budget, after.reserved, after.allowance
        row = time.time(), name, request, step.model_dump_json(), *balances
        added = self.db.execute(f"INSERT INTO steps VALUES ({_NEXT_NUMBER}, ?, ?, ?, ?, ?, ?, ?)", row)
        if isinstance(step, Think):
            self.put("open_requests", request, added.lastrowid)
        elif isinstance(step, Reflect) and step.stop:
            if not step.tokens:
                # A request that cost nothing keeps no prompt, or a client could fill the disk for free.
                self.db.execute(
                    "UPDATE steps SET step = json_replace(step, '$.prompt', NULL)"
                    " WHERE number = (SELECT first_step FROM open_requests WHERE request = ?)",
                    (request,),
                )
            self.db.execute("DELETE FROM open_requests WHERE request = ?", (request,))
        return after

    def _steps(self, where: str, **values: Any) -> Iterator[StoredStep]:
        rows = self.db.execute(f"SELECT * FROM steps WHERE {where} ORDER BY number", values)
        return map(StoredStep._make, rows)

    def entries(self, after: int = 0) -> Iterator[StoredStep]:
        return self._steps("number > :after", after=after)

    def entries_of(self, id: str) -> list[StoredStep]:
        """The steps of one reply, over all its choices."""
        return list(self._steps(_OF_REPLY, id=id))

    def is_open(self, request: str | None) -> bool:
        return bool(self.db.execute("SELECT 1 FROM open_requests WHERE request = ?", (request,)).fetchone())

    def open_requests(self) -> dict[str, list[StoredStep]]:
        """The steps so far of every request that has not ended."""
        requests = defaultdict(list)
        is_recent = "number >= (SELECT min(first_step) FROM open_requests)"
        for entry in self._steps(f"{is_recent} AND request IN (SELECT request FROM open_requests)"):
            requests[str(entry.request)].append(entry)
        return requests

    def baseline(self) -> Baseline:
        row = self.db.execute("SELECT number, accounts FROM baseline").fetchone()
        with _reading("the record of the last pruning"):
            return Baseline(row[0], _ACCOUNTS.validate_json(row[1])) if row else Baseline(0, {})

    def add_setup(self, id: str, setup: Setup) -> None:
        self.put("setups", id, setup.model_dump_json())

    def setup(self, id: str) -> Setup:
        row = self.db.execute("SELECT setup FROM setups WHERE id = ?", (id,)).fetchone()
        if row is None:
            raise IllegalStep(f"its setup {id} is not in the log")
        return Setup.model_validate_json(row[0])

    def put_feedback(self, feedback: Feedback) -> None:
        reply, whole = feedback.reply, _FEEDBACK.dump_json(feedback).decode()
        self.db.execute("DELETE FROM feedback WHERE request = ?", (reply.request,))
        if feedback.score is not None or feedback.answer is not None:
            row = reply.request, feedback.time, reply.mode, reply.price, feedback.counted, whole
            self.put("feedback", *row)

    def feedback(self, id: str | None = None) -> Iterator[Feedback]:
        """The feedback on the reply `id`, or on all replies. The latest comes last."""
        where = "" if id is None else f"WHERE {_OF_REPLY}"
        rows = self.db.execute(f"SELECT feedback FROM feedback {where} ORDER BY rowid", {"id": id})
        with _reading("a stored feedback"):
            yield from (_FEEDBACK.validate_json(whole) for (whole,) in rows)

    def score_totals(self) -> list[tuple[str | None, float, int, float]]:
        """For each mode and price, the number of scores and their sum."""
        query = "SELECT mode, price, count(counted), total(counted) FROM feedback GROUP BY mode, price"
        return self.db.execute(query).fetchall()

    def probe(self) -> None:
        """A test write for /health. It is as large as a request's, because a smaller one may fit on a full disk."""
        self.db.execute("REPLACE INTO probe VALUES (1, randomblob(16384))")

    @property
    def is_up_to_date(self) -> bool:
        settings = self.db.execute("SELECT * FROM pragma_user_version, pragma_auto_vacuum").fetchone()
        return settings == (FORMAT, _INCREMENTAL_VACUUM)

    def add_tables(self) -> None:
        self.db.executescript(f"BEGIN IMMEDIATE; {_TABLES} COMMIT;")

    def upgrade(self) -> None:
        """Converts a file of the first release. Hold the gateway's lock, so that no older gateway writes to it."""
        if self.is_up_to_date:
            return
        note("Converting the log to the present format, which copies it once.")
        self.add_tables()
        try:
            self.db.executescript(f"{_INDEX} PRAGMA auto_vacuum = INCREMENTAL; VACUUM;")
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError as error:
            warn(f"the log could not be copied: {error}. Stop the gateway, and run sys3 prune to shrink it.")


@contextmanager
def open_store(
    state_dir: Path, create: bool = False, wait_seconds: float = 10, durable: bool = False
) -> Iterator[Store]:
    """Every commit survives a kill. A `durable` one waits for the disk, and survives a power cut too."""
    path = state_dir / DATABASE
    if path.is_file() and not path.stat().st_size:
        # SQLite would take it for a new ledger, in which nobody has spent anything.
        raise UserError(f"{path} is empty. Restore it from a copy, or delete it to begin a new ledger.")
    if create and not path.exists():
        state_dir.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # The log holds users' text.
    if not path.is_file():
        raise UserError(f"{state_dir} holds no ledger. Give the gateway's folder as --state_dir.")
    try:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=wait_seconds)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise UserError(f"{path} has format {version}, which is newer than {FORMAT}. Upgrade sys3.")
            if version == 0:
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")
                db.executescript(f"BEGIN IMMEDIATE; {_TABLES} {_INDEX} COMMIT;")
            elif version == 1:
                # Format 2's tables are made in memory, so that reading does not change the file.
                db.executescript("ATTACH ':memory:' AS later;" + _FORMAT_2_TABLES.format(db="later"))
            db.execute(f"PRAGMA journal_size_limit = {8 << 20}")
            db.execute("PRAGMA secure_delete = FAST")  # Pruned text would otherwise stay in half-empty pages.
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            yield Store(db)
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path}: {error}") from None


BATCH_CHARACTERS, BATCH_PAGES, BATCH_FEEDBACK = 300_000, 200, 100
PAUSE_SECONDS = 0.01
"""SQLite has no queue of writers, so a waiting gateway gets in only if it wakes between two transactions."""


class Pruned(NamedTuple):
    steps: int
    feedback_dropped: int
    feedback_kept: int


def prune(state_dir: Path, before: float, drop_feedback: bool = False) -> Pruned:
    """Drops what was written before the time `before`.

    It works in short transactions, each of which leaves a log that replays. A gateway can therefore go on
    writing, and a kill loses nothing.
    """
    with open_store(state_dir) as store, locked(state_dir, "prune"), ExitStack() as held:
        if not store.is_up_to_date:
            try:
                held.enter_context(locked(state_dir, "gateway"))
            except UserError:
                raise UserError(f"{state_dir} is in an older format. Stop its gateway to prune it.") from None
            store.add_tables()
        steps, feedback = _drop_steps(store, before), 0
        query = "DELETE FROM feedback WHERE rowid IN (SELECT rowid FROM feedback WHERE time < ? LIMIT ?)"
        while drop_feedback and (dropped := store.db.execute(query, (before, BATCH_FEEDBACK)).rowcount):
            feedback += dropped
            _shrink(store)
        store.upgrade()  # Last, so that it copies only what is kept.
        _shrink(store)
        # Emptying the write-ahead log holds writers up while it waits for readers, so it soon gives up.
        store.db.executescript(
            "PRAGMA wal_checkpoint(PASSIVE); PRAGMA busy_timeout = 50; PRAGMA wal_checkpoint(TRUNCATE);"
        )
        return Pruned(steps, feedback, store.db.execute("SELECT count(*) FROM feedback").fetchone()[0])


def _shrink(store: Store) -> None:
    """Gives unused pages back to the disk, a few at a time."""
    time.sleep(PAUSE_SECONDS)
    while store.is_up_to_date and store.db.execute("PRAGMA freelist_count").fetchone()[0]:
        store.db.executescript(f"PRAGMA incremental_vacuum({BATCH_PAGES})")
        time.sleep(PAUSE_SECONDS)


def _batch(store: Store, after: int, before: float) -> list[StoredStep]:
    batch, size = [], 0
    for entry in store.entries(after):
        if entry.time >= before or size > BATCH_CHARACTERS:
            break
        batch.append(entry)
        size += len(entry.step)
    return batch


def _drop_steps(store: Store, before: float) -> int:
    """Adds old steps to the stored baseline of the accounts. A request is deleted once its last step is old."""
    (last, accounts), dropped = store.baseline(), 0
    unfinished: defaultdict[str | None, list[int]] = defaultdict(list)
    for entry in takewhile(lambda entry: entry.number <= last, store.entries()):
        unfinished[entry.request].append(entry.number)
    while batch := _batch(store, last, before):
        finished = []
        for entry in batch:
            step, account = entry.parsed(), accounts.get(entry.account) or Account(entry.account)
            try:
                if entry.number != last + 1:
                    raise IllegalStep(f"step {last + 1} is missing before it")
                last, accounts[entry.account] = entry.number, entry.applied_to(account, step)
            except IllegalStep as error:
                raise UserError(
                    f"step {entry.number}: {error}. Pruning would hide that, so it stops."
                ) from None
            unfinished[entry.request].append(entry.number)
            if entry.request is None or (isinstance(step, Reflect) and step.stop):
                finished += unfinished.pop(entry.request)
        with store.transaction():
            store.db.executemany("DELETE FROM steps WHERE number = ?", zip(finished))
            store.db.execute("DELETE FROM baseline")
            store.put("baseline", last, _ACCOUNTS.dump_json(accounts).decode())
        dropped += len(finished)
        _shrink(store)
    if (oldest := next(store.entries(last), None)) and oldest.time > time.time() + 3600:
        warn(
            f"step {oldest.number} is dated {time.ctime(oldest.time)}, so pruning stops there. Check the clock."
        )
    return dropped
