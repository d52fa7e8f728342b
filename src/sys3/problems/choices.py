"""Multiple-choice rows: finds their options, and tells which option the gold answer picks."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from sys3.config.data import GoldForm, Source
from sys3.errors import UserError
from sys3.grading.base import unpacked
from sys3.problems.fields import PLAIN_QUESTION_COLUMNS
from sys3.problems.rows import BadCell, Row, column_key, data_flag, whole_text

OPTION_COLUMNS = ("choices", "options", "question.choices", "answer_choices", "endings", "lựa chọn")
_ONE_OPTION_COLUMN = re.compile(r"(option|choice|opt?|answer|đápán|phươngán|lựachọn|)([a-z]|\d\d?)")
_WRONG_COLUMN = re.compile(r"(?:(?:incorrect|wrong)(?:answer|option|choice)?|distractor|đápánsai)s?\d*")
_MARKER = re.compile(r"(?<![^\s,;|])(?P<open>[(\[]?)(?P<letter>[A-Za-z])(?P<close> ?\)|[.:\]])")
_LABEL = re.compile(r"\(?([A-Za-z]|\d\d?)[.)]?")


class Options(NamedTuple):
    texts: Sequence[str]
    labels: Sequence[str] = ()
    """The file's own letters or numbers for the options, if it has any."""
    stem: str = ""
    """The text before the first option, if the options were cut from one string."""
    are_wrong: bool = False
    """The row lists only the wrong options, and its gold is the text of the right one."""


def lettered(stem: str, texts: Sequence[str]) -> str:
    """The stem, and then one line for each option, such as "A. cat"."""
    if len(texts) > len(LETTERS):
        raise BadCell(f"there are {len(texts)} options, and the limit is {len(LETTERS)}")
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    return f"{stem}{lines}" if stem.endswith("\n") or not stem else f"{stem.rstrip()}\n{lines}"


def _run_of_markers(text: str, at_line_starts: bool) -> list[re.Match[str]]:
    """The longest run A, B, C, ... in one style. Within a line, a stray marker of that style spoils it."""
    styles = defaultdict(list)
    for marker in _MARKER.finditer(text):
        before = text[max(0, marker.start() - 8) : marker.start()].rstrip(" \t")
        if not at_line_starts or not before or before.endswith("\n"):
            styles[marker["open"], marker["close"], marker["letter"].isupper()].append(marker)
    runs = []
    for markers in styles.values():
        letters = "".join(marker["letter"] for marker in markers).upper()
        start = letters.rfind("A")
        if start >= 0 and LETTERS.startswith(letters[start:]) and (at_line_starts or start == 0):
            runs.append(markers[start:])
    return max(runs, key=len, default=[])


def options_in(text: str) -> Options | None:
    """The options in a text such as "Which? (A) one (B) two"."""
    markers = _run_of_markers(text, at_line_starts=True)
    markers = markers if len(markers) > 1 else _run_of_markers(text, at_line_starts=False)
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    texts = [text[marker.end() : end].strip() for marker, end in zip(markers, ends, strict=False)]
    if len({each[-1:] for each in texts[:-1]}) == 1:
        texts[:-1] = [each.rstrip(",;| ") for each in texts[:-1]]
    return Options(texts, stem=text[: markers[0].start()]) if len(texts) > 1 and all(texts) else None


def _cleaned(values: Sequence[Any], column: str, labels: Sequence[Any] = ()) -> Options:
    """The options without their own letters, and without the empty cells that pad a table's short rows."""
    texts = [whole_text(value, column) for value in values]
    names = [found[1].upper() for label in labels if (found := _LABEL.fullmatch(str(label).strip()))]
    names = names if len(set(names)) == len(texts) else []
    if names and all(name.isalpha() for name in names):
        # So that "both A and B" keeps its meaning.
        names, texts = map(list, zip(*sorted(zip(names, texts, strict=True)), strict=True))
    while texts and not texts[-1]:
        texts.pop()
    if not all(texts):
        raise BadCell(f"option {texts.index('') + 1} in '{column}' is empty")
    markers = [marker for text in texts if (marker := _MARKER.match(text)) and text[marker.end() :]]
    if "".join(marker["letter"] for marker in markers).upper() == LETTERS[: len(texts)] and len(texts) < 27:
        texts = [text[marker.end() :].strip() for text, marker in zip(texts, markers, strict=True)]
    return Options(texts, names[: len(texts)])


def _text_and_label(value: dict[Any, Any]) -> tuple[Any, Any]:
    option = Row({str(key): item for key, item in value.items()})
    return option.take("text", "content", "value", "option"), option.take("label", "key", "letter", "id")


