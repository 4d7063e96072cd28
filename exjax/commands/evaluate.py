"""The `eval` command: scores the policies of a stored run on new episodes."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from exjax.analysis.video import validate_video_path, write_video
from exjax.commands.episode_setup import build_episode_env, check_episode_memory, print_warning
from exjax.data import d4rl_writer
from exjax.data.buffer import Transition
from exjax.envs.base import Env
from exjax.errors import InputError
from exjax.runs.config import validation
from exjax.runs.config.experiment import load_experiment
from exjax.runs.loaded_run import LoadedRun
from exjax.runs.storage.run_directory import RunDirectory
from exjax.settings import Count
from exjax.training import episode_metrics, evaluation
from exjax.training.compilation_cache import configure_compilation_cache
from exjax.types import Metrics
from exjax.utils.backend import set_matmul_precision
from exjax.utils.file_io import create_output
from exjax.utils.tree_utils import count_bytes


@configure_compilation_cache()
def evaluate(
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    video: str | Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns each seed's scores in the format of `summary.json`. The run is not modified.

    `overrides` may set `eval_episodes`, the environment's settings and the agent's
    `evaluation_keys`. If the environment has bins, `coverage` counts only the new episodes. A seed
    with an unstable episode has NaN for each score, and a metric that no seed has is omitted.
    """
    overrides = overrides or {}
    video_path = None if video is None else validate_video_path(video, overwrite)
    run_directory = RunDirectory(workdir)
    seeds = _list_evaluable_seeds(run_directory) if seed is None else [seed]
    experiment = load_experiment(run_directory)
    agent_keys = experiment.agent.evaluation_keys
    if agent_overrides := {key: value for key, value in overrides.items() if key in agent_keys}:
        experiment = load_experiment(run_directory, agent_overrides)
    first_run = LoadedRun(run_directory, experiment, seeds[0])
    env = build_episode_env(first_run, overrides, extra_keys=("eval_episodes", *agent_keys))
    episode_count = validation.validate_setting(
        Count, overrides.get("eval_episodes", first_run.config["eval_episodes"]), "eval_episodes"
    )
    evaluate_state = jax.jit(
        lambda state, key: evaluation.evaluate(env, first_run.agent, state, key, episode_count)
    )

    rows = []
    with env.open_resources(), set_matmul_precision(experiment.run_config.precision):
        _, shapes = evaluate_state.eval_shape(first_run.state, first_run.key)
        check_episode_memory(count_bytes(shapes), f"eval_episodes={episode_count}")

        other_runs = (LoadedRun(run_directory, experiment, seed) for seed in seeds[1:])
        for loaded_run in itertools.chain([first_run], other_runs):
            if loaded_run.step < loaded_run.config["steps"]:
                print_warning(f"seed {loaded_run.seed} is unfinished, at step {loaded_run.step:,}")
            metrics, transitions = evaluate_state(loaded_run.state, loaded_run.key)
            if video_path and loaded_run is first_run:
                with create_output(video_path) as temporary_path:
                    write_video(temporary_path, env, d4rl_writer.from_episodes(transitions))
            coverage = _compute_coverage_metrics(env, transitions)
            metrics |= episode_metrics.mask_unstable_scores(coverage, transitions)
            rows.append({name: float(value) for name, value in metrics.items()})
            if unstable_count := episode_metrics.count_unstable_episodes(rows[-1]):
                print_warning(
                    f"seed {loaded_run.seed}: {unstable_count} episodes became unstable (NaN or "
                    "infinity), so their evaluation has no score"
                )
    return {"seeds": seeds, "metrics": _collect_metrics(rows)}


def _list_evaluable_seeds(run_directory: RunDirectory) -> list[int]:
    """Returns the seeds that have a checkpoint and did not fail."""
    failures = (run_directory.read_summary() or {}).get("failed", {})
    for seed, reason in failures.items():
        print_warning(f"seed {seed} is left out, since it failed: {reason}")
    seeds = [seed for seed in run_directory.list_saved_seeds() if str(seed) not in failures]
    if not seeds:
        raise InputError(f"{run_directory.path} has no seed to evaluate yet")
    return seeds


def _compute_coverage_metrics(env: Env, transitions: Transition) -> Metrics:
    if env.bins is None:
        return {}
    positions = env.position(jnp.stack([transitions.obs, transitions.next_obs])).reshape(-1, 2)
    visits = jnp.zeros(env.bins.reachable.shape, jnp.int32)
    visits = env.bins.count(visits, positions, jnp.tile(transitions.valid.ravel(), 2))
    return env.bins.scores(visits)


def _collect_metrics(rows: list[dict[str, float]]) -> dict[str, list[float]]:
    """Omits scores that are NaN for every seed, and unstable episode counts that are all zero."""
    metrics = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: values
        for name, values in metrics.items()
        if not all(map(math.isnan, values))
        and (any(values) or not name.startswith(episode_metrics.UNSTABLE_EPISODES))
    }
