"""What the engines that hold a tokenizer share: from requests to token ids, and from token ids to segments."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from sys3.config.engine import EngineSettings
from sys3.core.modes import Sampling
from sys3.core.prompts import prompt_ids
from sys3.core.reply_formats import ThinkingTemplate
from sys3.core.thinking import END_OF_THINKING
from sys3.errors import UserError
from sys3.types import Author, Failure, FinishReason, Request, Segment

_ONE_ENCODING_AT_A_TIME = threading.Lock()


class Job(NamedTuple):
    """A request as token ids."""

    prompt: list[int]
    n: int
    max_tokens: int
    max_tokens_after: Mapping[int, int]
    sampling: Mapping[str, Any]
    seed: int | None
    stop_ids: frozenset[int] = frozenset()
    """The sample is cut after the first of these, even if the engine generated further."""
    response_format: Mapping[str, Any] | None = None
    """The schema that constrains the sample from its first token."""

    def limit_for(self, ids: Sequence[int]) -> int:
        return self.max_tokens_after.get(ids[0], self.max_tokens)


class Sample(NamedTuple):
    ids: list[int]
    """Up to and including the end token, if it reached one."""
    logprobs: list[float | None] | None = None


def checked_prompt_ids(tokenizer: Any, requests: Sequence[Request], limit: int) -> list[list[int]]:
    prompts = prompt_ids(tokenizer, requests)
    for request, ids in zip(requests, prompts, strict=True):
        if len(ids) > limit and not request.so_far.after_prompt:
            start = request.messages[-1]["content"][:60]
            raise UserError(
                f"the prompt that starts {start!r} has {len(ids)} tokens, past max_prompt_tokens = {limit}. "
                "Raise that key or remove the problem."
            )
    return prompts


@lru_cache(maxsize=8)
def _stop_ids(tokenizer: Any, texts: tuple[str, ...]) -> frozenset[int]:
    """The tokens that can end a stop text: its own added token, or else any that holds its last character."""
    if not texts:
        return frozenset()
    added = tokenizer.get_added_vocab()
    last = {text[-1] for text in texts if text not in added}
    every = [[token] for token in range(len(tokenizer) if last else 0)]
    pieces = tokenizer.backend_tokenizer.decode_batch(every, skip_special_tokens=True)
    holding = (token for token, piece in enumerate(pieces) if not last.isdisjoint(piece))
    return frozenset([*holding, *(added[text] for text in texts if text in added)])


_CHANGES_NOTHING: dict[str, Any] = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "stop": [],
    "response_format": {"type": "text"},
}


_SAMPLING = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
_HONOURED = {
    "transformers": _SAMPLING,
    "vllm": _SAMPLING | {"presence_penalty", "frequency_penalty", "response_format"},
}


def _parameters(sampling: Mapping[str, Any], response_format: Mapping[str, Any] | None) -> dict[str, Any]:
    """The parameters that change a reply, without max_tokens, which the rollout applies."""
    asked = {**sampling, "response_format": response_format, "max_tokens": None}
    return {key: value for key, value in asked.items() if value not in (None, _CHANGES_NOTHING.get(key))}


def refused_parameters(
    engine: str, sampling: Mapping[str, Any], response_format: Mapping[str, Any] | None
) -> list[str]:
    """The parameters of a request that this engine does not support."""
    return sorted(_parameters(sampling, response_format).keys() - _HONOURED[engine])


class TokenEngine(ABC):
    name = "transformers"
    """The engine's name in messages, and in the table of supported parameters."""

    def __init__(self, tokenizer: Any, settings: EngineSettings, end_ids: Sequence[int]) -> None:
        self.tokenizer, self.settings, self.end_ids = tokenizer, settings, end_ids

    @abstractmethod
    def sample(self, jobs: Sequence[Job]) -> list[list[Sample]]:
        """Each job's samples, each within its limit."""

    def close(self) -> None:  # noqa: B027
        """By default the engine only borrows its model, and has nothing to free."""

    def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment:
        return self.encode(text)

    def encode(self, text: str) -> Segment:
        with _ONE_ENCODING_AT_A_TIME:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        return Segment(text, len(ids), author=Author.FORCED, ids=ids)

    def _job(self, request: Request, prompt: list[int]) -> Job:
        if refused := refused_parameters(self.name, request.sampling, request.response_format):
            raise UserError(
                f"the request that starts {request.messages[-1]['content'][:60]!r} sets {refused[0]}, which the "
                f"{self.name} engine cannot honour. Use another engine, or leave such requests out."
            )
        sampling, stop = _parameters(request.sampling, request.response_format), tuple(request.stop)
        response_format = sampling.pop("response_format", None)
        if response_format and self._is_thinking(request, prompt):
            # As behind a reasoning parser, the schema waits for the answer, which is the rollout's next request.
            response_format, stop = None, (*stop, END_OF_THINKING)
        return Job(
            prompt,
            request.n,
            request.max_tokens,
            {self.tokenizer.convert_tokens_to_ids(token): n for token, n in request.max_tokens_after.items()},
            self.settings.model_dump(include=set(Sampling.model_fields)) | sampling,
            request.seed,
            _stop_ids(self.tokenizer, stop),
            response_format,
        )

    @cached_property
    def _model_thinks(self) -> bool:
        return ThinkingTemplate.read(self.tokenizer) is not None

    def _is_thinking(self, request: Request, prompt: list[int]) -> bool:
        """With thinking off, the template ends the prompt with an empty think block."""
        return (
            self._model_thinks
            and END_OF_THINKING not in self.tokenizer.decode(prompt[-4:]) + request.so_far.text
        )

    def _jobs(self, requests: Sequence[Request]) -> list[Job]:
        known = [request.known_prompt_ids for request in requests]
        new = [request for request, ids in zip(requests, known, strict=True) if ids is None]
        rendered = iter(checked_prompt_ids(self.tokenizer, new, self.settings.max_prompt_tokens))
        return [self._job(r, ids or next(rendered)) for r, ids in zip(requests, known, strict=True)]

    def _result(self, request: Request, job: Job, samples: Sequence[Sample]) -> list[Segment] | Failure:
        segments = [self._segment(request, job, sample) for sample in samples]
        return segments or Failure("the engine aborted the request")

    def generate(self, requests: Sequence[Request]) -> list[list[Segment] | Failure]:
        jobs = self._jobs(requests)
        return list(map(self._result, requests, jobs, self.sample(jobs)))

    def _segment(self, request: Request, job: Job, sample: Sample) -> Segment:
        paused = next((at + 1 for at, token in enumerate(sample.ids) if token in job.stop_ids), None)
        sample = Sample(sample.ids[:paused], sample.logprobs and sample.logprobs[:paused])
        ended = sample.ids[-1] in self.end_ids
        # A character's bytes may span two segments, so the text is what the new ids add to the earlier ones.
        earlier = request.so_far.ids
        before, after = (
            # Special tokens stay, or one in front of the mode token would go unnoticed.
            self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (earlier, earlier + sample.ids[: len(sample.ids) - ended])
        )
        text = (after if ended else after.rstrip("\ufffd"))[len(before.rstrip("\ufffd")) :]
        finish = FinishReason.STOP if ended else FinishReason.PAUSE if paused else FinishReason.LENGTH
        return Segment(
            text,
            len(sample.ids),
            finish,
            Author.MODEL,
            sample.ids,
            job.prompt,
            sample.logprobs,
            len(job.prompt),
        )
