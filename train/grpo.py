"""GRPO: optimise correct − price × tokens, starting from the model that distill or SFT left.

    accelerate launch train/grpo.py --config RECIPE [--key value ...]

It departs from the textbook so that the price keeps its meaning: advantages are not divided by the
group's deviation, and the loss has a constant divisor (sys3.config.stages). A reply that names no
mode, or is cut off at its cap, is wrong and still pays. The checkpoint that is best on validation
problems becomes OUTPUT_DIR/grpo/model.
"""

import sys
from collections.abc import Sequence

from sys3.core.processes import die_with_launcher
from sys3.core.run_folder import Stage
from sys3.errors import exit_on_user_error
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.stages import train_stage


def train(recipe: Recipe, stage: Stage) -> None:
    from sys3.engines.local import dtype_name
    from sys3.labels.examples import run_manifest
    from sys3.training.arguments import grpo_arguments
    from sys3.training.grpo import PricedGRPOTrainer
    from sys3.training.on_policy import build_trainer, keep_best
    from sys3.training.resumable import training_stage
    from sys3.training.validation import Guards, Rounding

    manifest, args = run_manifest(recipe), grpo_arguments(recipe)
    # It can refuse, and should before an earlier result is set aside.
    PricedGRPOTrainer.training_problems(recipe)
    with training_stage(recipe, stage):
        trainer = build_trainer(recipe, manifest, args)
        trainer.add_callback(Guards())
        trainer.add_callback(Rounding(stage.folder, dtype_name(recipe)))
        checkpoints = trainer.fit(stage, recipe.save_minutes, recipe.deadline)
        if trainer.is_world_process_zero():
            keep_best(
                recipe, manifest, stage, checkpoints, done=checkpoints[-1].step >= trainer.state.max_steps
            )
            print(stage.folder.model("grpo"))


def main(argv: Sequence[str]) -> None:
    train_stage("grpo", train, argv)


if __name__ == "__main__":
    die_with_launcher()
    with exit_on_user_error():
        main(sys.argv[1:])
