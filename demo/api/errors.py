"""Every failure, in OpenAI's shape."""

import json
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
FIELDS = {"max_new_tokens": "max_tokens", "raw": "/v1/completions"}  # the settings that go by another name here
log = logging.getLogger(__name__)


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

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
        return ApiError(400, worded(error, _as_field), param)
    kind = type(error).__name__
    log.error("A request failed with %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed ({kind}: {error!s:.300}). Try again, and please report it if it recurs.")


def _as_field(setting: Setting) -> str:
    """A client can set the decoding settings. The rest are the operator's."""
    if setting.name not in Settings.model_fields:
        return f"the server's {as_flag(setting)}"
    field = FIELDS.get(setting.name, setting.name)
    return field if setting.value is None or setting.name == "raw" else f'"{field}": {json.dumps(setting.value)}'
