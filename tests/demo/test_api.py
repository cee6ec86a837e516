"""The OpenAI-compatible server, through OpenAI's own client."""

import http.client
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Literal

import httpx
import numpy as np
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from core import generate
from core.conversation import as_messages
from core.engine.engine import engine_of
from core.models.tokenizer import Tokenizer
from demo.api.bodies import KNOWN
from demo.api.fields import SETTINGS
from demo.api.routes import MAX_BODY_BYTES
from demo.api.server import ApiServer
from tests.cli import draftrace
from tests.core.engine.test_tools import CALL, WEATHER, scripted
from tests.serving import ROOT, wait_until
from tests.tiny_tokenizers import byte_level, word_marks
from tests.toy import CHAT, ToyModel, long_memory, reciting, toy_pair

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HI = [{"role": "user", "content": "Hi"}]
RECITED = "Hé, 世界! END of it"
PRIVATE = "my-private-words"


@contextmanager
def serving(pair, api_key=None, max_requests=64, grace_seconds=0):
    server = ApiServer(pair, "127.0.0.1", 0, api_key, max_requests, grace_seconds)
    thread = threading.Thread(target=server.serve_until_stopped)
    thread.start()
    try:
        with (
            httpx.Client(base_url=server.url, trust_env=False, timeout=60) as raw,
            openai.OpenAI(base_url=server.url, api_key=api_key or "unused", max_retries=0) as client,
        ):

            def chat(messages=HI, **fields):
                return client.chat.completions.create(**{"model": "any", "messages": messages} | fields)

            def complete(prompt, **fields):
                return client.completions.create(model="any", prompt=prompt, **fields)

            yield SimpleNamespace(pair=pair, raw=raw, client=client, chat=chat, complete=complete, server=server)
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def api():
    with serving(long_memory(max_context=512)) as served:
        yield served


@pytest.fixture(scope="module")
def reciter():
    """It answers HI, or any prompt as long, with RECITED, a byte a token. Its draft is always right."""
    logits = reciting(RECITED.encode(), len("user:Hi\nassistant:"))
    with serving(replace(toy_pair(ToyModel(logits), ToyModel(logits)), tokenizer=CHAT)) as served:
        yield served


def text_of(reply):
    return reply.choices[0].message.content


def refusal(response, status):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    return error


def test_the_model_is_listed_and_answers_to_any_name(api):
    listed = [(model.id, model.root, model.max_model_len) for model in api.client.models.list()]
    assert listed == [("toy-target", "toy-target", 512)]
    assert api.client.models.retrieve("toy-target").id == api.chat(model="gpt-4o", max_tokens=1).model
    with pytest.raises(openai.NotFoundError, match="one model, toy-target"):
        api.client.models.retrieve("org/other")


def test_an_answer_is_generates_whole_or_streamed(api):
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 7}
    expected = generate(api.pair, HI, max_new_tokens=30, **options)
    whole = ChatCompletion.model_validate(api.chat(max_tokens=5, max_completion_tokens=30, **options).to_dict())
    assert (text_of(whole), whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (18, 30, 48)

    chunks = api.chat(max_tokens=30, stream=True, stream_options={"include_usage": True}, **options)
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks]
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == expected.text
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * (len(choices) - 1)]
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(choices) - 1), "length"]
    assert (last.choices, last.usage) == ([], whole.usage) and {chunk.id for chunk in chunks} == {last.id}
    events = api.raw.post("chat/completions", json={"messages": HI, "max_tokens": 2, "stream": True}).text
    assert events.endswith("\n\ndata: [DONE]\n\n") and "usage" not in events


def test_the_defaults_are_openais_and_any_integer_is_a_seed(api):
    def answer(**fields):
        return text_of(api.chat(max_tokens=40, **fields))

    assert answer(seed=3) == generate(api.pair, HI, max_new_tokens=40, temperature=1, seed=3).text
    assert answer() != answer()
    assert answer(seed=-2) == answer(seed=-2) != answer(seed=2**63 - 3)
    assert answer(seed=-1) != answer(seed=-1)
    assert answer(top_p=0) == answer(extra_body={"top_k": 1, "drafter": "none"}) == answer(temperature=0)
    for fields in ({}, {"max_tokens": 10_000}, {"max_tokens": 2**31 - 1}, {"max_tokens": -1}):
        full = api.chat([{"role": "user", "content": "a" * 470}], **fields)
        assert (full.usage.total_tokens, full.choices[0].finish_reason) == (512, "length")
    assert api.complete("Once").usage.completion_tokens == 16


