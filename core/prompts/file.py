"""A whole prompt file, and the note that says how it was read."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import chardet

from core.errors import UserError
from core.prompts import formats
from core.prompts.prompt import FileError, Prompt, Row
from core.prompts.reader import BLANK, Reader

MAX_BYTES = 64_000_000  # once unpacked; the whole of Alpaca takes 22 MB as JSON
MAX_ROWS = 200_000
MAX_PARTS = 1_000_000  # lines, or JSON's brackets: counted first, since tiny ones take minutes and gigabytes to parse
FIELD_BYTES = 64  # what even an empty field costs
SHOWN_CHARACTERS = 240
SHOWN_FIELDS = 12
CERTAIN = ("ASCII", "UTF-8", "UTF-8-SIG", "UTF-16", "UTF-32")  # chardet names the last two only by their marks
FENCED = re.compile(r"\A(\s*+)```\w*(\n.*\n)```\s*\Z", re.DOTALL)  # as copied from a chat or a README
TOO_LARGE = (
    f"it is past the limit of {MAX_BYTES // 10**6} MB unpacked, {MAX_ROWS:,} rows and {MAX_PARTS:,} lines "
    "(in JSON, opening brackets). Save a part of it."
)


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    note: str  # the fields and encoding that were read, what was left out, and the first prompt: plain text

    @classmethod
    def read(cls, file: Path, field: str | None = None, every_row: bool = False) -> Self:
        content = _content(file, "a .txt, .jsonl, .json, .csv or .parquet file of prompts")
        return cls.parse(content, file.name, field, every_row)

    @classmethod
    def parse(cls, content: bytes, name: str, field: str | None = None, every_row: bool = False) -> Self:
        """`field` names the field that holds the prompt, or several, with commas between them.

        With `every_row`, a row that is skipped or faulty stays among the prompts, with its `problem`.
        """
        reader = Reader(field, every_row)
        try:
            rows, saved_as = _rows(_unpacked(content), name, reader)
            rows = list(islice(rows, MAX_ROWS + 1))  # counted before the slower work on each
            if len(rows) > MAX_ROWS:
                raise FileError(TOO_LARGE)
            rows = list(_within_limits(each for row in rows for each in reader.split(row)))
            found = list(map(reader.prompt, rows))
            prompts = [prompt for prompt in found if not prompt.problem]
            if reader.errors and not (every_row and prompts):
                raise reader.errors[0]
        except FileError as error:
            raise UserError(name, error.message) from None
        if not prompts and reader.skipped.keys() - {BLANK}:
            raise UserError(f"{name} holds no prompts of text alone. {_skipped(reader)} Remove those parts.")
        if not prompts:
            raise UserError(f"{name} holds no prompts. Write one on each line.")
        return cls(found if every_row else prompts, _note(f"{name} ({saved_as})", prompts, reader, every_row))


def read_prompts(file: Path) -> list[Prompt]:
    """For Draftrace's own files. Whoever reads a person's file shows them `PromptFile.note`."""
    return PromptFile.read(file).prompts


def read_text(file: Path) -> str:
    """A person's text file, however it was saved."""
    try:
        return _decoded(_unpacked(_content(file, "a text file")))[0]
    except FileError as error:
        raise UserError(file.name, error.message) from None


def _content(file: Path, wanted: str) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Can't read {file}: {error.strerror}. Give {wanted}.") from None


def _unpacked(content: bytes) -> bytes:
    if content.startswith(b"\x1f\x8b") and len(content) <= MAX_BYTES:
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(f"it can't be unpacked ({error}). Download or pack it again.") from None
    if len(content) > MAX_BYTES:
        raise FileError(TOO_LARGE)
    return content


def _within_limits(rows: Iterable[Row]) -> Iterator[Row]:
    """What a list's prompts share counts for each of them."""
    repeated = 0
    for count, row in enumerate(rows, 1):
        repeated += sum(FIELD_BYTES + len(str(field.value)) for field in row.value if field.shared)
        if count > MAX_ROWS or repeated > 2 * MAX_BYTES:
            raise FileError(TOO_LARGE)
        yield row


