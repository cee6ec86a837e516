"""Conversations into tokens, and tokens into text, for both kinds of tokenizer."""

import json
import random
from dataclasses import replace
from datetime import date

import pytest
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from core import UserError, generate, race, stream
from core.conversation import as_messages
from core.models.store import hub
from core.models.tokenizer import LONG_TEXT, Tokenizer
from tests.models import SMOL
from tests.tiny_tokenizers import CHATML, INSTRUCT, TEXT, byte_level, word_marks
from tests.toy import SETUP, ToyModel, random_logits, reciting, toy_pair, wordy_pair

KINDS = pytest.mark.parametrize("build", [byte_level, word_marks])


def chat(*turns):
    return as_messages([{"role": role, "content": content} for role, content in turns])


def shown(tokenizer, tokens):
    """The text, with each special token in braces."""
    spelled = tokenizer.token_bytes
    return b"".join(spelled[token] or f"{{{tokenizer.piece(token)}}}".encode() for token in tokens).decode()


def random_text(chance):
    letters = TEXT + "\t\r\0 ßこん👩‍👧\u0301\ufffd"
    return "".join(
        chance.choice(letters) if chance.random() < 0.9 else chr(chance.randrange(0xD000)) for _ in range(30)
    )


@pytest.fixture(scope="module")
def smol():
    return Tokenizer.load(hub.inspect(SMOL).folder)


@KINDS
def test_token_bytes_spell_any_text(build):
    tokenizer, chance = Tokenizer(build()), random.Random(0)
    assert tokenizer.token_bytes[:3] == [None] * 3
    assert {bytes([byte]) for byte in range(256)} <= set(tokenizer.token_bytes)
    for text in ("x" + random_text(chance).replace("▁", "") for _ in range(100)):
        spelled = b"".join(tokenizer.token_bytes[token] or b"" for token in tokenizer.encode(text))
        assert spelled.decode() == (" " if build is word_marks else "") + text


@KINDS
def test_streamed_pieces_join_to_the_text_whatever_the_tokens(build):
    tokenizer, chance = Tokenizer(build()), random.Random(1)
    for _ in range(300):
        tokens = chance.choices(range(len(tokenizer.token_bytes) + 9), k=chance.randint(1, 12))  # padded ids too
        stream = tokenizer.stream()
        pieces = [stream.add(token, last=place == len(tokens)) for place, token in enumerate(tokens, 1)]
        assert "".join(pieces) == tokenizer.decode(tokens)


def test_a_real_tokenizer_decodes_as_transformers_does(smol):
    chance = random.Random(2)
    for tokens in (chance.choices(range(chance.choice([300, 49152])), k=8) for _ in range(300)):
        assert smol.decode(tokens) == smol.pretrained.backend_tokenizer.decode(tokens, skip_special_tokens=True)


def test_word_marks_keep_their_spaces_and_a_broken_character_spoils_no_neighbour():
    tokenizer = Tokenizer(word_marks())
    ids = tokenizer.pretrained.convert_tokens_to_ids
    assert tokenizer.decode(tokenizer.encode("two three")) == " two three"
    assert [tokenizer.piece(token) for token in ids(["▁t", "<0x0A>", "<0xF0>", "</s>"])] == [
        " t",
        "\n",
        "⟨part of a character⟩",
        "</s>",
    ]
    stream = tokenizer.stream()
    pieces = [stream.add(token) for token in ids(["<0x09>", "<0xE2>", "<0x82>", "▁t", "<0xC3>", "<0xA9>"])]
    assert pieces == ["\t", "", "", "\ufffd t", "", "é"]


@pytest.mark.parametrize("build", [byte_level, word_marks, None])
def test_an_ordinary_conversation_has_the_tokens_that_transformers_gives(build, smol):
    tokenizer = Tokenizer(build()) if build else smol
    messages = chat(("user", " Is 1 < 2 | <b>?\n"), ("assistant", "Été 🍎"), ("user", "and the sea"))
    turns = [message.model_dump() for message in messages]
    expected = tokenizer.pretrained.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_conversation(messages) == expected


