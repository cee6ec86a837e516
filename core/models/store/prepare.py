"""From model names to weights that a backend can load: check first, then download, quantize and cache."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from core import machine
from core.backends import cpu
from core.backends.derived import fuse_conversion
from core.backends.llama import why_not_llama
from core.backends.openvino import MODEL_FILE
from core.backends.openvino.calibration import CALIBRATION, LONG_CALIBRATION
from core.backends.selfcheck import SAMPLE
from core.errors import Notice, Setting, UserError
from core.models.spec import AUTO_DRAFT, FUSED_BITS, MIN_CONTEXT, PRECISIONS, ModelSpec, PairSpec
from core.models.store import hub
from core.models.store.checks import FUSED_ONLY, check_exportable, check_model, has_own_code, require_trust, stock_class
from core.models.store.conversions import EDITION, Entry
from core.models.store.convert import export
from core.models.store.drafts import suggest_draft
from core.models.store.jobs import run_job
from core.models.store.resources import Plan, check_disk, check_memory, disk_needs
from core.models.store.source import GENERATION_FILE, Source, copy_small_files, identity, inspect_folder, local_folder
from core.models.tokenizer import Tokenizer
from core.progress import Progress, Report, size_text

PAPER_SIZE_RATIO = 10
CALIBRATION_TOKENS = {8: 256, 4: 640}  # at most, by the weights' bits


@dataclass(frozen=True)
class Prepared:
    target: Source
    draft: Source | None
    tokenizer: Tokenizer
    draft_tokenizer: Tokenizer | None  # None without a draft, and where its ids mean what the target's do
    notes: list[str]
    spec: PairSpec  # as given, but with the draft that `auto` chose


def prepare_pair(spec: PairSpec, report: Report, may_fuse: bool = False) -> Prepared:
    """Both models converted for OpenVINO, or if `may_fuse`, in the fused pass's format where they will run on that."""
    spec = choose_draft(spec, report)
    report(Progress("Checking the models"))
    plans = [_plan(model, spec, report, may_fuse) for model in spec.models]
    for plan in plans:
        if not plan.source.fused:  # it passed when those weights were made
            check_model(plan.source, spec.trust_remote_code)
        if not (plan.fused or plan.source.converted):
            check_exportable(plan.source)
    _ = plans[0].source.stop_tokens, plans[0].source.repetition_penalty  # nonsense is refused before any download
    tokenizers = [_load_tokenizer(plan.source, spec.trust_remote_code) for plan in plans]
    notes = list(_advise(spec, *(plan.source for plan in plans)))
    if any(plan.entry for plan in plans):
        for note in notes:  # while there is still time to choose otherwise
            report(Progress(note))
    if spec.check_memory:
        check_memory(spec, plans)
    check_disk(disk_needs([plan for plan in plans if plan.source.downloads or not plan.fallback]))
    target, *draft = [_carry_out(*each, spec, report) for each in zip(plans, tokenizers, strict=True)]
    foreign = None if len(plans) == 1 or tokenizers[0].agrees_with(tokenizers[1]) else tokenizers[1]
    return Prepared(target, draft[0] if draft else None, tokenizers[0], foreign, notes, spec)


def choose_draft(spec: PairSpec, report: Report) -> PairSpec:
    """Replace the draft `auto`, and say why. Only the target's small files are read."""
    if spec.draft != AUTO_DRAFT:
        return spec
    draft, why = suggest_draft(inspect_model(spec.target))
    report(Progress(f"{draft or 'Lookup'} drafts for {spec.target}: {why}."))
    return replace(spec, draft=draft)


def inspect_model(name: str) -> Source:
    """A model's configuration and size, from the cache if it is there, so that no network is needed."""
    for variant in (*(f"fused-{precision}" for precision in FUSED_BITS), *PRECISIONS):
        if (entry := Entry.of(identity(name), variant)).is_whole(only=("config.json", MODEL_FILE)):
            with suppress(UserError):
                return _inspect_entry(name, entry)
    return hub.inspect(name)


