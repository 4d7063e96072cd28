"""Validation of the output paths that a user passes, before any work is done."""

from pathlib import Path

from exjax.errors import InputError
from exjax.runs.storage.run_directory import RUN_ENTRIES


def validate_output_file(out: str | Path, overwrite: bool) -> Path:
    """Returns `out` as a path. `overwrite` never permits replacing a file of a run."""
    path = Path(out).expanduser()
    if path.is_dir():
        raise InputError(f"{out} is a directory; give the name of a file")
    check_not_run_file(path)
    if path.exists() and not overwrite:
        raise InputError(f"{out} exists; choose another name, or pass --overwrite")
    return path


def check_not_run_file(path: Path) -> None:
    """Raises `InputError` if `path`, with or without symlinks resolved, belongs to a run."""
    if path.name == "sweep.json" and path.exists():
        raise InputError(f"{path} belongs to the sweep in {path.parent}; choose another name")
    for candidate in (path.resolve(), path.parent.resolve() / path.name):
        for directory in candidate.parents:
            if _is_reserved(candidate.relative_to(directory)) and _is_run_directory(directory):
                raise InputError(f"{path} belongs to the run in {directory}; choose another name")


def _is_reserved(relative_path: Path) -> bool:
    """Datasets, videos and reports may be stored in a run directory, under other names."""
    entry = relative_path.parts[0]
    if entry == "figures":
        return relative_path.suffix in ("", ".png")
    return entry in RUN_ENTRIES or entry.endswith((".json", ".lock"))


def _is_run_directory(directory: Path) -> bool:
    """Parses no file, so that a damaged run is protected too."""
    entries = ("metrics.csv", "summary.json", "checkpoints")
    return (directory / "config.json").is_file() and any((directory / e).exists() for e in entries)
