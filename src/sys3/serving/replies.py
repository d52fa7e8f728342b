"""Splits what the model wrote into what a client gets: reasoning, content and tool calls, with no mode token.

One function splits both an unfinished reply and a whole one, so a stream always adds up to the whole reply.
"""

import json
import re
import uuid
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from sys3.core.modes import Mode
from sys3.core.reply_formats import chosen_mode
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING, before_marker, split_for_client
from sys3.engines.base import Listener, LiveEngine
from sys3.rollout.machine import Rollout
from sys3.serving.protocol import Caller, Chat, ClientCall, Parts
from sys3.serving.rollouts import CALL_START, Constrained, constrained_answer
from sys3.types import Ending, Failure, Request, Segment, Trajectory

_CALL_OPENING = re.compile(rf"{CALL_START}\s*")
_CALL_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
_EMPTY_THINKING = re.compile(rf"\s*(?:{START_OF_THINKING})?\s*{END_OF_THINKING}\s*")
_EMPTY_BLOCKS = (START_OF_THINKING + END_OF_THINKING, END_OF_THINKING)


def read_calls(text: str, names: Container[str]) -> tuple[str, list[ClientCall]]:
    """Returns the text without its tool calls, and the calls.

    The upstream parses the model's own format, and the engine writes those calls back with `tool_call_text`. This
    reads that one format. A call that is malformed, or whose tool is not in `names`, stays in the text.
    """
    kept, calls = "", []
    while opening := _CALL_OPENING.search(text):
        with suppress(ValueError, RecursionError, TypeError, KeyError):
            call, end = json.JSONDecoder().raw_decode(text, opening.end())
            name, arguments, closing = call["name"], call.get("arguments", {}), _CALL_CLOSING.match(text, end)
            if closing and name in names and isinstance(arguments, dict):
                written = json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode()
                calls.append(ClientCall(f"call_{uuid.uuid4().hex}", name, written))
                kept, text = kept + text[: opening.start()], text[closing.end() :]
                continue
        kept, text = kept + text[: opening.end()], text[opening.end() :]
    return kept + (text if text.strip() or not calls else ""), calls


def _without_empty_thinking(text: str, is_whole: bool) -> str:
    """A mode that does not think may still close an empty think block, which no client needs."""
    if empty := _EMPTY_THINKING.match(text):
        return text[empty.end() :]
    start = "".join(text[:100].split())
    may_become_one = any(tags.startswith(start) for tags in _EMPTY_BLOCKS)
    return "" if may_become_one and not is_whole else text


def split_turns(reply: Trajectory) -> tuple[Trajectory, Trajectory]:
    """Returns the earlier turns, which hold a plan's steps or the mode's tool calls, and then the last turn."""
    written = reply.after_prompt
    start = max((number for number, segment in enumerate(written, 1) if segment.opens_turn), default=0)
    return Trajectory(written[:start]), Trajectory(written[start:])


