"""The commands that run a recipe, whole or one stage at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from sys3.core.processes import run_children
from sys3.pipeline.demo.worlds import WORLDS
from sys3.pipeline.launch import run_here, training_command
from sys3.pipeline.loader import load_settings, load_stage_recipe, parse_flags
from sys3.pipeline.pilot import run_pilot
from sys3.pipeline.recipe import RunConfig
from sys3.pipeline.run import run_pipeline
from sys3.pipeline.stages import collect_stage, export_stage, label_stage


class CollectionSettings(RunConfig):
    """Sample the base model in every mode, grade the replies, and write OUTPUT_DIR/outcomes.jsonl."""

    chooses_modes = True


class RunSettings(CollectionSettings):
    """Collect, label, SFT, GRPO, export and evaluate. Run it again to continue where it stopped.

    One of TRL's keys applies to both trainers; --sft.KEY and --grpo.KEY apply to one.
    """

    pilot: bool = Field(False, exclude=True)
    """Take 200 problems through every stage, in OUTPUT_DIR/pilot, and estimate the full run."""


class DemoSettings(CollectionSettings):
    """The whole pipeline on a tiny Qwen3, on CPU, with no download. Every key of the demo recipe can be set."""


class ExportSettings(RunConfig):
    """Write OUTPUT_DIR/export from a finished stage."""

    stage: Literal["sft", "grpo"] = "grpo"
    """The stage whose model is exported."""


def run(argv: Sequence[str]) -> None:
    settings = load_settings(RunSettings, argv)
    (run_pilot if settings.pilot else run_pipeline)(settings)


def demo(argv: Sequence[str]) -> None:
    flags = parse_flags(argv) if "-h" not in argv else {}
    # A world that does not exist is refused with the other keys.
    world = WORLDS.get(str(flags.get("demo_world")), WORLDS["products"])
    run_pipeline(
        load_settings(DemoSettings, argv if "config" in flags else ["--config", world.recipe, *argv])
    )


def collect(argv: Sequence[str]) -> None:
    collect_stage(load_settings(CollectionSettings, argv))


def label(argv: Sequence[str]) -> None:
    label_stage(load_settings(RunConfig, argv))


def _train(stage: str, argv: Sequence[str]) -> None:
    recipe = load_stage_recipe(stage, argv)
    if recipe.num_processes == 1:
        run_here(f"train/{stage}.py", argv)
    else:
        run_children([([*training_command(stage, recipe), *argv], {})], to_stdout=True)


sft, grpo, evaluate = partial(_train, "sft"), partial(_train, "grpo"), partial(run_here, "eval/regret.py")


def export(argv: Sequence[str]) -> None:
    settings = load_settings(ExportSettings, argv)
    export_stage(settings, settings.stage)
