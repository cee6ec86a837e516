"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException

from core import UserError
from core.models.pair import Pair
from demo.api.bodies import Body
from demo.api.errors import ApiError, explain
from demo.api.exchange import Exchange
from demo.api.monitor import Monitor
from demo.api.replies import Json, reply
from demo.server.asgi import read_at_most

MAX_BODY_BYTES = 2_000_000
ROUTES = "GET /health, /metrics and /v1/models, POST /v1/chat/completions and POST /v1/completions"


def make_app(pair: Pair, monitor: Monitor, max_requests: int, shutdown_seconds: float) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={404: _no_route, 405: _no_route})
    served, threads = pair.setup.target.name, ThreadPoolExecutor(max_requests, "api")
    model = {"id": served, "object": "model", "created": int(time.time()), "owned_by": "draftrace"}
    model |= {"root": served, "max_model_len": pair.target.max_context}  # as vLLM has them

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "requests": monitor.in_flight()}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != served:
            raise ApiError(404, f"This server has one model, {served}.", "model", "model_not_found")
        return model

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def answer(request: Request) -> Response:
        exchange, is_chat = request.scope["exchange"], "/chat/" in request.scope["path"]
        # Starlette's own limit answers in plain text, which OpenAI's clients can't read.
        if (content := await read_at_most(request, MAX_BODY_BYTES)) is None:
            raise ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Send less.", code="request_too_large")
        body = Body.parse(content, request.headers, is_chat)
        if (count := (len(body.prompt) or 1) * body.n) > max_requests:
            param = "n" if body.n > 1 else "prompt"
            raise ApiError(400, f"{param} asks for {count:,} answers, and {max_requests} fit. Ask for fewer.", param)
        if monitor.in_flight() + count > max_requests:
            message = f"The queue is full: the server takes {max_requests} requests at once. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        exchange.choices = count
        try:
            exchange.streams = await asyncio.wrap_future(threads.submit(body.streams, pair))
        except UserError as error:
            raise explain(error, "messages" if is_chat else "prompt") from None
        parts = reply(pair, body, exchange.streams, exchange.read(threads, body.max_tokens != 0))
        if body.stream:
            return EventSourceResponse(_events(parts, exchange), sep="\n", shutdown_grace_period=shutdown_seconds)
        leaving = asyncio.ensure_future(request.receive())  # only so is the client's leaving noticed
        try:
            return JSONResponse(await anext(parts))
        finally:
            leaving.cancel()

    return app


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
