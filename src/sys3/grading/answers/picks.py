"""Reads a pick from a closed set: an option's letter, a label such as `card_arrival`, or a yes or no.

A reply may mention several candidates. Its pick is the last one that it stresses, announces or calls correct.
Candidates that are offered together are returned together, as "A or C", which equals neither. So is a
candidate that is listed twice: "True, True" answers two questions, and must not also earn the gold "True".
"""

import re
from functools import lru_cache
from itertools import accumulate
from string import ascii_uppercase
from typing import NamedTuple

from sys3.grading.answers.comparison import same_answer
from sys3.grading.answers.markers import Reply
from sys3.grading.answers.passages import (
    CONCLUSION,
    MAX_ANSWER_CHARACTERS,
    NEGATION,
    OR,
    SENTENCE_END,
    Mention,
    Passage,
    read_passage,
)

_OPTION = r"(?i:option|choice|letter|answer|phương[ ]án|đáp[ ]án|câu)"
_LINK_WORD = r"(?:because|since|as|given|based|and|n?or|which|but|rather|instead|vì|hoặc|và)\b"
_LETTER = re.compile(
    rf"""(?<![a-zA-Z\d\\^_'])(?<![a-zA-Z]\()
    (?: {_OPTION}s?[ ]\(? | ["'“] | [(\[{{][ ]? | (?![AI][ ](?!{_LINK_WORD}|i[fs]\b)[a-z]) )  # not "A speed"
    (?P<name>[A-Z] | (?<![\s\S]{{8}})[a-z](?=[).]?$|[).\]][ ]))        # in lower case, only near the start
    (?![\w+\#^=(]|[-'.]\w|[ ]?[+*^=<>\\]|[ ]-[ ]\w\b|\)\^)             # not the start of a word or a formula
    ["'”]?(?:[ ]?[)\]}}])?""",
    re.VERBOSE | re.MULTILINE,
)
_LABEL = r"(?P<name>(?<![^\W_])[^\W_]++(?:_[^\W_]++)++)(?![.(]\w| ?[+*] ?\w)"
_YES_OR_NO = "yes|no|true|false"
_STANDS_ALONE = (
    rf"\b(?!-\w| (?!{_LINK_WORD}|(?:{_YES_OR_NO}|is|it|I|s?he|they|we|you|there|that|for|in|when)\b)\w)"
)
"""Follows a yes or a no, unlike the words in "no doubt" and "true love"."""

# What stands before a mention.
_FILLER = re.compile(
    r"\W*(?:(?:therefore|thus|then|clearly|indeed|(?:most )?likely|probably|either|both|I think(?: it is)?),? )*"
    r"\W*(?:the |a )?",
    re.IGNORECASE,
)
_BEST = r"(?:correct|right|best|closest|most \w+)"
_CHOOSING = re.compile(
    rf"\b(?:{_BEST} (?:option|choice|statement|response|one|letter|match|answer choice)s?(?: is| are| would be|:)"
    r"|(?:I|we)(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|my choice is|chọn)[:\s]*\Z",
    re.IGNORECASE,
)
_ANNOUNCING = re.compile(
    r"(?:\b(?:is|be|it's|là|ist|as|to|say|matches|leaves|with|so|thus|hence|therefore|actually)|[:：=是])"
    r"[,:]?[\s\"']*(?:the |an? )?\Z",
    re.IGNORECASE,
)
_PART_OF_A_WORD = re.compile(r"[\w.^/-]\Z")
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|instead|reflection)\b", re.IGNORECASE)
_REASON = re.compile(r",? ?\b(?:because|since|vì)\b|, as\b")
_NOT_CLAIMED = re.compile(rf"(?i:{NEGATION.pattern})|{_REASON.pattern}|\b(?:or|hoặc|Both) \Z")
# What stands after a mention.
_PRAISE = re.compile(rf" (?:is|are) (?:the {_BEST}|correct|right|the answer)\b(?! only)")
_ALSO_PRAISED = re.compile(
    r" (?:(?:is|seems) (?:also|equally)|(?:could|may|might) also be) (?:right|corr|poss)"
)
_DISCUSSION = re.compile(
    r"(?:(?:,|,? and) \(?[A-Z]\)?)*,? (?:is|are|was|does|do|has|would|fails?|cannot|sai|không)\b"
    r"(?! (?:also|equally|both|all (?:corr|right)|(?:correct|right)\b(?! only)))"
)
_REFUSAL = re.compile(rf" is(?:n't| not| wrong| incorrect)\b|\?|[,.]? \(?(?i:{OR})\b")
_LATER_DENIAL = re.compile(rf"(?:(?!{_REASON.pattern})[^.\n])*?(?:{NEGATION.pattern})")
_CLAUSE_END = re.compile(rf"[\"']?(?:[,.;:!](?!\w)|[)\n]|$| [-—(]| {_LINK_WORD})|(?<=\))")
_LINE_END = re.compile(r"\W*?(?:\n|$)|(?<=\w\w)[.,;] ")
_LIST_ITEM = re.compile(r"(?:Option )?\(?\w+(?:[.):]| [-—]) \S")
# What stands between two mentions.
_NO_WORDS = re.compile(r"(?:[^\w=]|\d+\.|and|và|nor|[Tt]he)*")
_LIST_SEPARATOR = re.compile(r"[,;]? (?:and |và )?|[,;]")
_ALTERNATIVE = re.compile(
    rf"[^\n]*\b(?:{OR}|otherwise|alternatively|else|unless it is|(?:could|might|may)(?: also)? be)(?: also)?,? ",
    re.IGNORECASE,
)


