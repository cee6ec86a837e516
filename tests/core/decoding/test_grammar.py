"""Under a grammar, speculation changes no token, and an answer that ends by itself is valid."""

import json
import random
import socket
from dataclasses import replace
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field
from scipy.stats import chisquare

from core import Record, Settings, UserError, generate, load_pair, race
from core.backends.base import MAX_WIDTH
from core.decoding.answer import Answer
from core.decoding.schema import MAX_SCHEMA, json_rule
from core.engine.request import Request
from core.models.costs import Costs
from core.models.tokenizer import Tokenizer
from tests import tiny_tokenizers
from tests.toy import (
    EOS,
    OTHER_EOS,
    VOCABULARY,
    ToyModel,
    answer_to,
    blend,
    byte_tokenizer,
    decode,
    random_logits,
    reciting,
    serve,
    toy_pair,
)

CHEAP = Costs(by_width=tuple(1 + 0.02 * extra for extra in range(MAX_WIDTH)), draft=0.05, draft_prefill=0.001)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Cat(Strict):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Strict):
    kind: Literal["dog"]
    tag: str = Field(pattern="^[A-C]{2}-[0-9]$")


class Home(Strict):
    name: str = Field(max_length=6)
    pets: list[Cat | Dog] = Field(max_length=2)
    favourite: Cat | Dog = Field(discriminator="kind")
    mood: Literal["café", "calm", "<eos>"]
    share: float | None = Field(gt=0, lt=1, multiple_of=0.25)
    is_open: bool


class Nest(Strict):
    inner: "Nest | None"


def noisy(seed, tokenizer=None, draft_size=None):
    """Neither model knows any JSON, so the grammar binds at every token."""
    size = len(tokenizer.token_bytes) + 3 if tokenizer else VOCABULARY
    logits = random_logits(seed, size, memory=1000)
    draft = blend(logits, random_logits(seed + 1, size), 0.4)
    pair = toy_pair(ToyModel(logits, size), ToyModel(lambda text: draft(text)[:draft_size], draft_size or size))
    if tokenizer:
        return replace(pair, costs=CHEAP, tokenizer=tokenizer, stop_tokens=frozenset([size - 1]))
    return replace(pair, costs=CHEAP, stop_tokens=frozenset([EOS, OTHER_EOS][: 1 + seed % 2]))


def text_of(answer):
    return "".join(answer.transcript.pieces)


@pytest.mark.parametrize("seed", range(24))
def test_any_drafting_gives_the_plain_text_and_guesses_nothing_forbidden(seed):
    chance, model = random.Random(seed), [Home, Home, Nest][seed % 3]
    pair = noisy(seed, draft_size=chance.choice([None, 256]))
    pair.target.can_branch = pair.draft.can_branch = seed % 6 > 0
    settings = {"schema": model, "seed": seed, "temperature": chance.choice([0, 1]), "max_new_tokens": 400}
    settings |= chance.choice([{}, {"top_k": 3, "min_p": 0.1}, {"presence_penalty": 1, "logit_bias": {EOS: 100}}])
    plain, _ = decode(pair, [1], False, **settings)
    assert plain.finish_reason == "eos" and model.model_validate_json(text_of(plain))
    how = chance.choice([{}, {}, {"k": 5}, {"shape": "chain"}, {"drafter": "lookup"}, {"drafter": "grammar"}])
    prediction = chance.choice(["", text_of(plain)[:20] + "}{<eos>" + text_of(plain)[25:] + "more"])
    answer, steps = decode(pair, [1], prediction=prediction, **settings, **how)
    assert answer.output_ids == plain.output_ids and len(steps) < 0.6 * len(plain.output_ids)
    done, fresh = [1], Answer(pair, answer.prompt, answer.settings).grammar
    for step in steps:
        assert all(
            fresh.allowed(done + [each.token for each in guess.path[:-1]])[guess.token] for guess in step.guesses
        )
        done += step.tokens


@pytest.mark.parametrize("make", [tiny_tokenizers.byte_level, tiny_tokenizers.word_marks])
def test_so_it_does_where_tokens_span_the_grammars_parts(make):
    tokenizer = Tokenizer(make())
    for seed in range(3):
        pair = noisy(seed, tokenizer)
        plain, drafted = (
            generate(pair, "x", schema=Home, temperature=1, seed=seed, drafter=drafter, max_new_tokens=400)
            for drafter in ("none", "auto")
        )
        assert plain == drafted and Home.model_validate_json(plain.text)


