"""Compares and finds answers that are text: names, sentences, codes, dates, lists, grids and JSON.

Every word, number and symbol must match, in order. Case, spacing, quotes and separators do not count.

To find the answer, a sentence is cut step by step until it is no longer than the gold answer. No step drops a
denial or a hedge, so "Porto or Lisbon" stays whole and equals neither city.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from sys3.grading.answers.numbers import ORDINALS, UNIT_NAMES, unit_name
from sys3.grading.answers.passages import HEDGE, NEGATION, simplified

ASKS_FOR_AN_ORDER = re.compile(
    r"(?<!any )\border|\b(?:sort|arrang|rank|revers|sequence|respectiv|thứ tự|sắp xếp)|scending|est to \w+est",
    re.IGNORECASE,
)
_ASKS_FOR_A_SET = re.compile(
    r"any order|\b(?:which|name|list|select) (?:all|the|of|two|three)\b", re.IGNORECASE
)
_ASKS_FOR_A_CASE = re.compile(r"(?:upper|lower|title|camel|snake)[ _-]?case|capitali[sz]", re.IGNORECASE)
_LETTERS = re.compile(r"[A-Z](?:, ?[A-Z])+")

_ROW_BREAK = re.compile(r"\n|\\\\|\], ?\[")
_LAYOUT = re.compile(
    r"\\begin\{array\}\{[^{}]*\}|\\(?:begin|end)\{\w+\*?\}|\\hline|->|[=-]{3,}|(?<=\d)(?:st|nd|rd|th)\b(?: of\b)?"
    r"|(?<=[^\W\d_])(?:[-_]| - )(?=[^\W\d_])|(?<=[^\W_])_(?=[\d{])|(?<=\S) and |(?<![\w.])0(?=\d\b)"
)
_TOKEN = re.compile(
    r"""\d+(?:\.\d+)*|\.\d+|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+
    | != | _ | [^\w\s,;.!?"'“”‘。、\[\]{}&$\\→]  # a symbol, but no punctuation
    | (?<![^\s.])\. | \.(?=\.)                   # a dot that is a cell of a grid""",
    re.VERBOSE,
)
_SPACING = re.compile(r"\\(?=[{}])|[ \n$]")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w\w)(?!(?:\S+ ){4})")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name: str(number) for number, month in enumerate(_MONTHS.split(), 1) for name in (month, month[:3])
} | {"sept": "9"}
_SYNONYMS = {"yes": "true", "no": "false"} | {word: str(value) for word, value in ORDINALS.items()}
"""Only for an answer of one word."""


def as_json(text: str) -> Any:
    """The JSON object or array that the text is, or else None."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


@lru_cache(maxsize=4096)
def _rows(text: str) -> list[list[str]]:
    """The words, numbers and symbols of each line of the text, or of each row of a matrix."""
    text = re.sub(r"^\*(.+)\*\.?$|^\(([^()]+)\)$", r"\1\2", simplified(text).casefold().strip(" \"'“”$"))
    text = re.sub(r"(?<=\d) to (?=\d)", "-", _ARTICLE.sub("", text))
    rows = (_TOKEN.findall(_LAYOUT.sub(" ", row)) for row in _ROW_BREAK.split(text))
    return [row for row in rows if row]


def words_in(text: str) -> list[str]:
    """The words and numbers that a comparison counts."""
    return [token for row in _rows(text) for token in row if token[-1].isalnum()]


def _comparable(row: list[str], lang: str) -> list[str]:
    """4.50 equals 4.5 in a row of numbers, but Python 3.10 is not Python 3.1."""
    if len(row) == 1 and row[0] in _SYNONYMS:
        return [_SYNONYMS[row[0]]]
    if not any(token.isalpha() for token in row):
        return [re.sub(r"^(\d+\.\d*?)0*$", r"\1", token).removesuffix(".") for token in row]
    if lang == "en":
        row = [re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", token)) for token in row]
    return [
        unit_name(token) if previous[-1].isdigit() and unit_name(token) in UNIT_NAMES and token[1:] else token
        for previous, token in zip([" ", *row], row, strict=False)
    ]


def _dates(text: str) -> set[tuple[str, ...]]:
    """The month, and then the day and year, of each date that the text may be. 03/04/2027 may be two."""
    words = [word for word in words_in(text) if word != "of"]
    numbers = [word for word in words if word.isdecimal()]
    if len(words) == len(numbers) == 3:
        places = [1] if len(numbers[0]) == 4 else [0, 1]
        return {(numbers[at], *sorted(numbers[:at] + numbers[at + 1 :])) for at in places}
    months = [_MONTH_NUMBERS[word] for word in words if word in _MONTH_NUMBERS]
    return {(*months, *sorted(numbers))} if len(months) == 1 == len(words) - len(numbers) else set()


def _same_json(given: Any, wanted: Any, lang: str, in_any_order: bool) -> bool:
    if isinstance(given, dict) and isinstance(wanted, dict):
        same_values = (_same_json(given[key], wanted[key], lang, in_any_order) for key in wanted)
        return given.keys() == wanted.keys() and all(same_values)
    if isinstance(given, list) and isinstance(wanted, list):
        if in_any_order:
            given, wanted = (sorted(one, key=lambda i: sorted(words_in(str(i)))) for one in (given, wanted))
        pairs = zip(given, wanted, strict=False)
        return len(given) == len(wanted) and all(_same_json(*pair, lang, in_any_order) for pair in pairs)
    return not {type(given), type(wanted)} & {dict, list} and same_text(str(given), str(wanted), lang)


def _is_a_set(gold: str, question: str) -> bool:
    """Whether the gold lists options' letters, separate facts, or things that were asked for in no order."""
    if "," not in gold or re.search(r"[\d\[\n]", gold) or ASKS_FOR_AN_ORDER.search(question):
        return False
    are_options = _LETTERS.fullmatch(gold) and words_in(gold) == sorted(set(words_in(gold)))
    are_facts = all(" is " in item for item in gold.split(","))
    return bool(are_options or are_facts or _ASKS_FOR_A_SET.search(question))


