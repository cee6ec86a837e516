"""The `api` command."""

import gc
import logging
import os
import re
import signal
from typing import Annotated

from core import UserError
from core.models.spec import PairSpec
from demo.cli import terminal
from demo.cli.options import fast_model_flags, flag, with_flags
from demo.server.network import is_loopback
from demo.view import wording


@with_flags(spec=fast_model_flags)
def api(
    spec: PairSpec,
    host: Annotated[str, flag("host", "Serving", "The address to bind. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "Serving", "0 takes any free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, flag("api-key", "Serving", "Clients must send this as a bearer token.")] = None,
    max_requests: Annotated[int, flag("max-requests", "Serving", "Running and waiting at once.", min=1)] = 64,
    grace_seconds: Annotated[int, flag("grace-seconds", "Serving", "To finish in, after SIGTERM.", min=0)] = 25,
) -> None:
    """Serve the models to your own tools, with OpenAI's API."""
    api_key = os.environ.get("DRAFTRACE_API_KEY") if api_key is None else api_key  # Click skips an empty variable
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise UserError("--api-key is empty, or isn't ASCII with no spaces. Give another key, or leave it out.")
    if not (api_key or is_loopback(host)):
        raise UserError(f"With --host {host!r:.80}, other machines could use the models. Give --api-key too.")

    from demo.api.server import ApiServer, listen

    listen(host, port).close()  # a port in use is reported before the minutes that loading may take
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report)
    gc.freeze()  # or a full collection walks all that torch imported, in the middle of someone's answer
    server = ApiServer(pair, host, port, api_key, max_requests, grace_seconds)
    log, handler = logging.getLogger("demo.api"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with terminal.checking_output(essential=False):
        terminal.say(f"Ready: {wording.models(pair.setup)} · {wording.hardware(pair.setup)}")
        terminal.say(f"The API is at {server.url}", "bold")
        server.serve_until_stopped()
