"""A job: what was asked for and by whom, the events so far, and at the end the record."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from core import Record, Settings, UserError
from core.bench.study import Result
from core.conversation import Message
from core.prompts import Prompt
from demo.labels import for_page
from demo.view.events import LANES, Event

POLL_SECONDS = 0.1  # between a reader's looks at a job
GONE = "The server no longer has this race. Run it again."


class BusyError(UserError):
    """The request is valid, but the server has no room for it now."""


@dataclass(frozen=True)
class Visit:
    """One browser tab, or one client of `/race`."""

    name: str  # random, and known only to itself
    presenter: bool = False
    browser: str | None = field(default=None, compare=False)  # a name that outlasts a reload
    looping: bool = field(default=False, compare=False)  # a booth's loop is asking, and not whoever stands there

    @property
    def is_watched(self) -> bool:
        return self.presenter or self.looping

    @property
    def owner(self) -> str:
        """Whose races and KV cache these are. A visitor who copied the presenter's name would still not get theirs."""
        return f"{'presenter' if self.presenter else 'visitor'} {self.browser or self.name}"


@dataclass(frozen=True)
class RaceRequest:
    messages: tuple[Message, ...]
    settings: Settings
    baseline: str
    challenger: str
    measure_first: bool = False  # the page shows nothing until the race has ended
    streamed: bool = True  # otherwise it has only a record, and leaves its visit's other races alone
    owner: str = ""
    trusted: frozenset[str] = frozenset()  # the contenders that may run whatever they cost
    seconds: float | None = None  # its time limit


@dataclass(frozen=True)
class LabRequest:
    name: str
    prompts: list[Prompt]
    settings: Settings
    streamed = True


@dataclass(frozen=True)
class Done:
    """The rest of a job, or all of a recording. It comes in one piece, so whoever has read the end finds a record."""

    events: list[str] = field(default_factory=list)
    record_json: str | None = None  # a race's, which the server keeps without parsing
    result: Result | None = None  # an experiment's
    problem: str | None = None  # why the job failed, or was cut short


@dataclass(eq=False)
class Job:
    visit: Visit
    request: RaceRequest | LabRequest | None = None  # a built-in recording has none
    id: str = field(default_factory=lambda: secrets.token_urlsafe(16))  # whoever knows it may follow the job

    events: list[str] = field(default_factory=list)  # JSON; only ever appended to, so readers need no lock
    done: bool = False
    record_json: str | None = None
    end: dict[str, Any] | None = None  # the event with the verdict, parsed, and without its charts
    result: Result | None = None
    problem: str | None = None

    # In the queue
    queued: bool = False  # it was run here, and is no file, link or recording
    urgent: bool = False  # goes first, always has a place, and interrupts a visitor
    public: bool = False  # shown on the watch page
    unread_seconds: float = 0
    tab_closed: bool = False

    # In the history
    number: int = 0  # of its row; without one, it is kept only to be played
    is_turn: bool = False  # of a conversation, unlike a step of the tour
    follows: "Job | None" = None  # the turn before it
    current: bool = False  # a reload brings it back

    @property
    def is_experiment(self) -> bool:
        return isinstance(self.request, LabRequest)

    @property
    def turn(self) -> RaceRequest | None:
        return self.request if self.is_turn and isinstance(self.request, RaceRequest) else None

    @property
    def record(self) -> Record | None:
        """Parsed anew each time. Where the JSON or `end` will do, they cost nothing."""
        return Record.model_validate_json(self.record_json) if self.record_json else None

    @property
    def answer(self) -> str:
        """The challenger's."""
        return str(self.end["record"]["speculative"]["text"]) if self.end else ""

    @property
    def is_empty(self) -> bool:
        """Whether it has ended without a token to show."""
        return self.done and not (self.end and any(self.end["record"][lane]["token_ids"] for lane in LANES))

    def belongs_to(self, visit: Visit) -> bool:
        """A reloaded tab has a new name, so a job whose tab has closed passes to its browser."""
        return self.visit == visit or (self.tab_closed and self.visit.owner == visit.owner)

    def finish(self, done: Done) -> "Job":
        self.record_json, self.result, self.problem = done.record_json, done.result, self.problem or done.problem
        if done.record_json and done.events:
            self.end = json.loads(done.events[-1]) | {"charts": None}
        self.events += done.events
        self.done = True
        return self

    def tell(self, kind: str, message: str) -> None:
        """Say why the job won't run to its end. Anything but a notice ends it."""
        self.problem = message
        self.events.append(message_event(kind, message))
        self.done = kind != "notice"


def encode(event: Event) -> str:
    return json.dumps(event, separators=(",", ":"))


def message_event(kind: str, message: str) -> str:
    return encode({"type": kind, "message": for_page(message)})
