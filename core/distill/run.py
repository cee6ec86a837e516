"""A distillation from start to end: answer, train, save, convert, compare.

The first three make a round. More minutes for a finished run make another, which starts from the saved draft.
"""

import gc
import math
import random
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from core import machine
from core.bench.comparison import Comparison
from core.bench.study import Study, entrant, run_lanes
from core.distill.result import Distilled, DraftFigures, conclude_run, model_card
from core.distill.teacher import answer_prompts, load_samples
from core.distill.upgrade import stored, upgrade
from core.distill.workspace import Workspace, digest
from core.errors import Notice, Setting, UserError
from core.models.loading import load_spec
from core.models.spec import PairSpec
from core.models.store import hub
from core.models.store.prepare import original
from core.models.store.resources import check_disk
from core.models.store.source import Source
from core.models.tokenizer import Tokenizer
from core.progress import Progress, Report
from core.prompts import Prompt
from core.racing import metrics, noise
from core.settings import Settings

MIN_PROMPTS = 10
HELD_OUT_SHARE, MAX_HELD_OUT = 0.15, 24
ANSWERED_BY, TRAINED_BY = 0.38, 0.9  # shares of the time; converting and comparing get the rest


def distill(
    spec: PairSpec,
    prompts: list[Prompt],
    out: Path,
    minutes: float,
    layers: int | None,
    settings: Settings,
    report: Report,
) -> Distilled:
    prompts = list({prompt.messages: prompt for prompt in prompts}.values())  # a twin would leak into the held-out part
    _check_enough(len(prompts))
    if not 0 < minutes < 1e6:
        raise UserError(Setting("minutes"), f" must be above 0, not {minutes:g}.")
    if spec.draft is None:
        raise UserError("There is no draft to teach. Give one with ", Setting("draft"), ".")
    source = original(spec.draft)
    depth = source.config.get("num_hidden_layers") or source.config.get("n_layer") or 0
    if layers is not None and not 1 <= layers <= depth:
        raise UserError(Setting("layers"), f" must be from 1 to {depth}, the draft's depth, not {layers}.")
    recipe = {  # its keys are stored, and so are fixed
        "prompts": digest([prompt.text for prompt in prompts]),
        "turns": digest([[stored(prompt), prompt.follow_ups] for prompt in prompts]),
        "models": [spec.target, spec.draft, spec.precision],
        "layers": layers,
        "settings": [settings.max_new_tokens, settings.raw],
        "--system, --stop or --think": [settings.system, list(settings.stop), settings.think],
    }
    with closing(Workspace(out.expanduser().resolve(), recipe)) as workspace:
        budget = minutes * 60
        upgrade(workspace, prompts, budget)
        had_finished = "saved" in workspace.state and budget <= workspace.state["budget"]
        if not had_finished and ("saved" in workspace.state or not workspace.work.is_dir()):
            _begin_round(workspace, report)
        # A round has the minutes that no earlier round had.
        start, length = workspace.state["start"], max(0, budget - workspace.state.get("budget", 0))
        if "answered" not in workspace.state:
            # Two checkpoints with Adam's moments and the best, and then the draft.
            check_disk({workspace.work: 28 * source.parameters, workspace.out: 4 * source.parameters})
            _answer(spec, prompts, settings, workspace, start + ANSWERED_BY * length, report)
            gc.collect()  # the target's memory is needed for training
        if "saved" not in workspace.state:
            facts = _train(spec, source, layers, workspace, start + TRAINED_BY * length, report)
            budget = max(budget, workspace.state.get("budget", 0))
            workspace.note(saved=True, budget=budget, minutes=workspace.seconds / 60, **facts)
            gc.collect()
        workspace.drop_work()
        held = [prompts[place] for place in workspace.state["held"]]
        result = _compare(spec, held, settings, workspace, start + length if length else budget, report)
        (workspace.out / "README.md").write_text(model_card(spec, workspace.state, layers, result), encoding="utf-8")
    if had_finished:
        had = math.ceil(workspace.state["budget"] / 6) / 10
        more = " This run had finished, and was only raced again. To train on, give "
        return replace(result, conclusion=Notice(result.conclusion, more, Setting("minutes"), f" above {had:g}."))
    return result


def _begin_round(workspace: Workspace, report: Report) -> None:
    if "start" in workspace.state and "saved" not in workspace.state:
        report(Progress(f"The answers so far are no longer in {workspace.work.parent}, so this round starts again"))
    workspace.new_work()
    rounds = workspace.state.get("rounds", 0) + ("saved" in workspace.state)
    workspace.forget("answered", "before", "saved")
    workspace.state |= {"start": workspace.seconds, "rounds": rounds}  # unwritten, so that a refusal leaves no state


