"""The target's answers to the prompts, with its top log-probabilities at every token."""

from collections import defaultdict
from concurrent.futures import Future, wait
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.bench.study import Study
from core.callers import Callers
from core.decoding.logprobs import TokenLogprobs
from core.distill.workspace import Workspace, write_whole
from core.progress import Progress
from core.prompts import Prompt
from core.settings import NO_DRAFTER

TOP = 20
MAX_SAMPLES = 24  # for each prompt; sample 0 is the greedy answer
MAX_ANSWERS = 50_000  # in a round. Each waits in a queue, and a CPU takes days for so many
SIBLINGS = 3  # samples that start together, so that their prompt is prefilled once


class Sample(NamedTuple):
    prompt: NDArray[np.int64]
    answer: NDArray[np.int64]
    top_tokens: NDArray[np.int64]  # a row for each token of the answer, likeliest first
    top_log_probabilities: NDArray[np.float32]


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
    first_sample = MAX_SAMPLES * workspace.state.get("rounds", 0)  # so that each round samples other answers
    # However short the time, there must be something to learn from, to choose by and to report on.
    essential = [("held", 0, 0), ("train", 0, 0), ("train", 0, choosing)]
    tasks = essential + [("held", 0, place) for place in range(len(parts["held"]))]
    tasks += [("train", 0, place) for place in range(choosing)]
    learned = product(range(0, MAX_SAMPLES, SIBLINGS), range(choosing, len(parts["train"])), range(SIBLINGS))
    tasks += [("train", first + sibling, place) for first, place, sibling in islice(learned, MAX_ANSWERS)]

    def converse(part: str, sample: int, place: int) -> list[Prompt]:
        """Answer each turn that has no file yet, and return the turns. A follow-up comes after the greedy answer."""
        turns = [parts[part][place]]
        if sample and turns[0].follow_ups:
            turns = futures[part, 0, place].result()
        seed, temperature = (first_sample + sample) * 100_003 + place, 0.9 if sample else 0
        settings = study.settings.but(temperature=temperature, top_p=0.95, seed=seed, drafter=NO_DRAFTER, logprobs=TOP)
        for depth, turn in enumerate(turns):  # which a greedy answer extends
            file = workspace.work / f"{part}-{sample:02}-{place:06}{f'-{depth}' * bool(depth)}.npz"
            if not (file.exists() or callers.is_stopped):
                pieces = callers.answer(turn.messages, **settings.model_dump())
                # The start of an answer teaches as much as the rest.
                if pieces.answer.logprobs and (pieces.result or workspace.seconds >= until):
                    _save(pieces.answer.prompt.tokens, pieces.answer.logprobs, file)
            if not sample and turn.follow_ups and file.exists():
                with np.load(file) as arrays:
                    answer = study.pair.tokenizer.decode(arrays["answer"].tolist(), study.settings.raw)
                turns += filter(None, [study.follow_up(turn, answer)])
        return turns

    futures, began = dict[tuple[str, int, int], Future[list[Prompt]]](), workspace.state["start"]
    with Callers(study.pair) as callers:
        for task in dict.fromkeys(tasks):
            futures[task] = callers.submit(converse, *task)
        for done, (task, future) in enumerate(futures.items()):
            while task in essential or workspace.seconds < until:
                share = min(1, (workspace.seconds - began) / max(until - began, 1))
                workspace.note()
                study.report(Progress(f"The target is answering the prompts: {done} answers", share))
                if wait([future], timeout=1).done and future.result():  # which raises what its thread raised
                    break


def _save(prompt: list[int], tokens: list[TokenLogprobs], file: Path) -> None:
    top_tokens = np.array([[each.id for each in token.top] for token in tokens])
    top = np.array([[each.logprob for each in token.top] for token in tokens], np.float32)
    sample = Sample(np.array(prompt), np.array([token.id for token in tokens]), top_tokens, top)
    write_whole(file, lambda stream: np.savez(stream, **sample._asdict()))
