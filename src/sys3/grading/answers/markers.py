"""Finds where a reply states its answer: in a box, or after a marker such as `Answer:`."""

import re
from collections import deque
from typing import NamedTuple

from sys3.grading.answers.passages import CONCLUSION, MAX_ANSWER_CHARACTERS, simplified

_CHECK_WORD = r"(?:correct|right|verified|confirmed|consistent|reasonable|valid|plausible|unique)\b"
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z]) ?")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKER = re.compile(
    r"""(?=[\#<ađdktf])(?:
      # GSM8K's four signs, but not a Markdown heading
      \#\#\#\#(?!\#)(?=[^\n]{0,200}+\Z|[ ]?(?:[-$\\*]{0,3}\d[^\n]{0,24}+)?$)(?![ ]\d\.[ ]\w)
    | <answer>
    | (?P<initial>(?:^|(?<=^\*\*))a[ ]?: | \ba:(?=[ ]?\S{1,40}+\Z))
    | \banswer[*_"]{0,2}[ ]?[:=] | (?:^|(?<=\#[ ])|(?<=\*\*))answer\**[ ]?$
    | \banswer[ ](?:to[ ](?:th(?:e|is)[ ]\w+|whether[^.\n]{1,80})[ ])?(?P<verb>is|(?:would|should|must)[ ]be)\b
    | \bfinal[ ]answer[*_]{0,2}(?:[ ]*$|[ ][-–—][ ])
      # Vietnamese
    | \bđáp[ ](?:án|số)(?:[ ](?:cuối[ ]cùng|cuối|đúng))?[*_]{0,2}
        (?:[ ]?[:=]|[ ]là\b(?![ ](?:đúng|chính))|[ ]*$|(?=[ ]-?\d|[ ](?-i:[A-Z])\b))
    | \b(?:trả[ ]lời|kết[ ]quả[ ]cuối[ ]cùng)[*_]{0,2}(?:[ ]?:|[ ]là\b)
    | \b(?:đs|dap[ ](?:an|so)(?:[ ]cuoi)?)[ ]?:
    )""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_MARKERS_KEPT = 6
_CHECK = re.compile(rf" (?:(?-i:[a-z]+) )?(?:because\b|{_CHECK_WORD})", re.IGNORECASE)
_SUPPOSING = re.compile(r"\b(?:if|had|otherwise|without|unless|suppose)\b[^.\n]*\Z", re.IGNORECASE)
_NOT_CLAIMED = re.compile(
    r"\b(?:(?:if|whether|suppose|might think|(?:check|verify|confirm|test)(?:ing)?)(?: that)? (?:the|our|my|this)"
    r"|wrong|incorrect|tempting) \Z",
    re.IGNORECASE,
)
_RETRACTION = re.compile(
    r"(?<=[\s*])(?:Correction\**:|(?:Wait|Actually|Sorry|Oops)[,.!]? "
    r"(?:no[,.!]|I meant\b|I made a mistake[,.!]|th(?:at|is)(?:'s| is| was) (?:wrong|incorrect|not right)[,.!]))"
)
_COMMENTARY = re.compile(
    r"\n[\W_]{0,6}(?:(?:[A-Z][a-z]+ )?(?:Note|Check|Verification|Explanation)|Here's (?:why|how))\**(?::|\n)"
    r"|[.\n] ?(?:Would you like|Let me know)\b"
)
# Looking for a plain word first is several times as fast as trying a pattern at every position.
_MARKER_CUES = ("####", "answer", "final answer", "a:", "a :", "đáp", "đs", "dap ", "trả lời", "kết quả")
_RETRACTION_CUES = ("Wait", "Actually", "Sorry", "Oops", "Correction")
_COMMENTARY_CUES = ("Note", "Check", "Verif", "Explan", "Here's", "Would", "Let me")


class Box(NamedTuple):
    content: str
    """Empty for a box that is never closed."""
    start: int
    end: int


class Marker(NamedTuple):
    name: str
    """As it is written, in lower case."""
    start: int
    rest: str
    """The text that the marker introduces."""
    is_label: bool
    """True for `Answer:`, and False for words that also occur in working, as "the answer is" and "A:" do."""


class Reply(NamedTuple):
    """A reply's text, and the places where it states its answer."""

    text: str
    box: Box | None
    markers: list[Marker]
    """The last few markers after the box, latest first."""

    @property
    def boxed(self) -> str:
        return self.box.content if self.box else ""

    @property
    def marker(self) -> Marker | None:
        return self.markers[0] if self.markers else None

    @property
    def is_marked(self) -> bool:
        return bool(self.marker or self.boxed)

    @property
    def statement(self) -> str:
        """The text after the last marker, or else the box's content, or else the whole reply."""
        return self.marker.rest if self.marker else self.boxed or self.text


