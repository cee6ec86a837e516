"""`--loop`: the page that holds the secret plays the examples unattended, for the room too.

Whoever uses it in between is a visitor. When they are done, the page loads afresh under a new name.
"""

from dataclasses import replace
from itertools import cycle

import gradio as gr

from demo.ui.conversation import brought_by
from demo.ui.parts import QUICK, Updates, markup, paragraph
from demo.ui.player import Cue, cue, explaining
from demo.ui.race import RaceTab

PAUSE_SECONDS = 8  # to read a verdict
LEAVE_SECONDS = 90  # with no touch and no race, after which a visitor is taken to have gone


def booth(arrival: gr.events.Dependency, done: gr.Button, race: RaceTab) -> None:
    service, player = race.service, race.player
    examples = cycle(race.examples.values())
    assert player.parent
    with player.parent:  # inside the tabs, whose line has room for it
        markup(paragraph("This page is playing by itself. Touch it to take over."), "dr-unattended")

    def is_booth(request: gr.Request) -> bool:
        return service.access.holds_secret(dict(request.cookies))

    async def open_booth(request: gr.Request) -> Updates:
        """A visitor's phone doesn't loop: a roomful would keep the engine to themselves."""
        visit = service.visit(request)
        times = {"pause_seconds": PAUSE_SECONDS, "leave_seconds": LEAVE_SECONDS}
        attended = any(job.number and not job.is_empty for job in service.history.of(visit))  # they have reloaded
        return {player: gr.update(booth=times | {"attended": attended} if is_booth(request) else None)}

    async def play_next(request: gr.Request) -> Cue:
        visit = replace(service.visit(request), looping=is_booth(request))
        if service.status.state in ("loading", "replay"):
            return cue(await service.play(visit, service.recording))
        example = next(examples)
        return cue(service.race(visit, example.messages, brought_by(example)))

    async def forget(request: gr.Request) -> None:
        await race.start_over(request)
        service.history.forget(service.visit(request))

    arrival.then(open_booth, None, [player], **QUICK)
    player.idle(explaining(player, play_next), None, [player], **QUICK)
    for when in (done.click, player.left):
        when(forget, None, **QUICK).then(None, js="() => draftrace.startAfresh()")
