import errno
import json
import os
import random
import shutil
import signal
import threading
from collections import Counter
from dataclasses import replace
from multiprocessing import get_context

import pytest
from chat_server import DROP, STALL, add_up, chat_server, completion, error

from sys3.cli import main
from sys3.core.storage import model_identity
from sys3.engines import http
from sys3.errors import UserError
from sys3.outcomes.collection import TimeLimit, collect
from sys3.outcomes.journal import collection_lock
from sys3.outcomes.table import read_outcomes
from sys3.pipeline.recipe import Recipe
from sys3.types import Problem

MODES = [{"name": "direct", "max_tokens": 8}, {"name": "cot", "max_tokens": 64}]
PROBLEMS = [Problem(f"p{n}", f"Add {n} and 1.", str(n + 1), "test" if n < 2 else "train") for n in range(6)]
KEY = "sk-not-a-real-key"


@pytest.fixture(autouse=True)
def quick_retries_and_a_key(monkeypatch, tmp_path):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with chat_server() as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    """Collects, and returns how many calls that took."""

    def run(problems=PROBLEMS, **keys):
        defaults = {"engine": "openai", "model_name_or_path": "m", "modes": MODES, "k": 2}
        recipe = Recipe(**{**defaults, "base_url": server.url, "output_dir": tmp_path / "run", **keys})
        before = len(server.calls)
        collect(recipe, problems, lambda: http.HttpEngine(recipe))
        return len(server.calls) - before

    return run


def table_bytes(folder):
    return (folder / "outcomes.jsonl").read_bytes()


def cells(folder):
    return Counter((row.id, row.mode) for row in read_outcomes(folder))


def command(server, tmp_path, problems, *flags):
    data = tmp_path / "problems.jsonl"
    data.write_text(
        "\n".join(json.dumps({"question": f"Add {n}, 1", "answer": n + 1}) for n in range(problems))
    )
    keys = f"--engine openai --model_name_or_path m --base_url {server.url} --k 2"
    return ["collect", "--data", str(data), "--output_dir", str(tmp_path / "run"), *keys.split(), *flags]


def test_every_cell_gets_k_different_graded_samples(run, tmp_path):
    assert run() == 24
    rows = read_outcomes(tmp_path / "run")
    assert set(cells(tmp_path / "run").values()) == {2}
    assert len({row.completion for row in rows}) == 24
    assert {(row.id, row.question, row.answer, row.split, row.correct) for row in rows} == {
        (p.id, p.question, p.answer, p.split, True) for p in PROBLEMS
    }


def test_a_misspelt_tool_is_refused_before_any_sample(run, server, tmp_path):
    (tmp_path / "staff.py").write_text("def extension(name: str) -> int: ...")
    shown = {"question": "Eve's?", "reply": '<<extention("Eve")=4>> 4'}
    mode = {"name": "ask", "max_tokens": 9, "tools": ["staff.py:extention"], "examples": [shown]}
    with pytest.raises(UserError, match="Did you mean 'extension'"):
        run(modes=[*MODES, mode])
    assert not server.calls and not (tmp_path / "run").exists()


def test_a_copied_finished_run_starts_no_engine_and_keeps_its_bytes(run, tmp_path):
    run()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    recipe = Recipe(engine="openai", model_name_or_path="m", modes=MODES, k=2, output_dir=tmp_path / "copy")
    collect(recipe, PROBLEMS, lambda: pytest.fail("the engine started"))
    assert table_bytes(tmp_path / "copy") == table_bytes(tmp_path / "run")


def test_only_what_is_new_is_collected_and_the_table_holds_only_what_is_asked(run, tmp_path):
    assert run(PROBLEMS[:4]) == 16
    first = table_bytes(tmp_path / "run")
    assert run() == 8
    assert run(k=3) == 12
    assert len({row.completion for row in read_outcomes(tmp_path / "run")}) == 36
    assert run(PROBLEMS[:4]) == 0
    assert table_bytes(tmp_path / "run") == first


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        ({"model_name_or_path": "other"}, 24),
        ({"temperature": 0.1}, 24),
        ({"seed": 1}, 24),
        ({"extra_body": {"reasoning_effort": "low"}}, 24),
        ({"modes": [MODES[0], {**MODES[1], "instruction": "Think."}]}, 12),
        ({"modes": [MODES[0], {**MODES[1], "max_tokens": 65}]}, 12),
        ({"problems": [replace(PROBLEMS[0], system="Be brief."), *PROBLEMS[1:]]}, 4),
    ],
)
def test_a_change_sets_old_samples_aside_with_a_notice_and_loses_none(run, tmp_path, capsys, change, calls):
    run()
    first = table_bytes(tmp_path / "run")
    assert run(**change) == calls
    assert f"changed, so {calls // 2} cells are collected anew" in capsys.readouterr().err
    assert run() == 0
    assert table_bytes(tmp_path / "run") == first


