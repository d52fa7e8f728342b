"""A run folder: its layout, its record of settings, and which of its stages are finished or stale."""

import hashlib
import itertools
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from filelock import FileLock

from sys3.core.progress import note, warn
from sys3.core.settings import FolderSettings
from sys3.core.storage import (
    Damaged,
    append_jsonl,
    damage_in,
    digests,
    fingerprint,
    read_json,
    read_json_or_nothing,
    read_jsonl,
    write_json,
    write_jsonl,
    write_text,
)
from sys3.errors import UserError

CONFIG_FORMAT = 1
LAST_CONFIG_KEYS = ("format", "grpo", "min_gain")
"""A run's config that lacks one of these was cut short. It ends in `format`, or in older runs in the others."""
COLLECT_AGAIN = "Run `sys3 collect` with the same config, which writes it again from the stored replies."
LIBRARIES = ("sys3", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "vllm", "math-verify")


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.samples = path / "samples"
        self.outcomes = path / "outcomes.jsonl"
        self.admission = path / "admission.json"
        self.labels = path / "labels.jsonl"
        self.metrics = path / "metrics.jsonl"
        self.adapter = path / "adapter"
        self.export = path / "export"
        self._lengths_file = path / "lengths.json"

    @classmethod
    def of(cls, settings: FolderSettings) -> "RunFolder":
        if settings.output_dir is None:
            raise UserError("'output_dir' is required.")
        return cls(settings.output_dir)

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def model(self, stage: str) -> Path:
        """What a training stage ended with: an adapter in a native run, and a merged model in a tagged one."""
        return self.path / stage / "model"

    def require(self, path: Path, command: str) -> Path:
        if not path.exists():
            raise UserError(f"{path} does not exist. Run `sys3 {command}` with the same config first.")
        return path

    def recorded_length(self, path: Path) -> dict[str, int] | None:
        return read_json_or_nothing(self._lengths_file).get(path.name)

    def record_length(self, path: Path) -> None:
        """Records a JSONL file's length for `is_cut`. A hash would also refuse a user's corrections."""
        length = {"bytes": path.stat().st_size, "lines": _count_lines(path)}
        write_json(self._lengths_file, read_json_or_nothing(self._lengths_file) | {path.name: length})

    def is_cut(self, path: Path) -> bool:
        """Whether a JSONL file has lost lines, or, if its length was never recorded, ends inside one."""
        size = path.stat().st_size
        if length := self.recorded_length(path):
            return size < length["bytes"] and _count_lines(path) < length["lines"]
        with path.open("rb") as file:
            return not size or os.pread(file.fileno(), 1, size - 1) != b"\n"

    def collected(self, path: Path) -> Path:
        """Returns the path of a file that `collect` writes. Refuses a file that is missing or cut short."""
        if self.is_cut(self.require(path, "collect")):
            raise UserError(f"{path} is cut short. {COLLECT_AGAIN}")
        return path

    def log(self, rows: list[dict[str, Any]]) -> None:
        append_jsonl(self.metrics, rows)

    def logged(self) -> list[dict[str, Any]]:
        return list(read_jsonl(self.metrics)) if self.metrics.exists() else []


def without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            k: without_credentials(v) for k, v in value.items() if not k.endswith(("hf_token", "api_key"))
        }
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        url = urlsplit(value)
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
    return value


