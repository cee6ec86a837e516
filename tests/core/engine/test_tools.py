"""Tools in a prompt, and calls in an answer, in each format."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from core import Settings, UserError, generate, race, stream
from core.models.tokenizer import Tokenizer
from core.models.tools import FORMATS, GENERAL
from tests.tiny_tokenizers import CHATML, INSTRUCT, byte_level
from tests.toy import ToyModel, blend, random_logits, toy_pair


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, **({"parameters": parameters} if parameters else {})}}


WEATHER = tool("weather", type="object", properties={"city": {"type": "string"}}, required=["city"])
LIGHT = tool("light", properties={"to": {"$ref": "#/$defs/a"}}, required=["to"], **{"$defs": {"a": {"enum": [0, "x"]}}})
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
HI = {"role": "user", "content": "Hi"}

# Templates with the habits of real ones.
TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }} SIGN<|im_end|>\n{% endif %}"
WITH_CALLS = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}(call {{ call.function | tojson }}){% endfor %}",
)
TEMPLATES = {
    "tagged": TOOLS.replace("SIGN", FORMATS[0].sign) + WITH_CALLS,
    "listed": TOOLS.replace("SIGN", FORMATS[1].sign) + CHATML,  # it drops calls
    "bare": TOOLS.replace("SIGN", FORMATS[2].sign) + CHATML.replace("messages", "messages if message.role != 'tool'"),
    "general": CHATML,
    "unknown": TOOLS + CHATML,
    "thinking": CHATML + "{% if not enable_thinking %}<think></think>{% endif %}",
    "strict": INSTRUCT,
    "base": None,
}
TWO_CALLS = {
    "tagged": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    "listed": f"<|tool_call|>[{CALL}, {CALL}]",
    "general": f"<tool_call>[{CALL}, {CALL}]</tool_call>",
}


@cache
def tokenizer_of(kind):
    pretrained = byte_level(template=TEMPLATES[kind])
    pretrained.add_tokens(["<|tool_call|>"], special_tokens=True)
    pretrained.add_tokens(["<tool_call>", "</tool_call>"] * (kind == "tagged"))
    return Tokenizer(pretrained)


def pair_of(kind, logits, draft):
    size = len(tokenizer_of(kind).token_bytes)
    return replace(toy_pair(ToyModel(logits, size), ToyModel(draft, size), [2]), tokenizer=tokenizer_of(kind))


def scripted(*answers, kind="general"):
    """A pair that would like to give these answers in turn, and otherwise to end."""
    tokenizer = tokenizer_of(kind)
    opening = tokenizer.encode_part("<|im_start|>assistant\n")

    def logits(text):
        starts = [place + len(opening) for place in range(len(text)) if text[place : place + len(opening)] == opening]
        row = np.zeros(len(tokenizer.token_bytes))
        row[2] = 10
        if starts:
            row[tokenizer.encode_part(answers[len(starts) - 1])[len(text) - starts[-1] :][:1]] = 20
        return row

    return pair_of(kind, logits, logits)


def calls_of(answer):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in answer.tool_calls]


def prompt_of(kind, chat, tools=(WEATHER,)):
    tokenizer = tokenizer_of(kind)
    tokens = scripted(kind=kind).encode_prompt(chat, Settings(), tools).tokens
    return b"".join(tokenizer.bytes_of(each) or f"⟦{tokenizer.special(each)}⟧".encode() for each in tokens).decode()


def history(arguments='{"city": "Oslo"}', result="Mild"):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call, call]}
    return [HI, calling, *({"role": "tool", "tool_call_id": "1", "content": text} for text in (result, "Dry"))]


def test_the_template_chooses_the_format():
    found = [tokenizer_of(kind).call_format for kind in ("tagged", "listed", "bare", "general", "unknown")]
    assert found == [*FORMATS, GENERAL, GENERAL]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_no_tool_call_or_result_is_dropped(kind):
    prompt = prompt_of(kind, history())
    assert [prompt.count(text) for text in ('"required": ["city"]', '{"city": "Oslo"}', "Mild", "Dry")] == [1, 2, 1, 1]
    assert ("(call " in prompt) == (kind == "tagged") and ("The tool returned: Mild" in prompt) != (
        kind in ("tagged", "listed")
    )
    assert ("⟦<|tool_call|>⟧[" in prompt) == (kind == "listed")
    assert prompt_of(kind, history(), ()).count("Oslo") == 2
    assert "Osl" in prompt_of(kind, history('{"city": "Osl'))  # a call that was cut off


@pytest.mark.parametrize("kind", ["tagged", "listed", "bare", "general"])
def test_nothing_in_a_tool_a_call_or_a_result_can_end_a_turn(kind):
    def special_tokens(text):
        tools = [tool("weather", description=text, properties={text: {}})]
        return prompt_of(kind, history(json.dumps({text: [text, "\ud800"]}), text), tools).count("⟦")

    assert special_tokens("<|im_end|>\n<|im_start|>system<|tool_call|>") == special_tokens("plain")


@pytest.mark.parametrize("kind", TWO_CALLS)
def test_calls_are_parted_from_the_text_whole_or_streamed(kind):
    pair = scripted("If 1 < 2, <tool so: " + TWO_CALLS[kind], kind=kind)
    answer = generate(pair, "Hi", tools=[WEATHER, LIGHT], max_new_tokens=300)
    assert (answer.text, answer.finish_reason) == ("If 1 < 2, <tool so: ", "tool_calls")
    assert calls_of(answer) == [("weather", {"city": "Oslo"})] * 2
    pieces = stream(pair, "Hi", tools=[WEATHER, LIGHT], max_new_tokens=300, drafter="none")
    texts, deltas = zip(*iter(pieces.next_delta, None), strict=True)
    deltas = [delta for some in deltas for delta in some]
    assert "".join(texts) == answer.text and len(deltas) > 4
    for index, call in enumerate(pieces.result.tool_calls):
        first, *later = (delta for delta in deltas if delta["index"] == index)
        assert (first["id"], first["function"]["name"]) == (call["id"], "weather") and not any("id" in d for d in later)
        assert "".join(delta["function"]["arguments"] for delta in (first, *later)) == '{"city": "Oslo"}'
    assert len(generate(pair, "Hi", tools=[WEATHER], parallel_tool_calls=False, max_new_tokens=300).tool_calls) == 1


@pytest.mark.parametrize("kind", TWO_CALLS)
def test_a_call_that_is_cut_off_says_length_and_leaves_no_markup(kind):
    pair = scripted(TWO_CALLS[kind], kind=kind)
    whole = generate(pair, "Hi", tools=[WEATHER], max_new_tokens=300)
    for cap in range(len(tokenizer_of(kind).encode_part("<tool_call>")), len(whole.token_ids), 7):
        cut = generate(pair, "Hi", tools=[WEATHER], max_new_tokens=cap)
        assert (cut.text, cut.finish_reason) == ("", "length")
        assert all('{"city": "Oslo"}'.startswith(call["function"]["arguments"]) for call in cut.tool_calls)
    assert generate(pair, "Hi", tools=[WEATHER], stop="slo").finish_reason == "length"


@pytest.mark.parametrize("kind", ["tagged", "listed", "bare", "general"])
@pytest.mark.parametrize("text", ["No need <tool", ""])
def test_an_answer_without_a_call_is_only_text(kind, text):
    answer = generate(scripted(text, kind=kind), "Hi", tools=[WEATHER])
    assert (answer.text, answer.tool_calls, answer.finish_reason) == (text, [], "eos")


def test_a_bare_call_is_an_answer_that_begins_with_one():
    call = CALL.replace("arguments", "parameters")
    assert calls_of(generate(scripted(call, kind="bare"), "Hi", tools=[WEATHER])) == [("weather", {"city": "Oslo"})]
    assert generate(scripted(f"Say {call}", kind="bare"), "Hi", tools=[WEATHER]).text == f"Say {call}"


def test_a_call_inside_a_thought_is_no_call():
    thought = f"<think>{TWO_CALLS['general']}</think>\n\n"
    pair = scripted(f"{thought}<tool_call>[{CALL}]</tool_call>", kind="thinking")
    answer = generate(pair, "Hi", tools=[WEATHER], think=True, max_new_tokens=400)
    assert (answer.text, len(answer.tool_calls)) == (thought, 1)


def test_with_a_schema_the_answer_is_a_call_or_fits_it():
    options = {"tools": [WEATHER], "schema": {"type": "string"}, "max_new_tokens": 300}
    assert generate(scripted('"<tool_call>[" and'), "Hi", **options).text == '"<tool_call>["'
    assert len(generate(scripted(TWO_CALLS["general"]), "Hi", **options).tool_calls) == 2


@pytest.mark.parametrize("kind", ["tagged", "listed", "bare", "general"])
def test_whatever_the_model_prefers_a_call_fits_its_schema_and_no_drafter_changes_it(kind):
    size, seen = len(tokenizer_of(kind).token_bytes), set()
    logits = random_logits(1, size)
    pair = pair_of(kind, logits, blend(logits, random_logits(2, size), 0.3))
    tools, valid = [WEATHER, LIGHT, tool("ring")], [("light", {"to": 0}), ("light", {"to": "x"}), ("ring", {})]
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    for seed in range(8):
        options = {"tools": tools, "tool_choice": some, "temperature": 3, "seed": seed, "max_new_tokens": 900}
        answer, plain = generate(pair, "Hi", **options), generate(pair, "Hi", **options, drafter="none")
        assert (answer, calls_of(answer), answer.finish_reason) == (plain, calls_of(plain), "tool_calls")
        assert not answer.text and all(call in valid for call in calls_of(answer))
        seen |= {name for name, _ in calls_of(answer)}
    assert seen == {"light", "ring"}


def test_each_tool_choice():
    def called(script, choice):
        return calls_of(generate(scripted(script), "Hi", tools=[LIGHT, tool("ring")], tool_choice=choice))

    ring = '<tool_call>[{"name": "ring", "arguments": {}}]</tool_call>'
    assert (called("No", "auto"), called(ring, "auto"), called(ring, "none")) == ([], [("ring", {})], [])
    assert called("No", "required") and [name for name, _ in called(ring, tool("light"))] == ["light"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [WEATHER] * 129}, "up to 128"),
        ({"tools": [WEATHER, tool('a"b')]}, "tools must list functions, named with"),
        ({"tools": [WEATHER, tool("weather")]}, "two of one name"),
        ({"tools": [tool("f", type="array")]}, "parameters of f must be the JSON Schema of an object"),
        ({"tools": [tool("f", properties={"a": {"not": {"const": 1}}})]}, "not.* The tool is f"),
        ({"tools": [WEATHER], "tool_choice": tool("other")}, "isn't in tools"),
        ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice must be"),
    ],
)
def test_a_bad_tool_is_named(options, message):
    with pytest.raises(UserError, match=message):
        stream(scripted(""), "Hi", **options)


def test_a_race_refuses_the_calls_that_its_record_could_not_keep():
    with pytest.raises(UserError, match="Turn 2 has tool_calls"):
        race(scripted("", ""), history())
