import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from core import Settings, UserError, load_pair, race
from core.bench.study import Study
from core.conversation import Message
from core.distill import result as results
from core.distill import run, student, teacher
from core.distill.workspace import Workspace
from core.models.spec import PairSpec
from core.progress import silent
from core.prompts import Prompt
from core.racing.noise import Gain
from tests.toy import TOKENIZER, decode, wordy_pair

RULE = Message(role="system", content="Secret rule")
PROMPTS = [Prompt(f"Secret {number}") for number in range(12)]
PROMPTS[::2] = [replace(prompt, messages=(RULE, *prompt.messages)) for prompt in PROMPTS[::2]]
SETTINGS = Settings(max_new_tokens=8, system="Secret order")
# The states that the last release wrote for these prompts and settings, when stopped at each stage.
FORMAT_1 = json.loads((Path(__file__).parent / "distill-format-1.json").read_bytes())


class InterruptionError(Exception):
    pass


class Listener(list):
    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def __call__(self, progress):
        self.append(progress.message)
        if self.stop_at and self.stop_at in progress.message:
            raise InterruptionError

    def first(self, words):
        return next((message for message in self if words in message), "")


@pytest.fixture(autouse=True)
def quick_learner(monkeypatch):
    monkeypatch.setattr(teacher, "MAX_SAMPLES", 3)
    monkeypatch.setattr(student, "LEARNING_RATE", 5e-3)  # a random draft has everything to learn
    monkeypatch.setattr(student, "CHECKPOINT_SECONDS", 0)


