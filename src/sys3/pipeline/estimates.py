"""Estimates a run's memory and hours on a card, and fits a run that has no recipe to its card by them.

The estimates count the tensors that the code allocates for a batch of the longest rows. None is fitted to
a measurement; scripts/cuda_check.py prints them beside the measured peaks.
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import fmean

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
from sys3.pipeline.recipe import R, Recipe
from sys3.pipeline.survey import GIB, Card, RunSize, Shape

VLLM_SHARE = 0.92
COLOCATED_VLLM_SHARE = 0.3
VLLM_WORKSPACE = 1.5 * GIB
"""vLLM's activations, logits and CUDA graphs."""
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


def rows_per_pass(recipe: Recipe) -> int:
    """The rollouts in one forward pass of GRPO, over all processes."""
    return recipe.grpo.get("per_device_train_batch_size", TRL_BATCH_SIZE) * recipe.num_processes


def generation_batch(recipe: Recipe) -> int:
    """The rollouts that GRPO generates together, over all processes, as TRL works it out."""
    keys = recipe.grpo
    passes = keys.get("steps_per_generation") or keys.get("gradient_accumulation_steps", 1)
    return keys.get("generation_batch_size") or rows_per_pass(recipe) * passes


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
    """The trainer's memory on each GPU, without vLLM."""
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
    """The peak memory of `sft` or `grpo` on each GPU, a colocated vLLM included."""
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
    """The peak size of the run folder: its merged models and its checkpoints."""
    # A native run merges only its export. A tagged run also merges after SFT and after GRPO.
    merged_models = 1 if recipe.reply_format == "native" else 3
    total = merged_models * shape.weights * value_bytes(recipe)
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
"""Per layer and token. The transformers engine is bound by launching kernels, not by running them."""
START_UP_SECONDS = 120
SAMPLES_PER_PROMPT = 4
"""The samples of one prompt share its prefill."""


@dataclass(frozen=True)
class Effort:
    tokens: float
    """Generated, or for SFT trained on."""
    seconds: float


def _generation_seconds(
    recipe: Recipe, stage: str, work: RunSize, card: Card, replies: float, at_once: int | None = None
) -> float:
    """For one GPU to generate this many replies, spread evenly over the modes."""
    shape, size = work.shape, value_bytes(recipe)
    longest_reply = min(max(mode.max_tokens for mode in recipe.modes), 2 * max(work.reply_tokens.values()))
    on_vllm = recipe.grpo.get("use_vllm") if stage == "grpo" else recipe.engine != "transformers"
    if not on_vllm:
        batches = math.ceil(replies / (at_once or recipe.generate_batch_size))
        return batches * longest_reply * shape.layers * TRANSFORMERS_LAYER_SECONDS

    cache_bytes = vllm_share(recipe, stage) * card.memory - generation_memory(recipe, shape, 0)
    token_bytes = shape.cached_values_per_token * size
    bandwidth, flops = DECODING_EFFICIENCY * card.bandwidth, DECODING_EFFICIENCY * card.flops
    # A decoding step reads the weights once for all of its sequences.
    step_seconds = VLLM_STEP_SECONDS + shape.weights * size / bandwidth
    # The last replies run nearly alone.
    seconds = longest_reply * step_seconds if replies else 0
    for length in work.reply_tokens.values():
        context = work.mean_prompt + length / 2
        sequences = max(1, min(at_once or VLLM_SEQUENCES, cache_bytes / token_bytes / context))
        token_seconds = (
            step_seconds / sequences + context * token_bytes / bandwidth + 2 * shape.weights / flops
        )
        seconds += replies / len(work.reply_tokens) * length * token_seconds
    prefill_seconds = 2 * shape.weights * work.mean_prompt / flops
    return seconds + replies * prefill_seconds / SAMPLES_PER_PROMPT


def _training_seconds(recipe: Recipe, stage: str, work: RunSize, card: Card, rows: float) -> float:
    return rows * training_operations(recipe, stage, work) / (TRAINING_EFFICIENCY * card.flops)


def _scoring_passes(recipe: Recipe) -> float:
    """GRPO's forward passes without a gradient, for each row that it trains on."""
    iterations = recipe.grpo.get("num_iterations", 1)
    # TRL scores the old policy only if rollouts outlive an optimiser step, and the reference only for beta.
    is_off_policy = rows_per_step(recipe, "grpo") % (generation_batch(recipe) * iterations) != 0
    return (is_off_policy + bool(recipe.grpo.get("beta"))) / iterations


def training_operations(recipe: Recipe, stage: str, work: RunSize) -> float:
    """The floating-point operations to train on one row, on average over the modes."""
    keys, shape = getattr(recipe, stage), work.shape
    forward = (
        1 + keys.get("gradient_checkpointing", True) + (_scoring_passes(recipe) if stage == "grpo" else 0)
    )
    # Going back costs one pass for the inputs' gradient and one for the weights'. In attention it costs 2.5.
    per_token = 2 * shape.weights * (forward + 1 + (not keys.get("use_peft")))
    per_pair = 4 * shape.layers * shape.query_width * (forward + 2.5)
    lengths = [work.mean_prompt + reply for reply in work.reply_tokens.values()]
    return fmean(per_token * length + per_pair * length**2 / 2 for length in lengths)