def same_text(answer: str, gold: str, lang: str, question: str = "") -> bool:
    if answer == gold:
        return True
    if answer in question and gold not in question and _ASKS_FOR_A_CASE.search(question):
        return False
    if (wanted_json := as_json(gold)) is not None and (given_json := as_json(answer)) is not None:
        return _same_json(given_json, wanted_json, lang, "any order" in question)
    if not words_in(gold):  # brackets, emoji or other symbols, all of which count
        said, symbols, asked = (_SPACING.sub("", simplified(text)) for text in (answer, gold, question))
        # A sequence that is to be completed may be written out from its start.
        starts = ["", *re.findall(r"[(\[{<][][(){}<>]*", asked)]
        return any(said in (start + symbols, f"{start}{symbols}.") for start in starts)
    names_a_month = not _MONTH_NUMBERS.keys().isdisjoint(words_in(answer) + words_in(gold))
    if names_a_month and _dates(answer) & _dates(gold):
        return True
    given, wanted = ([_comparable(row, lang) for row in _rows(text)] for text in (answer, gold))
    is_a_grid = len(wanted) > 1 or re.fullmatch(r"[-\d. ]+", gold)
    if is_a_grid and any(len(row) > 1 for row in wanted):
        return given == wanted
    if _is_a_set(gold, question):
        items = (re.split(r",? and |[,\n]", text) for text in (answer, gold))
        given, wanted = (sorted(map(words_in, listed)) for listed in items)
    return [token for row in given for token in row] == [token for row in wanted for token in row]


# Finding the answer in a reply.