@pytest.fixture
def out(tiny, tmp_path, monkeypatch):
    """A toy target answers, and toys race, so nothing is converted."""
    shutil.copytree(tiny["draft"], tmp_path / "draft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(run, "load_spec", lambda *_, **__: wordy_pair())
    monkeypatch.setattr(student, "MAX_EPOCHS", 1)
    return tmp_path / "out"


def distill(out, prompts=PROMPTS, layers=1, report=silent, minutes=30, models=("target", "draft"), settings=SETTINGS):
    return run.distill(PairSpec(*models, threads=1), prompts, out, minutes, layers, settings, report)


def interrupt(out, words, **options):
    with pytest.raises(InterruptionError):
        distill(out, report=(said := Listener(words)), **options)
    return said


def work_of(out):
    (work,) = out.parent.glob("cache/distill/*/*")
    return work


def answer_files(out):
    """With their times, which tell whether one was made again."""
    return {(file.name, file.stat().st_mtime_ns) for file in work_of(out).glob("*.npz")}


def card(out):
    return " ".join((out / "README.md").read_text("utf-8").split())


def assert_tells_no_prompt(out):
    files = [file for file in out.rglob("*") if file.is_file()]
    assert {file.name for file in files if file.parent != out} <= {"state.json", "lock"}
    assert not [file for file in files if b"Secret" in file.read_bytes() or file.suffix == ".npz"]


@pytest.mark.slow
def test_a_distilled_draft_agrees_more_and_has_more_guesses_kept(tiny, tiny_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "CHECKPOINT_SECONDS", 90)
    monkeypatch.setattr(student, "MAX_EPOCHS", 5)
    models = tiny["target"], tiny["draft"]
    result = distill(tmp_path, models=models, settings=Settings(max_new_tokens=24))
    assert result.after.agreement > result.before.agreement + 0.2
    assert (result.held_out, result.identical) == (2, True)
    assert "24 answers (576 tokens) to 8 prompts" in card(tmp_path)
    taught = load_pair(target=tiny["target"], draft=str(tmp_path), threads=1)
    old, new = (race(pair, "Secret 99", k=2, drafter="model", max_new_tokens=24) for pair in (tiny_pair, taught))
    assert new.identical and new.speculative.accepted > old.speculative.accepted


def test_an_interrupted_run_resumes_and_its_folder_never_tells_a_prompt(out, monkeypatch):
    judged, agreement = [], student.Student.agreement

    def watched(self, samples):
        judged.append({bytes(sample.prompt.tolist()) for sample in samples})
        return agreement(self, samples)

    monkeypatch.setattr(student.Student, "agreement", watched)
    interrupt(out, ": 5 answers")
    kept = answer_files(out)
    interrupt(out, "12 answers seen")
    assert len(kept) >= 5 and kept <= answer_files(out)
    assert_tells_no_prompt(out)
    with pytest.raises(UserError, match="other layers"):
        distill(out, layers=2)
    with pytest.raises(UserError, match="other --system"):
        distill(out, settings=SETTINGS.but(system="Another"))
    result = distill(out, report=(said := Listener()))
    assert said[0].startswith("Training: 15 answers seen")

    before, *choices, after = judged
    assert before == after and len(choices) > 2 and all(len(each) == 2 and not each & after for each in choices)
    assert "flatters" not in result.conclusion
    assert json.loads((out / "config.json").read_text())["num_hidden_layers"] == 1
    assert_tells_no_prompt(out)
    assert not list(out.parent.glob("cache/distill/*"))


def test_a_run_whose_work_is_gone_says_so_and_answers_again(out):
    interrupt(out, "6 answers seen")
    shutil.rmtree(out.parent / "cache")
    said = interrupt(out, "answers seen")
    assert "starts again" in said[0] and said[-1].startswith("Training: 3 answers seen")


def test_more_minutes_train_a_finished_draft_on_and_the_same_minutes_do_not(out, monkeypatch):
    monkeypatch.setattr(student, "MAX_EPOCHS", 2)
    first, weights = distill(out), (out / "model.safetensors").read_bytes()
    assert "It learned" in card(out) and "24 answers (192 tokens) to 8 prompts" in card(out)
    again = distill(out, report=(said := Listener()))
    assert not said.first("Training") and "give minutes above 30." in again.conclusion

    interrupt(out, "6 answers seen", minutes=60)
    assert (out / "model.safetensors").read_bytes() == weights
    assert_tells_no_prompt(out)
    rising = itertools.count(1)  # so that a trained checkpoint is chosen, whatever the random draft made of it
    monkeypatch.setattr(student.Student, "agreement", lambda *_: next(rising))
    assert distill(out, minutes=60).before.agreement == first.before.agreement
    assert (out / "model.safetensors").read_bytes() != weights
    assert "48 answers (384 tokens) to 8 prompts" in card(out) and "96 times" in card(out)


def test_a_run_that_trained_on_nothing_says_so(out):
    assert "time ran out before training" in distill(out, minutes=1e-6).conclusion
    assert "weights unchanged" in card(out) and "learned" not in card(out)
    distill(out, report=(said := Listener()))
    assert said.first("24 answers seen")


def test_a_run_that_kept_the_untrained_checkpoint_says_so(out, monkeypatch):
    monkeypatch.setattr(student, "LEARNING_RATE", 0)
    assert "untrained one, which was kept" in distill(out).conclusion
    assert "weights unchanged" in card(out) and "learned" not in card(out)


def as_format_1(out, state):
    if "saved" not in state:
        shutil.move(work_of(out), out / ".distill/work")
    (out / ".distill/state.json").write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("stage", "stopped_at", "goes_on_with"),
    [("answering", ": 5 answers", "answering"), ("training", "6 answers seen", "Training: 9 answers seen")],
)
def test_a_run_of_format_1_resumes(out, stage, stopped_at, goes_on_with):
    interrupt(out, stopped_at)
    held = json.loads((out / ".distill/state.json").read_bytes())["held"]
    kept = answer_files(out)
    as_format_1(out, FORMAT_1[stage])
    if stage == "answering":
        interrupt(out, ": 5 answers")
        assert kept <= answer_files(out)
    result = distill(out, report=(said := Listener()))
    assert goes_on_with in said[0] and "flatters" not in result.conclusion
    assert json.loads((out / ".distill/state.json").read_bytes())["held"] == held == [1, 9]
    assert_tells_no_prompt(out)


def test_a_finished_run_of_format_1_opens_loses_its_prompts_and_trains_on(out):
    distill(out)
    as_format_1(out, FORMAT_1["finished"])
    result = distill(out, report=(said := Listener()))
    assert (result.before.agreement, result.after.agreement, said.first("Training")) == (0, 0.0625, "")
    assert "24 answers (192 tokens) to 8 prompts" in card(out)
    assert_tells_no_prompt(out)
    assert interrupt(out, "answers seen", minutes=31).first("answering")


