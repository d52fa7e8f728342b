"""Long replies stay on disk, and give the same results as if they were held."""

import json
import tracemalloc
from dataclasses import asdict

from sys3.core.run_folder import RunFolder
from sys3.core.storage import fingerprint, long_fingerprint
from sys3.labels.examples import label_run
from sys3.outcomes import collection, table, verdicts
from sys3.outcomes.table import read_outcomes
from sys3.pipeline.recipe import Recipe
from sys3.problems.rounds import save_problems
from sys3.types import FinishReason, Problem, Segment

MODES = [{"name": "direct", "max_tokens": 9}, {"name": "cot", "max_tokens": 9000}]
PROBLEMS = [Problem(f"p{n}", f"{n}+1", "1", "train", system="Be exact.") for n in range(40)]
CHARACTERS = 50_000


class Wordy:
    def generate(self, requests):
        return [[self._reply(request, n) for n in range(request.n)] for request in requests]

    def _reply(self, request, number):
        text = (
            f"Đáp {request.seed} {number} {'x' * CHARACTERS}\n\\boxed{{1}}" if request.max_tokens > 9 else "0"
        )
        return Segment(text, request.max_tokens - 1, FinishReason.STOP)

    def close(self):
        pass


def collect_and_label(folder):
    recipe = Recipe(modes=MODES, output_dir=folder, collect_batch_size=2, prices=[1e-6, 1e-5])
    for _ in range(2):
        collection.collect(recipe, PROBLEMS, Wordy)
    save_problems(RunFolder(folder), PROBLEMS)
    label_run(recipe)
    return [(folder / name).read_bytes for name in ("outcomes.jsonl", "labels.jsonl", "labels.json")]


def test_collect_and_label_hold_little_of_the_text_and_write_the_same(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(table, "LONGEST_HELD", 10**9)
        held = collect_and_label(tmp_path / "held")
    monkeypatch.setattr(verdicts, "SCORED_AT_ONCE", 8)
    tracemalloc.start()
    streamed = collect_and_label(tmp_path / "streamed")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Python holds this text in two bytes a character.
    assert peak < 2 * CHARACTERS * 4 * len(PROBLEMS) / 3
    assert [read() for read in streamed] == [read() for read in held]

    rows = read_outcomes(tmp_path / "streamed")
    assert [asdict(row) for row in table.spooled_outcomes(tmp_path / "streamed")] == list(map(asdict, rows))
    assert {row.extra["system"] for row in rows} == {"Be exact."}
    solutions = {json.loads(line)["solution"] for line in streamed[1]().splitlines()}
    assert solutions <= {row.completion for row in rows if row.correct}


def test_the_two_fingerprints_agree():
    values = [{"b": None, "a": "đ\n"}], [("x", 1, 1e-5, True)], Segment("x", 1)
    assert long_fingerprint(*values) == fingerprint(*values)
