"""The task `tool_call`: the reply must make the reference's calls, in any order, or rightly make none."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from scipy.optimize import linear_sum_assignment

from sys3.errors import UserError
from sys3.grading.base import TaskScorer, named
from sys3.grading.json import canonical, json_in, read_json
from sys3.types import Problem

NO_CALLS = "[]"
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    lists_choices: bool = False
    """True for a gold in BFCL's form: each argument is a list of accepted values, and "" makes it optional."""


def _call(data: Any) -> Call:
    if isinstance(data, dict) and isinstance(data.get("function"), dict):
        data = data["function"]
    if isinstance(data, dict) and isinstance(data.get("name"), str):
        arguments = data.get("arguments", data.get("parameters"))
        if isinstance(arguments, str):
            arguments = read_json(arguments or "{}")
        if isinstance(arguments, dict) or data.keys() <= {"name"}:
            return Call(data["name"], arguments or {})
    elif isinstance(data, dict) and len(data) == 1:
        ((name, arguments),) = data.items()
        if isinstance(arguments, dict) and all(isinstance(value, list) for value in arguments.values()):
            return Call(name, arguments, lists_choices=True)
    raise ValueError('a call needs a "name", and an object as its "arguments"')


def _parameters(problem: Problem, name: str) -> Mapping[str, Any]:
    """The schema of each of a tool's parameters."""
    functions = (tool.get("function", tool) for tool in problem.tools)
    function: Mapping[str, Any] = next((each for each in functions if each.get("name") == name), {})
    properties = (function.get("parameters") or {}).get("properties") or {}
    return {key: schema for key, schema in properties.items() if isinstance(schema, Mapping)}


def _tagged_call(problem: Problem, written: str) -> Call:
    """What stands inside <tool_call>: JSON, or the XML that Qwen3-Coder and Qwen3.5 write."""
    if not (function := _XML_FUNCTION.fullmatch(written)):
        return _call(read_json(written))
    arguments = dict(_XML_PARAMETER.findall(function[2]))
    for key, text in arguments.items():
        if _parameters(problem, function[1]).get(key, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[key] = read_json(text.lower() if text in ("True", "False") else text)
    return Call(function[1], arguments)


def _written_calls(problem: Problem, text: str) -> list[Call]:
    """Calls in <tool_call> tags, or as plain JSON. Raises ValueError for any other text."""
    if tagged := text.split("<tool_call>")[1:]:
        return [_tagged_call(problem, written.partition("</tool_call>")[0]) for written in tagged]
    data = json_in(text)
    if isinstance(data, dict) and "tool_calls" in data:
        data = data["tool_calls"] or []
    return [_call(each) for each in (data if isinstance(data, list) else [data])]


def _plain(text: str) -> str:
    return re.sub(r"[\s,_]", "", text.casefold().replace("**", "^"))


def _is_accepted(value: Any, accepted: Any) -> bool:
    """BFCL's comparison. Objects list choices at every depth, and case and spacing do not count."""
    if isinstance(accepted, dict) and isinstance(value, dict):
        choices = {key: each if isinstance(each, list) else [each] for key, each in accepted.items()}
        return value.keys() <= choices.keys() and all(
            any(_is_accepted(value[key], choice) for choice in each) if key in value else "" in each
            for key, each in choices.items()
        )
    if isinstance(accepted, list) and isinstance(value, list):
        return len(value) == len(accepted) and all(map(_is_accepted, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        return _plain(value) == _plain(accepted)
    return canonical(value) == canonical(accepted)


def _same_call(problem: Problem, call: Call, reference: Call) -> bool:
    if reference.lists_choices:
        # OpenAI's API allows no dot in a name, so BFCL's are often sent with underscores.
        is_named = call.name in (reference.name, reference.name.replace(".", "_"))
        return is_named and _is_accepted(call.arguments, reference.arguments)
    defaults = {
        key: each["default"] for key, each in _parameters(problem, call.name).items() if "default" in each
    }
    given, wanted = (canonical({**defaults, **each.arguments}) for each in (call, reference))
    return call.name == reference.name and given == wanted


class ToolCallScorer(TaskScorer):
    def answer_in(self, problem: Problem, text: str) -> str | None:
        is_tagged = "<tool_call>" in text
        try:
            calls = _written_calls(problem, text)
        except ValueError:
            return None if is_tagged else NO_CALLS
        # A server would hand a call without its tags to the client as text, and no tool would run.
        if any(call.lists_choices or (problem.tools and not is_tagged) for call in calls):
            return None
        return canonical(sorted(({"name": c.name, "arguments": c.arguments} for c in calls), key=canonical))

    def same(self, problem: Problem, answer: str, reference: str) -> bool:
        calls, wanted = [Call(**call) for call in read_json(answer)], _written_calls(problem, reference)
        if len(calls) != len(wanted) or not calls:
            return len(calls) == len(wanted)
        # One call may fit several of the reference's, so the calls are paired by a maximum matching.
        matches = [[_same_call(problem, call, each) for each in wanted] for call in calls]
        pairs = zip(*linear_sum_assignment(matches, maximize=True), strict=True)
        return all(matches[row][column] for row, column in pairs)

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in (problem for problem in problems if problem.answer):
            try:
                _written_calls(problem, problem.answer)
            except ValueError as error:
                raise UserError(
                    f"{named(problem)}: its answer is not a tool call: {error}. Write it as "
                    '{"name": ..., "arguments": {...}}, as a list of those, or as [] where no call is right.'
                ) from None

    def verdict_inputs(self, problem: Problem) -> list[Any]:
        return [problem.answer, problem.tools]
