"""The `bench`, `lab` and `compare` commands, on tiny real models."""

import html
import json
import os
import re
import subprocess
from itertools import islice
from pathlib import Path

import pytest

from core import Settings, race
from core.bench import bench
from core.bench.conditions import Conditions
from core.bench.summary import Trial, summarize
from core.prompts import Prompt
from demo.cli import terminal
from tests.cli import draftrace
from tests.toy import SETUP, made_up_record


@pytest.fixture
def models(tiny, tiny_pair, monkeypatch):
    """The flags of a pair that is loaded already."""
    monkeypatch.setattr(terminal, "load_spec", lambda spec, report: tiny_pair)
    return ["--target", tiny["target"], "--draft", tiny["draft"]]


def test_bench_reports_by_group_and_skips_only_what_does_not_fit(models, tmp_path):
    file = tmp_path / "prompts.csv"
    file.write_text(f"group,prompt\na,one\na,{'x' * 600}\n[b]b,two\na,three\n")
    result = draftrace("bench", "--prompts", file, "--max-new-tokens", 12, "--json", *models)
    saved = json.loads(result.out)
    counts = {name: (group["prompts"], group["identical"]) for name, group in saved["groups"].items()}
    assert counts == {"a": (2, 2), "[b]b": (1, 1)}
    low, high = saved["overall"]["decode_speedup_interval"]
    assert low <= saved["overall"]["decode_speedup"] <= high
    assert "line 3" in result.err


@pytest.mark.parametrize("finished", [0, 1])
def test_an_interrupted_bench_reports_what_finished(models, monkeypatch, tmp_path, finished):
    def interrupted(study, duel, trials=bench.trials):
        yield from islice(trials(study, duel), finished)
        raise KeyboardInterrupt

    monkeypatch.setattr(bench, "trials", interrupted)
    result = draftrace("bench", "--max-new-tokens", 5, "--html", tmp_path / "a.html", *models)
    note = f"Interrupted after {finished} of 12"
    assert f"{finished} of {finished}" in result.out and "Can't tell" in result.out and note in result.err
    assert note in (tmp_path / "a.html").read_text("utf-8")


def test_lab_prints_json_and_writes_a_table(models, tmp_path):
    result = draftrace("lab", "paper", "--limit", 1, "--json", "--csv", tmp_path / "a.csv", *models)
    assert [row["new_tokens"] for row in json.loads(result.out)["rows"]] == [40, 100]
    assert len((tmp_path / "a.csv").read_text("utf-8").splitlines()) == 3


def test_bench_races_any_duel_on_conversations(models, tiny_pair, tmp_path):
    file = tmp_path / "talks.jsonl"
    file.write_text('{"turns": ["one", "two"]}\n{"turns": ["three"]}\n')
    settings = {"max_new_tokens": 8, "system": "Be brief"}
    flags = ["--baseline", "no-cache", "--challenger", "lookup", "--system", "Be brief", "--max-new-tokens", 8]
    saved = json.loads(draftrace("bench", "--prompts", file, "--json", *flags, *models).out)
    assert (saved["baseline"], saved["challenger"]) == ("no-cache", "lookup")
    assert [(trial["prompt"], trial["turn"]) for trial in saved["trials"]] == [("one", 1), ("two", 2), ("three", 1)]
    assert saved["trials"][0]["text"] == race(tiny_pair, "one", **settings).speculative.text
    assert "Prompt lookup" in saved["conclusion"] and "Uncached decoding" in saved["conclusion"]


def test_bench_between_two_precisions_scores_the_challenger(models, tmp_path):
    flags = ["--baseline", "fp16", "--challenger", "plain", "--limit", 3, "--max-new-tokens", 12]
    saved = json.loads(draftrace("bench", *flags, *models, "--json", "--html", tmp_path / "a.html").out)
    assert 0 < saved["overall"]["divergence"] < 0.1 and 0.5 < saved["overall"]["same_top_token"] <= 1
    assert [name[:4] for name in saved["lanes"]] == ["FP16", "INT8"] and "close call" not in json.dumps(saved)
    assert "KL divergence" in saved["conclusion"] and saved["conclusion"] in html.unescape(
        (tmp_path / "a.html").read_text("utf-8")
    )


