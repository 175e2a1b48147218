import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support import GridMeanDescriptor, write_class_directories
from torchsig.internals import raise_mmap_threshold
from torchsig.model import serialization

settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# With the default threshold, garbage collection takes about 8% of the time of tracing a module.
gc.set_threshold(50_000)
raise_mmap_threshold()


def pytest_collection_modifyitems(items):
    """Schedule the slowest test first, so that no xdist worker idles at the end of the run."""
    items.sort(key=lambda item: item.name != "test_kernels_pass_bounds_checks")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real data sets, a sibling of the repository root."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("requires the real data sets in ../shared/data")
    return directory


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHSIG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=[False, True], ids=["ieee", "tf32"])
def tf32(request):
    """Whether CUDA may use TF32 in matrix products and convolutions."""
    original_flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = original_flags


@pytest.fixture
def isolated_environment(tmp_path, monkeypatch):
    """A temporary working directory. The class registry, environment and signal handlers are restored afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serialization, "_registered_classes", {})
    monkeypatch.setattr(GridMeanDescriptor, "image_count", 0)
    environment = dict(os.environ)
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)}
    yield
    os.environ.clear()
    os.environ.update(environment)
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A data set of 27 images in three class directories."""
    return write_class_directories(tmp_path_factory.mktemp("images"))
