"""The `sweep` command: runs the stages of an experiment file, with one directory per run."""

import dataclasses
import fnmatch
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from exjax.analysis import run_figures
from exjax.commands.slurm import SlurmJob, SlurmLauncher
from exjax.errors import InputError, RunError, format_error
from exjax.runs import distributed, scheduler
from exjax.runs.config.experiment import Experiment, build_experiment_for_directory
from exjax.runs.config.loading import call_file, flatten_config, with_overrides
from exjax.runs.config.unread import find_unread_settings
from exjax.runs.replica_group import ReplicaGroup
from exjax.runs.run import Run
from exjax.runs.storage.json_files import read_json
from exjax.runs.storage.run_directory import RunDirectory, SweepDirectory
from exjax.training import memory_estimate
from exjax.utils import registry

#: The value `sweep:stage/run` resolves to the directory of that earlier run.
REFERENCE_PREFIX = "sweep:"
NAME_PATTERN = re.compile(r"\w[\w.,=+-]{0,199}")


@dataclasses.dataclass
class SweepRun:
    name: str  # stage/run
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    run: Run | None = None
    dependencies: tuple[str, ...] = ()
    error: str | None = None

    def check_memory(self) -> None:
        try:
            if self.run and self.run.pending:
                self.run.check_memory()
        except Exception as error:  # This traces the loop, and with it any user-defined class.
            self.error = format_error(error)

    def format_status(self) -> str:
        if self.run is None or self.error:
            return f"{self.name}: FAILED: {self.error}"
        run_config, finished_count = self.run.run_config, len(self.run.finished)
        return (
            f"{self.name}: {finished_count} of {len(run_config.seeds)} seeds done, "
            f"{run_config.steps:,} steps and "
            f"{memory_estimate.format_bytes(self.run.seed_bytes)} a seed"
        )


def sweep(
    experiment: str | Path,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    only: str = "*",
    dry_run: bool = False,
    progress: bool = True,
    slurm: Mapping[str, Any] | None = None,
) -> list[SweepRun]:
    """Trains the runs of an experiment file whose `stage/run` names match the glob `only`.

    `overrides` apply to every run. If any run fails, `RunError` is raised after the others finish.
    With `slurm`, a dictionary of options such as `partition`, each run is a Slurm job.
    """
    sweep_directory = SweepDirectory(workdir)
    _check_sweep_record(sweep_directory.path / "sweep.json")
    stages = _load_stages(str(experiment))
    planned: dict[Path, Experiment] = {}
    selected_stages = [
        [
            _create_entry(name, config, sweep_directory.path, overrides or {}, planned)
            for name, config in stage.items()
            if fnmatch.fnmatch(name, only)
        ]
        for stage in stages
    ]
    entries = [entry for stage in selected_stages for entry in stage]
    if not entries:
        raise InputError(f"no run of {experiment} matches {only!r}")

    for entry in entries:
        if slurm is None:
            entry.check_memory()
        entry.error = next(filter(None, distributed.gather_from_processes(entry.error)), None)
    if overrides:
        _check_overrides(overrides, entries)

    if dry_run:
        print(*(entry.format_status() for entry in entries), sep="\n")
    else:
        launcher = None if slurm is None else SlurmLauncher(sweep_directory.path / "slurm", slurm)
        with sweep_directory.acquire_lock():
            # A finished run that this command cannot use has not failed.
            recorded_names = {
                entry.name
                for entry in entries
                if not (entry.error and _has_summary(sweep_directory.path / entry.name))
            }
            sweep_directory.write_errors(
                {e.name: e.error for e in entries if e.name in recorded_names}
            )
            for stage in selected_stages:
                ready_runs = _select_ready_runs(stage, sweep_directory)
                if launcher:
                    _submit_runs(ready_runs, launcher)
                else:
                    _train_runs(ready_runs, progress)
                sweep_directory.write_errors(
                    {e.name: e.error for e in stage if e.name in recorded_names}
                )
    if failed := [entry for entry in entries if entry.error]:
        reasons = "; ".join(f"{entry.name}: {entry.error}" for entry in failed)
        raise RunError(f"{len(failed)} of {len(entries)} runs failed: {reasons}")
    return entries


def _check_sweep_record(path: Path) -> None:
    if path.exists():
        record = read_json(path)
        if not (isinstance(record.get("runs"), dict) and type(record.get("format_version")) is int):
            raise InputError(f"{path} was not written by exjax; use another workdir")


