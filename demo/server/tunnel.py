"""The public link.

We open Gradio's tunnel ourselves. Launched with `share=True`, Gradio serves another page, whose scripts come from
a CDN, and keeps to itself why a tunnel failed.
"""

import socket
import time

import httpx
from gradio import networking, tunneling
from gradio.exceptions import ChecksumMismatchError

from core import UserError
from demo.server.config import Config
from demo.server.network import is_everywhere

CHECK_TRIES = 5  # a new link may answer 404 or 502 for its first seconds
CHECK_PAUSE_SECONDS = 2.0


def open_tunnel(config: Config, port: int) -> str:
    try:
        url = networking.setup_tunnel(
            local_host="127.0.0.1" if is_everywhere(config.host) else config.host,
            local_port=port,
            share_token=config.token(f"tunnel from {socket.gethostname()}:{port}"),  # the link is a hash of this
            share_server_address=None,
            share_server_tls_certificate=None,
        )
    except Exception as error:  # it downloads a program and runs it, which can fail in any way
        raise UserError(why_no_tunnel(error)) from error
    address = httpx.URL(url)
    if address.host.endswith(".gradio.live"):
        address = address.copy_with(scheme="https")
    return str(address).rstrip("/") + "/"


def why_no_tunnel(error: Exception) -> str:
    said = " ".join(str(each) for each in (error, error.__cause__) if each) or type(error).__name__
    reason = " ".join(said.split())[-600:].rstrip(".") + "."
    if isinstance(error, ChecksumMismatchError):
        return f"The tunnel's program came damaged. Delete {tunneling.BINARY_PATH}, and start again."
    if isinstance(error, OSError | httpx.HTTPError):  # from fetching or starting the program
        return (
            f"{reason} An antivirus or a firewall may have blocked the tunnel's program. Allow it, or download "
            f"{tunneling.BINARY_URL} and save it as {tunneling.BINARY_PATH}."
        )
    return reason


def check_public_page(config: Config) -> str | None:
    """Fetch our own page as the room will. Returns what is wrong with it, if anything is."""
    for _ in range(CHECK_TRIES):
        if not (problem := _fetch(f"{config.public_url}")):
            break
        time.sleep(CHECK_PAUSE_SECONDS)
    return problem


def _fetch(url: str) -> str | None:
    try:
        response = httpx.get(url, timeout=10)
    except httpx.HTTPError as error:
        return f"it can't be reached ({error or type(error).__name__})"
    if response.is_error:
        return f"it answers {response.status_code} {response.reason_phrase}"
    return None if "x-draftrace" in response.headers else "another page answers there, such as the Wi-Fi's login"
