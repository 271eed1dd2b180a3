"""The tasks of lm-evaluation-harness."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from .._memory import lack_of_memory
from ..hf.folder import first_line

Metrics = dict[str, dict[str, float]]  # by the task, and then by the metric


class Tasks:
    """Names that the harness knows, or its YAML files. Their data is fetched at once, before any model is loaded."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ModuleNotFoundError as error:
            raise ValueError(f"tasks needs {error.name}, which the extra qkit-modules[tasks] installs") from error
        # Listing the harness's own tasks reads thousands of files.
        self.manager = TaskManager(include_defaults=not all(name.endswith(".yaml") for name in names))
        self.names, self.limit = list(names), limit
        for name in names:
            try:
                self.manager.load([name])
            except Exception as error:  # a task's own code, and the library that fetches its data, may raise anything
                if lack_of_memory(error):
                    raise
                raise ValueError(
                    f"tasks must be ones that lm-eval can load, got {name!r}: {first_line(error)}"
                ) from error

    def scores(self, model: Any, tokenizer: Any) -> Metrics:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with contextlib.redirect_stdout(sys.stderr):
            runner = HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=8)
            found = simple_evaluate(
                runner, tasks=self.names, limit=self.limit, task_manager=self.manager, log_samples=False
            )
        return {
            task: {
                key.removesuffix(",none"): float(value) for key, value in own.items() if "," in key and value != "N/A"
            }
            for task, own in found["results"].items()
        }
