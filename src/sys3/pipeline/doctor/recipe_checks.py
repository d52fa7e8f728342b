"""Whether a recipe's numbers agree with each other, with its model and with a card."""

from collections.abc import Iterator, Mapping

from sys3.pipeline.doctor import footprint
from sys3.pipeline.doctor.cards import Card
from sys3.pipeline.doctor.duration import Effort
from sys3.pipeline.doctor.findings import Finding, gib
from sys3.pipeline.doctor.workload import Workload
from sys3.pipeline.launch import accelerate_settings, is_sharded
from sys3.pipeline.recipe import Recipe
from sys3.training.settings import (
    TRL_BATCH_SIZE,
    TRL_NUM_GENERATIONS,
    planned_steps,
    problems_of,
    rows_per_step,
)

TIGHT = 0.9
"""Above this share of a card, the estimate's error decides whether a stage fits."""
FEW_SFT_STEPS = 20
MANY_GRPO_VISITS = 50


def check_launch(recipe: Recipe) -> Iterator[Finding]:
    settings = accelerate_settings(recipe)
    if recipe.num_processes > 1 and not settings:
        text = f"'{recipe.accelerate_config}' is not ddp, fsdp or a readable accelerate config."
        yield Finding("error", "launch", text, "accelerate_config")
    if is_sharded(recipe):
        if (settings.get("fsdp_config") or {}).get("fsdp_state_dict_type") != "FULL_STATE_DICT":
            fix = "fsdp_state_dict_type: FULL_STATE_DICT, in the file that accelerate_config names"
            yield Finding("error", "launch", "Sharded checkpoints hold no model to merge.", fix)
        if recipe.sft.get("use_peft"):
            text = "PEFT cannot train the mode tokens' rows under FSDP."
            yield Finding("error", "launch", text, "accelerate_config: ddp, or sft.use_peft: false")
    if recipe.grpo.get("use_vllm") and not footprint.is_colocated(recipe):
        text = "GRPO waits for a vLLM server, which sys3 does not start. It needs GPUs of its own."
        yield Finding("warning", "launch", text, "start it as docs/gpu.md shows, or grpo.vllm_mode: colocate")
    if footprint.is_colocated(recipe) and recipe.num_processes % recipe.grpo.get(
        "vllm_tensor_parallel_size", 1
    ):
        text = f"vLLM's tensor parallel size does not divide {recipe.num_processes} processes."
        yield Finding("error", "launch", text, "grpo.vllm_tensor_parallel_size")
    if recipe.sft.get("padding_free") and "flash" not in recipe.attn_implementation:
        text = "Without flash attention, a padding-free batch attends over its whole length, which is slow."
        yield Finding("warning", "launch", text, "sft.train_sampling_strategy: batch_rebalance instead")


def _check_visits(recipe: Recipe, work: Workload, group: int) -> Iterator[Finding]:
    steps = planned_steps(recipe, "grpo", work.problems["train"], work.prices)
    groups = steps * rows_per_step(recipe, "grpo") / group
    problems = problems_of(recipe, "grpo", work.problems["train"])
    if (visits := groups / problems) > MANY_GRPO_VISITS:
        text = (
            f"GRPO trains on each of {problems:,} problems {visits:,.0f} times, and may only memorise them."
        )
        yield Finding("warning", "batches", text, "grpo.max_steps")


def check_batches(recipe: Recipe, work: Workload | None) -> Iterator[Finding]:
    keys = recipe.grpo
    pass_rows = keys.get("per_device_train_batch_size", TRL_BATCH_SIZE) * recipe.num_processes
    passes = keys.get("steps_per_generation") or keys.get("gradient_accumulation_steps", 1)
    rollouts = keys.get("generation_batch_size") or pass_rows * passes
    generations = keys.get("num_generations", TRL_NUM_GENERATIONS)
    group = generations * (len(recipe.modes) if recipe.rollout_modes == "forced" else 1)
    fix = "grpo.gradient_accumulation_steps, grpo.per_device_train_batch_size or grpo.num_generations"
    if generations < 2:
        yield Finding("error", "batches", "GRPO compares two or more replies.", "grpo.num_generations")
    elif rollouts % pass_rows:
        text = f"{rollouts} rollouts do not divide into passes of {pass_rows}."
        yield Finding("error", "batches", text, "grpo.generation_batch_size")
    elif rollouts % group:
        yield Finding("error", "batches", f"{rollouts} rollouts do not divide into groups of {group}.", fix)
    elif work and rollouts // group > problems_of(recipe, "grpo", work.problems["train"]) * work.prices:
        text = f"A GRPO batch needs {rollouts // group} prompts, more than there are."
        yield Finding("error", "batches", text, fix)
    else:
        text = f"SFT takes {rows_per_step(recipe, 'sft')} rows a step; GRPO, {rollouts // group} groups of {group}."
        yield Finding("ok", "batches", text)
        if work:
            yield from _check_visits(recipe, work, group)
    if work and (steps := planned_steps(recipe, "sft", work.problems["train"], work.prices)) < FEW_SFT_STEPS:
        text = f"SFT takes {steps} steps, which may be too few to learn the mode tokens."
        yield Finding("warning", "batches", text, "sft.num_train_epochs, or a smaller batch")


