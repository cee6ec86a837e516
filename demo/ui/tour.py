"""The tour's controls. A step shows its idea, and is then raced where it can be, or else played from its recording."""

from typing import Any

import gradio as gr

from core import Record
from demo.server.jobs import Done, Job, Visit, encode
from demo.server.records import shipped
from demo.server.service import RaceService
from demo.ui.parts import QUICK, Updates, small_button
from demo.ui.player import Cue, cue, explaining
from demo.view import tour
from demo.view.events import tour_event

STEPS = [*(lesson.title for lesson in tour.LESSONS), tour.SUM_UP]


def tour_buttons(service: RaceService, player: gr.HTML) -> None:
    """`assets/js/tour.js` is their other half."""
    begin = small_button("Take the tour", "dr-take-tour")
    with gr.Row(elem_id="dr-tour", elem_classes="dr-buttons", visible=False) as controls:
        step = gr.Radio(STEPS, value=STEPS[0], label="Step of the tour", container=False, elem_id="dr-tour-steps")
        with gr.Row(elem_id="dr-tour-moves", elem_classes="dr-buttons"):
            back = small_button("Back", "dr-tour-back")
            race = small_button("Race it", "dr-tour-race")
            stop = small_button("Stop", "dr-tour-stop")
            forward = small_button("Next", "dr-tour-next")
        can_choose = bool(service.config.pairs)
        recorded = gr.Checkbox(label="Recorded", container=False, visible=can_choose, elem_id="dr-recorded")
        leave = small_button("Leave the tour", "dr-leave-tour")
    played = gr.BrowserState({}, storage_key="draftrace-tour", secret="draftrace")  # each step's last job

    def showing(place: int, cued: Cue, has_raced: bool) -> Updates:
        has_race = place < len(tour.LESSONS)
        return {
            player: {**cued, "tour": STEPS[place]},
            step: STEPS[place],
            back: gr.Button(interactive=place > 0),
            race: gr.Button(interactive=has_race, variant="primary" if has_race and not has_raced else "secondary"),
            forward: gr.Button(interactive=has_race, variant="primary" if has_raced else "secondary"),
        }

    async def show_idea(title: object, move: int, jobs: object, request: gr.Request) -> Updates:
        visit, place = service.visit(request), min(max(place_of(title) + move, 0), len(tour.LESSONS))
        last = [service.history.find(visit, as_dict(jobs).get(lesson.name)) for lesson in tour.LESSONS[:place]]
        chart = tour_event([*map(last_race, tour.LESSONS, last)])
        return showing(place, cue(await service.play(visit, Done([encode(chart)]))), has_raced=False)

    async def race_step(title: object, jobs: object, wants_recording: object, request: gr.Request) -> Updates:
        visit, place = service.visit(request), min(place_of(title), len(tour.LESSONS) - 1)
        lesson = tour.LESSONS[place]
        job = None if wants_recording else race_live(service, visit, lesson)
        job = job or await service.play(visit, shipped(lesson.file))
        return showing(place, cue(job), has_raced=True) | {played: as_dict(jobs) | {lesson.name: job.id}}

    async def resume(before_reload: object, jobs: object, request: gr.Request) -> Any:
        if not (title := as_dict(before_reload).get("tour")):
            return gr.skip()
        job = service.history.find(service.visit(request), as_dict(before_reload).get("job"))
        if job and not job.is_empty:
            return showing(place_of(title), cue(job, restored=True), has_raced=True)
        return await show_idea(title, 0, jobs, request)

    async def close(request: gr.Request) -> Cue:
        await service.stop_races(service.visit(request))
        return cue(None)

    outputs = [player, step, back, race, forward]
    for event, move in ((begin.click, 0), (step.input, 0), (back.click, -1), (forward.click, 1)):
        event(show_idea, [step, gr.State(move), played], outputs, **QUICK)
    race.click(explaining(player, race_step), [step, played, recorded], [*outputs, played], **QUICK)
    stop.click(None, js="() => draftraceTour.stop()")
    leave.click(close, None, player, **QUICK)
    player.change(None, player, [begin, controls], js="cue => draftraceTour.follow(cue)")
    page, remembered = gr.context.Context.root_block, "(_, jobs) => [draftraceTour.resume(), jobs]"
    assert page
    page.load(resume, [gr.JSON(visible=False), played], outputs, js=remembered, **QUICK)


def race_live(service: RaceService, visit: Visit, lesson: tour.Lesson) -> Job | None:
    """Run the step's recording again, with its own settings. None wherever the step can't be raced."""
    recording, setup = tour.recording(lesson), service.status.setup
    baseline, challenger = (lane.contender for lane in recording.lanes)
    if not (setup and tour.suits(lesson, setup) and service.can_race(visit, baseline, challenger)):
        return None
    tokens = min(recording.settings.max_new_tokens, service.config.limits.new_tokens)
    settings = dict(recording.settings) | {"max_new_tokens": tokens, "repetition_penalty": None}
    return service.race(visit, recording.prompt, settings, baseline, challenger)


def last_race(lesson: tour.Lesson, job: Job | None) -> Record:
    """That of the job that last played the step, if it was live and ran to its end, or else the step's recording."""
    record = job.record if job and job.queued else None
    return record if record and tour.headline(lesson, record) else tour.recording(lesson)


def as_dict(stored: object) -> dict[str, Any]:
    """A browser may send anything."""
    return stored if isinstance(stored, dict) else {}


def place_of(title: object) -> int:
    return STEPS.index(title) if title in STEPS else 0