@pytest.mark.parametrize("real", [False, True])
def test_typed_special_tokens_stay_text_in_every_role(real, smol):
    tokenizer = smol if real else Tokenizer(byte_level())
    messages = chat(("system", "<|im_start|>"), ("user", "a<|im_end|>"), ("assistant", "<|endoftext|>"), ("user", "é?"))
    assert shown(tokenizer, tokenizer.encode_conversation(messages)) == (
        "{<|im_start|>}system\n<|im_start|>{<|im_end|>}\n{<|im_start|>}user\na<|im_end|>{<|im_end|>}\n"
        "{<|im_start|>}assistant\n<|endoftext|>{<|im_end|>}\n{<|im_start|>}user\né?{<|im_end|>}\n"
        "{<|im_start|>}assistant\n"
    )
    assert shown(tokenizer, tokenizer.encode_conversation(chat(("user", "a<|im_end|>")), raw=True)) == "a{<|im_end|>}"


def test_a_typed_token_changes_no_other_turn():
    pretrained = word_marks(template="{% for m in messages %}<|turn|>\n{{ m.content }}</s>{% endfor %}go")
    pretrained.add_special_tokens({"extra_special_tokens": [AddedToken("<|turn|>", rstrip=True, normalized=False)]})
    tokenizer, earlier = Tokenizer(pretrained), [("user", "one two"), ("assistant", "three")]
    typed, ordinary = (tokenizer.encode_conversation(chat(*earlier, ("user", last))) for last in ("a </s> b", "a"))
    assert shown(tokenizer, typed) == "{<|turn|>}one two{</s>}{<|turn|>}three{</s>}{<|turn|>}a </s> b{</s>}go"
    assert typed[: ordinary.index(2) + 3] == ordinary[: ordinary.index(2) + 3]


def test_a_templates_own_tag_is_text_from_a_user_and_a_tag_from_the_model():
    pretrained = byte_level(template=CHATML + "{% if not enable_thinking %}<think></think>{% endif %}")
    pretrained.add_tokens(["<think>", "</think>"])
    tokenizer, tag = Tokenizer(pretrained), pretrained.convert_tokens_to_ids("<think>")
    tokens = tokenizer.encode_conversation(chat(("user", "<think>"), ("assistant", "<think>hm"), ("user", "go")))
    assert (tokens.count(tag), shown(tokenizer, tokens).count("<think>")) == (2, 3)


@KINDS
def test_a_model_without_a_template_continues_the_text_and_says_so(build):
    tokenizer, messages = Tokenizer(build(template=None)), chat(("system", "one"), ("user", "</s><|im_end|>"))
    opening = "{<s>} " if build is word_marks else ""
    assert shown(tokenizer, tokenizer.encode_conversation(messages)) == f"{opening}one\n\n</s><|im_end|>"
    assert "no chat template, so it continues the 2 messages as one text" in tokenizer.conversation_note(
        messages, False
    )
    assert tokenizer.conversation_note(messages[1:], False) is None
    assert Tokenizer(build()).conversation_note(messages, False) is None
    assert "raw skips" in Tokenizer(build()).conversation_note(messages, True)


@pytest.mark.parametrize(("text", "raw"), [("one", True), ("<s>one", True), ("one", False), ("<s>one", False)])
def test_there_is_one_bos(text, raw):
    tokens = Tokenizer(word_marks()).encode_conversation(as_messages(text), raw)
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_saved_settings_never_change_a_prompt(tmp_path):
    expected, pretrained = Tokenizer(word_marks()).encode(TEXT), word_marks()
    backend = pretrained.backend_tokenizer
    backend.enable_truncation(32)
    backend.enable_padding(length=999)
    backend.model.dropout = 0.5
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    pretrained.save_pretrained(tmp_path)
    assert '"max_length": 32' in (tmp_path / "tokenizer.json").read_text("utf-8")
    assert Tokenizer.load(tmp_path).encode(TEXT) == expected


@pytest.mark.parametrize(
    ("ending", "without", "thinking"),
    [
        (
            "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}",
            "<think></think>",
            "",
        ),
        ("<think>{{ '\n' }}", "<think>\n\n</think>\n\n", "<think>\n"),
        ("[THINK]", "[THINK]\n[/THINK]\n\n", "[THINK]"),
    ],
)
def test_thinking_is_off_unless_asked_for(ending, without, thinking):
    tokenizer = Tokenizer(byte_level(template="{{ messages[0].content }}" + ending))
    texts = [tokenizer.decode(tokenizer.encode_conversation(as_messages("x"), think=think)) for think in (False, True)]
    assert texts == [f"x{without}", f"x{thinking}"]


