"""POST /v1/completions: the model goes on from the client's own text, with no template and so no price."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, field_validator

from sys3.serving.protocol import Chat, Parts, refusal, short
from sys3.serving.steps import Ask
from sys3.serving.wire.envelope import Choices
from sys3.serving.wire.request import MAX_CHOICES, Body, validated

DEFAULT_MAX_TOKENS = 16
"""OpenAI's, and vLLM's."""


def _is_prompt(value: Any) -> bool:
    is_ids = isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)
    return bool(value) and (is_ids or isinstance(value, str))


class _Body(Body):
    prompt: Annotated[list[Any], Field(min_length=1)]

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        prompts = [value] if _is_prompt(value) or not isinstance(value, list) else value
        if not all(map(_is_prompt, prompts)):
            raise ValueError("must be some text or token ids, or a list of either")
        return prompts


class Completion(Choices):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")
    own_names = {"messages": "prompt", "top_logprobs": "logprobs"}  # noqa: RUF012

    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]:
        if (rivals := values.get("logprobs")) is not None:
            if type(rivals) is not int:
                raise refusal("logprobs", f"must be a count on this route; got {short(rivals)}.")
            values = values | {"logprobs": True, "top_logprobs": rivals}
        body = validated(_Body, values)
        sampling = body.passed_on(self.front)
        for key in body.sys3.model_fields_set:
            raise refusal(f"sys3.{key}", "needs the chat template; use /v1/chat/completions.")
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise refusal("prompt", f"and 'n' ask for more than {MAX_CHOICES} choices in all.")
        ask = Ask(max_tokens=body.limit[1] or DEFAULT_MAX_TOKENS)
        self._offsets = Counter[int]()
        chats = [Chat([], sampling, ask, body.user, raw_prompt=prompt) for prompt in body.prompt]
        return body, [choice for chat in chats for choice in body.choices(chat)]

    def choice(self, index: int, parts: Parts) -> dict[str, Any]:
        if not parts.logprobs:
            return {"text": parts.text, "logprobs": None}
        offsets = []
        for entry in parts.logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        logprobs = {
            "text_offset": offsets,
            "tokens": [entry["token"] for entry in parts.logprobs],
            "token_logprobs": [entry["logprob"] for entry in parts.logprobs],
            "top_logprobs": [
                {rival["token"]: rival["logprob"] for rival in entry["top_logprobs"]} or None
                for entry in parts.logprobs
            ],
        }
        return {"text": parts.text, "logprobs": logprobs}
