"""Translates requests and replies to and from the OpenAI API, with vLLM's additions.

A server applies a schema, and parses tool calls, only from the start of a call. So a reply with tools or a
schema is never cut inside its answer: it pauses where its thinking ends, and the answer is one call.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sys3.config.engine import EngineSettings
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING, ReplyParts, split_thinking
from sys3.errors import UserError
from sys3.types import Author, FinishReason, Request, Segment, mode_token, tool_call_text

_MODE_TOKEN_START = mode_token("").removesuffix(">")
VLLM_FIELDS = (
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
    "top_k",
    "return_token_ids",
)
_FINISH_REASONS: dict[Any, FinishReason] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", None], FinishReason.STOP),
    **dict.fromkeys(["tool_calls", "tool_use"], FinishReason.STOP),
    **dict.fromkeys(["length", "max_tokens", "model_length"], FinishReason.LENGTH),
}


class UnusableReply(Exception):
    """The server answered, but with something that can be neither graded nor priced."""


class Call(NamedTuple):
    route: str
    body: dict[str, Any]
    must_stream: bool
    """vLLM's parsers see that the prompt has ended the thinking only when they stream."""


def has_native_head(request: Request) -> bool:
    """Whether the reply opens with forced text that opens or closes the model's own thinking."""
    head = "".join(first.text for first in request.so_far.segments[:1] if first.author == Author.FORCED)
    return bool(head) and not head.startswith(_MODE_TOKEN_START)


def parts_so_far(request: Request) -> ReplyParts:
    return split_thinking(request.so_far.completion, opened_in_prompt=has_native_head(request))


def _has_schema(request: Request) -> bool:
    response_type = (request.response_format or {}).get("type", "text")
    return response_type != "text" or bool(request.sampling.get("structured_outputs"))


def with_answer_kept_whole(request: Request) -> Request:
    """Adds a pause at the end of the thinking, where the server has to constrain or parse the answer."""
    if not (request.tools or _has_schema(request)):
        return request
    may_think = not request.so_far.text and request.template_kwargs.get("enable_thinking", True)
    if parts_so_far(request).still_thinking or (may_think and request.may_continue):
        return replace(request, stop=(*request.stop, END_OF_THINKING))
    return request


def why_not_applicable(request: Request) -> str | None:
    """Why a server would ignore this request's schema or tool_choice, or None if it would apply them."""
    forces_call = request.tools and request.sampling.get("tool_choice") not in (None, "auto", "none")
    if (forces_call or _has_schema(request)) and parts_so_far(request).answer.strip():
        return (
            f"cannot apply {'tool_choice' if forces_call else 'a schema'} to an answer that has begun. "
            "A mode with a budget needs a server with a reasoning parser, an answer_cue that only ends the "
            "thinking, and room for the whole answer"
        )
    return None


