"""The types that the routes and the gateway share: what is served, a checked request, its answer, and errors."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sys3.config.serving import ServeSettings
from sys3.serving.episode import Rules
from sys3.serving.steps import Ask
from sys3.types import Cause, Ending, Failure, Message, Problem

LEAST_ANSWER_TOKENS = 256
"""The least room for a schema's answer or a tool call, when the client names no limit."""
_ERROR_TYPES = {401: "authentication_error", 429: "insufficient_quota"}


class ApiError(Exception):
    """An error that the client gets, in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, default)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The same error for a route that has other names for the chat route's parameters."""
        first, dot, rest = (self.param or "").partition(".")
        if first not in names:
            return self
        param = names[first] + dot + rest
        return ApiError(self.status, self.code, str(self).replace(f"'{self.param}'", f"'{param}'"), param)


def refusal(param: str, reason: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"'{param[:200]}' {reason}", param[:200])


def unsupported(param: str, reason: str) -> ApiError:
    return refusal(param, f"is not supported: {reason}.", "unsupported_parameter")


def engine_error(failure: Failure) -> ApiError:
    if failure.cause == Cause.BAD_PROMPT:
        return refusal("messages", failure.reason, str(failure.code))
    if failure.status in (400, 413, 422):
        return ApiError(400, "upstream_refused", f"The model's server refused the request: {failure.reason}")
    # The details may hold the upstream's address or its own error text, which clients must not see.
    reason = failure.reason.partition(" (")[0].partition(":")[0]
    if failure.status:
        reason = f"answered with status {failure.status}"
    status = 503 if failure.status in (429, 503) else 504 if failure.cause == Cause.TIMEOUT else 502
    return ApiError(status, "upstream_error", f"The model's server {reason}.")


def short(value: Any) -> str:
    """A client's value, shortened and escaped for an error message."""
    return textwrap.shorten(ascii(value)[:200], 80)


@dataclass(slots=True)
class ServerInfo:
    """What the gateway serves. Requests are checked against it."""

    rules: Rules
    model_name: str
    settings: ServeSettings
    reasoning_field: bool = False
    honours: frozenset[str] | None = None
    """The parameters that the engine can apply. None leaves that check to the upstream."""
    other_models: Mapping[str, int | None] = field(default_factory=dict)
    """The upstream's models that are let through, each with its context length if that is known."""

    def is_own(self, model: str | None) -> bool:
        return model is None or model.rstrip("/") == self.model_name.rstrip("/")

    def check_model(self, model: str | None) -> None:
        if not (self.is_own(model) or model in self.other_models):
            names = ", ".join(f"'{name}'" for name in (self.model_name, *self.other_models))
            message = f"The model {short(model)} does not exist. This server has {names}."
            raise ApiError(404, "model_not_found", message, "model")

    def check_engine(self, params: Iterable[str]) -> None:
        for param in params:
            if self.honours and param not in self.honours:
                reason = "is not supported by the transformers engine. Install vLLM, or give --upstream."
                raise refusal(param, reason, "unsupported_parameter")


@dataclass(frozen=True, slots=True)
class Chat:
    """One choice of a checked request."""

    messages: list[Message]
    sampling: dict[str, Any]
    """The parameters that are passed on to the engine."""
    ask: Ask
    user: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    raw_prompt: str | list[int] | None = None
    """The prompt of /v1/completions, which takes the place of `messages`."""
    prefix: str = ""
    """The start of the reply, if the client wrote one, without its mode token."""
    constraint: Mapping[str, Any] = field(default_factory=dict)
    """The request's `response_format`, `structured_outputs` or forced `tool_choice`."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The client's own functions, which the model may call and the client runs."""
    reasoning_field: bool = False
    show_reasoning: bool = True
    repeat: int = 0
    """This choice's index among the `n` choices of its prompt."""

    @property
    def callable_tools(self) -> set[str]:
        is_off = self.sampling.get("tool_choice") == "none"
        return set() if is_off else {tool["function"]["name"] for tool in self.tools}

    def problem(self, lang: str, task: str, default_system: str | None = None) -> Problem:
        """The chat in the form that collection and evaluation use."""
        last = max(index for index, turn in enumerate(self.messages) if turn["role"] == "user")
        has_system = self.messages[0]["role"] == "system"
        return Problem(
            id="",
            question=self.messages[last]["content"],
            answer="",
            lang=lang,
            system=self.messages[0]["content"] if has_system else default_system,
            task=task,
            history=tuple(self.messages[has_system:last]),
            tool_turns=tuple(self.messages[last + 1 :]),
            template_kwargs=self.template_kwargs,
            tools=tuple(self.tools),
            response_format=self.constraint.get("response_format"),
        )


class ClientCall(NamedTuple):
    id: str
    name: str
    arguments: str


class Parts(NamedTuple):
    """A reply as its client gets it, or one piece of a stream."""

    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[Mapping[str, Any]] = ()
    tool_calls: Sequence[ClientCall] = ()


@dataclass(slots=True)
class Caller:
    """The client that waits for a choice."""

    send: Callable[[Parts], None] | None = None
    """Takes each piece of a streamed reply. None if the client wants the reply whole."""
    has_left: bool = False


@dataclass(frozen=True, slots=True)
class Answer:
    """A finished choice."""

    parts: Parts
    finish_reason: str
    stop_reason: str
    price: float
    mode: str | None = None
    prompt_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    calls: int = 0
    ending: Ending | None = None
    lowered_limit: Mapping[str, Any] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `token_ids`, `prompt_token_ids` and `prompt_logprobs`, if the client asked for them."""

    @property
    def sys3(self) -> dict[str, Any]:
        """The `sys3` key of the reply."""
        values = {key: getattr(self, key) for key in ("mode", "price", "tokens", "stop_reason", "calls")}
        if self.lowered_limit:
            values["max_tokens"] = self.lowered_limit
        if self.ending == Ending.FORCED:
            values["ending"] = self.ending
        return values
