"""The commands that check a recipe and run it, whole or one stage at a time."""

import os
import shutil
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from sys3.core.processes import run_children
from sys3.errors import UserError, printable
from sys3.pipeline.demo.worlds import WORLDS
from sys3.pipeline.doctor import examine
from sys3.pipeline.launch import run_here, training_command
from sys3.pipeline.loader import load_settings, load_stage_recipe, parse_flags
from sys3.pipeline.recipe import RunConfig
from sys3.pipeline.run import run_pilot, run_pipeline
from sys3.pipeline.stages import collect_stage, export_stage, label_stage
from sys3.pipeline.survey import named_card


class CollectionSettings(RunConfig):
    """Sample the base model in every mode, grade the replies, and write OUTPUT_DIR/outcomes.jsonl."""

    chooses_modes = True


class RunSettings(CollectionSettings):
    """Collect, label, SFT, distill, GRPO, export and evaluate. Run it again to continue where it stopped.

    One of TRL's keys applies to every trainer; --sft.KEY, --distill.KEY and --grpo.KEY apply to one.
    """

    pilot: bool = Field(False, exclude=True)
    """Take 200 problems through every stage, in OUTPUT_DIR/pilot, and estimate the full run."""


class DemoSettings(CollectionSettings):
    """The whole pipeline on a tiny Qwen3, on CPU, with no download. Every key of the demo recipe can be set."""


class ExportSettings(RunConfig):
    """Write OUTPUT_DIR/export from a finished stage."""

    stage: Literal["sft", "distill", "grpo"] = "grpo"
    """The stage whose model is exported."""


def run_command(argv: Sequence[str]) -> None:
    settings = load_settings(RunSettings, argv)
    (run_pilot if settings.pilot else run_pipeline)(settings)


def demo_command(argv: Sequence[str]) -> None:
    # A tiny model gains little from threads, and on a busy machine they make it twenty times slower.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    flags = parse_flags(argv) if "-h" not in argv else {}
    # A world that does not exist is refused with the other keys.
    world = WORLDS.get(str(flags.get("demo_world")), WORLDS["products"])
    run_pipeline(
        load_settings(DemoSettings, argv if "config" in flags else ["--config", world.recipe, *argv])
    )


def collect_command(argv: Sequence[str]) -> None:
    collect_stage(load_settings(CollectionSettings, argv))


def label_command(argv: Sequence[str]) -> None:
    label_stage(load_settings(RunConfig, argv))


def _train(stage: str, argv: Sequence[str]) -> None:
    recipe = load_stage_recipe(stage, argv)
    if recipe.num_processes == 1:
        run_here(f"train/{stage}.py", argv)
    else:
        run_children([([*training_command(stage, recipe), *argv], {})], to_stdout=True)


sft_command = partial(_train, "sft")
distill_command = partial(_train, "distill")
grpo_command = partial(_train, "grpo")
eval_command = partial(run_here, "eval/regret.py")


def export_command(argv: Sequence[str]) -> None:
    settings = load_settings(ExportSettings, argv)
    export_stage(settings, settings.stage)


class DoctorSettings(RunConfig):
    """Check a recipe against this machine, without loading weights. Exits with 2 if the run would fail."""

    gpu: str | None = None
    """Plan for this card instead of checking this machine: H200, H100, H100-NVL, H100-PCIe, H20, A100, L40S,
    A6000, 4090, 3090, A10 or L4."""


def doctor_command(argv: Sequence[str]) -> None:
    settings = load_settings(DoctorSettings, argv)
    findings = examine(settings, named_card(settings.gpu) if settings.gpu else None)
    width = max(60, shutil.get_terminal_size((120, 0)).columns)
    for finding in findings:
        label = f"{finding.level:<8} {finding.topic:<9} "
        lines = [finding.text, *([f"Change: {finding.fix}."] if finding.fix else [])]
        wrapped = [
            part
            for line in lines
            for part in textwrap.wrap(
                printable(line), width - len(label), break_long_words=False, break_on_hyphens=False
            )
        ]
        print(label + f"\n{' ' * len(label)}".join(wrapped))
    if failed := list(dict.fromkeys(finding.topic for finding in findings if finding.level == "error")):
        raise UserError(f"this recipe would not run as it is. See the errors on: {', '.join(failed)}.")
