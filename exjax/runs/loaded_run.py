"""Loads one seed of a saved run, to act with it or to inspect it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from exjax.agents.base import Agent, GoalReacher, Policy, get_goal_policy
from exjax.data.buffer import Buffer
from exjax.data.pixel_columns import join_frame_stacks
from exjax.envs.base import Env
from exjax.envs.spaces import DESIRED_GOAL, ActionCodec
from exjax.envs.spec_only import SpecOnlyEnv
from exjax.envs.unavailable import UnavailableEnv
from exjax.errors import InputError
from exjax.networks.model import remove_optimizer_state
from exjax.runs.config import user_code
from exjax.runs.config.environment import build_env
from exjax.runs.config.experiment import Experiment
from exjax.runs.config.inference import load_experiment_for_inference
from exjax.runs.config.stored_spaces import read_codecs, read_goal_map
from exjax.runs.storage.loop_state import load_visits
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.goal_evaluation import make_goal_observations
from exjax.training.loop import LoopState
from exjax.types import Array, Key, PyTree
from exjax.utils.backend import set_matmul_precision
from exjax.utils.prng import make_key


class LoadedRun:
    """`agent` holds the pure functions and `state` their state. The buffer loads on first use."""

    def __init__(
        self,
        directory: RunDirectory,
        experiment: Experiment,
        seed: int | None,
        step: int | None = None,
    ) -> None:
        self.seed = min(directory.list_saved_seeds(), default=0) if seed is None else seed
        self.config, self.env, self.agent = experiment.config, experiment.env, experiment.agent
        self.observation_codec, self.action_codec = read_codecs(self.config)
        #: Whether the run has no environment, and `act` returns actions in its dataset's units.
        self.acts_in_data_units = (
            isinstance(self.env, SpecOnlyEnv) and self.action_codec is not None
        )
        self._experiment, self._checkpoints = experiment, directory.get_checkpoints(self.seed)
        self._precision = experiment.run_config.precision
        if not self._checkpoints.get_latest_step():
            seeds = directory.list_saved_seeds()
            detail = f"of seed {seed}; it has {seeds}" if seeds else "yet"
            raise InputError(f"{directory.path} has no checkpoint {detail}")
        self._is_snapshot = step not in (None, self._checkpoints.get_latest_step())
        if step is not None and self._is_snapshot:
            self.step, self.state = step, self._load_snapshot(directory, step)
        else:
            self.step, self.state = self._checkpoints.read_latest(self._load_agent_state)

    @functools.cached_property
    def buffer(self) -> Buffer:
        if self._shapes.buffer is None:
            raise InputError("an offline run keeps no buffer; its data is in its dataset")
        return self._load_state_field("buffer")

    @functools.cached_property
    def key(self) -> Key:
        """The PRNG key from which all of the seed's random draws derive."""
        return self._load_state_field("key")

    @functools.cached_property
    def visits(self) -> np.ndarray | None:
        """The visit count of each of `env.bins`, with shape [x, y]."""
        self._check_is_checkpoint("visits")
        if isinstance(self.env, UnavailableEnv):  # The bins are the environment's.
            raise InputError(self.env.reason)
        visits = load_visits(self._checkpoints, self.step, self._shapes, self.env)
        return None if visits is None else np.asarray(visits)

    def act(
        self, obs: Any, key: Key | None = None, carry: PyTree = None, goal: Any = None
    ) -> Array:
        """Returns actions for one observation or a batch, with exploration noise if `key` is set.

        `obs` is a vector, or an observation of the environment's own space. An action is a vector
        in [-1, 1], or in a run without an environment, in the units of its dataset.

        An agent with skills uses one fixed skill, unless `carry` comes from `begin_episode`.
        A goal-conditioned agent takes `goal`: one observation, or one per row of `obs`. Its default
        is the `desired_goal` in `obs`, if there is one.
        """
        actions = self._compute_normalized_actions(obs, obs, key, carry, goal)
        return self._convert_to_act_units(actions)

    def act_in_env(
        self, obs: Any, key: Key | None = None, carry: PyTree = None, goal: Any = None
    ) -> Any:
        """As `act`, from the environment's own observation to an action for its `step`.

        The action has the structure, shape, dtype and units of the action space, after any batch
        axes of `obs`.
        """
        vector = obs if self.observation_codec is None else self.observation_codec.encode(obs)
        actions = np.asarray(self._compute_normalized_actions(obs, vector, key, carry, goal))
        return actions if self.action_codec is None else self.action_codec.decode(actions)

    def pursue(self, goal: Any, seed: int = 0) -> Callable[[Any], Array]:
        """Returns a policy for one episode to `goal`. Unlike `act`, it is stateful."""
        _, goal = self._validate_obs_and_goal(np.zeros(self.env.spec.obs_size), goal)
        policy, step_counter = get_goal_policy(self.agent), itertools.count()  # type: ignore[arg-type]
        with set_matmul_precision(self._precision):
            carry = policy.init_goal_carry(self.state, goal)

        def act(obs: Any) -> Array:
            nonlocal carry
            obs, _ = self._validate_obs_and_goal(obs, goal)
            if obs.ndim > 1 or goal.ndim > 1:
                raise InputError("pursue takes one goal, and then one observation at a time")
            with set_matmul_precision(self._precision):
                action, carry = _step_goal_policy(
                    policy, self.state, carry, obs, seed, next(step_counter)
                )
            return self._convert_to_act_units(action)

        return act

    def distance(self, obs: Any, goal: Any) -> Array:
        """Returns the learned temporal distance, in steps. Leading axes broadcast."""
        with set_matmul_precision(self._precision):
            return _compute_distance(
                self.agent, self.state, *self._validate_obs_and_goal(obs, goal)
            )

    def goal_at(self, position: ArrayLike) -> Array:
        """Returns the goal observation for each (x, y) in `position`, of shape [..., 2]."""
        positions = np.asarray(position, np.float32)
        if not self.env.goal_set:
            raise InputError(f"{self.config['env']} has no positions to make goals of")
        if positions.shape[-1:] != (2,):
            raise InputError(f"a position is (x, y), but this has shape {positions.shape}")
        goals = make_goal_observations(self.env, jnp.asarray(positions).reshape(-1, 2), make_key(0))
        return goals.reshape(*positions.shape[:-1], -1)

    def _compute_normalized_actions(
        self, raw_obs: Any, obs: Any, key: Key | None, carry: PyTree, goal: Any
    ) -> Array:
        """`obs` is `raw_obs` or its vector, which has no `desired_goal`."""
        if goal is None and carry is None and isinstance(self.agent, GoalReacher):
            goal = self._extract_goal(raw_obs)
        if goal is None and carry is None and self.agent.needs_goal:
            raise InputError(f"a run of method {self.config['method']!r} needs a goal; pass goal")
        with set_matmul_precision(self._precision):
            if goal is not None:
                return _compute_goal_actions(
                    self.agent, self.state, *self._validate_obs_and_goal(obs, goal), key
                )
            return _compute_actions(
                self.agent, self.state, self._validate_observations("observations", obs), key, carry
            )

    def _extract_goal(self, obs: Any) -> np.ndarray | None:
        """Returns the goal observation for the `desired_goal` of a goal environment's `obs`."""
        codec = self.observation_codec
        if not (codec and codec.goal_size and isinstance(obs, Mapping) and DESIRED_GOAL in obs):
            return None
        if (goal_map := read_goal_map(self.config)) is None:
            raise InputError(f"this run cannot make a goal of {DESIRED_GOAL}; pass goal")
        return goal_map.create_goals(codec.encode_goal(obs))

    def _convert_to_act_units(self, actions: Array) -> Array:
        return denormalize_actions(self.action_codec if self.acts_in_data_units else None, actions)

    def _validate_obs_and_goal(self, obs: Any, goal: Any) -> tuple[Array, Array]:
        if not isinstance(self.agent, GoalReacher):
            raise InputError(f"a run of method {self.config['method']!r} has no goal policy")
        hint = "; goal_at makes one from an (x, y)" if self.env.goal_set else ""
        obs, goal = (
            self._validate_observations("observations", obs),
            self._validate_observations("goals", goal, hint),
        )
        if not isinstance(goal, jax.core.Tracer) and not np.isfinite(np.asarray(goal)).all():
            raise InputError("a goal has NaN or infinity")
        try:
            np.broadcast_shapes(obs.shape, goal.shape)
        except ValueError as error:
            raise InputError(
                f"goals of shape {goal.shape} do not pair with observations of shape {obs.shape}"
            ) from error
        return obs, goal

    def _validate_observations(self, description: str, values: Any, hint: str = "") -> Array:
        """Returns [..., obs_size]. `values` are encoded unless they have that shape already."""
        size = self.env.spec.obs_size
        try:
            array = jnp.asarray(values, jnp.float32)
        except TypeError, ValueError:
            problem = f"are a {type(values).__name__} that is not one array of numbers"
        else:
            stack = self.env.spec.pixels
            if stack and array.shape[-3:] == (stack.side, stack.side, 3 * stack.depth):
                array = join_frame_stacks(array, stack)
            if array.shape[-1:] == (size,):
                return array
            problem = f"have shape {array.shape}"
        message = f"{description} have {size} entries, but these {problem}{hint}"
        if self.observation_codec is None:
            raise InputError(message)
        try:
            return jnp.asarray(self.observation_codec.encode(values))
        except InputError as error:
            if isinstance(values, Mapping):
                raise
            raise InputError(f"{message}; in the environment's own space, {error}") from error

    @property
    def _shapes(self) -> LoopState:
        return self._experiment.shapes

    def _load_agent_state(self, step: int) -> tuple[int, Any]:
        if step < self.config["steps"]:  # Training may replace it before `buffer` is first used.
            self._checkpoints.cache_arrays(step)
        return step, self._checkpoints.load(step, self._shapes.agent, "agent", strict=True)

    def _load_snapshot(self, directory: RunDirectory, step: int) -> Any:
        snapshots = directory.get_snapshots(self.seed)
        if step not in snapshots.list_steps():
            steps = sorted({*snapshots.list_steps(), self._checkpoints.get_latest_step()})
            raise InputError(
                f"{directory.path} has no snapshot of seed {self.seed} at step {step}; it has "
                f"steps {steps}"
            )
        return snapshots.load(step, remove_optimizer_state(self._shapes.agent))

    def _load_state_field(self, name: str) -> Any:
        self._check_is_checkpoint(name)
        return self._checkpoints.load(self.step, getattr(self._shapes, name), name)

    def _check_is_checkpoint(self, name: str) -> None:
        if self._is_snapshot:
            raise InputError(f"the snapshot at step {self.step} has no {name}; load without step")


