import pytest

from core import UserError
from core.conversation import Message, as_messages

HI = {"role": "user", "content": "Hi"}


def test_openais_forms_are_read():
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    messages = as_messages([{"role": "developer", "content": "Be brief."}, {"role": "User", "content": parts}])
    assert messages == (Message(role="system", content="Be brief."), Message(role="user", content="One\ntwo"))


def test_a_system_message_is_added_only_where_there_is_none():
    with_ours = as_messages("Hi", system="Ours")
    assert [(message.role, message.content) for message in with_ours] == [("system", "Ours"), ("user", "Hi")]
    assert as_messages(with_ours, system="Another") == with_ours


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "conversation is empty. Give text, or a list"),
        (HI, "list of messages, not dict"),
        (b"Hi", "list of messages, not bytes"),
        (" \n", "The prompt is empty"),
        ("\udcff", "The prompt holds bytes that aren't valid text"),
        ([HI, "Hi"], "Turn 2 is not a message"),
        ([HI, {"role": "tool", "content": "7"}, HI], "Turn 2 has the role 'tool'. Use system, user or assistant"),
        ([{"role": ["user"], "content": "7"}], r"Turn 1 has the role \['user'\]"),
        ([{"content": "7"}], "Turn 1 has no role"),
        ([HI, {"role": "user", "content": None}], "Turn 2's content isn't text. Give it as one string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "Turn 1's content isn't text.*'image_url'. Remove"),
        ([{"role": "assistant", "content": "Hello"}], "The prompt is empty"),
        ([HI, {"role": "user", "content": ""}], "Turn 2 is empty"),
    ],
)
def test_a_bad_conversation_names_the_turn_and_the_fix(prompt, message):
    with pytest.raises(UserError, match=message):
        as_messages(prompt)
