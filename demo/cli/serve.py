"""Serving the page: the program's default, and the `replay` command."""

import os
import re
import signal
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import segno
from typer import Argument, Option

from core import Record, Settings, UserError
from core.decoding.schema import json_rule
from core.errors import Notice
from core.models.spec import AUTO_DRAFT, PRESETS, PairSpec, choose_models
from core.models.store.hub import DownloadError
from core.progress import Progress
from core.prompts import Prompt
from core.racing.contenders import Duel
from demo.cli import terminal
from demo.cli.options import decoding_flags, duel_flags, flag, model_flags, read_and_describe, with_flags
from demo.cli.race import print_race
from demo.server.config import Config, Limits
from demo.server.network import on_space
from demo.server.worker import Status, load_for
from demo.ui.conversation import brought_by
from demo.view import wording
from demo.view.standalone import export_html

if TYPE_CHECKING:
    from demo.launch import Server

LIMITS = Limits()
TITLE_CHARACTERS = 120
MOST_EXAMPLES = 100
WITHOUT_A_TUNNEL = "This machine is still served. With --host 0.0.0.0, so is the room's own network."

TitleFlag = Annotated[str | None, flag("title", "Page", "Your own title for the page.")]
ExamplesFlag = Annotated[Path | None, flag("examples", "Page", "Your own examples: any prompt file.")]
ExampleFieldFlag = Annotated[str | None, flag("field", "Page", "The examples' field that holds the prompt.")]
LoopFlag = Annotated[bool, flag("loop", "Page", "Play the examples unattended, as at a booth.", True)]


def serving_flags(
    host: Annotated[str | None, flag("host", "Serving", "The address to bind. By default, loopback.")] = None,
    port: Annotated[int | None, flag("port", "Serving", "By default, from 7860.", min=1, max=65535)] = None,
    share: Annotated[bool, flag("share", "Serving", "Open a public link, with a QR code.", True)] = False,
    auth: Annotated[str | None, flag("auth", "Serving", "USER:PASSWORD, asked of every visitor.")] = None,
    watch_only: Annotated[bool, flag("watch-only", "Serving", "Visitors may only watch.", True)] = False,
    presenter_secret: Annotated[str | None, flag("presenter-secret", "Serving", "By default, a random one.")] = None,
    public_url: Annotated[str | None, flag("public-url", "Serving", "The address of your own proxy.")] = None,
    title: TitleFlag = None,
    queue_size: Annotated[int, flag("queue-size", "Limits", "Races that may wait.", min=1)] = LIMITS.queue,
    limit_prompt: Annotated[int, flag("limit-prompt", "Limits", "Characters.", min=1)] = LIMITS.prompt_characters,
    limit_tokens: Annotated[int, flag("limit-tokens", "Limits", "New tokens.", min=1)] = LIMITS.new_tokens,
    limit_request: Annotated[int, flag("limit-request", "Limits", "Bytes.", min=1)] = LIMITS.request_bytes,
    limit_upload: Annotated[int, flag("limit-upload", "Limits", "Bytes.", min=1)] = LIMITS.upload_bytes,
    limit_seconds: Annotated[float, flag("limit-seconds", "Limits", "For a visitor's race.")] = LIMITS.seconds,
) -> Config:
    user, _, password = (auth or "").partition(":")
    if auth and not (user and password):
        raise UserError("auth must be USER:PASSWORD, with neither part empty.")
    if not 0 < limit_seconds < float("inf"):
        raise UserError(f"limit-seconds must be a number above 0, not {limit_seconds}.")
    if public_url and not re.fullmatch(r"https?://[^/?#\s]+(/[^?#\s]*)?", public_url):
        raise UserError(f"public-url must look like https://example.org/demo, not {public_url[:80]!r}.")
    if public_url and share:
        raise UserError("--share opens a public link of its own. Leave it out, or leave out --public-url.")
    limits = Limits(limit_prompt, limit_tokens, limit_request, limit_upload, queue_size, limit_seconds)
    login, url = (user, password) if auth else None, public_url and public_url.rstrip("/") + "/"
    host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if on_space() else "127.0.0.1")
    return Config({}, host, port, share, login, watch_only, presenter_secret or "", limits, check_title(title), url)


def check_title(title: str | None) -> str | None:
    title = " ".join((title or "").split())
    if len(title) > TITLE_CHARACTERS:
        raise UserError(f"The title has {len(title):,} characters, and {TITLE_CHARACTERS} fit. Shorten it.")
    if terminal.CONTROL.search(title):
        raise UserError("The title holds characters that aren't text. Type it again.")
    return title or None


def read_examples(file: Path | None, field: str | None, limits: Limits, settings: Settings) -> list[Prompt] | None:
    """Each is checked now, so that none is refused during a talk."""
    if not file:
        if field:
            raise UserError("--field names a field of your own file. Give that with --examples.")
        return None
    examples = read_and_describe(file, field)
    if len(examples) > MOST_EXAMPLES:
        raise UserError(f"{file.name} has {len(examples):,} prompts, and the page takes {MOST_EXAMPLES}. Keep fewer.")
    for example in examples:
        try:
            if schema := limits.check(example.messages, brought_by(example), settings)[1].schema:
                json_rule(schema)
        except UserError as error:
            raise UserError(f"{file.name}, {example.place}: ", error.message) from None
    return examples


