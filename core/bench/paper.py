"""`lab paper`: the setup of Barad, Aidova and Gorbachev (arXiv 2311.04951), beside their figures."""

from dataclasses import replace

from core.bench.comparison import Cell, Comparison, rounded, span
from core.bench.study import Chart, Result, Study, entrant
from core.errors import Notice, Setting, UserError
from core.racing import metrics, noise
from core.settings import PAPER_TEMPERATURE

PUBLISHED = (1.44, 1.70)
LENGTHS = {"n40": 40, "n100": 100}  # a prompt in one of these groups runs at that length only
OWN_LENGTHS = f"{' or '.join(map(str, LENGTHS.values()))} tokens"
SERIES = ("paper's setup, here", "auto, here", "published, lowest", "published, highest")


def run(study: Study) -> Result:
    if study.pair.draft is None:
        raise UserError("The paper's method needs a draft model. Give one with ", Setting("draft"), ".")
    temperature = study.settings.temperature or PAPER_TEMPERATURE
    rows: list[dict[str, Cell]] = []
    everything, conversations = [], []  # a prompt that runs at both lengths is still one prompt
    for group, tokens in LENGTHS.items():
        places = [at for at, each in enumerate(study.prompts) if each.group == group or each.group not in LENGTHS]
        prompts, sources = [study.prompts[at] for at in places], [study.conversations[at] for at in places]
        if not prompts:
            continue
        settings = study.settings.but(max_new_tokens=tokens, temperature=temperature, k="auto", drafter="auto")
        entrants = {name: entrant(name, study.pair, settings) for name in ("paper", "speculative")}
        results = replace(study, prompts=prompts).race(entrants, settings, f"{tokens} tokens")
        paper = replace(results["paper"], clusters=sources)
        everything += paper.races
        conversations += sources
        rows.append(
            {
                "new_tokens": tokens,
                "temperature": temperature,
                "prompts": len(prompts),
                "acceptance_rate": rounded(metrics.acceptance_rate(paper.lanes)),
                **paper.cells(),
                "decode_speedup": rounded(paper.decode_speedup),
                "speedup_with_auto": rounded(results["speculative"].gain.ratio),
                "published": span(PUBLISHED),
            }
        )
    study.notes.append(Notice(f"The paper's {OWN_LENGTHS} take the place of ", Setting("max_new_tokens"), "."))
    series: dict[str, list[tuple[Cell, Cell]]] = {}
    for row in rows:
        for name, figure in zip(SERIES, (row["speedup"], row["speedup_with_auto"], *PUBLISHED), strict=True):
            series.setdefault(name, []).append((f"{row['new_tokens']} tokens", figure))
    conclusion = conclude(Comparison(everything, conversations).gain, temperature)
    return study.result("paper", rows, conclusion, Chart("bars", "", "speed-up", series))


def conclude(gain: noise.Gain, temperature: float) -> str:
    low, high = PUBLISHED
    place = "below" if gain.high < low else "above" if gain.low > high else "in reach of"
    standing = {"faster": "a gain", "slower": "a loss"}.get(gain.standing, "no gain beyond noise")
    return (
        f"K = 5 with rejection sampling at temperature {temperature:g} gives {gain} here: {standing}, "
        f"and {place} the {low:.2f}–{high:.2f}× that the paper reports on its own models and machine."
    )
