"""The schema, as a setting of the page."""

import json

from playwright.sync_api import expect

from tests.browser import open_app, run
from tests.demo.page.helpers import click, finish, open_record, saved_record

BOX, SETTINGS = "#dr-input textarea", "#dr-settings > button"
OWN = {"enum": ["<b>yes</b>", "<b>no</b>"]}


def test_a_schema_comes_with_its_example_and_lasts_like_any_setting(page, pages, server):
    open_app(page, f"{server.url}?max_new_tokens=20")
    page.click(SETTINGS)
    schema = page.get_by_label("JSON schema")
    click(page, "Extract JSON")
    expect(schema).not_to_be_empty()
    prompt, brought = page.input_value(BOX), schema.input_value()
    finish(page, prompt)
    record = saved_record(page)
    assert record.settings.schema == json.loads(brought) and record.identical
    assert record.speculative.text.startswith('{"customer_name": "')

    page.fill(BOX, prompt.replace("Marta", "Ada"))
    assert schema.input_value() == brought
    page.fill(BOX, "Write a haiku.")
    expect(schema).to_be_empty()
    open_record(page, record)
    expect(schema).to_have_value(brought)
    click(page, "Math")
    expect(schema).to_be_empty()

    for typed, problem in (
        ('{"type": ', "“JSON schema” must be"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
    ):
        schema.fill(typed)
        run(page, "Bad")
        expect(page.locator(".dr-status.dr-error")).to_contain_text(problem)
    schema.fill(json.dumps(OWN))
    click(page, "Chat")
    expect(page.locator("#dr-prompt")).to_contain_text("conference")
    finish(page, prompt := page.input_value(BOX))
    assert json.loads(saved_record(page).speculative.text) in OWN["enum"]
    page.click("#dr-link")

    other = open_app(pages(), page.text_content(".dr-address"))
    expect(other.locator(BOX)).to_have_value(prompt)
    other.reload()
    expect(other.locator(SETTINGS)).to_contain_text("2 changed")
    run(other, "From a link")
    finish(other, "From a link")
    assert saved_record(other).settings.schema == OWN
