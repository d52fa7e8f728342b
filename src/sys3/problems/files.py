"""Reads a file of any format as rows, and lists a folder's files. Cells stay text, so 70.000 is not read as 70."""

import csv
import gzip
import json
import os
import re
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from io import BytesIO
from itertools import chain, islice, product
from operator import countOf
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from sys3.core.progress import warn
from sys3.errors import UserError, printable
from sys3.problems.rows import SPLIT_NAMES, BadCell, Row, as_text, column_key, column_names, errors_at, refuse
from sys3.types import Split

MAX_ROW_CHARACTERS = 10_000_000
MAX_LINES_ABOVE_HEADER = 20

_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")

_Values = Iterator[tuple[str, Any]]
"""What each format's reader yields: a position such as "line 5", and the value there or a `BadCell`."""
_Record = tuple[int, list[str]]
"""A line of a table: its number and its cells."""


@dataclass(frozen=True)
class Columns:
    """The columns that the reader of a file looks for."""

    known: tuple[str, ...]
    """These get this spelling, whatever their case or padding. The two that matter most come first."""
    also: tuple[str, ...] = ()
    """These keep the file's spelling. Like the known ones, they tell the header from a title above it."""
    header: tuple[str, ...] = ()
    """The column names of a table that has no header line."""

    def count_in(self, names: Iterable[str]) -> int:
        keys = {column_key(name) for path in self.known + self.also for name in (path, path.split(".")[0])}
        return len(keys.intersection(map(column_key, names)))

    def no_header(self, path: Path, first_line: str) -> UserError:
        return UserError(
            f"{path} has no header line that names a column such as {' or '.join(self.known[:2])}. "
            f"It starts with: {first_line.strip()[:80]!r}. Add a header line."
            " For problems, the recipe can name the columns instead, with 'header'."
        )


