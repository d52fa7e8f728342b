"""The audit's verdicts: each workload's share of the bill, the setting to use, and whether to train."""

import json
import math
import statistics
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypedDict

import numpy as np

from sys3.config.harness import HarnessSettings
from sys3.core.modes import Mode
from sys3.core.progress import warn
from sys3.core.thinking import split_thinking
from sys3.grading.base import NOT_JUDGED, has_real_score
from sys3.harness import intervals
from sys3.harness.formatting import change_text, percent, print_table, saving_text, say, shortened
from sys3.harness.intervals import MIN_SAVING
from sys3.harness.report import Comparison, Interval, OperatingPoint
from sys3.harness.splits import with_every_mode, with_traffic
from sys3.labels.rules import PromptCharge
from sys3.policies.table import Table, rows_by
from sys3.types import Ending, Outcome

RISK = 0.05
"""The chance that a workload is told to use a setting that loses too much, over all the settings tried."""
LOWEST_USABLE_SCORE = 0.25
"""Where the served model itself scores less, a broken setting would score about as well."""
THINKING_WORTH_TRAINING = 0.2
"""Training is advised only if thinking takes this share of the remaining bill."""
REQUESTS_TO_TRAIN_ON = 500
TEXT_WIDTH = 100
_TASK_SHOWN = {"agreement": "answer", NOT_JUDGED: "judge"}
"""The task to show for replies that were compared by agreement, or could not be judged."""


class Trial(TypedDict):
    """One setting against the model as served, on one workload."""

    tokens: float
    tokens_saved: Interval
    accuracy_change: Interval | None
    verdict: Literal["holds", "saves_little", "loses", "unclear", "not_judged"]
    requests_needed: int | None


class WorkloadAudit(TypedDict):
    name: str
    requests: int
    distinct_requests: int
    replayed: int
    templates: int
    """Among the replayed requests, near-copies count as one template."""
    task: str
    measure: Literal["accuracy", "agreement"] | None
    """None where nothing could judge the replies."""
    score: float | None
    """The served model's accuracy, or how often it agrees with itself."""
    tokens: float
    """Completion tokens per request, as served."""
    bill: float
    """Per request as served: its completion tokens, and its prompt at `prompt_token_weight`."""
    share_of_bill: float
    thinking_share: float
    cut_off_share: float
    settings: dict[str, Trial]
    setting: str
    """The setting to use."""
    thinking_left: float
    """Thinking tokens per request in that setting."""
    operating_point: OperatingPoint | None


class AuditReport(TypedDict):
    max_accuracy_drop: float
    workloads: list[WorkloadAudit]
    share_of_bill_saved: float
    thinking_share_left: float
    """The share of the remaining bill that is thinking in workloads that could be judged."""
    worth_training: bool
    training_advice: str


def _thinking_tokens(outcome: Outcome) -> float:
    """Servers count a reply whole, so its tokens are divided by the length of its parts."""
    parts = split_thinking(outcome.completion or "")
    return outcome.tokens * len(parts.thinking) / max(1, len(outcome.completion or ""))


def _means(table: Table, value: Callable[[Outcome], float]) -> dict[str, float]:
    """By mode, the mean of `value(outcome)` per request of the real traffic."""
    totals = np.bincount(table.cells, [value(outcome) for outcome in table.samples["outcome"]])
    means = table.traffic.mean(totals.reshape(table.counts.shape) / table.counts)
    return dict(zip(table.modes, means.tolist(), strict=True))


