"""The shape of report.json. A `Report` is that file's content, so one read back from disk serves too."""

from typing import Any, Literal, NotRequired, TypedDict

Kind = Literal["fixed", "mix", "policy", "rule", "privileged", "checkpoint"]
Advice = Literal[
    "ship_export", "hold_export", "ship_router", "ship_rule", "set_budget", "change_nothing", "collect_more"
]
Measure = Literal["accuracy", "agreement", "score"]
"""What the keys named `accuracy` hold. A score is a mean over problems of both other kinds."""

TableOf = Literal["base", "previous"]
"""Which model the outcome table is of: an untrained one, or the export of the round before."""
STOCK = ":stock"
"""Ends the name of a checkpoint as stock vLLM serves it, with no answer forced at a budget."""


class Interval(TypedDict):
    """An estimate and its 95% interval."""

    mean: float
    low: float
    high: float


class Gain(Interval):
    """A mean paired difference in utility, and its standard deviation over problems."""

    sd: float


class Bracket(TypedDict):
    """Bounds on the oracle. `low` is None where a problem has one sample in each mode."""

    low: float | None
    high: float


class Endings(TypedDict):
    """The shares of replies that ended by themselves, were made to answer at their budget, or were cut off."""

    finished: float
    forced: float
    cap: float


class ModeSummary(TypedDict):
    accuracy: float
    tokens: float
    cut_off: float | None
    solved: float
    """The sum of the samples' scores."""
    samples: int
    endings: NotRequired[Endings | None]
    prompt_charge: NotRequired[float]
    """The part of `tokens` that pays for the mode's extra prompt tokens."""


class Curve(TypedDict):
    """Cumulative regret after so many problems: the mean, 5th and 95th percentile over stream orders."""

    problems: list[int]
    mean: list[float]
    low: list[float]
    high: list[float]


class Routing(TypedDict):
    """A checkpoint's choices, scored on its own forced-mode table."""

    problems: int
    utility: float
    gain: Gain
    best_fixed: str
    gap_closed: float | None
    modes: dict[str, ModeSummary]


class SourceScore(TypedDict):
    """A policy's means on some problems. The gain is over the fixed choice that is best on all sources."""

    problems: int
    accuracy: float
    tokens: float
    utility: float
    gain: Gain


class SourceSummary(TypedDict):
    problems: int
    measure: Measure
    modes: dict[str, ModeSummary]


class Score(SourceScore):
    """One policy, fixed mode or checkpoint at one price. docs/report.md defines the figures."""

    kind: Kind
    regret: float
    gap_closed: float | None
    mode_share: dict[str, float]
    curve: Curve
    accuracy_over_mix: NotRequired[float]
    chosen_against_best: NotRequired[dict[str, dict[str, float]]]
    """The share of problems for each chosen mode (outer) and best mode in hindsight (inner)."""
    same_cost_as: NotRequired[str]
    cut_off: NotRequired[float | None]
    endings: NotRequired[dict[str, Endings]]
    """Of a checkpoint's free replies, by the mode that it chose."""
    routing: NotRequired[Routing]
    sources: NotRequired[dict[str, SourceScore]]


class Difference(TypedDict):
    policy: str
    against: str
    gain: Gain


class PriceReport(TypedDict):
    price: float
    best_fixed: str
    oracle: Bracket
    headroom: Bracket
    hindsight: dict[str, float]
    best_mode_share: dict[str, float]
    policies: dict[str, Score]
    differences: list[Difference]


class Conclusion(TypedDict):
    kind: str
    text: str
    policy: str | None
    problems_needed: int | None


class Power(TypedDict):
    """The smallest gain that these problems detect four times in five. It shrinks as 1/√problems."""

    policy: str
    sd: float
    detectable_gain: float


class ModeExample(TypedDict):
    mode: str
    accuracy: float
    tokens: float
    completion: str | None


class Example(TypedDict):
    id: str
    question: str | None
    answer: str | None
    chosen: ModeExample


class Mistake(Example):
    policy: str
    regret: float
    best: ModeExample


class Comparison(TypedDict):
    """An option against the baseline on the same problems. Both figures are shares, so 0.01 is one point."""

    tokens_saved: Interval
    accuracy_change: Interval


class CountedComparison(Comparison):
    problems: int


