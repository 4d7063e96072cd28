"""A placeholder environment, for a dataset that has no simulator."""

import copy
import functools
import re
from collections.abc import Sequence

import numpy as np

from exjax.envs.base import Env, Outcome
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.spaces import ActionCodec, ObservationCodec
from exjax.errors import InputError
from exjax.types import Array, Key, PyTree, Spec

#: The largest change of an action, as a fraction of its range, that counts as the same units.
ACTION_TOLERANCE = 0.02


class SpecOnlyEnv(Env):
    """`none:39x28` has those observation and action sizes, and cannot be reset or stepped."""

    has_reward = False
    dataset_conventions = DatasetConventions(action_range=None, has_time_limit=False)

    def __init__(self, name: str, observation_keys: Sequence[str] | None = None) -> None:
        """`observation_keys` take effect through the codec of the dataset's observations."""
        if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", name):
            raise InputError(f"none:{name} must specify obs_size and action_size, as in none:39x28")
        obs_size, action_size = map(int, name.split("x"))
        self.spec = Spec(obs_size, action_size, episode_length=1000)

    @functools.cache  # noqa: B019 - Equal environments are one object, which shares compilations.
    def with_codecs(
        self, observation_codec: ObservationCodec | None, action_codec: ActionCodec | None
    ) -> SpecOnlyEnv:
        """Returns a copy with the codecs of a dataset."""
        env = copy.copy(self)
        env.observation_codec, env.action_codec = observation_codec, action_codec
        return env

    def check_action_units(self, env: Env, env_name: str) -> None:
        """Raises `InputError` if `env` would scale a policy's output differently than the data."""
        bounds = env.dataset_conventions.get_action_bounds(env.spec.action_size)
        if env.action_codec:
            bounds = np.stack([env.action_codec.low, env.action_codec.high])
        if self.action_codec is None or bounds is None:
            return
        low, high = self.action_codec.low, self.action_codec.high
        if np.any(np.abs(bounds - [low, high]) > ACTION_TOLERANCE * (high - low)):
            raise InputError(
                f"the policy's actions span the data's bounds {low} to {high}, and those of "
                f"{env_name} are {bounds[0]} to {bounds[1]}; train with env={env_name}"
            )

    def reset(self, key: Key) -> tuple[PyTree, Array]:
        raise InputError("this run has no environment to act in; set env")

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, Outcome]:
        raise NotImplementedError
