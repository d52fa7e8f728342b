"""`sys3 budget`, `sys3 replay` and the start of `sys3 serve`."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from serving.rig import MANIFEST, Upstream, script, serving

from sys3.cli import main
from sys3.config.serving import UPSTREAM_KEY_VARIABLE
from sys3.core.storage import locked
from sys3.serving.ledger import KEYS_VARIABLE
from sys3.serving.store import DATABASE
from sys3.serving.upstream import _flags


@pytest.fixture
def sys3(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = 0
        try:
            main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def trace(tmp_path_factory, upstream):
    """Steps 1: a grant; 2 to 5: a single pass; from 6: think-or-answer, until the budget refuses."""
    folder = tmp_path_factory.mktemp("trace")
    main(["budget", "grant", "alice", "50", "--state_dir", str(folder / "state")])
    with serving(
        folder, "--upstream", upstream.url, "--target_tokens", 9, SYS3_API_KEYS="alice:sk-a"
    ) as gateway:
        create = gateway.client("sk-a").chat.completions.create
        create(model="trained", messages=script("<mode:cot> Answer: 4"))
        thinks = {"sys3": {"think_or_answer": True, "price": 0.0005}}
        create(model="trained", messages=script("<mode:cot> Answer: 4", "a b c Answer: 5"), extra_body=thinks)
    return gateway.state


def edited(state, folder, sql):
    shutil.copytree(state, folder / "copy")
    with closing(sqlite3.connect(folder / "copy" / DATABASE)) as db, db:
        db.execute(sql)
    return folder / "copy"


def test_replay_accepts_a_true_trace_and_shows_it(sys3, trace):
    status, said = sys3("replay", "--state_dir", trace)
    assert (status, "1 single_pass" in said, "1 budget" in said) == (0, True, True)
    lines = [json.loads(line) for line in sys3("replay", trace, "--show", "all")[1].splitlines()]
    assert [(line["budget"], line["reserved"]) for line in lines[:5]] == [
        (50, 0),
        (50, 0),
        (50, 41),
        (47, 0),
        (47, 0),
    ]
    assert lines[4]["allowance"] == 6
    assert len(sys3("replay", trace, "--show", lines[1]["request"])[1].splitlines()) == 4


def change(number, key, value):
    return f"UPDATE steps SET step = json_set(step, '$.{key}', {value}) WHERE number = {number}"


@pytest.mark.parametrize(
    ("sql", "fault"),
    [
        (change(2, "price", 0.2), "step 2 "),
        (change(2, "setup", "'other'"), "step 2 "),
        (change(3, "tokens", 500), "step 3 "),
        (change(4, "charged", 1), "step 4 "),
        (change(4, "text", "'<mode:direct>4'"), "step 5 "),
        (change(5, "stop", "'no_gain'"), "step 5 "),
        (change(9, "next_mode", "'direct'"), "step 9 "),
        (change(11, "text", "'Answer: 4'"), "step 12 "),
        (change(3, "kind", "'dance'"), "step 3 "),
        (
            "UPDATE steps SET step = (SELECT step FROM steps WHERE number = 4) WHERE number = 3",
            "cannot follow",
        ),
        ("UPDATE steps SET budget = 99 WHERE number = 4", "step 4 "),
        ("DELETE FROM steps WHERE number = 4", "step 4 is missing"),
        ("UPDATE accounts SET granted = 999", "the ledger holds"),
    ],
)
def test_replay_names_the_first_bad_step(sys3, trace, tmp_path, sql, fault):
    status, said = sys3("replay", edited(trace, tmp_path, sql))
    assert status == 1
    assert fault in said


def test_an_earlier_graders_votes_replay_as_they_were_stored(sys3, trace, tmp_path):
    read_otherwise = edited(trace, tmp_path, change(11, "text", "'Answer: 4'"))
    with closing(sqlite3.connect(read_otherwise / DATABASE)) as db, db:
        db.execute("UPDATE setups SET setup = json_remove(setup, '$.grader_version')")
    assert sys3("replay", read_otherwise)[0] == 0


def test_a_trace_in_the_first_format_still_replays(sys3, tmp_path):
    with closing(sqlite3.connect(tmp_path / DATABASE)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
    assert sys3("replay", tmp_path)[0] == 0
    assert json.loads(sys3("budget", "grant", "alice", 1, "--state_dir", tmp_path)[1])["granted"] == 51


def test_a_newer_damaged_or_missing_ledger_is_named(sys3, trace, tmp_path):
    assert "Upgrade" in sys3("replay", edited(trace, tmp_path, "PRAGMA user_version = 99"))[1]
    assert "no ledger" in sys3("budget", "show")[1]
    (tmp_path / DATABASE).write_text("not a database" * 100)
    assert sys3("replay", tmp_path) == (2, f"sys3: error: {tmp_path / DATABASE}: file is not a database\n")


def test_budget_grants_add_up_and_keys_never_enter_the_ledger(sys3, monkeypatch):
    monkeypatch.setenv("SYS3_API_KEYS", "alice:hunter2")
    sys3("budget", "grant", "alice", "1e3")
    sys3("budget", "grant", "--name", "alice", "--tokens", 5)
    sys3("budget", "target", "alice", 12.5)
    assert "Did you mean 'alice'" in sys3("budget", "target", "alise", 0)[1]
    for words in (["alice", -5], ["alice", 0], ["alice", 1.5], ["alice"], ["hunter2", 5], ["sk-abc", 5]):
        status, said = sys3("budget", "grant", *words)
        assert (status, "hunter2" in said) == (2, False)
    shown = json.loads(sys3("budget", "show", "alice")[1])
    assert (shown["budget"], shown["target"]) == (1005, 12.5)
    assert (Path("sys3-state") / DATABASE).stat().st_mode & 0o077 == 0


def test_budget_replay_and_the_estimates_need_no_extra(trace):
    program = f"""
