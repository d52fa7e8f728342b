"""The operating point and the recommendation."""

from dataclasses import replace

import numpy as np
import pytest
from harness_worlds import HALF_EASY, two_modes

from sys3.cli import main
from sys3.config.harness import HarnessSettings
from sys3.errors import UserError
from sys3.harness.evaluation import evaluate
from sys3.harness.intervals import paired_change, share_saved
from sys3.harness.page import render_page
from sys3.harness.regression import add_regression, not_checked
from sys3.harness.tables import print_report
from sys3.types import CheckpointOutcomes, Outcome, Probe

PRICE = 0.0003


def run(rows, checkpoints=(), progress=(), gpu_hours=None, **keys):
    defaults = {"prices": [PRICE], "policies": [], "stream_orders": 1, "max_accuracy_drop": 0.02}
    return evaluate(rows, HarnessSettings(**defaults | keys), checkpoints, progress, gpu_hours=gpu_hours)


def choice(report):
    return report["operating_point"]["policy"], report["operating_point"]["price"]


def test_figures_and_words_by_hand(capsys):
    rows = [
        Outcome(f"{split}{n}", mode, True, tokens, split=split, extra={"source": "ab"[n % 2]})
        for split, count in (("train", 1), ("validation", 60), ("test", 400))
        for n in range(count)
        for mode, tokens in (("think", 3000 if n % 10 == 0 else 1000), ("direct", 300))
    ]
    report = run(rows, baseline="fixed:think", usd_per_million_tokens=2)
    point, advice = report["operating_point"], report["recommendation"]
    assert point.keys() == {"baseline", "policy", "price", "holds", "tokens_saved", "accuracy_change"}
    assert (point["baseline"], *choice(report), point["holds"]) == ("think", "fixed:direct", None, True)
    assert advice["opening"] == (
        "Against always using think, always using direct uses 75% fewer tokens (74 to 76) and changes "
        "accuracy by +0.0 points (−0.5 to +0.5), on 400 held-out problems."
    )
    assert (advice["kind"], advice["chosen_on"]) == ("set_budget", 60)
    today = advice["baseline"]
    assert (today["tokens"], today["median_tokens"], today["p95_tokens"]) == (1200, 1000, 3000)
    assert (today["usd_per_thousand"], advice["chosen"]["usd_per_thousand"]) == (2.4, 0.6)
    assert advice["sources"]["b"]["tokens_saved"]["mean"] == pytest.approx(0.7)
    print_report(report)
    printed = capsys.readouterr().out
    assert printed.splitlines()[:2] == [advice["opening"], advice["text"]] and "$2.40" in printed


@pytest.mark.parametrize("sizes", [(1000, 600, 500), (1000, 1000, 0), (1500, 0, 0)])
def test_a_router_is_found_and_priced_whatever_the_splits_and_the_grid(sizes):
    test, train, validation = sizes
    report = run(HALF_EASY.table(test, 4, 0, train, validation), policies=["router"], prices=[0.01])
    point, advice = report["operating_point"], report["recommendation"]
    assert (advice["kind"], advice["problems"], point["baseline"]) == ("ship_router", 1000, "think")
    assert point["holds"] and point["tokens_saved"]["mean"] > 0.4 and point["price"] < 0.0006
    assert [entry["price"] for entry in report["prices"]] == [0.01]


def test_test_outcomes_do_not_move_the_choice():
    rows = HALF_EASY.table(300, 2, 0, 300, 300)
    spoilt = [
        replace(row, correct=False) if (row.split, row.mode) == ("test", "direct") else row for row in rows
    ]
    before, after = (run(table, policies=["router"]) for table in (rows, spoilt))
    assert choice(before) == choice(after) and choice(after)[0] == "router"
    assert not after["operating_point"]["holds"] and after["recommendation"]["kind"] == "change_nothing"