def _chat_fields(request: Request, plain: bool) -> dict[str, Any]:
    kwargs = dict(request.template_kwargs)
    if plain and kwargs.get("enable_thinking") is False:
        del kwargs["enable_thinking"]  # A server with only OpenAI's fields has no thinking to turn off.
    fields: dict[str, Any] = {"messages": request.messages, "tools": list(request.tools) or None}
    fields["chat_template_kwargs"] = kwargs or None
    if not (so_far := request.so_far.text):
        return fields
    starts_with_thinking = so_far.lstrip().startswith(START_OF_THINKING) or has_native_head(request)
    if starts_with_thinking and END_OF_THINKING in so_far:
        # Qwen3's template writes a think block in this form, and the server refuses a turn that it rewrote.
        thinking, answer, _ = parts_so_far(request)
        so_far = f"{START_OF_THINKING}\n{thinking.strip()}\n{END_OF_THINKING}\n\n{answer.lstrip()}"
    messages = [*request.messages, {"role": "assistant", "content": so_far}]
    return fields | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def request_call(request: Request, model: str, settings: EngineSettings) -> Call:
    """Builds the call. A field that is None is left out of its body.

    A reply with known token ids continues on the completions route, unless a tool call may come next. Only the
    chat route parses tool calls.
    """
    may_call_next = bool(request.tools) and request.so_far.text.rstrip().endswith(END_OF_THINKING)
    prompt = None if may_call_next else request.known_prompt_ids or request.raw_prompt
    plain = settings.plain_api
    body = {
        "model": model,
        **({"prompt": prompt} if prompt else _chat_fields(request, plain)),
        "max_tokens": request.max_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k,
        "response_format": request.response_format,
        **request.sampling,
        "seed": request.seed,
    }
    if own_cap := request.sampling.get("max_tokens"):
        body["max_tokens"] = max(1, min(request.max_tokens, own_cap - request.so_far.tokens))
    if prompt:
        body |= {"tool_choice": None, "parallel_tool_calls": None}
        if body.get("logprobs"):
            body["logprobs"] = body.pop("top_logprobs", 0)
    else:
        body[settings.max_tokens_field] = body.pop("max_tokens")
    if parts_so_far(request).still_thinking:
        body |= {"response_format": None, "structured_outputs": None}
    if body["top_k"] == 0:
        # Left out, the model's own would apply. vLLM and SGLang both take -1 for off, and SGLang rejects 0.
        body["top_k"] = None if plain else -1
    if least := body.get("min_tokens"):
        body["min_tokens"] = min(max(0, least - request.so_far.tokens), request.max_tokens)
    if request.stop:
        own = body.get("stop") or []
        stops = [*([own] if isinstance(own, str) else own), *request.stop]
        body |= {"stop": stops, "include_stop_str_in_output": True}
    if plain:
        if needed := {key: body[key] for key in VLLM_FIELDS if body.get(key)}:
            raise UserError(f"plain_api is set, but this request cannot do without {needed}.")
    elif request.known_prompt_ids or request.may_continue or request.max_tokens_after:
        body["return_token_ids"] = True
    for key, value in settings.extra_body.items():
        both_mappings = isinstance(value, dict) and isinstance(body.get(key), dict)
        body[key] = {**value, **body[key]} if both_mappings else value
    body = {key: value for key, value in body.items() if value is not None}
    return Call("completions" if prompt else "chat/completions", body, must_stream=may_call_next)


def _generated_tokens(usage: Mapping[str, Any]) -> int | None:
    """Most servers count hidden reasoning in completion_tokens; the others show it in the total."""
    tokens = usage.get("completion_tokens")
    if not isinstance(tokens, int) or tokens <= 0:
        return None
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    if reasoning > tokens:
        tokens += reasoning
    if usage.get("total_tokens") and usage.get("prompt_tokens"):
        tokens = max(tokens, usage["total_tokens"] - usage["prompt_tokens"])
    return tokens


def _token_logprobs(logprobs: Mapping[str, Any], request: Request) -> list[dict[str, Any]]:
    """Log-probabilities in the chat route's form, since one reply may come from both routes."""
    if "tokens" not in logprobs:
        return logprobs.get("content") or []
    # The completions route adds the sampled token to the top ones, and the chat route does not.
    count = request.sampling.get("top_logprobs", 0)
    if not request.messages or count < 0 or "logprob_token_ids" in request.sampling:
        count = None

    def entry(token: str, logprob: float | None) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}

    columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in (top or {}).items()][:count]}
        for token, logprob, top in zip(*columns, strict=True)
    ]


def _storable(text: str) -> str:
    """A reply cut inside an emoji holds half of a character, which no file can store."""
    return text.encode(errors="replace").decode()


@dataclass(slots=True)
class _ParsedCall:
    name: str = ""
    arguments: str = ""

    def text(self) -> str:
        """Arguments that are not JSON stay a string, and so are graded as wrong."""
        with suppress(ValueError):
            return _storable(tool_call_text(self.name, json.loads(self.arguments or "{}")))
        return _storable(tool_call_text(self.name, self.arguments))


