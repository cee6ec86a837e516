"""Which draft a target gets, and what is said before anything large is downloaded."""

import json

import pytest

from core.conversation import as_messages
from core.models.spec import PairSpec, choose_models
from core.models.store import hub, prepare
from core.models.store.drafts import suggest_draft
from core.models.store.source import Source
from core.progress import silent
from tests.cli import draftrace
from tests.models import SMOL
from tests.tiny_models import write_model


@pytest.mark.parametrize(
    ("kind", "vocabulary", "parameters", "draft", "why"),
    [
        ("llama", 49_152, 1.7e9, SMOL, "the SmolLM2 family"),
        ("llama", 128_256, 8e9, "FastDraft-150M", "the Llama 3 family"),
        ("llama", 32_000, 7e9, SMOL, "no small public sibling"),
        ("qwen2", 152_064, 7.6e9, "Qwen2.5-0.5B", "the Qwen2 family"),
        ("qwen3", 151_936, 1.7e9, SMOL, "Qwen3-0.6B is too near the target's size"),
        ("smollm3", 128_256, 3e9, SMOL, "no small public sibling"),
        ("gpt2", 50_257, 124e6, "distilgpt2", "the GPT-2 family"),
        ("llama", 49_152, 135e6, "None", "about as small as the smallest drafts"),
    ],
)
def test_a_sibling_where_one_is_cheap_and_else_the_general_draft(tmp_path, kind, vocabulary, parameters, draft, why):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "vocab_size": vocabulary}))
    chosen, reason = suggest_draft(Source("someone/fine-tune", tmp_path, int(parameters), converted=False))
    assert draft in str(chosen)
    assert why in reason


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--draft", "Auto"], f"{SMOL} drafts for someone/big: Draftrace knows no small public sibling"),
        ([], f"Lookup drafts alone. The draft model to try is --draft {SMOL}: Draftrace knows no"),
    ],
)
def test_the_choice_is_explained_before_any_download(flags, said, tmp_path, model_hub, monkeypatch):
    def download(*_):
        raise prepare.UserError("The download began.")

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(prepare, "check_disk", lambda _: None)
    model_hub.add("someone/big", write_model(tmp_path / "big"), parameters=10**9)
    model_hub.add(SMOL, write_model(tmp_path / "small", "mistral"), parameters=10**8)
    ran = draftrace("race", "Hi", "--target", "someone/big", "--no-memory-check", *flags)
    assert ran.err.index(said) < ran.err.index("The download began.")
    assert any(file.startswith(SMOL) for file in model_hub.downloaded) == bool(flags)


def test_auto_in_the_environment_chooses_for_the_commands_own_target(tmp_path, model_hub, monkeypatch):
    monkeypatch.setenv("DRAFTRACE_DRAFT", "auto")
    assert draftrace("cache").code == 0
    ran = draftrace("race", "", "--target", write_model(tmp_path / "tiny"))
    assert ran.err.count("drafts for") == ran.err.count(f"Lookup drafts for {tmp_path}") == 1


@pytest.mark.slow
def test_the_large_pair_drafts_across_tokenizers_and_answers_without_thinking(empty_cache, monkeypatch):
    """With SmolLM3's real configuration, tokenizer and template, but none of its weights."""
    monkeypatch.setattr(prepare, "check_disk", lambda _: None)
    monkeypatch.setattr(prepare, "_carry_out", lambda plan, *_: plan.source)
    prepared = prepare.prepare_pair(PairSpec(*choose_models("large", None, None), check_memory=False), silent)
    tokenizer, messages = prepared.tokenizer, as_messages("Why?")
    assert (prepared.target.name, prepared.draft.name, prepared.notes) == ("HuggingFaceTB/SmolLM3-3B", SMOL, [])
    assert len(prepared.draft_tokenizer.token_bytes) == 49_152
    answering, thinking = (tokenizer.decode(tokenizer.encode_conversation(messages, think=on)) for on in (False, True))
    assert answering.endswith("Why?\nassistant\n<think>\n\n</think>\n")
    assert thinking.endswith("Why?\nassistant\n")
    assert tokenizer.conversation_note(messages, raw=False, think=True) is None
    assert "think changes nothing" in prepared.draft_tokenizer.conversation_note(messages, raw=False, think=True)
