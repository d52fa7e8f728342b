"""The commands as a user runs them: from a built wheel, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny
from hatchling.builders.wheel import WheelBuilder

from sys3.cli import COMMANDS, main
from sys3.outcomes.table import read_outcomes
from sys3.pipeline.demo.worlds import is_for_solver
from sys3.pipeline.run import print_power

CHECKOUT = Path(__file__).resolve().parents[2]
SMALL_DEMO = [
    *[
        "--demo_solver_steps=60",
        "--max_train_problems=40",
        "--max_validation_problems=10",
        "--max_test_problems=30",
    ],
    *["--sft.max_steps=60", "--grpo.max_steps=2", "--grpo.save_steps=1", "--grpo.use_peft"],
    *["--grpo.gradient_accumulation_steps=1", "--sft_check_replies=0"],
]
WITHOUT_EXTRAS = """
import importlib, importlib.machinery, pkgutil, sys
extras = {"torch", "transformers", "trl", "peft", "accelerate", "datasets", "starlette"}
finder = importlib.machinery.PathFinder
find = finder.find_spec
finder.find_spec = lambda name, *args: None if name in extras else find(name, *args)
import sys3
from sys3.cli import main
for module in pkgutil.walk_packages(sys3.__path__, "sys3."):
    later = module.name.split(".")[1] in ("training", "serving", "pipeline", "cli", "__main__")
    if not later and not module.name.endswith(("plan_decoder", "grading.instructions", "_worker")):
        importlib.import_module(module.name)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder


