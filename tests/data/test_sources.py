import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from sys3.cli import main
from sys3.config.data import DataSettings, Source
from sys3.core.run_folder import RunFolder
from sys3.errors import UserError
from sys3.problems import published
from sys3.problems.published import parse_hub_name
from sys3.problems.rounds import SNAPSHOT, save_problems, saved_problems
from sys3.problems.sources import read_problems
from sys3.problems.splits import load_problems
from sys3.types import Problem

EXAMPLES = Path(__file__).parents[2] / "data"


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "A b?", "answer": "2 + 2 = 4\n#### 4"}, "4"),
        ({"problem": "A b?", "solution": "So $\\boxed{\\frac{1}{2}}$."}, "\\frac{1}{2}"),
        ({"Body": "A", "Question": "b?", "Answer": 51.0}, "51"),
        ({"question": "A b?", "chain_of_thought": "…", "final_answer": "70.000", "verify": {}}, "70.000"),
        ({"Câu hỏi": " A b? ", "Đáp án": 0}, "0"),
        ({"question": "A b?", "answer": 0.1 + 0.2}, "0.3"),
        ({"question": "A b?", "answer": "3 + 9 = 12\nĐáp số: 12 quả"}, "12"),
        ({"question": "A b?", "answer": 1e-7}, "0.0000001"),
        ({"input": "A b?", "target": 4.0}, "4"),
        ({"sQuestion": " A b? ", "lSolutions": [4.0]}, "4"),
        ({"question": {"stem": "A b?"}, "context": None, "final_answer": ["4"], "solution": ["So."]}, "4"),
        ({"prompt": [{"role": "user", "content": "A b?"}], "reward_model": {"ground_truth": "4"}}, "4"),
        ({"question": "A b?", "context": "A", "answer": 4, "task": "algebra"}, "4"),
        ({"question": "A b?", "a": 1, "b": 3, "options": {"temperature": 0}, "answer": 4}, "4"),
    ],
)
def test_known_layouts_need_no_flags(tmp_path, row, answer):
    [problem] = read_problems(write(tmp_path / "p.jsonl", row))
    assert (problem.question, problem.answer) == ("A b?", answer)


def test_other_columns_can_be_named(tmp_path):
    (tmp_path / "p.csv").write_text("Nr;Story;Ask;Result;Topic\n7;Two cats.;How many?;2;pets\n")
    columns = {"question": ["story", "ask"], "answer": "result", "id": "nr"}
    [problem] = read_problems(
        Source(path=str(tmp_path / "p.csv"), **columns, lang="vi-VN", system="Be brief.")
    )
    assert (problem.id, problem.question, problem.answer) == ("7", "Two cats. How many?", "2")
    assert (problem.lang, problem.system, problem.row["Topic"]) == ("vi", "Be brief.", "pets")


@pytest.mark.parametrize(
    ("question", "lang"),
    [
        ("Lan có 5 quả cam. Hỏi Lan còn mấy quả?", "vi"),
        ("Tính 1.250 + 2,5", "vi"),
        ("Nguyễn buys five oranges and eats two. How many does she have left?", "en"),
        ("3 × 4", "en"),
    ],
)
def test_an_unnamed_language_is_told_from_the_question(tmp_path, question, lang):
    assert read_problems(write(tmp_path / "p.jsonl", {"question": question, "answer": 1}))[0].lang == lang


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "b", "answer": " ", "solution": "Some prose."}, "the answer is empty"),
        ({"question": "b"}, "or set a task that needs none"),
        ({"question": None, "answer": 1}, "the question is empty"),
        ({"words": "b", "answer": 1}, "no question; the row has: words, answer"),
        ({"question": "b", "answer": [1, 2]}, "'answer' must be text or a number"),
        ({"question": "b", "answer": 1, "split": "holdout"}, "'split' must be"),
        ({"question": "b \ud83d", "answer": 1}, "half of a character"),
        ({"question": "b", "answer": "Prose. " * 200}, "answer is longer than the limit"),
        ({"question": {"words": "b"}, "answer": 1}, "question: question.words"),
        ({"messages": [{"role": "system", "content": "b"}], "answer": 1}, "no user turn"),
        ({"messages": [{"role": "user", "text": "b"}], "answer": 1}, "has no content"),
        ({"messages": [{"role": "critic", "content": "b"}], "answer": 1}, "the role 'critic'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}], "answer": 1}, "not text"),
        ({"question": "b" * 1_000_001, "answer": 1}, "limit"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"p.jsonl, line 2: .*{message}"):
        read_problems(write(tmp_path / "p.jsonl", {"question": "a", "answer": 1}, row))


def test_a_custom_grader_needs_no_answers(tmp_path):
    path = write(tmp_path / "p.jsonl", {"question": "Write a sort.", "answer": [1, 2], "tests": ["t"]})
    [problem] = load_problems(DataSettings(data=path, grader="mine:check"))
    assert problem.row["tests"] == ["t"]
    # An answer found anew would make a finished run's labels stale.
    write(path, {"question": "a", "answer": [1]}, {"question": "b", "Label": 1})
    problems = load_problems(DataSettings(data=path, grader="mine:check"))
    assert [problem.answer for problem in problems] == ["", ""]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/absent.csv", "no such file"),
        ("gsm8", "Did you mean 'gsm8k'"),
        ("mawps:train", "no published splits"),
    ],
)
def test_a_mistyped_source_is_not_sent_to_the_hub(name, message):
    with pytest.raises(UserError, match=message):
        read_problems(name)


