"""Builds the rollout that answers a chat. It is one of three kinds.

A plain chat gets the Rollout that evaluation used. A raw prompt, another model, tools and schemas are PassedOn to
the upstream. A schema or a forced tool call that the upstream would apply too early is Constrained.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from sys3.core.instructions import built_in_cues
from sys3.core.modes import Sampling
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING
from sys3.rollout.machine import Cues, Rollout
from sys3.serving.episode import Episode
from sys3.serving.protocol import LEAST_ANSWER_TOKENS, Chat
from sys3.serving.routing import Routing
from sys3.serving.steps import Act
from sys3.types import Author, Ending, FinishReason, Request, Segment, ToolCall, Trajectory

CALL_START = "<tool_call>"
MAX_ANSWER_RESERVE = 1024
"""A Constrained rollout keeps half of its tokens for the answer, up to this many."""
_ANSWER_ONLY_PARAMS = ("stop", "min_tokens", "ignore_eos")


def _scored_rollout(chat: Chat, episode: Episode, act: Act, routing: Routing | None) -> Rollout:
    """The rollout with which evaluation or collection would ask the model."""
    manifest, mode = episode.rules.manifest, episode.rules.modes.get(act.mode or "")
    if chat.ask.other_model or chat.raw_prompt:
        return Rollout(chat.messages, chat.template_kwargs, (), Trajectory())
    if routing and mode:
        return routing.rollout(chat, mode, episode.stop_rule)
    if manifest.is_native:
        problem = chat.problem(chat.ask.lang, manifest.task)
        rollout = Rollout.of_problem(problem, manifest, episode.price, mode, verbatim=False)
        # When a native model chooses its mode, it was scored with no cue. It gets one only under a lower limit.
        return replace(rollout, stock=rollout.stock and act.tokens >= rollout.longest)
    rollout = Rollout.priced(
        chat.messages, episode.price, manifest.modes, mode, lang=chat.ask.lang, task=manifest.task
    )
    return replace(rollout, template_kwargs={**chat.template_kwargs, **rollout.template_kwargs})


def rollout_for(chat: Chat, episode: Episode, act: Act, routing: Routing | None, has_parser: bool) -> Rollout:
    """The scored rollout with the client's own parameters. `has_parser`: the upstream has a reasoning parser."""
    rollout = _scored_rollout(chat, episode, act, routing)
    head = rollout.opening.segments
    if rollout.opening.tokens >= act.tokens or (chat.prefix and not rollout.mode_tokens):
        head = ()  # The limit has no room for a native head, or the client's prefix replaces it.
    # The client wrote the prefix, so it is free like the rest of the prompt.
    prefix = (Segment(chat.prefix, 0, author=Author.FORCED),) if chat.prefix else ()
    rollout = replace(
        rollout,
        opening=replace(rollout.opening, segments=head + prefix),
        sampling=chat.sampling,
        max_tokens=act.tokens,
        tools=chat.tools,
        response_format=None,
    )
    if chat.raw_prompt or chat.ask.other_model:
        return PassedOn.of(rollout, chat)

    has_steps_or_tools = any(mode.needs_rollout for mode in rollout.modes)
    # An upstream constrains a reply from its first token, or with a reasoning parser from the end of thinking.
    thinks_unparsed = not has_parser and any(mode.thinking for mode in rollout.modes)
    if chat.constraint and (rollout.mode_tokens or has_steps_or_tools or thinks_unparsed):
        may_call = bool(chat.callable_tools) and "tool_choice" not in chat.constraint
        return Constrained(**vars(rollout), constraint=chat.constraint, may_call=may_call)
    if has_steps_or_tools or not chat.ask.answer_tokens:
        return rollout
    # The reservation can be twice the longest cap, and an upstream refuses a limit beyond its context length.
    most = chat.ask.max_tokens or episode.rules.manifest.max_reply_tokens + LEAST_ANSWER_TOKENS
    passed_on = PassedOn.of(replace(rollout, max_tokens=min(act.tokens, most)), chat)
    return passed_on.with_thinking_budget() if has_parser and not rollout.stock else passed_on


@dataclass(frozen=True)
class _ClientLimited(Rollout):
    """A rollout that `max_tokens` alone bounds. A mode's cap was set for a short answer, and does not hold."""

    @property
    def longest(self) -> int:
        assert self.max_tokens is not None
        return self.max_tokens

    def _request(self, so_far: Trajectory, **more: Any) -> Request:
        """A request for all the rest of the reply."""
        more |= {"template_kwargs": self.template_kwargs, "tools": self.tools}
        return Request(self.messages, self.longest - so_far.tokens, so_far=so_far, **more)


def _with_ending(reply: Trajectory) -> Trajectory:
    has_stopped = reply.segments[-1].finish_reason == FinishReason.STOP
    return replace(reply, ending=Ending.FINISHED if has_stopped else Ending.CAP)


