"""Checks the log by deriving each step again with no model or tool, and closes what a dead gateway left open."""

import re
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from sys3.rollout.turns import observation
from sys3.serving.episode import Episode, Reading, Rules
from sys3.serving.ledger import Account, IllegalStep, require_equal
from sys3.serving.steps import (
    GRADER_VERSION,
    STEP,
    Act,
    Observe,
    Reflect,
    Step,
    StopReason,
    Think,
    ToolResult,
    ToolUse,
)
from sys3.serving.store import Store, StoredStep
from sys3.types import CallStatus, ToolCall

_MAY_FOLLOW: dict[str, tuple[str, ...]] = {
    "think": ("act", "reflect"),
    "act": ("tool_call", "tool_result", "observe"),
    "refused act": ("reflect",),
    "observe": ("reflect",),
    "reflect": ("act", "reflect"),
}


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise IllegalStep(fault)


def _fits(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        # With a registry of its own, the validator fetches no reference.
        return Draft202012Validator(schema, registry=Registry()).is_valid(arguments)
    except Unresolvable:
        return False
    except re.error:
        return True  # The schema has a pattern that only pydantic's engine reads.


def _check_guards(episode: Episode, act: Act, use: ToolUse) -> None:
    """Checks that a tool call ran if the rollout's guards allowed it, and was refused if they did not."""
    mode, earlier = episode.rules.modes[use.mode].each_step[use.step], episode.tool_uses
    tool = next((tool for tool in mode.tools if tool.name == use.tool), None)
    cost = tool.cost if tool else 0
    calls_left = mode.call_limit - sum(each.step == use.step and not each.refused for each in earlier)
    same_mode = {act.mode or use.mode, *(each.mode for each in earlier)} == {use.mode}
    in_order = use.spent >= episode.spent_by_last_tool and all(each.step <= use.step for each in earlier)
    is_refused_as_unread = use.refused == CallStatus.UNREAD_RESULT

    _require(mode.tools and same_mode, "its mode has no tools, or is not the reply's")
    _require(in_order, "it does not follow from the call before it")
    _require(use.unread == is_refused_as_unread, "it must be refused exactly when a result is unread")
    _require(earlier or not use.unread, "no earlier call has left a result unread")
    _require(use.fee == (0 if use.refused else cost), f"its fee is {use.fee}, not the tool's cost")
    if use.refused is None:
        _require(tool, "it runs a tool that its mode does not list")
        _require(calls_left > 0, "it runs past max_tool_calls")
        _require(use.spent + cost < act.tokens, "its fee passes what was reserved")
        schema = episode.rules.setup.tool_schemas[use.tool]
        _require(use.arguments is None or _fits(use.arguments, schema), "its arguments do not fit the schema")
    elif use.refused not in (CallStatus.UNKNOWN_TOOL, CallStatus.INVALID_ARGUMENT, CallStatus.UNREAD_RESULT):
        has_cause = use.refused == CallStatus.CALLS_SPENT and (calls_left <= 0 or cost)
        _require(has_cause, "it is refused with no cause")


def _check_text(episode: Episode, text: str) -> None:
    """Checks that the reply holds each logged tool call, followed by that call's logged result."""
    start = read_to = 0
    for index, use in enumerate(episode.tool_uses):
        start = start if use.unread else read_to
        holds_call = (use.written or "") in text[start : use.at] and use.unread == (use.at == read_to)
        _require(holds_call, f"its text does not hold tool call {index + 1} where the log has it")
        calls = [ToolCall("", status=use.refused)]
        if result := episode.tool_results.get(index):
            ran = ToolCall("", status=result.status, result=result.text or "")
            calls = [ran, replace(ran, status=CallStatus.TOO_LONG)]
        texts = [observation(call, episode.rules.modes[use.mode].each_step[use.step]) for call in calls]
        read = next((each for each in texts if text.startswith(each, use.at)), "")
        # With no room for the last result, the reply ends there, or goes on to a constrained answer.
        ends_there = use is episode.tool_uses[-1] and (len(text) == use.at or episode.ask.answer_tokens)
        _require(read or ends_there, f"the model did not read the stored result of tool call {index + 1}")
        read_to = use.at + len(read)


def _derive(episode: Episode, account: Account, step: Step) -> Step:
    """The step that the gateway takes here, given what `step` records of the outside world."""
    last, uses = episode.last, episode.tool_uses
    state = "refused act" if isinstance(last, Act) and last.refused else last.kind
    _require(step.kind in _MAY_FOLLOW[state], f"'{step.kind}' cannot follow '{state}'")
    tool_is_running = uses and not uses[-1].refused and len(uses) - 1 not in episode.tool_results
    match step:
        case ToolResult():
            has_run = tool_is_running and ToolCall("", status=step.status).ran
            _require(has_run, "it is no result of a tool that was running")
        case ToolUse() if isinstance(last, Act):
            _require(not tool_is_running, "it goes on before the tool's result is stored")
            _check_guards(episode, last, step)
        case Observe():
            _require(step.error or not tool_is_running, "it goes on before the tool's result is stored")
            if step.text is not None:
                _check_text(episode, step.text)
            return episode.observe(**step.model_dump(exclude={"kind", "released", "charged"}))
        case Reflect():
            halt = step.stop if step.stop in (StopReason.DISCONNECTED, StopReason.INTERRUPTED) else None
            _require(halt or not isinstance(last, Think | Reflect), "it reflects where an act was due")
            has_no_text = isinstance(last, Observe) and last.text is None
            reading = Reading(step.mode, step.vote) if has_no_text else episode.read()
            if episode.rules.setup.grader_version != GRADER_VERSION:
                reading = Reading(reading.mode, step.vote)
            return episode.reflect(halt, reading)
        case Act():
            if (act := episode.act(account)) is None:
                raise IllegalStep("it acts while other calls hold the budget")
            return act
    return step


@dataclass(slots=True)
class Replay:
    """The state of a replay, and at the end its result."""

    pruned: int
    """The number of the last step that was pruned."""
    accounts: dict[str, Account]
    steps: int = 0
    stops: Counter[str] = field(default_factory=Counter)
    fault: str | None = None
    """Describes the first step that is illegal or differs."""
    episodes: dict[tuple[str, str | None], Episode] = field(default_factory=dict)
    """The requests that are still open, by account and id."""
    _rules: dict[str, Rules] = field(default_factory=dict)

    def follow(self, store: Store, entry: StoredStep) -> None:
        step, key = STEP.validate_json(entry.step), (entry.account, entry.request)
        account = self.accounts.get(entry.account) or Account(entry.account)
        # Pruning keeps the steps of open requests, but has checked them and added them to the accounts.
        is_new = entry.number > self.pruned
        self.steps += is_new
        expected = self.pruned + self.steps
        _require(entry.number == expected or not is_new, f"step {expected} is missing before it")

        if isinstance(step, Think):
            _require(key not in self.episodes, "its request has already begun")
            if step.setup not in self._rules:
                self._rules[step.setup] = Rules(store.setup(step.setup), step.setup)
            rules = self._rules[step.setup]
            if is_new:
                require_equal(dict(step), dict(rules.think(account, step.ask, step.draw, step.prompt)))
            self.episodes[key] = Episode(rules, step)
        elif step.kind not in ("grant", "target"):
            _require(key in self.episodes, "it belongs to no open request")
            if is_new:
                require_equal(dict(step), dict(_derive(self.episodes[key], account, step)))
            self.episodes[key].record(step)
            if isinstance(step, Reflect) and step.stop:
                del self.episodes[key]
                self.stops[step.stop.value] += 1
        if is_new:
            self.accounts[entry.account] = entry.applied_to(account, step)


def replay(store: Store) -> Replay:
    with store.transaction(write=False):
        result = Replay(*store.baseline())
        for entry in store.entries():
            try:
                result.follow(store, entry)
            except (IllegalStep, ValidationError, LookupError) as error:
                reason = error if isinstance(error, IllegalStep) else "it is malformed"
                place = f"step {entry.number} ({entry.request or entry.account})"
                return replace(result, fault=f"{place}: {reason}")
        for name in sorted({account.name for account in store.accounts()} | result.accounts.keys()):
            stored, derived = store.account(name), result.accounts.get(name) or Account(name)
            if stored != derived:
                return replace(result, fault=f"the ledger holds {stored}, but the log gives {derived}")
    return result


def close_abandoned(store: Store, running: Container[str] = ()) -> int:
    """Ends every open request that is not `running`. A call in flight is charged its whole reservation."""
    with store.transaction():
        abandoned = {id: entries for id, entries in store.open_requests().items() if id not in running}
        for id, entries in abandoned.items():
            think, *rest = (entry.parsed() for entry in entries)
            assert isinstance(think, Think)
            episode = Episode(Rules(store.setup(think.setup), think.setup), think)
            for step in rest:
                episode.record(step)
            if isinstance(episode.last, Act) and not episode.last.refused:
                episode.record(episode.observe(None, None, None, StopReason.INTERRUPTED))
                store.append(entries[0].account, id, episode.last)
            store.append(entries[0].account, id, episode.reflect(StopReason.INTERRUPTED))
    return len(abandoned)
