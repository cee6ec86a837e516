import pickle

from core.errors import Notice, Setting, TooLongError, UserError, worded


def as_flag(setting):
    return f"--{setting.name} {setting.value}"


def test_the_library_names_a_setting_by_its_keyword():
    assert (
        str(UserError("Try ", Setting("pair", "quick"), " or ", Setting("draft"), ".")) == "Try pair='quick' or draft."
    )


def test_a_front_end_words_settings_inside_a_wrapped_error_from_another_process():
    inner = UserError("try ", Setting("pair", "quick"), ".")
    error = pickle.loads(pickle.dumps(TooLongError("Row 3: ", inner.message)))
    assert type(error) is TooLongError
    assert worded(error, as_flag) == "Row 3: try --pair quick."


def test_text_that_looks_like_a_setting_stays_text():
    assert worded(Notice("No file is called pair='quick'."), as_flag) == "No file is called pair='quick'."
    assert worded(ValueError("{pair}"), as_flag) == "{pair}"
