"""What interrupts a reply: a tool's call, with its guards and result, or the turn that opens a plan's next step."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from sys3.core.modes import Mode
from sys3.core.prompts import inert_result
from sys3.core.tools import load_tool
from sys3.errors import UserError
from sys3.types import Author, CallStatus, Segment, ToolCall, Trajectory

INLINE_CLOSING = ">>"
LONGEST_INLINE_CALL = 2000
"""In characters."""
_MALFORMED = (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError)


def stop_texts(mode: Mode) -> tuple[str, ...]:
    """The texts that end a tool call, at which the engine must pause."""
    return () if not mode.tools else (mode.call_markers.closing,) if mode.call_markers else ("=",)


def call_pattern(mode: Mode) -> re.Pattern[str]:
    """Inline, a call is <<name(arguments)=, or <<text= for the first tool's first argument."""
    if markers := mode.call_markers:
        opening, closing = re.escape(markers.opening), re.escape(markers.closing)
        return re.compile(f"{opening}(?P<json>(?:(?!{opening}).)*?){closing}", re.DOTALL)
    names, text = (
        "|".join(re.escape(t.called) for t in mode.tools),
        f"(?:(?!<<|>>).){{0,{LONGEST_INLINE_CALL}}}?",
    )
    return re.compile(rf"<<(?: *(?P<named>(?:{names})\({text}\)) *|(?! *(?:{names})\()(?P<bare>{text}))=")


def _parsed(found: re.Match[str], mode: Mode) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
    """The name, and the arguments by position and by name."""
    if mode.call_markers:
        call = json.loads(found["json"])
        name, arguments = call["name"], call.get("arguments", {})
        # Some models write the arguments as a string of JSON, as the OpenAI API does.
        return name, (), json.loads(arguments) if isinstance(arguments, str) else arguments
    if found["named"] is None:
        return mode.tools[0].called, [found["bare"].strip()], {}
    name, _, inside = found["named"][:-1].partition("(")
    try:
        node = ast.parse(found["named"], mode="eval").body
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            raise SyntaxError
        by_name = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        return name, [ast.literal_eval(argument) for argument in node.args], by_name
    except (ValueError, SyntaxError):
        # Small models leave out the quotes: <<calculator(2*3)=
        return name, [inside.strip()], {}


def _read(found: re.Match[str], mode: Mode) -> ToolCall:
    """Parses a call. The call is refused unless it names a tool of the mode, with arguments that fit its schema."""
    call = ToolCall(found[0])
    try:
        name, by_position, by_name = _parsed(found, mode)
        settings = next((tool for tool in mode.tools if tool.called == name), None)
        if settings is None:
            return replace(call, status=CallStatus.UNKNOWN_TOOL)
        call, tool = replace(call, tool=settings.name), load_tool(settings.name)
        arguments = dict(tool.signature.bind(*by_position, **by_name).arguments)
        tool.checked(arguments)
    except _MALFORMED:
        return replace(call, status=CallStatus.INVALID_ARGUMENT)
    return replace(call, arguments=json.loads(json.dumps(arguments)))


def timeout_of(call: ToolCall, mode: Mode) -> float:
    return next((tool.timeout for tool in mode.tools if tool.name == call.tool), 0)


def fee_of(call: ToolCall, mode: Mode) -> int:
    """A refused call has no effect, so it has no fee."""
    runs = call.ran or call.status is None
    return next((tool.cost for tool in mode.tools if runs and tool.name == call.tool), 0)


def next_call(mode: Mode, segments: Sequence[Segment], affordable: float) -> ToolCall | None:
    """The first call without an observation in what the model last wrote, refused if a guard stops it."""
    if not mode.tools:
        return None
    backwards = segments[::-1]
    observed = [*takewhile(lambda segment: segment.call, backwards)]
    written = [*takewhile(lambda segment: segment.author == Author.MODEL, backwards[len(observed) :])]
    found = [*call_pattern(mode).finditer("".join(segment.text for segment in written[::-1]))]
    if len(found) <= len(observed):
        return None
    call = _read(found[len(observed)], mode)
    if observed:
        return replace(call, status=CallStatus.UNREAD_RESULT)
    spent = sum(segment.call.ran for segment in segments if segment.call) >= mode.call_limit
    if call.status is None and (spent or fee_of(call, mode) >= affordable):
        return replace(call, status=CallStatus.CALLS_SPENT)
    return call


def observation(call: ToolCall, mode: Mode) -> str:
    """What the model reads after a call that has run or was refused."""
    said = {CallStatus.OK: call.result, CallStatus.ERROR: f"{call.status}: {call.result}"}
    text = said.get(call.status or CallStatus.OK, str(call.status))
    if markers := mode.call_markers:
        return markers.before_result + inert_result(text) + markers.after_result
    # The closing is escaped together with the result, since it could complete a marker.
    return inert_result(re.sub(r"([<>])(?=\1)|(>)\Z", r"\1\2 ", text) + INLINE_CLOSING)


class Place(NamedTuple):
    """Where a reply stands in its plan. A mode that is not a plan has one step."""

    step: Mode
    segments: tuple[Segment, ...]
    """The segments written in this step."""
    start: int
    """The cost that does not count towards the step's cap: what came before it, and its tools' fees."""
    following: Mode | None


def is_handover(segment: Segment) -> bool:
    return segment.opens_turn and segment.author == Author.FORCED


def place_in(mode: Mode, so_far: Trajectory, head_tokens: int) -> Place:
    starts = [index + 1 for index, segment in enumerate(so_far.segments) if is_handover(segment)]
    own = Trajectory(so_far.segments[max(starts, default=0) :])
    step, *later = mode.each_step[len(starts) :]
    before = so_far.tokens - own.tokens if starts else head_tokens
    return Place(step, own.segments, before + own.fees, later[0] if later else None)


def handover(step: Mode, lang: str, task: str) -> tuple[str, str]:
    """The end token of the turn before, which the model writes, and the forced turn that asks for `step`."""
    if (chat := step.chat_format) is None:
        raise UserError(f"the step '{step.name}' needs a model whose chat template can be read.")
    return chat.end, chat.before_user + step.instruction_in(lang, task) + chat.after_user
