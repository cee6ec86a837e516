import gzip
import io
import json
import re
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from core import UserError
from core.errors import worded
from core.prompts import MAX_BYTES, PromptFile
from demo.cli.measure import prompt_flags
from demo.flags import as_flag

GROUPED = [("math", "Add 1, 2; then “3”"), ("chat", "Café?\nTwo lines")]
FILES = {
    "ours.jsonl": '{"group": "math", "prompt": "Add 1, 2; then “3”"}\n\n'
    '{"group": "chat", "prompt": "Café?\\nTwo lines"}',
    "bench.jsonl": '{"Category": "math", "turns": ["Add 1, 2; then “3”", "More"]}\n'
    '{"category": "chat", "turns": ["Café?\\nTwo lines"]}\n',
    "list.json": '[\n {"group": "math", "prompt": "Add 1, 2; then “3”"},\n'
    ' {"group": "chat", "prompt": "Café?\\nTwo lines"}]',
    "commas.csv": 'group,prompt\nmath,"Add 1, 2; then “3”"\n,\n\nchat,"Café?\nTwo lines"\n',
    "semicolons.CSV": 'sep=;\nID; Prompt ;GROUP\n1;"Add 1, 2; then “3”";math\n2;"Café?\nTwo lines";chat\n',
    "title.csv": 'Prompts,\n\nGroup,Prompt\nmath,"Add 1, 2; then “3”",\nchat,"Café?\nTwo lines"\n',
    "tabs.tsv": 'group\tprompt\nmath\tAdd 1, 2; then “3”\nchat\t"Café?\nTwo lines"\n',
}


def parse_prompts(content, name, field=None):
    return PromptFile.parse(content, name, field).prompts


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_parquet(*rows):
    parquet.write_table(pyarrow.Table.from_pylist(list(rows)), stream := io.BytesIO())
    return stream.getvalue()


def turn(role, content):
    return {"role": role, "content": content}


def said(prompt):
    return [f"{message.role}: {message.content}" for message in prompt.messages]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(name, encoding, newline):
    prompts = parse_prompts(FILES[name].replace("\n", newline).encode(encoding), name)
    assert [(prompt.group, prompt.text) for prompt in prompts] == GROUPED


def test_text_has_a_prompt_on_each_line():
    prompts = parse_prompts("One, two\n\n  =SUM(A1)\u2028x \n".encode(), "a.txt")
    assert [(prompt.line, prompt.text) for prompt in prompts] == [(1, "One, two"), (3, "=SUM(A1)\u2028x")]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'prompt\nOne, two\n"Three, four"\n', ["One, two", "Three, four"]),
        ("a.csv", "prompt\nSing\nExplain bus, input, text\nA, b", ["Sing", "Explain bus, input, text", "A, b"]),
        ("a.csv", "Prompts\n\nprompt\nSing", ["Sing"]),
        ("a.csv", "Questions\nid;question\n1;Why?", ["Why?"]),
        ("a.csv", ",group,prompt\n0,text,Why?\n1,question,How?", ["Why?", "How?"]),
        ("a.json", '{"prompts": ["Why?", "How?"]}', ["Why?", "How?"]),
        ("a.json", '{"tags": ["x"], "data": [{"prompt": "Why?"}, {"prompt": "How?"}]}', ["Why?", "How?"]),
        ("a.json", '["Why?", "How?"]', ["Why?", "How?"]),
        ("a.json", '// ours\n["Why?", "# How?"]\n', ["Why?", "# How?"]),
        ("a.jsonl", '# ours\n{"prompt": "Why?"},\n{"prompt": "How?"},\n', ["Why?", "How?"]),
        ("a.jsonl", '```json\n{"prompt": "Why?"}\n{"prompt": "How?"}\n```\n', ["Why?", "How?"]),
        ("a.csv", "```\nid,prompt\n1,Why?\n```", ["Why?"]),
        ("a.jsonl", '{"prompts": ["Why?", "How?"]}\n{"prompts": ["Who?"]}', ["Why?", "How?", "Who?"]),
        ("a.json", '[{"from": "Ana", "prompt": "Hi"}, {"from": "Bo", "prompt": "Yo"}]', ["Hi", "Yo"]),
        ("a.json", '[{"from": "Ana", "text": "Hi"}, {"role": "user", "prompt": "Yo"}]', ["Hi", "Yo"]),
        ("a.json", '{"description": "All that we ask of it.", "mine": ["Why?", "How?"]}', ["Why?", "How?"]),
        ("a.csv", "question,A,B,answer\nWhich?,red,blue,A", ["Which?\n\nA. red\nB. blue"]),
    ],
)
def test_every_row_is_found(name, content, texts):
    assert [prompt.text for prompt in parse_prompts(content.encode(), name)] == texts


