"""Balanced accuracy as a torchmetrics ``Metric``."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import multiclass_stat_scores
from torchmetrics.utilities import dim_zero_cat


class BalancedAccuracy(Metric):
    """The mean recall of the classes that occur among the targets.

    ``MulticlassRecall`` also averages over classes that are only predicted, and rejects a target index of K or more
    for probabilities ``(N, K)``. This metric treats such an index as an unknown class with a recall of 0.
    """

    higher_is_better = True
    full_state_update = False
    predicted_classes: list[Tensor]
    targets: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("predicted_classes", default=[], dist_reduce_fx="cat")
        self.add_state("targets", default=[], dist_reduce_fx="cat")

    def update(self, probabilities: Tensor, targets: Tensor) -> None:
        """Add ``probabilities`` ``(N, K)`` and their class indices ``targets`` ``(N,)``."""
        self.predicted_classes.append(probabilities.argmax(-1))
        self.targets.append(targets)

    def compute(self) -> Tensor:
        """Return the metric as a float64 scalar."""
        predicted_classes = dim_zero_cat(self.predicted_classes)
        targets = dim_zero_cat(self.targets)
        class_count = max(2, int(torch.maximum(predicted_classes.max(), targets.max())) + 1)
        counts = multiclass_stat_scores(predicted_classes, targets, class_count, average=None, validate_args=False)
        true_positives, _false_positives, _true_negatives, _false_negatives, support = counts.unbind(1)
        recalls = true_positives.double() / support
        return recalls[support > 0].mean()