@pytest.mark.parametrize(
    ("world", "problems", "baseline", "kind", "words"),
    [
        (two_modes((0.5, 0.9)), 600, "think", "change_nothing", "loses more than the 2 points"),
        (two_modes((0.5, 0.9)), 600, "direct", "change_nothing", "already about the cheapest"),
        (two_modes((0.1, 0.9)), 60, "think", "collect_more", "20 problems are too few to tell that none"),
        (two_modes((0.8, 0.8)), 60, "think", "collect_more", "too few problems to tell whether it stays"),
    ],
)
def test_too_few_problems_is_not_change_nothing(world, problems, baseline, kind, words):
    report = run(world.table(problems, 2, seed=0), baseline=baseline)
    advice = report["recommendation"]
    assert advice["kind"] == kind and words in advice["text"] and not report["operating_point"]["holds"]
    assert (
        (advice["problems_needed"] or 0) > problems
        if kind == "collect_more"
        else not advice["problems_needed"]
    )


@pytest.mark.parametrize("success", [(0.8, 0.8), (0.5, 0.9), (0.89, 0.9)])
def test_the_count_to_collect_does_not_follow_a_tiny_tables_noise(success):
    for problems in (2, 6, 12, 30, 100):
        report = run(
            two_modes(success).table(problems, 1, problems), baseline="think", max_accuracy_drop=0.01
        )
        assert 100 < report["recommendation"]["problems_needed"] < 1500


def test_the_simplest_of_equals_is_preferred():
    report = run(
        two_modes((0.9, 0.9), (0.6, 0.6)).table(1500, 8, 0, 300, 500), policies=["router"], baseline="think"
    )
    assert choice(report) == ("fixed:direct", None)


def test_a_budget_can_be_the_baseline_or_the_choice():
    probes = [Probe(at, 10, at >= 200) for at in (100, 200, 800)]
    rows = [Outcome(str(n), "think", True, 1000, probes=probes) for n in range(600)]
    advice = run(rows, baseline="think@800", policies=["stop"])["recommendation"]
    assert advice["opening"].startswith(
        "Against a budget of 800 tokens for think, a budget of 200 tokens for think uses 74%"
    )
    assert advice["text"].startswith("Set a fixed budget") and advice["chosen"]["p95_tokens"] == 210


def test_a_verdict_that_pays_says_what_it_loses():
    rows = two_modes((0.75, 0.9), (0.1, 0.9)).table(600, 4, 0, 300)
    report = run(rows, policies=["router"], prices=[0.0005])
    assert report["verdict"]["kind"] == "pays" and "points below that of think" in report["verdict"]["text"]


@pytest.fixture(scope="module")
def trained():
    """A table, and a model that routes at the low price and never thinks at the high one."""
    rng = np.random.default_rng(0)
    problems = HALF_EASY.problems(1500, rng)
    rows = HALF_EASY.sample(problems, 4, rng, "test")
    for split in ("train", "validation"):
        rows += HALF_EASY.sample(HALF_EASY.problems(200, rng, split), 4, rng, split)
    better = replace(HALF_EASY, success=np.array(HALF_EASY.success) + 0.03)
    routes, skips = (
        better.checkpoint("grpo", problems, [p], modes, 1) for p, modes in ((PRICE, (0, 1)), (0.01, (0, 0)))
    )
    return rows, replace(routes, free=routes.free | skips.free, validation_step=5)


def logged(step, price, accuracy, tokens):
    figures = {"accuracy": accuracy, "tokens": tokens, "utility": accuracy - price * tokens, "mode_share": {}}
    return {"stage": "grpo", "step": step, "price": price, **figures}


