"""The interface of an engine, and the function that starts the engine that the settings name."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from sys3.config.engine import EngineSettings
from sys3.types import Failure, Request, Segment


class Listener(Protocol):
    def __call__(self, text: str, logprobs: Sequence[Any] = (), /) -> bool:
        """Takes each new piece of text. Returns False to stop the generation."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[Segment] | Failure]:
        """For each request in order, its samples (`n`, or fewer if some failed) or why there are none."""

    def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment:
        """Encodes text that a rollout will force into a reply. Refuses if the engine cannot continue a reply."""

    def encode(self, text: str) -> Segment | Failure:
        """Encodes a tool's result. Safe to call from several threads."""

    def close(self) -> None:
        """Free the model or the connections."""


@runtime_checkable
class ContinuousEngine(Protocol):
    """An engine that can take new requests while it works on others."""

    def advance(self, new: Sequence[Request]) -> list[tuple[Request, list[Segment] | Failure]]:
        """Starts `new`, and works until a request has ended or none is left. Returns those that ended."""


class LiveEngine(Protocol):
    """The gateway's engine, which takes one request at a time from each of many callers."""

    honours: frozenset[str] | None
    """The request parameters that the engine supports, or None if its server decides that."""

    async def generate(self, request: Request, listener: Listener | None = None) -> Segment | Failure: ...

    async def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment: ...

    async def encode(self, text: str) -> Segment | Failure: ...

    async def healthy(self) -> bool: ...

    async def close(self) -> None: ...


def open_engine(settings: EngineSettings, max_reply_tokens: int) -> Engine:
    if settings.engine == "openai":
        from sys3.engines.http import HttpEngine

        return HttpEngine(settings)
    if settings.engine == "vllm":
        from sys3.engines.vllm import VllmEngine

        return VllmEngine.load(settings, max_reply_tokens)
    from sys3.engines.transformers import TransformersEngine

    return TransformersEngine.load(settings)
