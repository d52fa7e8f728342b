"""An engine behind any OpenAI-compatible URL.

Each sample is a call of its own: a server reports usage per call, and many ignore `n`.
"""

import asyncio
import itertools
import random
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from sys3.config.engine import EngineSettings, check_url, environment
from sys3.core.progress import count_generations, warn
from sys3.engines.chat_api import VLLM_FIELDS
from sys3.engines.client import NO_QUOTA, CallFailed, Client, T
from sys3.errors import UserError
from sys3.types import Cause, Failure, Request, Segment

SOLVER_KEY = "OPENAI_API_KEY"
FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 180.0
"""Waits triple, so the default eight last over five minutes: enough for a server to load its model again."""
WAIT_WORTH_A_NOTE = 10.0
LONGEST_RETRY_AFTER_SECONDS = 900.0
FAILURES_THAT_END_A_BATCH = 8
"""After this many failed calls in a row, the server counts as down, and the rest of the batch is not tried."""

_TRIES_OF_A_NEW_ADDRESS = 3
_ADVICE_ON_FIELD = {
    **dict.fromkeys(VLLM_FIELDS, "If the server takes only OpenAI's own fields, set plain_api: true."),
    "--enable-auto-tool-choice": "Requests with tools need a server that parses tool calls.",
    "max_completion_tokens": "Set max_tokens_field to the name that the server takes.",
    **{key: f"To leave it out, set extra_body: {{{key}: null}}." for key in ("temperature", "top_p", "seed")},
}
_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


def _client(settings: EngineSettings, key_variable: str, strict: bool) -> Client:
    model, key = settings.model_name_or_path or environment("SYS3_SOLVER_MODEL"), environment(key_variable)
    if model is None:
        raise UserError("'model_name_or_path' or SYS3_SOLVER_MODEL must name the model on the server.")
    if key and not (key.isascii() and key.isprintable()):
        raise UserError(f"{key_variable} holds a character that no key has, such as a curly quote.")
    url = settings.base_url or environment("OPENAI_BASE_URL") or (key and "https://api.openai.com/v1")
    if not url:
        raise UserError("the openai engine needs 'base_url', OPENAI_BASE_URL, or OPENAI_API_KEY for OpenAI.")
    try:
        url = check_url(url)
    except ValueError as error:
        raise UserError(f"OPENAI_BASE_URL {error}.") from None
    client = Client(url, key, settings.model_copy(update={"model_name_or_path": model}), strict)
    for header, variable in _ACCOUNT_HEADERS.items():
        if key_variable == SOLVER_KEY and (value := environment(variable)):
            client.headers[header] = value
    return client


def _is_transient(failure: Failure) -> bool:
    is_busy = failure.status in (408, 409, 429) or failure.status >= 500
    return is_busy or failure.cause in (Cause.UNREACHABLE, Cause.TIMEOUT, Cause.BROKEN)


@dataclass
class _Batch:
    """The requests that one caller has made since it last had none under way."""

    running: dict[Future[list[Segment] | Failure], Request] = field(default_factory=dict)
    has_replies: bool = False

    def cancel(self) -> None:
        while self.running:
            self.running.popitem()[0].cancel()