def check_context(recipe: Recipe, work: Workload) -> Iterator[Finding]:
    mode, row = max(recipe.modes, key=lambda mode: mode.max_tokens), footprint.longest_row(recipe, work)
    text = (
        f"The longest prompt and the cap of '{mode.name}' take {row:,} of {work.shape.context:,} positions."
    )
    fits = row <= work.shape.context
    yield (
        Finding("ok", "context", text)
        if fits
        else Finding("error", "context", text, "that mode's max_tokens")
    )


def _fit(stage: str, needed: float, card: Card | None, fix: str) -> Finding:
    text = f"{stage} takes an estimated {gib(needed)} a GPU"
    if card is None:
        return Finding("ok", "memory", f"{text}.")
    free = card.memory - card.used
    text += f", of {gib(free)} free."
    if needed <= TIGHT * free:
        return Finding("ok", "memory", text)
    return Finding("warning" if needed <= free else "error", "memory", text, fix)


def _vllm_fit(recipe: Recipe, stage: str, work: Workload, card: Card | None) -> Finding:
    """vLLM takes a fixed share of the card, which must be free and must hold one longest reply."""
    if stage == "grpo":
        name, key = "vLLM in grpo", "grpo.vllm_gpu_memory_utilization"
        shards, row = recipe.grpo.get("vllm_tensor_parallel_size", 1), footprint.longest_row(recipe, work)
    else:
        name, key = "vLLM in collect and eval", "vllm_kwargs.gpu_memory_utilization"
        shards = int(recipe.vllm_kwargs.get("tensor_parallel_size", 1))
        row = min(work.shape.context, recipe.max_prompt_tokens + max(m.max_tokens for m in recipe.modes))
    least = footprint.generation_memory(recipe, work.shape, row, shards)
    text = f"{name} needs an estimated {gib(least)} at least"
    if card is None:
        return Finding("ok", "memory", f"{text}.")
    share = footprint.vllm_share(recipe, stage) * card.memory
    text += f", and takes {gib(share)}."
    if share > card.memory - card.used:
        return Finding("error", "memory", f"{text} Other programs hold {gib(card.used)}.", f"lower {key}")
    if share < least:
        return Finding("error", "memory", text, f"raise {key}, or lower the modes' max_tokens")
    return Finding("ok", "memory", text)


def check_gpu_memory(recipe: Recipe, work: Workload, card: Card | None) -> Iterator[Finding]:
    """Without a card, each stage's need is given and not judged."""
    if recipe.engine == "vllm":
        yield _vllm_fit(recipe, "collect", work, card)
    elif recipe.engine == "transformers":
        cached = recipe.generate_batch_size * footprint.longest_row(recipe, work)
        needed = footprint.generation_memory(recipe, work.shape, cached)
        yield _fit("collect or eval", needed, card, "lower generate_batch_size, or engine: vllm")
    for stage in ("sft", "grpo"):
        keys, with_vllm = getattr(recipe, stage), stage == "grpo" and footprint.is_colocated(recipe)
        fixes = [f"lower {stage}.per_device_train_batch_size and raise {stage}.gradient_accumulation_steps"]
        if not keys.get("use_peft"):
            fixes.append(f"{stage}.use_peft: true, or more num_processes with accelerate_config: fsdp")
        if with_vllm:
            fixes.append("lower grpo.vllm_gpu_memory_utilization, or grpo.vllm_enable_sleep_mode: true")
            yield _vllm_fit(recipe, stage, work, card)
        elif stage == "grpo" and not keys.get("use_vllm"):
            fixes.append("grpo.use_vllm: true")
        if card:
            needed = footprint.stage_peak(recipe, stage, work, card)
            name = f"{stage} with its vLLM" if with_vllm else stage
        else:
            needed = footprint.training_memory(recipe, stage, work).peak
            name = f"{stage} without its vLLM" if with_vllm else stage
        yield _fit(name, needed, card, "; or ".join(fixes))


def check_duration(recipe: Recipe, efforts: Mapping[str, Effort], card: Card | None) -> Iterator[Finding]:
    tokens = ", ".join(f"{stage} {effort.tokens / 1e6:,.1f}M" for stage, effort in efforts.items())
    yield Finding("ok", "tokens", f"Estimated: {tokens}.")
    if card is None:
        yield Finding("ok", "hours", "Not estimated without a GPU. Name one with --gpu.")
        return
    hours = {stage: effort.seconds / 3600 for stage, effort in efforts.items()}
    total, parts = sum(hours.values()), ", ".join(f"{stage} {taken:.1f}" for stage, taken in hours.items())
    text = f"A rough estimate on {recipe.num_processes} × {card.name}: {total:.1f} ({parts})."
    if card.speed_of:
        text += f" That card's speed is not known, so the {card.speed_of}'s stands in."
    if recipe.max_hours is None or total <= recipe.max_hours:
        yield Finding("ok", "hours", text)
    elif total - hours["grpo"] < recipe.max_hours:
        yield Finding(
            "warning", "hours", f"{text} max_hours will end GRPO early.", "grpo.max_steps, max_hours"
        )
    else:
        fix = "max_train_problems, max_test_problems, k, routing_k or max_hours"
        yield Finding("warning", "hours", f"{text} That passes max_hours even without GRPO.", fix)
