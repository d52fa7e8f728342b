"""What commit 6f619f2 stored and offered. The archive and the list were written by that commit: never redo them."""

import importlib
import inspect
import json
import tarfile
from pathlib import Path

import pytest
from serving.rig import serving

from sys3.cli import main
from sys3.outcomes import read_outcomes

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "format_1_surface.json").read_text())


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A finished demo in run/, and the state/ of a gateway that served its export."""
    with tarfile.open(HERE / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def paid_for(run):
    patterns = [
        "**/*.safetensors",
        "*/stage.json",
        "samples/*",
        "replies/*",
        "outcomes.jsonl",
        "labels.jsonl",
    ]
    return {path: path.read_bytes() for pattern in patterns for path in run.glob(pattern)}


def test_a_finished_run_opens_with_nothing_redone(released, capsys):
    run = released / "run"
    before, old_report = paid_for(run), json.loads((run / "report.json").read_text())
    main(["run", "--config", "run/config.yaml"])

    assert capsys.readouterr().err.count("already done") == 2
    assert paid_for(run) == before
    assert not (run / "stale").exists()
    report = json.loads((run / "report.json").read_text())
    assert report.keys() >= old_report.keys()
    for old, new in zip(old_report["prices"], report["prices"], strict=True):
        for name in ("fixed:direct", "fixed:cot", "fixed:plan_verify", "sft", "grpo"):
            assert new["policies"][name]["utility"] == pytest.approx(old["policies"][name]["utility"])


def test_a_gateways_state_can_be_pruned(released, capsys):
    main(["prune", "state", "--keep_days", "0"])
    assert "Dropped 29 steps" in capsys.readouterr().out
    main(["budget", "show", "--state_dir", "state"])
    assert capsys.readouterr().out == (released / "balances.jsonl").read_text()
    main(["replay", "state"])
    assert "after step 29" in capsys.readouterr().out


def test_a_gateways_state_replays_and_goes_on_with_the_same_balances(released, capsys):
    main(["budget", "show", "--state_dir", "state"])
    assert capsys.readouterr().out == (released / "balances.jsonl").read_text()
    main(["replay", "state"])
    assert "All 29 steps replay" in capsys.readouterr().out

    with serving(
        released, "--model", "run/export", "--engine", "transformers", SYS3_API_KEYS="alice:sk-a"
    ) as gateway:
        before = gateway.account("alice").budget
        chat = [{"role": "user", "content": "3+4"}]
        reply = gateway.client("sk-a").chat.completions.create(model="run/export", messages=chat)
    assert reply.sys3["mode"] == "direct"
    assert gateway.account("alice").budget == before - reply.usage.completion_tokens
    assert gateway.replay().fault is None


def test_a_table_opens_whole(released):
    rows = [json.loads(line) for line in (released / "run/outcomes.jsonl").read_text().splitlines()]
    read = read_outcomes("run")
    for column in ("id", "mode", "correct", "tokens", "split", "question", "completion", "finish_reason"):
        assert [getattr(outcome, column) for outcome in read] == [row[column] for row in rows]


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_every_flag_keeps_its_help_entry_and_default(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert set(SURFACE["flags"][command]) <= set(shown.splitlines())
    assert all(recipe in shown for recipe in SURFACE["recipes"])


@pytest.mark.parametrize(("path", "had"), SURFACE["names"].items())
def test_every_public_name_keeps_its_shape(path, had):
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    assert all(hasattr(found, attribute) for attribute in had.get("attributes", ()))
    assert set(had.get("fields", ())) <= set(getattr(found, "model_fields", ()))
    assert all(key in found.__annotations__ for key in had.get("keys", ()))
    if old := had.get("parameters"):
        parameters = list(inspect.signature(found).parameters.values())
        assert [parameter.name for parameter in parameters[: len(old)]] == old
        assert all(added.default is not added.empty for added in parameters[len(old) :])


@pytest.mark.parametrize(
    "own",
    [
        {"ending": "happy"},
        {"trace": ["a", "b"]},
        {"extracted": {"value": 1}},
        *({"probes": other} for other in ("[{", 3, {}, [3])),
    ],
)
def test_a_table_whose_own_column_has_a_name_that_was_added_later_still_opens(tmp_path, capsys, own):
    row = {"id": "a", "mode": "m", "correct": True, "tokens": 3} | own
    (tmp_path / "table.jsonl").write_text(2 * f"{json.dumps(row)}\n")
    assert [outcome.extra for outcome in read_outcomes(tmp_path / "table.jsonl")] == [own, own]
    assert capsys.readouterr().err.count(f"'{next(iter(own))}' must be") == 1