def python(installed, *argv, status=0):
    env = os.environ | {"PYTHONPATH": str(installed / "site"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, *argv], cwd=installed, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def demo(installed):
    return python(installed, "-m", "sys3", "demo", "--output_dir", "night", *SMALL_DEMO)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_the_wheel_holds_one_package_with_the_programs_and_recipes(installed):
    assert [path.name for path in (installed / "site").iterdir() if path.suffix != ".dist-info"] == ["sys3"]
    found = python(
        installed, "-c", "from sys3.pipeline.launch import bundled; print(bundled('train/sft.py'))"
    )
    assert Path(found.stdout.strip()) == installed / "site/sys3/bundled/train/sft.py"
    assert (installed / "site/sys3/py.typed").exists()


def test_the_demo_reports_on_every_policy_and_leaves_an_export(installed, demo):
    run = installed / "night"
    report = report_in(run)
    assert (report["format"], report["problems"], report["headline_price"]) == (1, 30, 0.01)
    for entry in report["prices"]:
        assert {"fixed:direct", "random_mix", "thompson", "router", "sft", "grpo"} <= entry["policies"].keys()
    assert "gain" in report["prices"][1]["policies"]["grpo"]["routing"]
    assert {row["step"] for row in report["progress"]} == {0, 1, 2}
    assert "On 30 held-out problems" in (run / "export/README.md").read_text()
    assert json.loads((run / "export/generation_config.json").read_text())["temperature"] == 0.7
    assert json.loads((run / "run.json").read_text())["versions"]["trl"].startswith("1.20")
    assert "night/report.html" in demo.stdout
    assert "step/s" not in demo.stdout


def test_no_test_problem_was_trained_on_by_the_pipeline_or_the_solver(installed, demo):
    rows = [json.loads(line) for line in (installed / "night/problems.jsonl").read_text().splitlines()]
    assert len({row["question"] for row in rows}) == len(rows)
    for row in rows:
        assert not is_for_solver(row["question"])
        assert row["answer"] == str(eval(row["question"]) % 10)
    tested = {outcome.id for outcome in read_outcomes(installed / "night") if outcome.split != "train"}
    labelled = {
        json.loads(line)["id"] for line in (installed / "night/labels.jsonl").read_text().splitlines()
    }
    assert tested and labelled and tested.isdisjoint(labelled)


def test_a_moved_run_continues_without_redoing_work_and_scores_its_adapters(
    installed, demo, tmp_path, capsys
):
    moved = tmp_path / "elsewhere"
    shutil.copytree(installed / "night", moved)
    files = [*moved.rglob("*.safetensors"), *moved.glob("samples/*"), *moved.glob("replies/*")]
    written = {path: path.stat().st_mtime_ns for path in files}
    main(["run", "--config", str(moved / "config.yaml")])
    assert "grpo: already done" in capsys.readouterr().err
    assert written == {path: path.stat().st_mtime_ns for path in files}
    assert report_in(moved) == report_in(installed / "night")

    main(["eval", "--model", str(moved)])
    headline = report_in(moved / "eval")["prices"][1]
    scored = [name for name, score in headline["policies"].items() if score["kind"] == "checkpoint"]
    assert {"sft", "grpo"} < set(scored)
    assert any(name.startswith("grpo@") for name in scored)
    assert len(headline["differences"]) >= 2

    main(["eval", "--model", str(moved / "grpo/model"), "--output_dir", str(tmp_path / "apart")])
    apart, own = (
        report_in(folder)["prices"][1]["policies"]["grpo"] for folder in (tmp_path / "apart", moved)
    )
    assert apart["utility"] == own["utility"]


def test_an_export_is_scored_on_the_problems_that_the_report_names(installed, demo, tmp_path, capsys):
    run, other, data = tmp_path / "run", tmp_path / "other", tmp_path / "new.jsonl"
    shutil.copytree(installed / "night", run)
    data.write_text("".join(json.dumps({"question": f"{n}+1", "answer": n + 1}) + "\n" for n in range(12)))
    scoring = ["--model", str(run / "export"), "--max_regression_prompts=0", "--policies=thompson"]

    main(["eval", *scoring, f"--data={data}"])
    assert "To score new.jsonl, run sys3 collect" in " ".join(capsys.readouterr().err.split())
    assert (report_in(run / "eval")["data"], report_in(run / "eval")["problems"]) == ("problems.jsonl", 30)

    splits = ["--test_fraction=0.8", "--max_train_problems=0", "--max_validation_problems=0"]
    elsewhere = [f"--data={data}", f"--output_dir={other}", "--demo_solver_steps=0", *splits]
    main(["collect", "--config", str(run / "config.yaml"), *elsewhere])
    main(["eval", "--config", str(other / "config.yaml"), *scoring])
    report, tested = report_in(other / "eval"), {row.id for row in read_outcomes(other)}
    assert (report["data"], report["problems"]) == ("new.jsonl", len(tested))
    assert report["prices"][1]["policies"]["export"]["problems"] == len(tested) <= 12


def test_the_harness_runs_without_torch_and_training_names_the_extra(installed, demo):
    table = ["eval", "--outcomes", "night/outcomes.jsonl", "--prices", "0.01", "--output_dir", "bare"]
    python(installed, "-c", WITHOUT_EXTRAS, *table)
    assert report_in(installed / "bare")["problems"] == 30
    refused = python(installed, "-c", WITHOUT_EXTRAS, "demo", "--output_dir", "never", status=2)
    assert "pip install '.[train]'" in refused.stderr


def test_a_pilot_runs_every_stage_and_estimates_the_full_run(tmp_path, capsys):
    problems = tiny.arithmetic(120, 10, 10)
    rows = [json.dumps({"question": p.question, "answer": p.answer, "split": p.split}) for p in problems]
    (tmp_path / "problems.jsonl").write_text("\n".join(rows))
    main(
        [
            "run",
            "--pilot",
            "--config",
            str(tiny.write_recipe(tmp_path, data=str(tmp_path / "problems.jsonl"))),
        ]
    )
    printed = capsys.readouterr().out
    for expected in ("full run, estimated", "cut off at their cap", "headroom", "test split of 10 problems"):
        assert expected in printed
    assert re.search(r"admitted +gain in utility\n─+\n\w+ +yes +the best fixed mode\n\w+ +no", printed)
    assert sum(outcome.split == "train" for outcome in read_outcomes(tmp_path / "run/pilot")) == 100 * 3 * 2
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["pilot"]


def test_a_pilots_noisy_model_does_not_set_the_detectable_routing_gain(capsys):
    spreads = {"fixed": 0.9, "policy": 0.1, "checkpoint": 0.5}
    print_power({kind: {"kind": kind, "gain": {"sd": sd}} for kind, sd in spreads.items()}, 100)
    routing, end_to_end = capsys.readouterr().out.splitlines()
    assert "0.028 by routing" in routing
    assert "0.140 end to end" in end_to_end


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0
    assert "--config" in capsys.readouterr().out