def test_roles_parts_and_a_begun_answer(api):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    sent = [("developer", parts("Be brief.")), ("system", "No lists."), ("user", parts("a", "b")), ("assistant", "So")]
    reply = api.chat([{"role": role, "content": content, "name": "x"} for role, content in sent], max_tokens=20, seed=1)
    prompt = "system:Be brief.\nsystem:No lists.\nuser:a\nb\nassistant:So"
    assert text_of(reply) == generate(api.pair, prompt, raw=True, max_new_tokens=20, temperature=1, seed=1).text


@pytest.mark.parametrize(
    ("turns", "prompt"),
    [
        ([*HI, {"role": "developer", "content": "Briefly."}], "user:Hi\nsystem:Briefly.\n"),
        ([{"role": "system", "content": "Greet."}], "system:Greet.\n"),
        ([{"role": "user", "content": ""}], "user:\n"),
        *[
            ([*HI, {"role": "assistant", **content}, *HI], "user:Hi\nassistant:\nuser:Hi\n")
            for content in ({}, {"content": None, "tool_calls": []}, {"content": []})
        ],
        ([{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, *HI], "assistant:No\nuser:Hi\n"),
    ],
)
def test_the_turns_that_programs_send_are_answered(api, turns, prompt):
    expected = generate(api.pair, prompt + "assistant:", raw=True, max_new_tokens=12).text
    assert text_of(api.chat(turns, max_tokens=12, temperature=0)) == expected


def test_a_blank_prompt_is_continued(api):
    assert [api.complete(prompt).usage.prompt_tokens for prompt in ("\n", "  ")] == [1, 2]


def test_ids_may_end_inside_a_character_and_their_echo_keeps_special_tokens():
    cup = "🍵".encode()
    with serving(toy_pair(ToyModel(reciting(cup[2:] + b"!", 4)), None)) as api:
        for echo, text in ((False, "🍵!"), (True, "<end>a🍵!")):
            assert api.complete([257, ord("a"), *cup[:2]], temperature=0, echo=echo).choices[0].text == text


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [1.5] * 50_000},
        {"prompt": [1, *[1.5] * 50_000]},
        {"prompt": "a", "stop": [1] * 50_000},
        {"prompt": "a", "prediction": {"type": "content", "content": [1] * 50_000}},
        {"prompt": "a", **dict.fromkeys(map(str, range(20_000)), 1)},
        {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(20_000)), "x")},
        {"messages": [1] * 50_000},
    ],
)
def test_a_long_list_of_mistakes_costs_no_more_than_its_first(api, fields):
    body = json.dumps(fields)
    tracemalloc.start()
    try:
        refusal(api.raw.post("chat/completions" if "messages" in fields else "completions", content=body), 400)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(body)
    finally:
        tracemalloc.stop()


def test_an_error_names_a_setting_as_a_field_or_as_the_servers_flag(api):
    with pytest.raises(openai.BadRequestError, match="logit_bias") as raised:
        api.chat(logit_bias={"258": 1})
    assert raised.value.param == "logit_bias"
    with pytest.raises(openai.BadRequestError, match=r"takes 616 tokens.* raise the server's --max-context"):
        api.chat([{"role": "user", "content": "a" * 600}])


