"""Checks the body of a request. Each parameter is used by the gateway, passed on to the model, or refused."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from sys3.core.manifest import Manifest
from sys3.core.modes import Temperature
from sys3.core.prompts import INERT_PRICE_LABEL, PRICE_LABEL, inert
from sys3.core.settings import OneOrMore
from sys3.errors import suggest
from sys3.grading import language_of
from sys3.serving.episode import Rules
from sys3.serving.protocol import LEAST_ANSWER_TOKENS, ApiError, Chat, ServerInfo, refusal, short, unsupported
from sys3.serving.steps import Ask
from sys3.types import Message

MAX_CHOICES = 128
UNKNOWN_CONTEXT_TOKENS = 8192
"""The limit for another model, when neither the client nor the upstream names one."""

_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of", "length_penalty"], 1),
    **dict.fromkeys(["top_logprobs", "min_tokens"], 0),
    **dict.fromkeys(["seed", "thinking_token_budget"], -1),
    **dict.fromkeys(["logprobs", "echo", "use_beam_search", "ignore_eos", "background"], False),
    **{key: [] for key in ("stop", "stop_token_ids", "tools", "tool_calls")},
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "add_generation_prompt": True,
    "suffix": "",
}
"""Values that ask for nothing. Many clients send them by default, so they count as absent."""

_TURNED_OFF = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "min_p": 0}
"""Values that are never refused, but are passed on: they override the model's own generation config."""

_BOOKKEEPING = {"metadata", "store", "service_tier", "safety_identifier", "prediction", "priority"}
_BOOKKEEPING |= {"session_id", "prompt_cache_key", "prompt_cache_retention", "cache_salt", "verbosity"}
"""Parameters that do not change the sampling, so every engine accepts them."""

_REFUSED = {
    ("best_of", "use_beam_search"): "it generates tokens that are never counted",
    ("max_new_tokens", "n_predict", "max_output_tokens", "sampling_params"): "set limits with max_tokens",
    ("chat_template",): "the export's own template shows the model its price",
    ("kv_transfer_params", "ec_transfer_params"): "it moves work to a server that keeps no ledger",
    ("prompt", "prompt_embeds", "messages"): "this route takes its prompt another way",
    ("modalities", "audio"): "the model reads and writes only text",
}
_RESERVED_TEMPLATE_KWARGS = {"messages", "conversation", "tools", "chat_template", "tokenize"}
_RESERVED_TEMPLATE_KWARGS |= {"add_generation_prompt", "continue_final_message"}


def parse_json(raw: bytes) -> dict[str, Any]:
    try:
        values = from_json(raw)  # Unlike json.loads, it bounds nesting and refuses half a surrogate pair.
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return values


M = TypeVar("M", bound=BaseModel)


def validated(kind: type[M], values: Mapping[str, Any]) -> M:
    """Raises pydantic's first complaint as an ApiError."""
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    # Pydantic also lists the member of a union, such as list[str], which is no part of the name.
    param = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    if error["type"] == "extra_forbidden":
        hint = suggest(str(error["loc"][-1])[:200], [*kind.model_fields, *_Sys3.model_fields])
        raise refusal(param, f"is not supported.{hint}", "unsupported_parameter")
    if error["type"] == "missing":
        raise refusal(param, "is required.", "missing_required_parameter")
    if error["type"] == "value_error":
        raise refusal(param, f"{error['ctx']['error']}.")
    raise refusal(param, f"is invalid: {error['msg']}; got {short(error['input'])}.")


def _one_of(synonyms: dict[str, Any]) -> tuple[str, Any]:
    """The name and value of whichever synonym was given. Two that differ are refused."""
    given = [(param, value) for param, value in synonyms.items() if value is not None]
    for param, value in given[1:]:
        if value != given[0][1]:
            raise refusal(param, f"conflicts with '{given[0][0]}'; give one of them.")
    return given[0] if given else ("", None)


def _affecting_sampling(params: Mapping[str, Any]) -> set[str]:
    """The names of those parameters that an engine has to apply."""
    return {key for key, value in params.items() if key not in _BOOKKEEPING and value != _TURNED_OFF.get(key)}


