"""Estimates a run's memory and hours on a card, and fits a run that has no recipe to its card by them.

The estimates count the tensors that the code allocates for a batch of the longest rows. None is fitted to
a measurement; scripts/cuda_check.py prints them beside the measured peaks.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import fmean
from typing import Any, TypeVar

from sys3.config.stages import TRAINING_STAGES
from sys3.config.training import (
    TRL_BATCH_SIZE,
    TRL_NUM_GENERATIONS,
    planned_steps,
    problems_of,
    rows_per_step,
)
from sys3.outcomes.identity import ladders_of
from sys3.pipeline.launch import is_sharded
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.survey import GIB, Card, RunSize, Shape

VLLM_SHARE = 0.92
COLOCATED_VLLM_SHARE = 0.3
VLLM_WORKSPACE = 1.5 * GIB
"""Its activations, logits and CUDA graphs."""
CUDA_CONTEXT = 0.7 * GIB
TIGHT = 0.9
"""Above this share of a card, the estimate's error decides whether a stage fits."""
FRAGMENTATION = 1.1
HEAD_TILE = 4096 * 32768
ADAM_BYTES = 16
"""A float32 weight, its gradient and its two moments."""


@dataclass(frozen=True)
class TrainingMemory:
    resident: float
    """Weights and optimiser state, which stay while vLLM generates."""
    step: float
    """What a forward and backward pass add."""

    @property
    def peak(self) -> float:
        return self.resident + self.step


def value_bytes(recipe: Recipe) -> int:
    return 4 if recipe.dtype == "float32" else 2


def longest_row(recipe: Recipe, work: RunSize) -> int:
    return work.longest_prompt + max(mode.max_tokens for mode in recipe.modes)


def is_colocated(recipe: Recipe) -> bool:
    return bool(recipe.grpo.get("use_vllm")) and recipe.grpo.get("vllm_mode", "colocate") == "colocate"


def trained_weights(recipe: Recipe, stage: str, shape: Shape) -> int:
    keys = getattr(recipe, stage)
    return shape.lora_weights(keys.get("lora_r", 16)) if keys.get("use_peft") else shape.weights


def layer_activations(shape: Shape, size: int, lora: bool) -> int:
    """What one layer keeps of one token for the backward pass. Norms keep a float32 copy."""
    normed = 2 * shape.hidden + shape.query_width + shape.key_width
    attention_and_mlp = 4 * shape.query_width + 3 * shape.ffn
    # What the trained weights' gradients need. Each adapter keeps a copy of its own input.
    inputs = shape.ffn + (5 * shape.hidden + shape.query_width if lora else 2 * shape.hidden + normed)
    return 4 * normed + (attention_and_mlp + inputs) * size


def training_memory(recipe: Recipe, stage: str, work: RunSize) -> TrainingMemory:
    """Per GPU, without vLLM."""
    keys, shape, size = getattr(recipe, stage), work.shape, value_bytes(recipe)
    lora, sharded = bool(keys.get("use_peft")), is_sharded(recipe)
    trained = trained_weights(recipe, stage, shape)
    resident: float = trained * ADAM_BYTES + shape.weights * size * lora
    if sharded:
        resident /= recipe.num_processes
        copies = (shape.embedding_weights + 2 * shape.layer_weights) * 2 * size
    else:
        # Autocast's copy of the trained weights, and DDP's gradient buckets.
        copies = trained * (size + 4 * (recipe.num_processes > 1))

    length = longest_row(recipe, work)
    if stage == "sft" and recipe.taught_reply_tokens:
        length = work.longest_prompt + recipe.taught_reply_tokens
    tokens = keys.get("per_device_train_batch_size", TRL_BATCH_SIZE) * length
    layer = layer_activations(shape, size, lora)
    if keys.get("gradient_checkpointing", True):
        stream = size if lora or sharded else 4
        activations = tokens * (shape.layers * shape.hidden * stream + 1.5 * layer)
    else:
        activations = tokens * (shape.layers + 0.5) * layer
    # The fused head holds one tile of logits. Training the mode tokens' rows takes the whole matrix's gradient.
    head = HEAD_TILE * size + shape.embedding_weights * (4 + 3 * size) * (stage == "sft" or not lora)
    step = copies + activations + head
    if stage == "grpo" and not keys.get("use_vllm"):
        rollouts = tokens * keys.get("gradient_accumulation_steps", 1)
        step = max(step, copies + rollouts * shape.cached_values_per_token * size)
    return TrainingMemory(resident + CUDA_CONTEXT, step * FRAGMENTATION)


def generation_memory(recipe: Recipe, shape: Shape, cached_tokens: float, shards: int = 1) -> float:
    """Weights, workspace, and a KV cache of so many tokens."""
    values = shape.weights + cached_tokens * shape.cached_values_per_token
    return values * value_bytes(recipe) / shards + VLLM_WORKSPACE


def vllm_share(recipe: Recipe, stage: str) -> float:
    """The part of a card that vLLM takes in `collect` (and `eval`) or `grpo`."""
    if stage == "grpo" and is_colocated(recipe):
        return recipe.grpo.get("vllm_gpu_memory_utilization", COLOCATED_VLLM_SHARE)
    return float(recipe.vllm_kwargs.get("gpu_memory_utilization", VLLM_SHARE))


