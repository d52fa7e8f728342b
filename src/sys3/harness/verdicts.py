"""The report's background: whether routing pays at the headline price, whether training did, and notes on both."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sys3.harness.intervals import TAIL, bounds, p_value_over_best, problems_needed
from sys3.harness.report import STOCK, Conclusion, Gain, Measure, ModeSummary, TableOf
from sys3.harness.results import Result
from sys3.harness.scores import endings, mode_summaries
from sys3.policies.table import Table
from sys3.types import NO_MODE

OTHER_PRICES_ERROR = 0.01
"""The chance of a false claim about any other price than the headline. For the headline it is TAIL."""
WEAK_ACCURACY = 0.15
MIN_PROBLEMS_FOR_NO_HEADROOM = 100
DECAY_WORTH_A_NOTE, NO_MODE_WORTH_A_NOTE, CUT_OFF_WORTH_A_NOTE = 0.05, 0.01, 0.1
_AGREEMENT = "how often a reply matches the majority answer of the reference mode, which may itself be wrong"

Modes = Mapping[str, ModeSummary]


@dataclass(frozen=True)
class Claim:
    """The evidence that one result beats every fixed mode."""

    result: Result
    rival: str
    p_value: float
    at_most: float
    """An upper bound on the gain. Unlike `gain["high"]`, it stays above zero if the policy copied its rival."""

    @classmethod
    def of(cls, result: Result, whose: str = "the") -> "Claim":
        utilities, rivals, traffic = result.utilities, result.fixed_utilities, result.table.traffic
        p_value = p_value_over_best(utilities, rivals, traffic) if result.gain["low"] > 0 else 1.0
        _, at_most = bounds(utilities - rivals[:, result.table.best_fixed(result.price)], traffic)
        return cls(result, f"{whose} best fixed mode ({result.best_fixed})", p_value, at_most)

    @property
    def gain(self) -> Gain:
        return self.result.gain

    @property
    def figure(self) -> str:
        return "{mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})".format(**self.gain)

    def too_few(self, text: str, min_gain: float, tests: int = 1) -> Conclusion:
        """Ends the text with how many problems would show the gain."""
        target = max(self.gain["mean"], min_gain)
        needed = problems_needed(target, self.gain["sd"], len(self.result.table), tests)
        text += f"; about {needed:,} problems would show a gain of {target:.2g}"
        return _verdict("too_few", text, self.result.name, needed)


def _verdict(kind: str, text: str, policy: str | None = None, needed: int | None = None) -> Conclusion:
    return Conclusion(kind=kind, text=f"{text}.", policy=policy, problems_needed=needed)


def routing_claims(results: Mapping[str, Result], table_of: TableOf) -> list[Claim]:
    """Of the results at one price, those that count towards the verdict on routing."""
    claims = [Claim.of(result) for result in results.values() if result.kind in ("policy", "rule")]
    for result in results.values():
        if result.routing:
            # A trained model's modes may have decayed, so it must beat the base model's too.
            both = Claim.of(result.routing, "its own"), Claim.of(result, f"the {table_of} model's")
            smaller = min(both, key=lambda claim: claim.gain["mean"])
            p_value, at_most = max(claim.p_value for claim in both), min(claim.at_most for claim in both)
            claims.append(replace(smaller, p_value=p_value, at_most=at_most))
    return claims


def routing_verdict(claims: Sequence[Claim], test: Table, price: float, min_gain: float) -> Conclusion:
    """The error allowed is split among the claims, so trying more policies cannot buy a "pays"."""
    # A rule needs no question, and the best mode in hindsight does not bound its gain.
    rules, at = [claim for claim in claims if claim.result.kind == "rule"], f"at price {price:g}"
    if len(test.modes) == 1 and not rules:
        text = f"Routing cannot pay here: the table has one mode only, {test.modes[0]}"
        return _verdict("cannot_pay", text)
    if proven := [claim for claim in claims if claim.p_value <= TAIL / len(claims)]:
        best = max(proven, key=lambda claim: claim.gain["mean"])
        text = f"Routing pays: {at}, {best.result.name} gains {best.figure} over {best.rival}"
        return _verdict("pays", text, best.result.name)

    oracle = Claim.of(Result.in_hindsight(test, price))
    headroom = f"{oracle.gain['mean']:.3f} over {oracle.rival}"
    no_rule_may_pay = all(claim.at_most < min_gain for claim in rules)
    is_large = test.traffic.family_count >= MIN_PROBLEMS_FOR_NO_HEADROOM
    if oracle.gain["mean"] < min_gain and is_large and no_rule_may_pay:
        text = f"{at}, even the best mode for each problem in hindsight gains only {headroom}"
        return _verdict("cannot_pay", f"Routing cannot pay here: {text}")
    if not claims:
        return _verdict("untested", f"No routing policy was scored; {at} an oracle gains at most {headroom}")
    lacks_questions = len(test.sampled_modes) > 1 and not any(task.question for task in test.tasks)
    if lacks_questions and no_rule_may_pay and all(claim.gain["low"] <= 0 for claim in claims):
        text = f"Routing is untested until the table has a 'question' column; {at} an oracle gains at most {headroom}"
        return _verdict("untested", text)
    still_open = [claim for claim in claims if claim.at_most >= min_gain]
    if not still_open:
        text = f"{at}, each gains less than {min_gain:g} over {oracle.rival}, with 95% confidence"
        return _verdict("cannot_pay", f"Routing cannot pay here with the policies tried: {text}")
    best = max(still_open, key=lambda claim: claim.gain["mean"])
    text = f"{at}, {best.result.name} gains {best.figure} over {best.rival} on {len(best.result.table):,}"
    if best.gain["low"] > 0:
        text += f", which is not enough as one of {len(claims)} tried"
    return best.too_few(f"Too few problems to tell: {text}", min_gain, len(claims))


def training_verdict(model: Result, base: Modes, table_of: TableOf, min_gain: float) -> Conclusion:
    """Whether training paid, for one checkpoint that was picked before the test problems were seen."""
    name, end_to_end = model.name, Claim.of(model, f"the {table_of} model's")
    routing = Claim.of(model.routing, "its own") if model.routing else None
    gained, routes = end_to_end.p_value <= TAIL, routing is not None and routing.p_value <= TAIL
    total = f"at price {model.price:g}, {name} gains {end_to_end.figure} end to end over {end_to_end.rival}"
    choices = f"its choices gain {routing.figure} over {routing.rival}" if routing else ""
    forced = mode_summaries(model.routing.table) if model.routing else {}
    accuracy = max(model.mean(model.success), *(m["accuracy"] for m in [*base.values(), *forced.values()]))

    if gained and routes:
        return _verdict("paid", f"Training paid, and the model routes: {total}, and {choices}", name)
    if accuracy < WEAK_ACCURACY and not routes:
        text = (
            f"The model is too weak to gain anything from routing: it scores at most {accuracy:.1%} "
            f"in any mode, before or after training; {total}"
        )
        return _verdict("too_weak", f"{text}, from its replies and not its choices" if gained else text, name)
    if not gained and end_to_end.at_most < min_gain:
        cause = f"; {choices}, so the solver got worse" if routes else ""
        return _verdict("did_not_pay", f"Training did not pay: {total}{cause}", name)
    if not gained:
        text = f"Too few problems to tell whether training paid: {total}"
        return end_to_end.too_few(f"{text}, and {choices}" if routing else text, min_gain)
    if len(base) == 1:
        return _verdict("solver_only", f"Training paid through a better or shorter solver: {total}", name)
    if routing is None:
        text = f"Training paid: {total}, but with no forced-mode table the gain cannot be credited to routing"
        return _verdict("paid_unattributed", text, name)
    if routing.at_most >= max(min_gain, end_to_end.gain["mean"]):
        text = f"Training paid, but these problems are too few to tell solver from routing: {total}"
        return _verdict("paid_unattributed", f"{text}, and {choices}", name)
    text = f"Training paid through a better or shorter solver, with no gain shown from routing: {total}"
    return _verdict("solver_only", f"{text}, but {choices}", name)


def loss_warning(
    verdict: Conclusion, results: Mapping[str, Result], baseline: str, measure: str, drop: float
) -> str:
    """A policy can pay at a price and still lose more than the user can spare."""
    if not verdict["policy"] or verdict["kind"] not in ("pays", "paid", "paid_unattributed", "solver_only"):
        return ""
    result = results[verdict["policy"]]
    lost = -result.mean(result.accuracy_changes(baseline))
    warning = f" At that price its {measure} is {100 * lost:.1f} points below that of {baseline}."
    return warning if lost > drop else ""


def other_price_notes(claims: Sequence[Claim]) -> Iterator[str]:
    proven = {claim.result.price for claim in claims if claim.p_value <= OTHER_PRICES_ERROR / len(claims)}
    if prices := ", ".join(f"{price:g}" for price in sorted(proven)):
        yield f"At other prices ({prices}) a policy beats every fixed mode, all comparisons allowed for."


def _accuracy_and_tokens(result: Result) -> str:
    return f"{result.mean(result.success):.1%} on {result.mean(result.tokens):,.0f} tokens"


def serving_notes(results: Mapping[str, Result]) -> Iterator[str]:
    """Explains the rows NAME and NAME:stock, and gives the figures of both."""
    for name, result in results.items():
        if result.replies and (stock := results.get(name + STOCK)):
            ended = endings(result.replies.samples["outcome"])
            how_often = f", as it did in {ended['forced']:.1%} of the replies" if ended else ""
            gateway, bare = map(_accuracy_and_tokens, (result, stock))
            yield (
                f"{name} is scored in two ways of serving. The row {name} is the model behind sys3 serve, "
                f"which makes it answer when its reasoning reaches the budget{how_often}: {gateway}. The row "
                f"{name}{STOCK} is the same model on stock vLLM, where nothing makes it answer, so a reply "
                f"runs on until it ends or is cut off: {bare}."
            )


def model_notes(model: Result, base: Modes, table_of: TableOf) -> Iterator[str]:
    forced = mode_summaries(model.routing.table) if model.routing else {}
    if fallen := ", ".join(
        f"{mode} from {base[mode]['accuracy']:.1%} to {after['accuracy']:.1%}"
        for mode, after in forced.items()
        if base[mode]["accuracy"] - after["accuracy"] >= DECAY_WORTH_A_NOTE
    ):
        yield (
            f"When forced, {model.name} scores lower than the {table_of} model ({fallen}). A mode decays on "
            "problems it is not chosen for, which inflates the routing gain; the end-to-end gain is what you get."
        )
    if (share := model.mode_share().get(NO_MODE, 0)) >= NO_MODE_WORTH_A_NOTE:
        yield f"{share:.0%} of the replies of {model.name} chose no mode, and count as wrong."


def table_notes(test: Table, modes: Modes, measure: Measure) -> Iterator[str]:
    if measure == "agreement":
        yield f"These problems have no gold answers. Agreement is {_AGREEMENT}."
    if measure == "score":
        yield f"Some of these problems have no gold answers. On those, the score is agreement: {_AGREEMENT}."
    if test.counts.max() == 1:
        yield (
            "With one sample per problem and mode, the oracle is hindsight only: it counts lucky samples as "
            "skill, so no policy can be expected to reach it."
        )
    elif test.counts.min() < test.counts.max():
        yield f"Cells hold {test.counts.min():,} to {test.counts.max():,} samples. Each counts by its mean."
    if (accuracy := max(mode["accuracy"] for mode in modes.values())) < WEAK_ACCURACY:
        yield (
            f"No mode scores more than {accuracy:.1%}, which leaves little to route. "
            "Use easier problems or a stronger model, or check the grading."
        )
    for name, mode in modes.items():
        if (mode["cut_off"] or 0) >= CUT_OFF_WORTH_A_NOTE:
            yield f"{mode['cut_off']:.0%} of the {name} replies were cut off; its cap may be too small."