def record_run(settings: FolderSettings) -> None:
    """Write the resolved config, which `--config` reads back, and the library versions and seed."""
    folder = RunFolder.of(settings)
    folder.path.mkdir(parents=True, exist_ok=True)
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    config = without_credentials(settings.model_dump(mode="json")) | {"format": CONFIG_FORMAT}
    # Collection shards start together.
    with FileLock(folder.path / ".record.lock"):
        if (folder.path / "run.json").exists():
            read_json_or_nothing(folder.path / "run.json")  # Refuses a folder of a newer format.
        elif folder.config.exists():
            raise UserError(
                f"{folder.config} is not a run's own and would be overwritten. Use another output_dir."
            )
        write_json(folder.path / "run.json", {"seed": config["seed"], "versions": versions})
        write_text(folder.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


_UPSTREAM = {"label": "collect", "sft": "label", "distill": "sft", "grpo": "distill"}


def _stamp_path(folder: RunFolder, name: str) -> Path:
    return folder.path / "labels.json" if name == "label" else folder.path / name / "stage.json"


def read_stamp(folder: RunFolder, name: str) -> dict[str, Any]:
    path = _stamp_path(folder, name)
    try:
        return read_json(path) if path.exists() else {}
    except Damaged as error:
        raise UserError(f"{error}. Copy it again, or delete it to have {name} done again.") from None


def upstream_of(folder: RunFolder, name: str) -> str:
    """The stage that this one starts from. Distill is passed over where it was not run, or changed nothing."""
    upstream = _UPSTREAM[name]
    is_passed_over = upstream == "distill" and read_stamp(folder, upstream).get(
        "skipped", not _stamp_path(folder, upstream).exists()
    )
    return _UPSTREAM[upstream] if is_passed_over else upstream


def _table_result(folder: RunFolder) -> str:
    table = folder.collected(folder.outcomes)
    with table.open("rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    # In a folder that recorded no length, the labels' record of the table is all there is to go by.
    if not folder.recorded_length(table) and read_stamp(folder, "label").get("upstream", result) != result:
        raise UserError(f"{table} is not the table that the run was labelled from. {COLLECT_AGAIN}")
    return result


def _current_result(folder: RunFolder, name: str) -> str:
    if name == "collect":
        return _table_result(folder)
    upstream = _current_result(folder, upstream_of(folder, name))
    stamp = read_stamp(folder, name)
    if "result" not in stamp:
        raise UserError(
            f"{name} has not finished in {folder.path}. Run `sys3 {name}` with the same config first."
        )
    if stamp["upstream"] != upstream:
        raise UserError(
            f"{name} in {folder.path} is stale: the result of {upstream_of(folder, name)} has changed since. "
            f"Run `sys3 {name}` again, or `sys3 run`."
        )
    return stamp["result"]


def _damage(folder: RunFolder, name: str) -> str | None:
    if recorded := read_stamp(folder, name).get("files"):
        return damage_in(folder.path, recorded)
    if name == "label":
        return f"{folder.labels} is cut short" if folder.is_cut(folder.labels) else None
    return damage_in(folder.model(name))


def result_of(folder: RunFolder, name: str) -> str:
    """The fingerprint of what a stage produced. Refuses a stage that has not ended, is stale or is damaged."""
    result = _current_result(folder, name)
    if name != "collect" and (damage := _damage(folder, name)):
        raise UserError(f"{damage}. Run `sys3 {name}` with the same config, which makes it again.")
    return result


def set_aside(folder: RunFolder, path: Path, name: str) -> Path:
    """Moves `path` into stale/ under an unused name, and returns its new path."""
    names = (folder.path / "stale" / f"{name}-{number}" for number in itertools.count(1))
    aside = next(path for path in names if not path.exists())
    aside.parent.mkdir(exist_ok=True)
    return path.rename(aside)


@dataclass(frozen=True)
class Stage:
    """A stage's record in the run folder. Work is reused only while its `inputs` are unchanged."""

    folder: RunFolder
    name: str
    inputs: dict[str, str]
    circumstances: dict[str, Any] = field(default_factory=dict)
    """Stored with the inputs, and never a reason to start again."""

    @classmethod
    def of(cls, folder: RunFolder, name: str, *settings: Any) -> "Stage":
        """`settings` are the values that the stage's result depends on."""
        return cls(
            folder,
            name,
            {"upstream": result_of(folder, upstream_of(folder, name)), "settings": fingerprint(*settings)},
        )

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    @property
    def is_current(self) -> bool:
        """Whether the work in its folder comes from these inputs."""
        return self.inputs.items() <= read_stamp(self.folder, self.name).items()

    @property
    def has_ended(self) -> bool:
        return self.is_current and read_stamp(self.folder, self.name).get("done", False)

    @property
    def is_done(self) -> bool:
        if self.has_ended and read_stamp(self.folder, self.name).get("skipped"):
            return True
        if not (self.has_ended and self.folder.model(self.name).exists()):
            return False
        if damage := _damage(self.folder, self.name):
            warn(f"{damage}, so {self.name} makes its model again.")
        return not damage

    def begin(self) -> None:
        """Set aside work that other inputs produced; work from these inputs stays, to be resumed."""
        if self.path.exists() and not self.is_current:
            write_jsonl(
                self.path / "metrics.jsonl", (r for r in self.folder.logged() if r["stage"] == self.name)
            )
            aside = set_aside(self.folder, self.path, self.name)
            note(
                f"{self.name}: its inputs or settings changed, so it starts again. The old work is in {aside}."
            )
        write_json(_stamp_path(self.folder, self.name), self.inputs | self.circumstances)

    def skip(self, **details: Any) -> None:
        """Ends with no model, so that the next stage starts from the one before."""
        write_json(
            _stamp_path(self.folder, self.name), self.inputs | details | {"done": True, "skipped": True}
        )

    def finish(self, result: str, done: bool = True, **details: Any) -> None:
        """Records the result. With `done` false it can be used, but running the stage again takes it further."""
        folder = self.folder
        outputs = [folder.labels] if self.name == "label" else folder.model(self.name).glob("*")
        ending = {"result": result, "done": done, "files": digests(folder.path, outputs)}
        if self.name != "label" and folder.metrics.exists():
            folder.record_length(folder.metrics)
        write_json(_stamp_path(folder, self.name), self.inputs | self.circumstances | ending | details)