def _in_cell(value: Any, column: str) -> Options | None:
    """The options in one cell: a list, a mapping from letters, or a text with markers or separators."""
    if isinstance(value, str) and re.search(r"""['"]\s+['"]""", value) and value.startswith("["):
        # NumPy prints no commas, and Python would join such neighbours into one string.
        value = re.sub(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,?""", r"\1,", value)
    value = unpacked(value)
    if isinstance(value, str):
        if found := options_in(value):
            return found
        mark = next((mark for mark in "\n|;" if mark in value.strip()), None)
        return _cleaned(value.strip().split(mark), column) if mark else None
    if isinstance(value, dict):
        texts, labels = _text_and_label(value)
        if isinstance(texts, list):
            return _cleaned(texts, column, labels if isinstance(labels, list) else ())
        if all(_LABEL.fullmatch(str(key).strip()) for key in value):
            return _cleaned(list(value.values()), column, list(value))
    if isinstance(value, list | tuple):
        pairs = [_text_and_label(item) if isinstance(item, dict) else (item, None) for item in value]
        return _cleaned([text for text, _ in pairs], column, [label for _, label in pairs])
    return None


@lru_cache(maxsize=256)
def _spread_columns(columns: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The columns of one option each, such as A, B, C or option_1, option_2; and those of wrong answers."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for column in columns:
        if found := _ONE_OPTION_COLUMN.fullmatch(column_key(column)):
            families[found[1]][found[2].upper()] = column
    runs = []
    for family in families.values():
        for names in (LETTERS, [str(n) for n in range(28)], [str(n) for n in range(1, 28)]):
            length = next((index for index, name in enumerate(names) if name not in family), len(names))
            runs.append([family[name] for name in names[:length]])
    ordered = max(runs, key=len, default=[])
    wrong = [column for column in columns if _WRONG_COLUMN.fullmatch(column_key(column))]
    return ordered if len(ordered) > 1 else [], wrong


def _wrong_answers(row: Row, columns: Sequence[str]) -> Options:
    texts = []
    for column in columns:
        value = row.use(column)
        listed = unpacked(value) if len(columns) == 1 else value
        texts += [whole_text(each, column) for each in (listed if isinstance(listed, list) else [value])]
    return Options(list(dict.fromkeys(filter(None, texts))), are_wrong=True)


def _are_option_columns(row: Row, columns: Sequence[str], question: str) -> bool:
    """Whether the columns are options. Columns a, b and c may hold the numbers in the question instead."""
    first = column_key(columns[0])
    if first.startswith(("opt", "choice", "phương", "lựa")) or list(columns[:3]) == ["A", "B", "C"]:
        return True
    words = set(re.findall(r"\w+", question))
    in_cells = [set(re.findall(r"\w+", str(row.cells[column]))) for column in columns]
    repeated = sum(bool(in_cell) and in_cell <= words for in_cell in in_cells)
    return first == "a" and len(columns) > 2 and repeated < 2


def _in_columns(row: Row, named: Sequence[str], question: str, surely_choice: bool) -> Options | None:
    """The options in a row's columns, other than those that the question was read from."""
    if len(named) > 1:
        return _cleaned([row.use(path) for path in named], ", ".join(named))
    for path, value in ({named[0]: row.use(named[0])} if named else row.find(*OPTION_COLUMNS)).items():
        if (named or not row.is_used(path)) and (found := _in_cell(value, path)) and len(found.texts) > 1:
            row.use(path)
            return found
    ordered, wrong = _spread_columns(tuple(row.cells))
    if not row.used.isdisjoint([*ordered, *wrong]):
        return None
    if ordered and (surely_choice or _are_option_columns(row, ordered, question)):
        found = _cleaned([row.use(column) for column in ordered], ", ".join(ordered))
        return found if len(found.texts) > 1 else None
    if len(wrong) > 1 or (wrong and (surely_choice or isinstance(unpacked(row.cells[wrong[0]]), list))):
        found = _wrong_answers(row, wrong)
        return found if found.texts else None
    return None


LETTER = re.compile(r"(?:(?:option|choice) )?[(\[]?([a-z])[.)\]]?", re.IGNORECASE)
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])[.):] ?(.+)", re.IGNORECASE | re.DOTALL)
_INDEX = re.compile(r"(\d\d?)(?:[.,]0)?")


