"""GRPO for correct − price × tokens, with modes that the model samples or that are forced in turn.

With `rollout_modes: forced`, the head that names the mode is part of the prompt. TRL's own loss then trains each
mode's replies against each other, weighted by π(m), the chance that the model would have chosen that mode. The
choice gets its gradient exactly, from every mode's mean reward Q:

    loss = −Σ_m stop_gradient[(π(m) + ε·[A_m > 0]) · A_m] · log π(m),    A_m = Q_m − Σ π·Q

With ε = 0 that is the policy gradient, which vanishes for a mode that the model never picks. ε keeps
pulling up a mode that does better, so a collapsed choice can recover.
"""

import json
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOTrainer
from trl.trainer.utils import pad

from sys3.config.training import TrainingSettings
from sys3.core.manifest import Manifest
from sys3.core.run_folder import RunFolder
from sys3.errors import UserError
from sys3.grading.base import is_judged
from sys3.grading.scorer import load_scorer
from sys3.labels.examples import read_examples
from sys3.outcomes.table import without_completions
from sys3.problems.rounds import saved_problems
from sys3.problems.splits import grpo_only
from sys3.rollout.drivers import Order
from sys3.rollout.machine import Rollout
from sys3.rollout.scoring import mostly_unscored, scored_outcomes
from sys3.training.checkpoints import Scores
from sys3.training.forward import real_tokens_first, score_tokens
from sys3.training.resumable import ResumableTrainer
from sys3.training.teachers import Anchor, Teachers
from sys3.training.trainer_engine import (
    rollout_sampling,
    shielded_from_vllm,
    trajectories,
    vllm_as_in_collection,
)
from sys3.training.validation import Validation, price_metrics, rollout_metrics
from sys3.types import Outcome, Problem, Trajectory
from sys3.utility import utility

UNSCORED_BATCHES_THAT_END_A_RUN = 10


def _always_right_or_always_wrong(folder: RunFolder) -> set[str]:
    scores = defaultdict(set)
    for outcome in without_completions(folder.outcomes):
        scores[outcome.id].add(outcome.correct)
    return {problem for problem, distinct in scores.items() if len(distinct) == 1}


def leaves_a_choice(problem: Problem, manifest: Manifest) -> bool:
    """A request that turns thinking off itself has nothing to teach."""
    return not Rollout.of_problem(problem, manifest, 0).opening.mode


class _Beginning(TrainerCallback):
    def __init__(self, begin: Callable[[], None]) -> None:
        self.begin = begin

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begin()