def last_box(text: str) -> Box | None:
    opening = deque(_BOX.finditer(text), maxlen=1)
    if not opening:
        return None
    start, inside = opening[0].span()
    rest = text[inside : inside + MAX_ANSWER_CHARACTERS + 2]
    if not rest.startswith("{"):
        bare = re.split(r"[$\s]", rest)[0]
        return Box(bare, start, inside + len(bare))
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Box(rest[1 : brace.start()].strip(), start, inside + brace.end())
    return Box("", start, inside)


def is_a_check(gold: str) -> bool:
    """Whether the gold is a word such as "valid". For any other gold, "the answer is valid" states no answer."""
    return bool(re.fullmatch(rf"(?i)(?:in|un|not )?{_CHECK_WORD}\.?", simplified(gold[:40])))


def _states_an_answer(found: re.Match[str], after_box: bool, allow_checks: bool) -> bool:
    """False for "so the answer is correct" and for "with no discount, the answer would be 100"."""
    text, start, verb = found.string, found.start(), (found["verb"] or "").lower()
    if text[start - 1 : start] == " " and _NOT_CLAIMED.search(text, max(0, start - 32), start):
        return False
    if verb == "would be" and (after_box or _SUPPOSING.search(text, max(0, start - 120), start)):
        return False
    return not verb or allow_checks or not _CHECK.match(text, found.end())


def _marker(found: re.Match[str]) -> Marker:
    """Leaves out the layout after the marker, such as the end of the bold or the braces that it stands in."""
    text, start, name = found.string, found.start(), found[0].lower()
    line = text[text.rfind("\n", 0, start) + 1 : found.end()]
    rest = text[found.end() :].lstrip().partition("</answer>")[0]
    if line.count("**") % 2:
        rest = rest.replace("**", "", 1)
    if name != "<answer>":
        # A brace or a dash is layout only where it can be. Elsewhere it is part of the answer.
        rest = rest.lstrip(":= \n}" if "{" in line else ":= \n")
        if text[found.end() : found.end() + 8].lstrip("*: ").startswith("\n"):
            rest = rest.removeprefix("- ")
        rest = re.sub(r"^[*>] (?=.*\w)", "", rest)
    return Marker(name, start, rest, is_label=not (found["verb"] or found["initial"]))


def last_markers(text: str, box: Box | None = None, allow_checks: bool = False) -> list[Marker]:
    """The last few markers after the box, latest first. With `allow_checks`, "the answer is valid" is one."""
    start = 0
    if box:
        # When a token budget runs out, "Final answer:" may be appended inside an open box, which the model then closes.
        line_break = text.find("\n", box.start, box.end)
        start = line_break if line_break >= 0 else box.end
    lowered = text[start:].replace("İ", "I").lower()
    cues = [lowered.find(cue) for cue in _MARKER_CUES if cue in lowered]
    if not cues:
        return []
    candidates = deque(_MARKER.finditer(text, start + max(0, min(cues) - 1)), maxlen=_MARKERS_KEPT)
    # Words such as "the answer is", in or after an answer tag, only talk about the tag's answer.
    tag = text.rfind("<answer>", start, max(0, text.rfind("</answer>")))
    return [
        _marker(found)
        for found in reversed(candidates)
        if _states_an_answer(found, box is not None, allow_checks)
        and not ((found["verb"] or found[0] == "<answer>") and 0 <= tag < found.start())
    ]


def after_retraction(text: str) -> str:
    """What follows the last "Wait, no" or its like, which takes back any answer before it."""
    last = any(map(text.__contains__, _RETRACTION_CUES)) and deque(_RETRACTION.finditer(text), maxlen=1)
    return text[last[0].end() :].lstrip() if last else text


def before_commentary(text: str) -> str:
    """The text without a closing note, check or explanation, unless that part gives an answer of its own."""
    heading = any(map(text.__contains__, _COMMENTARY_CUES)) and _COMMENTARY.search(text)
    if not heading:
        return text
    rest = text[heading.end() :]
    is_marked = last_box(rest) or any(marker.is_label for marker in last_markers(rest))
    goes_on = "\n\n" in rest.lstrip("* \n") or CONCLUSION.search(rest)
    return text if is_marked or goes_on else text[: heading.start() + 1].rstrip()
