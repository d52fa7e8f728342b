"""The regret harness: how much of the gap between the best fixed mode and the oracle does a policy close?

    python eval/regret.py --config RECIPE                   the model that each of a run's stages kept
    python eval/regret.py --model RUN_OR_CHECKPOINT_OR_URL  any trained models, compared in pairs
    python eval/regret.py --config OTHER_RUN/config.yaml --model EXPORT     on another run's test problems
    python eval/regret.py --model RUN --outcomes runs/audit     beside an audit's settings, on its requests
    python eval/regret.py --outcomes TABLE --prices P ... --output_dir D    baselines only, with no torch

Baselines and the oracle come from the base model's outcome table. A trained model is scored twice on
the test problems: by its own free replies, and by its choices against its own forced-mode table.
"""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sys3.config.stages import STAGES
from sys3.core.manifest import Manifest, trained_folder
from sys3.core.modes import AS_SERVED
from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder
from sys3.core.storage import fingerprint, model_identity, read_json_or_nothing, write_json
from sys3.errors import UserError, exit_on_user_error
from sys3.harness.checkpoints import LOOKS, AccuracyFloor, checkpoint_outcomes, store_shard
from sys3.harness.comparison import write_per_problem
from sys3.harness.evaluation import evaluate
from sys3.harness.page import write_report
from sys3.harness.regression import add_regression
from sys3.harness.saving import Saver
from sys3.harness.splits import split_outcomes
from sys3.harness.tables import print_report
from sys3.labels.examples import labelled_manifest
from sys3.outcomes.journal import collection_lock
from sys3.outcomes.table import spooled_outcomes, without_completions
from sys3.pipeline.candidates import (
    Candidate,
    EvalSettings,
    add_comparison,
    enclosing_run,
    fair_problems,
    find_candidates,
    in_audit_modes,
    is_exported,
    is_url,
    previous_model,
    round_notes,
    run_of_table,
    served_model,
    shipped,
    stage_results,
    with_keys_of_run,
)
from sys3.pipeline.loader import build_recipe, is_a_runs_config, parse_flags, read_arguments, read_config
from sys3.pipeline.regression import check_regression, regression_prompts
from sys3.pipeline.reply_format import with_heads
from sys3.pipeline.speed import measure_speed, speed_text
from sys3.policies.stopping import fixed_index
from sys3.problems.rounds import run_of, seen_before
from sys3.rollout.machine import Rollout
from sys3.serving.estimates import ESTIMATES_FILE, write_estimates
from sys3.training.export import follow_report, publish_adapter, scored_as
from sys3.types import CheckpointOutcomes, Outcome, Problem


def _beside_an_audit(settings: EvalSettings, names_a_baseline: bool) -> EvalSettings:
    """An audit's baseline is the model as served, and its table has none of a trained model's modes to force."""
    baseline = settings.baseline if names_a_baseline else AS_SERVED
    return settings.model_copy(update={"baseline": baseline, "routing_k": 0}) if settings.audit else settings


def read_settings(argv: Sequence[str]) -> tuple[EvalSettings, RunFolder | None]:
    """The settings, and the run that is being scored, whose own config applies when no other is given."""
    values, overrides = read_arguments(EvalSettings, argv)
    settings = build_recipe(EvalSettings, values, overrides)
    if (table := settings.outcomes) and not settings.model:
        home, folder = run_of_table(table), settings.output_dir
        if home and "output_dir" not in overrides and (folder or home.path).resolve() == home.path.resolve():
            # The run's own report stays as it is.
            settings = settings.model_copy(update={"output_dir": home.path / "eval"})
        settings = with_keys_of_run(settings, table)
        return _beside_an_audit(settings, settings.baseline is not None), None
    named = [RunFolder(Path(path)) for path in (settings.output_dir, values.get("output_dir")) if path]
    # A run's own config asks for that run's problems, wherever the model was trained.
    config = Path(parse_flags(argv).get("config") or "")
    asked = RunFolder(config.parent) if settings.model and is_a_runs_config(config) else None
    runs = [asked, *map(enclosing_run, settings.model), *named]
    run = next((run for run in runs if run and run.exists), None)
    if run and not values:
        settings = build_recipe(EvalSettings, read_config(str(run.config)), overrides)
    if run and settings.model and "output_dir" not in overrides:
        # The run's own report stays as it is.
        settings = settings.model_copy(update={"output_dir": run.path / "eval"})
    settings = _beside_an_audit(settings, "baseline" in overrides)
    if any(map(is_url, settings.model)):
        settings = with_heads(settings)
    return settings.with_admitted_modes(run) if run else settings, run


