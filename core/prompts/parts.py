"""Which of a row's fields make its prompt. A row that leaves a doubt is refused."""

import re
from collections.abc import Iterator
from typing import Any

from core.errors import Notice, Setting, UserError
from core.prompts import names
from core.prompts.fields import Field, in_request, select
from core.prompts.formats import is_conversation
from core.prompts.prompt import FIELD
from core.prompts.turns import filled

NO_INPUT = re.compile(r"\s*<?\s*no[ _-]?input( required| needed)?\.?\s*>?\.?\s*", re.IGNORECASE)  # Alpaca's spellings
# Five words, several lines or a sentence, in a script with spaces or without. A tag, a date or an id is none of them.
PROSE = re.compile(r"(\S+\s+){4}\S|.*\n|.*\s\S+[.?!:](\s|$)|.*[\u3002\uff1f\uff01\uff0c]|[^\x00-\u0dff]{12}")
GLANCE = 200  # characters


def named_parts(fields: list[Field], chosen: list[str]) -> list[Field]:
    parts = []
    for path in chosen:
        if not (found := select(fields, path)):
            if not any(field.path for field in fields):
                raise UserError(f"it has no field called {path}, nor any other. Leave out ", FIELD, ".")
            raise UserError(f"no field is called {path}. Give ", FIELD, f" one of: {_listed(fields)}.")
        parts += found
    if any(map(in_request, parts)):  # where `system` can mean nothing else
        parts += [field for field in fields if field.name in names.SYSTEM and field not in parts]
    return [field for field in parts if _says_something(field)]


def recognized_parts(fields: list[Field]) -> list[Field]:
    """In the order that the model reads them."""
    if not any(field.name in names.HEADINGS for field in fields):
        advice = Notice('Write {"prompt": "…"}, or name the field with ', FIELD, ".")
        raise UserError(f"there is no prompt among its fields ({_listed(fields)}). ", advice)
    fields = list(filter(_says_something, fields))
    asking, material = _called(fields, names.ASKING), _called(fields, names.MATERIAL) + _lettered(fields)
    opening = [field for field in asking if field.shared]  # an instruction for a whole list
    own = [field for field in asking if not field.shared]
    own = own or [field for field in material if field.name in names.TEXTS and not field.shared][:1]
    if not own and not opening:
        return []
    material = [field for field in material if field not in own]
    question = _question([*own, *(f for f in material if f.name == "text" and not f.shared)]) if own else opening.pop()
    material = [field for field in material if field.name != "text" or field.shared or not own]
    if is_conversation(question.value):  # which is whole, so that a text beside it has no certain place
        doubtful = [field for field in material if not field.shared and _is_words(field.value)]
        material = [field for field in material if field.shared]
    else:
        doubtful = []
    if question.name == "prompt":  # often a finished text, made of the fields beside it
        material = [field for field in material if not _repeats(field.value, question.value, at_least=20)]
    # A problem's body sets the scene for the question after it.
    opening += [field for field in material if (field.name, question.name) == ("body", "question")]
    parts = [*opening, question, *(field for field in material if field not in opening)]
    parts += _called(fields, (*names.SYSTEM, *names.HISTORY))
    doubtful += [field for field in fields if field.name not in names.KNOWN and _could_belong(field, question)]
    _refuse_doubts([field for field in doubtful if field not in parts], parts, question, fields)
    return parts


def _question(candidates: list[Field]) -> Field:
    """Data sets often repeat the question: as the first of its messages, or inside a finished training text."""
    question = candidates[0]
    for other in candidates[1:]:
        is_inside = other.value == question.value or _repeats(other.value, question.value, 20 * (other.name == "text"))
        if not is_inside and not _repeats(question.value, other.value):
            choices = _choice(question), ", ", _choice(other), ", or ", _choice(question, other), " for both."
            raise UserError(f"both {question.path} and {other.path} could be the prompt. Choose with ", *choices)
        if not is_inside and other.name != "text" and isinstance(question.value, str):
            question = other  # the longer of the two
    return question


def _could_belong(field: Field, question: Field) -> bool:
    """Whether a field with an unknown name holds text that the model may need."""
    words = re.split(r"[._]", field.name)
    is_part = any(map(names.PART.fullmatch, words))
    is_aside = any(map(names.ASIDE.fullmatch, words[words[0] == "source" and is_part :]))  # source_text is none
    if is_aside or (field.shared and field.name == "description"):
        return False
    is_open = field.shared or question.name not in names.FINISHED
    if is_open and (_inner_heading(field) or (is_part and len(words) == 1 and any(_texts(field.value)))):
        return True
    texts = (text.strip()[:GLANCE] for text in _texts(field.value))
    return (is_open or is_part) and any(PROSE.match(text) or (is_part and " " in text) for text in texts)


def _refuse_doubts(doubtful: list[Field], parts: list[Field], question: Field, fields: list[Field]) -> None:
    values = [part.value for part in parts]
    for field in doubtful:
        if not _repeats(question.value, field.value, 20) and not all(_repeats(t, values) for t in _texts(field.value)):
            inner = field._replace(path=".".join(filter(None, (field.path, _inner_heading(field)))))
            with_it = [*parts, inner] if fields.index(field) > fields.index(question) else [inner, *parts]
            advice = Notice("Read it with ", _choice(*with_it), ", or leave it out with ", _choice(*parts), ".")
            raise UserError(f"{field.path[:40]} could be part of the prompt. ", advice)


def _choice(*fields: Field) -> Setting:
    return Setting("field", ",".join(field.path for field in fields))


def _inner_heading(field: Field) -> str | None:
    """Where a list's objects may be prompts of their own, the name that says so."""
    first = field.value[0] if isinstance(field.value, list) else None
    return next((name for name in (*names.ASKING, "input") if name in first), None) if isinstance(first, dict) else None


def _called(fields: list[Field], among: tuple[str, ...]) -> list[Field]:
    return sorted((field for field in fields if field.name in among), key=lambda field: among.index(field.name))


def _lettered(fields: list[Field]) -> list[Field]:
    """Choices in fields of their own, such as A, B, C and D."""
    found = {field.name: match[1] or match[2] for field in fields if (match := names.LETTERED.fullmatch(field.name))}
    if not ({"a", "b"} <= {*found.values()} or {"1", "2"} <= {*found.values()}):
        return []
    return [field for field in fields if field.name in found]


def _says_something(field: Field) -> bool:
    is_placeholder = field.name in names.MATERIAL and isinstance(field.value, str) and NO_INPUT.fullmatch(field.value)
    return filled(field.value) and not is_placeholder


def _is_words(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and isinstance(value[0], str))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _repeats(part: Any, whole: Any, at_least: int = 0) -> bool:
    """Whether `whole` holds the text `part`. A short one, such as "7", may be there by chance."""
    if not isinstance(part, str):
        return bool(part == whole) and not at_least
    return len(part) >= at_least and any(part.strip() in text for text in _texts(whole))


def _listed(fields: list[Field]) -> str:
    return ", ".join(field.path[:40] for field in fields[:12]) or "none"
