"""The HTTP client: one try of one request against an OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from sys3.config.engine import EngineSettings
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING, split_thinking
from sys3.engines.base import Listener, LiveEngine
from sys3.engines.chat_api import (
    Received,
    UnusableReply,
    has_native_head,
    parts_so_far,
    request_call,
    why_not_applicable,
    with_answer_kept_whole,
)
from sys3.errors import UserError
from sys3.types import Author, Cause, Failure, FinishReason, Message, Request, Segment, Trajectory

_REFUSED = (400, 404, 405, 422)
NO_QUOTA = "insufficient_quota"
_CLOCK_SLACK_SECONDS = 60
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
T = TypeVar("T")
PROBE_CHAT = [Message(role="user", content="Count to ten.")]


class CannotContinue(UserError):
    """The server cannot go on from a reply that has begun."""


class CallFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def _broken(reason: str) -> CallFailed:
    return CallFailed(Failure(reason, Cause.BROKEN, tokens=None))


def _has_thought(reply: Segment) -> bool:
    return bool(split_thinking(reply.text).thinking.strip())


def _retry_after(headers: Mapping[str, str]) -> float:
    """Seconds to wait, from a count of seconds or of milliseconds, or from a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0.0


@dataclass
class _ServerTraits:
    """What the server's earlier replies have shown about it."""

    is_slow: bool = False
    """A call ran out of time, so later calls are streamed, and time out only if the stream stalls."""
    streams_token_ids: bool = True
    """SGLang does not stream token ids."""
    tokenizes_chats: bool = True
    closes_thinking: bool = False
    """Its template puts an empty think block before a reply that is continued as text, as Qwen3's does."""
    takes_reasoning_effort: bool | None = None
    """Ollama ignores enable_thinking, and wants reasoning_effort. None until a reply thinks unasked."""


