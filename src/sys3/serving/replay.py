"""Re-derives a trace with no model, and closes the requests that a dead gateway left open."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from pydantic import ValidationError

from sys3.serving.episode import Episode, Reading, Rules
from sys3.serving.ledger import Account, IllegalStep, apply
from sys3.serving.steps import (
    STEP,
    Act,
    Grant,
    Observe,
    Reflect,
    Step,
    StopReason,
    Target,
    Think,
    ToolResult,
    ToolUse,
)
from sys3.serving.store import Store, StoredStep

_OUTSIDE_EVENTS = (StopReason.DISCONNECTED, StopReason.INTERRUPTED)


@dataclass(frozen=True, slots=True)
class Replay:
    steps: int
    stops: Counter[str]
    open_requests: int
    fault: str | None
    """The first illegal or differing step, described."""
    pruned: int = 0
    """The number of the last step that was pruned."""


def _rules(store: Store, id: str) -> Rules:
    setup = store.setup(id)
    if setup is None:
        raise IllegalStep(f"its setup {id} is not in the trace")
    rules = Rules(setup)
    rules.id = id  # a later release may add fields, which would change the hash
    return rules


def _derive(episode: Episode, account: Account, step: Step) -> Step:
    """The step that the gateway takes here, given what `step` records of the outside world."""
    episode.check_order(step)
    if isinstance(step, ToolUse | ToolResult):
        episode.tools.check(step)
        return step
    if isinstance(step, Observe):
        episode.tools.check(step)
        return episode.observe(
            step.text, step.tokens, step.finish_reason, step.error, step.ending, step.last_turn
        )
    if isinstance(step, Reflect):
        halt = step.stop if step.stop in _OUTSIDE_EVENTS else None
        if halt is None and isinstance(episode.last, Think | Reflect):
            raise IllegalStep("it reflects where an act was due")
        no_text = isinstance(episode.last, Observe) and episode.last.text is None
        return episode.reflect(Reading(step.mode, step.vote) if no_text else episode.read(), halt)
    act = episode.act(account)
    if act is None:
        raise IllegalStep("it acts while other calls hold the budget")
    return act


def _check_same(stored: dict[str, object], derived: dict[str, object]) -> None:
    for key, value in derived.items():
        if stored[key] != value:
            raise IllegalStep(f"it has {key} = {stored[key]}, but replay derives {value}")


def applied(account: Account, step: Step, entry: StoredStep) -> Account:
    """The account after `step`, which must be what `entry` says that it was."""
    after, ledgers = apply(account, step), ("budget", "reserved", "allowance")
    _check_same({k: getattr(entry, k) for k in ledgers}, {k: getattr(after, k) for k in ledgers})
    return after


class _Replayer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.rules: dict[str, Rules] = {}
        self.pruned, self.accounts = store.baseline()
        self.episodes: dict[tuple[str, str | None], Episode] = {}
        self.stops: Counter[str] = Counter()

    def _rules_of(self, think: Think) -> Rules:
        if think.setup not in self.rules:
            self.rules[think.setup] = _rules(self.store, think.setup)
        return self.rules[think.setup]

    def resume(self, entry: StoredStep) -> None:
        """Take up a request that was open where the trace was pruned. The accounts already hold this step."""
        step, key = STEP.validate_json(entry.step), (entry.account, entry.request)
        if isinstance(step, Think):
            self.episodes[key] = Episode(self._rules_of(step), step)
        else:
            self.episodes[key].check_order(step)
            self.episodes[key].record(step)

    def follow(self, entry: StoredStep) -> None:
        step = STEP.validate_json(entry.step)
        account = self.accounts.get(entry.account) or Account(entry.account)
        key = entry.account, entry.request
        if isinstance(step, Think):
            if key in self.episodes:
                raise IllegalStep("its request has already begun")
            rules = self._rules_of(step)
            _check_same(dict(step), dict(rules.think(account, step.ask, step.draw, step.prompt)))
            self.episodes[key] = Episode(rules, step)
        elif not isinstance(step, Grant | Target):
            if key not in self.episodes:
                raise IllegalStep("it belongs to no open request")
            _check_same(dict(step), dict(_derive(self.episodes[key], account, step)))
            self.episodes[key].record(step)
            if isinstance(step, Reflect) and step.stop:
                del self.episodes[key]
                self.stops[step.stop.value] += 1
        self.accounts[entry.account] = applied(account, step, entry)

    def ledger_fault(self) -> str | None:
        for name in sorted({account.name for account in self.store.accounts()} | self.accounts.keys()):
            stored, derived = self.store.account(name), self.accounts.get(name) or Account(name)
            if stored != derived:
                return f"the ledger holds {stored}, but the trace gives {derived}"
        return None


def replay(store: Store) -> Replay:
    with store.transaction(write=False):
        replayer, steps, fault = _Replayer(store), 0, None
        for entry in store.entries():
            try:
                if entry.number <= replayer.pruned:
                    replayer.resume(entry)
                    continue
                steps += 1
                if entry.number != replayer.pruned + steps:
                    raise IllegalStep(f"step {replayer.pruned + steps} is missing before it")
                replayer.follow(entry)
            except IllegalStep as error:
                fault = str(error)
            except (ValidationError, LookupError):
                fault = "it is malformed"
            if fault:
                fault = f"step {entry.number} ({entry.request or entry.account}): {fault}"
                break
        fault = fault or replayer.ledger_fault()
    return Replay(steps, replayer.stops, len(replayer.episodes), fault, replayer.pruned)


def close_abandoned(store: Store, alive: Container[str] = ()) -> int:
    """End every open request but the `alive`. A call in flight is charged its whole reservation."""
    with store.transaction():
        abandoned = {
            request: entries for request, entries in store.open_requests().items() if request not in alive
        }
        for request, entries in abandoned.items():
            think, *rest = (STEP.validate_json(entry.step) for entry in entries)
            assert isinstance(think, Think)
            episode = Episode(_rules(store, think.setup), think)
            for step in rest:
                episode.record(step)
            if isinstance(episode.last, Act) and not episode.last.refused:
                episode.record(episode.observe(None, None, None, StopReason.INTERRUPTED))
                store.append(entries[0].account, request, episode.last)
            store.append(entries[0].account, request, episode.reflect(episode.read(), StopReason.INTERRUPTED))
    return len(abandoned)
