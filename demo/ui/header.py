"""The header: the title, the visitor's role, the state of the models, and the presenter's tools."""

import html
from string import Template

import gradio as gr

from core import UserError
from core.models.spec import PRESETS
from demo import assets
from demo.labels import for_page
from demo.server.service import TO_PRESENT, RaceService
from demo.ui.parts import QUICK, Updates, markup, paragraph, problem, progress_bar, small_button
from demo.view import wording
from demo.view.standalone import TITLE

TO_LOOP = "For the booth's own screen, open the secret link that Draftrace printed at start."
LAPSED = "The server was restarted with a new secret, so the room no longer sees your races."


class PageHeader:
    def __init__(self, service: RaceService) -> None:
        self.service, config = service, service.config
        with gr.Row(elem_id="dr-header", elem_classes="dr-buttons"):
            markup(f'<h1 class="dr">{html.escape(config.title or TITLE)}</h1>', "dr-title")
            self.role = markup(elem_id="dr-role")
            self.models = markup(paragraph("Connecting…"), "dr-engine")
            self.pair = gr.Dropdown(
                list(config.pairs),
                label="Model pair",
                show_label=False,
                container=False,
                filterable=False,
                interactive=True,
                visible=False,
                elem_id="dr-pair",
            )
            self.invite = small_button("QR code", "dr-invite", visible=False)
            log_out = small_button("Log out", "dr-log-out", visible=bool(config.auth) and not config.loop)
            self.done = small_button("I'm done", "dr-done", variant="primary", visible=config.loop)
            markup(assets.read("html/display.html"), "dr-display")
            self.invitation = markup(elem_id="dr-invitation-holder")
        self.parts = [self.role, self.models, self.pair, self.invite, self.invitation]

        self.pair.input(self.switch, self.pair, self.parts, **QUICK)
        self.role.change(None, self.role, js="role => draftrace.nameTab(role)")
        self.invite.click(None, js="() => draftrace.invite()")
        log_out.click(None, js="() => draftrace.logOut()")

    async def refresh(self, request: gr.Request) -> Updates:
        service, visit, url = self.service, self.service.visit(request), self.service.config.watch_url
        version, status = service.version(dict(request.cookies)), service.status  # in this order, no change is missed
        choosing = visit.presenter and len(service.config.pairs) > 1
        text = for_page(service.queue.status_for(visit))
        if setup := status.setup:
            expect = f"Expect: {PRESETS[service.pair].expect}" if choosing and service.pair in PRESETS else ""
            about = f"{wording.models(setup)} · {wording.hardware(setup)}"
            text = ". ".join(filter(None, [about, expect, " ".join(map(for_page, setup.notes))]))
        shown = problem(text) if status.state == "failed" else paragraph(text)
        if status.state == "loading":
            shown += progress_bar(status.fraction, "Loading the models")
        dialog = Template(assets.read("html/invitation.html")).substitute(url=html.escape(url)) if url else ""
        return {
            self.role: self._role(request),
            self.models: f'<div data-state="{status.state}" data-version="{version}">{shown}</div>',
            self.pair: gr.Dropdown(value=service.pair, visible=choosing),
            self.invite: gr.Button(visible=bool(url)),
            self.invitation: dialog,
        }

    async def switch(self, pair: object, request: gr.Request) -> Updates:
        try:
            self.service.switch(self.service.visit(request), pair)
        except UserError as error:
            return {self.models: problem(error)}
        return await self.refresh(request)

    def _role(self, request: gr.Request) -> str:
        access, cookies = self.service.access, dict(request.cookies)
        advice = TO_LOOP if self.service.config.loop else TO_PRESENT
        if access.is_presenter(cookies):
            name, about = "Presenter", "The room's watch page shows what you race here."
        elif access.holds_secret(cookies):
            name, about = "Booth", "Your races are private. Press I'm done to clear them."
        elif request.request and access.has_lapsed(request.request):
            name, about = "Visitor: open the new secret link", f"{LAPSED} {advice}"
        else:
            name, about = "Visitor", f"Your races are private. {advice}"
        return f'<details class="dr" data-role="{name}"><summary>{name}</summary>{paragraph(about)}</details>'
