"""The settings of SFT and GRPO, and what follows from them without loading TRL."""

import math
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sys3.core.errors import UserError
from sys3.core.run_folder import RunFolder
from sys3.core.stages import Stage, read_stamp
from sys3.core.weights import sampled_digest
from sys3.data.labels.settings import LabelSettings
from sys3.data.problems.settings import Sources
from sys3.data.problems.splits import grpo_only_count
from sys3.engines.settings import EngineSettings
from sys3.tasks.settings import TaskSettings
from sys3.training.checkpoints import MARKER

TRL_BATCH_SIZE = 8
TRL_NUM_GENERATIONS = 8


_SHAPING_KEYS = {
    "sft": ["seed", "mode_loss_weight"],
    "grpo": ["seed", "grader", "rollout_modes", "mode_exploration"],
}
# A user changes these to fit a card or to watch a run, and expects the stage to go on where it was.
_RESUMABLE_PREFIXES = (
    *("vllm_server", "vllm_gpu", "vllm_enable", "vllm_tensor", "vllm_mode", "vllm_group", "use_vllm"),
    *("log", "save_", "report_to", "run_name", "project", "disable_tqdm", "dataloader_", "ddp_"),
    *(
        "per_device_",
        "gradient_accumulation",
        "gradient_checkpointing",
        "activation_offloading",
        "torch_empty",
    ),
)


class TrainingSettings(LabelSettings, EngineSettings, TaskSettings):
    mode_loss_weight: PositiveFloat = 1.0
    """SFT's weight on a row's mode token, against 1 for the mean over its solution."""
    replay_share: float = Field(0.0, ge=0, le=10)
    """For each of SFT's rows, so many more teach the base model's own replies to general prompts."""
    replay_data: Sources = Field(default_factory=list)
    """The prompts for that. Defaults to a small bundled set, which the regression check does not score."""
    rollout_modes: Literal["sampled", "forced"] = "sampled"
    """In GRPO the model samples its mode, or every mode is forced, grpo.num_generations times each."""
    mode_exploration: NonNegativeFloat = 0.1
    """With forced rollouts, how hard a better mode is pulled up however unlikely the model makes it."""
    checkpoint_problems: NonNegativeInt = 256
    """Validation problems scored at each GRPO checkpoint. With 0 the last checkpoint is exported unscored."""
    max_accuracy_loss: float = Field(0.02, ge=0, le=1)
    """No GRPO checkpoint is exported whose validation accuracy at the lowest price is more than this, and one
    standard error, below the SFT model's. 1 turns that off."""
    sft_check_replies: NonNegativeInt = 32
    """The run stops after SFT if under a tenth of so many replies are whole. 0 turns that off."""
    save_minutes: PositiveFloat = 10
    """SFT and GRPO also save a checkpoint after so long without one. It is not validated."""
    num_processes: PositiveInt = 1
    """GPUs on this machine that collection, training and evaluation use."""
    accelerate_config: str = "ddp"
    """With several processes: ddp, fsdp, or the path of an accelerate config."""
    max_hours: PositiveFloat | None = None
    """End GRPO early enough that this command exports and reports within so many hours."""
    sft: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's SFTConfig, and its LoRA keys (use_peft, lora_r, ...)."""
    grpo: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's GRPOConfig, and its LoRA keys."""


def _replay(settings: TrainingSettings) -> list[Any]:
    """Nothing without replay, so that earlier runs keep their fingerprint."""
    files = [Path(source.path).expanduser() for source in settings.replay_data]
    prompts = [sampled_digest(file) if file.is_file() else file.name for file in files]
    return [settings.replay_share, *prompts] if settings.replay_share else []


def _stage(settings: TrainingSettings, name: str, rows_per_process: int, processes: int) -> Stage:
    keys, reward = getattr(settings, name), name == "grpo" and settings.reward_changes
    stage = Stage.of(
        RunFolder.of(settings),
        name,
        Path(settings.model_name_or_path or "").name if name == "sft" else None,
        [getattr(settings, key) for key in _SHAPING_KEYS[name]]
        + ([reward] if reward else [])
        + ([settings.grpo_only_share] if name == "grpo" and settings.grpo_only_share else [])
        + (_replay(settings) if name == "sft" else []),
        {key: value for key, value in keys.items() if not key.startswith(_RESUMABLE_PREFIXES)},
        rows_per_process,
    )
    return replace(stage, circumstances={"processes": processes})


def stage_of(settings: TrainingSettings, name: str) -> Stage:
    """Refuses to resume with a number of processes that changes the batch. A stage that has ended stands."""
    folder, rows = RunFolder.of(settings), rows_per_step(settings, name) // settings.num_processes
    processes = int(os.environ.get("WORLD_SIZE", settings.num_processes))
    stage = _stage(settings, name, rows, processes)
    # Each process saves its own random state, which tells their number where the stamp does not.
    saved_by = [len(list(m.parent.glob("rng_state*"))) for m in stage.path.glob(f"checkpoint-*/{MARKER}")]
    began_with = read_stamp(folder, name).get("processes") or max(saved_by, default=0) or processes
    if began_with == processes:
        return stage
    each, rest = divmod(rows * processes, began_with)
    if not rest and (same_batch := _stage(settings, name, each, began_with)).is_current:
        return same_batch
    if not (stage.is_current and saved_by):
        return stage
    if stage.has_ended:
        return replace(stage, circumstances={"processes": began_with})
    raise UserError(
        f"{name} began with {began_with} processes and {rows * began_with} rows a step, and {processes} would "
        f"make that {rows * processes}. Set num_processes: {began_with}, or keep the batch with "
        f"{name}.gradient_accumulation_steps, or delete {stage.path} to start again."
    )


def rows_per_step(settings: TrainingSettings, stage: str) -> int:
    """Sequences per optimiser step, over all processes."""
    keys = getattr(settings, stage)
    per_device = keys.get("per_device_train_batch_size", TRL_BATCH_SIZE)
    return per_device * keys.get("gradient_accumulation_steps", 1) * settings.num_processes


def problems_of(settings: TrainingSettings, stage: str, train_problems: int) -> int:
    """How many of the training problems GRPO trains on, or else SFT and the stages before it."""
    apart = grpo_only_count(train_problems, settings.grpo_only_share)
    return apart if stage == "grpo" and apart else train_problems - apart


def planned_steps(settings: TrainingSettings, stage: str, train_problems: int, prices: int) -> int:
    keys = getattr(settings, stage)
    if keys.get("max_steps", -1) > 0:
        return keys["max_steps"]
    problems = problems_of(settings, stage, train_problems)
    rows = problems * prices
    if stage == "sft":
        # At most: a mode is rehearsed only where it has a correct sample.
        rehearsed = rows if settings.shorten else problems
        rows += round(rehearsed * settings.rehearsal * (len(settings.modes) - 1))
        rows += round(rows * settings.replay_share)
    else:
        groups = len(settings.modes) if settings.rollout_modes == "forced" else 1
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
