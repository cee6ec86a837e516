"""Backend selection: each model runs on the fastest backend that passes the checks at load on this device."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from core import machine
from core.backends import derived
from core.backends.base import MAX_K, MAX_WIDTH, LanguageModel, UnsupportedError
from core.backends.openvino import integer
from core.backends.openvino.graph import read_paged
from core.backends.openvino.openvino_core import default_threads, runtime_properties
from core.backends.openvino.paged import PagedModel
from core.backends.openvino.stateful import StatefulModel
from core.backends.selfcheck import SAMPLE, branches_hold, prefill_resumes_anywhere, widest_exact_pass
from core.errors import Notice, Setting, UserError
from core.models.setup import ModelInfo
from core.models.spec import ModelSpec, PairSpec
from core.models.store.conversions import Entry, compiled_folder
from core.models.store.jobs import run_job
from core.models.store.prepare import calibration_arguments, prepare_pair, why_not_fused
from core.models.store.resources import check_disk
from core.models.store.source import Source, identity, read_json
from core.models.tokenizer import Tokenizer
from core.progress import Progress, Report

# The most KL divergence from the reference logits: three times or more what rounding gave any model tried.
MAX_FUSED_DIVERGENCE, MAX_INTEGER_DIVERGENCE = {"int8": 0.05, "int4": 0.7}, 0.015
TRY_ANOTHER = Notice("Try another ", Setting("device"), " or ", Setting("precision"), ".")


class Loaded(NamedTuple):
    model: LanguageModel
    info: ModelInfo
    why: str  # it runs on this backend "because …"


def why_stateful(spec: PairSpec) -> str | None:
    """Why OpenVINO's paged attention isn't tried, if it isn't."""
    if spec.kernels == "stateful":
        return Notice(Setting("kernels", "stateful"), " asks for it")
    if not spec.on_cpu:
        return f"Draftrace pages the KV cache only on a CPU, and this is {spec.device.upper()}"
    if spec.on_x86 or spec.kernels == "standard":  # an Arm server with SVE can ask for it
        return None
    return f"OpenVINO's paged attention needs x86-64, or SVE, which Arm laptops lack; this is {platform.machine()}"


