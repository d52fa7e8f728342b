"""The formats of the three endpoints that generate: /v1/chat/completions, /v1/completions and /v1/responses.

Each endpoint is a subclass of Exchange, which reads a request into Chats and writes their Answers back.
"""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import to_json

from sys3.serving.protocol import (
    Answer,
    ApiError,
    Chat,
    ClientCall,
    Parts,
    ServerInfo,
    refusal,
    short,
    unsupported,
)
from sys3.serving.requests import MAX_CHOICES, Body, ChatBody, RequestObject, parse_json, read_chat, validated
from sys3.serving.steps import Ask
from sys3.types import FinishReason

DEFAULT_COMPLETION_TOKENS = 16
"""The default max_tokens of /v1/completions, in OpenAI's API and in vLLM's."""


def _server_sent_event(values: Mapping[str, Any]) -> str:
    # Some clients split a stream at Unicode's line separators too, so events are sent as ASCII.
    return f"data: {to_json(values, inf_nan_mode='null', ensure_ascii=True).decode()}\n\n"


class Exchange(ABC):
    """One HTTP request: the choices that it asks for, and the format in which their answers go back."""

    id_prefix: ClassVar[str]
    param_names: ClassVar[Mapping[str, str]] = {}
    """This route's names for the chat route's parameters, for error messages."""

    def __init__(self, raw: bytes, server: ServerInfo) -> None:
        self.id, self.created, self.server = f"{self.id_prefix}{uuid.uuid4().hex}", int(time.time()), server
        self.body, prompts = self.parse(parse_json(raw))
        self.chats = [replace(chat, repeat=repeat) for chat in prompts for repeat in range(self.body.n)]
        self.stream, self.model_name = self.body.stream, prompts[0].ask.other_model or server.model_name

    @abstractmethod
    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]:
        """The checked body, and one Chat for each of its prompts."""

    @abstractmethod
    def whole(self, answers: list[Answer]) -> dict[str, Any]:
        """The reply to a request that is not streamed."""

    def opening(self) -> str:
        """The first events of a stream."""
        return ""

    @abstractmethod
    def piece(self, index: int, parts: Parts) -> str:
        """The events for a new piece of the choice `index`."""

    @abstractmethod
    def ending(self, answers: list[Answer]) -> str:
        """The last events of a stream."""

    def failure(self, error: ApiError) -> str:
        """The last events of a stream that broke."""
        return _server_sent_event(error.body)


