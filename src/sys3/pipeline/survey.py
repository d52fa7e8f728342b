"""What `sys3 doctor` starts from: the card, the model's sizes, and how much work a recipe is."""

import math
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, Literal

from sys3.core.prompts import prompt_ids
from sys3.core.run_folder import RunFolder
from sys3.engines.local import load_model_config, load_tokenizer
from sys3.errors import UserError
from sys3.grading.scorer import load_scorer
from sys3.outcomes.table import without_completions
from sys3.pipeline.recipe import Recipe, RunConfig
from sys3.problems.splits import grpo_only, load_problems
from sys3.rollout.machine import Rollout
from sys3.rollout.prompt_limits import PRICE_LINE_TOKENS
from sys3.types import Problem

GIB = 2**30
Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    level: Level
    """An error would stop the run; a warning might stop or spoil it."""
    topic: str
    text: str
    fix: str = ""
    """The key to change, or the command to run."""


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


@dataclass(frozen=True)
class Card:
    name: str
    memory: float
    """Bytes that a program can use."""
    flops: float
    """Dense bfloat16 operations a second."""
    bandwidth: float
    """Bytes a second."""
    used: float = 0
    """Bytes that other programs hold."""
    has_bf16: bool = True
    speed_of: str | None = None
    """The listed card whose speed stands in for its own."""


CARDS = {
    card.name.upper(): card
    for card in [
        Card("H200", 139 * GIB, 990e12, 4.8e12),
        Card("H200-NVL", 139 * GIB, 835e12, 4.8e12),
        Card("H100", 79 * GIB, 990e12, 3.35e12),
        Card("H100-NVL", 93 * GIB, 835e12, 3.9e12),
        Card("H100-PCIe", 79 * GIB, 756e12, 2.0e12),
        Card("H20", 95 * GIB, 148e12, 4.0e12),
        Card("A100", 79 * GIB, 312e12, 2.0e12),
        Card("L40S", 44 * GIB, 362e12, 0.86e12),
        Card("A6000", 47 * GIB, 155e12, 0.77e12),
        Card("4090", 23.5 * GIB, 165e12, 1.0e12),
        Card("3090", 23.5 * GIB, 71e12, 0.94e12),
        Card("A10", 22 * GIB, 125e12, 0.6e12),
        Card("L4", 22 * GIB, 121e12, 0.3e12),
    ]
}


def named_card(name: str) -> Card:
    if name.upper() not in CARDS:
        raise UserError(
            f"gpu must be one of {', '.join(card.name for card in CARDS.values())}; got '{name}'."
        )
    return CARDS[name.upper()]


def card_like(name: str, memory: float) -> Card:
    """A card that is not listed borrows the speed of the slowest listed one of about its memory."""
    words = set(re.split(r"[\s-]", name.upper()))
    if listed := [key for key in CARDS if words.issuperset(key.split("-"))]:
        return replace(CARDS[max(listed, key=len)], name=name, memory=memory)
    model = min(CARDS.values(), key=lambda card: (abs(round(math.log2(card.memory / memory))), card.flops))
    return replace(model, name=name, memory=memory, speed_of=model.name)


def visible_cards() -> list[Card]:
    """The GPUs that torch can use."""
    try:
        import torch
    except ModuleNotFoundError:
        return []
    cards = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        properties = torch.cuda.get_device_properties(index)
        free, total = torch.cuda.mem_get_info(index)
        cards.append(
            replace(card_like(properties.name, total), used=total - free, has_bf16=properties.major >= 8)
        )
    return cards


def driver_cuda_version() -> str | None:
    """The newest CUDA that the NVIDIA driver runs, or None where there is no driver."""
    if shutil.which("nvidia-smi") is None:
        return None
    try:
        text = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=60).stdout
    except subprocess.TimeoutExpired:
        return None
    found = re.search(r"CUDA (?:UMD )?Version: *([\d.]+)", text)
    return found[1] if found else None


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    tied: bool = True

    @classmethod
    def of(cls, config: Any) -> "Shape":
        """From a transformers config. Raises AttributeError for one of another kind."""
        heads = config.num_attention_heads
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=config.intermediate_size,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocabulary=config.vocab_size,
            context=config.max_position_embeddings,
            tied=getattr(config, "tie_word_embeddings", False),
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def embedding_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.ffn)

    @property
    def weights(self) -> int:
        """Norms and biases are left out."""
        return self.layers * self.layer_weights + self.embedding_weights * (1 if self.tied else 2)

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.layers * self.key_width

    def lora_weights(self, rank: int) -> int:
        """With an adapter on each of a layer's seven matrices."""
        return (
            self.layers * rank * (7 * self.hidden + 2 * self.query_width + 2 * self.key_width + 3 * self.ffn)
        )


