"""transformers on PyTorch, on the original weights."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from core import machine
from core.backends.selfcheck import SAMPLE
from core.bench.peers import LEAVE_IT_OUT, Terms
from core.errors import UserError
from core.models.store import hub
from core.models.store.prepare import original
from core.models.store.resources import RUNTIME_MEMORY
from core.models.store.source import Source
from core.models.tokenizer import Tokenizer
from core.progress import Progress, Report, size_text


class TorchStreamer:
    def __init__(self) -> None:
        self.clocks: list[float] | None = None

    def put(self, tokens: torch.Tensor) -> None:
        # The first call brings the prompt.
        self.clocks = [] if self.clocks is None else self.clocks + [time.perf_counter()] * tokens.numel()

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, terms: Terms, report: Report) -> None:
        self._terms, self._report, spec = terms, report, terms.spec
        torch.set_num_threads(terms.setup.threads)
        sources = [original(name) for name in (spec.target, spec.draft) if name]
        dtype = choose_dtype(sum(source.parameters for source in sources), terms.memory, machine.available_memory())
        terms.notes.append(f"transformers ran in {str(dtype).removeprefix('torch.')}.")
        self._target, *drafts = (self._load(source, dtype) for source in sources)
        assistance = self._assistance(drafts[0], sources) if drafts else {"prompt_lookup_num_tokens": 5}
        self._modes: dict[str, dict[str, Any]] = {"plain": {}, "assisted": assistance}
        self.configurations = list(self._modes)
        warm_up = Tokenizer.load(sources[0].folder, spec.trust_remote_code).encode(SAMPLE)[:16]
        self.run("assisted", warm_up, 4)

    def run(self, configuration: str, prompt: list[int], max_new_tokens: int) -> list[float]:
        settings, streamer, tokens = self._terms.settings, TorchStreamer(), torch.tensor([prompt])
        options: dict[str, Any] = {
            "attention_mask": torch.ones_like(tokens),
            "eos_token_id": sorted(self._terms.stop_tokens) or None,
            "max_new_tokens": max_new_tokens,
            "repetition_penalty": settings.repetition_penalty,
            "do_sample": settings.temperature > 0,
        }
        if settings.temperature:
            torch.manual_seed(settings.seed)
            options |= {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": settings.top_k}
        self._target.generate(tokens, streamer=streamer, **options, **self._modes[configuration])
        return streamer.clocks or []

    def _assistance(self, draft: Any, sources: list[Source]) -> dict[str, Any]:
        """transformers tells by the vocabularies' sizes whether a draft's guesses need translating."""
        if draft.config.get_text_config().vocab_size == self._target.config.get_text_config().vocab_size:
            return {"assistant_model": draft}
        self._terms.notes.append("transformers used universal assisted generation, for a draft of another vocabulary.")
        ours, its = (Tokenizer.load(each.folder, self._terms.spec.trust_remote_code).pretrained for each in sources)
        # transformers 5.5 hands the draft the positions of the target's tokens, which don't fit its own.
        generate = draft.generate
        draft.generate = lambda position_ids=None, **options: generate(**options)
        return {"assistant_model": draft, "tokenizer": ours, "assistant_tokenizer": its}

    def _load(self, source: Source, dtype: torch.dtype) -> Any:
        hub.download(source, self._report)
        self._report(Progress(f"Loading {source.name} in PyTorch"))
        trust = self._terms.spec.trust_remote_code
        return AutoModelForCausalLM.from_pretrained(source.folder, dtype=dtype, trust_remote_code=trust)


def choose_dtype(parameters: int, budget: float, available: float) -> torch.dtype:
    """Single precision is fast on every CPU. Half the size is the way out where that would be too large."""
    if RUNTIME_MEMORY + 4 * parameters <= min(budget, available):
        return torch.float32
    if (needed := RUNTIME_MEMORY + 2 * parameters) > available:
        raise UserError(
            f"transformers needs about {size_text(needed)} of memory beside our own models, and "
            f"{size_text(available)} is free. ",
            LEAVE_IT_OUT,
        )
    return torch.bfloat16