def original(name: str) -> Source:
    """A model in transformers format, for PyTorch to load once `hub.download` has fetched it."""
    if (source := hub.inspect(name)).converted:
        raise UserError(f"{name} is an OpenVINO model, which PyTorch can't load. Give its transformers original.")
    return source


def why_not_fused(spec: PairSpec, source: Source, precision: str) -> str | None:
    if not spec.on_cpu:
        return f"the fused pass runs on a CPU, and the device is {spec.device}"
    if precision not in FUSED_BITS:
        return f"the fused pass runs INT8 and INT4 weights, and these are {precision.upper()}"
    if source.came_converted and precision == "int4":
        return "it came converted to INT4, and rounding that again for the fused pass would lose too much"
    return why_not_llama(source.config) or cpu.why_not_fused()


def calibration_arguments(source: Source, tokenizer: Tokenizer, spec: PairSpec, bits: int = 8) -> dict[str, object]:
    """For a job that quantizes by one text, and judges the result by another."""
    tokens = tokenizer.encode(LONG_CALIBRATION if bits == 4 else CALIBRATION)
    return {
        "model": source.folder,
        "calibration": tokens[: source.context_within(CALIBRATION_TOKENS[bits])],
        "sample": tokenizer.encode(SAMPLE)[:MIN_CONTEXT],
        "threads": spec.threads or machine.usable_threads(),
    }


def _plan(model: ModelSpec, spec: PairSpec, report: Report, may_fuse: bool) -> Plan:
    """Use what the cache holds, or else make it from the best weights at hand. Only with none is the Hub asked."""
    name, key, known = model.name, identity(model.name), inspect_model(model.name)
    precision = known.precision if known.came_converted else model.precision
    must_fuse = model.kernels == "auto" and known.config.get("model_type") in FUSED_ONLY
    fused = may_fuse and (model.prefers_fused(precision) or must_fuse) and not why_not_fused(spec, known, precision)
    if fused and not model.is_target and not spec.draft_precision:
        precision = "int8"  # at 4 bits a small draft saves little time, and guesses worse
    entry = Entry.of(key, f"fused-{precision}" if fused else precision)
    if cached := _cached(name, entry, spec, report):
        return Plan(cached, precision, fused)

    # An INT8 conversion serves the fused pass at either precision. One that came converted is filed under any.
    usable = PRECISIONS if known.came_converted else sorted({"int8", model.precision}, reverse=True) if fused else ()
    conversions = [found for each in usable if (found := _cached(name, Entry.of(key, each), spec, report))]
    if known.came_converted and local_folder(name):
        conversions = [hub.inspect(name)]
    if not conversions:
        given = known if known.revision else hub.inspect(name)
        return Plan(given, precision, fused, entry, given if fused and given.converted else None)

    # Earlier releases made the fused weights from the conversion, and filed them under that.
    earlier = Entry.of(identity(str(conversions[-1].folder)), "fused")
    ready = replace(conversions[-1], fused=earlier.folder if fused and earlier.is_whole() else None)
    best = (None if known.came_converted else hub.on_disk(name)) or conversions[0]
    if not fused or best.precision == "int4" or (ready.fused and best.precision == precision):
        return Plan(ready, ready.precision, bool(ready.fused))
    return Plan(best, precision, True, entry, ready if ready.precision in (precision, model.precision) else None)


def _inspect_entry(name: str, entry: Entry) -> Source:
    folder, about = entry.folder, entry.manifest
    if "fused" in about:
        source = Source(name, folder, converted=False, weights_bytes=entry.size, fused=folder, **about["fused"])
    else:
        source = inspect_folder(name, folder)
    return replace(source, came_converted=bool(about.get("came_converted")))


