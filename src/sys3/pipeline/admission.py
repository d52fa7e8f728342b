"""Tries every mode on a few training problems, so that the full collection pays only for those that earn it."""

import shutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from sys3.core.modes import AS_SERVED
from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder
from sys3.core.storage import fingerprint, locked, read_json_or_nothing, replacing, write_json
from sys3.errors import UserError
from sys3.labels.rules import training_grid
from sys3.outcomes.identity import solver_key
from sys3.outcomes.journal import JOURNAL_FOLDER
from sys3.outcomes.table import without_completions
from sys3.pipeline.recipe import RunConfig
from sys3.problems.splits import load_problems

if TYPE_CHECKING:
    from sys3.harness.admission import Admission

C = TypeVar("C", bound=RunConfig)


def judge_modes(recipe: RunConfig, folder: RunFolder) -> tuple[list["Admission"], str]:
    """What `sys3 modes` makes of a folder's table, and the same for people."""
    from sys3.harness.admission import admission_text, admit_modes

    # The baseline is kept in any case, and must not take the place of a mode that can be taught.
    outcomes = [outcome for outcome in without_completions(folder.outcomes) if outcome.mode != AS_SERVED]
    notes: list[str] = []
    prices, grouped = training_grid(outcomes, recipe)[0], recipe.group_by_template is not False
    lines = admit_modes(outcomes, prices, recipe.folds, recipe.seed, notes, grouped)
    return lines, "\n".join([admission_text(lines), *notes])


def _trial(recipe: C) -> C:
    limits = (recipe.admission_problems, recipe.max_train_problems)
    return recipe.model_copy(
        update={
            "output_dir": RunFolder.of(recipe).path / "admission",
            "max_train_problems": min(limit for limit in limits if limit is not None),
            "max_validation_problems": 0,
            "max_test_problems": 0,
            "adaptive": False,
            "train_modes": [],
            "admission_problems": 0,
            "grpo_only_share": 0,
            "demo_solver_steps": 0,
        }
    )


def _hand_over_samples(trial: RunFolder, run: RunFolder) -> None:
    """The full collection then does not pay for them again. The name sorts after a run's own, which stand."""
    for path in [] if run.outcomes.exists() else (trial.path / JOURNAL_FOLDER).glob("*.jsonl"):
        with replacing(run.path / JOURNAL_FOLDER / f"tried-{path.name}") as copy:
            shutil.copyfile(path, copy)


def _at_least_two(lines: Sequence["Admission"]) -> list[str]:
    admitted = [line["mode"] for line in lines if line["admitted"]]
    if len(admitted) < 2:
        admitted.append(max(lines[1:], key=lambda line: (line["gain"], line["high"]))["mode"])
        warn(
            f"no mode is shown to add to '{admitted[0]}'. A choice needs two, so '{admitted[1]}' stays as well. "
            "More admission_problems would show a smaller gain."
        )
    return admitted


def _named_by_other_keys(recipe: RunConfig) -> set[str | None]:
    fixed = [recipe.baseline or "", *(name for name in recipe.policies if name.startswith("fixed:"))]
    fixed_modes = (name.removeprefix("fixed:").partition("@")[0] for name in fixed)
    return {recipe.agreement_mode, *recipe.train_modes, *fixed_modes}


def admit(recipe: C, collect: Callable[[C], None]) -> C:
    """The recipe with only the admitted modes. They are chosen once, unless what they were tried on changes."""
    if not recipe.admission_problems or not recipe.choices:
        return recipe
    run, trial, listed = RunFolder.of(recipe), _trial(recipe), [mode.name for mode in recipe.modes]
    problems = [(p.messages, p.answer) for p in load_problems(trial)]
    if not problems:
        raise UserError("admission_problems needs training problems, and there are none.")
    inputs = fingerprint(solver_key(recipe), recipe.model_dump(include={"modes", "prices", "k"}), problems)
    stored = read_json_or_nothing(run.admission)
    record = stored
    if stored.get("inputs") != inputs:
        if recipe.num_shards > 1:
            raise UserError(
                "shards cannot choose the modes. Use `sys3 run`, which shards over num_processes GPUs, or run "
                "`sys3 collect` without num_shards until it has named the admitted modes."
            )
        note(f"Trying {len(listed)} modes on {len(problems):,} training problems.")
        collect(trial)
        lines, text = judge_modes(trial, RunFolder.of(trial))
        note(text)
        record = {"inputs": inputs, "listed": listed, "modes": _at_least_two(lines), "gains": lines}
    kept = {*record["modes"], *_named_by_other_keys(recipe)}
    record = record | {"modes": [name for name in listed if name in kept]}
    if record != stored:
        with locked(run.path):
            _hand_over_samples(RunFolder.of(trial), run)
            write_json(run.admission, record)
    note(f"The run's modes are {', '.join(record['modes'])}, as {run.admission} records.")
    return recipe.with_admitted_modes(run)