def test_what_clients_send_unasked_changes_nothing(api):
    asked = {"messages": HI, "max_tokens": 20, "temperature": 0}
    names = {*completion_create_params.CompletionCreateParamsStreaming.__annotations__, *SETTINGS}
    neutral = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "tools": [], "stop": []}
    neutral |= {"tool_choice": "none", "response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0}
    neutral |= {"store": True, "metadata": {"a": "b"}, "parallel_tool_calls": True, "top_k": -1, "stream": False}
    expected = generate(api.pair, HI, max_new_tokens=20).text
    for extra in (dict.fromkeys(names), neutral, {"stop": "", "stream_options": {"include_usage": None}}):
        assert api.raw.post("chat/completions", json=extra | asked).json()["choices"][0]["message"] == {
            "role": "assistant",
            "content": expected,
            "refusal": None,
        }
    assert names - KNOWN - {"messages", "top_logprobs"} == {"audio", "moderation", "web_search_options"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", [{"type": "function", "function": {"name": "f", "parameters": {"not": {"required": ["a"]}}}}]),
        ("tool_choice", "required"),
        ("functions", [{"name": "f"}]),
        ("response_format", {"type": "grammar"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 200_000}}}),
        ("n", 65),
        ("n", 0),
        ("presence_penalty", 2.5),
        ("frequency_penalty", -3),
        ("logit_bias", {"5": 101}),
        ("min_p", 2),
        ("web_search_options", {}),
        ("guided_regex", "a+"),
        ("options", {"owner": "another"}),
        ("temperature", 9),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("max_tokens", 0),
        ("max_completion_tokens", -2),
        ("top_logprobs", 21),
        ("top_logprobs", 2),
        ("stop", [1]),
        ("seed", 0.5),
        ("drafter", "oracle"),
        ("prediction", "text"),
        ("prediction", {"type": "content", "content": "a" * 200_001}),
        ("prediction", {"type": "content", "content": [{"type": "image_url"}]}),
        ("messages", None),
        ("messages", "Hi"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(api, name, value):
    error = refusal(api.raw.post("chat/completions", json={"messages": HI, name: value}), 400)
    assert (error["param"], error["type"]) == (name, "invalid_request_error") and error["message"].startswith(name)


def test_a_bad_conversation_is_refused_before_the_stream_begins(api):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}
    for messages, said in (
        ([], "empty"),
        ([image], "image_url"),
        ([*HI, {"role": "function", "content": "4"}], "'function'"),
        ([*HI, calling, *HI], "Turn 2 has a tool call with no function"),
        ([{"role": "user", "content": "a" * 600}], "context holds 512"),
        ([{"role": "user", "content": "a" * 1_000_000}], "context holds 512"),
    ):
        with pytest.raises(openai.BadRequestError, match=said) as raised:
            api.chat(messages, stream=True)
        assert (raised.value.code == "context_length_exceeded") == ("context" in said)


def test_bad_bodies_and_routes_get_the_error_shape(api):
    half = b'{"messages": [{"role": "user", "content": "\\ud83d"}]}'
    for body in (b"", b"{", b"[]", b"\xff", half, b'{"temperature": NaN}', b"[" * 100_000):
        assert "JSON" in refusal(api.raw.post("chat/completions", content=body), 400)["message"]
    assert "/v1/chat/completions" in refusal(api.raw.post("responses"), 404)["message"]
    wrong_method = api.raw.get("completions")
    assert refusal(wrong_method, 405) and wrong_method.headers["allow"] == "POST"
    fits = json.dumps({"prompt": "a"}).encode().ljust(MAX_BODY_BYTES)
    assert api.raw.post("completions", content=fits).is_success
    for body in (fits + b" ", iter([fits, b" "])):  # the second is chunked, with no length
        assert "2,000,000" in refusal(api.raw.post("completions", content=body), 413)["message"]


