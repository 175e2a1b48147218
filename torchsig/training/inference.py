"""Running a model on rows of a data set, through the feature store."""

import torch

from torchsig.data.dataset import SampleDataset
from torchsig.functional.primitives.statistics import CHUNK_ROW_COUNT
from torchsig.heads.base import ClassifierOutput
from torchsig.layers.base import use_eval_mode
from torchsig.model.classifier import Classifier
from torchsig.types import Array


def compute_model_output(model: Classifier, dataset: SampleDataset, indices: Array) -> ClassifierOutput:
    """Return the output of ``model`` for the rows of ``dataset`` at ``indices``, on the CPU."""
    features = dataset.get_features(model.descriptor, indices)
    device = dataset.loader.processes.device
    with torch.no_grad(), use_eval_mode(model.head.to(device)):
        outputs = [model.head.judge(chunk.to(device)) for chunk in features.split(CHUNK_ROW_COUNT)]
    return ClassifierOutput(
        logits=torch.cat([output.logits for output in outputs]).cpu(),
        unfamiliar=torch.cat([output.unfamiliar for output in outputs]).cpu(),
    )
