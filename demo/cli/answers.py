"""The output file of `run --prompts`, which is also all that a run needs to resume.

Each line begins with its row's id, and a digest of all that decides its answer. So the file itself tells which rows
are done, and whether it belongs to this job at all.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from core import UserError
from core.prompts import Prompt
from demo.cli import terminal


def line_head(row: Prompt, number: int, job: object) -> dict[str, Any]:
    turns = [(turn.role, turn.content) for turn in row.messages]
    described = json.dumps([row.id, number, turns, row.follow_ups, row.request, job], default=str)
    return {"id": number if row.id is None else row.id, "digest": hashlib.sha256(described.encode()).hexdigest()[:12]}


class AnswerFile:
    def __init__(self, file: Path, heads: list[dict[str, Any]]) -> None:
        """Open and lock the file. It stays as it is unless it is empty, or holds lines with these heads."""
        self._file, self.failed = file, dict[str, bool]()  # by digest, for each row that has a line
        if file.exists() and not file.is_file():
            raise UserError(f"{file} is no ordinary file. Give --out one such as answers.jsonl.")
        with terminal.writing(file):
            self._stream = file.open("a+b", buffering=0)
        self.close = self._stream.close
        try:
            if not lock_descriptor(self._stream.fileno(), blocking=False):
                raise UserError(f"Another run is writing to {file}. Wait for it, or choose another --out.")
            self._resume(heads)
        except BaseException:
            self.close()
            raise

    def add(self, line: dict[str, Any]) -> None:
        content = json.dumps(line).encode() + b"\n"
        with terminal.writing(self._file):
            while content:  # a disk that fills takes a part, and refuses the rest
                content = content[self._stream.write(content) :]
        self.failed[line["digest"]] = "error" in line

    def _resume(self, heads: list[dict[str, Any]]) -> None:
        foreign = UserError(
            f"{self._file} holds something other than answers to these prompts, by this model and with these settings. "
            "Repeat the command that wrote it, or choose another --out."
        )
        self._stream.seek(0)
        *whole, cut_short = self._stream.readall().split(b"\n")
        try:
            self.failed = {line["digest"]: "error" in line for line in map(json.loads, filter(bytes.strip, whole))}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise foreign from None
        # A kill can leave half a line. If that is all there is, it must begin as our first line does.
        opening = json.dumps(heads[0]).encode()[:-1]
        is_ours = self.failed or opening.startswith(cut_short[: len(opening)])
        if not is_ours or self.failed.keys() - {head["digest"] for head in heads}:
            raise foreign
        self._stream.truncate(self._stream.tell() - len(cut_short))
