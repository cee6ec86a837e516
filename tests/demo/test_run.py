"""The `run` command, on a toy pair."""

import json
import signal
import subprocess
import sys

import pytest

from core import generate
from demo.cli import run, terminal
from tests.cli import draftrace
from tests.serving import ROOT, wait_until
from tests.toy import assert_no_block_is_held, wordy_pair


@pytest.fixture(autouse=True)
def loaded(monkeypatch, tmp_path):
    """The spec and the pair of each load."""
    loads = []
    monkeypatch.setattr(terminal, "load_spec", lambda spec, _: loads.append((spec, wordy_pair())) or loads[-1][1])
    monkeypatch.chdir(tmp_path)
    return loads


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def answer(out, rows, *flags, name="in.jsonl"):
    (out.parent / name).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    return draftrace("run", "--prompts", name, "--out", out, "--max-new-tokens", 6, *flags)


def lines(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def alone(prompt, **settings):
    return generate(wordy_pair(), prompt, **{"max_new_tokens": 6, "seed": 0} | settings).text


def numbered(count):
    return [{"id": f"r{number}", "prompt": f"Prompt {number}"} for number in range(count)]


def test_a_prompt_gets_its_answer_alone_on_the_fused_pass(loaded):
    result = draftrace("run", "-", "--max-new-tokens", 6, stdin=b"Why?\n")
    assert (result.code, result.out) == (0, alone("Why?") + "\n") and "Raise --max-new-tokens" in result.err
    draftrace("run", "Why?", "--kernels", "standard")
    assert [spec.kernels for spec, _ in loaded] == ["fused", "standard"]


def test_rows_keep_their_ids_and_settings_and_share_passes(out, loaded):
    chat = {"messages": [{"role": "user", "content": "One"}], "max_tokens": 3, "temperature": 1, "seed": 5}
    rows = [
        {"custom_id": "a", "id": "unused", "url": "/v1/chat/completions", "body": chat},
        {"id": 0, "prompt": "Two"},
        {"prompt": "Three", "max_new_tokens": 9},
        {"custom_id": "b", "params": {"messages": chat["messages"], "max_tokens": 2}},
        {"request": {"contents": [{"parts": [{"text": "Five"}]}], "generationConfig": {"maxOutputTokens": 4}}},
    ]
    assert answer(out, rows).code == 0
    assert [(line["id"], line["text"]) for line in lines(out)] == [
        ("a", alone("One", max_new_tokens=3, temperature=1, seed=5)),
        (0, alone("Two")),
        (3, alone("Three", max_new_tokens=9)),
        ("b", alone("One", max_new_tokens=2)),
        (5, alone("Five", max_new_tokens=4)),
    ]
    assert (lines(out)[0]["finish_reason"], lines(out)[0]["usage"]["completion_tokens"]) == ("length", 3)
    answer(out.with_name("long.jsonl"), numbered(8), "--max-new-tokens", 200)
    assert max(map(len, loaded[-1][1].target.passes)) > 1


def test_a_tables_cells_are_read_as_settings_and_a_gap_leaves_the_flag(out):
    answer(out, "id;prompt;max_tokens;stop\n007;One;2.0;\n008;Two;;123\n", name="in.csv")
    assert [(line["id"], line["text"]) for line in lines(out)] == [
        ("007", alone("One", max_new_tokens=2)),
        ("008", alone("Two")),
    ]


def test_a_decimal_comma_is_read_and_a_mark_between_thousands_is_refused(out):
    answer(out, "prompt;max_tokens;temperature\nOne;4;1,5\nTwo;1.000;0\n", name="in.csv")
    read, refused = lines(out)
    assert read["text"] == alone("One", max_new_tokens=4, temperature=1.5) and "digits alone" in refused["error"]


def test_a_rows_schema_keeps_its_spelling_and_goes_before_the_flags(out):
    def only(value):
        return {"type": "object", "properties": {"First-Name": {"const": value}}, "required": ["First-Name"]} | {
            "additionalProperties": False
        }

    (out.parent / "schema.json").write_text(json.dumps(only("flag")), "utf-16")
    rows = [
        {"prompt": "a"},
        {"prompt": "b", "response_format": {"type": "json_schema", "json_schema": {"schema": only("chat")}}},
        {"body": {"input": "c", "text": {"format": {"type": "json_schema", "name": "x", "schema": only("responses")}}}},
    ]
    assert answer(out, rows, "--schema", "schema.json", "--max-new-tokens", 60).code == 0
    assert [json.loads(line["text"])["First-Name"] for line in lines(out)] == ["flag", "chat", "responses"]


def test_a_schema_that_cannot_be_enforced_is_refused_before_models_load(tmp_path, loaded):
    (tmp_path / "schema.json").write_text('{"type": "array", "uniqueItems": true}')
    result = draftrace("run", "x", "--schema", "schema.json")
    assert (result.code, loaded) == (2, []) and "uniqueItems" in result.err and "--schema" in result.err
    (tmp_path / "schema.json").write_text("")
    assert "is empty" in draftrace("run", "x", "--schema", "schema.json").err


def test_every_row_gets_a_line_and_the_status_says_that_some_failed(out):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    faulty = {
        "without a prompt": {"prompt": " "},
        "no prompt among its fields": {"title": "x"},
        "images": {"messages": image},
        "temperature must be": {"prompt": "x", "temperature": 99},
        "context holds": {"prompt": "x" * 5000},
    }
    rows = [{"id": words} | row for words, row in faulty.items()] + [{"turns": ["One", "Two"]}]
    for result in (answer(out, rows), answer(out, rows)):
        assert result.code == 1 and "5 failed" in result.out
    *errors, talk = lines(out)
    assert [line["id"] for line in errors if line["id"] in line["error"] and "text" not in line] == list(faulty)
    assert talk["text"] == alone("One") and talk["follow_ups"][0]["usage"]["prompt_tokens"] > 12


def test_a_row_that_was_mended_is_answered_once_its_line_is_deleted(out):
    assert answer(out, [{"prompt": "One", "top_p": 7}, {"prompt": "Two"}]).code == 1
    out.write_text(out.read_text().partition("\n")[2])
    assert answer(out, [{"prompt": "One"}, {"prompt": "Two"}]).code == 0
    assert [(line["id"], line["text"]) for line in lines(out)] == [(2, alone("Two")), (1, alone("One"))]


def test_rows_with_one_id_each_get_their_line(out):
    rows = [{"id": "same", "prompt": "One"}, {"id": "same", "prompt": "Two"}, {"id": "same", "prompt": "Two"}]
    assert "2 rows repeat" in answer(out, rows).err
    out.write_text("".join(out.read_text().splitlines(True)[:2]))
    answer(out, rows)
    assert [line["text"] for line in lines(out)] == [alone(row["prompt"]) for row in rows]


def test_a_run_that_was_cut_at_any_byte_goes_on_and_repeats_nothing(out, loaded):
    def stable():
        return [(line["id"], line["text"]) for line in lines(out)]

    answer(out, numbered(3))
    whole, expected = out.read_bytes(), stable()
    first = whole.index(b"\n")
    for cut in (0, 3, 40, first, first + 1, first + 9, len(whole) - 1):
        out.write_bytes(whole[:cut])
        assert answer(out, numbered(3)).code == 0 and stable() == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])
    loaded.clear()
    assert "3 from an earlier run" in answer(out, numbered(3)).out and not loaded
    assert answer(out, numbered(4)).code == 0 and len(lines(out)) == 4  # rows that were added at the end


