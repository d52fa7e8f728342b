"""The settings of the harness: what it scores and at which prices, offline and live."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sys3.config.data import Sources, TaskSettings
from sys3.config.engine import HttpSettings
from sys3.core.modes import ModeSettings, Sampling
from sys3.core.settings import GroupingSettings, OneOrMore, Price, PriceSettings
from sys3.errors import UserError, suggest
from sys3.utility import PROMPT_TOKEN_WEIGHT

BUILT_IN_POLICIES = ("thompson", "thompson_warm", "router", "per_workload", "plan_decoder", "stop", "vote")
DEFAULT_POLICIES = ["thompson", "thompson_warm", "router"]
FEATURIZERS = ("none", "counts", "steps")


def _featurizer_name(name: str) -> str:
    if name not in FEATURIZERS and not name.startswith("column:"):
        known = ", ".join(FEATURIZERS)
        raise ValueError(
            f"the featurizer '{name}' is not {known} or column:NAME.{suggest(name, FEATURIZERS)}"
        )
    return name


def _policy_name(name: str) -> str:
    kind, _, option = name.partition(":")
    if kind in ("thompson", "thompson_warm") and option:
        _featurizer_name(option)
    if name == "random_mix" or (name.startswith("fixed:") and "@" not in name):
        raise ValueError(f"'{name}' is always scored; leave it out")
    if ":" not in name and name not in BUILT_IN_POLICIES:
        known = ", ".join(BUILT_IN_POLICIES)
        raise ValueError(f"'{name}' is not one of {known} or module:Class.{suggest(name, BUILT_IN_POLICIES)}")
    return name


FeaturizerName = Annotated[str, AfterValidator(_featurizer_name)]
PolicyNames = Annotated[list[Annotated[str, AfterValidator(_policy_name)]], OneOrMore]


class HarnessSettings(PriceSettings, GroupingSettings):
    policies: PolicyNames = Field(DEFAULT_POLICIES)
    """Scored beside the fixed modes: thompson[:FEATURIZER], thompson_warm[:FEATURIZER], router,
    router:hidden, router:encoder, router:HUB_NAME, per_workload, plan_decoder, stop, vote, fixed:MODE@AT,
    or your own as module:Class or file.py:Class. A featurizer is none, counts (the default), steps or
    column:NAME. The default is thompson, thompson_warm and router, with per_workload, stop and vote where
    the table allows."""
    stream_orders: int = Field(20, ge=1, le=1000)
    """Orders in which the scored problems are replayed, for the bandits and the regret curves."""
    folds: int = Field(5, ge=2, le=100)
    """Cross-validation folds, for a table with no training split."""
    min_gain: PositiveFloat = 0.01
    """The smallest gain in utility worth having. The verdict is "cannot pay" once it is ruled out."""
    baseline: str | None = None
    """The mode that you run today, or MODE@AT for a budget. Defaults to the most accurate fixed mode."""
    max_accuracy_drop: float = Field(0.01, ge=0, lt=1)
    """The accuracy that you can spare against the baseline, as a share: 0.01 is one point. If you set this
    key or a baseline, the price that the report chooses becomes the default of the run's export."""
    usd_per_million_tokens: NonNegativeFloat | None = None
    """What a million completion tokens cost you. The report then gives the cost of a thousand requests."""
    usd_per_gpu_hour: NonNegativeFloat | None = None
    """With usd_per_million_tokens, the report says after how many requests training has paid for itself."""

    @property
    def names_a_target(self) -> bool:
        return self.baseline is not None or "max_accuracy_drop" in self.model_fields_set


def check_baseline(settings: HarnessSettings, modes: Sequence[str]) -> None:
    """Refuses an unknown mode before any long work. A budget is checked later, against the table's probes."""
    mode = (settings.baseline or "").removeprefix("fixed:").partition("@")[0]
    if settings.baseline is not None and mode not in modes:
        raise UserError(
            f"the baseline '{mode}' is not one of the modes, {', '.join(modes)}.{suggest(mode, modes)}"
        )


class ScoringSettings(PriceSettings, TaskSettings):
    eval_k: PositiveInt = 1
    """Free replies per test problem and price when a checkpoint is scored."""
    routing_k: NonNegativeInt = 4
    """Samples per test problem and mode in a checkpoint's own forced-mode table. 0 skips that table."""
    regression_data: Sources = Field(default_factory=list)
    """Prompts from outside the task, with or without answers, on which the trained model is compared with its
    base. Defaults to a small bundled set."""
    max_regression_prompts: NonNegativeInt = 256
    """Use only so many of them. 0 turns the check off."""


class LiveSettings(HttpSettings, Sampling, ModeSettings, TaskSettings):
    """sys3 live N: the Thompson bandit picks a mode for each of N problems, asks an OpenAI-compatible
    server, and learns from the graded reply. OPENAI_API_KEY, OPENAI_BASE_URL and SYS3_SOLVER_MODEL
    come from the environment or a .env file."""

    count: PositiveInt
    """N, the number of problems to ask."""
    jsonl: Path | None = None
    """A file of problems."""
    hf: str = "vi-gsm8k"
    """A Hub data set of problems, used when no file is given."""
    model_name_or_path: str | None = None
    """The name that the model is served under. Defaults to SYS3_SOLVER_MODEL."""
    price: Price = 0.0005
    """Correct answers per token. It may change between runs."""
    prompt_token_weight: NonNegativeFloat = PROMPT_TOKEN_WEIGHT
    """What a prompt token costs, in completion tokens. A mode pays it for its instruction and examples."""
    features: FeaturizerName = "counts"
    """The bandit's featurizer: none, counts, steps or column:NAME."""
    batch_size: PositiveInt = 4
    """Problems asked at once, before the bandit learns from them."""
    seed: NonNegativeInt = 0
    """Seeds the order of the problems and the bandit."""
    output_dir: Path = Path("runs/live")
    """Holds the bandit's state, which is its log of replies."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.jsonl and "hf" in self.model_fields_set:
            raise ValueError("give --jsonl or --hf, not both")
        return self
