"""The socket, and starting and stopping."""

import asyncio
import signal
import socket
import time
from types import FrameType

import uvicorn

from core import UserError
from core.models.pair import Pair
from demo.api.middleware import around
from demo.api.monitor import Monitor
from demo.api.routes import make_app
from demo.server.network import in_url

CLOSING_SECONDS = 10  # for the step under way to end, and each client to be told


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: not even a name
        raise UserError(f"Can't listen on {host!r:.80}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, a small chunk may wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class ApiServer(uvicorn.Server):
    def __init__(
        self, pair: Pair, host: str, port: int, api_key: str | None, max_requests: int, grace_seconds: int = 0
    ) -> None:
        """After a SIGTERM, the requests under way have `grace_seconds` to finish."""
        self.monitor, self._grace_seconds, self._deadline = Monitor(), grace_seconds, 0.0
        app = make_app(pair, self.monitor, max_requests, grace_seconds + CLOSING_SECONDS)
        app.add_middleware(around, api_key, self.monitor)
        # Uvicorn's access log is off, since a URL may hold a prompt.
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", access_log=False)
        config.timeout_graceful_shutdown = grace_seconds + CLOSING_SECONDS
        super().__init__(config)
        self._listener = listen(host, port)
        self.url = f"http://{in_url(host)}:{self._listener.getsockname()[1]}/v1"

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C, or a second signal, ends the answers at once."""
        self._deadline = time.monotonic() + self._grace_seconds * (sig == signal.SIGTERM and not self.should_exit)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.ensure_future(super().shutdown(sockets))  # it closes the port, and waits for the answers
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.wait([closing], timeout=0.1)
        for exchange in self.monitor.open:
            exchange.cancel()
        await closing
