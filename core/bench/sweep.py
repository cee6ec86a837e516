"""`lab sweep`: the speed-up for each K, drafter and temperature, beside what theory predicts."""

from core.bench.comparison import Cell, Comparison, advise, ranked, rounded
from core.bench.study import Chart, Result, Study, entrant, series_of
from core.errors import Notice, Setting
from core.racing import metrics

KS = (1, 2, 3, 5, 8)
FEW_KS = (2, 5)  # at the other temperatures
TEMPERATURES = (0.0, 0.7, 1.0)
FEWEST_TOKENS = 300  # for figures steady enough to choose by


def run(study: Study) -> Result:
    pair, chosen = study.pair, study.settings.temperature
    drafters = ("model", "lookup", "auto") if pair.draft else ("lookup",)
    rows: list[dict[str, Cell]] = []
    for temperature in dict.fromkeys((chosen, *TEMPERATURES)):
        settings = study.settings.but(temperature=temperature)
        ks = (*(KS if temperature == chosen else FEW_KS), "auto")
        choices = {_settings(drafter, k): (drafter, k) for drafter in drafters for k in ks}
        entrants = {
            name: entrant("speculative", pair, settings.but(drafter=drafter, k=k))
            for name, (drafter, k) in choices.items()
        }
        results = study.race(entrants, settings, f"Temperature {temperature:g}")
        if temperature == chosen:
            conclusion = conclude(results)
        fixed = [name for name, (drafter, k) in choices.items() if drafter == "model" and k != "auto"]
        pooled = Comparison([race for name in fixed for race in results[name].races])
        for name, (drafter, k) in choices.items():
            rows.append(
                {
                    "temperature": temperature,
                    "drafter": drafter,
                    "k": k,
                    "alpha": rounded(metrics.alpha(results[name].lanes)),
                    "tokens_per_pass": rounded(metrics.tokens_per_pass(results[name].lanes)),
                    "predicted": rounded(_predict(study, pooled, int(k))) if name in fixed else None,
                    "decode_speedup": rounded(results[name].decode_speedup),
                    **results[name].cells(),
                }
            )
    if (tokens := len(study.prompts) * study.settings.max_new_tokens) < FEWEST_TOKENS:
        study.notes.append(f"Each figure rests on at most {tokens} tokens. Confirm the advice on more.")
    main = [row for row in rows if row["temperature"] == chosen]
    return study.result("sweep", rows, conclusion, _chart(main))


def conclude(results: dict[str, Comparison]) -> str:
    """`results` is by settings, and the automatic choice comes last."""
    best, automatic = ranked(results)[0], list(results)[-1]
    # The best of many noisy figures is flattered by its luck, so it must lead clearly.
    order = (best, automatic) if results[best].over(results[automatic]).is_faster else (automatic, best)
    return advise({settings: results[settings] for settings in order})


def _settings(drafter: str, k: int | str) -> str:
    return Notice(Setting("drafter", drafter), " ", Setting("k", k))


def _predict(study: Study, measured: Comparison, k: int) -> float | None:
    alpha = metrics.alpha(measured.lanes)
    cost = metrics.draft_cost([plain for plain, _ in measured.races], measured.lanes)
    if alpha is None or cost is None:
        return None
    # Costs are in passes of exact mode, and the baseline's are shorter.
    verify_cost = study.pair.costs.verify(k + 1, 0) * (1 + study.pair.setup.exact_overhead)
    return metrics.expected_speedup(alpha, cost, k, verify_cost)


def _chart(rows: list[dict[str, Cell]]) -> Chart:
    measured = series_of([row for row in rows if row["k"] != "auto"], "drafter", "k", "decode_speedup")
    series = {f"drafter {name}": points for name, points in measured.items()}
    if predicted := [row for row in rows if row["predicted"] is not None]:
        series["model, predicted"] = [(row["k"], row["predicted"]) for row in predicted]
    series["K auto"] = [(k, rows[-1]["decode_speedup"]) for k in (KS[0], KS[-1])]
    return Chart("lines", "K", "decode speed-up", series)
