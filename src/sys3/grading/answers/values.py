"""Finds the number or formula that a reply gives as its answer.

In "She pays $45 for the 3 tickets" the answer is 45, because 3 only follows a preposition. `_likeliest` lists
all the signs that choose among the values of a sentence.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from sys3.grading.answers.numbers import (
    MEASURE,
    NUMBER,
    NUMBER_IN_WORDS,
    PERCENT,
    SCALES,
    in_digits,
    read_quantity,
)
from sys3.grading.answers.passages import (
    CONCLUSION,
    FUNCTION,
    HEDGE,
    MAX_ANSWER_CHARACTERS,
    NEGATION,
    OR,
    REST_OF_THE_AMOUNT,
    SENTENCE_END,
    Mention,
    Passage,
    read_passage,
    simplified,
    undelimited,
    values_in,
)


class Sought(NamedTuple):
    """What to look for in a reply. It comes from the question and from the gold answer's kind."""

    lang: str
    question: str = ""
    is_number: bool = True
    unit: re.Pattern[str] | None = None
    """What to keep of the words that follow a number."""


def same_value(one: str, other: str, lang: str) -> bool:
    """A quick comparison of simplified texts, to tell a value that is repeated from a new one."""
    if one == other or (one.isdecimal() and other.isdecimal()):
        return one.lstrip("0") == other.lstrip("0")
    first, second = (read_quantity(value.rpartition("=")[2].strip(), lang) for value in (one, other))
    if first and second:
        return first.values == second.values
    return one.replace(" ", "") == other.replace(" ", "")


# Joining neighbours that make one answer, such as "4 or 5" and "2 hours 30 minutes". It equals neither part.

_LONGEST_GAP = 40
_OPERATION = re.compile(
    r"(?!.* when )[^\d,.:;=\n]{0,32}? (?:[-+*/÷xX]|plus|minus|times|over|divided by|mod) \(?(?:[^\W\d]+'s )?"
)
_ALTERNATIVE = re.compile(
    rf"(?:[^\d\n.;(=]{{0,24}}?)[,.]? ?\(?\b(?:{OR}|(?:but )?it (?:could|might|may)(?: also)? be),? ",
    re.IGNORECASE,
)
_SECOND_CHOICE = re.compile(
    r"[^\d\n.;(=]{0,24}?[,.;]? \(?(?:alternatively|otherwise|else),? (?:it is |it's )?", re.IGNORECASE
)
"""Only before a bare number: "Alternatively, 3 rows of 4 ..." starts another way to the same answer."""
_LIST = re.compile(r"[,;] ?|,? (?:and|và) |\n[-*] ")
_ITEM_END = re.compile(r" *(?:[.,;\n)\]}>⟩]|$)| or \$?\d")
_LARGER_UNIT = re.compile(rf" ?({MEASURE}|'),? ?(?:and |và )?|,? (?:remainder|R|dư) ?", re.IGNORECASE)
_SMALLER_UNIT = re.compile(rf" ?({MEASURE}|\")", re.IGNORECASE)
_NEXT_WORD = re.compile(rf" ?(?!(?:{OR})\b)(°|[^\W\d_]+)", re.IGNORECASE)


def _rough_unit(value: Mention) -> str:
    if value.passage.text[value.start] in "$€£":
        return "$"
    word = value.precedes(_NEXT_WORD)
    return "%" if value.precedes(PERCENT) else word[1][:3].lower().replace("dol", "$") if word else ""


