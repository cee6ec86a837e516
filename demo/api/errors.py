"""Every failure, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from core import Settings
from core.errors import Setting, TooLongError, UserError, worded
from demo.flags import as_flag

TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# The settings that go by another name here, and the keywords that aren't in `Settings`.
FIELDS = {"max_new_tokens": "max_tokens", "schema": "response_format", "tools": "tools", "tool_choice": "tool_choice"}
log = logging.getLogger(__name__)


class ApiError(UserError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def explain(error: Exception, param: str | None = None) -> ApiError:
    """What to tell the client. A fault of ours is logged, but without its message, which may quote the prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLongError):  # LangChain knows it by these words
        return ApiError(400, f"The prompt is too long. {worded(error, _as_field)}", param, "context_length_exceeded")
    if isinstance(error, UserError):
        named: list[str] = []

        def word(setting: Setting) -> str:
            named.append(_as_field(setting))
            return named[-1]

        message = worded(error, word)
        return ApiError(400, message, next(filter(str.isidentifier, named), param))  # the first field that it names
    kind = type(error).__name__
    log.error("A request failed with %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed ({kind}: {error!s:.300}). Try again, and please report it if it recurs.")


def _as_field(setting: Setting) -> str:
    """A client can set the decoding settings. The rest are the operator's."""
    if setting.name == "raw":
        return "/v1/completions"
    if setting.name in FIELDS or setting.name in Settings.model_fields:
        return FIELDS.get(setting.name, setting.name)
    return f"the server's {as_flag(setting)}"