def _trial(
    table: Table, judged: Table | None, mode: str, tokens: float, drop: float, cut_off: float
) -> Trial:
    """Tests `mode` against the table's first mode, which is the baseline.

    `cut_off` is the share of the baseline's replies that the audit's cap cut off. They might have been right, so
    that share is taken off the allowed drop.
    """
    column, limit = table.modes.index(mode), drop - cut_off
    saved = intervals.share_saved(table.tokens[:, column], table.tokens[:, 0], table.traffic)
    trial = Trial(
        tokens=tokens, tokens_saved=saved, accuracy_change=None, verdict="not_judged", requests_needed=None
    )
    if judged is None:
        return trial
    changes, traffic = judged.success[:, column] - judged.success[:, 0], judged.traffic
    trial["accuracy_change"] = change = intervals.paired_change(changes, traffic)
    compared = Comparison(tokens_saved=saved, accuracy_change=change)
    # Only the settings that save enough could be advised, so only those share the risk.
    costs = table.traffic.mean(table.tokens)
    risk = RISK / max(1, int((costs <= (1 - MIN_SAVING) * costs[0]).sum()))
    # This test allows for a whole failing request that was not drawn, so it is stricter than the interval.
    chance_of_loss = intervals.p_value_over_best(changes, np.full((len(changes), 1), -limit), traffic)
    if saved["mean"] < MIN_SAVING:
        trial["verdict"] = "saves_little"
    elif intervals.holds(compared, limit) and chance_of_loss <= risk:
        trial["verdict"] = "holds"
    elif intervals.loses_too_much(compared, drop):
        trial["verdict"] = "loses"
    else:
        trial["verdict"] = "unclear"
        if (slack := change["mean"] + limit) > 0:
            spread = intervals.standard_error(changes, traffic) * math.sqrt(len(table))
            tests = math.ceil(intervals.TAIL / risk)
            trial["requests_needed"] = intervals.problems_needed(slack, spread, len(table), tests)
    return trial


def _audit_workload(
    name: str, rows: Sequence[Outcome], distinct: int, modes: Sequence[Mode], settings: HarnessSettings
) -> WorkloadAudit:
    charge, notes = PromptCharge(rows, settings.prompt_token_weight), list[str]()
    table = Table.from_outcomes(rows, [mode.name for mode in modes], charge)
    table, _ = with_traffic(table, settings.group_by_template is not False, notes)
    table = with_every_mode(table, "requests of a workload", notes)
    for text in notes:
        warn(text)
    is_judged = np.array([has_real_score(task.columns) for task in table.tasks])
    judged = table.take(is_judged) if table.traffic.mean(is_judged) > 0.5 else None
    score = float(judged.traffic.mean(judged.success[:, 0])) if judged else None
    compared_as = statistics.mode(task.columns.get("compared_as") for task in (judged or table).tasks)
    task = compared_as or statistics.mode(task.columns.get("task") for task in table.tasks) or "answer"
    if score is not None and score < LOWEST_USABLE_SCORE:
        judged = None

    baseline, room = modes[0].name, modes[0].budget or modes[0].max_tokens
    tokens, thinking = _means(table, lambda row: row.tokens), _means(table, _thinking_tokens)
    cut_off = _means(table, lambda row: row.ending != Ending.FINISHED and row.tokens >= room)[baseline]
    prompt_tokens = _means(table, lambda row: row.prompt_tokens or 0)[baseline]
    bill = tokens[baseline] + settings.prompt_token_weight * prompt_tokens
    # With no thinking to end, a budget's cue only broke into the answer, which no server's budget would do.
    tried = [mode.name for mode in modes[1:] if thinking[baseline] or not mode.answer_cue]
    trials = {
        mode: _trial(table, judged, mode, tokens[mode], settings.max_accuracy_drop, cut_off) for mode in tried
    }
    holding = [mode for mode, trial in trials.items() if trial["verdict"] == "holds"]
    chosen = max(holding, key=lambda mode: trials[mode]["tokens_saved"]["mean"], default=baseline)
    unchanged = Interval(mean=0.0, low=0.0, high=0.0)
    point = OperatingPoint(
        baseline=baseline,
        policy=f"fixed:{chosen}",
        price=None,
        holds=bool(holding),
        tokens_saved=trials[chosen]["tokens_saved"] if holding else unchanged,
        accuracy_change=(holding and trials[chosen]["accuracy_change"]) or unchanged,
    )
    return WorkloadAudit(
        name=name,
        requests=round(sum({row.id: (row.extra or {}).get("weight", 1) for row in rows}.values())),
        distinct_requests=distinct,
        replayed=len(table),
        templates=table.traffic.family_count,
        task=_TASK_SHOWN.get(task, task),
        measure=None if judged is None else "agreement" if compared_as else "accuracy",
        score=score,
        tokens=tokens[baseline],
        bill=bill,
        share_of_bill=1.0,
        thinking_share=thinking[baseline] / bill,
        cut_off_share=cut_off,
        settings=trials,
        setting=chosen,
        thinking_left=thinking[chosen],
        operating_point=point if judged else None,
    )