def _joint(left: Mention, right: Mention, sought: Sought) -> str | None:
    """What joins two neighbours into one answer, if anything does."""
    gap = left.gap_to(right)
    if len(gap) > _LONGEST_GAP:
        return None
    if "=" not in left.text and _OPERATION.fullmatch(gap):
        return gap
    if larger := _LARGER_UNIT.fullmatch(gap):
        smaller = right.precedes(_SMALLER_UNIT)
        return gap if not larger[1] or (smaller and smaller[1] != larger[1]) else None
    names = [value.text.partition("=")[0].strip() for value in (left, right) if "=" in value.text]
    variables = [name for name in names if re.fullmatch(r"[^\W\d].{0,2}", name)]
    joint = gap if gap in ("-", " to ", " đến ") else None
    if _LIST.fullmatch(gap):
        # A comma alone may only end a clause, as in "of the 30, 12 walk" and "as a = 3, b = 4".
        is_likely = not sought.is_number or gap in (" and ", " và ")
        if names:
            is_list = len(variables) == 2 and (is_likely or names[0] == names[1])
        else:
            is_list = is_likely or bool(right.precedes(_ITEM_END))
        if left.text == right.text and not names and right.precedes(_ITEM_END):
            return ", "  # "5, 5" is a list of two, which must not also earn the gold 5
        joint = ", " if is_list else None
    elif _ALTERNATIVE.fullmatch(gap) or (_SECOND_CHOICE.fullmatch(gap) and right.precedes(_ITEM_END)):
        # "2x = 6, or x = 3" and "90 minutes or 1.5 hours" only say one thing again.
        is_a_step = len(set(names)) == 2 and names[0] not in variables
        units = {_rough_unit(left), _rough_unit(right)}
        is_converted = len(units) > 1 and ("" not in units or "%" in units)
        joint = None if is_a_step or is_converted else " or "
    return joint if joint and not same_value(left.text, right.text, sought.lang) else None


def _sentences(passage: Passage, sought: Sought) -> list[list[Mention]]:
    """The values of each sentence that has any, with neighbours joined."""
    values = [
        value
        for value in values_in(passage, sought.is_number)
        # A name, as in "the length of $PQ$", is a value only where something is said to be it.
        if not _NAME.fullmatch(value.text) or not value.start or _is_announced(value)
    ]
    sentences = [values[:1]] if values else []
    for left, right in pairwise(values):
        if joint := _joint(left, right, sought):
            first = sentences[-1].pop()
            smaller = _LARGER_UNIT.fullmatch(joint) and right.precedes(_SMALLER_UNIT)
            whole = first.text + joint + right.text + (smaller[0] if smaller else "")
            right = first._replace(text=whole, end=right.end)
        elif SENTENCE_END.search(passage.text[left.end : right.start + 1]):
            sentences.append([])
        sentences[-1].append(right)
    return sentences


def rival_after(boxed: str, rest: str, sought: Sought) -> str | None:
    """The other value of "\\boxed{4} or maybe 5"."""
    values = values_in(read_passage(f"\\({boxed}\\)" + rest))
    return values[1].text if len(values) > 1 and _joint(values[0], values[1], sought) == " or " else None


# The role of a value in its sentence.

