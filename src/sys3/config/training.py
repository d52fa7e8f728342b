"""The settings of the training stages, and what follows from them without loading TRL."""

import math
import os
import time
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sys3.config.collection import LabelSettings
from sys3.config.data import DataSettings, Sources, grpo_only_count
from sys3.config.engine import EngineSettings
from sys3.config.harness import ScoringSettings
from sys3.config.stages import TRAINING_STAGES
from sys3.core.settings import OneOrMore, Settings
from sys3.errors import UserError

TRL_BATCH_SIZE = 8
TRL_NUM_GENERATIONS = 8


DISTILL_BATCH_SIZE = 32
_KEYS_OF_ROLLOUTS = (
    "use_vllm",
    "vllm_",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "report_to",
)
DEADLINE_VARIABLE = "SYS3_DEADLINE"
_LOADED_AT = time.time()


class BriefRequest(Settings):
    instruction: str = ""
    """Follows the question."""
    opening: str = ""
    """Starts the thinking."""


DEFAULT_BRIEF_REQUESTS = (
    BriefRequest(instruction="Think briefly. Do not restate the problem, and do not check a step twice."),
    BriefRequest(instruction="Be concise and correct: skip steps that add nothing, but keep those you need."),
    BriefRequest(opening="Okay, I will keep this short."),
)


class TrainingSettings(ScoringSettings, LabelSettings, EngineSettings, DataSettings):
    reply_format: Literal["native", "tagged"] | None = None
    """How a reply names its mode. native, for a thinking model, trains one LoRA adapter on the unchanged base.
    tagged adds a token per mode. A new run is native where its model and modes allow that."""
    mode_loss_weight: PositiveFloat = 1.0
    """SFT's weight on the head that names a row's mode, against 1 for the mean over its solution."""
    sft_reply_tokens: PositiveInt = 64
    """In the native format, SFT trains on a reply's head and so many tokens after it. With `shorten`, or with modes
    that have their own instructions, it trains on whole replies."""
    brief_requests: Annotated[tuple[BriefRequest, ...], OneOrMore] = DEFAULT_BRIEF_REQUESTS
    """Ways to ask for brief thinking, each with an instruction, an opening or both. In a native run, distill
    teaches the best of them, if it beats not asking. [] turns that off."""
    teacher_problems: PositiveInt = 64
    """Training problems on which each of brief_requests is tried."""
    teacher_steps: PositiveInt = 50
    """After so many steps of distill, the teacher is replaced by the student."""
    distill_tokens: PositiveInt = 1024
    """The cap on distill's rollouts. In published work, longer ones saved no more tokens."""
    anchor_share: float = Field(0.25, ge=0, le=0.9)
    """The share of distill's rows that hold answers to general prompts to the base model's. 0 turns that off."""
    anchor_data: Sources = Field(default_factory=list)
    """The anchor's general prompts. Defaults to a small bundled set, which the check for harm does not use."""
    drift_prompts: PositiveInt = 16
    """Anchor prompts held out to measure drift: the answers' KL from the base model's, in nats a token."""
    max_drift: PositiveFloat = 0.05
    """A checkpoint with more drift than this is kept only if every other has more, or has lost accuracy."""
    replayed_in_sft: list[Any] = Field(default_factory=list)
    """Set by sys3 for a stored run whose SFT used the retired key replay_share, so that it is not trained again."""
    rollout_modes: Literal["sampled", "forced"] = "sampled"
    """In GRPO the model samples its mode, or every mode is forced, grpo.num_generations times each."""
    mode_exploration: NonNegativeFloat = 0.1
    """With forced rollouts, how hard a better mode is pulled up however unlikely the model makes it."""
    checkpoint_problems: NonNegativeInt = 256
    """Validation problems scored at each GRPO checkpoint. With 0 the last checkpoint is exported unscored."""
    max_accuracy_loss: float = Field(0.02, ge=0, le=1)
    """No checkpoint is kept whose validation accuracy at the lowest price is more than this below
    the SFT model's. 1 turns that off."""
    sft_check_replies: NonNegativeInt = 32
    """The run stops after SFT if under a tenth of so many replies are whole. 0 turns that off."""
    fit_to_card: bool = False
    """Choose the size of each pass, and vLLM's share of the GPU, from the model, the data and the card. A run with
    no recipe does."""
    save_minutes: PositiveFloat = 10
    """A training stage also saves a checkpoint after so long without one. It is not validated."""
    num_processes: PositiveInt = 1
    """GPUs on this machine that collection, training and evaluation use."""
    accelerate_config: str = "ddp"
    """With several processes: ddp, fsdp, or the path of an accelerate config."""
    max_hours: PositiveFloat | None = None
    """The limit on this command, from collection to the report. Each stage is cut to fit. Also `--hours`."""
    sft: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's SFTConfig, and its LoRA keys (use_peft, lora_r, ...)."""
    distill: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's GRPOConfig, whose rollouts distill uses. The vLLM keys and the pass size default to GRPO's."""
    grpo: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's GRPOConfig, and its LoRA keys."""

    def section(self, stage: str) -> dict[str, Any]:
        """The TRL keys that the recipe sets for a stage."""
        if stage != "distill":
            return getattr(self, stage)
        keys = {key: value for key, value in self.grpo.items() if key.startswith(_KEYS_OF_ROLLOUTS)}
        rows = (keys | self.distill).get("per_device_train_batch_size", TRL_BATCH_SIZE)
        keys["gradient_accumulation_steps"] = math.ceil(DISTILL_BATCH_SIZE / rows)
        defaults = dict(TRAINING_STAGES[stage].defaults)
        if "num_train_epochs" in self.distill:
            del defaults["max_steps"]
        return defaults | keys | self.distill | {"use_peft": True}

    @property
    def taught_reply_tokens(self) -> int | None:
        """None where SFT teaches whole replies. Where the base already writes them, their start keeps them so."""
        teaches_whole = self.reply_format != "native" or self.shorten or self.has_own_instructions
        return None if teaches_whole else self.sft_reply_tokens

    @property
    def deadline(self) -> float:
        """The `time.time()` by which this stage must end. `sys3 run` sets it; a lone stage has all of max_hours."""
        if self.max_hours is None:
            return math.inf
        return float(os.environ.get(DEADLINE_VARIABLE) or _LOADED_AT + 3600 * self.max_hours)