def subject(settings: EvalSettings, run: RunFolder | None) -> tuple[str, str]:
    """The names of the base model and the data, without this machine's folders."""

    def named(source: object) -> str:
        path = Path(str(source))
        if trained_folder(str(source)) and (home := run_of(path)):
            return str(path.resolve().relative_to(home.path.parent))
        return path.name if path.is_absolute() or path.exists() else str(source)

    model = named(settings.model_name_or_path) if run and settings.model_name_or_path else ""
    if settings.outcomes:
        return model, named(settings.outcomes)

    def data_of(recipe: EvalSettings) -> str:
        return ", ".join(named(source.path) for source in recipe.test_data or recipe.data)

    given = data = data_of(settings)
    if run and given:
        with suppress(UserError):
            data = data_of(build_recipe(EvalSettings, read_config(str(run.config)), {})) or given
    if data != given:
        warn(
            f"this scores the problems that the run collected, from {data}. To score {given}, run sys3 collect "
            "on it in a new folder, then sys3 eval --config NEW/config.yaml --model EXPORT."
        )
    return model, data


def gpu_hours(settings: EvalSettings, run: RunFolder | None) -> float | None:
    """What `sys3 run` took to collect and train."""
    if not run or not (timings := run.path / "timings.json").is_file():
        return None
    seconds = read_json_or_nothing(timings)
    return sum(seconds.get(stage, 0) for stage in ("collect", *STAGES)) * settings.num_processes / 3600


def store_of(candidate: Candidate, settings: EvalSettings) -> Path:
    key = scored_as(candidate.identity, settings)
    key = fingerprint(key, model_identity(settings.quantised_model)) if settings.quantised_model else key
    return RunFolder.of(settings).path / "replies" / f"{key}.jsonl"


def in_turn(
    candidates: Sequence[Candidate], settings: EvalSettings, later: int = 0
) -> Iterator[tuple[Candidate, float]]:
    """Each model, with the time by which it must be scored: its even share of what is left.

    `later` more models are scored afterwards, and get their shares too.
    """
    for number, candidate in enumerate(candidates):
        yield candidate, time.time() + (settings.deadline - time.time()) / (len(candidates) + later - number)


def generate_shard(
    settings: EvalSettings, candidates: Sequence[Candidate], problems: Sequence[Problem], later: int = 0
) -> None:
    if not (candidates and all(candidate.identity for candidate in candidates)):
        raise UserError("num_shards is for scoring trained models that are on disk.")
    shard = settings.shard_index, settings.num_shards
    for each, until in in_turn(candidates, settings, later):
        engine = partial(each.open, settings)
        store_shard(
            each.name, problems, each.manifest, settings, engine, store_of(each, settings), shard, until
        )


def accuracy_floor(
    outcomes: Sequence[Outcome], problems: int, settings: EvalSettings
) -> AccuracyFloor | None:
    """None where scoring cannot end early. A baseline that is not named is only chosen afterwards."""
    if settings.baseline is None or problems <= LOOKS[0]:
        return None
    table = split_outcomes(outcomes, settings).scored
    return AccuracyFloor(
        table, fixed_index(table, settings.baseline, "the baseline"), settings.max_accuracy_drop
    )


def scored(
    candidate: Candidate,
    settings: EvalSettings,
    problems: Sequence[Problem],
    until: float,
    floor: AccuracyFloor | None = None,
) -> list[CheckpointOutcomes]:
    found = checkpoint_outcomes(
        candidate.name,
        problems,
        candidate.manifest,
        settings,
        partial(candidate.open, settings),
        store=store_of(candidate, settings) if candidate.identity else None,
        stock=is_url(candidate.location),
        until=until,
        floor=floor,
    )
    if settings.audit:
        found = [in_audit_modes(each, candidate.manifest) for each in found]
    adapter_price = candidate.manifest.headline_price if candidate.manifest.is_native else None
    return [replace(each, validation_step=candidate.step, adapter_price=adapter_price) for each in found]


def speed_notes(model: Candidate, settings: EvalSettings, problems: Sequence[Problem]) -> list[str]:
    """For an adapter at a URL, what it saves in time on that server. The figures also go to speed.json."""
    if not (is_url(model.location) and model.manifest.is_native and settings.speed_requests):
        return []
    served = served_model(model.location, settings.served_name)
    if served.base is None:
        return []
    price = model.manifest.headline_price
    chosen = random.Random(settings.seed).sample(problems, min(len(problems), settings.speed_requests))
    requests = [Rollout.of_problem(problem, model.manifest, price).prompt for problem in chosen]
    base, adapter = (
        measure_speed(settings.at_url(model.location, name), requests) for name in (served.base, served.name)
    )
    write_json(
        RunFolder.of(settings).path / "speed.json",
        {"requests": len(requests), "base": base, "adapter": adapter},
    )
    return [speed_text(base, adapter, len(requests), settings.max_concurrency)]