_ABOUT = r"(?:about|approximately|roughly|around|nearly|khoảng)"
_DENIAL = re.compile(
    r"(?<!\S)(?:between|instead of|anything but|except|different from|(?:root|half|multiple) of|twice|[+<>≤≥≠]"
    r"|(?:rather|other|more|less|greater|fewer|larger|smaller) than|(?:^|is )(?-i:over|under|above|below)"
    r"|(?:not|never|cannot|\w+n't|không (?:phải|thể|bằng))(?: (?:be|equal|to|exactly|là|bằng))*)\s+\Z",
    re.IGNORECASE,
)
_CALLED_WRONG = re.compile(r" is(?: (?:wrong|incorrect)\b|(?: not|n't) (?:correct|right|the answer)\b)")
_ANNOUNCEMENT = re.compile(
    r"(?:(?<!\S)(?:is|are|was|were|be|being|equals?|equal to|gives|gets?|yields|leaves|rounds to"
    rf"|(?:total|remainder) of|là|bằng|được|≈)|[:=])\s*(?:{_ABOUT} )?\Z",
    re.IGNORECASE,
)
_PREPOSITION = re.compile(
    r"(?<!\S)(?:after|before|in|for|from|among|per|each|every|within|over|on|at|by|during|across|into|of|than"
    r"|all|the|these|those|her|his|their|its|step|case|day|week|base|mod|modulo|(?:by|from|for) \w+ing"
    r"|(?<!left )with|sau|trong|với|cho|mỗi|của)\s+\Z",
    re.IGNORECASE,
)
_LEAVING_WITH = re.compile(r"\bleav\w+ \w+ with \Z")
_ADJECTIVE = re.compile(r"-[a-z]|(?:st|nd|rd|th)\b")
_BRACKETED = re.compile(r"\([^,]*\)")
_CLAUSE_START = re.compile(r", |\b(?:then|so|thì|nên) ")
_REASONS = {"because", "since", "vì"}
_CONDITIONS = {"if", "when", "where", "after", "before", "having", "nếu"}
_FIGURE = re.compile(r"\d+(?:[.,/]\d+)*%?")
_NAME = re.compile(r"(?!.*pi)\\?[a-zA-Z]+(?:\([a-z]\))?")
_WORKING = re.compile(
    r"[-\d$(.](?:[^a-zA-Z\\<>≤≥]|[a-zA-Z']{2,}+|(?<= )x(?= [\d$])|\\div|\\frac)*= ?\$?(?=[-\d.\\])"
)
"""Arithmetic up to its last equals sign."""


def _is_denied(value: Mention) -> bool:
    return bool(value.follows(_DENIAL) or value.precedes(_CALLED_WRONG))


def _is_announced(value: Mention) -> bool:
    return "=" in value.text or bool(value.follows(_ANNOUNCEMENT))


def _is_remark(value: Mention) -> bool:
    """Whether the value stands in brackets, or in a clause that gives a reason or a condition."""
    before = value.before
    if _BRACKETED.fullmatch(value.text) or before.rfind("(") > before.rfind(")"):
        return True
    clause = _CLAUSE_START.split(before.lower())[-1].split()
    is_result = before.endswith("= ") or _WORKING.match(value.text)
    return not _REASONS.isdisjoint(clause) or not (is_result or _CONDITIONS.isdisjoint(clause))


def _is_circumstance(value: Mention) -> bool:
    """Whether the value only sets the scene, as 5 does in "after 5 days", "a 5-day week" and "for n = 5"."""
    if "=" in value.text:
        return value.text[0].isalpha() and value.before.lower().split()[-1:] in (["for"], ["at"], ["with"])
    is_object = value.follows(_PREPOSITION) and not (_is_announced(value) or value.follows(_LEAVING_WITH))
    return bool(is_object or value.precedes(_ADJECTIVE))


def _is_given(text: str, question: str) -> bool:
    return text in question and text in _FIGURE.findall(question)


def _is_last_result(value: Mention, working: str, lang: str) -> bool:
    results = list(re.finditer(r"= ?\$?(?=[-\d\\])", working))
    result = NUMBER.match(working, results[-1].end()) if results else None
    return result is not None and same_value(result[0], value.text, lang)


def _likeliest(values: list[Mention], working: str, sought: Sought) -> list[Mention]:
    """Narrows a sentence's values by each sign of an answer, strongest first. A sign that none has is skipped."""
    text, last = values[0].passage.text, values[-1]
    counted = (
        [] if "=" in text or not sought.question else re.findall(r"[Hh]ow many( \w+)", sought.question)[-1:]
    )
    signs = [
        lambda value: not _is_denied(value),
        lambda value: value.is_bold,
        lambda value: sought.is_number or not NUMBER.fullmatch(value.text),
        lambda value: not _is_remark(value),
        # In "... = 2. So the food lasts for 2 days", the 2 is no circumstance.
        lambda value: (
            not _is_circumstance(value) or (value is last and _is_last_result(value, working, sought.lang))
        ),
        lambda value: not CONCLUSION.search(text, value.end, values[-1].start),
        lambda value: text.startswith(tuple(counted), value.end),
        lambda value: [value] == list(filter(_is_announced, values))[-1:],
        lambda value: not _is_given(value.text, sought.question),
        lambda value: _is_last_result(value, working, sought.lang),
    ]
    for sign in signs:
        if len(values) == 1:
            break
        values = list(filter(sign, values)) or values
    return values


