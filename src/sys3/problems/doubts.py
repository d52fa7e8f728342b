"""Finds rows that can be read, but are probably not what their author meant, and corrects them or warns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from fractions import Fraction

from sys3.config.data import Source
from sys3.core.progress import warn
from sys3.grading.code import TEST_COLUMNS
from sys3.problems.choices import LETTER, options_in
from sys3.problems.entries import Entry
from sys3.problems.fields import ratings
from sys3.problems.rows import THOUSANDS_OR_DECIMAL, NoGold, Row, column_key, data_flag

_LONG_DECIMAL = re.compile(r"-?\d{1,9}[.,](\d{7,17})")
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(\d\d?|\d{4,})|\d{4,},\d+|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,}")
_SWAP_MARKS = str.maketrans(",.", ".,")
_ONE_NUMBER = re.compile(r"(?P<before>[^\d\\(\[{]{0,4})(?P<digits>\d[\d.,]*\d)(?P<after>[^\d\\)\]}]{0,12})")


def _restore_fraction(entry: Entry) -> None:
    """A spreadsheet or a program saves 1/3 as 0.333333333, which no right reply equals."""
    found = _LONG_DECIMAL.fullmatch(entry.problem.answer)
    if not found or re.search(r"decimal|digit|places", entry.problem.question):
        return
    written, digits = Fraction(found[0].replace(",", ".")), len(found[1])
    # The denominator is kept so small that about one decimal in 1,000 would be this near a fraction by chance.
    exact = written.limit_denominator(min(10_000, int(5 * 10 ** (digits / 2 - 2))))
    never_ends = 10**20 % exact.denominator
    if never_ends and abs(exact - written) <= 10 ** -min(digits, 13):
        entry.update(answer=str(exact))


def _read_decimal_commas(entries: Sequence[Entry]) -> None:
    """In English, 1,125 is over a thousand. In a file whose other answers have decimal commas, it is not."""
    numbers = [(entry, found) for entry in entries if (found := _ONE_NUMBER.fullmatch(entry.problem.answer))]
    written = [found["digits"] for _, found in numbers]
    commas = [digits for digits in written if _DECIMAL_COMMA.fullmatch(digits)]
    points = [digits for digits in written if _DECIMAL_COMMA.fullmatch(digits.translate(_SWAP_MARKS))]
    unclear = [(entry, found) for entry, found in numbers if THOUSANDS_OR_DECIMAL.fullmatch(found["digits"])]
    if not unclear or len(commas) <= len(points):
        return
    for entry, found in unclear:
        digits = found["digits"].replace(".", "").replace(",", ".")
        entry.update(answer=found["before"] + digits + found["after"])
    entry, found = unclear[0]
    warn(
        f"{entry.row.place}: {found[0]!r} is read as {entry.problem.answer}, since answers such as "
        f"{commas[0]!r} have a decimal comma. If that is wrong, use {data_flag('lang: en')}."
    )


def correct_numbers(entries: Sequence[Entry], source: Source) -> None:
    short = [entry for entry in entries if entry.problem.task == "answer"]
    if not source.lang:
        _read_decimal_commas([entry for entry in short if entry.problem.lang == "en"])
    for entry in short:
        _restore_fraction(entry)


_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|(VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!|#+)|Err:\d{3}")
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|tổng(?: cộng)?):?", re.IGNORECASE)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Thg ?\d\d?)"
_SHORT_DATE = re.compile(rf"\d\d?-{_MONTH}(?:-\d\d+)?|{_MONTH}-\d\d?", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?: 00:00:00)?|\d\d?([/.])\d\d?\1\d{4}")
_ASKS_FOR_A_DATE = re.compile(r"\b(date|(what|which) day|when|birthday|ngày nào|khi nào)\b", re.IGNORECASE)
_TURNED_INTO_A_DATE = "looks like a fraction that a spreadsheet turned into a date. Format the column as text"


def check_spreadsheet_damage(entry: Entry) -> None:
    """Raises NoGold if a spreadsheet, and not the row's author, wrote the answer."""
    question, gold = entry.problem.question, str(entry.gold.cell).strip()
    if _TOTAL.fullmatch(question):
        raise NoGold(f"{question!r} is the table's total, not a question")
    if _SPREADSHEET_ERROR.fullmatch(gold):
        raise NoGold(f"{gold!r} is a spreadsheet's error, not an answer")
    if _SHORT_DATE.fullmatch(gold) and not _ASKS_FOR_A_DATE.search(question):
        raise NoGold(f"{gold!r} {_TURNED_INTO_A_DATE}")


