"""Builds the report: runs every policy and checkpoint on an outcome table, chooses one, and judges it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from sys3.config.harness import HarnessSettings
from sys3.core.storage import FORMAT
from sys3.errors import UserError
from sys3.grading.base import has_real_score
from sys3.harness import scores, verdicts
from sys3.harness.advice import Decision
from sys3.harness.choosing import choose
from sys3.harness.intervals import detectable_gain
from sys3.harness.report import STOCK, Bracket, Conclusion, Power, PriceReport, Report, SourceSummary, TableOf
from sys3.harness.results import Result, Setup, orders_within, run_checkpoint, run_policy, stream_orders
from sys3.harness.saving import Saver
from sys3.harness.scores import changed_replies, costliest_mistakes
from sys3.harness.splits import split_outcomes
from sys3.labels.rules import price_grid
from sys3.policies.registry import build_policies, suited_to
from sys3.policies.stopping import fixed_index
from sys3.policies.table import Policy, Table
from sys3.types import CheckpointOutcomes, Outcome

MAX_PRICE = 1e6
MAX_SOURCES = 50

Results = Mapping[str, Result]
"""The results at one price, by name, in the order of the report."""


def evaluate(
    outcomes: Sequence[Outcome],
    settings: HarnessSettings,
    checkpoints: Sequence[CheckpointOutcomes] = (),
    progress: Sequence[Mapping[str, Any]] = (),
    policies: Sequence[Policy] = (),
    gpu_hours: float | None = None,
    table_of: TableOf = "base",
    shipped: str | None = None,
    saver: Saver | None = None,
) -> Report:
    """Scores the fixed modes, the policies that `settings` names, further `policies` and `checkpoints`.

    `outcomes` is the base model's table. List `checkpoints` in training order: the verdict on training is
    about the last. `progress` holds validation figures from training, on which its price is chosen. `gpu_hours`
    is what training took. `table_of` is what the report calls the table's model. `shipped` names the checkpoint
    that the recommendation may pick, if not the last. A `saver` keeps what is fitted, for `sys3 serve --router`.
    """
    modes = saver.solver.modes if saver else getattr(settings, "modes", ())
    plans = {mode.name: [step.name for step in mode.steps] for mode in modes}
    named = build_policies(settings.policies, settings.seed, plans, saver.states if saver else None)
    splits = split_outcomes(outcomes, settings)
    scored = suited_to(splits.test, [*named, *policies], settings)
    grid, headline = price_grid([outcome for outcome in outcomes if has_real_score(outcome.extra)], settings)
    prices = sorted({*grid, headline, *(price for checkpoint in checkpoints for price in checkpoint.free)})
    setup = Setup(
        splits, scored, prices, headline, settings, checkpoints, progress, gpu_hours, table_of, shipped
    )
    report = build_report(setup)
    if saver:
        saver.save(report, setup)
    return report


def build_report(setup: Setup) -> Report:
    _check(setup)
    test, settings, notes = setup.splits.scored, setup.settings, list(setup.splits.notes)
    orders, sources = stream_orders(len(test), settings), _source_summaries(test, notes)
    results, decision = _run_and_choose(setup, notes)
    oracle = scores.Oracle(test, settings.seed)
    entries = [_price_report(results[price], price, oracle, orders, bool(sources)) for price in setup.prices]
    modes, measure, top = scores.mode_summaries(test), decision.measure, results[setup.headline]
    verdict, training_verdict = _verdicts(setup, results, modes, notes)
    baseline = decision.choice.baseline
    for each in filter(None, (verdict, training_verdict)):
        each["text"] += verdicts.loss_warning(each, top, baseline, measure, settings.max_accuracy_drop)
    choosers = [each.routing or each for each in _featured(top) if each.routing or each.kind == "policy"]
    return Report(
        format=FORMAT,
        problems=len(test),
        headline_price=setup.headline,
        simulated=False,
        method="held_out" if len(setup.splits.train) else "cross_validated",
        verdict=verdict,
        training_verdict=training_verdict,
        notes=[*notes, *verdicts.table_notes(test, modes, measure)],
        power=_power(top),
        modes=modes,
        prices=entries,
        progress=[dict(row) for row in setup.progress],
        mistakes=costliest_mistakes(choosers[0]) if choosers else [],
        settings=settings.model_dump(mode="json", include=set(HarnessSettings.model_fields))
        | {"max_accuracy_drop": settings.max_accuracy_drop},
        measure=measure,
        table_of=setup.table_of,
        operating_point=decision.point,
        recommendation=decision.recommendation(bool(sources)),
        workloads=decision.workloads,
        changed_replies=changed_replies(decision.chosen, baseline, decision.rows),
        levers=list(scores.levers(test, setup.headline, top, setup.model.name if setup.model else None)),
        sources=sources,
    )


def _check(setup: Setup) -> None:
    test = setup.splits.scored
    for name in setup.settings.policies:
        if name.startswith("fixed:"):
            fixed_index(test, name, "the policy")
    names = [*(each.name for each in setup.policies), *(each.name for each in setup.checkpoints)]
    name, count = Counter(["random_mix", *(f"fixed:{mode}" for mode in test.modes), *names]).most_common(1)[0]
    if count > 1:
        raise UserError(f"two policies or checkpoints are named '{name}'.")
    for price in setup.prices:
        if not 0 <= price <= MAX_PRICE:
            raise UserError(f"a price must be from 0 to {MAX_PRICE:g}; got {price:g}.")


def _run_and_choose(setup: Setup, notes: list[str]) -> tuple[Mapping[float, Results], Decision]:
    """The results at each price, and the decision on the option that other problems chose."""
    trained = [
        run_checkpoint(checkpoint, setup.splits, price, notes)
        for checkpoint in setup.checkpoints
        for price in setup.prices
        if checkpoint.free.get(price)
    ]
    choice = choose(setup, trained)
    option, results = choice.option, list[Result]()
    for policy in setup.policies:
        # The chosen price may be none of the report's.
        further = {option.price} if option and option.policy == policy.name else set()
        results += run_policy(policy, setup.splits, sorted({*setup.prices, *further}), setup.settings)
    results += trained
    if option and option.kind != "fixed":
        chosen = next(each for each in results if (each.name, each.price) == (option.policy, option.price))
    else:
        mode = option.policy.removeprefix("fixed:") if option else choice.baseline
        chosen = Result.of_fixed(setup.splits.scored, setup.headline, mode)
    by_price = {price: {each.name: each for each in results if each.price == price} for price in setup.prices}
    return by_price, Decision(setup, choice, chosen)


def _verdicts(
    setup: Setup, results: Mapping[float, Results], modes: verdicts.Modes, notes: list[str]
) -> tuple[Conclusion, Conclusion | None]:
    """The verdicts on routing and on training, at the headline price."""
    price, min_gain, top = setup.headline, setup.settings.min_gain, results[setup.headline]
    claims = {at: verdicts.routing_claims(each, setup.table_of) for at, each in results.items()}
    routing = verdicts.routing_verdict(claims.pop(price), setup.splits.scored, price, min_gain)
    if routing["kind"] != "pays":
        notes += verdicts.other_price_notes(list(chain(*claims.values())))
    if not (models := [each for each in _featured(top) if each.kind == "checkpoint"]):
        if setup.checkpoints:
            notes.append(
                f"No checkpoint replied at the headline price, {price:g}, so training is not judged."
            )
        return routing, None
    last = min(models, key=lambda model: model.name.endswith(STOCK))
    notes += [*verdicts.serving_notes(top), *verdicts.model_notes(last, modes, setup.table_of)]
    return routing, verdicts.training_verdict(last, modes, setup.table_of, min_gain)


def _source_summaries(test: Table, notes: list[str]) -> dict[str, SourceSummary]:
    """Empty unless there are several sources."""
    summaries, count = {}, len(test.rows_by_source)
    if count > MAX_SOURCES:
        notes.append(
            f"The 'source' column holds {count:,} names; the limit for a breakdown is {MAX_SOURCES}."
        )
    elif count > 1:
        for name, rows in test.rows_by_source.items():
            part = test.take(rows)
            modes = scores.mode_summaries(part)
            summaries[name] = SourceSummary(problems=len(part), measure=scores.measure_of(part), modes=modes)
    return summaries


def _featured(results: Results) -> list[Result]:
    """The results in order of preference as the report's example. The order goes by name, never by score."""
    trained = [each for each in reversed(list(results.values())) if each.kind == "checkpoint"]
    untrained = [each for each in results.values() if each.kind in ("policy", "rule")]
    return trained + sorted(untrained, key=lambda each: each.name != "router")


