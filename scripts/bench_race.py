"""Races GRPO objectives from one start, on equal rollout tokens and equal tuning.

    python scripts/bench_race.py runs [--worlds products dial] [--seeds 0 1 2 3 4]

There is one price, as in the published methods. The start is SFT on k = 1 labels: the cheapest mode that solved
the problem. Each objective gets four trials on the validation problems of a sixth seed of the first world: three
learning rates, then one change of its own at the best of them. Those settings are frozen before any test
problem or the second world is used. Run it again to continue.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from demo_variants import (
    SEEDS,
    demo_flags,
    load_engine,
    on_all_cores,
    over_seeds,
    print_table,
    recipe_of,
    remembered,
    score,
    sys3,
    variant_flags,
)
from race_objectives import OBJECTIVES, TokenBudget, single_mode
from transformers import PrinterCallback

from sys3.core.progress import note
from sys3.core.utility import utility
from sys3.data.labels.examples import run_regulator
from sys3.data.outcomes.table import read_outcomes
from sys3.data.problems.splits import load_problems
from sys3.engines.transformers import TransformersEngine
from sys3.pipeline.demo.prepare import prepare_demo_inputs
from sys3.pipeline.demo.worlds import WORLDS
from sys3.pipeline.loader import load_stage_recipe
from sys3.training.arguments import grpo_arguments
from sys3.training.grpo_stage import build_trainer

PRICE = 0.01
ROLLOUT_TOKENS = 48_000
TUNING_SEED = 10
LEARNING_RATES = (1e-4, 3e-4, 9e-4)
START_FLAGS = ["--k", 1, "--label_rule", "cheapest_correct", "--max_test_problems", 0]
START_FLAGS += ["--max_train_problems", 3000, "--mode_loss_weight", 1, "--sft.num_train_epochs", 2]
SHARED_FLAGS = {
    "per_device_train_batch_size": 48,
    "gradient_accumulation_steps": 2,
    # TokenBudget sets the rate and ends the run.
    "lr_scheduler_type": "constant",
    "max_steps": 100_000,
    "save_steps": 100_000,
    "checkpoint_problems": 0,
    "disable_tqdm": True,
}
PUBLISHED = ("textbook", "unscaled", "thinkless", "ada_grpo")


@dataclass(frozen=True)
class Start:
    """One seed of one world, after SFT on k = 1 labels."""

    runs: Path
    world: str
    seed: int

    @property
    def folder(self):
        return self.runs / "race" / f"{self.world}-{self.seed}"

    @cached_property
    def base(self):
        recipe = recipe_of(demo_flags(self.runs, self.seed, self.world))
        prepare_demo_inputs(recipe)
        return recipe

    @cached_property
    def flags(self):
        flags = variant_flags(self.base, self.folder, *START_FLAGS, "--prices", PRICE)
        if not (self.folder / "sft/model").exists():
            for stage in ("collect", "label", "sft"):
                sys3(stage, *flags)
        return flags

    @cached_property
    def regulator(self):
        return run_regulator(recipe_of(self.flags))

    @cached_property
    def best_fixed(self):
        """The index of the best mode on the training table."""
        modes = self.regulator.modes
        rows = [row for row in read_outcomes(self.folder) if row.split == "train"]

        def value(index):
            return fmean(utility(r.correct, r.tokens, PRICE) for r in rows if r.mode == modes[index].name)

        return max(range(len(modes)), key=value)

    @cached_property
    def held_out(self):
        """4,000 replies either way: four to each validation problem, or one to each test problem."""
        split, replies = ("validation", 4) if self.seed == TUNING_SEED else ("test", 1)
        return [problem for problem in load_problems(self.base) if problem.split == split] * replies

    def score(self, engine, routes=True):
        forced = None if routes else self.regulator.modes[self.best_fixed]
        return score(engine, self.regulator, [(p, PRICE, forced) for p in self.held_out], self.seed)

    def untrained(self):
        def measure():
            return self.score(load_engine(recipe_of(self.flags), self.folder / "sft/model"))

        return remembered(self.folder / "start.json", measure)

    def _train(self, name, rate, changed, tokens):
        objective = OBJECTIVES[name]
        keys = (
            SHARED_FLAGS
            | objective.flags
            | {"learning_rate": rate}
            | (objective.other_flags if changed else {})
        )
        recipe = load_stage_recipe(
            "grpo", [*self.flags, *(f"--{key}={value}" for key, value in keys.items())]
        )
        build = (changed and objective.other_trainer) or objective.trainer or single_mode(self.best_fixed)
        trainer = build_trainer(recipe, self.regulator, grpo_arguments(recipe), build)
        trainer.budget = TokenBudget(trainer, tokens)
        trainer.add_callback(trainer.budget)
        trainer.remove_callback(PrinterCallback)
        note(f"{self.folder.name}: {name} at {rate:g}")
        trainer.train()
        engine = TransformersEngine(
            trainer.model.eval(), trainer.processing_class, recipe, trainer.eos_token_ids
        )
        return self.score(engine, routes=objective.trainer is not None) | {"steps": trainer.state.global_step}

    def trained(self, name, rate, changed, tokens=ROLLOUT_TOKENS):
        path = self.folder / f"{name}-{rate:g}-{'changed-' * changed}{tokens}.json"
        return remembered(path, lambda: self._train(name, rate, changed, tokens))


def tune(start, name):
    """The learning rate, and whether the objective's own change is kept."""

    def value(rate, changed):
        return start.trained(name, rate, changed)["utility"]

    rate = max(LEARNING_RATES, key=lambda rate: value(rate, False))
    return rate, value(rate, True) > value(rate, False)


def race(start, settings):
    """By objective, the results of two runs: on half the rollout tokens, and on all."""
    budgets = ROLLOUT_TOKENS // 2, ROLLOUT_TOKENS
    trained = {name: [start.trained(name, *tuned, b) for b in budgets] for name, tuned in settings.items()}
    return {"the start": [start.untrained()] * 2} | trained


def print_race(world, races):
    def column(name, key="utility", budget=-1):
        return np.array([results[name][budget][key] for results in races])

    best = max(PUBLISHED, key=lambda name: column(name).mean())
    print_table(
        [world, "accuracy", "tokens", "utility", f"minus {best}", "the same on half the tokens"],
        [
            [
                name,
                f"{column(name, 'accuracy').mean():.1%}",
                f"{column(name, 'tokens').mean():.1f}",
                over_seeds(column(name), ".3f"),
                *(over_seeds(column(name, budget=budget) - column(best)) for budget in (1, 0)),
            ]
            for name in races[0]
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--worlds", nargs="*", choices=WORLDS, default=["products", "dial"])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    tuning = Start(args.runs, "products", TUNING_SEED)
    print(f"Validation utility of the start: {tuning.untrained()['utility']:.3f}\n")
    settings = dict(zip(OBJECTIVES, on_all_cores(tune, [(tuning, name) for name in OBJECTIVES]), strict=True))
    values = {name: tuning.trained(name, *tuned)["utility"] for name, tuned in settings.items()}
    print_table(
        ["objective", "learning rate", "own change kept", "validation utility"],
        [
            [name, f"{rate:g}", str(changed), f"{values[name]:.3f}"]
            for name, (rate, changed) in settings.items()
        ],
    )
    starts = [Start(args.runs, world, seed) for world in args.worlds for seed in args.seeds]
    races = on_all_cores(race, [(start, settings) for start in starts])
    for world in args.worlds:
        print_race(world, [r for start, r in zip(starts, races, strict=True) if start.world == world])


if __name__ == "__main__":
    main()
