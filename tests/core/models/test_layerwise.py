"""Fused weights straight from a checkpoint, and from what an earlier release left in the cache."""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from core import UserError, load_pair, machine
from core.backends.derived import REFERENCE_FILE
from core.backends.selfcheck import divergence
from core.backends.uncached import read_afresh
from core.models import costs
from core.models.spec import PairSpec
from core.models.store import conversions, prepare
from core.models.store.conversions import Entry, entries
from core.models.store.convert import export
from core.models.store.layerwise import fuse_checkpoint
from core.models.store.source import identity
from core.progress import silent
from tests.jobs import refuse
from tests.tiny_models import FUSABLE, edit_json, write_fusable

TEXT = np.random.default_rng(0).integers(3, 250, 100).tolist()


@pytest.fixture(autouse=True)
def quick_loads(converting_here, monkeypatch, request):
    compiled = request.config.cache.mkdir("draftrace") / "compiled"
    monkeypatch.setattr("core.models.selection.compiled_folder", lambda: compiled)
    monkeypatch.setattr(costs, "measure", lambda *_: costs.Costs())


@pytest.fixture(scope="module")
def exported(qwen, tmp_path_factory):
    export(qwen["target"], str(out := tmp_path_factory.mktemp("exported")), "int8", trust_remote_code=False)
    return out


def fused(name, **options):
    return prepare.prepare_pair(PairSpec(str(name), None, kernels="fused", **options), silent, may_fuse=True).target


def variants():
    return sorted(entry.folder.name.partition("-")[2].rpartition("-")[0] for entry in entries())


def go_offline(model_hub):
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
    model_hub.outage = httpx.ConnectError("no route")


@pytest.mark.parametrize("family", FUSABLE)
def test_a_family_gives_transformers_logits_and_needs_no_conversion(family, tmp_path):
    original = write_fusable(folder := tmp_path / "model", family)
    for precision, kernels, most in (("int8", "fused", 0.005), ("int4", "auto", 0.2)):
        pair = load_pair(target=str(folder), precision=precision, kernels=kernels)
        target = pair.setup.target
        assert (target.kernels, target.precision, pair.setup.bit_identical) == ("fused", precision, True)
        with torch.no_grad(), np.load(entries()[0].folder / REFERENCE_FILE) as reference:
            expected, sample = (
                original(torch.tensor([t]), use_cache=False).logits[0].numpy()
                for t in (TEXT, reference["tokens"].tolist())
            )
            assert divergence(sample, reference["logits"]).max() < 1e-4
        assert divergence(expected, read_afresh(pair.target, TEXT, len(TEXT))).mean() < most
    assert variants() == ["fused-int4", "fused-int8"]


def test_every_way_to_save_a_checkpoint_gives_the_same_weights(tmp_path):
    model = write_fusable(tmp_path / "tied", "llama").bfloat16()
    tensors, results = {name: tensor.clone() for name, tensor in model.state_dict().items()}, []
    for index, save in enumerate(
        [
            model.save_pretrained,
            lambda folder: model.save_pretrained(folder, max_shard_size="50KB"),
            model.model.save_pretrained,  # without "model." in its names
            lambda folder: torch.save(tensors, folder / "pytorch_model.bin"),
            lambda folder: save_file({k: v.float() for k, v in tensors.items()}, folder / "model.safetensors"),
        ]
    ):
        model.config.save_pretrained(folder := tmp_path / str(index))
        save(folder)
        (out := folder / "out").mkdir()
        fuse_checkpoint(str(folder), str(out), 8, TEXT, TEXT[:9], 1)
        results.append({file.name: file.read_bytes() for file in out.glob("*.npy")})
    assert results[0] and all(result == results[0] for result in results)


@pytest.mark.slow
def test_memory_does_not_grow_with_depth(tmp_path, monkeypatch):
    for layers in (2, 64):  # the deep one has 220 MB of weights as floats, and 27 MB once fused
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 256}
        config = AutoConfig.for_model("llama", num_hidden_layers=layers, **sizes)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / str(layers))
    code = (
        "import sys, tempfile, threading, psutil\n"
        "from core.models.store.layerwise import fuse_checkpoint\n"
        "for folder in sys.argv[1:]:\n"
        "    arguments, peak = (folder, tempfile.mkdtemp(dir=folder), 4, list(range(128)), [1, 2], 1), 0\n"
        "    fuse = threading.Thread(target=fuse_checkpoint, args=arguments)\n"
        "    fuse.start()\n"
        "    while fuse.join(0.005) or fuse.is_alive():\n"
        "        peak = max(peak, psutil.Process().memory_info().rss)\n"
        "    print(peak)"
    )
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    command = [sys.executable, "-c", code, tmp_path / "2", tmp_path / "64"]
    shallow, deep = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[3]).split())
    assert len(list(tmp_path.glob("*/*/fused.json"))) == 2
    assert deep - shallow < 20e6


