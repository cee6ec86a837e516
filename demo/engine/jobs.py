"""A task's place in the queue, and the events that it has produced."""

import json
from dataclasses import dataclass, field

from demo.engine.tasks import Task


@dataclass(eq=False)
class Job:
    task: Task
    visit: str  # a random name that only its own browser tab knows
    urgent: bool = False  # goes first, and interrupts whatever runs
    public: bool = False  # shown on the watch page
    events: list[str] = field(default_factory=list)  # JSON; only ever appended to, so readers need no lock
    done: bool = False

    def tell(self, kind: str, message: str) -> None:
        self.events.append(json.dumps({"type": kind, "message": message}))

    def end(self, kind: str, message: str) -> None:
        self.tell(kind, message)
        self.done = True
