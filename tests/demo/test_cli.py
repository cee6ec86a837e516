import json
import subprocess
import sys
import tomllib
from dataclasses import replace

import gradio as gr
import pytest
import typer

from core import Record, Settings, UserError, race
from core.errors import Notice, Setting
from core.models.store.conversions import Entry
from core.progress import Progress, silent
from demo.cli import VERSION, options, terminal
from demo.cli.commands import app
from demo.server.config import Config
from demo.ui.conversation import settings_of
from demo.ui.settings import SettingsPanel
from tests.cli import draftrace
from tests.serving import ROOT
from tests.toy import ToyModel, made_up_record, reciting, toy_pair


@pytest.fixture
def models(tiny, tiny_pair):
    return ["--target", tiny["target"], "--draft", tiny["draft"]]


@pytest.mark.slow
def test_race_reads_standard_input_and_prints_only_the_record(models, tiny_pair):
    command = [sys.executable, ROOT / "app.py", "race", "-", "--json", "--max-new-tokens", "9", "--k", "2", *models]
    saved = json.loads(subprocess.run(command, input="héllo\n".encode(), capture_output=True, check=True).stdout)
    assert (saved["format"], saved["identical"], saved["prompt"]) == (2, True, "héllo")
    assert saved["speedup"] > 0 and saved["decode_speedup"] > 0
    assert saved["autoregressive"]["token_ids"] == race(tiny_pair, "héllo", max_new_tokens=9).speculative.token_ids
    assert (saved["autoregressive"]["finish_reason"], saved["autoregressive"]["target_passes"]) == ("length", 9)
    assert saved["speculative"]["accepted"] + saved["speculative"]["target_passes"] == 9
    assert saved["speculative"]["drafted"] >= saved["speculative"]["accepted"]


@pytest.fixture
def raced(monkeypatch):
    """The record that the command prints, for a toy with a penalty of its own."""
    pair = replace(toy_pair(ToyModel(reciting(b"one two\nthree", 1)), None), repetition_penalty=1.3)
    monkeypatch.setattr(terminal, "load_models", lambda *_: pair)
    return lambda *flags: Record.from_json(draftrace("race", "x", "--json", *flags).out)


def from_the_page(**typed):
    with gr.Blocks():
        panel = SettingsPanel(Config({}))
    return Settings.parse(**settings_of(panel.defaults | typed))


def test_a_flag_a_variable_and_the_page_read_stop_texts_alike(raced, monkeypatch):
    typed, meant = [r"o\n", "Human: hi ", r"a\\n", r"\text"], ("o\n", "Human: hi ", r"a\n", r"\text")
    flagged = raced(*(word for text in typed for word in ("--stop", text)))
    monkeypatch.setenv("DRAFTRACE_STOP", "\n".join(typed) + "\n")
    assert flagged.settings.stop == raced().settings.stop == from_the_page(stop="\n".join(typed)).stop == meant
    assert flagged.speculative.text == "one tw"
    monkeypatch.setenv("DRAFTRACE_STOP", "\n")
    assert raced().settings.stop == raced("--stop", "\n").settings.stop == ("\n",)


def test_the_flags_and_the_page_leave_the_penalty_to_the_model(raced):
    assert [raced(*flags).settings.repetition_penalty for flags in ([], ["--repetition-penalty", 1])] == [1.3, 1]
    assert (from_the_page().repetition_penalty, from_the_page(repetition_penalty="1").repetition_penalty) == (None, 1)


def test_standard_input_is_read_but_only_so_far(raced, monkeypatch):
    assert json.loads(draftrace("race", "-", "--json", stdin="héllo\n".encode()).out)["prompt"] == "héllo"
    monkeypatch.setattr(options, "INPUT_BYTES", 1000)
    result = draftrace("race", "-", stdin=b"x" * 1001)
    assert result.code == 2 and "Standard input is larger than" in result.err


