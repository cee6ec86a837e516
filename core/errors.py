"""Errors and advice for a person. They name settings, and each front end words those in its own way.

>>> error = UserError("The prompt is too long. Raise ", Setting("max_context"), ".")
>>> str(error)
'The prompt is too long. Raise max_context.'
>>> worded(error, lambda setting: "--" + setting.name.replace("_", "-"))
'The prompt is too long. Raise --max-context.'
"""

from collections.abc import Callable
from typing import NamedTuple, Self


class Setting(NamedTuple):
    """A setting by its keyword in Python, and the value that a message speaks of, if any."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class Notice(str):
    """Text that names settings. As a plain string it has the library's wording."""

    parts: tuple[str | Setting, ...]

    def __new__(cls, *parts: str | Setting) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the fix."""

    def __init__(self, *parts: str | Setting) -> None:
        self.message = Notice(*parts)
        super().__init__(self.message)


class TooLongError(UserError):
    """A prompt leaves no room in the context for an answer."""


def worded(said: str | Setting | Exception, word: Callable[[Setting], str]) -> str:
    """The text of a message or an error, with each setting as `word` calls it: a flag, a control or a field."""
    if isinstance(said, UserError):
        said = said.message
    if isinstance(said, Notice):
        return "".join(worded(part, word) for part in said.parts)
    return word(said) if isinstance(said, Setting) else str(said)
