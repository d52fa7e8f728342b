"""Builds the report's tables and sentences once, for both report.html and the terminal, and prints the latter."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sys3.harness.formatting import (
    Row,
    bracket_text,
    change_text,
    effect_text,
    gain_text,
    gain_word,
    percent,
    print_table,
    saving_text,
    say,
    shares_text,
    shortened,
)
from sys3.harness.intervals import loses_too_much
from sys3.harness.regression import HARMS
from sys3.harness.report import (
    Gain,
    ModeSummary,
    PriceReport,
    Regression,
    Report,
    Score,
    SourceScore,
    Usage,
    Workload,
    advises_untrained_option,
    headline,
    measure,
    table_of,
)


class TextTable(NamedTuple):
    """A table whose cells are already text. A table with no rows is not shown."""

    title: str
    rows: Sequence[Row]
    hint: str = ""
    """A caption that says how to read the table."""


class Good(str):
    """A cell that the page shows in green."""

    css_class = "up"


class Bad(str):
    """A cell that the page shows in red."""

    css_class = "down"


def _gain_cell(gain: Gain) -> str:
    return (Good if gain["low"] > 0 else Bad if gain["high"] < 0 else str)(gain_text(gain))


def _gap_cell(closed: float | None) -> str:
    """Where the gap is tiny, a loss is thousands of percent of it, which says nothing."""
    return "< −100%" if closed is not None and closed < -1 else percent(closed)


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.2g}" if amount >= 1e-4 else "under $0.0001"


def subject_text(report: Report) -> str:
    return " on ".join(name for name in (report.get("model"), report.get("data")) if name)


def scope_text(report: Report) -> str:
    if report["simulated"]:
        return f"{report['problems']:,} simulated tasks; regret is summed over the stream"
    if report["method"] == "held_out":
        return f"{report['problems']:,} held-out problems"
    return f"{report['problems']:,} problems, cross-validated"


def regression_text(report: Report) -> str:
    aside = " The advice does not use that model." if advises_untrained_option(report) else ""
    return report["regression"]["text"] + aside


def verdict_heading(report: Report) -> str:
    """The verdicts answer a narrower question than the advice, and must not read as a second conclusion."""
    heading = f"Background: does choosing a mode for each problem pay at price {report['headline_price']:g}?"
    contrast = " The advice asks something else: what saves the most against your baseline, at any price."
    return heading + contrast if "recommendation" in report else heading


def _choice_text(report: Report) -> str:
    """Which problems made the choice. If test problems did, this says why the summary and the tables differ."""
    advice, point = report["recommendation"], report["operating_point"]
    if not (whole := advice.get("on_all_problems")):
        return f"The option was chosen on {advice['chosen_on']:,} other problems."
    text = (
        f"The option was chosen on {advice['chosen_on']:,} test problems, so this summary is of "
        f"{advice['problems']:,} others. The tables of scores and levers use both groups."
    )
    if point["policy"] == f"fixed:{point['baseline']}":
        return text
    effect = effect_text(whole, measure(report))
    return f"{text} On all {whole['problems']:,}, the option {effect}, but the choice may bias that in its favour."


def remarks(report: Report) -> Iterator[str]:
    """How the option was chosen, what training cost, and how each source fares."""
    advice = report["recommendation"]
    yield _choice_text(report)
    if "default_price" in report:
        yield f"The export now uses the price {report['default_price']:g} where a request names none."
    if advice["training_usd"] is not None:
        text = f"Training cost {_dollars(advice['training_usd'])}"
        if (requests := advice["break_even_requests"]) is not None:
            text += f", and has paid for itself after about {float(f'{requests:.2g}'):,.0f} requests"
        yield f"{text}."
    for source, part in report.get("previous", {}).get("sources", {}).items():
        gain = f", utility {gain_text(part['gain'])}" if part["gain"] else ""
        yield (
            f"Against the previous model, on {source}: {gain_word(part['gain'])}{gain}; "
            f"{saving_text(part['tokens_saved'])}, score {change_text(part['accuracy_change'])}."
        )
    for source, part in advice["sources"].items():
        change = f"{report['sources'][source]['measure']} {change_text(part['accuracy_change'])}"
        yield f"On {source}: {saving_text(part['tokens_saved'])}, {change}."


def usage_table(report: Report) -> TextTable:
    def figures(usage: Usage) -> Row:
        cost = usage["usd_per_thousand"]
        return {
            measure(report).capitalize(): percent(usage["accuracy"], 1),
            "Tokens a reply, mean": f"{usage['tokens']:,.{0 if usage['tokens'] >= 100 else 1}f}",
            "Latency in tokens, median": f"{usage['median_tokens']:,.0f}",
            "Latency, 95th percentile": f"{usage['p95_tokens']:,.0f}",
        } | ({} if cost is None else {"1,000 requests cost": _dollars(cost)})

    point, advice = report["operating_point"], report["recommendation"]
    before, after = figures(advice["baseline"]), figures(advice["chosen"])
    rows = [{"": title, f"baseline: {point['baseline']}": cell} for title, cell in before.items()]
    if (name := point["policy"].removeprefix("fixed:")) != point["baseline"]:
        rows = [row | {f"with {name}": after[row[""]]} for row in rows]
    return TextTable(subject_text(report), rows)


def _workload_row(workload: Workload, report: Report) -> Row:
    point = workload["operating_point"]
    if point is None:
        result = "no held-out problem" if workload.get("judged") else "not judged"
    elif loses_too_much(point, report["settings"]["max_accuracy_drop"]):
        result = Bad("broken")
    elif point["holds"]:
        result = Good("holds")
    else:
        result = "unchanged" if point["policy"] == f"fixed:{point['baseline']}" else "not shown"
    return {
        "workload": shortened(workload["name"]),
        "result": result,
        "with": point["policy"].removeprefix("fixed:") if point else "–",
        "saving": saving_text(point["tokens_saved"]) if point else "–",
        f"change in {measure(report)}": change_text(point["accuracy_change"]) if point else "–",
        "requests": f"{workload['requests']:,.0f}",
        "task": workload["task"],
    }


def workload_table(report: Report) -> TextTable:
    """A single workload gets no table, since the opening has said the same."""
    rows = [_workload_row(workload, report) for workload in report.get("workloads", [])]
    hint = (
        "Requests are counted over all splits. A workload would be called broken if it were shown to lose more than "
        "you can spare. A result of “not shown” means that the workload by itself has too few problems to tell. "
        "With over four workloads, the intervals are wider than 95%."
    )
    return TextTable("Each workload", rows if len(rows) > 1 else [], hint)


def harm_table(regression: Regression) -> TextTable:
    rows = [
        {
            "share of": HARMS[name].capitalize(),
            f"{regression.get('against', 'base')} model": percent(harm["base"]),
            regression.get("model", "trained"): percent(harm["trained"]),
            "change": change_text(harm["change"]),
            "prompts": f"{harm['prompts']:,}",
        }
        for name, harm in regression["harms"].items()
    ]
    hint = (
        "A broken reply is empty, loops, or is cut off where the earlier one was not. An unrelated one repeats "
        "the prompt, is canned, or shares under a fifth of its words with the prompt and the earlier reply."
    )
    return TextTable(f"Outside the task, at price {regression.get('price', 0):g}", rows, hint)


def lever_table(report: Report) -> TextTable:
    rows = [
        {"lever": f"{each['lever']} ({each['policy']})", "worth": change_text(each["gain"])}
        for each in report.get("levers", [])
    ]
    hint = (
        f"In points of {measure(report)} after paying for tokens at price {report['headline_price']:g}, over the "
        "best fixed choice unless the row names another. The rows overlap, so do not add them all up."
    )
    return TextTable("What each lever was worth", rows, hint)


def is_budget(name: str, report: Report) -> bool:
    return name.startswith("fixed:") and name.removeprefix("fixed:") not in report["modes"]


def shown_scores(entry: PriceReport, report: Report) -> dict[str, Score]:
    """The scores to show at one price. Of a mode's many budgets, these are the best and any named in `policies`."""
    scores = entry["policies"]
    budgets = [name for name in scores if is_budget(name, report)]
    budgets.sort(key=lambda name: -scores[name]["utility"])
    best = {name.rpartition("@")[0]: name for name in reversed(budgets)}.values()
    hidden = set(budgets) - {*best, *report["settings"]["policies"]}
    return {name: score for name, score in scores.items() if name not in hidden}


