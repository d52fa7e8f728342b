"""Scores the chosen option against the baseline, and says what to do, for a reader who does not think in prices."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from sys3.grading.base import has_real_score
from sys3.harness import intervals
from sys3.harness.choosing import Choice
from sys3.harness.formatting import effect_text, shares_text, shortened
from sys3.harness.intervals import MIN_SAVING, TAIL, Z, holds, loses_too_much, problems_needed
from sys3.harness.report import (
    STOCK,
    Advice,
    CountedComparison,
    Interval,
    OperatingPoint,
    Recommendation,
    Usage,
    Workload,
)
from sys3.harness.results import Result, Setup
from sys3.harness.scores import measure_of
from sys3.harness.splits import request_counts
from sys3.policies.registry import MAX_WORKLOADS
from sys3.policies.table import PerWorkload, rows_by

MIN_PROBLEMS_TO_GIVE_UP = 100
"""If the choice was made on fewer problems, its failure does not show that every option would fail."""
MIN_PROBLEMS_TO_ESTIMATE = 30
SMALLEST_SLACK, LARGEST_SLACK = 0.005, 0.05
"""Bounds on the distance from the allowed drop that further problems are meant to resolve."""
USUAL_SPREAD = 0.4
"""The standard deviation of a problem's change, where two options disagree on one problem in six."""
OTHER_WORKLOADS = "(smaller workloads)"
NAMED_WORKLOADS = 5
"""A sentence names at most so many workloads."""
_SUBJECTS = {
    "router": "a router",
    "router:hidden": "a router on the model's hidden state",
    PerWorkload.name: "a setting for each workload",
    "stop": "a stop rule",
    "vote": "a vote among samples",
}


def _usage(result: Result, rows: np.ndarray, usd_per_million: float | None) -> Usage:
    """The means at `rows`, and quantiles of reply length in which a sample weighs as often as it would be served."""
    replies = result.replies or result.table
    problem_of = replies.cells // len(replies.modes)
    if result.replies:
        weights = (replies.traffic.weights / replies.counts.sum(axis=1))[problem_of]
    else:
        weights = (result.shares / replies.counts).take(replies.cells) * replies.traffic.weights[problem_of]
    kept = np.isin(problem_of, rows) & (weights > 0)
    lengths, tokens = replies.samples["tokens"][kept], result.mean(result.tokens, rows)
    median, p95 = np.quantile(lengths, [0.5, 0.95], weights=weights[kept], method="inverted_cdf")
    return Usage(
        accuracy=result.mean(result.success, rows),
        tokens=tokens,
        median_tokens=float(median),
        p95_tokens=float(p95),
        usd_per_thousand=None if usd_per_million is None else tokens * usd_per_million / 1000,
        mode_share=result.mode_share(rows),
    )


def _compared(result: Result, baseline: str, ids: set[str]) -> CountedComparison:
    rows = result.table.rows_of(ids)
    return CountedComparison(problems=len(rows), **result.against(baseline, rows))


def _listed(workloads: list[Workload]) -> str:
    names = ", ".join(f"“{shortened(each['name'])}”" for each in workloads[:NAMED_WORKLOADS])
    more = len(workloads) - NAMED_WORKLOADS
    return f"{names} and {more:,} more" if more > 0 else names