@dataclass(frozen=True)
class PassedOn(_ClientLimited):
    """The upstream writes the whole reply with no cue, so that its own parsers and constraints see all of it."""

    raw_prompt: str | Sequence[int] | None = None

    @classmethod
    def of(cls, rollout: Rollout, chat: Chat) -> "PassedOn":
        sampling = {**rollout.sampling, **chat.constraint}
        response_format = sampling.pop("response_format", None)
        if model := chat.ask.other_model:
            # None leaves a parameter to the upstream. That is safe for the limit if the whole context is reserved.
            sampling = dict.fromkeys(Sampling.model_fields) | sampling | {"model": model}
            if chat.ask.max_tokens is None and rollout.max_tokens == chat.ask.answer_tokens:
                sampling["max_tokens"] = None
        changes = {"sampling": sampling, "response_format": response_format, "raw_prompt": chat.raw_prompt}
        return cls(**vars(rollout) | changes)

    @property
    def cue_texts(self) -> set[str]:
        return set()

    def with_thinking_budget(self) -> "PassedOn":
        """Asks vLLM to end the thinking where the mode's budget, or the client's lower limit, would have."""
        budgets = [
            min(mode.budget, self.longest - (mode.max_tokens - mode.budget)) if mode.budget else self.longest
            for mode in self.modes
            if mode.thinking
        ]
        if not budgets or max(budgets) >= self.longest:
            return self
        budget = min(max(1, *budgets), self.sampling.get("thinking_token_budget", self.longest))
        return replace(self, sampling={**self.sampling, "thinking_token_budget": budget})

    def step(self, so_far: Trajectory, cues: Cues) -> tuple[Trajectory, Request | ToolCall | None]:
        if so_far.ending:
            return so_far, None
        sampling = self._sampling(self._mode_of(so_far))
        return so_far, self._request(
            so_far, sampling=sampling, raw_prompt=self.raw_prompt, response_format=self.response_format
        )

    def extended(self, so_far: Trajectory, request: Request, segment: Segment) -> Trajectory:
        longer = self._with((*so_far.segments, segment))
        # After a forced head, the engine pauses where the thinking ends.
        goes_on = segment.finish_reason == FinishReason.PAUSE and longer.tokens < self.longest
        return longer if goes_on else _with_ending(longer)


class _AnswerCue(Segment):
    """The forced text between the free part of a reply and its constrained answer."""


def constrained_answer(reply: Trajectory) -> Segment | None:
    is_answered = len(reply.segments) > 1 and isinstance(reply.segments[-2], _AnswerCue)
    return reply.segments[-1] if is_answered else None


@dataclass(frozen=True)
class Constrained(_ClientLimited):
    """The model writes its head and its reasoning freely. Then come a cue and one constrained generation.

    This is for an upstream that would constrain the reply from its first token, and so leave no room for either.
    """

    constraint: Mapping[str, Any] = field(default_factory=dict)
    may_call: bool = False
    """The model may call one of the client's tools in the free part, which then is the whole reply."""

    @property
    def cue_texts(self) -> set[str]:
        return self._free.cue_texts | set(self._answer_cues.values())

    @property
    def _answer_cues(self) -> dict[str, str]:
        """The text to force before the answer, for each place at which the free part can end."""
        worded = built_in_cues("judge")
        after_text = worded.get(self.lang, worded["en"]) + "\n"
        return {"in thinking": f"\n{END_OF_THINKING}\n\n", "after thinking": "\n\n", "after text": after_text}

    @cached_property
    def _free(self) -> Rollout:
        """The rollout of the unconstrained part."""
        limit = max(self.opening.tokens + 1, self.longest // 2, self.longest - MAX_ANSWER_RESERVE)
        sampling = {key: value for key, value in self.sampling.items() if key not in _ANSWER_ONLY_PARAMS}
        sampling |= {"tool_choice": "none"} if "tool_choice" in self.constraint else {}
        shared = {each.name: getattr(self, each.name) for each in fields(Rollout)}
        return replace(Rollout(**shared), max_tokens=limit, sampling=sampling, stock=False)

    def step(self, so_far: Trajectory, cues: Cues) -> tuple[Trajectory, Request | ToolCall | None]:
        if constrained_answer(so_far):
            return so_far, None
        so_far, request = self._free.step(so_far, cues)
        if isinstance(request, ToolCall):
            return so_far, request
        mode, written = self._mode_of(so_far), Trajectory(so_far.after_prompt).last_turn
        if request and (self.may_call or (mode and mode.needs_rollout)):
            return so_far, replace(request, may_continue=True)
        if request and END_OF_THINKING not in written:
            # Without this stop, the model would write its answer twice.
            return so_far, replace(request, may_continue=True, stop=(END_OF_THINKING,))
        if self.may_call and CALL_START in written.rpartition(END_OF_THINKING)[2]:
            return so_far, None

        place = "after thinking" if written.rstrip().endswith(END_OF_THINKING) else "after text"
        if ((mode and mode.thinking) or START_OF_THINKING in written) and END_OF_THINKING not in written:
            place = "in thinking"
        cue = cues[self._answer_cues[place]]
        if so_far.tokens + cue.tokens >= self.longest:
            return replace(so_far, ending=Ending.CAP), None
        *earlier, last = so_far.segments
        if last.finish_reason == FinishReason.STOP and last.ids:
            # The end token is paid for, but the model must not read it.
            last = replace(last, ids=last.ids[:-1])
        # Without ids the reply goes on as text, on the upstream's route that parses tool calls.
        cue = _AnswerCue(cue.text, cue.tokens, author=Author.FORCED, ids=None if self.tools else cue.ids)
        so_far = Trajectory((*earlier, last, cue), so_far.mode)
        return so_far, self._request(so_far, sampling={**self._sampling(mode), **self.constraint})

    def extended(self, so_far: Trajectory, request: Request, segment: Segment) -> Trajectory:
        longer = Trajectory((*so_far.segments, segment), so_far.mode)
        if constrained_answer(longer):
            return _with_ending(longer)
        return self._free.extended(so_far, request, segment)
