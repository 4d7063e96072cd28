"""Brax's environments, on its MJX pipeline."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from exjax.envs.base import Env, Outcome
from exjax.envs.host_callbacks import wrap_device_step
from exjax.envs.physics.rendering import PoseRenderer
from exjax.errors import InputError, make_unknown_name_error
from exjax.types import Array, Key, Spec

with contextlib.redirect_stdout(None):  # MJX prints that Warp, which this does not use, is missing.
    from brax import envs
    from mujoco import mjx

_MJX_LOCK = threading.RLock()


@contextlib.contextmanager
def _with_local_device() -> Iterator[None]:
    """Brax passes MJX no `device`, and only process 0 can address the default, jax.devices()[0]."""
    with _MJX_LOCK, contextlib.ExitStack() as stack:
        for name in ("put_model", "make_data"):
            function = getattr(mjx, name)
            stack.callback(setattr, mjx, name, function)
            setattr(mjx, name, functools.partial(function, device=jax.local_devices()[0]))
        yield


class BraxEnv(Env):
    def __init__(self, name: str, episode_length: int = 1000) -> None:
        if name not in envs._envs:
            raise make_unknown_name_error("Brax environment", name, envs._envs)
        try:
            # Brax warns that its pipelines are unmaintained.
            with warnings.catch_warnings(action="ignore"), _with_local_device():
                self._env = envs.get_environment(name, backend="mjx")
        except ValueError as error:
            raise InputError(f"brax:{name} does not run on MJX: {error}") from error
        self.definition = type(self._env)
        # Without weak types, a compiled chunk's input and output states have the same types.
        reset = _with_local_device()(self._env.reset)
        self._reset = wrap_device_step(jax.jit(lambda key: _remove_weak_types(reset(key))))
        self._step = wrap_device_step(
            jax.jit(lambda *inputs: _remove_weak_types(self._env.step(*inputs)))
        )
        obs = jax.eval_shape(lambda: self.reset(jax.random.key(0))[1])
        if not hasattr(obs, "shape") or len(obs.shape) != 1:
            raise InputError(f"brax:{name} has an observation that is not a vector")
        self.spec = Spec(obs.shape[0], self._env.action_size, episode_length)
        # `fast` is a `PipelineEnv` with no model.
        self._has_model = isinstance(self._env, envs.PipelineEnv) and hasattr(self._env, "sys")
        if self._has_model:
            self.step_seconds = float(self._env.dt)
            model = self._env.sys.mj_model
            self.frames = PoseRenderer(model, camera=0 if model.ncam else None)

    def reset(self, key: Key) -> tuple[Any, Array]:
        state = self._reset(jax.random.bits(key, (2,)))  # Brax expects raw uint32 keys.
        return state, state.obs

    def step(self, state: Any, action: Array) -> tuple[Any, Outcome]:
        state = self._step(state, jnp.clip(action, -1, 1))
        return state, Outcome(state.obs, jnp.float32(state.reward), state.done > 0)

    def infos(self, state: Any) -> dict[str, Array]:
        if not self._has_model:
            return {}
        return {"qpos": state.pipeline_state.q, "qvel": state.pipeline_state.qd}


def _remove_weak_types(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.asarray(leaf).dtype), state)
