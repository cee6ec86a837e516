"""What the operator decides about serving."""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from core import Record, Settings, UserError
from core.conversation import Message, as_messages
from core.errors import Setting
from core.prompts import Prompt
from demo.server.worker import Loader
from demo.view.wording import count

KEY_ROUNDS = 100_000  # a watch link is public, and mustn't make the password cheap to guess


def schema_text(schema: object) -> str:
    return "" if schema is None else json.dumps(schema, ensure_ascii=False)


@dataclass(frozen=True)
class Limits:
    prompt_characters: int = 8000  # of a whole conversation; and, each apart, of a prediction and a schema
    new_tokens: int = 1024
    request_bytes: int = 128_000
    upload_bytes: int = 8 * 2**20  # which Gradio, refusing a file, calls 8.0 Mb
    queue: int = 16
    seconds: float = 90  # for a visitor's race, or the work on their file

    def check(self, prompt: Any, values: Any, defaults: Settings) -> tuple[tuple[Message, ...], Settings]:
        if not isinstance(prompt, str | list | tuple) or not isinstance(values, Mapping):
            raise UserError("Send the prompt as text or as a list of messages, and the settings as an object.")
        settings = self.settings(values, defaults)
        sent = as_messages(prompt, settings.system, settings.raw)
        characters = sum(len(message.content) for message in sent) + sum(map(len, settings.stop))
        if len(sent) == 1 and not settings.stop:
            self._check_length("The prompt", characters)
        whole = "The conversation, with its system message and stop texts,"
        self._check_length(whole, characters, "Shorten it, or start a new one.")
        return as_messages(prompt, may_be_blank=settings.raw), settings

    def settings(self, values: Mapping[str, Any], defaults: Settings) -> Settings:
        capped = {"max_new_tokens": min(defaults.max_new_tokens, self.new_tokens)}
        settings = Settings.parse(**defaults.model_dump() | capped | dict(values))
        if settings.max_new_tokens > self.new_tokens:
            most = count(self.new_tokens, "new token")
            raise UserError(f"This server generates at most {most}. Lower ", Setting("max_new_tokens"), ".")
        if settings.prompt_logprobs is not None:  # costly, and a record has no place for them
            raise UserError("A race doesn't score its prompt. Leave out ", Setting("prompt_logprobs"), ".")
        self._check_length("The prediction", len(settings.prediction))
        self._check_length("The schema", len(schema_text(settings.schema)))
        return settings

    def _check_length(self, what: str, size: int, advice: str = "Shorten it.") -> None:
        if size > (most := self.prompt_characters):
            raise UserError(f"{what} has {size:,} characters, and this server takes {most:,}. {advice}")


@dataclass
class Config:
    pairs: dict[str, Loader]  # the first is loaded at start; with none, the page only replays
    host: str = "127.0.0.1"
    port: int | None = None
    share: bool = False
    auth: tuple[str, str] | None = None
    watch_only: bool = False
    presenter_secret: str = ""  # empty: a random one
    limits: Limits = field(default_factory=Limits)
    title: str | None = None  # None: the page's own, as for `examples`
    public_url: str | None = None  # the operator's, or known once the server is up
    defaults: Settings = field(default_factory=Settings)
    baseline: str = "plain"
    challenger: str = "speculative"
    examples: list[Prompt] | None = None
    loop: bool = False  # a booth: the secret's holder plays the examples unattended, and nobody is the presenter
    recording: Record | None = None  # plays in place of the sample

    def __post_init__(self) -> None:
        self.host = self.host.strip("[]")
        self.presenter_secret = self.presenter_secret or secrets.token_urlsafe(16)

    def presenter_link(self, local_url: str) -> str:
        """A Space's page on the Hub opens for a private Space too, unlike its own address."""
        page = f"https://huggingface.co/spaces/{space}" if (space := os.environ.get("SPACE_ID")) else local_url
        return f"{page}?{urlencode({'presenter': self.presenter_secret})}"

    def token(self, purpose: str) -> str:
        """Derived from the operator's secrets, so that links and logins outlast a restart with the same ones."""
        return hmac.new(self._key, purpose.encode(errors="replace"), "sha256").hexdigest()[:24]

    @property
    def watch_url(self) -> str | None:
        token = f"?token={self.token('watch')}" if self.auth else ""
        return self.public_url and f"{self.public_url}watch{token}"

    @cached_property
    def _key(self) -> bytes:
        given = repr((self.auth, self.presenter_secret)).encode()
        return hashlib.pbkdf2_hmac("sha256", given, b"draftrace", KEY_ROUNDS)
