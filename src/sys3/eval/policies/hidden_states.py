"""The solver's hidden state at the end of each problem's prompt, before any mode's instruction."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sys3.core.progress import progress_bar
from sys3.core.prompts import inert, prompt_ids
from sys3.core.storage import fingerprint, replacing
from sys3.core.types import Message, Request
from sys3.core.weights import model_identity
from sys3.engines.local import dtype_name
from sys3.engines.transformers import TransformersEngine
from sys3.eval.policies.table import Task
from sys3.eval.solver import Solver

DEPTH = 0.75
"""The layer that is read, as a share of them all."""
BATCH_TOKENS = 1024


class HiddenStates:
    """With a `folder`, each prompt is read once, whatever the folds and however often sys3 runs."""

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
    def _known(self) -> dict[str, np.ndarray]:
        damaged = suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
        with damaged, self._file.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(zip(stored["prompts"].tolist(), stored["states"], strict=True))
        return {}

    def __call__(self, tasks: Sequence[Task]) -> np.ndarray:
        chats = [self._chat(task) for task in tasks]
        if self._folder is None:
            return np.array([self._read([ids])[0] for ids in self._prompts(chats)], float)
        keys = [fingerprint(chat) for chat in chats]
        if new := {key: chat for key, chat in zip(keys, chats, strict=True) if key not in self._known}:
            self._learn(dict(zip(new, self._prompts(list(new.values())), strict=True)))
        return np.array([self._known[key] for key in keys], float)

    def _chat(self, task: Task) -> list[Message]:
        return [
            Message(role=turn["role"], content=inert(turn["content"]).encode(errors="replace").decode())
            for turn in self._solver.problem(task).messages
        ]

    def _prompts(self, chats: Sequence[list[Message]]) -> list[list[int]]:
        """Of a long one, the end."""
        prompts = prompt_ids(self._engine.tokenizer, [Request(chat, 1) for chat in chats])
        return [ids[-self._solver.max_prompt_tokens :] for ids in prompts]

    def _learn(self, prompts: dict[str, list[int]]) -> None:
        waiting = sorted(prompts, key=lambda key: (len(prompts[key]), key))
        try:
            with progress_bar("hidden states", len(waiting), "prompt") as bar:
                while waiting:
                    size = min(max(BATCH_TOKENS // len(prompts[waiting[-1]]), 1), len(waiting))
                    batch = [waiting.pop() for _ in range(size)]
                    self._known.update(zip(batch, self._read([prompts[key] for key in batch]), strict=True))
                    bar.update(size)
        finally:
            with replacing(self._file) as scratch, scratch.open("wb") as file:
                np.savez(file, prompts=list(self._known), states=list(self._known.values()))

    def _read(self, prompts: Sequence[list[int]]) -> np.ndarray:
        import torch

        model, width = self._engine.model, max(map(len, prompts))
        # Padding that comes after a prompt cannot reach its states, so it needs no mask.
        ids = torch.tensor([prompt + [0] * (width - len(prompt)) for prompt in prompts], device=model.device)
        with torch.inference_mode():
            layers = model.base_model(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        states = layers[round(DEPTH * (len(layers) - 1))]
        return states[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]].float().cpu().numpy()
