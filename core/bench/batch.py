"""`lab batch`: throughput and latency as more requests share each pass."""

import math
from collections import defaultdict
from contextlib import closing
from statistics import fmean

from core.bench.comparison import Cell, Comparison, rounded
from core.bench.study import Chart, Result, Study, series_of
from core.bench.traffic import Traffic, serve
from core.progress import Progress
from core.racing import metrics, noise
from core.racing.steps import Lane

SIZES = (1, 2, 4, 8, 16)
LEAST_PROMPTS = 8  # small batches are repeated, so that no single prompt decides their figures


def run(study: Study) -> Result:
    peer = None
    if "genai" in study.peers:
        from core.bench.peers.genai import GenAIBatching

        peer = GenAIBatching(study)
    rows: list[dict[str, Cell]] = []
    gains: dict[int, noise.Gain] = {}
    differing, promised = 0, study.settings.exact and study.settings.same_text
    for place, size in enumerate(SIZES):
        study.report(Progress(f"{size} at once", place / len(SIZES)))
        # There are always enough batches for an interval over them.
        batches = max(noise.FEWEST_PROMPTS, math.ceil(min(len(study.prompts), LEAST_PROMPTS) / size))
        asked = [study.prompts[at % len(study.prompts)] for at in range(batches * size)]
        lanes, seconds = defaultdict[str, list[Lane]](list), defaultdict[str, float](float)
        for start in range(0, len(asked), size):
            prompts = asked[start : start + size]
            plain, speculative = (Traffic(study, name, prompts, size) for name in ("plain", "speculative"))
            sides = {"plain": plain, "speculative": speculative} | ({"genai": peer.submit(prompts)} if peer else {})
            with closing(plain), closing(speculative):
                list(serve(study, sides, prompts, size))
            for name, side in sides.items():
                lanes[name] += side.results()
                seconds[name] += side.clock
        throughput = {name: sum(len(lane.token_ids) for lane in lanes[name]) / seconds[name] for name in lanes}
        clusters = [at // size for at in range(len(asked))]
        results = {name: Comparison(list(zip(lanes["plain"], lanes[name], strict=True)), clusters) for name in lanes}
        rows += [_row(size, name, result, throughput) for name, result in results.items()]
        gains[size] = results["speculative"].gain
        differing += promised and list(map(study.same_text, asked, results["speculative"].races)).count(False)
    study.notes.append(
        "Throughput is of the whole batch, prefill included. "
        "Speed-up is of the end-to-end latency, and has a 95% interval over the batches."
    )
    if differing:
        study.notes.append(f"{differing} speculative answers differed from the plain ones.")
    series = series_of(rows, "decoder", "requests", "tokens_per_second")
    chart = Chart("lines", "concurrent requests", "tokens a second, in all", series)
    return study.result("batch", rows, conclude(rows, gains), chart)


def conclude(rows: list[dict[str, Cell]], gains: dict[int, noise.Gain]) -> str:
    plain = {row["requests"]: float(row["tokens_per_second"] or 0) for row in rows if row["decoder"] == "plain"}
    sizes = defaultdict(list)
    for size, gain in gains.items():
        otherwise = "may or may not pay" if gain.may_be_faster else "doesn't pay"
        sizes["pays" if gain.standing == "faster" else otherwise].append(size)
    speculation = "; ".join(f"{verdict} at {', '.join(map(str, each))}" for verdict, each in sizes.items())
    scaling = metrics.ratio(plain[8], plain[1])
    throughput = f"Eight requests get {scaling:.1f}× the plain throughput of one. " if scaling else ""
    return f"{throughput}By end-to-end latency, speculation {speculation}."


def _row(size: int, name: str, result: Comparison, throughput: dict[str, float]) -> dict[str, Cell]:
    answers = list(filter(None, map(metrics.token_clocks, result.lanes)))  # a peer may report no token
    return {
        "requests": size,
        "decoder": name,
        "tokens_per_second": rounded(throughput[name], 1),
        "over_plain": rounded(throughput[name] / throughput["plain"]),
        "first_token_s": rounded(fmean(answer[0] for answer in answers)),
        "ms_per_token": rounded(metrics.ratio(1000, metrics.rate(answers)), 1),
        "answer_s": rounded(fmean(answer[-1] for answer in answers)),
        **result.cells() | ({"speedup_interval": None} if name == "plain" else {}),
    }