def _score_row(name: str, score: SourceScore, measured: str) -> dict[str, str]:
    return {
        "policy": name,
        measured: percent(score["accuracy"], 1),
        "tokens": f"{score['tokens']:,.1f}",
        "utility": f"{score['utility']:z.3f}",
        "gain [95% interval]": _gain_cell(score["gain"]),
    }


def _modes_cell(shares: Mapping[str, float], report: Report) -> str:
    """The table's modes in their order, then by name any other that was used, as in "40/0, no_think 60"."""
    in_table = "/".join(f"{100 * shares[mode]:.0f}" for mode in report["modes"])
    others = [f"{mode} {100 * share:.0f}" for mode, share in shares.items() if mode not in report["modes"]]
    return ", ".join([in_table, *others])


def score_table(entry: PriceReport, report: Report) -> TextTable:
    rows = []
    for name, score in shown_scores(entry, report).items():
        label = f"{name} (privileged)" if score["kind"] == "privileged" else name
        is_reference = score["kind"] in ("fixed", "mix")
        further = {
            "regret": f"{score['regret']:z.{1 if report['simulated'] else 3}f}",
            "gap closed": "" if is_reference else _gap_cell(score["gap_closed"]),
            "over mix": "" if is_reference else percent(score["accuracy_over_mix"], 1),
            "modes %": _modes_cell(score["mode_share"], report),
        }
        rows.append(_score_row(label, score, measure(report)) | further)
    label = " (headline)" if entry["price"] == report["headline_price"] else ""
    title = f"Price {entry['price']:g}{label}: best is {entry['best_fixed']}, oracle {bracket_text(entry['oracle'])}"
    hint = f"Best mode per problem: {shares_text(entry['best_mode_share'])}."
    for each in entry["differences"]:
        hint += f" Utility of {each['policy']} against {each['against']}: {gain_text(each['gain'])}."
    return TextTable(title, rows, hint)