@pytest.mark.parametrize("kernels", ["standard", "fused"])
def test_so_it_does_on_real_kernels(qwen, kernels):
    record = race(load_pair(**qwen, kernels=kernels), "x", schema=Cat, temperature=1)
    assert record.identical and Cat.model_validate_json(record.speculative.text) and record.speculative.accepted > 10


def test_so_it_does_with_a_draft_of_another_tokenizer():
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(20, template=None))
    size = len(tokenizer.token_bytes)
    pair = replace(noisy(0), draft=ToyModel(random_logits(2, size), size), draft_tokenizer=tokenizer)
    record = race(pair, "x", schema=Home, temperature=1, max_new_tokens=400)
    assert record.identical and Home.model_validate_json(record.speculative.text) and pair.draft.passes


def test_a_guess_that_breaks_the_matcher_ends_only_its_branch():
    grammar = answer_to(noisy(0), [1], Settings(schema={"const": 7})).grammar
    assert np.flatnonzero(grammar.allowed([1, *b"x"])).tolist() == [EOS]
    assert np.flatnonzero(grammar.allowed([1])).tolist() == [*b"7"]


def test_neighbours_in_a_batch_keep_their_own_grammars_even_when_preempted():
    pair = noisy(0)
    pair.target.pool = type(pair.target.pool)(320, 0)
    asked = [{"schema": each, "seed": seed} for seed, each in enumerate([Home, None, Nest, Home, Home, Home])]
    answers = [answer_to(pair, "x", Settings(temperature=1, max_new_tokens=200, **each)) for each in asked]
    serve(*(Request(pair, answer, "auto") for answer in answers))
    assert any(max(rows) == MAX_WIDTH for rows in pair.target.passes)  # an answer was recomputed
    for answer, settings in zip(answers, asked, strict=True):
        alone = generate(pair, "x", temperature=1, max_new_tokens=200, drafter="none", **settings)
        assert answer.output_ids == alone.token_ids


@pytest.mark.parametrize("k", ["auto", 16])
def test_forced_tokens_are_certain_and_cost_no_draft_pass(k):
    pair, schema = noisy(0), {"const": {"the key": "its value"}}
    record = race(pair, "x", schema=schema, k=k)
    guesses = [guess for step in record.speculative.steps for guess in step.guesses]
    assert json.loads(record.speculative.text) == schema["const"] and record.identical
    assert {(guess.source, guess.chance) for guess in guesses} == {("grammar", 1)}
    assert record.speculative.target_passes <= 3 and not pair.draft.passes
    assert Record.from_json(record.to_json()) == record and record.settings.schema == schema


def test_the_draft_passes_over_forced_tokens_to_guess_what_follows():
    schema = {"properties": {name * 6: {"type": "boolean"} for name in "ab"}, "required": ["a" * 6, "b" * 6]}
    logits = reciting(b'{"aaaaaa": true, "bbbbbb": false}', 1)
    pair = replace(toy_pair(ToyModel(logits), ToyModel(logits)), costs=CHEAP)
    answer, steps = decode(pair, [1], schema=schema)
    assert json.loads(text_of(answer)) == {"aaaaaa": True, "bbbbbb": False}
    assert len(steps) == 2 and len(pair.draft.passes) == 2


def test_every_cap_cuts_as_plain_decoding_does_and_says_so():
    pair = noisy(2)
    whole = generate(pair, "x", schema=Cat, drafter="none")
    for cap in range(1, len(whole.token_ids)):
        cut = generate(pair, "x", schema=Cat, max_new_tokens=cap)
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:cap], "length")


@pytest.mark.parametrize("k", ["auto", 4])
def test_rejection_sampling_follows_the_masked_target(k):
    target, draft = np.zeros(VOCABULARY), np.zeros(VOCABULARY)
    target[[*b"abcz"]], draft[[*b"abcz"]] = [0, 1, 2, 9], [2, 1, 0, 9]
    pair = replace(toy_pair(ToyModel(lambda _: target), ToyModel(lambda _: draft)), costs=CHEAP)
    schema = {"type": "string", "pattern": "^(-[abc]){200}$"}
    text = generate(pair, "x", schema=schema, rule="rejection", temperature=1, k=k, seed=0, max_new_tokens=500).text
    assert (
        chisquare([text.count(each) for each in "abc"], 200 * np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum()).pvalue > 0.01
    )


