"""A training stage on disk: which checkpoints are whole or best, and which settings allow it to resume."""

import os
import shutil
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sys3.config.stages import TRAINING_STAGES
from sys3.config.training import TrainingSettings, rows_per_step
from sys3.core.progress import warn
from sys3.core.run_folder import RunFolder, Stage, read_stamp, set_aside
from sys3.core.storage import Damaged, damage_in, digests, read_json, sampled_digest, sync_folder, write_json
from sys3.errors import UserError

MARKER = "checkpoint.json"


@dataclass(frozen=True)
class Scores:
    """What validation found of a model. None stands for what was not measured."""

    validation_utility: float | None = None
    lost_accuracy: bool = False
    """At the lowest price, against the model that the stage began with."""
    excess_drift: float | None = None
    """By how much its answers to general prompts are further from the base model's than max_drift."""

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        """Keeping accuracy comes first, then doing no harm elsewhere, then utility."""
        is_scored = self.validation_utility is not None or self.excess_drift is not None
        return is_scored, not self.lost_accuracy, -(self.excess_drift or 0), self.validation_utility or 0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    scores: Scores = Scores()
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Differs between any two checkpoints, even of equal settings, so that scores are never mixed up."""
    files: dict[str, str] | None = field(default=None, compare=False)
    """Their digests."""

    def mark_whole(self) -> None:
        """Written last: a checkpoint without it was cut short and is never loaded."""
        sync_folder(self.path)
        files = digests(self.path, self.path.rglob("*"))
        write_json(
            self.path / MARKER,
            {"step": self.step, "identity": self.identity, "files": files} | asdict(self.scores),
        )

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        values = read_json(path / MARKER)
        own = {key: values.pop(key) for key in ("step", "identity", "files") if key in values}
        return cls(path, scores=Scores(**values), **own)


def whole_checkpoints(stage_path: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [Checkpoint.load(marker.parent) for marker in stage_path.glob(f"checkpoint-*/{MARKER}")]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def set_damaged_aside(stage: Stage) -> None:
    """So that the stage resumes from the last checkpoint that is sound."""
    for marker in sorted(stage.path.glob(f"checkpoint-*/{MARKER}")):
        try:
            damage = damage_in(marker.parent, Checkpoint.load(marker.parent).files)
        except Damaged:
            damage = f"{marker} is damaged"
        if damage:
            aside = set_aside(stage.folder, marker.parent, f"{stage.name}-{marker.parent.name}")
            warn(f"{damage}, so {stage.name} goes on without that checkpoint. It is now {aside}.")


def best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint:
    """The latest among equals, or where none was scored."""
    return max(checkpoints, key=lambda checkpoint: (checkpoint.scores.rank, checkpoint.step))


def prune(stage_path: Path, keep: int | None) -> None:
    """Remove torn checkpoints, and whole ones other than the best and the last `keep`."""
    whole = whole_checkpoints(stage_path)
    kept = [*whole[-keep:], best_checkpoint(whole)] if keep and whole else whole
    for path in set(stage_path.glob("checkpoint-*")) - {checkpoint.path for checkpoint in kept}:
        (path / MARKER).unlink(missing_ok=True)
        shutil.rmtree(path)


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


def _further_inputs(settings: TrainingSettings, name: str) -> list[Any]:
    """Each counts only where it is used, so that the runs of releases that lacked it keep their fingerprint."""
    files = [Path(source.path).expanduser() for source in settings.anchor_data]
    anchor_data = [sampled_digest(file) if file.is_file() else file.name for file in files]
    if name == "sft":
        reply_tokens = [settings.sft_reply_tokens] if settings.reply_format == "native" else []
        general = [settings.drift_prompts, *anchor_data] if settings.anchor_share else []
        return [*reply_tokens, *general, *settings.replayed_in_sft]
    if name == "distill":
        return anchor_data
    return [each for each in (settings.reward_changes, settings.grpo_only_share) if each]


def _stage(settings: TrainingSettings, name: str, rows_per_process: int, processes: int) -> Stage:
    shaping = TRAINING_STAGES[name].shaping_keys
    values = settings.model_dump(mode="json", include=set(shaping))
    stage = Stage.of(
        RunFolder.of(settings),
        name,
        Path(settings.model_name_or_path or "").name if name == "sft" else None,
        [values[key] for key in shaping] + _further_inputs(settings, name),
        {
            key: value
            for key, value in settings.section(name).items()
            if not key.startswith(_RESUMABLE_PREFIXES)
        },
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