def load(workdir: str | Path, seed: int | None = None, step: int | None = None) -> LoadedRun:
    """Loads the latest checkpoint of `seed`, by default the lowest seed that has one.

    With `step`, it loads that snapshot, which has no optimizer state and no buffer.
    """
    directory = RunDirectory(workdir)
    return LoadedRun(directory, load_experiment_for_inference(directory), seed, step)


def denormalize_actions(codec: ActionCodec | None, actions: Array) -> Array:
    """Maps [..., size] from [-1, 1] to the bounds of `codec`. Unlike `decode`, it can be traced."""
    if codec is None:
        return actions
    low, high = np.float32(codec.low), np.float32(codec.high)
    return jnp.clip((high + low) / 2 + actions * ((high - low) / 2), low, high)


def load_visit_counts(
    directory: RunDirectory, seed: int, env: Env | None = None
) -> tuple[Env, np.ndarray]:
    """Returns `env`, by default the run's, and the visit counts of `seed`. It runs no user code."""
    config, checkpoints = directory.read_config(), directory.get_checkpoints(seed)
    if env is None:
        for code in user_code.find_code({"env": config["env"]}):
            raise InputError(f"{directory.path}: drawing its visits would execute {code.location}")
        env = build_env(config | {"reward_function": None})
    if env.bins is None:
        raise InputError(f"{directory.path}: {config['env']} counts no visits")
    shape = jax.ShapeDtypeStruct(env.bins.reachable.shape, np.int32)
    visits = checkpoints.read_latest(lambda step: checkpoints.load(step, shape, "visits"))
    return env, np.asarray(visits)


