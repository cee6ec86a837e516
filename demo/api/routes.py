"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException

from core.models.pair import Pair
from demo.api.bodies import Body, ChatBody, CompletionBody
from demo.api.errors import ApiError, explain
from demo.api.monitor import Exchange, Metrics
from demo.api.replies import ChatChoice, Choice, CompletionChoice, Json, chunks, whole
from demo.api.workers import Piece, Workers, cancel
from demo.server.asgi import read_at_most

MAX_BODY_BYTES = 2_000_000
ROUTES = "GET /health, /metrics and /v1/models, POST /v1/chat/completions and POST /v1/completions"


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """FastAPI resumes this once the response has ended, however it did."""
    async with AsyncExitStack() as held:
        yield held


Held = Annotated[AsyncExitStack, Depends(_until_sent)]


def make_app(pair: Pair, workers: Workers, metrics: Metrics, shutdown_seconds: float) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={404: _no_route, 405: _no_route})
    served = pair.setup.target.name
    model = {"id": served, "object": "model", "created": int(time.time()), "owned_by": "draftrace"}
    model |= {"root": served, "max_model_len": pair.target.max_context}  # as vLLM has them

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "requests": workers.requests}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != served:
            raise ApiError(404, f"This server has one model, {served}.", "model", "model_not_found")
        return model

    @app.post("/v1/chat/completions")
    async def chat(request: Request, held: Held) -> Response:
        return await respond(request, held, ChatBody, ChatChoice)

    @app.post("/v1/completions")
    async def complete(request: Request, held: Held) -> Response:
        return await respond(request, held, CompletionBody, CompletionChoice)

    async def respond(request: Request, held: AsyncExitStack, asked: type[Body], kind: type[Choice]) -> Response:
        # Starlette's own limit answers in plain text, which OpenAI's clients can't read.
        if (content := await read_at_most(request, MAX_BODY_BYTES)) is None:
            raise ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Send less.", code="request_too_large")
        body = asked.parse(content, request.headers)
        exchange: Exchange = request.scope["exchange"]
        exchange.streams = streams = await held.enter_async_context(workers.streams(body))
        choices = [kind(pair, body, *each) for each in enumerate(streams)]
        pieces = _timed(workers.read(streams, body.wants_answer), exchange)
        if body.stream:
            events = _events(chunks(served, body, choices, pieces), exchange)
            return EventSourceResponse(events, sep="\n", shutdown_grace_period=shutdown_seconds)
        leaving = asyncio.ensure_future(request.receive())  # after the body, all that can come is the client's leaving
        leaving.add_done_callback(lambda _: cancel(streams))
        try:
            return JSONResponse(await whole(served, body, choices, pieces))
        finally:
            leaving.cancel()

    return app


async def _timed(pieces: AsyncIterator[Piece], exchange: Exchange) -> AsyncIterator[Piece]:
    async for piece in pieces:
        exchange.first_token = exchange.first_token or time.perf_counter()
        yield piece


async def _events(parts: AsyncIterator[Json], exchange: Exchange) -> AsyncIterator[str]:
    """The status has been sent by now, so a failure is an event."""
    try:
        async for chunk in parts:
            yield json.dumps(chunk)
    except Exception as error:
        exchange.status = (explained := explain(error)).status
        yield json.dumps(explained.body)
    yield "[DONE]"


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"There is no {request.method} {request.url.path:.80}. This server has {ROUTES}."
    return ApiError(error.status_code, message, code="unknown_url", headers=error.headers).response()