def _open(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                refuse(f"{path}, line {number}", _TOO_LONG)
            yield line


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "its JSON holds a number or a nesting too large to read"


def _parse_line(line: str) -> Any:
    try:
        return from_json(line)  # Three times as fast as json, but it refuses half of a character.
    except ValueError:
        return json.loads(line)


def _jsonl(path: Path, _: Columns) -> _Values:
    for number, line in enumerate(_lines(path), 1):
        line = line.removeprefix("\ufeff")  # Joining files leaves each one's byte-order mark.
        try:
            yield f"line {number}", _parse_line(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                rule = "Each line must be one whole JSON object, with no title; name other JSON files .json"
                yield f"line {number}", BadCell(f"{_not_json(error)}. {rule}")


def _wrapped_rows(path: Path, whole: Any, columns: Columns) -> list[Any]:
    """The rows inside a file's only object, as in {"examples": [...]}. Empty if that object is a row itself."""
    if not isinstance(whole, dict) or Columns(columns.known[:2]).count_in(whole):
        return []
    lists = {
        key: value
        for key, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and not columns.count_in([key])
    }
    likely = [key for key, rows in lists.items() if columns.count_in(rows[0])] or list(lists)
    if len(likely) > 1:
        raise UserError(f"{path} holds rows under several keys: {likely}. Save each in a file of its own.")
    return lists[likely[0]] if likely else []


def _json(path: Path, columns: Columns) -> _Values:
    """An array of objects, or objects one after another. They are parsed one by one, to know their lines."""
    # The bytes, the text and its stripped copy are all held at once.
    if 3 * path.stat().st_size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError
    with _open(path) as file:
        text = file.read().rstrip()
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            refuse(str(path), "the file ends before its closing ]")
        text = text[:-1].replace("[", ",", 1)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_JSON_ROWS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            refuse(f"{path}, line {getattr(error, 'lineno', line)}", _not_json(error))
        if end == len(text) and not text[:start].strip() and (rows := _wrapped_rows(path, value, columns)):
            yield from _numbered(rows)
        elif end - start > MAX_ROW_CHARACTERS:
            refuse(f"{path}, line {line}", _TOO_LONG)
        else:
            yield f"line {line}", value


def _numbered(rows: Iterable[Any]) -> _Values:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _table(path: Path, unit: str, records: Iterator[_Record], columns: Columns, advice: str) -> _Values:
    """Reads records that start at the header. `advice` is for a record with more cells than the header."""
    number, header = (1, list(columns.header)) if columns.header else next(records)
    with errors_at(f"{path}, {unit} {number}"):
        names = column_names(tuple(header), columns.known)
    width = max(index for index, name in enumerate(names, 1) if name)
    for number, cells in records:
        if any(map(str.strip, cells[width:])):
            yield f"{unit} {number}", BadCell(f"{len(cells)} cells under {width} columns. {advice}")
        elif cells != header:
            yield f"{unit} {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _csv_records(path: Path, lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[_Record]:
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        quoting = 'a quote is not closed, or stands inside a quoted cell without being doubled ("")'
        refuse(f"{path}, line {number}", _TOO_LONG if "field limit" in str(error) else quoting)


def _csv(path: Path, columns: Columns) -> _Values:
    """The header is the first line that names the most columns, and it shows the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(path)
    top = list(islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    if not "".join(top).strip():
        return
    counts = {
        (index, mark): columns.count_in(next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
        for (index, line), mark in product(enumerate(top), ",\t;|")
    }
    skipped, delimiter = max(counts, key=counts.__getitem__)
    if columns.header:
        skipped, delimiter = 0, "," if format_suffix(path) == ".csv" else "\t"
    elif not any(counts.values()):
        raise columns.no_header(path, top[0])
    records = _csv_records(path, chain(top, lines), delimiter, skipped)
    yield from _table(path, "line", records, columns, f"Put quotes around a cell that holds {delimiter!r}")


@contextmanager
def _refusing_damage(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The zip, XML and Arrow layers share no error type.
        raise UserError(f"{path} is not a whole {kind}: {error}") from None


def _excel_text(cell: Any) -> str:
    if isinstance(cell.value, datetime) and cell.value.time() == time():
        if "y" not in cell.number_format.lower():  # Excel gives a typed 1/3 a format such as d-mmm.
            return f"{cell.value.day}-{cell.value:%b}"
        return cell.value.date().isoformat()
    if cell.data_type == "n" and cell.value is not None and "%" in cell.number_format:
        return f"{as_text(cell.value * 100, 'cell')}%"  # Excel stores a typed 25% as 0.25.
    return as_text(cell.value, "cell") or ""


def _visible_sheets(path: Path) -> Iterator[tuple[str, list[_Record]]]:
    import openpyxl

    workbook = openpyxl.load_workbook(BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the sheet short.
        rows = ([_excel_text(cell) for cell in row] for row in sheet.iter_rows())
        if sheet.sheet_state == "visible":
            yield sheet.title, [(number, cells) for number, cells in enumerate(rows, 1) if any(cells)]


def _workbook(path: Path, columns: Columns) -> _Values:
    """The rows of every visible sheet that has a header."""
    with _refusing_damage(path, ".xlsx file, or has a password"), warnings.catch_warnings(action="ignore"):
        sheets = {title: records for title, records in _visible_sheets(path) if records}
    headless = []
    for title, records in sheets.items():
        counts = [columns.count_in(cells) for _, cells in records[: MAX_LINES_ABOVE_HEADER + 1]]
        if columns.header or any(counts):
            unit = f"sheet {title!r}, row" if len(sheets) > 1 else "row"
            skipped = 0 if columns.header else counts.index(max(counts))
            yield from _table(path, unit, iter(records[skipped:]), columns, "Give each column a name")
        else:
            headless.append(title)
    if headless and len(headless) == len(sheets):
        raise columns.no_header(path, ", ".join(sheets[headless[0]][0][1]))
    if headless:
        warn(f"{path}: sheets with no header are left out: {', '.join(map(repr, headless))}.")


def _as_typed(value: Any, arrow_type: Any) -> Any:
    """Python widens a float32 2.3 to 2.299999952. The shortest digits that give it back are the typed ones."""
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_as_typed(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict) and arrow_type.num_fields:
        return {key: _as_typed(item, arrow_type.field(key).type) for key, item in value.items()}
    if isinstance(value, float) and str(arrow_type) in ("float", "halffloat"):
        return float(str(arrow_type.to_pandas_dtype()(value)))
    return value


def arrow_values(rows: Iterable[dict[str, Any]], schema: Any) -> _Values:
    """Numbers the rows of a Parquet file or a data set."""
    narrow = {field.name: field.type for field in schema if "float" in str(field.type)}
    return _numbered(row | {name: _as_typed(row[name], narrow[name]) for name in narrow} for row in rows)


def _parquet(path: Path, _: Columns) -> _Values:
    import pyarrow.parquet

    with path.open("rb") as file, _refusing_damage(path, "Parquet file"):
        table = pyarrow.parquet.ParquetFile(file)
        rows = (row for batch in table.iter_batches(batch_size=8192) for row in batch.to_pylist())
        yield from arrow_values(rows, table.schema_arrow)


def _is_saved_dataset(path: Path) -> bool:
    """Whether `Dataset.save_to_disk` wrote this folder."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _saved_dataset(path: Path) -> _Values:
    import datasets

    with _refusing_damage(path, "saved data set"):
        saved = datasets.Dataset.load_from_disk(str(path)).with_format(None)
    return arrow_values(saved, saved.data.schema)


READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".log"], _jsonl),
    **dict.fromkeys([".csv", ".tsv", ".txt"], _csv),
    ".json": _json,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}