def _power(results: Results) -> Power | None:
    # A policy that copied the best fixed mode has no spread, and says nothing about one that routes.
    for result in _featured(results):
        if sd := result.gain["sd"]:
            return Power(policy=result.name, sd=sd, detectable_gain=detectable_gain(sd, len(result.table)))
    return None


def _price_report(
    results: Results, price: float, oracle: scores.Oracle, orders: np.ndarray, by_source: bool
) -> PriceReport:
    test, ideal = oracle.table, Result.in_hindsight(oracle.table, price)
    best = Result.of_fixed(test, price, ideal.best_fixed)
    matched = next(iter(_featured(results)), best)
    mix, policies = scores.random_mix(test, price, matched.mean(matched.tokens)), {}
    for result in chain((Result.of_fixed(test, price, mode) for mode in test.modes), [mix], results.values()):
        own_orders = orders if result.table is test else orders_within(orders, test.rows_of(result.table.ids))
        policies[result.name] = scores.score(result, own_orders, by_source)
    policies["random_mix"]["same_cost_as"] = matched.name
    bracket, floor = oracle.bracket(price), policies[best.name]["utility"]
    low = None if bracket["low"] is None else max(bracket["low"] - floor, 0.0)
    return PriceReport(
        price=price,
        best_fixed=best.name,
        oracle=bracket,
        headroom=Bracket(low=low, high=max(bracket["high"] - floor, 0.0)),
        hindsight={"accuracy": ideal.mean(ideal.success), "tokens": ideal.mean(ideal.tokens)},
        best_mode_share=ideal.mode_share(),
        policies=policies,
        differences=scores.differences(results),
    )