class Pick(NamedTuple):
    """A multiple-choice gold, before it is known whether the file means a letter, an index or a text."""

    gold: str
    letters: Mapping[GoldForm, str]
    """The option that the gold names under each form that fits it."""

    @property
    def is_number(self) -> bool:
        return "letter" not in self.letters and bool(_INDEX.fullmatch(self.gold))


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def read_pick(gold: str, options: Options) -> Pick:
    """Reads the gold in every form that fits it: "2" may be an index from 0, an index from 1 or an option's text."""
    texts, labels = options.texts, list(options.labels or LETTERS)
    found: dict[GoldForm, int] = {}
    letter, both, index = LETTER.fullmatch(gold), _LETTER_AND_TEXT.fullmatch(gold), _INDEX.fullmatch(gold)
    same = [n for n, text in enumerate(texts) if text == gold]
    same = same or [n for n, text in enumerate(texts) if _normalised(text) == _normalised(gold)]
    if len(same) == 1:
        found["text"] = same[0]
    if (label := letter or index) and label[1].upper() in labels:
        found["letter"] = labels.index(label[1].upper())
    elif letter and labels[0].isdecimal():
        found["letter"] = LETTERS.index(letter[1].upper())
    elif both and both[1].upper() in labels[: len(texts)]:
        named = labels.index(both[1].upper())
        if _normalised(texts[named]) == _normalised(both[2]):
            found["letter"] = named
    elif index:
        found |= {"index_from_0": int(index[1]), "index_from_1": int(index[1]) - 1}
    return Pick(gold, {form: LETTERS[n] for form, n in found.items() if 0 <= n < len(texts)})


class GoldForms:
    """How one source writes its golds: the forms that fit most of its rows, unless the user names one."""

    def __init__(self, picks: Iterable[Pick], named: GoldForm | None) -> None:
        self._named = named
        self._fits: dict[bool, Counter[GoldForm]] = {True: Counter(), False: Counter()}
        for pick in picks:
            self._fits[pick.is_number].update(pick.letters.keys())

    def _likeliest(self, pick: Pick) -> list[GoldForm]:
        own, other = self._fits[pick.is_number], self._fits[not pick.is_number]
        # All numbers share one form, or a stray 4 among indices from 0 would pass as an index from 1.
        ranks = {form: (own[form], other[form]) for form in (own if pick.is_number else pick.letters)}
        return [form for form, rank in ranks.items() if rank == max(ranks.values())]

    def letter(self, pick: Pick, place: str) -> str:
        forms = self._likeliest(pick)
        if self._named and (pick.is_number or not self._named.startswith("index")):
            forms = [self._named]
        letters = {form: pick.letters.get(form) for form in forms}
        if len(set(letters.values())) > 1:
            meanings = ", and ".join(f"{letters[form] or 'no option'} as {form}" for form in sorted(forms))
            raise UserError(
                f"{place}: the answer {pick.gold[:40]!r} means {meanings}. The other rows do not settle it. "
                f"Say which with {data_flag(f'answer_is: {min(forms)}')}."
            )
        if letter := next(iter(letters.values()), None):
            return letter
        how = f" as {forms[0]}" if forms else " by letter, index or text"
        raise BadCell(f"the answer {pick.gold[:40]!r} does not name exactly one option{how}")


def _shows_options(inline: Options, listed: Options) -> bool:
    """Whether the question shows these options, perhaps with an instruction after the last."""
    shown, wanted = ([" ".join(text.split()) for text in each.texts] for each in (inline, listed))
    if listed.are_wrong:
        return set(wanted) < set(shown)
    return shown[:-1] == wanted[:-1] and shown[-1].startswith(wanted[-1])


def choice_options(row: Row, source: Source, question: str, gold: str, is_named: bool) -> Options | None:
    """The row's options, with the question as their stem. `is_named` means that the task is set to choice."""
    by_letter = bool(LETTER.fullmatch(gold))
    listed = _in_columns(row, source.options, question, is_named or by_letter)
    inline = options_in(question) if listed or by_letter or is_named else None
    if listed and not (inline and _shows_options(inline, listed)):
        return listed._replace(stem=f"{question}\n{listed.stem}".rstrip() + "\n")
    if not inline and (is_named or (by_letter and gold.isupper() and row.find(*OPTION_COLUMNS))):
        raise BadCell(
            "there are no options. Give them as a list, as one text 'A. ... B. ...', or name their "
            f"columns with {data_flag('options: COLUMNS')}"
        )
    if is_named or not inline or (listed and not by_letter):
        return inline
    # A question from a plain column stays as it was typed, since rewording it would change its id and split.
    plain = row.find(*source.question, *PLAIN_QUESTION_COLUMNS).values()
    is_plain = any(isinstance(text, str) and text.strip() and text.strip() in question for text in plain)
    if is_plain and lettered(inline.stem, inline.texts) != question:
        return None
    return inline if read_pick(gold, inline).letters else None
