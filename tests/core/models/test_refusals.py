"""A model that can't race is refused with the way out, and before its weights are downloaded where that can be."""

import io
import json

import pytest
from safetensors.numpy import load_file, save_file

from core import UserError, load_pair, machine
from core.models.spec import PairSpec
from core.models.store import prepare, resources
from core.models.store.conversions import entries
from core.models.tokenizer import Tokenizer
from core.progress import silent
from tests.cli import draftrace
from tests.tiny_models import edit_json
from tests.tiny_tokenizers import TEXT


def configured(file="config.json", **changes):
    return lambda folder: edit_json(folder / file, **changes)


def windowed(**changes):
    return configured(
        max_position_embeddings=32_768, use_sliding_window=True, layer_types=None, max_window_layers=0, **changes
    )


def holding_only(*names):
    def change(folder):
        for file in ("config.json", "model.safetensors"):
            (folder / file).unlink()
        for name in names:
            (folder / name).write_text("{}")

    return change


def without_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def renamed(rename):
    def change(folder):
        file = folder / "model.safetensors"
        tensors = {rename(name): tensor for name, tensor in load_file(file).items() if rename(name)}
        save_file(tensors, file, {"format": "pt"})

    return change


def compiled_and_sharded(folder):
    renamed(lambda name: f"_orig_mod.{name}")(folder)
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


