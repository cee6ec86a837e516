"""Every failure, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from core import Settings
from core.errors import Setting, TooLongError, UserError, worded
from demo.flags import as_flag

TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# The settings that go by another name here, and the keywords that aren't in `Settings`.
FIELDS = {"max_new_tokens": "max_tokens", "schema": "response_format", "tools": "tools", "tool_choice": "tool_choice"}
FIELDS["raw"] = "/v1/completions"
log = logging.getLogger(__name__)


@dataclass(eq=False)
class ApiError(UserError):
    status: int
    text: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__init__(self.text)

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
        fields = [_as_field(part) for part in error.message.parts if isinstance(part, Setting)]
        return ApiError(400, worded(error, _as_field), next(filter(str.isidentifier, fields), param))
    kind = type(error).__name__
    log.error("A request failed with %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed ({kind}: {error!s:.300}). Try again, and please report it if it recurs.")


def _as_field(setting: Setting) -> str:
    """A client can set the decoding settings. The rest are the operator's."""
    if setting.name in FIELDS or setting.name in Settings.model_fields:
        return FIELDS.get(setting.name, setting.name)
    return f"the server's {as_flag(setting)}"
