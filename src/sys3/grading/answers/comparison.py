"""Whether two answers are the same. The gold answer's kind chooses how: as text, as numbers or as formulas."""

import re
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from math import gcd

from sys3.core.processes import WorkerPool
from sys3.core.progress import warn
from sys3.grading.answers.numbers import (
    FRACTION,
    MEASURE,
    NUMBER_IN_WORDS,
    ORDINALS,
    UNIT_NAMES,
    Quantity,
    read_quantity,
    same_quantity,
    unit_name,
)
from sys3.grading.answers.passages import FUNCTION, MAX_ANSWER_CHARACTERS, read_passage, simplified, values_in
from sys3.grading.answers.text import ASKS_FOR_AN_ORDER, as_json, same_text

CPU_SECONDS = 1.0
"""What math-verify may spend on one pair of formulas."""
_MATH_VERIFY = WorkerPool("sys3.grading.answers.symbolic:serve", str(CPU_SECONDS), size=1)

LETTER = re.compile(r"[A-Za-d]|\([A-Za-z]\)|[A-Z]\)")
_ONLY_INTRODUCES = re.compile(
    r"(?:(?:\w+ ){0,2}\w+ ?=|.*\b(?:is|are|was|were|has|have))? ?(?:about|approximately|around|US|Rs|USD|EUR)?[\W_]*",
    re.I,
)
_NAMES_SOMETHING = re.compile(
    r"\b(?:BCE?|AD|CE|[A-Z][a-z]{2,}|(?:in|de)crease|gain|loss|profit|(?:north|south|east|west)\w*"
    r"|more|less|fewer|higher|lower|faster|slower|left|right|up|down|above|below|before|after|earlier|later|ago)\b"
)
"""A word after a number that is no unit, so that the number alone is not the answer."""
_MATH_NOTATION = re.compile(r"\\[a-z]{2}|[\^√π∞]")
_NOT_A_FORMULA = re.compile(
    r"""[^\W\d_]{3}|[^\x00-\x7f±≤≥≠≈∪°÷α-ω]|["'\#@?\n]  # a word, or a character of text
    | [a-zA-Z]\d | \d\.\d+\.\d | [-+*/]$                  # a code, such as B2, 4.2.1 or C++
    | \d[ ]\d(?!\d*/) | ^[A-Z](?:,[ ]?[A-Z])+$            # numbers in a row, or options' letters
    | ^\d+(?:-\d+|([-/:])\d+(?:\1\d+)+)$                  # a range or a date
    | ^[a-zA-Z](?:[ ]?[-/,>][ ]?[a-zA-Z]){2,}$           # a path or an order, such as A-C-B
    | \d:\d+:\d | ^\d\d:\d\d$                            # a duration""",
    re.VERBOSE,
)
_WORDS_OF_A_FORMULA = re.compile(rf"(?<![a-z]){FUNCTION}| (?:or|and|hoặc|và) |(?<=[-+\d ])[abcxyz]{{3}}\b")
_IS_CALCULATED = re.compile(r"[-+*/=<>±≤≥≠,;:(!|÷]|^[\d.]* ?[a-zA-Zα-ω]$")
_CLOCK = re.compile(
    r"(?:at )?(?P<hour>[01]?\d|2[0-4])(?:[:.](?P<minute>[0-5]\d)(?::00)?)?(?: o'clock)? ?(?P<half>[ap]m|in the \w+)?",
    re.IGNORECASE,
)


class Kind(Enum):
    LETTER = auto()
    NUMBER = auto()
    FORMULA = auto()
    TEXT = auto()


@lru_cache(maxsize=16384)
def cleaned(answer: str) -> str:
    """The answer without its markup, its closing full stop, and the dollar signs around it."""
    text = re.sub(r"(?<=\d) x (?=\d)", " * ", simplified(answer)).removesuffix(".").strip("* ")
    return text.strip("$ ") if text.startswith("$") and text.endswith("$") else text


