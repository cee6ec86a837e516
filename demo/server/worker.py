"""The worker process: loads the models, then runs one request at a time."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from core import Race, UserError
from core.backends.base import PREFILL_CHUNK
from core.bench.lab import run_experiment
from core.bench.study import Study
from core.engine.engine import forget
from core.errors import Notice, Setting
from core.models.loading import load_spec, needs_another_target, variant
from core.models.pair import Pair
from core.models.setup import Setup
from core.models.spec import PairSpec
from core.models.store.jobs import OUT_OF_MEMORY
from core.progress import Progress, Report
from core.racing.contenders import CONTENDERS, contender
from demo.labels import for_page
from demo.server.jobs import Done, LabRequest, RaceRequest, encode, message_event
from demo.server.records import ending
from demo.view.events import Event, start_event, step_event

PROGRESS_SECONDS = 0.25
HEARTBEAT_SECONDS = 1.0
IDLE_SECONDS = 1.0  # without a request, before the last answer is prefilled for a follow-up
STUCK_SECONDS = 600  # for one step of a request. The longest is a pass without the KV cache over a full context.
VISITORS_UNCACHED_TOKENS = 2 * PREFILL_CHUNK  # nothing can interrupt a pass, and an uncached one covers the whole text
NO_MEMORY = (*OUT_OF_MEMORY, "Failed to allocate", "Cannot allocate memory")  # OpenVINO's words, and the system's
FREE_MEMORY = Notice("Close other programs, or try ", Setting("pair", "quick"), ".")
TRY_AGAIN = "Run a race to try again, and please report it if it recurs."


@dataclass(frozen=True)
class Status:
    state: Literal["loading", "ready", "failed", "replay"]
    message: str = ""  # it may name the server's paths, so it is not for visitors
    fraction: float | None = None
    setup: Setup | None = None
    unloaded: frozenset[str] = frozenset()  # the contenders whose weights would take minutes to load
    repetition_penalty: float = 1.0  # the target's own


class Stop(NamedTuple):
    at: float | None = None  # the clock at which a race is cut, which is as far as its viewer had seen


class Forget(NamedTuple):
    owner: str  # whose KV cache is to be dropped


class JobEvent(NamedTuple):
    kind: str
    json: str  # encoded once, however many watch


Loader = Callable[[Report], Pair]
FromWorker = Status | JobEvent | Done | None  # None is a heartbeat


class StoppedError(Exception):
    """The request was stopped before it had anything to show."""


def load_for(spec: PairSpec, contenders: Iterable[str], report: Report) -> Pair:
    """With the weights of the operator's contenders, so that no race in a talk waits for them."""
    pair = load_spec(spec, report)
    for name in contenders:
        variant(pair, contender(name).variant, report)
    return pair


def serve(load: Loader, pipe: Connection) -> None:
    worker = Worker(pipe)
    try:
        pair = load(worker.report)
    except Exception as error:
        return worker.send(Status("failed", why_not_loaded(error)))
    while True:
        worker.send(Status("ready", "", None, pair.setup, _unloaded(pair), pair.repetition_penalty))
        request = worker.next_request()
        if isinstance(request, Forget):
            forget(pair, request.owner)
        else:
            worker.send(worker.run(request, pair))


def why_not_loaded(error: Exception) -> str:
    """Memory is blamed only where there is a sign of it."""
    if isinstance(error, UserError):
        return error.message
    said = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    if isinstance(error, MemoryError) or any(sign in said for sign in NO_MEMORY):
        return Notice("There isn't enough memory to load the models. ", FREE_MEMORY)
    return f"The models could not be loaded ({said[:600]}). {TRY_AGAIN}"


