"""Prompt files as people save them: text, JSON Lines and CSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from core.errors import UserError

PROMPT_NAMES = ("prompt", "prompts", "turns", "question", "instruction", "text", "input")  # in order of preference
GROUP_NAMES = ("group", "category")
NO_GROUP = "ungrouped"
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
TITLE_ROWS = 5  # how far down a CSV file's header may be


class Prompt(NamedTuple):
    text: str
    group: str = NO_GROUP
    line: int = 0


class LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_prompts(file: Path) -> list[Prompt]:
    try:
        return parse_prompts(file.read_bytes(), file.name)
    except OSError as error:
        raise UserError(f"Can't read {file}: {error.strerror}. Give a .txt, .jsonl or .csv file of prompts.") from None


def parse_prompts(content: bytes, name: str) -> list[Prompt]:
    suffix = Path(name).suffix.lower()
    try:
        text = re.sub(r"\r\n?", "\n", _decode(content)).lstrip("\ufeff").removesuffix("\x1a")
        if suffix in (".csv", ".tsv"):
            prompts = list(_from_csv(text))
        elif suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
            prompts = list(_from_json(text))
        else:
            prompts = [Prompt(line.strip(), line=number) for number, line in enumerate(text.split("\n"), 1)]
    except LineError as error:
        raise UserError(f"{name}, {error}") from None
    prompts = [prompt for prompt in prompts if prompt.text.strip()]
    if not prompts:
        raise UserError(f"{name} holds no prompts. Write one on each line.")
    return prompts


def _decode(content: bytes) -> str:
    encoding = next((encoding for mark, encoding in MARKS if content.startswith(mark)), "utf-8")
    even, odd = content[::2].count(0), content[1::2].count(0)
    if encoding == "utf-8" and abs(even - odd) > len(content) / 8:  # UTF-16 without its mark
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _looks_western(content):
            line = content[: error.start].decode(encoding, "replace").count("\n") + 1
            raise LineError(line, "its encoding is unclear. Save the file as UTF-8.") from None
        text = content.decode("cp1252")
    if "\0" in text:
        line = text[: text.index("\0")].count("\n") + 1
        raise LineError(line, "this is binary data. Save the prompts as text, JSON Lines or CSV.")
    return text


def _looks_western(content: bytes) -> bool:
    """Excel's plain CSV: a sprinkling of accents and quotes, and nothing that reads as UTF-8."""
    is_partly_utf8 = not content.decode("utf-8", "ignore").isascii()
    return not is_partly_utf8 and not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", content)


def _from_json(text: str) -> Iterator[Prompt]:
    """Objects one after another, as JSON Lines has them, or in one list."""
    decoder, position, line = json.JSONDecoder(object_pairs_hook=tuple), 0, 1
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too deeply nested")
            raise LineError(line, f"this isn't valid JSON ({problem}). Put one whole object on each line.") from None
        for item in value if isinstance(value, list) else [value]:
            yield _from_object(item, line)
        line += text.count("\n", found.start(), position)


def _from_object(item: Any, line: int) -> Prompt:
    if isinstance(item, str):
        return Prompt(item, line=line)
    names, values = zip(*item, strict=True) if item and isinstance(item, tuple) else ((), ())
    column, group_column = _find(names, PROMPT_NAMES, line), _find(names, GROUP_NAMES, line)
    text = None if column is None else values[column]
    if isinstance(text, list) and text:  # Spec-Bench's turns
        text = text[0]
    if not isinstance(text, str):
        raise LineError(line, 'there is no prompt text. Write {"prompt": "…"} or {"turns": ["…"]}.')
    group = None if group_column is None else values[group_column]
    return Prompt(text, _group(group), line)


def _from_csv(text: str) -> Iterator[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, header_line, header = _find_header(text)
    column, group_column = _find(header, PROMPT_NAMES, header_line), _find(header, GROUP_NAMES, header_line)
    assert column is not None
    for line, row in _rows(text, delimiter, strict=True, spaced=len(header) > 1):
        if line <= header_line or row == header:
            continue
        if len(header) == 1:  # with one column, a delimiter can only be part of the text
            row = [delimiter.join(row)]
        if any(cell.strip() for cell in row[len(header) :]) or len(row) <= column:
            raise LineError(
                line,
                f"it has {len(row)} cells and the header {len(header)}. Quote any prompt that holds {delimiter!r}.",
            )
        group = row[group_column] if group_column is not None and group_column < len(row) else None
        yield Prompt(row[column], _group(group), line)


def _find_header(text: str) -> tuple[str, int, list[str]]:
    candidates = []
    for delimiter in ",;\t|":
        for _, (line, row) in zip(range(TITLE_ROWS), _rows(text, delimiter, strict=False), strict=False):
            if _find(row, PROMPT_NAMES, line) is not None:
                candidates.append((delimiter, line, row))
    if not candidates:
        raise LineError(1, "no column is called prompt. Add a header row, such as: group,prompt")
    # A title such as "Prompts" has fewer cells than the header under it.
    return max(candidates, key=lambda candidate: sum(bool(cell.strip()) for cell in candidate[2]))


def _rows(text: str, delimiter: str, strict: bool, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Rows that aren't blank, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise LineError(line, 'a quotation mark is not closed. Write one inside a quoted cell twice: "".') from None


def _find(names: Any, wanted: tuple[str, ...], line: int) -> int | None:
    plain = [name.strip().strip('"').casefold() for name in names]
    for name in wanted:
        if plain.count(name) > 1:
            raise LineError(line, f"two fields are called {name}. Rename or remove one.")
        if name in plain:
            return plain.index(name)
    return None


def _group(value: Any) -> str:
    return ("" if value is None else str(value)).strip().encode(errors="replace").decode() or NO_GROUP
