"""Runs every stage of a recipe in order, in full or as a small pilot that estimates the full run."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import yaml

from sys3.config.harness import check_baseline
from sys3.config.stages import ENDS_BY, TRAINING_STAGES
from sys3.config.training import DEADLINE_VARIABLE, check_rollout_engine, planned_steps, problems_of
from sys3.core.manifest import trained_folder
from sys3.core.processes import run_children
from sys3.core.progress import note
from sys3.core.run_folder import RunFolder
from sys3.core.storage import locked, read_json, read_json_or_nothing, write_json
from sys3.errors import UserError
from sys3.harness.intervals import detectable_gain
from sys3.harness.regression import general_prompts
from sys3.harness.report import Report, Score, headline, table_of
from sys3.outcomes.table import without_completions
from sys3.pipeline.admission import admit, judge_modes
from sys3.pipeline.demo import prepare_demo_inputs
from sys3.pipeline.estimates import fitted_to, summary
from sys3.pipeline.launch import run_here, training_command
from sys3.pipeline.recipe import RunConfig
from sys3.pipeline.regression import regression_prompts
from sys3.pipeline.stages import collect_stage, export_stage, label_stage, pending_stage
from sys3.pipeline.survey import survey, visible_cards
from sys3.problems.splits import load_problems
from sys3.types import Split

SYS3 = [sys.executable, "-m", "sys3"]


def _needs_own_process(recipe: RunConfig) -> bool:
    """Whether each stage runs in a new process. Otherwise the stages share one, and import the libraries once."""
    import torch

    on_vllm = recipe.engine == "vllm" or recipe.grpo.get("use_vllm")
    return bool(on_vllm or recipe.num_processes > 1 or torch.cuda.is_available())


class _Pipeline:
    def __init__(self, recipe: RunConfig, config: Path) -> None:
        self.file, self.config = config, ["--config", str(config)]
        if recipe.same_model is not None:
            # same_model is never saved in a config, so it is passed on as a flag.
            self.config.append(f"--same_model={recipe.same_model}")
        self.use(recipe)

    def use(self, recipe: RunConfig) -> None:
        self.recipe = recipe
        self.file.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))

    def run(self, command: Sequence[str], here: Callable[[], None], to_stdout: bool = False) -> None:
        if _needs_own_process(self.recipe):
            run_children([([*command, *self.config], {})], to_stdout)
        else:
            with redirect_stdout(sys.stdout if to_stdout else sys.stderr):
                here()

    def shard(self, stage: str) -> None:
        """Generates the stage's replies on every GPU, where one engine would not use them all."""
        shards = self.recipe.num_processes
        if shards == 1 or "tensor_parallel_size" in self.recipe.vllm_kwargs:
            return
        command = [*SYS3, stage, *self.config, "--num_shards", str(shards), "--shard_index"]
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(shards)))).split(",")
        run_children(
            [([*command, str(n)], {"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]}) for n in range(shards)]
        )
        # The shards have had the stage's time, so the call that joins their replies adds none.
        os.environ[DEADLINE_VARIABLE] = "0"

    def collect(self) -> None:
        self.use(admit(self.recipe, lambda trial: _Pipeline(trial, self.file.with_stem("trial")).collect()))
        if self.recipe.engine != "openai":
            self.shard("collect")
        self.run([*SYS3, "collect", f"--regrade={self.recipe.regrade}"], partial(collect_stage, self.recipe))

    def evaluate(self) -> None:
        self.shard("eval")
        self.run([*SYS3, "eval"], partial(run_here, "eval/regret.py", self.config), to_stdout=True)

    def train(self, stage: str) -> None:
        if pending_stage(self.recipe, stage):
            self.run(
                training_command(stage, self.recipe), partial(run_here, f"train/{stage}.py", self.config)
            )

    def label(self) -> None:
        # Standard output is for the report alone.
        with redirect_stdout(sys.stderr):
            label_stage(self.recipe)

    def stages(self) -> dict[str, Callable[[], None]]:
        solver = {"solver": lambda: prepare_demo_inputs(self.recipe)} if self.recipe.demo_solver_steps else {}
        return solver | {
            "collect": self.collect,
            "label": self.label,
            **{stage: partial(self.train, stage) for stage in TRAINING_STAGES},
            # A merge leaves its process holding the memory of a whole model, which evaluation needs.
            "export": lambda: self.run([*SYS3, "export"], partial(export_stage, self.recipe)),
            "eval": self.evaluate,
        }


def run_pipeline(recipe: RunConfig) -> dict[str, float]:
    """Returns the seconds that each finished stage has taken, over all calls on this folder."""
    from accelerate.utils import patch_environment

    folder, started = RunFolder.of(recipe), time.time()
    if recipe.num_shards > 1:
        raise UserError(
            "num_shards is for `sys3 collect` and `sys3 eval`. `sys3 run` shards over num_processes GPUs by itself."
        )
    if not recipe.data:
        raise UserError("'data' is required: a file of problems, or a data set's name.")
    check_baseline(recipe, [mode.name for mode in recipe.modes])
    regression_prompts(recipe)
    general_prompts(recipe.anchor_data, recipe.skip_bad_rows)
    check_rollout_engine(recipe)
    training_command("sft", recipe)
    if trained_folder(recipe.model_name_or_path):
        note(
            f"Training {recipe.model_name_or_path} again, in {folder.path}; {folder.config} will list every key."
        )
    if recipe.fit_to_card:
        if (cards := visible_cards()) and (work := survey(recipe)[0]):
            recipe = fitted_to(min(cards[: recipe.num_processes], key=lambda card: card.memory), recipe, work)
        note(summary(recipe))
    timings = folder.path / "timings.json"
    with locked(folder.path, "pipeline"), tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "recipe.yaml"
        seconds = read_json_or_nothing(timings)
        for name, stage in _Pipeline(recipe, config).stages().items():
            note(f"== {name}")
            began = time.monotonic()
            deadline = started + 3600 * (recipe.max_hours or 0) * ENDS_BY.get(name, 1)
            with patch_environment(**{DEADLINE_VARIABLE: deadline}):
                stage()
            seconds[name] = seconds.get(name, 0) + time.monotonic() - began
            write_json(timings, seconds)
    return seconds


PROBLEMS: dict[Split, int] = {"train": 100, "validation": 20, "test": 80}
MAX_STEPS = {"sft": 30, "distill": 3, "grpo": 3}


def _hours(
    recipe: RunConfig, pilot: RunFolder, seconds: Mapping[str, float], full: Counter[Any], prices: int
) -> None:
    collected = full.total() - full["train"] + problems_of(recipe, "collect", full["train"])
    sampled = len({row.id for row in without_completions(pilot.outcomes)})
    growth = {"collect": collected / sampled, "eval": full["test"] / min(PROBLEMS["test"], full["test"])}
    estimate = {stage: taken * growth.get(stage, 1) for stage, taken in seconds.items()}
    rows = [row for row in pilot.logged() if row["split"] == "train"]
    sft = next(row for row in reversed(rows) if row["stage"] == "sft" and "train_runtime" in row)
    per_step = {"sft": sft["train_runtime"] / sft["step"]}
    for stage in {row["stage"] for row in rows if "step_time" in row}:
        per_step[stage] = fmean(
            row["step_time"] for row in rows if row["stage"] == stage and "step_time" in row
        )
    for stage, taken in per_step.items():
        estimate[stage] += taken * planned_steps(recipe, stage, full["train"], prices)
    print(f"\n{'stage':<8} {'pilot hours':>12} {'full run, estimated':>20}")
    for stage in [*seconds, "total"]:
        measured, whole = (table.get(stage, sum(table.values())) / 3600 for table in (seconds, estimate))
        print(f"{stage:<8} {measured:>12.3f} {whole:>20.2f}")
    print("The estimates for collect and eval scale start-up time too, so they run high.")


def print_power(scores: Mapping[str, Score], problems: int) -> None:
    """A barely trained model's gain is far noisier than a router's, so the two are never one figure."""
    kinds = {
        "policy": "by routing on the outcome table",
        "checkpoint": "end to end, or less once the model is steadier than the pilot's",
    }
    for kind, how in kinds.items():
        if sd := max((score["gain"]["sd"] for score in scores.values() if score["kind"] == kind), default=0):
            gain = detectable_gain(sd, problems)
            print(
                f"The full test split of {problems:,} problems could detect a gain of about {gain:.3f} {how}."
            )


def _print_admission(recipe: RunConfig, pilot: RunFolder) -> None:
    try:
        print(f"\n{judge_modes(recipe, pilot)[1]}")
    except UserError as error:
        print(f"\nThe pilot cannot tell which modes earn their place: {error}")
    if recipe.admission_problems:
        print(
            "The full run tries the modes again, and pays for the admitted ones; the hours above count all."
        )
    else:
        print(
            "So few problems show only large gains. admission_problems tries more, and drops the other modes."
        )


def run_pilot(recipe: RunConfig) -> None:
    prepare_demo_inputs(recipe)
    recipe = recipe.model_copy(update={"demo_solver_steps": 0})
    full = Counter(problem.split for problem in load_problems(recipe))
    pilot = RunFolder(RunFolder.of(recipe).path / "pilot")
    smaller: dict[str, Any] = {f"max_{split}_problems": min(n, full[split]) for split, n in PROBLEMS.items()}
    for stage, steps in MAX_STEPS.items():
        steps = min(steps, planned_steps(recipe, stage, full["train"], 1))
        smaller[stage] = getattr(recipe, stage) | {"max_steps": steps, "logging_steps": 1}
    # So few steps need not teach the mode tokens, and the later stages are still to be timed.
    smaller |= {"output_dir": pilot.path, "sft_check_replies": 0, "admission_problems": 0}
    # A share of so few problems might not fill a GRPO batch.
    smaller["grpo_only_share"] = 0
    seconds = run_pipeline(recipe.model_copy(update=smaller))

    report = cast(Report, read_json(pilot.path / "report.json"))
    _hours(recipe, pilot, seconds, full, len(report["prices"]))
    cut_off = ", ".join(f"{name} {mode['cut_off']:.0%}" for name, mode in report["modes"].items())
    print(f"\nReplies of the {table_of(report)} model cut off at their cap: {cut_off}.")
    headroom = headline(report)["headroom"]
    low = "at most" if headroom["low"] is None else f"{headroom['low']:.3f} to"
    print(
        f"The oracle's headroom over the best fixed mode at the headline price: {low} {headroom['high']:.3f}."
    )
    print_power(headline(report)["policies"], full["test"])
    print(
        "The pilot trains for a few steps only, so its own sft and grpo scores say nothing of the full run's."
    )
    if recipe.choices:
        _print_admission(recipe, pilot)