def test_hub_names():
    assert parse_hub_name("gsm8k:test") == ("openai/gsm8k", "main", "test")
    assert parse_hub_name("openai/gsm8k") == ("openai/gsm8k", "main", None)
    assert parse_hub_name("me/set/hard:train[:10]") == ("me/set", "hard", "train[:10]")


def test_a_hub_layout_keeps_its_publishers_splits_and_drops_broken_rows(tmp_path, monkeypatch, capsys):
    # datasets reads a folder of a repository's name as it reads that repository. With a config, it is no folder.
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "me/set").mkdir(parents=True)
    write(folder / "train.jsonl", {"question": "a", "answer": "#### 1"}, {"question": "b", "answer": ""})
    write(folder / "test.jsonl", {"question": "c", "answer": "#### 3"})
    assert [(p.answer, p.split) for p in read_problems("me/set/default")] == [("1", "train"), ("3", "test")]
    assert "me/set:train, row 2: the answer is empty" in capsys.readouterr().err
    assert [(p.answer, p.split) for p in read_problems("me/set/default:test")] == [("3", None)]
    with pytest.raises(UserError, match="Unknown split"):
        read_problems("me/set/default:dev")


def test_the_command_prints_rows_as_read_with_an_id_from_the_question_alone(tmp_path, capsys):
    path = write(tmp_path / "p.jsonl", *({"question": q, "answer": a} for q, a in ["a1", "b1", "a2"]))
    main(["problems", "--data", str(path)])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [list(row) for row in rows] == [["id", "question", "answer"]] * 3
    assert rows[0]["id"] == rows[2]["id"] != rows[1]["id"]


@pytest.mark.parametrize(("name", "lang"), [("example_en.jsonl", "en"), ("example_vi.csv", "vi")])
def test_the_example_files_fill_every_split(name, lang):
    problems = load_problems(DataSettings(data=EXAMPLES / name))
    assert {(p.lang, p.split) for p in problems} == {(lang, "train"), (lang, "validation"), (lang, "test")}


def test_public_files(shared):
    assert len(read_problems(shared / "data/mawps")) == 2065
    assert len(read_problems(shared / "data/svamp/SVAMP.json")) == 1000
    for lang in ("en", "de", "zh"):
        source = Source(path=str(shared / f"data/mgsm/mgsm_{lang}.tsv"), header=["question", "answer"])
        assert [len(problems := read_problems(source)), problems[0].answer] == [250, "18"]


def test_every_case_file_reads_as_expected(shared, monkeypatch, capsys):
    pytest.importorskip("datasets")
    monkeypatch.chdir(shared / "cases/files")
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        main(["problems", "--data", name, *expected.get("flags", [])])
        out, err = capsys.readouterr()
        rows = [json.loads(line) for line in out.splitlines()]
        if "refused_or_warned" in expected:
            assert expected["refused_or_warned"] in err, name
            continue
        assert bool(err) == ("flags" in expected), name
        for row, parts in zip(rows, expected["question_contains"], strict=True):
            assert all(part in row["question"] for part in parts), name
        if "answers" in expected:
            assert [row["answer"] for row in rows] == expected["answers"], name
        else:
            for row, text in zip(rows, expected["answer_text"], strict=True):
                assert f"{row['answer']}. {text}" in row["question"].splitlines(), name


@pytest.mark.parametrize(
    "row",
    [
        {"Context": "Two cats.", "question": "How many?", "answer": 2},
        {"passage": ["Two cats."], "question": "How many?", "answer": 2},
        {"instruction": "Two cats.", "input": "How many?", "output": "2"},
    ],
)
def test_a_question_in_two_columns_is_joined(tmp_path, row):
    [problem] = read_problems(write(tmp_path / "p.jsonl", row))
    assert (problem.question, problem.answer, problem.row) == ("Two cats.\n\nHow many?", "2", row)


