"""The output folder of a distillation, and the state that lets a killed one go on.

People share that folder, so nothing in it tells a prompt: the state has only digests, counts and places in the
prompt file. The tokens of prompts and answers lie in the user's own cache, until the draft is saved.
"""

import hashlib
import json
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from core.errors import Notice, Setting, UserError
from core.models.store.conversions import store_root

FORMAT = 2
OWN_FOLDER = ".distill"
ANOTHER = Notice("choose another ", Setting("out"), ".")


class Workspace:
    def __init__(self, out: Path, recipe: dict[str, Any]) -> None:
        """Claim `out`, or take up the run with the same recipe that is in it."""
        self.out, self.own = out, out / OWN_FOLDER
        self._home = store_root() / "distill" / f"{out.name[:60]}-{digest(str(out))[:8]}"
        try:
            if out.exists() and not self.own.is_dir() and any(out.iterdir()):
                raise UserError(f"{out} holds files that `distill` didn't write. Move them, or ", ANOTHER)
            self.own.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.own / "lock")
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another `distill` is writing to {out}. Wait for it, or ", ANOTHER) from None
        except OSError as error:
            raise UserError(f"Can't use {out}: {error.strerror}. Make it writable, or ", ANOTHER) from None
        try:
            self.state = self._read({name: digest(value) for name, value in recipe.items()})
        except UserError:
            self.close()
            raise
        self._began = time.monotonic() - self.state["seconds"]

    @property
    def work(self) -> Path:
        """Answers and checkpoints. The name is new for each round, so that no other's can be taken for them."""
        return self._home / str(self.state.get("work"))

    @property
    def seconds(self) -> float:
        """Time spent, over all starts."""
        return float(time.monotonic() - self._began)

    def forget(self, *names: str) -> None:
        """It lasts from the next note on."""
        self.state = {name: value for name, value in self.state.items() if name not in names}

    def note(self, **facts: Any) -> None:
        self.state |= facts | {"seconds": self.seconds}
        write_whole(self.own / "state.json", lambda file: file.write(json.dumps(self.state).encode()))

    def new_work(self) -> None:
        self.drop_work()
        self.state["work"] = secrets.token_hex(4)
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.work.mkdir()
        except OSError as error:
            raise UserError(f"Can't write to {self._home}: {error.strerror}. Set DRAFTRACE_CACHE.") from None

    def drop_work(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def save_model(self, *parts: Any) -> None:
        """A kill while it writes leaves an earlier round's draft whole."""
        staging = self.own / "saving"
        shutil.rmtree(staging, ignore_errors=True)
        for part in parts:
            part.save_pretrained(staging)
        (self.out / "README.md").unlink(missing_ok=True)  # the card of that earlier draft
        for file in staging.iterdir():
            if file.is_dir():
                shutil.rmtree(self.out / file.name, ignore_errors=True)
            file.replace(self.out / file.name)
        staging.rmdir()

    def close(self) -> None:
        self._lock.release()

    def _read(self, recipe: dict[str, str]) -> dict[str, Any]:
        file = self.own / "state.json"
        if not file.exists():
            return {"format": FORMAT, "recipe": recipe, "seconds": 0.0}
        try:
            state = dict(json.loads(file.read_bytes()))
            if state["format"] not in (1, FORMAT):
                raise UserError(f"A newer Draftrace wrote {file}. Upgrade, or ", ANOTHER)
            earlier = {name: digest(each) if state["format"] == 1 else each for name, each in state["recipe"].items()}
        except (OSError, ValueError, TypeError, KeyError):
            raise UserError(f"{file} is damaged. Restore it, or ", ANOTHER) from None
        # A state that the first release wrote lacks the recipe's later entries.
        if changed := [name for name, value in recipe.items() if earlier.get(name, value) != value]:
            raise UserError(
                f"{self.out} holds a distillation with other {' and '.join(changed)}. "
                "Repeat its command to go on with it, or ",
                ANOTHER,
            )
        return state | {"recipe": recipe}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def write_whole(file: Path, write: Callable[[BinaryIO], object]) -> None:
    """A kill leaves the old file or the new one, never part of either."""
    partial = file.with_name(f"{file.name}.partial")
    with partial.open("wb") as stream:
        write(stream)
    partial.replace(file)
