"""The stages of fitting before and after gradient descent, which ``fit_model`` and ``ImageModel`` share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.loading.workers import set_local_thread_count
from torchsig.data.splitting.provenance import serialize_provenance
from torchsig.descriptors.base import Descriptor, fit_descriptor
from torchsig.heads.base import Head
from torchsig.layers.base import use_eval_mode
from torchsig.model.classifier import Classifier
from torchsig.model.serialization import is_library_class
from torchsig.randomness import seed_global_generator, use_cpu_default_device, use_generator
from torchsig.training.training_data import TrainingData


def ensure_fitted_descriptor(descriptor: Descriptor, data: TrainingData) -> None:
    """Move ``descriptor`` to the device of ``data``, and fit it on a sample of the images if it is not fitted."""
    descriptor.to(data.processes.device)
    if not descriptor.needs_fit:
        return

    def fit_on_sample() -> None:
        sample = data.draw_fit_sample()
        fit_descriptor(descriptor, sample.images, sample.masks)

    thread_count = torch.get_num_threads()
    # The fit processes one image at a time, so threads add little throughput and cause contention under load.
    set_local_thread_count(1)
    try:
        _fit_on_rank_zero(descriptor, fit_on_sample, data)
    finally:
        set_local_thread_count(thread_count)


def fit_closed_form(descriptor: Descriptor, head: Head, data: TrainingData) -> Classifier:
    """Fit ``descriptor`` and then ``head`` in place without gradient descent, and return their ``Classifier``."""
    ensure_fitted_descriptor(descriptor, data)
    model = data.build_model(descriptor, head)
    training_set = data.extract_training_features(model)
    head.to(data.processes.device)
    _fit_on_rank_zero(head, lambda: data.task.fit_head(model, training_set), data)
    model.records |= serialize_provenance(data.provenance)
    return model


def finalize_head(model: Classifier, data: TrainingData, has_optimizer_steps: bool) -> None:
    """Refit the calibration and the OOD detector of ``model.head``, which gradient descent invalidates."""

    def calibrate_head() -> None:
        if validation_set := data.extract_calibration_features(model):
            data.task.calibrate_head(model, validation_set)

    def fit_ood_detector() -> None:
        features, targets, groups = data.extract_reference_features(model)
        model.head.fit_familiarity(features, targets, groups)

    with use_eval_mode(model):
        if has_optimizer_steps:
            _fit_on_rank_zero(model.head, calibrate_head, data)
        if not model.head.knows_distances:
            _fit_on_rank_zero(model.head, fit_ood_detector, data)


def synchronize_state(module: nn.Module, processes: ProcessGroup) -> None:
    """Broadcast the ``state_dict`` of ``module`` from rank 0 to all ``processes``."""
    if processes.world_size > 1:
        module.load_state_dict(processes.run_on_rank_zero(lambda: _copy_state_to_cpu(module)))


def _fit_on_rank_zero(module: nn.Module, fit_module: Callable[[], None], data: TrainingData) -> None:
    """Call ``fit_module`` with the seed of ``data`` on rank 0, and load the resulting state in every process."""

    def compute_state() -> dict[str, Tensor]:
        has_only_library_classes = all(
            is_library_class(type(submodule)) or isinstance(submodule, nn.ModuleList) for submodule in module.modules()
        )
        if has_only_library_classes:
            random_state = use_generator(torch.Generator().manual_seed(data.seed))
        else:
            # A user's class draws from the global generator.
            random_state = seed_global_generator(data.seed, data.processes.device)
        with random_state, use_cpu_default_device():
            fit_module()
        return _copy_state_to_cpu(module)

    module.load_state_dict(data.processes.run_on_rank_zero(compute_state))


def _copy_state_to_cpu(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.cpu() for name, value in module.state_dict().items()}