class Worker:
    """The main thread runs requests. A second one takes the server's messages, and sends the heartbeat."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._sending = pipe, threading.Lock()
        self._requests: SimpleQueue[RaceRequest | LabRequest | Forget] = SimpleQueue()
        self._last_race: Race | None = None  # its follow-up is prepared for, if nothing else comes
        self._stop: Stop | None = None
        self._step_began: float | None = None  # None outside a request
        self._last_progress = "", 0.0
        threading.Thread(target=self._listen, daemon=True).start()

    def next_request(self) -> RaceRequest | LabRequest | Forget:
        race, self._last_race = self._last_race, None
        with suppress(Empty):
            return self._requests.get(timeout=IDLE_SECONDS)
        if race:
            race.prefill_follow_up(should_stop=lambda: not self._requests.empty())
        del race  # a finished race's prompt isn't kept
        return self._requests.get()

    def run(self, request: RaceRequest | LabRequest, pair: Pair) -> Done:
        self._step_began, self._last_progress, kind = time.monotonic(), ("", 0.0), "error"
        try:
            if isinstance(request, RaceRequest):
                return self._race(request, pair)
            study = Study(pair, request.prompts, request.settings, self.report, self._raise_if_stopped)
            return Done(result=run_experiment(request.name, study))
        except StoppedError:
            kind = "cancelled"
            problem = "Stopped before it began." if isinstance(request, RaceRequest) else "The experiment was stopped."
        except UserError as error:
            problem = error.message
        except Exception as error:
            with suppress(OSError):  # standard error may be closed
                traceback.print_tb(error.__traceback__)  # without the message, which might quote a prompt
            problem = f"The worker process hit a fault ({type(error).__name__}). Run again."
        finally:
            self._step_began = None
        return Done([message_event(kind, problem)], problem=problem)

    def _race(self, request: RaceRequest, pair: Pair) -> Done:
        _refuse_costly(request, pair)
        lanes = {"baseline": request.baseline, "challenger": request.challenger}
        with Race(pair, request.messages, request.settings, **lanes, owner=request.owner, report=self.report) as race:
            began, outset, stop, problem = time.monotonic(), race.record(), None, None
            if request.streamed:
                self._emit(start_event(outset))
            for lane, step in race:
                if request.streamed:
                    self._emit(step_event(lane, step, outset, race.has_finished(lane)))
                if stop := self._asked_to_stop():
                    break
                if request.seconds and time.monotonic() - began > request.seconds:
                    problem = f"This server gives a race {request.seconds:g} s, so this one was cut short."
                    break
            record, self._last_race = race.record(), race
        if problem and record.stopped:
            self._emit({"type": "notice", "message": problem})
        done = ending(record, stop.at if stop else None) if request.streamed else Done([], record.to_json())
        return replace(done, problem=problem if record.stopped else None)

    def send(self, message: FromWorker) -> None:
        with self._sending:
            self._pipe.send(message)

    def report(self, progress: Progress) -> None:
        """Within a stage only the figures at the end of the message change, so few of those are passed on."""
        if in_request := self._step_began is not None:
            self._raise_if_stopped()
        stage, (last_stage, last_time) = progress.message[:12], self._last_progress
        if stage != last_stage or time.monotonic() - last_time > PROGRESS_SECONDS:
            self._last_progress = stage, time.monotonic()
            if in_request:
                self._emit({"type": "progress", "message": for_page(progress.message), "fraction": progress.fraction})
            else:
                self.send(Status("loading", progress.message, progress.fraction))

    def _emit(self, event: Event) -> None:
        self.send(JobEvent(event["type"], encode(event)))

    def _asked_to_stop(self) -> Stop | None:
        self._step_began = time.monotonic()
        return self._stop

    def _raise_if_stopped(self) -> None:
        if self._asked_to_stop():
            raise StoppedError

    def _listen(self) -> None:
        with suppress(EOFError, OSError):  # the server has gone
            while True:
                if self._pipe.poll(HEARTBEAT_SECONDS):
                    self._take(self._pipe.recv())
                began = self._step_began
                if began is None or time.monotonic() - began < STUCK_SECONDS:
                    self.send(None)

    def _take(self, message: RaceRequest | LabRequest | Stop | Forget) -> None:
        if isinstance(message, Stop):
            self._stop = self._stop or message  # the first says where the race is cut
            return
        if not isinstance(message, Forget):
            self._stop = None  # it was for an earlier request
        self._requests.put(message)


def _unloaded(pair: Pair) -> frozenset[str]:
    return frozenset(name for name, each in CONTENDERS.items() if needs_another_target(pair, each.variant))


def _refuse_costly(request: RaceRequest, pair: Pair) -> None:
    for lane in map(contender, sorted({request.baseline, request.challenger} - request.trusted)):
        if lane.name in _unloaded(pair):
            raise UserError(
                f"{lane.label} needs other weights, and only the presenter may load them. Choose another contender."
            )
        if lane.cached:
            continue
        tokens = len(pair.encode_prompt(request.messages, request.settings).tokens) + request.settings.max_new_tokens
        if tokens > VISITORS_UNCACHED_TOKENS:
            limit = f"Without the KV cache, a visitor's prompt and answer may take {VISITORS_UNCACHED_TOKENS} tokens"
            advice = Notice("Shorten the prompt, or lower ", Setting("max_new_tokens"), ".")
            raise UserError(f"{limit}, and these could take {tokens:,}. ", advice)