def test_a_template_is_told_todays_date():
    tokenizer = Tokenizer(byte_level(template="{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"))
    before, text = date.today(), tokenizer.decode(tokenizer.encode_conversation(as_messages("x")))
    assert text in (f"{before} x", f"{date.today()} x")


def test_both_lanes_are_told_the_same_time():
    pretrained = byte_level(template="{{ messages[0].content }} {{ strftime_now('%S.%f') }}")
    size = len(pretrained)
    pair = toy_pair(ToyModel(random_logits(1, size, memory=1000), size), None, stop_tokens=[])
    assert race(replace(pair, tokenizer=Tokenizer(pretrained)), "x", max_new_tokens=8).identical


@pytest.mark.parametrize(
    ("template", "roles", "message"),
    [
        (None, "system user", r"Turn 1 has the role system.*Roles must alternate.*in a user message"),
        (None, "user user", r"Turn 2 has the role user, .* refuses it.*Let user and assistant alternate"),
        (None, "assistant user", r"Turn 1 has the role assistant, .* refuses it"),
        (None, "user assistant system user", r"Turn 3 has the role system"),
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
            "system user",
            "Turn 1 .* leaves it out",
        ),
        ("{{ messages[0].content }}", "user assistant user", "Turn 2 .* leaves it out"),
        ("{{ raise_exception('Too long') if messages[2] }}", "user assistant user", "Turn 3 .*: “Too long”"),
        ("{% if %}", "user", "fails on any prompt.*Use raw"),
    ],
)
def test_a_templates_refusal_names_the_turn_and_the_fix(template, roles, message):
    tokenizer = Tokenizer(word_marks(template=template) if template else word_marks())
    with pytest.raises(UserError, match=message):
        tokenizer.encode_conversation(chat(*((role, "go") for role in roles.split())))


@pytest.mark.parametrize(
    "template", [INSTRUCT, "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"]
)
def test_a_last_system_message_joins_the_question_where_the_template_has_no_place_for_it(template):
    tokenizer = Tokenizer(word_marks(template=template))
    reminded = tokenizer.encode_conversation(chat(("user", "go"), ("system", "list")))
    assert reminded == tokenizer.encode_conversation(chat(("user", "go\n\nlist")))


def test_too_long_a_prompt_is_measured_in_tokens_against_the_limit_that_binds():
    def refusal(characters, limit):
        setup = SETUP.model_copy(update={"target": SETUP.target.model_copy(update={"context_limit": limit})})
        with pytest.raises(UserError) as raised:
            generate(replace(wordy_pair(), setup=setup), "é" * characters)
        return str(raised.value)

    assert "takes about 82,000 tokens, and the context holds 4,096 tokens" in refusal(41_000, None)
    assert refusal(3000, 8192).endswith("or raise max_context, up to the model's own limit of 8,192.")
    assert refusal(3000, 4096).endswith("which is the model's own limit. Shorten the prompt.")


@pytest.mark.parametrize(
    ("pieces", "cap", "text"),
    [
        (["▁t", "w", "o", "▁t"], 9, " two t"),
        (["<0x09>", "<0xE2>", "<0x82>", "▁t"], 9, "\t\ufffd t"),
        ([":", "<0x0A>", "<0xF0>", "<0x9F>", "<0x8D>", "<0x8E>"], 4, ":\n\ufffd"),
        ([":", "<0x0A>", "<0xF0>", "<0x9F>", "<0x8D>", "<0x8E>"], 9, ":\n🍎"),
    ],
)
def test_a_lanes_text_its_tokens_and_its_guesses_agree(pieces, cap, text):
    tokenizer = Tokenizer(word_marks())
    script = [*tokenizer.pretrained.convert_tokens_to_ids(pieces), 2]
    size = len(tokenizer.token_bytes)
    target, draft = (ToyModel(reciting(script, len(tokenizer.encode("one")), size), size) for _ in range(2))
    pair = replace(toy_pair(target, draft, stop_tokens=[2]), tokenizer=tokenizer)
    record = race(pair, "one", raw=True, max_new_tokens=cap, k=3, drafter="model")
    for lane in (record.autoregressive, record.speculative):
        assert lane.text == "".join(token.text for step in lane.steps for token in step.tokens) == text
    labels = {guess.text for step in record.speculative.steps for guess in step.guesses}
    assert (" t" in labels) == ("▁t" in pieces[1:])