def source_tables(report: Report) -> Iterator[TextTable]:
    policies = shown_scores(headline(report), report)
    for source, summary in report.get("sources", {}).items():
        parts = {name: score.get("sources", {}).get(source) for name, score in policies.items()}
        rows = [_score_row(name, part, summary["measure"]) for name, part in parts.items() if part]
        yield TextTable(f"{source}: {summary['problems']:,} problems", rows)


def checkpoint_table(report: Report) -> TextTable:
    rows = [
        {
            "checkpoint": name,
            "end-to-end gain": _gain_cell(score["gain"]),
            "gap closed": _gap_cell(score["gap_closed"]),
            "routing gain": _gain_cell(routing["gain"]),
            "own gap closed": _gap_cell(routing["gap_closed"]),
            "own best mode": routing["best_fixed"],
        }
        for name, score in headline(report)["policies"].items()
        if (routing := score.get("routing"))
    ]
    hint = (
        f"End to end compares a checkpoint's replies with the {table_of(report)} model's best fixed mode. Routing "
        "compares its choices with its own best forced mode."
    )
    return TextTable(f"Checkpoints at price {report['headline_price']:g}", rows, hint)


def choice_tables(report: Report) -> Iterator[TextTable]:
    """For each policy, the shares of problems by the mode that it chose (rows) and the best mode (columns)."""
    for name, score in reversed(headline(report)["policies"].items()):
        if matrix := score.get("chosen_against_best"):
            rows = [{"": mode} | {best: percent(row[best]) for best in row} for mode, row in matrix.items()]
            yield TextTable(name, rows)


