"""A bounded priority queue of jobs for the worker process, and the supervision that keeps that process alive.

The queue lives here and not in the process, so that those who wait keep their places if it dies.
No method but `close` waits for the process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from core import UserError
from core.errors import Notice
from core.process import Child, ChildDiedError
from demo.server.jobs import BusyError, Done, Job, Visit
from demo.server.worker import FREE_MEMORY, TRY_AGAIN, Forget, FromWorker, JobEvent, Loader, Status, Stop, serve
from demo.view.wording import count

# Time is counted in ticks and not read off a clock, so a laptop that wakes from sleep finds nothing overdue.
TICK_SECONDS = 0.5
SILENT_SECONDS = 15.0  # the process sends a heartbeat every second
SILENT_LOADING_SECONDS = 240.0  # but not from within the library calls that load weights
UNREAD_SECONDS = 10.0  # after which a visitor's race is stopped, or passed over in the queue
RELOAD_SECONDS = 30.0  # for which their place and their KV cache are kept, in case the tab comes back
IDLE_SECONDS = 1800.0  # after which a visit that never said goodbye is taken to have left
FOR_VISITORS = {  # in place of a status's message
    "loading": "Loading the models",
    "failed": "The models could not be loaded. The presenter's page and the server's terminal say why.",
}


class JobQueue:
    """Without `load` there are no models, and no process. `put_on_air` is given each public race as it starts."""

    def __init__(
        self, load: Loader | None, size: int, announce: Callable[[Status], None], put_on_air: Callable[[Job], None]
    ) -> None:
        self._load, self._size, self._announce, self._put_on_air = load, size, announce, put_on_air
        self._announcer = ThreadPoolExecutor(1)  # so that a closed or stalled terminal holds up no race
        self._lock, self._closed = threading.Condition(), threading.Event()
        self._waiting: list[Job] = []
        self._running: Job | None = None
        self._cached: dict[str, float] = {}  # for each owner, the seconds until their KV cache is dropped
        self.status = Status("replay", "Replaying a recording. No models are loaded.")
        if load:
            self._set(Status("loading", "Starting the worker process"))
            self._start()  # at once, so that it inherits the environment as it is now, with the user's proxies
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()
            threading.Thread(target=self._enforce_timeouts, daemon=True).start()

    def status_for(self, visit: Visit) -> str:
        status = self.status
        return status.message if visit.presenter else FOR_VISITORS.get(status.state, status.message)

    def submit(self, job: Job) -> None:
        """A streamed job takes the place of its visit's last of the same kind."""
        if not self._load:
            raise UserError("This server only replays. Start it without `replay` to run races.")
        with self._lock:
            replaced = self._jobs_of(job.visit, job.is_experiment) if job.request and job.request.streamed else []
            ahead = sum(waiting not in replaced for waiting in self._waiting)
            if ahead >= self._size and not job.urgent:
                raise BusyError(f"The queue is full, with {count(ahead, 'race')} waiting. Try again in a minute.")
            for old in replaced:
                self.stop(old)
            job.queued = True
            self._waiting.append(job)
            self._waiting.sort(key=lambda waiting: not waiting.urgent)
            running = self._running
            if running and running not in replaced and _interrupts(job, running):
                what = "an experiment" if job.is_experiment else "a race"
                running.tell("notice", f"The presenter started {what}, so this race was cut short.")
                self.stop(running)
            if self.status.state == "failed":  # the cause may have passed
                self._set(Status("loading", "Trying to load the models again"))
            self._advance()

    def stop(self, job: Job, at: float | None = None) -> None:
        with self._lock:
            if job is self._running:
                self._child.send(Stop(at))
            elif job in self._waiting:
                self._waiting.remove(job)
                job.tell("cancelled", job.problem or "Stopped before it began.")

    def forget(self, owner: str) -> None:
        """Stop this owner's races, and drop their KV cache. A race that isn't on air yet never will be."""
        with self._lock:
            for job in self._jobs():
                if job.visit.owner == owner and not job.is_experiment:
                    job.public = False
                    self.stop(job)
            if self._cached.pop(owner, None) is not None:
                self._child.send(Forget(owner))

    def leave(self, visit: Visit) -> None:
        """The tab has closed. It may only be reloading, so a place in the queue is kept, though not served."""
        with self._lock:
            if visit.owner in self._cached:
                self._cached[visit.owner] = min(self._cached[visit.owner], RELOAD_SECONDS)
            for job in self._jobs_of(visit, experiment=False):
                job.tab_closed, job.unread_seconds = True, UNREAD_SECONDS
                if job is self._running and not visit.presenter:  # the presenter's goes on, for the room
                    self.stop(job)

    def waiting_message(self, job: Job) -> str | None:
        with self._lock:
            if job not in self._waiting:
                return None
            what = "experiment" if job.is_experiment else "race"
            if self.status.state == "loading":
                return Notice(f"Your {what} will start when the models are ready. ", self.status_for(job.visit))
            if self._running and self._running.is_experiment and job.visit.presenter:
                return f"An experiment is running. Your {what} starts when it ends, or when you stop it in the Lab."
            place = self._waiting.index(job) + 1
            return f"You are number {place} in the queue. One race runs at a time, to keep the clocks fair."

    def switch(self, load: Loader) -> None:
        """Load other models in a new process, once the old one is gone."""
        with self._lock:
            self._load = load
            self._kill("The presenter switched models, so this must be run again.")
            self._set(Status("loading", "Switching models"))

    def close(self) -> None:
        if not self._load:
            return
        with self._lock:
            self._closed.set()
            self._kill("The server is shutting down.", waiting_too=True)
            self._lock.notify()
        self._supervisor.join(30)
        self._announcer.shutdown(wait=False, cancel_futures=True)

    def _jobs(self) -> list[Job]:
        return [job for job in (*self._waiting, self._running) if job]

    def _jobs_of(self, visit: Visit, experiment: bool) -> list[Job]:
        return [job for job in self._jobs() if job.belongs_to(visit) and job.is_experiment == experiment]

    def _advance(self) -> None:
        job = next((job for job in self._waiting if job.urgent or job.unread_seconds < UNREAD_SECONDS), None)
        if job and self.status.state == "ready" and not self._running:
            self._waiting.remove(job)
            self._running = job
            self._cached[job.visit.owner] = IDLE_SECONDS
            self._child.send(job.request)

    def _start(self) -> None:
        assert self._load
        self._child = Child(partial(serve, self._load))
        self._killed, self._silence, self._silence_limit = False, 0.0, SILENT_LOADING_SECONDS

    def _kill(self, why: str, waiting_too: bool = False) -> None:
        self._killed = True
        self._child.kill()
        for job in self._jobs():
            if waiting_too or job is self._running:
                job.tell("error", self.status_for(job.visit) if self.status.state == "failed" else why)
        self._running, self._waiting = None, [job for job in self._waiting if not job.done]

    def _set(self, status: Status) -> None:
        with self._lock:
            self.status = status
            self._lock.notify()
        self._announcer.submit(self._announce, status)

    def _supervise(self) -> None:
        """Take the process's messages until it is gone, and then start another, unless loading has failed."""
        while True:
            try:
                while True:
                    self._handle(self._child.receive())
            except ChildDiedError as died:
                self._lose_process(str(died), FREE_MEMORY if died.was_killed else TRY_AGAIN)
            with self._lock:
                self._lock.wait_for(lambda: self._closed.is_set() or self.status.state != "failed")
                if self._closed.is_set():
                    return
                self._start()

    def _handle(self, message: FromWorker) -> None:
        with self._lock:
            if self._killed:
                return
            self._silence = 0
            match message:
                case Status("failed"):
                    self._give_up(message.message)
                case Status() if message != self.status:
                    self._silence_limit = SILENT_SECONDS if message.setup else SILENT_LOADING_SECONDS
                    self._set(message)
                case JobEvent(kind, event) if self._running:
                    self._silence_limit = SILENT_LOADING_SECONDS if kind == "progress" else SILENT_SECONDS
                    self._running.events.append(event)
                    if kind == "start" and self._running.public:
                        self._put_on_air(self._running)
                case Done() if self._running:
                    self._running.finish(message)
                    self._running, self._silence_limit = None, SILENT_SECONDS
            self._advance()

    def _lose_process(self, how: str, advice: str = TRY_AGAIN) -> None:
        with self._lock:
            if self._killed:
                return
            if self.status.state == "ready":
                self._kill(f"The worker process {how}. It is restarting, and the race must be run again.")
                self._set(Status("loading", f"The worker process {how}, and is restarting"))
            else:  # loading again unasked would most likely fail again
                self._give_up(Notice(f"While loading, the worker process {how}. ", advice))

    def _give_up(self, why: str) -> None:
        self._set(Status("failed", why))
        self._kill(why, waiting_too=True)

    def _enforce_timeouts(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                self._silence += TICK_SECONDS
                if self._silence > self._silence_limit:
                    self._lose_process("stopped answering")
                for job in self._jobs():
                    job.unread_seconds += TICK_SECONDS
                    limit = UNREAD_SECONDS + (0 if job is self._running else RELOAD_SECONDS)
                    if job.unread_seconds > limit and not job.urgent:
                        job.problem = "Nobody was reading this race, so it lost its place. Run again."
                        self.stop(job)
                for owner in list(self._cached):
                    self._cached[owner] -= TICK_SECONDS
                    if self._cached[owner] < 0:
                        del self._cached[owner]
                        self._child.send(Forget(owner))
                self._advance()


def _interrupts(job: Job, running: Job) -> bool:
    """The presenter cuts short any race with a race, and a visitor's with an experiment. Experiments are never lost."""
    return job.urgent and not running.is_experiment and not (job.is_experiment and running.urgent)