def _choosing(held: int) -> int:
    """How many prompts choose the checkpoint. They are neither learned from nor reported on."""
    return max(2, held // 2)


def _check_enough(count: int) -> None:
    if count < MIN_PROMPTS:
        raise UserError(
            f"Distilling needs at least {MIN_PROMPTS} different prompts that fit the context, and there are {count}. "
            "Add more: 50 or more work well."
        )


def _answer(
    spec: PairSpec, prompts: list[Prompt], settings: Settings, workspace: Workspace, until: float, report: Report
) -> None:
    pair = load_spec(spec, report)
    if pair.draft_tokenizer:
        raise UserError(
            f"{spec.draft} has another tokenizer than {spec.target}, so it can't learn the target's probabilities. "
            "Give a draft from the target's family."
        )
    places = {id(prompt): place for place, prompt in enumerate(prompts)}
    study = Study(pair, prompts, settings.but(exact=False), report)
    order = [places[id(prompt)] for prompt in study.prompts]
    _check_enough(len(order))
    random.Random(0).shuffle(order)
    held = workspace.state.get("held") or order[: min(MAX_HELD_OUT, max(2, round(HELD_OUT_SHARE * len(order))))]
    workspace.note(held=held)
    others, choosing = [place for place in order if place not in held], _choosing(len(held))
    # A later round begins with the prompts that the earlier ones didn't reach.
    reached = choosing + workspace.state.get("trained_on", 0)
    others = others[:choosing] + others[reached:] + others[choosing:reached]
    parts = {"held": [prompts[place] for place in held], "train": [prompts[place] for place in others]}
    answer_prompts(study, parts, choosing, workspace, until)
    workspace.note(answered=True, skipped=[*dict.fromkeys(study.notes)], learnable=len(others) - choosing)


def _train(
    spec: PairSpec, source: Source, layers: int | None, workspace: Workspace, until: float, report: Report
) -> dict[str, Any]:
    """Save the round's draft, and return what the state should say of it."""
    import torch

    from core.distill.student import Student, nth

    hub.download(source, report)
    torch.set_num_threads(spec.threads or machine.usable_threads())
    student = Student(source.folder, spec.trust_remote_code)
    answered = list(load_samples(workspace, "train").values())
    held = list(chain(*load_samples(workspace, "held").values()))
    if "before" not in workspace.state:
        chosen_on = min(_choosing(len(workspace.state["held"])), len(answered) // 2)
        workspace.note(before=student.agreement(held), chosen_on=workspace.state.get("chosen_on", 1) and chosen_on)
    state, chosen_on = workspace.state, workspace.state["chosen_on"]
    if state.get("rounds"):
        student.take_up(workspace.out)
    elif layers:
        student.keep_layers(layers)
    train, choice = list(chain(*answered[chosen_on:])), list(chain(*answered[:chosen_on]))
    seen, improved = student.train(train, choice or held, workspace, until, report)

    facts = {"after": student.agreement(held), "last_seen": seen, "learned": improved or state.get("learned", False)}
    workspace.save_model(student.model, Tokenizer.load(source.folder, spec.trust_remote_code).pretrained)
    used = {id(sample): sample for sample in (nth(train, place) for place in range(min(seen, len(train))))}
    sizes = {"seen": seen, "answers": len(used), "tokens": sum(len(sample.answer) for sample in used.values())}
    sizes["trained_on"] = sum(any(id(sample) in used for sample in samples) for samples in answered)
    totals = {name: state.get(name, 0) + size for name, size in sizes.items()}
    # Once every prompt has had its turn, a round repeats them.
    totals["trained_on"] = min(totals["trained_on"], max(sizes["trained_on"], state.get("learnable", 0)))
    return facts | totals


def _compare(
    spec: PairSpec, held: list[Prompt], settings: Settings, workspace: Workspace, until: float, report: Report
) -> Distilled:
    state, old = workspace.state, load_spec(spec, report)
    new = load_spec(replace(spec, draft=str(workspace.out)), report, target_of=old)
    lanes = {"plain": ("plain", old), "before": ("speculative", old), "after": ("speculative", new)}
    entrants = {name: entrant(contender, pair, settings) for name, (contender, pair) in lanes.items()}
    trials = []
    for place, prompt in enumerate(held):
        if place < noise.FEWEST_PROMPTS or workspace.seconds <= until:
            report(Progress("Racing both drafts on the held-out prompts", place / len(held)))
            trials.append(run_lanes(prompt.messages, entrants))
    results = {name: Comparison([(trial["plain"], trial[name]) for trial in trials]) for name in ("before", "after")}
    before, after = (
        DraftFigures(state[name], metrics.tokens_per_pass(each.lanes), each.decode_speedup)
        for name, each in results.items()
    )
    identical = all(trial["before"].token_ids == trial["after"].token_ids for trial in trials)
    gain = results["after"].over(results["before"]).gain
    conclusion = conclude_run(state, before, after, gain)
    return Distilled(before, after, len(held), len(trials), identical, conclusion, state["skipped"])
