"""The work that the engine process can be given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from core import Race, Settings
from core.experiments.lab import run_experiment
from core.experiments.study import Study
from core.models.pair import Pair
from core.progress import Progress
from core.prompts import Prompt
from demo.view.events import Event, end_event, start_event, step_event
from demo.view.results import result_event

Send = Callable[[Event], None]
ShouldStop = Callable[[], bool]


class Task(Protocol):
    def run(self, pair: Pair, send: Send, should_stop: ShouldStop) -> None: ...


@dataclass(frozen=True)
class RaceTask:
    prompt: str
    settings: Settings
    streamed: bool = True  # otherwise the only event is the whole record

    def run(self, pair: Pair, send: Send, should_stop: ShouldStop) -> None:
        with Race(pair, self.prompt, self.settings) as race:
            if self.streamed:
                send(start_event(race.record()))
            for lane, step in race:
                if self.streamed:
                    send(step_event(lane, step, self.settings, race.has_finished(lane)))
                if should_stop():
                    break
            record = race.record()
        send(end_event(record) if self.streamed else {"type": "record", "record": record.model_dump()})


class StoppedError(Exception):
    pass


@dataclass(frozen=True)
class LabTask:
    name: str
    prompts: list[Prompt]
    settings: Settings

    def run(self, pair: Pair, send: Send, should_stop: ShouldStop) -> None:
        def check() -> None:
            if should_stop():
                raise StoppedError

        def report(progress: Progress) -> None:
            check()
            send({"type": "progress", "message": progress.message, "fraction": progress.fraction})

        try:
            send(result_event(run_experiment(self.name, Study(pair, self.prompts, self.settings, report, check))))
        except StoppedError:
            send({"type": "cancelled", "message": "The experiment was stopped."})
