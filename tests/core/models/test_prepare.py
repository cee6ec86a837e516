"""Checks before a download, and the cache under kills, full disks and damage."""

import errno
import io
import json
import os
import pickle
import shutil
import sys
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from core import UserError, generate, load_pair, machine
from core.errors import Setting
from core.models import loading
from core.models.spec import PairSpec, choose_models
from core.models.store import hub, prepare, resources
from core.models.store.conversions import Entry, entries
from core.models.store.jobs import run_job
from core.models.store.source import Source, copy_small_files, identity, inspect_folder
from core.progress import Progress, silent
from tests.jobs import refuse
from tests.models import SMOL
from tests.tiny_models import edit_json

OFFLINE = httpx.ConnectError("no route")
OWN_CODE = {"AutoModelForCausalLM": "own.Qwen2ForCausalLM"}


@pytest.fixture
def no_download(monkeypatch, empty_cache):
    monkeypatch.setattr(hub, "download", lambda *_: pytest.fail("weights were downloaded"))


def prepared(name, **options):
    return prepare.prepare_pair(PairSpec(str(name), None, **options), silent).target


def first_edition(name, converted, **config):
    """An entry as the first release wrote it, with the generation config that the exporter made up."""
    entry = Entry.of(identity(str(name)), "int8")
    shutil.copytree(converted, entry.folder)
    edit_json(entry.folder / "config.json", **config)
    (entry.folder / "generation_config.json").write_text('{"_from_model_config": true, "eos_token_id": 2}')
    files = {file.name: zlib.crc32(file.read_bytes()) for file in sorted(entry.folder.iterdir())}
    manifest = {"format": 1, "source": str(name), "variant": "int8", "files": files}
    (entry.folder / "draftrace.json").write_text(json.dumps(manifest, indent=1))
    return entry


def test_a_models_own_code_runs_only_on_the_flag_and_is_what_is_converted(
    folder, tmp_path, converting_here, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    trace = tmp_path / "ran"
    (folder / "own.py").write_text(
        "import torch, transformers\n"
        f"open({str(trace)!r}, 'w').close()\n"
        "class OnlyA(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + 1000.0 * (torch.arange(self.out_features) == 67)\n"
        "class Qwen2ForCausalLM(transformers.Qwen2ForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.lm_head = OnlyA(config.hidden_size, config.vocab_size, bias=False)\n"
    )
    edit_json(folder / "config.json", auto_map=OWN_CODE)
    with pytest.raises(UserError, match="trust_remote_code=True"):
        prepared(folder)
    assert not trace.exists()

    pair = load_pair(target=str(folder), precision="fp32", trust_remote_code=True)
    assert generate(pair, "x", max_new_tokens=5).text == "aaaaa"
    assert trace.exists()
    with pytest.raises(UserError, match="trust_remote_code=True"):  # whatever the cache holds
        prepared(folder, precision="fp32")


@pytest.mark.parametrize("trust", [False, True])
def test_a_tokenizers_own_code_runs_only_on_the_flag(trust, folder, tmp_path, converting_by_copy, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "words.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Tokenizer(PreTrainedTokenizerFast): pass\n"
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "words.Tokenizer"]})
    prepared(folder, trust_remote_code=trust)
    assert (tmp_path / "ran").exists() == trust


@pytest.mark.parametrize("trust", [False, True])
def test_code_that_transformers_has_adopted_is_not_what_is_converted(trust, folder, converting_by_copy):
    own = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit_json(folder / "config.json", model_type="phi3", architectures=["Phi3ForCausalLM"], auto_map=own)
    (folder / "configuration_phi3.py").write_text(
        "import transformers\nclass Phi3Config(transformers.Phi3Config): pass"
    )
    prepared(folder, trust_remote_code=trust)
    assert [job["trust_remote_code"] for job in converting_by_copy] == [False]


def test_an_earlier_conversion_that_may_lack_the_models_own_code_is_replaced(folder, converted, converting_by_copy):
    edit_json(folder / "config.json", auto_map=OWN_CODE)
    entry = first_edition(folder, converted, auto_map=OWN_CODE)
    with pytest.raises(UserError, match="trust_remote_code=True"):
        prepared(folder)
    for _ in range(2):
        prepared(folder, trust_remote_code=True)
    assert ([job["trust_remote_code"] for job in converting_by_copy], entries()) == ([True], [entry])


def test_conversion_keeps_a_generation_config_that_transformers_would_not_save(converted):
    source = inspect_folder("", converted)
    assert (source.stop_tokens, source.repetition_penalty) == ({2, 77}, 1.2)


def test_conversion_keeps_the_generation_settings_of_a_model_that_has_them_in_its_config(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.3, temperature=0.6)
    copy_small_files(folder, tmp_path)
    kept = json.loads((tmp_path / "generation_config.json").read_text())
    assert (kept["repetition_penalty"], kept["eos_token_id"]) == (1.3, 2)
    assert inspect_folder("", folder).repetition_penalty == 1.3