BRIEF, WHY = turn("system", "Be brief."), turn("user", "Why?")
SHAREGPT = [{"from": who, "value": text} for who, text in [("human", "Hi"), ("gpt", "Yes?"), ("human", "Why?")]]
BRIEF_WHY, LETTERED = ["system: Be brief.", "user: Why?"], ["user: Which?\n\nA. red\nB. blue"]
ROWS = {
    "alpaca": ({"instruction": "Sort.", "input": "b, a", "output": "a, b"}, ["user: Sort.\n\nb, a"]),
    "alpaca, no input": ({"instruction": "Sing.", "input": "", "text": "### Sing. ### La"}, ["user: Sing."]),
    "an input that the instruction mentions": ({"instruction": "Add 7 to", "input": "7"}, ["user: Add 7 to\n\n7"]),
    "dolly": ({"instruction": "When?", "context": "At noon.", "response": "Noon"}, ["user: When?\n\nAt noon."]),
    "choices": ({"question": "Which?", "choices": ["red", "blue"]}, ["user: Which?\n\nred\nblue"]),
    "orca": ({"system_prompt": "Be brief.", "question": "Why?"}, ["system: Be brief.", "user: Why?"]),
    "history": ({"instruction": "Why?", "history": [["Hi", "Yes?"]]}, ["user: Hi", "assistant: Yes?", "user: Why?"]),
    "openai": ({"messages": [BRIEF, WHY, turn("assistant", "So.")]}, ["system: Be brief.", "user: Why?"]),
    "batch": ({"custom_id": "1", "body": {"messages": [BRIEF, WHY]}}, ["system: Be brief.", "user: Why?"]),
    "parts": ({"messages": [turn("user", [{"type": "text", "text": "Why?"}])]}, ["user: Why?"]),
    "a prompt beside its messages": ({"prompt": "Why?", "messages": [BRIEF, WHY]}, ["system: Be brief.", "user: Why?"]),
    "turns with roles": ({"turns": [BRIEF, WHY]}, ["system: Be brief.", "user: Why?"]),
    "no input": ({"instruction": "Sing.", "input": "<noinput>"}, ["user: Sing."]),
    "responses": ({"body": {"instructions": "Be brief.", "input": "Why?"}}, BRIEF_WHY),
    "responses, with a list and a format": (
        {"body": {"instructions": "Be brief.", "input": [WHY], "text": {"format": {"type": "text"}}}},
        BRIEF_WHY,
    ),
    "a bare request": ({"model": "m", "instructions": "Be brief.", "input": "Why?"}, BRIEF_WHY),
    "anthropic": ({"params": {"system": [{"type": "text", "text": "Be brief."}], "messages": [WHY]}}, BRIEF_WHY),
    "bedrock": ({"modelInput": {"system": [{"text": "Be brief."}], "messages": [WHY]}}, BRIEF_WHY),
    "gemini": (
        {
            "request": {
                "systemInstruction": {"parts": [{"text": "Be brief."}]},
                "contents": [{"parts": [{"text": "Why?"}]}],
            }
        },
        BRIEF_WHY,
    ),
    "ollama": ({"model": "m", "system": "Be brief.", "prompt": "Why?", "options": {"seed": 1}}, BRIEF_WHY),
    "a system message at the end": ({"messages": [WHY, BRIEF]}, BRIEF_WHY),
    "history as messages": ({"question": "Why?", "chat_history": [BRIEF]}, BRIEF_WHY),
    "arena-hard": ({"cluster": "Sky, sea and other blue things", "turns": [{"content": "Hi"}]}, ["user: Hi"]),
    "arc": ({"question": "Which?", "choices": {"text": ["red", "blue"], "label": ["A", "B"]}}, LETTERED),
    "arc, as released": (
        {"question": {"stem": "Which?", "choices": [{"text": "red", "label": "A"}, {"text": "blue", "label": "B"}]}},
        LETTERED,
    ),
    "medqa": ({"question": "Which?", "options": {"A": "red", "B": "blue"}}, LETTERED),
    "medmcqa": ({"question": "Which?", "opa": "red", "opb": "blue", "cop": 1}, LETTERED),
    "svamp": (
        {"Body": "Ann has 3 figs.", "Question": "How many?", "Equation": "( 3.0 + 0.0 )", "Answer": 3},
        ["user: Ann has 3 figs.\n\nHow many?"],
    ),
    "gsm8k": ({"question": "Why?", "answer": "It is so. Thus 3."}, ["user: Why?"]),
    "humaneval": ({"prompt": "def f():", "canonical_solution": "a\nb", "test": "c\nd"}, ["user: def f():"]),
    "self-instruct": (
        {"instruction": "Sort.", "instances": [{"input": "b, a", "output": "a"}]},
        ["user: Sort.\n\nb, a"],
    ),
    "self-instruct, no input": (
        {"instruction": "Sing.", "instances": [{"input": "", "output": "La"}]},
        ["user: Sing."],
    ),
    "sharegpt": ({"conversations": SHAREGPT}, ["user: Hi", "assistant: Yes?", "user: Why?"]),
}
SAVED = {
    "a.jsonl": lambda row: jsonl(row, row),
    "a.json": lambda row: json.dumps([row, row], indent=1).encode(),
    "a.JSONL.gz": lambda row: gzip.compress(jsonl(row, row)),
    "a.parquet": lambda row: as_parquet(row, row),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("kind", ROWS)
def test_no_part_of_a_prompt_is_dropped(kind, name):
    row, expected = ROWS[kind]
    prompts = parse_prompts(SAVED[name](row), name)
    assert [said(prompt) for prompt in prompts] == [expected] * 2
    assert f"user: {prompts[0].text}" == expected[-1]


FRENCH = {"instruction": "Translate.", "system": "Be brief."}
IN_FRENCH = [["system: Be brief.", f"user: Translate.\n\n{text}"] for text in "ab"]


@pytest.mark.parametrize(
    ("row", "field", "expected"),
    [
        (FRENCH | {"prompts": ["a", "b"]}, None, IN_FRENCH),
        (FRENCH | {"inputs": ["a", "b"]}, None, IN_FRENCH),
        (FRENCH | {"prompts": [{"prompt": "a"}, {"prompt": "b"}]}, None, IN_FRENCH),
        (FRENCH | {"instances": [{"input": "a"}, {"input": "b"}]}, None, IN_FRENCH),
        (FRENCH | {"data": [{"ask": "a"}, {"ask": "b"}]}, "system,instruction,data.ask", IN_FRENCH),
        ({"system": "Be brief.", "data": [{"prompt": "Why?"}] * 2}, None, [BRIEF_WHY] * 2),
        ({"system": "Be brief.", "conversations": [[WHY], [WHY]]}, None, [BRIEF_WHY] * 2),
        (
            {"question": "Why?", "ctxs": [{"title": "Sky", "text": "Rain."}]},
            "question,ctxs",
            [["user: Why?\n\nSky\nRain."]],
        ),
        ({"Question": "How many?", "Body": "Ann has 3."}, None, [["user: Ann has 3.\n\nHow many?"]]),
        ({"body": {"prompt": ["a", "b"]}}, None, [["user: a"], ["user: b"]]),
        ({"params": {"system": "Be brief.", "messages": [WHY]}}, "params.messages", [BRIEF_WHY]),
        ({"body": {"messages": [BRIEF, WHY]}}, "body.messages", [BRIEF_WHY]),
        ({"body": {"messages": [BRIEF, WHY]}}, "messages", [BRIEF_WHY]),
        ({"request": {"text": "a"}}, "request.text", [["user: a"]]),
        ({"scene": "It rains.", "question": "Why?"}, "scene,question", [["user: It rains.\n\nWhy?"]]),
        (
            {"data": [{"title": "T", "paragraphs": [{"context": "C", "qas": [{"question": "a"}, {"question": "b"}]}]}]},
            None,
            [["user: a\n\nC"], ["user: b\n\nC"]],
        ),
    ],
)
def test_nested_prompts_have_all_that_stands_beside_them(row, field, expected):
    assert [said(prompt) for prompt in parse_prompts(jsonl(row), "a.json", field)] == expected
    for name, save in SAVED.items():
        assert [said(prompt) for prompt in parse_prompts(save(row), name, field)] == expected * 2


@pytest.mark.parametrize(
    ("turns", "why"),
    [
        ([turn("assistant", None) | {"tool_calls": [{"id": "1"}]}, turn("tool", "7")], "tool calls"),
        ([turn("assistant", "Let me see.") | {"function_call": {"name": "f"}}], "tool calls"),
        ([turn("assistant", [{"type": "tool_use", "name": "f"}])], "tool calls"),
        ([{"type": "function_call_output", "output": "7"}], "tool calls"),
        ([{"from": "observation", "value": "7"}], "tool calls"),
        ([turn("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])], "images, sound or files"),
    ],
)
def test_a_row_that_needs_more_than_text_is_skipped_and_counted(turns, why):
    good, other = {"messages": [WHY | {"tool_calls": None}]}, {"messages": [WHY, *turns, WHY]}
    read = PromptFile.parse(jsonl(good, other, good), "a.jsonl")
    assert [prompt.line for prompt in read.prompts] == [1, 3]
    assert f"Skipped 1 with {why}, starting at line 2." in read.note


def test_a_table_holds_inputs_and_conversations_too():
    (alpaca,) = parse_prompts(b'Instruction,Input,Output\nSort.,"b, a","a, b"', "a.csv")
    (chat,) = parse_prompts(b"id\tmessages\n1\t" + jsonl([BRIEF, WHY]), "a.tsv")
    assert (alpaca.text, said(chat)) == ("Sort.\n\nb, a", ["system: Be brief.", "user: Why?"])


def test_a_list_of_messages_is_one_conversation():
    assert [said(prompt) for prompt in parse_prompts(jsonl([BRIEF, WHY]), "a.json")] == [ROWS["batch"][1]]


def test_a_group_is_one_however_it_is_typed():
    rows = [{"group": group, "prompt": "Why?"} for group in ("Word problems", "word_problems ", "WORD PROBLEMS.", "x")]
    assert [prompt.group for prompt in parse_prompts(jsonl(*rows), "a.jsonl")] == ["Word problems"] * 3 + ["x"]


def test_later_turns_are_follow_ups():
    read = PromptFile.parse(jsonl({"category": "math", "turns": ["Add.", "Again.", "More."]}), "a.jsonl")
    assert [(p.group, said(p), p.follow_ups) for p in read.prompts] == [("math", ["user: Add."], ("Again.", "More."))]
    assert "Follow-up turns in 1." in read.note


def test_the_note_says_what_was_read_and_what_was_not():
    rows = [{"instruction": "Sort.", "input": "b, a", "output": "a, b", "hint": "x"}, {"instruction": " "}]
    assert PromptFile.parse(json.dumps(rows).encode("utf-16"), "a.json").note == (
        "Read 1 prompt in a.json (UTF-16), from instruction, input. Not read: output, hint. "
        "Skipped 1 without a prompt, starting at item 2.\nThe first: Sort.↵↵b, a"
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Işık dağların ardında nasıl görünür, bir şiir yaz.", "Windows-1254"),  # noqa: RUF001
        ("Расскажи, почему небо синее", "Windows-1251"),
        ("空が青い理由を教えてください。", "CP932"),
        ("Why is the sky blue?", "utf-16-le"),
    ],
)
def test_a_code_page_is_read_and_named(text, encoding):
    read = PromptFile.parse(f"prompt\r\n{text}\r\n".encode(encoding), "a.csv")
    assert (read.prompts[0].text, f"{encoding.lower()}, by its look" in read.note.lower()) == (text, True)


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("Ask", ["user: Why?"]),
        ("ask, meta.about", ["user: Why?\n\nRain"]),
        ("system,prompt", ["system: Be brief.", "user: How?"]),
    ],
)
def test_a_flag_names_the_fields(field, expected):
    row = {"ask": "Why?", "prompt": "How?", "system": "Be brief.", "meta": {"about": "Rain"}}
    table = b"Our list\nask,prompt,system,meta.about\nWhy?,How?,Be brief.,Rain"
    for name, content in {"a.jsonl": jsonl(row), "a.parquet": as_parquet(row), "a.csv": table}.items():
        assert [said(prompt) for prompt in parse_prompts(content, name, field)] == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"ask": "Why?"}', "no field is called asked. Give --field one of: ask"),
        ("a.txt", b"Why?", "Leave out"),
    ],
)
def test_a_field_that_is_not_there(name, content, message):
    with pytest.raises(UserError) as refusal:
        parse_prompts(content, name, "asked")
    assert message in worded(refusal.value, as_flag)


