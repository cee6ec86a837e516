"""What names a race: its contenders, models and settings, on one line or as a row of a table."""

from core.conversation import Message
from core.racing import metrics
from core.racing.record import Record
from core.settings import Settings
from demo.view import wording

COLUMNS = ["Prompt", "Speed-up", "Contenders", "Alpha", "Text", "Settings", "Models"]
DRAFTING = {"drafter", "k", "rule", "shape", "prediction"}  # settings that only a lane that guesses has a use for


def about(record: Record) -> str:
    return f"{wording.models(record.setup, *record.lanes)} · {wording.hardware(record.setup)}"


def recording_label(record: Record) -> str:
    return f"A recording from {record.created[:10]}: {about(record)}"


def earlier(record: Record) -> list[Message]:
    """The messages before the prompt, the system message included."""
    messages, system = list(record.messages[:-1]), record.settings.system
    if system and all(message.role != "system" for message in messages):
        messages.insert(0, Message(role="system", content=system))
    return messages


def summary(messages: list[Message]) -> str:
    said = [f"System message: {shortened(each.content, 80)}" for each in messages if each.role == "system"]
    if asked := [shortened(each.content, 60) for each in messages if each.role == "user"]:
        said.append(f"{wording.count(len(asked), 'earlier turn')}: {' → '.join(asked[-3:])}")
    return " · ".join(said)


def row(record: Record) -> list[str]:
    """A cell for each of COLUMNS."""
    turn = sum(message.role == "user" for message in record.messages)
    return [
        f"Turn {turn}: " * (turn > 1) + shortened(record.prompt, 80),
        wording.times(record.speedup) + " (stopped)" * record.stopped,
        wording.capital(" vs ".join(wording.names(record))),
        wording.percent(metrics.alpha([record.speculative])),
        wording.MISSING if record.speedup is None else "identical" if record.identical else "differs",
        settings(record),
        wording.models(record.setup, *record.lanes),
    ]


def settings(record: Record) -> str:
    """All that could tell two races apart, as it ran: a contender may override what was asked for."""
    given = record.settings
    drafting = " vs ".join(dict.fromkeys(_drafting(x.method.settings(given)) for x in record.lanes if x.method.drafts))
    off = {"repetition_penalty"} if given.repetition_penalty == 1 else set()
    changed = given.model_dump(exclude_defaults=True, exclude=DRAFTING | off | {"temperature"})
    changed = {"max_new_tokens": given.max_new_tokens} | ({"seed": given.seed} if given.temperature else {}) | changed
    sampling = f"T {given.temperature:g}" if given.temperature else "greedy"
    return ", ".join(filter(None, [drafting, sampling, *(_setting(name, value) for name, value in changed.items())]))


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def _drafting(own: Settings) -> str:
    said = [f"drafter {own.drafter}", f"K {own.k}"]
    if own.shape == "chain":
        said.append("shape chain")
    if own.temperature:
        said.append(own.rule)
    if own.prediction:
        said.append(f"prediction {wording.quoted(shortened(own.prediction, 30))}")
    return ", ".join(said)


def _setting(name: str, value: object) -> str:
    words = name.replace("_", "-")
    if name == "max_new_tokens":
        return f"up to {value} tokens"
    if isinstance(value, bool | dict):  # a schema would fill the table
        return f"not {words}" if value is False else words
    if name in ("system", "stop"):
        texts = value if isinstance(value, tuple) else (value,)
        return f"{words} {' '.join(wording.quoted(shortened(str(text), 30) or str(text)) for text in texts)}"
    return f"{words} {value}"