@pytest.mark.parametrize("where", ["in a folder", "among the downloads", "only on the Hub"])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_an_earlier_conversion_gets_its_generation_config_back(
    where, file, folder, converted, model_hub, converting_by_copy
):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit_json(folder / file, eos_token_id=[2, 99], repetition_penalty=1.1, temperature=0.6)
    name = folder if where == "in a folder" else model_hub.add("someone/model", folder)
    before = identity(str(first_edition(name, converted).folder))
    if where == "among the downloads":
        hub.download(hub.inspect(name), silent)
        model_hub.downloaded.clear()
    elif where == "only on the Hub":
        model_hub.outage = OFFLINE
        assert prepared(name).stop_tokens == {2}
        model_hub.outage = None
        assert prepared(name).stop_tokens == {2, 99}
    model_hub.outage = OFFLINE
    source = prepared(name)
    assert (source.stop_tokens, source.repetition_penalty) == ({2, 99}, 1.1)
    assert (converting_by_copy, model_hub.downloaded_weights, identity(str(source.folder))) == ([], [], before)


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"sliding_window": 100, "use_sliding_window": True, "layer_types": None, "max_window_layers": 1}, 100),
        ({"sliding_window": 100, "use_sliding_window": True}, 256),  # in no layer
        ({"sliding_window": 100, "use_sliding_window": False, "layer_types": None, "max_window_layers": 1}, 256),
        ({"model_type": "mistral", "sliding_window": 100, "use_sliding_window": False}, 100),
        ({"model_type": "phi3", "sliding_window": 100, "use_sliding_window": False}, 100),
        ({"attention_chunk_size": 200}, 200),
        ({"attention_types": [[["global", "local"], 1]], "window_size": 150}, 150),
    ],
)
def test_the_context_ends_where_attention_would_stop_seeing_its_start(config, context, folder):
    edit_json(folder / "config.json", **config)
    assert inspect_folder("", folder).max_context == context


def test_what_a_config_leaves_out_is_the_familys_default(folder):
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    assert inspect_folder("", folder).max_context == 4096


def test_a_context_that_the_model_cannot_hold_is_cut_with_a_note(tiny_pair):
    setup = pickle.loads(pickle.dumps(tiny_pair.setup))
    assert setup.target.max_context == setup.target.context_limit == 512
    assert "holds at most 512 tokens" in setup.notes[0] and Setting("max_context", 4096) in setup.notes[0].parts
    assert "holds at most" not in str(prepare.prepare_pair(replace(tiny_pair.spec, max_context=512), silent).notes)


def test_the_memory_check_covers_full_kv_pools(tiny_pair, monkeypatch):
    pools = sum(array.nbytes for model in (tiny_pair.target, tiny_pair.draft) for array in model._arrays)
    monkeypatch.setattr(machine, "available_memory", lambda: resources.RUNTIME_MEMORY + pools)
    with pytest.raises(UserError, match="of memory"):
        prepare.prepare_pair(tiny_pair.spec, silent)


def test_too_little_memory_or_disk_is_found_first(whole, monkeypatch, no_download):
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(UserError, match="of disk"):
        load_pair(target=str(whole))
    monkeypatch.setattr(resources.os, "access", lambda *_: False)
    with pytest.raises(UserError, match=r"is read-only\. Make it writable"):
        load_pair(target=str(whole))
    monkeypatch.setattr(machine, "available_memory", lambda: 10)
    with pytest.raises(UserError, match="of memory"):
        load_pair(target=str(whole))


@pytest.mark.parametrize(
    ("target", "converted", "context", "peak"),
    [
        ((1.711e9, 24, 2048, 32, 32), True, 4096, 6.4e9),
        ((3.075e9, 36, 2048, 16, 4), True, 4096, 8.7e9),
        ((1.711e9, 24, 2048, 32, 32), False, 64, 5.7e9),
    ],
    ids=["the default pair", "the large pair", "converting the default pair"],
)
def test_the_memory_check_asks_for_the_measured_peak(target, converted, context, peak, tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    plans = []
    for parameters, *shape in (target, (135e6, 30, 576, 9, 3)):
        keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
        (folder := tmp_path / str(parameters)).mkdir()
        (folder / "config.json").write_text(json.dumps(dict(zip(keys, shape, strict=True))))
        source = Source(
            "", folder, parameters, converted, parameters * (1 if converted else 2), precision="int8" * converted
        )
        plans.append(resources.Plan(source, "int8", entry=None if converted else Entry(folder)))
    monkeypatch.setattr(machine, "available_memory", lambda: 1.3 * peak)  # a race fills less than a full server
    resources.check_memory(PairSpec(max_context=context), plans)
    monkeypatch.setattr(machine, "available_memory", lambda: peak)
    with pytest.raises(UserError, match="of memory"):
        resources.check_memory(PairSpec(max_context=context), plans)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "./no/such folder"}, "neither a folder nor a Hub id"),
        ({"target": str(Path(__file__).parent)}, "holds no model"),
        ({"pair": "huge"}, "No pair is called"),
        ({"precision": "int3"}, "precision must be"),
        ({"device": "abacus"}, "no device called ABACUS"),
    ],
)
def test_bad_model_options(options, message):
    with pytest.raises(UserError, match=message):
        load_pair(**options)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_load_pair_shows_progress_only_on_a_terminal(is_terminal, monkeypatch):
    def load_spec(spec, report):
        for message in ("Checking\x1b[2J", "Got 9 MB of 20 MB", "Got 9 MB of 20 MB", "Got 20 MB of 20 MB", "Loading"):
            report(Progress(message))

    monkeypatch.setattr(loading, "load_spec", load_spec)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty, reported = lambda: is_terminal, []
    load_pair(report=reported.append)
    assert (len(reported), stderr.getvalue()) == (5, "")
    load_pair()
    shown = [line.strip() for line in stderr.getvalue().split("\r") if line.strip()]
    assert shown == ["Checking[2J", *(update.message for update in reported[1:])] * is_terminal


