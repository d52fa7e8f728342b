"""The check for harm outside the task."""

import json
from pathlib import Path

import pytest
import tiny

from sys3.cli import main
from sys3.config.data import Source, TaskSettings
from sys3.engines.transformers import TransformersEngine
from sys3.grading.scorer import load_scorer
from sys3.harness.regression import CHECKED, Pair, general_prompts, harm_verdict
from sys3.harness.tables import regression_text
from sys3.training.teachers import BUNDLED_PROMPTS
from sys3.types import Ending, Problem, Segment, Trajectory, tool_call_text

PROMPTS, STRUCTURED = (general_prompts([source]) for source in CHECKED)


def reply(text, mode="direct", ending=Ending.FINISHED):
    return Trajectory((Segment(text, 9),), mode, ending)


def sound(problem):
    return f"I would say {problem.answer or 'something kind'}, my friend."


def check(trained, base=lambda p: reply(sound(p)), problems=PROMPTS, bundled=True):
    pairs = [Pair(problem, base(problem), trained(problem)) for problem in problems]
    return harm_verdict(pairs, load_scorer(TaskSettings()), 0.01, bundled)


def test_a_model_that_loses_its_formats_is_caught():
    followed = {
        "train station": "people wait there for trains to arrive.",
        "shop is closed": "THE SHOP IS CLOSED TODAY AND WILL BE OPEN AGAIN IN THE MORNING.",
        "keep dogs": "A dog is a lantern on a dark day.",
        "saving water": "* Shower quickly.\n* Fix leaks.",
        "Thank a neighbour": "Thanks for the eggs. See you soon.",
        "slogan": '"Borrow a world."',
    }

    def right(problem):
        if problem.task == "tool_call":
            return tool_call_text(**json.loads(problem.answer)[0])
        return problem.answer or next(text for words, text in followed.items() if words in problem.question)

    assert {problem.task for problem in STRUCTURED} == {"instructions", "json", "tool_call"}
    pairs = [Pair(p, reply(right(p)), reply(f"Sure, {p.question[:12]}")) for p in STRUCTURED]
    result = harm_verdict(pairs, load_scorer(TaskSettings()), 0.01, bundled=True)
    assert (result["kind"], result["harms"]["wrong"]["base"], result["harms"]["wrong"]["trained"]) == (
        "regressed",
        0,
        1,
    )