_ROWS_SAMPLED = 200
_WORDS_OF_PROSE = 8
_WORD = re.compile(r"[^\W\d_]{2,}")
_SENTENCE_WITH_A_NUMBER = re.compile(r"(?=.*\d)(?=.*[^\W\d_]{2} )(?:\S+ ){3,}\S+[.!]", re.DOTALL)
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,5})?E\+\d\d")
_LOST_BACKSLASH = {
    "a bell": re.compile(r"\a[a-z]{2}"),
    "a backspace": re.compile(r"\x08[a-z]{2}"),
    "a form feed": re.compile(r"\f[a-z]{2}"),
    "a vertical tab": re.compile(r"\v[a-z]{2}"),
    "a tab": re.compile(r"\t(imes\b|ext(bf)?\{|frac|heta\b)"),
    "a line break": re.compile(r"\right(\b|arrow)|\neq\b"),
}
_PART_OF_A_QUESTION = re.compile(
    r"(?:context|passage|story|article|paragraph|premise|hypothesis|scenario|background|table|document|text"
    r"|history|instruction|input|option|choice|fact|image|figure|startercode|ngữcảnh|đoạnvăn|dữkiện)s?\d?"
)
_ABOUT_THE_ANSWER = re.compile(
    "solution|answer|rational|expla|reason|thought|cot|step|work|hint|support|respon|repl|pred|output|compl"
    "|gener|rubric|criteri|refer|test|note|comment|feedback|source|url|licen|giải|đápán|ghichú"
)


def _not_shown(column: str) -> str:
    return (
        f"the column {column!r} looks like part of the question, and the model will not see it. "
        f"To show it, list it under 'options' or use {data_flag('question: [A, B]')}"
    )


def _unused_cells(entry: Entry) -> Iterator[tuple[str, object]]:
    """The filled cells that the model will not see."""
    for column, cell in entry.problem.row.items():
        if column not in (*entry.row.used, "database") and isinstance(cell, str | list | dict):
            text = str(cell).strip()
            if text not in ("[]", "{}") and text not in entry.asked and entry.problem.question not in text:
                yield column, cell


def _task_meant(row: Row) -> str | None:
    """The task that a short answer's other columns point to."""
    if "assert" in str(row.find(*TEST_COLUMNS)):
        return "code"
    if row.find("rubric").get("rubric"):
        return "judge"
    name = str(row.find("task").get("task")).lower()
    return next(iter(get_close_matches(name, ("code", "judge", "agreement"), cutoff=0.8)), None)


def _damage(entry: Entry) -> Iterator[str]:
    """What a spreadsheet or a JSON parser may have done to the row."""
    question, gold = entry.problem.question, str(entry.gold.cell).strip()
    for name, pattern in _LOST_BACKSLASH.items() if entry.problem.task != "code" else ():
        if pattern.search(f"{entry.gold.cell} {question}"):
            yield f"the row holds {name} where LaTeX lost a backslash. In JSON, write each backslash as \\\\"
    if _DATE.fullmatch(gold) and not _ASKS_FOR_A_DATE.search(question):
        yield f"the answer {_TURNED_INTO_A_DATE}"
    if _ROUNDED.fullmatch(gold):
        yield "the answer looks like a long number that a spreadsheet rounded. Format the column as text"


