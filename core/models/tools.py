"""Tools that a model may call, in OpenAI's shapes, and the formats in which models write their calls."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from core.errors import Setting, UserError

Json = dict[str, Any]
MOST_TOOLS = 128  # as OpenAI takes
NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {…}}}'


class CallFormat(NamedTuple):
    """Calls are written as tag + opening + call + separator + call + closing. Each is {"name": …, "arguments": …}."""

    sign: str  # a template that asks for this format says this about its tools
    tag: str  # with none, a call is an answer that begins with a brace
    opening: str
    separator: str | None  # None where an answer has one call at most
    closing: str
    arguments: str = "arguments"

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments}": '


FORMATS = (
    # Qwen2.5, Qwen3, Granite 4.0 and SmolLM3
    CallFormat('<tool_call>\n{"name":', "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    CallFormat("<|tool_call|>", "<|tool_call|>", "[", ", ", "]"),  # Granite 3.3
    CallFormat('"parameters": dictionary', "", "", None, "", "parameters"),  # Llama 3
)
# For any other template, we describe the tools ourselves. This is the format that SmolLM2 was trained on.
GENERAL = CallFormat("", "<tool_call>", "[", ", ", "]</tool_call>")
# Of the wordings tried on SmolLM2-1.7B, others made it repeat a call after its result.
GENERAL_PROMPT = """You have access to the following tools:
<tools>{tools}</tools>

When a tool can help with the user's request, call it in exactly this format, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
When you are given a tool's result, use it to answer the user in a sentence. If no tool is needed, just answer."""
AFTER_RESULTS = "Use this to answer my request."


class Tools(NamedTuple):
    """The tools of one request, and how it may use them."""

    definitions: list[Json]  # all that the prompt shows
    schemas: dict[str, Json]  # of the arguments of those that may be called, by name
    is_required: bool
    is_parallel: bool


def as_tools(tools: Any, choice: Any = None, parallel: bool = True) -> Tools | None:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None if nothing may be called."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MOST_TOOLS:
        raise UserError(Setting("tools"), f" must be a list of up to {MOST_TOOLS}, each like {EXAMPLE}.")
    functions = {each["name"]: each for each in (_function(tool, "tools") for tool in tools or ())}
    if len(functions) < len(tools or ()):
        raise UserError(Setting("tools"), " has two of one name. Rename one.")

    match choice:
        case None | "auto" | "none" | "required":
            mode, names = choice, list(functions)
        case {"type": "function", "function": {"name": str(name)}}:
            mode, names, parallel = "required", [name], False
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
            names = [_function(tool, "tool_choice")["name"] for tool in some]
        case _:
            example = '{"type": "function", "function": {"name": "add"}}'
            raise UserError(Setting("tool_choice"), f" must be none, auto, required, allowed_tools or {example}.")
    if (mode == "required" and not names) or any(name not in functions for name in names):
        raise UserError(Setting("tool_choice"), " asks for a tool that isn't in ", Setting("tools"), ". Add it there.")
    if mode == "none" or not names:
        return None
    # A function that names no parameters takes none.
    schemas = {name: {"type": "object", **(functions[name].get("parameters") or {"properties": {}})} for name in names}
    definitions = [{"type": "function", "function": function} for function in functions.values()]
    return Tools(definitions, schemas, mode == "required", parallel)


def _function(tool: Any, setting: str) -> Json:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if NAME.fullmatch(name):
            schema = function.get("parameters") or {}
            if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
                raise UserError(Setting(setting), f": the parameters of {name} must be the JSON Schema of an object.")
            return {key: value for key, value in function.items() if key != "strict"}  # every call is strict here
    raise UserError(Setting(setting), f" must list functions, named with letters, digits and _-.:/, like {EXAMPLE}.")


def calls_as_text(turns: list[Json], form: CallFormat) -> list[Json]:
    """With earlier calls as the model wrote them, for a template that would drop them."""

    def written(content: str, functions: list[Json]) -> Json:
        calls = (
            form.head(each["name"]) + json.dumps(each["arguments"], ensure_ascii=False) + "}" for each in functions
        )
        text = form.tag + form.opening + (form.separator or "\n").join(calls) + form.closing
        return {"role": "assistant", "content": content + text}

    called = ([call["function"] for call in turn.get("tool_calls", ())] for turn in turns)
    return [written(turn["content"], each) if each else turn for turn, each in zip(turns, called, strict=True)]


def as_plain_turns(turns: list[Json], definitions: list[Json], form: CallFormat) -> list[Json]:
    """With nothing but text, and the three usual roles. A run of results becomes one turn of the user's."""
    plain: list[Json] = []
    for role, group in groupby(calls_as_text(turns, form), lambda turn: turn["role"]):
        run = list(group)
        results = (f"The tool returned: {turn['content']}" for turn in run)  # a small model would copy tags
        plain += [{"role": "user", "content": "\n".join([*results, AFTER_RESULTS])}] if role == "tool" else run
    if definitions and form is GENERAL:
        own = [turn["content"] for turn in plain[:1] if turn["role"] == "system"]
        described = GENERAL_PROMPT.format(tools=json.dumps(definitions, ensure_ascii=False))
        plain[: len(own)] = [{"role": "system", "content": "\n\n".join([*own, described])}]
    return plain
