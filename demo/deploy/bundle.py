"""The files of a Space. Only what is listed here is ever uploaded.

Each writer returns what the files tell of their owner, in a line each, to be read before the upload.
"""

import json
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import core
from core import Record, Settings, UserError
from core.bench.conditions import changed_settings
from core.models.spec import PairSpec
from core.prompts import NO_GROUP, Prompt
from core.racing.contenders import BASELINE, CHALLENGER
from demo.assets import ASSETS, PACKAGE
from demo.flags import as_variable
from demo.view.standalone import export_html, tour_html

TAG = "draftrace"  # in a repository's card, it marks the repository as ours to update
PYTHON_VERSION = "3.11"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
EXAMPLES_FILE = "assets/own-examples.jsonl"
ASSET_SUFFIXES = (".css", ".html", ".js", ".json", ".jsonl", ".svg")
SHOWN_CHARACTERS = 100
LAUNCHER = '''"""Draftrace on a Space. The Space's variables override these defaults. Give passwords as its secrets."""

import os

from demo.cli.main import main

DEFAULTS = {defaults}

if __name__ == "__main__":
    for name, value in DEFAULTS.items():
        if "DRAFTRACE_PAIR" not in os.environ or name not in ("DRAFTRACE_TARGET", "DRAFTRACE_DRAFT"):
            os.environ.setdefault(name, value)
    main()
'''


class Page(NamedTuple):
    """What the operator has made their own. Each field is a serving flag, with that flag's default."""

    title: str | None = None
    examples: list[Prompt] | None = None
    loop: bool = False
    baseline: str = BASELINE
    challenger: str = CHALLENGER


def model_repositories(space: str) -> tuple[str, str]:
    return f"{space}-target", f"{space}-draft"


def write_app(folder: Path, spec: PairSpec, page: Page, preloads: list[str]) -> list[str]:
    _start(folder)
    for name, source in {"core": Path(core.__file__).parent, "demo": PACKAGE, "assets": ASSETS}.items():
        suffixes = ASSET_SUFFIXES if name == "assets" else (".py",)
        for file in (file for file in source.rglob("*") if file.suffix in suffixes):
            copy = folder / name / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    if page.examples:
        (folder / EXAMPLES_FILE).write_text("".join(map(_json_line, page.examples)), encoding="utf-8")
    settings = variables(spec, page)
    defaults = json.dumps(settings, indent=4, ensure_ascii=False)
    (folder / "app.py").write_text(LAUNCHER.format(defaults=defaults), encoding="utf-8")
    pins = [f"{pin}+cpu" if pin.startswith("torch==") else pin for pin in requirements()]
    (folder / "requirements.txt").write_text("\n".join([f"--extra-index-url {CPU_TORCH_INDEX}", *pins, ""]), "utf-8")
    gradio = next(pin for pin in pins if pin.startswith("gradio==")).removeprefix("gradio==")
    front = {"sdk": "gradio", "sdk_version": gradio, "python_version": PYTHON_VERSION, "app_file": "app.py"}
    _write_card(folder, page.title, front | ({"preload_from_hub": preloads} if preloads else {}))
    contents = ["Draftrace's code and assets", f"Its settings: {', '.join(map('='.join, settings.items()))}"]
    for number, example in enumerate(page.examples or [], 1):
        turns = " / ".join(map(_short, [*(turn.content for turn in example.messages), *example.follow_ups]))
        turns += f", with its prediction: {_short(example.prediction)}" if example.prediction else ""
        turns += ", with its schema" * ("response_format" in example.request)
        contents.append(f"Your example {number}, whole: {turns}")
    return contents


def write_static(folder: Path, title: str | None, races: list[Record]) -> list[str]:
    _start(folder)
    (folder / "index.html").write_text(export_html(races, title) if races else tour_html(title), encoding="utf-8")
    _write_card(folder, title, {"sdk": "static", "app_file": "index.html"})
    about = "whole, with its answers, settings, models' names and machine"
    contents = [f"Your race {number}, {about}: {_short(race.prompt)}" for number, race in enumerate(races, 1)]
    return [f"The title: {title or 'Draftrace'}", *(contents or ["Draftrace's recorded tour"])]


def requirements() -> list[str]:
    file = PACKAGE.parent / "requirements.txt"
    in_checkout = ASSETS.parent == PACKAGE.parent
    lines = file.read_text(encoding="utf-8").splitlines() if in_checkout else metadata.requires("draftrace") or []
    pins = [re.sub(r"\s*#.*|\+cpu", "", line) for line in lines if "extra ==" not in line]
    return [pin for pin in pins if pin and not pin.startswith("-")]


def _json_line(example: Prompt) -> str:
    """Only what was read of the operator's file is published, and not its other columns."""
    fields: dict[str, Any] = {} if example.group == NO_GROUP else {"group": example.group}
    messages = [message.model_dump() for message in example.messages]
    if example.follow_ups:  # which a list of messages has no place for
        fields |= {"history": messages[:-1], "turns": [example.text, *example.follow_ups]}
    else:
        fields["messages"] = messages
    optional = {"prediction": example.prediction, "response_format": example.request.get("response_format")}
    return json.dumps(fields | {name: value for name, value in optional.items() if value}) + "\n"


def variables(spec: PairSpec, page: Page) -> dict[str, str]:
    """The flags that differ from their defaults, as the variables that set them."""
    given = page._asdict() | {"examples": EXAMPLES_FILE if page.examples else None}
    values = changed_settings(spec, Settings()) | {k: v for k, v in given.items() if v != Page._field_defaults[k]}
    return {as_variable(name): str(isinstance(value, bool) or value) for name, value in values.items()}


def _start(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't make the folder {folder}: {error.strerror}. Choose another.") from None
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Give --dry-run a new folder.")


def _write_card(folder: Path, title: str | None, front: dict[str, Any]) -> None:
    shared = {"title": title or "Draftrace", "emoji": "🏁", "license": "apache-2.0", "tags": [TAG]}
    header = yaml.safe_dump(shared | front, allow_unicode=True, sort_keys=False)
    body = "Plain against speculative decoding, side by side. Made by `draftrace deploy`, which overwrites these files."
    (folder / "README.md").write_text(f"---\n{header}---\n\n{body}\n", encoding="utf-8")


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN_CHARACTERS else f"{line[:SHOWN_CHARACTERS]}…"