def _strong_hints(entry: Entry, task_is_guessed: bool) -> Iterator[str]:
    """Signs that a column was misread. One row is enough for a warning."""
    for column, _ in _unused_cells(entry):
        if _PART_OF_A_QUESTION.fullmatch(column_key(column)):
            yield _not_shown(column)
    if entry.problem.task != "answer" or not (answer := entry.problem.answer.lower()):
        return
    if task_is_guessed and (task := _task_meant(entry.row)):
        yield f"the row is read as a short answer. If it is meant for the task {task}, use {data_flag(f'task: {task}')}"
    for column, cell in entry.row.find("label", "target", "reference").items():
        text = str(cell).strip().lower() if isinstance(cell, str | int | float) else ""
        if entry.gold.column == "answer" and text and answer not in text:
            yield f"the column {column!r} differs from 'answer'. If it is right, use {data_flag(f'answer: {column}')}"


def _weak_hints(entry: Entry, source: Source) -> Iterator[str]:
    """Signs that a column was misread, if most rows show them."""
    problem, answer = entry.problem, entry.problem.answer
    for column, cell in _unused_cells(entry) if problem.task != "code" else ():
        is_prose = isinstance(cell, str) and len(_WORD.findall(cell[:1000])) >= _WORDS_OF_PROSE
        # A path or an address has many words too, but few spaces.
        is_prose = is_prose and len(str(cell).split()) >= _WORDS_OF_PROSE
        if is_prose and not source.question and not _ABOUT_THE_ANSWER.search(column_key(column)):
            yield _not_shown(column)
        texts = cell if isinstance(cell, list) and all(isinstance(text, str) for text in cell) else []
        if len(texts) > 1 and not source.task and answer in map(str, range(len(texts) + 1)):
            yield f"the answers look like indices into {column!r}. To show it, use {data_flag('options: COLUMN')}"
    if problem.task != "answer":
        return
    if LETTER.fullmatch(answer) and options_in(problem.question):
        yield f"the answers are letters. To grade them as multiple choice, use {data_flag('task: choice')}"
    elif LETTER.fullmatch(answer):
        yield f"the answers are letters, but no options were found. To name them, use {data_flag('options: COLUMNS')}"
    elif len(_WORD.findall(answer)) >= 2 * _WORDS_OF_PROSE or _SENTENCE_WITH_A_NUMBER.fullmatch(answer):
        yield "the answers are prose, which no reply will equal. Mark each result, or set task: judge"


def _places(entries: Sequence[Entry], doubts: Callable[[Entry], Iterator[str]]) -> dict[str, list[str]]:
    """For each doubt, the places of the rows that raise it."""
    places = defaultdict(list)
    for entry in entries:
        for doubt in doubts(entry):
            places[doubt].append(entry.row.place)
    return places


def warn_of_doubts(entries: Sequence[Entry], source: Source, task_is_guessed: bool) -> None:
    for doubt, (first, *others) in _places(entries, _damage).items():
        more = f" {len(others):,} more, such as {'; '.join(others[:5])}." if others else ""
        warn(f"{first}: {doubt}.{more}")

    sample = entries[:: max(1, len(entries) // _ROWS_SAMPLED)]
    weak = _places(sample, lambda entry: _weak_hints(entry, source))
    common = {doubt: places for doubt, places in weak.items() if len(places) > max(1, len(sample) / 2)}
    for doubt, places in (
        common | _places(sample, lambda entry: _strong_hints(entry, task_is_guessed))
    ).items():
        warn(f"{places[0]}: {doubt}.")

    ratings_seen = defaultdict(set)
    for entry in (entry for entry in sample if entry.gold.may_be_a_reply and entry.problem.answer):
        for column, rating in ratings(entry.row).items():
            ratings_seen[column].add(str(rating))
    for column in (column for column, seen in ratings_seen.items() if len(seen) > 1):
        warn(
            f"{source.path}: the column {column!r} seems to rate the answers. Keep only the well rated rows."
        )

    short = [entry for entry in entries if entry.problem.task == "answer" and not entry.row.cells.get("task")]
    if 0 < len(short) < sum(entry.problem.task == "choice" for entry in entries):
        warn(
            f"{short[0].row.place}: this row has no options, though most have, so it is graded as a short "
            f"answer. Rows like it: {len(short):,}."
        )