_BLOCK = re.compile(
    r"```(?:\w*\n)?(.*?)```|\$\$(.*?)\$\$|\\\[(.*?)\\\]|((?:(?!```|\n[^\S\n]*\n).)+)", re.DOTALL
)
_INTRODUCTION = re.compile(
    r"(?:^|(?<=[a-z*]\. ))(?:(?:(?![a-z*]\. ).)*:\**|#+ [A-Z][a-z].*|-{3,})[^\S\n]*$", re.MULTILINE
)
_BULLET = re.compile(r"^ *(?:[-*•>]|\d+[.)]|\(?[A-Z]\)) (?=\W*[^\W\d])", re.MULTILINE)
_SENTENCE_END = re.compile(
    r"(?:(?<=[.!?])|(?<=\.\"))(?<!\b[DM][rs]\.)(?<!\bMrs\.)(?<!\b[SM]t\.)"
    r"(?:(?<!\b[A-Z]\.)|(?= (?:It|This|The) ))\** +(?![a-z\d]|Or\b)"
)
_STRESSED = re.compile(r"(?<!\w)\*\*([^*\n]*[^*\n:])\*\*(?!:)|`([^`\n]+)`")
_REFUSAL = re.compile(r" is(?:n't| not| wrong| incorrect)|\?$")
_REASON = re.compile(
    r",? (?:because|since|who|which|vì)\b|, (?:as|not|with) | (?:rather than|instead of|and not) "
)
_PREMISE = re.compile(
    r".*, so |(?:(?:As|Since|Given) [^,]*|Hence|Thus|Therefore), |\*\*[\w ]+(?::\*\*|\*\*:) "
)
_ASIDE = re.compile(
    r"(?: \(| [-—] |—)(?!\W*[a-z]+_\w+\W*$)"  # a label such as card_arrival is a second answer, not an aside
    r"|; (?=\S+ \S+ )|, (?=(?:an?|the|at|where|[a-z]+(?:ing|ed)) \S+ \S)"
)
_NAME = re.compile(
    r"(?!(?:This|That|It|He|She|There|They|One|Each|Here)\b)(?:The (?=[A-Z]))?(?!The )[^\s,:]+(?: [A-Z][\w-]+)*"
)
_SUBJECT = re.compile(
    rf"({_NAME.pattern}) (?:wins|won|(?:is|are|was|were|has|had) (?:the|our|my|correct|right))\b(.*)"
)
_LEAD_IN = re.compile(
    r"^(?:so|thus|therefore|hence|probably|most likely|clearly|in|on|at|by),? |: | = |:(?=[^\x00-\x7f])|是"
    r"|\b(?:is|are|was|were|be|it's|là|ist|as|called|named|gives|gets?|becomes|yields|reads|say|answer|choose|pick) "
    r"|\b[a-z]+(?:ed|en|s|ing|orn) (?:in|on|at|by|to|under|into) |(?<=\w)'s (?=[a-z])"
    r"|^(?-i:(?:The|It|He|She|They)(?: [a-z]+)+?) (?:in|on|at|by) ",
    re.IGNORECASE,
)
_CIRCUMSTANCE = re.compile(r",? (?:in|on|at|for|by|with|during|when|overall)\b")
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|instead|reflection)\b|^(?:yes|no|but|however)\b", re.IGNORECASE
)
_COMMENT = re.compile(r"(?:It|This|That|He|She|They|Its|Note|Explanation|Reason)\b|.*, (?:but|and|while) ")
_LONGEST_PHRASE = 3
_BARE_PHRASE = re.compile(rf"\**[\w'-]+(?:,? [\w'-]+){{0,{_LONGEST_PHRASE - 1}}}\**")


class Shape(NamedTuple):
    """The size of the gold answer, which is all that the search knows of it. With no gold answer, `words` is 0."""

    words: int = 0
    lines: int = 1

    @classmethod
    def of(cls, gold: str) -> "Shape":
        return cls(len(words_in(gold)), len(_lines(gold)))

    def fits(self, text: str) -> bool:
        return len(words_in(text)) <= self.words


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


class _Cut(NamedTuple):
    before: str
    answer: str
    after: str


def _cuts(text: str, shape: Shape, question: str, is_in_a_sentence: bool) -> Iterator[_Cut]:
    """Ways to cut a sentence down to its answer, surest first.

    A premise or a reason is in no part of its cut, since a hedge or a denial in it is not about the answer.
    """

    def part(start: int = 0, end: int = len(text)) -> _Cut:
        return _Cut(text[:start], text[start:end], text[end:])

    if premise := _PREMISE.match(text):  # "Al lies, so Bo"
        yield _Cut("", text[premise.end() :], "")
    if reason := _REASON.search(text):  # "Bo, because Al lies"
        yield _Cut("", text[: reason.start()], "")
    stressed = list(_STRESSED.finditer(text))
    if len(stressed) == 1 and not _REFUSAL.match(text, stressed[0].end()):  # "It is **Bo** again"
        yield part(*stressed[0].span(stressed[0].lastindex or 0))
    if aside := _ASIDE.search(text):  # "Bo (the cook)"
        yield part(end=aside.start())
    asked, is_denied = {*words_in(question), "of", "the"}, NEGATION.search(text)
    if (subject := _SUBJECT.fullmatch(text)) and not is_denied:  # "Bo is the winner"
        # In "Ida is the aunt of Tom" the question gave the subject, so the answer is in the rest.
        is_new = not asked.issuperset(words_in(subject[1]))
        if (
            is_new
            or asked.issuperset(words_in(subject[2]))
            or re.search(r"answer|est\b|most|one", subject[2])
        ):
            yield part(end=subject.end(1))
    predicate = text[name.end() :].strip(" .") if (name := _NAME.match(text)) else ""
    if name and len(words_in(predicate)) > 2 and predicate in question:  # "Bo lives in House 1"
        yield part(end=name.end())
    if lead_in := _LEAD_IN.search(text):  # "The cook is Bo"
        yield part(lead_in.end())
    if (adverb := re.match(r"[a-z]+ly ", text)) and adverb[0] in question:  # "deductively valid"
        yield part(adverb.end())
    if shape.words and (circumstance := _CIRCUMSTANCE.search(text)):  # "Bo by a wide margin"
        # Outside a sentence, words that could be an answer themselves are part of it, as in "ash in oak".
        rest = text[circumstance.end() :].strip()
        if is_in_a_sentence or not (rest and shape.fits(rest)):
            yield part(end=circumstance.start())
    # Asked who wrote Hamlet, "Shakespeare wrote Hamlet" says one new thing.
    new = [word for word in re.finditer(r"\w+", text) if not (word[0].isalpha() and word[0].lower() in asked)]
    if new and 0 < shape.words <= _LONGEST_PHRASE and not is_denied:
        yield part(new[0].start(), new[-1].end())