KNOWN_SHAPES = {
    "qwen3-8b": Shape(36, 4096, 12_288, 32, 8, 128, vocabulary=151_936, context=40_960, tied=False),
    "qwen3-4b": Shape(36, 2560, 9728, 32, 8, 128, vocabulary=151_936, context=40_960),
    "qwen3-1.7b": Shape(28, 2048, 6144, 16, 8, 128, vocabulary=151_936, context=40_960),
}
"""The models of the recipes that ship, for when their config cannot be fetched."""


def known_shape(name_or_path: str | None) -> Shape | None:
    return KNOWN_SHAPES.get((name_or_path or "").rstrip("/").rpartition("/")[2].lower())


ASSUMED_PROBLEMS = {"train": 7000, "validation": 700, "test": 1300}
ASSUMED_PROMPT_TOKENS = (150, 400)
"""The mean and the longest."""
ASSUMED_SHARE_OF_CAP = 0.4
BYTES_PER_TOKEN = 3
FEW_TEST_PROBLEMS = 200


@dataclass(frozen=True)
class RunSize:
    """The sizes that the estimates are made from."""

    shape: Shape
    problems: Mapping[str, int]
    """The number of problems in each split."""
    prices: int
    mean_prompt: float
    longest_prompt: int
    reply_tokens: Mapping[str, float]
    """The mean, by mode."""

    @property
    def mean_reply(self) -> float:
        """Of a model that picks each mode equally often."""
        return fmean(self.reply_tokens.values())


def _shape(recipe: Recipe, findings: list[Finding]) -> tuple[Shape | None, bool]:
    """The shape, and whether it was read from the model's own files."""
    name, fix = recipe.model_name_or_path, "model_name_or_path"
    if name is None:
        findings.append(Finding("error", "model", "The recipe names no model.", fix))
        return None, False
    known = known_shape(name)
    instead = "The estimates use its published shape." if known else "Memory and hours cannot be estimated."
    if not (find_spec("torch") and find_spec("transformers")):
        text = f"Its config cannot be read without transformers. {instead}"
        findings.append(Finding("warning", "model", text, "pip install '.[train]'"))
        return known, False
    try:
        shape = Shape.of(load_model_config(name, recipe).get_text_config())
    except UserError as error:
        findings.append(Finding("error", "model", f"{error} {instead}", f"{fix}, or `hf download` it first"))
        return known, False
    except AttributeError:
        findings.append(Finding("warning", "model", f"{name} is not a plain transformer. {instead}", fix))
        return known, True
    text = f"{name}: {shape.weights / 1e6:,.0f}M weights, context {shape.context:,}."
    findings.append(Finding("ok", "model", text))
    return shape, True


def _problems(recipe: Recipe, findings: list[Finding]) -> list[Problem]:
    try:
        problems = load_problems(recipe)
        grpo_only(problems, recipe.grpo_only_share)
    except (UserError, OSError, ModuleNotFoundError) as error:
        findings.append(
            Finding("error", "data", f"{error} The estimates assume a set of GSM8K's size.", "data")
        )
        problems = []
    try:
        load_scorer(recipe).check(problems)
    except UserError as error:
        findings.append(Finding("error", "data", str(error), "grader, scorer, code, judge"))
    if not problems:
        return []
    counts: Counter[str | None] = Counter(problem.split for problem in problems)
    sizes = ", ".join(f"{counts[split]:,} {split}" for split in ASSUMED_PROBLEMS)
    findings.append(Finding("ok", "data", f"{sizes} problems."))
    if not counts["train"]:
        findings.append(Finding("error", "data", "Nothing is left to train on.", "data, max_train_problems"))
    if not counts["validation"] and recipe.checkpoint_problems:
        text = "With no validation problems, GRPO's last checkpoint is exported unscored."
        findings.append(Finding("warning", "data", text, "validation_fraction, validation_data"))
    if counts["test"] < FEW_TEST_PROBLEMS:
        text = f"{counts['test']} test problems are too few to show a small gain."
        level: Level = "warning" if counts["test"] else "error"
        findings.append(Finding(level, "data", text, "test_fraction, test_data, max_test_problems"))
    return problems


