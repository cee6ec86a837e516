"""The player: a Gradio component that plays a job. `assets/js/component.js` is its other half.

    player = race_player()
    button.click(lambda: cue(service.race(...)), outputs=player)
    player.settled(lambda cued: ..., inputs=player)

Its value is a `Cue`. It reads the job's events from `draftrace/follow`, so a race holds none of Gradio's slots.

props    problem   a message to show beside the race, which plays on
         stopped   the job was cut, and has a new ending to read
         running   a conversation's speed-up so far
         booth     the times that `idle` and `left` wait for
events   started   the first of a race or a recording is on the screen
         settled   a race has ended, failed or given way to another
         outdated  the header no longer says what the server would
         idle      at a booth: it is time for the next example
         left      at a booth: a visitor has gone
"""

import secrets
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypedDict, Unpack

import gradio as gr

from core import UserError
from demo import assets
from demo.labels import for_page
from demo.server.jobs import Job
from demo.server.service import RaceService
from demo.ui.conversation import split
from demo.view.standalone import player_markup

HALT = "cue => [cue, draftraceHalt()]"  # pauses, and adds the clock that the viewer has seen


class Cue(TypedDict, total=False):
    id: str  # Gradio passes on only what has changed
    job: str | None  # None empties the player
    race: str | None  # the job that the page's buttons act on, even if there is nothing to play
    live: bool  # the job has yet to end, so it can be stopped
    goes_on: bool  # it has earlier turns, so Enter follows it up
    tour: str  # the step of the tour that cued it, whose controls then show
    replay: bool  # show nothing until the race has ended, and then play it at the chosen speed
    restored: bool  # jump to its end
    unasked: bool  # leave the scrolling alone, and give way to anything that was asked for


def race_player() -> gr.HTML:
    return gr.HTML(
        html_template="${markup}",
        markup=player_markup(),
        js_on_load=assets.script("component.js"),
        apply_default_css=False,
        elem_id="dr-player",
    )


def cue(job: Job | None, /, **details: Unpack[Cue]) -> Cue:
    name, live, goes_on = (
        job.id if job else None,
        bool(job and not job.done),
        bool(job and job.turn and split(job.turn)[0]),
    )
    return {"id": secrets.token_hex(4), "job": name, "race": name, "live": live, "goes_on": goes_on, **details}


def cued_job(service: RaceService, request: gr.Request, cued: object) -> Job | None:
    """The job on this visitor's screen, given the player's value."""
    return service.history.find(service.visit(request), cued.get("race")) if isinstance(cued, dict) else None


def explaining(player: gr.HTML, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Shows a function's UserError in the player, which must be among its outputs."""

    @wraps(function)
    async def explained(*inputs: Any) -> Any:
        try:
            return await function(*inputs)
        except UserError as error:
            return {player: gr.update(problem={"message": for_page(error), "id": secrets.token_hex(4)})}

    return explained