def stage_peak(recipe: Recipe, stage: str, work: RunSize, card: Card) -> float:
    """Of `sft` or `grpo`, a colocated vLLM included."""
    memory = training_memory(recipe, stage, work)
    if stage == "sft" or not is_colocated(recipe):
        return memory.peak
    vllm = vllm_share(recipe, stage) * card.memory
    if recipe.grpo.get("vllm_enable_sleep_mode"):
        return memory.resident + max(memory.step, vllm)
    return memory.peak + vllm


def host_memory(recipe: Recipe, shape: Shape) -> float:
    """Every process loads the weights, and one merges them in float32."""
    full = not all(getattr(recipe, stage).get("use_peft") for stage in ("sft", "grpo"))
    loading = recipe.num_processes * (shape.weights * (4 if full else value_bytes(recipe)) + GIB)
    return max(loading, shape.weights * (4 + value_bytes(recipe)) + GIB)


def disk(recipe: Recipe, shape: Shape) -> float:
    """The two merged models, the export and the checkpoints, when the last of these is being written."""
    total = 3 * shape.weights * value_bytes(recipe)
    for stage, best_and_newest in (("sft", 0), ("grpo", 2)):
        # The weights and two moments in float32. FSDP saves the weights twice.
        checkpoint = trained_weights(recipe, stage, shape) * (16 if is_sharded(recipe) else 12)
        total += checkpoint * ((getattr(recipe, stage).get("save_total_limit") or 2) + best_and_newest)
    return total


TRAINING_EFFICIENCY = 0.3
DECODING_EFFICIENCY = 0.6
VLLM_SEQUENCES = 256
VLLM_STEP_SECONDS = 0.002
TRANSFORMERS_LAYER_SECONDS = 0.001
"""Launching kernels, not running them, bounds its speed."""
START_UP_SECONDS = 120
SAMPLES_PER_PROMPT = 4
"""They share the reading of it."""


@dataclass(frozen=True)
class Effort:
    tokens: float
    """Generated, or for SFT trained on."""
    seconds: float


@dataclass(frozen=True)
class _Speeds:
    recipe: Recipe
    work: RunSize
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
        reading = 2 * shape.weights * work.mean_prompt / (DECODING_EFFICIENCY * card.flops)
        seconds += replies * reading / SAMPLES_PER_PROMPT
        return seconds

    def training(self, stage: str, rows: float) -> float:
        operations = rows * training_operations(self.recipe, stage, self.work)
        return operations / (TRAINING_EFFICIENCY * self.card.flops)


def _scoring_passes(keys: Mapping[str, Any]) -> float:
    """GRPO's forward passes without a gradient, for each row that it trains on."""
    accumulation, iterations = keys.get("gradient_accumulation_steps", 1), keys.get("num_iterations", 1)
    # TRL scores the old policy only if rollouts outlive an optimiser step, and the reference only for beta.
    passes = (keys.get("generation_batch_size") or 0) // keys.get(
        "per_device_train_batch_size", TRL_BATCH_SIZE
    )
    is_off_policy = (
        accumulation % ((passes or keys.get("steps_per_generation") or accumulation) * iterations) != 0
    )
    return (is_off_policy + bool(keys.get("beta"))) / iterations


def training_operations(recipe: Recipe, stage: str, work: RunSize) -> float:
    """For one row, on average over the modes."""
    keys, shape = getattr(recipe, stage), work.shape
    forward = 1 + keys.get("gradient_checkpointing", True) + (_scoring_passes(keys) if stage == "grpo" else 0)
    # Going back costs one pass for the inputs' gradient and one for the weights'. In attention it costs 2.5.
    per_token = 2 * shape.weights * (forward + 1 + (not keys.get("use_peft")))
    per_pair = 4 * shape.layers * shape.query_width * (forward + 2.5)
    lengths = [work.mean_prompt + reply for reply in work.reply_tokens.values()]
    return fmean(per_token * length + per_pair * length**2 / 2 for length in lengths)


def _as_collected(recipe: Recipe, work: RunSize) -> RunSize:
    """A ladder is sampled once, as its longest rung. The forced answers are too short to count."""
    if recipe.adaptive:
        return work
    ladders, shortest_first = ladders_of(recipe), sorted(work.reply_tokens.items(), key=itemgetter(1))
    return replace(work, reply_tokens={ladders[mode]: tokens for mode, tokens in shortest_first})