def format_suffix(path: Path) -> str:
    """The suffix that names the format: .jsonl for rows.jsonl.gz."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if suffix == ".gz" and READERS.get(inner) in (_jsonl, _csv, _json) else suffix


def _values(path: Path, columns: Columns) -> _Values:
    suffix = format_suffix(path) or ".jsonl"  # A pipe has no suffix.
    if not path.exists():
        raise UserError(f"{path}: no such file.")
    if _is_saved_dataset(path):
        return _saved_dataset(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the files in it.")
    if suffix not in READERS:
        refuse(str(path), f"{suffix} files cannot be read. Save it as JSONL, JSON, CSV, TSV, Parquet or XLSX")
    return READERS[suffix](path, columns)


def as_row(value: Any, known: tuple[str, ...], place: str, file: str = "") -> Row:
    """Gives the known columns their spelling. If the value is not a row, the result has an `error`."""
    if isinstance(value, dict):
        try:
            names = column_names(written := tuple(value), known)
            cells = value if names == written else dict(zip(names, value.values(), strict=True))
            return Row(cells, place, file)
        except BadCell as error:
            value = error
    if not isinstance(value, BadCell):
        value = BadCell("a row must be one JSON object. Name a file that holds an array .json")
    return Row({}, place, file, error=value)


def all_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """The rows that are not empty, including broken ones if the next row can still be read."""
    file = str(path)
    try:
        for position, value in _values(path, columns):
            if not isinstance(value, dict) or countOf(value.values(), None) < len(value):
                yield as_row(value, columns.known, f"{file}, {position}", file)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except MemoryError:
        raise UserError(f"{path} is too big for the memory here. Save it as JSONL, or split it.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}") from None


def read_rows(path: Path, known: tuple[str, ...], also: tuple[str, ...] = ()) -> Iterator[Row]:
    """Like `all_rows`, but a broken row stops the command."""
    for row in all_rows(path, Columns(known, also)):
        if row.error:
            refuse(row.place, row.error)
        yield row


_SPLIT_WORDS: dict[str, Split] = {**SPLIT_NAMES, "eval": "test", "evaluation": "test"}
_NOT_DATA_FILES = re.compile(
    r"[._~]|(?:readme|licen[cs]e|notice|copying|citation)\b|(?:dataset_(?:infos?|dict)|metadata)\.json$"
    r"|possible_answer$|results_\d{4}-.*\.json$",  # BFCL's answers, and lm-eval's summary
    re.IGNORECASE,
)


def _files(folder: Path) -> Iterator[Path]:
    if _is_saved_dataset(folder):
        yield folder
        return
    for path in sorted(folder.iterdir()):
        if _NOT_DATA_FILES.match(path.name):
            continue
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # A link may lead back up.
                yield from _files(path)
        elif format_suffix(path) in READERS:
            yield path
        elif path.suffix.lower() in (".xls", ".ods", ".arrow", ".zip", ".gz", ".zst"):
            warn(f"{path} is left out: {path.suffix} files cannot be read.")


def _named_split(name: Path) -> Split | None:
    words = re.findall(r"[^\W\d_]+", str(name).lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def row_files(folder: Path) -> dict[Path, Split | None]:
    """The files under a folder in name order, each with the split that it names, as test/a.csv does."""
    files = {path: _named_split(path.relative_to(folder)) for path in _files(folder)}
    if not files:
        raise UserError(f"{folder} holds no JSONL, JSON, CSV, TSV, Parquet or XLSX file.")
    # A .txt or .log file beside other formats is a note. So is a file that names no split, beside a train file.
    plain_text = {path for path in files if format_suffix(path) in (".txt", ".log")}
    has_tables, has_train = len(plain_text) < len(files), "train" in files.values()
    notes = [path for path in files if (has_tables and path in plain_text) or (has_train and not files[path])]
    if notes:
        names = ", ".join(path.name for path in notes)
        warn(f"left out of {folder}: {names}. To read one, name it in 'data'.")
    return {path: split for path, split in files.items() if path not in notes}


def print_rows(rows: Iterable[Mapping[str, Any]]) -> None:
    """Prints JSONL in UTF-8, whatever the locale. Half of a character stays the JSON escape that it came as."""
    for row in rows:
        line = printable(json.dumps(row, ensure_ascii=False, default=str))
        sys.stdout.buffer.write(f"{line}\n".encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()