def _is_amount(text: str, quantity: Quantity) -> bool:
    """True for 5 kg and about $5. False for Voyager 2, at least 5, 14 October and Seven Samurai."""
    if NUMBER_IN_WORDS.match(text):
        has_a_measure = quantity.unit and quantity.unit.issubset(UNIT_NAMES)
        return bool(has_a_measure or not quantity.after) and text.lower() not in ORDINALS
    names = [word for word in _NAMES_SOMETHING.findall(quantity.after) if unit_name(word) not in UNIT_NAMES]
    is_code = re.match("[a-z]{5}", quantity.after) and not quantity.unit.issubset(UNIT_NAMES)
    return bool(_ONLY_INTRODUCES.fullmatch(quantity.before)) and not names and not is_code


@lru_cache(maxsize=16384)
def kind_of(gold: str, lang: str) -> Kind:
    """Chooses how an answer is found and compared. A time of day counts as a formula, and a date as text."""
    if len(gold) > MAX_ANSWER_CHARACTERS:
        return Kind.TEXT
    if gold.isdecimal():  # 0110 is a code, but contests pad their answers to three digits
        return Kind.TEXT if gold[0] == "0" and len(gold) > 3 else Kind.NUMBER
    text = cleaned(gold)
    if LETTER.fullmatch(text):
        return Kind.LETTER
    if _CLOCK.fullmatch(text) and re.search("[:a-zA-Z]", text):
        return Kind.FORMULA
    if quantity := read_quantity(text, lang):
        return Kind.NUMBER if _is_amount(text, quantity) else Kind.TEXT
    if as_json(text) is not None and not re.fullmatch(r"\[[^,\[]+,[^,]+\]", text):
        return Kind.TEXT  # but [2, 5] may be an interval
    if _MATH_NOTATION.search(text) or re.fullmatch(r"[\dA-F]+_\{?\d+\}?", text):
        return Kind.FORMULA
    bare = _WORDS_OF_A_FORMULA.sub("(", text)
    is_formula = _IS_CALCULATED.search(bare) and re.search(r"\w", text) and not _NOT_A_FORMULA.search(bare)
    return Kind.FORMULA if is_formula else Kind.TEXT


# Equations. A name before the answer, as in m + n = 13, is no part of it.

_RELATION = re.compile(r"[<>≤≥≠]|!=|\\(?:[lgn]eq?|[lg]t|in|equiv)(?![a-z])|\b(?:or|and|not|hoặc|và)\b|;")
_NESTED = re.compile(r"\([^()]*\)|\{[^{}]*\}|(?<=\d),(?=\d)")
_VARIABLE = re.compile(r"[a-zA-Z](?:_\{?\w+\}?)?|\\[a-z]+")
_NAME = re.compile(rf"(?:{_VARIABLE.pattern})(?:\([a-z]\))?")


def _is_arithmetic(text: str) -> bool:
    """True for arithmetic that is left undone, such as 2 + 3."""
    has_only_numbers = re.fullmatch(r"(?:[-+*/÷:$(){}\d., ]|\\div|\\frac|\\%)+", text)
    return bool(has_only_numbers and re.search(r"[\d)}] ?(?:[-+*÷(]|\\div)", text))


def _sides(text: str) -> list[str]:
    """The sides of one equation or chain of them. A list of equations, or an inequality, stays whole."""
    outside, count = text, 1
    while count:
        outside, count = _NESTED.subn(lambda nested: " " * len(nested[0]), outside)
    if "=" not in outside or _RELATION.search(outside) or "," in outside.rpartition("=")[0]:
        return [text]
    cuts = [-1, *(equals.start() for equals in re.finditer("=", outside)), len(text)]
    sides = [text[start + 1 : end].strip() for start, end in pairwise(cuts)]
    return [text] if sides[-2].isdecimal() and sides[-1].isdecimal() and sides[-2] != sides[-1] else sides


