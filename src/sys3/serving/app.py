"""The gateway's HTTP server: authentication, routes and metrics."""

import asyncio
import logging
import socket
import sqlite3
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from sys3.engines.client import CallFailed
from sys3.errors import UserError
from sys3.serving.endpoints import ChatCompletion, Completion, Exchange, ModelResponse
from sys3.serving.feedback import FeedbackBody, record
from sys3.serving.gateway import Gateway
from sys3.serving.ledger import KEYS_VARIABLE, Keys
from sys3.serving.protocol import Answer, ApiError, Caller, Chat, Parts, ServerInfo
from sys3.serving.requests import parse_json, validated
from sys3.serving.steps import StopReason
from sys3.serving.store import Feedback, open_store
from sys3.types import NO_MODE, FinishReason

_LEDGER_THREADS = ThreadPoolExecutor(2)
"""One thread for feedback and one for /health. Neither may queue behind slow grading in asyncio's own threads."""
# Anyone can read /metrics, so no label holds a key's name.
_METRICS = CollectorRegistry()
_ANSWERS = Counter("sys3_answers", "Answered requests.", ["mode", "stop_reason"], registry=_METRICS)
_ERRORS = Counter("sys3_errors", "Requests that ended in an error.", ["code"], registry=_METRICS)
_TOKENS = Counter("sys3_completion_tokens", "Tokens of answered requests.", ["mode"], registry=_METRICS)
_SCORED = Gauge("sys3_scored_replies", "Replies with a score.", ["mode", "price"], registry=_METRICS)
_POINTS = Gauge("sys3_score_points", "The sum of their scores.", ["mode", "price"], registry=_METRICS)
_IN_FLIGHT = Gauge("sys3_requests_in_flight", "Requests being served.", registry=_METRICS)
_BUCKETS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300]
_SECONDS = Histogram("sys3_request_seconds", "Time to a reply's end.", buckets=_BUCKETS, registry=_METRICS)

_GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": ModelResponse,
    "/v1/completions": Completion,
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"x-should-retry": "false"},  # The openai client would retry, which cannot help an exhausted key.
}
_LARGE_REQUEST_BYTES = 1 << 15
"""A larger request is checked in a thread, so that it does not block the event loop."""
_Item = tuple[int, Parts] | list[Answer] | ApiError
"""What a handler waits for: a choice's index with a new piece of it, the final answers, or an error."""
_log = logging.getLogger(__name__)


def _count_scores(mode: str | None, price: float, replies: int, points: float) -> None:
    _SCORED.labels(mode or NO_MODE, price).inc(replies)
    _POINTS.labels(mode or NO_MODE, price).inc(points)


