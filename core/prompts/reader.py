"""Prompts from rows, and an account of what was read and what was left."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from core.conversation import Message
from core.decoding.settings import DecodingSettings
from core.errors import Notice, UserError
from core.prompts import names
from core.prompts.fields import Field, flatten
from core.prompts.formats import TWICE, as_written, field_name, is_conversation
from core.prompts.parts import named_parts, recognized_parts
from core.prompts.prompt import NO_GROUP, FileError, Prompt, Row
from core.prompts.turns import SkipError, as_history, as_text, as_turns, filled, list_in_cell

BLANK = "without a prompt"


class Reader:
    def __init__(self, field: str | None, every_row: bool) -> None:
        # Only answers take a row's own settings, but an example in the page has its schema.
        self._decoding = names.DECODING if every_row else {"response_format": "response_format"}
        self.errors: list[FileError] = []
        self.chosen = [field_name(name) for name in (field or "").split(",") if name.strip()]
        self.dropped_answers = False
        self.skipped: dict[str, list[str]] = defaultdict(list)  # the places, by the reason
        self.read: dict[str, None] = {}  # ordered sets of paths
        self.grouped_by: dict[str, None] = {}
        self.predicted_by: dict[str, None] = {}
        self.carried: dict[str, None] = {}  # ids and decoding fields, which only answering uses
        self.seen: dict[str, None] = {}
        self._groups: dict[str, str] = {}

    @property
    def headings(self) -> list[str]:
        """The names that mark a table's row as its header."""
        in_requests = [f"{request}.{name}" for request in names.REQUESTS for name in names.HEADINGS]
        return self.chosen or [*names.HEADINGS, "body", *in_requests]

    def split(self, row: Row) -> Iterator[Row]:
        """A row of fields for each prompt that `row` holds."""
        try:
            flattened = flatten(row.value, self.chosen)
            first = list(islice(flattened, 2))
            for number, fields in enumerate(chain(first, flattened), 1):
                yield Row(fields, number, "item") if row.is_whole_file and first[1:] else row._replace(value=fields)
        except (UserError, RecursionError) as error:
            raise _placed(error, row) from None

    def prompt(self, row: Row) -> Prompt:
        """Takes a row that `split` gave. One that is skipped has a `problem`."""
        fields: list[Field] = row.value
        self.seen.update((field.path, None) for field in fields if filled(field.value))
        blank = Prompt("", line=row.number, counted_in=row.counted_in, id=self._id(fields))
        try:
            parts = fields and (named_parts(fields, self.chosen) if self.chosen else recognized_parts(fields))
            messages, follow_ups = self._conversation(parts)
            others = [each for each in fields if each not in parts]
            group, prediction, request = self._group(fields), self._prediction(others), self._request(others)
            if not messages:
                raise SkipError(BLANK)
        except SkipError as why:
            self.skipped[str(why)].append(row.place)
            return replace(blank, problem=f"The file, {row.place}: a row {why} can't be answered.")
        except (UserError, RecursionError) as error:
            self.errors.append(_placed(error, row))
            return replace(blank, problem=Notice("The file", self.errors[-1].message))
        prompt = replace(blank, text=messages[-1].content, messages=tuple(messages), follow_ups=follow_ups)
        return replace(prompt, group=group, prediction=prediction, request=request)

    def _id(self, fields: list[Field]) -> str | int | None:
        for field in (field for name in names.IDS for field in fields if field.name == name and filled(field.value)):
            self.carried[field.path] = None
            return field.value if type(field.value) is int else str(field.value)
        return None

    def _request(self, fields: list[Field]) -> dict[str, Any]:
        request = {}
        for field in fields:
            name = self._decoding.get(re.sub(r"^generation_?config\.", "", field.name))
            if name and field.value not in (None, "") and field.value == field.value:  # pandas writes a gap as NaN
                self.carried[field.path] = None
                if name.startswith("max") and re.search(r"\d[.,]\d{3}", str(field.value)):
                    raise UserError(f"{field.path} is {field.value!s:.20}. Write it in digits alone.")
                is_text = name == "stop" and isinstance(field.value, str) and not field.value.startswith("[")
                request[name] = str(field.value) if is_text else as_written(_value(field))
        return request

    def _conversation(self, parts: list[Field]) -> tuple[list[Message], tuple[str, ...]]:
        self.read.update((part.path, None) for part in parts if part.path)
        parts = [part._replace(value=_value(part)) for part in parts]
        asked = [part for part in parts if part.name not in (*names.SYSTEM, *names.HISTORY)] or parts[:1]
        if not asked:
            return [], ()
        # One part may have turns. The others are texts, and join its last.
        question = next((part for part in asked if _has_turns(part)), asked[0])
        messages, follow_ups, dropped_answers = as_turns(question.value, question.path or "it")
        if not messages:
            return [], ()
        self.dropped_answers |= dropped_answers
        text = ""
        for part in asked:
            if len(asked) > 2 and part is not question and (choice := names.LETTERED.fullmatch(part.name)):
                gap = "\n" if names.LETTERED.fullmatch(asked[asked.index(part) - 1].name) else "\n\n"
                text += f"{gap}{(choice[1] or choice[2]).upper()}. {as_text(part.value, part.path)}"
            else:
                text += "\n\n" + (messages[-1].content if part is question else as_text(part.value, part.path))
        earlier = messages[:-1]
        for part in reversed([part for part in parts if part not in asked]):
            if part.name in names.HISTORY:
                opening = sum(message.role == "system" for message in earlier)
                earlier[opening:opening] = as_history(part.value, part.path)
            elif (system := Message(role="system", content=as_text(part.value, part.path))) not in earlier:
                earlier.insert(0, system)
        return [*earlier, Message(role="user", content=text.removeprefix("\n").removeprefix("\n"))], follow_ups

    def _prediction(self, fields: list[Field]) -> str:
        """A number by that name is some classifier's, and is left unread."""
        for field in fields:
            if field.name in names.PREDICTIONS and isinstance(_value(field), str | list) and filled(field.value):
                self.predicted_by[field.path] = None
                return DecodingSettings.parse(prediction=as_text(field.value, field.path)).prediction
        return ""

    def _group(self, fields: list[Field]) -> str:
        """Math, math and "MATH." are one group, spelled as it first was."""
        named = [field for field in fields if field.name in names.GROUPS and filled(field.value)]
        name = NO_GROUP
        if named:
            field = min(named, key=lambda field: (field.shared, names.GROUPS.index(field.name)))
            self.grouped_by[field.path] = None
            name = str(_value(field)).strip().encode(errors="replace").decode()
        return self._groups.setdefault(field_name(unicodedata.normalize("NFKC", name)).rstrip("."), name)


def _value(field: Field) -> Any:
    if field.value is TWICE:
        raise UserError(f"two fields are called {field.path}. Rename or remove one.")
    holds_turns = field.name in (*names.CONVERSATIONS, "turns", *names.HISTORY)
    return list_in_cell(field.value, field.path) if holds_turns else field.value


def _has_turns(part: Field) -> bool:
    return is_conversation(part.value) or (part.name in names.ASKING and not part.shared)


def _placed(error: Exception, row: Row) -> FileError:
    return FileError(getattr(error, "message", "it is nested too deeply. Flatten it."), row.place)
