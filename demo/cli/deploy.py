"""The `deploy` command."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from core import Settings, UserError
from core.models.spec import PairSpec
from core.models.store.source import local_folder
from core.racing.contenders import Duel, contender
from demo.cli import serve, terminal
from demo.cli.options import duel_flags, flag, model_flags, with_flags

NEEDS_TOKEN = "To load a private or gated model, the Space needs a read token among its secrets, as HF_TOKEN."


@with_flags(spec=model_flags, duel=duel_flags)
def deploy(
    space: Annotated[str, Argument(metavar="OWNER/NAME", help="The Space to create or update.")],
    spec: PairSpec,
    duel: Duel,
    records: Annotated[list[Path] | None, Argument(metavar="[RECORD]...", help="Races, for --static.")] = None,
    static: Annotated[bool, Option("--static", help="Publish the races, or else the tour, as a free Space.")] = False,
    private: Annotated[bool, Option("--private", help="Make the Space private.")] = False,
    hardware: Annotated[str | None, Option(help="Such as cpu-basic or cpu-upgrade.")] = None,
    publish_models: Annotated[bool, Option("--publish-models", help="Upload the converted models too.")] = False,
    public_models: Annotated[bool, Option("--public-models", help="Let private or local models go public.")] = False,
    auth: Annotated[str | None, flag("auth", "Secrets", "USER:PASSWORD, asked of every visitor.")] = None,
    presenter_secret: Annotated[str | None, flag("presenter-secret", "Secrets", "By default, a random one.")] = None,
    dry_run: Annotated[Path | None, Option(metavar="DIR", help="Only write what would be uploaded.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite a repository that isn't Draftrace's.")] = False,
    title: serve.TitleFlag = None,
    examples: serve.ExamplesFlag = None,
    field: serve.ExampleFieldFlag = None,
    loop: serve.LoopFlag = False,
) -> None:
    """Create or update a Hugging Face Space."""
    from demo.deploy import bundle, models, publish

    publish.check_names(space, hardware)
    if records and not static:
        raise UserError("Records go with --static: deploy OWNER/NAME --static race.json")
    if static and (hardware or publish_models or auth or examples or loop or duel != Duel()):
        raise UserError("A Static Space runs no models and has no login. It takes --title, --private and --force.")
    if auth and not re.fullmatch(r"[^:]+:.+", auth):
        raise UserError("--auth must be USER:PASSWORD, with neither part empty.")
    if publish_models and (needy := [name for name in duel if contender(name).precision]):
        raise UserError(
            f"The lane {needy[0]} converts the original model, and a published one has only its own precision. "
            "Leave out --publish-models, or choose another lane."
        )
    title, races = serve.check_title(title), [serve.read_record(file) for file in records or []]
    page = bundle.Page(title, serve.read_examples(examples, field, serve.LIMITS, Settings()), loop, *duel)
    # For each repository of published models, the model that it holds.
    target, draft = bundle.model_repositories(space)
    originals = {target: spec.target} | ({draft: spec.draft} if spec.draft else {}) if publish_models else {}
    with TemporaryDirectory() as scratch, terminal.showing_progress() as report, ExitStack() as stack:
        # 1. What must be private. A conversion is no more public than its original, or than its Space.
        publisher = None if dry_run else stack.enter_context(publish.Publisher(force, report).explaining(space))
        hidden = publisher.inspect(space, list(originals)) if publisher else set()
        if private or space in hidden:
            hidden |= {space, *originals}
        for name, original in originals.items():
            if name not in hidden and not public_models and (why := publish.why_not_public(original)):
                hidden.add(name)
                terminal.warn(f"The converted {original} goes to {name}, which will be private, because {why}.")

        # 2. The files, and a list of what they tell.
        folder = dry_run or Path(scratch)
        if static:
            contents = bundle.write_static(folder, title, races)
        else:
            used = replace(spec, target=target, draft=spec.draft and draft) if originals else spec
            preloads = [name for name in originals if name not in hidden] if originals else _preloads(used)
            contents = bundle.write_app(folder, used, page, preloads)
        files = dict(zip(originals, models.convert(spec, report) if publisher and originals else [], strict=False))
        for name in originals if space in hidden else originals.keys() - hidden:
            contents.append(f"The converted {originals[name]}, in {name}: {', '.join(files.get(name, ['its files']))}")
        terminal.warn(f"For {space}, this {'stays private' if space in hidden else 'becomes PUBLIC'}:")
        terminal.warn(*(f"  - {line}" for line in contents), *[NEEDS_TOKEN] * bool(hidden - {space}))
        if not publisher:
            return terminal.say(f"Wrote {dry_run}. Nothing was uploaded. A Space that is private already stays so.")

        # 3. The upload. The secrets go before the app, which must never run without its login.
        publisher.claim_space(space, static, hardware, space in hidden)
        for name in files:
            publisher.publish_model(name, files[name], name in hidden)
        address, secrets = publisher.address(space), {"auth": auth, "presenter_secret": presenter_secret}
        if not static and (secret := publisher.set_secrets(space, secrets, terminal.warn)):
            terminal.warn(f"Presenter link, keep it to yourself: {address}?{urlencode({'presenter': secret})}")
        publisher.upload_space(space, folder, static)
    terminal.say(f"The Space is running: {address}", "bold")
    if not static and not publish_models:
        terminal.say("Each restart converts the models again. Add --publish-models to skip that.")


def _preloads(spec: PairSpec) -> list[str]:
    from demo.deploy import publish

    lines = []
    for name in dict.fromkeys(filter(None, (spec.target, spec.draft))):
        if local_folder(name):
            raise UserError(f"A Space can't read the folder {name}. Add --publish-models to upload its conversion.")
        if why := publish.why_not_public(name):
            terminal.warn(f"The Space will download {name} each time it starts, because {why}. {NEEDS_TOKEN}")
        else:
            lines.append(publish.preload(name))
    return lines
