"""Settings as the command line spells them."""

import shlex

from core.errors import Setting

NEGATED = {"check_memory": "--no-memory-check", "exact": "--no-exact"}  # on by default, so their flags turn them off


def as_flag(setting: Setting) -> str:
    """`top_p` is --top-p, and with a value --top-p 0.9. A switch shows no value."""
    flag = NEGATED.get(setting.name, "--" + setting.name.replace("_", "-"))
    if setting.value is None or isinstance(setting.value, bool):
        return flag
    return f"{flag} {shlex.quote(str(setting.value))}"
