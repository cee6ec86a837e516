"""The target's answers to the prompts, with its top log-probabilities at every token."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.backends.base import Logits
from core.backends.selfcheck import log_softmax
from core.bench.study import Study
from core.decoding.answer import Answer
from core.decoding.work import StepOutput
from core.distill.workspace import Workspace, write_whole
from core.engine.batch import Batch
from core.engine.engine import engine_of, forget
from core.engine.request import Request
from core.progress import Progress
from core.prompts import Prompt
from core.settings import NO_DRAFTER

TOP = 24
CONCURRENT = 24
MAX_SAMPLES = 24  # for each prompt
OWNER = "distill"  # in the prefix cache
SIBLINGS = 3  # samples that start together, so that their prompt is prefilled once


class Sample(NamedTuple):
    prompt: NDArray[np.int64]
    answer: NDArray[np.int64]
    top_tokens: NDArray[np.int64]  # a row for each token of the answer, likeliest first
    top_log_probabilities: NDArray[np.float32]


class AnswerTask(NamedTuple):
    """One answer to generate."""

    part: str
    sample: int  # 0 is the greedy answer
    prompt: int
    depth: int = 0  # how many follow-ups into its conversation it is

    def file(self, workspace: Workspace) -> Path:
        turn = f"-{self.depth}" if self.depth else ""
        return workspace.work / f"{self.part}-{self.sample:02}-{self.prompt:06}{turn}.npz"


def load_samples(workspace: Workspace, part: str) -> dict[int, list[Sample]]:
    """By the prompt's place in its part."""
    samples = defaultdict(list)
    for file in sorted(workspace.work.glob(f"{part}-*.npz")):
        with np.load(file) as arrays:
            samples[int(file.stem.split("-")[2])].append(Sample(**arrays))
    return dict(sorted(samples.items()))


def answer_prompts(
    study: Study, parts: dict[str, list[Prompt]], choosing: int, workspace: Workspace, until: float
) -> None:
    """Answer each turn once greedily, and sample more answers to learn from until the time is up.

    The first `choosing` prompts of the training part aren't learned from.
    """
    pair, tasks = study.pair, _tasks(parts, choosing)
    # However short the time, there must be something to learn from, to choose by and to report on.
    essential = [AnswerTask("held", 0, 0), AnswerTask("train", 0, 0), AnswerTask("train", 0, choosing)]
    pending = [task for task in dict.fromkeys(essential + tasks) if not task.file(workspace).exists()]
    first_sample = MAX_SAMPLES * workspace.state.get("rounds", 0)  # so that each round samples other answers
    began = workspace.state["start"]
    running: dict[Request, AnswerTask] = {}
    rows: dict[AnswerTask, list[tuple[NDArray[np.int64], Logits]]] = defaultdict(list)
    engine, batch = engine_of(pair), Batch(CONCURRENT)

    def note(task: AnswerTask, output: StepOutput, _: object) -> None:
        rows[task] += map(_top, output.logits or [])

    def goes_on() -> bool:
        in_time = workspace.seconds < until or not all(task.file(workspace).exists() for task in essential)
        return bool(pending or running) and in_time

    def can_start(task: AnswerTask) -> bool:
        """A follow-up waits for the greedy answer before it."""
        before = task._replace(sample=0, depth=task.depth - 1)
        return not task.depth or (before not in running.values() and before not in pending)

    with ExitStack() as stack:
        stack.callback(forget, pair, OWNER)
        stack.callback(lambda: engine.cancel(*running))
        while goes_on():
            # Joining one at a time spreads the prefills out, so that answers finish, and are saved, steadily.
            has_room = len(running) < CONCURRENT and all(request.passes for request in running)
            if has_room and (task := next(filter(can_start, pending), None)):
                pending.remove(task)
                if prompt := _turn(study, parts[task.part][task.prompt], task, workspace):
                    seed = (first_sample + task.sample) * 100_003 + task.prompt
                    sampling = study.settings.but(temperature=0.9 if task.sample else 0, top_p=0.95, seed=seed)
                    request = Request(
                        pair, Answer.to(pair, prompt.messages, sampling, OWNER), NO_DRAFTER, partial(note, task)
                    )
                    running[request] = task
                    batch.waiting.append(request)
            engine.step(batch)
            for request in [request for request in running if request.is_closed]:
                if request.error:
                    raise request.error
                _save(request, rows.pop(running[request]), running.pop(request).file(workspace))
                workspace.note()
            done = len(tasks) - len(pending) - len(running)
            share = min(1, (workspace.seconds - began) / max(until - began, 1))
            study.report(Progress(f"The target is answering the prompts: {done} answers", share))
        for request, task in running.items():  # the start of an answer teaches as much as the rest
            if rows[task]:
                _save(request, rows[task], task.file(workspace))


def _tasks(parts: dict[str, list[Prompt]], choosing: int) -> list[AnswerTask]:
    turns = {
        part: [(index, depth) for index, prompt in enumerate(prompts) for depth in range(len(prompt.follow_ups) + 1)]
        for part, prompts in parts.items()
    }
    tasks = [AnswerTask("held", 0, *turn) for turn in turns["held"]]
    tasks += [AnswerTask("train", 0, *turn) for turn in turns["train"] if turn[0] < choosing]
    learned = [turn for turn in turns["train"] if turn[0] >= choosing]
    for first in range(0, MAX_SAMPLES, SIBLINGS):
        tasks += [AnswerTask("train", first + sibling, *turn) for turn in learned for sibling in range(SIBLINGS)]
    return tasks


def _turn(study: Study, first: Prompt, task: AnswerTask, workspace: Workspace) -> Prompt | None:
    """The conversation up to the task's turn, with the greedy answers before it. None if it doesn't fit."""
    prompt: Prompt | None = first
    for depth in range(task.depth):
        earlier = task._replace(sample=0, depth=depth).file(workspace)
        if prompt is None or not earlier.exists():
            return None
        with np.load(earlier) as arrays:
            answer = study.pair.tokenizer.decode(arrays["answer"].tolist(), study.settings.raw)
        prompt = study.follow_up(prompt, answer)
    return prompt


def _top(logits: Logits) -> tuple[NDArray[np.int64], Logits]:
    tokens = np.argpartition(logits, -min(TOP, len(logits)))[-TOP:]
    tokens = tokens[np.argsort(-logits[tokens])]
    return tokens, log_softmax(logits)[tokens].astype(np.float32)


def _save(request: Request, rows: list[tuple[NDArray[np.int64], Logits]], file: Path) -> None:
    prompt, answer = np.split(np.array(request.answer.token_ids), [request.answer.prompt_length])
    sample = Sample(prompt, answer, *map(np.stack, zip(*rows, strict=True)))

    def write(staged: Path) -> None:
        with staged.open("wb") as stream:
            np.savez(stream, **sample._asdict())

    write_whole(file, write)
