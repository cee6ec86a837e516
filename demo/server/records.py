"""A record as a job's events, or as a page. Each function takes and gives text, which is cheap between processes."""

from functools import cache

from core import Record
from demo import assets
from demo.server.jobs import Done, encode
from demo.view.events import end_event, replay_events
from demo.view.standalone import export_html


def ending(record: Record | str, until: float | None = None) -> Done:
    """The models run ahead of the display, so a stopped race is cut at the clock that its viewer had seen."""
    record = Record.model_validate_json(record) if isinstance(record, str) else record
    record = record if until is None else record.until(until)
    return Done([encode(end_event(record, until))], record.to_json())


def open_record(content: str | bytes) -> Done:
    return replay(Record.from_json(content))


def replay(record: Record) -> Done:
    return Done([encode(event) for event in replay_events(record)], record.to_json())


def export_record(content: str | bytes, title: str | None) -> bytes:
    return export_html([Record.from_json(content)], title).encode()


@cache
def shipped(file: str) -> Done:
    return open_record(assets.read(file))
