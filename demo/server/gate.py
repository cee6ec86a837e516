"""The one gate that every request passes: who may see what, how large a request may be, and how many at once."""

import asyncio
import re
import secrets
from contextlib import AsyncExitStack, suppress
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core import UserError
from demo import assets
from demo.server.access import same_secret
from demo.server.asgi import read_at_most, refusal
from demo.server.files import too_large
from demo.server.jobs import BusyError
from demo.server.race_endpoint import GradioQueue
from demo.server.routes import routes
from demo.server.service import RaceService

# Gradio also has routes that read files and fetch URLs. The page needs none of them,
# so it is what we do need that is listed, and whatever a later Gradio adds stays shut.
LOGIN_PAGE = re.compile(r"/|/login|/theme\.css|/favicon\.ico|/(assets|static|svelte)/.+|/gradio_api/startup-events")
EVENTS = re.compile(r"/gradio_api/(queue/join|run/predict/?)")
GRADIO = re.compile(r"/config/?|/logout|/gradio_api/(info/?|app_id|queue/data|heartbeat/[\w-]+|cancel|reset/?)")
WATCH = re.compile(r"/watch(/|/events|/plotly\.js)?")
OURS = re.compile(r"/draftrace/(follow|replay|version|plotly\.js|qr\.svg)|/gradio_api/(upload|upload_progress|file=.+)")
UPLOAD = "/gradio_api/upload"

# For all visitors together. One more is refused, since a request that waited would hold its memory.
UPLOADS_AT_ONCE, EVENTS_AT_ONCE = 4, 80
FORM_BYTES = 2000  # what a form wraps around its file

CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"  # nothing from another host
OTHER_HOSTS = re.compile(rb'<link[^>]+href="https://[^>]+>|<script[^>]+src="https://[^>]+>\s*</script>')


class Gate:
    def __init__(self, app: ASGIApp, service: RaceService, queue: GradioQueue) -> None:
        self.gradio, self.routes = app, routes(service)
        self.files, self.access, self.config, self.queue = service.files, service.access, service.config, queue
        self._uploads, self._events = asyncio.Semaphore(UPLOADS_AT_ONCE), asyncio.Semaphore(EVENTS_AT_ONCE)
        self._gradio_login = secrets.token_hex()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.gradio(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request = Request(_without_prefix(scope), receive)
        if request.scope["path"] == "/":
            send = _rewriting_front_page(send)
        if answer := self._turn_away(request):
            await answer(scope, receive, send)
            return
        try:
            with suppress(ClientDisconnect, TimeoutError):
                async with AsyncExitStack() as held:
                    await self._take_slot(request, held)
                    await self._pass_on(request, send)
        except UserError as error:
            await refusal(503 if isinstance(error, BusyError) else 400, str(error))(scope, receive, send)

    def _turn_away(self, request: Request) -> Response | None:
        path, access = request.scope["path"], self.access
        if path == "/" and request.method == "HEAD":  # Gradio's check at start, which a busy machine would fail in 3 s
            return Response()
        if path == "/" and "presenter" in request.query_params:
            return access.admit_presenter(request)
        if not _is_known(path):
            return refusal(404, "There is no such page. Check the link, or scan the QR code again.", request)
        if path == "/watch/":  # the page's own addresses are relative
            return RedirectResponse(f"../watch?{request.url.query}".rstrip("?"), 308)
        logged_in = access.is_logged_in(request.cookies)
        if WATCH.fullmatch(path):
            lacking = "This link lacks its token, or has an old one. Scan the QR code again."
            has_token = same_secret(request.query_params.get("token", ""), self.config.token("watch"))
            return None if has_token or logged_in else refusal(401, lacking, request)
        if path == "/logout":
            return access.log_out(request)
        if not LOGIN_PAGE.fullmatch(path) and not logged_in:
            return refusal(401, "You are not logged in. Reload the page and log in.", request)
        if self.config.watch_only and not access.holds_secret(request.cookies):
            if path == "/" and request.method == "GET" and logged_in:
                return RedirectResponse("watch", 303)
            if not LOGIN_PAGE.fullmatch(path):
                return refusal(403, "This server is for watching only. Open /watch.", request)
        return None

    async def _take_slot(self, request: Request, held: AsyncExitStack) -> None:
        path = request.scope["path"]
        if path == "/gradio_api/queue/data":
            held.enter_context(self.queue.reading(request.query_params.get("session_hash", "")))
        if (path == UPLOAD or EVENTS.fullmatch(path)) and not self.access.is_presenter(request.cookies):
            slots = self._uploads if path == UPLOAD else self._events
            if slots.locked():
                raise BusyError("The server is busy with other visitors. Try again in a minute.")
            await held.enter_async_context(slots)
            # A client that stalls mustn't keep its slot.
            await held.enter_async_context(asyncio.timeout(30 + 2 * self.config.limits.seconds))

    async def _pass_on(self, request: Request, send: Send) -> None:
        scope, receive, path, limits = request.scope, request.receive, request.scope["path"], self.config.limits
        if request.method not in ("GET", "HEAD"):
            limit, wrapping = (limits.upload_bytes, FORM_BYTES) if path == UPLOAD else (limits.request_bytes, 0)
            if (body := await read_at_most(request, limit + wrapping)) is None:
                return await refusal(413, too_large(limit))(scope, receive, send)
            if EVENTS.fullmatch(path):
                fields, body = self.files.checked_json(body)
                if path == "/gradio_api/queue/join":
                    self.queue.expect_reader(str(fields.get("session_hash")))
            receive = _replaying(body, receive)
        if WATCH.fullmatch(path) or OURS.fullmatch(path) or (path == "/login" and self.config.auth):
            await self.routes({**scope, "root_path": ""}, receive, send)
        else:
            self._log_in_to_gradio(request)
            await self.gradio(scope, receive, send)

    def _log_in_to_gradio(self, request: Request) -> None:
        """Logins are ours, but Gradio shows its login form to whoever lacks its own cookie."""
        if self.config.auth and self.access.is_logged_in(request.cookies):
            gradio: Any = request.app
            gradio.tokens[self._gradio_login] = self.config.auth[0]
            cookies = f"{request.headers['cookie']}; access-token-{gradio.cookie_id}={self._gradio_login}"
            MutableHeaders(scope=request.scope)["cookie"] = cookies


def _replaying(body: bytes, receive: Receive) -> Receive:
    pending: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


def _rewriting_front_page(send: Send) -> Send:
    """Gradio names a font host and a CDN. Take them out, have the browser refuse any other, and add our script."""
    early_script = f"<script>{assets.script('stopwatch.js')}</script></head>".encode()

    async def rewrite(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers["content-security-policy"] = CONTENT_POLICY
            headers["x-draftrace"] = "1"  # by which the check of the public link knows this page
            del headers["content-length"]
        elif message["type"] == "http.response.body":
            message["body"] = OTHER_HOSTS.sub(b"", message.get("body", b"")).replace(b"</head>", early_script, 1)
        await send(message)

    return rewrite


def _is_known(path: str) -> bool:
    return any(known.fullmatch(path) for known in (LOGIN_PAGE, EVENTS, GRADIO, WATCH, OURS))


def _without_prefix(scope: Scope) -> Scope:
    """A proxy may or may not take its prefix off. That prefix may be /draftrace, as our own routes' is."""
    path, prefix = scope["path"], scope.get("root_path", "").rstrip("/")
    rest = path.removeprefix(prefix)
    return {**scope, "path": rest if _is_known(rest) else path}