def test_an_unfinished_collection_for_a_new_model_leaves_no_old_table_to_train_on(run, server, tmp_path):
    run()
    server.respond = lambda body: error(402)
    with pytest.raises(UserError):
        run(model_name_or_path="other")
    with pytest.raises(UserError, match="Run sys3 collect"):
        read_outcomes(tmp_path / "run")


def test_a_new_answer_split_or_grader_costs_no_call(run, tmp_path):
    run()
    assert run([replace(PROBLEMS[0], answer="99", split="validation")]) == 0
    assert {(row.correct, row.split) for row in read_outcomes(tmp_path / "run")} == {(False, "validation")}
    (tmp_path / "mine.py").write_text("def only_p1(completion, row):\n    return row['id'] == 'p1'")
    assert run(grader="mine.py:only_p1") == 0
    assert {row.id for row in read_outcomes(tmp_path / "run") if row.correct} == {"p1"}


def test_replies_survive_a_grader_that_fails(run, tmp_path):
    (tmp_path / "mine.py").write_text("def check(completion, row):\n    return 1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run(grader="mine.py:check")
    assert run() == 0


@pytest.mark.parametrize("keys", [{}, {"adaptive": True, "prices": [0.001, 0.01], "k": 4}])
def test_two_shards_give_the_table_of_one_process(run, tmp_path, keys):
    calls = run(output_dir=tmp_path / "one", **keys)
    shares = [run(num_shards=2, shard_index=index, **keys) for index in (0, 1)]
    assert sum(shares) == calls > max(shares)
    assert run(**keys) == 0
    assert table_bytes(tmp_path / "run") == table_bytes(tmp_path / "one")


def test_adaptive_collection_skips_a_mode_that_cannot_win_but_only_on_train(run, tmp_path):
    problems = [PROBLEMS[0], PROBLEMS[2], replace(PROBLEMS[3], answer="99")]
    run(problems, adaptive=True, prices=[0.01], k=4, adaptive_tolerance=0)
    counts = cells(tmp_path / "run")
    assert counts["p0", "direct"] == counts["p0", "cot"] == 4
    assert (counts["p2", "direct"], counts["p2", "cot"]) == (4, 0)
    assert counts["p3", "cot"] == 4
    with pytest.raises(UserError, match="explicit 'prices'"):
        run(adaptive=True)


def test_only_shards_of_one_job_share_a_folder(tmp_path):
    for held, refused in [((0, 1), [(0, 1), (0, 2)]), ((0, 2), [(0, 1), (0, 2), (1, 3)])]:
        for other in refused:
            with (
                collection_lock(tmp_path, *held),
                pytest.raises(UserError, match="another sys3 process"),
                collection_lock(tmp_path, *other),
            ):
                pass
    with collection_lock(tmp_path, 0, 2), collection_lock(tmp_path, 1, 2):
        pass


def test_a_table_from_elsewhere_is_not_overwritten(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/outcomes.jsonl").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        run()
    assert table_bytes(tmp_path / "run") == b"mine"


def test_a_model_folder_is_known_by_its_content(tmp_path):
    for name, weights in [("a", b"1"), ("moved", b"1"), ("retrained", b"2")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(bytes(100_000) + weights)
    assert model_identity("a") == model_identity(str(tmp_path / "moved")) != model_identity("retrained")


def test_failed_cells_are_missing_not_wrong_and_are_collected_later(run, server, tmp_path, capsys):
    server.respond = lambda body: error(400, "filtered") if "Add 3" in str(body) else add_up(body)
    with pytest.raises(UserError, match=r"4 of 24 samples are missing.*filtered"):
        run()
    run(max_missing_share=0.5)
    assert "4 of 24 samples are missing" in capsys.readouterr().err
    assert [row.correct for row in read_outcomes(tmp_path / "run")] == [True] * 20
    server.respond = add_up
    assert run() == 4


def test_replies_before_the_credit_ran_out_are_kept(run, server):
    server.respond = lambda body: add_up(body) if len(server.calls) <= 9 else error(402, "no credit")
    with pytest.raises(UserError, match="no credit"):
        run(max_concurrency=1)
    server.respond = add_up
    assert run() == 24 - 9


def test_a_server_that_reports_no_usage_is_not_paid_for_long(run, server, tmp_path):
    server.respond = lambda body: completion("1", usage=None)
    with pytest.raises(UserError, match="no usage"):
        run(max_concurrency=1)
    assert len(server.calls) == http.FAILURES_THAT_END_A_BATCH
    assert not (tmp_path / "run/outcomes.jsonl").exists()


def test_a_server_that_fails_30_percent_of_calls_still_gives_a_whole_table(server, tmp_path, capsys):
    faults = [error(429, KEY, {"Retry-After": "0.01"}), error(500, KEY), DROP, STALL]
    dice = random.Random(0)
    server.respond = lambda body: dice.choice(faults) if dice.random() < 0.3 else add_up(body)
    main(command(server, tmp_path, 20, "--request_timeout", "0.5"))
    assert [row.correct for row in read_outcomes(tmp_path / "run")] == [True] * 120
    assert set(cells(tmp_path / "run").values()) == {2}
    assert len(server.calls) > 150
    assert server.authorizations == {f"Bearer {KEY}"}
    written = [path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert KEY not in "".join([*written, *capsys.readouterr()])


def test_twenty_kills_redo_at_most_the_batch_in_flight(server, tmp_path):
    arguments = command(server, tmp_path, 80, "--collect_batch_size", "2")
    calls_per_batch, dice, moment = 2 * 3 * 2, random.Random(0), threading.Event()
    # Forked from a process that has done the imports, so that each life is short.
    context = get_context("forkserver")
    context.set_forkserver_preload(["sys3.cli.stages", "sys3.engines.http"])

    def respond(body):
        if len(server.calls) >= kill_at:
            moment.set()
        return add_up(body)

    server.respond = respond
    for _ in range(20):
        kill_at = len(server.calls) + dice.randint(1, 2 * calls_per_batch)
        moment.clear()
        process = context.Process(target=main, args=[arguments])
        process.start()
        assert moment.wait(120)
        process.join(dice.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    main(arguments)
    assert len(server.calls) <= 80 * 3 * 2 + 20 * calls_per_batch
    assert list(cells(tmp_path / "run").values()) == [2] * 80 * 3
    assert len({row.completion for row in read_outcomes(tmp_path / "run")}) == 80 * 3 * 2


@pytest.mark.parametrize("full_at", ["all.jsonl", "outcomes.jsonl"])
def test_a_full_disk_gives_a_clear_error_and_damages_nothing(server, tmp_path, monkeypatch, capsys, full_at):
    main(command(server, tmp_path, 3))
    before, real_sync = table_bytes(tmp_path / "run"), os.fsync

    def sync_on_a_full_disk(descriptor):
        status = os.fstat(descriptor)
        if any(os.path.samestat(status, path.stat()) for path in (tmp_path / "run").rglob(f"*{full_at}*")):
            os.ftruncate(descriptor, status.st_size - 20)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(os, "fsync", sync_on_a_full_disk)
        main(command(server, tmp_path, 5))
    assert "the disk is full" in capsys.readouterr().err
    assert table_bytes(tmp_path / "run") == before
    main(command(server, tmp_path, 5))
    assert list(cells(tmp_path / "run").values()) == [2] * 15
    assert len(server.calls) <= 30 + 2


@pytest.mark.parametrize("deleted", [False, True])
def test_a_damaged_journal_line_is_bought_once_more_and_duplicates_nothing(run, tmp_path, capsys, deleted):
    run()
    run(k=5)
    whole, journal = table_bytes(tmp_path / "run"), tmp_path / "run/samples/all.jsonl"
    first, *rest = journal.read_text().splitlines(True)
    journal.write_text("".join(rest if deleted else [first[:40] + "\n", *rest]))
    assert [run(k=5), run(k=5)] == [2, 0]
    assert table_bytes(tmp_path / "run") == whole
    assert str(journal) in capsys.readouterr().err


def test_a_whole_table_outlives_its_journal_while_the_engine_is_down(run, server, tmp_path):
    run()
    whole, journal = table_bytes(tmp_path / "run"), tmp_path / "run/samples/all.jsonl"
    os.truncate(journal, journal.stat().st_size // 2)
    server.respond = lambda body: error(400)
    with pytest.raises(UserError, match="samples are missing"):
        run()
    assert table_bytes(tmp_path / "run") == whole


def test_a_collection_that_runs_out_of_time_keeps_each_workloads_requests(server, tmp_path):
    problems = [
        Problem(f"p{n}", f"Add {n} and 1.", str(n + 1), "train", workload="ab"[n % 2], weight=1 + n % 2 * n)
        for n in range(40)
    ]
    keys = {"model_name_or_path": "m", "base_url": server.url, "output_dir": tmp_path / "run"}
    recipe = Recipe(engine="openai", modes=MODES, k=1, collect_batch_size=10, **keys)
    for limit, count in ((TimeLimit(1, until=0), 10), (TimeLimit(1, until=0), 10), (TimeLimit(2), 40)):
        collected = collect(recipe, problems, lambda: http.HttpEngine(recipe), limit)
        columns = {row.id: row.extra for row in read_outcomes(recipe.output_dir)}
        requests = Counter()
        for problem in collected:
            assert columns[problem.id].get("weight", 1) == problem.weight
            requests[problem.workload] += problem.weight
        assert len(collected) == count
        assert requests == pytest.approx({"a": 20, "b": 420})
