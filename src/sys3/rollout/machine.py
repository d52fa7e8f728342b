"""The rollout: given a trajectory so far, ask for a generation, ask for a tool's call, or end. It does no I/O.

Nothing else builds a request, counts a cost or decides that a reply is over.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from sys3.core.instructions import BUILT_IN_CUES, LOGGED, wording_of
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode, NativeHead
from sys3.core.prompts import instructed_chat
from sys3.core.reply_formats import chosen_mode, mode_token_count, turns_thinking_off
from sys3.core.thinking import END_OF_THINKING
from sys3.core.tools import tool_schema
from sys3.errors import UserError
from sys3.rollout.turns import (
    Place,
    fee_of,
    handover,
    is_handover,
    next_call,
    observation,
    place_in,
    stop_texts,
)
from sys3.types import (
    Author,
    CallStatus,
    Ending,
    FinishReason,
    Message,
    Problem,
    Request,
    Segment,
    ToolCall,
    Trajectory,
)

Cues = Mapping[str, Segment]
"""Each cue's text, as the engine's tokens."""
_NOTHING, _TOO_LONG = Trajectory(), ToolCall("", status=CallStatus.TOO_LONG)


def _without_thinking(mode: Mode) -> Mode:
    """The mode for a request that turns thinking off. A head or a cue would put think tags into its answer."""
    no_head = mode.native and NativeHead(text="", tokens=0)
    return mode.model_copy(update={"thinking": False, "budget": None, "native": no_head})


def _forced_head(mode: Mode) -> Trajectory:
    head = Segment(mode.head, mode.head_tokens, author=Author.FORCED)
    return Trajectory((head,) if head.text else (), mode.name)


def _request_fields(problem: Problem) -> dict[str, Any]:
    """The fields of a rollout that are the problem's own."""
    sampling = dict(problem.sampling)
    return {
        "lang": problem.lang,
        # A schema or a call must follow the thinking at once, so their cue, like a log's, only ends it.
        "task": LOGGED if problem.tools or problem.response_format else wording_of(problem),
        "max_tokens": sampling.pop("max_tokens", None),
        "cuts_at_limit": "max_tokens" in problem.sampling,
        "sampling": sampling,
        "tools": problem.tools,
        "response_format": problem.response_format,
    }


def _plus(so_far: Trajectory, segment: Segment) -> Trajectory:
    return replace(so_far, segments=(*so_far.segments, segment))


def _has_stopped(trajectory: Trajectory) -> bool:
    return any(segment.finish_reason == FinishReason.STOP for segment in trajectory.segments[-1:])


class _StoredPart(NamedTuple):
    """Consecutive segments with one author, as `record` stores them."""

    author: str
    characters: int
    tokens: int
    """Without fees."""
    insertion: tuple[bool, Any] | None = None
    """For a tool's result or a new turn: the segment's `opens_turn`, and its `call` as a dict or None."""


