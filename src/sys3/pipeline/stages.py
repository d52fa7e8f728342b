"""Runs one stage of a recipe, and prints its summary."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rich import print as print_rich
from rich.table import Table

from sys3.core.manifest import trained_folder
from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder, Stage, read_stamp, record_run, set_aside
from sys3.core.storage import locked, require_intact
from sys3.engines.base import Engine, open_engine
from sys3.engines.tokens import refused_parameters
from sys3.engines.vllm import prepare_vllm_environment
from sys3.errors import UserError
from sys3.grading.base import has_real_score
from sys3.grading.scorer import load_scorer
from sys3.labels.examples import NEARLY_ALL, direct_mode, label_mix, label_run
from sys3.outcomes.collection import TimeLimit, check_collectable, collect
from sys3.outcomes.journal import collection_lock
from sys3.outcomes.table import without_completions
from sys3.pipeline.admission import admit
from sys3.pipeline.demo import prepare_demo_inputs
from sys3.pipeline.loader import load_stage_recipe, read_config
from sys3.pipeline.recipe import Recipe, RunConfig
from sys3.pipeline.reply_format import with_heads
from sys3.problems.rounds import record_previous, save_problems
from sys3.problems.splits import grpo_only, load_problems
from sys3.rollout.prompt_limits import check_prompt_lengths
from sys3.training.checkpoints import stage_of
from sys3.training.export import write_export
from sys3.types import Ending, FinishReason, Outcome, Problem

CUT_OFF_SHARE_TO_WARN_AT = 0.2


def _print_summary(outcomes: Iterable[Outcome]) -> None:
    by_mode = defaultdict(list)
    for outcome in outcomes:
        by_mode[outcome.mode].append(outcome)
    width = max(len("mode"), *map(len, by_mode))
    print(f"{'mode':<{width}}  {'samples':>9}  accuracy  {'tokens':>8}  cut off   forced")
    for mode, rows in by_mode.items():
        accuracy = sum(row.correct for row in rows) / len(rows)
        tokens = sum(row.tokens for row in rows) / len(rows)
        cut_off = sum(row.finish_reason == FinishReason.LENGTH for row in rows) / len(rows)
        forced = sum(row.ending == Ending.FORCED for row in rows) / len(rows)
        print(
            f"{mode:<{width}}  {len(rows):>9,}  {accuracy:>8.1%}  {tokens:>8.1f}  {cut_off:>7.1%}  {forced:>7.1%}"
        )
        if cut_off > CUT_OFF_SHARE_TO_WARN_AT:
            warn(f"{cut_off:.0%} of the '{mode}' replies reached its max_tokens, and count as wrong.")


def _that_the_engine_honours(recipe: RunConfig, problems: list[Problem]) -> list[Problem]:
    """Refuses before any work. A server is its own judge of what it can do."""
    if recipe.engine == "openai":
        return problems
    refused = {p.id: refused_parameters(recipe.engine, p.sampling, p.response_format) for p in problems}
    if counts := Counter(key for keys in refused.values() for key in keys):
        listed = ", ".join(f"{key} ({count:,})" for key, count in counts.most_common())
        message = f"some requests set what the {recipe.engine} engine cannot honour: {listed}."
        if not recipe.skip_bad_rows:
            raise UserError(f"{message} Set skip_bad_rows to leave them out, or use another engine.")
        warn(f"{message} They are left out, and the report does not cover them.")
    return [problem for problem in problems if not refused[problem.id]]


def collect_stage(recipe: RunConfig) -> None:
    prepare_demo_inputs(recipe)
    recipe = admit(with_heads(recipe), collect_stage)
    problems = _that_the_engine_honours(recipe, load_problems(recipe))
    folder = check_collectable(recipe, problems)
    if recipe.engine != "openai" and recipe.model_name_or_path:
        # A damaged model would pass for another one, and have everything collected anew.
        require_intact(Path(recipe.model_name_or_path).expanduser())
    counts = Counter(problem.split for problem in problems)
    note(f"{counts['train']:,} train, {counts['validation']:,} validation, {counts['test']:,} test problems")
    if uncollected := {problem.id: problem for problem in grpo_only(problems, recipe.grpo_only_share)}:
        note(f"{len(uncollected):,} of the training problems are left for GRPO.")
        load_scorer(recipe).check(uncollected.values())
    if taught := {problem.id: problem for problem in problems if problem.teach_answer}:
        note(
            f"{len(taught):,} training problems are not sampled: '{direct_mode(recipe)}' is taught their answers."
        )
        uncollected |= taught

    def start_engine() -> Engine:
        # Here, so that a run with nothing to collect loads no tokenizer.
        check_prompt_lengths(recipe, recipe.modes, problems)
        return open_engine(recipe, recipe.max_reply_tokens)

    with collection_lock(folder, recipe.shard_index, recipe.num_shards):
        if RunFolder(folder).config.exists() and read_config(str(RunFolder(folder).config)).get("grader"):
            # A run folder of the first release does not mark the rows that a user's grader scored.
            recipe = recipe.model_copy(update={"regrade": True})
        record_run(recipe)
        collected = collect(
            recipe,
            [p for p in problems if p.id not in uncollected],
            start_engine,
            TimeLimit(recipe.max_hours, recipe.deadline),
        )
        if recipe.num_shards == 1:
            record_previous(RunFolder(folder), trained_folder(recipe.model_name_or_path))
            # In their first order, since that says which problems are left for GRPO.
            kept = {problem.id: problem for problem in collected} | uncollected
            save_problems(RunFolder(folder), [kept[p.id] for p in problems if p.id in kept])
            _print_summary(without_completions(folder))


def _adapter_price(recipe: Recipe) -> float | None:
    """For a native run that names no price. An adapter serves one, so it is chosen before training."""
    if not (
        recipe.is_native and recipe.choices and recipe.prices == "auto" and recipe.headline_price is None
    ):
        return None
    folder = RunFolder.of(recipe)
    stamp = read_stamp(folder, "label")
    if Stage.of(folder, "label").is_current and stamp.get("max_accuracy_drop") == recipe.max_accuracy_drop:
        return stamp["headline_price"]
    from sys3.policies.router import shipping_price

    taught = {mode.name for mode in recipe.taught_modes}
    outcomes = [
        o for o in without_completions(folder.outcomes) if o.mode in taught and has_real_score(o.extra)
    ]
    price = shipping_price(outcomes, recipe.max_accuracy_drop, recipe.seed) if outcomes else None
    if price is None:
        warn("with no validation problems, max_accuracy_drop cannot set the adapter's price. Set `prices`.")
    return price


def label_stage(recipe: Recipe) -> None:
    recipe = with_heads(recipe)
    with locked(RunFolder.of(recipe).path):
        if price := _adapter_price(recipe):
            priced = recipe.model_copy(update={"headline_price": price})
            examples, manifest = label_run(priced, max_accuracy_drop=recipe.max_accuracy_drop)
        else:
            examples, manifest = label_run(recipe)
        record_run(recipe)
    names = [mode.name for mode in recipe.taught_modes]
    mix = label_mix(examples)
    table = Table(
        "price", *names, "no correct sample", title=f"Labels of {len(examples) // len(mix)} problems"
    )
    for price, shares in mix.items():
        unsolved = [example.solution is None for example in examples if example.price == price]
        cells = [*(shares.get(name, 0) for name in names), sum(unsolved) / len(unsolved)]
        table.add_row(f"{price:g}", *(f"{share:.1%}" for share in cells))
    print_rich(table)
    mode, share = max(mix[manifest.headline_price].items(), key=lambda item: item[1])
    if share >= NEARLY_ALL and recipe.choices and len(recipe.train_modes) != 1:
        warn(
            f"'{mode}' takes {share:.0%} of the labels at the headline price {manifest.headline_price:g}, so "
            "there is little to route. Try other prices, or problems of more varied difficulty."
        )


def _distills(recipe: Recipe) -> bool:
    if not (recipe.anchor_share or (recipe.is_native and recipe.brief_requests)):
        return False
    from sys3.training.distill import brief_requests
    from sys3.training.teachers import anchor_prompts

    return bool(brief_requests(recipe) or anchor_prompts(recipe))


def pending_stage(recipe: Recipe, name: str) -> Stage | None:
    """The training stage, unless it is done or has no part in this recipe."""
    folder = RunFolder.of(recipe)
    stage = stage_of(recipe, name)
    if stage.is_done:
        note(f"{name}: already done")
        return None
    if name == "distill" and not _distills(with_heads(recipe)):
        note("distill: this recipe has no request to be brief and no anchor that the model can read.")
        with suppress(FileNotFoundError):  # Several processes may get here together.
            if stage.path.exists():
                set_aside(folder, stage.path, name)
        return None
    return stage


def train_stage(name: str, train: Callable[[Recipe, Stage], None], argv: Sequence[str]) -> None:
    """The `main` of train/NAME.py."""
    recipe = load_stage_recipe(name, argv)
    prepare_vllm_environment()
    if stage := pending_stage(recipe, name):
        train(recipe, stage)


def export_stage(recipe: Recipe, stage: str = "grpo") -> None:
    folder = RunFolder.of(recipe)
    with locked(folder.path):
        write_export(recipe, stage)
    print(folder.adapter if folder.adapter.exists() else folder.export)