def _cached(name: str, entry: Entry, spec: PairSpec, report: Report) -> Source | None:
    """The entry, if it can be used. An earlier edition's is never written to, so a read-only cache will do."""
    if not entry.is_whole():
        if os.path.exists(entry.folder):  # noqa: PTH110  (Path's raises where it may not look)
            report(Progress(f"The cached conversion of {name} is damaged, and will be made again"))
        return None
    source = _inspect_entry(name, entry)
    if entry.manifest.get("own_code"):
        require_trust(name, spec.trust_remote_code)
    if entry.manifest.get("edition") == EDITION:
        return source
    if stock_class(source.config) and has_own_code(source.config):
        report(Progress(f"The cached conversion of {name} may lack the model's own code, and will be made again"))
        return None
    if source.generation_file.name == "config.json" or source.generation_config.get("_from_model_config"):
        if file := hub.fetch_generation_file(name):
            return replace(source, original_generation_file=file)
        report(Progress(f"The stop tokens of {name} will be checked against the Hub's once it can be reached"))
    return source


def _load_tokenizer(source: Source, trust_remote_code: bool) -> Tokenizer:
    tokenizer = Tokenizer.load(source.folder, trust_remote_code)
    embeddings = source.config.get("vocab_size")
    if isinstance(embeddings, int) and (largest := tokenizer.largest_needed_id()) >= embeddings:
        raise UserError(
            f"The tokenizer of {source.name} has ids up to {largest:,}, and the model knows only {embeddings:,}. "
            "Save the tokenizer that it was trained with beside it."
        )
    return tokenizer


def _advise(spec: PairSpec, target: Source, draft: Source | None = None) -> Iterator[str]:
    if (context := target.context_within(spec.max_context)) < spec.max_context:
        limit = f"{target.short_name} holds at most {context:,} tokens, so that is the context instead of "
        yield Notice(limit, Setting("max_context", spec.max_context), ".")
    if draft is None:
        suggested, why = suggest_draft(target)
        if suggested:
            yield Notice("Lookup drafts alone. The draft model to try is ", Setting("draft", suggested), f": {why}.")
    elif (ratio := target.parameters / max(1, draft.parameters)) < PAPER_SIZE_RATIO:
        yield f"The target is only {ratio:.1f}× the draft's size. Below about 10×, a draft model seldom pays."


def _carry_out(plan: Plan, tokenizer: Tokenizer, spec: PairSpec, report: Report) -> Source:
    source, precision = plan.source, plan.precision
    if plan.entry is None:
        return source
    # The model decides what it is converted with. The flag only permits it, so it never changes a conversion.
    own_code = not source.converted and has_own_code(source.config)
    what = f"{source.name} to {precision.upper()}, about {size_text(plan.size)}"

    def write(out: Path) -> None:
        check_disk({out: plan.size})
        hub.download(source, report)
        if plan.fused:
            from core.models.store.layerwise import fuse_checkpoint  # slow to import

            job, bits = fuse_conversion if source.converted else fuse_checkpoint, FUSED_BITS[precision]
            texts = calibration_arguments(source, tokenizer, spec, bits)
            run_job(job, out, f"Quantizing {what}", report, bits=bits, **texts)
            copy_small_files(source.folder, out)
            shutil.copyfile(source.folder / "config.json", out / "config.json")
            shutil.copyfile(source.generation_file, out / GENERATION_FILE)
        elif source.converted:
            shutil.copytree(source.folder, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("draftrace.json"))
        else:
            options = {"model": source.folder, "precision": precision, "trust_remote_code": own_code}
            run_job(export, out, f"Converting {what}", report, **options)

    about = {"source": source.name, "variant": precision, "own_code": own_code, "came_converted": source.came_converted}
    if plan.fused:
        about["fused"] = {"parameters": source.parameters, "precision": precision}
    try:
        plan.entry.build(write, about, report)
    except UserError as error:
        if not plan.fallback or isinstance(error, hub.DownloadError):
            raise
        report(Progress(Notice("Using what the cache holds. ", error.message)))
        return plan.fallback
    return _inspect_entry(source.name, plan.entry)
