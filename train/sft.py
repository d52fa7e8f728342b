"""SFT: teach the model to open its reply with the labelled mode's head, then solve in that mode.

    accelerate launch train/sft.py --config RECIPE [--key value ...]

Input: a problem and a price. Target: the head, then a correct sample of that mode. It departs from plain SFT in
its loss, which weights each row's head apart from its solution (sys3.training.sft). The result is
OUTPUT_DIR/sft/model: an adapter in the native format, and a merged model in the tagged one, because vLLM cannot
load an adapter that has new tokens.
"""

import sys
from collections.abc import Sequence

from sys3.core.processes import die_with_launcher
from sys3.core.run_folder import Stage
from sys3.core.storage import fingerprint
from sys3.errors import exit_on_user_error
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.stages import train_stage


def train(recipe: Recipe, stage: Stage) -> None:
    from accelerate.utils import release_memory
    from datasets import concatenate_datasets

    from sys3.labels.examples import run_manifest, verified_examples
    from sys3.problems.rounds import saved_problems
    from sys3.training.arguments import sft_arguments
    from sys3.training.merge import save_stage_model
    from sys3.training.resumable import training_stage
    from sys3.training.sft import ModeSFTTrainer, check_sft_model, general_rows, load_starting_model, sft_rows

    folder, manifest, args = stage.folder, run_manifest(recipe), sft_arguments(recipe)
    examples, problems, had_ended = (
        verified_examples(recipe),
        saved_problems(folder, "train"),
        stage.has_ended,
    )
    with training_stage(recipe, stage):
        model, tokenizer = load_starting_model(recipe, manifest)
        rows = sft_rows(
            examples, problems, tokenizer, manifest, recipe.max_prompt_tokens, recipe.taught_reply_tokens
        )
        trainer = ModeSFTTrainer(
            model,
            args,
            train_dataset=concatenate_datasets([rows, general_rows(recipe, tokenizer, manifest)]),
            processing_class=tokenizer,
            mode_loss_weight=recipe.mode_loss_weight,
        )
        last = trainer.fit(stage, recipe.save_minutes, recipe.deadline)[-1]
        if trainer.is_world_process_zero():
            save_stage_model(recipe, manifest, "sft", last.path, folder.model("sft"))
            if recipe.sft_check_replies and not had_ended:
                del model, trainer
                release_memory()
                check_sft_model(recipe, manifest)
            stage.finish(fingerprint(stage.inputs, last.identity), step=last.step)
            print(folder.model("sft"))


def main(argv: Sequence[str]) -> None:
    train_stage("sft", train, argv)


if __name__ == "__main__":
    die_with_launcher()
    with exit_on_user_error():
        main(sys.argv[1:])
