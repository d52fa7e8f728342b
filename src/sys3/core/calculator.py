"""The built-in tool: exact arithmetic on a parsed expression, within limits on every number's size."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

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
