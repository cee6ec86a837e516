import pytest

from core import UserError
from core.prompts import parse_prompts, read_prompts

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


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(name, encoding, newline):
    prompts = parse_prompts(FILES[name].replace("\n", newline).encode(encoding), name)
    assert [(prompt.group, prompt.text) for prompt in prompts] == GROUPED


def test_text_has_a_prompt_on_each_line():
    prompts = parse_prompts("One, two\n\n  =SUM(A1)\u2028x \n".encode(), "a.txt")
    assert [(prompt.line, prompt.text) for prompt in prompts] == [(1, "One, two"), (3, "=SUM(A1)\u2028x")]


def test_one_column_keeps_its_commas():
    assert [p.text for p in parse_prompts(b'prompt\nOne, two\n"Three, four"\n', "a.csv")] == ["One, two", "Three, four"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no prompts"),
        ("a.txt", "Fine\nшляпы".encode("cp1251"), "line 2: its encoding is unclear"),
        ("a.txt", "é\n".encode() + b"\xe9", "line 2: its encoding is unclear"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "line 1: this is binary"),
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
    with pytest.raises(UserError, match=message):
        parse_prompts(content, name)


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_prompts(tmp_path / "none.txt")
