"""Checks that a recipe's numbers agree with each other, with its model, and with this machine or a named card."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from sys3.config.stages import STAGES
from sys3.config.training import (
    TRL_BATCH_SIZE,
    TRL_NUM_GENERATIONS,
    planned_steps,
    problems_of,
    rows_per_step,
)
from sys3.engines.vllm import WITHOUT_NVCC
from sys3.pipeline.estimates import (
    TIGHT,
    Effort,
    disk,
    efforts,
    fitted_to,
    generation_batch,
    generation_memory,
    host_memory,
    is_colocated,
    longest_row,
    rows_per_pass,
    stage_peak,
    summary,
    training_memory,
    vllm_share,
)
from sys3.pipeline.launch import accelerate_settings, is_sharded
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.survey import (
    CARDS,
    Card,
    Finding,
    Level,
    RunSize,
    Shape,
    driver_cuda_version,
    gib,
    survey,
    visible_cards,
)

_WITHOUT_VLLM = "or set engine: transformers and grpo.use_vllm: false, which is slow"


def uses_vllm(recipe: Recipe) -> bool:
    return recipe.engine == "vllm" or bool(recipe.grpo.get("use_vllm"))


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _requirements(extra: str) -> dict[str, Requirement]:
    every = map(Requirement, requires("sys3") or [])
    return {each.name: each for each in every if each.marker and each.marker.evaluate({"extra": extra})}


def check_libraries(recipe: Recipe) -> Iterator[Finding]:
    needed = _requirements("train") | ({"vllm": _requirements("gpu")["vllm"]} if uses_vllm(recipe) else {})
    install = f"pip install '.[{'gpu' if uses_vllm(recipe) else 'train'}]'"
    good = []
    for name, requirement in needed.items():
        found = installed(name)
        if found and requirement.specifier.contains(found, prereleases=True):
            good.append(f"{name} {found}")
        else:
            text = f"sys3 needs {name}{requirement.specifier}, and {found or 'none'} is installed."
            yield Finding(
                "error", "versions", text, f"{install}, {_WITHOUT_VLLM}" if name == "vllm" else install
            )
    if good:
        yield Finding("ok", "versions", ", ".join(good) + ".")

    extras = {}
    if recipe.attn_implementation == "flash_attention_2" and not find_spec("kernels"):
        extras["flash_attn"] = "attn_implementation"
    for stage in STAGES:
        keys = getattr(recipe, stage)
        for tracker in ("wandb", "mlflow", "trackio"):
            if tracker in (keys.get("report_to") or ()):
                extras[tracker] = f"{stage}.report_to"
        if keys.get("use_liger_kernel"):
            extras["liger_kernel"] = f"{stage}.use_liger_kernel"
        if any(word in keys.get("optim", "") for word in ("8bit", "paged")):
            extras["bitsandbytes"] = f"{stage}.optim"
    for package, key in extras.items():
        if not find_spec(package):
            yield Finding("error", "versions", f"{key} needs {package}.", f"{key}, or pip install {package}")


def check_driver(
    recipe: Recipe, cards: Sequence[Card], driver: str | None, built_for: str | None
) -> Iterator[Finding]:
    """`driver` is the newest CUDA that the driver runs, and `built_for` the CUDA that torch was built with."""
    if cards:
        text = f"{len(cards)} × {cards[0].name}, {gib(cards[0].memory)}; torch is built for CUDA {built_for}."
        yield Finding("ok", "gpu", text)
    elif driver and not built_for:
        text = "There is an NVIDIA driver, but torch has no CUDA support."
        yield Finding("error", "gpu", text, "pip install '.[gpu]' in a new environment")
    elif driver and built_for and Version(driver).major < Version(built_for).major:
        text = f"The driver runs CUDA up to {driver}, and torch is built for {built_for}."
        yield Finding("error", "gpu", text, "upgrade the NVIDIA driver; CUDA 13 needs version 580 or later")
    elif uses_vllm(recipe) and "cpu" not in (installed("vllm") or ""):
        fix = f"check CUDA_VISIBLE_DEVICES, {_WITHOUT_VLLM}. --gpu H100 plans for another machine"
        yield Finding("error", "gpu", "No GPU is visible, and vLLM needs one.", fix)
    else:
        yield Finding("ok", "gpu", "No GPU is visible, so every stage runs on the CPU.")


def check_cards(recipe: Recipe, cards: Sequence[Card]) -> Iterator[Finding]:
    if not cards:
        return
    if recipe.num_processes > len(cards):
        text = f"The recipe starts {recipe.num_processes} processes, and {len(cards)} GPUs are visible."
        yield Finding("error", "gpu", text, "num_processes")
    if not cards[0].has_bf16:
        level: Level = "error" if recipe.dtype == "bfloat16" else "warning"
        text = f"{cards[0].name} has no bfloat16, and float32 takes twice the memory."
        yield Finding(level, "gpu", text, "dtype")
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        text = "Triton, which TRL's loss and vLLM use, needs a C compiler and Python's headers."
        yield Finding("error", "gpu", text, "apt install gcc python3-dev")
    if uses_vllm(recipe):
        yield _check_sampler()


def _check_sampler() -> Finding:
    ((name, off),) = WITHOUT_NVCC.items()
    if os.environ.get(name, off) == off:
        return Finding("ok", "gpu", f"vLLM starts with {name}={off}, so it needs no nvcc.")
    if shutil.which("nvcc") or (Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin/nvcc").exists():
        return Finding("ok", "gpu", "vLLM samples with FlashInfer, and nvcc is there to compile it.")
    text = "vLLM is told to sample with FlashInfer, which compiles with nvcc, and there is none."
    return Finding("error", "gpu", text, f"unset {name}, or install the CUDA toolkit")


def check_folder(recipe: Recipe, shape: Shape | None) -> Iterator[Finding]:
    if recipe.output_dir is None:
        yield Finding("error", "disk", "The recipe names no run folder.", "output_dir")
        return
    folder = recipe.output_dir.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield Finding("error", "disk", f"{existing} is not a folder that can be written to.", "output_dir")
    elif shape:
        own = (path for name in (*STAGES, "export") for path in (folder / name).rglob("*"))
        written = sum(path.stat().st_size for path in own if path.is_file())
        needed, free = max(0, disk(recipe, shape) - written), shutil.disk_usage(existing).free
        text = f"The run writes an estimated {gib(needed)}, apart from the base model; {gib(free)} is free."
        fix = "output_dir, or lower sft.save_total_limit and grpo.save_total_limit"
        yield Finding("ok", "disk", text) if needed < free else Finding("error", "disk", text, fix)


def check_host_memory(recipe: Recipe, shape: Shape) -> Iterator[Finding]:
    needed, total = host_memory(recipe, shape), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    text = f"Loading and merging weights take an estimated {gib(needed)} of the host's {gib(total)}."
    fix = "lower num_processes, or a smaller model_name_or_path"
    yield Finding("ok", "memory", text) if needed < 0.9 * total else Finding("warning", "memory", text, fix)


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
    if recipe.grpo.get("use_vllm") and not is_colocated(recipe):
        text = "GRPO waits for a vLLM server, which sys3 does not start. It needs GPUs of its own."
        yield Finding("warning", "launch", text, "start it as docs/gpu.md shows, or grpo.vllm_mode: colocate")
    if is_colocated(recipe) and recipe.num_processes % recipe.grpo.get("vllm_tensor_parallel_size", 1):
        text = f"vLLM's tensor parallel size does not divide {recipe.num_processes} processes."
        yield Finding("error", "launch", text, "grpo.vllm_tensor_parallel_size")
    if recipe.sft.get("padding_free") and "flash" not in recipe.attn_implementation:
        text = "Without flash attention, a padding-free batch attends over its whole length, which is slow."
        yield Finding("warning", "launch", text, "sft.train_sampling_strategy: batch_rebalance instead")


def _check_visits(recipe: Recipe, work: RunSize, group: int) -> Iterator[Finding]:
    steps = planned_steps(recipe, "grpo", work.problems["train"], work.prices)
    groups = steps * rows_per_step(recipe, "grpo") / group
    problems = problems_of(recipe, "grpo", work.problems["train"])
    if (visits := groups / problems) > MANY_GRPO_VISITS:
        text = (
            f"GRPO trains on each of {problems:,} problems {visits:,.0f} times, and may only memorise them."
        )
        yield Finding("warning", "batches", text, "grpo.max_steps")


def check_batches(recipe: Recipe, work: RunSize | None) -> Iterator[Finding]:
    pass_rows, rollouts = rows_per_pass(recipe), generation_batch(recipe)
    generations = recipe.grpo.get("num_generations", TRL_NUM_GENERATIONS)
    group = generations * (len(recipe.taught_modes) if recipe.rollout_modes == "forced" else 1)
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
        text = f"SFT takes {steps} steps, which may be too few to learn to choose a mode."
        yield Finding("warning", "batches", text, "sft.num_train_epochs, or a smaller batch")


def check_context(recipe: Recipe, work: RunSize) -> Iterator[Finding]:
    mode, row = max(recipe.modes, key=lambda mode: mode.max_tokens), longest_row(recipe, work)
    text = (
        f"The longest prompt and the cap of '{mode.name}' take {row:,} of {work.shape.context:,} positions."
    )
    if row <= work.shape.context:
        yield Finding("ok", "context", text)
    else:
        yield Finding("error", "context", text, "that mode's max_tokens")


def _fit(stage: str, needed: float, card: Card | None, fix: str) -> Finding:
    text = f"{stage} takes an estimated {gib(needed)} a GPU"
    if card is None:
        return Finding("ok", "memory", f"{text}.")
    free = card.memory - card.used
    text += f", of {gib(free)} free."
    if needed <= TIGHT * free:
        return Finding("ok", "memory", text)
    return Finding("warning" if needed <= free else "error", "memory", text, fix)


def _vllm_fit(recipe: Recipe, stage: str, work: RunSize, card: Card | None) -> Finding:
    """vLLM takes a fixed share of the card, which must be free and must hold one longest reply."""
    if stage == "grpo":
        name, key = "vLLM in grpo", "grpo.vllm_gpu_memory_utilization"
        shards, row = recipe.grpo.get("vllm_tensor_parallel_size", 1), longest_row(recipe, work)
    else:
        name, key = "vLLM in collect and eval", "vllm_kwargs.gpu_memory_utilization"
        shards = int(recipe.vllm_kwargs.get("tensor_parallel_size", 1))
        row = min(work.shape.context, recipe.max_prompt_tokens + max(m.max_tokens for m in recipe.modes))
    least = generation_memory(recipe, work.shape, row, shards)
    text = f"{name} needs an estimated {gib(least)} at least"
    if card is None:
        return Finding("ok", "memory", f"{text}.")
    share = vllm_share(recipe, stage) * card.memory
    text += f", and takes {gib(share)}."
    if share > card.memory - card.used:
        return Finding("error", "memory", f"{text} Other programs hold {gib(card.used)}.", f"lower {key}")
    if share < least:
        return Finding("error", "memory", text, f"raise {key}, or lower the modes' max_tokens")
    return Finding("ok", "memory", text)


def check_gpu_memory(recipe: Recipe, work: RunSize, card: Card | None) -> Iterator[Finding]:
    """Without a card, each stage's need is given and not judged."""
    if recipe.engine == "vllm":
        yield _vllm_fit(recipe, "collect", work, card)
    elif recipe.engine == "transformers":
        cached = recipe.generate_batch_size * longest_row(recipe, work)
        needed = generation_memory(recipe, work.shape, cached)
        yield _fit("collect or eval", needed, card, "lower generate_batch_size, or engine: vllm")
    for stage in ("sft", "grpo"):
        keys, with_vllm = getattr(recipe, stage), stage == "grpo" and is_colocated(recipe)
        fixes = [f"lower {stage}.per_device_train_batch_size and raise {stage}.gradient_accumulation_steps"]
        if keys.get("per_device_train_batch_size", TRL_BATCH_SIZE) == 1:
            fixes = ["lower the modes' max_tokens"]
        if not keys.get("use_peft"):
            fixes.append(f"{stage}.use_peft: true, or more num_processes with accelerate_config: fsdp")
        if with_vllm:
            fixes.append("lower grpo.vllm_gpu_memory_utilization, or grpo.vllm_enable_sleep_mode: true")
            yield _vllm_fit(recipe, stage, work, card)
        elif stage == "grpo" and not keys.get("use_vllm"):
            fixes.append("grpo.use_vllm: true")
        if card:
            needed = stage_peak(recipe, stage, work, card)
            name = f"{stage} with its vLLM" if with_vllm else stage
        else:
            needed = training_memory(recipe, stage, work).peak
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
    if recipe.max_hours and total > recipe.max_hours:
        text += f" max_hours will cut it to about {recipe.max_hours / total:.0%} of that work."
    yield Finding("ok", "hours", text)


