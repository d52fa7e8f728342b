"""What a router reads of a problem: its text, a sentence encoder's vector, or the untrained model's hidden state."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sys3.config.engine import EngineSettings
from sys3.core.modes import Mode, Sampling
from sys3.core.progress import progress_bar
from sys3.core.prompts import inert, prompt_ids
from sys3.core.settings import validate
from sys3.core.storage import fingerprint, model_identity, replacing
from sys3.engines.local import dtype_name
from sys3.engines.transformers import TransformersEngine
from sys3.errors import UserError
from sys3.policies.table import Task
from sys3.problems.fields import as_turns
from sys3.problems.rows import BadCell
from sys3.types import Message, Problem, Request

DIALECT = {"plain_api", "max_tokens_field", "extra_body"}
"""The settings that adapt requests to the model's server."""
STORED_KEYS = {
    *DIALECT,
    *Sampling.model_fields,
    *("model_name_or_path", "dtype", "max_prompt_tokens"),
    *("modes", "system", "lang", "task", "logged"),
}
"""The keys that a saved router keeps. They shape a reply, and neither give an address nor allow a model's code."""


class Solver(EngineSettings):
    """The model that an outcome table was collected from, and how it was asked. A served router asks it alike."""

    modes: tuple[Mode, ...] = ()
    """Empty for another tool's table, unless a config describes its modes."""
    probe_tokens: int | None = None
    system: str | None = None
    """The system prompt for a chat that has none."""
    lang: str | None = None
    """The language, if all problems were in the same one."""
    task: str = "answer"
    """The commonest task."""
    logged: bool = False
    """Most problems were logged requests, to which no built-in instruction is added."""

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> "Solver":
        solver = validate(cls, {key: value for key, value in recipe.items() if key in cls.model_fields})
        # The gateway may start in another working folder.
        if solver.model_name_or_path and (folder := Path(solver.model_name_or_path)).is_dir():
            return solver.model_copy(update={"model_name_or_path": str(folder.absolute())})
        return solver

    def with_columns_of(self, tasks: Sequence[Task]) -> "Solver":
        """A collected table records the `system`, `lang` and `task` that each problem was asked with."""

        def counted(column: str) -> list[Any]:
            cells = (task.columns.get(column) for task in tasks)
            return [v for v, _ in Counter(c if isinstance(c, str) else None for c in cells).most_common()]

        systems, languages = counted("system"), counted("lang")
        known = {
            "system": systems[0] or self.system if len(systems) == 1 else self.system,
            "lang": languages[0] if len(languages) == 1 else None,
            "task": counted("task")[0] or "answer",
            "logged": 2 * sum(task.columns.get("logged") is True for task in tasks) > len(tasks),
        }
        return self.model_copy(update=known)

    def problem(self, task: Task) -> Problem:
        try:
            history = tuple(as_turns(task.columns.get("history"), "history") or ())
        except BadCell as error:
            raise UserError(f"id {task.id!r}: {error}.") from None
        system = own if isinstance(own := task.columns.get("system"), str) else self.system
        return Problem(task.id, task.question, "", system=system, history=history)


VOCABULARY = 1000
MIN_DOCUMENT_FREQUENCY = 3
HASH_SLOTS = 1 << 20
ENCODER_BATCH = 64
# Chinese and Japanese have no spaces, so each of their characters is a piece.
_PIECE = re.compile(r"[^\W\d\u3040-\u9fff]+|\d+|\S")
_NUMBER = re.compile(r"\d+")


def _shape(question: str) -> list[int]:
    digits = [len(number) for number in _NUMBER.findall(question)]
    sizes = [len(question), question.count(" "), len(digits), sum(digits), max(digits, default=0)]
    return sizes + [question.count(sign) for sign in "+-*/^(%.,"]


def _ngram_slots(question: str) -> np.ndarray:
    pieces = _PIECE.findall(question.lower())
    hashes = np.array([zlib.crc32(piece.encode(errors="replace")) for piece in pieces], np.int64)
    return (np.append(hashes, 1_000_003 * hashes[:-1] + hashes[1:]) % HASH_SLOTS).astype(np.int32)


def _unit_rows(vectors: Any) -> Any:
    from sklearn.preprocessing import normalize  # It takes a second to load, and most commands fit no router.

    return normalize(vectors, copy=False)