def _without_names(answer: str, gold: str) -> tuple[str, str] | None:
    """What is left to compare of m + n = 13 and 13. None for y = 6 and x = 6, which name different things."""
    given, wanted = _sides(answer), _sides(gold)
    if len(wanted) == 1 and _is_arithmetic(gold) and "\\frac" not in gold:
        return max(given, key=len), gold
    if len(wanted) == 1:
        return (answer if "=" in gold or _RELATION.search(gold) else given[-1]), gold
    if not _NAME.fullmatch(wanted[0]):
        return answer, gold
    if len(given) == 1 or given[0] == wanted[0]:
        return given[-1], wanted[-1]
    if _VARIABLE.fullmatch(given[0]) and _VARIABLE.fullmatch(wanted[0]):
        return (answer, gold) if wanted[0] in given[-1] else None
    is_named = _NAME.fullmatch(given[0]) or re.fullmatch(r"[^\W\d]{3}[\w ]*", given[0])
    return (given[-1], wanted[-1]) if is_named else (answer, gold)


def _exact_or_rounded(answer: str, gold: str) -> str:
    """One side of 1/3 ≈ 0.33: the one that is written as the gold answer is."""
    exact, _, rounded = (side.strip() for side in answer.partition("≈"))
    if _RELATION.search(answer) or exact.isdecimal():
        return answer
    return rounded if not exact or _NAME.fullmatch(exact) or not re.search(r"[/\\^√π]", gold) else exact


# Answers with a structure. Each comparison gives None unless both answers have that structure.

_IN_A_BASE = re.compile(
    r"(?P<sign>-?)(?P<prefix>0[xbo])?0*(?P<digits>[0-9a-f]+)(?:_\{? ?(?P<base>\d\d?)\}?)?"
)
_BASES = {"0x": 16, "0b": 2, "0o": 8}
_BASE_NAMES = {16: "hex", 2: "binary", 8: "octal"}
_LITERAL = re.compile(r"-?(?:0x[\da-f]+|0b[01]+|0o[0-7]+|[1-9]\d*)")
_ITEM_BOUNDARY = re.compile(r"[(\[{]|[)\]}]|[,;]? (?:or|and|hoặc|và) |[,;]")


def _hours(time: re.Match[str], half_may_be_missing: bool) -> set[int]:
    """The hours of the day that a time can mean."""
    hour = int(time["hour"])
    if time["half"]:
        return {hour % 12 + (0 if time["half"].lower() in ("am", "in the morning") else 12)}
    is_ambiguous = half_may_be_missing and hour <= 12 and not time["hour"].startswith("0")
    return {hour % 12, hour % 12 + 12} if is_ambiguous else {hour % 24}


def _same_time(answer: str, gold: str) -> bool | None:
    """A missing am or pm is passed over, as a missing unit is."""
    given, wanted = _CLOCK.fullmatch(answer), _CLOCK.fullmatch(gold)
    if not given or not wanted:
        return None
    has_half = bool(given["half"] or wanted["half"])
    if not has_half and not (":" in answer and ":" in gold):
        return None
    if answer.isdecimal() or gold.isdecimal():
        same_hour = int(given["hour"]) == int(wanted["hour"])
    else:
        same_hour = bool(_hours(given, has_half) & _hours(wanted, has_half))
    return same_hour and int(given["minute"] or 0) == int(wanted["minute"] or 0)


def _same_in_a_base(answer: str, gold: str, question: str) -> bool | None:
    """For numbers of which at least one names its base, as 0x7e and 52_8 do. All three are in lower case."""
    given, wanted = _IN_A_BASE.fullmatch(answer), _IN_A_BASE.fullmatch(gold)
    if not given or not wanted:
        return None
    base, gold_base = (_BASES.get(one["prefix"]) or int(one["base"] or 0) for one in (given, wanted))
    if not base and not gold_base:
        return None
    is_asked_for = re.search(rf"base.?{base}\b|{_BASE_NAMES.get(base, '$^')}", question)
    same_base = base in (0, gold_base) or (not gold_base and bool(given["prefix"] or is_asked_for))
    if same_base and given.group("sign", "digits") == wanted.group("sign", "digits"):
        return True
    # A literal of a program, such as 0x7e, is just a number.
    are_literals = _LITERAL.fullmatch(answer) and _LITERAL.fullmatch(gold)
    return bool(are_literals) and int(answer, 0) == int(gold, 0) and answer not in question


