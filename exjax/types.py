"""The types that every layer shares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from exjax.errors import InputError

type Array = jax.Array
type Key = jax.Array
type PyTree = Any
type Metrics = dict[str, jax.Array]
#: Maps normalized observations to network inputs.
type Features = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static properties of an environment that an agent may use. Actions lie in [-1, 1]."""

    obs_size: int
    action_size: int
    episode_length: int
    terminates: bool = True  # If no episode ends before its time limit, False saves memory.
    bodies: int = 1  # The number of embodiments. If over 1, each step stores its `body` index.
    angles: tuple[int, ...] = ()  # The observation indices of unwrapped angles, in radians.
    statistics: tuple[tuple[float, ...], ...] = ()  # Published means and deviations, for scaling.
    stride: int = 1  # The default number of steps between the states of a plan.
    has_sparse_goal_reward: bool = False  # Whether its only reward is for being at a goal.
    #: Whether, in its datasets, an episode's last reward repeats until the time limit.
    final_reward_repeats: bool = False
    pixels: FrameStack | None = None  # The layout of image observations, or None for states.

    def __post_init__(self) -> None:
        if self.episode_length < 1:
            raise InputError(f"episode_length={self.episode_length}: it should be at least 1")

    def make_zero_obs(self) -> Array:
        return jnp.zeros(self.obs_size, jnp.uint8 if self.pixels else jnp.float32)

    def check_matches(self, other: Spec, context: str) -> None:
        """Raises `InputError`, prefixed by `context`, if the observation or action sizes differ."""
        sizes = [(spec.obs_size, spec.action_size) for spec in (self, other)]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{context}: observation and action sizes are {sizes[0]} and {sizes[1]}"
            )


class Batch(struct.PyTreeNode):
    """Windows of up to n steps, each inside one episode."""

    obs: Array  # [B, obs_size], the window's first state
    action: Array  # [B, action_size], taken in that state
    reward: Array  # [B], the discounted sum over the window
    discount: Array  # [B], γ^steps, or 0 where the window ends in termination
    next_obs: Array  # [B, obs_size], the window's last state
    extras: dict[str, PyTree] = struct.field(default_factory=dict)

    def with_extras(self, **extras: PyTree) -> Batch:
        return self.replace(extras=self.extras | extras)

    def map_observations(self, function: Callable[[Array], Array]) -> Batch:
        """Applies `function` to `obs` and `next_obs`, including those of batches in `extras`."""
        extras = jax.tree.map(
            lambda node: node.map_observations(function) if isinstance(node, Batch) else node,
            self.extras,
            is_leaf=lambda node: isinstance(node, Batch),
        )
        return self.replace(obs=function(self.obs), next_obs=function(self.next_obs), extras=extras)


@dataclasses.dataclass(frozen=True)
class FrameStack:
    """An observation is `depth` concatenated frames, oldest first, as one vector of bytes.

    A frame is an RGB image followed by the task's state observation at that step. The latter gives
    the true position of a replayed frame or a goal image, for metrics. It is no network's input.
    """

    state_size: int
    side: int = 64
    depth: int = 3

    @property
    def image_size(self) -> int:
        return self.side * self.side * 3

    @property
    def frame_size(self) -> int:
        return self.image_size + 4 * self.state_size

    def pack_frame(self, image: jax.Array, state: jax.Array) -> jax.Array:
        state_bytes = jax.lax.bitcast_convert_type(jnp.float32(state), jnp.uint8)
        return jnp.concatenate([image.ravel(), state_bytes.ravel()])

    def repeat_frame(self, frame: jax.Array) -> jax.Array:
        """Returns an observation of `depth` copies of `frame`, for an initial state or a goal."""
        return jnp.tile(frame, self.depth)

    def append_frame(self, obs: jax.Array, frame: jax.Array) -> jax.Array:
        """Returns `obs` with its oldest frame dropped and `frame` appended."""
        return jnp.concatenate([obs[self.frame_size :], frame])

    def images(self, obs: jax.Array) -> jax.Array:
        """Returns the images in `obs`, as [..., depth, row, column, RGB]."""
        frames = obs.reshape(*obs.shape[:-1], self.depth, self.frame_size)
        return frames[..., : self.image_size].reshape(*frames.shape[:-1], self.side, self.side, 3)

    def get_state(self, obs: jax.Array) -> jax.Array:
        """Returns the state observation in the newest frame of `obs`, as [..., state_size]."""
        state_bytes = jnp.uint8(obs[..., -4 * self.state_size :])
        words = state_bytes.reshape(*obs.shape[:-1], self.state_size, 4)
        return jax.lax.bitcast_convert_type(words, jnp.float32)