@jax.jit
def _compute_actions(agent: Agent, state: Any, obs: Array, key: Key | None, carry: PyTree) -> Array:
    carry = agent.begin_episode(state, None, make_key(0)) if carry is None else carry
    return _map_policy(lambda *inputs: agent.act(state, carry, *inputs)[0], key, obs)


@jax.jit
def _compute_goal_actions(
    agent: GoalReacher, state: Any, obs: Array, goal: Array, key: Key | None
) -> Array:
    reach = functools.partial(agent.reach, state)
    return _map_policy(reach, key, *jnp.broadcast_arrays(obs, goal))


def _map_policy(policy: Callable[..., Array], key: Key | None, *arrays: Array) -> Array:
    """Maps `policy(*rows, key, explore)` over the leading axes of `arrays`."""
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    keys = jax.random.split(make_key(0) if key is None else key, len(rows[0]))
    actions = jax.vmap(lambda *inputs: policy(*inputs, key is not None))(*rows, keys)
    return actions.reshape(*arrays[0].shape[:-1], actions.shape[-1])


@jax.jit
def _step_goal_policy(
    policy: Policy, state: Any, carry: PyTree, obs: Array, seed: int, step: int
) -> tuple[Array, PyTree]:
    return policy.act(state, carry, obs, jax.random.fold_in(make_key(seed), step), False)


@jax.jit
def _compute_distance(agent: GoalReacher, state: Any, obs: Array, goal: Array) -> Array:
    return agent.distance(state, obs, goal)