def test_missing_weights_are_refused(qwen, tmp_path):
    folder = shutil.copytree(qwen["target"], tmp_path / "model")
    edit_json(folder / "config.json", intermediate_size=32)
    with pytest.raises(UserError, match="missing 6 of its weights"):
        fused(folder)
    assert entries() == []


@pytest.mark.parametrize("damaged", ["config.json", "tokenizer.json", "down-tiles.npy", conversions.MANIFEST])
def test_damaged_weights_are_made_again_and_whole_ones_need_no_download(damaged, qwen, model_hub):
    name = model_hub.add("someone/model", Path(qwen["target"]))
    file = fused(name).fused / damaged
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert fused(name).fused == file.parent and len(file.read_bytes()) > len(whole) // 2
    go_offline(model_hub)
    assert load_pair(target=name, draft=name, kernels="fused").setup.target.kernels == "fused"


def cache_conversion(name, precision, exported):
    entry = Entry.of(name, precision)
    entry.build(lambda out: shutil.copytree(exported, out, dirs_exist_ok=True), {"source": name}, silent)
    return entry.folder


def test_a_conversion_serves_where_the_download_was_deleted(qwen, exported, model_hub):
    name = "someone/model"
    cache_conversion(name, "int8", exported)
    go_offline(model_hub)
    setup = load_pair(target=name, draft=name, precision="int4").setup
    assert [(each.kernels, each.precision) for each in (setup.target, setup.draft)] == [
        ("fused", "int4"),
        ("fused", "int8"),
    ]
    assert not setup.came_converted


def test_an_earlier_releases_fused_weights_serve_until_the_checkpoint_can_replace_them(
    qwen, exported, model_hub, monkeypatch
):
    name = model_hub.add("someone/model", Path(qwen["target"]))
    made = fused(name).fused
    earlier = Entry.of(identity(str(cache_conversion(name, "int8", exported))), "fused")
    made.rename(earlier.folder)
    with monkeypatch.context() as read_only:
        read_only.setattr("os.access", lambda *_: False)
        assert fused(name).fused == earlier.folder
    assert fused(name).fused == made
    shutil.rmtree(made)
    go_offline(model_hub)
    assert fused(name).fused == earlier.folder


def test_a_conversion_to_4_bits_is_never_rounded_again(qwen, model_hub):
    name = model_hub.add("someone/model", Path(qwen["target"]))
    conversion = prepare.prepare_pair(PairSpec(name, None, "int4"), silent).target.folder
    go_offline(model_hub)
    for target, why in ((name, "the cache holds its conversion"), (str(conversion), "came converted to INT4")):
        setup = load_pair(target=target, draft=target, precision="int4").setup
        assert "fused" not in (setup.target.kernels, setup.draft.kernels) and why in setup.path_reason
    assert variants() == ["int4"]


def test_a_model_that_came_converted_stays_on_openvino_if_it_cannot_be_fused(exported, model_hub, monkeypatch):
    name, run_job = model_hub.add("someone/converted", exported), prepare.run_job
    monkeypatch.setattr(prepare, "run_job", lambda *_, **__: refuse("", "Its graph has no lm_head."))
    assert load_pair(target=name, kernels="fused").setup.target.kernels != "fused"
    monkeypatch.setattr(prepare, "run_job", run_job)
    setup = load_pair(target=name, kernels="fused", precision="int4").setup
    assert (setup.target.kernels, setup.target.precision, setup.came_converted) == ("fused", "int8", True)


def test_what_openvino_cannot_run_is_fused_by_default(tmp_path):
    write_fusable(folder := tmp_path / "model", "granitemoehybrid")
    assert load_pair(target=str(folder)).setup.target.kernels == "fused"
    for options in ({"kernels": "standard"}, {"precision": "fp16"}):
        with pytest.raises(UserError, match="Only the fused pass can"):
            load_pair(target=str(folder), **options)


def test_an_8b_model_fits_8_gb_at_4_bits_and_the_check_says_what_needs_more(qwen, tmp_path, model_hub, monkeypatch):
    folder = shutil.copytree(qwen["target"], tmp_path / "model")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": 32, "layer_types": None, "vocab_size": 128_256, "max_position_embeddings": 8192}
    edit_json(folder / "config.json", **sizes)
    name = model_hub.add("someone/large", folder, parameters=8_030_000_000)
    monkeypatch.setattr(machine, "available_memory", lambda: 8e9)
    monkeypatch.setattr(prepare, "check_disk", lambda _: None)
    monkeypatch.setattr(prepare, "_carry_out", lambda plan, *_: plan)
    assert fused(name, precision="int4").size == pytest.approx(4.54e9, rel=0.01)
    with pytest.raises(UserError, match=r"about 10\.\d GB of memory to run.*try precision='int4'"):
        fused(name)
    with pytest.raises(UserError, match=r"about 24\.9 GB of memory to prepare, once, and 1\d\.\d GB to run"):
        load_pair(target=name, precision="int4", kernels="standard")
