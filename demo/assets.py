"""The files in `assets/`, which a wheel carries inside this package."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path

PACKAGE = Path(__file__).parent
ASSETS = PACKAGE / "static" if (PACKAGE / "static").is_dir() else PACKAGE.parent / "assets"
IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+?)";\n', re.MULTILINE)


def read(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def style(page: str) -> str:
    """The player's style sheets, and then those of the page around it."""
    return "\n".join(read(f"css/{name}") for name in ("player.css", "timeline.css", "tree.css", "tour.css", page))


@cache
def script(entry: str) -> str:
    """A JavaScript module and all that it imports as one plain script, which also runs from a file."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = read(f"js/{name}")
        for imported in IMPORT.findall(source):
            if imported not in sources:
                add(imported)
        sources[name] = re.sub(r"^export ", "", IMPORT.sub("", source), flags=re.MULTILINE)

    add(entry)
    return '(() => {\n"use strict";\n' + "\n".join(sources.values()) + "})();"


def plotly_script() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