@pytest.mark.parametrize(("stop", "text"), [(None, RECITED), (" END", "Hé, 世界!"), (["zz", "界!"], "Hé, 世")])
def test_stop_texts_and_logprobs_keep_step_with_the_text(reciter, stop, text):
    options = {"stop": stop, "logprobs": True, "top_logprobs": 2, "extra_body": {"k": 3}, "temperature": 0}
    whole = ChatCompletion.model_validate(reciter.chat(**options).to_dict()).choices[0]
    assert (whole.message.content, whole.finish_reason) == (text, "stop")
    choices = [chunk.choices[0] for chunk in reciter.chat(stream=True, **options)]
    assert [token.to_dict() for each in choices for token in each.logprobs.content] == whole.logprobs.to_dict()[
        "content"
    ]
    for choice in choices:
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == (
            choice.delta.content or ""
        )
    first, second = whole.logprobs.content[:2]
    assert (first.token, second.token) == ("H", "\\xc3") and len(whole.logprobs.content) == len(text.encode())
    assert [round(each.logprob) for each in first.top_logprobs] == [0, -20]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("build", "stop", "tokens"),
    [
        (word_marks, None, ["the", " sea", " is", " blue"]),
        (byte_level, [" sea is X", " is bl"], [" the", " sea"]),
        (byte_level, "ea is", [" the", " s"]),
        (byte_level, "ea X", [" the", " sea", " is", " blue"]),
    ],
)
def test_logprobs_spell_the_text_where_a_token_is_shown_in_part(build, stop, tokens, streaming):
    tokenizer = Tokenizer(build(text="the sea is blue the sea is blue"))
    script, size = tokenizer.encode_part(" the sea is blue"), len(tokenizer.token_bytes)
    target = ToyModel(reciting([*script, 2], len(tokenizer.encode_conversation(as_messages(HI))), size), size)
    with serving(replace(toy_pair(target, None, [2]), tokenizer=tokenizer)) as api:
        reply = api.chat(stop=stop, logprobs=True, temperature=0, stream=streaming, extra_body={"drafter": "none"})
        choices = [chunk.choices[0] for chunk in (reply if streaming else [reply])]
    assert "".join((each.delta if streaming else each.message).content or "" for each in choices) == "".join(tokens)
    assert [token.token for each in choices for token in each.logprobs.content] == tokens


def test_completions_take_lists_and_token_ids(api):
    expected = [generate(api.pair, each, raw=True, max_new_tokens=16).text for each in ("Once", "Twice")]
    for prompt in (["Once", "Twice"], [[*b"Once"], [*b"Twice"]]):
        whole = Completion.model_validate(api.complete(prompt, temperature=0, suffix="", best_of=1).to_dict())
        assert [(each.index, each.text) for each in whole.choices] == [*enumerate(expected)]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (9, 32)
        texts = ["", ""]
        for chunk in api.complete(prompt, temperature=0, echo=True, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == ["Once" + expected[0], "Twice" + expected[1]]
    assert api.complete([*b"Once"], temperature=0).choices[0].text == expected[0]
    for prompt in ("", [], [[]], [258], [-1], [True], [7] * 512, ["a"] * 65, ["a", None]):
        assert refusal(api.raw.post("completions", json={"prompt": prompt}), 400)["param"] == "prompt"
    for name, fields in (("suffix", {"suffix": "end"}), ("tools", {"tools": [WEATHER]})):
        assert refusal(api.raw.post("completions", json={"prompt": "a"} | fields), 400)["param"] == name


def test_completions_have_their_own_shape_of_logprobs(reciter):
    logprobs = reciter.complete("x" * 18, logprobs=0, max_tokens=5, temperature=0).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["H", "\\xc3", "\\xa9", ",", " "], [18, 19, 20, 20, 21])
    assert logprobs.top_logprobs[0] == {"H": logprobs.token_logprobs[0]}


def test_echo_with_logprobs_scores_a_text(api):
    text, expected = [*b"Once upon"], []
    for place, token in enumerate(text[1:], 1):
        logits = api.pair.target.logits_after(text[:place])
        expected.append(logits[token] - np.logaddexp.reduce(logits))
    for prompt, more in (("Once upon", 0), (text, 1), (text, 3)):
        reply = api.complete(prompt, echo=True, logprobs=2, max_tokens=more, temperature=0)
        choice, scores = reply.choices[0], reply.choices[0].logprobs
        assert "".join(scores.tokens) == choice.text and choice.text[:9] == "Once upon"
        assert (scores.text_offset, reply.usage.completion_tokens) == ([*range(9 + more)], more)
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:9] == pytest.approx(expected, abs=1e-4)
    chunks = api.complete(text, echo=True, logprobs=2, max_tokens=3, temperature=0, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs] == scores.token_logprobs


def test_a_scored_text_that_the_model_would_end_still_has_an_entry_after_it():
    with serving(toy_pair(ToyModel(reciting([], 0)), None)) as api:
        assert api.complete("ab", echo=True, logprobs=1, temperature=0).choices[0].logprobs.tokens == ["a", "b", ""]


