"""The rows of each kind of file. A row's fields are named as `field_name` spells them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from core.errors import Notice
from core.prompts.names import ASKING, LISTS
from core.prompts.prompt import FIELD, FileError, Row

TWICE = object()  # stands for the value of a name that a row uses twice
DELIMITERS = ",;\t|"
TITLE_ROWS = 12  # how far down a table's header may be
HEADING = re.compile(r"[\w#.:()-]*( [\w#.:()-]+){0,2}")  # three words at most, and no sentence
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
ROLES = {"human": "user", "prompter": "user", "developer": "system"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "chatbot", "bot", "ai"), "assistant")
BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?:#|//).*)++")  # people leave commas and comments between JSON's lines
PARQUET_BATCH = 16  # few, since one repeated value can unpack to any size


class Cell(str):
    """A table's text, which may spell out a list in JSON."""


class Named(dict[str, Any]):
    """An object, with its names as `field_name` spells them."""

    __slots__ = ("written",)
    written: list[tuple[str, Any]]


class HeaderRow(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


@lru_cache  # every row spells the same few names
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"\ufeff').casefold())


def text_rows(text: str) -> Iterator[Row]:
    return (Row(line.strip(), number) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def json_rows(text: str) -> Iterator[Row]:
    """Values one after another, as JSON Lines has them, or the items of one list."""
    decoder, position, line = json.JSONDecoder(object_pairs_hook=_named), 0, 1
    while (start := _next_value(text, position)) < len(text):
        is_first = position == 0
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _invalid_json(error, text, start, line) from None
        if is_first and _next_value(text, position) == len(text):
            items = (Row(item, number, "item") for number, item in enumerate(items_of(value), 1))
            yield from items if items_of(value) else [Row(value, line, is_whole_file=True)]
        else:
            yield from (Row(item, line) for item in items_of(value) or [value])
        line += text.count("\n", start, position)


def _next_value(text: str, position: int) -> int:
    gap = BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _invalid_json(error: Exception, text: str, start: int, line: int) -> FileError:
    if not isinstance(error, json.JSONDecodeError):
        return FileError("this JSON is nested too deeply, or holds a huge number. Remove that.", f"line {line}")
    if text[error.pos : error.pos + 1] in ("]", "}") and text[: error.pos].rstrip().endswith(","):
        comma = text.count("\n", 0, text.rindex(",", 0, error.pos)) + 1
        return FileError(f"JSON allows no comma before {text[error.pos]}. Remove it.", f"line {comma}")
    if text[start:].partition("\n")[0].strip() in ("[", "{"):  # one value laid out over many lines
        return FileError(f"this isn't valid JSON ({error.msg}). Mend it there.", f"line {error.lineno}")
    return FileError(f"this isn't valid JSON ({error.msg}). Put one whole object on each line.", f"line {line}")


def items_of(value: Any) -> list[Any]:
    """A list's items, unless they are the turns of one conversation."""
    return value if isinstance(value, list) and not is_conversation(value) else []


def is_conversation(value: Any) -> bool:
    """A sender or a role beside a prompt, as in {"from": "Ana", "prompt": "Hi"}, makes no turn."""
    if not isinstance(value, list) or not value or not isinstance(turn := value[0], dict):
        return False
    if "parts" in turn or {"role", "content"} <= turn.keys() or {"from", "value"} <= turn.keys():
        return not any(name in turn for name in ASKING)
    has_role = any(field_name(str(turn.get(key))) in (*ROLES, *ROLES.values()) for key in ROLE_KEYS)
    return has_role and any(key in turn for key in CONTENT_KEYS)


def table_rows(text: str, headings: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, headings)
    names = [field_name(cell) for cell in header.cells]
    first_needed = min(place for place, name in enumerate(names) if name in headings)
    for line, cells in _cells(text, header.delimiter, strict=True, spaced=len(names) > 1):
        if line <= header.line or cells == header.cells:
            continue
        if len(names) == 1:  # with one column, a delimiter can only be part of the text
            cells = [header.delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]) or len(cells) <= first_needed:
            raise FileError(
                f"it has {len(cells)} cells and the header {len(names)}. "
                f"Quote any prompt that holds {header.delimiter!r}.",
                f"line {line}",
            )
        cells += [""] * (len(names) - len(cells))
        named = [
            (name or f"column {n}", Cell(cell)) for n, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        ]
        yield Row(_named(named), line)


def _find_header(text: str, headings: Collection[str]) -> HeaderRow:
    """The first row that names a prompt's column, unless it is a title such as "Prompts" above the real one."""
    found = [
        HeaderRow(line, cells, delimiter)
        for delimiter in DELIMITERS
        for line, cells in islice(_cells(text, delimiter, strict=False), TITLE_ROWS)
        if any(field_name(cell) in headings for cell in cells)
    ]
    if not found:
        top = text.strip().partition("\n")[0][:80]
        advice = Notice("Add a header row, such as group,prompt, or name the column with ", FIELD, ".")
        raise FileError(Notice(f"no column is called {next(iter(headings))} in {top!r}. ", advice), "line 1")
    found.sort(key=lambda header: (header.line, -len(header.cells)))
    first, lower = found[0], [header for header in found if header.line > found[0].line]
    filled = [cell for cell in first.cells if cell.strip()]
    if len(filled) == 1 and (len(first.cells) > 1 or field_name(filled[0]) != "prompt"):
        for header in lower:
            is_wider = sum(bool(cell.strip()) for cell in header.cells) > 1
            could_be = is_wider or field_name(filled[0]) in LISTS
            if could_be and all(HEADING.fullmatch(cell.strip()) for cell in header.cells):
                return header
    return first


def _cells(text: str, delimiter: str, strict: bool, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Rows that aren't blank, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        problem = 'a quotation mark is not closed. Write one inside a quoted cell twice: "".'
        raise FileError(problem, f"line {line}") from None


def parquet_rows(content: bytes, limit: int, too_large: FileError) -> Iterator[Row]:
    import pyarrow  # large, and seldom needed
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        values = sum(group.column(column).num_values for group in groups for column in range(group.num_columns))
        if max(values, sum(group.total_byte_size for group in groups)) > limit:
            raise too_large
        number = size = 0
        for batch in file.iter_batches(PARQUET_BATCH, use_threads=False):
            if (size := size + batch.nbytes) > limit:
                raise too_large
            for value in batch.to_pylist():
                number += 1
                yield Row(_named(value.items()), number, "row")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FileError(
            f"this isn't a whole Parquet file ({error}). Download it again; in a git clone, run `git lfs pull`."
        ) from None


def _named(fields: Iterable[tuple[str, Any]]) -> Named:
    named = Named()
    named.written = list(fields)
    for name, value in named.written:
        name = field_name(name)
        named[name] = TWICE if name in named else value
    return named


def as_written(value: Any) -> Any:
    """With its names as the file spells them, as a JSON Schema needs. A table's cell may hold JSON."""
    if isinstance(value, dict):
        return {name: as_written(each) for name, each in (value.written if isinstance(value, Named) else value.items())}
    if isinstance(value, Cell):
        with suppress(ValueError):  # a decimal comma counts only where it can't be one between thousands
            return json.loads(re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", value.strip()))
        return str(value)
    return list(map(as_written, value)) if isinstance(value, list) else value
