"""A user's reward of one transition, which replaces an environment's own reward."""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from exjax.errors import InputError, format_error
from exjax.types import Array, Spec
from exjax.utils import imports

#: A config stores a Python callable as `<callable HASH>`, with the hash of its program.
CALLABLE_PREFIX = "<callable "

_callables_by_name: dict[str, RewardFunction] = {}


@dataclasses.dataclass(frozen=True)
class RewardFunction:
    """A traced `(obs, action, next_obs) -> float32[]`. Equal instances compute the same reward."""

    name: str  # The value that a run's config stores.
    program_hash: str | None = None
    #: None for a callable that was passed to another process.
    program: Callable[..., Any] | None = dataclasses.field(default=None, compare=False)

    def __call__(self, obs: Array, action: Array, next_obs: Array) -> Array:
        if self.program is None:
            raise InputError(
                f"reward_function={self.name} was a Python callable in another process; pass it "
                "again, or set reward_function to 'file.py:name'"
            )
        return self.program(obs, action, next_obs)[0]

    def describe_nonfinite(self, context: str) -> str:
        """Returns the message for a non-finite reward. `context` says where it occurred."""
        return f"reward_function={self.name} returned NaN or infinity {context}"

    def check_finite(self, rewards: np.ndarray, source: str) -> None:
        """Raises `InputError` unless all `rewards`, of the steps of `source`, are finite."""
        if count := np.count_nonzero(~np.isfinite(rewards)):
            raise InputError(
                self.describe_nonfinite(f"at {count:,} of {rewards.size:,} steps of {source}")
            )


def load_reward_function(source: str | Callable[..., Any], spec: Spec) -> RewardFunction:
    """Traces `source`, a `file.py:name` or a callable. Raises `InputError` if it is invalid."""
    if callable(source):
        program, program_hash = _trace_function(source, "reward_function", spec)
        name = f"{CALLABLE_PREFIX}{program_hash[:16]}>"
        return _callables_by_name.setdefault(name, RewardFunction(name, program_hash, program))
    if source.startswith(CALLABLE_PREFIX):
        return _callables_by_name.get(source, RewardFunction(source))
    label = f"reward_function={source}"
    if not all(source.rpartition(":")):
        raise InputError(f"{label}: it should be 'file.py:name' or 'module:name'")
    try:
        function = imports.resolve_name("function", source, {})
    except InputError as error:
        raise InputError(f"{label}: {format_error(error)}") from error
    program, program_hash = _trace_function(function, label, spec)
    return RewardFunction(imports.make_absolute(source), program_hash, program)


def _trace_function(function: Any, label: str, spec: Spec) -> tuple[Callable[..., Any], str]:
    """Returns the program of `function`, which fixes the globals that it reads, and its hash."""
    if not callable(function):
        raise InputError(f"{label} is a {type(function).__name__}, not a function")
    state_size = spec.pixels.state_size if spec.pixels else spec.obs_size
    state, action = np.zeros(state_size, np.float32), np.zeros(spec.action_size, np.float32)
    call = f"(obs[{state_size}], action[{spec.action_size}], next_obs[{state_size}])"

    def compute_reward(obs: Array, action: Array, next_obs: Array) -> Array:
        if spec.pixels:
            obs, next_obs = spec.pixels.get_state(obs), spec.pixels.get_state(next_obs)
        reward = function(obs, action, next_obs)
        if not isinstance(reward, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(f"it returned a {type(reward).__name__}, expected a scalar")
        if jnp.shape(reward) or jnp.iscomplexobj(reward):
            array_type = f"{jnp.result_type(reward)}{list(jnp.shape(reward))}"
            raise InputError(f"it returned {array_type}, expected a real scalar")
        return jnp.asarray(reward, jnp.float32)

    inputs = spec.make_zero_obs(), action, spec.make_zero_obs()
    try:
        inspect.signature(function).bind(state, action, state)
        program = jaxpr_as_fun(jax.make_jaxpr(compute_reward)(*inputs))
        # The loop maps it over environments, which not every operation supports.
        batched = jax.jit(jax.vmap(lambda *arrays: program(*arrays)))
        text = batched.lower(*(array[None] for array in inputs)).as_text()
        _check_indices(function, state, action)
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"{label} cannot be traced by JAX ({type(error).__name__}); use jax.numpy, and "
            "jnp.where instead of if"
        ) from error
    except Exception as error:  # The user's code can raise any type.
        raise InputError(f"{label}, called with {call}: {format_error(error)}") from error
    return program, hashlib.sha256(text.encode()).hexdigest()


def _check_indices(function: Callable[..., Any], state: np.ndarray, action: np.ndarray) -> None:
    """Raises NumPy's `IndexError` for an out-of-bounds index, which JAX would clamp silently."""
    try:
        with np.errstate(all="ignore"):
            function(state, action, state)
    except AttributeError, TypeError:  # The function may need JAX arrays, as for `obs.at`.
        return
