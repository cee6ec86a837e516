"""What has been measured of this machine, kept between starts."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import TypeAdapter

from core.models.store.conversions import store_root

MAX_AGE_SECONDS = 30 * 24 * 3600  # drivers, firmware and power settings change under the same processor's name

T = TypeVar("T")


def remembered(
    key: object, measure: Callable[[], T], kind: Any, for_good: bool = False, keep: Callable[[T], bool] = bool
) -> T:
    """The measurement stored under this key, or a new one if that is absent, old or not a whole `kind`.

    A new one is stored if `keep` approves. One made `for_good` always is, and never expires.
    """
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    file = store_root() / ("choices" if for_good else "measurements") / f"{name}.json"
    adapter: TypeAdapter[T] = TypeAdapter(kind)
    with suppress(OSError, ValueError, RecursionError):
        content, age = file.read_bytes(), time.time() - file.stat().st_mtime
        stored = adapter.validate_json(content, strict=True)
        # A default must not pass for a measurement, so every field has to come from the file.
        if json.loads(adapter.dump_json(stored)) == json.loads(content) and (for_good or abs(age) < MAX_AGE_SECONDS):
            return stored
    measured = measure()
    if for_good or keep(measured):
        with suppress(OSError):  # a read-only cache only means measuring again next time
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(adapter.dump_json(measured))
    return measured


def forget_measurements() -> None:
    shutil.rmtree(store_root() / "measurements", ignore_errors=True)
