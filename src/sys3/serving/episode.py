"""The decisions of one request. Each method derives a step, and `record` moves on once that step is stored."""

from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sys3.core.modes import Sampling
from sys3.core.reply_formats import mode_token_count
from sys3.core.storage import fingerprint
from sys3.grading import answers_agree, extract_answer
from sys3.rollout.machine import Rollout
from sys3.rollout.stopping import StopRule, under_rule
from sys3.rollout.turns import fee_of, is_handover
from sys3.serving.estimates import Appraisal, Lookahead
from sys3.serving.ledger import Account, IllegalStep, price_for
from sys3.serving.steps import Act, Ask, Observe, Reflect, Setup, Step, StopReason, Think, ToolResult, ToolUse
from sys3.types import Ending, FinishReason, Problem, ToolCall, Trajectory
from sys3.utility import utility


class Rules:
    """A gateway's setup, with the values that are derived from it once."""

    def __init__(self, setup: Setup, id: str | None = None) -> None:
        """Give `id` for a stored setup: fields added since it was stored would change its hash."""
        self.setup, self.id = setup, id or fingerprint(setup.model_dump(mode="json"))
        self.manifest = setup.manifest
        self.modes = {mode.name: mode for mode in setup.manifest.modes}
        self.sampling = setup.manifest.model_dump(include=set(Sampling.model_fields))
        self.mode_tokens = 0 if setup.route else mode_token_count(setup.manifest.modes)

    @cached_property
    def lookahead(self) -> Lookahead:
        if self.setup.estimates is None:
            raise IllegalStep("it uses think_or_answer with a model that has no estimates")
        return Lookahead(self.setup.estimates, self.manifest)

    def think(self, account: Account, ask: Ask, draw: float, prompt: dict[str, Any] | None) -> Think:
        """The first step of a request, which sets its price."""
        setup, manifest = self.setup, self.manifest
        target = account.own_target or setup.target_tokens
        if ask.price is not None:
            price = ask.price
        elif target is None:
            price = manifest.headline_price
        else:
            price = price_for(account.steering_to(target, setup.rho), manifest.prices, draw)
        return Think(
            setup=self.id,
            model_version=setup.model_version,
            ask=ask,
            target=target,
            rho=setup.rho,
            draw=draw,
            price=price,
            trained_price=manifest.prices[bisect_left(manifest.price_boundaries, price)],
            prompt=prompt,
        )

    def first_mode(self, think: Think) -> tuple[str | None, StopRule | None]:
        """The mode of the first call, or None if the model chooses; and the stop rule that it runs under."""
        route, ask = self.setup.route, think.ask
        if route is None or (ask.mode is None and ask.predictions is None):
            return ask.mode, None
        if route.rules:
            rule = route.rules[self.manifest.prices.index(think.trained_price)]
            return (rule.mode, rule) if ask.mode in (None, rule.mode) else (ask.mode, None)
        utilities = {
            mode: utility(*expected, think.price) for mode, expected in (ask.predictions or {}).items()
        }
        best = ask.mode or max(utilities, key=utilities.__getitem__)
        return (route.budgets[best].mode, route.budgets[best]) if best in route.budgets else (best, None)


class Reading(NamedTuple):
    """What decisions use from a reply's text: its mode, and its vote. Equal answers have the same vote."""

    mode: str | None = None
    vote: int | None = None


@dataclass(slots=True, eq=False)
class Call:
    """One finished call of the model."""

    act: Act
    observe: Observe
    spent_before: int
    reading: Reading


