"""Settings as the command line spells them, and the command that repeats a measurement."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from core.bench.conditions import Flags
from core.decoding.settings import escape_stop
from core.errors import Setting, worded

NEGATED = {"check_memory": "--no-memory-check", "exact": "--no-exact"}  # on by default, so their flags turn them off
MODELS = ("target", "draft", "drafts")
PRIVATE = {"system": "the system message", "prediction": "the prediction", "schema": "the path of the schema"}


def as_flag(setting: Setting) -> str:
    """`top_p` is --top-p, and with a value --top-p 0.9. A switch shows no value."""
    flag = NEGATED.get(setting.name, "--" + setting.name.replace("_", "-"))
    if setting.value is None or isinstance(setting.value, bool):
        return flag
    return f"{flag} {shlex.quote(str(setting.value))}"


def as_variable(name: str) -> str:
    return "DRAFTRACE_" + as_flag(Setting(name))[2:].upper().replace("-", "_")


class ShellCommand(NamedTuple):
    parts: list[str]  # for a POSIX shell: the command, and each flag with its value
    variables: dict[str, str]  # what was left out of it, in words. The shell refuses to run it until they are set.


def repeat(words: list[str], flags: Flags, quote: bool = False) -> ShellCommand:
    """No path outside the working folder is told, nor a system message or a prediction unless `quote` allows it."""
    program = ["python", "app.py"] if Path(sys.argv[0]).name == "app.py" else ["draftrace"]
    parts, variables = [" ".join([*program, *words])], dict[str, str]()

    def left_out(name: str, meaning: str) -> str:
        variable = name.upper() if name.upper() not in variables else f"{name.upper()}_{len(variables) + 1}"
        variables[variable] = meaning
        return f'"${{{variable}:?}}"'

    def written(name: str, value: object) -> str:
        if name == "schema" or (name in PRIVATE and not quote):
            return left_out(name, PRIVATE[name])
        if path := _path(name, value):
            nearby = _in_working_folder(path)
            return shlex.quote(nearby) if nearby else left_out(name, f"the path of {path.name}")
        return shlex.quote(escape_stop(str(value)) if name == "stop" else str(value))

    for name, given in flags.items():
        flag = as_flag(Setting(name))
        parts += [flag if isinstance(value, bool) else f"{flag} {written(name, value)}" for value in _each(given)]
    return ShellCommand(parts, variables)


def without_paths(text: str, flags: Flags) -> str:
    """A model's folder is called as the command calls it, or by its name alone. The home folder is ~."""
    text = worded(text, as_flag)
    models = [(name, each) for name in MODELS for each in _each(flags.get(name))]
    for name, typed in sorted(models, key=lambda model: -len(model[1])):
        if (path := _path(name, typed)) and typed != path.name and Path(typed).name:
            text = text.replace(typed, _in_working_folder(path) or path.name)
    home = Path.home()
    return re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w-])", "~", text) if home.name else text


def _each(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else () if given is None else (given,)


def _path(flag: str, value: object) -> Path | None:
    """None for a Hub id, and for any other value that is no file or folder."""
    typed = os.path.expanduser(str(value))  # noqa: PTH111  (these two never raise)
    is_folder = flag in MODELS and (os.path.isdir(typed) or Path(typed).is_absolute())  # noqa: PTH112
    return Path(os.path.realpath(typed)) if is_folder or isinstance(value, Path) else None


def _in_working_folder(path: Path) -> str | None:
    here, home = Path.cwd().resolve(), Path.home().resolve()
    # From above the home folder, a relative path would still name it.
    return f"./{path.relative_to(here).as_posix()}" if path.is_relative_to(here) and here not in home.parents else None