def test_lab_drafts_ranks_each_with_lookup_and_suggests_no_other(tiny, tiny_pair, monkeypatch, tmp_path):
    page = tmp_path / "report.html"
    monkeypatch.setattr("core.models.store.prepare.suggest_draft", lambda _: ("some/sibling", "it is small"))
    listed = f"{tiny['draft']}, ./nowhere,{tiny['target']}"
    flags = ["--target", tiny["target"], "--k", 3, "--max-new-tokens", 13]
    printed = draftrace("lab", "drafts", "--drafts", listed, "--limit", 1, "--json", "--html", page, *flags)
    result = json.loads(printed.out)
    assert "lookup alone" in page.read_text("utf-8") and str(Path(tiny["draft"]).parent) not in page.read_text("utf-8")
    rows = {row["draft"]: row for row in result["rows"]}
    assert set(rows) == {tiny["draft"], tiny["target"], "lookup alone"}
    assert rows[tiny["target"]]["tokens_per_pass"] > rows[tiny["draft"]]["tokens_per_pass"]
    speedups = [row["speedup"] for row in result["rows"]]
    assert speedups == sorted(speedups, reverse=True)
    assert any(note.startswith("Left out ./nowhere.") for note in result["notes"])
    assert "some/sibling" not in printed.err
    advised = draftrace("race", "x", "--max-new-tokens", 2, "--target", tiny["target"], "--draft", "none")
    assert advised.code == 0 and "some/sibling" in advised.err  # elsewhere, a draft is still suggested


def words_of(report, **variables):
    """The report's command, as a real shell reads it."""
    line = html.unescape(re.sub("</?span>", "", re.search('<pre id="command">(.*?)</pre>', report, re.DOTALL)[1]))
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], env=variables or {"A": ""}, capture_output=True)
    return printed.stdout.decode().split("\0")[1:-1]