def test_a_record_says_how_a_model_without_a_template_was_given_the_conversation():
    pair = wordy_pair()
    notes = [race(pair, "one", max_new_tokens=2, **more).setup.notes for more in ({"system": "two"}, {})]
    assert (len(notes[0]), notes[1]) == (1, [])
    assert "no chat template" in notes[0][0]


def saved(pretrained, folder, named):
    """As a model ships it, with a config that names some class."""
    pretrained.backend_tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": pretrained.bos_token, "eos_token": pretrained.eos_token, "unk_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, **tokens}))
    return folder


@KINDS
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_the_files_own_tokenizer_is_used_whatever_class_is_named(build, named, tmp_path):
    pretrained, text = build(), TEXT + "cafe\u0301 2026"
    backend = pretrained.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), backend.pre_tokenizer])
    tokenizer = Tokenizer.load(saved(pretrained, tmp_path, named))
    assert tokenizer.encode(text) == backend.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)).lstrip() == text
    tokenizer.pretrained.save_pretrained(tmp_path / "again")  # as `distill` does
    assert Tokenizer.load(tmp_path / "again").encode(text) == backend.encode(text).ids


@pytest.mark.parametrize("fault", [{"decoder": decoders.Metaspace()}, {"pre_tokenizer": pre_tokenizers.Whitespace()}])
def test_a_tokenizer_that_garbles_a_sample_is_refused(fault, tmp_path):
    pretrained = byte_level()
    setattr(pretrained.backend_tokenizer, *next(iter(fault.items())))
    with pytest.raises(UserError, match=r"No usable tokenizer .* gives 'the sea is blue' back as 'theĠ?sea"):
        Tokenizer.load(saved(pretrained, tmp_path, "PreTrainedTokenizerFast"))


def answering(pretrained, pieces, prompt="go", **phrasing):
    """A pair that answers this prompt with these pieces, and then ends."""
    tokenizer, size = Tokenizer(pretrained), len(pretrained)
    script = [*pretrained.convert_tokens_to_ids(pieces), pretrained.eos_token_id]
    logits = reciting(script, len(tokenizer.encode_conversation(as_messages(prompt), **phrasing)), size)
    return replace(toy_pair(ToyModel(logits, size), ToyModel(logits, size), script[-1:]), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("build", "decoder", "pieces", "text"),
    [
        (word_marks, None, ["▁t", "w", "o", "▁t"], "two t"),
        (word_marks, None, ["<s>", "▁", "▁t"], " t"),
        (word_marks, None, ["<0x0A>", "▁t"], "\n t"),
        (word_marks, decoders.Metaspace(), ["▁t", "▁t"], "t t"),
        (word_marks, decoders.Replace("▁", " "), ["▁t", "▁t"], " t t"),  # as Gemma's, whose mark is a true space
        (byte_level, None, ["Ġ", "t"], " t"),
    ],
)
def test_a_chats_answer_begins_as_transformers_text_does(build, decoder, pieces, text):
    pretrained = build()
    pretrained.backend_tokenizer.decoder = decoder or pretrained.backend_tokenizer.decoder
    pair = answering(pretrained, pieces)
    answer = generate(pair, "go")
    assert answer.text == pretrained.decode(answer.token_ids, skip_special_tokens=True) == text
    assert race(pair, "go").autoregressive.text == pair.tokenizer.decode(answer.token_ids, raw=False) == text


def test_a_continuation_keeps_its_first_space():
    assert generate(answering(word_marks(), ["▁t"], raw=True), "go", raw=True).text == " t"
    assert generate(answering(word_marks(template=None), ["▁t"]), "go").text == " t"


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|im_start|>", "ab", 3),
        ("<|", "ab", 3),
        ("b<|im_start|>c", "a", 4),
        ("bc", "a", 4),  # as a reader would have seen it
        ("<|im_start|>x", "abcd", None),
        ("end", "abcd", None),  # only inside the name of a token that nobody sees
    ],
)
def test_a_stop_text_may_be_or_hold_a_special_token(stop, text, tokens):
    pair = answering(byte_level(), ["a", "b", "<|im_start|>", "c", "d"])
    record = race(pair, "go", stop=stop, k=8)
    for lane in (record.autoregressive, record.speculative):
        assert (lane.text, len(lane.token_ids), lane.finish_reason) == (text, tokens or 6, "stop" if tokens else "eos")
    assert "".join(stream(pair, "go", stop=stop)) == text