class ReplySplitter:
    """Splits the replies of one rollout."""

    def __init__(self, chat: Chat, rollout: Rollout, has_reasoning_parser: bool = False) -> None:
        self.rollout, self._chat, self._modes = rollout, chat, rollout.modes
        self._head = rollout.opening.text.removesuffix(chat.prefix)
        # The engine writes parsed thinking back with its opening tag, unless something came before it.
        self._thinking_is_tagged = has_reasoning_parser and not (self._head or rollout.mode_tokens)

    def _mode(self, reply: Trajectory) -> Mode | None:
        if self.rollout.opening.mode:
            return self._modes[0]
        return chosen_mode(Trajectory(reply.after_prompt).text, self._modes, False)

    def _text(self, mode: Mode | None, segments: Sequence[Segment]) -> str:
        """The segments' text. It keeps a native head, which is part of the thinking, and drops a mode token."""
        text = self._head + "".join(segment.shown for segment in segments)
        return text.removeprefix(mode.token) if mode else text

    def _starts_in_thinking(self, mode: Mode | None) -> bool:
        """Whether the text is thinking even without an opening tag, since the prompt may hold that tag."""
        prefix = self._chat.prefix
        if END_OF_THINKING in prefix or START_OF_THINKING in prefix:
            return END_OF_THINKING not in prefix
        if self._thinking_is_tagged:
            return False
        if native := [each.thinking and each.native.opened_in_prompt for each in self._modes if each.native]:
            return any(native)
        return mode is not None and mode.thinking

    def _must_wait(self, mode: Mode | None, text: str) -> bool:
        """Nothing can be sent before the head is complete, or while a later turn may still hold the answer."""
        if mode:
            return bool(mode.steps or mode.call_markers)
        return any(each.native or each.token.startswith(text) for each in self._modes)

    def split(self, reply: Trajectory) -> Parts:
        """The reply as the client gets it. Until the reply has an `ending`, only what no later text can change."""
        chat, mode, (earlier, turn) = self._chat, self._mode(reply), split_turns(reply)
        free, answer = turn.segments, constrained_answer(reply)
        is_constrained = isinstance(self.rollout, Constrained)
        scored = free if not is_constrained else [answer] if answer else []
        logprobs = [entry for segment in scored for entry in segment.details.get("logprobs", ())]
        if chat.raw_prompt:
            return Parts(turn.text, logprobs=logprobs)
        if mode and logprobs and logprobs[0]["token"] == mode.token:
            del logprobs[0]

        text, is_whole = self._text(mode, free[:-1] if answer else free), bool(reply.ending or answer)
        if not reply.ending and self._must_wait(mode, text):
            return Parts()
        starts_in_thinking = self._starts_in_thinking(mode)
        if mode and not (mode.thinking or starts_in_thinking):
            text = _without_empty_thinking(text, is_whole)
        reasoning, content, still_thinking = split_for_client(text, starts_in_thinking, is_whole)
        inline_thinking = ""
        if is_constrained:
            # All that the model wrote freely is reasoning, but for a call that it made in place of the answer.
            before_call = before_marker(content, CALL_START, is_whole)
            reasoning = reasoning if content != text else before_call
            content = answer.text if answer else content[len(before_call) :]
        elif not chat.reasoning_field:
            inline_thinking = text[: len(text) - len(content)]
        elif still_thinking and reply.ending in (Ending.FINISHED, Ending.FORCED):
            content = reasoning  # The model never closed its thinking, so the answer is in there.
        if earlier.segments:
            reasoning = self._text(mode, earlier.segments) + reasoning

        content, calls = self._take_calls(content, bool(reply.ending))
        shows_reasoning = chat.reasoning_field and chat.show_reasoning
        return Parts(inline_thinking + content, reasoning if shows_reasoning else "", logprobs, calls)

    def _take_calls(self, content: str, is_whole: bool) -> tuple[str, list[ClientCall]]:
        """Calls are read only once the reply is whole. Until then their text is held back."""
        if not (names := self._chat.callable_tools):
            return content, []
        if not is_whole:
            return before_marker(content, CALL_START, False), []
        content, calls = read_calls(content, names)
        return content, calls if self._chat.sampling.get("parallel_tool_calls", True) else calls[:1]

    def reasoning_tokens(self, reply: Trajectory, end_of_thinking_id: int | None) -> int:
        """Counts all tokens before the content, including the head and the think tags."""
        if isinstance(self.rollout, Constrained):
            answer = constrained_answer(reply)
            return reply.tokens - (answer.tokens if answer else 0)
        mode, (earlier, turn) = self._mode(reply), split_turns(reply)
        text, before_turn = self._text(mode, turn.segments), reply.tokens - turn.tokens
        _, content, still_thinking = split_for_client(text, self._starts_in_thinking(mode))
        if content == text and not still_thinking:
            return before_turn if earlier.segments else 0
        if end_of_thinking_id in turn.ids:
            return before_turn + turn.ids.index(end_of_thinking_id) + 1
        # The tag is not a token of its own, or the upstream sends no ids, so the count is estimated from lengths.
        return before_turn + round(turn.tokens * (1 - len(content) / max(1, len(turn.text))))


class Relay:
    """Stands between a rollout and its engine, and streams the reply to the client as it is written."""

    def __init__(self, engine: LiveEngine, splitter: ReplySplitter, caller: Caller) -> None:
        self._engine, self.splitter, self._caller = engine, splitter, caller
        self._sent = Parts()

    async def encode(self, text: str) -> Segment | Failure:
        return await self._engine.encode(text)

    async def generate(self, request: Request, listener: Listener | None = None) -> Segment | Failure:
        """The driver gives no listener for text that the client must not see yet, such as a stop rule's probe."""
        text, logprobs = "", list[Any]()

        def hear(piece: str, new_logprobs: Sequence[Any] = (), /) -> bool:
            nonlocal text
            text += piece
            logprobs.extend(new_logprobs)
            # Nothing is sent before the model has written, so that a call that fails can have its own status.
            if text:
                segment = Segment(text, 0, details={"logprobs": logprobs})
                self.catch_up(self.splitter.split(Trajectory((*request.so_far.segments, segment))))
            return not self._caller.has_left

        return await self._engine.generate(request, hear if listener else None)

    def catch_up(self, parts: Parts) -> None:
        """Sends what the client has not had yet."""
        piece = Parts(
            parts.text[len(self._sent.text) :],
            parts.reasoning[len(self._sent.reasoning) :],
            parts.logprobs[len(self._sent.logprobs) :],
            parts.tool_calls,
        )
        if self._caller.send and any(piece):
            self._sent = parts
            self._caller.send(piece)
