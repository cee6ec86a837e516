"""Uploads and downloads: one private folder, bounded in size, number and age.

Gradio's own file routes also fetch URLs and serve other folders, so they stay shut, and these answer in their place.
"""

import atexit
import json
import os
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gradio_client.utils import is_file_obj, strip_invalid_filename_characters
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from core import UserError
from demo.server.asgi import refusal

MOST_FILES, MOST_BYTES = 200, 256_000_000  # for all visitors together, and as much again for the presenter
KEPT_SECONDS = 4 * 3600
FILE_FIELDS = ("path", "orig_name", "size", "mime_type", "meta")
GONE = "That file is no longer on the server. Choose it again."


@cache
def private_folder() -> Path:
    """Gradio's components keep their files here too, and not in the folder that all of a machine's apps share."""
    folder = Path(tempfile.mkdtemp(prefix="draftrace-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["GRADIO_TEMP_DIR"] = str(folder)
    return folder


class Files:
    def __init__(self, upload_bytes: int) -> None:
        self.folder, self._upload_bytes = private_folder(), upload_bytes
        self._writing = threading.Lock()

    def holds(self, path: object) -> bool:
        """By the name alone: on Windows, even asking whether a path exists may contact another machine."""
        if not isinstance(path, str | Path) or ".." in Path(path).parts:
            return False
        return Path(path).is_relative_to(self.folder) and os.path.isfile(path)  # noqa: PTH113  (never raises)

    def checked_json(self, body: bytes) -> tuple[dict[str, Any], bytes]:
        """The fields of an event's body, and the body to pass on to Gradio.

        Gradio fetches whatever looks like a file, in any input, before our code sees it. So only our own files
        may be named, and without the URL that Gradio would prefer to their path.
        """

        def check_file(fields: dict[str, Any]) -> dict[str, Any]:
            if not is_file_obj(fields):  # a schema may have a property called path
                return fields
            if not self.holds(fields["path"]):
                raise UserError(f"{GONE} This server takes no files or URLs but its own uploads.")
            return {name: fields[name] for name in FILE_FIELDS if name in fields}

        try:
            fields = json.loads(body, object_hook=check_file)
            if isinstance(fields, dict):
                return fields, json.dumps(fields, ensure_ascii=False).encode()
        except UnicodeError:
            raise UserError("The request holds bytes that aren't valid text. Send it as UTF-8, or retype it.") from None
        except (ValueError, RecursionError):
            pass
        raise UserError("The request must be a JSON object.")

    def save(self, name: str, content: bytes, presenter: bool) -> Path:
        """Under a name that nobody can guess."""
        stem, suffix = os.path.splitext(str(strip_invalid_filename_characters(name)))  # noqa: PTH122
        theirs = self.folder / ("presenter" if presenter else "visitors")
        file = theirs / secrets.token_hex(16) / ((stem.strip(". ")[:40] or "file") + suffix[:10])
        with self._writing:
            self._sweep(theirs)
            try:
                file.parent.mkdir(parents=True)
                file.write_bytes(content)
            except OSError as error:
                raise UserError(f"The server can't store the file: {error.strerror}. Tell the presenter.") from None
        return file

    def read(self, path: Path) -> bytes:
        with suppress(OSError):
            if self.holds(path):
                return path.read_bytes()
        raise UserError(GONE)

    async def upload(self, request: Request, presenter: bool) -> Path:
        async with request.form(max_files=1, max_fields=4) as form:
            file = form.get("files")
            if not isinstance(file, UploadFile):
                raise UserError("Send one file, in a form field called files.")
            content = await file.read()
        if len(content) > self._upload_bytes:
            raise UserError(too_large(self._upload_bytes))
        return await run_in_threadpool(self.save, file.filename or "", content, presenter)

    def download(self, request: Request) -> Response:
        if not self.holds(path := request.path_params["path"]):
            return refusal(404, "There is no such file, or it has been cleaned up. Download it again.", request)
        # Always saved and never shown: an upload must not run as a page of this site.
        headers = {"x-content-type-options": "nosniff"}
        return FileResponse(path, headers=headers, media_type="application/octet-stream", filename=Path(path).name)

    def _sweep(self, folder: Path) -> None:
        """Make room for one more file. The oldest go first."""
        total = 0
        for number, file in enumerate(sorted(folder.glob("*/*"), key=os.path.getmtime, reverse=True), 1):
            total += file.stat().st_size
            if number >= MOST_FILES or total > MOST_BYTES or time.time() - file.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(file.parent, ignore_errors=True)  # Windows refuses while it is being downloaded


def too_large(limit: int) -> str:
    return f"That is more than the {limit / 1000:,.0f} kB this server takes. Send less."
