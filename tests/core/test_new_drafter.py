"""A drafter is added just as docs/architecture.md says: one file, and one line in the table."""

import json
import re
import shutil
import subprocess
import sys

from tests.serving import ROOT

PROGRAM = """
import json, typer
from core import Record
from core import race
from demo.cli.commands import app
from demo.view.events import replay_events
from tests.toy import ToyModel, reciting, toy_pair

pair = toy_pair(ToyModel(reciting(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", 1)), None)
records = [Record.from_json(race(pair, "x", **settings).to_json()) for settings in ({"drafter": "next"}, {}, {"k": 4})]
flag = next(flag for flag in typer.main.get_command(app).commands["race"].params if flag.name == "drafter")
passes = [record.speculative.target_passes for record in records if record.identical]
print(json.dumps([passes, records[0].format, flag.help, json.dumps(replay_events(records[0]))]))
"""


def test_the_documented_drafter_races_with_no_other_edit(tmp_path):
    for name in ("core", "demo", "assets", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    section = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Adding a drafter")[1]
    source, table = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    (tmp_path / "core/drafters/next_id.py").write_text(source, "utf-8")
    file = tmp_path / "core/drafters/__init__.py"
    imported, line = table.splitlines()[0], next(line for line in table.splitlines() if line == "    NextId,")
    edited = file.read_text("utf-8").replace("\nDRAFTERS", f"{imported}\nDRAFTERS").replace("\n]", f"\n{line}\n]")
    file.write_text(edited, "utf-8")

    passes, version, help_text, events = json.loads(
        subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path)
    )
    assert len(passes) == 3 and max(passes) < 12
    assert version == 2 and "next" in help_text and "is simply the next token in the vocabulary" in events
