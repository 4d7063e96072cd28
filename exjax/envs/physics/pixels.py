"""Any MuJoCo task, observed through its camera."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exjax.envs.base import Env, Outcome
from exjax.envs.goal_set import GoalSet
from exjax.envs.host_callbacks import call_on_host
from exjax.envs.physics.base import Physical, PhysicsState
from exjax.envs.physics.rendering import MOCAP_FIELDS, OffscreenRenderer
from exjax.types import Array, FrameStack, Key
from exjax.utils.tree_utils import select_tree

#: The attributes that the wrapper copies from its task.
SHARED_ATTRIBUTES = (
    "bins",
    "wall_map",
    "frames",
    "has_reward",
    "return_scoring",
    "step_seconds",
    "physics",
    "source",
)


class PixelState(NamedTuple):
    task: PhysicsState
    obs: Array


class PixelGoals(GoalSet):
    """A task's goals as frame stacks. Success is computed from the state stored in each stack."""

    def __init__(self, env: PixelObservationWrapper, task_goals: GoalSet) -> None:
        self.env, self.task_goals, self.count = env, task_goals, task_goals.count

    def sample_positions(self, key: Key) -> Array:
        return self.task_goals.sample_positions(key)

    def create_observation(self, position: Array, key: Key) -> Array:
        return self.env.render_goal(self.task_goals.create_observation(position, key))

    def compute_distance(self, obs: Array, goal: Array) -> Array:
        return self.task_goals.compute_distance(*map(self.env.stack.get_state, (obs, goal)))

    def is_reached(self, obs: Array, goal: Array) -> Array:
        return self.task_goals.is_reached(*map(self.env.stack.get_state, (obs, goal)))


class PixelObservationWrapper(Env):
    """Creates its renderer on first use, so that a saved policy loads without OpenGL."""

    def __init__(self, task: Physical) -> None:
        self.task, self.stack = task, FrameStack(task.spec.obs_size)
        self.spec = dataclasses.replace(
            task.spec,
            obs_size=self.stack.depth * self.stack.frame_size,
            angles=(),
            statistics=(),
            pixels=self.stack,
        )
        vars(self).update({name: getattr(task, name) for name in SHARED_ATTRIBUTES})
        self.definition = task.definition
        self.goal_set = task.goal_set and PixelGoals(self, task.goal_set)
        self.held_out = (
            PixelObservationWrapper(task.held_out) if isinstance(task.held_out, Physical) else None
        )

    @functools.cached_property
    def camera(self) -> OffscreenRenderer:
        task, side = self.task, self.stack.side
        return OffscreenRenderer(task.model, task.camera, (side, side), task.update_lights)

    def check_machine(self) -> None:
        _ = self.camera

    def reset(self, key: Key) -> tuple[PixelState, Array]:
        return self.reset_initial(key, jnp.int32(0))

    def reset_initial(self, key: Key, index: Array) -> tuple[PixelState, Array]:
        return self._create_start(jnp.array(True), *self.task.reset_initial(key, index))

    def reset_if(
        self, should_reset: Array, state: PixelState, obs: Array, key: Key
    ) -> tuple[PixelState, Array]:
        start = self.task.reset_if(should_reset, state.task, self.stack.get_state(obs), key)
        return select_tree(should_reset, self._create_start(should_reset, *start), (state, obs))

    def step(self, state: PixelState, action: Array) -> tuple[PixelState, Outcome]:
        task_state, outcome = self.task.step(state.task, action)
        is_stable = jnp.isfinite(outcome.obs).all()
        obs = self.stack.append_frame(
            state.obs, self._render_frame(is_stable, task_state.infos, outcome.obs)
        )
        # uint8 has no NaN, so the reward signals an unstable simulation to the training loop.
        reward = jnp.where(is_stable, outcome.reward, jnp.nan)
        return PixelState(task_state, obs), outcome._replace(obs=obs, reward=reward)

    def render_goal(self, goal: Array) -> Array:
        """Returns the frame stack that shows `goal`, which is an observation of `task`."""
        return self.stack.repeat_frame(
            self._render_frame(jnp.array(True), {"qpos": self.task.get_goal_qpos(goal)}, goal)
        )

    def position(self, obs: Array) -> Array:
        return self.task.position(self.stack.get_state(obs))

    def extras(self, state: PixelState) -> dict[str, Array]:
        return self.task.extras(state.task)

    def infos(self, state: PixelState) -> dict[str, Array]:
        return self.task.infos(state.task)

    def _create_start(
        self, reset_mask: Array, start: PhysicsState, obs: Array
    ) -> tuple[PixelState, Array]:
        obs = self.stack.repeat_frame(self._render_frame(reset_mask, start.infos, obs))
        return PixelState(start, obs), obs

    def _render_frame(self, render_mask: Array, infos: dict[str, Array], obs: Array) -> Array:
        """Packs the image of the pose in `infos` with `obs`. It is black unless `render_mask`."""
        fields = [field for field in ("qpos", *MOCAP_FIELDS) if field in infos]
        shape = jax.ShapeDtypeStruct((self.stack.side, self.stack.side, 3), np.uint8)

        def render_batch(render_mask: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
            images = np.zeros((len(render_mask), *shape.shape), np.uint8)
            poses = {field: rows[render_mask] for field, rows in zip(fields, values, strict=True)}
            images[render_mask] = self.camera.render_images(**poses)
            return [images]

        (image,) = call_on_host(render_batch, [shape], render_mask, *(infos[f] for f in fields))
        return self.stack.pack_frame(image, obs)
