"""Other engines, timed on the same prompts. They are an optional extra, imported only when asked for."""

from importlib.util import find_spec
from typing import Protocol

from core.errors import UserError
from core.experiments.study import Study

PEERS = ("genai", "transformers")


class Peer(Protocol):
    name: str
    configurations: list[str]  # the names of those that don't speculate begin with "plain"

    def run(self, configuration: str, prompt: list[int]) -> list[float]:
        """Answer one prompt, and return the time at which each token came."""


def parse_peers(names: str) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))
    for name in chosen:
        if name not in PEERS:
            raise UserError(f"No peer is called {name!r}. Choose from {', '.join(PEERS)}.")
    if "genai" in chosen and not find_spec("openvino_genai"):
        raise UserError('OpenVINO GenAI is not installed. In the project\'s folder, run: pip install ".[peers]"')
    return chosen


def load_peer(name: str, study: Study) -> Peer:
    if name == "genai":
        from core.experiments.peers.genai import GenAI

        return GenAI(study)
    from core.experiments.peers.pytorch import Transformers

    return Transformers(study)
