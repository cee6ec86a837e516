"""A race's request as the page has it: a value for each control, earlier turns, and a link."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from core import Settings, UserError
from core.conversation import Message, as_messages
from core.decoding.settings import escape_stop, unescape_stop
from core.prompts import Prompt
from demo.api import fields
from demo.labels import LABELS
from demo.server.config import schema_text
from demo.server.jobs import RaceRequest

Values = dict[str, Any]  # by the name of a control, as the controls hold them

CHOICES = ("baseline", "challenger", "measure_first")  # the controls that are no field of `Settings`
LONGEST_QUERY = 4000  # proxies refuse a request's head from 8 kB, and the page sends its address twice
LONGEST_LINK = 100_000


def values_of(request: RaceRequest) -> Values:
    settings = request.settings
    values = {name: getattr(request if name in CHOICES else settings, name) for name in LABELS}
    texts = {"k": str(settings.k), "system": settings.system or "", "stop": "\n".join(map(escape_stop, settings.stop))}
    texts["schema"] = schema_text(settings.schema)
    return values | texts | {"repetition_penalty": str(settings.repetition_penalty or "")}


def brought_by(example: Prompt) -> Values:
    """The settings that come with an example."""
    schema = fields.settings_of(example.request).get("schema")
    return {"prediction": example.prediction} | ({} if schema is None else {"schema": schema_text(schema)})


def settings_of(values: Values) -> Values:
    """The other way: the keywords of `Settings`, yet to be checked."""
    settings = {name: value for name, value in values.items() if name not in CHOICES}
    settings["stop"] = [unescape_stop(line) for line in str(values["stop"] or "").split("\n") if line]
    return settings | {"repetition_penalty": str(values["repetition_penalty"] or "").strip() or None}


def request_of(record: Mapping[str, Any], usual_penalty: float) -> RaceRequest:
    """A record holds the penalty that was used, also where nobody chose one."""
    messages, settings = [Message(**message) for message in record["messages"]], dict(record["settings"])
    if [place for place, each in enumerate(messages) if each.role == "system"] == [0] and messages[0].content:
        settings["system"] = messages.pop(0).content  # where it can be seen and changed
    if settings["repetition_penalty"] == usual_penalty:
        del settings["repetition_penalty"]
    lanes = record["autoregressive"]["contender"], record["speculative"]["contender"]
    return RaceRequest(tuple(messages), Settings.parse(**settings), *lanes)


def split(request: RaceRequest) -> tuple[tuple[Message, ...], str, str]:
    """The earlier turns, the prompt, and the start of the answer, where a file gives one."""
    messages = list(request.messages)
    begun = messages.pop().content if messages and messages[-1].role == "assistant" else ""
    return tuple(messages[:-1]), messages[-1].content if messages else "", begun


def before_follow_up(request: RaceRequest, answer: str) -> tuple[Message, ...]:
    """A turn that got no answer gives up its place."""
    earlier, prompt, begun = split(request)
    last = Message(role="user", content=prompt), Message(role="assistant", content=begun + answer)
    return earlier + last if answer else earlier


def link_to(request: RaceRequest, page: str) -> str:
    earlier, prompt, begun = split(request)
    query = {name: str(value).lower() if type(value) is bool else value for name, value in values_of(request).items()}
    if earlier:
        query["earlier"] = json.dumps([message.model_dump() for message in earlier], ensure_ascii=False)
    text = urlencode({"prompt": prompt} | query)
    if begun or len(text) > LONGEST_LINK:
        what = "the start of an answer" if begun else "so long a conversation"
        raise UserError(f"A link can't hold {what}. Share the file from Download JSON or Export HTML instead.")
    return f"{page}{'?' if len(page + text) < LONGEST_QUERY else '#'}{text}"  # a fragment never passes a proxy


def messages_of_link(query: Mapping[str, str]) -> tuple[Message, ...]:
    try:
        last = Message(role="user", content=query.get("prompt", ""))
        return as_messages([*json.loads(query.get("earlier", "[]")), last], may_be_blank=True)
    except (ValueError, TypeError, RecursionError, UserError):
        raise UserError("This link's earlier turns are damaged, or cut short. Copy all of it again.") from None
