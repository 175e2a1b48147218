"""A script with no ``__main__`` guard reads images in parallel, with the same results as ``num_workers=0``."""

import sys
from pathlib import Path

from tests.support import run_python, write_class_directories

SCRIPT = """
print("BODY")
import multiprocessing, os, pathlib, threading, warnings
import lightning, numpy as np, torch, torchsig
from torchvision.transforms import v2
from torchsig.sklearn import DescriptorTransformer
from torchsig.training import ImageData, ImageModel

warnings.filterwarnings("error", ".*fork")
worker_log_path = pathlib.Path("workers.log")

class ChannelMeanDescriptor(torchsig.Descriptor):
    feature_names = ["red", "green", "blue"]

    def describe(self, images):
        if threading.get_native_id() != os.getpid() or multiprocessing.parent_process():
            with worker_log_path.open("a") as stream:
                print("process" if multiprocessing.parent_process() else "thread", file=stream)
        return images.float().mean((2, 3)) / 255

def run_all_interfaces(num_workers, start_method):
    multiprocessing.set_start_method(start_method, force=True)
    loader_options = {"image_size": 16, "batch_size": 16, "num_workers": num_workers}
    trainer_options = {"accelerator": "cpu", "enable_progress_bar": False, "logger": False}
    options = loader_options | trainer_options
    run = torchsig.fit("train", descriptor=ChannelMeanDescriptor(), protocol="holdout", **options)
    paths = sorted(pathlib.Path("train").rglob("*.png"))
    results = [
        run.held_out,
        torchsig.evaluate("train", descriptor=ChannelMeanDescriptor(), folds=2, tile=16, **options).held_out,
        torchsig.test(run.model, "test", **options).held_out,
        torchsig.predict(run.model, "test", **options),
        torchsig.extract("test", descriptor=ChannelMeanDescriptor(), **options),
        DescriptorTransformer(ChannelMeanDescriptor(), **loader_options).fit_transform(paths),
    ]
    # A Lightning Trainer sets the global start method when it runs, but the functions above must not.
    assert multiprocessing.get_start_method(allow_none=True) == start_method
    torch.manual_seed(0)
    model = ImageModel(ChannelMeanDescriptor(), torchsig.MLPHead(hidden=[8]), augmentation=[v2.ColorJitter(0.2)])
    trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, enable_model_summary=False, **trainer_options)
    data = ImageData("train", **loader_options)
    trainer.fit(model, datamodule=data)
    return [*results, torch.cat(trainer.predict(model, datamodule=data)).numpy(), torch.rand(1).numpy()]

expected = run_all_interfaces(0, None)
for start_method in (None, "spawn"):
    worker_log_path.write_text("")
    for actual_result, expected_result in zip(run_all_interfaces(2, start_method), expected, strict=True):
        np.testing.assert_array_equal(actual_result, expected_result)
    print("WORKERS", start_method, *set(worker_log_path.read_text().split()))
"""


def test_script_without_main_guard_runs_with_process_and_thread_workers():
    write_class_directories(Path("train"), images_per_class=32)
    write_class_directories(Path("test"), images_per_class=22, seed=1)
    Path("script.py").write_text(SCRIPT, encoding="utf-8")
    process = run_python("script.py")
    assert process.returncode == 0, process.stderr
    default_worker_kind = "process" if sys.platform == "linux" else "thread"
    marker_lines = [line for line in process.stdout.splitlines() if line.startswith(("BODY", "WORKERS"))]
    assert marker_lines == ["BODY", f"WORKERS None {default_worker_kind}", "WORKERS spawn thread"]
