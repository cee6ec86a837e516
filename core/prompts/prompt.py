"""One prompt of a file, and the row that it came from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from core.conversation import Message
from core.errors import Setting, UserError

NO_GROUP = "ungrouped"
FIELD = Setting("field")


@dataclass(frozen=True)
class Prompt:
    text: str  # the last user message
    group: str = NO_GROUP
    line: int = 0
    messages: tuple[Message, ...] = ()  # the conversation up to its last user turn; by default, `text` alone
    follow_ups: tuple[str, ...] = ()  # user turns to ask after each answer, as MT-Bench has them
    counted_in: str = "line"  # what `line` counts: a JSON list has items, and a Parquet file rows
    prediction: str = ""  # of the answer to `text`
    id: str | int | None = None  # the row's own
    request: dict[str, Any] = field(default_factory=dict, hash=False)  # its own decoding fields, by OpenAI's names
    problem: str = ""  # why the row has no prompt, where every row was asked for

    def __post_init__(self) -> None:
        if not self.messages:
            object.__setattr__(self, "messages", (Message.model_construct(role="user", content=self.text),))

    @property
    def place(self) -> str:
        """Where to look in the file, such as "line 3"."""
        return f"{self.counted_in} {self.line}"


class Row(NamedTuple):
    """A line of text, a JSON value or a table's row."""

    value: Any
    number: int
    counted_in: str = "line"
    is_whole_file: bool = False

    @property
    def place(self) -> str:
        return f"{self.counted_in} {self.number}"


class FileError(UserError):
    """What is wrong with a file, in words that follow its name."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(f", {place}: " if place else ": ", problem)