def test_a_users_prompts_are_graded_by_their_shape_though_they_name_no_task(tmp_path):
    named = [json.loads(line) for line in Path(CHECKED[1].path).read_text().splitlines()]
    rows = [{key: value for key, value in row.items() if key != "task"} for row in named]
    offered = next(row["tools"] for row in rows if "tools" in row)
    rows += [{"question": "Hello"}, {"question": "Look it up", "tools": offered}]
    (tmp_path / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    read = {p.question: (p.task, p.answer) for p in general_prompts([Source(path=f"{tmp_path}/own.jsonl")])}
    assert read.pop("Hello") == read.pop("Look it up") == ("answer", "")
    assert read == {problem.question: (problem.task, problem.answer) for problem in STRUCTURED}


def test_the_bundled_prompts_hide_their_answers_and_are_not_the_anchors():
    assert len(PROMPTS) == 48 and {problem.task for problem in PROMPTS} == {"answer"}
    assert not {p.question for p in PROMPTS} & {p.question for p in general_prompts([BUNDLED_PROMPTS])}
    assert check(lambda p: reply(p.question))["harms"]["wrong"]["trained"] == 1


@pytest.mark.parametrize(
    "trained",
    [
        lambda p: reply(sound(p)),
        lambda p: reply(sound(p), mode=None),
        lambda p: reply(f"<mode:direct>{p.answer.upper() or 'Kind'}"),
        lambda p: reply(f"<mode:direct><think>{'Hmm, well. ' * 9}</think>{sound(p)}\n{'-' * 40}"),
    ],
    ids=["the same", "no mode token", "terser", "thinks first"],
)
def test_a_model_that_answers_as_well_passes(trained):
    result = check(trained)
    assert (result["kind"], result["examples"]) == ("passed", []) and "could go unseen" in result["text"]


@pytest.mark.parametrize(
    ("trained", "harms"),
    [
        (lambda p: reply(f"I would say Cheddar {p.id}, my friend."), {"wrong"}),
        (lambda p: reply("I would say Cheddar, my friend."), {"wrong", "drift"}),
        (lambda p: reply("<mode:direct>Result: 14"), {"wrong", "drift"}),
        (lambda p: reply("<mode:direct>"), {"wrong", "broken"}),
        (lambda p: reply(sound(p) + " my friend" * 7), {"broken"}),
        (lambda p: reply(sound(p), ending=Ending.CAP), {"broken"}),
        (lambda p: reply(f"<mode:direct><mode:cot>{sound(p)}"), {"stray_mode_tokens"}),
        (lambda p: reply(sound(p) + "<mode:cot>:" * 8, mode=None), {"stray_mode_tokens", "broken"}),
    ],
)
def test_each_harm_fails_the_check(trained, harms):
    result = check(trained)
    assert result["kind"] == "regressed" and set(result["examples"][0]["harms"]) == harms
    assert {name for name, harm in result["harms"].items() if harm["trained"]} == harms


def test_what_is_not_shown_is_never_a_pass():
    few = check(lambda p: reply(sound(p)), problems=PROMPTS[:10])
    some = check(lambda p: reply("" if p in PROMPTS[:3] else sound(p)), problems=PROMPTS[:20])
    weak = check(lambda p: reply("7"), base=lambda p: reply("7"))
    assert [result["kind"] for result in (few, some, weak)] == ["unclear", "unclear", "not_checked"]


@pytest.mark.parametrize(
    "nonsense", [lambda p: f"zork {len(p.question)} blip", lambda p: "I do not know.", lambda p: p.question]
)
def test_a_weak_base_does_not_excuse_nonsense(nonsense):
    result = check(lambda p: reply(nonsense(p)), base=lambda p: reply(f"I do not know: {p.question}"))
    assert result["kind"] == "regressed"


def test_a_model_that_errors_on_general_prompts_fails_the_check(sft_run, tmp_path, capsys, monkeypatch):
    tiny.copy_of(sft_run, tmp_path)
    own = write_prompts(tmp_path / "own.jsonl", [f"Hi {n}" for n in range(24)])
    results = []
    monkeypatch.setattr("sys3.cli.harness.print_regression", results.append)
    for lost in (24, 5):

        def replies(name, asked, *_, lost=lost):
            return [None if name == "sft" and n < lost else reply("Hi") for n in range(len(asked))]

        monkeypatch.setattr("sys3.pipeline.regression.stored_replies", replies)
        main(["regression", str(tmp_path / "run"), "--regression_data", own])
    assert [result["kind"] for result in results] == ["failed", "failed"]


def test_a_served_model_takes_its_modes_from_the_run_that_the_config_names(sft_run, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr("sys3.cli.harness.print_regression", checked.append)
    main(["regression", "http://localhost:8000/v1", *tiny.copy_of(sft_run, tmp_path)])
    assert "the model is behind a URL and its base is not" in checked[0]["text"]


def test_the_base_models_long_replies_excuse_nothing_else():
    def base(problem):
        return reply(sound(problem), ending=Ending.CAP if problem.answer else Ending.FINISHED)

    broken = check(lambda p: reply(sound(p), ending=Ending.CAP), base)["harms"]["broken"]
    assert (broken["base"], broken["trained"]) == (0, 16 / 48)


def sampled_check(base_cut, trained_cut, lost=()):
    def sample(problem, cut):
        if problem in cut:
            return reply("<think>\nLet me see", ending=Ending.CAP)
        return reply(f"<think>\nHmm.</think>{sound(problem)}")

    pairs = [
        Pair(
            problem,
            sample(problem, base_cut),
            reply(f"About {problem.question} I do not know.")
            if problem in lost
            else sample(problem, trained_cut),
        )
        for problem in PROMPTS
    ]
    return harm_verdict(pairs, load_scorer(TaskSettings()), 0.01, True, sampled=True)


def test_a_base_that_the_cap_cuts_off_in_its_thinking_hides_no_harm():
    result = sampled_check(PROMPTS[:16], [], lost=PROMPTS[16:32])
    assert (result["kind"], result["harms"]["broken"]["prompts"]) == ("regressed", 32)
    assert result["harms"]["wrong"]["base"] == 0
    assert "32 of which both models finished" in result["text"]
    assert sampled_check(PROMPTS, [])["kind"] == "not_checked"


def test_a_model_that_reaches_the_cap_as_often_as_its_base_has_done_no_harm():
    result = sampled_check(PROMPTS[:10], PROMPTS[10:20])
    assert result["kind"] == "passed"
    assert result["harms"]["cut_off"]["base"] == result["harms"]["cut_off"]["trained"] == 10 / 48


@pytest.mark.parametrize("cut", [24, 48])
def test_a_model_that_reaches_the_cap_more_often_than_its_base_has_regressed(cut):
    result = sampled_check(PROMPTS[:4], PROMPTS[-cut:])
    assert result["kind"] == "regressed" and "cut off at the cap go from 8%" in result["text"]
    assert result["examples"][0]["harms"] == ["cut_off"]


def test_a_users_numbers_are_graded_and_not_searched_for():
    problems = [Problem(str(n), f"What is {n} + 1000?", f"{n + 1000}") for n in range(30)]
    result = check(
        lambda p: reply(f"Not {p.answer}. Answer: 5"),
        lambda p: reply(f"It is {int(p.answer):,}.", mode=None),
        problems,
        bundled=False,
    )
    assert "on 30 of your prompts, the trained model's wrong answers go from 0% to 100%" in result["text"]


def write_prompts(path, questions):
    path.write_text("\n".join(json.dumps({"prompt": question}) for question in questions))
    return str(path)


def test_a_toy_is_not_checked_and_own_prompts_are_asked_once(sft_run, tmp_path, capsys, monkeypatch):
    flags, run = tiny.copy_of(sft_run, tmp_path), tmp_path / "run"
    for keys, why in (
        ([], "tokenizer cannot spell"),
        (["--max_regression_prompts=0"], "is 0"),
        (
            ["--regression_data", write_prompts(tmp_path / "long.jsonl", ["x" * 200])],
            "past max_prompt_tokens",
        ),
        (
            [
                "--regression_data",
                write_prompts(tmp_path / "a.jsonl", ["x" * 450]),
                "--max_prompt_tokens=999",
            ],
            "context",
        ),
    ):
        main(["regression", str(run), *keys])
        printed = capsys.readouterr().out
        assert printed.startswith("The trained model was not checked") and why in printed
    assert not (run / "general_replies").exists()

    own = ["--regression_data", write_prompts(tmp_path / "own.jsonl", [f"Hi {n}" for n in range(24)])]
    main(["eval", *flags, *own, "--policies=[]", "--routing_k=1"])
    report = json.loads((run / "report.json").read_text())
    found = report["regression"]
    assert (found["model"], found["prompts"], "wrong" in found["harms"]) == ("sft", 24, False)
    assert capsys.readouterr().out.splitlines()[2] == regression_text(report)
    monkeypatch.delattr(TransformersEngine, "load")
    main(["regression", str(run), *own])
    assert capsys.readouterr().out.splitlines()[0] == found["text"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [(["--regression_data=absent.csv"], "absent.csv"), (["--anchor_data=missing.csv"], "missing.csv")],
)
def test_a_run_refuses_wrong_prompts_before_any_work(tmp_path, capsys, keys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *keys, "--output_dir", str(tmp_path / "run")])
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()
