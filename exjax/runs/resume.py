"""Checks that a command can continue the run in a directory. Nothing here writes a file."""

from collections.abc import Mapping
from typing import Any

from exjax.errors import InputError
from exjax.runs.config import user_code
from exjax.runs.config.experiment import Experiment, build_stored_experiment
from exjax.runs.config.loading import flatten_config, with_overrides
from exjax.runs.storage.metrics_logger import Row
from exjax.runs.storage.run_directory import RunDirectory

#: Paths of inputs, which `Run` compares by content when it loads them.
INPUT_PATH_KEYS = ("dataset", "pretrained")


def find_changed_keys(
    directory: RunDirectory, experiment: Experiment, free_keys: set[str]
) -> list[str]:
    """Returns the config keys that differ from the stored ones. Raises unless each may change."""
    stored_config, new_values = directory.read_config(), flatten_config(experiment.config)
    moved_code = _find_moved_code(directory, stored_config, experiment.config)
    source = stored_config.get("env_source")
    if source and source["text"] == new_values.get("env_source.text"):  # Its file may have moved.
        old_names = {"env": stored_config["env"], "env_source.env": source["env"]}
        moved_code |= {k: new_values[k] for k in old_names if new_values[k] != old_names[k]}
    stored = build_stored_experiment(with_overrides(stored_config, moved_code))
    old_values = flatten_config(stored.config)
    allowed_keys = free_keys | {
        key for key in INPUT_PATH_KEYS if old_values.get(key) and new_values.get(key)
    }
    if "reference_returns" not in stored_config:  # A Minari dataset supplies it.
        allowed_keys.add("reference_returns")
    if "env_source.text" in old_values and "env_source.text" in new_values:
        allowed_keys |= {"env", "env_source.env"}
    differences = [
        key for key in new_values | old_values if old_values.get(key) != new_values.get(key)
    ]
    for key in (key for key in differences if key not in allowed_keys):
        if key == "env_source.text":
            kind = "maze" if old_values["env"].startswith("maze:") else "model"
            raise _create_mismatch_error(directory, f"its {kind} file has changed")
        change = _describe_change(key, old_values.get(key), new_values.get(key))
        command = f"exjax run {directory.path / 'config.json'} --workdir {directory.path}"
        raise _create_mismatch_error(directory, f"{change}; to resume it, use `{command}`")
    for seed in set(stored.run_config.seeds) - set(experiment.run_config.seeds):
        if directory.get_checkpoints(seed).get_latest_step():
            raise InputError(f"{directory.path} also holds seed {seed}; keep it in seeds")
    return [*moved_code, *differences]


def check_progress(directory: RunDirectory, experiment: Experiment) -> None:
    """Raises if a checkpoint or a row of `metrics.csv` that the run has written is missing."""
    config, rows = directory.read_config(), directory.read_rows()
    finished_seeds = (directory.read_summary() or {}).get("seeds", [])
    resume_steps = directory.read_manifest().resume_steps
    for seed in config["seeds"]:
        saved_step = directory.get_checkpoints(seed).get_latest_step()
        known_steps = set(resume_steps.get(seed, []))
        if seed in finished_seeds or saved_step == config["steps"]:
            known_steps.add(config["steps"])
        if saved_step < max(known_steps, default=0):
            raise InputError(
                f"{directory.path} has lost the checkpoint of seed {seed} at step "
                f"{max(known_steps)}; restore it, or use another workdir"
            )
        expected_steps = known_steps | _compute_log_steps(experiment, saved_step)
        if missing_steps := expected_steps - get_logged_steps(rows, seed):
            raise InputError(
                f"{directory.path}: metrics.csv lacks the row of seed {seed} at step "
                f"{min(missing_steps)}; restore the file, or use another workdir"
            )
        if saved_step > (steps := experiment.run_config.steps):
            raise InputError(f"{directory.path} is at step {saved_step}, past steps={steps}")


def get_logged_steps(rows: list[Row], seed: int) -> set[int]:
    return {int(row["step"]) for row in rows if row["seed"] == seed}


def _compute_log_steps(experiment: Experiment, last_step: int) -> set[int]:
    """A row is logged at the first iteration that reaches each multiple of either interval."""
    run_config, stride = experiment.run_config, experiment.loop.steps_per_iteration
    return {
        -(-multiple // stride) * stride
        for interval in filter(None, (run_config.log_every, run_config.eval_every))
        for multiple in range(interval, last_step + 1, interval)
    }


def _find_moved_code(
    directory: RunDirectory, stored_config: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, str]:
    """Returns the new names of moved code files, by key. Raises for any other change of code.

    After this, the stored config names only code that `config` names too.
    """
    old_values, new_values = flatten_config(stored_config), flatten_config(config)
    recorded_hashes = directory.read_manifest().code_hashes
    current_code = {code.key: code for code in user_code.find_code(config)}
    moved_names = {}
    for key, _, attribute, _ in user_code.find_code(stored_config):
        code = current_code.get(key)
        if code and code.attribute == attribute and key in recorded_hashes:
            if code.content_hash != recorded_hashes[key]:
                change = f"{code.location} has changed since the run began with it"
                raise _create_mismatch_error(
                    directory, f"{change}; restore it, or use another workdir"
                )
            if old_values[key] != new_values[key]:
                moved_names[key] = new_values[key]
        elif old_values[key] != new_values.get(key):
            raise _create_mismatch_error(
                directory, _describe_change(key, old_values[key], new_values.get(key))
            )
    return moved_names


def _describe_change(key: str, old_value: Any, new_value: Any) -> str:
    return f"{key} is {old_value!r} there and {new_value!r} here"


def _create_mismatch_error(directory: RunDirectory, change: str) -> InputError:
    return InputError(f"{directory.path} holds a different experiment: {change}")