def test_a_command_shows_the_note_as_text(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_bytes(jsonl({"ask": "[red]\x1b[2J"}, {"ask": "How?"}))
    assert len(prompt_flags(tmp_path / "a.jsonl", field="ask", limit=1).prompts) == 1
    out, err = capsys.readouterr()
    assert (out, err) == ("", "Read 2 prompts in a.jsonl (ASCII), from ask.\nThe first: [red]\\x1b[2J\n")


@pytest.mark.parametrize(
    "name", ["a.txt", "rows.txt", "blank.csv", "tiny.json", "shared.json", "a.txt.gz", "a.parquet"]
)
def test_a_file_past_the_limit_is_refused_without_being_read_whole(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        if name == "a.txt":
            file.truncate(3 * MAX_BYTES)
        elif name == "rows.txt":
            file.write(b"a\n" * 200_001)
        elif name == "blank.csv":
            file.write(b"prompt" + b"\n" * 2_000_000)
        elif name == "tiny.json":
            file.write(b"[" + b"{}," * 5_000_000)
        elif name == "shared.json":
            file.write(jsonl({"instruction": "a" * 10**6, "prompts": ["a"] * 2000}))
        elif name == "a.txt.gz":
            file.write(gzip.compress(b"a" * 10**6, mtime=0) * 2000)
        else:
            repeated = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * 10**6])
            parquet.write_table(pyarrow.table({"prompt": repeated}), file, store_schema=False, write_statistics=False)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="past the limit of 64 MB"):
            PromptFile.read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * MAX_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no prompts"),
        ("a.csv", b"", "holds no prompts"),
        ("a.json", b'[\n{"prompt": "a"},\n]', "line 2: JSON allows no comma before ]"),
        ("a.txt", "é\n".encode() + b"\xe9", "line 2: this isn't utf-8, as the rest is"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "this is binary"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "can't be unpacked"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "isn't a whole Parquet file.*git lfs pull"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b"},\n{"title": "c"}]', r"item 3: .* fields \(title\).*--field"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": b}]', "line 3: this isn't valid JSON"),
        ("a.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', r"several lists \(train, test\)"),
        ("a.jsonl", b'{"prompt": "Why?", "question": "How?"}', "both prompt and question could be the prompt.*--field"),
        ("a.jsonl", b'{"question": "Why?", "text": "Rain."}', "--field question,text for both"),
        ("a.jsonl", b'{"question": "Why?", "context": {"sky": "Rain."}}', "context isn't text.*--field"),
        ("a.jsonl", b'{"scene": "It rains.", "question": "Why?"}', "with --field scene,question, or .* question[.]"),
        ("a.jsonl", b'{"instruction": "Translate.", "word": "cat"}', "word could be part of the prompt"),
        ("a.jsonl", b'{"question": "Is a cat a pet?", "text": "cat"}', "--field question,text for both"),
        ("a.json", b'{"prompt": ["a", "b"], "group": ["x", "y"]}', "all of prompt, or item by item"),
        ("a.jsonl", b'{"prompt": "Fix this.", "snippet": "x = 1"}', "snippet could be part of the prompt"),
        ("a.csv", "question,背景\nWhy?,外面正在下雨。".encode(), "line 2: 背景 could be part of the prompt"),
        ("a.json", b'{"task": "Translate to French.", "prompts": ["a", "b"]}', "--field task,prompts"),
        ("a.json", b'{"instruction": "Sort.", "data": [{"input": "b"}]}', "--field instruction,data.input"),
        ("a.json", b'{"questions": ["a", "b"], "context": ["c", "d"]}', "all of questions, or item by item"),
        ("a.jsonl", jsonl({"messages": [WHY], "context": "Rain."}), "context could be part of the prompt"),
        ("a.json", b'{"a": ' * 900 + b"1" + b"}" * 900, "nested too deeply|no prompt among"),
        (
            "a.jsonl",
            jsonl({"messages": [WHY, turn("tool", "7"), WHY]}),
            "Skipped 1 with tool calls, starting at line 1",
        ),
        ("a.jsonl", jsonl({"messages": [turn("customer", "Hi")]}), "line 1: Turn 1 has the role 'customer'"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b', "line 3: this isn't valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 7}', "line 2: there is no prompt"),
        ("a.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: two fields are called prompt"),
        ("a.csv", b"a,b\n1,2", "line 1: no column is called prompt"),
        ("a.csv", b"group,prompt\nx,one\ny,two, three", "line 3: it has 3 cells and the header 2"),
        ("a.csv", b'group,prompt\nx,"one\ny,two', "line 2: a quotation mark is not closed"),
        ("a.csv", b'prompt\nfine\n"one\ntwo', "line 3: a quotation mark is not closed"),
    ],
)
def test_an_ambiguous_file_names_the_line_and_the_cause(name, content, message):
    with pytest.raises(UserError) as refusal:
        parse_prompts(content, name)
    assert re.search(message, worded(refusal.value, as_flag))


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        PromptFile.read(tmp_path / "none.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ours.jsonl", jsonl({"prompt": "Fix it", "prediction": "  x = 1\n"})),
        ("table.csv", b'Prompt;Prediction\r\nFix it;"  x = 1\r\n"\r\n'),
        (
            "batch.jsonl",
            jsonl(
                {
                    "body": {
                        "messages": [{"role": "user", "content": "Fix it"}],
                        "prediction": {"type": "content", "content": [{"type": "text", "text": "  x = 1\n"}]},
                    }
                }
            ),
        ),
    ],
)
def test_a_prediction_is_read_whole_and_the_note_says_so(name, content):
    read = PromptFile.parse(content, name)
    assert [(each.text, each.prediction) for each in read.prompts] == [("Fix it", "  x = 1\n")]
    assert "with predictions from" in read.note


def test_a_class_number_or_the_prompt_itself_is_no_prediction():
    numbered = PromptFile.parse(jsonl({"prompt": "Fix it", "prediction": 1}), "a.jsonl")
    assert not numbered.prompts[0].prediction and "Not read: prediction" in numbered.note
    assert not parse_prompts(jsonl({"prediction": "Fix it"}), "a.jsonl", "prediction")[0].prediction
    with pytest.raises(UserError, match="line 1: prediction must be text of up to"):
        parse_prompts(jsonl({"prompt": "Fix it", "prediction": "a" * 200_001}), "a.jsonl")
