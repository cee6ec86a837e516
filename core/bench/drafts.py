"""`lab drafts`: several drafts for one target, and lookup alone, ranked by their measured speed-up."""

from dataclasses import replace

from core.bench.comparison import Cell, Comparison, advise, ranked, rounded, span
from core.bench.study import Chart, Result, Study, entrant
from core.drafters.draft_model import DraftModel
from core.errors import Notice, Setting, UserError
from core.models.loading import load_spec
from core.models.pair import Pair
from core.racing import metrics

LOOKUP = "lookup alone"


def run(study: Study) -> Result:
    pairs, settings = _load(study), study.settings
    if not pairs:
        study.notes.append(Notice("There is no draft model to rank. Give one with ", Setting("draft"), "."))
    entrants = {name: entrant("speculative", pair, settings) for name, pair in pairs.items()}
    entrants[LOOKUP] = entrant("lookup", study.pair, settings)
    results = study.race(entrants, settings, "Racing the drafts")
    rows = [_row(name, pairs.get(name), results[name]) for name in ranked(results)]
    for name in pairs:
        if reason := _why_unused(results[name]):
            study.notes.append(f"{name} never guessed, so its figures are lookup's. {reason}")
    chart = Chart("bars", "", "speed-up", {"speed-up": [(row["draft"], row["speedup"]) for row in rows]})
    return study.result("drafts", rows, conclude(results, study.pair.spec.target), chart)


def conclude(results: dict[str, Comparison], target: str) -> str:
    """A draft model costs memory and a download, so lookup goes before any that doesn't beat it."""
    models = [name for name in ranked(results) if name != LOOKUP and not _why_unused(results[name])]
    better = [name for name in models if results[name].over(results[LOOKUP]).is_faster]
    lead = "No draft model beats lookup beyond noise. " if len(results) > 1 and not better else ""
    if close := [name for name in better[1:] if not results[better[0]].over(results[name]).is_faster]:
        lead = f"The best is within noise of {', '.join(close)}. "
    choices: dict[str, Comparison] = {
        Notice(Setting("target", target), " ", Setting("draft", "none" if name == LOOKUP else name)): results[name]
        for name in (*better, LOOKUP, *models)
    }
    return Notice(lead, advise(choices))


def _load(study: Study) -> dict[str, Pair]:
    """Every draft shares the loaded target. One that can't be used is noted, and loses none of the rest."""
    loaded = study.pair
    pairs = {loaded.spec.draft: loaded} if loaded.spec.draft else {}
    for name in dict.fromkeys(study.drafts):
        if name not in (*pairs, "none", "lookup"):
            try:
                pair = load_spec(replace(loaded.spec, draft=name), study.report, target_of=loaded)
            except UserError as error:
                study.notes.append(Notice(f"Left out {name}. ", error.message))
            else:
                pairs |= {pair.spec.draft: pair} if pair.spec.draft else {}  # `auto` has a name by now, or is none
    return pairs


def _why_unused(result: Comparison) -> str | None:
    reasons = [lane.draft_asleep for lane in result.lanes]
    return reasons[0] if all(reasons) else None


def _row(name: str, pair: Pair | None, result: Comparison) -> dict[str, Cell]:
    kept = [guess.source for lane in result.lanes for step in lane.steps for guess in step.guesses[: step.kept]]
    return {
        "draft": name,
        **result.cells(),
        "decode_speedup": rounded(result.decode_speedup),
        "interval": span(result.interval(metrics.decode_speedup)),
        "tokens_per_pass": rounded(metrics.tokens_per_pass(result.lanes)),
        "kept_from_model": rounded(metrics.ratio(kept.count(DraftModel.name), len(kept))),
        "pass_cost": rounded(pair.costs.draft) if pair else None,
        "weights_mb": round(pair.setup.draft.weights_bytes / 1e6) if pair and pair.setup.draft else 0,
    }
