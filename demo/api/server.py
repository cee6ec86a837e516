"""The socket, and starting and stopping."""

import socket

import uvicorn

from core import UserError
from core.models.pair import Pair
from demo.api.access import AccessCheck
from demo.api.routes import SHUTDOWN_SECONDS, make_app
from demo.api.workers import Workers
from demo.server.network import in_url


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: not even a name
        raise UserError(f"Can't listen on {host!r:.80}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, a small chunk may wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class ApiServer(uvicorn.Server):
    def __init__(self, pair: Pair, host: str, port: int, api_key: str | None, max_requests: int) -> None:
        self.workers = Workers(pair, max_requests)
        app = make_app(pair, self.workers)
        app.add_middleware(AccessCheck, api_key=api_key)
        # There is no access log, since a URL may hold a prompt.
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", access_log=False)
        config.timeout_graceful_shutdown = SHUTDOWN_SECONDS
        super().__init__(config)
        self._listener = listen(host, port)
        self.url = f"http://{in_url(host)}:{self._listener.getsockname()[1]}/v1"

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.workers.stop()  # or uvicorn would wait for every answer to end
        await super().shutdown(sockets)
