import pytest

from tests.support import HOLDOUT_FLAGS, MOMENT_FLAGS, run_command

MAX_ERROR_LENGTH = 700
MAX_ERROR_LINES = 4


@pytest.fixture(autouse=True)
def command_environment(isolated_environment):
    """The isolated environment, applied to every test in this directory."""


@pytest.fixture(scope="session")
def checkpoint_path(image_directory, tmp_path_factory):
    """The checkpoint of a holdout run on ``image_directory``, with its head refitted on all images."""
    run_directory = tmp_path_factory.mktemp("run")
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, root=image_directory, run_directory=run_directory)
    return run_directory / "model.ckpt"


@pytest.fixture
def capture_cli_error(capsys):
    """Return a function that calls ``function``, asserts a nonzero exit status and returns the error message."""

    def capture_error(function, *args, **kwargs):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            function(*args, **kwargs)
        message = capsys.readouterr().err.partition("torchsig: error: ")[2]
        assert exit_info.value.code
        assert 0 < len(message) < MAX_ERROR_LENGTH
        assert message.count("\n") <= MAX_ERROR_LINES
        return message

    return capture_error
