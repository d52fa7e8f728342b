"""The manual's example, run against the real package."""

import json
import os
import re
import runpy
from pathlib import Path

import pytest

from sys3.config.data import DataSettings
from sys3.grading.scorer import Scorer
from sys3.problems import load_problems
from sys3.types import Ending, Segment, Trajectory

MANUAL = Path(__file__).parents[2] / "docs/data.md"


def right_answer(problem):
    """For a graph, a colouring other than the generator's own."""
    if problem.workload != "graph_color":
        return problem.answer
    colours = problem.row["metadata"]["possible_answer"]
    return json.dumps({vertex: {1: 2, 2: 1}.get(colour, colour) for vertex, colour in colours.items()})


def test_the_manuals_example_gives_problems_in_every_split_and_grades_them(tmp_path, monkeypatch, capsys):
    if os.environ.get("CI") != "true":
        pytest.importorskip("reasoning_gym")
    monkeypatch.chdir(tmp_path)
    Path("puzzles.py").write_text(re.search(r"```python\n(# puzzles.py.*?)```", MANUAL.read_text(), re.S)[1])
    runpy.run_path("puzzles.py", run_name="__main__")
    Path("puzzles.jsonl").write_text(capsys.readouterr().out)
    settings = DataSettings(data={"path": "puzzles.jsonl", "task": "puzzles.py:score"})
    problems = load_problems(settings)
    assert len(problems) > 700
    assert len({(problem.workload, problem.split) for problem in problems}) == 4 * 3
    assert "warning" not in capsys.readouterr().err

    def scores(reply_to):
        replies = [(p, Trajectory((Segment(reply_to(p), 1),), "think", Ending.FINISHED)) for p in problems]
        return set(Scorer(settings)(replies))

    assert scores(lambda p: f"<think>\n<answer>0</answer></think>So: <answer>{right_answer(p)}</answer>") == {
        1
    }
    assert scores(lambda p: f"<think>\nWell</think>\n\nFinal answer: {right_answer(p)}") == {1}
    assert scores(
        lambda p: f"<answer>{p.answer.replace('knight', 'knave').rpartition(' ')[0]}1</answer>"
    ) == {0}
    assert scores(lambda p: f"<answer>{p.answer}7</answer>" if p.answer.isdigit() else "I do not know.") == {
        0
    }