def rows_per_step(settings: TrainingSettings, stage: str) -> int:
    """Sequences per optimiser step, over all processes."""
    keys = settings.section(stage)
    per_device = keys.get("per_device_train_batch_size", TRL_BATCH_SIZE)
    return per_device * keys.get("gradient_accumulation_steps", 1) * settings.num_processes


def problems_of(settings: TrainingSettings, stage: str, train_problems: int) -> int:
    """How many of the training problems GRPO trains on, or else SFT and the stages before it."""
    apart = grpo_only_count(train_problems, settings.grpo_only_share)
    return apart if stage == "grpo" and apart else train_problems - apart


def planned_steps(settings: TrainingSettings, stage: str, train_problems: int, prices: int) -> int:
    keys = settings.section(stage)
    if keys.get("max_steps", -1) > 0:
        return keys["max_steps"]
    problems = problems_of(settings, stage, train_problems)
    rows = problems * prices
    if stage == "sft":
        # At most: a mode is rehearsed only where it has a correct sample.
        rehearsed = rows if settings.shorten else problems
        rows += round(rehearsed * settings.rehearsal * (len(settings.taught_modes) - 1))
    elif stage == "grpo":
        groups = len(settings.taught_modes) if settings.rollout_modes == "forced" else 1
        rows *= groups * keys.get("num_generations", TRL_NUM_GENERATIONS) * keys.get("num_iterations", 1)
    return math.ceil(rows * keys.get("num_train_epochs", 1) / rows_per_step(settings, stage))


def check_rollout_engine(settings: TrainingSettings) -> None:
    if settings.grpo.get("use_vllm") and find_spec("vllm") is None:
        raise UserError(
            "grpo.use_vllm is set but vLLM is not installed. Run pip install '.[gpu]' in the sys3 checkout, "
            "or ask for slow generation with --engine transformers --grpo.use_vllm false."
        )


NO_LORA_SFT_UNDER_FSDP = (
    "PEFT cannot train the mode tokens' rows under FSDP. Set accelerate_config: ddp, or sft.use_peft: false."
)