def _written(value: Mention, sought: Sought) -> str | None:
    """The value as an answer: with its unit if one is sought, and without the arithmetic that leads to it."""
    if _is_denied(value):
        return None
    answer, first = value.text, value.passage.text[value.start]
    if sought.unit:
        found = value.precedes(sought.unit)
        # A quotation mark means inches, unless it closes a quotation.
        unit = found[0] if found and not (found[0] in "\"'" and found[0] in value.before) else ""
        amount = (first if first in "$€£" and answer[0].isdigit() else "") + answer + unit
        # A lone letter is a unit too, though not a known one, as in 5 t.
        if read_quantity(amount.rpartition("= ")[2], sought.lang) or re.fullmatch(r" [^\W\d]", unit):
            answer = amount
    # A name is kept, since it tells x = 6 from y = 6. So is the first number of "4 = 5".
    working = _WORKING.match(answer) if " or " not in answer else None
    if working is None or (value.start == 0 and working[0].rstrip("= ").isdecimal()):
        return answer
    return answer[working.end() :]


# Reading the text after a marker, and a reply with no marker.

_PRONOUN = re.compile(r"\b(?!is |only |just |has |exactly )[a-z]+ (one)\b|\b(one) of\b", re.IGNORECASE)
_OPENING_SIGN = re.compile(r"^([`\s]*)(?:\+ ?|(-) )(?=\d)")
_STARTS_WORKING = re.compile(r"(?:first|let|step|to (?:find|solve))\b\S*(?:\s+\S+){3}", re.IGNORECASE)
_PROSE_WORD = re.compile(
    rf"(?<![\\\w{{])(?:(?!{FUNCTION})[^\W\d_]{{3,}}|(?:or|is|of|to|in|so|as)\b)|[^\W\x00-\x7f\u0370-\u03ff]"
)
_VERB = re.compile(
    r"(?: [^\W\d]+){0,2}? (?:has|have|is|are|(?:equal|contain|cost|need|take|hold|make|weigh)s?|có|là|bằng) "
    r"(?:exactly |equal to |a total of )?"
)
_LEAD = re.compile(rf"(?P<rounded>{_ABOUT} |[≈~] ?)?|exactly |either ", re.IGNORECASE)
_HEADLINE = re.compile(
    r"[^\n*]{0,200}\*\*[-$]*(\d+(?:[.,/]\d+)*)%?(?: [a-z]+){0,2}\.?\*\*[^\n\d]*(?=\n\n|(?<=:)\n)"
)
_LATER_ANSWER = re.compile(
    r"\*\*[^*\n]*\d[^*\n:]*\*\*|(?:=|\bis|gives|leaves|total of) \W*\d[\d.,/]*[^\d\n]*\Z"
)
_AFTERTHOUGHT = re.compile(
    r"\W*(?:check|verif|note|indeed|this (?:is|match|use|count|agree)|thử lại)|\s*\(", re.I
)
_DETAIL = re.compile(r"There were \d+ (?!left|remaining)\w+\.|Th(?:is|at) (?:includes|covers) [^=]*")
_UP_TO_LAST_NUMBER = re.compile(r".*(?:[\d¼-¾π]|\\pi\b)", re.DOTALL)
_UP_TO_LAST_SYMBOL = re.compile(r".*(?:[\d¼-¾π$+^=]|\\\S)", re.DOTALL)
_PLAIN_CLOSE = re.compile(
    rf"(?: ?(?:(?!{FUNCTION}|negative|minus)[a-z']{{2,}}+,? |a )*+"
    r"|(?:[\d$%'*+/:.,-]++|= (?=[^=]*=)| \([a-z ]{3,}\)| |(?!(?:or|and|because|since)\b)[a-z]++)*+(?<!\b[a-z] )= )"
    r"(?P<amount>\$?(?P<number>\d++(?:[.,]\d+)*+))"
    rf"(?!{REST_OF_THE_AMOUNT.pattern}| (?:{'|'.join(SCALES)}|per ?cent|sqrt|and ))(?: [a-z]{{2}}[a-z ,']*+)?\.?",
    re.IGNORECASE,
)
"""A sentence with one number, or with arithmetic and its result. Only for speed: it changes no verdict."""


