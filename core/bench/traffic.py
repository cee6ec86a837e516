"""What `bench --concurrency` and `lab batch` time: callers who each send a prompt once they have an answer."""

from collections import deque
from collections.abc import Iterator, Mapping

from core.bench.study import TIME_SLICE_SECONDS, Study, entrant
from core.engine.batch import Batch
from core.engine.engine import engine_of
from core.prompts import Prompt
from core.racing.lane import TimedLane
from core.racing.race import Runner, take_turns
from core.racing.steps import Lane


class Traffic:
    """One contender's share of the benchmark. Its requests share a batch, and its clock is that batch's."""

    def __init__(
        self, study: Study, contender: str, prompts: list[Prompt], callers: int, owner: str | None = None
    ) -> None:
        self.lanes: list[TimedLane] = []
        self._study, self._unsent, self._owner = study, deque(prompts), owner
        self._entrant = entrant(contender, study.pair, study.settings)
        self._batch, self._engine = Batch(callers), engine_of(study.pair)

    @property
    def clock(self) -> float:
        return self._batch.clock

    @property
    def finished(self) -> bool:
        return not (self._unsent or len(self._batch))

    def results(self) -> list[Lane]:
        return [lane.result(whole=True) for lane in self.lanes]

    def step(self) -> None:
        while self._unsent and len(self._batch) < self._batch.max_requests:
            prompt = self._unsent.popleft()
            runner = self._entrant.predicting(prompt.prediction)
            encoded = runner.pair.encode_prompt(prompt.messages, runner.settings)
            self.lanes.append(TimedLane(runner, encoded, self._owner, False, self._study.report, self._batch))
        self._engine.step(self._batch)
        if error := next((lane.request.error for lane in self.lanes if lane.request.error), None):
            raise error

    def close(self) -> None:
        self._engine.cancel(*(lane.request for lane in self.lanes))


def serve(study: Study, sides: Mapping[str, Runner[None]], prompts: list[Prompt], callers: int) -> Iterator[None]:
    """Yields after each step. The sides interleave only if both fit the KV pool, or one would be timed waiting."""
    sizes = sorted(study.reserved(prompt, study.settings) for prompt in prompts)
    models = filter(None, (study.pair.target, study.pair.draft))
    both_fit = all(model.pool.has_room(2 * sum(sizes[-callers:])) for model in models)
    for together in [sides] if both_fit else [{name: side} for name, side in sides.items()]:
        for _ in take_turns(together, TIME_SLICE_SECONDS):
            study.check()
            yield