class Candidates(NamedTuple):
    pattern: re.Pattern[str]
    """Matches a mention. Its group `name` is the candidate."""
    options: dict[str, str]
    """The text of each option by its letter, if the question lists them."""
    lang: str = "en"


def _plain(text: str) -> str:
    return read_passage(text, mark_formulas=False).text


@lru_cache(maxsize=1024)
def letters_of(question: str, lang: str = "en") -> Candidates:
    """The options in the question's last run of lines that are lettered from A. With none, any letter."""
    options: dict[str, str] = {}
    for letter, text in re.findall(r"^[ \t]*\(?([A-Z])[.):][ \t]+(.*)", question, re.MULTILINE):
        if letter == "A":
            options = {}
        if letter == ascii_uppercase[len(options) : len(options) + 1]:
            options[letter] = _plain(text).lower().strip(" .\"'").removeprefix("the ")
    return Candidates(_LETTER, options if len(options) > 1 else {}, lang)


def yes_or_no(words: str = _YES_OR_NO) -> Candidates:
    """Any of the four words counts as the first of a text. Later on, only `words` do."""
    return Candidates(re.compile(rf"(?i)\b(?P<name>{words}|^(?:{_YES_OR_NO})){_STANDS_ALONE}"), {})


def candidates_like(gold: str, statement: str) -> Candidates | None:
    """The closed set of a gold label or verdict. None for other golds, and for a label stated in plain words."""
    gold = gold.strip().rstrip(".").lower()
    if re.fullmatch(rf"{_LABEL}\??", gold) and "_" in statement:
        return Candidates(re.compile(_LABEL + r"\??" * gold.endswith("?")), {})
    if not re.fullmatch(_YES_OR_NO, gold):
        return None
    # In a longer reply to a yes-or-no question, "true" is more often about something else.
    is_one_sentence = not SENTENCE_END.search(statement.rstrip("."))
    return yes_or_no(_YES_OR_NO if is_one_sentence else "yes|no" if gold in ("yes", "no") else "true|false")


def _occurrences(passage: Passage, candidates: Candidates) -> list[Mention]:
    """Each candidate's name, and each option's text that ends a clause, in order and longest first."""
    options, lowered, found = candidates.options, passage.text.replace("İ", "I").lower(), []
    for match in candidates.pattern.finditer(passage.text):
        name = match["name"].upper() if len(match["name"]) == 1 else match["name"]
        if name in options or not options:
            found.append(Mention(name, passage, *match.span()))
    # "E. coli" and "I and II" are options' texts, but a lone "B" is a letter whatever the options say.
    for letter, text in options.items():
        if (len(text) > 1 or text.isdigit()) and text in lowered and [*options.values()].count(text) == 1:
            for end in accumulate(len(part) + len(text) for part in lowered.split(text)[:-1]):
                mention = Mention(letter, passage, end - len(text), end)
                if mention.precedes(_CLAUSE_END) and not mention.follows(_PART_OF_A_WORD):
                    found.append(mention)
    return sorted(found, key=lambda mention: (mention.start, -mention.end))


