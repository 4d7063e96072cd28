"""The file layout of run and sweep directories."""

import contextlib
import importlib.metadata
import platform
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import pydantic

import exjax
from exjax.errors import InputError
from exjax.runs import distributed
from exjax.runs.storage import migrations
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.runs.storage.json_files import read_json, write_json
from exjax.runs.storage.locks import acquire_file_lock
from exjax.runs.storage.metric_writers import MetricWriter, TensorBoardWriter, WandbWriter
from exjax.runs.storage.metrics_logger import MetricsLogger, Row, read_rows, write_rows
from exjax.runs.storage.migrations import FORMAT_VERSION

#: The keys of `config.json` that are not settings.
RECORD_KEYS = ("format_version", "versions")
RUN_ENTRIES = (
    *("metrics.csv", "summary.json", "previous_summary.json", "manifest.json"),
    *("data_checksums.json", "checkpoints", "snapshots", "figures", "tensorboard"),
)


class Manifest(pydantic.BaseModel):
    """The identity of a run and of its inputs, independent of their paths."""

    run_id: str = pydantic.Field(default_factory=lambda: secrets.token_hex(8))
    code_hashes: dict[str, str] = {}  # By config key.
    pretrained_checksums: dict[int, int] = {}  # By seed.
    resume_steps: dict[int, list[int]] = {}  # By seed: logged steps that training resumed from.
    added_keys: list[str] = []  # The config keys that did not exist when the run began.


class LockableDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if self.path.is_file():
            raise InputError(f"{path} is a file, not a directory")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Holds the directory's lock, which is released if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with distributed.synchronize_processes():
                try:
                    if distributed.is_primary_process():
                        stack.enter_context(acquire_file_lock(self.path / ".lock", blocking=False))
                except filelock.Timeout as error:
                    raise InputError(f"{self.path} is in use by another process") from error
            yield


