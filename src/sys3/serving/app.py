"""The gateway's HTTP routes."""

import asyncio
import logging
import sqlite3
import time
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sys3.serving.gateway import Caller, Gateway
from sys3.serving.keys import Keys
from sys3.serving.metrics import Metrics
from sys3.serving.protocol import Answer, ApiError, Chat, Envelope, event, parse_chat, refusal
from sys3.serving.settings import ServeSettings
from sys3.serving.upkeep import Upkeep

_log = logging.getLogger(__name__)
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"x-should-retry": "false"},  # the openai client would retry, which no budget gains from
}


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, _HEADERS.get(error.status))


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, "request_too_large", f"The request is over the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(499, "disconnected", "The client left.") from None
    return bytes(body)


async def _watch(request: Request, client: Caller) -> None:
    await request.receive()  # after the body, the only message is the disconnect
    client.left = True


async def _events(
    first: str | Answer, rest: "asyncio.Queue[str | Answer | ApiError]", envelope: Envelope, chat: Chat
) -> AsyncIterator[str]:
    """Text that is already waiting goes out in one write."""
    out, text, sent = envelope.delta(role="assistant", content=""), "", 0
    item: str | Answer | ApiError = first
    while isinstance(item, str):
        text += item
        if rest.empty():
            yield out + envelope.delta(content=text[sent:])
            out, sent = "", len(text)
        item = await rest.get()
    unsent = (item.text if isinstance(item, Answer) else text)[sent:]
    out += envelope.delta(content=unsent) if unsent else ""
    yield out + (envelope.ending(item, chat.include_usage) if isinstance(item, Answer) else event(item.body))


class _Routes:
    def __init__(self, gateway: Gateway, keys: Keys, model_name: str, settings: ServeSettings) -> None:
        self._gateway = gateway
        self._keys = keys
        self._model_name = model_name
        self._settings = settings
        self._metrics = Metrics()
        self._upkeep = Upkeep(settings, self._metrics)
        self._started = int(time.time())
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        yield
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._gateway.close_abandoned()
        await self._gateway.engine.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _account(self, request: Request) -> str:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        name = self._keys.name_of(key.strip() if scheme.lower() == "bearer" else "")
        if name is None:
            raise ApiError(
                401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token."
            )
        return name

    async def _answer(self, name: str, id: str, chat: Chat, client: Caller) -> Answer | ApiError:
        try:
            with self._metrics.in_flight.track_inprogress(), self._metrics.seconds.time():
                return await self._gateway.answer(name, id, chat, client)
        except sqlite3.Error as error:
            _log.error("cannot write to the ledger in %s: %s", self._settings.state_dir, error)
            return ApiError(503, "ledger_unavailable", f"The ledger cannot be written: {error}.")
        except Exception:
            _log.exception("request %s failed", id)
            return ApiError(500, "internal_error", f"The gateway failed on request {id}.")

    async def chat(self, request: Request) -> Response:
        name = self._account(request)
        raw = await _read_body(request, self._settings.max_request_bytes)
        rules = self._gateway.rules
        chat = parse_chat(raw, rules, self._model_name, self._settings.think_or_answer)
        for param in self._gateway.engine.unsupported & chat.sampling.keys():
            raise refusal(param, "is not supported by the transformers engine.", "unsupported_parameter")

        id = f"chatcmpl-{uuid.uuid4().hex}"
        queue: asyncio.Queue[str | Answer | ApiError] = asyncio.Queue()
        client = Caller(queue.put_nowait if chat.stream else None)

        async def serve() -> None:
            result = await self._answer(name, id, chat, client)
            self._metrics.count(result)
            queue.put_nowait(result)

        # A task of its own, so that neither a slow nor a vanished client holds up the ledger.
        self._spawn(serve())
        self._spawn(_watch(request, client))
        # Waiting for the first text lets an early failure have its own status, even in a stream.
        first = await queue.get()
        if isinstance(first, ApiError):
            return _error_response(first)
        envelope = Envelope(id, self._model_name, rules.setup.model_version)
        if isinstance(first, Answer) and not chat.stream:
            return JSONResponse(envelope.whole(first))
        return StreamingResponse(_events(first, queue, envelope, chat), media_type="text/event-stream")

    async def feedback(self, request: Request) -> Response:
        name = self._account(request)
        raw = await _read_body(request, self._settings.max_request_bytes)
        return JSONResponse(await self._upkeep.feedback(name, raw))

    async def models(self, request: Request) -> Response:
        self._account(request)
        regulator = self._gateway.rules.setup.regulator
        sys3 = {
            "modes": list(self._gateway.rules.modes),
            "prices": regulator.prices,
            "headline_price": regulator.headline_price,
        }
        model = {"id": self._model_name, "object": "model", "created": self._started, "owned_by": "sys3"}
        return JSONResponse({"object": "list", "data": [model | {"sys3": sys3}]})

    async def health(self) -> Response:
        await self._upkeep.check_ledger()
        if not await self._gateway.engine.healthy():
            return _error_response(ApiError(503, "upstream_error", "The model's server does not answer."))
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def on_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = "POST /v1/chat/completions and /v1/feedback, and GET /v1/models, /health and /metrics"
            error = ApiError(error.status_code, "unknown_route", f"{error.detail}. The routes are {routes}.")
        assert isinstance(error, ApiError)
        self._metrics.count(error)
        return _error_response(error)


def create_app(gateway: Gateway, keys: Keys, model_name: str, settings: ServeSettings) -> FastAPI:
    routes = _Routes(gateway, keys, model_name, settings)
    app = FastAPI(
        lifespan=routes.lifespan,
        openapi_url=None,
        exception_handlers={ApiError: routes.on_error, HTTPException: routes.on_error},
    )
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/feedback")(routes.feedback)
    app.get("/v1/models")(routes.models)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app