def thinking(script, ending=""):
    def template(chat, enable_thinking, **_):
        return chat[-1]["content"] + ending * enable_thinking

    pretrained = SimpleNamespace(
        backend_tokenizer=byte_tokenizer(), chat_template="</think>", apply_chat_template=template
    )
    logits = reciting(script.encode(), 1 + len(ending))
    return replace(toy_pair(ToyModel(logits), ToyModel(logits)), tokenizer=Tokenizer(pretrained), costs=CHEAP)


@pytest.mark.parametrize("drafter", ["none", "auto"])
@pytest.mark.parametrize(
    ("script", "ending", "think", "text"),
    [
        ("<think>{ok</think>\n\nno", "", True, "<think>{ok</think>\n\n[7]"),
        ("ok</think>[no", "<think>\n", True, "ok</think>[7]"),
        ("no", "<think></think>\n", True, "[7]"),
        ("<think>ok</think>", "", False, "[7]"),
    ],
    ids=["opened by the model", "by the template", "closed by it", "off"],
)
def test_thinking_comes_first_and_the_grammar_holds_from_the_next_token(script, ending, think, text, drafter):
    answer = generate(thinking(script, ending), "x", schema={"const": [7]}, think=think, drafter=drafter)
    assert (answer.text, answer.finish_reason) == (text, "eos")


@pytest.mark.parametrize("drafter", ["none", "auto"])
def test_a_grammar_may_leave_text_free_until_a_call_begins(drafter):
    lark = f'start: TEXT | opening {json_rule({"const": [7]})} "</c>"\nopening[lazy]: TEXT "<c>"\nTEXT: /(?s:.*)/'
    for script, text in (("Hi <b>", "Hi <b>"), ("Hi <c>no", "Hi <c>[7]</c>")):
        pair = thinking(script)
        answer = Answer(pair, pair.encode_prompt("x", Settings()), Settings(), grammar=lark)
        serve(Request(pair, answer, drafter))
        assert (text_of(answer), answer.finish_reason) == (text, "eos")


def test_the_models_own_settings_and_ignore_eos_give_way_to_the_grammar():
    config = {"stop_strings": ["]"], "suppress_tokens": [ord("7")], "min_new_tokens": 9}
    answer = generate(replace(noisy(0), generation_config=config), "x", schema={"const": [7]}, ignore_eos=True)
    assert (answer.text, answer.finish_reason) == ("[7]", "eos")


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "holds"),
    [
        (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2}, lambda value: value == 2),
        ({"$schema": "http://json-schema.org/schema#", "enum": ["a", 1]}, lambda value: value in ("a", 1)),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, lambda value: abs(value) < 2**63),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5, "multipleOf": 0.5}, lambda value: value == 0.5),
        ({"type": "array", "uniqueItems": False, "maxItems": 0}, lambda value: value == []),
        ({"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0}, lambda value: value == {}),
        ({"properties": {"not": {"const": 1}}, "required": ["not"]}, lambda value: value == {"not": 1}),
        ({"type": "string", "format": "ipv4"}, lambda value: max(map(int, value.split("."))) < 256),
    ],
)
def test_schemas_as_other_tools_write_them(schema, holds):
    for seed in range(3):
        assert holds(json.loads(generate(noisy(seed), "x", schema=json.dumps(schema), temperature=1, seed=seed).text))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (DRAFT_4 | {"if": {"type": "string"}, "then": {"minLength": 3}}, '"if", "then"'),
        ({"x-guidance": {"lenient": True}, "not": {}}, '"not"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf may overlap"),
        ({"type": "string", "pattern": "^(?!a).*$"}, "pattern .* look-around"),
        ({"type": "string", "pattern": r"\bcat"}, "in a pattern"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, r"\$ref leads nowhere"),
        ({"$ref": "#"}, "nothing satisfies it"),
        ({"description": "a" * MAX_SCHEMA}, "up to 100,000 characters"),
        ('{"a":' * 5000 + "1" + "}" * 5000, "must be a JSON Schema"),
        ("[1]", "must be a JSON Schema"),
        ({"const": {1, 2}}, "must be a JSON Schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_pass(schema, message):
    pair = noisy(0)
    with pytest.raises(UserError, match=message) as refusal:
        generate(pair, "x", schema=schema)
    assert str(refusal.value).startswith("schema ") and len(str(refusal.value)) < 400 and not pair.target.passes


def test_a_ref_is_never_fetched(tmp_path):
    (tmp_path / "part.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/part.json", (tmp_path / "part.json").as_uri()):
            with pytest.raises(UserError, match=r"\$ref points outside"):
                json_rule({"$ref": address})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
