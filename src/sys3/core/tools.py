"""Tools: typed Python functions that a mode may call, and the built-in calculator. A signature is the schema."""

import ast
import asyncio
import inspect
import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Context
from fractions import Fraction
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, NotRequired, get_type_hints

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PydanticUserError,
    TypeAdapter,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from sys3.core.processes import READY, WorkerPool
from sys3.core.settings import Settings
from sys3.core.user_code import load_named
from sys3.errors import UserError
from sys3.types import CallStatus, ToolCall

LONGEST_EXPRESSION = 200
MOST_BITS = 1024
"""In a numerator or a denominator: about 300 digits."""
SHOWN_DIGITS = 8

_SIGNS = str.maketrans({"×": "*", "x": "*", "·": "*", "÷": "/", "−": "-", "^": "**", "$": ""})
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
_ALLOWED = re.compile(r"[0-9.+\-*/%()\s]+")


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if abs(exponent) * max(base.numerator.bit_length(), base.denominator.bit_length()) > 2 * MOST_BITS:
        raise OverflowError("the number is too large")
    return base**exponent.numerator if exponent.denominator == 1 else Fraction(math.pow(base, exponent))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            value = Fraction(source[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op, operand):
            value = _OPERATORS[type(op)](_value(operand, source))
        case ast.BinOp(left, op, right):
            value = Fraction(_OPERATORS[type(op)](_value(left, source), _value(right, source)))
        case _:
            raise SyntaxError
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MOST_BITS:
        raise OverflowError("the number is too large")
    return value


def calculator(expression: Annotated[str, Field(max_length=LONGEST_EXPRESSION)]) -> str:
    """Works out an expression of numbers, + - * / // % ** and brackets."""
    source = _LEADING_ZEROS.sub("", _THOUSANDS_COMMA.sub("", " ".join(expression.translate(_SIGNS).split())))
    try:
        if not _ALLOWED.fullmatch(source):
            raise SyntaxError
        value = _value(ast.parse(source, mode="eval").body, source)
    except SyntaxError:
        raise ValueError("use only numbers, + - * / and brackets") from None
    except ZeroDivisionError:
        raise ZeroDivisionError("division by zero") from None
    # A large number keeps all its whole digits, and its cents.
    digits = Context(prec=max(SHOWN_DIGITS, len(str(int(value))) + 2))
    return f"{digits.divide(value.numerator, value.denominator).normalize(digits):f}"


BUILT_IN_TOOLS = {"calculator": calculator}
MOST_CALLS_AT_ONCE = 16
"""For each of a user's tools. Each running call takes a process."""
LONGEST_RESULT = 100_000
"""In characters."""
ERRORS_ABOUT_THE_ARGUMENTS = (ValueError, ArithmeticError, LookupError)
"""The model reads these errors' messages. Of any other it reads only the type, since the message may hold a secret."""


class ToolSettings(Settings):
    name: str
    """calculator, module:function or file.py:function."""
    cost: NonNegativeInt = 0
    """Tokens charged for each call that runs, beside those of its result."""
    timeout: PositiveFloat = 10.0
    """Seconds."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _names_a_function(self) -> "ToolSettings":
        if self.name not in BUILT_IN_TOOLS and ":" not in self.name:
            raise ValueError(f"a tool is calculator, module:function or file.py:function, not '{self.name}'")
        return self

    @property
    def called(self) -> str:
        """The name that the model writes."""
        return self.name.rpartition(":")[2]


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    description: str
    signature: inspect.Signature
    validator: TypeAdapter[Any]

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Converts arguments to the function's own types. Raises ValueError unless they fit the schema."""
        return self.validator.validate_json(json.dumps(arguments, allow_nan=False), strict=True)


@cache
def load_tool(name: str) -> Tool:
    if name.startswith("__main__:"):
        raise UserError(
            f"the tool '{name}' runs in a process of its own, so it needs a module or file of its own."
        )
    function = BUILT_IN_TOOLS.get(name) or load_named(name, "tool")
    try:
        signature, hints = inspect.signature(function), get_type_hints(function, include_extras=True)
        fields = {}
        for key, parameter in signature.parameters.items():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if key not in hints or not by_name:
                raise UserError(f"the tool '{name}' needs a name and a type for its parameter '{parameter}'.")
            fields[key] = hints[key] if parameter.default is parameter.empty else NotRequired[hints[key]]
        arguments = TypedDict("arguments", fields)  # type: ignore[misc]
        validator: TypeAdapter[Any] = TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
        validator.json_schema()
    except (TypeError, ValueError, NameError, PydanticUserError) as error:
        cause = str(error).partition(". ")[0]
        raise UserError(f"the tool '{name}' must be a function whose types JSON can hold: {cause}.") from None
    summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
    return Tool(function, " ".join(summary.split()), signature, validator)


def tool_schema(settings: ToolSettings) -> dict[str, Any]:
    """The tool's JSON schema, in the form that chat templates take."""
    tool = load_tool(settings.name)
    parameters = {key: value for key, value in tool.validator.json_schema().items() if key != "title"}
    function = {"name": settings.called, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _outcome(call: ToolCall) -> tuple[CallStatus, str]:
    try:
        tool = load_tool(call.tool)
        value = tool.function(**tool.checked(call.arguments))
        value = asyncio.run(value) if inspect.iscoroutine(value) else value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except ERRORS_ABOUT_THE_ARGUMENTS as error:
        return CallStatus.ERROR, str(error)
    except BaseException as error:
        return CallStatus.ERROR, type(error).__name__
    return CallStatus.OK if len(text) <= LONGEST_RESULT else CallStatus.TOO_LONG, text


def serve_calls(parent: Connection, name: str) -> None:
    """The main function of a tool's worker process."""
    load_tool(name)
    parent.send(READY)
    while True:
        parent.send(_outcome(parent.recv()))


@cache
def _workers(name: str, folder: Path) -> WorkerPool:
    """Each working folder has its own pool, since a tool's file may have a relative path."""
    return WorkerPool(f"{__name__}:serve_calls", name, size=MOST_CALLS_AT_ONCE)


def _outcome_in_worker(call: ToolCall, timeout: float) -> tuple[CallStatus, str]:
    try:
        return _workers(call.tool, Path.cwd()).ask(call, timeout)
    except TimeoutError:
        return CallStatus.TIMEOUT, ""
    except (EOFError, OSError, UserError):
        return CallStatus.ERROR, "the tool's process ended"


def run_call(call: ToolCall, timeout: float) -> ToolCall:
    """Runs the call, and returns it with its status and raw result. A call that was refused is not run."""
    if call.status:
        return call
    # The built-in tools are quick and have no effects.
    status, text = _outcome(call) if call.tool in BUILT_IN_TOOLS else _outcome_in_worker(call, timeout)
    return replace(call, status=status, result=text[:LONGEST_RESULT].encode(errors="replace").decode())