@pytest.mark.skipif(os.name == "nt", reason="the command is for a POSIX shell")
def test_a_report_keeps_secrets_and_its_command_repeats_the_run(models, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRAFTRACE_TOP_K", "7")
    file, group = Path("it's $mine.jsonl"), "</script><b>{{ 7 * 7 }}"
    file.write_text(
        "".join(json.dumps({"q": f"private {n}", "group": group, "prediction": "private"}) + "\n" for n in range(4))
    )
    flags = ["--prompts", file.resolve(), "--field", "q", "--limit", 3, "--max-new-tokens", 5, "--temperature", 0.5]
    flags += [
        "--system",
        "private 'too'",
        "--stop",
        r"\\n `x`\n",
        "--no-exact",
        "--warm",
        "--prediction",
        "private guess",
        "--challenger",
        "lookup",
    ]
    first = json.loads(draftrace("bench", *flags, *models, "--json", "--html", "a.html").out)
    report = Path("a.html").read_text("utf-8")
    body = report[report.index("<body>") : report.index("<script>")]
    assert html.escape(group) in body and group not in body
    for fact in (first["conclusion"], first["setup"]["processor"], first["versions"]["nncf"], first["prompts_digest"]):
        assert fact in html.unescape(body)
    assert not [secret for secret in ("private", str(tmp_path), tiny["target"], str(Path.home())) if secret in body]

    monkeypatch.delenv("DRAFTRACE_TOP_K")
    assert words_of(report) == []  # the shell refuses it while the variables are unset
    words = words_of(
        report, SYSTEM="private 'too'", PREDICTION="private guess", TARGET=tiny["target"], DRAFT=tiny["draft"]
    )
    again = json.loads(draftrace(*words, "--json", "--html", "b.html", "--quote").out)
    same = ("settings", "challenger", "warm", "prompts_digest")
    assert [again[key] for key in same] == [first[key] for key in same]
    quoting = Path("b.html").read_text("utf-8")
    assert "private 2" in quoting and words_of(quoting, TARGET=tiny["target"], DRAFT=tiny["draft"]) == words


def test_a_refused_run_leaves_the_files_as_they_were(tmp_path):
    old, new = tmp_path / "old.txt", tmp_path / "new.html"
    old.write_text("A prompt")
    assert "overwritten" in draftrace("bench", "--prompts", old, "--html", old, "--target", "./nowhere").err
    assert "nowhere" in draftrace("lab", "sweep", "--html", new, "--csv", old, "--target", "./nowhere").err
    assert old.read_text() == "A prompt" and not new.exists()


def result_of(*records, **changes):
    done = [Trial(Prompt(f"p{n}"), True, each.autoregressive, each.speculative, 0) for n, each in enumerate(records)]
    conditions = Conditions(SETUP, Settings(repetition_penalty=1), [trial.prompt for trial in done], {})
    return summarize(done) | conditions.as_json() | {"notes": []} | changes


def compared(folder, *results, encoding="utf-8"):
    for name, result in zip("ab", results, strict=True):
        (folder / name).write_text(result if isinstance(result, str) else json.dumps(result), encoding)
    return draftrace("compare", folder / "a", folder / "b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_compare_separates_the_tokens_of_a_round_from_its_cost(tmp_path, encoding):
    quick, slow = (result_of(*[made_up_record(3.2, seconds)] * 3) for seconds in (1.2, 2.2))
    printed = compared(tmp_path, slow, quick, encoding=encoding).out
    assert "2.00× A's: 1.00× from the tokens that a round gave, and 2.00× from what a round cost" in printed
    assert re.search(r"a round, ms +200.0 +100.0", printed) and re.search(r"baseline's tokens +2.00 +1.00", printed)
    assert "The same in both: prompts, models, settings, machine, versions." in printed


def test_compare_says_what_differs(tmp_path):
    race = made_up_record(3.2, 1.2)
    idle = race.model_copy(update={"speculative": race.autoregressive})
    setup = SETUP.model_dump() | {"threads": 8, "draft": None}
    printed = compared(tmp_path, result_of(idle), result_of(race, race, setup=setup, settings={"k": 4}, warm=True)).out
    for said in ("1 in A and 2 in B, with 1 in common", "none in B", "k: auto in A, 4 in B", "warm:", "threads: 1 in"):
        assert said in printed
    other = result_of(race, prompts_digest="other")
    assert "with other turns or predictions" in compared(tmp_path, result_of(race), other).out
    assert "3.00× from the tokens that a round gave, and 1.00× from what" in printed and "too few prompts" in printed


def test_compare_opens_a_result_of_the_first_release(tmp_path):
    old = (Path(__file__).parent / "bench-first-release.json").read_text("utf-8")
    printed = compared(tmp_path, old, old)
    assert "1.00× A's" in printed.out and "A is from an earlier release" in printed.err


def test_compare_sets_a_result_of_the_second_release_beside_a_new_one(tmp_path):
    old = (Path(__file__).parent / "bench-second-release.json").read_text("utf-8")
    printed = compared(tmp_path, old, result_of(*[made_up_record(3.2, 1.2)] * 3))
    assert printed.code == 0 and f"{json.loads(old)['overall']['decode_speedup']:.2f}×" in printed.out
    assert "max-new-tokens: 12 in A, 128 in B" in printed.out and "schema" not in printed.out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not JSON"),
        ("[1]", "no result of `bench`"),
        (made_up_record().to_json(), "no result of `bench`"),
        (result_of(made_up_record(), setup=7), "damaged at setup"),
        (result_of(), "ended before the first prompt"),
    ],
    ids=range(5),
)
def test_compare_refuses_anything_else(tmp_path, content, message):
    printed = compared(tmp_path, content, content)
    assert printed.code == 2 and message in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lab", "sweep", "--drafts", "a"], "Only `lab drafts`"),
        (["bench", "--html", "no/such/folder.html"], "Can't write no"),
        (["lab", "sweep", "--csv", "."], "Can't write ."),
        (["bench", "--quote"], "Add --html"),
        (["bench", "--challenger", "magic"], "No contender is called"),
        (["bench", "--baseline", "paper", "--peers", "transformers"], "leave out --baseline"),
    ],
)
def test_flags_that_do_not_fit_are_refused_before_models_load(arguments, message):
    result = draftrace(*arguments, "--target", "./nowhere")
    assert result.code == 2 and message in result.err