def _check_overrides(overrides: Mapping[str, Any], entries: list[SweepRun]) -> None:
    """Raises `InputError` if no run can start with `overrides`, or if no run reads one of them."""
    valid_runs = [(entry, entry.run) for entry in entries if entry.run and not entry.error]
    if not valid_runs:
        raise InputError(
            f"no run can start with these overrides; {entries[0].name}: {entries[0].error}"
        )
    unread = [find_unread_settings(entry.config, run.experiment) for entry, run in valid_runs]
    for key in flatten_config(with_overrides({}, overrides, kind="preset")):
        if all(key in causes for causes in unread):
            raise InputError(f"{key} would have no effect on any run: {unread[0][key].reason}")


def _has_summary(workdir: Path) -> bool:
    return (workdir / "summary.json").is_file()


def _load_stages(experiment: str) -> list[dict[str, Any]]:
    """Returns each stage of the experiment file as {"stage/run": config}."""
    stages = call_file("experiment", experiment, registry.EXPERIMENTS, "get_stages")
    if not isinstance(stages, Mapping) or not all(isinstance(s, Mapping) for s in stages.values()):
        raise InputError(f"{experiment}: get_stages() must return {{stage: {{run: config}}}}")
    earlier_runs: set[str] = set()
    for stage, runs in stages.items():
        for name in (name for name in (stage, *runs) if not NAME_PATTERN.fullmatch(str(name))):
            raise InputError(
                f"{experiment}: {name!r} names a directory; use letters, digits and _.,=+-"
            )
        for run, config in runs.items():
            for _, dependency in _find_references(with_overrides(config, {})):
                if dependency not in earlier_runs:
                    raise InputError(
                        f"{stage}/{run} needs {dependency}, which is in no earlier stage"
                    )
        earlier_runs |= {f"{stage}/{run}" for run in runs}
    return [{f"{stage}/{run}": runs[run] for run in runs} for stage, runs in stages.items()]


def _find_references(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields (config key, "stage/run") for each value that references an earlier run."""
    for key, value in flatten_config(values).items():
        if isinstance(value, str) and value.startswith(REFERENCE_PREFIX):
            yield key, value.removeprefix(REFERENCE_PREFIX)


def _create_entry(
    name: str,
    config: Any,
    root: Path,
    overrides: Mapping[str, Any],
    planned: dict[Path, Experiment],
) -> SweepRun:
    """Builds one run, and adds its experiment to `planned` for later stages to inherit from."""
    entry = SweepRun(name)
    try:
        # An override need not be read by every run; `_check_overrides` finds the unread ones.
        values = with_overrides(config, overrides, kind="preset")
        references = dict(_find_references(values))
        entry.config = with_overrides(
            values, {key: str(root / run) for key, run in references.items()}
        )
        entry.dependencies = tuple(references.values())
        planned[root / name] = build_experiment_for_directory(
            RunDirectory(root / name), entry.config, planned
        )
        entry.run = Run(planned[root / name], root / name)
    except Exception as error:  # A user-defined class can raise any type.
        entry.error = format_error(error)
    return entry


def _select_ready_runs(
    stage: list[SweepRun], sweep_directory: SweepDirectory
) -> dict[Run, SweepRun]:
    """Returns the runs of `stage` that have no error and whose dependencies have finished."""
    for entry in stage:
        for dependency in entry.dependencies:
            if not sweep_directory.has_succeeded(dependency):
                entry.error = entry.error or f"it needs {dependency}, which has not finished"
        if entry.error:
            print(entry.format_status(), file=sys.stderr)
    return {entry.run: entry for entry in stage if entry.run and not entry.error}


def _submit_runs(entries_by_run: dict[Run, SweepRun], launcher: SlurmLauncher) -> None:
    pending_runs = {
        run: entry
        for run, entry in entries_by_run.items()
        if run.pending or not run.directory.read_summary()
    }
    jobs = [SlurmJob(entry.config, run.directory.path) for run, entry in pending_runs.items()]
    for entry, error in zip(pending_runs.values(), launcher.run_jobs(jobs), strict=True):
        entry.error = error


def _train_runs(entries_by_run: dict[Run, SweepRun], progress: bool) -> None:
    def record_error(runs: ReplicaGroup | Run, error: Exception) -> None:
        if isinstance(runs, ReplicaGroup):
            runs.mark_failed(format_error(error))
        else:
            entries_by_run[runs].error = format_error(error)

    scheduler.train_runs(list(entries_by_run), progress, run_figures.draw_figures, record_error)
    for run, entry in entries_by_run.items():
        entry.error = entry.error or run.failures or None