def test_a_models_price_is_chosen_on_its_validation_figures(trained):
    rows, model = trained
    progress = [logged(5, PRICE, 0.88, 550), logged(5, 0.01, 0.63, 100)]
    costs = {"usd_per_million_tokens": 1, "usd_per_gpu_hour": 3, "gpu_hours": 2}
    report = run(rows, [replace(model, name="grpo:stock", forced={}), model], progress, **costs)
    advice = report["recommendation"]
    assert (*choice(report), advice["kind"], advice["problems"]) == ("grpo", PRICE, "ship_export", 1500)
    saved = advice["baseline"]["tokens"] - advice["chosen"]["tokens"]
    assert (advice["training_usd"], advice["break_even_requests"]) == (6, pytest.approx(6e6 / saved, abs=1))
    assert "this model uses 4" in advice["opening"] and "sys3 serve" in advice["text"]
    assert "has paid for itself after" in render_page(report)
    solver, routing, total = (lever["gain"]["mean"] for lever in report["levers"])
    assert solver == pytest.approx(0.03, abs=0.02) and solver + routing == pytest.approx(total, abs=0.02)

    misled = run(rows, [model], [logged(5, PRICE, 0.88, 550), logged(5, 0.01, 0.88, 100)])
    assert choice(misled) == ("grpo", 0.01) and not misled["operating_point"]["holds"]


@pytest.mark.parametrize(
    ("accuracy", "table_of", "chosen"),
    [(0.87, "base", "router"), (0.99, "base", "grpo"), (0.87, "previous", "grpo")],
)
def test_a_router_is_preferred_only_if_it_is_as_accurate_and_can_be_served(
    trained, accuracy, table_of, chosen
):
    rows, model = trained
    settings = HarnessSettings(prices=[PRICE], policies=["router"], stream_orders=1, max_accuracy_drop=0.05)
    report = evaluate(rows, settings, [model], [logged(5, PRICE, accuracy, 550)], table_of=table_of)
    assert choice(report)[0] == chosen


def test_a_model_that_validation_passed_over_is_still_told_of(trained):
    rows, model = trained
    report = run(rows, [model], [logged(5, PRICE, 0.4, 550)])
    advice = report["recommendation"]
    assert report["operating_point"]["policy"] != "grpo" and not report["operating_point"]["holds"]
    assert advice["passed_over"]["tokens_saved"]["mean"] == pytest.approx(0.45, abs=0.03)
    assert advice["kind"] == "collect_more"
    assert "200 validation problems were too few" in advice["text"] and "it uses 4" in advice["text"]
    assert run(rows, [model], [logged(5, PRICE, 0.88, 550)])["recommendation"]["passed_over"] is None


def model_that_fails_on(ids, prices):
    """A table of 300 test problems on which direct is as good as think, and a model that fails on `ids`."""
    modes = {"think": 1000, "direct": 100}
    rows = [Outcome(str(n), mode, True, tokens) for n in range(300) for mode, tokens in modes.items()]
    replies = [Outcome(str(n), "direct", str(n) not in ids, 300) for n in range(300)]
    return rows, CheckpointOutcomes("grpo", dict.fromkeys(prices, replies), {})


def test_a_model_with_one_price_that_was_passed_over_is_quoted_on_every_test_problem():
    rows, model = model_that_fails_on({str(n) for n in range(18)}, [PRICE])
    advice = run(rows, [model], baseline="think")["recommendation"]
    assert (advice["problems"], advice["passed_over"]["problems"]) == (200, 300)
    assert advice["passed_over"]["accuracy_change"]["mean"] == pytest.approx(-0.06)
    assert (
        "on all 300 of its test problems, it uses 70%" in advice["text"] and "−6.0 points" in advice["text"]
    )


def test_a_model_whose_price_test_problems_chose_is_quoted_on_the_others():
    rows, model = model_that_fails_on(set(), [PRICE, 0.01])
    advice = run(rows, [model], baseline="think")["recommendation"]
    assert "on the 200 test problems that did not choose its price" in advice["text"]


def test_a_summary_of_fewer_problems_than_the_tables_says_why_and_gives_both_figures(capsys):
    report = run(two_modes((0.85, 0.9)).table(300, 1, seed=0), baseline="think")
    scores, whole = report["prices"][0]["policies"], report["recommendation"]["on_all_problems"]
    change = scores["fixed:direct"]["accuracy"] - scores["fixed:think"]["accuracy"]
    assert whole["accuracy_change"]["mean"] == pytest.approx(change)
    print_report(report)
    for text in (capsys.readouterr().out, render_page(report)):
        assert "chosen on 100 test problems" in text and "On all 300, the option uses 90%" in text