def _training_advice(workloads: Sequence[WorkloadAudit], bill_left: float) -> tuple[float, bool, str]:
    """The share of the remaining bill that training could shorten, whether that is worth a night, and why."""

    def share_of_thinking(some: Sequence[WorkloadAudit]) -> float:
        return sum(each["requests"] * each["thinking_left"] for each in some) / bill_left

    judged = [each for each in workloads if each["measure"]]
    share, requests = share_of_thinking(judged), sum(each["distinct_requests"] for each in judged)
    left = f"With these settings, thinking is {share:.0%} of the bill that is left"
    if share < THINKING_WORTH_TRAINING <= share_of_thinking(workloads):
        return share, False, "Not yet. Much of the thinking is in workloads that nothing could judge."
    if share < THINKING_WORTH_TRAINING:
        return share, False, f"No. {left}, so training has little to shorten."
    if requests < REQUESTS_TO_TRAIN_ON:
        few = f"but {requests:,} distinct requests are too few to train and test on"
        return share, False, f"Not yet. {left}, {few}. Log {REQUESTS_TO_TRAIN_ON} or more."
    gain = f"Cutting a third of it would save {share / 3:.0%} of that bill. The audit cannot tell if training would"
    return share, True, f"Yes. {left}. {gain}; `sys3 run` on the same logs measures it."


def audit_report(
    outcomes: Sequence[Outcome], modes: Sequence[Mode], sizes: Mapping[str, int], settings: HarnessSettings
) -> AuditReport:
    """The first of `modes` is the model as served. `sizes` has the distinct requests of each workload."""
    workloads = [
        _audit_workload(name, [outcomes[row] for row in rows], sizes[name], modes, settings)
        for name, rows in rows_by((outcome.extra or {})["workload"] for outcome in outcomes).items()
    ]
    bill, saved = sum(each["requests"] * each["bill"] for each in workloads), 0.0
    for each in workloads:
        each["share_of_bill"] = each["requests"] * each["bill"] / bill
        if point := each["operating_point"]:
            saved += each["requests"] * each["tokens"] * point["tokens_saved"]["mean"]
    thinking_left, worth_training, advice = _training_advice(workloads, bill - saved)
    return AuditReport(
        max_accuracy_drop=settings.max_accuracy_drop,
        workloads=sorted(workloads, key=lambda each: (-each["share_of_bill"], each["name"])),
        share_of_bill_saved=saved / bill,
        thinking_share_left=thinking_left,
        worth_training=worth_training,
        training_advice=advice,
    )


_VERDICT_WORDS = {
    "holds": "within the limit",
    "saves_little": "saves too little",
    "loses": "loses too much",
    "unclear": "too few to tell",
    "not_judged": "not judged",
}


def _setting_name(mode: Mode) -> str:
    if mode.instruction:
        return "asked to be brief"
    return f"thinking budget {mode.budget:,}" if mode.thinking else "thinking off"


def _how_to_use(mode: Mode) -> str:
    if mode.instruction:
        sentence = json.dumps(mode.instruction, ensure_ascii=False)
        return f"Ask for brevity: end the user's message with {sentence}"
    if mode.thinking:
        return f'Cap the thinking: send "thinking_token_budget": {mode.budget}'
    return 'Turn thinking off: send "chat_template_kwargs": {"enable_thinking": false}'