class Episode:
    """The state of one request, which follows from its steps alone."""

    def __init__(self, rules: Rules, think: Think) -> None:
        self.rules, self.ask, self.price = rules, think.ask, think.price
        self._trained_price = think.trained_price
        self._next_mode, self.stop_rule = rules.first_mode(think)
        self._refused: dict[str | None, StopReason] = {}
        self.calls: list[Call] = []
        self.last: Step = think
        """The latest step, not counting a tool's call or result."""
        self.tool_uses: list[ToolUse] = []
        self.tool_results: dict[int, ToolResult] = {}
        """The latest act's tool results, each under the index of its call in `tool_uses`."""

    @property
    def tokens(self) -> int:
        return sum(call.observe.charged for call in self.calls)

    @property
    def spent_by_last_tool(self) -> int:
        """What the latest act had cost by its last tool call, with that call's fee."""
        return self.tool_uses[-1].spent + self.tool_uses[-1].fee if self.tool_uses else 0

    def record(self, step: Step) -> None:
        match step:
            case ToolUse():
                self.tool_uses.append(step)
            case ToolResult():
                self.tool_results[len(self.tool_uses) - 1] = step
            case Act(refused=None):
                self.tool_uses, self.tool_results = [], {}
            case Act() if step.refused:
                self._refused[step.mode] = step.refused
            case Observe() if isinstance(self.last, Act):
                self.calls.append(Call(self.last, step, self.tokens, Reading()))
            case Reflect():
                self._next_mode = step.next_mode
                if isinstance(self.last, Observe):
                    self.calls[-1].reading = Reading(step.mode, step.vote)
        if not isinstance(step, ToolUse | ToolResult):
            self.last = step

    def _full_cost(self, mode: str | None) -> int:
        """The most that a call can cost in `mode`, or with None in any mode. The rollout owns the caps."""
        if self.ask.other_model:
            return self.ask.answer_tokens
        modes = [self.rules.modes[mode]] if mode else self.rules.manifest.modes
        rollout = Rollout([], {}, modes, Trajectory(), mode_tokens=self.rules.mode_tokens)
        if self.stop_rule:
            rollout = under_rule(rollout, self.stop_rule, Problem("", "", ""))
        return rollout.longest + self.ask.answer_tokens

    def _least_cost(self, mode: str | None) -> int:
        """The least balance on which a call is made.

        A first call takes whatever is left, since most replies are far below the cap. A later call must have
        room to end in an answer. With a budget, that is the cap less all but one token of reasoning.
        """
        if not self.calls:
            return 1 + (self.rules.mode_tokens if mode else 0)
        budget = self.rules.modes[mode].budget if mode else None
        return self._full_cost(mode) - (budget or 1) + 1

    def act(self, account: Account) -> Act | None:
        """The next call, or its refusal. None if the call must wait until other calls release their reservations."""
        mode = self._next_mode
        tokens = full_cost = self._full_cost(mode)
        limits = {
            StopReason.BUDGET: account.budget,
            StopReason.MAX_TOKENS: self.ask.max_tokens and self.ask.max_tokens - self.tokens,
        }
        for reason, left in limits.items():
            if left is not None and left < self._least_cost(mode):
                return Act(mode=mode, tokens=full_cost, refused=reason)
            tokens = tokens if left is None else min(tokens, left)
        return Act(mode=mode, tokens=tokens) if account.can_reserve(tokens) else None

    def tool_use(self, call: ToolCall, so_far: Trajectory) -> ToolUse:
        assert so_far.mode
        step = sum(map(is_handover, so_far.segments))
        return ToolUse(
            mode=so_far.mode,
            step=step,
            tool=call.tool,
            written=call.written,
            arguments=dict(call.arguments),
            refused=call.status,
            fee=fee_of(call, self.rules.modes[so_far.mode].each_step[step]),
            spent=so_far.tokens,
            at=len(Trajectory(so_far.after_prompt).text),
            unread=so_far.segments[-1].call is not None,
        )

    def observe(
        self,
        text: str | None,
        tokens: int | None,
        finish_reason: FinishReason | None,
        error: StopReason | None,
        ending: Ending | None = None,
        last_turn: int = 0,
    ) -> Observe:
        assert isinstance(self.last, Act)
        reserved = self.last.tokens
        return Observe(
            text=text,
            tokens=tokens,
            finish_reason=finish_reason,
            error=error,
            released=reserved,
            # With no count, the model may have used all that it was allowed.
            charged=reserved if tokens is None else min(max(tokens, self.spent_by_last_tool), reserved),
            ending=ending,
            last_turn=last_turn,
        )

    def _mode_and_text(self, call: Call) -> tuple[str | None, str]:
        """A reply's mode, and the text of its last turn without the mode token."""
        text, start = call.observe.text or "", call.observe.last_turn
        if call.act.mode or self.ask.other_model:
            return call.act.mode, text[start:]
        mode, rest = self.rules.manifest.split_reply(text)
        return (mode.name if mode else None), text[start:] if start else rest

    def read(self) -> Reading:
        """Reads the reply that was just observed, if there is one. A reply that was cut off has no vote."""
        if not isinstance(self.last, Observe):
            return Reading()
        (mode, text), lang = self._mode_and_text(self.calls[-1]), self.ask.lang
        if not (self.ask.think_or_answer and self.rules.lookahead.knows(mode)):
            return Reading(mode)
        is_whole = self.last.finish_reason == FinishReason.STOP and self.last.charged <= self._full_cost(mode)
        if not is_whole or (answer := extract_answer(text, lang)) is None:
            return Reading(mode)
        voters = [call for call in self.calls[:-1] if call.reading.vote is not None]
        for call in voters:
            if answers_agree(answer, extract_answer(self._mode_and_text(call)[1], lang) or "", lang):
                return Reading(mode, call.reading.vote)
        return Reading(mode, len({call.reading.vote for call in voters}))

    def reflect(self, halt: StopReason | None = None, reading: Reading | None = None) -> Reflect:
        """Names the next mode, or ends the request.

        `halt` is an outside event that ends it: the client left, or the gateway died. Replay gives the stored
        `reading` where it cannot read the reply again.
        """
        reading = reading or self.read()
        readings = {index: call.reading for index, call in enumerate(self.calls) if not call.observe.error}
        if isinstance(self.last, Observe) and not self.last.error:
            readings[len(self.calls) - 1] = reading
        best_call = max(readings, default=None)
        stop, next_mode, gains = halt or self._forced_stop(), None, {}
        if self.ask.think_or_answer and readings:
            appraisal = self._appraise(readings, self._refused)
            best_call = max(index for index, each in readings.items() if each.vote == appraisal.best_answer)
            if stop is None:
                gains = appraisal.gains
                if max(gains.values(), default=0) > 0:
                    next_mode = max(gains, key=gains.__getitem__)
                else:
                    stop = self._why_sampling_stops(readings)
        return Reflect(
            mode=reading.mode,
            vote=reading.vote,
            gains=gains,
            next_mode=next_mode,
            stop=stop,
            best_call=best_call,
            tokens=self.tokens,
            trained_price=self._trained_price,
        )

    def _forced_stop(self) -> StopReason | None:
        """Why the request must end, whatever a further sample would gain. None if it may go on."""
        if not self.calls:
            return next(iter(self._refused.values()), None)
        call = self.calls[-1]
        if self._was_cut_by_reservation(call):
            is_clients_limit = call.spent_before + call.act.tokens == self.ask.max_tokens
            return StopReason.MAX_TOKENS if is_clients_limit else StopReason.BUDGET
        return call.observe.error or (None if self.ask.think_or_answer else StopReason.SINGLE_PASS)

    def _was_cut_by_reservation(self, call: Call) -> bool:
        """Whether the reply was cut off by a low balance or the client's limit, as opposed to its mode's cap."""
        reserved, observe = call.act.tokens, call.observe
        if observe.finish_reason != FinishReason.LENGTH or reserved >= self._full_cost(call.act.mode):
            return False
        if not observe.ending or observe.charged >= reserved:
            return True
        # A reply that is cut at a tool call leaves some of its reservation unspent.
        fees = sum(use.fee for use in self.tool_uses)
        return any(reserved <= self.rules.modes[use.mode].max_tokens + fees for use in self.tool_uses)

    def _appraise(self, readings: dict[int, Reading], refused: Container[str | None]) -> Appraisal:
        lookahead = self.rules.lookahead
        votes = tuple(reading for reading in readings.values() if lookahead.knows(reading.mode))
        excluded = {name for name in self.rules.modes if name in refused or self.ask.mode not in (None, name)}
        chosen = None if self.ask.mode else readings[0].mode
        return lookahead.appraise(self.price, chosen, votes, frozenset(excluded))

    def _why_sampling_stops(self, readings: dict[int, Reading]) -> StopReason:
        """A limit is the reason only if a mode that it ruled out would have been worth its price."""
        gains = self._appraise(readings, refused=()).gains
        for mode, gain in gains.items():
            if gain > 0 and self._refused:
                return self._refused.get(mode) or next(iter(self._refused.values()))
        return StopReason.NO_GAIN if gains else StopReason.NO_OPTIONS

    def lowered_limit(self, call: Call) -> dict[str, Any] | None:
        """The reply's `sys3.max_tokens`: how the balance or a mode's cap lowered the client's limit, if at all."""
        asked, applied = self.ask.max_tokens, call.spent_before + call.act.tokens
        # A tagged model's own choice of mode lowers its cap, unless the answer has room of its own.
        is_capped_by_choice = self.rules.mode_tokens and not self.ask.answer_tokens
        cap = self._full_cost(call.reading.mode if is_capped_by_choice else call.act.mode)
        if call.act.tokens < cap and applied != asked:
            return {"asked": asked, "applied": applied, "by": "budget"}
        if asked and cap < asked and not self.ask.think_or_answer:
            return {"asked": asked, "applied": cap, "by": "cap"}
        return None