def _items(text: str) -> tuple[str, list[str]]:
    """The brackets around a list, tuple, set or interval, and its items."""
    text = text.replace("\\{", "{").replace("\\}", "}")
    depth, cuts = 0, {0: [0], 1: [1]}
    is_bracketed = text[0] in "([{"
    for boundary in _ITEM_BOUNDARY.finditer(text):
        depth += (boundary[0] in "([{") - (boundary[0] in ")]}")
        is_bracketed = is_bracketed and (depth > 0 or boundary.end() == len(text))
        is_inside_a_number = ", " in text and re.match(r"\d,\d", text[max(0, boundary.start() - 1) :])
        if boundary[0] not in "()[]{}" and depth in cuts and not is_inside_a_number:
            cuts[depth] += boundary.span()
    edges = [*cuts[is_bracketed], len(text) - is_bracketed]
    items = [text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return (text[0] + text[-1]) * is_bracketed, items


def _same_items(answer: str, gold: str, lang: str, question: str) -> bool | None:
    """A few solutions may come in any order, but a sequence may not."""
    (brackets, given), (gold_brackets, wanted) = _items(answer), _items(gold)
    if len(given) < 2 or len(wanted) < 2 or "±" in answer + gold:
        return None
    if re.search(r"[<>≤≥]|\\[lg]e", gold) and (" or " in answer) != (" or " in gold):
        return False
    if len(given) != len(wanted) or (brackets and gold_brackets and brackets != gold_brackets):
        return False
    has_several_names = len({item.partition("=")[0].strip() for item in wanted if "=" in item}) > 1
    is_sequence = len(wanted) > 4 or len(set(wanted)) < len(wanted) or ASKS_FOR_AN_ORDER.search(question)
    is_ordered = gold_brackets or has_several_names or is_sequence or kind_of(wanted[0], lang) is Kind.TEXT
    if is_ordered and gold_brackets != "{}" and not (has_several_names and "=" in answer):
        return all(same_answer(*pair, lang) for pair in zip(given, wanted, strict=True))
    return all(any(same_answer(item, gold_item, lang) for item in given) for gold_item in wanted)


# Numbers and formulas. An answer of the right value is still wrong if it hands the question back.

_OPERAND = re.compile(r"\d+(?:\.\d*[1-9])?(?=(\.?0*))\1|(?<![a-zA-Z])[a-zA-Z]{1,2}(?![a-zA-Z])|%")
_BRACKETED_SUM = re.compile(r"\([^()]+[-+][^()]+\)")
_INNER_SIGN = re.compile("(?<=.)[-+]")
_OPERATOR_TO_APPLY = re.compile(r"\||\\(?:[lr]floor|[lr]ceil|int|lim|sum|prod)|\\frac\{d\}")
_PLAIN_NUMBER = re.compile(r"[^/\\^]*(?<!e\d)(?<!e[-+]\d)")
_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<![\d,]) | (?!\d)")
_THREE_STOREY_POWER = re.compile(r"\d(?: ?\^[ {(]*\d+){3}")


def _operands(text: str) -> list[str]:
    """A formula's numbers and variables, which stay the same when its terms change places."""
    return sorted(found[0].removesuffix(found[1] or "") for found in _OPERAND.finditer(text))


