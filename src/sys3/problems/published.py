"""Published data sets: those on the Hugging Face Hub, MAWPS, generated sums, BFCL, and lm-eval's samples."""

import json
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from sys3.errors import UserError, suggest
from sys3.problems.fields import QUESTION_COLUMNS
from sys3.problems.files import arrow_values, as_row, read_rows
from sys3.problems.rows import BadCell, Row, as_split

MAWPS_URL = "https://raw.githubusercontent.com/reasoning-machines/pal/f81ca2a9777f002f98a6b4d0f10b61bd5c8feb02/datasets"
MAWPS_FILES = ("mawpsaddsub.jsonl", "mawpsmultiarith.jsonl", "mawpssingleeq.jsonl", "mawpssingleop.jsonl")
SUM_COUNT = 8000


def _mawps_rows() -> Iterator[Row]:
    for file in MAWPS_FILES:
        try:
            with urlopen(f"{MAWPS_URL}/{file}", timeout=60) as response:
                rows = [json.loads(line) for line in response.read().splitlines() if line.strip()]
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(
                f"{MAWPS_URL}/{file} could not be downloaded: {error}. "
                f"Without a network, copy {', '.join(MAWPS_FILES)} into a folder and give that as 'data'."
            ) from None
        yield from (Row(cells, f"{file}, row {number}") for number, cells in enumerate(rows, 1))


def _sum_rows() -> Iterator[Row]:
    """Always the same rows. No two hold the same numbers, in whatever order, so no split leaks into another."""
    rng, seen = random.Random(0), set[tuple[int, ...]]()
    while len(seen) < SUM_COUNT:
        numbers = [rng.randint(10, 99) for _ in range(2 + len(seen) % 3)]
        if (key := tuple(sorted(numbers))) not in seen:
            seen.add(key)
            cells = {"question": f"What is {' + '.join(map(str, numbers))}?", "answer": str(sum(numbers))}
            yield Row(cells, f"generated-sums, row {len(seen)}")


_NOT_ON_THE_HUB = {"mawps": _mawps_rows, "generated-sums": _sum_rows}
_HUB_NAMES = {
    "gsm8k": "openai/gsm8k/main",
    "vi-gsm8k": "vuongtsc/vi-gsm8k-agentic",
    "math": "DigitalLearningGmbH/MATH-lighteval/default",
    "math500": "HuggingFaceH4/MATH-500",
    "svamp": "ChilleD/SVAMP",
}
SHORT_NAMES = (*_HUB_NAMES, *_NOT_ON_THE_HUB)
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:/(?P<config>[\w.-]+))?")


def parse_hub_name(name: str) -> tuple[str, str | None, str | None]:
    """The repository, config and split in OWNER/NAME[/CONFIG][:SPLIT] or SHORT_NAME[:SPLIT]."""
    base, _, split = name.partition(":")
    if base.lower() in _NOT_ON_THE_HUB:
        raise UserError(f"{base} has no published splits. Name it without ':{split}'.")
    base = "gsm8k" if base == "openai/gsm8k" else base  # The Hub has no default config for GSM8K.
    if not (found := _HUB_NAME.fullmatch(_HUB_NAMES.get(base.lower(), base))):
        raise UserError(
            f"'{name}' is not a file, a Hub name (OWNER/NAME) or one of {', '.join(SHORT_NAMES)}."
            + suggest(base, SHORT_NAMES)
        )
    return found["repository"], found["config"], split or None


def published_rows(name: str, known: tuple[str, ...]) -> Iterator[Row]:
    """The rows behind a short name or a Hub name. Unless the name picks a split, rows keep their publisher's."""
    if name.lower() in _NOT_ON_THE_HUB:
        yield from _NOT_ON_THE_HUB[name.lower()]()
        return
    repository, config, chosen = parse_hub_name(name)
    import datasets

    try:
        loaded = datasets.load_dataset(repository, config, split=chosen)
    except Exception as error:  # datasets, the Hub client and its HTTP library share no error type.
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"'{name}' is not a file, and the Hub did not give it: {cause}") from None
    for split, table in ({chosen: loaded} if chosen else loaded).items():
        for position, cells in arrow_values(table, table.data.schema):
            row = as_row(cells, known, f"{repository}:{split}, {position}")
            with suppress(BadCell):
                row.cells = {**row.cells, "split": as_split(row.cells.get("split") if chosen else str(split))}
            yield row


_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def _json_schema(schema: Any) -> Any:
    """BFCL names its types as Python does."""
    if not isinstance(schema, dict):
        return schema
    converted = {key: _json_schema(value) for key, value in schema.items()}
    if isinstance(kind := converted.get("type"), str):
        converted["type"] = _BFCL_TYPES.get(kind, kind)
        if kind == "any":
            del converted["type"]
    return converted


def _from_bfcl(cells: Mapping[str, Any], answers: Mapping[Any, Any]) -> dict[str, Any]:
    if len(cells["question"]) != 1:
        raise BadCell("it has several turns, which only BFCL's own simulator can run")
    id, messages, tools = cells.get("id"), cells["question"][0], list(map(_json_schema, cells["function"]))
    answer = [] if "irrelevance" in str(id) else answers.get(id, cells.get("ground_truth"))
    if answer is None and answers:
        raise BadCell(f"the folder possible_answer has no answer for {id!r}")
    return {"id": id, "messages": messages, "tools": tools, "task": "tool_call", "answer": answer}


def _from_lm_eval(row: Row) -> dict[str, Any]:
    """The data set's own row is in `doc`. The model's replies and scores stand beside it, and are no golds."""
    cells = row.find("doc", "doc_id", "target", "split") | row.cells["doc"]
    if not Row(cells).find(*QUESTION_COLUMNS):
        cells["question"] = row.take("arguments.gen_args_0.arg_0", "arguments.0.0")
    return cells


def in_ordinary_layout(file: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Rewrites the file's rows that are BFCL's, or samples that lm-eval has logged."""
    answer_file = file.parent / "possible_answer" / file.name
    answer_rows = read_rows(answer_file, ("id", "ground_truth")) if answer_file.is_file() else ()
    answers = {row.cells.get("id"): row.cells.get("ground_truth") for row in answer_rows}
    for row in rows:
        try:
            if isinstance(row.cells.get("function"), list) and isinstance(row.cells.get("question"), list):
                row.cells = _from_bfcl(row.cells, answers)
            elif "doc_id" in row.cells and isinstance(row.cells.get("doc"), dict):
                row.cells = _from_lm_eval(row)
        except BadCell as error:
            row.error = error
        yield row