class RunDirectory(LockableDirectory):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.figures = self.path / "figures"
        self._config_path = self.path / "config.json"
        self._metrics_path = self.path / "metrics.csv"
        self._data_checksums_path = self.path / "data_checksums.json"
        self._summary_path = self.path / "summary.json"
        self._previous_summary_path = self.path / "previous_summary.json"
        self._manifest_path = self.path / "manifest.json"

    def has_run(self) -> bool:
        return self._config_path.is_file()

    def check_unused(self) -> None:
        """Raises if a new run would overwrite a file. Other files, such as a job log, may exist."""
        for name in RUN_ENTRIES:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} holds {name} but is not a run; use another directory"
                )

    def has_results(self) -> bool:
        """Whether any seed has a checkpoint or a result. If not, the run may be replaced."""
        directories = [*self.path.glob("checkpoints/seed_*"), *self.path.glob("snapshots/seed_*")]
        summaries = (
            path for path in (self._summary_path, self._previous_summary_path) if path.exists()
        )
        return (
            any(CheckpointStore(directory).list_steps() for directory in directories)
            or any(read_json(path).get("seeds") for path in summaries)
            or any(self.read_manifest().resume_steps.values())
        )

    def read_config(self) -> dict[str, Any]:
        """Returns the stored settings, without executing the code that they name."""
        return extract_settings(self._read_config_record(), self._config_path)

    def write_config(self, config: dict[str, Any]) -> None:
        versions = {"exjax": exjax.__version__, "python": platform.python_version()}
        for package in ("jax", "flax", "optax", "orbax-checkpoint", "numpy"):
            versions[package] = importlib.metadata.version(package)
        write_json(
            self._config_path, config | {"format_version": FORMAT_VERSION, "versions": versions}
        )

    def read_summary(self) -> dict[str, Any] | None:
        """Returns the summary, or None until every seed has finished or failed."""
        if not self._summary_path.exists():
            return None
        summary = read_json(self._summary_path)
        if not (
            isinstance(summary.get("metrics"), dict) and isinstance(summary.get("seeds"), list)
        ):
            raise InputError(f"{self._summary_path} was not written by exjax")
        return summary | {"metrics": self._migrate_metrics([summary["metrics"]])[0]}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self._summary_path, summary)
        if "failed" not in summary:
            self._previous_summary_path.unlink(missing_ok=True)

    def remove_summary(self) -> None:
        """Marks the run as unfinished, and keeps its last result until it has a new one."""
        if (summary := self.read_summary()) is not None:
            is_superseding = "failed" not in summary or not self._previous_summary_path.exists()
            if is_superseding and summary["seeds"]:
                write_json(self._previous_summary_path, summary)
            self._summary_path.unlink()

    def read_manifest(self) -> Manifest:
        """Returns the manifest, or an empty one if there is none, as in format 1."""
        if not self._manifest_path.exists():
            return Manifest()
        try:
            return Manifest.model_validate(read_json(self._manifest_path))
        except pydantic.ValidationError as error:
            raise InputError(f"{self._manifest_path} was not written by exjax") from error

    def check_manifest_exists(self) -> None:
        if not self._manifest_path.exists() and self._read_config_record()["format_version"] > 1:
            raise InputError(
                f"{self._manifest_path} is missing; restore it, or use another workdir"
            )

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self._manifest_path, manifest.model_dump())

    def read_data_checksums(self) -> dict[int, int]:
        """Returns the checksum of each seed's dataset, in an offline run."""
        record = read_json(self._data_checksums_path) if self._data_checksums_path.exists() else {}
        return {int(seed): checksum for seed, checksum in record.items()}

    def write_data_checksums(self, checksums: dict[int, int]) -> None:
        write_json(
            self._data_checksums_path,
            {str(s): c for s, c in (self.read_data_checksums() | checksums).items()},
        )

    def get_checkpoints(self, seed: int) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints" / f"seed_{seed}")

    def get_snapshots(self, seed: int) -> CheckpointStore:
        return CheckpointStore(self.path / "snapshots" / f"seed_{seed}")

    def list_saved_seeds(self) -> list[int]:
        """Returns the seeds that have a checkpoint."""
        return [
            seed
            for seed in self.read_config()["seeds"]
            if self.get_checkpoints(seed).get_latest_step()
        ]

    def read_rows(self) -> list[Row]:
        return self._migrate_metrics(read_rows(self._metrics_path))

    def truncate_rows(self, saved_steps: Mapping[int, int]) -> None:
        """Drops the rows after each seed's saved step, which the run will write again."""
        rows = self.read_rows() if any(saved_steps.values()) else []
        write_rows(
            self._metrics_path,
            (row for row in rows if row["step"] <= saved_steps.get(int(row["seed"]), 0)),
        )

    def open_logger(self, saved_steps: dict[int, int], config: dict[str, Any]) -> MetricsLogger:
        def open_writers(seed: int) -> list[MetricWriter]:
            writers: list[MetricWriter] = [
                TensorBoardWriter(self.path / "tensorboard" / f"seed_{seed}", saved_steps[seed])
            ]
            if config["wandb_project"]:
                writers.append(WandbWriter(self.path, seed, config, self.read_manifest().run_id))
            return writers

        return MetricsLogger(self._metrics_path, open_writers)

    def _read_config_record(self) -> dict[str, Any]:
        if not self.has_run():
            raise InputError(f"{self.path} is not a run directory: it has no config.json")
        record = read_json(self._config_path)
        required_types = {"format_version": int, "env": str, "seeds": list, "steps": int}
        if not all(
            isinstance(record.get(key), expected_type)
            for key, expected_type in required_types.items()
        ):
            _get_format_version(record, self._config_path)  # A newer format may have other keys.
            raise InputError(f"{self._config_path} was not written by exjax")
        return record

    def _migrate_metrics[T](self, rows: list[dict[str, T]]) -> list[dict[str, T]]:
        if not (rows and self.has_run()):
            return rows
        record = self._read_config_record()
        env_name, version = record["env"], record["format_version"]
        return [migrations.migrate_metrics(row, env_name, version) for row in rows]


class SweepDirectory(LockableDirectory):
    """Its `sweep.json` lists every run, so that a report includes those that never started."""

    def read_errors(self) -> dict[str, str | None]:
        """Returns each run's error message, or None if it has not failed."""
        path = self.path / "sweep.json"
        if not path.is_file():
            return {}
        values = read_json(path)
        if "format_version" not in values or not isinstance(values.get("runs"), dict):
            raise InputError(f"{path} was not written by exjax")
        return values["runs"]

    def write_errors(self, errors: dict[str, str | None]) -> None:
        if distributed.is_primary_process():
            record = {"format_version": FORMAT_VERSION, "runs": self.read_errors() | errors}
            write_json(self.path / "sweep.json", record)

    def has_succeeded(self, name: str) -> bool:
        summary = RunDirectory(self.path / name).read_summary()
        return summary is not None and "failed" not in summary


def extract_settings(record: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns the settings in `record`, the content of `path`, in the current format."""
    settings = {key: value for key, value in record.items() if key not in RECORD_KEYS}
    return migrations.migrate_config(settings, _get_format_version(record, path))


def _get_format_version(record: Mapping[str, Any], path: Path) -> int:
    if not isinstance(version := record.get("format_version", FORMAT_VERSION), int):
        raise InputError(f"{path} was not written by exjax")
    if version > FORMAT_VERSION:
        raise InputError(f"{path.parent} has format {version}, which needs a newer exjax")
    return version


def is_run(source: str | Path | None) -> bool:
    path = Path(source or "").expanduser()
    return bool(source) and path.is_dir() and RunDirectory(path).has_run()