def _is_handed_back(answer: str, gold: str, lang: str, question: str) -> bool:
    """Whether an answer of the right value leaves the question's work undone, as 2^10 for "What is 2^10?"."""

    def has_more(pattern: re.Pattern[str]) -> bool:
        return len(pattern.findall(answer)) > len(pattern.findall(gold))

    if _OPERATOR_TO_APPLY.search(answer) and not _OPERATOR_TO_APPLY.search(gold):
        return True
    given, wanted = _operands(answer), _operands(gold)
    if given == wanted and not has_more(_BRACKETED_SUM):  # it is the gold answer, rearranged
        return False
    fraction = FRACTION.fullmatch(answer)
    top, bottom = (int(part.replace(".", "") or 0) for part in fraction.groups()) if fraction else (1, 2)
    if top and bottom and top % bottom == 0:  # 408/24
        return True
    formulas = values_in(read_passage(question[-2 * MAX_ANSWER_CHARACTERS :]))
    asked = [side for formula in formulas for side in _sides(formula.text) if side]
    if given in map(_operands, asked) and wanted not in map(_operands, asked):  # the question's own formula
        return True
    if _is_arithmetic(gold):  # the question asks for an expression, such as a product of primes
        bases, gold_bases = (set(_operands(re.sub(r"\^\{?\d+", "", text))) for text in (answer, gold))
        return bool(question) and bases != gold_bases
    copied = [operand for operand in given if operand in _operands(simplified(question))]
    words = re.findall(r"[^\W\d]{2,}", question)
    is_bare_calculation = 0 < len(words) <= 6 and not re.search(r"[a-z].*= ?\d", question)
    if read_quantity(answer, lang) and gcd(top, bottom) == 1:  # 7/2 for "What is 7 divided by 2?"
        return bool(fraction) and is_bare_calculation and copied == given
    if kind_of(gold, lang) is Kind.NUMBER and not fraction:  # a formula in place of its value
        return is_bare_calculation or len(copied) >= min(2, len(given))
    # Any longer form, where the question was to simplify a formula. But x > 5 is just another way to write a range.
    is_longer = (
        fraction
        or has_more(_BRACKETED_SUM)
        or has_more(_INNER_SIGN)
        or len("".join(given)) > len("".join(wanted))
    )
    if not is_longer or (_RELATION.search(answer) and not _RELATION.search(gold)):
        return False
    return any(same_answer(gold, formula, lang) for formula in sorted(asked, key=len)[-3:])


def _could_be_a_number(answer: str) -> bool:
    """False for a list, a hedge, prose, a variable, and arithmetic that is left undone."""
    if not re.search(r"\d", answer) or re.search(r"[,;=<>≤≥≠≈±]|(?<![\\a-zA-Z])(?!sqrt)[^\W\d_]{2}", answer):
        return False
    has_a_variable = re.search(r"[a-df-hj-zA-Z]", re.sub(r"\\[a-zA-Z]+|sqrt", "", answer))
    return not has_a_variable and not _is_arithmetic(answer)


@lru_cache(maxsize=16384)
def symbolically_equal(answer: str, gold: str) -> bool:
    for _ in range(2):  # the second try has a fresh worker
        with suppress(EOFError, OSError):
            is_equal = _MATH_VERIFY.ask((answer, gold))
            if is_equal is None:
                warn(f"{answer[:60]!r} passed the grading limit of {CPU_SECONDS:g} s and counts as wrong.")
            return bool(is_equal)
    warn(f"{answer[:60]!r} crashed math-verify and counts as wrong.")
    return False


def _exact(number: Quantity) -> str:
    """The number as an integer or a LaTeX fraction, since math-verify misreads separators and units."""
    value = max(number.values, key=abs)
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _same_number(number: Quantity, gold: Quantity, lang: str, question: str) -> bool:
    if not same_quantity(number, gold, question):
        return False
    is_plain = _PLAIN_NUMBER.fullmatch(number.written) and _PLAIN_NUMBER.fullmatch(gold.written)
    if is_plain and (number.values & gold.values or number.scale or gold.scale):
        return True
    given, wanted = (quantity.written + "%" * quantity.percent for quantity in (number, gold))
    return not _is_handed_back(given, wanted, lang, question)


