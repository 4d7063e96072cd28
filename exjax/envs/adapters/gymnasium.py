"""Gymnasium environments, stepped on the host.

Their internal state cannot be serialized, so the state is an episode's seed and action history. The
host caches each live instance under the digest of its state. On a cache miss, as after a resume, it
replays the episode, and aborts the episode if the replay's digest differs.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from exjax.envs.adapters import gymnasium_wrappers
from exjax.envs.adapters.gymnasium_goals import GymnasiumGoalTask, PlanarTaskGoals
from exjax.envs.adapters.gymnasium_host import DIGEST_WORDS, STEP_FIELDS, GymnasiumHost
from exjax.envs.adapters.instance_pool import InstancePool
from exjax.envs.base import Env, Outcome
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.host_callbacks import call_on_host
from exjax.envs.spaces import DESIRED_GOAL, ActionCodec, ObservationCodec
from exjax.errors import InputError, format_error
from exjax.types import Array, Key, Spec
from exjax.utils.tree_utils import reduce_any_across_vmap, select_tree

#: Some simulators take a signed 32-bit seed.
MAX_SEED = 2**31 - 1


class GymnasiumEnvState(NamedTuple):
    digest: Array  # Of the seed, actions and observations so far. Zero once the episode has ended.
    seed: Array
    time: Array
    actions: Array
    goal: Array | None = None  # The `desired_goal` at reset, if the observation omits it.
    success: Array | None = None  # In a goal environment, the result of its test on the last step.


class GymnasiumEnv(Env):
    """`env_kwargs` are for `gymnasium.make`, and `observation_keys` for `ObservationCodec`."""

    observation_codec: ObservationCodec
    action_codec: ActionCodec

    def __init__(
        self,
        name: str,
        episode_length: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        observation_keys: Sequence[str] | None = None,
    ) -> None:
        self._name = f"gymnasium:{name}"
        options = {"disable_env_checker": True, **(env_kwargs or {})}
        if episode_length is not None:
            options["max_episode_steps"] = episode_length
        self._create_instance = functools.partial(_create_instance, name, options)
        try:
            with contextlib.closing(self._create_example()) as example:
                self._read_example(example, observation_keys)
                wrapper_indices = gymnasium_wrappers.list_custom_wrappers(example)
            gymnasium_wrappers.check_wrappers(self._create_example, wrapper_indices)
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from error
        self.frames = self._render_replay
        create_instance = self._create_instance  # The pool must not keep `self` alive.
        self._pool = InstancePool(
            self._name, lambda: gymnasium_wrappers.strip_wrappers(create_instance())
        )
        self._host = GymnasiumHost(self._pool, self.observation_codec, self.action_codec)
        weakref.finalize(self, self._pool.close)

    def reset(self, key: Key) -> tuple[GymnasiumEnvState, Array]:
        return self._reset_masked(jnp.array(True), key)

    def reset_if(
        self, should_reset: Array, state: GymnasiumEnvState, obs: Array, key: Key
    ) -> tuple[GymnasiumEnvState, Array]:
        return select_tree(should_reset, self._reset_masked(should_reset, key), (state, obs))

    def step(self, state: GymnasiumEnvState, action: Array) -> tuple[GymnasiumEnvState, Outcome]:
        action = jnp.clip(jnp.asarray(action, jnp.float32), -1, 1)
        actions = state.actions.at[state.time].set(action)
        is_last_step = jnp.uint32(state.time + 1 >= self.spec.episode_length)
        request = jnp.concatenate([state.digest, action.view(jnp.uint32), is_last_step[None]])
        results = [np.zeros(self._host.response_size, np.uint32)]
        (response,) = call_on_host(self._host.step_batch, results, request)
        is_miss = response[-1] != 0

        def replay_missed_episodes() -> Array:
            inputs = jnp.where(is_miss, request, 0), state.seed, state.time, actions
            (replayed,) = call_on_host(self._host.replay_batch, results, *inputs)
            return jnp.where(is_miss, replayed, response)

        # Only a replay needs the action history on the host.
        response = jax.lax.cond(
            reduce_any_across_vmap(is_miss), replay_missed_episodes, lambda: response
        )
        values = response[DIGEST_WORDS:].view(jnp.float32)
        reward, terminated, truncated, success, _ = values[-len(STEP_FIELDS) :]
        state = state._replace(
            digest=response[:DIGEST_WORDS],
            time=state.time + 1,
            actions=actions,
            success=success if self.goal_task else None,
        )
        return state, Outcome(values[: self.spec.obs_size], reward, terminated > 0, truncated > 0)

    def infos(self, state: GymnasiumEnvState) -> dict[str, Array]:
        goal = {} if state.goal is None else {DESIRED_GOAL: state.goal}
        return {"reset_seed": state.seed} | goal

    def position(self, obs: Array) -> Array:
        return obs[..., self._position_indices]

    def release_states(self, states: GymnasiumEnvState) -> None:
        self._host.release_digests(np.reshape(np.asarray(states.digest), (-1, DIGEST_WORDS)))

    def open_resources(self) -> contextlib.AbstractContextManager[None]:
        return self._pool.open_scope()

    def _create_example(self) -> Any:
        try:
            return self._create_instance()
        except Exception as error:  # A constructor rejects `env_kwargs` in its own way.
            is_plain = isinstance(error, gymnasium.error.Error | ImportError)
            raise InputError(str(error) if is_plain else format_error(error)) from error

    def _read_example(self, example: Any, observation_keys: Sequence[str] | None) -> None:
        self.action_codec = actions = ActionCodec.from_space(example.action_space)
        codec = ObservationCodec.from_space(example.observation_space, observation_keys)
        self.observation_space, self.observation_codec = example.observation_space, codec
        if not (length := example.spec.max_episode_steps):
            raise InputError("it has no time limit; set episode_length")
        self.spec = Spec(codec.size, actions.size, length)
        self.definition = type(example.unwrapped), repr(example.spec.kwargs), length, codec, actions
        self.step_seconds = 1 / (example.metadata.get("render_fps") or 30)
        self.dataset_conventions = DatasetConventions((actions.low, actions.high))
        goal_indices = []
        if codec.goal_size:
            self.goal_task = task = GymnasiumGoalTask(example, codec, actions)
            goal_indices = [index for _, index in sorted(task.indices.items())]
            if len(goal_indices) == codec.goal_size == 2:
                self.goal_set = PlanarTaskGoals(self, task)
        self._position_indices = np.array([*dict.fromkeys([*goal_indices, *range(codec.size)])][:2])

    def _render_replay(self, steps: dict[str, np.ndarray], stride: int) -> Iterator[np.ndarray]:
        """Replays the episode from its reset seed, in a new instance that can render."""
        self._pool.close()  # The simulator may allow only one instance.
        try:
            with self._create_instance(render_mode="rgb_array") as instance:
                instance.reset(seed=int(steps["infos/reset_seed"][0]))
                for time, action in enumerate(steps["actions"]):
                    if time % stride == 0:
                        yield instance.render()
                    instance.step(self.action_codec.decode(action))
        except Exception as error:  # Each environment's renderer fails in its own way.
            raise InputError(f"{self._name} cannot be rendered: {error}") from error

    def _reset_masked(self, reset_mask: Array, key: Key) -> tuple[GymnasiumEnvState, Array]:
        seed, spec = jax.random.bits(key, dtype=jnp.uint32) & MAX_SEED, self.spec
        size = spec.obs_size + self.observation_codec.goal_size
        results = [np.zeros(DIGEST_WORDS, np.uint32), np.zeros(size, np.float32)]
        digest, values = call_on_host(self._host.reset_batch, results, reset_mask, seed)
        obs, goal = values[: spec.obs_size], values[spec.obs_size :]
        return GymnasiumEnvState(
            digest,
            seed,
            time=jnp.int32(0),
            actions=jnp.zeros((spec.episode_length, spec.action_size), jnp.float32),
            goal=goal if self._host.is_goal_hidden else None,
            success=jnp.float32(0) if self.goal_task else None,
        ), obs


def _create_instance(name: str, options: Mapping[str, Any], **overrides: Any) -> Any:
    """Copies `options`, since a constructor may modify a list such as a maze's map."""
    return gymnasium.make(name, **{**copy.deepcopy(options), **overrides})
