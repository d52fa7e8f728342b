"""One request on one route: the choices that it asks for, and how their answers go back."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic_core import to_json

from sys3.serving.protocol import Answer, ApiError, Chat, Parts
from sys3.serving.wire.request import Body, Front, parse_json


def as_json(values: Mapping[str, Any]) -> bytes:
    return to_json(values, inf_nan_mode="null")


def event(values: Mapping[str, Any]) -> str:
    # Some clients split a stream at Unicode's line separators too, so it is sent as ASCII.
    return f"data: {to_json(values, inf_nan_mode='null', ensure_ascii=True).decode()}\n\n"


class Envelope(ABC):
    id_prefix: ClassVar[str]
    own_names: ClassVar[Mapping[str, str]] = {}
    """This route's names for the chat route's parameters."""

    def __init__(self, values: dict[str, Any], front: Front) -> None:
        self.id, self.created, self.front = f"{self.id_prefix}{uuid.uuid4().hex}", int(time.time()), front
        self.body, self.chats = self.parse(values)
        self.stream = self.body.stream

    @classmethod
    def read(cls, raw: bytes, front: Front) -> Self:
        try:
            return cls(parse_json(raw), front)
        except ApiError as error:
            raise cls.named(error) from None

    @classmethod
    def named(cls, error: ApiError) -> ApiError:
        """The error, with its parameter as the client knows it."""
        first, dot, rest = (error.param or "").partition(".")
        if first not in cls.own_names:
            return error
        param = cls.own_names[first] + dot + rest
        return ApiError(error.status, error.code, str(error).replace(f"'{error.param}'", f"'{param}'"), param)

    @abstractmethod
    def parse(self, values: dict[str, Any]) -> tuple[Body, list[Chat]]: ...

    @abstractmethod
    def whole(self, answers: list[Answer]) -> dict[str, Any]: ...

    def opening(self) -> str:
        """A stream's first events."""
        return ""

    @abstractmethod
    def piece(self, index: int, parts: Parts) -> str: ...

    @abstractmethod
    def ending(self, answers: list[Answer]) -> str: ...

    def failure(self, error: ApiError) -> str:
        return event(self.named(error).body)


class Choices(Envelope):
    """The shape that the chat and completions routes share."""

    objects: ClassVar[tuple[str, str]]
    """What a whole reply and a chunk are called."""

    @abstractmethod
    def choice(self, index: int, parts: Parts) -> dict[str, Any]:
        """A whole choice's content, or a chunk's."""

    def finish_reason(self, answer: Answer) -> str:
        return answer.finish_reason

    def _reply(self, **values: Any) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": self.objects[self.stream],
            "created": self.created,
            "model": self.front.model_name,
            "system_fingerprint": self.front.rules.setup.model_version,
            **values,
        }

    def _finished(self, index: int, answer: Answer, parts: Parts) -> dict[str, Any]:
        own = {"sys3": answer.sys3} if self.chats[1:] else {}
        finish = {"finish_reason": self.finish_reason(answer)}
        return {"index": index, **self.choice(index, parts), **finish, **answer.details, **own}

    def _totals(self, answers: list[Answer]) -> dict[str, Any]:
        prompt = sum(a.prompt_tokens for chat, a in zip(self.chats, answers, strict=True) if not chat.repeat)
        tokens = sum(answer.tokens for answer in answers)
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
        }
        if self.chats[0].reasoning_field:
            usage["completion_tokens_details"] = {
                "reasoning_tokens": sum(a.reasoning_tokens for a in answers)
            }
        return {
            "usage": usage,
            "sys3": answers[0].sys3 | {"tokens": tokens, "calls": sum(a.calls for a in answers)},
        }

    def whole(self, answers: list[Answer]) -> dict[str, Any]:
        choices = [self._finished(index, answer, answer.parts) for index, answer in enumerate(answers)]
        of_the_prompt = {key: value for key, value in answers[0].details.items() if key.startswith("prompt_")}
        return self._reply(choices=choices, **of_the_prompt, **self._totals(answers))

    def chunk(self, index: int, **content: Any) -> str:
        return event(self._reply(choices=[{"index": index, **content, "finish_reason": None}]))

    def piece(self, index: int, parts: Parts) -> str:
        return self.chunk(index, **self.choice(index, parts))

    def ending(self, answers: list[Answer]) -> str:
        totals = self._totals(answers)
        chunks = [
            self._reply(choices=[self._finished(index, answer, Parts())], sys3=totals["sys3"])
            for index, answer in enumerate(answers)
        ]
        if self.body.stream_options.include_usage:
            chunks.append(self._reply(choices=[], **totals))
        return "".join(map(event, chunks)) + "data: [DONE]\n\n"