class HttpEngine:
    """Safe to call from several threads, which then share `max_concurrency`.

    A fatal error, such as a wrong key or a spent quota, fails every later request. It is raised only from a
    batch that has no reply, so that a caller can first store the replies that it has paid for.
    """

    def __init__(self, settings: EngineSettings, key_variable: str = SOLVER_KEY, strict: bool = True) -> None:
        self._settings, self._client = settings, _client(settings, key_variable, strict)
        self._key_variable = key_variable
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._queue_of_new_replies = asyncio.Lock()
        self._calls: set[asyncio.Task[Segment | Failure]] = set()
        self._batch_of_thread = defaultdict[int, _Batch](_Batch)
        self._cues: dict[str, Segment] = {}
        self.reached_server = self._noted_wait = False
        self._failures_in_a_row: list[Failure] = []
        self._fatal: UserError | None = None
        # Calls run on an event loop in another thread, so that a deadline or Ctrl-C can cancel them.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def generate(self, requests: Sequence[Request]) -> list[list[Segment] | Failure]:
        return [result for _, result in self._work_on(_Batch(), requests, ALL_COMPLETED)]

    def advance(self, new: Sequence[Request]) -> list[tuple[Request, list[Segment] | Failure]]:
        return self._work_on(self._batch_of_thread[threading.get_ident()], new, FIRST_COMPLETED)

    def _work_on(
        self, batch: _Batch, new: Sequence[Request], return_when: str
    ) -> list[tuple[Request, list[Segment] | Failure]]:
        """Adds `new` to the batch and waits. Returns the requests that have ended, in the order they were added."""
        if not batch.running:
            batch.has_replies = any(request.so_far.after_prompt for request in new)
            self._loop.call_soon_threadsafe(self._failures_in_a_row.clear)
        try:
            for request in new:
                batch.running[asyncio.run_coroutine_threadsafe(self._samples(request), self._loop)] = request
            wait(batch.running, return_when=return_when)
            if self._fatal or self._is_down:
                wait(batch.running)
            ended = [(batch.running.pop(each), each.result()) for each in [*batch.running] if each.done()]
        except BaseException:
            batch.cancel()
            raise
        batch.has_replies |= any(not isinstance(result, Failure) for _, result in ended)
        if self._fatal and not (batch.has_replies or batch.running):
            raise self._fatal
        return ended

    @property
    def _is_down(self) -> bool:
        return len(self._failures_in_a_row) >= FAILURES_THAT_END_A_BATCH

    def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment:
        if text not in self._cues:
            try:
                self._cues[text] = self._run(self._with_retries(self._client.cue, text, template_kwargs))
            except CallFailed as error:
                raise UserError(f"{self._described(error.failure)}.") from None
        return self._cues[text]

    def encode(self, text: str) -> Segment | Failure:
        return self._run(self._client.encode(text))

    def model_marks(self) -> dict[str, str]:
        return self._run(self._client.model_marks())

    def close(self) -> None:
        if self._loop.is_closed():
            return
        for batch in self._batch_of_thread.values():
            batch.cancel()
        self._run(self._client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _samples(self, request: Request) -> list[Segment] | Failure:
        calls = [asyncio.create_task(self._sample(request, number)) for number in range(request.n)]
        self._calls.update(calls)
        samples = await asyncio.gather(*calls, return_exceptions=True)
        self._calls.difference_update(calls)
        for error in samples:
            if isinstance(error, Exception):
                raise error
        # A call that was cancelled has no result of its own.
        failure = next((each for each in samples if isinstance(each, Failure)), Failure(str(self._fatal)))
        return [each for each in samples if isinstance(each, Segment)] or failure

    @asynccontextmanager
    async def _slot(self, request: Request) -> AsyncIterator[None]:
        """A continued reply skips the queue of new replies, so that its prefix is still in the server's cache."""
        async with nullcontext() if request.so_far.after_prompt else self._queue_of_new_replies:
            await self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release()

    async def _sample(self, request: Request, number: int) -> Segment | Failure:
        """A fatal error also cancels all other calls."""
        request = replace(request, seed=None if request.seed is None else request.seed + number)
        # A call keeps its slot while it waits, so a rate limit slows the whole batch.
        async with self._slot(request):
            if self._fatal:
                return Failure(str(self._fatal))
            if self._is_down:
                return self._failures_in_a_row[-1]
            try:
                segment = await self._with_retries(self._client.sample, request)
            except UserError as error:
                self._fatal = self._fatal or error
                for call in self._calls - {asyncio.current_task()}:
                    call.cancel()
                return Failure(str(self._fatal))
            except CallFailed as error:
                failure = Failure(self._described(error.failure))
                # A refusal of one request says nothing about the server.
                if _is_transient(error.failure) or error.failure.cause == Cause.UNUSABLE:
                    self._failures_in_a_row.append(failure)
                return failure
            self._failures_in_a_row.clear()
            count_generations(1)
            return segment

    async def _with_retries(self, call: Callable[..., Awaitable[Segment]], *arguments: Any) -> Segment:
        backoff = FIRST_WAIT_SECONDS
        for tries in itertools.count(1):
            try:
                segment = await call(*arguments)
                break
            except CallFailed as error:
                failure = error.failure
                self._raise_if_fatal(failure, tries)
                if tries > self._settings.max_retries or not _is_transient(failure):
                    raise
            seconds = max(backoff * random.uniform(0.75, 1), failure.retry_after)
            if seconds >= WAIT_WORTH_A_NOTE and not self._noted_wait:
                self._noted_wait = True
                warn(f"{self._described(failure)}. Waiting for it, up to max_retries times.")
            await asyncio.sleep(seconds)
            backoff = min(3 * backoff, LONGEST_WAIT_SECONDS)
        self.reached_server, self._noted_wait = True, False
        return segment

    def _described(self, failure: Failure) -> str:
        status = f"answered {failure.status}: " if failure.status else ""
        key = " (request_timeout)" if failure.cause == Cause.TIMEOUT else ""
        return f"{self._client.url} {status}{failure.reason.rstrip('.')}{key}"

    def _raise_if_fatal(self, failure: Failure, tries: int) -> None:
        reason, status, url = self._described(failure), failure.status, self._client.url
        self.reached_server |= failure.cause != Cause.UNREACHABLE
        if not self.reached_server and tries >= _TRIES_OF_A_NEW_ADDRESS:
            raise UserError(f"cannot connect: {reason}.")
        if status in (401, 403):
            # The server's own message may quote part of the key.
            fix = "Check" if "Authorization" in self._client.headers else "Set"
            raise UserError(f"{url} refused the API key ({status}). {fix} {self._key_variable}.")
        if status in (404, 405):
            raise UserError(
                f"{reason}. Check the model name '{self._client.model}', and that the URL ends in /v1."
            )
        if status == 402 or failure.code == NO_QUOTA:
            raise UserError(f"{reason}. Finished work is kept.")
        if failure.retry_after > LONGEST_RETRY_AFTER_SECONDS:
            raise UserError(f"{reason}; it asks for a wait of {failure.retry_after:,.0f} s.")
        for name, advice in _ADVICE_ON_FIELD.items() if status in (400, 422) else ():
            if name in failure.reason and "context length" not in failure.reason:
                raise UserError(f"{reason}. {advice}")
