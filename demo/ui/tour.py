"""The tour's controls. A step shows its idea, and is then raced where it can be, or else played from its recording."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from core.racing.contenders import contender
from demo.server.jobs import Done, Visit, encode
from demo.server.records import shipped
from demo.server.service import RaceService
from demo.ui.parts import QUICK, Updates, small_button
from demo.ui.player import Cue, cue, explaining
from demo.view import tour
from demo.view.events import tour_event

STEPS = [*(duel.title for duel in tour.LESSONS), tour.SUM_UP]
# Whatever else takes the player ends the tour, so that no step stays marked above another race.
SHOW_CONTROLS = "cue => [!cue?.tour, !!cue?.tour].map(visible => ({__type__: 'update', visible}))"


def tour_buttons(service: RaceService, player: gr.HTML) -> None:
    begin = small_button("Take the tour", "dr-take-tour")
    with gr.Row(elem_id="dr-tour", elem_classes="dr-buttons", visible=False) as controls:
        step = gr.Radio(STEPS, value=STEPS[0], label="Step of the tour", container=False, elem_id="dr-tour-steps")
        with gr.Row(elem_id="dr-tour-moves", elem_classes="dr-buttons"):
            back = small_button("Back", "dr-tour-back")
            race = small_button("Race it", "dr-tour-race")
            forward = small_button("Next", "dr-tour-next")
        recorded = gr.Checkbox(
            label="Recorded", container=False, visible=bool(service.config.pairs), elem_id="dr-recorded"
        )
        leave = small_button("Leave the tour", "dr-leave-tour")
    # For each step, the job that last played it. It is kept in the browser, so that a reload costs a talk nothing.
    played = gr.BrowserState({}, storage_key="draftrace-tour", secret="draftrace")

    def place_of(inputs: Updates) -> int:
        return STEPS.index(inputs[step]) if inputs[step] in STEPS else 0

    def jobs_of(inputs: Updates) -> dict[str, object]:
        return inputs[played] if isinstance(inputs[played], dict) else {}

    def go(where: Callable[[int], int]) -> Any:
        async def show_step(inputs: Updates, request: gr.Request) -> Updates:
            visit = service.visit(request)
            place = min(max(where(place_of(inputs)), 0), len(tour.LESSONS))
            gains = [gain(service, visit, duel, jobs_of(inputs).get(duel.name)) for duel in tour.LESSONS[:place]]
            has_race = place < len(tour.LESSONS)
            cued = cue(await service.play(visit, Done([encode(tour_event(gains))])))
            return {
                player: cued | {"tour": True},
                step: STEPS[place],
                back: gr.Button(interactive=place > 0),
                race: gr.Button(interactive=has_race, variant="primary" if has_race else "secondary"),
                forward: gr.Button(interactive=has_race, variant="secondary"),
            }

        return show_step

    async def race_step(inputs: Updates, request: gr.Request) -> Updates:
        visit = service.visit(request)
        duel = tour.LESSONS[min(place_of(inputs), len(tour.LESSONS) - 1)]
        if inputs[recorded] or not can_race(service, visit, duel):
            cued = cue(await service.play(visit, shipped(duel.file)))
        else:
            cued = race_live(service, visit, duel)
        turned: Updates = {race: gr.Button(variant="secondary"), forward: gr.Button(variant="primary")}
        return turned | {player: cued | {"tour": True}, played: jobs_of(inputs) | {duel.name: cued["job"]}}

    async def close(inputs: Updates, request: gr.Request) -> Cue:
        await service.stop_races(service.visit(request))
        return cue(None)

    inputs: set[Any] = {step, recorded, played}
    outputs = [player, step, back, race, forward]
    gr.on([begin.click, step.input], go(lambda place: place), inputs, outputs, **QUICK)
    back.click(go(lambda place: place - 1), inputs, outputs, **QUICK)
    forward.click(go(lambda place: place + 1), inputs, outputs, **QUICK)
    race.click(explaining(player, race_step), inputs, [player, race, forward, played], **QUICK)
    leave.click(close, inputs, player, **QUICK)
    player.change(None, player, [begin, controls], js=SHOW_CONTROLS)


def can_race(service: RaceService, visit: Visit, duel: tour.Lesson) -> bool:
    setup = service.status.setup
    if not setup:
        return False
    recording = tour.recording(duel)
    if other_weights := contender(recording.autoregressive.contender).precision:  # which only the presenter may load
        is_quantized = setup.target.precision.startswith("int") and other_weights != setup.target.precision
        return visit.presenter and is_quantized and not setup.came_converted
    return setup.draft is not None or not contender(recording.speculative.contender).drafts


def race_live(service: RaceService, visit: Visit, duel: tour.Lesson) -> Cue:
    """The recording's race again, and not the operator's or the visitor's settings: every tour tells the same story."""
    recording, most = tour.recording(duel), service.config.limits.new_tokens
    settings = recording.settings.but(max_new_tokens=min(recording.settings.max_new_tokens, most))
    lanes = recording.autoregressive.contender, recording.speculative.contender
    job = service.race(visit, recording.prompt, dict(settings) | {"repetition_penalty": None}, *lanes)
    return cue(job)


def gain(service: RaceService, visit: Visit, duel: tour.Lesson, job: object) -> tour.Speeds:
    """From the job that last played the step, if that was a live race and ran to its end, or else its recording."""
    entry = service.history.find(visit, job)
    record = entry.record if entry else None
    if record and tour.headline(duel, record):
        return tour.speeds(record, recorded=False)
    return tour.speeds(tour.recording(duel), recorded=True)