def _offered_together(left: Mention, right: Mention) -> bool:
    """Whether two neighbours are a list, a hedge, or a letter and its option's text."""
    gap, text = left.gap_to(right), left.passage.text
    if right.text in left.text.split(" or "):
        return "\n" not in gap and bool(_NO_WORDS.fullmatch(gap))
    if right.precedes(_DISCUSSION) or NEGATION.search(re.sub(r"\bif\b", "", gap)) or _REASON.search(gap):
        return False
    if gap in (" ", ". ") and re.match(r"[A-Z]\.? (?![A-Z]\b)\w", text[right.start :]):
        return False  # an option's text, as in "C. E. coli"
    # "A, C" is a list, but a new sentence that starts with C may only discuss it.
    if _NO_WORDS.fullmatch(gap) and (not SENTENCE_END.search(gap) or right.precedes(_LINE_END)):
        return True
    is_next_item = right.text > left.text and _LIST_ITEM.match(text, right.start)
    if is_next_item and re.fullmatch(r".*(?:[,;.] | and |\n(?:- )?)", gap):
        return not right.precedes(_LATER_DENIAL)
    both_praised = right.precedes(_ALSO_PRAISED) or (left.precedes(_PRAISE) and right.precedes(_PRAISE))
    return bool(both_praised or _ALTERNATIVE.fullmatch(gap))


def _is_listed_again(left: Mention, right: Mention) -> bool:
    """True for "B, B". False for "B B) argon" and for "B, B is the only metal"."""
    gap = left.gap_to(right)
    if right.precedes(_DISCUSSION) or (gap == " " and len(right.text) == 1):
        return False
    ends_alike = re.search(rf"(?<!\w){re.escape(right.written)}\Z", left.written, re.IGNORECASE)
    return bool(ends_alike and _LIST_SEPARATOR.fullmatch(gap))


def _mentions(text: str, candidates: Candidates) -> list[Mention]:
    """The mentions that the text does not deny, with those that are offered together joined into one."""
    passage = read_passage(text, mark_formulas=False)
    mentions: list[Mention] = []
    for mention in _occurrences(passage, candidates):
        previous = mentions[-1] if mentions else None
        if previous and mention.start < previous.end:
            continue  # it is part of a longer mention
        if previous and _is_listed_again(previous, mention):
            mentions[-1] = previous._replace(text=f"{previous.text}, {mention.text}", end=mention.end)
        elif previous and _offered_together(previous, mention):
            names = dict.fromkeys([*previous.text.split(" or "), mention.text])
            mentions[-1] = previous._replace(text=" or ".join(names), end=mention.end)
        else:
            mentions.append(mention)
    claimed = []
    for earlier, mention in zip([None, *mentions], mentions, strict=False):
        gap = earlier.gap_to(mention) if earlier else passage.text[: mention.start]
        clause = re.split(r"[,;:]|\b(?:but|so)\b", min(mention.before, gap, key=len))[-1]
        if not (_NOT_CLAIMED.search(clause) or mention.precedes(_REFUSAL)):
            claimed.append(mention)
    return claimed


def _is_chosen(mention: Mention) -> bool:
    """True for "the best option is B" and "B is correct"."""
    return bool(mention.follows(_CHOOSING, reach=40) or mention.precedes(_PRAISE))


def _is_named(mention: Mention) -> bool:
    """False for a bare capital, as in "vitamin C", and for an option's text, which prose may just use."""
    is_marked = re.search(rf"(?:\(|{_OPTION}s? ){mention.text}\b|^{mention.text}[.)]", mention.written)
    return len(mention.text) > 1 or bool(is_marked) or mention.is_bold


def _is_stressed(mention: Mention) -> bool:
    """True for "**B**", "B. argon", "it must be B" and "so option B fits", but not for "**B** is a metal"."""
    if mention.precedes(_DISCUSSION):
        return False
    is_announced = mention.follows(_ANNOUNCING) or _FILLER.fullmatch(mention.before)
    concludes = CONCLUSION.search(mention.before) or _SECOND_THOUGHT.search(mention.before)
    return bool(
        mention.is_bold
        or (is_announced and mention.precedes(_CLAUSE_END))
        or (concludes and _is_named(mention))
    )


def _by_value(sentence: str, candidates: Candidates) -> set[str]:
    """The options whose value the sentence gives in another spelling, as 12.50 for 12.5."""
    *subject, value = re.split(r"\b(?:is|are|là) ", _REASON.split(sentence)[0])
    if len(value) > 60 or not re.search(r"\d", value) or NEGATION.search("".join(subject)):
        return set()
    return {
        letter for letter, text in candidates.options.items() if same_answer(value, text, candidates.lang)
    }