def store_estimates(exported: CheckpointOutcomes, run: RunFolder) -> None:
    """For the gateway's think-or-answer, from the exported model's replies in each mode."""
    # A lone mode is never forced. With several, the model's own choices would flatter the cheap ones.
    by_price = exported.forced if Manifest.load(run.export).choices else exported.free
    replies = next(iter(by_price.values()), ())
    for folder in filter(Path.is_dir, (run.export, run.export / "adapter")):
        # Scoring the same weights again must not change what a gateway serves.
        if not read_json_or_nothing(folder / ESTIMATES_FILE):
            write_estimates(replies, folder)


def main(argv: Sequence[str]) -> None:
    settings, run = read_settings(argv)
    table = settings.outcomes or (run and run.collected(run.outcomes))
    if not table:
        raise UserError(
            "there is no outcome table to score. Give --outcomes FILE, or a run that has collected one."
        )
    if (home := RunFolder(table.parent)).recorded_length(table):
        home.collected(table)
    output, names = RunFolder.of(settings).path, subject(settings, run)
    outcomes = list(without_completions(table)) if settings.num_shards > 1 else spooled_outcomes(table)

    manifest = labelled_manifest(settings, run) if run else None
    candidates = find_candidates(settings.model, run, manifest)
    if run and not settings.model:
        candidates = stage_results(run)
    if candidates:
        settings = settings.at_prices_of(
            candidates[-1].manifest.prices, candidates[-1].manifest.headline_price
        )

    with collection_lock(output, settings.shard_index, settings.num_shards):
        problems = fair_problems(settings, run, outcomes, candidates) if candidates else []
        previous = previous_model(settings, run) if run and candidates and not settings.model else None
        if settings.num_shards > 1:
            generate_shard(settings, candidates, problems, bool(previous))
            if previous:
                generate_shard(previous.settings, [previous.candidate], problems)
            note("When every shard has ended, run sys3 eval without num_shards to write the report.")
            return
        model = shipped(candidates, run, settings) if candidates else None
        general = regression_prompts(settings) if model else []
        keys = {candidate.name: scored_as(candidate.identity, settings) for candidate in candidates}
        floor = accuracy_floor(outcomes, len(problems), settings)
        checkpoints = [
            each
            for candidate, until in in_turn(candidates, settings, bool(previous))
            for each in scored(candidate, settings, problems, until, floor)
        ]
        if run and run.metrics.exists() and run.is_cut(run.metrics):
            warn(f"{run.metrics} is cut short, so the report lacks some of training's validation figures.")
        progress = (
            [row for row in run.logged() if (row["stage"], row["split"]) == ("grpo", "validation")]
            if run
            else []
        )
        is_later_round = run and not settings.outcomes and seen_before(run).rounds
        report = evaluate(
            outcomes,
            settings,
            checkpoints,
            progress,
            gpu_hours=gpu_hours(settings, run),
            table_of="previous" if is_later_round else "base",
            shipped=model.name if model else None,
            saver=Saver(settings.solver_of(table), output),
        )
        report["scored_as"] = keys
        report["scored_on"] = {
            each.name: len({reply.id for replies in each.free.values() for reply in replies})
            for each in checkpoints
        }
        report["model"], report["data"] = names
        report["notes"] += [note for candidate in candidates for note in candidate.notes]
        report["notes"] += round_notes(settings, run) if run and is_later_round else []
        before = scored(*previous, problems, settings.deadline) if previous else []
        write_per_problem(output, [*before, *checkpoints], problems, settings.group_by_template is not False)
        if run and previous and model:
            add_comparison(report, previous, model.name, run, output)
        if model:
            price = report["recommendation"]["model_price"]
            if price is None or model.manifest.is_native:
                price = model.manifest.headline_price
            elif settings.names_a_target and run and run.path == output and is_exported(model, run, settings):
                report["default_price"] = price
            add_regression(report, check_regression(settings, model, general, price))
            report["notes"] += speed_notes(model, settings, problems)
        write_report(report, output)
        if run and run.path == output and run.export.exists():
            follow_report(run.export, run)
            if model and is_exported(model, run, settings):
                store_estimates(next(each for each in checkpoints if each.name == model.name), run)
            publish_adapter(run)
    print_report(report)
    print(f"\n{output / 'report.html'}")


if __name__ == "__main__":
    with exit_on_user_error():
        main(sys.argv[1:])