def _advice(workload: WorkloadAudit, modes: Mapping[str, Mode], max_drop: float) -> str:
    trials, cut_off = workload["settings"], workload["cut_off_share"]
    chosen = trials.get(workload["setting"])
    if cut_off > max_drop / 2 and not chosen:
        return f"Keep as served. {cut_off:.0%} of its replies were cut off: raise --max_tokens."
    if workload["score"] is None:
        return "Keep as served. Its replies are free text: set --judge.model and --judge.base_url to compare them."
    if workload["measure"] is None:
        return (
            "Keep as served. It scores too low as served for a loss to show: check its task and any labels."
        )
    advice = _how_to_use(modes[workload["setting"]]) if chosen else "Keep as served."
    saved = chosen["tokens_saved"]["mean"] if chosen else 0.0
    promising = [
        (trial["tokens_saved"]["mean"], needed, name)
        for name, trial in trials.items()
        if (needed := trial["requests_needed"]) and trial["tokens_saved"]["mean"] > saved + MIN_SAVING
    ]
    if not promising:
        return advice if chosen else f"{advice} No setting is shown to save tokens within the limit."
    _, needed, name = max(promising)
    has_them = needed <= workload["distinct_requests"]
    how = f"--requests_per_workload {needed}" if has_them else f"a log with {needed:,} distinct requests"
    return f"{advice}\nThe setting '{_setting_name(modes[name])}' looks promising, and {how} should tell."


def _paragraph(text: str, indent: str = "") -> None:
    for line in text.split("\n"):
        for wrapped in textwrap.wrap(line, TEXT_WIDTH, initial_indent=indent, subsequent_indent=indent):
            say(wrapped)


def _print_trials(title: str, workload: WorkloadAudit, modes: Mapping[str, Mode]) -> None:
    measure, score = workload["measure"], percent(workload["score"], 1)
    quality = {
        "accuracy": f"is right on {score}",
        "agreement": f"agrees with itself on {score}",
        None: "writes free text" if workload["score"] is None else f"scores only {score}",
    }
    say()
    _paragraph(title)
    _paragraph(f"On {workload['replayed']:,} requests, the model as served {quality[measure]}.")
    if 2 * workload["templates"] < workload["replayed"]:
        _paragraph(
            f"The requests are near-copies of {workload['templates']:,} templates, and the intervals count each "
            "template once. If your traffic is these templates by nature, add --group_by_template false."
        )
    print_table(
        {
            "setting": _setting_name(modes[name]),
            "tokens": f"{trial['tokens']:,.0f}",
            "saving": saving_text(trial["tokens_saved"]),
            f"change in {measure or 'quality'}": change_text(trial["accuracy_change"]),
            "verdict": _VERDICT_WORDS[trial["verdict"]],
        }
        for name, trial in workload["settings"].items()
    )


def print_audit(report: AuditReport, modes: Sequence[Mode]) -> None:
    by_name, drop = {mode.name: mode for mode in modes}, report["max_accuracy_drop"]
    titled = {f"{number}. {each['name']}": each for number, each in enumerate(report["workloads"], 1)}

    say("Where the tokens go")
    print_table(
        {
            "workload": shortened(title),
            "task": each["task"],
            "requests": f"{each['requests']:,}",
            "tokens a reply": f"{each['tokens']:,.0f}",
            "share of bill": percent(each["share_of_bill"]),
            "of that, thinking": percent(each["thinking_share"]),
        }
        for title, each in titled.items()
    )
    for title, each in titled.items():
        _print_trials(title, each, by_name)
    say()
    _paragraph(
        f"What to use. A setting is advised only if, with {1 - RISK:.0%} confidence, it loses at most "
        f"{100 * drop:g} in 100 replies (--max_accuracy_drop)."
    )
    for title, each in titled.items():
        say(shortened(title))
        _paragraph(_advice(each, by_name, drop), indent="   ")
    say()
    say(f"These settings save {report['share_of_bill_saved']:.0%} of the bill.")
    _paragraph(f"Is training worth a night? {report['training_advice']}")
