"""``ImageModel`` under a ``lightning.Trainer`` with two CPU processes."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import run_python

pytestmark = pytest.mark.usefixtures("isolated_environment")

# Process startup is slow, so one pair of processes runs all cases.
SCRIPT = """
import json
import sys
from functools import partial
from pathlib import Path

import lightning
import torch
from torch.utils.data import DistributedSampler

from tests.support import GridMeanDescriptor
from tests.training.trainer_support import build_data_loader, build_mlp_model, build_trainer, make_labeled_images
from torchsig.training import ImageData, ImageModel

class RandomValueRecorder(torch.nn.Module):
    values = []

    def forward(self, image):
        self.values.append(float(torch.rand(())))
        return image

def run_case(device_count, model, build_train_data, build_test_data):
    lightning.seed_everything(0)
    trainer = build_trainer(devices=device_count, max_epochs=6)
    trainer.fit(model, build_train_data())
    scores = trainer.test(model, build_test_data(), verbose=False)[0]
    prediction_count = len(torch.cat(trainer.predict(model, build_test_data())))
    images, _ = make_labeled_images(3)
    return scores | {"logits": model(images).tolist(), "prediction_count": prediction_count}

def build_sharded_loader():
    return build_data_loader(0, sampler=DistributedSampler(range(21)))

build_data_module = partial(ImageData, sys.argv[1], image_size=16, batch_size=7, val_fraction=0.25)
build_shuffled_loader = partial(build_data_loader, 0, shuffle=True)
build_test_loader = partial(build_data_loader, 2)
results = {
    "data_module": run_case(2, build_mlp_model(), build_data_module, build_data_module),
    "data_loader": run_case(2, build_mlp_model(), build_shuffled_loader, build_test_loader),
    "distributed_sampler": run_case(2, ImageModel(GridMeanDescriptor()), build_sharded_loader, build_test_loader),
}
augmented_model = ImageModel(GridMeanDescriptor(), augmentation=[RandomValueRecorder()])
results["augmentation"] = run_case(2, augmented_model, build_data_module, build_data_module)
results["random_values"] = RandomValueRecorder.values
rank = torch.distributed.get_rank()
torch.distributed.barrier()
results["single_process"] = run_case(1, build_mlp_model(), build_data_module, build_data_module)
Path(f"rank{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
"""
IMAGE_COUNTS = {"data_module": 27, "data_loader": 21, "distributed_sampler": 21, "augmentation": 27}


def test_ddp_ranks_agree_and_match_single_process(image_directory):
    Path("script.py").write_text(SCRIPT)
    process = run_python("script.py", image_directory)
    assert process.returncode == 0, process.stderr
    rank_0, rank_1 = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    for case_name, image_count in IMAGE_COUNTS.items():
        assert rank_0[case_name]["logits"] == rank_1[case_name]["logits"]
        assert rank_0[case_name]["test_balanced_accuracy"] == 1
        assert rank_0[case_name]["prediction_count"] + rank_1[case_name]["prediction_count"] == image_count
    for key in ("logits", "test_loss"):
        single_process_value = torch.tensor(rank_0["single_process"][key])
        distributed_value = torch.tensor(rank_0["data_module"][key])
        torch.testing.assert_close(single_process_value, distributed_value, atol=1e-3, rtol=1e-3)
    random_values = rank_0["random_values"] + rank_1["random_values"]
    assert len(random_values) > 80
    assert len(set(random_values)) == len(random_values), "augmentations must use distinct random streams"