def test_a_training_that_the_first_release_began_resumes_and_is_owned_up_to(out):
    interrupt(out, "6 answers seen")
    state = {name: value for name, value in FORMAT_1["training"].items() if name != "chosen_on"}
    state["recipe"] = {name: state["recipe"][name] for name in ("prompts", "models", "layers", "settings")}
    as_format_1(out, state | {"before": 0.01, "held": ["Secret 1", "Secret 2"]})
    result = distill(out, report=(said := Listener()))
    assert said[0].startswith("Training: 9 answers seen") and result.before.agreement == 0.01
    assert "chose checkpoints on the held-out prompts" in result.conclusion


@pytest.mark.parametrize(("state", "message"), [('{"format": 3}', "A newer Draftrace"), ('{"form', "is damaged")])
def test_a_state_that_cannot_be_read_is_named(out, state, message):
    (out / ".distill").mkdir(parents=True)
    (out / ".distill/state.json").write_text(state)
    with pytest.raises(UserError, match=message):
        distill(out)


def test_the_teacher_answers_every_turn_after_its_own_earlier_answers(out):
    opening = (Message(role="system", content="S"), Message(role="user", content="A"))
    talk = Prompt("A", line=7, messages=opening, follow_ups=("B", "x" * 5000, "never"))
    parts, workspace = {"held": [Prompt("H")], "train": [Prompt("C"), talk]}, Workspace(out, {})
    workspace.new_work()
    workspace.note(start=0)
    settings = Settings(max_new_tokens=4, system="Given")
    study = Study(wordy_pair(), [talk], settings)
    teacher.answer_prompts(study, parts, 1, workspace, 60)
    workspace.close()
    choice, learned = teacher.load_samples(workspace, "train").values()
    assert [bytes(sample.prompt.tolist()) for sample in choice] == [b"Given\n\nC"]
    greedy = bytes(decode(wordy_pair(), [*b"S\n\nA"], max_new_tokens=4)[0].output_ids)
    prompts = sorted(bytes(sample.prompt.tolist()) for sample in learned)
    assert prompts == [b"S\n\nA"] * 3 + [b"S\n\nA\n\n" + greedy + b"\n\nB"] * 3
    assert "rest of the conversation on line 7" in study.notes[-1]


def test_a_draft_with_another_tokenizer_is_refused_and_another_can_take_its_place(out, monkeypatch):
    monkeypatch.setattr(run, "load_spec", lambda *_: replace(wordy_pair(), draft_tokenizer=TOKENIZER))
    with pytest.raises(UserError, match="another tokenizer"):
        distill(out)
    assert not (out / ".distill/state.json").exists()


def test_a_folder_that_is_not_its_own_is_left_alone(out):
    out.mkdir()
    (out / "thesis.txt").write_text("years of work")
    with pytest.raises(UserError, match="didn't write"):
        distill(out)
    assert [file.name for file in out.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompts": PROMPTS[:3] * 9}, "at least 10 .* there are 3"), ({"layers": 3}, "from 1 to 2")],
)
def test_bad_input_writes_nothing(out, options, message):
    with pytest.raises(UserError, match=message):
        distill(out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("agreement", "gain", "words"),
    [
        (0.83, Gain(1.1, 1.05, 1.15), "is better on the held-out prompts: agreement +3.0 points, speed +10%"),
        (0.83, Gain(1.1, 0.98, 1.2), "its speed is within noise"),
        (0.83, Gain(1.02, 1.02, 1.02), "is no better"),
        (0.79, Gain(1.1, 1.05, 1.15), "guesses no better"),
        (0.79, Gain(0.99, 0.9, 1.1), "is no better"),
    ],
)
def test_a_draft_is_better_only_if_it_agrees_more_and_is_faster_beyond_noise(agreement, gain, words):
    assert words in results.conclude(
        results.DraftFigures(0.8, 3, 1.5), results.DraftFigures(agreement, 3, 1.5 * gain.ratio), gain
    )
