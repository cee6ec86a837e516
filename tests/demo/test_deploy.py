"""Spaces and the wheel."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
import yaml

from core import load_pair, race
from core.models.spec import PRESETS
from core.models.store.conversions import Entry
from core.models.store.source import Source
from core.prompts import read_prompts
from demo.cli.commands import app
from demo.deploy import bundle, models, publish
from demo.view import tour
from tests.cli import draftrace
from tests.fake_hub import TOKEN, FakeHub
from tests.model_hub import ModelHub
from tests.serving import ROOT, Visitor, program
from tests.toy import made_up_record

NEEDED = ["config.json", "merges.txt", "model.safetensors", "tokenizer.json"]


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(publish, "POLL_SECONDS", 1e-4)
        for name in {*PRESETS["default"][:2], *PRESETS["quick"][:2]}:
            hub.add(name, dict.fromkeys([*NEEDED, "onnx/model.onnx", "pytorch_model.bin"], b""))
        yield hub
        hub.shutdown()


def front_matter(text):
    return yaml.safe_load(text.split("---")[1])


def test_the_readme_is_a_spaces_card_in_step_with_the_requirements():
    front = front_matter((ROOT / "README.md").read_text("utf-8"))
    assert f"gradio=={front['sdk_version']}" in (ROOT / "requirements.txt").read_text().splitlines()
    assert (front["sdk"], front["app_file"], front["python_version"]) == ("gradio", "app.py", bundle.PYTHON_VERSION)
    assert len(front["short_description"]) <= 60


def test_deploy_uploads_what_a_dry_run_writes_and_can_be_repeated(hub, tmp_path):
    result = draftrace("deploy", "me/race", "--private", "--hardware", "cpu-upgrade", "--pair", "quick")
    space = hub.repos["me/race"]
    secret = space["secrets"]["DRAFTRACE_PRESENTER_SECRET"]
    assert f"{hub.url}/spaces/me/race" in result.out and f"/spaces/me/race?presenter={secret}" in result.err
    assert (space["private"], space["hardware"], hub.stages) == (True, "cpu-upgrade", ["RUNNING"])
    assert b"torch==2.13.0+cpu" in space["files"]["requirements.txt"]
    preloads = front_matter(space["files"]["README.md"].decode())["preload_from_hub"]
    assert preloads == [f"{name} {','.join(NEEDED)}" for name in PRESETS["quick"][:2]]
    assert {path.split("/")[0] for path in space["files"]} == {
        "app.py",
        "README.md",
        "requirements.txt",
        "core",
        "demo",
        "assets",
    }
    assert TOKEN not in repr(hub.repos) + result.out + result.err

    space["files"]["core/stale.py"] = b""
    assert draftrace("deploy", "me/race", "--hardware", "cpu-basic").code == 0
    assert (space["hardware"], space["secrets"]["DRAFTRACE_PRESENTER_SECRET"]) == ("cpu-basic", secret)
    draftrace("deploy", "me/race", "--dry-run", tmp_path)
    written = {f.relative_to(tmp_path).as_posix(): f.read_bytes() for f in tmp_path.rglob("*") if f.is_file()}
    assert written == space["files"]
    assert "not empty" in draftrace("deploy", "me/race", "--dry-run", tmp_path).err


def test_a_public_space_is_given_by_its_own_address(hub):
    result = draftrace("deploy", "me/race")
    assert "https://me-race.example.invalid/\n" in result.out and ".invalid/?presenter=" in result.err


@pytest.mark.parametrize("closed", ["private", "gated"])
def test_only_public_models_are_preloaded(hub, tmp_path, closed):
    hub.add("me/model", dict.fromkeys(NEEDED, b""), **{closed: True})
    result = draftrace(
        "deploy", "me/race", "--target", "me/model", "--draft", PRESETS["quick"].draft, "--dry-run", tmp_path
    )
    assert f"download me/model each time it starts, because it is {closed}" in result.err and "HF_TOKEN" in result.err
    (preload,) = front_matter((tmp_path / "README.md").read_text("utf-8"))["preload_from_hub"]
    assert preload.startswith(PRESETS["quick"].draft)


def test_a_space_carries_the_operators_page_and_nothing_else_of_their_file(hub, tmp_path):
    file, space, title = tmp_path / "mine.json", tmp_path / "space", 'Our "booth" \\ {x}: ☃ 🏁'
    rows = [
        {"prompt": "Grüße", "group": "Hello", "notes": "confidential", "prediction": "Hallo", "seed": "confidential"},
        {"prompt": "JSON", "response_format": {"type": "json_object"}},
        {"turns": ["one", "two"], "system": "Be brief.", "history": [["a", "b"]]},
        {"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]},
    ]
    file.write_text(json.dumps(rows), "utf-16")
    flags = ["--title", title, "--examples", file, "--loop", "--challenger", "paper", "--no-memory-check"]
    assert "with its prediction: Hallo" in draftrace("deploy", "me/race", "--dry-run", space, *flags).err
    variables = runpy.run_path(space / "app.py")["DEFAULTS"]
    examples = space / variables["DRAFTRACE_EXAMPLES"]
    assert set(variables) <= {flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}
    assert [variables[f"DRAFTRACE_{name}"] for name in ("TITLE", "LOOP", "CHALLENGER")] == [title, "True", "paper"]
    carried, given = (
        [
            (p.messages, p.follow_ups, p.group, p.prediction, p.request.get("response_format"))
            for p in read_prompts(each)
        ]
        for each in (examples, file)
    )
    assert carried == given and "confidential" not in examples.read_text()
    assert front_matter((space / "README.md").read_text("utf-8"))["title"] == title


def test_an_unrelated_space_is_overwritten_only_by_force(hub):
    hub.add("me/other", {"app.py": b"mine"})
    assert "--force" in draftrace("deploy", "me/other").err
    assert hub.repos["me/other"] == {"files": {"app.py": b"mine"}, "secrets": {}, "variables": {}, "private": False}
    assert draftrace("deploy", "me/other", "--force", "--private").code == 0
    assert hub.repos["me/other"]["private"] and hub.repos["me/other"]["files"]["app.py"] != b"mine"


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("none", "hf auth login"),
        ("wrong", "didn't accept"),
        (402, "paid plan"),
        (403, "write access"),
        ("build", "pip failed"),
    ],
)
def test_failures_say_what_to_do_and_hide_the_token(hub, monkeypatch, trouble, message):
    monkeypatch.setattr(publish, "get_token", lambda: {"none": None, "wrong": "hf_wrong"}.get(trouble, TOKEN))
    hub.refusal, hub.stages = trouble if trouble in (402, 403) else None, ["BUILDING", "BUILD_ERROR"]
    result = draftrace("deploy", "me/race")
    assert result.code == 2 and message in result.err and TOKEN not in result.err


def test_a_static_space_holds_the_recorded_races(hub, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_text(made_up_record(prompt=f"the {name} prompt").to_json())
    assert draftrace("deploy", "me/races", "--static", tmp_path / "first", tmp_path / "second").code == 0
    space = hub.repos["me/races"]
    assert (space["sdk"], sorted(space["files"]), space["secrets"]) == ("static", ["README.md", "index.html"], {})
    assert b"the first prompt" in space["files"]["index.html"] and b"the second prompt" in space["files"]["index.html"]


def test_a_static_space_without_records_holds_the_tour(hub):
    assert draftrace("deploy", "me/tour", "--static", "--title", "Our <tour>").code == 0
    page = hub.repos["me/tour"]["files"]["index.html"].decode()
    assert "Our &lt;tour&gt;" in page and all(json.dumps(duel.title) in page for duel in tour.LESSONS)


def test_published_models_load_as_they_are_and_the_tour_plays_its_fp16_recording(hub, tiny, tiny_pair, tmp_path):
    flags = ["--target", tiny["target"], "--draft", tiny["draft"]]
    assert "--publish-models" in draftrace("deploy", "me/race", *flags).err
    assert draftrace("deploy", "me/race", "--publish-models", *flags).code == 0
    assert b'"DRAFTRACE_DRAFT": "me/race-draft"' in hub.repos["me/race"]["files"]["app.py"]
    (folder := tmp_path / "published").mkdir()
    for name, content in hub.repos["me/race-target"]["files"].items():
        (folder / name).write_bytes(content)
    with ModelHub().replacing_the_real_one(tmp_path / "downloads") as models_hub:
        name = models_hub.add(f"me/race-{uuid.uuid4().hex}", folder)
        pair = load_pair(target=name, draft="none")
        Entry.of(name, "int8").remove()
    assert race(pair, "x").speculative.text == race(tiny_pair, "x").speculative.text
    for each, is_live in ((pair, False), (tiny_pair, True)):
        assert tour.suits(tour.LESSONS[1], each.setup) == is_live


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """The flags for a folder that stands for a conversion, with code of its own."""
    folder = tmp_path / "model"
    folder.mkdir()
    files = {
        "config.json": json.dumps({"auto_map": {"AutoConfig": "configuration.Own", "AutoModel": "a/b--far.Model"}}),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization.Own", None]}}),
        "tokenization.py": "from .pieces import split",
    }
    others = ["configuration.py", "pieces.py", "own.tiktoken", "openvino_model.xml", "train.py", "my_tokens.txt"]
    for name, text in (dict.fromkeys(others, "") | files).items():
        (folder / name).write_text(text)
    (original := tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    source = Source("mine", folder, 1, converted=True, original_generation_file=original)
    monkeypatch.setattr(models, "prepare_pair", lambda *_: SimpleNamespace(target=source, draft=source))
    return ["--publish-models", "--target", folder, "--draft", folder]


def privacy(hub):
    return [hub.repos[f"me/race{part}"]["private"] for part in ("", "-target", "-draft")]


def test_a_models_own_code_is_published_and_nothing_else_of_its_folder_or_of_an_earlier_model(hub, converted):
    earlier = {"README.md": b"---\ntags: [draftrace]\n---\n", "chat_template.jinja": b"", "LICENSE": b""}
    hub.add("me/race-target", earlier)
    assert draftrace("deploy", "me/race", "--trust-remote-code", *converted).code == 0
    assert set(hub.repos["me/race-target"]["files"]) == {
        *("README.md", "LICENSE", "config.json", "tokenizer_config.json", "openvino_model.xml", "own.tiktoken"),
        *("generation_config.json", "configuration.py", "tokenization.py", "pieces.py"),
    }
    assert b"DRAFTRACE_TRUST_REMOTE_CODE" in hub.repos["me/race"]["files"]["app.py"]


def test_models_published_later_for_a_private_space_are_private(hub, converted):
    assert draftrace("deploy", "me/race", "--private").code == 0
    result = draftrace("deploy", "me/race", *converted)
    assert (result.code, privacy(hub)) == (0, [True] * 3) and "stays private" in result.err


@pytest.mark.parametrize("made_private_by", ["the flag", "the Hub's settings"])
def test_published_models_turn_private_with_their_space(hub, converted, made_private_by):
    assert (draftrace("deploy", "me/race", "--public-models", *converted).code, privacy(hub)) == (0, [False] * 3)
    hub.repos["me/race"]["private"] = made_private_by != "the flag"
    result = draftrace("deploy", "me/race", *["--private"] * (made_private_by == "the flag"))
    assert (result.code, privacy(hub)) == (0, [True] * 3)


@pytest.mark.parametrize("kind", ["private", "gated", "local", "missing"])
def test_the_conversion_of_a_model_that_is_not_public_is_private(hub, converted, tmp_path, kind):
    hub.add("me/model", **{kind: True})
    target = {"local": converted[-1], "missing": "me/other"}.get(kind, "me/model")
    flags = ["--publish-models", "--target", target, "--draft", PRESETS["quick"].draft]
    for more in (["--dry-run", tmp_path / "space"], []):
        result = draftrace("deploy", "me/race", *flags, *more)
        public = result.err.partition("PUBLIC:")[2].splitlines()
        assert [line for line in public if line.startswith("  - The converted") and "race-target" in line] == []
        assert "me/race-target, which will be private" in result.err
    assert privacy(hub) == [False, True, False] and "HF_TOKEN" in result.err
    assert "HF_TOKEN" not in hub.repos["me/race"]["secrets"]


def test_a_public_repository_turns_private_before_a_private_model_goes_into_it(hub, converted, monkeypatch):
    assert draftrace("deploy", "me/race", "--publish-models").code == 0 and privacy(hub) == [False] * 3
    commits, commit = [], hub.post_commit
    monkeypatch.setattr(hub, "post_commit", lambda *given: commits.append(given[1]["private"]) or commit(*given))
    assert draftrace("deploy", "me/race", *converted).code == 0 and commits == [True, True, False]


def test_passwords_become_secrets_and_are_in_no_file_variable_or_output(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTRACE_AUTH", "ana:hunter2")
    dry = draftrace("deploy", "me/race", "--dry-run", tmp_path)
    result = draftrace("deploy", "me/race", "--presenter-secret", "mine")
    space = hub.repos["me/race"]
    assert space["secrets"] == {"DRAFTRACE_AUTH": "ana:hunter2", "DRAFTRACE_PRESENTER_SECRET": "mine"}
    assert "hunter2" not in repr([space["files"], space["variables"], result, dry])
    assert "has no login" in draftrace("deploy", "me/tour", "--static").err
    assert "USER:PASSWORD" in draftrace("deploy", "me/race", "--auth", "ana").err


def test_a_password_that_was_set_as_a_variable_is_moved_to_the_secrets(hub):
    draftrace("deploy", "me/race")
    space = hub.repos["me/race"]
    space["variables"] |= {"DRAFTRACE_AUTH": "ana:old", "DRAFTRACE_TOP_P": "0.9"}
    assert "DRAFTRACE_AUTH was a public variable" in draftrace("deploy", "me/race").err
    assert (space["variables"], space["secrets"]["DRAFTRACE_AUTH"]) == ({"DRAFTRACE_TOP_P": "0.9"}, "ana:old")


def test_a_strangers_repository_stops_the_deployment_before_anything_is_made(hub, converted):
    hub.add("me/race-draft")
    assert "--force" in draftrace("deploy", "me/race", *converted).err and "me/race" not in hub.repos
    assert draftrace("deploy", "me/race", "--private").code == 0 and not hub.repos["me/race-draft"]["private"]


def test_what_becomes_public_is_listed_before_anything_is_uploaded(hub, converted, tmp_path):
    (tmp_path / "mine.txt").write_text("First\nOur plans for May")
    flags = ["--examples", tmp_path / "mine.txt", "--title", "Our booth", "--public-models", *converted]
    hub.refusal = 403
    for more in ([], ["--dry-run", tmp_path / "space"]):
        listed = draftrace("deploy", "me/race", *flags, *more).err.partition("PUBLIC:")[2]
        assert all(each in listed for each in ("Our plans for May", "Our booth", "me/race-target", "me/race-draft"))
    assert "me/race" not in hub.repos
    (tmp_path / "race").write_text(made_up_record(prompt="My own prompt").to_json())
    assert "My own prompt" in draftrace("deploy", "me/race", "--static", tmp_path / "race").err.partition("PUBLIC:")[2]


def test_a_lane_that_needs_the_original_model_is_refused_with_published_ones(hub, converted):
    assert "The lane fp16" in draftrace("deploy", "me/race", "--baseline", "fp16", *converted).err


@pytest.mark.slow
def test_the_wheel_serves_the_full_page_from_any_folder(hub, tmp_path, tiny, tiny_pair):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *source.glob("dist/*.whl")], check=True, capture_output=True)
    for package in ("core", "demo"):
        assert len(list((site / package).rglob("*.py"))) == len(list((ROOT / package).rglob("*.py")))
    env, command = {"PYTHONPATH": str(site), "HF_ENDPOINT": hub.url}, [site / "bin" / "draftrace"]
    (site / "demo/static/css/page.css").open("a").write("/* from the wheel */")
    with (
        program("--target", tiny["target"], command=command, cwd=tmp_path, env=env) as (_, url),
        closing(Visitor(url)) as visitor,
    ):
        assert "from the wheel" in visitor.get("/").text
        assert "A recording" in next(visitor.follow(visitor.press("dr-sample")["value"]["job"]))["recording"]
        assert visitor.race(max_new_tokens=3)["verdict"]["identical"]
    subprocess.run(
        [*command, "deploy", "me/race", "--dry-run", "space"], cwd=tmp_path, env=os.environ | env, check=True
    )
    assert "openvino==" in (tmp_path / "space/requirements.txt").read_text()
    shipped, kept = ({file.name for file in (root / "assets").rglob("*")} for root in (tmp_path / "space", ROOT))
    assert {Path(name).suffix for name in kept - shipped} <= {".gif", ".png"}
