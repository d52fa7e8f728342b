"""Writes report.json, and the self-contained report.html with its charts. No display or pyplot is involved."""

import base64
import io
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sys3.core.storage import replacing, write_json, write_text
from sys3.errors import UserError
from sys3.harness import formatting, tables
from sys3.harness.report import Report, Score, headline, measure
from sys3.harness.scores import best_mix
from sys3.harness.tables import is_budget, shown_scores

INK, GREY = "#1c2330", "#8a93a3"
POLICY_COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#8c6d31", "#7f7f1f", "#17becf")
CHECKPOINT_COLOURS = ("#d1342f", "#1f56b3", "#7b3fb3", "#0b6e6e", "#a04a00", "#5c6b00")
POLICY_LINE: Any = {"linewidth": 1.2, "markersize": 4, "zorder": 3}
CHECKPOINT_LINE: Any = {"linewidth": 2.2, "markersize": 6, "zorder": 5}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sys3",
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "grid.color": "#e8eaee",
    "legend.frameon": False,
    "legend.fontsize": 9.5,
}
MAX_LABEL = 26


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _label(name: str) -> str:
    printable = "".join(character if character.isprintable() else "\ufffd" for character in name)
    return printable if len(printable) <= MAX_LABEL else f"{printable[:10]}…{printable[11 - MAX_LABEL :]}"