class PricedGRPOTrainer(ResumableTrainer, GRPOTrainer):
    stage = "grpo"
    scores = Scores()
    """What the last `validate` found."""

    def __init__(
        self,
        model: Any,
        settings: TrainingSettings,
        manifest: Manifest,
        problems: Sequence[Problem],
        validation: Validation | None = None,
        anchor: Anchor | None = None,
        **kwargs: Any,
    ) -> None:
        self.settings, self.manifest, self.problems = settings, manifest, problems
        self.validation, self.anchor = validation, anchor
        self.scorer, self._unscored_batches = load_scorer(settings), 0
        self.scorer.check(filter(is_judged, problems))
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        with shielded_from_vllm(model), vllm_as_in_collection(settings):
            super().__init__(model, reward_funcs=self.utility, rollout_func=self.roll_out, **kwargs)
        groups = self.args.generation_batch_size // self.num_generations
        if len(self.train_dataset) < groups:
            raise UserError(
                f"a batch of {self.stage} needs {groups} prompts but there are {len(self.train_dataset)}. Add "
                f"problems, or lower {self.stage}.gradient_accumulation_steps."
            )
        self.teachers = self.make_teachers()
        self.add_callback(_Beginning(self.begin))

    @staticmethod
    def training_problems(settings: TrainingSettings) -> list[Problem]:
        folder = RunFolder.of(settings)
        problems = saved_problems(folder, "train")
        apart = grpo_only(problems, settings.grpo_only_share)
        if apart and {problem.id for problem in apart} & {row.id for row in read_examples(folder)}:
            raise UserError(
                "SFT was labelled with a lower grpo_only_share. Use `sys3 run`, which brings it up to date."
            )
        return list(filter(is_judged, apart or problems))

    @staticmethod
    def rows(
        problems: Sequence[Problem], anchor: Anchor | None, manifest: Manifest, settings: TrainingSettings
    ) -> Dataset:
        """Every problem at every price, shuffled. With forced rollouts, one row per mode, side by side."""
        choosing = [index for index, problem in enumerate(problems) if leaves_a_choice(problem, manifest)]
        pairs = [(index, price) for index in choosing for price in manifest.prices]
        random.Random(settings.seed).shuffle(pairs)
        if manifest.is_native:
            # A run may not reach every problem, so those whose rewards will differ most come first.
            agreed = _always_right_or_always_wrong(RunFolder.of(settings))
            # SFT was shown the answers of those with `teach_answer`.
            pairs.sort(key=lambda pair: (problems[pair[0]].teach_answer, problems[pair[0]].id in agreed))
        modes = range(len(manifest.modes)) if settings.rollout_modes == "forced" else [None]
        # TRL hands its rollout function the prompt alone, so that holds [problem, price, mode] as JSON.
        return Dataset.from_list(
            [
                {"problem": index, "price": price, "forced": mode, "prompt": json.dumps([index, price, mode])}
                for index, price in pairs
                for mode in modes
            ]
        )

    def make_teachers(self) -> Teachers:
        return Teachers(self.model)

    def begin(self) -> None:
        """Scores the model that the stage starts from as step 0, which its checkpoints have to beat."""
        if self.state.global_step == 0:
            self.validate()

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
        for name, value in rollout_metrics(outcomes, self.manifest).items():
            self._metrics["train"][name].append(value)

    def rollout_of(self, prompt: str) -> Rollout:
        index, price, forced = json.loads(prompt)
        problem, modes = self.problems[index], self.manifest.modes
        mode = None if forced is None else modes[forced]
        return Rollout.of_problem(problem, self.manifest, price, mode, sampling=rollout_sampling(self.args))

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

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **more: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """TRL's pass, which pads every prompt to the longest of the whole generation batch, without that padding."""
        if more.get("compute_aux_loss"):
            # A mixture of experts needs the mask, to leave padding out of its balancing loss.
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, **more
            )
        scored, outputs = attention_mask.bool(), []
        scored = scored & (
            torch.arange(scored.size(1), device=scored.device) >= scored.size(1) - logits_to_keep
        )
        for rows in torch.arange(len(input_ids)).split(batch_size or len(input_ids)):
            columns = real_tokens_first(attention_mask[rows], self.pad_to_multiple_of)
            with self.accelerator.autocast():
                outputs.append(
                    score_tokens(model, input_ids[rows].gather(1, columns), scored[rows].gather(1, columns))
                )

        def in_trls_layout(field: str) -> torch.Tensor:
            values, places = (
                torch.cat([getattr(each, field)[0] for each in outputs]),
                scored[:, -logits_to_keep:],
            )
            return values.new_zeros(places.shape).masked_scatter(places, values)

        return in_trls_layout("log_probs"), in_trls_layout("entropy") if compute_entropy else None, None

    def validate(self) -> Scores:
        began = time.monotonic()
        self.scores = self.validation.score(self) if self.validation else Scores()
        if self.anchor:
            drift = self.anchor.drift(self, self.teachers)
            self.scores = replace(self.scores, excess_drift=max(drift - self.settings.max_drift, 0))
            if self.accelerator.is_main_process:
                row = {
                    "stage": self.stage,
                    "split": "general",
                    "step": self.state.global_step,
                    "drift": drift,
                }
                RunFolder.of(self.settings).log([row])
        self.validation_seconds = time.monotonic() - began
        return self.scores


def _spread(rewards: torch.Tensor) -> torch.Tensor:
    """Each row's range. NaN stands for what could not be scored, and a row of those has a range below 0."""
    highest, lowest = rewards.nan_to_num(-torch.inf), rewards.nan_to_num(torch.inf)
    return highest.amax(-1, keepdim=True) - lowest.amin(-1, keepdim=True)


def limit_reward_range(mode_rewards: torch.Tensor) -> torch.Tensor:
    """Scales each group's rewards to a range of at most 1, so that high prices do not dominate the gradient."""
    return mode_rewards / _spread(mode_rewards).clamp(min=1)


def choice_loss(mode_log_probs: torch.Tensor, mode_rewards: torch.Tensor, exploration: float) -> torch.Tensor:
    """Both are [rows, modes]; the log-probabilities are over the whole vocabulary.

    A mode with no scored reply has a reward of NaN, and is neither pulled up nor pushed down.
    """
    on_modes = mode_log_probs.logsumexp(-1, keepdim=True)
    log_choice = mode_log_probs - on_modes
    choice = log_choice.detach().exp()
    among_scored = log_choice.detach().masked_fill(mode_rewards.isnan(), -torch.inf).softmax(-1)
    advantages = (mode_rewards - (among_scored * mode_rewards).nansum(-1, keepdim=True)).nan_to_num(0)
    weights = (choice + exploration * (advantages > 0)) * advantages
    # No rollout shows a reply that names no mode, so this term keeps probability from leaking.
    return (-(weights * log_choice).sum(-1) - on_modes.squeeze(-1)).mean()


