"""Starting and stopping the whole server."""

import asyncio
import io
import socket
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from starlette.middleware import Middleware

from core import UserError
from demo import assets
from demo.server.config import Config
from demo.server.gate import Gate
from demo.server.network import can_listen_on, in_url, is_everywhere, on_space, room_url, without_proxies
from demo.server.race_endpoint import EVENTS, GradioQueue
from demo.server.routes import CHUNK_BYTES
from demo.server.service import RaceService
from demo.server.tunnel import open_tunnel
from demo.server.worker import Status
from demo.ui.page import build_page, head, theme


class Server(ExitStack):
    """Serves from the moment it is made, while the models load behind it, until it is closed."""

    def __init__(self, config: Config, announce: Callable[[Status], None] = lambda _: None) -> None:
        super().__init__()
        if not can_listen_on(config.host):  # Gradio would try a hundred ports, for five seconds each
            raise UserError(f"Can't serve on {config.host}: this machine has no such address. Choose another --host.")
        self.config, self.service = config, RaceService(config, announce)
        self.tunnel_problem: str | None = None
        with ExitStack() as opened:  # Ctrl-C may come at any point
            opened.callback(self.service.close)
            self._page = build_page(self.service)
            opened.callback(self._page.close, verbose=False)
            try:
                self.url = self._launch()
            except OSError as error:
                place = f"{config.host}, port {config.port or 7860}"
                raise UserError(f"Can't serve on {place}: it is taken, or reserved. Choose another --port.") from error
            opened.callback(self._uvicorn.servers[0].get_loop().call_soon_threadsafe, self._hang_up)
            if config.share and not on_space():
                try:
                    config.public_url = open_tunnel(config, self._page.server_port)
                except UserError as error:
                    self.tunnel_problem = str(error)
            config.public_url = config.public_url or room_url(config.host, self._page.server_port)
            self.push(opened.pop_all())

    def _hang_up(self) -> None:
        """Uvicorn would wait for open streams, and a watcher's never ends."""
        for listening in self._uvicorn.servers:
            listening.close()
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()

    def _launch(self) -> str:
        config = self.config
        queue = GradioQueue(self._page)
        with without_proxies(), redirect_stdout(io.StringIO()):  # we say where the page is ourselves
            _, url, _ = self._page.launch(
                server_name="0.0.0.0" if is_everywhere(config.host) else in_url(config.host),
                server_port=config.port,
                root_path=urlsplit(config.public_url or "").path.rstrip("/") or None,
                share=False,  # see server/tunnel.py
                auth=config.auth,
                theme=theme(),
                head=head(),
                favicon_path=assets.ASSETS / "icon.svg",
                app_kwargs={"middleware": [Middleware(Gate, service=self.service, queue=queue)]},
                max_threads=config.limits.queue + EVENTS,
                max_file_size=config.limits.upload_bytes,
                prevent_thread_lock=True,
                footer_links=[],
                ssr_mode=False,  # it breaks auth and CSS on Spaces
                run_history=False,
                enable_monitoring=False,
                mcp_server=False,
                state_session_capacity=256,
            )
        self._uvicorn: Any = self._page.server
        if is_everywhere(config.host) and ":" in config.host:
            self._listen_on_ipv6_too()
        # Connections inherit this. Left to itself, the system holds megabytes for a client that doesn't read.
        for listener in (each for listening in self._uvicorn.servers for each in listening.sockets):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
        return url

    def _listen_on_ipv6_too(self) -> None:
        """Given `::`, uvicorn would shut out IPv4, which is what the QR code and most of a room's phones have."""
        uvicorn, loop = self._uvicorn, self._uvicorn.servers[0].get_loop()
        protocol = partial(uvicorn.config.http_protocol_class, uvicorn.config, uvicorn.server_state, {})
        listening = loop.create_server(protocol, "::", self._page.server_port)
        uvicorn.servers.append(asyncio.run_coroutine_threadsafe(listening, loop).result())
