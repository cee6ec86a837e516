"""The folder of converted models. An entry is either whole or absent."""

import hashlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from core.errors import UserError
from core.progress import Progress, Report

FORMAT = 1
# Raised when conversions get better, while older ones still open. Those without one may have lost their generation
# config, and don't say whether a model's own code was used.
EDITION = 2
MANIFEST = "draftrace.json"
RENAME_PAUSES = (0.1, 0.5, 2, 5, 10)  # seconds


def store_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "draftrace"
    return Path(os.environ.get("DRAFTRACE_CACHE") or default).expanduser()


@dataclass(frozen=True)
class Entry:
    folder: Path

    @classmethod
    def of(cls, identity: str, variant: str) -> "Entry":
        readable = re.sub(r"[^\w.-]", "_", Path(identity.split("@")[0]).name)[:60]
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return cls(store_root() / "models" / f"{readable}-{variant}-{digest}")

    @property
    def manifest(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    def is_whole(self, only: tuple[str, ...] | None = None) -> bool:
        """Damaged weights would load without complaint and talk nonsense, so every byte is checked."""
        manifest = self.manifest
        try:
            files = [(name, sum_) for name, sum_ in manifest["files"].items() if not only or name in only]
            return manifest["format"] == FORMAT and all(_checksum(self.folder / name) == sum_ for name, sum_ in files)
        except (KeyError, AttributeError, OSError):
            return False

    def build(self, write: Callable[[Path], None], about: dict[str, Any], report: Report) -> None:
        """Have `write` fill a staging folder, and move it into place only once it is complete."""
        staging = self.folder.with_name(f"{self.folder.name}.partial")
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with self._lock(report):
                if self.manifest.get("edition") == EDITION and self.is_whole():  # another process got there first
                    return
                try:
                    shutil.rmtree(staging, ignore_errors=True)
                    staging.mkdir()
                    write(staging)
                    files = {file.name: _checksum(file) for file in sorted(staging.iterdir()) if file.is_file()}
                    manifest = {"format": FORMAT, "edition": EDITION, **about, "files": files}
                    (staging / MANIFEST).write_text(json.dumps(manifest, indent=1))
                    shutil.rmtree(self.folder, ignore_errors=True)
                    _move(staging, self.folder)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
        except OSError as error:
            advice = "Give it room and permission, or set DRAFTRACE_CACHE to another folder."
            raise UserError(f"Can't write to {self.folder.parent}: {error.strerror or error}. {advice}") from error

    def remove(self) -> None:
        try:
            with FileLock(self._lock_file, timeout=0):
                shutil.rmtree(self.folder)
        except Timeout:
            raise UserError(f"{self.folder.name} is being written. Stop that process first.") from None
        except OSError as error:
            raise UserError(f"Can't remove {self.folder}: {error.strerror}. Is it read-only, or in use?") from error

    @property
    def _lock_file(self) -> Path:
        return self.folder.with_name(f"{self.folder.name.removesuffix('.partial')}.lock")

    def _lock(self, report: Report) -> Any:
        lock = FileLock(self._lock_file)
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            report(Progress("Waiting for another process that is converting the same model"))
            return lock.acquire()


def entries() -> list[Entry]:
    return [Entry(folder) for folder in sorted(store_root().glob("models/*")) if folder.is_dir()]


def compiled_folder() -> Path:
    """Where the fused pass's machine code is kept."""
    return store_root() / "compiled"


def remove_compiled() -> None:
    shutil.rmtree(compiled_folder(), ignore_errors=True)


def _move(staging: Path, folder: Path) -> None:
    """Windows won't rename a folder while a virus scanner is reading one of its new files."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            staging.rename(folder)
            return
        time.sleep(pause)
    staging.rename(folder)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
