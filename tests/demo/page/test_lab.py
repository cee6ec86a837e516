"""The Lab tab, and the report that it gives."""

import re

import pytest
from playwright.sync_api import expect

from core.bench import drafts, sweep
from core.bench.comparison import advise
from demo.ui import lab
from tests.browser import open_app
from tests.core.test_experiments import races
from tests.demo.page.helpers import click, download, is_unharmed, upload
from tests.proxy import Proxy

GROUP = "<img src=x onerror=window.hacked=1>"


def open_lab(page, url):
    open_app(page, url).get_by_role("tab", name="Lab").click()


@pytest.mark.slow
def test_the_lab_keeps_its_file_and_its_last_result_and_speaks_of_its_own_controls(page, server, tmp_path):
    file, status, result = tmp_path / "a b.csv", page.locator("#dr-lab-status"), page.locator("#dr-lab-result")
    chosen, refusal = page.locator("#dr-lab-prompts"), page.locator("#dr-lab-refusal")
    file.write_text(f"group,asked\n{GROUP},my secret\n")
    with Proxy(server.config.port) as proxy:
        open_lab(page, server.config.presenter_link(proxy.url))
        (tmp_path / "large.txt").write_bytes(b" " * 9_000_000)
        upload(page, "#dr-lab-file", tmp_path / "large.txt")
        expect(page.locator(".toast-body")).to_contain_text("8.0 Mb")
        upload(page, "#dr-lab-file", file)
        expect(chosen).to_contain_text("“Prompt field”")
        page.get_by_label("Prompt field").fill("asked")
        page.keyboard.press("Enter")
        expect(chosen).to_contain_text("If you edit the file, add it again")
        page.get_by_label("paper:").check()
        page.get_by_label("New tokens for each").fill("0")
        click(page, "Run experiment")
        expect(refusal).to_have_text("“New tokens for each” must be a whole number, from 2 to 1,024.")
        page.get_by_label("New tokens for each").fill("1024")
        click(page, "Run experiment")
        expect(page.locator(".dr-conclusion")).to_contain_text("1.44–1.70×")
        for fact in ("paper: 1 prompt from a b.csv, as added at", "40 or 100 tokens each", "toy-target"):
            expect(result).to_contain_text(fact)
        expect(result).to_contain_text("take the place of “New tokens for each”")
        expect(result.locator(".bars path").first).to_be_visible()

        page.get_by_label("sweep:").check()
        click(page, "Run experiment")
        expect(status.locator("progress")).to_be_visible()
        with proxy.outage():
            expect(status).to_contain_text("connection to the server was lost")
            assert status.locator("progress").count() == 0
        open_lab(page, proxy.url)
        expect(status.locator("progress")).to_be_visible()
        expect(chosen).to_contain_text("Using a b.csv")
        click(page, "Stop experiment")
        expect(status).to_contain_text("was stopped")
        expect(page.get_by_role("button", name="Stop experiment")).to_be_hidden()
        expect(result).to_contain_text("paper: 1 prompt from a b.csv")
        assert download(page, "#dr-lab-csv").path().read_text("utf-8-sig").splitlines()[1].startswith("40,1.0,1,")
        download(page, "#dr-lab-report").save_as(tmp_path / "report.html")
        page.get_by_label("Quote the prompts").check()
        assert "my secret" in download(page, "#dr-lab-report").path().read_text("utf-8")
        click(page, "Use the built-in prompts")
        expect(chosen).to_have_text("Using the built-in set.")

    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#chart .bars path").first).to_be_visible()
    expect(page.locator("#command")).to_contain_text("lab paper --prompts './a b.csv' --field asked --limit 3")
    assert GROUP in page.inner_text("main") and "my secret" not in page.content() and is_unharmed(page)


@pytest.mark.slow
def test_the_lab_gives_advice_and_denies_none_of_its_controls(page, server):
    open_lab(page, server.config.presenter_link(server.url))
    page.get_by_label("drafts:").check()
    page.get_by_label("Prompts to use").fill("2")
    page.get_by_label("New tokens for each").fill("8")
    click(page, "Run experiment")
    result = page.locator("#dr-lab-result")
    expect(result).to_contain_text("drafts: 2 prompts")
    expect(result).not_to_contain_text("has no control")
    expect(page.locator(".dr-conclusion")).to_have_text(re.compile(r"(--draft \S+|more prompts\.|decode plainly\.)$"))


def test_advice_names_the_labs_controls():
    assert lab._worded(advise({sweep._settings("model", 3): races(2)})).endswith("use: drafter model and K 3")
    unclear = lab._worded(drafts.conclude({"a": races(0.9, 1.3, 1.9), drafts.LOOKUP: races(1, 1, 1)}, "t"))
    assert "--target t --draft a measured" in unclear and unclear.endswith("Use more prompts.")
