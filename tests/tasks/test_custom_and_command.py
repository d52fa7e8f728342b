import json
import re
import sys
from pathlib import Path

import pytest

from sys3.cli import main
from sys3.config.data import TaskSettings
from sys3.core import instructions
from sys3.errors import UserError
from sys3.grading.scorer import load_scorer
from sys3.types import Ending, Problem, Segment, Trajectory

GRADERS = """
def has_keywords(completion, row):
    return completion.split() == row["Keywords"].split()

def score(completion, row):
    return 0.5

def broken(completion, row):
    return row["absent"]
"""
PROBLEM = Problem("p1", "Name two colours.", "", row={"Keywords": "red blue"})


@pytest.fixture(autouse=True)
def graders_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_graders.py").write_text(GRADERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def graded_by(path, text, ending=Ending.FINISHED):
    (score,) = load_scorer(TaskSettings(grader=path))(
        [(PROBLEM, Trajectory((Segment(text, 3),), "cot", ending))]
    )
    return score


def graded(capsys, tmp_path, name, text, *flags):
    (tmp_path / name).write_text(text, encoding="utf-8")
    main(["grade", "--data", name, *flags])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("path", ["my_graders:has_keywords", "my_graders.py:has_keywords"])
def test_a_custom_grader_sees_the_row_and_only_the_finished_visible_reply(path):
    assert graded_by(path, "<mode:cot><think>green?</think>red blue")
    assert not graded_by(path, "red")
    assert not graded_by(path, "red blue", Ending.CAP)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("my_graders.py", "module:function"),
        ("absent:function", "cannot load the grader .absent:function"),
        ("my_graders:has_keyword", "Did you mean 'has_keywords'"),
        ("my_graders:score", "True or False"),
        ("my_graders:broken", "problem p1: KeyError"),
    ],
)
def test_a_faulty_custom_grader_is_named(path, message):
    with pytest.raises(UserError, match=message):
        graded_by(path, "red")


def test_grade_prints_each_row_with_its_verdict(capsys, tmp_path):
    rows = [
        {"completion": "Đáp số: 70.000 đồng", "answer": 70000, "note": "kept"},
        {"completion": "2.500", "answer": "2500", "lang": "en"},
        {"completion": "42 \ud83d", "answer": "42", "finish_reason": "length"},
        {"completion": None, "answer": "0"},
    ]
    printed = graded(capsys, tmp_path, "replies.jsonl", "\n".join(map(json.dumps, rows)))
    verdicts = [(True, "70.000"), (False, "2.500"), (False, None), (False, None)]
    assert printed == [
        {**row, "correct": c, "extracted": e} for row, (c, e) in zip(rows, verdicts, strict=True)
    ]


def test_grade_reads_a_letter_as_multiple_choice_with_the_questions_options(capsys, tmp_path):
    text = (
        'question,completion,answer\n"Gas?\nA. iron\nB. argon",It is argon.,B\n,The answer is (A) or (B).,A\n'
    )
    printed = graded(capsys, tmp_path, "replies.csv", text)
    assert [(row["correct"], row["extracted"]) for row in printed] == [(True, "B"), (False, "A or B")]


def test_grade_uses_a_custom_grader(capsys, tmp_path):
    text = "Completion;Keywords\nred;red\nred;blue\n"
    printed = graded(capsys, tmp_path, "replies.csv", text, "--grader", "my_graders:has_keywords")
    assert [row["correct"] for row in printed] == [True, False]


def test_the_manuals_two_tasks_grade_its_examples(capsys, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
    function, scorer, table_row = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]
    slogan, words = re.findall(r"echo '(.*)' \| sys3 grade", page)
    (tmp_path / "checks.py").write_text(function)
    (tmp_path / "manuals_words.py").write_text(scorer)
    monkeypatch.syspath_prepend(tmp_path)
    tasks = eval("{" + table_row.replace("sys3.grading.words", "manuals_words") + "}", vars(instructions))
    monkeypatch.setitem(instructions.TASKS, "words", tasks["words"])
    assert graded(capsys, tmp_path, "a.jsonl", slogan, "--scorer", "checks.py:coverage")[0]["correct"] == 0.5
    assert graded(capsys, tmp_path, "b.jsonl", words)[0]["correct"] is True


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"completion": "1"}', "no 'answer'"),
        ('{"completion": "1", "answer": ""}', "answer is empty"),
        ('{"completion": "1", "answer": "1", "finish_reason": "done?"}', "stop or length"),
    ],
)
def test_grade_names_a_broken_row(capsys, tmp_path, row, message):
    with pytest.raises(SystemExit, match="2"):
        graded(capsys, tmp_path, "replies.jsonl", f"\n{row}\n")
    error = capsys.readouterr().err
    assert "replies.jsonl, line 2" in error
    assert message in error


def test_a_row_that_names_a_function_is_not_graded_as_a_short_answer(tmp_path, capsys):
    row = {"task": "checks.py:coverage", "completion": "Answer: 7", "answer": "7"}
    (tmp_path / "replies.jsonl").write_text(json.dumps(row))
    with pytest.raises(SystemExit, match="2"):
        main(["grade", "--data", str(tmp_path / "replies.jsonl")])
    assert "--scorer FILE.py:NAME" in capsys.readouterr().err
