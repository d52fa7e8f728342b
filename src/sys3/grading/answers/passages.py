"""Reads a passage of a reply: strips its markup, and finds its sentences, its bold text and its values."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from sys3.grading.answers.numbers import FRACTION_IN_WORDS, NOT_A_UNIT, NUMBER, PERCENT, UNIT, in_digits

MAX_ANSWER_CHARACTERS = 1000
# Words that every reader looks for.
OR = (
    r"(?:and/)?(?:or|hoặc|hay)(?: (?:maybe|perhaps|possibly|else|it is|là|có thể là))?|maybe|perhaps|possibly"
)
HEDGE = re.compile(rf"\b(?:{OR})\b", re.IGNORECASE)
NEGATION = re.compile(
    r"\b(?:not|cannot|never|neither|none|wrong|incorrect|unsure|if|whether|rule[sd]? out|eliminat(?:e[sd]?|ing)"
    r"|fails?|rather than|instead of|unlike|no longer|không|sai)\b|n't\b",
    re.IGNORECASE,
)
CONCLUSION = re.compile(
    r"\b(?:so|then|thus|hence|therefore|leaving|mean(?:s|ing)|which (?:is|rounds|gives)|nên|vậy)\b",
    re.IGNORECASE,
)
FUNCTION = r"(?:sqrt|(?:arc|a)?(?:sin|cos|tan)|cot|sec|csc|log|ln|exp|pi)(?![a-z])"
_OPEN, _CLOSE, _BOLD = "\x01", "\x02", "\x03"
"""Control characters that keep the place of a formula's ends and of bold text while the markup is stripped."""
SENTENCE_END = re.compile(
    rf"[.!?](?<!\b[DM][rs]\.)(?<!\bMrs\.)(?<!\b[SM]t\.)(?:\s|$)|\n(?<![:\n]\n)(?!\n*{_OPEN})|<[/|]\w"
)
"""A formula on a line of its own, and whatever follows a colon, go on with the sentence before."""

_IN_BRACES = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
_BRACES = rf"\{{{_IN_BRACES}\}}"
"""A group in braces, up to three deep."""
_STYLE = rf"\\(?:math(?:bf|it|sf)|boldsymbol|bm|textbf|underline|boxed) ?\{{({_IN_BRACES})\}}"
_SHORT_SCALES = {"K": "thousand", "M": "million", "B": "billion"}
_SIGNS = str.maketrans({"−": "-", "–": "-", "‐": "-", "×": "*", "·": "*", "⁄": "/", "’": "'", "\u200b": ""})

_Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]
_UNICODE: _Rewrites = [
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),  # or 2½ would become 21/2
    ("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^{\g<0>}"),
    (r"(?<=[0-9])[₀-₉]+", r"_{\g<0>}"),
    ("º", "°"),
    ("¢", " cents"),
    ("″", '"'),
    ("(?s).+", lambda text: unicodedata.normalize("NFKC", text[0]).translate(_SIGNS)),
    # Beside words or numbers an emoji is decoration, but a grid may be made of nothing else.
    (r"[\u2705-\u2728\ufe0f\U0001f300-\U0001faff]+", lambda emoji: emoji[0] * _has_no_word(emoji.string)),
]
_LATEX: _Rewrites = [
    (r"\\\\", "\0"),  # a matrix's row break, kept from the rules on backslashes below
    (r"\\(?:left|right|displaystyle|[bB]igg?|[lL]arge|bf)(?![a-zA-Z])|\\! ?|\\[()\[\]]", ""),
    (r"\\(?:text)?color ?\{\w+\}", r"\\bm"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^ ?\{? ?\\circ(?: ?\})?|\\degree", "°"),
    (_STYLE, r"\1"),
    (_STYLE, r"\1"),  # one style inside another
    (r"\\bm(?![a-zA-Z])", ""),
    (rf"\\(?:text(?:it|rm|normal|tt|sf)?|math(?:rm|tt)|mbox) ?\{{({_IN_BRACES})\}}", r" \1"),
    (r"\\[,;: ]|\\q?quad|~(?<=\d~)", " "),
    (r"\\(?:times|cdot)(?![a-zA-Z])", "*"),
    (r"\\approx", "≈"),
    (r"\\pm(?![a-zA-Z])", "±"),
    (r"\\([$%_#&])", r"\1"),
    (r"\\(?:(?:long)?[rR]ightarrow|to)(?![a-zA-Z])", "→"),
    (r"\{([,.])\}", r"\1"),
    (r"\\frac ?(?:(\d)|\{ ?([^{}]*?) ?\}) ?(?:(\d)|\{ ?([^{}]*?) ?\})", r"\\frac{\1\2}{\3\4}"),
    ("\0", r"\\\\"),
]
_MARKDOWN: _Rewrites = [
    (r"(?<=[\w)])\*\*(?=[\d(]|-\d|[a-z]\b)|(?<=[\w)]) \*\* (?=[\w(])", "^"),  # Python's power is no emphasis
    (r"\*\*|\b__(?=[^\W_]{2})|(?<=[^\W_]{2})__\b|`", ""),
    (r"^_([^_]+)_", r"\1"),
    (r"\b\d{1,3}(?:_\d{3})+\b", lambda number: number[0].replace("_", "")),
]
_SPELLINGS: _Rewrites = [
    (r"[^\S\n][^\S\n]+|[\t\r]", " "),
    # $2.5M. Between two dollar signs, the letter is a variable.
    (r"([$€£]\d[\d.,]*)([kKMB])\b(?!\$)", lambda amount: f"{amount[1]} {_SHORT_SCALES[amount[2].upper()]}"),
    (rf" and (?<=\d and ){FRACTION_IN_WORDS}", lambda part: f" {in_digits(part)}"),
    (r"is \+(?=\d)", "is "),
    (r"\+/-|plus or minus|positive or negative", "±"),
    (r"\.(?<=[\d ][apAP]\.)([mM])\b(?:\.(?= [a-z(]|[,)]))?", r"\1"),  # p.m.
]
_TABLES_BY_SIGN = {
    r"[^\0-~]": _UNICODE,
    r"[\\{]": _LATEX,
    r"\*\*|[_`]": _MARKDOWN,
    r"  |[\t\r]|\d(?:[kKMB]| and )|is \+|\+/-| or |\.[mM]": _SPELLINGS,
}
_REWRITES = [
    (re.compile(sign), [(re.compile(pattern), replacement) for pattern, replacement in rewrites])
    for sign, rewrites in _TABLES_BY_SIGN.items()
]
"""For speed, a table of rewrites is applied only to a text that matches the table's pattern."""

# Dollar signs with prose between them are prices, as in "$4 for one and 5$ for two".
_IN_DOLLARS = (
    rf"(?:\\(?:text|math|mbox|begin|end|operator)[a-z]*[ ]?{_BRACES}|\\[a-zA-Z]+|\\[\s\S]"
    rf"|(?!\s(?!{FUNCTION})(?:[^\W\d_][^\W\d_A-Z]{{3}}|(?:and|the|for|so|or|is|to|of|in|và)\s)|\n\n)[^$\\])++"
)
_FORMULA = re.compile(
    rf"""\$\$(?!\s*\$)({_IN_DOLLARS})\$\$ | (?<![\\\d])\$(?!\s*\$)(?=[^$\n]*\$)({_IN_DOLLARS})\$(?!\d)
    | (?<!\\)\\\[([\s\S]{{1,1000}}?)\\\] | \\\((.{{1,1000}}?)\\\)
    | (\\begin\{{([a-z]+\*?)\}}[\s\S]{{1,1000}}?\\end\{{\6\}})""",
    re.VERBOSE,
)
_DERIVATION = re.compile(r"\\(?:begin|end)\{(?:equation|align|gather|eqnarray|displaymath|split)[a-z]*\*?\}")
_STRONG = re.compile(r"(?<![\w)])\*\*(?=\S)([^\n]{1,200}?)\*\*|<b>([^\n]{1,200}?)</b>")
_HEADING = re.compile(r"(?:step|case|part|method|bước)\b|.*:$", re.IGNORECASE)


def _has_no_word(text: str) -> bool:
    return not re.search(r"\w", text)


def simplified(text: str) -> str:
    """The same text without the LaTeX, Markdown and Unicode that only change its looks."""
    for sign, rewrites in _REWRITES:
        for pattern, replacement in rewrites if sign.search(text) else ():
            text = pattern.sub(replacement, text)
    return text.strip()


class Passage(NamedTuple):
    text: str
    """Simplified. A formula that had delimiters, such as dollar signs, stands between _OPEN and _CLOSE."""
    bold: list[range]


class Mention(NamedTuple):
    """A possible answer, and where it stands in a passage."""

    text: str
    passage: Passage
    start: int
    end: int

    @property
    def written(self) -> str:
        """As the passage spells it, such as "option (B)" where `text` is "B"."""
        return self.passage.text[self.start : self.end]

    @property
    def is_bold(self) -> bool:
        return any(span.start < self.end and self.start < span.stop for span in self.passage.bold)

    @property
    def before(self) -> str:
        """The part of its sentence that comes before it."""
        return SENTENCE_END.split(self.passage.text[max(0, self.start - 200) : self.start + 1])[-1][:-1]

    def follows(self, words: re.Pattern[str], reach: int = 24) -> re.Match[str] | None:
        """Matches `words`, which must end in \\Z, against the `reach` characters before the mention."""
        return words.search(self.passage.text, max(0, self.start - reach), self.start)

    def precedes(self, words: re.Pattern[str]) -> re.Match[str] | None:
        return words.match(self.passage.text, self.end)

    def gap_to(self, later: "Mention") -> str:
        return self.passage.text[self.end : later.start]


def _result_of(derivation: str) -> str:
    """The last row of a derivation, or all the rows of a solution such as x = 2, y = 5."""
    if "matrix" in derivation:
        return derivation
    rows = [row.strip() for row in derivation.replace("&", "").split("\\\\") if row.strip()]
    names = {row[0] for row in rows if re.match(r"[a-z]\s*=[^=a-z]*$", row)}
    return ", ".join(rows) if len(names) == len(rows) else rows[-1].removeprefix("=")


def _delimited(found: re.Match[str]) -> str:
    formula = next(filter(None, found.groups()))
    if _DERIVATION.search(formula):
        formula = _result_of(_DERIVATION.sub("", formula))
    plain = simplified(" ".join(formula.split()))
    bare = plain.rstrip(".,; ")
    bold = _BOLD if re.match(r"\s*\\(?:mathbf|textbf|boldsymbol|bm)\b", formula) else ""
    return f"{bold}{_OPEN}{bare}{_CLOSE}{bold}{plain[len(bare) :].strip()}"


def undelimited(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "").strip()


def read_passage(text: str, mark_formulas: bool = True) -> Passage:
    if re.search(r"\\|\$(?!\d)", text):
        text = _FORMULA.sub(_delimited, text)
    if "**" in text or "<b>" in text:
        text = _STRONG.sub(lambda found: _BOLD + (found[1] or found[2]).replace(_BOLD, "") + _BOLD, text)
    parts = simplified(text if mark_formulas else undelimited(text)).split(_BOLD)
    position, bold = 0, []
    for index, part in enumerate(parts):
        if index % 2 and not _HEADING.match(part):
            bold.append(range(position, position + len(part)))
        position += len(part)
    return Passage("".join(parts), bold)


# Finding the values. A formula with no delimiters is terms joined by operators, and a term is factors.

_PRODUCT = r"(?!by)[abcxyz]{2,3}(?= ?[-+^=])"
_VARIABLE = rf"(?:{_PRODUCT}|(?![aI] [a-z]{{2}})[a-zA-Z](?![^\W\d_]|'[a-z]|-[a-z]{{2}}))"
_SYMBOL = rf"\\[a-zA-Z]+(?: (?=[\d{{\\]|{_VARIABLE}))?|{FUNCTION}(?: (?=\d))?|[√∞α-ω]"
_INSIDE = (
    rf"(?:{_SYMBOL}|{_BRACES}|(?!(?:or|i[nfs]|to|of|at|so|as) )[a-zA-Z]{{1,2}}(?![^\W\d_])"
    rf"|[^\w\n()\[\]{{}}{_OPEN}{_CLOSE}]|[\d_])"
)
_BRACKETS = rf"[(\[](?:{_INSIDE}|\({_INSIDE}++\))++[)\]]|\\?\{{(?=[^}}]*,){_INSIDE}++\}}"
_FACTOR = rf"(?:[$€£]?(?:\d+(?:[.,]\d+| \d{{3}}(?!\d))*+|\.\d+)|{_SYMBOL}|{_BRACKETS}|{_VARIABLE})"
_TERM = rf"(?:-|± ?)?{_FACTOR}(?:{_FACTOR}|{_BRACES}|[a-z]{{2}}\b|[_^]-?|[%°]|!(?= ?[-+*/=)]))*+"
_OPERATOR = (
    r" ?(?:[-+*/÷=≈<>≤≥≠±∪]|[<>!]=|\*\*|//|\\(?:div|cup|[lg]eq?|neq?)\b) ?"
    r"| [xX] (?=[\d$])| : |:(?=\d)| (?=[π√\\]|sqrt)"
)
_VALUE = re.compile(
    # Words are passed over at one go, for speed.
    rf"(?P<words> ?(?:(?!{FUNCTION}|{_PRODUCT}|negative|minus)[a-zA-Z]{{2,}}+,? )++)"
    rf"|{_OPEN}(?P<delimited>[^{_CLOSE}]*){_CLOSE}"
    # Not from the middle of a name, such as m2 or cm^3. Chinese and Japanese put no space before a number.
    r"|(?<![^\W\u3040-\u9fff])(?<!\^)(?<!\^\{)(?<!\w\.)"
    rf"(?:(?:negative|âm|(?<=is )minus|^minus) (?=\d)|\$(?=-))?{_TERM}(?:(?:{_OPERATOR}){_TERM})*+"
)
_HAS_NUMBER = re.compile(r"[\dπ∞]|\\(?:pi|infty)\b")
_UNIT_OR_CODE = re.compile(r"(?:[a-z]/)?[ms]\^?\{?[23]\}?|[A-Z]\d+[A-Z]?")
REST_OF_THE_AMOUNT = re.compile(
    rf" ?(?:[ap]m|{NOT_A_UNIT}|factorial|pi|in the (?:morning|afternoon|evening)"
    r"|or (?:more|less|fewer|so))\b|(?: [^\W\d]+)? (?:and a half|rưỡi)\b",
    re.IGNORECASE,
)


def _plain_value(passage: Passage, found: re.Match[str]) -> Mention:
    """A number with its scale words and without its unit, or else the formula as it stands."""
    text, (start, end) = passage.text, found.span()
    number = NUMBER.match(text, start + (text[start] in "$€£" and text[start + 1] != "-"))
    if number and (number.end() >= end or UNIT.fullmatch(text, number.end(), end)):
        return Mention(number[0], passage, start, number.end())
    # A result's scale word, as in "2 + 3 = 5 million", is outside the formula.
    equals = found[0].rfind("=")
    if equals > 0 and (result := NUMBER.search(text, start + equals)) and result.start() < end:
        end = max(end, result.end())
    return Mention(text[start:end], passage, start, end)


def values_in(passage: Passage, needs_number: bool = True) -> list[Mention]:
    """Without `needs_number`, a formula such as p - q is a value too."""
    values, position = [], 0
    while found := _VALUE.search(passage.text, position):
        position, is_delimited = found.end(), found["delimited"] is not None
        is_symbolic = not needs_number and (is_delimited or re.search(r"[-+*/^=<>\\√]", found[0]))
        if found["words"] or not (is_symbolic or _HAS_NUMBER.search(found[0])):
            continue
        if is_delimited:
            value = Mention(found["delimited"], passage, *found.span())
        elif _UNIT_OR_CODE.fullmatch(found[0]):
            continue
        else:
            value = _plain_value(passage, found)
        if rest := value.precedes(REST_OF_THE_AMOUNT):
            value = value._replace(text=value.text + rest[0], end=rest.end())
        elif value.precedes(PERCENT):
            value = value._replace(text=f"{value.text}%")
        position = max(position, value.end)
        values.append(value)
    return values