KNOWN_FROM_SMALL_FILES = {
    "no tokenizer": (without_tokenizer, r"No usable tokenizer.*save_pretrained"),
    "another model's tokenizer": (configured(vocab_size=100), "has ids up to 318, and the model knows only 100"),
    "an adapter": (holding_only("adapter_config.json", "adapter_model.safetensors"), "LoRA adapter.*Merge it"),
    "gguf": (holding_only("small-Q4_K_M.gguf"), "GGUF weights.*that they were made from"),
    "quantized": (configured(quantization_config={"quant_method": "bitsandbytes"}), "already quantized, by bitsand"),
    "multimodal": (configured(model_type="gemma3", vision_config={}), "multimodal gemma3 model"),
    "a classifier": (configured(architectures=["Qwen2ForSequenceClassification"]), "doesn't continue text"),
    "an encoder": (configured(model_type="bert", architectures=["BertForMaskedLM"]), "doesn't continue text"),
    "recurrent": (configured(model_type="mamba"), "recurrent layers"),
    "hybrid": (configured(layer_types=["full_attention", "linear_attention"]), "recurrent layers"),
    "gpt-oss": (configured(model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"}), "attention sinks"),
    "other sinks": (configured(add_swa_attention_sink_bias=True), "attention sinks"),
    "a tiny window": (windowed(sliding_window=128), "a window of only 128 tokens"),
    "tiny chunks": (windowed(attention_chunk_size=64), "a window of only 64 tokens"),
    "its own type": (configured(model_type="homemade", auto_map={"AutoConfig": "x.Y"}), "trust_remote_code=True"),
    "its own class": (configured(auto_map={"AutoModelForCausalLM": "x.Qwen2ForCausalLM"}), "trust_remote_code=True"),
    "code that is never run": (configured(model_type="phi3", auto_map={"AutoModelForCausalLM": "x.Y"}), "plain Phi3"),
    "a class without code": (configured(architectures=["TernaryForCausalLM"]), "is a TernaryForCausalLM, whose code"),
    "too new": (configured(model_type="qwen9"), "our transformers doesn't know"),
    "no exporter": (configured(model_type="ctrl"), "optimum-intel can't convert"),
    "a capped family": (configured(model_type="glm"), r"only with transformers<=5\.0.*optimum-cli export openvino"),
    "a wrapper's names": (compiled_and_sharded, r"missing 27 of its weights.*begin with '_orig_mod\.'"),
}


@pytest.mark.parametrize("fault", KNOWN_FROM_SMALL_FILES)
def test_what_small_files_tell_is_said_before_any_weights_are_downloaded(fault, folder, whole, model_hub):
    damage, message = KNOWN_FROM_SMALL_FILES[fault]
    damage(folder)
    good, bad = model_hub.add("someone/good", whole), model_hub.add("someone/bad", folder)
    for target, draft in ((str(folder), None), (bad, None), (good, bad)):
        with pytest.raises(UserError, match=message):
            load_pair(target=target, draft=draft)
    assert (model_hub.downloaded_weights, entries()) == ([], [])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("repetition_penalty", value) for value in (0, -1, 50, "high", True, [1.1], float("nan"))),
        *(("eos_token_id", value) for value in ("</s>", [[2]], 2.5)),
    ],
)
def test_nonsense_in_the_generation_config(key, value, folder, model_hub):
    edit_json(folder / "generation_config.json", **{key: value})
    with pytest.raises(UserError, match=f"generation_config.json of someone/bad sets {key} to .*, and it must be a"):
        load_pair(target=model_hub.add("someone/bad", folder))
    assert model_hub.downloaded_weights == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (renamed(lambda name: f"_orig_mod.{name}"), r"missing 27 of its weights.*saved from a wrapper"),
        (renamed(lambda name: name != "lm_head.weight" and name), "missing 1 of its weights, such as lm_head.weight"),
        (configured(intermediate_size=32), r"missing 6 of its weights.*the config\.json that goes with it"),
    ],
)
def test_no_race_runs_on_random_weights(damage, message, folder, model_hub, converting_here):
    damage(folder)
    for target in (str(folder), model_hub.add("someone/bad", folder)):
        with pytest.raises(UserError, match=message):
            load_pair(target=target)
    assert entries() == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer.*`git lfs pull`"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "tokenizer.json is only a Git LFS"),
        ("model.safetensors", b"\x40\0\0\0\0\0\0\0{", "missing or cut short"),
        ("config.json", b"{", r"Can't read .*config\.json"),
        ("generation_config.json", b"[2]", r"Can't read .*generation_config\.json"),
    ],
)
def test_a_damaged_folder(file, content, message, folder, empty_cache):
    (folder / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_pair(target=str(folder))


@pytest.mark.slow
def test_an_export_without_its_cache(whole, folder, empty_cache):
    from optimum.intel import OVModelForCausalLM

    OVModelForCausalLM.from_pretrained(whole, export=True, use_cache=False, compile=False).save_pretrained(folder)
    with pytest.raises(UserError, match=r"without a KV cache.*--task text-generation-with-past"):
        load_pair(target=str(folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/model.", "neither a folder nor a Hub id"),
        ("some--one/model", "neither a folder nor a Hub id"),
        ("a/b/c", "neither a folder nor a Hub id"),
        ("x" * 5000, "neither a folder nor a Hub id"),
        ("https://huggingface.co/someone/model/tree/main", "Give the model's id: someone/model"),
        (__file__, "is a file. Give the folder"),
        ("someone/unknown", "Check the spelling"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("flags", [["--target"], ["--draft", "auto", "--target"]])
def test_a_bad_name_exits_with_2(name, message, flags, model_hub):
    ran = draftrace("race", "Hi", *flags, name)
    assert (ran.code, message in ran.err) == (2, True)


def test_a_converted_models_memory_is_its_own_size_whatever_the_flag(converted, empty_cache, monkeypatch):
    weights, cache = (converted / "openvino_model.bin").stat().st_size, (3 * 320 + 1536) * (2 * 2 * 32) * 2
    needed = resources.RUNTIME_MEMORY + resources.LOADED_OVERHEAD * weights + cache + 4 * resources.LOGIT_ROWS * 319
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(machine, "available_memory", lambda: needed + 1)
    assert prepare.prepare_pair(PairSpec(str(converted), None, "fp16"), silent).target.folder == converted
    monkeypatch.setattr(machine, "available_memory", lambda: needed - 1)
    arguments = ("race", "Hi", "--target", converted, "--precision", "int4", "--max-new-tokens", 2)
    assert "--no-memory-check tries anyway" in draftrace(*arguments).err
    assert draftrace(*arguments, "--no-memory-check").code == 0


def test_a_sentencepiece_file_alone_is_a_tokenizer(tmp_path):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    options = {"model_type": "bpe", "vocab_size": 350, "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=(file := io.BytesIO()), **options
    )
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    tokenizer, text = Tokenizer.load(tmp_path), "the sky is blue ☃"
    assert tokenizer.encode(text) == [1, *SentencePieceProcessor(model_proto=file.getvalue()).encode(text)]
    assert tokenizer.decode(tokenizer.encode(text)) == f" {text}"