@dataclass(frozen=True)
class Rollout:
    """The rules for one reply. It holds no state: each method takes the trajectory so far."""

    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any]
    modes: Sequence[Mode]
    """The one mode that was asked for, or those that the model chooses among."""
    opening: Trajectory
    """Empty, or a forced head. It names the mode unless the model is to choose."""
    lang: str = "en"
    mode_tokens: int = 1
    """1 if replies start with a mode token. Those of an untrained model and of the native format have none."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Overrides the engine's and the mode's."""
    max_tokens: int | None = None
    """The caller's own limit on the cost."""
    cuts_at_limit: bool = False
    """`max_tokens` only cuts the reply off, as on a stock server, and moves no budget."""
    stock: bool = False
    """Behave as stock vLLM does: no cues, tools, later steps or sampling by mode, and only the longest cap."""
    task: str = "answer"
    """The task and `lang` pick the built-in cue."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The caller's own tools, which the caller runs. A mode's tools are run by the rollout."""
    response_format: Mapping[str, Any] | None = None
    verbatim: bool = False
    """The reply passes through no reasoning parser, so a native reply that has no think block is malformed."""

    @classmethod
    def instructed(cls, problem: Problem, mode: Mode) -> "Rollout":
        """The rollout of an untrained model, which the mode's instruction steers."""
        if mode.native:
            return cls._native(problem, [mode], mode, {})
        thinks = mode.each_step[0].thinking and problem.template_kwargs.get("enable_thinking", True)
        kwargs: dict[str, Any] = {**problem.template_kwargs, "enable_thinking": thinks}
        if offered := {t.name: tool_schema(t) for s in mode.each_step if s.call_markers for t in s.tools}:
            kwargs["tools"] = list(offered.values())
        if mode.thinking and turns_thinking_off(problem.messages, problem.template_kwargs):
            mode = _without_thinking(mode)
        opening = Trajectory(mode=mode.name)
        return cls(
            instructed_chat(problem, mode), kwargs, [mode], opening, mode_tokens=0, **_request_fields(problem)
        )

    @classmethod
    def priced(
        cls,
        messages: Sequence[Message],
        price: float,
        modes: Sequence[Mode],
        forced: Mode | None = None,
        **more: Any,
    ) -> "Rollout":
        """The rollout of a trained model, which chooses among `modes` unless one is `forced`."""
        more = {"mode_tokens": mode_token_count(modes)} | more
        if forced is None:
            return cls(messages, {"price": price}, modes, Trajectory(), **more)
        return cls(messages, {"price": price}, [forced], _forced_head(forced), **more)

    @classmethod
    def of_problem(
        cls,
        problem: Problem,
        manifest: Manifest,
        price: float,
        forced: Mode | None = None,
        sampling: Mapping[str, Any] | None = None,
        stock: bool = False,
        verbatim: bool = True,
    ) -> "Rollout":
        """The rollout of a trained model on a problem's whole request. Training and evaluation both use it."""
        modes = manifest.modes
        if manifest.is_native:
            rollout = cls._native(problem, modes, forced, {"price": price})
            # An adapter runs on a stock server, so its own choices get no help from a budget.
            stock = stock or forced is None
        else:
            kwargs = dict(problem.template_kwargs)
            if kwargs.pop("enable_thinking", True) is False:
                forced = forced or next((mode for mode in modes if not mode.each_step[0].thinking), None)
            rollout = cls.priced(problem.messages, price, modes, forced, **_request_fields(problem))
            rollout = replace(rollout, template_kwargs={**kwargs, **rollout.template_kwargs})
        return replace(
            rollout, sampling={**rollout.sampling, **(sampling or {})}, stock=stock, verbatim=verbatim
        )

    @classmethod
    def _native(
        cls, problem: Problem, modes: Sequence[Mode], forced: Mode | None, kwargs: Mapping[str, Any]
    ) -> "Rollout":
        """All native modes have the same prompt, before training and after. Only the reply's head differs."""
        messages = instructed_chat(problem, modes[0])
        if turns_thinking_off(messages, problem.template_kwargs):
            forced = _without_thinking(forced or min(modes, key=lambda each: each.thinking))
        return cls(
            messages,
            {"enable_thinking": True, **problem.template_kwargs, **kwargs},
            [forced] if forced else modes,
            _forced_head(forced) if forced else Trajectory(),
            mode_tokens=0,
            **_request_fields(problem),
        )

    @property
    def prompt(self) -> Request:
        """The request for the whole reply in one call, with the prompt that the model first reads."""
        return Request(
            self.messages,
            self._cap(None),
            template_kwargs=self.template_kwargs,
            so_far=self.opening,
            sampling=self.sampling,
            tools=self.tools,
            response_format=self.response_format,
        )

    @property
    def longest(self) -> int:
        """The most that the reply can cost."""
        cap = max(self._head_tokens(mode) + mode.max_cost for mode in self.modes)
        return min(cap, self.max_tokens or cap)

    @property
    def cue_texts(self) -> set[str]:
        """Every text that the rollout may force into the reply, for the engine to encode beforehand."""
        modes = [] if self.stock else self.modes
        steps = [step for mode in modes for step in mode.each_step]
        return {
            *(step.cue_in(self.lang, self.task) for step in steps if step.budget),
            *(observation(_TOO_LONG, step) for step in steps if step.tools),
            *(handover(step, self.lang, self.task)[1] for mode in modes for step in mode.steps[1:]),
        }

    def step(self, so_far: Trajectory, cues: Cues) -> tuple[Trajectory, Request | ToolCall | None]:
        """Adds any forced text that is due. Also returns the next request or tool call, or None at the end."""
        mode = self._mode_of(so_far)
        place, cap = self._place(so_far), self._cap(mode, so_far)
        if so_far.ending:
            return self._ended(so_far), None
        if place and place.following and _has_stopped(so_far):
            return self.step(self._handed_over(so_far, place.following, cues), cues)
        if so_far.tokens >= cap:
            return self._ended(so_far), None
        affordable = (self.max_tokens or math.inf) - so_far.tokens
        if place and (call := next_call(place.step, place.segments, affordable)):
            return so_far, call
        pause = self._pause(mode, so_far, cues) if so_far.tokens or mode else self._first_pause(cues)
        if place and pause <= so_far.tokens:
            return self.step(_plus(so_far, cues[place.step.cue_in(self.lang, self.task)]), cues)
        choosing = self.mode_tokens and not so_far.tokens and not mode
        return so_far, Request(
            self.messages,
            pause - so_far.tokens,
            template_kwargs=self.template_kwargs,
            so_far=so_far,
            sampling=self._sampling(place and place.step),
            max_tokens_after={m.token: self._cap(m) for m in self.modes if choosing and self._cap(m) < pause},
            may_continue=pause < cap or bool(mode and place and mode.needs_rollout),
            stop=stop_texts(place.step) if place else (),
            tools=self.tools,
            # A schema would leave a tagged reply no way to write its mode token.
            response_format=None if choosing and not self.stock else self.response_format,
        )

    def extended(self, so_far: Trajectory, request: Request, segment: Segment) -> Trajectory:
        """Adds the engine's reply to `request`, which may have asked for fewer tokens than `step` did."""
        longer = self._with((*so_far.segments, segment))
        if _has_stopped(longer):
            place = self._place(longer)
            return longer if place and place.following else self._ended(longer)
        # An engine that stops short of what was asked has run out of context.
        goes_on = segment.finish_reason == FinishReason.PAUSE or segment.tokens == request.limit_for(
            segment.text
        )
        return longer if goes_on else self._ended(longer)

    def step_at(self, so_far: Trajectory) -> Mode:
        """The mode, or the step of its plan, that is being written."""
        place = self._place(so_far)
        assert place
        return place.step

    def observed(self, so_far: Trajectory, call: ToolCall, encoded: Segment, cues: Cues) -> Trajectory:
        """Adds `encoded`, the `observation` of a call that has run or was refused.

        A result that does not fit under the cap is replaced by a notice. If that does not fit, the reply ends.
        """
        step, mode = self.step_at(so_far), self._mode_of(so_far)
        fee, opens_turn = fee_of(call, step), bool(step.call_markers)
        options = [(call, encoded)]
        if call.ran:
            options.append((replace(call, status=CallStatus.TOO_LONG), cues[observation(_TOO_LONG, step)]))
        for told, segment in [*options, (call, Segment("", 0, ids=()))]:
            own = {"tokens": segment.tokens + fee, "fee": fee, "call": told, "opens_turn": opens_turn}
            longer = _plus(so_far, replace(segment, author=Author.TOOL, **own))  # type: ignore[arg-type]
            if segment.tokens and longer.tokens < self._cap(mode, longer):
                return longer
        return self._ended(longer)

    def recalled(
        self, text: str, tokens: int, finish_reason: str, parts: Sequence[Sequence[Any]] = ()
    ) -> Trajectory:
        """Rebuilds a trajectory from the values that `record` stored. Tools are charged their present fees."""
        segments, start = [*self.opening.segments], 0
        for part in [_StoredPart(*part) for part in parts] or [_StoredPart(Author.MODEL, len(text), tokens)]:
            segment = Segment(text[start : start + part.characters], part.tokens, author=Author(part.author))
            if part.insertion:
                opens_turn, stored = part.insertion
                call = stored and ToolCall(**stored | {"status": CallStatus(stored["status"])})
                fee = fee_of(call, self.step_at(self._with(tuple(segments)))) if call else 0
                segment = replace(
                    segment, tokens=part.tokens + fee, fee=fee, call=call, opens_turn=opens_turn
                )
            segments.append(segment)
            start += part.characters
        segments[-1] = replace(segments[-1], finish_reason=FinishReason(finish_reason))
        return self._ended(self._with(tuple(segments)))

    def as_far_as_stock(self, trajectory: Trajectory) -> Trajectory:
        """The part of the reply that stock vLLM would also have written. It has no ending if the two diverge."""
        mode = self._mode_of(trajectory)
        if mode and mode.each_step[0].sampling:
            return Trajectory((Segment(mode.token, 1),), mode.name)
        own = tuple(takewhile(lambda segment: segment.author == Author.MODEL, trajectory.segments))
        if any(map(is_handover, trajectory.segments[len(own) :][:1])):
            return self._ended(self._with((*own[:-1], replace(own[-1], finish_reason=FinishReason.STOP))))
        stopped = own[-1].finish_reason != FinishReason.STOP and trajectory.tokens < self._cap(None)
        return Trajectory(own, trajectory.mode) if stopped or own != trajectory.segments else trajectory

    def _with(self, segments: tuple[Segment, ...]) -> Trajectory:
        """A trajectory of these segments, in the mode that was forced or that their text chooses."""
        if self.opening.mode:
            return Trajectory(segments, self.opening.mode)
        chosen = chosen_mode(Trajectory(segments).text, self.modes, self.verbatim)
        return Trajectory(segments, chosen.name if chosen else None)

    def _head_tokens(self, mode: Mode) -> int:
        """The cost that comes before a mode's budget and cap start to count."""
        return mode.native.tokens if mode.native else self.mode_tokens

    def _mode_of(self, trajectory: Trajectory) -> Mode | None:
        return next((mode for mode in self.modes if mode.name == trajectory.mode), None)

    def _place(self, so_far: Trajectory) -> Place | None:
        mode = self._mode_of(so_far)
        return place_in(mode, so_far, self._head_tokens(mode)) if mode and not self.stock else None

    def _mode_cap(self, *modes: Mode) -> int:
        """The most tokens that a reply in any of these modes may have, with its head and without fees."""
        return max(self._head_tokens(mode) + mode.max_tokens for mode in modes)

    def _cap(self, mode: Mode | None, so_far: Trajectory = _NOTHING) -> int:
        """The cost at which the step under way is cut off."""
        if mode is None or self.stock:
            cap = self._mode_cap(*self.modes)
        else:
            place = place_in(mode, so_far, self._head_tokens(mode))
            cap = min(self._mode_cap(mode) + so_far.fees, place.start + place.step.max_tokens)
        return min(cap, self.max_tokens or cap)

    def _handed_over(self, so_far: Trajectory, step: Mode, cues: Cues) -> Trajectory:
        """Adds the turn that asks for `step`. If a limit leaves no room for that step, the last answer stands."""
        end, turn = handover(step, self.lang, self.task)
        longer = _plus(so_far, replace(cues[turn], text=end + turn, opens_turn=True))
        fits = longer.tokens < self._cap(self._mode_of(longer), longer)
        # A limit that covers the plan's own cap changes nothing.
        most = self.mode_tokens + max(mode.max_cost for mode in self.modes if mode.name == so_far.mode)
        affordable = min(longer.tokens + step.max_tokens, most) <= (self.max_tokens or math.inf)
        return longer if fits and affordable else self._ended(so_far)

    def _sampling(self, mode: Mode | None) -> dict[str, Any]:
        return {**(mode.sampling if mode and not self.stock else {}), **self.sampling}

    def _pause(self, mode: Mode | None, so_far: Trajectory, cues: Cues) -> int:
        """The cost at which the budget runs out and the cue is added. With no cue to come, this is the cap."""
        cap = self._cap(mode, so_far)
        if mode is None or self.stock:
            return cap
        step, segments, start, _ = place_in(mode, so_far, self._head_tokens(mode))
        # A schema cannot be taken up again in mid-answer.
        if step.budget is None or (self.response_format and not step.thinking):
            return cap
        cue = cues[step.cue_in(self.lang, self.task)]
        # A caller's lower limit comes out of the reasoning, so that the answer keeps its room.
        room = replace(self, max_tokens=None)._cap(mode, so_far) if self.cuts_at_limit else cap
        due = max(start + 1, room - (step.max_tokens - step.budget))
        turn = Trajectory(tuple(s for s in segments if s.opens_turn or not s.call)).last_turn
        is_answering = (END_OF_THINKING if step.thinking else cue.text.strip()) in turn
        return cap if is_answering or max(due, so_far.tokens) + cue.tokens >= cap else due

    def _first_pause(self, cues: Cues) -> int:
        """How far a reply may run before its mode is known, without passing any mode's cue, tools or sampling."""
        acts = not self.stock and any(mode.needs_rollout for mode in self.modes)
        acts |= bool(self.response_format and self.mode_tokens and not self.stock)
        if acts or any(self._sampling(mode) != self._sampling(None) for mode in self.modes):
            return 1
        pauses = [(self._pause(mode, self.opening, cues), self._cap(mode)) for mode in self.modes]
        return min((pause for pause, cap in pauses if pause < cap), default=self._cap(None))

    def _ended(self, trajectory: Trajectory) -> Trajectory:
        """Sets the trajectory's `ending`."""
        mode = self._mode_of(trajectory)
        # A stock server lets a reply run past its mode's cap. That counts against a tagged reply, but an
        # adapter's mode is only how its reply began, so an adapter need only keep the longest cap.
        capping = self.modes if mode is None or (self.stock and mode.native) else [mode]
        too_long = mode is not None and trajectory.tokens - trajectory.fees > self._mode_cap(*capping)
        # Where the prompt opened the thinking, thinking that never ended would pass for an answer.
        opened = mode and mode.thinking and mode.native and mode.native.opened_in_prompt
        if too_long or (opened and END_OF_THINKING not in trajectory.text) or not _has_stopped(trajectory):
            return replace(trajectory, ending=Ending.CAP)
        cued = any(s.author == Author.FORCED and not s.opens_turn for s in trajectory.after_prompt)
        return replace(trajectory, ending=Ending.FORCED if cued else Ending.FINISHED)


