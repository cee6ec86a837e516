import json

import pytest

from core import Settings, UserError, load_pair, race
from core.distill import run, student, teacher
from core.models.spec import PairSpec
from core.progress import silent
from core.prompts import Prompt

PROMPTS = [Prompt(f"Question {number}") for number in range(12)]


class InterruptionError(Exception):
    pass


def distill(tiny, out, prompts=PROMPTS, layers=1, report=silent):
    return run.distill(PairSpec(**tiny), prompts, out, 30, layers, Settings(max_new_tokens=24), report)


def test_agreement_rises_and_an_interrupted_run_resumes(tiny, tiny_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "MAX_SAMPLES", 3)
    monkeypatch.setattr(student, "LEARNING_RATE", 5e-3)  # a random draft has everything to learn
    monkeypatch.setattr(student, "CHECKPOINT_SECONDS", 0)
    said = []

    def stopping_at(words):
        def report(progress):
            said.append(progress.message)
            if words in progress.message:
                raise InterruptionError

        said.clear()
        return report

    with pytest.raises(InterruptionError):
        distill(tiny, tmp_path, report=stopping_at(": 5 answers"))
    with pytest.raises(InterruptionError):
        distill(tiny, tmp_path, report=stopping_at("30 answers seen"))
    assert next(message for message in said if "answering" in message).endswith(": 5 answers")
    with pytest.raises(UserError, match="other layers"):
        distill(tiny, tmp_path, layers=2)
    result = distill(tiny, tmp_path, report=stopping_at("never"))
    assert said[0].startswith("Training: 33 answers seen")

    assert result.after.agreement > result.before.agreement + 0.2
    assert (result.held_out, result.identical) == (2, True)
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == 1
    assert "30 answers (720 tokens) to 10 prompts" in (tmp_path / "README.md").read_text("utf-8")
    taught = load_pair(target=tiny["target"], draft=str(tmp_path))
    old, new = (race(pair, "Question 99", k=2, drafter="model", max_new_tokens=24) for pair in (tiny_pair, taught))
    assert new.identical and new.speculative.accepted > old.speculative.accepted


def test_a_folder_that_is_not_its_own_is_left_alone(tiny, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(UserError, match="didn't write"):
        distill(tiny, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompts": PROMPTS[:3] * 9}, "at least 10 .* there are 3"), ({"layers": 3}, "from 1 to 2")],
)
def test_bad_input_writes_nothing(tiny, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        distill(tiny, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_draft_that_is_no_better_is_called_so():
    assert "no better" in run.conclude(run.Standing(0.8, 3, 1.5), run.Standing(0.79, 3, 1.49))
    assert "+3.0 points, decode speed +10%" in run.conclude(run.Standing(0.8, 3, 1.5), run.Standing(0.83, 3, 1.65))
