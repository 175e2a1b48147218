"""Restarting a command whose images change or become unreadable, so that results use one version of each image."""

import copy
from collections.abc import Callable

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from torchsig.commands.job import Job
from torchsig.data.dataset import SampleDataset
from torchsig.data.images.snapshots import CONTENT_CHANGED_CAUSE, StaleImagesError
from torchsig.data.notes import format_list_note
from torchsig.model.classifier import Classifier
from torchsig.training.reading import read_dataset, read_samples


def run_on_dataset[Result](job: Job, model: Classifier, run_attempt: Callable[[SampleDataset, bool], Result]) -> Result:
    """Read the data set of ``job`` for ``model``, and call ``run_attempt(dataset, is_restart)``.

    After a ``StaleImagesError``, the listed images are read again and the call is repeated. An image that changes a
    second time or cannot be read is marked as unreadable, so ``skip_unreadable`` applies and the
    number of restarts is bounded.
    """
    # The directory is listed only once, so that a deleted file is reported.
    samples = read_samples(job.data_options, job.task, model)
    # These callbacks store their best score, which must not come from an aborted attempt.
    callbacks = [callback for callback in job.callbacks if isinstance(callback, EarlyStopping | ModelCheckpoint)]
    initial_states = copy.deepcopy([callback.state_dict() for callback in callbacks])
    changed_names: set[str] = set()
    failures: dict[str, str] = {}
    while True:
        try:
            dataset = read_dataset(job.data_options, job.task, model, samples, failures)
            return run_attempt(dataset, bool(changed_names))
        except StaleImagesError as error:
            causes = error.causes
        failures |= {
            name: cause for name, cause in causes.items() if cause != CONTENT_CHANGED_CAUSE or name in changed_names
        }
        changed_names.update(causes)
        job.processes.print_lines(*format_list_note("Restarting, because images changed or became unreadable", causes))
        for callback, state in zip(callbacks, copy.deepcopy(initial_states), strict=True):
            if isinstance(callback, ModelCheckpoint):
                # ModelCheckpoint ignores a state that was saved before its dirpath was resolved.
                state["dirpath"] = callback.dirpath
            callback.load_state_dict(state)