def _narrowed(text: str, shape: Shape, question: str) -> str:
    """The sentence, cut until it is no longer than the gold answer, or until no safe cut is left."""
    is_in_a_sentence = False
    while not shape.fits(text := text.strip()) and "\n" not in text:
        for before, answer, after in _cuts(text, shape, question, is_in_a_sentence):
            if 0 < len(answer) < len(text) and not (
                HEDGE.search(f"{before} {after}") or NEGATION.search(before)
            ):
                text, is_in_a_sentence = answer, is_in_a_sentence or bool(before.strip("*`"))
                break
        else:
            break
    return re.sub(r"^[*\"“]+(.*?)[*\"”]+$", r"\1", re.sub(r"(?<=[\w*\"”)])\.$", "", text))


def _statements(text: str, shape: Shape) -> list[str]:
    """The passages that could each be an answer: a sentence, or lines that form one list or grid."""
    statements: list[str] = []
    for found in _BLOCK.finditer(text):
        block = _BULLET.sub("", found[found.lastindex or 0])
        for lines in map(_lines, _INTRODUCTION.split(block) if found[4] else [block]):
            whole = "\n".join(lines)
            if lines and (not found[4] or len(words_in(whole)) == shape.words):
                statements.append(whole)
                continue
            follows_an_item = False
            for line in lines:
                is_long = shape.lines == 1 and len(re.findall(r"[^\s\d]{2,}", line)) > _LONGEST_PHRASE
                is_item = not is_long and not re.search(r"\w\**[.!?]\**$|: ", line)
                if is_item and follows_an_item:
                    statements[-1] += f"\n{line}"
                else:
                    statements += [line] if shape.words and shape.fits(line) else _SENTENCE_END.split(line)
                follows_an_item = is_item
    return [statement for statement in statements if statement.strip("* ")]


def opening_words(text: str, shape: Shape, question: str = "", is_enclosed: bool = False) -> str | None:
    """The answer after a marker. In a box or a tag, a second line is more of the answer, unless it is prose."""
    is_a_list = is_enclosed and "\n" in text.strip() and not re.search(r"[a-z][.:]|\n\n", text.strip())
    if is_a_list or (shape.words and len(words_in(text)) == shape.words and shape.lines > 1):
        return _BULLET.sub("", re.sub(r"```\w*", "", text)).strip()
    statements = _statements(text, shape)
    return _narrowed(statements[0], shape, question) if statements else None


def closing_words(reply: str, shape: Shape, question: str = "") -> str | None:
    """The answer of a reply with no marker: in its last sentences, or else in its first."""
    statements = _statements(reply, shape)
    if not statements:
        return None
    last = len(statements) - 1
    places = [*range(last, max(last - 3, 0), -1), 0]
    answers = {place: _narrowed(statements[place], shape, question) for place in places}
    ends_in_prose = statements[-1].endswith(".") and len(words_in(answers[last])) != shape.words

    def doubt(place: int) -> tuple[bool, bool, bool]:
        """Sorts a bare list first, a comment such as "It is ..." last, and else the close or a bold opening first."""
        text = statements[place]
        is_bare = ends_in_prose and len(words_in(text)) == shape.words > 2 and not text.endswith(".")
        is_prominent = place == last or (not place and f"{answers[0]}**" in text)
        return not is_bare, bool(place and _COMMENT.match(text)), not is_prominent

    for place in sorted(places, key=doubt):
        answer = answers[place]
        is_withdrawn = any(map(_SECOND_THOUGHTS.search, statements[place + 1 :]))
        is_short = shape.fits(answer) if shape.words else len(answer.split()) <= _LONGEST_PHRASE
        # The last of several bare phrases counts even if too long, or a reply could offer one of each length.
        if (
            place == last
            and _BARE_PHRASE.fullmatch(statements[last])
            and any(map(_BARE_PHRASE.fullmatch, statements[:last]))
        ):
            return answer
        if is_short and not is_withdrawn and not (place < last and answer.endswith("?")):
            return answer
    return answers[last]