def _torch_cuda_version() -> str | None:
    if not find_spec("torch"):
        return None
    import torch

    return torch.version.cuda


def examine(recipe: Recipe, planned_card: Card | None = None) -> list[Finding]:
    """With `planned_card` the recipe is judged against that card, and this machine is not looked at."""
    work, findings = survey(recipe)
    card = planned_card
    if planned_card:
        text = f"Planning for {recipe.num_processes} × {planned_card.name}; this machine is not checked."
        findings.append(Finding("ok", "gpu", text))
    else:
        cards = visible_cards()
        findings += check_libraries(recipe)
        findings += check_driver(recipe, cards, driver_cuda_version(), _torch_cuda_version())
        findings += check_cards(recipe, cards)
        if cards:
            in_use = cards[: recipe.num_processes]
            card = replace(min(in_use, key=lambda each: each.memory), used=max(each.used for each in in_use))
        if card and not card.has_bf16 and recipe.dtype == "auto":
            recipe = recipe.model_copy(update={"dtype": "float32"})
        findings += check_folder(recipe, work.shape if work else None)
        findings += check_host_memory(recipe, work.shape) if work else []
    if recipe.fit_to_card and card and work:
        recipe = fitted_to(card, recipe, work)
        findings.append(Finding("ok", "recipe", summary(recipe)))
    findings += check_launch(recipe)
    findings += check_batches(recipe, work)
    if work:
        findings += check_context(recipe, work)
        findings += check_gpu_memory(recipe, work, card)
        # The tokens are the same on any card.
        findings += check_duration(recipe, efforts(recipe, work, card or CARDS["H100"]), card)
    return findings
