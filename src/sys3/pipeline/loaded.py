"""`sys3.load`: a trained model in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sys3.config.data import Source
from sys3.config.engine import EngineSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import Sampling
from sys3.core.run_folder import RunFolder
from sys3.core.settings import validate
from sys3.core.thinking import split_thinking
from sys3.engines.base import Engine, open_engine
from sys3.errors import UserError, suggest
from sys3.problems.sources import problems_of_rows
from sys3.rollout.drivers import Order, roll_out
from sys3.rollout.machine import Rollout
from sys3.types import Failure, ToolCall


@dataclass(frozen=True)
class Answer:
    text: str
    """Without the mode token and the thinking. Of a plan, the last step's."""
    thinking: str
    mode: str | None
    """None if the model named no mode."""
    tokens: int
    """The whole cost."""
    ending: str
    """finished, forced (made to answer at its budget) or cap (cut off)."""
    calls: tuple[ToolCall, ...]

    def __str__(self) -> str:
        return self.text


class LoadedModel:
    def __init__(self, manifest: Manifest, engine: Engine) -> None:
        self._manifest = manifest
        self._engine: Engine | None = engine

    def ask(
        self,
        question: str | Sequence[Mapping[str, Any]],
        price: float | None = None,
        *,
        mode: str | None = None,
        seed: int | None = None,
    ) -> Answer:
        """One reply to a question or a chat. The price defaults to the export's. A `mode` is forced."""
        manifest, modes = self._manifest, {mode.name: mode for mode in self._manifest.modes}
        if self._engine is None:
            raise UserError("this model was closed. Load it again.")
        if mode is not None and mode not in modes:
            raise UserError(f"'{mode}' is not one of the modes, {', '.join(modes)}.{suggest(mode, modes)}")
        row = {"question": question} if isinstance(question, str) else {"messages": question}
        (problem,) = problems_of_rows([row], Source(path="ask", task="answer"), needs_answer=False)
        price = manifest.checked_price(manifest.headline_price if price is None else price)
        forced = modes[mode] if mode else None
        rollout = Rollout.of_problem(
            replace(problem, task=manifest.task), manifest, price, forced, verbatim=False
        )
        # Unlike a stock server, this process can cue an answer when a budget runs out.
        (result,) = roll_out(self._engine, [Order([replace(rollout, stock=False)], seed=seed)])
        if isinstance(result, Failure):
            raise UserError(f"the model gave no reply: {result.reason}")
        reply = result[0][0]
        opened = any(mode.native and mode.native.opened_in_prompt for mode in rollout.modes)
        thinking, text, _ = split_thinking(reply.last_turn, opened)
        return Answer(
            text.strip(), thinking.strip(), reply.mode, reply.tokens, str(reply.ending), tuple(reply.calls)
        )

    def close(self) -> None:
        """Frees the weights."""
        if self._engine:
            self._engine.close()
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(path: str | Path, **keys: Any) -> LoadedModel:
    """An adapter, an export, or a run folder's export.

    `keys` are a recipe's for the engine, such as engine="vllm" or temperature=0.
    """
    folder = Path(path).expanduser()
    if RunFolder(folder).exists:
        folder = RunFolder(folder).require(RunFolder(folder).export, "export")
    manifest = Manifest.load(folder)
    own = manifest.model_dump(include=set(Sampling.model_fields)) | {"model_name_or_path": str(folder)}
    settings = validate(EngineSettings, own | keys)
    manifest.require_trusted_tools(settings.trust_remote_code)
    return LoadedModel(manifest, open_engine(settings, manifest.max_reply_tokens))