def _with_digits(text: str) -> str:
    """Numbers in words count only where there are no digits. "One" is more often a pronoun than a number."""
    if re.search(r"[\d\\π]", text):
        return text
    pronouns = {found.start(found.lastindex or 0) for found in _PRONOUN.finditer(text)}
    return NUMBER_IN_WORDS.sub(lambda word: word[0] if word.start() in pronouns else in_digits(word), text)


def _is_subject(first: Mention, second: Mention, working: str, sought: Sought) -> bool:
    """Whether the first value is the sentence's subject and not its answer, as 3 is in "3 shirts cost $27"."""
    if first.is_bold or not _VERB.fullmatch(first.gap_to(second)):
        return False
    is_new = _is_given(second.text, sought.question) and not _is_given(first.text, sought.question)
    return second.is_bold or not (is_new or _is_last_result(first, working, sought.lang))


def _is_outweighed(first: Mention, later: Mention, working: str, lang: str) -> bool:
    """Whether the first value's clause goes on to the answer, as in "3 cats + 4 cats = 7 cats"."""
    if first.is_bold or re.search(r" and | or |[,;(]", first.gap_to(later)):
        return False
    is_worked_out = _is_last_result(later, working, lang) and not _is_circumstance(later)
    return (
        later.is_bold or is_worked_out or bool(later.before.endswith("= ") and _OPERATION.search(first.text))
    )


def opening_value(
    rest: str, working: str, sought: Sought, boxed: str = "", is_label: bool = True
) -> str | None:
    """The answer in the text after a marker. `working` is the text before the marker.

    `boxed` is the answer of an earlier box. It gives way to a value that directly follows the marker, and
    after a label also to a sentence that does not mention it.
    """
    passage = read_passage(_with_digits(_OPENING_SIGN.sub(r"\1\2", rest)))
    text = passage.text
    if _STARTS_WORKING.match(text):
        return closing_value(rest, sought) or boxed or None
    values = next(iter(_sentences(passage, sought)), [])
    if not values or SENTENCE_END.search(text[: values[0].start + 1]):  # the first sentence has no value
        opening = undelimited(SENTENCE_END.split(text, maxsplit=1)[0])
        words = opening if HEDGE.search(opening) else opening.partition(", ")[0]
        is_a_word = len(words.split()) == 1 and len(words.strip("()")) > 1
        if boxed and not (is_label and (is_a_word or NEGATION.search(words))):
            return boxed
        is_prose = len(words.split()) > 3 and _PROSE_WORD.search(words)
        return closing_value(rest, sought) if is_prose else words or None
    if len(values) > 1 or not sought.is_number:
        end = SENTENCE_END.search(text, values[-1].end)
        sentence = undelimited(text[: end.start() if end else None])
        if not _PROSE_WORD.search(sentence) and not re.search(r" \(|\n", sentence):
            return sentence  # it is all one formula, or a row of numbers
    if len(values) > 1 and _is_subject(values[0], values[1], working, sought):
        values = values[1:]
    lead = _LEAD.fullmatch(text, 0, values[0].start)
    if lead and not any(_is_outweighed(values[0], later, working, sought.lang) for later in values[1:]):
        only_rounds_the_box = boxed and lead["rounded"] and not (is_label and boxed.isdecimal())
        return boxed if only_rounds_the_box else _written(values[0], sought)
    if boxed and (
        not is_label or any(same_value(simplified(boxed), value.text, sought.lang) for value in values)
    ):
        return boxed
    return _written(_likeliest(values, working, sought)[0], sought)


