"""Other engines, timed on the same prompts. They are an optional extra, imported only when asked for."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, Self

from core import machine
from core.bench.study import Study
from core.engine.batch import collector_paused
from core.errors import Notice, Setting, UserError
from core.models.setup import Setup
from core.models.spec import PairSpec
from core.process import Child, ChildDiedError
from core.progress import Progress, Report
from core.settings import Settings

PEERS = ("genai", "transformers")
MEMORY_BUDGET = 16e9  # for our models and one peer's together: a common laptop's memory
LEAVE_IT_OUT = Notice("Leave it out of ", Setting("peers"), ".")


@dataclass(frozen=True)
class Terms:
    """All that a peer needs to race as we do. It can be sent to another process."""

    spec: PairSpec
    setup: Setup
    settings: Settings
    stop_tokens: frozenset[int]
    memory: float  # the bytes that it should keep to
    notes: list[str] = field(default_factory=list)  # what the peer wants said of how it ran

    @classmethod
    def of(cls, study: Study) -> Self:
        pair, memory = study.pair, MEMORY_BUDGET - machine.peak_memory()
        # Our own models are loaded, and a peer checks for itself what it needs.
        spec = replace(pair.spec, check_memory=False)
        return cls(spec, pair.setup, study.settings, pair.stop_tokens, memory)


def parse_peers(names: str) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))
    for name in chosen:
        if name not in PEERS:
            raise UserError(f"No peer is called {name!r}. Choose from {', '.join(PEERS)}.")
    if "genai" in chosen and not find_spec("openvino_genai"):
        raise UserError('OpenVINO GenAI is not installed. In the project\'s folder, run: pip install ".[peers]"')
    return chosen


def load_peer(name: str, terms: Terms, report: Report) -> Any:
    """A peer has `configurations`, of which those that don't speculate begin with "plain", and `run`s them."""
    if name == "genai":
        from core.bench.peers.genai import GenAI

        return GenAI(terms, report)
    from core.bench.peers.pytorch import Transformers

    return Transformers(terms, report)


class PeerProcess:
    """A peer in a process of its own, which gives all its memory back, and whose crash isn't ours. Close it."""

    def __init__(self, name: str, study: Study) -> None:
        self.name, self._report = name, study.report
        study.report(Progress(f"Starting {name}"))
        self._child = Child(partial(_serve, name, Terms.of(study)))
        self.close = self._child.close
        try:
            self.configurations, notes = self._reply()
        except BaseException:
            self.close()
            raise
        study.notes += notes

    def run(self, configuration: str, prompt: list[int], max_new_tokens: int) -> list[float]:
        """Each token's time since the prompt was given. We wait meanwhile, so the peer has the whole CPU."""
        self._child.send((configuration, prompt, max_new_tokens))
        return list(self._reply())

    def _reply(self) -> Any:
        try:
            while isinstance(reply := self._child.receive(), Progress):
                self._report(reply)
        except ChildDiedError as died:
            raise UserError(f"The process of {self.name} {died}. ", LEAVE_IT_OUT) from None
        if isinstance(reply, UserError):
            raise reply
        return reply


def _serve(name: str, terms: Terms, pipe: Connection) -> None:
    try:
        peer = load_peer(name, terms, pipe.send)
        pipe.send((peer.configurations, terms.notes))
        while True:
            request, began = pipe.recv(), time.perf_counter()
            with collector_paused():  # as in our own lanes
                clocks = peer.run(*request)
            pipe.send([clock - began for clock in clocks])
    except UserError as error:
        pipe.send(error)
    except (RuntimeError, ValueError) as error:  # how both engines refuse a model
        pipe.send(UserError(f"{name} can't run these models: {str(error).strip()[-300:]} ", LEAVE_IT_OUT))
