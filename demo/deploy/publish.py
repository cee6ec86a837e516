"""Creating, filling and following a Space through huggingface-hub."""

import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceHardware, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError

from core import UserError
from core.models.store.hub import SMALL_FILE
from core.models.store.source import local_folder, weight_files
from core.progress import Progress, Report
from demo.deploy.bundle import TAG, model_repositories
from demo.deploy.models import MODEL_FILE
from demo.flags import as_variable

APP_FILE = re.compile(r"(core|demo|assets)/.+|app\.py|requirements\.txt|index\.html")
POLL_SECONDS = 5.0
STALE_POLLS = 6  # the stage may still be the last deployment's for this long
BUILD_SECONDS = 45 * 60
PRESENTER_SECRET = "DRAFTRACE_PRESENTER_SECRET"
SECRETS = (PRESENTER_SECRET, "DRAFTRACE_AUTH", "DRAFTRACE_API_KEY", "HF_TOKEN")


def check_names(space: str, hardware: str | None) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]{0,80}", space, re.ASCII) or re.search(r"--|\.\.|[.-]$|\.git$", space):
        raise UserError(f"{space!r} is no Space's name. Write OWNER/NAME, with letters, digits and single dashes.")
    known = [each.value for each in SpaceHardware]
    if hardware is not None and hardware not in known:
        raise UserError(f"No hardware is called {hardware!r}. Choose from {', '.join(known)}.")


def why_not_public(name: str) -> str | None:
    """None only for a model that anyone is known to be able to download."""
    if local_folder(name):
        return "it is a folder of your own"
    try:
        return "it is gated" if HfApi(token=False).model_info(name, timeout=20).gated else None
    except (HfHubHTTPError, HFValidationError) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 404
        return "it is private, or doesn't exist" if status < 429 else f"the Hub answered {status}"
    except (httpx.TransportError, OfflineModeIsEnabled):
        return "the Hub can't be reached to ask about it"


def preload(name: str) -> str:
    """The line of a Space's card that has its build, which has no token, fetch this model.

    It names every file that loading reads, since the app may not be allowed to write beside what the build fetched,
    and no other, since a repository may hold gigabytes of other formats.
    """
    files = [sibling.rfilename for sibling in HfApi(token=False).model_info(name).siblings or []]
    return f"{name} {','.join(sorted({*filter(SMALL_FILE.fullmatch, files), *weight_files(files)}))}"


