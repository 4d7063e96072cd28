"""The `run` command: trains one experiment."""

from pathlib import Path
from typing import Any

from exjax.analysis import run_figures
from exjax.errors import RunError
from exjax.runs import scheduler
from exjax.runs.config.experiment import build_experiment_for_directory
from exjax.runs.run import Run
from exjax.runs.storage.run_directory import RunDirectory


def run(config: Any, workdir: str | Path, progress: bool = True) -> dict[str, Any]:
    """Trains every seed of `config`, a config or its name, and returns `summary.json`'s content.

    The same call resumes an unfinished run, and more `steps` or `seeds` extend a finished one.
    """
    training_run = Run(build_experiment_for_directory(RunDirectory(workdir), config), workdir)
    training_run.check_memory()
    scheduler.train_runs([training_run], progress, on_finish=run_figures.draw_figures)
    if training_run.failed:
        raise RunError(training_run.failures)
    return training_run.directory.read_summary() or {}
