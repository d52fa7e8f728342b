"""Picks a recipe's reply format, and fills in what the native format needs: heads, a baseline and one LoRA."""

from collections.abc import Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from sys3.config.stages import LORA_KEYS
from sys3.core.manifest import Manifest
from sys3.core.modes import AS_SERVED, NO_THINK, Mode, budget_for_cap
from sys3.core.reply_formats import ThinkingTemplate, usual_thinking_mode, why_not_native, with_native_heads
from sys3.engines.local import context_length, load_tokenizer
from sys3.errors import UserError
from sys3.pipeline.recipe import R, Recipe

NATIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"use_peft": True, "learning_rate": 2e-4},
    "grpo": {"use_peft": True, "learning_rate": 5e-5},
}
"""TRL's own learning rates are for full fine-tuning, and barely move a LoRA."""

LONGEST_DEFAULT_REPLY, LONGEST_DEFAULT_PROMPT = 8192, 16_384
_SIZING_KEYS = (
    "per_device_",
    "gradient_accumulation",
    "vllm_gpu",
    "vllm_enable",
    "vllm_mode",
    "num_gen",
    "generation_",
    "steps_per",
)
"""A recipe that sets a key with one of these prefixes is not fitted to its card."""
BRIEF_OPENING = "Okay, I will keep this short."
"""Draws the cheaper mode from a model that cannot stop thinking."""


def _why_not_one_lora(recipe: Recipe) -> str | None:
    if False in (recipe.sft.get("use_peft"), recipe.grpo.get("use_peft")):
        return "it trains one LoRA through every stage, and use_peft is false"
    for key in set(LORA_KEYS) - {"use_peft"}:
        if key in recipe.grpo and recipe.grpo[key] != recipe.sft.get(key):
            return f"GRPO continues SFT's LoRA, so grpo.{key} must equal sft.{key} or be left out"
    return None


def _with_baseline(recipe: R) -> R:
    """Adds the base model as it is served today, with as much room as the adapter will have."""
    if any(mode.name == AS_SERVED for mode in recipe.modes):
        return recipe.model_copy(update={"baseline": recipe.baseline or AS_SERVED})
    if recipe.baseline not in (None, AS_SERVED) or Manifest.of(recipe.model_name_or_path):
        return recipe
    usual, cap = usual_thinking_mode(recipe.uninstructed_modes), max(m.max_tokens for m in recipe.modes)
    room = {"max_tokens": cap, "budget": budget_for_cap(cap)} if usual.max_tokens < cap else {}
    as_served = usual.model_copy(update={"name": AS_SERVED, "opening": None, "native": None, **room})
    return recipe.model_copy(update={"modes": (*recipe.modes, as_served), "baseline": AS_SERVED})


def _as_native(recipe: R) -> R:
    sections = {stage: defaults | getattr(recipe, stage) for stage, defaults in NATIVE_DEFAULTS.items()}
    weighting = {} if "label_weighting" in recipe.model_fields_set else {"label_weighting": "stake"}
    recipe = _with_baseline(recipe.model_copy(update={"reply_format": "native", **sections, **weighting}))
    # Requests with no gold answer are compared with what the user serves today.
    served = recipe.baseline if recipe.baseline in [mode.name for mode in recipe.modes] else None
    return recipe.model_copy(update={"agreement_mode": recipe.agreement_mode or served})


def _as_tagged(recipe: R, reason: str) -> R:
    if opening := next((mode.name for mode in recipe.modes if mode.opening), None):
        raise UserError(
            f"mode '{opening}' has an opening, which needs the native reply format, but {reason}."
        )
    if recipe.is_native:
        modes = tuple(mode.model_copy(update={"native": None}) for mode in recipe.modes)
        recipe = recipe.model_copy(update={"modes": modes})
    return recipe.model_copy(update={"reply_format": "tagged"})


def with_heads(recipe: R) -> R:
    """Reads a native recipe's heads from its model. Every stage that samples or trains needs them."""
    if recipe.reply_format != "native" or all(mode.native for mode in recipe.modes):
        return recipe
    tokenizer = load_tokenizer(recipe.model_name_or_path, recipe)
    if (template := ThinkingTemplate.read(tokenizer)) is None:
        raise UserError(
            f"the chat template of {recipe.model_name_or_path} has no <think> block. Set reply_format: tagged."
        )
    return recipe.model_copy(update={"modes": with_native_heads(recipe.modes, tokenizer, template)})


