"""Building a pair: prepare both models, load each on its backend, and measure what their passes cost."""

import platform
import threading
from dataclasses import replace
from typing import Any, Literal

from tqdm import tqdm

from core.errors import Setting, UserError
from core.models import costs
from core.models.costs import Costs
from core.models.pair import Pair
from core.models.setup import Setup
from core.models.spec import PairSpec, choose_models
from core.models.store.measurements import remembered
from core.progress import Progress, Report

# Variants of a pair: with neither model fused, and with a fused target. The others are named by their precision.
OPENVINO_VARIANT, FUSED_VARIANT = "openvino", "fused"
_loading_variant = threading.Lock()


def load_pair(
    pair: str | None = None,
    *,
    target: str | None = None,
    draft: str | None = None,
    report: Report | None = None,
    **options: Any,
) -> Pair:
    """Load a preset, or the models named, downloading and converting them the first time.

    The options are the other fields of `PairSpec`. Progress goes to `report`, or else to stderr if that is a terminal.
    """
    spec = PairSpec(*choose_models(pair, target, draft), **options)
    if report:
        return load_spec(spec, report)
    with tqdm(bar_format="{desc}", disable=None, leave=False) as line:
        return load_spec(spec, lambda now: line.set_description_str("".join(filter(str.isprintable, now.message))))


def load_spec(spec: PairSpec, report: Report, target_of: Pair | None = None, may_fuse: bool = True) -> Pair:
    """With `target_of`, share that pair's target instead of loading it again."""
    # These are slow to import, and the server's process and a replay don't need them.
    from core.backends.openvino.openvino_core import VERSION, processor_name
    from core.backends.openvino.paged import PagedModel
    from core.models.selection import Loaded, ModelLoader
    from core.models.store.prepare import prepare_pair

    processor, prepared = processor_name(spec.device.upper()), prepare_pair(spec, report, may_fuse)
    spec, notes = prepared.spec, list(prepared.notes)
    loader = ModelLoader(spec, prepared.target, prepared.tokenizer, spec.models[0], report, notes)
    shared = target_of and Loaded(target_of.target, target_of.setup.target, target_of.setup.path_reason)
    target = shared or loader.load()
    tokenizer = prepared.draft_tokenizer or prepared.tokenizer
    draft = prepared.draft and ModelLoader(spec, prepared.draft, tokenizer, spec.models[1], report, notes).load()
    model, is_exact = target.model, target.model.exact_width is not None
    if not is_exact:
        notes.append("Logits depend slightly on a pass's width here, so the texts can part at a near tie.")

    def measure() -> Costs:
        report(Progress("Measuring what passes cost on this machine"))
        return costs.measure(model, draft.model if draft else None)

    key = (processor, loader.threads, VERSION, loader.dynamic_quantization, target.info, model.exact_width)
    if is_exact and isinstance(model, PagedModel) and not target_of:  # a spare row changes no logit
        model.least_width = remembered(("cheapest width", key), lambda: costs.cheapest_width(model), Literal[1, 2])
    measured = Costs()  # enough for the variants on OpenVINO, which have a fixed K or no draft
    if may_fuse:
        # Costs choose the widths of passes. Where a width can tip a near tie, new costs would change a seed's text.
        both = key, draft and draft.info
        measured = remembered(both, measure, Costs, for_good=not is_exact, keep=lambda new: new.noise <= costs.NOISY)
    if target_of:  # two drafts are compared fairly only if their policies see the same target
        measured = target_of.costs.model_copy(update=measured.model_dump(include=costs.OF_THE_DRAFT))
    setup = Setup(
        target=target.info,
        draft=draft.info if draft else None,
        device=spec.device.upper(),
        processor=processor,
        system=f"{platform.system()} {platform.machine()}",
        threads=loader.threads,
        openvino=VERSION.split("-")[0],
        bit_identical=is_exact,
        exact_overhead=round(max(0.0, measured.padded - 1), 2) if isinstance(model, PagedModel) else 0,
        pass_costs=[round(cost, 2) for cost in measured.by_width] if may_fuse else [],
        path_reason=target.why,
        draft_path_reason=draft.why if draft else "",
        can_fuse=loader.why_not_fused is None,
        came_converted=prepared.target.came_converted,
        notes=notes,
    )
    return Pair(
        target=model,
        draft=draft.model if draft else None,
        tokenizer=prepared.tokenizer,
        stop_tokens=prepared.target.stop_tokens | ({prepared.tokenizer.pretrained.eos_token_id} - {None}),
        setup=setup,
        costs=measured,
        spec=spec,
        draft_tokenizer=prepared.draft_tokenizer,
        repetition_penalty=prepared.target.repetition_penalty,
        generation_config=prepared.target.generation_config,
    )


def variant(pair: Pair, name: str | None, report: Report) -> Pair:
    """The pair with its target fused or at another precision, or all on OpenVINO. It is loaded the first time."""
    if name is None or _is_variant(pair, name):
        return pair
    if name not in pair.variants:
        with _loading_variant:
            pair.variants[name] = pair.variants.get(name) or _load_variant(pair, name, report)
    return pair.variants[name]


def needs_another_target(pair: Pair, name: str | None) -> bool:
    """Whether that variant would take minutes and gigabytes to load."""
    if name is None or name in pair.variants or _is_variant(pair, name):
        return False
    return name != OPENVINO_VARIANT or pair.setup.target.kernels == "fused"


def _is_variant(pair: Pair, name: str) -> bool:
    target, draft = pair.setup.target, pair.setup.draft
    if name == OPENVINO_VARIANT:
        return all(model.kernels != "fused" for model in (target, draft) if model)
    return target.kernels == "fused" if name == FUSED_VARIANT else name == target.precision


def _load_variant(pair: Pair, name: str, report: Report) -> Pair:
    spec, target = pair.spec, pair.setup.target
    if name == OPENVINO_VARIANT:
        shared = None if target.kernels == "fused" else pair  # the memory check would count a shared target again
        kernels = spec.kernels if shared else "standard" if target.precision == "int4" else "auto"
        spec = replace(spec, kernels=kernels, draft_kernels="standard", check_memory=spec.check_memory and not shared)
        return load_spec(spec, report, shared, may_fuse=False)
    if name == FUSED_VARIANT:
        from core.models.store.prepare import inspect_model, why_not_fused

        if not (why := why_not_fused(spec, inspect_model(spec.target), target.precision)):
            other = load_spec(replace(spec, kernels="fused"), report)
            if _is_variant(other, name):
                return other
            why = other.setup.path_reason
        raise UserError(f"{target.name} can't run on the fused pass, because {why}.")
    other = load_spec(replace(spec, precision=name, draft=None, draft_precision=None), report, may_fuse=False)
    if other.setup.target.precision != name:
        lack = f"{target.name} came converted to {target.precision.upper()}, so it has no {name.upper()} weights."
        raise UserError(f"{lack} Give its transformers original as ", Setting("target"), ".")
    return other