def _ledger_error(error: Exception) -> ApiError:
    _log.error("cannot write to the ledger: %s", error)
    return ApiError(503, "ledger_unavailable", "The ledger cannot be written.")


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, _ERROR_HEADERS.get(error.status))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"POST {', '.join(_GENERATING)} and /v1/feedback, and GET /v1/models, /health and /metrics"
        error = ApiError(error.status_code, "unknown_route", f"{error.detail}. The routes are {routes}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "disconnected", "The client left.")
    elif not isinstance(error, ApiError):
        error = _ledger_error(error)  # The store reports its faults as UserError.
    _ERRORS.labels(error.code).inc()
    return _error_response(error)


def _hostname(url: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(url).hostname
    return None


def _answers_or_error(results: list[Answer | ApiError]) -> list[Answer] | ApiError:
    """A choice that the budget did not cover is returned empty, so that the client gets those that it paid for."""
    answers = [result for result in results if isinstance(result, Answer)]
    for result in results:
        if isinstance(result, ApiError) and result.status != 429:
            return result
    if not answers:
        return next(result for result in results if isinstance(result, ApiError))
    empty = Answer(Parts(), FinishReason.LENGTH, StopReason.BUDGET, answers[0].price)
    return [result if isinstance(result, Answer) else empty for result in results]


async def _events(exchange: Exchange, item: _Item, rest: asyncio.Queue[_Item]) -> AsyncIterator[str]:
    """The body of a stream, starting with `item`. Pieces that are already waiting go out in one write."""
    events = exchange.opening()
    while isinstance(item, tuple):
        events += exchange.piece(*item)
        if rest.empty():
            yield events
            events = ""
        item = await rest.get()
    yield events + (exchange.failure(item) if isinstance(item, ApiError) else exchange.ending(item))


class _Routes:
    def __init__(self, gateway: Gateway, keys: Keys, server: ServerInfo) -> None:
        self._gateway, self._keys, self._server, self._settings = gateway, keys, server, server.settings
        named = (socket.gethostname(), server.settings.host, *server.settings.allowed_hosts)
        self._own_hosts = {"localhost", "127.0.0.1", "::1", *(host.lower() for host in named)}
        self._started = int(time.time())
        self._tasks: set[asyncio.Task[None]] = set()
        self._feedback_lock = asyncio.Lock()
        self._ledger_probe: asyncio.Future[None] | None = None
        with open_store(server.settings.state_dir) as store:
            for totals in store.score_totals():
                _count_scores(*totals)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._gateway.close_abandoned()
        await self._gateway.upstream.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _refuse_foreign_sites(self, request: Request) -> None:
        """With no keys, any web page could otherwise call the gateway through the browser of a local user."""
        if self._keys.names:
            return
        own_hosts = {(request.scope.get("server") or [""])[0], *self._own_hosts}
        for header, scheme in (("Host", "//"), ("Origin", "")):
            if header in request.headers and _hostname(scheme + request.headers[header]) not in own_hosts:
                fix = f"Set {KEYS_VARIABLE}, or list the host in --allowed_hosts."
                raise ApiError(403, "forbidden_host", f"With no keys, a foreign {header} is refused. {fix}")

    def _account(self, request: Request) -> str:
        self._refuse_foreign_sites(request)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if name := self._keys.name_of(key.strip() if scheme.lower() == "bearer" else ""):
            return name
        raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token.")

    async def _body(self, request: Request) -> bytes:
        body, limit = bytearray(), self._settings.max_request_bytes
        async for chunk in request.stream():
            body += chunk
            if max(len(body), int(request.headers.get("content-length", 0))) > limit:
                raise ApiError(413, "request_too_large", f"The request is over the limit of {limit} bytes.")
        return bytes(body)

    async def _update_other_models(self) -> None:
        """The upstream may load and unload adapters while it runs."""
        with suppress(CallFailed):
            self._server.other_models = await self._gateway.upstream.other_models(self._server.model_name)

    async def _read(self, route: type[Exchange], raw: bytes, may_retry: bool = True) -> Exchange:
        """Checks a request. If it names an unknown model, asks the upstream for its models and checks again."""
        try:
            if len(raw) > _LARGE_REQUEST_BYTES:
                return await asyncio.to_thread(route, raw, self._server)
            return route(raw, self._server)
        except ApiError as error:
            if error.code != "model_not_found" or not may_retry:
                raise error.renamed(route.param_names) from None
        await self._update_other_models()
        return await self._read(route, raw, may_retry=False)

    async def _answer(self, account: str, id: str, chat: Chat, caller: Caller) -> Answer | ApiError:
        try:
            with _IN_FLIGHT.track_inprogress(), _SECONDS.time():
                result = await self._gateway.answer(account, id, chat, caller)
        except sqlite3.Error as error:
            result = _ledger_error(error)
        except Exception:
            _log.exception("request %s failed", id)
            result = ApiError(500, "internal_error", f"The gateway failed on request {id}.")
        if isinstance(result, Answer):
            _ANSWERS.labels(result.mode or NO_MODE, result.stop_reason).inc()
            _TOKENS.labels(result.mode or NO_MODE).inc(result.tokens)
        else:
            _ERRORS.labels(result.code).inc()
        return result

    async def generate(self, route: type[Exchange], request: Request) -> Response:
        account = self._account(request)
        exchange = await self._read(route, await self._body(request))
        queue: asyncio.Queue[_Item] = asyncio.Queue()

        def send(index: int, piece: Parts) -> None:
            queue.put_nowait((index, piece))

        callers = [Caller(partial(send, i) if exchange.stream else None) for i in range(len(exchange.chats))]

        async def serve() -> None:
            """Each choice is a request of its own in the ledger."""
            ids = [f"{exchange.id}-{index}" if index else exchange.id for index in range(len(callers))]
            choices = map(partial(self._answer, account), ids, exchange.chats, callers)
            queue.put_nowait(_answers_or_error(await asyncio.gather(*choices)))

        async def notice_disconnect() -> None:
            await request.receive()  # After the body, the only message is the disconnect.
            for caller in callers:
                caller.has_left = True

        # The choices run in their own task, so that they are settled even if the client is slow or leaves.
        self._spawn(serve())
        self._spawn(notice_disconnect())
        # Waiting for the first text lets an early failure have its own status, even in a stream.
        first = await queue.get()
        if isinstance(first, ApiError):
            return _error_response(first.renamed(route.param_names))
        if isinstance(first, list) and not exchange.stream:
            return Response(
                to_json(exchange.whole(first), inf_nan_mode="null"), media_type="application/json"
            )
        return StreamingResponse(_events(exchange, first, queue), media_type="text/event-stream")

    async def feedback(self, request: Request) -> Response:
        account = self._account(request)
        body = validated(FeedbackBody, parse_json(await self._body(request)))

        def store_it() -> list[tuple[Feedback, Feedback]]:
            with open_store(self._settings.state_dir, durable=True) as store:
                return record(store, account, body, self._settings.store_text)

        async with self._feedback_lock:  # Feedback updates what earlier feedback stored.
            changes = await asyncio.wrap_future(_LEDGER_THREADS.submit(store_it))
        for before, after in changes:
            for sign, each in ((-1, before), (1, after)):
                if each.counted is not None:
                    _count_scores(each.reply.mode, each.reply.price, sign, sign * each.counted)
        _, first = changes[0]
        return JSONResponse(
            {"id": body.id, "object": "feedback", "score": first.counted, "answer": first.answer}
        )

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "upstream"}
        if not self._server.is_own(name):
            return card
        rules = self._server.rules
        sys3 = rules.manifest.model_dump(include={"prices", "headline_price"})
        sys3["modes"] = list(rules.modes)
        return card | {"id": self._server.model_name, "owned_by": "sys3", "sys3": sys3}

    async def models(self, request: Request) -> Response:
        self._account(request)
        await self._update_other_models()
        if name := request.path_params.get("name"):
            self._server.check_model(name)
            return JSONResponse(self._card(name))
        names = self._server.model_name, *self._server.other_models
        return JSONResponse({"object": "list", "data": [self._card(name) for name in names]})

    def _probe_ledger(self) -> None:
        with open_store(self._settings.state_dir, wait_seconds=2) as store:
            store.probe()

    async def health(self, request: Request) -> Response:
        self._refuse_foreign_sites(request)
        # This route needs no key, so all callers at one time share one write.
        if self._ledger_probe is None or self._ledger_probe.done():
            self._ledger_probe = asyncio.wrap_future(_LEDGER_THREADS.submit(self._probe_ledger))
        await self._ledger_probe
        if not await self._gateway.upstream.engine.healthy():
            raise ApiError(503, "upstream_error", "The model's server does not answer.")
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._refuse_foreign_sites(request)
        return Response(generate_latest(_METRICS), media_type=CONTENT_TYPE_LATEST)


def create_app(gateway: Gateway, keys: Keys, server: ServerInfo) -> Starlette:
    routes = _Routes(gateway, keys, server)
    app = Starlette(lifespan=routes.lifespan)
    for kind in (ApiError, HTTPException, ClientDisconnect, UserError):
        app.add_exception_handler(kind, _on_error)
    for path, route in _GENERATING.items():
        app.add_route(path, partial(routes.generate, route), ["POST"])
    app.add_route("/v1/feedback", routes.feedback, ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.models)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    return app
