"""Finds finished runs, and groups them into the methods and tasks of a comparison."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from exjax.analysis.run_scores import read_scores
from exjax.errors import InputError, format_error
from exjax.runs.config.dataset import DatasetConfig
from exjax.runs.config.environment import EnvConfig
from exjax.runs.config.loading import flatten_config
from exjax.runs.config.stored_spaces import SPACE_KEYS
from exjax.runs.config.validation import get_config_keys, validate_setting
from exjax.runs.run import FREE_KEYS
from exjax.runs.storage.metrics_logger import Row
from exjax.runs.storage.run_directory import RunDirectory, SweepDirectory, is_run

#: The top-level settings and groups that define the task.
TASK_KEYS = {*get_config_keys(EnvConfig), "env_source"}
DATA_KEYS = {*get_config_keys(DatasetConfig)}
IGNORED_KEYS = {*FREE_KEYS, *DATA_KEYS, "log_every", "eval_every", "keep_physics"} - {"steps"}


@dataclasses.dataclass
class RunResult:
    """The seeds of one run directory that a report includes."""

    directory: RunDirectory
    config: dict[str, Any]
    scores: dict[int, dict[str, float]]  # By seed and metric.
    method: str
    task: str
    rows: list[Row]  # Of metrics.csv. Empty if that is unreadable.
    data_checksums: dict[int, int]  # By seed.

    @property
    def name(self) -> str:
        return _get_method_name(self.config)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that define the method, by dotted key."""
        excluded_keys = {*TASK_KEYS, *SPACE_KEYS}
        flat = flatten_config({k: v for k, v in self.config.items() if k not in excluded_keys})
        return {key: flat[key] for key in flat if key not in IGNORED_KEYS}

    @property
    def env_settings(self) -> dict[str, Any]:
        return flatten_config({k: v for k, v in self.config.items() if k in TASK_KEYS})


def collect_results(paths: Sequence[str | Path]) -> tuple[list[RunResult], list[str]]:
    """Returns the results under `paths`, and a note on each omission or mismatch."""
    notes: list[str] = []
    results = [
        result for path in _find_run_paths(paths, notes) if (result := _read_result(path, notes))
    ]
    _disambiguate_names(results, notes)
    _drop_duplicate_seeds(results, notes)
    results = [result for result in results if result.scores]
    if not results:
        raise InputError("; ".join([f"no finished run in {', '.join(map(str, paths))}", *notes]))
    _check_settings_match(results, notes)
    return results, notes


def _find_run_paths(paths: Sequence[str | Path], notes: list[str]) -> list[Path]:
    run_paths: dict[Path, Path] = {}
    for root in (Path(path).expanduser() for path in paths):
        if not root.is_dir():
            raise InputError(f"{root} is not a directory")
        summaries = (f for f in root.rglob("summary.json") if f.with_name("metrics.csv").exists())
        runs = sorted({file.parent for file in (*root.rglob("config.json"), *summaries)})
        run_paths |= {run.resolve(): run for run in runs}
        for sweep in (file.parent for file in sorted(root.rglob("sweep.json"))):
            for name, error in _read_sweep_errors(sweep, notes).items():
                if error or sweep / name not in runs:
                    notes.append(
                        f"{sweep / name}: {f'failed: {error}' if error else 'not started'}"
                    )
    return list(run_paths.values())


def _read_sweep_errors(directory: Path, notes: list[str]) -> dict[str, str | None]:
    try:
        return validate_setting(
            dict[str, str | None], SweepDirectory(directory).read_errors(), "runs"
        )
    except Exception as error:
        notes.append(
            f"{directory / 'sweep.json'}: ignored, as not a valid sweep: {format_error(error)}"
        )
        return {}


def _read_result(path: Path, notes: list[str]) -> RunResult | None:
    try:
        run_directory = RunDirectory(path)
        config = run_directory.read_config()
        if (summary := run_directory.read_summary()) is None:
            notes.append(f"{path}: left out, since it is unfinished")
            return None
        name, env = _get_method_name(config), validate_setting(str, config["env"], "env")
        validate_setting(
            str | None, flatten_config(config).get("env_source.text"), "env_source.text"
        )
        validate_setting(str | None, config.get("dataset"), "dataset")
        checksums = validate_setting(
            dict[int, int], run_directory.read_data_checksums(), "data_checksums.json"
        )
        scores, rows = read_scores(run_directory, config, summary, notes)
    except Exception as error:  # Valid JSON with the wrong structure can raise any type.
        notes.append(f"{path}: left out: {format_error(error)}")
        return None
    return RunResult(
        run_directory, config, scores, str(config.get("label") or name), env, rows, checksums
    )