@with_flags(config=serving_flags, spec=model_flags, settings=decoding_flags, duel=duel_flags)
def serve(
    config: Config,
    spec: PairSpec,
    settings: Settings,
    duel: Duel,
    offer: Annotated[str, flag("offer", "Serving", "More pairs to switch to: presets, or TARGET+DRAFT.")] = "",
    examples: ExamplesFlag = None,
    field: ExampleFieldFlag = None,
    loop: LoopFlag = False,
) -> None:
    """Serve the page. This is the default command."""
    specs = [spec, *(_offered(name, spec) for name in map(str.strip, offer.split(",")) if name)]
    if loop and len(specs) > 1:
        terminal.warn("A booth has no presenter, so nobody can switch to the pairs of --offer.")
    config.pairs = {_pair_name(each): partial(load_for, each, duel) for each in specs}
    config.defaults, config.loop = settings, loop
    config.baseline, config.challenger = duel
    config.examples = read_examples(examples, field, config.limits, settings)
    _serve(config)


@with_flags(config=serving_flags)
def replay(
    file: Annotated[Path, Argument(help="A race saved as JSON.")],
    config: Config,
    html: Annotated[Path | None, Option(help="Write one self-contained HTML file, and don't serve.")] = None,
    text: Annotated[bool, Option("--text", help="Print the result, and don't serve.")] = False,
) -> None:
    """Play a saved race in the page, without any models."""
    config.recording = read_record(file, config.limits.upload_bytes)
    if text:
        print_race(config.recording)
    if html:
        terminal.write_file(html, export_html([config.recording], config.title))
    if not (text or html):
        _serve(config)


def read_record(file: Path, limit: int = LIMITS.upload_bytes) -> Record:
    try:
        with file.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise UserError(f"Can't read {file}: {error.strerror}. Give a race saved as JSON.") from None
    if len(content) > limit:
        raise UserError(f"{file} is larger than {limit:,} bytes. If it really is a race, raise --limit-upload.")
    return Record.from_json(content)


def _offered(name: str, spec: PairSpec) -> PairSpec:
    """A mistyped model is refused now, and not when the presenter switches to it."""
    from core.models.store.prepare import inspect_model  # slow to import

    target, plus, draft = name.partition("+")
    models = choose_models(None, target, draft or None) if plus else choose_models(name, None, None)
    for model in (each for each in models if plus and each and each != AUTO_DRAFT):
        try:
            inspect_model(model)
        except DownloadError as error:  # the network may be back by then
            terminal.warn(Notice("--offer could not be checked. ", error.message))
        except UserError as error:
            raise UserError(f"--offer {name}: ", error.message) from None
    return replace(spec, target=models[0], draft=models[1])


def _pair_name(spec: PairSpec) -> str:
    presets = (name for name, preset in PRESETS.items() if preset[:2] == (spec.target, spec.draft))
    return next(presets, " + ".join(Path(name).name for name in (spec.target, spec.draft) if name))


def _serve(config: Config) -> None:
    from demo.launch import Server

    log = terminal.progress_log()

    def announce(status: Status) -> None:
        if status.state == "failed":
            terminal.warn(Notice("Error: ", status.message))
        elif status.setup:
            terminal.say(f"Ready: {wording.models(status.setup)} · {wording.hardware(status.setup)}")
        else:
            log(Progress(status.message))

    ending = threading.Event()
    with terminal.checking_output(essential=False), Server(config, announce) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: ending.set())
        print_links(config, server)
        if config.share and not (server.tunnel_problem or on_space()):
            threading.Thread(target=check_public_link, args=(config,), daemon=True).start()
        while not ending.wait(1):  # without a timeout, Windows would miss Ctrl-C
            pass


def print_links(config: Config, server: "Server") -> None:
    if on_space() and os.environ.get("DRAFTRACE_PRESENTER_SECRET"):  # its owner has the link, and its logs mustn't
        terminal.say(f"Draftrace is at {server.url}", "bold")
    else:
        terminal.say(f"Draftrace is at {config.presenter_link(server.url)}", "bold")
        if config.public_url and not on_space():
            terminal.say(f"From elsewhere: {config.presenter_link(config.public_url)}")
        role = "plays the loop: open it on the booth's screen" if config.loop else "makes you the presenter"
        terminal.say(f"A link with this secret {role}. Keep it to yourself.")
    if server.tunnel_problem:
        terminal.warn(f"The public link could not be opened. {server.tunnel_problem}")
        terminal.warn(WITHOUT_A_TUNNEL)
    if config.watch_url:
        terminal.say(f"Public link: {config.public_url}")
        terminal.say(f"Watch link:  {config.watch_url}")
        segno.make(config.watch_url, micro=False).terminal(compact=True, border=2)


def check_public_link(config: Config) -> None:
    from demo.server.tunnel import check_public_page

    if problem := check_public_page(config):
        terminal.warn(f"The public link doesn't work from here: {problem}. Try it on a phone before you rely on it.")
        terminal.warn(WITHOUT_A_TUNNEL)
    else:
        terminal.say("The public link works: this server fetched its own page through it.")