class RequestObject(BaseModel):
    """An object in a request. Unknown keys are kept, so that they can be passed on."""

    model_config = ConfigDict(extra="allow", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value not in (None, _NEUTRAL.get(key))}


class _StreamOptions(RequestObject):
    include_usage: bool = False


class _Sys3(RequestObject, extra="forbid"):
    price: float | None = None
    mode: str | None = None
    think_or_answer: bool | None = None


class _Sampling(RequestObject):
    """The sampling parameters that sys3 reads itself. The upstream checks all others."""

    temperature: Temperature | None = Field(None, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    min_tokens: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=-1)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] | None = None


class Body(_Sampling):
    """The parameters that every route has."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    sys3: _Sys3 = _Sys3()
    user: str | None = None
    request_id: Any = None
    """Ignored, because one request may take several calls of the upstream."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _one_of({"max_tokens": self.max_tokens, "max_completion_tokens": self.max_completion_tokens})
        if self.stream_options.include_usage and not self.stream:
            raise refusal("stream_options", "needs stream = true.")
        return self

    @property
    def limit(self) -> int | None:
        return self.max_tokens or self.max_completion_tokens

    def passed_on(self, server: ServerInfo) -> dict[str, Any]:
        """The parameters that go on to the engine."""
        server.check_model(self.model)
        given = self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
        given |= self.model_extra or {}
        if self.top_k == -1:
            given["top_k"] = 0
        for params, reason in _REFUSED.items():
            for param in given.keys() & params:
                raise unsupported(param, reason)
        server.check_engine(_affecting_sampling(given))
        return given

    def ask_of_other_model(self, server: ServerInfo, limit: int | None) -> Ask | None:
        """None if the request is for the gateway's own model. With no limit, the whole context is reserved."""
        if self.model is None or server.is_own(self.model):
            return None
        for key in self.sys3.model_fields_set:
            raise refusal(f"sys3.{key}", f"applies only to the model '{server.model_name}'.")
        context = server.other_models[self.model]
        limit = limit or (None if context else UNKNOWN_CONTEXT_TOKENS)
        return Ask(other_model=self.model, max_tokens=limit, answer_tokens=limit or context or 0)


