"""The base class of all heads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.primitives.statistics import CHUNK_ROW_COUNT, LazyRows, Rows, compute_column_statistics
from torchsig.functional.tensors import disable_autocast, get_float_dtype
from torchsig.heads.calibration import compute_sample_weights, fit_calibration
from torchsig.heads.ood_detector import OODDetector
from torchsig.heads.validation import assign_validation_folds
from torchsig.layers.base import Fittable
from torchsig.randomness import fork_generator, get_generator, use_cpu_default_device

MAX_CLASS_COUNT = 100_000
# This many rows suffice to estimate the out-of-distribution threshold.
_MAX_OOD_ROW_COUNT = 2048
_OOD_FOLD_COUNT = 3
# Out-of-distribution logits are multiplied by distance ** -6. Clamping the distance preserves the class ranking
# in float32 probabilities.
_OOD_DECAY_EXPONENT = -6
_MAX_OOD_DISTANCE = 3


class ClassifierOutput(NamedTuple):
    """The result of ``Head.judge`` and ``Classifier.judge``.

    Attributes:
        logits: ``(..., K)``, scaled toward zero for out-of-distribution inputs.
        unfamiliar: ``(...)`` booleans, true for out-of-distribution inputs.
    """

    logits: Tensor
    unfamiliar: Tensor


class Head(Fittable):
    """Maps features ``(..., F)`` to logits ``(..., K)``, whose softmax is the calibrated class probabilities.

    Without ``in_features`` and ``num_classes``, ``fit`` infers both. With both, the head is initialized randomly and
    runs without ``fit``. A subclass defines ``default_epochs``, ``fit_scores`` and ``score``.

    Args:
        in_features: ``F``, for use without ``fit``.
        num_classes: ``K``, for use without ``fit``.
        balanced: Whether to weight all classes equally. The probabilities then assume a uniform class prior.
        **options: The other constructor arguments of a subclass, which a checkpoint stores.
    """

    default_epochs: ClassVar[int]
    default_learning_rate: ClassVar[float] = 1e-3
    # Whether `fit_scores` reads the features only by `split` and row indexing, so that they need not fit in memory.
    supports_lazy_features: ClassVar[bool] = False
    mean: Tensor
    scale: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(self, in_features: int | None, num_classes: int | None, balanced: bool, **options: Any) -> None:
        super().__init__(in_features=in_features, num_classes=num_classes, balanced=balanced, **options)
        sizes = (in_features, num_classes)
        if sizes != (None, None) and not all(size is not None and size > 0 for size in sizes):
            raise InputError(
                "in_features and num_classes must both be positive or both be None, "
                f"got in_features={in_features} and num_classes={num_classes}."
            )
        self.balanced = balanced
        for state_name, initial_tensor in _create_identity_scaling(in_features or 0, num_classes or 0).items():
            self.register_buffer(state_name, initial_tensor)
        self.familiarity = OODDetector()
        self.fit_device = torch.device("cpu")

    @property
    def knows_distances(self) -> bool:
        """Whether the out-of-distribution detector is fitted. If False, ``judge`` flags no row."""
        return self.familiarity.is_fitted

    def fit(
        self,
        features: Rows,
        labels: Tensor,
        groups: Tensor | None = None,
        blocks: Sequence[int] | None = None,
        num_classes: int | None = None,
    ) -> Self:
        """Fit the head and its out-of-distribution detector. ``torch.manual_seed`` seeds the fit.

        The matrix products run on a GPU if ``features`` or the head is on one. Random numbers are drawn on the CPU.

        Args:
            features: ``(N, F)``. The head is moved to ``features.device``.
            labels: ``(N,)`` class indices.
            groups: ``(N,)`` integer group ids. The rows of a group are assigned to the same validation fold.
            blocks: The sizes of the consecutive blocks of related features, which sum to ``F``.
            num_classes: ``K``. The default is the constructor's ``num_classes``, or else ``labels.max() + 1``.

        Returns:
            The head itself.
        """
        class_count = num_classes or self.options["num_classes"]
        _check_training_data(features, labels, groups, class_count)
        feature_count = features.shape[1]
        block_sizes = list(blocks or [feature_count])
        if sum(block_sizes) != feature_count or min(block_sizes) < 1:
            raise InputError(
                f"blocks must be positive sizes that sum to the {feature_count} features, got {len(block_sizes)} "
                f"sizes with sum {sum(block_sizes)} and minimum {min(block_sizes)}."
            )
        class_count = class_count or int(labels.max()) + 1
        device = features[:1].device
        self.fit_device = _select_fit_device(device, self.mean.device)
        if not (isinstance(features, LazyRows) and self.supports_lazy_features):
            features = features[:].detach().cpu()
        labels = labels.cpu().long()
        groups = torch.arange(len(labels), device="cpu") if groups is None else groups.cpu()
        self.cpu()
        with _use_fit_modes(self.fit_device):
            mean, standard_deviation, has_variance = compute_column_statistics(features)
            scale = torch.where(has_variance, standard_deviation, mean.abs().clamp(min=1))
            self.set_fitted(mean=mean, scale=scale, gain=torch.ones(class_count), offset=torch.zeros(class_count))
            self.fit_scores(cast(Tensor, features), labels, groups, block_sizes, class_count)
        self.to(self.fit_device).fit_familiarity(features, labels, groups)
        return self.to(device)

    def fit_familiarity(self, features: Rows, labels: Tensor, groups: Tensor) -> None:
        """Fit the out-of-distribution detector. Called by ``fit``, and required again after descriptor training.

        Args:
            features: ``(N, F)`` training features.
            labels: ``(N,)`` class indices, on the CPU.
            groups: ``(N,)`` integer group ids, on the CPU.
        """
        device = _select_fit_device(self.mean.device)
        # The generator is forked so that this step does not change the random numbers of later training.
        with _use_fit_modes(device), fork_generator():
            sample_weights = compute_sample_weights(labels, is_balanced=True)
            sample_count = min(len(labels), _MAX_OOD_ROW_COUNT)
            indices = torch.multinomial(sample_weights, sample_count, generator=get_generator())
            standardized_features = self.standardise(features[indices].to(self.mean.device)).float().to(device)
            folds = assign_validation_folds(labels[indices], groups[indices], _OOD_FOLD_COUNT)
            self.familiarity.fit(standardized_features, folds)
        self.familiarity.to(self.mean.device)

    def calibrate(self, features: Tensor, labels: Tensor) -> Self:
        """Refit the gain and offset of each logit on held-out data.

        Args:
            features: ``(N, F)`` features that were not used to train the weights.
            labels: ``(N,)`` class indices.

        Returns:
            The head itself.
        """
        _check_training_data(features, labels, groups=None, class_count=len(self.offset) or None)
        with torch.no_grad(), use_cpu_default_device():
            logits = torch.cat([self(chunk.to(self.mean.device)).cpu() for chunk in features.split(CHUNK_ROW_COUNT)])
            calibration = fit_calibration(logits - self.offset.cpu(), labels.cpu().long(), self.balanced)
            self.set_fitted(gain=self.gain.cpu() * calibration.gain, offset=calibration.bias)
        return self

    def fit_scores(self, features: Tensor, labels: Tensor, groups: Tensor, blocks: list[int], classes: int) -> None:
        """Fit the state that ``score`` uses. ``fit`` passes validated CPU tensors, after setting the standardization.

        ``fit_device`` is the device on which to run large computations.

        Args:
            features: ``(N, F)``, not standardized.
            labels: ``(N,)`` class indices.
            groups: ``(N,)`` integer group ids.
            blocks: The sizes of the feature blocks, which sum to ``F``.
            classes: The number of classes, ``K``.
        """
        raise NotImplementedError

    def score(self, standardised: Tensor) -> Tensor:
        """Compute uncalibrated class scores.

        Args:
            standardised: ``(..., F)``, the output of ``standardise``.

        Returns:
            The scores ``(..., K)``.
        """
        raise NotImplementedError

    def standardise(self, features: Tensor) -> Tensor:
        """Subtract the training mean of each feature, and divide by its training standard deviation.

        Args:
            features: ``(..., F)``.

        Returns:
            The standardized features ``(..., F)``.
        """
        dtype = get_float_dtype(features)
        return (features.to(dtype) - self.mean.to(dtype)) / self.scale.to(dtype)

    def judge(self, features: Tensor) -> ClassifierOutput:
        """Compute the logits, and flag out-of-distribution rows.

        A row is flagged if its distance to the training data exceeds the 98th percentile of held-out training rows.
        Above that threshold the logits decay quickly toward zero. The most probable class does not change.

        Args:
            features: ``(..., F)``.

        Returns:
            A named tuple of ``logits`` ``(..., K)`` and the boolean out-of-distribution flags ``unfamiliar`` ``(...)``.
        """
        logits = self(features)
        if not self.knows_distances:
            return ClassifierOutput(logits, torch.zeros_like(logits[..., 0], dtype=torch.bool))
        with disable_autocast(features):
            relative_distance = self.familiarity(self.standardise(features))
        logit_scale = relative_distance.clamp(1, _MAX_OOD_DISTANCE) ** _OOD_DECAY_EXPONENT
        # A NaN distance fails this comparison, so its row is flagged.
        is_in_distribution = relative_distance <= 1
        return ClassifierOutput(logits * logit_scale.unsqueeze(-1), ~is_in_distribution)

    def forward(self, features: Tensor) -> Tensor:
        """Compute the calibrated logits, without the out-of-distribution scaling of ``judge``.

        Args:
            features: ``(..., F)``, not standardized.

        Returns:
            Logits ``(..., K)``.
        """
        if self.options["in_features"] is None:
            self.check_fitted()
        if features.shape[-1:] != self.mean.shape:
            raise InputError(f"features must have shape (..., {len(self.mean)}), got {tuple(features.shape)}.")
        with disable_autocast(features):
            scores = self.score(self.standardise(features))
            return scores * self.gain.to(scores.dtype) + self.offset.to(scores.dtype)

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        feature_count = self.options["in_features"] or 0
        class_count = self.options["num_classes"] or 0
        self._assign_state(
            **_create_identity_scaling(feature_count, class_count),
            **self._create_initial_state(feature_count, class_count),
        )

    def _create_initial_state(self, feature_count: int, class_count: int) -> dict[str, Tensor]:
        """Return the initial value of each parameter and buffer that a subclass adds, keyed by name."""
        return {}


def _create_identity_scaling(feature_count: int, class_count: int) -> dict[str, Tensor]:
    """Return the standardization and calibration buffers that leave features and scores unchanged."""
    return {
        "mean": torch.zeros(feature_count),
        "scale": torch.ones(feature_count),
        "gain": torch.ones(class_count),
        "offset": torch.zeros(class_count),
    }


def _select_fit_device(*devices: torch.device) -> torch.device:
    """Return the first accelerator in ``devices``, or else the CPU. MPS is excluded, since it has no float64."""
    return next((device for device in devices if device.type not in ("cpu", "mps")), torch.device("cpu"))


@contextmanager
def _use_fit_modes(device: torch.device) -> Iterator[None]:
    """Disable gradients, and autocast on the CPU and on ``device``, and create new tensors on the CPU."""
    with (
        torch.no_grad(),
        disable_autocast(torch.empty(0, device="cpu")),
        disable_autocast(torch.empty(0, device=device)),
        use_cpu_default_device(),
    ):
        yield


def _check_training_data(features: Rows, labels: Tensor, groups: Tensor | None, class_count: int | None) -> None:
    row_vectors = {"labels": labels} if groups is None else {"labels": labels, "groups": groups}
    for parameter_name, argument in {"features": features, **row_vectors}.items():
        if not isinstance(argument, Rows):
            raise TypeError(f"{parameter_name} must be a torch tensor, got {type(argument).__name__}.")
    feature_shape = tuple(features.shape)
    if len(feature_shape) != 2 or 0 in feature_shape:
        raise InputError(f"features must have shape (N, F) with N > 0 and F > 0, got {feature_shape}.")
    for parameter_name, vector in row_vectors.items():
        if tuple(vector.shape) != feature_shape[:1]:
            raise InputError(
                f"{parameter_name} must have shape {feature_shape[:1]} to match features {feature_shape}, "
                f"got {tuple(vector.shape)}."
            )
    _check_class_indices(labels, class_count)
    is_finite_row = torch.cat([chunk.isfinite().all(1) for chunk in features.split(CHUNK_ROW_COUNT)])
    if not is_finite_row.all():
        non_finite_indices = (~is_finite_row).nonzero()
        row_index = int(non_finite_indices[0])
        raise InputError(f"features must be finite, got NaN or infinity in row {row_index}.")


def _check_class_indices(labels: Tensor, class_count: int | None) -> None:
    if labels.is_floating_point():
        raise InputError(f"labels must be integer class indices, got dtype {labels.dtype}.")
    if labels.min() < 0:
        raise InputError(f"labels must be non-negative class indices, got {int(labels.min())}.")
    max_label = int(labels.max())
    if class_count is not None and max_label >= class_count:
        raise InputError(f"labels must be class indices below num_classes={class_count}, got {max_label}.")
    if max_label >= MAX_CLASS_COUNT:
        raise InputError(f"labels must be class indices below {MAX_CLASS_COUNT:,}, got {max_label:,}.")