def _same_mathematics(answer: str, gold: str, lang: str, question: str) -> bool:
    """Compares numbers, then spellings, then lists item by item. math-verify is slow, so it comes last."""
    number, gold_number = read_quantity(answer, lang), read_quantity(gold, lang)
    if number and gold_number:
        return _same_number(number, gold_number, lang, question)
    if number and re.fullmatch(r"-?\d+,\d+", gold):
        # An English file saved by a European spreadsheet. As a list it could equal no single number.
        return Fraction(gold.replace(",", ".")) in number.values
    if _SPACE_OUTSIDE_NUMBERS.sub("", answer).lower() == _SPACE_OUTSIDE_NUMBERS.sub("", gold).lower():
        return True
    if (same_items := _same_items(answer, gold, lang, question)) is not None:
        return same_items
    # math-verify would read "east" as a product that equals "seat", and "3 4" as 7.
    if not number and kind_of(answer, lang) is Kind.TEXT:
        return "," in gold and not gold_number and same_text(answer, gold, lang)
    units = {unit_name(unit[1]) for text in (answer, gold) if (unit := re.search(rf" ({MEASURE})$", text))}
    if (
        len(units) > 1
        or (gold_number and not _could_be_a_number(answer))
        or _THREE_STOREY_POWER.search(answer)
    ):
        return False
    if "ln" in answer + gold:  # programs write the natural logarithm as log
        answer, gold = (re.sub(r"log(?!_)", "ln", text) for text in (answer, gold))
    is_equal = symbolically_equal(
        _exact(number) if number else answer, _exact(gold_number) if gold_number else gold
    )
    return is_equal and not (question and _is_handed_back(answer, gold, lang, question))


def same_answer(answer: str, gold: str, lang: str = "en", question: str = "") -> bool:
    """Whether a whole answer means the gold answer, and does more than hand the question back."""
    if answer == gold:
        return bool(gold.strip())
    kind = kind_of(gold, lang)
    if (answer + gold).isascii() and answer.isdecimal() and gold.isdecimal():  # the commonest case, for speed
        return kind is Kind.NUMBER and answer.lstrip("0") == gold.lstrip("0")
    if kind is Kind.TEXT and same_text(answer.strip(), gold.strip(), lang, question):
        return bool(gold.strip())
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARACTERS:
        return False
    answer, gold = cleaned(answer), cleaned(gold)
    if kind is not Kind.TEXT and "≈" in answer and "≈" not in gold:
        answer = _exact_or_rounded(answer, gold)
    if kind is not Kind.TEXT and ("=" in answer or "=" in gold):
        answer, gold = _without_names(answer, gold) or ("", "")
    if not answer or not gold:
        return False
    if (same_time := _same_time(answer, gold)) is not None:
        return same_time
    if (same_digits := _same_in_a_base(answer.lower(), gold.lower(), question.lower())) is not None:
        return same_digits
    if kind is Kind.LETTER and LETTER.fullmatch(answer.upper()):
        return answer.strip("()").upper() == gold.strip("()").upper()
    return kind is not Kind.TEXT and _same_mathematics(answer, gold, lang, question)


def plainly_spelt(answer: str, lang: str) -> str:
    """The answer without markup. A whole number, such as $1,000.00, is given as its digits alone."""
    text = cleaned(answer)
    number = read_quantity(text, lang) if kind_of(text, lang) is Kind.NUMBER else None
    if not number or len(number.values) > 1 or not number.unit <= {"$", "₫", "%"}:
        return text
    [value] = number.values
    return str(value) if value.denominator == 1 else text


def answers_agree(one: str, other: str, lang: str = "en") -> bool:
    """Whether two whole short answers are equal, where neither is the gold answer: 0.50 agrees with 1/2."""
    return same_answer(one, other, lang) and same_answer(other, one, lang)


def group_answers(answers: Iterable[str | None], lang: str = "en") -> list[str | None]:
    """Replaces each answer by the first answer that agrees with it, so that `==` compares the results."""
    first_spellings: list[str] = []
    grouped: list[str | None] = []
    for answer in answers:
        first = next((seen for seen in first_spellings if answer and answers_agree(answer, seen, lang)), None)
        if answer and first is None:
            first_spellings.append(answer)
        grouped.append(first or answer or None)
    return grouped
