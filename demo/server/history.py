"""The one store of races: what each browser has run, opened or played. It is held in memory, within bounds."""

from collections import Counter

from demo.server.jobs import Job, Visit

MOST_ROWS = 100  # for one browser
MOST_UNLISTED = 8  # likewise: each of its tabs may be playing a recording
MOST_BYTES = 64_000_000  # for all visitors together, and as much again for the presenter
LEAST_BYTES = 20_000  # counted for any job: a link costs nothing to open, and their number needs a bound too


class History:
    """Used from the server's event loop alone, so it needs no lock."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    def get(self, name: object) -> Job | None:
        return self._jobs.get(str(name))

    def of(self, visit: Visit) -> list[Job]:
        """This browser's, the newest first."""
        return [job for job in reversed(self._jobs.values()) if job.visit.owner == visit.owner]

    def rows(self, visit: Visit) -> list[Job]:
        return [job for job in self.of(visit) if job.number and job.end and not job.is_empty]

    def find(self, visit: Visit, name: object) -> Job | None:
        return job if (job := self.get(name)) and job.visit.owner == visit.owner else None

    def current(self, visit: Visit) -> Job | None:
        return next((job for job in self.of(visit) if job.current), None)

    def make_current(self, visit: Visit, chosen: Job | None) -> None:
        for job in self.of(visit):
            job.current = job is chosen

    def add(self, job: Job, listed: bool = True) -> Job:
        """A `listed` job gets a row, and becomes its browser's current one."""
        alike = [old for old in self.of(job.visit) if bool(old.number) == listed]
        self._jobs[job.id] = job
        if listed:
            job.number = 1 + next((old.number for old in alike if not old.is_empty), 0)
            self.make_current(job.visit, job)
        oldest = alike[(MOST_ROWS if listed else MOST_UNLISTED) - 1 :]
        self._drop({old for old in (*oldest, *self._excess(job.visit.presenter)) if old.done} - {job})
        return job

    def forget(self, visit: Visit) -> None:
        self._drop(set(self.of(visit)))

    def _excess(self, presenter: bool) -> set[Job]:
        """Whoever holds the most gives up their oldest, so that one visitor's files don't cost the others theirs."""
        sizes = {job: _size(job) for job in self._jobs.values() if job.visit.presenter == presenter}
        held, dropped = Counter[str](), set()
        for job, size in sizes.items():
            held[job.visit.owner] += size
        while held.total() > MOST_BYTES:
            [(owner, _)] = held.most_common(1)
            dropped.add(oldest := next(job for job in sizes if job.visit.owner == owner))
            held[owner] -= sizes.pop(oldest)
        return dropped

    def _drop(self, dropped: set[Job]) -> None:
        self._jobs = {name: job for name, job in self._jobs.items() if job not in dropped}
        for job in self._jobs.values():
            if job.follows in dropped:
                job.follows = None


def _size(job: Job) -> int:
    if not job.request:  # all who play a built-in recording share its events
        return LEAST_BYTES
    return max(LEAST_BYTES, sum(map(len, job.events)) + len(job.record_json or repr(job.request)))