def test_dotted_paths_reach_anything_nested(tmp_path):
    path = write(
        tmp_path / "p.jsonl", {"Item": {"parts": ["A b?"], "key": {"Value": 4}}, "meta": '{"nr": 7}'}
    )
    [problem] = read_problems(
        Source(path=str(path), question="item.parts.0", answer="item.key.value", id="meta.nr")
    )
    assert (problem.id, problem.question, problem.answer) == ("7", "A b?", "4")
    with pytest.raises(UserError, match=r"there is no 'item\.parts\.1'"):
        read_problems(Source(path=str(path), question="item.parts.1"))


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, *chat("I have 2.", "Yes.", "Double it.")], "answer": 4},
        {
            "messages": [
                SYSTEM,
                *chat("I have 2.", "Yes.", [{"type": "text", "text": "Double it."}], "#### 4"),
            ]
        },
        {"prompt": json.dumps([SYSTEM, *chat("I have 2.", "Yes.", "Double it.")]), "answer": 4},
        {"history": [SYSTEM, *chat("I have 2.", "Yes.")], "question": "Double it.", "answer": 4},
        {
            "system": "Be brief.",
            "conversations": [
                {"from": who, "value": text}
                for who, text in [
                    ("human", "I have 2."),
                    ("gpt", "Yes."),
                    ("human", "Double it."),
                    ("gpt", "4"),
                ]
            ],
        },
    ],
)
def test_a_chat_asks_its_last_user_turn(tmp_path, row):
    [problem] = read_problems(write(tmp_path / "p.jsonl", row))
    assert (problem.system, problem.question, problem.answer) == ("Be brief.", "Double it.", "4")
    assert problem.history == tuple(chat("I have 2.", "Yes."))


def test_chats_that_end_alike_are_different_problems(tmp_path):
    rows = [{"messages": chat(f"I have {n}.", "Yes.", "Double it."), "answer": 2 * n} for n in range(40)]
    problems = load_problems(DataSettings(data=write(tmp_path / "p.jsonl", *rows, rows[0])))
    assert len(problems) == len({problem.id for problem in problems}) == len(set(problems)) == 40
    assert {problem.split for problem in problems} == {"train", "validation", "test"}


@pytest.mark.parametrize("task", ["code", "judge", "agreement"])
def test_other_tasks_keep_the_gold_as_written_and_need_none(tmp_path, task):
    gold = "    return 1  #### 2\n" * 100
    rows = [
        {"question": "a", "answer": gold, "tests": ["t"]},
        {"question": "b"},
        {"question": "b", "answer": 1},
    ]
    path = write(tmp_path / "p.jsonl", *rows)
    problems = load_problems(DataSettings(data={"path": str(path), "task": task}))
    assert sorted((p.answer, p.task, p.row.get("tests")) for p in problems) == [
        ("", task, None),
        (gold, task, ["t"]),
    ]


def test_a_row_may_name_its_task_unless_the_source_does(tmp_path):
    rows = [{"question": "a", "answer": 1, "task": task} for task in ("sums", "Judge", None)]
    path = write(tmp_path / "p.jsonl", *rows)
    assert [p.task for p in read_problems(path)] == ["answer", "judge", "answer"]
    assert sorted(p.task for p in load_problems(DataSettings(data=path))) == ["answer", "judge"]
    assert {p.task for p in read_problems(Source(path=str(path), task="answer"))} == {"answer"}


def test_sources_get_short_and_distinct_names(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        write(tmp_path / name / "sums.jsonl", {"question": name, "answer": 1})
    verl = write(tmp_path / "d.jsonl", {"question": "d", "answer": 1, "data_source": "/home/me/gsm8k"})
    named = {"path": str(write(tmp_path / "e.jsonl", {"question": "e", "answer": 1})), "name": "Mine"}
    data = [tmp_path / "a/sums.jsonl", tmp_path / "b/sums.jsonl", tmp_path / "c", verl, named]
    names = {p.question: p.source for p in load_problems(DataSettings(data=data))}
    assert names == {"a": "sums", "b": "sums-2", "c": "c", "d": "gsm8k", "e": "Mine"}


def test_a_snapshot_keeps_every_field_and_an_old_one_still_reads(tmp_path):
    problem = Problem("1", "a", "", "test", task="judge", source="mine", history=tuple(chat("b", "c")))
    save_problems(folder := RunFolder(tmp_path), [problem])
    assert [(p, p.source) for p in saved_problems(folder, "test")] == [(problem, "mine")]
    write(tmp_path / SNAPSHOT, {"id": "1", "question": "a", "answer": "2", "split": "test", "row": {}})
    assert saved_problems(folder, "test") == [Problem("1", "a", "2", "test")]


def test_a_local_folder_is_read_as_text_with_the_splits_that_its_files_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "school/term1/data").mkdir(parents=True)
    (folder / "train-001.csv").write_text("id,question,answer\n1,a,70.000\n")
    (folder / "latest_test.csv").write_text("id,question,answer\n1,b,1.250\n")
    for name in ("LICENSE", "README.txt", "~$train.xlsx", "._train.csv", "marks.csv"):
        (folder / name).write_text("No problems here.")
    problems = load_problems(DataSettings(data="school/term1", validation_fraction=0))
    assert [(p.answer, p.split) for p in problems] == [("70.000", "train"), ("1.250", "test")]
    assert "left out of school/term1: marks.csv." in capsys.readouterr().err
    assert [(p.answer, p.split) for p in read_problems("school/term1:test")] == [("1.250", None)]


