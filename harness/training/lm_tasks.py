"""Finding the tasks of lm-evaluation-harness, and fetching their data. A login node does this too."""

import contextlib
import functools
import io
from typing import Any

from harness.config.evaluation import EvalSettings
from harness.errors import UserError, did_you_mean, first_line


def load_tasks(settings: EvalSettings) -> Any:
    """Returns the manager that knows them."""
    files = {str(file) for file in settings.task_files if file.is_file()}
    names = [task for task in settings.lm_eval if task not in files]
    manager = _manager(with_built_ins=bool(names))
    for name in (name for name in names if name not in manager.task_index):
        raise UserError(f"eval.lm_eval: there is no task or file '{name}'.{did_you_mean(name, manager.all_tasks)}")
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # progress bars
            tasks = manager.load(list(settings.lm_eval))["tasks"]
    except Exception as error:
        raise UserError(f"eval.lm_eval: a task does not load ({type(error).__name__}: {first_line(error)}).") from None
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(
                f"eval.lm_eval: {name} runs generated code, or is not all text. Use lm_eval itself on model/."
            )
    return manager


@functools.cache
def _manager(with_built_ins: bool) -> Any:
    """Indexing the built-in tasks takes seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=with_built_ins)