def test_drawn_seeds_differ_by_row_and_do_not_make_another_job(out):
    rows, flags = [{"prompt": "Same"}] * 4, ["--seed", -1, "--temperature", 5, "--max-new-tokens", 20]
    assert [answer(out, rows, *flags).code for _ in range(2)] == [0, 0]
    assert len({line["text"] for line in lines(out)}) > 1


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (numbered(2)[::-1], []),
        ([row | {"prompt": "Other"} for row in numbered(2)], []),
        ([row | {"max_tokens": 2} for row in numbered(2)], []),
        (numbered(2), ["--temperature", 1]),
        (numbered(2), ["--pair", "quick"]),
    ],
)
def test_another_jobs_output_is_left_as_it_is(out, rows, flags):
    answer(out, numbered(2))
    out.write_bytes(before := out.read_bytes()[:-5])
    result = answer(out, rows, *flags)
    assert (result.code, out.read_bytes()) == (2, before) and "choose another --out" in result.err


@pytest.mark.parametrize("content", [b"My notes", b"My notes\n", b'{"id": "r0", "text": "x"}\n', b"[1]\n", b"\xff\n"])
def test_any_other_file_is_left_as_it_is(out, content):
    out.write_bytes(content)
    assert (answer(out, numbered(2)).code, out.read_bytes()) == (2, content)


def test_a_second_run_on_the_same_output_is_refused(out):
    first = run.AnswerFile(out, [{"id": 1, "digest": "x"}])
    assert "Another run is writing" in answer(out, numbered(2)).err
    first.close()
    assert answer(out, numbered(2)).code == 0


def test_an_interrupt_ends_the_running_answers(out, loaded, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run.AnswerFile, "add", interrupt)
    answer(out, [{"prompt": "Short", "max_tokens": 1}, *numbered(40)], "--max-new-tokens", 4000)
    pair = loaded[0][1]
    assert len(pair.target.passes) < 1000
    assert_no_block_is_held(pair)


SLOW_TOYS = """
import time
from demo.cli import main, terminal
from tests.toy import wordy_pair

pair = wordy_pair()
forward = pair.target.forward
pair.target.forward = lambda feeds: time.sleep(0.01) or forward(feeds)
terminal.load_spec = lambda *_: pair
main.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_after_ctrl_c_and_a_kill_the_same_command_finishes_the_job(out):
    rows = numbered(120)
    answer(out.with_name("whole.jsonl"), rows)
    command = [sys.executable, "-c", SLOW_TOYS, "run", "--prompts", out.with_name("in.jsonl"), "--out", out]
    out.touch()
    for ending, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        done = out.read_text().count("\n")
        with subprocess.Popen([*command, "--max-new-tokens", "6"], cwd=ROOT, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda done=done: out.read_text().count("\n") > done)
            process.send_signal(ending)
            assert process.wait(30) == code
    assert answer(out, rows).code == 0
    ours, whole = ([(line["id"], line["text"]) for line in lines(file)] for file in (out, out.with_name("whole.jsonl")))
    assert ours == whole


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give either a prompt"),
        (["x", "--out", "a"], "Give either a prompt"),
        (["--prompts", "in.txt"], "--out FILE"),
        (["--prompts", "in.txt", "--out", "in.txt"], "holds something other"),
        (["--prompts", "in.txt", "--out", "."], "no ordinary file"),
        (["--prompts", "in.txt", "--out", "no/such/folder"], "Can't write"),
        (["--prompts", "in.txt", "--out", "a", "--field", "ask"], "Leave out --field"),
    ],
)
def test_a_mistake_is_refused_before_models_load(tmp_path, loaded, arguments, message):
    (tmp_path / "in.txt").write_text("Why?")
    result = draftrace("run", *arguments)
    assert (result.code, loaded, (tmp_path / "in.txt").read_text()) == (2, [], "Why?") and message in result.err
