"""A conversation as the text that a model was trained on: its own chat template, filled in."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from core.conversation import CallingTurn, Message, ToolResult
from core.errors import Setting, UserError
from core.models.tools import FORMATS, GENERAL, CallFormat, Json, as_plain_turns, calls_as_text

OPEN_THOUGHT = re.compile(r"([<\[])((?:think|thinking|thought|reasoning)[>\]])\Z", re.IGNORECASE)
LABEL = re.compile(r"turn-[\d.]+-here")
QUESTION = Message(role="user", content="Hi")


def render(pretrained: Any, messages: Sequence[Message], think: bool, tools: list[Json], form: CallFormat) -> str:
    begun, last = "", messages[-1]
    if len(messages) > 1 and last.role == "assistant" and not isinstance(last, CallingTurn):
        messages, begun = messages[:-1], last.content  # as if the model had generated this much already
    refusal = None
    for turns in _ways_to_put(messages, tools, form):
        try:
            text = _apply_whole(pretrained, turns, think, [] if form is GENERAL else tools)
        except UserError as error:
            refusal = refusal or error
            continue
        if not think and (tag := OPEN_THOUGHT.search(text.rstrip()[-20:])):  # a template with no switch: close it
            text += f"\n{tag[1]}/{tag[2]}\n\n"
        return text + begun
    assert refusal
    raise refusal


def call_format(pretrained: Any) -> CallFormat:
    """The format that the template asks for when it is given a tool."""
    tool = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    try:
        text = _apply(pretrained, [QUESTION], False, [{"type": "function", "function": tool}])
    except Exception:  # a template may raise any kind
        return GENERAL
    return next((form for form in FORMATS if form.sign in text and "sample_tool" in text), GENERAL)


def _ways_to_put(messages: Sequence[Message], tools: list[Json], form: CallFormat) -> Iterator[Sequence[Message]]:
    """From the template's own way down to plain turns. The first that the template takes whole is used."""
    if form is not GENERAL and any(isinstance(message, CallingTurn | ToolResult) for message in messages):
        yield messages
        yield calls_as_text(messages, form)
    yield (plain := as_plain_turns(messages, tools, form))
    # Many templates take a system message only at the start, and some take none. Agents end a chat with one.
    if len(plain) > 1 and tools and plain[0].role == "system" and plain[1].role == "user":
        yield [_as_one(plain[:2]), *plain[2:]]
    if [message.role for message in plain[-2:]] == ["user", "system"]:
        yield [*plain[:-2], _as_one(plain[-2:])]


def _as_one(messages: Sequence[Message]) -> Message:
    return Message(role="user", content="\n\n".join(message.content for message in messages))


def _apply(pretrained: Any, messages: Sequence[Message], think: bool, tools: Sequence[Json] = ()) -> str:
    variables = {"enable_thinking": think, "thinking": think, "tools": tools or None}
    chat = [_as_turn(message) for message in messages]
    return str(pretrained.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables))


def _as_turn(message: Message) -> Json:
    """In the shapes that transformers documents."""
    turn: Json = {"role": message.role, "content": message.content}
    if isinstance(message, CallingTurn):
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call.model_dump(exclude={"id"})} for call in message.calls
        ]
    return turn | {"role": "tool", "tool_call_id": message.call_id} if isinstance(message, ToolResult) else turn


def _apply_whole(pretrained: Any, messages: Sequence[Message], think: bool, tools: list[Json]) -> str:
    """Some templates pass over what they have no place for. They may trim a turn, so labels are looked for."""
    labelled = [_labelled(message, number) for number, message in enumerate(messages, 1)]
    try:
        text = _apply(pretrained, messages, think, tools)
        found = set(LABEL.findall(_apply(pretrained, labelled, think, tools)))
    except Exception as refusal:
        raise _explain(pretrained, messages, think, f"“{refusal!s:.200}”") from None
    for number, message in enumerate(labelled, 1):
        if not found.issuperset(LABEL.findall(repr(message))):
            fix = "Put its text in a user message" if message.role == "system" else "Join the turns into one message"
            raise UserError(f"This model's chat template leaves out turn {number}, a {message.role} message. {fix}.")
    return text


def _labelled(message: Message, number: int) -> Message:
    if not isinstance(message, CallingTurn):
        return message.model_copy(update={"content": f"turn-{number}-here"})
    calls = [call.model_copy(update={"name": f"turn-{number}.{n}-here"}) for n, call in enumerate(message.calls)]
    return message.model_copy(update={"content": message.content and f"turn-{number}-here", "calls": calls})


def _explain(pretrained: Any, messages: Sequence[Message], think: bool, said: str) -> UserError:
    def is_refused(turns: Sequence[Message]) -> bool:
        try:
            _apply(pretrained, turns, think)
        except Exception:
            return True
        return False

    if is_refused([QUESTION]):
        return UserError(
            f"This model's chat template fails on any prompt: {said}. Mend it, or use ", Setting("raw"), "."
        )
    roles = [message.role for message in messages]
    if roles[0] == "system" and is_refused([messages[0], QUESTION]):
        return UserError(
            f"Turn 1 is a system message, which this model's chat template refuses: {said}. "
            "Put its text at the start of the first user message, and send no system message."
        )
    start = int(roles[0] == "system")
    for place, role in enumerate(roles[start:]):
        if role != (expected := ("user", "assistant")[place % 2]):
            return UserError(
                f"Turn {start + place + 1} has the role {role}, where this model's chat template expects {expected}: "
                f"{said}. Let user and assistant alternate, after one system message at most."
            )
    ends = range(start + 1, len(messages) + 1, 2)
    end = next((end for end in ends if is_refused(messages[:end])), len(messages))
    return UserError(f"This model's chat template refuses the conversation at turn {end}: {said}. Change that turn.")
