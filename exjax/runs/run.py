"""An experiment in its run directory: validation, progress and the summary."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from statistics import fmean
from typing import Any

import jax

from exjax.agents.base import OfflineAgent
from exjax.data.buffer import Buffer
from exjax.errors import InputError
from exjax.networks.overrides import check_serializable
from exjax.runs import datasets, distributed, resume, reward_checks
from exjax.runs.config import user_code
from exjax.runs.config.added_settings import find_added_keys
from exjax.runs.config.experiment import Experiment
from exjax.runs.config.loading import flatten_config
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.runs.storage.checkpoints import compute_tree_checksum
from exjax.runs.storage.loop_state import load_state
from exjax.runs.storage.metrics_logger import Row, extract_curves
from exjax.runs.storage.run_directory import Manifest, RunDirectory, is_run
from exjax.training import memory_estimate
from exjax.training.episode_metrics import UNSTABLE_EPISODES
from exjax.training.memory_estimate import format_bytes

#: The config keys that may change when a run resumes.
FREE_KEYS = ("seeds", "steps", "snapshots", "save_seconds", "group_size", "label", "wandb_project")
SUMMARY_METRICS = (
    *("coverage", "bins", "return", "normalized_score", "auroc", "unstable_episodes"),
    *("goals_reached", "goal_distance", "distance_correlation", "effect_of", "plans_through_walls"),
    "success_rate",
)


class Run:
    def __init__(self, experiment: Experiment, workdir: str | Path) -> None:
        """Checks that the run can start or resume in `workdir`, and writes no file."""
        check_serializable(flatten_config(experiment.config))
        self.experiment, self.run_config = experiment, experiment.run_config
        self.directory = RunDirectory(workdir)
        self.failed: dict[int, str] = {}
        self.saved_steps: dict[int, int] = {}  # The step of each seed's latest checkpoint.
        path, step = map(experiment.config.get, ("pretrained", "pretrained_step"))
        self.pretrained = PretrainedCheckpoint(path, step) if path and step else None
        self.offline = isinstance(experiment.agent, OfflineAgent)
        self.data: dict[int, datasets.ChecksummedDataset] = {}  # Offline, by seed.
        self._pretrained_checksums: dict[int, int] = {}  # Of the seeds that have yet to start.
        code = user_code.find_code(experiment.config)
        self._code_hashes = {
            reference.key: reference.content_hash for reference in code if reference.content_hash
        }
        self._read_and_check_progress()

    @property
    def pending(self) -> list[int]:
        unfinished = [
            seed for seed, step in self.saved_steps.items() if step < self.run_config.steps
        ]
        return [seed for seed in unfinished if seed not in self.failed]

    @property
    def finished(self) -> list[int]:
        return [seed for seed, step in self.saved_steps.items() if step == self.run_config.steps]

    @property
    def failures(self) -> str:
        return "; ".join(
            f"seed {seed} failed: {reason}" for seed, reason in sorted(self.failed.items())
        )

    @functools.cached_property
    def seed_bytes(self) -> int:
        loop, agent, shapes = self.experiment.loop, self.experiment.agent, self.experiment.shapes
        return memory_estimate.estimate_memory_bytes(
            loop, agent, shapes, self.run_config.eval_episodes
        )

    def check_memory(self) -> None:
        self.experiment.env.check_machine()  # Not in `__init__`: a login node needs no renderer.
        seeds_per_device = -(-(self.run_config.group_size or 1) // jax.local_device_count())
        required_bytes = self.seed_bytes * seeds_per_device
        available_bytes = memory_estimate.get_available_bytes()
        if required_bytes > available_bytes:
            raise InputError(
                f"this run needs about {format_bytes(required_bytes)} of memory and "
                f"{format_bytes(available_bytes)} is free; lower capacity, batch_size, "
                "eval_episodes or the widths"
            )

    @contextlib.contextmanager
    def open_directory(self, buffer_cache: MutableMapping[Any, Buffer]) -> Iterator[None]:
        """Validates first, so that an error creates no file, then locks and opens the logger."""
        with distributed.synchronize_processes():
            self._read_and_check_progress()
            self._load_and_verify(buffer_cache)
        with self.directory.acquire_lock():
            with distributed.synchronize_processes():
                verified_steps = self.saved_steps
                # Another process may have used the directory before the lock was acquired.
                self._read_and_check_progress()
                if self.saved_steps != verified_steps:
                    self._load_and_verify(buffer_cache)
            with distributed.synchronize_processes():
                if distributed.is_primary_process() and (self._is_changed or self.pending):
                    self._record_start()
                self.logger = self.directory.open_logger(
                    dict(self.saved_steps), self.experiment.config
                )
            with contextlib.closing(self.logger):
                yield

    def merge_process_progress(self) -> None:
        """Merges the saved steps and the failures of all processes."""
        for saved_steps, failed in distributed.gather_from_processes(
            [[*self.saved_steps.items()], [*self.failed.items()]]
        ):
            self.saved_steps = {
                seed: max(step, self.saved_steps[seed]) for seed, step in saved_steps
            }
            self.failed |= dict(failed)

    def write_summary(self) -> None:
        """Writes `summary.json`. A failed seed is listed in it, and excluded from its metrics."""
        self.logger.sort_rows()
        rows = self.directory.read_rows()
        final_row_by_seed = {
            row["seed"]: row for row in rows if row["step"] == self.run_config.steps
        }
        seeds = self.finished
        if missing_seeds := [seed for seed in seeds if seed not in final_row_by_seed]:
            raise InputError(
                f"{self.directory.path}: metrics.csv lacks the last row of seed {missing_seeds[0]}"
            )
        final_rows = [final_row_by_seed[seed] for seed in seeds]
        if self.run_config.eval_every:
            unstable_seeds = {row["seed"] for row in rows if row.get(UNSTABLE_EPISODES)}
            # An unstable evaluation has no return, so a score over the others would be biased.
            returns = extract_curves(
                [row for row in rows if row["seed"] not in unstable_seeds], "return"
            )
            final_rows = [row | _summarize_return_curve(returns[row["seed"]]) for row in final_rows]
        summary: dict[str, Any] = {"seeds": seeds, "metrics": _extract_summary_columns(final_rows)}
        if self.failed:
            summary["failed"] = {str(seed): self.failed[seed] for seed in sorted(self.failed)}
        self.directory.write_summary(summary)

    def _read_and_check_progress(self) -> None:
        directory = self.directory
        self.saved_steps = {
            seed: directory.get_checkpoints(seed).get_latest_step()
            for seed in self.run_config.seeds
        }
        self._is_changed = True
        self._changed_keys: list[str] = []
        if not directory.has_run():
            directory.check_unused()
            return
        directory.read_config()  # Raises for another program's config.json, which must be kept.
        if directory.has_results():
            # Offline, the learning rate schedules depend on `steps`.
            free_keys = set(FREE_KEYS) - ({"steps"} if self.offline else set())
            self._changed_keys = resume.find_changed_keys(directory, self.experiment, free_keys)
            self._is_changed = bool(self._changed_keys)
            resume.check_progress(directory, self.experiment)

    def _load_and_verify(self, buffer_cache: MutableMapping[Any, Buffer]) -> None:
        if not (self._is_changed or self.pending) and self.directory.read_summary():
            return
        if started_seeds := [seed for seed, step in self.saved_steps.items() if step]:
            self.directory.check_manifest_exists()
        for seed in distributed.select_process_shard(started_seeds):
            checkpoints, experiment = self.directory.get_checkpoints(seed), self.experiment
            checkpoints.read_latest(
                functools.partial(
                    load_state, checkpoints, shapes=experiment.shapes, env=experiment.env
                )
            )
        if self.pretrained:
            self._load_pretrained_checksums(self.pretrained)
        if self.offline:
            self._load_datasets(buffer_cache)
        elif self.pending and not started_seeds:
            reward_checks.check_first_steps(self.experiment.env)

    def _load_pretrained_checksums(self, pretrained: PretrainedCheckpoint) -> None:
        def compute_checksum(seed: int) -> int:
            return compute_tree_checksum(pretrained.load(seed))

        new_seeds = [seed for seed in self.pending if not self.saved_steps[seed]]
        self._pretrained_checksums = {seed: compute_checksum(seed) for seed in new_seeds}
        recorded = self.directory.read_manifest().pretrained_checksums
        self._check_input_unchanged("pretrained", recorded, compute_checksum, [])
        for seed in new_seeds if self.experiment.config.get("pretraining_replay") else ():
            if pretrained.load_replay(seed, self.experiment) is None:
                print(
                    f"exjax: {pretrained.directory.path} no longer stores any of the first "
                    f"{pretrained.step:,} steps of seed {seed}, so only new steps are replayed",
                    file=sys.stderr,
                )

    def _load_datasets(self, buffer_cache: MutableMapping[Any, Buffer]) -> None:
        """Loads one dataset for all seeds, or each seed's own buffer if the source is a run."""
        source = self.experiment.config.get("dataset")
        load_shared_data = functools.cache(
            lambda: datasets.load_seed_dataset(self.experiment, None, buffer_cache)
        )

        def load_seed_data(seed: int) -> datasets.ChecksummedDataset:
            if is_run(source):
                return datasets.load_seed_dataset(self.experiment, seed, buffer_cache)
            return load_shared_data()

        def compute_checksum(seed: int) -> int:
            return (self.data.get(seed) or load_seed_data(seed)).checksum

        self.data = {seed: load_seed_data(seed) for seed in self.pending}
        if source:  # The last bits of generated data may differ between machines.
            recorded = self.directory.read_data_checksums()
            self._check_input_unchanged("dataset", recorded, compute_checksum, self.pending)

    def _check_input_unchanged(
        self,
        key: str,
        recorded: dict[int, int],
        compute_checksum: Callable[[int], int],
        reading_seeds: list[int],
    ) -> None:
        """Compares the input at config `key` with the `recorded` checksum of each started seed.

        Unless the path has changed or a seed is new, only `reading_seeds` need the input.
        """
        path, is_moved = self.experiment.config[key], key in self._changed_keys
        seeds = (
            list(self.saved_steps)
            if is_moved or not all(self.saved_steps.values())
            else reading_seeds
        )
        for seed in (seed for seed in seeds if self.saved_steps[seed]):
            if is_moved and seed not in recorded:
                raise InputError(
                    f"{self.directory.path} has no checksum of its {key} to compare {path} with; "
                    f"keep {key}={self.directory.read_config()[key]}"
                )
            if seed in recorded and recorded[seed] != compute_checksum(seed):
                message = f"{path} has changed since {self.directory.path} began with it"
                if key == "dataset" and find_added_keys(self.directory, self.experiment.config):
                    message += (
                        ", or is now read differently; resume with the exjax version in its "
                        "config.json, or use another workdir"
                    )
                raise InputError(message)

    def _record_start(self) -> None:
        """Each write is atomic, and the directory is a valid run after any of them."""
        directory = self.directory
        if not directory.has_run():
            directory.write_config(self.experiment.config)
        manifest = directory.read_manifest() if directory.has_results() else Manifest()
        # This also migrates the rows, so the new format version is written last.
        directory.truncate_rows(self.saved_steps)
        rows = directory.read_rows()
        for seed, step in self.saved_steps.items():
            if step in resume.get_logged_steps(rows, seed):
                manifest.resume_steps[seed] = sorted({*manifest.resume_steps.get(seed, []), step})
        manifest.code_hashes = self._code_hashes
        manifest.added_keys = sorted(find_added_keys(directory, self.experiment.config))
        manifest.pretrained_checksums |= self._pretrained_checksums
        directory.write_manifest(manifest)
        if self.data:
            directory.write_data_checksums(
                {seed: data.checksum for seed, data in self.data.items()}
            )
        directory.remove_summary()
        directory.write_config(self.experiment.config)


def _summarize_return_curve(curve: dict[float, float]) -> Row:
    """Returns the mean and the maximum. The maximum of noisy evaluations is biased upwards."""
    returns = curve.values()
    return {"return_best": max(returns), "return_curve_mean": fmean(returns)} if curve else {}


def _extract_summary_columns(rows: list[Row]) -> dict[str, list[float | None]]:
    """Returns each metric by seed. A seed with an unstable evaluation has None for its scores."""
    names = dict.fromkeys(name for row in rows for name in row if name.startswith(SUMMARY_METRICS))
    columns = {name: [row.get(name) for row in rows] for name in names}
    return {k: v for k, v in columns.items() if any(v) or not k.startswith("unstable_episodes")}
