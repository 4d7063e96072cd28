"""The scores and learning curves of one run that a report may use."""

import math
import re
from typing import Any

from exjax.errors import InputError, format_error
from exjax.runs.config.validation import validate_setting
from exjax.runs.storage.metrics_logger import Row
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.episode_metrics import (
    EPISODE_SCORES,
    UNSTABLE_EPISODES,
    count_unstable_episodes,
)

#: The scores that summarize every evaluation of a run.
CURVE_SCORES = ("return_best", "return_curve_mean")
#: Stored runs on these may have a `coverage`, which is a fraction of an arbitrary area.
UNBOUNDED_ENVIRONMENTS = (
    "gym:ant",
    "gym:halfcheetah",
    "dmc:humanoid_run",
    "dmc:quadruped_escape",
    "quadruped",
)


def read_scores(
    run: RunDirectory, config: dict[str, Any], summary: dict[str, Any], notes: list[str]
) -> tuple[dict[int, Row], list[Row]]:
    """Returns the scores by seed and the rows of metrics.csv. Appends a note on each omission."""
    scores = _parse_summary(summary)
    for seed, failure in summary.get("failed", {}).items():
        notes.append(f"{run.path}: seed {seed} is left out, since it failed: {failure}")
    rows = _read_rows(run, set(scores), config["steps"], notes)
    for seed, final_scores in scores.items():
        history = sorted((row for row in rows if row["seed"] == seed), key=lambda row: row["step"])
        # Not every stored summary has the counts, so the last row supplies them.
        last_row = history[-1] if history else {}
        if count := count_unstable_episodes(final_scores) or count_unstable_episodes(last_row):
            notes.append(
                f"{run.path}: seed {seed} has no evaluation score, since {count} episodes "
                "became unstable (NaN or infinity)"
            )
            scores[seed] = _drop_metrics(final_scores, *EPISODE_SCORES)
        elif any(map(count_unstable_episodes, history)):
            notes.append(
                f"{run.path}: seed {seed} had unstable episodes in earlier evaluations, which are "
                "left out, as are the scores that depend on them"
            )
            returns = [row.get("return") for row in history if not count_unstable_episodes(row)]
            scores[seed] = _drop_metrics(final_scores, *CURVE_SCORES)
            if final_scores.get("return_best", math.nan) in returns:
                scores[seed]["return_best"] = final_scores["return_best"]
        elif missing := [name for name in summary["metrics"] if name not in final_scores]:
            notes.append(f"{run.path}: seed {seed} has no finite {', '.join(missing)}")

    omitted = [UNSTABLE_EPISODES]
    if config["env"].removeprefix("pixels:") in UNBOUNDED_ENVIRONMENTS:
        omitted.append("coverage")
    return (
        {seed: _drop_metrics(final_scores, *omitted) for seed, final_scores in scores.items()},
        [_drop_metrics(r, *EPISODE_SCORES) if count_unstable_episodes(r) else r for r in rows],
    )


def _parse_summary(summary: dict[str, Any]) -> dict[int, Row]:
    """Returns the finite values, by seed and metric."""
    seeds = validate_setting(tuple[int, ...], summary.get("seeds"), "summary.json: seeds")
    metrics = validate_setting(
        dict[str, list[Any]], summary.get("metrics"), "summary.json: metrics"
    )
    scores: dict[int, Row] = {seed: {} for seed in seeds}
    for name, values in metrics.items():
        # A metric's name becomes part of a filename.
        if not re.fullmatch(r"[\w.-]{1,100}", name):
            raise InputError(f"summary.json: {name!r} is not a valid metric name")
        if len(values) != len(seeds) or not all(isinstance(v, int | float | None) for v in values):
            raise InputError(
                f"summary.json: {name}={values} is not one number for each of {seeds=}"
            )
        for seed, value in zip(seeds, values, strict=True):
            if value is not None and math.isfinite(value):
                scores[seed][name] = value
    return scores


def _read_rows(run: RunDirectory, seeds: set[int], last_step: int, notes: list[str]) -> list[Row]:
    """Returns the finite values of `seeds`, or no rows if metrics.csv is corrupt."""
    try:
        rows = run.read_rows()
        if not all({"seed", "step"} <= row.keys() for row in rows):
            raise InputError("a row has no seed or no step")
        rows = [row for row in rows if row["seed"] in seeds]
        if incomplete := seeds - {row["seed"] for row in rows if row["step"] == last_step}:
            raise InputError(f"seed {min(incomplete)} has no row for step {last_step}")
    except Exception as error:
        notes.append(
            f"{run.path}: no curves, since metrics.csv is unreadable: {format_error(error)}"
        )
        return []
    return [{name: value for name, value in row.items() if math.isfinite(value)} for row in rows]


def _drop_metrics(row: Row, *prefixes: str) -> Row:
    return {name: value for name, value in row.items() if not name.startswith(prefixes)}