def test_the_loss_in_a_verdict_is_paired_on_the_problems_that_the_model_answered():
    rows = [Outcome(str(n), "think", n < 300, 1000) for n in range(600)]
    replies = [Outcome(str(n), "think", n >= 30, 10) for n in range(300)]
    verdict = run(rows, [CheckpointOutcomes("grpo", {PRICE: replies}, {})])["training_verdict"]
    assert "10.0 points below that of think" in verdict["text"]


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("passed", "ship"),
        ("not_checked", "ship"),
        ("unclear", "hold"),
        ("failed", "hold"),
        ("regressed", "hold"),
    ],
)
def test_a_check_for_harm_that_did_not_pass_holds_the_export_back(kind, advice):
    report = {"operating_point": {"price": PRICE}, "recommendation": {"kind": "ship_export", "text": "Ship."}}
    add_regression(report, not_checked("") | {"kind": kind})
    text = report["recommendation"]["text"]
    assert report["recommendation"]["kind"] == f"{advice}_export"
    assert text.startswith("Do not ship") == (advice == "hold")
    assert ("not checked" in text) == (kind == "not_checked")


def test_with_no_validation_figures_a_third_of_the_test_problems_choose(trained):
    rows, model = trained
    report = run(rows, [model])
    advice = report["recommendation"]
    assert (*choice(report), advice["chosen_on"], advice["problems"]) == ("grpo", PRICE, 500, 1000)


def test_validation_figures_are_those_of_the_step_that_was_kept(trained):
    rows, model = trained
    kept = [logged(5, PRICE, 0.88, 550), logged(5, 0.01, 0.63, 100)]
    higher_utility = [logged(10, PRICE, 0.88, 550), logged(10, 0.01, 0.99, 100)]
    assert choice(run(rows, [model], kept + higher_utility)) == ("grpo", PRICE)
    assert run(rows, [replace(model, validation_step=None)], kept)["recommendation"]["chosen_on"] == 500


def test_an_adapter_is_considered_at_its_own_price_alone(trained):
    rows, model = trained
    as_served = [replace(row, mode="as_served") for row in rows if row.mode == "think"]
    progress = [logged(5, PRICE, 0.88, 550), logged(5, 0.01, 0.99, 100)]
    report = run(rows + as_served, [replace(model, adapter_price=PRICE)], progress, baseline="as_served")
    assert choice(report) == ("grpo", PRICE) and report["recommendation"]["text"].startswith(
        "Ship the adapter"
    )
    assert list(report["prices"][0]["policies"]["grpo"]["routing"]["modes"]) == ["direct", "think"]
    assert "--enable-lora" in render_page(report)


def test_a_baseline_that_is_not_in_the_table_is_refused():
    with pytest.raises(UserError, match=r"the baseline 'thinks' is not in the table.*mean 'think'"):
        run(HALF_EASY.table(5, 1, seed=0), baseline="thinks")


def test_a_run_refuses_a_wrong_baseline_before_any_work(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--baseline", "cott", "--output_dir", str(tmp_path / "run")])
    assert "Did you mean 'cot'" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_both_intervals_cover_the_truth_with_skewed_lengths():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        lengths, routed = rng.lognormal(0, 1, 400), rng.random(400) < 0.5
        saved = share_saved(np.where(routed, 0.1, 1) * lengths, lengths)
        change = paired_change(routed * (rng.binomial(4, 0.86, 400) - rng.binomial(4, 0.9, 400)) / 4)
        covered.append([saved["low"] <= 0.45 <= saved["high"], change["low"] <= -0.02 <= change["high"]])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.025)


@pytest.mark.parametrize("differences", [[-0.7], [1.0], [-1.0, -1.0]])
def test_a_change_in_accuracy_is_never_given_as_more_than_a_hundred_points(differences):
    change = paired_change(np.array(differences))
    assert -1 <= change["low"] <= change["mean"] <= change["high"] <= 1
