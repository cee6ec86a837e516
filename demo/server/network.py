"""Where this server can be reached."""

import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

VIRTUAL = ("docker", "br-", "bridge", "veth", "virbr", "vmnet", "vmware", "vbox", "virtualbox", "utun", "tun", "wg")
ANYWHERE = "192.0.2.1"  # reserved for documentation, so only the default route leads there


def on_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_everywhere(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def can_listen_on(host: str) -> bool:
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, TypeError), socket.socket(family) as probe:  # TypeError: not even a name
            probe.bind((host, 0))
            return True
    return False


@contextmanager
def without_proxies() -> Iterator[None]:
    """Gradio fetches its own address as it starts, and has no option to do so directly."""
    usual = os.environ.get("no_proxy")
    os.environ["no_proxy"] = "*"
    try:
        yield
    finally:
        os.environ.pop("no_proxy")
        os.environ.update({} if usual is None else {"no_proxy": usual})


def room_url(host: str, port: int) -> str | None:
    """The address for those who aren't at this machine, if it listens for them."""
    if space := os.environ.get("SPACE_HOST"):
        return f"https://{space.split(',')[0]}/"
    if is_loopback(host):
        return None
    if is_everywhere(host):
        host = choose_address(_default_route(), _adapters()) or socket.gethostname()
    return f"http://{in_url(host)}:{port}/"


def choose_address(default_route: str | None, adapters: Iterable[tuple[str, str]]) -> str | None:
    """This machine's address on the room's network, given each adapter's name and address.

    That is the default route's, unless a VPN has taken it. A hotspot with no internet may have no such route.
    """
    usable = {
        address: name.lower().startswith(VIRTUAL) and "external" not in name.lower()  # Hyper-V's bridge to a real one
        for name, address in adapters
        if not is_loopback(address) and not ipaddress.ip_address(address).is_link_local
    }
    return min(usable, key=lambda address: (usable[address], address != default_route), default=None)


def _default_route() -> str | None:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((ANYWHERE, 9))  # for UDP this sends nothing: it only looks the route up
        return str(probe.getsockname()[0])
    return None


def _adapters() -> list[tuple[str, str]]:
    with suppress(OSError):
        up = {name for name, state in psutil.net_if_stats().items() if state.isup}
        return [
            (name, address.address)
            for name, addresses in psutil.net_if_addrs().items()
            for address in addresses
            if name in up and address.family == socket.AF_INET
        ]
    return []
