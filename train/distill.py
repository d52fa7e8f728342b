"""Distill: shorten the SFT model's thinking, and hold its answers to general prompts to its base's.

    accelerate launch train/distill.py --config RECIPE [--key value ...]

It needs no gold answers (sys3.training.distill). The result is OUTPUT_DIR/distill/model. Where no teacher is
better than the model and the model has not drifted, there is no result, and GRPO starts from SFT's.
"""

import sys
from collections.abc import Sequence

from sys3.core.processes import die_with_launcher
from sys3.core.progress import note
from sys3.core.run_folder import Stage
from sys3.errors import exit_on_user_error
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.stages import train_stage


def train(recipe: Recipe, stage: Stage) -> None:
    from sys3.labels.examples import run_manifest
    from sys3.training.arguments import distill_arguments
    from sys3.training.distill import DistillTrainer, NothingToTeach
    from sys3.training.on_policy import build_trainer, keep_best
    from sys3.training.resumable import training_stage

    manifest, args = run_manifest(recipe), distill_arguments(recipe)
    with training_stage(recipe, stage):
        trainer = build_trainer(recipe, manifest, args, DistillTrainer)
        try:
            checkpoints = trainer.fit(stage, recipe.save_minutes, recipe.deadline)
        except NothingToTeach:
            drift = (
                "SFT had not changed its other answers much"
                if trainer.anchor
                else "its other answers are not anchored"
            )
            remark = f"Nothing was distilled: asking the model to think briefly was not shown to help, and {drift}."
            if trainer.is_world_process_zero():
                note(remark)
                stage.skip(note=remark)
            return
        if trainer.is_world_process_zero():
            # Taking it further later would have GRPO start again, so a stage cut by max_hours counts as done.
            keep_best(recipe, manifest, stage, checkpoints, done=True)


def main(argv: Sequence[str]) -> None:
    train_stage("distill", train, argv)


if __name__ == "__main__":
    die_with_launcher()
    with exit_on_user_error():
        main(sys.argv[1:])
