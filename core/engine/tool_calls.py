"""Tool calls in an answer. A grammar holds them to the model's format, which makes them simple to find again."""

import json
import re
import secrets
from collections.abc import Iterator

from core.decoding.schema import json_rule
from core.errors import UserError
from core.models.tokenizer import Tokenizer
from core.models.tools import Json, Tools

SPECIAL_TAG = "\ud800"  # stands for a tag that is a special token, since no decoded text can hold half a character


def grammar_of(tools: Tools, tokenizer: Tokenizer, schema: Json | None) -> str:
    """In llguidance's Lark. Unless a call is required, the answer may be free text, or JSON that fits `schema`."""
    form, special = tokenizer.call_format, tokenizer.special_id(tokenizer.call_format.tag)
    tag = _literal(form.tag) if special is None else f"<[{special}]>"
    if tools.is_required:
        start = f"{tag} calls"
    elif schema is not None:
        start = f"{json_rule(schema)} | {tag} calls"
    elif special is not None:
        start = f"TEXT? ({tag} calls)?"
    elif form.tag:  # a lazy lexeme ends at the first tag
        start = f"TEXT | lead calls\nlead[lazy]: TEXT {tag}"
    else:
        start = "(/[^{](?s:.*)/ | calls)?"
    more = f"({_literal(form.separator)} call)*" if form.separator and tools.is_parallel else ""
    each = (f'{_literal(form.head(name))} {_arguments_rule(name, tools)} "}}"' for name in tools.schemas)
    calls = f"{_literal(form.opening)} call {more} {_literal(form.closing)}"
    return f"start: {start}\ncalls: {calls}\ncall: {' | '.join(each)}\nTEXT: /(?s:.*)/\n"


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""


def _arguments_rule(name: str, tools: Tools) -> str:
    try:
        return json_rule(tools.schemas[name], "tools")
    except UserError as error:
        raise UserError(*error.message.parts, f" The tool is {name}.") from None


class CallParser:
    """Parts an answer, as it grows, into its text and its calls. It gives each out once, in OpenAI's shapes."""

    def __init__(self, tools: Tools, tokenizer: Tokenizer, thought_end: str) -> None:
        """Up to `thought_end`, the answer is a thought, in which nothing is a call."""
        self.calls: list[Json] = []
        self._form = form = tokenizer.call_format
        self._special = tokenizer.special_id(form.tag)
        self._tag = form.tag if self._special is None else SPECIAL_TAG
        self._names = {form.head(name): name for name in tools.schemas}
        self._head = re.compile("|".join(map(re.escape, self._names)))
        self._leads = tuple(self._tag + form.opening + head for head in self._names)  # how the first call may begin
        self._thought = re.compile(f"(?s:.*?){re.escape(thought_end)}\n{{0,2}}" if thought_end else "")
        self._text = ""  # all of the answer so far
        self._given = 0  # of its characters, as text
        self.is_complete = False  # whether it has calls, and the last has all its arguments

    def add(self, tokens: list[int], pieces: list[str], has_ended: bool) -> tuple[str, list[Json]]:
        """Given new tokens and the text of each: the answer's new text, and what is new of each call."""
        for token, piece in zip(tokens, pieces, strict=True):
            self._text += piece + SPECIAL_TAG * (token == self._special)
        start = self._start_of_calls(has_ended)
        text, self._given = self._text[self._given : start], start
        deltas = []
        for index, (name, arguments) in enumerate(self._calls_from(start)):
            if index == len(self.calls):
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                self.calls.append(call | {"function": {"name": name, "arguments": arguments}})
                deltas.append({"index": index} | call | {"function": {"name": name, "arguments": arguments}})
            elif new := arguments[len(self.calls[index]["function"]["arguments"]) :]:
                self.calls[index]["function"]["arguments"] = arguments
                deltas.append({"index": index, "function": {"arguments": new}})
        return text.replace(SPECIAL_TAG, ""), deltas

    def _start_of_calls(self, has_ended: bool) -> int:
        """Or of what may yet prove to be that. The text's length if there is neither."""
        text, tag = self._text, self._tag
        if not (thought := self._thought.match(text)):
            return len(text)
        for place in range(max(thought.end(), self._given), len(text) if tag else thought.end() + 1):
            if text.startswith(self._leads, place):
                return place
            # A call that was cut off before its name is no text either.
            is_open = not has_ended or (tag and text.startswith(tag, place))
            if is_open and any(lead.startswith(text[place:]) for lead in self._leads):
                return place
        return len(text)

    def _calls_from(self, place: int) -> Iterator[tuple[str, str]]:
        """Each call's name, and its arguments so far."""
        while head := self._head.search(self._text, place):
            try:
                place, self.is_complete = json.JSONDecoder().raw_decode(self._text, head.end())[1], True
            except (ValueError, RecursionError):  # the object hasn't closed yet
                place, self.is_complete = len(self._text), False
            yield self._names[head[0]], self._text[head.end() : place]
