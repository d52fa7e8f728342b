"""Rough tokens and hours per stage, from a card's peak figures. `sys3 run --pilot` measures them instead."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import fmean
from typing import Any

from sys3.data.outcomes.identity import ladders_of
from sys3.pipeline.doctor.cards import Card
from sys3.pipeline.doctor.footprint import generation_memory, value_bytes, vllm_share
from sys3.pipeline.doctor.workload import Workload
from sys3.pipeline.recipe import Recipe
from sys3.training.settings import planned_steps, problems_of, rows_per_step

TRAINING_EFFICIENCY = 0.3
DECODING_EFFICIENCY = 0.6
VLLM_SEQUENCES = 256
VLLM_STEP_SECONDS = 0.002
TRANSFORMERS_LAYER_SECONDS = 0.001
"""Launching kernels, not running them, bounds its speed."""
START_UP_SECONDS = 120
GRPO_SAVE_STEPS = 50


@dataclass(frozen=True)
class Effort:
    tokens: float
    """Generated, or for SFT trained on."""
    seconds: float


@dataclass(frozen=True)
class _Speeds:
    recipe: Recipe
    work: Workload
    card: Card

    def generating(self, stage: str, replies: float, at_once: int | None = None) -> float:
        """Seconds for one GPU to generate so many replies, spread evenly over the workload's modes."""
        recipe, work, card, shape = self.recipe, self.work, self.card, self.work.shape
        size = value_bytes(recipe)
        on_vllm = recipe.grpo.get("use_vllm") if stage == "grpo" else recipe.engine != "transformers"
        cap = max(mode.max_tokens for mode in recipe.modes)
        if not on_vllm:
            batches = math.ceil(replies / (at_once or recipe.generate_batch_size))
            return (
                batches
                * min(cap, 2 * max(work.reply_tokens.values()))
                * shape.layers
                * TRANSFORMERS_LAYER_SECONDS
            )

        room = vllm_share(recipe, stage) * card.memory - generation_memory(recipe, shape, 0)
        per_token = shape.cached_values_per_token * size
        empty_step = VLLM_STEP_SECONDS + shape.weights * size / (DECODING_EFFICIENCY * card.bandwidth)
        # The last replies run nearly alone.
        seconds = min(cap, 2 * max(work.reply_tokens.values())) * empty_step if replies else 0
        for length in work.reply_tokens.values():
            context = work.mean_prompt + length / 2
            together = max(1, min(at_once or VLLM_SEQUENCES, room / per_token / context))
            own = (
                context * per_token / card.bandwidth + 2 * shape.weights / card.flops
            ) / DECODING_EFFICIENCY
            seconds += replies / len(work.reply_tokens) * length * (empty_step / together + own)
        return seconds

    def training(self, stage: str, rows: float) -> float:
        operations = rows * training_operations(self.recipe, stage, self.work)
        return operations / (TRAINING_EFFICIENCY * self.card.flops)


def _scoring_passes(keys: Mapping[str, Any]) -> float:
    """GRPO's forward passes without a gradient, for each row that it trains on."""
    accumulation, iterations = keys.get("gradient_accumulation_steps", 1), keys.get("num_iterations", 1)
    # TRL scores the old policy only if rollouts outlive an optimiser step, and the reference only for beta.
    is_off_policy = accumulation % ((keys.get("steps_per_generation") or accumulation) * iterations) != 0
    return (is_off_policy + bool(keys.get("beta"))) / iterations


def training_operations(recipe: Recipe, stage: str, work: Workload) -> float:
    """For one row, on average over the modes."""
    keys, shape = getattr(recipe, stage), work.shape
    forward = 1 + keys.get("gradient_checkpointing", True) + (_scoring_passes(keys) if stage == "grpo" else 0)
    # Going back costs one pass for the inputs' gradient and one for the weights'. In attention it costs 2.5.
    per_token = 2 * shape.weights * (forward + 1 + (not keys.get("use_peft")))
    per_pair = 4 * shape.layers * shape.query_width * (forward + 2.5)
    lengths = [work.mean_prompt + reply for reply in work.reply_tokens.values()]
    return fmean(per_token * length + per_pair * length**2 / 2 for length in lengths)


def _as_collected(recipe: Recipe, work: Workload) -> Workload:
    """A ladder is sampled once, as its longest rung. The forced answers are too short to count."""
    if recipe.adaptive:
        return work
    ladders, shortest_first = ladders_of(recipe), sorted(work.reply_tokens.items(), key=itemgetter(1))
    return replace(work, reply_tokens={ladders[mode]: tokens for mode, tokens in shortest_first})


def efforts(recipe: Recipe, work: Workload, card: Card) -> dict[str, Effort]:
    speeds, gpus, modes = _Speeds(recipe, work, card), recipe.num_processes, len(recipe.choices)
    traces = _as_collected(recipe, work)
    problems = {**work.problems, "train": problems_of(recipe, "collect", work.problems["train"])}
    collected = sum(problems.values()) * len(traces.reply_tokens) * recipe.k
    # The SFT model and the GRPO model.
    scored = 2 * work.problems["test"] * (work.prices * recipe.eval_k + modes * recipe.routing_k)
    sft_steps, steps = (
        planned_steps(recipe, s, work.problems["train"], work.prices) for s in ("sft", "grpo")
    )
    sft_rows, rollouts = sft_steps * rows_per_step(recipe, "sft"), rows_per_step(recipe, "grpo")
    save_steps = recipe.grpo.get("save_steps", GRPO_SAVE_STEPS)
    validations = 1 + math.ceil(steps / save_steps if save_steps >= 1 else 1 / (save_steps or 1))
    cases = min(recipe.checkpoint_problems, work.problems["validation"]) * work.prices

    at_once = rollouts // gpus
    grpo_seconds = steps * (speeds.generating("grpo", at_once, at_once) + speeds.training("grpo", at_once))
    grpo_seconds += validations * speeds.generating("grpo", cases / gpus, at_once)
    stages = {
        "collect": (
            collected * traces.mean_reply,
            _Speeds(recipe, traces, card).generating("collect", collected / gpus),
        ),
        "sft": (sft_rows * (work.mean_prompt + work.mean_reply), speeds.training("sft", sft_rows / gpus)),
        "grpo": ((steps * rollouts + validations * cases) * work.mean_reply, grpo_seconds),
        "eval": (scored * work.mean_reply, speeds.generating("eval", scored / gpus) + START_UP_SECONDS),
    }
    return {name: Effort(tokens, seconds + START_UP_SECONDS) for name, (tokens, seconds) in stages.items()}
