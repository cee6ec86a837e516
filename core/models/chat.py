"""A conversation as the text that a model was trained on: its own chat template, filled in."""

import re
from collections.abc import Sequence
from typing import Any

from core.conversation import Message
from core.errors import Setting, UserError

OPEN_THOUGHT = re.compile(r"([<\[])((?:think|thinking|thought|reasoning)[>\]])\Z", re.IGNORECASE)


def render(pretrained: Any, messages: Sequence[Message], think: bool) -> str:
    begun = ""
    if len(messages) > 1 and messages[-1].role == "assistant":  # as if the model had generated this much already
        messages, begun = messages[:-1], messages[-1].content
    try:
        text = _apply_whole(pretrained, messages, think)
    except UserError:
        if [message.role for message in messages[-2:]] != ["user", "system"]:
            raise
        # Agents end a chat with a reminder, and many templates take a system message only at the start.
        reminded = Message(role="user", content="\n\n".join(message.content for message in messages[-2:]))
        text = _apply_whole(pretrained, [*messages[:-2], reminded], think)
    if not think and (tag := OPEN_THOUGHT.search(text.rstrip()[-20:])):  # a template with no switch: close it
        text += f"\n{tag[1]}/{tag[2]}\n\n"
    return text + begun


def _apply(pretrained: Any, messages: Sequence[Message], think: bool) -> str:
    variables = {"enable_thinking": think, "thinking": think}
    chat = [message.model_dump() for message in messages]
    return str(pretrained.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables))


def _apply_whole(pretrained: Any, messages: Sequence[Message], think: bool) -> str:
    """Some templates pass over a turn that they have no place for. They may trim one, so labels are looked for."""
    labelled = [Message(role=message.role, content=f"turn-{n}-here") for n, message in enumerate(messages, 1)]
    try:
        text = _apply(pretrained, messages, think)
        found = set(re.findall(r"turn-\d+-here", _apply(pretrained, labelled, think)))
    except Exception as refusal:  # a template may raise any kind
        raise _explain(pretrained, messages, think, f"“{refusal!s:.200}”") from None
    for number, message in enumerate(labelled, 1):
        if message.content not in found:
            fix = "Put its text in a user message" if message.role == "system" else "Join the turns into one message"
            raise UserError(f"This model's chat template leaves out turn {number}, a {message.role} message. {fix}.")
    return text


def _explain(pretrained: Any, messages: Sequence[Message], think: bool, said: str) -> UserError:
    def is_refused(turns: Sequence[Message]) -> bool:
        try:
            _apply(pretrained, turns, think)
        except Exception:
            return True
        return False

    question = Message(role="user", content="Hi")
    if is_refused([question]):
        return UserError(
            f"This model's chat template fails on any prompt: {said}. Mend it, or use ", Setting("raw"), "."
        )
    roles = [message.role for message in messages]
    if roles[0] == "system" and is_refused([messages[0], question]):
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
