"""The routes beside Gradio's: the events that players read, the watch page, and files."""

import asyncio
import gzip
import re
import time
from collections.abc import AsyncIterator
from functools import cache

import segno
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from core import UserError
from demo import assets
from demo.server.asgi import refusal
from demo.server.jobs import GONE, POLL_SECONDS, Job, message_event
from demo.server.service import RaceService
from demo.view.standalone import watch_html

KEEP_ALIVE_SECONDS = 5  # proxies drop a silent stream, and the watch page takes one for dead
QUEUED_STREAM_SECONDS = 5
UPLOADED = 'data: {"msg": "done"}\n\n'  # Gradio's upload box asks for progress, and files are small here
# Sent whole, a large answer would be copied into the buffer of each client that is slow to read it.
CHUNK_BYTES, CHUNK_EVENTS = 64_000, 32


def routes(service: RaceService) -> Starlette:
    config, watch_page = service.config, watch_html(service.config.title)

    async def follow(request: Request) -> Response:
        """A job that one of the page's functions started. Its id is a secret, and `from` resumes it."""
        if not (job := service.history.get(request.query_params.get("job"))):
            return refusal(404, GONE)
        return _event_stream(_events_of(service, job, _events_had(request)))

    async def replay(request: Request) -> Response:
        """Any page tells when its Replay is pressed. Only the presenter's is shown to the room."""
        if service.access.is_presenter(request.cookies):
            if not (job := service.history.get(request.query_params.get("job"))) or not job.record_json:
                return refusal(404, f"The room can't see this replay. {GONE}")
            service.room.put_on_air(job, replay=True)
        return Response(status_code=204)

    async def watch_events(request: Request) -> Response:
        return _event_stream(service.room.watch(request.query_params.get("broadcast", ""), _events_had(request)))

    async def qr_code(_: Request) -> Response:
        if not config.watch_url:
            return refusal(404, "There is no public link. Start the server with --share.")
        code = segno.make(config.watch_url, micro=False)
        image = code.svg_inline(light="white", omitsize=True).replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"')
        return Response(image, media_type="image/svg+xml")

    async def upload(request: Request) -> Response:
        return JSONResponse([str(await service.files.upload(request, service.access.is_presenter(request.cookies)))])

    table = [
        Route("/draftrace/follow", follow),
        Route("/draftrace/replay", replay, methods=["POST"]),
        Route("/draftrace/version", lambda request: Response(service.version(request.cookies))),
        Route("/draftrace/plotly.js", _plotly),
        Route("/draftrace/qr.svg", qr_code),
        Route("/watch", lambda _: HTMLResponse(watch_page)),
        Route("/watch/events", watch_events),
        Route("/watch/plotly.js", _plotly),
        Route("/gradio_api/file={path:path}", service.files.download),
        Route("/gradio_api/upload", upload, methods=["POST"]),
        Route("/gradio_api/upload_progress", lambda _: Response(UPLOADED, media_type="text/event-stream")),
        Route("/login", service.access.log_in, methods=["POST"]),
    ]
    return Starlette(routes=table, exception_handlers={UserError: lambda _, error: refusal(400, str(error))})


async def _events_of(service: RaceService, job: Job, had: int) -> AsyncIterator[list[str]]:
    """A connection can stay open long after its tab has gone. So in the queue it is ended now and then, and only
    a tab that is still there opens another, and keeps its place."""
    told, renew_at = None, time.monotonic() + QUEUED_STREAM_SECONDS
    while True:
        job.unread_seconds = 0
        done, news = job.done, job.events[had:]
        had += len(news)
        waiting = None if done else service.queue.waiting_message(job)
        if waiting and waiting != told:
            news.append(message_event("waiting", told := waiting))
        yield news
        if done or (waiting and time.monotonic() > renew_at):
            return
        await asyncio.sleep(POLL_SECONDS)


def _event_stream(batches: AsyncIterator[list[str]]) -> Response:
    """Each message is a JSON list of events. The first is empty, and says at once that the stream is open."""

    async def messages() -> AsyncIterator[str]:
        yield "[]"
        async for batch in batches:
            # Cut from the back: a player stops reading at an end event, and Stop may have put a second after it.
            for end in reversed(range(len(batch), 0, -CHUNK_EVENTS)):
                yield f"[{','.join(batch[max(end - CHUNK_EVENTS, 0) : end])}]"

    empty = ServerSentEvent("[]", sep="\n")
    return EventSourceResponse(messages(), sep="\n", ping=KEEP_ALIVE_SECONDS, ping_message_factory=lambda: empty)


def _events_had(request: Request) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", had := request.query_params.get("from", "0")):
        raise UserError("from must be a number of events.")
    return int(had)


def _plotly(_: Request) -> Response:
    script, headers = _packed_plotly(), {"cache-control": "max-age=86400", "content-encoding": "gzip"}
    chunks = (script[start : start + CHUNK_BYTES] for start in range(0, len(script), CHUNK_BYTES))
    return StreamingResponse(chunks, media_type="text/javascript", headers=headers)


@cache
def _packed_plotly() -> bytes:
    return gzip.compress(assets.plotly_script().encode(), compresslevel=6)