def _rows(content: bytes, name: str, reader: Reader) -> tuple[Iterable[Row], str]:
    """The file's rows, and a few words on how it was saved."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet" or content[:4] == content[-4:] == b"PAR1":
        return formats.parquet_rows(content, MAX_BYTES, too_large=FileError(TOO_LARGE)), "Parquet"
    text, encoding = _decoded(content)
    if (fenced := FENCED.match(text)) and "\n```" not in fenced[2]:
        text = fenced[1] + fenced[2]
    is_table = suffix in (".csv", ".tsv") and bool(text.strip())
    is_json = not is_table and (suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*+(\[\s*+)?\{\s*+"', text))
    if sum(map(text.count, "{[" if is_json else "\n")) > MAX_PARTS:
        raise FileError(TOO_LARGE)
    if is_table:
        return formats.table_rows(text, reader.headings), encoding
    return formats.json_rows(text) if is_json else formats.text_rows(text), encoding


def _decoded(content: bytes) -> tuple[str, str]:
    era = chardet.EncodingEra.MODERN_WEB  # on short files, the DOS and Mac code pages only cause wrong guesses
    encoding = chardet.detect(content, max_bytes=MAX_BYTES, encoding_era=era)["encoding"]
    if encoding is None:
        raise FileError("this is binary data. Save it as text, or prompts as JSON Lines, CSV or Parquet.")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FileError(f"this isn't {encoding}, as the rest is. Save the file as UTF-8.", f"line {line}") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if encoding.upper() in CERTAIN:
        return text, encoding.upper().removesuffix("-SIG")
    return text, f"{encoding}, by its look; if letters are wrong, save it as UTF-8"


def _note(file: str, prompts: list[Prompt], reader: Reader, every_row: bool) -> str:
    first = prompts[0]
    source = f"from {_listed(reader.read)}" if reader.read else f"one {first.counted_in} each"
    source += f", grouped by {_listed(reader.grouped_by)}" if reader.grouped_by else ""
    source += f", with predictions from {_listed(reader.predicted_by)}" if reader.predicted_by else ""
    sentences = [f"Read {len(prompts):,} prompt{'s' * (len(prompts) > 1)} in {file}, {source}."]
    if carried := reader.carried if every_row else {}:
        sentences.append(f"Rows keep their own {_listed(carried)}.")
    used = reader.read | reader.grouped_by | reader.predicted_by | carried
    if unread := [path for path in reader.seen if path and path not in used]:
        sentences.append(f"Not read: {_listed(unread)}.")
    if reader.skipped:
        sentences.append(_skipped(reader))
    if reader.dropped_answers:
        sentences.append("Each conversation ends at its last user turn.")
    if followed := sum(bool(prompt.follow_ups) for prompt in prompts):
        sentences.append(f"Follow-up turns in {followed:,}.")
    turns = [f"{turn.role}: {turn.content}" for turn in first.messages] if len(first.messages) > 1 else [first.text]
    shown = _shortened(" / ".join(turns)).replace("\n", "↵")
    # JSON can spell half a character, which no page or terminal could be sent.
    return f"{' '.join(sentences)}\nThe first: {shown}".encode(errors="replace").decode()


def _skipped(reader: Reader) -> str:
    return " ".join(
        f"Skipped {len(places):,} {why}, starting at {places[0]}." for why, places in reader.skipped.items()
    )


def _listed(fields: Iterable[str]) -> str:
    names = [name[:40] for name in fields]
    more = len(names) - SHOWN_FIELDS
    return ", ".join(names[:SHOWN_FIELDS]) + (f" and {more:,} more" if more > 0 else "")


def _shortened(text: str) -> str:
    """The end is kept too, since that is where a missing input or context would show."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
