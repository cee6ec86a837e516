"""A conversation as the text that a model was trained on: its own chat template, filled in."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from core.errors import Setting, UserError
from core.models.tools import FORMATS, GENERAL, CallFormat, Json, as_plain_turns, calls_as_text

OPEN_THOUGHT = re.compile(r"([<\[])((?:think|thinking|thought|reasoning)[>\]])\Z", re.IGNORECASE)
LABEL = re.compile(r"turn-[\d.]+-here")
QUESTION = {"role": "user", "content": "Hi"}


def render(pretrained: Any, turns: list[Json], think: bool, tools: list[Json], form: CallFormat) -> str:
    begun, last = "", turns[-1]
    if len(turns) > 1 and last["role"] == "assistant" and "tool_calls" not in last:
        turns, begun = turns[:-1], last["content"]  # as if the model had generated this much already
    refusals = []
    for attempt in _ways_to_put(turns, tools, form):
        try:
            text = _apply_whole(pretrained, attempt, think, [] if form is GENERAL else tools)
        except UserError as refusal:
            refusals.append(refusal)
            continue
        if not think and (tag := OPEN_THOUGHT.search(text.rstrip()[-20:])):  # a template with no switch: close it
            text += f"\n{tag[1]}/{tag[2]}\n\n"
        return text + begun
    raise refusals[0]


def call_format(pretrained: Any) -> CallFormat:
    """The format that the template asks for when it is given a tool."""
    tool = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    text = str(_apply(pretrained, [QUESTION], False, [{"type": "function", "function": tool}]))
    return next((form for form in FORMATS if form.sign in text and "sample_tool" in text), GENERAL)


def _ways_to_put(turns: list[Json], tools: list[Json], form: CallFormat) -> Iterator[list[Json]]:
    """From the template's own way down to plain turns. The first that the template takes whole is used."""
    if form is not GENERAL:
        yield turns
        yield calls_as_text(turns, form)
    yield (plain := as_plain_turns(turns, tools, form))
    # Many templates take a system message only at the start, and some take none. Agents end a chat with one.
    if tools and [turn["role"] for turn in plain[:2]] == ["system", "user"]:
        yield [{"role": "user", "content": joined(plain[:2])}, *plain[2:]]
    if [turn["role"] for turn in plain[-2:]] == ["user", "system"]:
        yield [*plain[:-2], {"role": "user", "content": joined(plain[-2:])}]


def joined(turns: list[Json]) -> str:
    return "\n\n".join(turn["content"] for turn in turns)


def _apply(pretrained: Any, turns: list[Json], think: bool, tools: list[Json]) -> str | Exception:
    variables = {"enable_thinking": think, "thinking": think, "tools": tools or None}
    try:
        return str(pretrained.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **variables))
    except Exception as refusal:  # a template may raise any kind
        return refusal


def _apply_whole(pretrained: Any, turns: list[Json], think: bool, tools: list[Json]) -> str:
    """Raises UserError if the template refuses a turn, or passes over one."""

    def is_refused(count: int) -> bool:
        start = turns[:count] + [QUESTION] * (not count or turns[count - 1]["role"] == "system")
        return isinstance(_apply(pretrained, start, think, tools), Exception)

    if isinstance(text := _apply(pretrained, turns, think, tools), Exception):
        said = f"“{text!s:.200}”"
        if number := bisect_left(range(len(turns)), True, key=is_refused):
            raise _at_fault(turns, number, f"refuses it: {said}")
        raise UserError(f"This model's chat template fails on any prompt: {said}. Use ", Setting("raw"), ".")
    # A template may trim a turn, so labels are looked for instead.
    labelled = [_labelled(turn, number) for number, turn in enumerate(turns, 1)]
    found = set(LABEL.findall(str(_apply(pretrained, labelled, think, tools))))
    for number, turn in enumerate(labelled, 1):
        if not found.issuperset(LABEL.findall(str(turn))):
            raise _at_fault(turns, number, "leaves it out")
    return text


def _labelled(turn: Json, number: int) -> Json:
    calls = [
        call | {"function": {"name": f"turn-{number}.{place}-here", "arguments": {}}}
        for place, call in enumerate(turn.get("tool_calls", ()))
    ]
    content = f"turn-{number}-here" if turn["content"] or not calls else ""
    return turn | {"content": content} | ({"tool_calls": calls} if calls else {})


def _at_fault(turns: list[Json], number: int, problem: str) -> UserError:
    role = turns[number - 1]["role"]
    fix = (
        "Put its text in a user message" if role == "system" else "Let user and assistant alternate, or join the turns"
    )
    return UserError(f"Turn {number} has the role {role}, and this model's chat template {problem}. {fix}.")