def _prompt_lengths(
    recipe: Recipe, problems: Sequence[Problem], has_files: bool, findings: list[Finding]
) -> list[int]:
    requests = [Rollout.instructed(problem, mode).prompt for mode in recipe.modes for problem in problems]
    lengths = None
    if has_files:
        try:
            lengths = list(map(len, prompt_ids(load_tokenizer(recipe.model_name_or_path, recipe), requests)))
        except UserError as error:
            findings.append(Finding("error", "model", str(error), "model_name_or_path"))
    counted = lengths is not None
    if lengths is None:
        sizes = (sum(len(message["content"].encode()) for message in each.messages) for each in requests)
        lengths = [math.ceil(size / BYTES_PER_TOKEN) for size in sizes]
    lengths = [length + PRICE_LINE_TOKENS for length in lengths]
    longest = max(lengths)
    if longest > recipe.max_prompt_tokens:
        problem = problems[lengths.index(longest) % len(problems)]
        text = f"Problem {problem.id} needs {'' if counted else 'an estimated '}{longest:,} prompt tokens."
        findings.append(
            Finding("error" if counted else "warning", "prompts", text, "raise max_prompt_tokens")
        )
    return lengths


def _reply_tokens(recipe: Recipe, findings: list[Finding]) -> dict[str, float]:
    """Each mode's mean reply length. It is measured from the run's table or its pilot's, and otherwise assumed."""
    assumed = {mode.name: ASSUMED_SHARE_OF_CAP * mode.max_tokens for mode in recipe.modes}
    folders = [recipe.output_dir, recipe.output_dir / "pilot"] if recipe.output_dir else []
    for table in (RunFolder(folder).outcomes for folder in folders):
        outcomes = list(without_completions(table)) if table.is_file() else []
        if {outcome.mode for outcome in outcomes} != assumed.keys():
            continue
        findings.append(Finding("ok", "replies", f"Reply lengths are measured, from {table}."))
        by_mode = {name: [outcome for outcome in outcomes if outcome.mode == name] for name in assumed}
        for name, rows in by_mode.items():
            if (share := fmean(row.finish_reason == "length" for row in rows)) > 0.2:
                text = f"{share:.0%} of the '{name}' replies were cut off."
                findings.append(Finding("warning", "replies", text, "raise that mode's max_tokens"))
        return {name: fmean(row.tokens for row in rows) for name, rows in by_mode.items()}
    text = f"Replies are assumed to use {ASSUMED_SHARE_OF_CAP:.0%} of their cap; `sys3 run --pilot` measures them."
    findings.append(Finding("ok", "replies", text))
    return assumed


def _sources_limit(recipe: Recipe, split: str) -> int | None:
    """Estimates a split's size from its sources' `max_problems`, for data that cannot be read."""
    own = getattr(recipe, f"{split}_data", None)
    if not (limits := [source.max_problems for source in own or recipe.data if source.max_problems]):
        return None
    held_out = {name: getattr(recipe, f"{name}_fraction") for name in ("validation", "test")}
    shares = {name: share for name, share in held_out.items() if not getattr(recipe, f"{name}_data")}
    share = 1 if own else shares.get(split, 1 - sum(shares.values()))
    return round(share * fmean(limits) * len(own or recipe.data))


def survey(recipe: Recipe) -> tuple[RunSize | None, list[Finding]]:
    """Sizes the run. What cannot be read is reported and assumed, but without the model's shape there is no size."""
    if isinstance(recipe, RunConfig) and recipe.demo_solver_steps:
        return None, [Finding("ok", "data", "The demo makes its own problems and a tiny model.")]
    findings: list[Finding] = []
    shape, has_files = _shape(recipe, findings)
    problems = _problems(recipe, findings)
    counts: dict[str, int] = {}
    for split, assumed in ASSUMED_PROBLEMS.items():
        limits = [assumed, getattr(recipe, f"max_{split}_problems"), _sources_limit(recipe, split)]
        counts[split] = sum(p.split == split for p in problems) if problems else min(filter(None, limits))
    mean_prompt, longest_prompt = map(float, ASSUMED_PROMPT_TOKENS)
    if problems:
        lengths = _prompt_lengths(recipe, problems, has_files, findings)
        mean_prompt, longest_prompt = fmean(lengths), max(lengths)
    if shape is None:
        return None, findings
    # `auto` gives one price between each two modes and one beyond each end.
    prices = max(3, len(recipe.taught_modes) + 1) if recipe.prices == "auto" else len(set(recipe.prices))
    replies = _reply_tokens(recipe, findings)
    return RunSize(shape, counts, prices, mean_prompt, int(longest_prompt), replies), findings
