"""Files that survive a crash, and digests that tell one model from another or find a damaged file."""

import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sys3.core.progress import warn
from sys3.errors import UserError

FORMAT = 1
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Damaged(UserError):
    """A stored file cannot be read."""


def sync_folder(folder: Path) -> None:
    """Flushes the folder's files to disk, so that they survive a loss of power."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to build a file or folder at. It becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    _remove(scratch)
    try:
        yield scratch
        if scratch.is_dir():
            sync_folder(scratch)
            _remove(path)
        scratch.replace(path)
    finally:
        _remove(scratch)


def _write_parts(path: Path, parts: Iterable[str]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    _write_parts(path, [text])


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **values}, indent=1, ensure_ascii=False, allow_nan=False))


def check_format(values: Mapping[str, Any], where: object) -> None:
    if values.get("format", FORMAT) != FORMAT:
        raise UserError(
            f"{where} has format {values['format']}; this sys3 reads format {FORMAT}. Upgrade sys3."
        )


def parse_object(data: bytes, where: object) -> dict[str, Any]:
    try:
        values = json.loads(data)
    except ValueError as error:
        raise Damaged(f"{where} is damaged: {error}") from None
    if not isinstance(values, dict):
        raise Damaged(f"{where} is damaged: it holds no JSON object.")
    check_format(values, where)
    values.pop("format", None)
    return values


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(path.read_bytes(), path)


def read_json_or_nothing(path: Path) -> dict[str, Any]:
    """Reads a file that can be written again. Returns {} if it is missing or damaged."""
    try:
        return read_json(path) if path.exists() else {}
    except Damaged:
        warn(f"{path} is damaged, and is passed over.")
        return {}


def _lines(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    return (_encode({"format": FORMAT, **row}) + "\n" for row in rows)


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    _write_parts(path, _lines(rows))


def append_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> int:
    """Add rows durably, first dropping the torn last line that a kill or a full disk may have left.

    Returns the byte at which they start.
    """
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        start = file.seek(0, os.SEEK_END)
        file.writelines(line.encode() for line in _lines(rows))
        file.flush()
        os.fsync(file.fileno())
    return start


def read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a file that `append_jsonl` or `write_jsonl` wrote."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                yield parse_object(line, f"{path}, line {number},")


@contextmanager
def locked(folder: Path, name: str = "run") -> Iterator[None]:
    """Hold the folder against other writers. The operating system frees the lock when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{name}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"another sys3 process is writing to {folder}. Wait, or use another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def fingerprint(*parts: Any) -> str:
    """A short stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def long_fingerprint(*parts: Any) -> str:
    """Equal to `fingerprint`. It is slower, and never holds all of the text."""
    digest = hashlib.sha256()
    for piece in json.JSONEncoder(sort_keys=True, default=str).iterencode(parts):
        digest.update(piece.encode())
    return digest.hexdigest()[:16]


_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")
_BLOCKS, _BLOCK_BYTES = 256, 65536


def sampled_digest(path: Path) -> str:
    """A hash of the file, or of evenly spread blocks if it is over 16 MiB. Training changes every block."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def model_identity(name_or_path: str) -> str:
    """A Hub name as it is; for a folder, a hash of its content that does not depend on where it lies."""
    folder = Path(name_or_path).expanduser()
    if not folder.is_dir():
        return name_or_path
    files = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES and path.is_file())
    return fingerprint([(path.name, sampled_digest(path)) for path in files])


_JSON_ENDINGS = ("config.json", "tokenizer.json", "vocab.json", ".index.json", "trainer_state.json")
_LONGEST_HEADER = 100_000_000
_TEMPLATE_START, _TEMPLATE_END = b"{%- set sys3 =", b"sys3.reply ~ eos_token"
"""In the first and the last line of a trained model's chat template."""


def digests(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Each file's digest by its relative path, to be stored and later passed to `damage_in`."""
    return {str(path.relative_to(folder)): sampled_digest(path) for path in sorted(files) if path.is_file()}


def _stated_size(weights: Path) -> int:
    with weights.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(header_size, _LONGEST_HEADER)))
    ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
    return 8 + header_size + max(ends, default=0)


def _is_cut(path: Path) -> bool:
    """Whether the file's own structure shows it to be cut short. Some formats cannot show it."""
    try:
        if path.suffix == ".safetensors":
            return _stated_size(path) != path.stat().st_size
        if path.name.endswith(_JSON_ENDINGS):
            json.loads(path.read_bytes())
        if path.suffix == ".jinja":
            text = path.read_bytes()
            return not text or (text.startswith(_TEMPLATE_START) and _TEMPLATE_END not in text)
    except (ValueError, LookupError, TypeError, AttributeError):
        return True
    if path.suffix in (".pt", ".pth", ".bin"):
        with path.open("rb") as file:
            return file.read(2) in (b"", b"PK") and not zipfile.is_zipfile(file)
    return False


def damage_in(folder: Path, recorded: Mapping[str, str] | None = None) -> str | None:
    """Describes the first file that differs from `recorded`, or with no record, the first that is cut short."""
    if recorded is None:
        cut = (path for path in sorted(folder.glob("[!.]*")) if path.is_file() and _is_cut(path))
        return next((f"{path} is cut short or damaged" for path in cut), None)
    for name, digest in recorded.items():
        if not (folder / name).is_file():
            return f"{folder / name} is missing"
        if sampled_digest(folder / name) != digest:
            return f"{folder / name} is damaged: it has changed since it was written"
    return None


def require_intact(folder: Path, recorded: Mapping[str, str] | None = None) -> None:
    if damage := damage_in(folder, recorded):
        raise UserError(f"{damage}. Copy it again, or make it again with the command that wrote it.")