def _axes(x_label: str, y_label: str, width: float = 5.0) -> Axes:
    axes = Figure(figsize=(width, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _with_legend(axes: Axes, lines: Mapping[str, Any], columns: int = 2) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(lines) // columns))
    figure.legend(lines.values(), map(_label, lines), loc="outside lower center", ncols=columns)
    return figure


def _colours(report: Report) -> dict[str, str]:
    """Of the policies and checkpoints. The last checkpoint is red, and is drawn on top."""
    kinds = {name: score["kind"] for entry in report["prices"] for name, score in entry["policies"].items()}
    policies = [name for name, kind in kinds.items() if kind in ("policy", "rule", "privileged")]
    checkpoints = [name for name, kind in reversed(kinds.items()) if kind == "checkpoint"]
    colours = dict([*zip(policies, cycle(POLICY_COLOURS)), *zip(checkpoints, cycle(CHECKPOINT_COLOURS))])
    return {name: colours[name] for name in kinds if name in colours}


def _label_ends(axes: Axes, scores: Mapping[float, Score], colour: str) -> None:
    """Writes the lowest price above a policy's line, and the highest below it."""
    for price, offset in {max(scores): (6, -10), min(scores): (-12, 7)}.items():
        place = scores[price]["tokens"], scores[price]["accuracy"]
        axes.annotate(f"{price:g}", place, offset, textcoords="offset points", color=colour, fontsize=8.5)


def _frontier(report: Report, width: float = 5.0, columns: int = 2) -> Figure:
    axes = _axes("mean tokens" + (" (simulated)" if report["simulated"] else ""), measure(report), width)
    accuracy = np.array([mode["accuracy"] for mode in report["modes"].values()])
    tokens = np.array([mode["tokens"] for mode in report["modes"].values()])
    budgets = np.sort(tokens)
    mixes = [best_mix(accuracy, tokens, budget) @ accuracy for budget in budgets]
    lines = {"random mix of fixed modes": axes.plot(budgets, mixes, "--", color=GREY)[0]}
    ideal = ([entry["hindsight"][key] for entry in report["prices"]] for key in ("tokens", "accuracy"))
    (lines["oracle" if report["simulated"] else "hindsight oracle"],) = axes.plot(*ideal, "^:", color=GREY)
    axes.plot(tokens, accuracy, "s", color=INK, markersize=6, zorder=4)
    for name, x, y in zip(report["modes"], tokens, accuracy, strict=True):
        offset, side = ((4, -15), "right") if x == tokens.max() > tokens.min() else ((7, -11), "left")
        axes.annotate(_label(name), (x, y), offset, textcoords="offset points", ha=side, color=INK)
    cut = [score for name, score in headline(report)["policies"].items() if is_budget(name, report)]
    for mode in report["modes"]:
        if points := [(score["tokens"], score["accuracy"]) for score in cut if score["mode_share"][mode]]:
            (lines["fixed budgets"],) = axes.plot(*np.transpose(points), color=INK, linewidth=1)
    for name, colour in _colours(report).items():
        scores = {at["price"]: at["policies"][name] for at in report["prices"] if name in at["policies"]}
        kind = scores[min(scores)]["kind"]
        style = CHECKPOINT_LINE if kind == "checkpoint" else POLICY_LINE
        curve = np.transpose([(score["tokens"], score["accuracy"]) for score in scores.values()])
        (lines[name],) = axes.plot(*curve, "o:" if kind == "privileged" else "o-", color=colour, **style)
        if name == headline(report)["policies"]["random_mix"]["same_cost_as"]:
            # Only the report's featured policy, since labels crowd.
            _label_ends(axes, scores, colour)
    point = report.get("operating_point")
    if point and point["policy"] != (baseline := f"fixed:{point['baseline']}"):
        # Placed by its difference from the baseline, since it may be scored on fewer problems.
        origin = headline(report)["policies"][baseline]
        x = origin["tokens"] * (1 - point["tokens_saved"]["mean"])
        y = origin["accuracy"] + point["accuracy_change"]["mean"]
        (lines["the option above"],) = axes.plot(x, y, "*", color="#f5c400", mec=INK, ms=13, zorder=6)
    axes.margins(x=0.06, y=0.12)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(axes, lines, columns)


def _regret(report: Report) -> Figure:
    axes = _axes("problems seen", "cumulative regret")
    colours, dashes, lines = _colours(report), cycle(["--", ":", "-."]), {}
    entry = headline(report)
    for name, score in shown_scores(entry, report).items():
        if score["kind"] == "mix":
            continue
        curve, colour = score["curve"], colours.get(name, INK if name == entry["best_fixed"] else GREY)
        seen = [0, *curve["problems"]]
        style = "-" if name in colours else next(dashes)
        (lines[name],) = axes.plot(seen, [0, *curve["mean"]], style, color=colour)
        axes.fill_between(
            seen, [0, *curve["low"]], [0, *curve["high"]], color=colour, alpha=0.15, linewidth=0
        )
    # A hopeless fixed mode would flatten every curve that matters.
    contenders = [entry["policies"][name] for name in lines if name in (*colours, entry["best_fixed"])]
    ends = [score["curve"]["mean"][-1] for score in contenders]
    if max(ends) > 0:
        axes.set_ylim(1.2 * min(0, *ends) - 0.05 * max(ends), min(axes.get_ylim()[1], 1.6 * max(ends)))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _with_legend(axes, lines)


def _progress(
    rows: Sequence[Mapping[str, Any]], series: Mapping[str, Sequence[float]], y_label: str
) -> Figure:
    """Stages follow each other on one axis of steps. `series` has a value for each of the rows."""
    axes, starts, end = _axes("training steps", y_label), {}, 0
    for stage in dict.fromkeys(row["stage"] for row in rows):
        axes.axvline(end, color=GREY, linewidth=0.8)
        axes.text(end, 1.02, _label(str(stage)), transform=axes.get_xaxis_transform(), color=INK)
        starts[stage], end = end, end + max(row["step"] for row in rows if row["stage"] == stage)
    steps, lines = np.array([starts[row["stage"]] + row["step"] for row in rows]), {}
    order = steps.argsort(kind="stable")
    for (name, values), colour in zip(series.items(), cycle(("#1f56b3", *POLICY_COLOURS[::2]))):
        (lines[name],) = axes.plot(
            steps[order], np.array(values, float)[order], "o-", color=colour, markersize=4
        )
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _with_legend(axes, lines, 3)


def _as_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def page_charts(report: Report) -> dict[str, str]:
    """Each chart as an SVG data URL."""
    with _styled():
        figures = {"frontier": _frontier(report), "regret": _regret(report)}
        if report["progress"]:
            prices = {row["price"] for row in report["progress"]}
            price = min(prices, key=lambda price: abs(price - report["headline_price"]))
            rows = [row for row in report["progress"] if row["price"] == price]
            utilities, accuracies = ([row[key] for row in rows] for key in ("utility", "accuracy"))
            curves = {"utility": utilities, measure(report): accuracies}
            figures["progress"] = _progress(rows, curves, f"validation, price {price:g}")
            modes = dict.fromkeys(mode for row in rows for mode in row["mode_share"])
            shares = {mode: [row["mode_share"].get(mode, 0) for row in rows] for mode in modes}
            figures["mode_shares"] = _progress(rows, shares, "share of replies")
            figures["mode_shares"].axes[0].set_ylim(-0.03, 1.03)
        return {name: _as_data_url(figure) for name, figure in figures.items()}


def save_frontier(report: Report, path: Path | str) -> None:
    """Save the accuracy/cost frontier as an image; the suffix picks .png, .svg or .pdf."""
    path = Path(path)
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path}: a chart is saved as .png, .svg or .pdf.")
    with _styled(), replacing(path) as scratch:
        _frontier(report, width=7, columns=3).savefig(scratch, format=path.suffix[1:], dpi=150)


def _storable(report: Report) -> Report:
    """Without what a UTF-8 JSON file cannot hold: half a surrogate pair in a text, NaN in a training log."""
    text = json.dumps(report, ensure_ascii=False).encode(errors="replace")
    return json.loads(text, parse_constant=lambda _: None)


def render_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("sys3.harness", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": formatting.percent,
        "shortened": formatting.shortened,
        "fixed": lambda value, digits=3: f"{value:z,.{digits}f}",
        "short": "{:g}".format,
    }
    template, charts = environment.get_template("report.html.jinja"), page_charts(report)
    return template.render(
        report=report, top=headline(report), tables=tables, measure=measure(report), charts=charts
    )


def write_report(report: Report, output_dir: Path | str) -> None:
    """Write report.json and report.html into the folder."""
    report = _storable(report)
    write_json(Path(output_dir) / "report.json", report)
    write_text(Path(output_dir) / "report.html", render_page(report))