def _get_method_name(config: dict[str, Any]) -> str:
    """Returns the method's name. A fine-tuned Gaussian policy has its pretraining reward's name."""
    name = config["method"]
    if name == "finetune" and config["pretrained"] is None:
        return "scratch"
    if name == "finetune_diffusion":
        return f"{config['agent']['name'].split(':')[-1]}_diffusion"
    if name == "offline":
        name = config["agent"]["name"]
    if name == "tldr" and config["reward"]["name"] != "tldr":
        return f"tldr_{config['reward']['name'].split(':')[-1]}"
    if name in ("explore", "finetune"):
        name = config["reward"]["name"]
    return name.split(":")[-1]


def _disambiguate_names(results: list[RunResult], notes: list[str]) -> None:
    """Appends the differing settings to equal task or method names, to separate their runs."""
    for same_env in _group_results(results, lambda result: result.task):
        keys = _find_differing_keys(result.env_settings for result in same_env)
        texts = list(
            dict.fromkeys(result.env_settings.get("env_source.text") for result in same_env)
        )
        for result in same_env:
            version = texts.index(result.env_settings.get("env_source.text")) + 1
            result.task += _format_suffix(
                result.env_settings | {"env_source.text": f"version {version}"}, keys
            )
        if keys:
            notes.append(f"runs on {same_env[0].config['env']} differ in {', '.join(keys)}")
    for column in _group_results(results, lambda result: result.task):
        _split_by_dataset(column, notes)
    for same_name in _group_results(results, lambda result: result.method):
        cells = _group_results(same_name, lambda result: result.task)
        keys = sorted(
            {key for cell in cells for key in _find_differing_keys(r.settings for r in cell)}
        )
        for result in same_name:
            result.method += _format_suffix(result.settings, keys)


def _split_by_dataset(column: list[RunResult], notes: list[str]) -> None:
    """Gives the offline runs on each dataset their own column, apart from any online runs."""
    groups: list[list[RunResult]] = []
    for result in column:
        matches = (g for g in groups if all(_has_same_data(result, other) for other in g))
        if (group := next(matches, None)) is None:
            groups.append(group := [])
        group.append(result)
    if len(groups) == 1:
        return
    notes.append(f"runs on {column[0].task} differ in their data, and have separate columns")
    labels = [_describe_data(group[0].config) for group in groups]
    for index, (label, group) in enumerate(zip(labels, groups, strict=True)):
        version = f", version {labels[: index + 1].count(label)}" if labels.count(label) > 1 else ""
        for result in group:
            result.task += f" ({label}{version})"


def _has_same_data(first: RunResult, second: RunResult) -> bool:
    """Compares checksums where they are comparable, and otherwise the settings."""
    has_same_source = _describe_data(first.config) == _describe_data(second.config)
    checksums, other_checksums = first.data_checksums, second.data_checksums
    # Generated data is identified by its settings, since its last bits vary between machines.
    if not all(r.config.get("dataset") and r.data_checksums for r in (first, second)):
        return has_same_source
    if common_seeds := checksums.keys() & other_checksums.keys():
        return all(checksums[seed] == other_checksums[seed] for seed in common_seeds)
    if {*checksums.values()} & {*other_checksums.values()}:
        return True
    # If the dataset is a run, each seed has its own replay buffer and its own checksum.
    return has_same_source and is_run(first.config["dataset"])


def _describe_data(config: dict[str, Any]) -> str:
    if "dataset" not in config:
        return "online"
    if config["dataset"]:
        return f"dataset={config['dataset']}"
    return f"generated_steps={config.get('generated_steps') or 'default'}"


def _drop_duplicate_seeds(results: list[RunResult], notes: list[str]) -> None:
    for cell in _group_results(results, lambda result: (result.method, result.task)):
        counted_seeds: set[int] = set()
        for result in cell:
            for seed in counted_seeds & result.scores.keys():
                notes.append(
                    f"{result.directory.path}: seed {seed} repeats another run; counted once"
                )
                del result.scores[seed]
            counted_seeds |= result.scores.keys()


def _check_settings_match(results: list[RunResult], notes: list[str]) -> None:
    for row in _group_results(results, lambda result: result.method):
        if keys := _find_differing_keys(_drop_settings(result.settings) for result in row):
            notes.append(f"{row[0].method} differs between tasks in {', '.join(keys)}")
    for column in _group_results(results, lambda result: result.task):
        if keys := _find_differing_keys(
            _drop_settings(result.settings, "reward.") for result in column
        ):
            notes.append(f"on {column[0].task}, budgets or backbones differ in {', '.join(keys)}")


def _drop_settings(settings: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    """Returns `settings` without `prefixes` and `pretrained`, which varies by method and task."""
    return {k: v for k, v in settings.items() if k != "pretrained" and not k.startswith(prefixes)}


def _group_results(results: Iterable[RunResult], key: Any) -> list[list[RunResult]]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def _find_differing_keys(settings: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = settings
    return sorted({k for other in others for k in first | other if first.get(k) != other.get(k)})


def _format_suffix(settings: dict[str, Any], keys: Sequence[str]) -> str:
    return f" ({', '.join(f'{key}={settings.get(key)}' for key in keys)})" if keys else ""
