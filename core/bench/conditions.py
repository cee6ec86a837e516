"""What a measurement ran on and with: enough to judge it, to compare it and to repeat it."""

import hashlib
import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from core.models.setup import Setup
from core.models.spec import PairSpec
from core.prompts import Prompt
from core.settings import Settings

# Settings by their keywords in Python. None is left out, and a tuple holds several values.
Flags = dict[str, Any]

PACKAGES = ("openvino", "openvino-genai", "nncf", "numba", "transformers", "torch")


@cache
def versions() -> dict[str, str]:
    """Draftrace's own is a digest of the library's source, since it is mostly run from a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    found = {"draftrace": _digest([file.read_text("utf-8") for file in files]), "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@dataclass(frozen=True)
class Conditions:
    setup: Setup
    settings: Settings
    prompts: list[Prompt]  # those that fit
    flags: Flags
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def prompts_digest(self) -> str:
        """The same for the same conversations and predictions, whatever their order and their file."""
        asked = [
            ([(turn.role, turn.content) for turn in each.messages], each.follow_ups, each.prediction)
            for each in self.prompts
        ]
        return _digest(sorted(asked))

    def as_json(self) -> dict[str, Any]:
        return {
            "setup": self.setup.model_dump(),
            "settings": self.settings.model_dump(),
            "created": self.created.isoformat(timespec="seconds"),
            "versions": self.versions,
            "prompts_digest": self.prompts_digest,
        }


def changed_settings(spec: PairSpec, settings: Settings) -> Flags:
    """The models' names, and whatever else differs from the defaults."""
    usual = asdict(PairSpec()) | Settings().model_dump() | {"target": None, "draft": None}
    given = asdict(spec) | settings.model_dump() | {"draft": spec.draft or "none"}
    return {name: value for name, value in given.items() if value != usual[name]}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]