def head_log_probs(
    score: Callable[..., Any], prompts: Sequence[list[int]], heads: Sequence[list[int]], device: torch.device
) -> torch.Tensor:
    """[prompts, modes]: the log-probability of choosing each mode. `score` is TRL's pass over a batch of ids."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    texts = [torch.tensor([*prompt, *head], device=device) for prompt in distinct for head in heads]
    ids, mask = (
        pad(rows, padding_side="left") for rows in (texts, [torch.ones_like(text) for text in texts])
    )
    longest = max(map(len, heads))
    per_token = score(ids, mask, longest)[0].view(len(distinct), len(heads), longest)
    written = [per_token[:, index, longest - len(head) :].sum(-1) for index, head in enumerate(heads)]
    # A head that starts a longer one is chosen only where the reply does not go on into that one.
    chosen: dict[int, torch.Tensor] = {}
    for index in sorted(range(len(heads)), key=lambda index: -len(heads[index])):
        longer = [other for other in chosen if heads[other][: len(heads[index])] == heads[index]]
        taken = sum(((chosen[other] - written[index]).exp() for other in longer), written[index] * 0)
        chosen[index] = written[index] + (1 - taken).clamp(min=1e-6).log()
    return torch.stack([chosen[index] for index in range(len(heads))], -1)[
        [distinct[tuple(p)] for p in prompts]
    ]


class ForcedModeGRPOTrainer(PricedGRPOTrainer):
    def _calculate_rewards(self, inputs: Sequence[Any], *args: Any) -> torch.Tensor:
        rewards = self._all_rewards = super()._calculate_rewards(inputs, *args)  # Of every process.
        modes = len(self.manifest.modes)
        means = limit_reward_range(rewards.view(-1, modes, self.num_generations).nanmean(-1))
        start = self.accelerator.process_index * len(inputs)
        self._mode_rewards = means.repeat_interleave(modes * self.num_generations, 0)[
            start : start + len(inputs)
        ]
        return rewards

    def _generate_and_score_completions(self, inputs: Sequence[Any]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        # TRL's figure is per mode; a group lacks signal only when its modes agree too.
        groups = self._all_rewards.view(-1, len(self.manifest.modes) * self.num_generations)
        self._metrics["train"]["frac_reward_zero_std"][-1] = (_spread(groups) < 1e-8).float().mean().item()
        return batch | {"mode_rewards": self._mode_rewards}

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """TRL's pass, with each reply's gradient weighted by the chance that the model chooses its mode."""
        score = partial(super()._get_per_token_logps_and_entropies, model)
        log_probs, entropies, aux_loss = score(input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        if not torch.is_grad_enabled():
            return log_probs, entropies, aux_loss
        heads = [self.processing_class.encode(m.head, add_special_tokens=False) for m in self.manifest.modes]
        prompts, forced = [], []
        for ids, mask in zip(
            input_ids[:, :-logits_to_keep], attention_mask[:, :-logits_to_keep], strict=True
        ):
            prompt = ids[mask.bool()].tolist()
            ending = [index for index, head in enumerate(heads) if prompt[len(prompt) - len(head) :] == head]
            forced.append(max(ending, key=lambda index: len(heads[index]), default=0))
            prompts.append(prompt[: len(prompt) - len(heads[forced[-1]])])
        self._mode_log_probs = head_log_probs(score, prompts, heads, input_ids.device)
        # Unweighted, a high price would wreck the deep modes on problems that they are never chosen for.
        chances = self._mode_log_probs.detach().softmax(-1)[range(len(forced)), forced, None]
        log_probs = log_probs.detach() + len(heads) * chances * (log_probs - log_probs.detach())
        return log_probs, entropies, aux_loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        solver_loss = super().compute_loss(model, inputs, *args, **kwargs)
        shares = self.accelerator.gather(self._mode_log_probs.detach().exp().mean(0, keepdim=True)).mean(0)
        for mode, share in zip(self.manifest.modes, shares.tolist(), strict=True):
            self._metrics["train"][f"modes/{mode.name}/share"].append(share)
        loss = choice_loss(self._mode_log_probs, inputs["mode_rewards"], self.settings.mode_exploration)
        # dr_grpo's divisor, so that the choice weighs as much as it does where modes are sampled.
        return solver_loss + loss / (self.max_completion_length * self.current_gradient_accumulation_steps)

    def record_rollouts(self, outcomes: Sequence[Outcome]) -> None:
        super().record_rollouts(outcomes)
        # Forced shares say nothing; `compute_loss` logs the model's own.
        for mode in self.manifest.modes:
            self._metrics["train"][f"modes/{mode.name}/share"].pop()