import sys
from sys3.errors import EXTRA_OF_PACKAGE
sys.modules.update(dict.fromkeys(EXTRA_OF_PACKAGE))
from sys3.cli import main
from sys3.serving.estimates import write_estimates
main(["budget", "show", "--state_dir", {str(trace)!r}])
main(["replay", {str(trace)!r}])
main(["serve", "--model", "export"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "steps replay" in done.stdout
    assert (done.returncode, "[serve]" in done.stderr) == (2, True)


def test_serve_names_each_mistake(sys3, export, upstream, tmp_path, monkeypatch):
    def refused(*flags):
        status, said = sys3("serve", "--port=0", *flags) if "--port" not in flags else sys3("serve", *flags)
        assert status == 2
        assert "hunter2" not in said
        return said

    other = tmp_path / "other"
    MANIFEST.model_copy(update={"prices": (0.005,)}).save(other)
    assert "--model" in refused()
    assert "sys3.json" in refused("--model", tmp_path)
    assert "sys3_estimates.json" in refused("--model", other, "--think_or_answer")
    assert "only one" in refused("--model", other, "--target_tokens", 5)
    assert "differ" in refused("--model", other, "--upstream", upstream.url)
    assert "lists no models" in refused("--upstream", f"{upstream.url}/wrong")
    assert "give a URL" in refused("--upstream", f"127.0.0.1:{upstream.port}")
    assert "SYS3_UPSTREAM_API_KEY" in refused("--upstream", f"http://me:hunter2@127.0.0.1:{upstream.port}")
    assert "command line" in refused("--model", export, "--vllm_kwargs", "{api-key: hunter2}")
    assert "cannot listen" in refused("--upstream", upstream.url, "--port", upstream.port)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "cannot be reached" in refused("--upstream", f"http://127.0.0.1:{silent.getsockname()[1]}")
    with locked(Path("sys3-state"), "gateway"):
        assert "another sys3 process" in refused("--upstream", upstream.url)

    remote = Upstream(tmp_path / "on-another-machine", key="hunter2").start()
    assert "SYS3_UPSTREAM_API_KEY" in refused("--upstream", remote.url)
    monkeypatch.setenv("SYS3_UPSTREAM_API_KEY", "hunter2")
    assert "Add --model" in refused("--upstream", remote.url)
    remote.stop()
    for listing in ("hunter2", "a:hunter2,b:hunter2", "a:", ",", "sk-hunter2:x"):
        monkeypatch.setenv("SYS3_API_KEYS", listing)
        assert "SYS3_API_KEYS" in refused("--upstream", upstream.url)


def test_the_help_names_the_variables_that_hold_keys(sys3):
    _, said = sys3("serve", "--help")
    assert (KEYS_VARIABLE in said, UPSTREAM_KEY_VARIABLE in said) == (True, True)


def test_vllm_kwargs_become_flags():
    given = {
        "enforce_eager": "true",
        "enable_prefix_caching": False,
        "max_model_len": 64,
        "hf_overrides": {"a": 1},
    }
    flags = ["--enforce-eager", "--no-enable-prefix-caching", "--max-model-len=64", '--hf-overrides={"a": 1}']
    assert list(_flags(given)) == flags