def _steps(recipe: Recipe, stage: str, work: RunSize) -> int:
    return planned_steps(recipe, stage, work.problems["train"], work.prices)


def _collection_effort(recipe: Recipe, work: RunSize, card: Card) -> Effort:
    if not recipe.adaptive:
        # A ladder is sampled once, in its longest mode. The forced answers are too short to count.
        ladders, shortest_first = ladders_of(recipe), sorted(work.reply_tokens.items(), key=itemgetter(1))
        work = replace(work, reply_tokens={ladders[mode]: tokens for mode, tokens in shortest_first})
    problems = {**work.problems, "train": problems_of(recipe, "collect", work.problems["train"])}
    replies = sum(problems.values()) * len(work.reply_tokens) * recipe.k
    seconds = _generation_seconds(recipe, "collect", work, card, replies / recipe.num_processes)
    return Effort(replies * work.mean_reply, seconds)


def _sft_effort(recipe: Recipe, work: RunSize, card: Card) -> Effort:
    rows = _steps(recipe, "sft", work) * rows_per_step(recipe, "sft")
    seconds = _training_seconds(recipe, "sft", work, card, rows / recipe.num_processes)
    return Effort(rows * (work.mean_prompt + work.mean_reply), seconds)


def _distillation_effort(recipe: Recipe, work: RunSize, card: Card) -> Effort:
    """Assumes that a teacher is found. The teacher's passes make a row cost about 1.5 times one of GRPO's."""
    is_native = recipe.reply_format == "native"
    if not (recipe.anchor_share or (is_native and recipe.brief_requests)):
        return Effort(0, 0)
    lengths = {mode: min(tokens, recipe.distill_tokens) for mode, tokens in work.reply_tokens.items()}
    capped = replace(work, reply_tokens=lengths)
    steps, rows = _steps(recipe, "distill", work), rows_per_step(recipe, "distill")
    rows_per_gpu = rows // recipe.num_processes
    seconds = steps * _generation_seconds(recipe, "grpo", capped, card, rows_per_gpu, rows_per_gpu)
    seconds += steps * 1.5 * _training_seconds(recipe, "grpo", capped, card, rows_per_gpu)
    teacher_trials = recipe.teacher_problems * (1 + len(recipe.brief_requests)) if is_native else 0
    seconds += _generation_seconds(recipe, "grpo", work, card, teacher_trials / recipe.num_processes)
    return Effort(steps * rows * capped.mean_reply + teacher_trials * work.mean_reply, seconds)


def _grpo_effort(recipe: Recipe, work: RunSize, card: Card) -> Effort:
    steps, gpus = _steps(recipe, "grpo", work), recipe.num_processes
    rollouts, batch = steps * rows_per_step(recipe, "grpo"), generation_batch(recipe)
    seconds = rollouts / batch * _generation_seconds(recipe, "grpo", work, card, batch // gpus, batch // gpus)
    seconds += _training_seconds(recipe, "grpo", work, card, rollouts / gpus)

    save_steps = recipe.grpo.get("save_steps", TRAINING_STAGES["grpo"].defaults["save_steps"])
    validations = 1 + math.ceil(steps / save_steps if save_steps >= 1 else 1 / (save_steps or 1))
    prices = 1 if recipe.reply_format == "native" else work.prices
    cases = min(recipe.checkpoint_problems, work.problems["validation"]) * prices
    at_once = rows_per_step(recipe, "grpo") // gpus
    seconds += validations * _generation_seconds(recipe, "grpo", work, card, cases / gpus, at_once)
    return Effort((rollouts + validations * cases) * work.mean_reply, seconds)


def _evaluation_effort(recipe: Recipe, work: RunSize, card: Card) -> Effort:
    """Two models are scored, SFT's and GRPO's, so an engine starts a second time."""
    replies = (
        2 * work.problems["test"] * (work.prices * recipe.eval_k + len(recipe.choices) * recipe.routing_k)
    )
    seconds = _generation_seconds(recipe, "eval", work, card, replies / recipe.num_processes)
    return Effort(replies * work.mean_reply, seconds + START_UP_SECONDS)


def efforts(recipe: Recipe, work: RunSize, card: Card) -> dict[str, Effort]:
    stages = {
        "collect": _collection_effort(recipe, work, card),
        "sft": _sft_effort(recipe, work, card),
        "distill": _distillation_effort(recipe, work, card),
        "grpo": _grpo_effort(recipe, work, card),
        "eval": _evaluation_effort(recipe, work, card),
    }
    return {name: Effort(each.tokens, each.seconds + START_UP_SECONDS) for name, each in stages.items()}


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
    """Picks the largest useful batch that fits. The rows of a step stay the same, so a run can change cards."""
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
    """Sets the batch sizes, and vLLM's share of the card, for a run that has no recipe."""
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