def test_a_target_named_alone_has_no_draft():
    assert choose_models(None, "a/b", None) == ("a/b", None)
    assert choose_models("gpt2", None, "none") == ("openai-community/gpt2", None)
    assert choose_models(None, None, "a/c") == (PairSpec().target, "a/c")


def test_a_model_is_downloaded_once_and_later_starts_make_no_request(whole, model_hub, converting_by_copy):
    spec = PairSpec(*[model_hub.add("someone/good", whole)] * 2)
    assert prepare.prepare_pair(spec, silent).target.converted
    model_hub.outage = pytest.fail.Exception("a request was made")
    assert "only 1.0× the draft's size" in prepare.prepare_pair(spec, silent).notes[-1]
    assert (model_hub.downloaded_weights, len(converting_by_copy)) == (["someone/good/model.safetensors"], 1)


def test_a_converted_folder_is_used_as_it_is(converted, tmp_path, empty_cache):
    folder = shutil.copytree(converted, tmp_path / "mine")
    pair = load_pair(target=str(folder), precision="fp16")
    assert (pair.setup.target.name, pair.setup.target.precision, entries()) == ("mine", "int8", [])
    assert (pair.stop_tokens, pair.repetition_penalty) == ({2, 77}, 1.2)
    cut = shutil.copytree(converted, tmp_path / "cut")
    os.truncate(cut / "openvino_model.bin", 100)
    with pytest.raises(UserError, match="damaged"):
        load_pair(target=str(cut))


def test_a_kill_during_conversion_leaves_nothing_to_load_and_no_orphan(empty_cache):
    code = (
        "from core.models.store import conversions, jobs; from tests.jobs import never_end\n"
        "write = lambda out: jobs.run_job(never_end, out, '', id)\n"
        "conversions.Entry.of('a/b', 'int8').build(write, {}, id)"
    )
    entry = Entry.of("a/b", "int8")
    with psutil.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3]) as process:
        while not list(empty_cache.rglob("begun")):
            assert process.poll() is None
            time.sleep(0.05)
        converter = process.children(recursive=True)[-1]
        process.kill()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while converter.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert [each.is_whole() for each in entries()] == [False]
    entry.build(lambda folder: (folder / "weights").write_text("whole"), {}, silent)
    assert (entries(), list(entry.manifest["files"])) == ([entry], ["weights"])


def test_a_childs_refusal_reaches_the_user(tmp_path):
    with pytest.raises(UserError, match=r"^Converting failed\. Été is missing\.$"):
        run_job(refuse, tmp_path, "Converting", silent, message="Été is missing.")


def test_two_builders_convert_once(empty_cache):
    entry, built, said = Entry.of("a/b", "int8"), [], []

    def write(folder):
        built.append(folder)
        while not said:
            time.sleep(0.01)
        (folder / "weights").write_text("whole")

    builders = [threading.Thread(target=entry.build, args=(write, {}, said.append)) for _ in range(2)]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join()
    assert (len(built), entry.is_whole()) == (1, True)
    assert "Waiting for another process" in said[0].message


@pytest.mark.parametrize("damaged", ["weights", "draftrace.json"])
def test_a_damaged_entry_is_made_again(empty_cache, damaged):
    entry = Entry.of("a/b", "int8")
    entry.build(lambda folder: (folder / "weights").write_text("whole"), {}, silent)
    (entry.folder / damaged).write_text("wrong")
    assert not entry.is_whole()
    entry.build(lambda folder: (folder / "weights").write_text("whole"), {}, silent)
    assert entry.is_whole()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.ENOTDIR])
def test_a_failed_write_names_its_cause_and_leaves_nothing_behind(code, empty_cache):
    def write(folder):
        (folder / "weights").write_text("ha")
        raise OSError(code, os.strerror(code))

    with pytest.raises(UserError, match=f"{os.strerror(code)}. Give it room and permission, or set DRAFTRACE_CACHE"):
        Entry.of("a/b", "int8").build(write, {}, silent)
    assert entries() == []


def test_an_entry_of_format_1_is_still_found(empty_cache):
    folder = empty_cache / "models" / "SmolLM2-135M-Instruct-int8-b68b303b"
    folder.mkdir(parents=True)
    (folder / "weights").write_text("123456789")
    (folder / "draftrace.json").write_text('{"format": 1, "files": {"weights": 3421780262}}')
    assert Entry.of(SMOL, "int8").is_whole()