def _distilling(speeds: _Speeds) -> tuple[float, float]:
    """Tokens and seconds, if a teacher is found. Its passes make a row cost about half as much again as GRPO's."""
    recipe, work = speeds.recipe, speeds.work
    if not (recipe.anchor_share or (recipe.reply_format == "native" and recipe.brief_requests)):
        return 0, 0
    capped = replace(
        work, reply_tokens={m: min(n, recipe.distill_tokens) for m, n in work.reply_tokens.items()}
    )
    steps, rows = (
        planned_steps(recipe, "distill", work.problems["train"], work.prices),
        rows_per_step(recipe, "distill"),
    )
    own, each = replace(speeds, work=capped), rows // recipe.num_processes
    seconds = steps * (own.generating("grpo", each, each) + 1.5 * own.training("grpo", each))
    trials = recipe.teacher_problems * (1 + len(recipe.brief_requests)) * (recipe.reply_format == "native")
    seconds += speeds.generating("grpo", trials / recipe.num_processes)
    return steps * rows * capped.mean_reply + trials * work.mean_reply, seconds


def efforts(recipe: Recipe, work: RunSize, card: Card) -> dict[str, Effort]:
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
    save_steps = recipe.grpo.get("save_steps", TRAINING_STAGES["grpo"].defaults["save_steps"])
    validations = 1 + math.ceil(steps / save_steps if save_steps >= 1 else 1 / (save_steps or 1))
    validated_prices = 1 if recipe.reply_format == "native" else work.prices
    cases = min(recipe.checkpoint_problems, work.problems["validation"]) * validated_prices

    at_once = rollouts // gpus
    batch = (recipe.grpo.get("generation_batch_size") or rollouts) // gpus
    grpo_seconds = steps * (
        speeds.generating("grpo", batch, batch) * at_once / batch + speeds.training("grpo", at_once)
    )
    grpo_seconds += validations * speeds.generating("grpo", cases / gpus, at_once)
    stages = {
        "collect": (
            collected * traces.mean_reply,
            _Speeds(recipe, traces, card).generating("collect", collected / gpus),
        ),
        "sft": (sft_rows * (work.mean_prompt + work.mean_reply), speeds.training("sft", sft_rows / gpus)),
        "distill": _distilling(speeds),
        "grpo": ((steps * rollouts + validations * cases) * work.mean_reply, grpo_seconds),
        "eval": (scored * work.mean_reply, speeds.generating("eval", scored / gpus) + START_UP_SECONDS),
    }
    return {name: Effort(tokens, seconds + START_UP_SECONDS) for name, (tokens, seconds) in stages.items()}


R = TypeVar("R", bound=Recipe)

PASS_SIZES = (8, 4, 2, 1)
TOKENS_THAT_FILL_A_CARD = 8192
"""A pass with more tokens than this is no faster for each of them."""
STEPS_PER_GENERATION = 4
"""A batch of rollouts waits for its longest reply, so several steps share one batch."""
REPLIES_AT_ONCE = 4
"""If fewer of the longest replies fit beside the trainer, vLLM sleeps during training and takes more of the card."""


def _with_keys(recipe: R, stage: str, **keys: object) -> R:
    return recipe.model_copy(update={stage: getattr(recipe, stage) | keys})


def _with_pass_size(recipe: R, stage: str, work: RunSize, memory: float) -> R:
    """The largest pass that fits and pays. The rows of a step stay the same, so a run can move to another card."""
    rows = rows_per_step(recipe, stage) // recipe.num_processes
    row_tokens = work.mean_prompt + ((stage == "sft" and recipe.taught_reply_tokens) or work.mean_reply)
    for size in PASS_SIZES:
        sized = _with_keys(
            recipe, stage, per_device_train_batch_size=size, gradient_accumulation_steps=rows // size
        )
        if (
            size * row_tokens <= TOKENS_THAT_FILL_A_CARD
            and training_memory(sized, stage, work).peak <= memory
        ):
            break
    return sized


def fitted_to(card: Card, recipe: R, work: RunSize) -> R:
    memory = TIGHT * (card.memory - card.used)
    recipe = _with_pass_size(recipe, "sft", work, memory)
    recipe = _with_pass_size(recipe, "grpo", work, memory / 2)
    rollouts = rows_per_step(recipe, "grpo")
    prompts = problems_of(recipe, "grpo", work.problems["train"])
    if recipe.grpo.get("use_vllm"):
        if prompts * TRL_NUM_GENERATIONS >= STEPS_PER_GENERATION * rollouts:
            recipe = _with_keys(recipe, "grpo", generation_batch_size=STEPS_PER_GENERATION * rollouts)
        trainer = training_memory(recipe, "grpo", work)
        wanted = generation_memory(recipe, work.shape, REPLIES_AT_ONCE * longest_row(recipe, work))
        sleeps = memory - trainer.peak < wanted
        share = (memory - (trainer.resident if sleeps else trainer.peak)) / card.memory
        keys = {
            "vllm_gpu_memory_utilization": max(int(100 * share), 1) / 100,
            "vllm_enable_sleep_mode": sleeps,
        }
        recipe = _with_keys(recipe, "grpo", **keys)
    return recipe.model_copy(update={"fit_to_card": False})


def summary(recipe: Recipe) -> str:
    modes = ", ".join(f"{mode.name} ({mode.max_tokens:,})" for mode in recipe.modes)
    sections = "".join(f"\n  {stage}: {getattr(recipe, stage)}" for stage in ("sft", "grpo"))
    return (
        f"With no recipe, the format is {recipe.reply_format}, and the modes and caps are {modes}.{sections}"
    )
