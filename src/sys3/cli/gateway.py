"""The gateway's commands: serve, budget, replay, feedback and prune."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat

from sys3.config.engine import environment
from sys3.config.serving import DEFAULT_STATE_DIR, ServeSettings
from sys3.core.progress import warn
from sys3.core.settings import Settings
from sys3.errors import UserError, printable, suggest
from sys3.pipeline.loader import load_settings
from sys3.problems.files import print_rows
from sys3.serving.feedback import OpenTask, TrafficProblems
from sys3.serving.ledger import KEYS_VARIABLE, NAME_RULE, Account, Keys, is_name
from sys3.serving.replay import replay
from sys3.serving.steps import Grant, Target
from sys3.serving.store import DATABASE, Store, open_store, prune


def serve_command(argv: Sequence[str]) -> None:
    settings = load_settings(ServeSettings, argv, positional=("model",))
    from sys3.serving.launch import serve

    serve(settings)


class _StateSettings(Settings):
    state_dir: Path = DEFAULT_STATE_DIR
    """The gateway's folder."""


def _accounts(store: Store, name: str | None) -> list[Account]:
    """All accounts, or the one of that name."""
    accounts = {account.name: account for account in store.accounts()}
    if name is not None and name not in accounts:
        raise UserError(f"the ledger has no key of that name.{suggest(name, accounts)}")
    return [accounts[name]] if name else list(accounts.values())


class BudgetSettings(_StateSettings):
    """
    sys3 budget grant NAME TOKENS    add to a key's hard budget
    sys3 budget target NAME TOKENS   set its target of tokens per request; 0 restores the gateway's
    sys3 budget show [NAME]          print the balances, one JSON line per key

    A running gateway sees a change at once.
    """

    action: Literal["grant", "target", "show"]
    """grant, target or show."""
    name: str | None = None
    """A key's name in SYS3_API_KEYS, never the key itself."""
    tokens: float | None = Field(None, ge=0, le=1e15)
    """Completion tokens."""


def _print(account: Account) -> None:
    keys = "name", "budget", "granted", "spent", "reserved", "allowance"
    print(json.dumps({key: getattr(account, key) for key in keys} | {"target": account.own_target}))


def budget_command(argv: Sequence[str]) -> None:
    settings = load_settings(BudgetSettings, argv, positional=("action", "name", "tokens"))
    name, tokens = settings.name, settings.tokens
    if settings.action == "show":
        with open_store(settings.state_dir) as store:
            for account in _accounts(store, name):
                _print(account)
        return
    if name is None or tokens is None:
        raise UserError(f"usage: sys3 budget {settings.action} NAME TOKENS")
    keys = Keys(environment(KEYS_VARIABLE))
    if not is_name(name) or (keys.names and keys.name_of(name)):
        raise UserError(f"give the key's name, not the key: {NAME_RULE}.")
    if settings.action == "grant" and (tokens < 1 or tokens % 1):
        raise UserError("a grant is a whole number of tokens, 1 or more.")
    if keys.names and name not in keys.names:
        warn(f"{KEYS_VARIABLE} has no key named '{name}'.{suggest(name, keys.names)}")
    step = Grant(tokens=int(tokens)) if settings.action == "grant" else Target(tokens=tokens or None)
    with open_store(settings.state_dir, create=True, durable=True) as store, store.transaction():
        account = store.append(name, None, step)
    _print(account)


class ReplaySettings(_StateSettings):
    """Re-derive every decision and every balance from a gateway's log, with no model.

    Exits with status 1 and names the first illegal or differing step, if there is one.
    """

    show: str | None = None
    """Print steps as JSON lines instead: those of one completion id, or `all`."""


def _show_request(store: Store, request: str) -> None:
    found = False
    for entry in store.entries() if request == "all" else store.entries_of(request):
        found = True
        try:
            step = json.loads(entry.step)
        except ValueError:
            raise UserError(f"step {entry.number} of the log is damaged.") from None
        print_rows([{"format": 1, **entry._asdict(), "step": step}])
    if not found and request != "all":
        pruned = " It may have been pruned." if store.baseline().last_pruned_step else ""
        raise UserError(f"the log has no request '{request}'.{pruned} Give a completion id, or all.")


def replay_command(argv: Sequence[str]) -> None:
    settings = load_settings(ReplaySettings, argv, positional=("state_dir",))
    with open_store(settings.state_dir) as store:
        if settings.show is not None:
            _show_request(store, settings.show)
            return
        result = replay(store)
    if result.fault:
        print(printable(f"Fault: {result.fault}."))
        raise SystemExit(1)
    print(f"All {result.steps} steps replay, and the ledger agrees with them.")
    if result.pruned:
        print(f"They start from the balances after step {result.pruned}, where the log was pruned.")
    for reason, count in (*result.stops.most_common(), ("still open", len(result.episodes))):
        print(f"{count:>9} {reason}")


class FeedbackSettings(_StateSettings):
    """Print the requests that got feedback as JSON lines, which `sys3 run --data` reads."""

    all: bool = False
    """Add the answered requests that got no feedback."""
    task: OpenTask = "agreement"
    """The task of a problem with no gold answer. judge is given to every problem, with a gold as its reference."""
    name: str | None = None
    """Only the traffic of this key, by its name in SYS3_API_KEYS."""


def feedback_command(argv: Sequence[str]) -> None:
    settings = load_settings(FeedbackSettings, argv, positional=("state_dir",))
    with open_store(settings.state_dir) as store:
        _accounts(store, settings.name)
        problems = TrafficProblems(store, settings.name, settings.task)
        print_rows(problems.rows(settings.all))
    problems.report()


class PruneSettings(_StateSettings):
    """Drop a log's old steps and give their disk space back. The balances stay, and so does feedback.

    The gateway may be running.
    """

    keep_days: NonNegativeFloat
    """Keep the steps of so many days. 0 keeps only the requests that are being served."""
    drop_feedback: bool = False
    """Drop feedback of that age too. Save it first, with `sys3 feedback`."""


def prune_command(argv: Sequence[str]) -> None:
    settings = load_settings(PruneSettings, argv, positional=("state_dir",))
    pruned = prune(settings.state_dir, time.time() - settings.keep_days * 86_400, settings.drop_feedback)
    megabytes = (settings.state_dir / DATABASE).stat().st_size / 1e6
    print(f"Dropped {pruned.steps:,} steps. The ledger and the log now take {megabytes:,.1f} MB.")
    if pruned.feedback_dropped:
        print(f"Dropped {pruned.feedback_dropped:,} replies with feedback.")
    if pruned.feedback_kept:
        print(f"Kept {pruned.feedback_kept:,} replies with feedback, for sys3 feedback.")
