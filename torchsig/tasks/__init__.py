"""The task-specific logic of training and evaluation, with one subpackage for each task."""

from torchsig.errors import InputError
from torchsig.tasks.base import Task
from torchsig.tasks.classification import ClassificationTask

DEFAULT_TASK = "classification"
TASKS: dict[str, type[Task]] = {"classification": ClassificationTask}


def resolve_task(task: str | Task) -> Task:
    """Return ``task`` if it is a ``Task``, and otherwise a new instance of ``TASKS[task]``."""
    if isinstance(task, Task):
        return task
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"task must be a Task instance or one of {', '.join(TASKS)}, got {task!r}.")
    return TASKS[task]()


__all__ = ["DEFAULT_TASK", "TASKS", "ClassificationTask", "Task", "resolve_task"]