_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""For each type of content part, the key that holds its text."""
_ROLES = {"developer": "system", "function": "tool"}
_TOOL_TAGS = re.compile(r"<(?=/?(?:tool_call|tool_response|tools)>)")


def _escaped(text: str) -> str:
    """Disarms the markers that would let untrusted text open a turn, a tool call or a result, or set a price."""
    return _TOOL_TAGS.sub("< ", inert(text)).replace(PRICE_LABEL, INERT_PRICE_LABEL)


class _Function(RequestObject):
    """The order of the fields is the order in which vLLM shows them to the model."""

    name: str = Field(min_length=1)
    arguments: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(RequestObject):
    """A tool, a call of one, or the choice of one."""

    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str
    name: str = ""
    tool_calls: list[_Tool] | None = None
    tool_call_id: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning", "reasoning_content"))

    @model_validator(mode="before")
    @classmethod
    def _join_parts(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        parts = values.get("content")
        if parts is None and values.get("role") == "assistant":
            parts = []
        if not isinstance(parts, list):
            return values
        texts = []
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else part
            text = part.get(_TEXT_KEYS.get(str(kind))) if isinstance(part, dict) else None
            if not isinstance(text, str):
                raise ValueError(f"has a content part of type {short(kind)}; the model reads only text")
            texts.append(text)
        return {**values, "content": "\n".join(texts)}

    def turn(self) -> Message:
        turn: dict[str, Any] = {"role": _ROLES.get(self.role, self.role), "content": self.content}
        if turn["role"] == "tool":
            turn |= {"content": _escaped(self.content), "tool_call_id": self.tool_call_id}
        turn |= {key: _escaped(text) for key in ("name", "reasoning") if (text := getattr(self, key))}
        for call in self.tool_calls or ():
            name, arguments = _escaped(call.function.name), _escaped(call.function.arguments or "{}")
            escaped = {"id": call.id, "type": call.type, "function": {"name": name, "arguments": arguments}}
            turn.setdefault("tool_calls", []).append(escaped)
        return cast(Message, turn)


_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_ToolChoice = Annotated[
    Annotated[_Tool, Tag("[named]")] | Annotated[Literal["none", "auto", "required"], Tag("[word]")],
    Discriminator(lambda value: "[word]" if isinstance(value, str) else "[named]"),
]


class _TemplateKwargs(RequestObject):
    price: float | None = None
    reasoning_effort: _Effort | None = None
    enable_thinking: bool | None = None


class _Format(RequestObject):
    type: Literal["json_object", "json_schema", "structural_tag"]


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    reasoning_effort: _Effort | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    chat_template_kwargs: _TemplateKwargs = _TemplateKwargs()
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    echo: bool = False
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    structured_outputs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        for key in _RESERVED_TEMPLATE_KWARGS.intersection(self.chat_template_kwargs.model_extra or ()):
            raise unsupported(f"chat_template_kwargs.{key}", "the gateway sets it")
        if self.echo:
            raise unsupported("echo", "it would hide the reply's mode token; use /v1/completions")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise refusal("continue_final_message", "needs a last message from the assistant.")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise refusal("add_generation_prompt", "can be false only with continue_final_message.")
        names = {tool.function.name for tool in self.tools}
        is_unknown = isinstance(self.tool_choice, _Tool) and self.tool_choice.function.name not in names
        if is_unknown or (self.tool_choice == "required" and not names):
            raise refusal("tool_choice", "asks for a tool that 'tools' does not hold.")
        return self

    @property
    def has_no_effort(self) -> bool:
        return "none" in (self.reasoning_effort, self.chat_template_kwargs.reasoning_effort)

    @property
    def turns_thinking_off(self) -> bool:
        in_kwargs = self.chat_template_kwargs.enable_thinking
        switches = {
            "enable_thinking": self.enable_thinking,
            "chat_template_kwargs.enable_thinking": in_kwargs,
        }
        return _one_of(switches)[1] is False or self.has_no_effort


def read_chat(body: ChatBody, server: ServerInfo) -> Chat:
    # A chat template takes time that grows with the square of the number of messages.
    if len(body.messages) > (limit := server.settings.max_messages):
        raise refusal(
            "messages", f"has {len(body.messages)} items; the limit is {limit}.", "too_many_messages"
        )
    sampling, template_kwargs = body.passed_on(server), body.chat_template_kwargs.model_extra or {}
    tool_choice: Any = body.tool_choice
    if isinstance(tool_choice, _Tool):
        tool_choice = {"type": "function", "function": {"name": tool_choice.function.name}}
    if body.tools:
        sampling["tool_choice"] = tool_choice
        sampling |= {} if body.parallel_tool_calls else {"parallel_tool_calls": False}
    schemas = body.model_dump(include={"response_format", "structured_outputs"})
    constraint = {param: schema for param, schema in schemas.items() if schema}
    if tool_choice not in ("auto", "none"):
        constraint = {"tool_choice": tool_choice}
    server.check_engine([*constraint, *(f"chat_template_kwargs.{key}" for key in template_kwargs)])

    messages = [message.turn() for message in body.messages]
    tools = [{"type": tool.type} | tool.model_dump(exclude_unset=True) for tool in body.tools]
    chat = Chat(
        messages,
        sampling,
        Ask(),
        body.user,
        template_kwargs,
        prefix=messages.pop()["content"] if body.continue_final_message else "",
        constraint=constraint,
        tools=json.loads(_escaped(json.dumps(tools))),
        reasoning_field=server.reasoning_field,
        show_reasoning=body.include_reasoning,
    )
    if not (ask := body.ask_of_other_model(server, body.limit)):
        return _for_own_model(chat, body, server)
    # For another model, the effort and the thinking switch are passed on like any other parameter.
    switch = body.model_dump(include={"enable_thinking"}, exclude_none=True)
    return replace(
        chat,
        ask=ask,
        sampling=sampling | body.model_dump(include={"reasoning_effort"}, exclude_none=True),
        template_kwargs=switch | body.chat_template_kwargs.model_dump(exclude_none=True),
        reasoning_field=server.settings.reasoning_field is not False,
    )


def _for_own_model(chat: Chat, body: ChatBody, server: ServerInfo) -> Chat:
    rules, manifest = server.rules, server.rules.manifest
    question = next((turn for turn in reversed(chat.messages) if turn["role"] == "user"), None)
    if question is None:
        raise refusal("messages", "must hold a user message, after which the model is shown its price.")
    prefix_mode, prefix = manifest.split_reply(chat.prefix) if rules.mode_tokens else (None, chat.prefix)
    structured_by = "tools" if chat.tools else next(iter(chat.constraint), None)
    answer_tokens = body.limit or max(manifest.max_reply_tokens, LEAST_ANSWER_TOKENS)
    obstacle = "continue_final_message" if prefix else structured_by
    ask = Ask(
        price=_price(body, manifest),
        mode=_forced_mode(body, rules, prefix_mode.name if prefix_mode else None),
        max_tokens=body.limit,
        think_or_answer=_uses_think_or_answer(body.sys3.think_or_answer, obstacle, chat.sampling, server),
        lang=language_of(None, question["content"]),
        answer_tokens=answer_tokens if structured_by else 0,
    )
    if manifest.is_native and ask.mode and body.turns_thinking_off and not rules.modes[ask.mode].thinking:
        # The model's own template turns thinking off, so there is no head to force or pay for.
        chat = replace(chat, template_kwargs={**chat.template_kwargs, "enable_thinking": False})
    return replace(chat, ask=ask, prefix=prefix)


def _price(body: ChatBody, manifest: Manifest) -> float | None:
    kwargs, effort_prices = body.chat_template_kwargs, manifest.effort_prices
    param, price = _one_of(
        {
            "sys3.price": body.sys3.price,
            "chat_template_kwargs.price": kwargs.price,
            "reasoning_effort": effort_prices.get(body.reasoning_effort or ""),
            "chat_template_kwargs.reasoning_effort": effort_prices.get(kwargs.reasoning_effort or ""),
        }
    )
    lowest, highest = manifest.prices[0], manifest.prices[-1]
    if price is not None and not lowest <= price <= highest:
        raise refusal(param, f"must be within the trained range, {lowest} to {highest}; got {price}.")
    return price


def _forced_mode(body: ChatBody, rules: Rules, prefix_mode: str | None) -> str | None:
    """The mode that the request names, starts its reply in, or implies by turning thinking off."""
    _, name = _one_of({"sys3.mode": body.sys3.mode, "messages": prefix_mode})
    if name is not None and name not in rules.modes:
        raise refusal("sys3.mode", f"must be one of {', '.join(rules.modes)}; got {short(name)}.")
    has_no_room = body.limit == rules.mode_tokens
    if name and has_no_room:
        raise refusal("max_tokens", "must be 2 or more with a forced mode, whose token counts as one.")
    if not body.turns_thinking_off or name or has_no_room or body.continue_final_message:
        return name
    shortest_first = sorted(rules.modes.values(), key=lambda mode: mode.max_tokens)
    plain = [mode for mode in shortest_first if not mode.thinking]
    if body.has_no_effort or not plain:
        return (plain or shortest_first)[0].name
    # The model's choice cannot be limited to some of the modes, so the longest plain one is forced.
    return plain[-1].name if len(plain) < len(rules.modes) else None


def _uses_think_or_answer(
    asked: bool | None, obstacle: str | None, sampling: Mapping[str, Any], server: ServerInfo
) -> bool:
    """`obstacle` names a parameter, such as `tools`, with which a reply has no short answer to compare."""
    if asked and obstacle:
        raise refusal(obstacle, "cannot be used with think_or_answer, which compares plain final answers.")
    if obstacle or not (server.settings.think_or_answer if asked is None else asked):
        return False
    if server.rules.setup.estimates is None:
        raise refusal("sys3.think_or_answer", "needs estimates. Run sys3 eval on this model's run.")
    for key in _affecting_sampling(sampling) - {"seed", "logprobs", "top_logprobs"}:
        if sampling[key] != server.rules.sampling.get(key):
            raise refusal(key, "cannot be changed with think_or_answer, whose estimates assume the default.")
    return True
