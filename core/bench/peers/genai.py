"""OpenVINO GenAI, on the same converted weights."""

import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_tokenizers import convert_tokenizer

from core.backends.openvino.openvino_core import runtime_properties
from core.backends.selfcheck import SAMPLE
from core.bench.peers import Terms
from core.bench.study import Study, peer_lane
from core.engine.batch import collector_paused
from core.models.store.prepare import prepare_pair
from core.progress import Progress, Report
from core.prompts import Prompt
from core.racing import metrics
from core.racing.steps import Lane

WITH_DRAFT: dict[str, Any] = {f"draft, K {k}": {"num_assistant_tokens": k} for k in (1, 2, 3, 5)}
WITH_DRAFT |= {"draft, confidence 0.4": {"assistant_confidence_threshold": 0.4}}
WITH_LOOKUP = {f"lookup, K {k}": {"num_assistant_tokens": k, "max_ngram_size": 3} for k in (3, 5)}


class GenAIStreamer(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.clocks: list[float] = []

    def write(self, tokens: Any) -> genai.StreamingStatus:
        self.clocks += [time.perf_counter()] * (len(tokens) if isinstance(tokens, list) else 1)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class GenAIModels:
    """Our converted folders, with the tokenizer in the form that GenAI wants beside them."""

    def __init__(self, terms: Terms, report: Report) -> None:
        self.terms, self._report, setup = terms, report, terms.setup
        prepared = prepare_pair(terms.spec, report)
        self.sample = prepared.tokenizer.encode(SAMPLE)
        if prepared.draft_tokenizer:
            terms.notes.append("OpenVINO GenAI was given no draft model, since this one has another tokenizer.")
        draft = None if prepared.draft_tokenizer else prepared.draft
        self._scratch = tempfile.TemporaryDirectory()
        tokenizers = convert_tokenizer(prepared.tokenizer.pretrained, with_detokenizer=True)
        self.folders: dict[str, Path] = {}
        for role, source in (("target", prepared.target), ("draft", draft)):
            if source:
                folder = self.folders[role] = Path(self._scratch.name) / role
                folder.mkdir()
                for file in source.folder.iterdir():
                    if "tokenizer.xml" not in file.name and "tokenizer.bin" not in file.name:
                        (folder / file.name).symlink_to(file)
                for model, name in zip(tokenizers, ("tokenizer", "detokenizer"), strict=True):
                    ov.save_model(model, folder / f"openvino_{name}.xml")
        self.scheduler = genai.SchedulerConfig()
        self.scheduler.enable_prefix_caching = False  # or one configuration would reuse another's work
        on_cpu = setup.device == "CPU"
        self.properties = {"its defaults": {"INFERENCE_NUM_THREADS": setup.threads} if on_cpu else {}}
        if on_cpu:
            self.properties["our settings"] = runtime_properties(setup.target.precision, setup.threads)

    def generation(self, **extra: Any) -> genai.GenerationConfig:
        settings, config = self.terms.settings, genai.GenerationConfig()
        values = {
            "max_new_tokens": settings.max_new_tokens,
            "stop_token_ids": set(self.terms.stop_tokens),
            "repetition_penalty": settings.repetition_penalty,
            "apply_chat_template": False,
        }
        if settings.temperature:
            values |= {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p}
            values |= {"rng_seed": settings.seed} | ({"top_k": settings.top_k} if settings.top_k else {})
        for name, value in (values | extra).items():
            setattr(config, name, value)
        return config

    def fastest_properties(self) -> dict[str, Any]:
        """Its defaults or our runtime settings, whichever decodes faster in interleaved runs."""
        self._report(Progress("Finding OpenVINO GenAI's faster runtime settings"))
        pipelines = {name: self.pipeline(properties) for name, properties in self.properties.items()}
        prompt, best = self.sample[:24], dict.fromkeys(pipelines, 0.0)
        for _ in range(3):
            for name, pipeline in pipelines.items():
                clocks = generate(pipeline, prompt, self.generation(max_new_tokens=12, ignore_eos=True))
                best[name] = max(best[name], metrics.rate([clocks]) or 0)
        name = max(best, key=lambda name: best[name])
        self.terms.notes.append(f"OpenVINO GenAI ran with {name}, the faster here.")
        return self.properties[name]

    def pipeline(self, properties: dict[str, Any], **mode: Any) -> genai.LLMPipeline:
        return genai.LLMPipeline(self.folders["target"], self.terms.setup.device, **properties, **mode)


class GenAI:
    def __init__(self, terms: Terms, report: Report) -> None:
        self._models = models = GenAIModels(terms, report)
        properties = models.fastest_properties()
        modes: list[tuple[Any, Any]] = [({}, {"plain": {}}), ({"prompt_lookup": True}, WITH_LOOKUP)]
        if "draft" in models.folders:
            draft = genai.draft_model(models.folders["draft"], terms.setup.device, **properties)
            modes.append(({"draft_model": draft}, WITH_DRAFT))
        self._runs: dict[str, tuple[genai.LLMPipeline, dict[str, Any]]] = {}
        for mode, configurations in modes:
            report(Progress("Loading OpenVINO GenAI"))
            pipeline = models.pipeline(properties, scheduler_config=models.scheduler, **mode)
            self._runs |= {name: (pipeline, extra) for name, extra in configurations.items()}
            warm_up = models.generation(**next(iter(configurations.values())), max_new_tokens=8)
            generate(pipeline, models.sample[:16], warm_up)
        self.configurations = list(self._runs)

    def run(self, configuration: str, prompt: list[int], max_new_tokens: int) -> list[float]:
        pipeline, extra = self._runs[configuration]
        return generate(pipeline, prompt, self._models.generation(max_new_tokens=max_new_tokens, **extra))


class GenAIBatching:
    """Its continuous batching, as a third side of `lab batch`. It serves one batch at a time."""

    def __init__(self, study: Study) -> None:
        self._study, self._request_ids = study, itertools.count()
        self._models = models = GenAIModels(replace(Terms.of(study), notes=study.notes), study.report)
        models.scheduler.max_num_batched_tokens = 4096  # all prompts in its first step
        folder, device, properties = models.folders["target"], study.pair.setup.device, models.fastest_properties()
        self._pipeline = genai.ContinuousBatchingPipeline(folder, models.scheduler, device, properties)
        self.submit(study.prompts[:1])  # a warm-up
        while not self.finished:
            self.step()

    def submit(self, prompts: list[Prompt]) -> Any:
        self.clock, self._arrivals = 0.0, [list[float]() for _ in prompts]
        tensors = [ov.Tensor(np.array([self._study.encode(prompt)], np.int64)) for prompt in prompts]
        config = self._models.generation()
        self._handles = [self._pipeline.add_request(next(self._request_ids), each, config) for each in tensors]
        return self

    @property
    def finished(self) -> bool:
        return not self._pipeline.has_non_finished_requests()

    def step(self) -> None:
        with collector_paused():
            began = time.perf_counter()
            self._pipeline.step()
            self.clock += time.perf_counter() - began
        for arrivals, handle in zip(self._arrivals, self._handles, strict=True):
            while handle.can_read():
                arrivals += [self.clock] * sum(len(output.generated_ids) for output in handle.read().values())

    def results(self) -> list[Lane]:
        return list(map(peer_lane, self._arrivals))


def generate(pipeline: genai.LLMPipeline, prompt: list[int], config: genai.GenerationConfig) -> list[float]:
    streamer = GenAIStreamer()
    pipeline.generate(ov.Tensor(np.array([prompt], np.int64)), config, streamer)
    return streamer.clocks
