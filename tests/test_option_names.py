import pytest

from torchsig.option_names import format_option, use_command_line_spelling


@pytest.mark.parametrize(
    ("value", "expected_keyword", "expected_flag"),
    [
        (None, "option", "--data.option"),
        (0, "option=0", "--data.option 0"),
        (True, "option=True", "--data.option true"),
        ("donor id", "option='donor id'", "--data.option 'donor id'"),
    ],
)
def test_format_option_matches_the_interface(value, expected_keyword, expected_flag):
    with use_command_line_spelling():
        assert format_option("data.option", value) == expected_flag
    assert format_option("data.option", value) == expected_keyword
