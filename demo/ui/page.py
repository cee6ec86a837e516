"""The Gradio app, from top to bottom. Each part lays out its components, and wires them to its functions."""

from typing import Any

import gradio as gr

from demo import assets
from demo.server.race_endpoint import add_race_endpoint
from demo.server.service import RaceService
from demo.ui.booth import booth
from demo.ui.header import PageHeader
from demo.ui.how import how_tab
from demo.ui.lab import LabTab
from demo.ui.parts import QUICK, Updates
from demo.ui.player import cued_job, race_player
from demo.ui.race import RaceTab
from demo.ui.saved import SavedRaces
from demo.view.standalone import TITLE


def build_page(service: RaceService) -> gr.Blocks:
    player = race_player()  # the Race tab places it, and other parts listen to it
    page = gr.Blocks(title=service.config.title or TITLE, analytics_enabled=False, fill_width=True)
    with page:
        header = PageHeader(service)
        with gr.Tabs(elem_id="dr-tabs"):
            with gr.Tab("Race", id="race"):
                race = RaceTab(service, player)
                saved = SavedRaces(service, player, race.form)
            with gr.Tab("How it works") as tab:
                how_tab(tab, service, player)
            LabTab(page, service)

        async def refresh(cued: Any, typed: object, request: gr.Request) -> Updates:
            """All that depends on what the player has, in one request: each takes CPU from the lanes."""
            job, playing = cued_job(service, request, cued), cued.get("job") if isinstance(cued, dict) else None
            return await header.refresh(request) | race.offer(job, playing, typed) | saved.offer(job)

        async def leave(request: gr.Request) -> None:
            service.leave(service.visit(request))

        form, fragment, latest = race.form, gr.Textbox(visible=False), QUICK | {"trigger_mode": "always_last"}
        arrival = page.load(race.arrive, fragment, [player, *form.parts], js="() => [location.hash.slice(1)]", **QUICK)
        form.remember(arrival)
        refreshed = [player, *header.parts, *form.turn, *form.offers, *saved.offers]
        for when in (arrival.then, player.started, player.settled):
            when(refresh, [player, form.prompt], refreshed, **latest)
        for when in (arrival.then, player.settled):
            when(saved.rows, None, saved.table, **QUICK)
        player.outdated(header.refresh, None, header.parts, **latest)
        page.unload(leave)
        if service.config.loop:
            booth(arrival, header.done, race)
        add_race_endpoint(service)
    return page


def theme() -> gr.Theme:
    return gr.themes.Base(
        primary_hue="sky",
        neutral_hue="slate",
        spacing_size="sm",
        font=[gr.themes.Font(name) for name in ("system-ui", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "monospace")],
    ).set(
        button_primary_background_fill="#0b6cb3",
        button_primary_background_fill_dark="#0b6cb3",
        button_primary_background_fill_hover="#095a96",
        button_primary_background_fill_hover_dark="#095a96",
        color_accent="#0284c7",
        body_text_color_subdued="#566173",
        body_text_color_subdued_dark="#a3aebf",
    )


def head() -> str:
    scripts = "".join(map(assets.script, ("page.js", "access.js", "tour.js")))
    return f"<style>{assets.style('page.css')}</style><script>{scripts}</script>"