class Publisher:
    def __init__(self, force: bool, report: Report) -> None:
        self._force, self._report = force, report
        self._token = get_token() or ""
        if not self._token:
            raise UserError("You are not logged in to Hugging Face. Run `hf auth login`, with a token that can write.")
        self._api = HfApi(token=self._token)

    def inspect(self, space: str, models: list[str]) -> set[str]:
        """Check, before anything is written, that these repositories are ours. Returns those that are private."""
        found = {name: self._info(name, "space" if name == space else "model") for name in (space, *models)}
        for name, info in found.items():
            if info and not _is_ours(info) and not self._force:
                raise UserError(f"{name} exists, and Draftrace didn't make it. Choose another name, or add --force.")
        return {name for name, info in found.items() if info and info.private}

    def claim_space(self, space: str, static: bool, hardware: str | None, private: bool) -> None:
        sdk = "static" if static else "gradio"
        created = self._claim(space, "space", private, space_sdk=sdk, space_hardware=hardware)
        if hardware and not created:
            self._api.request_space_hardware(space, SpaceHardware(hardware))
        for name in model_repositories(space) if private else []:  # an earlier deployment may have published them
            if (info := self._info(name, "model")) and _is_ours(info):
                self._claim(name, "model", private=True)

    def publish_model(self, name: str, files: dict[str, Path | bytes], private: bool) -> None:
        self._claim(name, "model", private)
        self._report(Progress(f"Uploading a converted model to {name}"))
        # An earlier model's chat template or code would be loaded with this one.
        self._commit(name, "model", files, MODEL_FILE, "Publish converted model")

    def set_secrets(self, space: str, settings: dict[str, str | None], warn: Callable[[str], None]) -> str | None:
        """Returns the presenter's secret if it was set. A Space that has one keeps it."""
        given = {as_variable(name): value for name, value in settings.items() if value}
        # Anyone can read a Space's variables, and one with a secret's name also stops it from starting.
        variables = self._api.get_space_variables(space)
        exposed = {name: variables[name].value for name in SECRETS if name in variables}
        values = exposed | given
        if PRESENTER_SECRET not in {*given, *self._api.get_space_secrets(space)}:
            values[PRESENTER_SECRET] = secrets.token_urlsafe(16)
        for name, value in values.items():
            self._api.add_space_secret(space, name, value)
        for name in exposed:
            self._api.delete_space_variable(space, name)
            warn(f"{name} was a public variable of the Space. It is now a secret, but change its value.")
        return values.get(PRESENTER_SECRET)

    def address(self, space: str) -> str:
        """A private Space opens only in its page on the Hub, which passes a query on to it."""
        info = self._api.space_info(space)
        return f"{info.host}/" if info.host and not info.private else f"{self._api.endpoint}/spaces/{space}"

    def upload_space(self, space: str, folder: Path, static: bool) -> None:
        """Replace the Space's app in one commit, and wait until it runs."""
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        self._report(Progress(f"Uploading to {space}"))
        self._commit(space, "space", files, APP_FILE, "Deploy")
        if not static:
            self._follow_build(space)

    def _commit(self, name: str, kind: str, files: Mapping[str, Path | bytes], ours: re.Pattern[str], why: str) -> None:
        """Of the paths that `ours` matches, only `files` remain."""
        stale = set(filter(ours.fullmatch, self._api.list_repo_files(name, repo_type=kind))) - set(files)
        changes = [*map(CommitOperationDelete, sorted(stale)), *map(CommitOperationAdd, files, files.values())]
        self._api.create_commit(name, changes, commit_message=why, repo_type=kind)  # type: ignore[arg-type]

    def _info(self, name: str, kind: str) -> Any:
        try:
            return self._api.repo_info(name, repo_type=kind)
        except RepositoryNotFoundError:
            return None

    def _claim(self, name: str, kind: str, private: bool, **options: Any) -> bool:
        """Make sure that a repository exists, and never make it public. Returns whether it is new."""
        if not (info := self._info(name, kind)):
            self._api.create_repo(name, repo_type=kind, private=private, **options)
            # Marked at once, so that a deployment that breaks off can be repeated without --force.
            sdk = f"sdk: {options['space_sdk']}\n" if kind == "space" else ""
            card = CommitOperationAdd("README.md", f"---\n{sdk}tags: [{TAG}]\n---\n".encode())
            self._api.create_commit(name, [card], commit_message="Start", repo_type=kind)
            return True
        if private and not info.private:
            self._api.update_repo_settings(name, private=True, repo_type=kind)
        return False

    def _follow_build(self, space: str) -> None:
        self._report(Progress("Waiting for the Space to build"))
        page = f"{self._api.endpoint}/spaces/{space}"
        try:
            for _ in range(STALE_POLLS):
                runtime = self._api.wait_for_space(space, timeout=BUILD_SECONDS, poll_interval=POLL_SECONDS)
                time.sleep(POLL_SECONDS)
        except TimeoutError:
            raise UserError(f"The files are uploaded, but the Space is still building. Follow it at {page}") from None
        if runtime.stage != "RUNNING":
            detail = self._hidden(str(runtime.raw.get("errorMessage") or "no reason given"))[-600:]
            raise UserError(f"The files are uploaded, but the Space is at {runtime.raw['stage']}: {detail}\nSee {page}")

    def _hidden(self, text: str) -> str:
        return text.replace(self._token, "[token]")

    @contextmanager
    def explaining(self, name: str) -> Iterator[Self]:
        """Turns the Hub's refusals into advice."""
        try:
            yield self
        except HfHubHTTPError as error:
            advice = {
                401: "Hugging Face didn't accept your token. Run `hf auth login` with a new one.",
                402: "Your Hugging Face plan doesn't allow this: a Space that runs on a CPU needs a paid plan. "
                "Upgrade, or publish recorded races for free with `deploy --static`.",
                403: f"Your token may not write to {name}. Use one with write access, and an owner that you belong to.",
            }.get(error.response.status_code)
            said = self._hidden(f"The Hub answered {error.response.status_code}: {error.server_message}. Try again.")
            raise UserError(advice or said) from None
        except (httpx.TransportError, OfflineModeIsEnabled):
            raise UserError("The Hub can't be reached. Check the network, and deploy again.") from None


def _is_ours(info: Any) -> bool:
    card_tags = (info.card_data.get("tags") if info.card_data else None) or []
    return TAG in [*card_tags, *(info.tags or [])]
