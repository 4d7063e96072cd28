"""The `rollout` command: writes new episodes of a stored or scripted policy as a D4RL file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exjax.agents.base import GoalReacher, Policy
from exjax.agents.scripted import ShortestPathTable, UniformRandomPolicy, WaypointController
from exjax.analysis.video import create_video_output, validate_video_path, write_video
from exjax.commands.episode_setup import build_episode_env, check_episode_memory, print_warning
from exjax.data import d4rl_writer
from exjax.envs.base import Env
from exjax.errors import InputError
from exjax.runs.config import validation
from exjax.runs.loaded_run import load
from exjax.runs.storage.output_files import validate_output_file
from exjax.settings import Count, NonNegativeInt
from exjax.training import episode_metrics
from exjax.training.compilation_cache import configure_compilation_cache
from exjax.training.evaluation import run_episodes
from exjax.utils.backend import set_matmul_precision
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import count_bytes

ROLLOUT_ROWS = 2**17  # The number of steps that a rollout holds in memory at once.


@configure_compilation_cache()
def rollout(
    source: str | Path,
    out: str | Path,
    env: str | None = None,
    episodes: int = 10,
    seed: int | None = None,
    explore: bool = False,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    video: str | Path | None = None,
    goal: Sequence[float] | None = None,
) -> int:
    """Writes `episodes` new episodes to the D4RL file `out`, and returns the number of rows.

    `source` is a run directory, `"random"`, or `"waypoint"` for maze2d's controller. `seed` selects
    the run's seed and seeds the episodes. `goal` is the (x, y) for a goal-conditioned policy.
    """
    path = validate_output_file(out, overwrite)
    video_path = None if video is None else validate_video_path(video, overwrite)
    if video_path and video_path.resolve() == path.resolve():
        raise InputError(f"--out and --video are both {out}; give each its own file")
    episodes = validation.validate_setting(Count, episodes, "episodes")
    seed = validation.validate_setting(NonNegativeInt | None, seed, "seed")
    run = None if source in ("random", "waypoint") else load(source, seed)
    environment = build_episode_env(run, {**({"env": env} if env else {}), **(overrides or {})})
    agent, state = (run.agent, run.state) if run else _create_scripted_policy(source, environment)
    key = make_key(run.seed if run else seed or 0)
    if goal is not None and not (run and isinstance(agent, GoalReacher) and len(goal) == 2):
        raise InputError("a goal is one (x, y), and needs the run of an agent that reaches goals")

    # Each batch starts from the first body, so its size is a multiple of the number of bodies.
    spec = environment.spec
    batch_count = -(-episodes // max(ROLLOUT_ROWS // spec.episode_length, 1))
    batch_size = -(-episodes // (batch_count * spec.bodies)) * spec.bodies
    goals = run.goal_at(np.tile(goal, (batch_size, 1))) if run and goal is not None else None
    run_batch = jax.jit(
        lambda state, key: run_episodes(environment, agent, state, key, batch_size, explore, goals)
    )

    def collect_table(video_path: Path | None, first_episode: int) -> d4rl_writer.Table:
        transitions = jax.device_get(run_batch(state, jax.random.fold_in(key, first_episode)))
        transitions = jax.tree.map(lambda x: x[:, : episodes - first_episode], transitions)
        if unstable_count := episode_metrics.count_incomplete_episodes(transitions):
            print_warning(f"{unstable_count} episodes became unstable and ended early")
        table = d4rl_writer.from_episodes(transitions)
        if video_path and first_episode == 0:
            write_video(video_path, environment, table)
        return table

    with (
        environment.open_resources(),
        set_matmul_precision(run.config["precision"] if run else "highest"),
        create_video_output(video_path) as temporary_path,
    ):
        batch_bytes = count_bytes(run_batch.eval_shape(state, key))
        check_episode_memory(batch_bytes, f"a batch of {batch_size} episodes")
        tables = (collect_table(temporary_path, index) for index in range(0, episodes, batch_size))
        return d4rl_writer.write_tables(path, tables)


def _create_scripted_policy(name: str | Path, env: Env) -> tuple[Policy, Any]:
    """Returns the policy `"random"` or `"waypoint"`, and its state."""
    if name == "random":
        return UniformRandomPolicy(action_size=env.spec.action_size), None
    return WaypointController(timeout_steps=env.spec.episode_length), ShortestPathTable.from_env(
        env
    )
