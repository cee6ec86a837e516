"""Around every route: who may ask, how a failure is answered, and what is freed and logged afterwards."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demo.api.errors import ApiError, explain
from demo.api.exchange import Exchange
from demo.api.monitor import Monitor
from demo.server.network import is_loopback

CLIENT_LEFT = 499  # nginx's status for it


def around(app: ASGIApp, api_key: str | None, monitor: Monitor) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        scope["exchange"] = exchange = Exchange()
        is_sent = False

        async def receiving() -> Message:
            if (message := await receive())["type"] == "http.disconnect" and not is_sent:
                exchange.status = CLIENT_LEFT
                exchange.cancel()
            return message

        async def sending(message: Message) -> None:
            nonlocal is_sent
            exchange.status = exchange.status or message["status"]
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        monitor.open.add(exchange)
        try:
            if not api_key:
                _check_site(Request(scope))
            elif scope["path"] != "/health":
                _check_key(Request(scope), api_key)
            await app(scope, receiving, sending)
        except Exception as error:  # answered here, so that no message of an exception reaches uvicorn's log
            if not isinstance(error, ClientDisconnect):
                await explain(error).response()(scope, receive, sending)
        finally:
            monitor.open.remove(exchange)
            exchange.cancel()
            route = getattr(scope.get("route"), "path", "-")  # its pattern, since a URL may hold a prompt
            if route not in ("/health", "/metrics"):  # which are polled
                monitor.record(route, exchange)

    return serve


def _check_site(request: Request) -> None:
    """With no key the server is on loopback, where a web page in this machine's browser can reach it too."""
    host, name = request.headers.get("host", ""), ""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
    if not is_loopback(name):  # a page that has pointed its own name at 127.0.0.1
        raise ApiError(403, "With no --api-key, this server answers only to localhost and 127.0.0.1. Use one of those.")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise ApiError(403, "This server takes no requests from web pages. Call it from a program.")


def _check_key(request: Request, api_key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), api_key.encode()):
        message = "The API key is wrong or missing. Send the server's --api-key as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
