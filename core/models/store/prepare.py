"""From model names to converted folders: check first, then download, convert and cache."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants

from core.errors import Message, Setting, UserError
from core.models.spec import AUTO_DRAFT, PRECISIONS, PairSpec
from core.models.store import hub
from core.models.store.checks import check_model, has_own_code, require_trust, stock_class
from core.models.store.conversions import EDITION, Entry, store_root
from core.models.store.convert import export
from core.models.store.drafts import suggest_draft
from core.models.store.jobs import run_job
from core.models.store.resources import check_disk, check_memory
from core.models.store.source import Source, identity, inspect_folder, local_folder
from core.models.tokenizer import Tokenizer
from core.progress import Progress, Report, size_text

PAPER_SIZE_RATIO = 10


@dataclass(frozen=True)
class Plan:
    """One model, and where its conversion is or will be."""

    source: Source
    precision: str
    entry: Entry | None  # None: use the source as it is


@dataclass(frozen=True)
class Prepared:
    target: Source
    draft: Source | None
    tokenizer: Tokenizer
    draft_tokenizer: Tokenizer | None  # None without a draft, and where its ids mean what the target's do
    notes: list[str]
    spec: PairSpec  # as given, but with the draft that `auto` chose


def prepare_pair(spec: PairSpec, report: Report) -> Prepared:
    spec = choose_draft(spec, report)
    report(Progress("Checking the models"))
    plans = [_plan(spec.target, spec.precision, spec, report)]
    if spec.draft is not None:
        plans.append(_plan(spec.draft, spec.draft_precision or spec.precision, spec, report))
    for plan in plans:
        check_model(plan.source, spec.trust_remote_code)
    _ = plans[0].source.stop_tokens, plans[0].source.repetition_penalty  # nonsense is refused before any download
    tokenizer, *others = [_load_tokenizer(plan.source, spec.trust_remote_code) for plan in plans]
    draft_tokenizer = next((other for other in others if not tokenizer.agrees_with(other)), None)
    notes = list(_advise(spec, *(plan.source for plan in plans)))
    if any(plan.entry for plan in plans):
        for note in notes:  # while there is still time to choose otherwise
            report(Progress(note))
    if spec.check_memory:
        check_memory(spec, [(plan.source, plan.precision) for plan in plans])
    _check_disk(plans)
    target, *draft = [_carry_out(plan, report) for plan in plans]
    return Prepared(target, draft[0] if draft else None, tokenizer, draft_tokenizer, notes, spec)


def choose_draft(spec: PairSpec, report: Report) -> PairSpec:
    """Replace the draft `auto`, and say why. Only the target's small files are read."""
    if spec.draft != AUTO_DRAFT:
        return spec
    draft, why = suggest_draft(inspect_model(spec.target))
    report(Progress(f"{draft or 'Lookup'} drafts for {spec.target}: {why}."))
    return replace(spec, draft=draft)


def inspect_model(name: str) -> Source:
    """A model's configuration and size, from the cache if it is there, so that no network is needed."""
    for precision in PRECISIONS:
        with suppress(UserError):
            return inspect_folder(name, Entry.of(identity(name), precision).folder)
    return hub.inspect(name)


def original(name: str) -> Source:
    """A model in transformers format, for PyTorch to load once `hub.download` has fetched it."""
    if (source := hub.inspect(name)).converted:
        raise UserError(f"{name} is an OpenVINO model, which PyTorch can't load. Give its transformers original.")
    return source


def _plan(name: str, precision: str, spec: PairSpec, report: Report) -> Plan:
    entry = Entry.of(identity(name), precision)
    if cached := _cached(name, entry, report):
        if entry.manifest.get("own_code"):
            require_trust(name, spec.trust_remote_code)
        return Plan(cached, precision, None)
    source = hub.inspect(name)
    return Plan(source, precision, None if source.converted and local_folder(name) else entry)


def _cached(name: str, entry: Entry, report: Report) -> Source | None:
    """The conversion, if it can be used. An earlier edition's is never written to, so a read-only cache will do."""
    if not entry.is_whole():
        if os.path.exists(entry.folder):  # noqa: PTH110  (Path's raises where it may not look)
            report(Progress(f"The cached conversion of {name} is damaged, and will be made again"))
        return None
    source = replace(inspect_folder(name, entry.folder), came_converted=bool(entry.manifest.get("came_converted")))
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
        yield Message(limit, Setting("max_context", spec.max_context), ".")
    if draft is None:
        suggested, why = suggest_draft(target)
        if suggested:
            yield Message("Lookup drafts alone. The draft model to try is ", Setting("draft", suggested), f": {why}.")
    elif (ratio := target.parameters / max(1, draft.parameters)) < PAPER_SIZE_RATIO:
        yield f"The target is only {ratio:.1f}× the draft's size. Below about 10×, a draft model seldom pays."


def _check_disk(plans: list[Plan]) -> None:
    pending = [plan for plan in plans if plan.entry]
    # The converter first writes a full 16-bit copy, and deletes it afterwards.
    scratch = max((2 * plan.source.parameters for plan in pending if not plan.source.converted), default=0)
    downloads = sum(sum(plan.source.downloads.values()) for plan in pending)
    converted = sum(plan.source.size_at(plan.precision) for plan in pending)
    check_disk({store_root(): scratch + converted, Path(constants.HF_HUB_CACHE): downloads})


def _carry_out(plan: Plan, report: Report) -> Source:
    source = plan.source
    if plan.entry is None:
        return source
    # The model decides what it is converted with. The flag only permits it, so it never changes a conversion.
    own_code = not source.converted and has_own_code(source.config)

    def write(out: Path) -> None:
        hub.download(source, report)
        if source.converted:
            shutil.copytree(source.folder, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("draftrace.json"))
            return
        doing = (
            f"Converting {source.name} to {plan.precision.upper()}, about {size_text(source.size_at(plan.precision))}"
        )
        run_job(export, out, doing, report, model=source.folder, precision=plan.precision, trust_remote_code=own_code)

    about = {"source": source.name, "variant": plan.precision, "own_code": own_code}
    plan.entry.build(write, about | {"came_converted": source.converted}, report)
    return replace(inspect_folder(source.name, plan.entry.folder), came_converted=source.converted)