def test_n_gives_choices_of_successive_seeds_and_counts_each_prompt_once(api):
    reply = api.complete(["Once", "Twice"], n=2, seed=5, max_tokens=12, echo=True)
    assert [choice.text for choice in reply.choices] == [
        prompt + generate(api.pair, prompt, raw=True, temperature=1, seed=seed, max_new_tokens=12).text
        for prompt in ("Once", "Twice")
        for seed in (5, 6)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 48)
    assert len({choice.message.content for choice in api.chat(n=3, max_tokens=30).choices}) == 3


@pytest.mark.parametrize(
    "setting", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"min_p": 0.9}, {"logit_bias": {"97": 5}}]
)
def test_the_other_sampling_fields_reach_the_decoder(api, setting):
    usual, changed = (text_of(api.chat(max_tokens=40, seed=1, extra_body=each)) for each in ({}, setting))
    assert usual != changed == generate(api.pair, HI, max_new_tokens=40, temperature=1, seed=1, **setting).text


def test_ignore_eos_goes_on_to_the_cap(reciter):
    reply = reciter.chat(max_tokens=40, temperature=0, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (40, "length")


class Sky(BaseModel):
    colour: Literal["blue", "grey"]
    is_raining: bool


def test_response_format_gives_what_the_client_can_parse(api):
    assert isinstance(
        api.client.chat.completions.parse(model="", messages=HI, response_format=Sky).choices[0].message.parsed, Sky
    )
    with pytest.raises(openai.LengthFinishReasonError):
        api.client.chat.completions.parse(model="", messages=HI, response_format=Sky, max_tokens=5)
    with serving(scripted('{"a": [1]} and more')) as other:
        assert text_of(other.chat(response_format={"type": "json_object"}, temperature=0)) == '{"a": [1]}'


@pytest.mark.parametrize("streaming", [False, True])
def test_openais_client_runs_a_tool_loop(streaming):
    pair = scripted(f"<tool_call>[{CALL}, {CALL.replace('Oslo', 'Lima')}]</tool_call>", "Mild.")
    with serving(pair) as api:

        def ask(chat):
            fields = {"model": "", "messages": chat, "tools": [WEATHER], "temperature": 0}
            if not streaming:
                return ChatCompletion.model_validate(api.chat(**fields).to_dict()).choices[0]
            state = ChatCompletionStreamState()
            for chunk in api.chat(**fields, stream=True):
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
            return state.get_final_completion().choices[0]

        first = ask(HI)
        calls = first.message.tool_calls
        assert (first.finish_reason, first.message.content, len({call.id for call in calls})) == ("tool_calls", None, 2)
        assert [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls] == [
            ("weather", "Oslo"),
            ("weather", "Lima"),
        ]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "12 °C"} for call in calls]
        second = ask([*HI, first.message, *results])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "Mild.", None)


def test_each_request_gets_a_log_line_with_no_text_and_is_counted(caplog):
    caplog.set_level(logging.INFO, "demo.api")
    with serving(long_memory(seconds=0.001)) as api:
        answer = api.complete(PRIVATE, max_tokens=20, seed=2, user=PRIVATE, extra_body={"k": 3}).choices[0].text
        api.raw.post(f"completions?{PRIVATE}", json={PRIVATE: 1})
        api.raw.get(f"models/{PRIVATE}")
        api.raw.get(PRIVATE)
        wait_until(lambda: len(caplog.records) == 4)
        with api.chat(stream=True) as chunks:
            next(chunks)
        wait_until(lambda: len(caplog.records) == 5)
        page = api.raw.get(api.raw.base_url.join("/metrics")).text
    lines = [record.getMessage() for record in caplog.records]
    assert sorted(" ".join(line.split()[:2]) for line in lines) == [
        "- 404",
        "/v1/chat/completions 499",
        "/v1/completions 200",
        "/v1/completions 400",
        "/v1/models/{name:path} 404",
    ]
    assert PRIVATE not in caplog.text + page and answer not in caplog.text + page
    answered = next(line for line in lines if " 200 " in line)
    assert re.search(r"prompt_tokens=16 cached_tokens=0 completion_tokens=20 .* tokens_per_second=\d", answered)
    values = {each.name: each.value for family in text_string_to_metric_families(page) for each in family.samples}
    assert values["draftrace_prompt_tokens_total"] == 16 + 18
    assert 0 < values["draftrace_accepted_draft_tokens_total"] < values["draftrace_draft_tokens_total"]
    assert values["draftrace_first_token_seconds_count"] == 2


