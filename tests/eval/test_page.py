import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness_worlds import PRICE, ROUTABLE
from playwright.sync_api import sync_playwright

from sys3.config.data import TaskSettings
from sys3.config.harness import HarnessSettings
from sys3.errors import UserError
from sys3.grading.scorer import load_scorer
from sys3.harness.evaluation import evaluate
from sys3.harness.page import save_frontier, write_report
from sys3.harness.regression import Pair, add_regression, harm_verdict
from sys3.harness.tables import print_report, regression_text
from sys3.types import Problem, Segment, Trajectory

QUESTION = "=1+1 </pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> " + "w" * 300
MARKUP_MODE = "_$\\x$ <b>[/red]多\x1b[2J"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def report():
    world, rng = replace(ROUTABLE, modes=("direct", MARKUP_MODE, "plan_verify")), np.random.default_rng(0)
    problems = [(f"<i>{id_}", QUESTION + text, kind) for id_, text, kind in world.problems(300, rng)]
    rows = world.sample(problems, 2, rng)
    rows = [
        replace(row, answer="\ud83d", finish_reason="length" if row.tokens > 220 else "stop") for row in rows
    ]
    choices = {"early": (2, 2, 2), "sft": (0, 2, 2), "grpo": (0, 1, 2)}
    checkpoints = [
        world.checkpoint(name, problems, [PRICE], modes, seed=1) for name, modes in choices.items()
    ]
    figures = {"price": PRICE, "accuracy": 0.8, "tokens": 90, "mode_share": {MARKUP_MODE: 1.0}}
    progress = [
        {"stage": stage, "step": step, "utility": value, **figures}
        for stage, step, value in (("sft", 10, 0.6), ("grpo", 0, float("nan")), ("grpo", 10, 0.7))
    ]
    settings = HarnessSettings(prices=[PRICE, 0.004], policies=["thompson"], usd_per_million_tokens=1)
    report = evaluate(rows, settings, checkpoints, progress) | {"model": "Qwen/Qwen3-4B", "data": "mine.csv"}
    base, trained = (Trajectory((Segment(text, 9),)) for text in ("Paris", QUESTION + "\x1b[2J"))
    pairs = [Pair(Problem(str(n), QUESTION, "Paris"), base, trained) for n in range(30)]
    regression = harm_verdict(pairs, load_scorer(TaskSettings()), 0.01, bundled=False)
    add_regression(report, regression | {"model": "grpo", "price": PRICE})
    return report


@pytest.fixture(scope="module")
def folder(report, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_report(report, folder)
    return folder


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (360, 740)])
def test_the_page_in_a_browser(browser, folder, report, width, height):
    # Without the page's own policy against scripts, only escaping stands between the text and the page.
    page = browser.new_page(viewport={"width": width, "height": height}, bypass_csp=True)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((folder / "report.html").as_uri())

    assert [url for url in fetched if not url.startswith("data:")] == [page.url]
    assert page.locator(".verdict").first.inner_text() == report["training_verdict"]["text"]
    assert page.locator(".opening").inner_text() == report["recommendation"]["opening"]
    assert page.locator(".advice").inner_text() == report["recommendation"]["text"]
    assert page.locator(".regression.regressed").inner_text() == regression_text(report)
    bottom = 0
    for part in ("h1", ".opening", ".advice", ".regression", "#summary table"):
        box = page.locator(part).bounding_box()
        assert box["y"] >= bottom and box["x"] + box["width"] <= width, f"{part} overlaps or needs scrolling"
        bottom = box["y"] + box["height"]
    assert bottom <= height
    assert page.locator("#regression pre").nth(1).inner_text().startswith(QUESTION)
    sections = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
    assert sections == [
        "summary",
        "changes",
        "frontier",
        "levers",
        "regression",
        "verdict",
        "scores",
        "regret",
        "checkpoints",
        "progress",
        "choices",
        "modes",
        "endings",
        "mistakes",
    ]
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.locator("pre.question").first.inner_text().startswith(QUESTION)
    assert page.evaluate("window.ran") is None and page.locator("script, i").count() == 0

    other_price = page.locator("#scores details")
    assert not other_price.locator("table").is_visible()
    other_price.locator("summary").click()
    assert other_price.locator("table").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_report_json_has_the_published_shape_and_renders_again(folder, tmp_path):
    saved = json.loads((folder / "report.json").read_text())
    assert (saved["format"], saved["problems"], saved["headline_price"]) == (1, 300, PRICE)
    entry = saved["prices"][0]
    assert entry["oracle"].keys() == {"low", "high"} and entry["best_fixed"] in entry["policies"]
    assert {"fixed:direct", "random_mix", "thompson", "sft", "grpo"} <= entry["policies"].keys()
    for score in entry["policies"].values():
        assert {"accuracy", "tokens", "utility", "regret", "mode_share"} <= score.keys()
        assert {"mean", "low", "high"} <= score["gain"].keys()
    assert entry["policies"]["grpo"]["routing"]["gain"]["low"] > 0
    assert saved["modes"]["plan_verify"]["cut_off"] == pytest.approx(0.25, abs=0.06)
    write_report(saved, tmp_path)
    assert (tmp_path / "report.html").read_bytes() == (folder / "report.html").read_bytes()


def test_a_report_of_format_1_still_renders(tmp_path, capsys):
    with tarfile.open(Path(__file__).parents[1] / "compat/format_1.tar.xz") as archive:
        old = json.load(archive.extractfile("run/report.json"))
    write_report(old, tmp_path)
    print_report(old)
    opening = old["training_verdict"]["text"].partition(":")[0]
    assert opening in (tmp_path / "report.html").read_text() and opening in capsys.readouterr().out


def test_the_terminal_shows_markup_as_text_and_ends_on_the_advice(report, capsys):
    print_report(report)
    printed = capsys.readouterr().out
    assert "fixed:_$\\x$ <b>[/red]多" in printed and "\x1b" not in printed
    assert printed.splitlines()[-1] == report["recommendation"]["text"]


def test_the_frontier_as_an_image(report, tmp_path):
    save_frontier(report, tmp_path / "frontier.png")
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="saved as"):
        save_frontier(report, tmp_path / "frontier.doc")
