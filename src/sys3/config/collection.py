"""The settings of collection and labelling: how many samples are taken, and which become SFT's rows."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from sys3.config.data import TaskSettings
from sys3.config.engine import EngineSettings
from sys3.core.modes import ModeSettings, Sampling
from sys3.core.settings import FolderSettings, OneOrMore, PriceSettings

AUDIT_DIR = Path("runs/audit")


class SampledModes(ModeSettings):
    train_modes: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """In a native run, sample training problems in these modes alone, so that no other is a label. Needs
    explicit prices."""


class CollectSettings(PriceSettings, EngineSettings, SampledModes, FolderSettings, TaskSettings):
    k: PositiveInt = 4
    """Samples per problem and mode."""
    probe_at: Annotated[list[PositiveInt], OneOrMore] = Field(default_factory=list, max_length=128)
    """Also force an answer after each of these numbers of tokens, so that eval can score budgets and `stop`."""
    probe_tokens: PositiveInt | None = None
    """The cap on a probe's cue and answer. Defaults to what its mode leaves after the budget, or else 64."""
    collect_batch_size: PositiveInt | None = None
    """Problems that are being answered at once, which is the most that a kill can lose. Defaults to 128,
    or to 16 for openai, or max_concurrency if that is more."""
    max_missing_share: float = Field(0.01, ge=0, le=1)
    """Collection ends in an error when the engine failed on a larger share of the samples."""
    adaptive: bool = False
    """On training problems, sample only while the label is in doubt. Needs explicit prices."""
    adaptive_tolerance: NonNegativeFloat = 0.02
    """The expected loss of utility below which a label counts as settled. 0 never changes a label's value."""
    regrade: bool = Field(False, exclude=True)
    """Grade the stored replies again. Without it, the verdicts in a run's table stand when sys3 is upgraded."""
    same_model: bool | None = Field(None, exclude=True)
    """For when the model behind its name seems to have changed: true keeps the stored samples, and false
    collects new ones."""
    audit_dir: Path | None = AUDIT_DIR
    """The folder of a `sys3 audit`. Its samples are reused where the model, sampling and mode are the same."""
    num_shards: PositiveInt = Field(1, exclude=True)
    """Collection or evaluation processes that share the run folder."""
    shard_index: NonNegativeInt = Field(0, exclude=True)
    """Which of them this is, from 0."""

    @model_validator(mode="after")
    def _shard_exists(self) -> Self:
        if self.shard_index >= self.num_shards:
            raise ValueError(f"shard_index counts from 0 and must be below num_shards ({self.num_shards})")
        return self


class LabelSettings(PriceSettings, Sampling, SampledModes, FolderSettings):
    label_rule: Literal["best_utility", "cheapest_correct"] = "best_utility"
    """The best mean utility, or the cheapest mode that solves the problem."""
    label_weighting: Literal["equal", "stake"] = "equal"
    """With stake, SFT is taught a label with a chance equal to the utility between its best and worst mode."""
    min_solution_score: float = Field(0.8, gt=0, le=1)
    """Where replies get scores between 0 and 1, SFT learns only from those that reach this."""
    rehearsal: float = Field(1.0, ge=0, le=1)
    """The share of a problem's unlabelled modes that SFT still practises, so that they do not decay."""
    shorten: bool = False
    """SFT learns the shortest correct solution. With probe_at, it is cut where the row's price would stop it."""
    grpo_only_share: float = Field(0.0, ge=0, lt=1)
    """The share of training problems that collection and SFT leave out. GRPO then trains on these alone."""
