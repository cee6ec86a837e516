"""Messages: the form that every prompt takes first. `Pair.encode_prompt` makes them text, and then tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

from core.errors import UserError

Role = Literal["system", "user", "assistant"]
EXAMPLE = '{"role": "user", "content": "Hi"}'
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # what Python makes of bytes that aren't UTF-8


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: Role
    content: str


class ToolTurn(Message):
    """Calls of tools, or one's result. A result counts as the user's, since it is no more to be trusted."""

    keys: dict[str, Any]  # what a chat template is given for it, beside its content


PromptLike = str | Sequence[Message | Mapping[str, Any]]


def as_messages(
    prompt: PromptLike, system: str | None = None, may_be_blank: bool = False, with_tools: bool = False
) -> tuple[Message, ...]:
    """Make the checks that need no model. `system` is added where the conversation has no system message."""
    turns: object = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, Sequence) or isinstance(turns, bytes):
        raise UserError(f"A prompt is text or a list of messages, not {type(turns).__name__}. Write [{EXAMPLE}].")
    if not turns:
        raise UserError(f"The conversation is empty. Give text, or a list such as [{EXAMPLE}].")
    name = "The prompt" if isinstance(prompt, str) else "Turn {}"
    messages = [_message(turn, name.format(number), with_tools) for number, turn in enumerate(turns, 1)]
    questions = [message.content for message in messages if message.role == "user"]
    if not (may_be_blank or (questions and questions[-1].strip())):
        name = f"Turn {len(questions)}" if len(questions) > 1 else "The prompt"
        raise UserError(f"{name} is empty. Type a question, or some text to continue.")
    if system and all(message.role != "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": system}, "The system message"))
    return tuple(messages)


def _message(turn: object, name: str, with_tools: bool = False) -> Message:
    if isinstance(turn, Message):
        turn = turn.model_dump()
    if not isinstance(turn, Mapping):
        raise UserError(f"{name} is not a message. Write it as {EXAMPLE}.")
    given = turn.get("role")
    role = given.strip().lower() if isinstance(given, str) else None
    role = "system" if role == "developer" else role  # OpenAI's newer word for it
    if role not in get_args(Role) and not (with_tools and role == "tool"):
        problem = "no role" if given is None else f"the role {given!r:.40}"
        raise UserError(f"{name} has {problem}. Use system, user{', tool' * with_tools} or assistant.")
    content = turn.get("content")
    content = _text("" if content is None and role == "assistant" else content, name)  # as clients replay a turn
    if not content.isascii() and HALF_A_CHARACTER.search(content):
        raise UserError(f"{name} holds bytes that aren't valid text. Save it as UTF-8, or retype it.")
    for key in filter(turn.get, ("function_call", "audio")):
        raise UserError(f"{name} has {key}, which is not supported. Leave it out.")
    if role == "tool":
        return ToolTurn(role="user", content=content, keys={"role": role, "tool_call_id": turn.get("tool_call_id")})
    if calls := turn.get("tool_calls"):
        if not (with_tools and role == "assistant" and isinstance(calls, list | tuple)):
            raise UserError(f"{name} has tool_calls, which only an assistant's turn outside a race may list.")
        return ToolTurn(role="assistant", content=content, keys={"tool_calls": [_call(call, name) for call in calls]})
    return Message.model_validate({"role": role, "content": content})


def _call(call: Any, name: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(called)} as function}:
            arguments: Any = function.get("arguments") or {}
            with suppress(TypeError, ValueError, RecursionError):  # OpenAI has them as text, and templates as data
                arguments = json.loads(arguments)
            return {"id": call.get("id"), "type": "function", "function": {"name": called, "arguments": arguments}}
    example = '{"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}'
    raise UserError(f"{name} has a tool call with no function's name. Write it as {example}.")


def _text(content: object, name: str) -> str:
    """A string, or OpenAI's list of parts if they are all text."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if others := [part for part, text in zip(content, texts, strict=True) if not isinstance(text, str)]:
            kind = others[0].get("type")
            raise UserError(f"{name}'s content isn't text: it has a part of type {kind!r:.40}. Remove that part.")
        return "\n".join(texts)
    raise UserError(f"{name}'s content isn't text. Give it as one string.")