class OperatingPoint(Comparison):
    """The chosen option on the held-out problems. It `holds` if it is shown to save tokens within the drop."""

    baseline: str
    policy: str
    price: float | None
    """None for a fixed mode or budget."""
    holds: bool


class Workload(TypedDict):
    name: str
    requests: float
    """How many real requests the workload's problems stand for."""
    task: str
    operating_point: OperatingPoint | None
    """The report's option on this workload alone. None where nothing could judge it, or none of it was scored."""
    problems: NotRequired[int]
    """How many of its problems were scored."""
    judged: NotRequired[bool]


class ChangedReply(Example):
    """A problem on which the report's option and the baseline score differently."""

    workload: str
    baseline: ModeExample


class Usage(TypedDict):
    accuracy: float
    tokens: float
    median_tokens: float
    p95_tokens: float
    usd_per_thousand: float | None
    mode_share: dict[str, float]


class Recommendation(TypedDict):
    kind: Advice
    opening: str
    text: str
    problems: int
    """How many held-out problems the option was scored on."""
    chosen_on: int
    """How many other problems it was chosen on."""
    problems_needed: int | None
    baseline: Usage
    chosen: Usage
    training_usd: float | None
    break_even_requests: int | None
    sources: dict[str, Comparison]
    command: NotRequired[str]
    """The command that serves the recommended option, where that needs no training."""
    model_price: NotRequired[float | None]
    """The trained model's best price on validation problems, even where something simpler is recommended."""
    passed_over: NotRequired[CountedComparison | None]
    """That model against the baseline, if it was not chosen. Test problems that chose its price are left out."""
    on_all_problems: NotRequired[CountedComparison | None]
    """If some test problems made the choice: the option against the baseline, with those problems included."""


class Harm(TypedDict):
    """The share of prompts with one kind of fault, before and after training."""

    prompts: int
    base: float
    trained: float
    change: Interval
    allowed: float


class HarmedReply(TypedDict):
    question: str
    base: str
    trained: str
    harms: list[str]


class Regression(TypedDict):
    kind: Literal["passed", "regressed", "unclear", "failed", "not_checked"]
    """A check that `failed` could not finish. One that is `not_checked` does not apply, or was turned off."""
    text: str
    prompts: int
    harms: dict[str, Harm]
    examples: list[HarmedReply]
    model: NotRequired[str]
    against: NotRequired[TableOf]
    price: NotRequired[float]


class Lever(TypedDict):
    lever: str
    policy: str
    gain: Gain


class Report(TypedDict):
    """Reports of earlier versions lack the keys that are not required."""

    format: int
    problems: int
    headline_price: float
    simulated: bool
    method: Literal["held_out", "cross_validated"]
    verdict: Conclusion
    training_verdict: Conclusion | None
    notes: list[str]
    power: Power | None
    modes: dict[str, ModeSummary]
    prices: list[PriceReport]
    progress: list[dict[str, Any]]
    mistakes: list[Mistake]
    settings: dict[str, Any]
    operating_point: NotRequired[OperatingPoint]
    recommendation: NotRequired[Recommendation]
    workloads: NotRequired[list[Workload]]
    changed_replies: NotRequired[list[ChangedReply]]
    """The largest losses come first."""
    regression: NotRequired[Regression]
    default_price: NotRequired[float]
    """The price that became the default of the run's export."""
    levers: NotRequired[list[Lever]]
    model: NotRequired[str]
    data: NotRequired[str]
    measure: NotRequired[Measure]
    sources: NotRequired[dict[str, SourceSummary]]
    scored_on: NotRequired[dict[str, int]]
    """By trained model, how many test problems it answered. A time limit can leave some out."""
    scored_as: NotRequired[dict[str, str]]
    """Per checkpoint, a fingerprint of its weights and sampling."""
    table_of: NotRequired[TableOf]
    previous: NotRequired[dict[str, Any]]
    """The trained model that the run started from: its `identity`, and the export against it by source."""


def table_of(report: Report) -> TableOf:
    return report.get("table_of", "base")


def measure(report: Report) -> Measure:
    return report.get("measure", "accuracy")


def advises_untrained_option(report: Report) -> bool:
    return report["recommendation"]["kind"] in ("ship_router", "ship_rule", "set_budget")


def headline(report: Report) -> PriceReport:
    return next(entry for entry in report["prices"] if entry["price"] == report["headline_price"])
