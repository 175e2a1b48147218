import fsspec
import pytest


@pytest.fixture(autouse=True)
def storage_environment(isolated_environment):
    """A temporary working directory, and fsspec's in-memory store without the files of this test afterwards."""
    yield
    file_system = fsspec.filesystem("memory")
    if file_system.exists("/bucket"):
        file_system.rm("/bucket", recursive=True)
