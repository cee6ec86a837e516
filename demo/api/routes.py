"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException

from core.engine.generate import Stream
from core.models.pair import Pair
from demo.api.bodies import ChatBody, CompletionBody
from demo.api.errors import ApiError, explain
from demo.api.replies import ChatReply, CompletionReply, Json, Reply
from demo.api.workers import Workers, cancel
from demo.server.asgi import read_at_most

MAX_BODY_BYTES = 2_000_000
SHUTDOWN_SECONDS = 10  # for the step under way to end, and each client to be told
ROUTES = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """FastAPI resumes this once the response has ended, however it did."""
    async with AsyncExitStack() as held:
        yield held


Held = Annotated[AsyncExitStack, Depends(_until_sent)]


def make_app(pair: Pair, workers: Workers) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={404: _no_route, 405: _no_route})
    model = {"id": pair.setup.target.name, "object": "model", "created": int(time.time()), "owned_by": "draftrace"}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "requests": workers.requests}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != model["id"]:
            raise ApiError(404, f"This server has one model, {model['id']}.", "model", "model_not_found")
        return model

    @app.post("/v1/chat/completions")
    async def chat(request: Request, held: Held) -> Response:
        body = ChatBody.parse(await _read_body(request))
        streams = await held.enter_async_context(workers.streams(body))
        return await respond(request, streams, ChatReply(pair, body))

    @app.post("/v1/completions")
    async def complete(request: Request, held: Held) -> Response:
        body = CompletionBody.parse(await _read_body(request))
        streams = await held.enter_async_context(workers.streams(body))
        return await respond(request, streams, CompletionReply(pair, body))

    async def respond(request: Request, streams: list[Stream], reply: Reply) -> Response:
        if reply.body.stream:
            events = _events(reply.chunks(workers.as_written(streams)))
            return EventSourceResponse(events, sep="\n", shutdown_grace_period=SHUTDOWN_SECONDS)
        leaving = asyncio.ensure_future(request.receive())  # after the body, all that can come is the client's leaving
        leaving.add_done_callback(lambda _: cancel(streams))
        try:
            return JSONResponse(reply.whole(await workers.whole(streams)))
        finally:
            leaving.cancel()

    return app


async def _read_body(request: Request) -> bytes:
    """Starlette's own limit answers in plain text, which OpenAI's clients can't read."""
    if (body := await read_at_most(request, MAX_BODY_BYTES)) is None:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Send less.", code="request_too_large")
    return body


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """The status has been sent by now, so a failure is an event."""
    try:
        async for chunk in chunks:
            yield json.dumps(chunk)
    except Exception as error:
        yield json.dumps(explain(error).body)
    yield "[DONE]"


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"There is no {request.method} {request.url.path:.80}. This server has {ROUTES}."
    return ApiError(error.status_code, message, code="unknown_url", headers=error.headers).response()
