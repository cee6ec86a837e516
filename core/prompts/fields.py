"""A row, however it is nested, as a flat list of fields for each of its prompts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from core.errors import UserError
from core.prompts import names
from core.prompts.formats import field_name, is_conversation, items_of
from core.prompts.turns import filled


class Field(NamedTuple):
    path: str  # as the note and the setting `field` spell it, such as body.messages
    name: str  # what it counts as, such as messages
    value: Any
    shared: bool = False  # it stands beside a list of prompts, and goes with each


def flatten(row: Any, chosen: Sequence[str], path: str = "", shared: Sequence[Field] = ()) -> Iterator[list[Field]]:
    """`chosen` are the paths in the setting `field`."""
    if not isinstance(row, dict):
        yield [*shared, Field(path, "prompt", row)] if filled(row) else []
        return
    fields = list(_fields(row, chosen, path))
    if is_request := _is_request(fields):
        fields = [_in_a_request(field) for field in fields]
    listed = _list_of_prompts(fields, chosen, is_request)
    if listed is None:
        yield [*shared, *fields]
        return
    beside = [*shared, *(field._replace(shared=True) for field in fields if field is not listed)]
    for item in listed.value:
        yield from flatten(item, chosen, listed.path, beside)


def select(fields: list[Field], path: str) -> list[Field]:
    """The fields that a chosen path means: those with this path, or else those whose path ends so."""
    return [each for each in fields if each.path == path] or [each for each in fields if each.path.endswith(f".{path}")]


def in_request(field: Field) -> bool:
    return any(parent in names.REQUESTS for parent in field.path.split(".")[:-1])


def _fields(row: dict[str, Any], chosen: Sequence[str], path: str, prefix: str = "") -> Iterator[Field]:
    for key, value in row.items():
        name, inner = prefix + field_name(key), f"{path}.{field_name(key)}" if path else field_name(key)
        while "." in name and name.partition(".")[0] in names.WRAPPERS:
            name = name.partition(".")[2]
        is_wrapper = name in names.REQUESTS or (name in names.WRAPPERS and _has_heading(value))
        # Any other object under a known name stays whole, to be read or refused, and never passed over.
        if isinstance(value, dict) and (is_wrapper or name not in names.KNOWN or _leads_to(name, chosen)):
            yield from _fields(value, chosen, inner, f"{name}.")
        else:
            yield Field(inner, name, value)


def _is_request(fields: list[Field]) -> bool:
    return any(
        in_request(field)
        or field.name == "model"
        or (field.name in (*names.CONVERSATIONS, "input", "contents") and is_conversation(field.value))
        for field in fields
    )


def _in_a_request(field: Field) -> Field:
    if field.name == "input" and is_conversation(field.value):
        return field._replace(name="messages")
    if field.name == "text" and isinstance(field.value, dict) and isinstance(wanted := field.value.get("format"), dict):
        return field._replace(name="response_format", value={"type": wanted.get("type"), "json_schema": wanted})
    if field.name in ("text", "options") and isinstance(field.value, dict) and any(len(key) > 1 for key in field.value):
        return field._replace(name="metadata")  # how to answer: a format, a temperature
    return field._replace(name=names.IN_A_REQUEST.get(field.name, field.name))


def _list_of_prompts(fields: list[Field], chosen: Sequence[str], is_request: bool) -> Field | None:
    lists = [field for field in fields if items_of(field.value)]
    if not lists:
        return None
    asks = any(field.name in names.ASKING and filled(field.value) for field in fields)
    plural = (*names.LISTS, *(["prompt" if asks else "input"] if is_request else []))
    found = [field for field in lists if _leads_to(field.path.rpartition(".")[2], chosen)]
    found = found or [field for field in lists if field.name in plural or _holds_conversations(field)]
    found = [field for field in found if field.name != "instructions"] or found
    if not found and not asks and not any(select(fields, path) for path in chosen):
        others = [field for field in lists if field.name not in names.KNOWN]
        found = [field for field in others if _has_heading(field.value[0], nested=True)]
        if any(field.name in names.TEXTS for field in fields):  # a text, and perhaps questions on it
            found = [field for field in found if _has_heading(field.value[0], names.ASKING)]
        else:
            found = found or [field for field in others if isinstance(field.value[0], dict)] or others
    if len(found) > 1:
        several = ", ".join(field.path[:40] for field in found[:6])
        raise UserError(f"it holds several lists ({several}). Save the one with the prompts as a file of its own.")
    for listed in found or [field for field in lists if field.name in ("prompt", "question")]:
        for field in lists:
            is_column = field.name in (*names.MATERIAL[:-2], *names.SYSTEM, *names.GROUPS) and field is not listed
            if is_column and len(field.value) == len(listed.value) > 1 and isinstance(field.value[0], str):
                raise UserError(
                    f"{field.path} could go with all of {listed.path}, or item by item. Give each prompt an object."
                )
    return next(iter(found), None)


def _holds_conversations(field: Field) -> bool:
    first = field.value[0]
    return field.name in names.CONVERSATIONS and (is_conversation(first) or _has_heading(first, names.CONVERSATIONS))


def _has_heading(value: Any, headings: Sequence[str] = names.HEADINGS, nested: bool = False) -> bool:
    if nested and isinstance(value, list):
        return any(_has_heading(item, headings, nested) for item in value[:1])
    return isinstance(value, dict) and any(
        field_name(key) in headings or (nested and _has_heading(each, headings, nested)) for key, each in value.items()
    )


def _leads_to(name: str, chosen: Sequence[str]) -> bool:
    return any(name in path.split(".")[:-1] for path in chosen)