def check_room(modes: Iterable[Mode], cues: Cues) -> None:
    """Refuse a mode whose every forced answer would be cut off, or whose tools' results cannot be encoded."""
    for mode in (step for each in modes for step in each.each_step):
        if mode.tools and (told := cues.get(observation(_TOO_LONG, mode))) and told.ids is None:
            raise UserError(
                f"mode '{mode.name}' has tools, which need a server that tells token ids, as vLLM does."
            )
        texts = {text for task in BUILT_IN_CUES for text in mode.cue_by_language(task).values()}
        for cue in (cues[text] for text in sorted(texts) if text in cues):
            if mode.budget and mode.budget + cue.tokens + 2 > mode.max_tokens:
                raise UserError(
                    f"mode '{mode.name}' has no room to answer: its budget of {mode.budget} and its cue of "
                    f"{cue.tokens} tokens fill its max_tokens of {mode.max_tokens}. Raise max_tokens."
                )


def record(trajectory: Trajectory) -> dict[str, Any]:
    """The values to store for a trajectory, without its ids, its fees or a forced head. See `_StoredPart`."""
    written = Trajectory(trajectory.after_prompt)
    parts: list[tuple[Any, ...]] = []
    for _, segments in groupby(written.segments, lambda s: (s.author, s.opens_turn, s.call and id(s))):
        run = Trajectory(tuple(segments))
        first = run.segments[0]
        part = (first.author, len(run.text), run.tokens - run.fees)
        insertion = (first.opens_turn, first.call and asdict(first.call))
        parts.append((*part, insertion) if any(insertion) else part)
    finish = FinishReason.STOP if _has_stopped(written) else FinishReason.LENGTH
    values = {"text": written.text, "tokens": written.tokens - written.fees, "finish_reason": finish}
    return values | ({"parts": parts} if len(parts) > 1 else {})


def in_mode(problem: Problem, mode: Mode, trained: Manifest | None) -> Rollout:
    """The rollout with which collection samples a mode.

    A trained model is shown its own headline price, so a run's prices can change with nothing sampled anew.
    """
    if trained is None:
        return Rollout.instructed(problem, mode)
    return Rollout.of_problem(problem, trained, trained.headline_price, mode)
