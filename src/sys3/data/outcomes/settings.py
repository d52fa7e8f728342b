"""How many samples collection takes, and which share of them this process takes."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from sys3.core.modes import ModeSettings
from sys3.core.settings import FolderSettings, OneOrMore, PriceSettings
from sys3.engines.settings import EngineSettings
from sys3.tasks.settings import TaskSettings


class CollectSettings(PriceSettings, EngineSettings, ModeSettings, FolderSettings, TaskSettings):
    k: PositiveInt = 4
    """Samples per problem and mode."""
    probe_at: Annotated[list[PositiveInt], OneOrMore] = Field(default_factory=list, max_length=128)
    """Also force an answer after each of these numbers of tokens, so that eval can score budgets and `stop`."""
    probe_tokens: PositiveInt | None = None
    """The cap on a probe's cue and answer. Defaults to what its mode leaves after the budget, or else 64."""
    collect_batch_size: PositiveInt | None = None
    """Problems per engine call, which is the most that a kill can lose. Defaults to 512 for vllm, 128
    for transformers and 16 for openai."""
    max_missing_share: float = Field(0.01, ge=0, le=1)
    """Collection ends in an error when the engine failed on a larger share of the samples."""
    adaptive: bool = False
    """On training problems, sample only while the label is in doubt. Needs explicit prices."""
    adaptive_tolerance: NonNegativeFloat = 0.02
    """The expected loss of utility below which a label counts as settled. 0 never changes a label's value."""
    regrade: bool = Field(False, exclude=True)
    """Grade the stored replies again. Without it, the verdicts in a run's table stand when sys3 is upgraded."""
    num_shards: PositiveInt = Field(1, exclude=True)
    """Collection or evaluation processes that share the run folder."""
    shard_index: NonNegativeInt = Field(0, exclude=True)
    """Which of them this is, from 0."""

    @model_validator(mode="after")
    def _shard_exists(self) -> Self:
        if self.shard_index >= self.num_shards:
            raise ValueError(f"shard_index counts from 0 and must be below num_shards ({self.num_shards})")
        return self
