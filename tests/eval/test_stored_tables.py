"""`sys3 eval --outcomes` on the folder of a run or of an audit."""

import json
import tarfile
from pathlib import Path

import pytest
import tiny
import yaml

from sys3.cli import main
from sys3.config.harness import HarnessSettings
from sys3.core.run_folder import RunFolder
from sys3.core.storage import read_json, write_jsonl
from sys3.harness import evaluate, print_report
from sys3.pipeline.candidates import EvalSettings, fair_problems, in_audit_modes
from sys3.problems.rounds import save_problems
from sys3.types import CheckpointOutcomes, Outcome, Problem

AUDITED = [
    Outcome(str(n), mode, mode == "brief" or n > 0, tokens)
    for n in range(10)
    for mode, tokens in (("as_served", 100), ("brief", 50))
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A finished run whose config names a policy in a file that does not exist."""
    with tarfile.open(Path(__file__).parents[1] / "compat/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    config = Path("run/config.yaml")
    keys = {"prices": "auto", "headline_price": None, "min_gain": 0.07, "policies": ["missing.py:Mine"]}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | keys))
    return Path("run")


@pytest.fixture
def audit(tmp_path):
    save_problems(RunFolder(tmp_path), [Problem(str(n), f"question {n}", "1", "test") for n in range(10)])
    return tmp_path


def test_a_runs_table_is_scored_with_the_runs_keys_and_its_report_is_kept(run):
    own, labelled = (run / "report.json").read_bytes(), read_json(run / "labels.json")
    main(["eval", "--outcomes", "run"])
    report = read_json(run / "eval/report.json")
    assert [entry["price"] for entry in report["prices"]] == labelled["prices"]
    assert (report["headline_price"], report["settings"]["min_gain"]) == (labelled["headline_price"], 0.07)

    main(["eval", "--outcomes", "run/outcomes.jsonl", "--prices", "0.123", "--policies", "[]"])
    report = read_json(run / "eval/report.json")
    assert (report["headline_price"], report["settings"]["min_gain"]) == (0.123, 0.07)
    assert (run / "report.json").read_bytes() == own


def test_another_headline_price_joins_the_runs_own_prices(run):
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"prices": [0.001, 0.002]}
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    main(["eval", "--outcomes", "run", "--headline_price", "0.0005", "--policies", "[]"])
    assert [entry["price"] for entry in read_json(run / "eval/report.json")["prices"]] == [
        0.0005,
        0.001,
        0.002,
    ]


def test_a_damaged_run_still_has_its_table_scored(run, capsys):
    (run / "config.yaml").write_text("prices: [0.0")
    main(["eval", "--outcomes", "run", "--prices", "0.001", "--policies", "[]"])
    assert read_json(run / "eval/report.json")["headline_price"] == 0.001
    assert "the run's own settings are not used" in capsys.readouterr().err


def test_a_runs_modes_are_judged_at_the_runs_prices(run, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "sys3.harness.admission.admit_modes", lambda _, prices, *rest: asked.extend(prices) or []
    )
    main(["modes", "--outcomes", "run"])
    assert asked == read_json(run / "labels.json")["prices"]


def test_an_audits_baseline_is_the_model_as_served(audit):
    columns = ("id", "mode", "correct", "tokens")
    write_jsonl(audit / "outcomes.jsonl", ({key: getattr(row, key) for key in columns} for row in AUDITED))
    main(["eval", f"--outcomes={audit}", f"--output_dir={audit}/eval", "--prices=0.001", "--policies=[]"])
    assert json.loads((audit / "eval/report.json").read_text())["operating_point"]["baseline"] == "as_served"


def test_an_audits_problems_are_found_without_reading_its_table_again(audit):
    assert not (audit / "outcomes.jsonl").exists()
    assert len(fair_problems(EvalSettings(outcomes=audit), None, AUDITED, [])) == 10


def test_replies_that_do_not_think_are_listed_as_such_beside_an_audit_with_no_such_setting(capsys):
    plain, other = tiny.MANIFEST.modes[:2]
    manifest = tiny.MANIFEST.model_copy(
        update={"modes": (plain, other.model_copy(update={"thinking": True}))}
    )
    replies = [Outcome(str(n), (plain if n < 7 else other).name, True, 10) for n in range(10)]
    adapter = in_audit_modes(CheckpointOutcomes("served", {0.001: replies}, {}), manifest)
    report = evaluate(AUDITED, HarnessSettings(prices=[0.001], policies=[]), [adapter])
    score = report["prices"][0]["policies"]["served"]
    assert score["mode_share"] == pytest.approx({"brief": 0, "as_served": 0.3, "no_think": 0.7})
    assert score["accuracy"] == 1
    print_report(report)
    assert "0/30, no_think 70" in capsys.readouterr().out