def test_a_saved_data_set_keeps_its_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    part = datasets.Dataset.from_dict({"question": ["a"], "answer": [2.3]})
    part = part.cast_column("answer", datasets.Value("float32")).with_format("numpy")
    datasets.DatasetDict(train=part, test=part).save_to_disk(tmp_path / "saved")
    assert [(p.answer, p.split) for p in read_problems(tmp_path / "saved")] == [
        ("2.3", "test"),
        ("2.3", "train"),
    ]


def test_skipping_bad_rows_names_each_one(tmp_path, capsys):
    good = [json.dumps({"id": n, "question": f"q{n}", "answer": n}) for n in (1, 2)]
    bad = ['{"question": "cut', "[1]", '{"question": "a"}', '{"id": 1, "question": "other", "answer": 1}']
    (tmp_path / "p.jsonl").write_text("\n".join([good[0], *bad, good[1]]))
    (tmp_path / "p.csv").write_text("question,answer\nhalf of 5,2,5\nb,3\n")
    assert {p.answer for p in load_problems(DataSettings(data=tmp_path, skip_bad_rows=True))} == set("123")
    warnings = capsys.readouterr().err
    assert all(place in warnings for place in ["p.csv, line 2", *(f"p.jsonl, line {n}" for n in range(2, 6))])
    with pytest.raises(UserError, match=r"p\.csv, line 2: .*--skip_bad_rows true"):
        load_problems(DataSettings(data=tmp_path))


STORY = "Lan has two cats, and each of them eats three fish a day."


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ({"answer": "3/4/2024"}, "turned into a date"),
        ({"answer": "1.23457E+15"}, "rounded"),
        ({"answer": "\frac{1}{2}"}, "a form feed"),
        ({"answer": "2 \times 3"}, "a tab"),
        ({"question": "What is \binom{4}{2}?"}, "a backspace"),
        ({"table": [[1, 2]]}, "'table' looks like part of the question"),
        ({"setting": STORY}, "'setting' looks like part of the question"),
        ({"answer": "B", "candidates": ["x", "y"]}, "no options were found"),
        ({"answer": STORY * 2}, "task: judge"),
        ({"answer": "2 plus 5 makes 7."}, "Mark each result"),
        ({"candidates": ["x", "y"]}, "indices into 'candidates'"),
        ({"test_list": ["assert f(1) == 2"]}, "task: code"),
        ({"rubric": "Polite."}, "task: judge"),
        ({"task": "judged"}, "task: judge"),
        ({"task": "algebra", "answer": 7, "tags": ["x", "y"]}, ""),
        ({"question": "On which date?", "answer": "3/4/2024"}, ""),
        ({"answer": "3/4", "rationale": STORY, "topic": "word problems", "input": ""}, ""),
    ],
)
def test_a_doubtful_file_is_read_with_a_warning(tmp_path, capsys, cells, warning):
    row = {"question": "How many?", "answer": 1} | cells
    assert len(read_problems(write(tmp_path / "p.jsonl", row, row))) == 2
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


def test_mawps_by_name_is_the_folder_of_its_files(tmp_path, monkeypatch):
    for name in published.MAWPS_FILES:
        write(tmp_path / name, {"input": f"How long is {name}?", "target": 43.0})
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(published, "MAWPS_URL", f"http://127.0.0.1:{server.server_port}")
        assert read_problems("mawps") == read_problems(tmp_path)
        (tmp_path / published.MAWPS_FILES[-1]).unlink()
        with pytest.raises(UserError, match=r"mawpssingleop\.jsonl could not be downloaded: .*404"):
            read_problems("mawps")
        server.shutdown()


def test_labels_are_listed_in_a_workload_that_is_given_a_task(tmp_path):
    (tmp_path / "tickets.csv").write_text("question,answer\nWhere is it?,shipping\nRefund me.,billing\n")
    source = {"system": "Reply with one of: {labels}", "workloads": {"Reply": {"task": "judge"}}}
    problems = read_problems({"path": str(tmp_path / "tickets.csv"), **source})
    assert {(p.task, p.system) for p in problems} == {("judge", "Reply with one of: billing, shipping")}