@pytest.mark.parametrize("grace_seconds", [60, 1])
def test_sigterm_lets_answers_finish_for_a_bounded_time(grace_seconds, monkeypatch):
    monkeypatch.setattr("sse_starlette.sse.AppStatus.should_exit", False)  # the signal sets it for the process
    with serving(long_memory(seconds=0.02), grace_seconds=grace_seconds) as api:
        chunks = api.chat(stream=True, max_tokens=30 if grace_seconds == 60 else 4000, extra_body={"drafter": "none"})
        next(chunks)
        api.server.handle_exit(signal.SIGTERM, None)
        if grace_seconds == 60:
            assert list(chunks)[-1].choices[0].finish_reason == "length"
        else:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)


def test_a_prediction_is_counted_and_changes_nothing(api):
    def ask(content):
        prediction = {"type": "content", "content": content}
        reply = api.chat(max_tokens=60, temperature=0, prediction=prediction, extra_body={"drafter": "prediction"})
        assert text_of(reply) == expected
        return reply.usage.completion_tokens_details

    expected = generate(api.pair, HI, max_new_tokens=60).text
    right = ask(expected)
    assert (right.accepted_prediction_tokens, right.rejected_prediction_tokens) == (60, 0)
    assert ask([{"type": "text", "text": text} for text in (expected[:20], expected[20:])]) == right
    assert ask(expected[:30] + "QQQQ" + expected[30:]).rejected_prediction_tokens > 0


def test_owners_share_no_cache_and_many_leave_little_behind(api):
    def cached(**owner):
        reply = api.chat([{"role": "user", "content": "Whose? " * 15}], max_tokens=2, **owner)
        return reply.usage.prompt_tokens_details.cached_tokens

    named = [{"extra_body": {name: "a"}} for name in ("user", "prompt_cache_key", "safety_identifier", "cache_salt")]
    named += [{"extra_headers": {name: "a"}} for name in ("OpenAI-Organization", "OpenAI-Project")]
    for owner in ({}, *named, {"user": "a", "prompt_cache_key": "a"}):
        assert (cached(**owner), cached(**owner)) == (0, 96)
    assert not any(cached(user=f"visitor {number}") for number in range(20))
    assert len(api.pair.target.pool.cached) <= 512 / 32


def test_many_clients_share_passes_and_each_gets_its_own_text():
    with serving(long_memory(seconds=0.005)) as api, ThreadPoolExecutor(32) as threads:
        texts = [*threads.map(lambda seed: text_of(api.chat(max_tokens=6, seed=seed)), range(32))]
        assert max(map(len, api.pair.target.passes)) > 1
    pair = long_memory()
    assert texts == [generate(pair, HI, max_new_tokens=6, temperature=1, seed=seed).text for seed in range(32)]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_full_queue_gives_429_and_those_who_leave_cost_no_more_passes(streaming):
    pair, may_pass = long_memory(pool=4096), threading.Semaphore(0)
    batch, forward = engine_of(pair).shared, pair.target.forward
    pair.target.forward = lambda feeds: may_pass.acquire(timeout=60) and forward(feeds)
    body = json.dumps({"messages": [{"role": "user", "content": "a" * 3000}], "stream": streaming})
    with serving(pair, max_requests=2) as api:
        with ExitStack() as clients:  # the first's prompt is being read, and the second waits for its blocks
            for count in (1, 2):
                client = clients.enter_context(closing(http.client.HTTPConnection("127.0.0.1", api.raw.base_url.port)))
                client.request("POST", "/v1/chat/completions", body)
                wait_until(lambda count=count: len(batch) == count and batch.running)
            with pytest.raises(openai.RateLimitError) as full:
                api.chat(stream=streaming)
            assert full.value.response.headers["retry-after"] == "1"
            requests = [*batch.running, *batch.waiting]
        wait_until(lambda: all(request.is_cancelled for request in requests))
        may_pass.release(1000)
        wait_until(lambda: not len(batch) and not api.server.monitor.in_flight())
        assert len(pair.target.passes) == 1 and not pair.target.caches
        assert api.chat(max_tokens=3).usage.completion_tokens == 3


