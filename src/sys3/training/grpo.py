"""GRPO with reward = correct − price × tokens, where the model samples its own mode token."""

import json
import os
import random
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer

from sys3.core.errors import UserError
from sys3.core.regulator import Regulator
from sys3.core.types import Outcome, Problem, Trajectory
from sys3.core.utility import utility
from sys3.rollout.batch import Order
from sys3.rollout.machine import Rollout
from sys3.rollout.scoring import mostly_unscored, scored_outcomes
from sys3.tasks.scorer import load_scorer
from sys3.training.resumable import ResumableTrainer
from sys3.training.settings import TrainingSettings
from sys3.training.summary import price_metrics, rollout_metrics
from sys3.training.trainer_engine import rollout_sampling, trajectories
from sys3.training.validation import Validation

UNSCORED_BATCHES_THAT_END_A_RUN = 10


def grpo_rows(problems: Sequence[Problem], regulator: Regulator, settings: TrainingSettings) -> Dataset:
    """Every problem at every price, shuffled. With forced rollouts, one row per mode, side by side."""
    pairs = [(index, price) for index in range(len(problems)) for price in regulator.prices]
    random.Random(settings.seed).shuffle(pairs)
    modes = range(len(regulator.modes)) if settings.rollout_modes == "forced" else [None]
    # TRL hands its rollout function the prompt alone, so that names the case.
    return Dataset.from_list(
        [
            {"problem": index, "price": price, "forced": mode, "prompt": json.dumps([index, price, mode])}
            for index, price in pairs
            for mode in modes
        ]
    )


class PricedGRPOTrainer(ResumableTrainer, GRPOTrainer):
    def __init__(
        self,
        *args: Any,
        settings: TrainingSettings,
        regulator: Regulator,
        problems: Sequence[Problem],
        validation: Validation | None = None,
        **kwargs: Any,
    ) -> None:
        self.settings, self.regulator, self.problems, self.validation = (
            settings,
            regulator,
            problems,
            validation,
        )
        self.scorer, self._unscored_batches = load_scorer(settings), 0
        self.scorer.check(problems)
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        super().__init__(*args, reward_funcs=self.utility, rollout_func=self.roll_out, **kwargs)
        groups = self.args.generation_batch_size // self.num_generations
        if len(self.train_dataset) < groups:
            raise UserError(
                f"a GRPO batch needs {groups} prompts but there are {len(self.train_dataset)}. Add problems, or "
                "lower grpo.gradient_accumulation_steps."
            )

    def utility(
        self, trajectory: Sequence[Trajectory], problem: Sequence[int], price: Sequence[float], **_: Any
    ) -> list[float | None]:
        """The reward. TRL leaves a reply that could not be scored out of its group."""
        outcomes = scored_outcomes(
            self.scorer, [(self.problems[i], t) for i, t in zip(problem, trajectory, strict=True)]
        )
        gathered = gather_object(outcomes)
        self._metrics["train"]["unscored"].append(gathered.count(None) / len(gathered))
        self._unscored_batches = self._unscored_batches + 1 if mostly_unscored(gathered) else 0
        if self._unscored_batches == UNSCORED_BATCHES_THAT_END_A_RUN:
            raise UserError(
                f"most replies of the last {self._unscored_batches} batches could not be scored, as shown above. "
                "Mend that, and run the same command again to go on from the last checkpoint."
            )
        if scored := [outcome for outcome in gathered if outcome]:
            self.record_rollouts(scored)
        prices = [at for at, outcome in zip(gather_object(list(price)), gathered, strict=True) if outcome]
        for name, value in price_metrics(scored, prices).items():
            self._metrics["train"][name].append(value)
        return [utility(o.correct, o.tokens, p) if o else None for o, p in zip(outcomes, price, strict=True)]

    def record_rollouts(self, outcomes: Sequence[Outcome]) -> None:
        """Takes the scored rollouts of every process, in the order of TRL's gathered rewards."""
        self.rollouts = outcomes
        for name, value in rollout_metrics(outcomes, self.regulator).items():
            self._metrics["train"][name].append(value)

    def rollout_of(self, prompt: str) -> Rollout:
        index, price, forced = json.loads(prompt)
        problem, modes = self.problems[index], self.regulator.modes
        return Rollout.priced(
            problem.messages,
            price,
            modes,
            None if forced is None else modes[forced],
            lang=problem.lang,
            task=problem.task,
            sampling=rollout_sampling(self.args),
        )

    def replies(self, prompts: Sequence[str]) -> list[Trajectory]:
        orders = [Order([self.rollout_of(prompt)], len(list(group))) for prompt, group in groupby(prompts)]
        return trajectories(self, orders, len(prompts))

    def roll_out(self, prompts: Sequence[str], trainer: Any = None) -> dict[str, Any]:
        """TRL's `rollout_func`."""
        return self.batch_of(self.replies(prompts))

    def batch_of(self, replies: Sequence[Trajectory]) -> dict[str, Any]:
        """The mask keeps forced text and tools' results out of the loss."""
        logprobs = [
            [p for s in r.after_prompt for p in s.logprobs or [None] * (s.tokens - s.fee)] for r in replies
        ]
        return {
            "prompt_ids": [reply.after_prompt[0].prompt_ids for reply in replies],
            "completion_ids": [reply.ids for reply in replies],
            "logprobs": logprobs if self.use_vllm else None,
            "env_mask": [reply.loss_mask for reply in replies],
            "trajectory": replies,
        }

    def validate(self) -> float | None:
        return self.validation.score(self) if self.validation else None