def _thinking_template(recipe: Recipe) -> ThinkingTemplate | Literal["unknown"] | None:
    """None if the model does not think. "unknown" if its files cannot be read, as when only a server has them."""
    name = recipe.model_name_or_path or ""
    if "/" not in name and not Path(name).is_dir():
        return "unknown"
    try:
        return ThinkingTemplate.read(load_tokenizer(name, recipe))
    except (UserError, ModuleNotFoundError):
        return "unknown"


def _with_thinking_modes(recipe: R, template: ThinkingTemplate, stored: Mapping[str, Any]) -> R:
    """Fills in modes, engine and batches for a thinking model's run that lists no modes. The user's keys win."""
    context = context_length(recipe.model_name_or_path, recipe)
    cap = min(LONGEST_DEFAULT_REPLY, context // 2)
    think = Mode(name="think", instruction="", thinking=True, budget=budget_for_cap(cap), max_tokens=cap)
    cheaper = Mode(name=NO_THINK, instruction="", max_tokens=cap)
    if template.after_thinking is None:
        cheaper = think.model_copy(update={"name": "brief", "opening": BRIEF_OPENING})
    on_vllm = find_spec("vllm") is not None
    defaults = {
        "engine": "vllm" if on_vllm else "transformers",
        "max_prompt_tokens": min(LONGEST_DEFAULT_PROMPT, context - cap),
        "fit_to_card": not any(key.startswith(_SIZING_KEYS) for key in [*recipe.sft, *recipe.grpo]),
    }
    keys: dict[str, Any] = {
        key: value for key, value in defaults.items() if key not in recipe.model_fields_set
    }
    keys["sft"] = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 16,
        "lora_r": 16,
    } | recipe.sft
    rollouts: dict[str, Any] = {"use_vllm": on_vllm and keys.get("engine", recipe.engine) != "transformers"}
    if fitted := stored.get("grpo", {}).get("generation_batch_size"):
        # It was fitted to a card when the run began, and shapes GRPO's result.
        rollouts["generation_batch_size"] = fitted
    keys["grpo"] = (
        rollouts | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 64} | recipe.grpo
    )
    return recipe.model_copy(update=keys | {"modes": (cheaper, think)})


def with_reply_format(recipe: R, stored: Mapping[str, Any]) -> R:
    """Settles the reply format: the recipe's, else the trained model's, else the stored run's, else native if possible.

    `stored` is the config of the run that is already in the recipe's folder, if there is one.
    """
    trained = Manifest.of(recipe.model_name_or_path)
    inherited = trained and ("native" if trained.is_native else "tagged")
    if inherited and recipe.reply_format not in (None, inherited):
        raise UserError(f"{recipe.model_name_or_path} was trained in the {inherited} format, and keeps it.")
    wanted = recipe.reply_format or inherited or stored.get("reply_format")
    if wanted == "tagged":
        return _as_tagged(recipe, "this run is tagged")
    read_template = cache(partial(_thinking_template, recipe))
    if "modes" not in recipe.model_fields_set and isinstance(template := read_template(), ThinkingTemplate):
        recipe = _with_thinking_modes(recipe, template, stored)
    if reason := why_not_native(recipe.modes) or _why_not_one_lora(recipe):
        if wanted:
            raise UserError(f"reply_format is native, but {reason}.")
        return _as_tagged(recipe, reason)
    if recipe.has_own_instructions and not (wanted or recipe.is_native):
        return _as_tagged(recipe, "modes with different instructions are tagged unless you set reply_format")
    if recipe.is_native:
        return with_heads(_as_native(recipe))
    if not (isinstance(read_template(), ThinkingTemplate) or wanted):
        return _as_tagged(recipe, "the model's chat template is not known to think")
    # doctor and the report also work without the model's files.
    return _as_native(recipe) if read_template() == "unknown" else with_heads(_as_native(recipe))
