"""Trainer checkpoints on disk: which are whole, which is best, and which may go."""

import shutil
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sys3.core.integrity import damage_in, digests
from sys3.core.progress import warn
from sys3.core.stages import Stage, set_aside
from sys3.core.storage import Damaged, read_json, sync_folder, write_json

MARKER = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    validation_utility: float | None
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Differs between any two checkpoints, even of equal settings, so that scores are never mixed up."""
    files: dict[str, str] | None = field(default=None, compare=False)
    """Their digests."""
    lost_accuracy: bool = False
    """At the lowest price, against the SFT model."""

    def mark_whole(self) -> None:
        """Written last: a checkpoint without it was cut short and is never loaded."""
        sync_folder(self.path)
        values = asdict(self) | {"files": digests(self.path, self.path.rglob("*"))}
        write_json(self.path / MARKER, {key: value for key, value in values.items() if key != "path"})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        return cls(path, **read_json(path / MARKER))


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
    """The best on validation, and the latest among equals or where none was scored. Lost accuracy ranks last."""
    return max(
        checkpoints,
        key=lambda c: (
            c.validation_utility is not None,
            not c.lost_accuracy,
            c.validation_utility or 0,
            c.step,
        ),
    )


def prune(stage_path: Path, keep: int | None) -> None:
    """Remove torn checkpoints, and whole ones other than the best and the last `keep`."""
    whole = whole_checkpoints(stage_path)
    kept = [*whole[-keep:], best_checkpoint(whole)] if keep and whole else whole
    for path in set(stage_path.glob("checkpoint-*")) - {checkpoint.path for checkpoint in kept}:
        (path / MARKER).unlink(missing_ok=True)
        shutil.rmtree(path)