def test_leaving_in_mid_answer_ends_it():
    with serving(long_memory(seconds=0.01)) as api:
        with api.chat(stream=True) as chunks:
            next(chunks)
            (request,) = engine_of(api.pair).shared.running
        wait_until(lambda: request.is_closed)
        assert request.is_cancelled and not request.answer.finish_reason


def test_on_loopback_other_sites_and_hosts_are_refused(api):
    for headers in (
        {"Host": "site.example"},
        {"Host": "127.0.0.1.site.example:8000"},
        {"Host": "["},
        {"Origin": "https://site.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ):
        refusal(api.raw.post("completions", json={"prompt": "a"}, headers=headers), 403)
    for host in ("localhost:8000", "LOCALHOST", "[::1]:8000"):
        assert api.raw.get("models", headers={"Host": host}).is_success


def test_a_key_guards_all_but_health_and_is_enough_under_any_name():
    with serving(long_memory(), api_key="s3cret") as api:
        elsewhere = {"Host": "host.docker.internal:8000", "Origin": "app://editor"}
        assert api.chat(max_tokens=1, extra_headers=elsewhere).usage.completion_tokens == 1
        refusal(api.raw.get("models", headers=elsewhere), 401)
        assert api.raw.get(api.raw.base_url.join("/health")).json()["status"] == "ok"
        for given in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xe9"):
            assert refusal(api.raw.get("models", headers={"Authorization": given}), 401)["code"] == "invalid_api_key"


def test_a_fault_reaches_the_client_and_no_prompt_reaches_the_log(capfd, caplog):
    def failing(text):
        raise KeyError(bytes(text).decode())

    with serving(toy_pair(ToyModel(failing), None)) as api:
        with pytest.raises(openai.InternalServerError, match="KeyError"):
            api.complete(PRIVATE)
        with pytest.raises(openai.APIError, match="KeyError"):
            list(api.complete(PRIVATE, stream=True))
        api.raw.post(f"completions?prompt={PRIVATE}", json={"prompt": [PRIVATE, None]})
    ours = "".join(record.getMessage() for record in caplog.records if not record.name.startswith(("http", "openai")))
    logged = "".join(capfd.readouterr()) + ours
    assert logged.count("A request failed with KeyError") == 2 and "in failing" in logged and PRIVATE not in logged


def test_bad_flags_are_refused_before_any_model_loads(monkeypatch):
    monkeypatch.setattr("demo.cli.terminal.load_models", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, said in (
            (["--port", taken.getsockname()[1]], "Change --host or --port"),
            (["--host", "0.0.0.0"], "--api-key"),
            (["--host", ""], "--api-key"),
            (["--api-key", ""], "api-key is empty"),
            (["--port", 70000], "<=65535"),
            (["--max-requests", 0], "x>=1"),
        ):
            ran = draftrace("api", *flags)
            assert ran.code == 2 and said in ran.err
    monkeypatch.setenv("DRAFTRACE_API_KEY", "")
    assert "api-key is empty" in draftrace("api").err


ON_TOYS_WITHOUT_GRADIO = """
import sys
sys.modules["gradio"] = None  # so that importing it fails
from demo.cli import main, terminal
from tests.toy import wordy_pair
terminal.load_models = lambda *_: wordy_pair(seconds=0.05)
main.main()
"""


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_the_program_needs_no_gradio_and_ctrl_c_tells_its_clients():
    command = [sys.executable, "-c", ON_TOYS_WITHOUT_GRADIO, "api", "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if "The API is at" in line).split()[-1]
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client, ThreadPoolExecutor() as pool:
                whole = pool.submit(client.chat.completions.create, model="any", messages=HI)
                chunks = client.chat.completions.create(model="any", messages=HI, stream=True)
                wait_until(lambda: httpx.get(url.replace("v1", "health"), trust_env=False).json()["requests"] == 2)
                process.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(chunks)
                assert whole.exception().status_code == 503
            assert process.wait(60) == 0
            assert re.fullmatch(r"(\d{4}-\S+ /v1/chat/completions 503 .*\n){2}", process.stderr.read())
        finally:
            process.kill()