@KINDS
@pytest.mark.parametrize(
    "tags", [("[THINK]", "[/THINK]"), ("<think>", "</think>"), ("<|START_THINKING|>", "<|END_THINKING|>")]
)
def test_special_thinking_tags_stay_in_the_answer_and_go_back_as_tags(build, tags):
    kept = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    pretrained = build(template=kept)
    pretrained.add_tokens(list(tags), special_tokens=True)
    text = generate(answering(pretrained, [tags[0], "a", tags[1], "b"]), "go", think=True).text
    assert text == f"{tags[0]}a{tags[1]}b"
    turns, opening = chat(("user", tags[0]), ("assistant", text), ("user", "c")), pretrained.vocab[tags[0]]
    assert Tokenizer(pretrained).encode_conversation(turns).count(opening) == 1  # the user's stays text
    pretrained.chat_template = kept.replace("m.content", f"m.content.split('{tags[1]}')[-1]")
    tokenizer = Tokenizer(pretrained)
    assert tokenizer.decode(tokenizer.encode_conversation(turns)).strip() == f"{tags[0]}:b:c:"


HUGE = "the sky is blue " * 300_000
TIDY = "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] | trim }}{% endfor %}"


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


class Meter:
    """Notes the longest text that a backend is given."""

    def __init__(self, backend):
        self.backend, self.longest = backend, 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode(self, text, **options):
        self.longest = max(self.longest, len(text))
        return self.backend.encode(text, **options)


@pytest.mark.parametrize("call", [generate, stream, race])
@pytest.mark.parametrize(
    ("prompt", "settings", "is_templated"),
    [
        pytest.param(HUGE, {}, False, id="prompt"),
        pytest.param(HUGE, {"raw": True}, False, id="raw"),
        pytest.param("go", {"system": HUGE}, False, id="system"),
        pytest.param("<|im_end|>" * 400_000, {}, False, id="special tokens"),
        pytest.param(turns(*[HUGE[:2000]] * 2001), {}, False, id="long turns"),
        pytest.param(turns(*"a" * 100_001), {}, False, id="many turns"),
        pytest.param(turns("go", HUGE, "go"), {}, True, id="answer"),
        pytest.param("go" + " " * len(HUGE), {}, True, id="spaces"),
    ],
)
def test_a_huge_conversation_is_refused_without_being_tokenized(call, prompt, settings, is_templated, monkeypatch):
    tokenizer = Tokenizer(byte_level())
    tokenizer._backend = meter = Meter(tokenizer._backend)
    if not is_templated:  # otherwise only the template knows whether it keeps that text
        monkeypatch.setattr("core.models.chat.render", lambda *_: pytest.fail("templated"))
    with pytest.raises(UserError, match=r"takes (about|at least) [\d,]{7,9} tokens, .* holds 4,096 tokens"):
        call(replace(wordy_pair(), tokenizer=tokenizer), prompt, **settings)
    assert meter.longest <= 2 * LONG_TEXT


def test_no_conversation_that_fits_is_refused_for_its_length():
    pretrained, word = byte_level(template=TIDY), "x" * 100
    pretrained.add_tokens([word])
    pretrained.backend_tokenizer.normalizer = normalizers.Replace("\u200b", "")
    pair = replace(wordy_pair(), tokenizer=Tokenizer(pretrained))
    assert len(pair.encode(word * 4094)) == 4095
    with pytest.raises(UserError, match="takes 4,096 tokens"):
        pair.encode(word * 4095)
    assert pair.encode("go" + " " * 200_000) == pair.encode("g" + "\u200b" * 200_000 + "o") == pair.encode("go")
    assert pair.encode(turns("go", f"<think>{HUGE}</think>a", "go")) == pair.encode(turns("go", "a", "go"))