def _likeliest(mentions: list[Mention], text: str, candidates: Candidates) -> str | None:
    """The candidate that the first of several signs points to, if it points to only one."""
    # A list that goes through the candidates picks none of them, unless it ends by repeating one.
    items = [m for m in mentions if not m.before.strip("-* \n") and _LIST_ITEM.match(m.passage.text, m.start)]
    first_items = {item.text: item for item in reversed(items)}.values()
    mentions = [m for m in mentions if len(first_items) < 2 or m not in first_items]
    named = [m for m in mentions if _is_named(m) and not m.precedes(_LATER_DENIAL)]
    # What is stressed in the middle of a reply is more often working than an answer.
    opening = [m for m in mentions if "\n" not in text[: m.start]]
    closing = [m for m in mentions if not SENTENCE_END.search(text[m.end :])]
    stressed = list(filter(_is_stressed, mentions))
    concluding = [m for m in closing if m in named or not m.before.strip() or CONCLUSION.search(m.before)]
    picks = [m for m in mentions if _is_chosen(m) or (m in stressed and (m in opening or m in concluding))]
    # The signs, strongest first. The first is for one sentence that opens with its pick: "False, the rest is true".
    for names in (
        {mention.text for mention in closing if mention.start == 0 and mention in stressed},
        {mention.text for mention in picks[-1:]},
        {mention.text for mention in closing if mention in named or mention in stressed},
        _by_value(SENTENCE_END.split(text)[-1], candidates),
        {mention.text for mention in list(filter(_is_named, stressed))[-1:]},
        {mention.text for mention in named},
    ):
        if len(names) == 1:
            return names.pop()
    return None


def _listed_labels(text: str) -> str | None:
    """A bare list that holds a label offers all its items, even those that are plain words."""
    items = dict.fromkeys(re.split(r" ?[,;/|] ?", _plain(text).rstrip(".")))
    is_list = len(items) > 1 and all(re.fullmatch(r"\w+\??", item) for item in items)
    return " or ".join(items) if is_list and any("_" in item for item in items) else None


def opening_pick(text: str, candidates: Candidates) -> str | None:
    """The pick of the first sentence of a box, or of the text after a marker."""
    text = text[:MAX_ANSWER_CHARACTERS]
    sentence = SENTENCE_END.split(_plain(text))[0]
    if listed := _listed_labels(sentence):
        return listed
    mentions = [mention for mention in _mentions(text, candidates) if mention.start < len(sentence)]
    if mentions and _FILLER.fullmatch(mentions[0].before):
        return mentions[0].text
    return _likeliest(mentions, sentence, candidates)


def closing_pick(text: str, candidates: Candidates) -> str | None:
    """The pick of a text with no marker. Of a long text, only the first line and the end are read."""
    if len(text) > 3 * MAX_ANSWER_CHARACTERS:
        text = text[:MAX_ANSWER_CHARACTERS].partition("\n")[0] + "\n\n" + text[-2 * MAX_ANSWER_CHARACTERS :]
    return _listed_labels(text) or _likeliest(
        _mentions(text, candidates), _plain(text).rstrip("."), candidates
    )


def last_chosen(text: str, candidates: Candidates) -> str | None:
    """The last candidate that the text chooses outright, as in "I pick B" or "B is correct"."""
    chosen = list(filter(_is_chosen, _mentions(text[-2 * MAX_ANSWER_CHARACTERS :], candidates)))
    return chosen[-1].text if chosen else None


def find_pick(reply: Reply, candidates: Candidates) -> str | None:
    """The pick of the last marker or box that names a candidate. One that holds only a value is skipped."""
    text, box, markers = reply
    for marker in markers:
        if marker.name in ("a:", "a :") and len(marker.rest.partition("\n")[0]) > len("(B)."):
            continue  # it starts the text of option A
        # "The answer is A" gives way to a later choice, but "Answer: A" stands.
        later = None if marker.is_label else last_chosen(marker.rest, candidates)
        if pick := later or opening_pick(marker.rest, candidates):
            return pick
        if NEGATION.match(marker.rest.lstrip("(*")) or (marker.is_label and not box):
            return closing_pick(marker.rest, candidates)
    if box and (pick := last_chosen(text[box.end :], candidates) or opening_pick(box.content, candidates)):
        return pick
    return closing_pick(text, candidates)
