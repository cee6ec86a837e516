"""A field's value as text or as a conversation, in each vendor's and data set's spelling."""

import json
import math
from typing import Any

from core.conversation import Message, as_messages
from core.errors import UserError
from core.prompts.formats import CONTENT_KEYS, ROLE_KEYS, ROLES, Cell, field_name
from core.prompts.prompt import FIELD

TOOL_WORDS = ("tool", "function", "observation", "ipython", "_call")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")


class SkipError(Exception):
    """A row has no prompt, or needs more than text. The message completes "Skipped 3 …"."""


def filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)  # pandas writes an empty cell so
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def as_text(value: Any, name: str) -> str:
    """A list gets a line for each item, and choices keep their labels."""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list):
        return "\n".join(as_text(item, name) for item in value if filled(item))
    if isinstance(value, dict):
        value = {key: each for key, each in value.items() if filled(each)}
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            return as_text([{"label": label, "text": text} for label, text in zip(labels, texts, strict=True)], name)
        if texts is not None and value.keys() <= {"text", "label", "title", "id", "score", "type", "cache_control"}:
            label = "" if labels is None else f"{labels}. "
            return label + as_text([value.get("title"), texts], name)
        if value.keys() - {"role"} == {"parts"}:
            return as_text(value["parts"], name)
        if all(len(key) == 1 for key in value):
            return "\n".join(f"{key.upper()}. {as_text(each, name)}" for key, each in value.items())
    raise UserError(f"{name} isn't text, so it can't join the prompt. Name the fields to read with ", FIELD, ".")


def as_turns(value: Any, name: str) -> tuple[list[Message], tuple[str, ...], bool]:
    """The messages up to the last user turn, the follow-ups, and whether answers after them were left out."""
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, list) or not all(isinstance(turn, str | dict) for turn in given):
        raise UserError(f'there is no prompt text: {name} holds {repr(value)[:40]}. Write {{"prompt": "…"}}.')
    turns: list[dict[str, Any]] = [{"content": turn} if isinstance(turn, str) else turn for turn in given]
    roles = list(map(_role, turns))
    if not any(roles):  # all are the user's
        texts = [text for turn in turns if (text := _content(turn, name)).strip()]
        return [Message(role="user", content=text) for text in texts[:1]], tuple(texts[1:]), False
    asked = max((place for place, role in enumerate(roles, 1) if role == "user"), default=0)
    if not asked and set(roles) <= {"system", "assistant"}:
        return [], (), False
    said = _said(turns[: asked or None], name)
    if asked and not filled(said[-1]["content"]):
        return [], (), False
    late = [_said([turn], name)[0] for turn, role in zip(turns[asked:], roles[asked:], strict=True) if role == "system"]
    return list(as_messages([*late, *said])), (), asked + len(late) < len(turns)


def as_history(value: Any, name: str) -> list[Message]:
    """Earlier turns, as messages or as [question, answer] pairs."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        roles = ("user", "assistant")
        value = [
            {"role": role, "content": as_text(text, name)}
            for pair in value
            for role, text in zip(roles, pair, strict=True)
        ]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UserError(f"{name} isn't a list of [question, answer] pairs. Name the fields to read with ", FIELD, ".")
    return list(as_messages([*_said(value, name), {"role": "user", "content": "?"}]))[:-1]


def list_in_cell(value: Any, name: str) -> Any:
    if not isinstance(value, Cell) or not value.lstrip().startswith("["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UserError(f"{name} looks like a list, but isn't JSON. Save the file as JSON Lines or Parquet.") from None


def _said(turns: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    for turn in turns:
        if _is_tool(_role(turn) or turn.get("type")) or any(filled(turn.get(key)) for key in CALL_KEYS):
            raise SkipError("with tool calls")
    return [{"role": _role(turn), "content": _content(turn, name)} for turn in turns if not _is_thought(turn)]


def _role(turn: dict[str, Any]) -> str | None:
    role = next((field_name(str(turn[key])) for key in ROLE_KEYS if filled(turn.get(key))), None)
    return role and ROLES.get(role, role)


def _content(turn: dict[str, Any], name: str) -> str:
    if not any(key in turn for key in CONTENT_KEYS):
        raise UserError(f'{name} holds {repr(turn)[:40]}, which is no turn. Write {{"role": "user", "content": "…"}}.')
    content = next((turn[key] for key in CONTENT_KEYS if turn.get(key) is not None), "")
    if filled(turn.get("images")):
        raise SkipError("with images, sound or files")
    parts = [part for part in (content if isinstance(content, list) else [content]) if not _is_thought(part)]
    for part in parts:
        if isinstance(part, dict) and not isinstance(part.get("text"), str):
            kinds = [part.get("type"), *(key for key, each in part.items() if filled(each))]
            raise SkipError("with tool calls" if any(map(_is_tool, kinds)) else "with images, sound or files")
    return "\n".join(part["text"] if isinstance(part, dict) else as_text(part, name) for part in parts)


def _is_tool(kind: object) -> bool:
    return isinstance(kind, str) and any(word in kind.lower() for word in TOOL_WORDS)


def _is_thought(part: object) -> bool:
    """An earlier answer's reasoning, which chat templates leave out too."""
    return isinstance(part, dict) and part.get("type") in ("thinking", "redacted_thinking", "reasoning")