def test_prepare_ends_with_a_rehearsal(models):
    result = draftrace("prepare", *models)
    assert result.code == 0 and "speed-up" in result.out and "identical, 64 of 64" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["race", " "], "prompt is empty"),
        (["race", "x", "--top-p", "2"], "top-p must be"),
        (["race", "x", "--k", "many"], "k must be auto or"),
        (["race", "x", "--target", "./nowhere"], "neither a folder nor a Hub id"),
        (["--pair", "quick", "race", "x"], "flags after the command"),
        (["--auth", "nopassword"], "USER:PASSWORD"),
        (["--baseline", "magic"], "No contender is called"),
        (["--title", "x" * 121], "121 characters"),
        (["--examples", "nowhere.txt"], "Can't read"),
        (["--examples", ROOT / "assets/prompts.jsonl", "--limit-prompt", "5"], "prompts.jsonl, line 1: The prompt has"),
        (["--limit-seconds", "0"], "above 0"),
        (["--public-url", "example"], "must look like"),
        (["deploy", "me/race", "--static", "--loop"], "runs no models"),
        (["--offer", "huge"], "No pair is called"),
        (["bench", "--peers", "llama"], "No peer is called"),
        (["bench", "--limit", "0"], "not in the range"),
        (["lab", "magic"], "No experiment is called"),
        (["replay", "nowhere.json"], "Can't read"),
        (["replay", ROOT / "README.md"], "not JSON"),
        (["replay", ROOT / "README.md", "--limit-upload", "10"], "larger than"),
        (["cache", "--remove", "nothing"], "No cached conversion"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message):
    result = draftrace(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_text_cannot_drive_the_terminal(tmp_path):
    file = tmp_path / "race.json"
    file.write_text(made_up_record(word="\x1b[2J[bold]x[/] :smile:").to_json())
    result = draftrace("replay", file, "--text", "--html", tmp_path / "race.html")
    assert "\\x1b[2J[bold]x[/] :smile:" in result.out and "\x1b" not in result.out
    assert "Speculative decoding wins: 2.00" in (tmp_path / "race.html").read_text("utf-8")
    assert Record.from_json(file.read_text()).speedup == 2


def test_cache_lists_and_removes(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    for name in ("a/one", "a/two"):
        Entry.of(name, "int8").build(lambda out: (out / "w").write_text("w"), {"source": name}, silent)
    assert "Removed one-int8" in draftrace("cache", "--remove", "a/one").out
    listing = draftrace("cache").out
    assert "a/two" in listing and "a/one" not in listing


def test_every_serving_flag_has_an_environment_variable():
    flags = {flag.opts[0]: flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}
    assert {"--host", "--port", "--share", "--auth", "--watch-only", "--pair"} <= set(flags)
    assert all(variable == "DRAFTRACE_" + flag[2:].upper().replace("-", "_") for flag, variable in flags.items())


def test_help_lists_the_commands_and_leaves_the_flags_to_each():
    printed = draftrace("--help").out
    assert all(f" {name} " in printed for name in ("serve", "compare", "api")) and "--port" not in printed
    assert len(printed.splitlines()) < 30
    for arguments in (["serve", "--help"], ["--share", "--help"]):
        assert all(word in draftrace(*arguments).out for word in ("Serving", "--port", "Models", "--target"))


def test_the_version_is_the_packages():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == VERSION
    assert draftrace("--version").out == draftrace("api", "--version").out == f"draftrace {VERSION}\n"


def test_a_flags_value_may_be_named_like_a_command():
    assert "must look like" in draftrace("--title", "race", "--public-url", "example").err


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        (Setting("max_context"), "--max-context"),
        (Setting("draft", "my draft"), "--draft 'my draft'"),
        (Setting("raw", True), "--raw"),
        (Setting("check_memory", False), "--no-memory-check"),
    ],
)
def test_errors_notes_progress_and_json_call_a_setting_by_its_flag(monkeypatch, setting, flag):
    said = Notice("Try ", setting, ".")

    def load(_, report):
        report(Progress(said))
        terminal.warn(said)
        terminal.print_json({"notes": [said]})
        raise UserError("No. ", said)

    monkeypatch.setattr(terminal, "load_spec", load)
    result = draftrace("race", "x")
    assert result.err.count(f"Try {flag}.") == 3 and json.loads(result.out) == {"notes": [f"Try {flag}."]}
