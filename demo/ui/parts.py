"""Small pieces that every tab uses."""

import html
from typing import Any

import gradio as gr

from demo.labels import for_page

# For an event whose function returns at once. It skips Gradio's queue, so that Stop never waits behind a crowd.
# Values arrive as the browser sent them: Gradio's own checks would answer a number out of range with a traceback.
QUICK: dict[str, Any] = {
    "queue": False,
    "preprocess": False,
    "trigger_mode": "multiple",
    "show_progress": "hidden",
    "api_visibility": "private",
}
POLLED: dict[str, Any] = QUICK | {"trigger_mode": "once"}  # a tick is dropped while the last is unanswered

Updates = dict[gr.blocks.Block, Any]


def markup(content: str = "", elem_id: str | None = None) -> gr.HTML:
    """`content` is not escaped. Give it the project's own files, or what `paragraph` returns."""
    return gr.HTML(content, js_on_load=None, apply_default_css=False, elem_id=elem_id)


def paragraph(text: str, style: str = "", role: str | None = None) -> str:
    """Anyone's text as markup, in which it stays text."""
    return f'<p class="dr {style}"{f" role={role}" if role else ""}>{html.escape(text)}</p>' if text else ""


def problem(text: str | Exception) -> str:
    return paragraph(for_page(text), "dr-error", "alert")


def progress_bar(fraction: float | None, label: str) -> str:
    """Never indeterminate: that animation would take CPU from the measurements."""
    return f'<div class="dr"><progress value="{fraction or 0:.3f}" aria-label="{label}"></progress></div>'


def small_button(label: str, elem_id: str | None = None, **options: Any) -> gr.Button:
    return gr.Button(label, size="sm", scale=0, min_width=0, elem_id=elem_id, **options)