class TextReader:
    """Reads each question once. Copies share the caches, which hold nothing about outcomes."""

    def __init__(self) -> None:
        self._shape, self._ngram_slots = cache(_shape), cache(_ngram_slots)
        self._encoded: Callable[[str], dict[str, np.ndarray]] = cache(lambda encoder: {})

    def shape_counts(self, questions: Sequence[str]) -> np.ndarray:
        """Sizes that n-grams blur: length, the count and length of numbers, and each arithmetic sign."""
        return np.array([self._shape(question) for question in questions], float)

    def _ngram_counts(self, questions: Sequence[str]) -> Any:
        slots = [self._ngram_slots(question) for question in questions]
        ends = np.cumsum([0, *map(len, slots)])
        entries = np.ones(ends[-1], np.float32), np.concatenate(slots), ends
        counts = sparse.csr_matrix(entries, (len(questions), HASH_SLOTS))
        counts.sum_duplicates()
        return counts

    def common_ngrams(self, questions: Sequence[str]) -> np.ndarray:
        """The hashes of the words, numbers, signs and pairs of them that occur in the most questions."""
        slots, frequencies = np.unique(self._ngram_counts(questions).indices, return_counts=True)
        count = min(max((frequencies >= MIN_DOCUMENT_FREQUENCY).sum(), 1), VOCABULARY)
        return slots[np.argsort(-frequencies, kind="stable")[:count]] if len(slots) else np.zeros(1, int)

    def ngram_vectors(self, questions: Sequence[str], ngrams: np.ndarray) -> Any:
        vectors = self._ngram_counts(questions)[:, ngrams]
        vectors.data = np.sqrt(vectors.data, dtype=float)
        return _unit_rows(vectors)

    def encoder_vectors(self, questions: Sequence[str], encoder: str) -> np.ndarray:
        known = self._encoded(encoder)
        new = sorted(set(questions) - known.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(new), ENCODER_BATCH):
            texts = new[start : start + ENCODER_BATCH]
            known.update(zip(texts, load_encoder(encoder)(texts), strict=True))
        return np.array([known[question] for question in questions])


@cache
def load_encoder(name: str) -> Callable[[Sequence[str]], np.ndarray]:
    """Mean-pooled states of a Hugging Face encoder."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    try:
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the sentence encoder '{name}': {str(error).splitlines()[0]}") from None

    def encode(texts: Sequence[str]) -> np.ndarray:
        readable = [text.encode(errors="replace").decode() for text in texts]
        limit = min(tokenizer.model_max_length, 512)
        batch = tokenizer(readable, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        with torch.inference_mode():
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return _unit_rows(states.sum(dim=1).double().numpy())

    return encode


DEPTH = 0.75
"""The layer that is read, as a share of them all."""
BATCH_TOKENS = 1024


class HiddenStates:
    """The model's hidden state at the end of each prompt. With a `folder`, the states are cached there across runs."""

    def __init__(self, solver: Solver, folder: Path | None = None) -> None:
        self._solver, self._folder = solver, folder

    def __deepcopy__(self, memo: Any) -> "HiddenStates":
        return self

    @cached_property
    def identity(self) -> str:
        return model_identity(self._solver.model_name_or_path or "")

    @cached_property
    def _engine(self) -> TransformersEngine:
        return TransformersEngine.load(self._solver)

    @cached_property
    def _file(self) -> Path:
        assert self._folder
        reading = self.identity, dtype_name(self._solver), self._solver.max_prompt_tokens, DEPTH
        return self._folder / f"hidden-{fingerprint(*reading)}.npz"

    @cached_property
    def _cache(self) -> dict[str, np.ndarray]:
        damaged = suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
        with damaged, self._file.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(zip(stored["prompts"].tolist(), stored["states"], strict=True))
        return {}

    def __call__(self, tasks: Sequence[Task]) -> np.ndarray:
        chats = [self._chat(task) for task in tasks]
        if self._folder is None:
            return np.array([self._read([ids])[0] for ids in self._prompts(chats)], float)
        keys = [fingerprint(chat) for chat in chats]
        if new := {key: chat for key, chat in zip(keys, chats, strict=True) if key not in self._cache}:
            self._add_to_cache(dict(zip(new, self._prompts(list(new.values())), strict=True)))
        return np.array([self._cache[key] for key in keys], float)

    def _chat(self, task: Task) -> list[Message]:
        return [
            Message(role=turn["role"], content=inert(turn["content"]).encode(errors="replace").decode())
            for turn in self._solver.problem(task).messages
        ]

    def _prompts(self, chats: Sequence[list[Message]]) -> list[list[int]]:
        """The token ids of each chat. Only the end of a long chat is kept."""
        prompts = prompt_ids(self._engine.tokenizer, [Request(chat, 1) for chat in chats])
        return [ids[-self._solver.max_prompt_tokens :] for ids in prompts]

    def _add_to_cache(self, prompts: dict[str, list[int]]) -> None:
        waiting = sorted(prompts, key=lambda key: (len(prompts[key]), key))
        try:
            with progress_bar("hidden states", len(waiting), "prompt") as bar:
                while waiting:
                    size = min(max(BATCH_TOKENS // len(prompts[waiting[-1]]), 1), len(waiting))
                    batch = [waiting.pop() for _ in range(size)]
                    self._cache.update(zip(batch, self._read([prompts[key] for key in batch]), strict=True))
                    bar.update(size)
        finally:
            with replacing(self._file) as scratch, scratch.open("wb") as file:
                np.savez(file, prompts=list(self._cache), states=list(self._cache.values()))

    def _read(self, prompts: Sequence[list[int]]) -> np.ndarray:
        import torch

        model, width = self._engine.model, max(map(len, prompts))
        # Padding that comes after a prompt cannot reach its states, so it needs no mask.
        ids = torch.tensor([prompt + [0] * (width - len(prompt)) for prompt in prompts], device=model.device)
        with torch.inference_mode():
            layers = model.base_model(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        states = layers[round(DEPTH * (len(layers) - 1))]
        return states[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]].float().cpu().numpy()