def _only_comments(values: list[Mention], earlier: Mention, question: str) -> bool:
    """Whether a sentence works nothing out, and only adds to the answer that was given before it."""
    text, before = earlier.passage.text, values[0].before
    if any(value.is_bold for value in values):
        return False
    if earlier.is_bold:
        asides = (_is_circumstance(v) or _is_remark(v) or _is_given(v.text, question) for v in values)
        return bool(_AFTERTHOUGHT.match(before)) or all(asides)
    if CONCLUSION.search(before) or "=" in earlier.text or _is_given(earlier.text, question):
        return False
    if not question:
        return bool(_DETAIL.fullmatch(text, values[0].start - len(before)))
    return _is_announced(earlier) and all(_is_given(value.text, question) for value in values)


def _context_start(reply: str, end: int, question: str) -> int:
    """How far back the text can bear on the last value, which ends at `end`. Reading less saves time."""
    earliest, nearby = max(0, end - 2 * MAX_ANSWER_CHARACTERS), reply[max(0, end - 400) : end]
    if "\\" in nearby or "$$" in nearby or "**" in nearby:
        return max(earliest, reply.find("\n", earliest, end - len(nearby)) + 1) if earliest else 0
    line = max(earliest, reply.rfind("\n", earliest, end) + 1)
    # The sentence before matters if the last one is short, or if its number may only repeat the question.
    is_given = question and any(number in question for number in _FIGURE.findall(nearby)[-1:])
    return line if is_given else max(line, reply.rfind(". ", line, end - 24) + 1)


def closing_value(reply: str, sought: Sought) -> str | None:
    """The answer of a reply with no box or marker: the likeliest value of the last sentence that has any."""
    is_one_formula = not sought.is_number and not _PROSE_WORD.search(reply) and ". " not in reply
    is_one_line = "\n" not in reply and len(reply) < MAX_ANSWER_CHARACTERS
    if is_one_line and (is_one_formula or _OPENING_SIGN.match(reply)):
        return opening_value(reply, "", sought)
    # A reply may open with its answer in bold, and go on to list the parts.
    if "**" in reply and (headline := _HEADLINE.match(reply)) and headline[1] not in sought.question:
        is_revised = _LATER_ANSWER.search(reply, headline.end()) or CONCLUSION.search(reply[-200:])
        reply = reply if is_revised else headline[0]
    up_to_last = _UP_TO_LAST_NUMBER if sought.is_number else _UP_TO_LAST_SYMBOL
    last = up_to_last.match(reply) or up_to_last.match(reply := _with_digits(reply[-200:]))
    if last is None:
        return None
    start, end = _context_start(reply, last.end(), sought.question), last.end()
    if sought.is_number and (plain := _PLAIN_CLOSE.fullmatch(reply, start)):
        return _written(Mention(plain["number"], Passage(reply, []), *plain.span("amount")), sought)
    passage = read_passage(reply[start : end + 200])
    sentences = _sentences(passage, sought)
    if not sentences:
        return None
    values, earlier = sentences[-1], [value for sentence in sentences[-3:-1] for value in sentence]
    stated = [value for value in earlier if value.is_bold][-1:] or earlier[-1:]
    if stated and _only_comments(values, stated[0], sought.question):
        values = stated
    working = reply[max(0, start - 200) : start] + passage.text[: values[0].start]
    return _written(_likeliest(values, working, sought)[-1], sought)