@dataclass(slots=True)
class Received:
    """A reply as it arrives, whole or in chunks. What the server's parsers took apart is put together again."""

    request: Request
    text: str = ""
    has_content: bool = False
    in_reasoning: bool = False
    """The text ends in reasoning that the server parsed, so the closing tag is still to be written."""
    calls: dict[int, _ParsedCall] = field(default_factory=dict)
    tokens: int | None = None
    prompt_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    prompt_logprobs: Any = None

    def _add_reasoning(self, reasoning: str) -> None:
        # A parser sees only the new text, and calls all of it reasoning until a closing tag comes.
        if not self.text and not self.request.so_far.text and not reasoning.startswith(_MODE_TOKEN_START):
            self.text = START_OF_THINKING
        self.text += _storable(reasoning)
        self.in_reasoning = True

    def _end_reasoning(self) -> None:
        if self.in_reasoning and END_OF_THINKING not in self.request.so_far.text:
            self.text += END_OF_THINKING
        self.in_reasoning = False

    def _add_message(self, message: Mapping[str, Any], mode: str | None) -> None:
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            self._add_reasoning(reasoning)
        content, calls = message.get("content"), message.get("tool_calls") or ()
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        if content or calls:
            self._end_reasoning()
        self.has_content |= content is not None or bool(calls)
        # The gateway counts the mode token but strips it from the text.
        if mode and self.has_content and not self.text.startswith(_MODE_TOKEN_START):
            self.text = mode_token(mode) + self.text
        self.text += _storable(content or "")
        for place, call in enumerate(calls, len(self.calls)):
            parsed = self.calls.setdefault(call.get("index", place), _ParsedCall())
            function = call.get("function") or {}
            arguments = function.get("arguments") or ""
            parsed.name = function.get("name") or parsed.name
            parsed.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def add(self, reply: Mapping[str, Any]) -> None:
        choice = reply["choices"][0] if reply["choices"] else {}
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        length_before = len(self.text)
        self._add_message(message, (reply.get("sys3") or {}).get("mode"))
        stopped_at = choice.get("stop_reason") or choice.get("matched_stop")
        if stopped_at == END_OF_THINKING and not self.text.endswith(END_OF_THINKING):
            self._add_reasoning("")
            self._end_reasoning()
        usage = reply.get("usage") or {}
        if usage or len(self.text) > length_before:
            self.tokens, self.prompt_tokens = _generated_tokens(usage), int(usage.get("prompt_tokens") or 0)
        self.ids += choice.get("token_ids") or ()
        self.prompt_ids = self.prompt_ids or reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        self.logprobs += _token_logprobs(choice.get("logprobs") or {}, self.request)
        self.prompt_logprobs = reply.get("prompt_logprobs") or choice.get("prompt_logprobs")
        self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def add_events(self, lines: list[bytes]) -> str | None:
        """Adds the lines of a stream. Returns the server's message if one of them is an error."""
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                continue
            if error := (event := json.loads(data)).get("error"):
                return str(error.get("message") if isinstance(error, dict) else error)
            self.add(event)
        return None

    def segment(self, was_heard: bool, strict: bool) -> Segment:
        """The finished reply. Unless `strict`, one with no token count is charged the whole cap."""
        if strict and self.tokens is None:
            raise UnusableReply("sent no usage.completion_tokens, so the cost is unknown")
        if strict and not (self.has_content or self.text or self.finish_reason == "length"):
            raise UnusableReply("sent a reply with no content")
        request, finish = self.request, _FINISH_REASONS.get(self.finish_reason)
        if finish is None:
            raise UnusableReply(f"ended the reply with '{self.finish_reason}'")
        text = self.text + "\n".join(call.text() for call in self.calls.values())
        if self.in_reasoning and finish == FinishReason.STOP and not was_heard:
            # The model answered with no think block, and the parser took all of it for reasoning.
            text = text.removeprefix(START_OF_THINKING)
        if finish == FinishReason.STOP and text.endswith(tuple(request.stop)):
            finish = FinishReason.PAUSE
        tokens = self.tokens or request.max_tokens
        # A server that lets a reply pass its cap must not make that mode look more accurate.
        finish = FinishReason.LENGTH if tokens > request.max_tokens else finish
        return Segment(
            text,
            tokens,
            finish,
            ids=self.ids or None,
            prompt_ids=self.prompt_ids,
            prompt_tokens=self.prompt_tokens,
            details={"logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs},
        )
