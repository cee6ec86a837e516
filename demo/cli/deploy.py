"""The `deploy` command."""

import tempfile
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from core import UserError
from core.models.spec import PairSpec
from demo.cli import terminal
from demo.cli.options import model_flags, with_flags
from demo.cli.serve import read_record


@with_flags(spec=model_flags)
def deploy(
    space: Annotated[str, Argument(metavar="OWNER/NAME", help="The Space to create or update.")],
    spec: PairSpec,
    records: Annotated[list[Path] | None, Argument(metavar="[RECORD]...", help="Races, for --static.")] = None,
    static: Annotated[bool, Option("--static", help="Publish recorded races as a free Static Space.")] = False,
    private: Annotated[bool, Option("--private", help="Make the Space private.")] = False,
    hardware: Annotated[str | None, Option(help="Such as cpu-basic or cpu-upgrade.")] = None,
    publish_models: Annotated[
        bool, Option("--publish-models", help="Upload the converted models, so that restarts needn't convert.")
    ] = False,
    dry_run: Annotated[Path | None, Option(metavar="DIR", help="Only write what would be uploaded.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite a repository that isn't Draftrace's.")] = False,
) -> None:
    """Create or update a Hugging Face Space."""
    from demo.deploy import bundle
    from demo.deploy.publish import Publisher, check_names

    if Path(space).is_file():  # the records came first
        if not records or records[-1].is_file():
            raise UserError(f"Name the Space too: deploy OWNER/NAME --static {space}")
        space, records = records[-1].as_posix(), [Path(space), *records[:-1]]
    check_names(space, hardware)
    if static != bool(records):
        raise UserError("--static and records go together: deploy OWNER/NAME --static race.json")
    if static and (hardware or publish_models):
        raise UserError("A Static Space runs no models. Leave out --hardware and --publish-models.")
    races = [read_record(file) for file in records or []]
    published = bundle.published_spec(space, spec) if publish_models else spec

    def write(folder: Path) -> None:
        if static:
            bundle.write_static(folder, races)
        else:
            bundle.write_app(folder, published, preload=not (publish_models and private))

    if dry_run:
        write(dry_run)
        terminal.say(f"Wrote {dry_run}. Nothing was uploaded.")
        return
    with tempfile.TemporaryDirectory() as folder, terminal.showing_progress() as report:
        write(Path(folder))
        publisher = Publisher(private, force, report)
        publisher.claim_space(space, static, hardware)
        if publish_models:
            publisher.publish_models(spec, published)
        address = publisher.address(space)
        # Said at once: a secret can't be read back, and the build may yet fail.
        if not static and (secret := publisher.set_secret(space)):
            terminal.warn(f"Presenter link, keep it to yourself: {address}/?{urlencode({'presenter': secret})}")
        publisher.upload_space(space, Path(folder), static)
    terminal.say(f"The Space is running: {address}", "bold")
    if publish_models and private:
        terminal.say("The models are private too. Add a read token to the Space's secrets, as HF_TOKEN.")
    if not static and not publish_models:
        terminal.say("Each restart converts the models again. Add --publish-models to skip that.")