class Decision:
    """Tests the chosen option on the held-out problems. If nothing was chosen, `chosen` is the baseline's result."""

    rows: np.ndarray
    """The test problems that had no part in the choice, as rows of `chosen.table`."""
    broken: list[Workload]
    """The workloads on which the option is shown to lose too much."""
    fails: bool
    """The option is shown to save too little or to lose too much. It may neither fail nor hold."""
    on_all_problems: CountedComparison | None
    """The option against the baseline, with the test problems that made the choice. None if there are none."""
    passed_over: CountedComparison | None
    """The trained model against the baseline, if another option was chosen."""
    chose_badly: bool
    """The trained model that was passed over holds, and the chosen option does not."""

    def __init__(self, setup: Setup, choice: Choice, chosen: Result) -> None:
        self.setup, self.choice, self.chosen = setup, choice, chosen
        self.measure, self.drop = measure_of(setup.splits.test), setup.settings.max_accuracy_drop
        self.rows = chosen.table.rows_of(choice.scored_ids)
        self.workloads = list(self._workloads())
        points = [(each, point) for each in self.workloads if (point := each["operating_point"])]
        self.broken = [each for each, point in points if len(points) > 1 and loses_too_much(point, self.drop)]
        self.point = self._point(chosen.name, self.rows)
        self.point["holds"] &= not self.broken
        self.saves_too_little = self.point["tokens_saved"]["high"] < MIN_SAVING
        self.fails = self.saves_too_little or loses_too_much(self.point, self.drop)
        is_partial = len(self.rows) < len(chosen.table)
        self.on_all_problems = _compared(chosen, choice.baseline, chosen.table.ids) if is_partial else None
        if self.on_all_problems and chosen.kind == "checkpoint":
            # Its scoring may have ended early, on a loss that takes all of its problems to show.
            self.fails |= loses_too_much(self.on_all_problems, self.drop)
        self.passed_over = None
        if (model := choice.model) and chosen.kind != "checkpoint":
            self.passed_over = _compared(model, choice.baseline, choice.model_ids)
        model_holds = self.passed_over is not None and holds(self.passed_over, self.drop)
        self.chose_badly = model_holds and (self.fails or not self.point["holds"])

    def _point(self, policy: str, rows: np.ndarray, tail: float = TAIL) -> OperatingPoint:
        baseline, compared = self.choice.baseline, self.chosen.against(self.choice.baseline, rows, tail)
        # The baseline against itself has no uncertainty.
        if policy == f"fixed:{baseline}" and not compared["accuracy_change"]["mean"]:
            compared["accuracy_change"] = Interval(mean=0.0, low=0.0, high=0.0)
        price = None if policy.startswith("fixed:") else self.chosen.price
        return OperatingPoint(
            baseline=baseline, policy=policy, price=price, holds=holds(compared, self.drop), **compared
        )

    def _workload_point(self, rows: np.ndarray, tail: float) -> OperatingPoint:
        if self.chosen.name != PerWorkload.name:
            return self._point(self.chosen.name, rows, tail)
        # Cross-validation's folds may have differed. The commonest setting stands for them.
        setting = self.chosen.table.modes[self.chosen.shares[rows].sum(axis=0).argmax()]
        return self._point(f"fixed:{setting}", rows, tail)

    def _workloads(self) -> Iterator[Workload]:
        """The option on each workload, the largest first. Workloads past MAX_WORKLOADS are merged into one."""
        tasks = self.setup.splits.all_tasks or self.setup.splits.test.tasks
        counts, members = request_counts(tasks, []), rows_by(task.workload for task in tasks)
        largest = sorted(members, key=lambda name: -counts[members[name]].sum())
        shown = {name: name for name in largest} | dict.fromkeys(largest[MAX_WORKLOADS:], OTHER_WORKLOADS)
        members = rows_by(shown[task.workload] for task in tasks)
        scored = rows_by(shown[self.chosen.table.tasks[row].workload] for row in self.rows)
        tail = intervals.workload_tail(len(scored))
        for name in dict.fromkeys(shown.values()):
            columns, rows = [tasks[row].columns for row in members[name]], self.rows[scored.get(name, [])]
            yield Workload(
                name=name,
                requests=round(float(counts[members[name]].sum())),
                task=statistics.mode(str(each.get("task") or "answer") for each in columns),
                operating_point=self._workload_point(rows, tail) if len(rows) else None,
                problems=len(rows),
                judged=any(map(has_real_score, columns)),
            )

    @property
    def _limit(self) -> str:
        points = f"{100 * self.drop:g}"
        return f"the {points} point{'' if points == '1' else 's'} of {self.measure} that you can spare"

    def _setting_text(self, mode: str) -> str:
        budget = self.chosen.table.budgets.get(mode)
        return f"a budget of {budget.at:,} tokens for {budget.mode}" if budget else f"always using {mode}"

    @property
    def _subject(self) -> str:
        name, kind = self.chosen.name, self.chosen.kind
        if kind == "fixed":
            return self._setting_text(name.removeprefix("fixed:"))
        return "this model" if kind == "checkpoint" else _SUBJECTS.get(name, f"the policy {name}")

    def _opening(self) -> str:
        against = f"Against {self._setting_text(self.choice.baseline)}"
        if not all(each["judged"] for each in self.workloads):
            against += ", and on the workloads that could be judged"
        if self.choice.option is None:
            return f"{against}, nothing that was tried saves {MIN_SAVING:.0%} of the tokens."
        effect = effect_text(self.point, self.measure)
        return f"{against}, {self._subject} {effect}, on {len(self.rows):,} held-out problems."

    def _how_to_ship(self) -> tuple[Advice, str]:
        chosen, model = self.chosen, self.setup.model
        if chosen.name == PerWorkload.name:
            how = "Change the setting of each workload: the table of workloads names them."
            return "set_budget", f"{how} It needs no training."
        if chosen.kind == "fixed":
            is_budget = chosen.name.removeprefix("fixed:") in chosen.table.budgets
            verb = "Set a fixed budget" if is_budget else "Change the mode"
            return "set_budget", f"{verb}: switch to {self._subject}. It needs no training."
        if chosen.kind != "checkpoint":
            used = shares_text({name: share for name, share in chosen.mode_share(self.rows).items() if share})
            how = f"put it in front of the model as it is, at price {chosen.price:g} (it uses {used})."
            return "ship_rule" if chosen.kind == "rule" else "ship_router", f"Ship {self._subject}: {how}"
        if model and model.adapter_price is not None:
            how = "add it to your vLLM server with --enable-lora --lora-modules NAME=RUN/adapter."
            return "ship_export", f"Ship the adapter: {how} Clients change only the model's name."
        needs_gateway = any(each.name == chosen.name + STOCK for each in self.setup.checkpoints)
        server = "sys3 serve, which makes it answer at its budget," if needs_gateway else "stock vLLM"
        ask = f"send the price {chosen.price:g} with each request"
        return "ship_export", f"Ship the trained model: serve it ({chosen.name}) with {server} and {ask}."

    def _what_is_claimed(self) -> str:
        text, splits = f"With 95% confidence it stays within {self._limit}.", self.setup.splits
        if splits.known_templates_only or (self.chosen.kind == "checkpoint" and splits.seen_in_training):
            text += " That covers the templates in your data, not new ones."
        if unscored := [each for each in self.workloads if each["operating_point"] is None]:
            text += f" Leave {_listed(unscored)} on the baseline: not judged."
        return text

    def _firm_advice(self) -> tuple[Advice, str] | None:
        """The kind of advice and its text, or None if there are too few problems to tell."""
        choice, loss = self.choice, f"loses more than {self._limit}"
        if choice.option is None:
            return "change_nothing", "Change nothing: what you run is already about the cheapest choice."
        if self.chose_badly:
            return None
        if self.point["holds"]:
            kind, how = self._how_to_ship()
            return kind, f"{how} {self._what_is_claimed()}"
        if self.broken and not self.fails:
            loss += f" on {_listed(self.broken)}"
            if self.chosen.kind == "checkpoint":
                return "hold_export", f"Do not ship the trained model yet: it {loss}."
            return "change_nothing", f"Change nothing: the most promising option {loss}."
        if (self.fails or choice.all_ruled_out) and choice.problems >= MIN_PROBLEMS_TO_GIVE_UP:
            why = "saves too little to be worth a change" if self.saves_too_little else loss
            return "change_nothing", f"Change nothing: that was the most promising option, and it {why}."
        return None

    def _what_to_collect(self) -> tuple[int, str]:
        """How many held-out problems to try, and why."""
        saved, change, problems = self.point["tokens_saved"], self.point["accuracy_change"], len(self.rows)
        if self.chose_badly:
            needed = max(problems, 2 * self.choice.problems)
            return needed, (
                f"{self.choice.problems:,} {self.choice.split} problems were too few to choose well. "
                f"To ship the trained model, confirm it on about {needed:,} new problems."
            )
        if self.fails:
            return problems + MIN_PROBLEMS_TO_GIVE_UP, (
                f"that option fails, but {self.choice.problems:,} problems are too few to tell that none would "
                f"do. Give the choice {MIN_PROBLEMS_TO_GIVE_UP} validation problems or more."
            )
        too_few = "there are too few problems to tell whether it"
        if change["low"] >= -self.drop:
            spread = (saved["mean"] - saved["low"]) / Z * math.sqrt(problems)
            needed = problems_needed(max(saved["mean"], MIN_SAVING), spread, problems)
            return needed, f"{too_few} saves tokens. About {needed:,} would tell."

        traffic = self.chosen.table.traffic[self.rows]
        changes = self.chosen.accuracy_changes(self.choice.baseline)[self.rows]
        spread = intervals.standard_error(changes, traffic) * math.sqrt(traffic.effective_size)
        # Enough to tell which side of the limit the change is on. Its measured distance is mostly noise on a
        # small table, so that counts as no less than its standard error, and no more than a few points.
        error = (change["high"] - change["low"]) / (2 * Z)
        distance = max(abs(change["mean"] + self.drop), error, self.drop / 2)
        if traffic.effective_size < MIN_PROBLEMS_TO_ESTIMATE:
            distance, spread = LARGEST_SLACK, USUAL_SPREAD
        slack = min(max(distance, SMALLEST_SLACK), LARGEST_SLACK)
        needed = problems_needed(slack, spread, problems, per_independent=problems / traffic.effective_size)
        text = f"{too_few} stays within {self._limit}, so keep what you run for now."
        text += f" Try about {needed:,} held-out problems; a close call takes more."
        if 2 * traffic.family_count < problems:
            text += f" These fill only {traffic.family_count:,} templates, and more of the same ones will not help."
        return needed, text

    def recommendation(self, by_source: bool) -> Recommendation:
        choice, chosen, settings, needed = self.choice, self.chosen, self.setup.settings, None
        if advice := self._firm_advice():
            kind, text = advice
        else:
            needed, why = self._what_to_collect()
            kind, text = "collect_more", f"Collect more: {why}"
        if self.passed_over and choice.model:
            count, effect = self.passed_over["problems"], effect_text(self.passed_over, self.measure)
            where = f"all {count:,} of its test problems"
            if count < len(choice.model.table):
                where = f"the {count:,} test problems that did not choose its price"
            text += f" The trained model was not chosen; on {where}, it {effect}."
        usd_per_million, training_usd, break_even = settings.usd_per_million_tokens, None, None
        baseline = Result.of_fixed(chosen.table, chosen.price, choice.baseline)
        before, after = (_usage(result, self.rows, usd_per_million) for result in (baseline, chosen))
        if self.setup.gpu_hours is not None and settings.usd_per_gpu_hour is not None:
            training_usd = self.setup.gpu_hours * settings.usd_per_gpu_hour
            if kind == "ship_export" and usd_per_million:
                usd_saved = (before["tokens"] - after["tokens"]) * usd_per_million / 1e6
                break_even = math.ceil(training_usd / usd_saved)
        sources = chosen.table.rows_by_source if by_source and choice.option else {}
        parts = {name: np.intersect1d(self.rows, rows) for name, rows in sources.items()}
        return Recommendation(
            kind=kind,
            opening=self._opening(),
            text=text,
            problems=len(self.rows),
            chosen_on=choice.problems,
            problems_needed=needed,
            baseline=before,
            chosen=after,
            training_usd=training_usd,
            break_even_requests=break_even,
            model_price=choice.model.price if choice.model else None,
            passed_over=self.passed_over,
            on_all_problems=self.on_all_problems,
            sources={
                name: chosen.against(choice.baseline, rows) for name, rows in parts.items() if len(rows)
            },
        )