class ModelLoader:
    def __init__(
        self, spec: PairSpec, source: Source, tokenizer: Tokenizer, model: ModelSpec, report: Report, notes: list[str]
    ) -> None:
        self.spec, self.source, self.tokenizer, self.model = spec, source, tokenizer, model
        self.is_target, self.report, self.notes = model.is_target, report, notes
        self.context = source.context_within(spec.max_context)
        self.why_not_fused = why_not_fused(spec, source, source.precision)
        self.thread_limit = machine.thread_limit(spec.threads)
        self.threads = self.thread_limit or default_threads()
        self.sample = tokenizer.encode(SAMPLE)
        self.dynamic_quantization = True

    def load(self) -> Loaded:
        source, refused = self.source, ""
        loaders = {"fused": self._fused, "integer": self._integer, "standard": self._paged, "stateful": self._stateful}
        for kernels, why in self._candidates():
            try:
                model = loaders[kernels]()
            except UnsupportedError as reason:
                self.notes.append(f"{source.name} runs on a slower path, because {reason}.")
                refused = str(reason)
                continue
            except RuntimeError as error:
                return self._without_dynamic_quantization(error)
            info = ModelInfo(
                name=source.short_name,
                parameters=source.parameters,
                precision=self.source.precision,
                kernels=kernels,
                weights_bytes=self.source.weights_bytes,
                max_context=self.context,
                context_limit=source.max_context,
                cache_bytes_per_token=model.cache_bytes_per_token,
            )
            return Loaded(model, info, refused or why)
        raise UserError(f"{source.name} gives wrong logits on {self.spec.device}. ", TRY_ANOTHER)

    def _without_dynamic_quantization(self, error: RuntimeError) -> Loaded:
        """OpenVINO may compile a kernel that then can't run, as under ONEDNN_MAX_CPU_ISA."""
        if not (self.dynamic_quantization and self.spec.on_x86):
            reason = str(error).strip().rpartition("\n")[2]
            raise UserError(f"OpenVINO can't run {self.source.name} on {self.spec.device}: {reason} ", TRY_ANOTHER)
        self.dynamic_quantization = False
        self.notes.append("OpenVINO's dynamic quantization fails on this CPU, so wide passes are slower.")
        return self.load()

    def _candidates(self) -> Iterator[tuple[str, str]]:
        """Fastest first, each with its reason. Backends round differently, so no timing has a say in this."""
        spec, choice, setting = self.spec, self.model.kernels, "kernels" if self.is_target else "draft_kernels"
        why: str | None = None if choice == "auto" else Notice(Setting(setting, choice), " asks for it")
        if self.source.fused:
            yield "fused", "that is the fastest way to run it on a CPU"
            self.report(Progress(self.notes[-1]))  # it failed its checks, so a conversion is needed after all
            alone = replace(spec, target=self.model.name, precision=self.source.precision, draft=None)
            self.source = prepare_pair(alone, self.report).target
        elif self.model.prefers_fused(self.source.precision):
            why = self.why_not_fused or "the cache holds its conversion, and no fused weights could be made from that"
            if choice == "fused" or (self.is_target and not self.why_not_fused):
                self.notes.append(f"{self.source.name} stays on OpenVINO, because {why}.")
        if self.is_target and spec.on_x86 and self.source.precision == "int8":
            if choice == "integer" or (choice in ("auto", "fused") and integer.pays(self.source.parameters)):
                yield "integer", why or "they are faster on this kind of CPU"
        elif choice == "integer":
            why = None
            self.notes.append(Notice(Setting(setting, choice), " is only for an INT8 target on an x86-64 CPU."))
        if not (stateful := why_stateful(spec)):
            yield "standard", why or "this is an x86-64 CPU, where paged attention makes a rollback free"
        yield "stateful", why or stateful or ""

    def _fused(self) -> LanguageModel:
        from core.backends.fused.model import FusedModel  # Numba takes a second to import

        weights = self.source.fused or self.source.folder
        self.report(Progress(f"Loading {self.source.name}, and compiling its pass if this is the first time"))
        model = FusedModel(weights, self.context, self.threads, compiled_folder())
        moved = derived.fused_divergence(weights, model)
        if not moved < MAX_FUSED_DIVERGENCE[self.source.precision]:
            raise UnsupportedError(f"the fused pass moved its logits too far from the original's (KL {moved:.3f})")
        model.exact_width = widest_exact_pass(model, self.sample) if self.is_target else MAX_WIDTH
        if model.exact_width <= MAX_K or not branches_hold(model, self.sample, exact=True):
            raise UnsupportedError("the fused pass would let the texts part here")
        return model

    def _integer(self) -> LanguageModel:
        source, entry = self.source, Entry.of(identity(str(self.source.folder)), "integer")

        def write(out: Path) -> None:
            check_disk({out: source.parameters})
            texts = calibration_arguments(source, self.tokenizer, self.spec)
            run_job(derived.prepare_integer, out, f"Preparing {source.name} for integer kernels", self.report, **texts)

        if not entry.is_whole():
            try:
                entry.build(write, {"source": source.name, "variant": "integer"}, self.report)
            except UserError as error:
                raise UnsupportedError(f"its integer kernels could not be made ({error})") from error
        if not read_json(entry.folder / derived.ACCURACY_FILE)["divergence"] < MAX_INTEGER_DIVERGENCE:
            raise UnsupportedError("integer kernels moved its logits too far")
        model = self._paged(entry.folder)
        if not model.exact_width and self.spec.kernels != "integer":
            raise UnsupportedError("integer kernels would let the texts part here")
        return model

    def _paged(self, integer_weights: Path | None = None) -> LanguageModel:
        self.report(Progress(f"Loading {self.source.name}"))
        graph = read_paged(self.source.folder, paddable=self.is_target)
        mappings = integer.rewrite(graph, integer_weights) if integer_weights else []
        model = PagedModel(graph, self._properties, self.context)
        widest = widest_exact_pass(model, self.sample)
        if widest == 1 and self.is_target:
            model.exact_needs_two_rows = True
            widest = widest_exact_pass(model, self.sample)
            model.exact_needs_two_rows = widest > 1
        integer.drop_pages(mappings)
        model.exact_width = widest if widest > 1 else None
        if model.can_branch and not branches_hold(model, self.sample, exact=self.is_target and widest > 1):
            model.can_branch = False
            self.notes.append(f"{self.source.name} failed the check of trees on this device, so rounds guess chains.")
        # A draft's rounding changes no text.
        if not self.is_target or prefill_resumes_anywhere(model, self.sample):
            model.prefill_unit = 1
        return model

    def _stateful(self) -> LanguageModel:
        self.report(Progress(f"Loading {self.source.name}"))
        model = StatefulModel(self.source.folder, self.spec.device.upper(), self._properties, self.context)
        widest_exact_pass(model, self.sample)  # masking is never exact, but this also checks that logits are right
        return model

    @property
    def _properties(self) -> dict[str, Any]:
        spec = self.spec
        # A 16-bit original stays so on disk, with nothing lost. Full precision then concerns its arithmetic.
        arithmetic = (
            "fp32" if (self.model.precision, self.source.precision) == ("fp32", "fp16") else self.source.precision
        )
        properties = runtime_properties(arithmetic, self.thread_limit, spec.on_x86, spec.device.upper())
        return properties if self.dynamic_quantization else properties | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
