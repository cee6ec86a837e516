"""Taking up a state of format 1, which kept prompts and work in the output folder."""

import shutil

from core.distill.workspace import FORMAT, Workspace
from core.prompts import Prompt

EPOCHS, TRAINED_BY = 8, 0.9  # where its training ended, whichever came first


def upgrade(workspace: Workspace, prompts: list[Prompt], budget: float) -> None:
    state, old_work = workspace.state, workspace.own / "work"
    if state["format"] == 1:
        if "held" in state:
            # The first release kept only a conversation's last turn.
            places = {repr(prompt.text): place for place, prompt in enumerate(prompts)}
            places |= {repr(stored(prompt)): place for place, prompt in enumerate(prompts)}
            state["held"] = [places[repr(each)] for each in state["held"]]
        if "before" in state:
            state.setdefault("chosen_on", 0)  # the first release chose by the held-out prompts
        if "saved" in state:
            # It didn't keep the minutes given. The time that it took tells them, unless the epochs ran out first.
            ran_out_of_time = state["seen"] < EPOCHS * state["answers"]
            state["budget"] = state["minutes"] * 60 / TRAINED_BY if ran_out_of_time else budget
            state["budget"] *= state["seen"] > 0  # without training, none of them count
            state["last_seen"] = state["seen"]
            state["learned"] = state["seen"] > 0 and state["after"] != state["before"]
        else:
            workspace.new_work()
            if old_work.is_dir():
                shutil.copytree(old_work, workspace.work, dirs_exist_ok=True)
            workspace.forget("trained_on", "answers", "tokens", "seen")  # now added up when a draft is saved
        workspace.note(format=FORMAT, start=0.0)
    shutil.rmtree(old_work, ignore_errors=True)


def stored(prompt: Prompt) -> str | list[dict[str, str]]:
    return prompt.text if len(prompt.messages) == 1 else [message.model_dump() for message in prompt.messages]