class Client:
    """A LiveEngine behind a URL. With `strict`, a reply with no content or no token count is a failure.

    The gateway's client is not strict. It passes such a reply on, follows no redirect, and times out only if
    the server falls silent.
    """

    honours: frozenset[str] | None = None

    def __init__(self, url: str, key: str | None, settings: EngineSettings, strict: bool = True) -> None:
        self.url, self.model = url.rstrip("/"), settings.model_name_or_path or ""
        self._key, self._settings, self._strict = key, settings, strict
        self._session: aiohttp.ClientSession | None = None
        self._traits = _ServerTraits()
        self._end_of_thinking_ids: Sequence[int] | None = None
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        address = urlsplit(url)
        direct = address.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(address.hostname or "")
        self._proxy = None if direct else getproxies().get(address.scheme)

    def _safe(self, text: str) -> str:
        """Shortens a server's message and removes the API key, which some servers echo."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:500]

    async def _refusal(self, response: aiohttp.ClientResponse) -> Failure:
        detail, code, status = await response.text(errors="replace"), None, response.status
        with suppress(*_MALFORMED):
            error = json.loads(detail)
            error = error.get("error", error)
            detail = str(error["message"])
            code = NO_QUOTA if NO_QUOTA in (error.get("code"), error.get("type")) else None
        # Any other server error may have come after tokens were generated.
        tokens = 0 if status < 500 or status == 503 else None
        wait = _retry_after(response.headers)
        return Failure(self._safe(detail), Cause.STATUS, status, code, wait, tokens=tokens)

    @asynccontextmanager
    async def _call(
        self, url: str, body: Any = None, seconds: float | None = None, streamed: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises CallFailed for any failure, including one while the caller reads the response."""
        # vLLM closes a connection that idles for 5 s. Reusing one just then would look like a lost call.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers=self.headers,
            proxy=self._proxy,
        )
        seconds = seconds or self._settings.request_timeout
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                allow_redirects=self._strict,
                timeout=aiohttp.ClientTimeout(
                    seconds if self._strict and not streamed else None, sock_connect=10, sock_read=seconds
                ),
            ) as response:
                if response.status != 200:
                    raise CallFailed(await self._refusal(response))
                yield response
            return
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            failure = Failure(f"cannot be reached ({error})", Cause.UNREACHABLE)
        except TimeoutError:
            failure = Failure(f"sent nothing for {seconds:g} s", Cause.TIMEOUT, tokens=None)
        except aiohttp.ClientError:
            failure = Failure("dropped the connection", Cause.BROKEN, tokens=None)
        except json.JSONDecodeError:
            failure = Failure("sent a reply that is not JSON", Cause.BROKEN, tokens=None)
        except UnusableReply as error:
            failure = Failure(self._safe(str(error)), tokens=None)
        except _MALFORMED:
            failure = Failure("sent something that is not a chat completion", tokens=None)
        raise CallFailed(failure)

    async def _tokenizer(self, route: str, key: str, **body: Any) -> Any:
        url = f"{self.url.removesuffix('/v1')}/{route}"
        async with self._call(url, {"model": self.model, **body}) as response:
            return json.loads(await response.read())[key]

    async def _token_ids(self, text: str) -> list[int]:
        return await self._tokenizer("tokenize", "tokens", prompt=text, add_special_tokens=False)

    async def model_cards(self, seconds: float = 30) -> list[dict[str, Any]]:
        async with self._call(f"{self.url}/models", seconds=seconds) as response:
            return [{**card, "id": str(card["id"])} for card in json.loads(await response.read())["data"]]

    async def model_marks(self) -> dict[str, str]:
        """What identifies the model behind the name. None of it changes when the server merely restarts."""
        marks = {}
        with suppress(CallFailed):
            card = next((card for card in await self.model_cards(10) if card["id"] == self.model), {})
            created = card.get("created")
            # Some servers give the present time as `created`, and hosted APIs vary their fingerprints by call.
            if card.get("root"):
                marks["root"] = str(card["root"])
                body = {"model": self.model, "messages": PROBE_CHAT, self._settings.max_tokens_field: 1}
                async with self._call(f"{self.url}/chat/completions", body, seconds=30) as response:
                    marks["system_fingerprint"] = json.loads(await response.read()).get("system_fingerprint")
            elif isinstance(created, int | float) and abs(created - time.time()) > _CLOCK_SLACK_SECONDS:
                marks["created"] = str(created)
        return {name: value for name, value in marks.items() if value}

    async def healthy(self) -> bool:
        with suppress(CallFailed):
            return bool(await self.model_cards(5))
        return False

    async def generate(self, request: Request, listener: Listener | None = None) -> Segment | Failure:
        try:
            return await self.sample(request, listener)
        except CallFailed as error:
            return error.failure

    async def sample(self, request: Request, listener: Listener | None = None) -> Segment:
        """Like `generate`, but raises a failure as CallFailed."""
        if self._strict and (reason := why_not_applicable(request)):
            raise CallFailed(Failure(reason, Cause.BAD_PROMPT))
        request = await self._with_token_ids(with_answer_kept_whole(request))
        if self._strict and request.template_kwargs.get("enable_thinking") is False:
            return await self._without_thinking(request)
        return await self._complete(request, listener)

    async def _with_token_ids(self, request: Request) -> Request:
        """Has the server tokenize the prompt, since a chat template may rewrite a turn that holds think tags."""
        is_rewritten = has_native_head(request) or (
            self._traits.closes_thinking and parts_so_far(request).still_thinking
        )
        can_tokenize = self._traits.tokenizes_chats and not self._settings.plain_api
        if not (is_rewritten and can_tokenize) or request.known_prompt_ids or request.raw_prompt:
            return request
        kwargs = {**self._settings.extra_body.get("chat_template_kwargs", {}), **request.template_kwargs}
        chat = {"messages": request.messages, "tools": request.tools or None, "chat_template_kwargs": kwargs}
        try:
            prompt = await self._tokenizer("tokenize", "tokens", **chat)
            reply = await self._token_ids(request.so_far.text)
        except CallFailed as error:
            if error.failure.status not in _REFUSED:
                raise CallFailed(replace(error.failure, tokens=0)) from None
            self._traits.tokenizes_chats = error.failure.status == 400
            return request
        segments = tuple(replace(segment, ids=None) for segment in request.so_far.segments)
        return replace(request, raw_prompt=prompt + reply, so_far=replace(request.so_far, segments=segments))

    async def _without_thinking(self, request: Request) -> Segment:
        """If a reply thinks although thinking is off, tries once whether reasoning_effort stops it."""
        effortless = replace(request, sampling={**request.sampling, "reasoning_effort": "none"})
        reply = await self._complete(effortless if self._traits.takes_reasoning_effort else request)
        if not _has_thought(reply) or self._traits.takes_reasoning_effort is False:
            return reply
        try:
            again = await self._complete(effortless)
        except CallFailed as error:
            if error.failure.status not in _REFUSED:
                raise
            again = reply
        self._traits.takes_reasoning_effort = self._traits.takes_reasoning_effort or not _has_thought(again)
        return reply if _has_thought(again) else again

    async def _complete(self, request: Request, listener: Listener | None = None) -> Segment:
        route, body, must_stream = request_call(request, self.model, self._settings)
        streamed = must_stream or bool(listener) or self._traits.is_slow
        if not self._traits.streams_token_ids and body.get("return_token_ids"):
            streamed, body["return_token_ids"] = must_stream, not must_stream
        if streamed:
            # A count on every chunk lets a broken stream be charged what it used.
            counts = {} if self._settings.plain_api else {"continuous_usage_stats": True}
            body |= {"stream": True, "stream_options": {"include_usage": True, **counts}}
        received, heard = Received(request), 0
        try:
            async with self._call(f"{self.url}/{route}", body, streamed=streamed) as response:
                if streamed and response.content_type != "application/json":
                    heard = await self._read_stream(response, received, listener)
                elif isinstance(whole := json.loads(await response.read()), dict) and whole.get("choices"):
                    received.add(whole)
                else:
                    raise _broken(f"sent no choices: {self._safe(str(whole))}")
                segment = received.segment(was_heard=bool(heard), strict=self._strict)
        except CallFailed as error:
            failure = error.failure
            if streamed and body.get("return_token_ids") and "return_token_ids" in failure.reason:
                self._traits.streams_token_ids = False
                return await self._complete(request, listener)
            self._traits.is_slow |= self._strict and failure.cause == Cause.TIMEOUT
            tokens = failure.tokens if received.tokens is None else received.tokens
            raise CallFailed(replace(failure, text=received.text, tokens=tokens)) from None
        if segment.finish_reason == FinishReason.PAUSE and segment.text.endswith(END_OF_THINKING):
            segment = await self._without_overrun(segment)
        segment = await self._within_limit(segment, request.limit_for(segment.text))
        if listener and segment.text[heard:]:
            listener(segment.text[heard:])
        return segment

    async def _read_stream(
        self, response: aiohttp.ClientResponse, received: Received, listener: Listener | None
    ) -> int:
        """Returns how many characters the listener has heard. Closing the response makes vLLM stop generating."""
        unfinished_line, heard = b"", 0
        async for block in response.content.iter_any():
            *lines, unfinished_line = (unfinished_line + block).split(b"\n")
            scored = len(received.logprobs)
            error = received.add_events(lines)
            if len(received.ids) > received.request.limit_for(received.text):
                received.finish_reason = FinishReason.LENGTH
                response.close()
                break
            wants_more = not listener or listener(received.text[heard:], received.logprobs[scored:])
            heard = len(received.text) if listener else 0
            if error:
                raise _broken(f"failed in mid-reply: {self._safe(error)}")
            # Read on until a token count arrives. Without one, the gateway's key is charged its whole reservation.
            if not wants_more and received.tokens is not None and not received.finish_reason:
                response.close()
                raise CallFailed(Failure("was stopped", Cause.ABANDONED))
        if not received.finish_reason:
            raise _broken("ended its reply early")
        return heard

    async def _without_overrun(self, segment: Segment) -> Segment:
        """With speculative decoding, the ids can run on past the closing tag at which the text was stopped."""
        if segment.ids and self._end_of_thinking_ids is None:
            with suppress(CallFailed):
                self._end_of_thinking_ids = await self._token_ids(END_OF_THINKING)
        ids, tag = list(segment.ids or ()), self._end_of_thinking_ids or ()
        if len(tag) != 1 or tag[0] not in ids:
            return segment
        kept = ids[: ids.index(tag[0]) + 1]
        return replace(segment, ids=kept, tokens=len(kept))

    async def _within_limit(self, segment: Segment, limit: int) -> Segment:
        """A server knows one limit per call, so a reply that passed its own mode's is cut back to it."""
        if segment.ids and len(segment.ids) > limit:
            with suppress(CallFailed):
                text = await self._tokenizer("detokenize", "prompt", tokens=segment.ids[:limit])
                details = {**segment.details, "logprobs": segment.details["logprobs"][:limit]}
                cut = replace(segment, text=text, tokens=limit, ids=segment.ids[:limit], details=details)
                return replace(cut, finish_reason=FinishReason.LENGTH)
        return segment

    async def encode(self, text: str) -> Segment | Failure:
        try:
            ids = await self._token_ids(text)
        except CallFailed as error:
            return replace(error.failure, tokens=0)
        return Segment(text, len(ids), author=Author.FORCED, ids=ids)

    async def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment:
        """Returns `text` as forced tokens, after checking that the server can continue a reply by ids or by text."""
        if self._settings.plain_api:
            raise self._cannot_continue("plain_api is set")

        async def after(*segments: Segment, chat: list[Message] = PROBE_CHAT) -> Segment:
            request = Request(chat, 1, 1, template_kwargs, Trajectory(segments), may_continue=True)
            return await self._complete(request)

        first = await after()
        try:
            if first.ids and first.prompt_ids:
                ids = await self._token_ids(text)
                await after(first, cue := Segment(text, len(ids), author=Author.FORCED, ids=ids))
                return cue
            # With no ids, the cue's cost is the number of tokens that it adds to a prompt.
            plain = (await after(Segment("1", 1))).prompt_tokens
            adds_markers = plain > first.prompt_tokens + 2
            # A template that adds a think block takes a closing tag only as the end of a whole block.
            opening = START_OF_THINKING if adds_markers and END_OF_THINKING in text else ""
            cued = (await after(Segment(f"{opening}1{text}", 1))).prompt_tokens
            closed = (await after(chat=[*PROBE_CHAT, Message(role="assistant", content="1")])).prompt_tokens
        except CallFailed as error:
            if error.failure.status not in _REFUSED:
                raise
            raise self._cannot_continue(error) from None
        # A server that ignores the field closes the turn and opens another, just as it does without the field.
        if not 0 < first.prompt_tokens < plain or (plain == closed and adds_markers):
            raise self._cannot_continue("it ignores continue_final_message")
        self._traits.closes_thinking = adds_markers
        return Segment(text, max(1, cued - plain), author=Author.FORCED)

    def _cannot_continue(self, reason: object) -> CannotContinue:
        return CannotContinue(
            f"{self.url} cannot continue a reply, which a mode with a budget, tools or steps needs: {reason}. "
            "Remove those modes, or use a vLLM server."
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()


def served_cards(url: str, key: str | None, key_variable: str) -> list[dict[str, Any]]:
    client = Client(url, key, EngineSettings())
    try:
        return run_and_close(client, client.model_cards())
    except CallFailed as error:
        if error.failure.status in (401, 403):
            raise UserError(f"{url} wants another API key. Set {key_variable}.") from None
        if error.failure.cause in (Cause.UNREACHABLE, Cause.TIMEOUT):
            raise UserError(f"{url} cannot be reached. Start the server first.") from None
        raise UserError(f"{url}/models lists no models. Give the API's URL, which ends in /v1.") from None


def run_and_close(engine: LiveEngine, work: Awaitable[T]) -> T:
    """Runs `work` from outside any event loop, then closes the engine. It reconnects when next used."""

    async def run() -> T:
        try:
            return await work
        finally:
            await engine.close()

    return asyncio.run(run())
