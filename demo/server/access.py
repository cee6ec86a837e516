"""Who a request comes from. Only its cookies tell: through a proxy, anyone may seem to be on this machine."""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from core import UserError
from core.models.store.conversions import store_root
from demo.server.asgi import refusal
from demo.server.config import Config
from demo.server.network import on_space

PRESENTER_COOKIE = "draftrace-presenter"
LOGIN_COOKIE = "draftrace-login"
BROWSER_COOKIE = "draftrace-browser"  # a random name, which assets/js/page.js makes
MOST_LOGINS = 10_000


class Access:
    def __init__(self, config: Config) -> None:
        self.config = config

    def holds_secret(self, cookies: Mapping[str, str]) -> bool:
        return any(same_secret(given, self.config.token("presenter")) for given in _values(cookies, PRESENTER_COOKIE))

    def is_presenter(self, cookies: Mapping[str, str]) -> bool:
        """A booth's browser holds the secret, and is in the hands of whoever passes by."""
        return self.holds_secret(cookies) and not self.config.loop

    def has_lapsed(self, request: Request) -> bool:
        """Whether this browser opened a presenter's link for this port, before a restart that changed the secret."""
        cookies = request.cookies
        return bool(_values(cookies, _for_port(request, PRESENTER_COOKIE))) and not self.holds_secret(cookies)

    def is_logged_in(self, cookies: Mapping[str, str]) -> bool:
        return not self.config.auth or any(self._login_file(each).exists() for each in _values(cookies, LOGIN_COOKIE))

    def admit_presenter(self, request: Request) -> Response:
        """Swap the secret for a cookie, so that it doesn't stay in an address bar on a projector."""
        if not same_secret(request.query_params["presenter"], self.config.presenter_secret):
            return refusal(
                403, "That isn't this server's presenter link. Use the one that it printed at start.", request
            )
        rest = urlencode([item for item in request.query_params.multi_items() if item[0] != "presenter"])
        response = RedirectResponse(f"./?{rest}".rstrip("?"), 303)
        return _with_cookie(request, response, PRESENTER_COOKIE, self.config.token("presenter"))

    async def log_in(self, request: Request) -> Response:
        """Answers Gradio's login form, and `gradio_client`."""
        async with request.form() as form:
            given = f"{str(form.get('username')).strip()}:{form.get('password')}"
        if not same_secret(given, ":".join(self.config.auth or ())):
            return JSONResponse({"detail": "Incorrect credentials."}, 400)
        return _with_cookie(request, JSONResponse({"success": True}), LOGIN_COOKIE, self._begin_session())

    def log_out(self, request: Request) -> Response:
        """The whole room shares one user name, so this ends one session and not, as in Gradio, the user's."""
        for session in _values(request.cookies, LOGIN_COOKIE):
            self._login_file(session).unlink(missing_ok=True)
        return _with_cookie(request, RedirectResponse("./", 302), LOGIN_COOKIE, "")

    def _begin_session(self) -> str:
        session = secrets.token_hex(16)
        with suppress(FileNotFoundError):  # a logout came between
            for old in sorted(self._logins.iterdir(), key=os.path.getmtime, reverse=True)[MOST_LOGINS - 1 :]:
                old.unlink()
        try:
            self._logins.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied
            self._login_file(session).touch()
        except OSError as error:
            raise UserError(f"The server can't store the login: {error.strerror}. Tell the presenter.") from None
        return session

    def _login_file(self, session: str) -> Path:
        """Its name gives no cookie away, and means nothing under another password."""
        return self._logins / self.config.token(f"login {session}")

    @cached_property
    def _logins(self) -> Path:
        """An empty file for each live session, so that logins and logouts both outlast a restart."""
        folder = store_root() / "logins"
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
        self._temporary = TemporaryDirectory(prefix="draftrace-")  # a read-only cache couldn't record a logout
        return Path(self._temporary.name)


def browser_name(cookies: Mapping[str, str]) -> str | None:
    return next((name for name in _values(cookies, BROWSER_COOKIE) if 16 <= len(name) <= 64), None)


def same_secret(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def _values(cookies: Mapping[str, str], kind: str) -> list[str]:
    return [value for name, value in cookies.items() if name.startswith(kind)]


def _for_port(request: Request, kind: str) -> str:
    """A browser shares a host's cookies among its ports, so each server on a machine needs names of its own."""
    return f"{kind}-{request.scope['server'][1]}"


def _with_cookie(request: Request, response: Response, kind: str, value: str) -> Response:
    name, common = _for_port(request, kind), f"{value}; Path=/; HttpOnly" + ("" if value else "; Max-Age=0")
    response.headers.append("set-cookie", f"{name}={common}; SameSite=Lax")
    if on_space():  # the Hub shows a Space in a frame, where a browser accepts only a partitioned cookie
        response.headers.append("set-cookie", f"{name}-framed={common}; SameSite=None; Secure; Partitioned")
    return response
