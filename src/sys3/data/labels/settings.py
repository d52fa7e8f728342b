"""How labels and SFT's rows are chosen."""

from typing import Literal

from pydantic import Field

from sys3.core.modes import ModeSettings, Sampling
from sys3.core.settings import FolderSettings, PriceSettings


class LabelSettings(PriceSettings, Sampling, ModeSettings, FolderSettings):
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
