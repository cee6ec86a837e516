"""A JSON Schema as a rule of llguidance's grammar. It is enforced whole, or refused with the keyword at fault."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher
from pydantic import BaseModel

from core.errors import Setting, UserError

MAX_SCHEMA = 100_000  # characters of compact JSON
LARGEST_BOUND = 2**53 - 1
# With no choice of whitespace, all that stands between two values is forced.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
OTHER_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
NO_CONSTRAINT = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # llguidance refuses even these values
OPEN_OBJECT = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}

# For llguidance's errors that name no keyword, or give advice that doesn't apply.
REASONS = {
    "not present in a registry": "its $ref points outside the schema, and nothing is fetched. Put that part in $defs",
    "NoExtension": "nothing satisfies it. Look for a $ref that only leads to itself",
    "oneOf constraints": "the options of its oneOf may overlap. Use anyOf",
    "(Pointer|Anchor) .*": r"its $ref leads nowhere: \g<0>",
    "regex for (float|integer) range": "its minimum or maximum is too large or too precise. Round it",
    "regex parse error:\n *(.*)\n(?s:.*)error: (.*)": r"in its pattern \1, \2",
    "lookarounds? .*": r"in a pattern, \g<0>",
    "Unimplemented keys: (.*)": r"these keywords are not supported: \1. Remove them",
    "(?:compile JSON schema: )(.*)": r"\1",
    ".+": r"\g<0>",
}


def as_schema(given: Any) -> Any:
    """A copy as plain JSON data, from that, its text or a pydantic model. Raises ValueError if it is too large."""
    try:
        if isinstance(given, type) and issubclass(given, BaseModel):
            given = given.model_json_schema()
        elif isinstance(given, str) and len(given) <= 10 * MAX_SCHEMA:  # it may be indented
            given = json.loads(given) if given.strip() else None
        text = json.dumps(given, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    except (TypeError, RuntimeError) as error:
        raise ValueError("it is not JSON, or is nested too deeply") from error
    if len(text) > MAX_SCHEMA:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_SCHEMA:,}")
    return json.loads(text.encode())


def json_rule(schema: dict[str, Any], setting: str = "schema") -> str:
    """A Lark expression for JSON that satisfies the schema. An error names `setting` as the schema's source."""
    try:
        rule = "%json " + json.dumps(_narrowed(as_schema(schema)) | {"x-guidance": LAYOUT})
        # Told of an old draft, llguidance would ignore the keywords of later ones.
        undated = LLMatcher.validate_grammar("start: " + rule.replace('"$schema":', '"$comment":'))
        problem = undated if "Unimplemented keys" in undated else LLMatcher.validate_grammar(f"start: {rule}")
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise unenforceable(setting, problem)
    return rule


def unenforceable(setting: str, problem: str) -> UserError:
    problem = re.split(r"\n +\d+ \| |\n<state>", problem)[0]  # the rest quotes the grammar
    reason = next(found.expand(said) for sign, said in REASONS.items() if (found := re.search(sign, problem)))
    return UserError(Setting(setting), f" can't be enforced: {reason:.300}.")


def _narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """Changed only in ways that allow no answer which the original forbids."""
    if not re.match(r"https?://json-schema.org/draft(-0[467]|/20)", str(schema.get("$schema"))):
        schema.pop("$schema", None)  # llguidance would look for that document
    parts = list(_parts(schema))
    # A small model pads an object with keys of its own. They are ruled out unless another part may ask for them.
    is_composed = re.search('"(oneOf|allOf)": ', json.dumps(schema)) or any(
        part.keys() & {"anyOf", "$ref"} and part.keys() & {"properties", "required", "minProperties"} for part in parts
    )
    for part in parts:
        for keyword in [keyword for keyword, value in NO_CONSTRAINT.items() if part.get(keyword) == value]:
            del part[keyword]
        _narrow_bound(part, "minimum", "exclusiveMinimum", inwards=1)
        _narrow_bound(part, "maximum", "exclusiveMaximum", inwards=-1)
        named, required = part.get("properties"), part.get("required", [])
        is_complete = isinstance(named, dict) and isinstance(required, list) and all(str(n) in named for n in required)
        if is_complete and not (is_composed or part.keys() & OPEN_OBJECT):
            part |= {"type": part.get("type", "object"), "additionalProperties": False}
    return schema


def _narrow_bound(part: dict[str, Any], inclusive: str, exclusive: str, inwards: int) -> None:
    """llguidance can't spell a huge range, and lets 0 into a narrow one such as (0, 0.5]."""
    keyword = inclusive if isinstance(part.get(exclusive, False), bool) else exclusive  # draft 4 has a flag
    if isinstance(bound := part.get(keyword), int | float):
        if -inwards * bound > LARGEST_BOUND:
            part[keyword] = -inwards * LARGEST_BOUND
        elif part.get(exclusive, False) is not False and bound == round(bound):
            part[keyword] = round(bound + inwards * 1e-9, 9)


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and every one inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([list(schema[key].values()) for key in NAMED_PARTS if isinstance(schema.get(key), dict)])
        yield from _parts([schema.get(key) for key in OTHER_PARTS])
