"""`lab stack`: what quantization, the KV cache and speculation each add, alone and together."""

import gc
from dataclasses import replace

import numpy as np

from core.backends.uncached import Uncached, read_afresh
from core.bench.comparison import Cell, Comparison, ranked, rounded
from core.bench.study import Chart, Result, Study, entrant, series_of
from core.errors import UserError
from core.models.loading import load_spec
from core.models.pair import Pair
from core.racing import metrics, noise
from core.racing.contenders import CONTENDERS
from core.racing.lane import Entrant
from core.racing.steps import Lane
from core.settings import Settings

COMPARED_PRECISIONS = ("fp16", "int8", "int4")  # the first is the reference
UNCACHED_TOKENS = 6  # each takes as long as a prefill
PLAIN, BOTH, ONE = "plain, KV cache", "speculative, both caches", "speculative, target's cache only"


def run(study: Study) -> Result:
    loaded, settings = study.pair.setup.target.precision, study.settings.but(temperature=0)
    rows: list[dict[str, Cell]] = []
    measured: dict[tuple[str, str], Comparison] = {}
    reference: list[list[int]] = []  # the reference precision's greedy answers
    for precision in COMPARED_PRECISIONS:
        spec = replace(study.pair.spec, precision=precision, draft_precision=None)
        pair = study.pair if precision == loaded else load_spec(spec, study.report)
        if pair.setup.target.precision != precision:
            study.notes.append(f"{precision.upper()} was left out: the model came already converted.")
            continue
        # Each precision is timed against the pair that is loaded already, so only one more is ever in memory.
        entrants = _entrants(pair, settings)
        results = study.race(entrants, settings, precision.upper())
        if precision == COMPARED_PRECISIONS[0]:
            reference = [lane.token_ids for lane in results[PLAIN].lanes]
        agreement = _agreement(study, pair, reference) if reference else None
        rows += [_row(precision, name, entrants[name], results[name].lanes, agreement) for name in entrants]
        measured |= {(precision, name): each for name, each in results.items()}
        del pair, entrants
        gc.collect()
    if not rows:
        raise UserError(f"Nothing can be compared with {loaded.upper()} weights. Give a model in transformers format.")
    base = str(rows[0]["precision"])
    for row, each in zip(rows, measured.values(), strict=True):
        row["gain"] = rounded(metrics.ratio(each.decode_speedup, measured[base, PLAIN].decode_speedup))
    study.notes.append(
        f"Decoding is greedy, and gain is decode speed over {base.upper()} with a KV cache. Rows with no cache "
        f"generate only {UNCACHED_TOKENS} tokens, which understates what the cache saves."
    )
    whole = {f"{each.upper()}, {name}": found for (each, name), found in measured.items() if "no cache" not in name}
    conclusion = f"{name_the_fastest(whole, loaded)} {weigh_accuracy(rows)}"
    if (loaded, BOTH) in measured:
        conclusion += f" {weigh_the_cache(rows, loaded, measured[loaded, BOTH].over(measured[loaded, ONE]).gain)}"
    chart = Chart("bars", "", "gain", series_of(rows, "precision", "decoding", "gain"))
    return study.result("stack", rows, conclusion, chart)


def name_the_fastest(results: dict[str, Comparison], loaded: str) -> str:
    best, *others = ranked(results)
    close = sum(not results[best].over(results[name]).is_faster for name in others)
    doubt = f" It is within noise of {close} of the other {len(others)}." if close else ""
    return f"With the prefill, the fastest was {best}: {results[best].gain} the speed of plain {loaded.upper()}.{doubt}"


def weigh_accuracy(rows: list[dict[str, Cell]]) -> str:
    agreement = {str(row["precision"]): row["agreement_with_fp16"] for row in rows if row["precision"] != "fp16"}
    shares = [f"{name.upper()} at {share:.1%}" for name, share in agreement.items() if share is not None]
    return "Quantization costs accuracy" + (
        f": FP16's token is chosen by {' and '.join(shares)} of positions." if shares else "."
    )


def weigh_the_cache(rows: list[dict[str, Cell]], loaded: str, gain: noise.Gain) -> str:
    """`gain` is what the draft's KV cache adds to speculation, at the precision that was loaded."""
    memory = {row["decoding"]: float(row["kv_cache_mb"] or 0) for row in rows if row["precision"] == loaded}
    worth = "is worth" if gain.standing == "faster" else "may be worth" if gain.may_be_faster else "is not worth"
    size = rounded(memory[BOTH] - memory[ONE], 1)
    return f"The draft's KV cache {worth} its {size} MB: speculation ran {gain} as fast with it."


def _entrants(pair: Pair, settings: Settings) -> dict[str, Entrant]:
    fixed = settings.but(k=3, drafter="model" if pair.draft else "lookup")
    brief = fixed.but(max_new_tokens=min(UNCACHED_TOKENS, settings.max_new_tokens))
    entrants = {
        "plain, no cache": entrant("no-cache", pair, brief),
        "speculative, no cache": Entrant(pair, brief, replace(CONTENDERS["speculative"], cached=False)),
        PLAIN: entrant("plain", pair, settings),
    }
    if pair.draft:
        entrants[ONE] = entrant("speculative", replace(pair, draft=Uncached(pair.draft)), fixed)
        entrants[BOTH] = entrant("speculative", pair, fixed)
    return entrants | {"speculative, auto": entrant("speculative", pair, settings.but(k="auto", drafter="auto"))}


def _row(precision: str, name: str, runner: Entrant, lanes: list[Lane], agreement: float | None) -> dict[str, Cell]:
    pair = runner.pair
    draft = pair.setup.draft if runner.contender.drafts else None
    per_token = pair.target.cache_bytes_per_token, pair.draft.cache_bytes_per_token if pair.draft else 0
    held = max(metrics.cache_bytes(lane, *per_token) for lane in lanes) if runner.contender.cached else 0
    return {
        "precision": precision,
        "kernels": pair.setup.target.kernels,
        "decoding": name,
        "tokens_per_second": rounded(metrics.decode_rate(lanes), 1),
        "gain": None,
        "weights_mb": round((pair.setup.target.weights_bytes + (draft.weights_bytes if draft else 0)) / 1e6),
        "kv_cache_mb": rounded(held / 1e6, 1),
        "agreement_with_fp16": rounded(agreement, 3),
    }


def _agreement(study: Study, pair: Pair, answers: list[list[int]]) -> float:
    """How often this precision, given the reference's answers, would have chosen the same token."""
    same = []
    for prompt, answer in zip(study.prompts, answers, strict=True):
        study.check()
        logits = read_afresh(pair.target, study.encode(prompt) + answer[:-1], len(answer))
        same += list(logits.argmax(axis=-1) == answer)
    return float(np.mean(same))
