"""Reading a request's body within a limit, and refusing a request."""

import html
from string import Template

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from demo import assets


async def read_at_most(request: Request, limit: int) -> bytes | None:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def refusal(status: int, message: str, request: Request | None = None) -> Response:
    """As JSON to a program, and as a page to a person."""
    if request and request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(Template(assets.read("html/refusal.html")).substitute(message=html.escape(message)), status)
    return JSONResponse({"type": "error", "message": message, "error": message}, status)  # Gradio's page reads `error`
