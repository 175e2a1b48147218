import numpy as np
import pytest

from torchsig.errors import InputError
from torchsig.functional.channels import resolve_channel_names


@pytest.mark.parametrize(
    ("channels", "expected_names"),
    [
        (1, ["gray"]),
        (np.int64(3), ["red", "green", "blue"]),
        (2, ["channel_0", "channel_1"]),
        (("dapi", "actin"), ["dapi", "actin"]),
    ],
)
def test_resolve_channel_names_accepts_count_or_names(channels, expected_names):
    assert resolve_channel_names(channels) == expected_names


@pytest.mark.parametrize(
    ("channels", "expected_message"),
    [
        (0, "from 1 to 64, got 0"),
        ("rgb", "an integer or a list of strings"),
        (["dapi", 1], "an integer or a list of strings"),
        ([], "1 to 64 names, got 0"),
        (["dapi", "dapi"], "unique names"),
    ],
)
def test_resolve_channel_names_reports_cause_of_error(channels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_channel_names(channels)
