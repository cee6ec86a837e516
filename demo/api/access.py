"""Who may ask: whoever has the key. With no key the server is on loopback, where web pages must be kept out."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from demo.api.errors import ApiError, explain
from demo.server.network import is_loopback


class AccessCheck:
    """It also answers whatever a route raises, so that no message of an exception reaches the log."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self._api_key:
                _check_site(Request(scope))
            elif scope["path"] != "/health":
                _check_key(Request(scope), self._api_key)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await explain(error).response()(scope, receive, send)


def _check_site(request: Request) -> None:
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