def mode_table(report: Report) -> TextTable:
    def cell(mode: ModeSummary | None) -> str:
        if mode is None:
            return "–"
        charge = f" ({mode['prompt_charge']:,.1f} for its prompt)" if mode.get("prompt_charge") else ""
        return f"{percent(mode['accuracy'], 1)} / {mode['tokens']:,.1f}{charge}"

    base, whose = report["modes"], table_of(report)
    models, scores = [(str(whose), base)], headline(report)["policies"]
    models += [(name, score["routing"]["modes"]) for name, score in scores.items() if "routing" in score]
    rows = [{"": name} | {mode: cell(own.get(mode)) for mode in base} for name, own in models]
    counts = (f"{name} {round(mode['solved'], 1):,} of {mode['samples']:,}" for name, mode in base.items())
    what = {"accuracy": "solved", "agreement": "in agreement", "score": "solved or in agreement"}
    hint = f"The {whose} model's samples {what[measure(report)]}: {', '.join(counts)}."
    return TextTable(
        f"Each mode forced: {measure(report)} / tokens", rows, "" if report["simulated"] else hint
    )


def ending_table(report: Report) -> TextTable:
    groups = [(str(table_of(report)), mode, each.get("endings")) for mode, each in report["modes"].items()]
    for name, score in headline(report)["policies"].items():
        groups += [(f"{name}, own choice", mode, ended) for mode, ended in score.get("endings", {}).items()]
        forced = score["routing"]["modes"] if "routing" in score else {}
        groups += [(f"{name}, mode given", mode, each.get("endings")) for mode, each in forced.items()]
    rows = [
        {
            "model": whose,
            "mode": mode,
            "finished": percent(ended["finished"], 1),
            "forced": percent(ended["forced"], 1),
            "cut off": percent(ended["cap"], 1),
        }
        for whose, mode, ended in groups
        if ended
    ]
    hint = "A forced reply reached its budget and was made to answer. One that was cut off counts as wrong."
    return TextTable("How replies ended", rows, hint)


def _print_titled(table: TextTable) -> None:
    if table.rows:
        say()
        if table.title:
            say(table.title)
        print_table(table.rows)
        if table.hint:
            say(table.hint)


def print_regression(regression: Regression) -> None:
    say(regression["text"])
    _print_titled(harm_table(regression))
    for example in regression["examples"]:
        say()
        say(f" asked: {example['question']!r}")
        say(f"before: {example['base']!r}")
        say(f" after: {example['trained']!r}")


def _print_summary(report: Report) -> None:
    say(report["recommendation"]["opening"])
    say(report["recommendation"]["text"])
    if "regression" in report:
        say(regression_text(report))
    _print_titled(usage_table(report))
    for remark in remarks(report):
        say(remark)
    _print_titled(workload_table(report))
    if "regression" in report:
        _print_titled(harm_table(report["regression"]))
    _print_titled(lever_table(report))
    say()


def print_report(report: Report) -> None:
    if "recommendation" in report:
        _print_summary(report)
    say(f"Scored on {scope_text(report)}. Modes: {' / '.join(report['modes'])}.")
    for entry in report["prices"]:
        _print_titled(score_table(entry, report))
    for table in source_tables(report):
        _print_titled(table._replace(title=f"Source {table.title}, at price {report['headline_price']:g}"))
    for table in (ending_table(report), checkpoint_table(report), mode_table(report)):
        _print_titled(table)
    say()
    for note in report["notes"]:
        say(f"Note: {note}")
    say()
    say(verdict_heading(report))
    for verdict in filter(None, (report["verdict"], report["training_verdict"])):
        say(verdict["text"])
    if "recommendation" in report:
        # The top of a long report has scrolled away by now.
        say()
        say(report["recommendation"]["text"])