class _CompletionExchange(Exchange):
    """The format that /v1/chat/completions and /v1/completions share: a list of choices."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def content(self, index: int, parts: Parts) -> dict[str, Any]:
        """The keys of a choice that hold its text, in a whole reply or in a chunk."""

    def finish_reason(self, answer: Answer) -> str:
        return answer.finish_reason

    def _reply(self, choices: list[dict[str, Any]], **values: Any) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": self.chunk_object if self.stream else self.reply_object,
            "created": self.created,
            "model": self.model_name,
            "system_fingerprint": self.server.rules.setup.model_version,
            "choices": choices,
            **values,
        }

    def _finished_choice(self, index: int, answer: Answer) -> dict[str, Any]:
        content = self.content(index, Parts() if self.stream else answer.parts)
        choice = {"index": index, **content, "finish_reason": self.finish_reason(answer), **answer.details}
        return choice | {"sys3": answer.sys3} if len(self.chats) > 1 else choice

    def _totals(self, answers: list[Answer]) -> dict[str, Any]:
        prompt = sum(a.prompt_tokens for chat, a in zip(self.chats, answers, strict=True) if not chat.repeat)
        tokens, calls = sum(a.tokens for a in answers), sum(a.calls for a in answers)
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": tokens}
        usage["total_tokens"] = prompt + tokens
        if self.chats[0].reasoning_field:
            reasoning = sum(answer.reasoning_tokens for answer in answers)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return {"usage": usage, "sys3": answers[0].sys3 | {"tokens": tokens, "calls": calls}}

    def whole(self, answers: list[Answer]) -> dict[str, Any]:
        choices = [self._finished_choice(index, answer) for index, answer in enumerate(answers)]
        of_prompt = {key: value for key, value in answers[0].details.items() if key.startswith("prompt_")}
        return self._reply(choices, **of_prompt, **self._totals(answers))

    def chunk(self, index: int, content: dict[str, Any]) -> str:
        return _server_sent_event(self._reply([{"index": index, **content, "finish_reason": None}]))

    def piece(self, index: int, parts: Parts) -> str:
        return self.chunk(index, self.content(index, parts))

    def ending(self, answers: list[Answer]) -> str:
        totals = self._totals(answers)
        choices = [self._finished_choice(index, answer) for index, answer in enumerate(answers)]
        chunks = [self._reply([choice], sys3=totals["sys3"]) for choice in choices]
        if self.body.stream_options.include_usage:
            chunks.append(self._reply([], **totals))
        return "".join(map(_server_sent_event, chunks)) + "data: [DONE]\n\n"


class ChatCompletion(_CompletionExchange):
    id_prefix, reply_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]:
        body = validated(ChatBody, values)
        return body, [read_chat(body, self.server)]

    def finish_reason(self, answer: Answer) -> str:
        """A call of a tool that the client named ends with `stop`, in OpenAI's API and in vLLM's."""
        was_named = isinstance(self.chats[0].constraint.get("tool_choice"), dict)
        if answer.parts.tool_calls and answer.finish_reason == FinishReason.STOP and not was_named:
            return "tool_calls"
        return answer.finish_reason

    def content(self, index: int, parts: Parts) -> dict[str, Any]:
        calls: list[dict[str, Any]] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in parts.tool_calls
        ]
        logprobs = {"content": parts.logprobs}
        if self.stream:
            calls = [call | {"index": number} for number, call in enumerate(calls)]
            given = {"content": parts.text, "reasoning": parts.reasoning, "tool_calls": calls}
            delta = {key: value for key, value in given.items() if value}
            return {"delta": delta, "logprobs": logprobs if parts.logprobs else None}
        text = parts.text or (None if parts.reasoning or calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if self.chats[0].reasoning_field:
            message["reasoning"] = parts.reasoning or None
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": logprobs if self.body.logprobs else None}

    def opening(self) -> str:
        content = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return "".join(self.chunk(index, content) for index in range(len(self.chats)))


def _is_prompt(value: Any) -> bool:
    is_ids = isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)
    return bool(value) and (is_ids or isinstance(value, str))


class _CompletionBody(Body):
    prompt: list[Any] = Field(min_length=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        prompts = [value] if _is_prompt(value) or not isinstance(value, list) else value
        if not all(map(_is_prompt, prompts)):
            raise ValueError("must be some text or token ids, or a list of either")
        return prompts


class Completion(_CompletionExchange):
    """/v1/completions. The model continues the client's text with no chat template, and so sees no price."""

    id_prefix, reply_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    param_names = {"messages": "prompt", "top_logprobs": "logprobs"}  # noqa: RUF012

    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]:
        if (count := values.get("logprobs")) is not None and count is not False:
            values = values | {"logprobs": True, "top_logprobs": count}
        body = validated(_CompletionBody, values)
        sampling, limit = body.passed_on(self.server), body.limit or DEFAULT_COMPLETION_TOKENS
        for key in body.sys3.model_fields_set:
            raise refusal(f"sys3.{key}", "needs the chat template; use /v1/chat/completions.")
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise refusal("prompt", f"and 'n' ask for more than {MAX_CHOICES} choices in all.")
        ask = body.ask_of_other_model(self.server, limit) or Ask(max_tokens=limit)
        self._characters_sent = Counter[int]()
        return body, [Chat([], sampling, ask, body.user, raw_prompt=prompt) for prompt in body.prompt]

    def content(self, index: int, parts: Parts) -> dict[str, Any]:
        logprobs = defaultdict(list)
        for entry in parts.logprobs:
            top = {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
            logprobs["tokens"].append(entry["token"])
            logprobs["token_logprobs"].append(entry["logprob"])
            logprobs["top_logprobs"].append(top or None)
            logprobs["text_offset"].append(self._characters_sent[index])
            self._characters_sent[index] += len(entry["token"])
        return {"text": parts.text, "logprobs": logprobs or None}


_NEEDS_A_STORE = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(["instructions", "metadata", "max_tool_calls", "reasoning", "text"]),
    **dict.fromkeys(["previous_response_id", "top_logprobs", "user"]),
    "background": False,
    "parallel_tool_calls": True,
    "service_tier": "auto",
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
"""The parameters that a response repeats from its request, with their defaults."""


class _ResponseBody(RequestObject):
    """The parameters of /v1/responses whose names or shapes differ from the chat route's."""

    input: list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: Any = None
    max_tool_calls: int | None = Field(None, ge=1)
    reasoning: dict[str, Any] = Field(default_factory=dict)
    text: dict[str, Any] = Field(default_factory=dict)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = None
    include: list[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"


def _response_messages(body: _ResponseBody) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(body.input):
        kind, call_id = item.get("type") or "message", item.get("call_id")
        if kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content"), "tool_calls": []})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "tool_calls": []})
            messages[-1]["tool_calls"].append({"id": call_id, "function": item})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": call_id})
        elif kind != "reasoning":  # Chat templates drop earlier thinking too.
            raise unsupported(f"input.{index}.type", f"only text and functions are read, not {short(kind)}")
    return [{"role": "system", "content": body.instructions}, *messages] if body.instructions else messages


def _nested(values: Any, kind: str) -> Any:
    """Turns {"type": kind, ...} into {"type": kind, kind: {...}}, as the chat route has it."""
    if not isinstance(values, dict) or values.get("type") != kind:
        return values or None
    return {"type": kind, kind: {key: value for key, value in values.items() if key != "type"}}


def _as_chat_body(body: _ResponseBody) -> dict[str, Any]:
    translated = {
        "messages": _response_messages(body),
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.get("effort"),
        "response_format": _nested(body.text.get("format"), "json_schema"),
        "tools": [_nested(tool, "function") for tool in body.tools],
        "tool_choice": _nested(body.tool_choice, "function"),
        "logprobs": "message.output_text.logprobs" in body.include or None,
        "parallel_tool_calls": False if body.max_tool_calls == 1 else None,
    }
    return (body.model_extra or {}) | {key: value for key, value in translated.items() if value is not None}


class ModelResponse(Exchange):
    """/v1/responses, whose request is translated to a chat request. Like stock vLLM, the gateway keeps no responses.

    The output is built item by item, streamed or not. Each method that changes it returns the matching events.
    """

    id_prefix = "resp_"
    param_names = {  # noqa: RUF012
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]:
        for param in filter(values.get, _NEEDS_A_STORE):
            raise unsupported(param, "the gateway keeps no responses. Send the earlier turns in 'input'")
        if isinstance(values.get("input"), str):
            values = values | {"input": [{"role": "user", "content": values["input"]}]}
        body = validated(ChatBody, _as_chat_body(validated(_ResponseBody, values)))
        if body.n > 1:
            raise refusal("n", "must be 1: a response has one output.")
        self._echoed = _ECHOED | {key: values[key] for key in _ECHOED if values.get(key) is not None}
        self._output: list[dict[str, Any]] = []
        self._logprobs: list[Any] = []
        self._event_numbers = itertools.count()
        return body, [read_chat(body, self.server)]

    def _response(self, status: str, **values: Any) -> dict[str, Any]:
        rules, chat = self.server.rules, self.chats[0]
        longest = rules.manifest.max_reply_tokens + chat.ask.answer_tokens
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None,
            "max_output_tokens": chat.ask.max_tokens or longest,
            **{key: chat.sampling.get(key, rules.sampling[key]) for key in ("temperature", "top_p")},
            **self._echoed,
            **values,
        }

    def _event(self, name: str, /, **values: Any) -> str:
        values |= {"type": f"response.{name}", "sequence_number": next(self._event_numbers)}
        return f"event: response.{name}\n{_server_sent_event(values)}"

    def _item_event(self, name: str, /, **values: Any) -> str:
        """An event about the last item. An item has one part at most."""
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, "content_index": 0}
        return self._event(name, **place, **values)

    def _add_item(self, id_prefix: str, **item: Any) -> str:
        events = self._close_item() if self._output else ""
        self._output.append({"id": f"{id_prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        return events + self._item_event("output_item.added", item=self._output[-1])

    def _close_item(self, status: str = "completed") -> str:
        item, events = self._output[-1], ""
        item["status"] = status
        for part in item.get("content", ()):
            events += self._item_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            events += self._item_event("content_part.done", part=part)
        return events + self._item_event("output_item.done", item=item)

    def _begin_text(self, kind: str) -> str:
        """Adds an empty item of the type `reasoning` or `message`."""
        if kind == "reasoning":
            events = self._add_item("rs", type=kind, summary=[], content=[])
            part: dict[str, Any] = {"type": "reasoning_text", "text": ""}
        else:
            events = self._add_item("msg", type=kind, role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": self._logprobs}
        self._output[-1]["content"].append(part)
        return events + self._item_event("content_part.added", part=part)

    def _add_call(self, call: ClientCall) -> str:
        events = self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = call.arguments
        events += self._item_event("function_call_arguments.delta", delta=call.arguments)
        done = self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        return events + done

    def opening(self) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def piece(self, index: int, parts: Parts) -> str:
        events = ""
        for kind, text in {"reasoning": parts.reasoning, "message": parts.text}.items():
            if not text:
                continue
            if not self._output or self._output[-1]["type"] != kind:
                events += self._begin_text(kind)
            (part,) = self._output[-1]["content"]
            part["text"] += text
            logprobs = parts.logprobs if kind == "message" else ()
            events += self._item_event(f"{part['type']}.delta", delta=text, logprobs=logprobs)
        self._logprobs += parts.logprobs
        return events + "".join(map(self._add_call, parts.tool_calls))

    def _finish(self, answer: Answer) -> tuple[str, dict[str, Any]]:
        """The events that close the output, and the final response."""
        status = "completed" if answer.finish_reason == FinishReason.STOP else "incomplete"
        events = "" if self._output else self._begin_text("message")
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.tokens,
        }
        return events + self._close_item(status), self._response(status, usage=usage, sys3=answer.sys3)

    def whole(self, answers: list[Answer]) -> dict[str, Any]:
        self.piece(0, answers[0].parts)
        return self._finish(answers[0])[1]

    def ending(self, answers: list[Answer]) -> str:
        events, response = self._finish(answers[0])
        # As in vLLM, a reply that was cut off ends with this event too, because the official client waits for it.
        return events + self._event("completed", response=response)

    def failure(self, error: ApiError) -> str:
        failed = self._response("failed", error={"code": "server_error", "message": str(error)})
        return self._event("failed", response=failed) + super().failure(error)
