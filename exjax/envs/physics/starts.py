"""Samples start states with C MuJoCo for both back ends, since some need contact tests."""

import copy
import functools
from collections.abc import Callable, Sequence

import jax
import mujoco
import numpy as np

from exjax.envs.host_callbacks import call_on_host
from exjax.envs.physics.model_comparison import list_differing_fields, serialize_model
from exjax.envs.physics.view import DERIVED_FIELDS, INPUT_FIELDS, STATE, StateVectorLayout
from exjax.errors import InputError
from exjax.types import Array, Key

#: Changes the default state in `data` into a start state, given (model, data, rng, *arguments).
Randomizer = Callable[..., None]
#: The number of starts from which the sampler infers the fields that a user's `Randomizer` sets.
PROBE_COUNT = 32


class InitialStateSampler:
    def __init__(self, bodies: Sequence[mujoco.MjModel], randomize: Randomizer) -> None:
        self._randomize, self._layout = randomize, StateVectorLayout(bodies[0])
        # dm_control reads the first observation with the actuators off.
        self._bodies = [copy.copy(model) for model in bodies]
        for model in self._bodies:
            model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
        self._task_model = bodies[0]
        # The built-in randomizers set only qpos, qvel and act.
        self._is_checked = not getattr(randomize, "__module__", "").startswith("exjax.")

    @functools.cached_property
    def input_defaults(self) -> dict[str, np.ndarray]:
        """The `MjData` fields that steps must carry besides the state, with their defaults.

        It is lazy, since `randomize` may read attributes that a task sets after `Physical`'s.
        """
        model = self._bodies[0]
        reads_time = model.nplugin or (model.sensor_type == mujoco.mjtSensor.mjSENS_CLOCK).any()
        names = self._probe_randomizer() if self._is_checked else set()
        names |= {"time"} if reads_time else set()
        return {name: self._default_fields[name].astype(np.float32) for name in sorted(names)}

    def draw(
        self, reset_mask: Array, body: Array, key: Key, *arguments: Array
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Returns float64 state bits, a `View` vector and inputs, or zeros unless `reset_mask`."""
        shapes = [
            jax.ShapeDtypeStruct((2 * self._layout.state_size,), np.uint32),
            jax.ShapeDtypeStruct((self._layout.size,), np.float32),
            *self.input_defaults.values(),
        ]
        seeds = jax.random.bits(key, (2,))
        bits, vector, *inputs = call_on_host(
            self._sample_batch, shapes, reset_mask, body, seeds, *arguments
        )
        return bits, vector, dict(zip(self.input_defaults, inputs, strict=True))

    def _sample_batch(
        self, reset_mask: np.ndarray, body: np.ndarray, seeds: np.ndarray, *arguments: np.ndarray
    ) -> list[np.ndarray]:
        layout, data = self._layout, mujoco.MjData(self._bodies[0])
        state = np.zeros((len(reset_mask), layout.state_size))
        vector = np.zeros((len(reset_mask), layout.size))
        inputs = {k: np.zeros((len(reset_mask), *x.shape)) for k, x in self.input_defaults.items()}
        for row in np.flatnonzero(reset_mask):
            model, rng = self._bodies[body[row]], np.random.default_rng(seeds[row])
            mujoco.mj_resetData(model, data)
            self._randomize(model, data, rng, *(argument[row] for argument in arguments))
            if self._is_checked and (names := self._find_changed_inputs(data) - inputs.keys()):
                raise InputError(
                    f"randomize changed data.{min(names)}, which steps do not carry, since it had "
                    f"its default value in all {PROBE_COUNT} sampled starts"
                )
            mujoco.mj_forward(model, data)
            mujoco.mj_getState(model, data, state[row], STATE)
            derived = (getattr(data, name).ravel() for name in DERIVED_FIELDS)
            vector[row, : -model.nq] = np.concatenate([state[row], *derived])
            for name, values in inputs.items():
                values[row] = getattr(data, name)
        return [state.view(np.uint32), vector, *inputs.values()]

    def _probe_randomizer(self) -> set[str]:
        """Returns the inputs that `randomize` sets. Raises `InputError` if it changes a model."""
        model, data = self._bodies[0], mujoco.MjData(self._bodies[0])
        originals = [(current, copy.copy(current)) for current in (model, self._task_model)]
        names = set()
        for seed in range(PROBE_COUNT):
            mujoco.mj_resetData(model, data)
            self._randomize(model, data, np.random.default_rng(seed))
            names |= self._find_changed_inputs(data)
        for current, original in originals:
            if serialize_model(current) != serialize_model(original):
                fields = ", ".join(list_differing_fields(current, original)) or "a field"
                raise InputError(
                    f"randomize changes {fields} of the model, which all episodes share; change "
                    "only data, such as the mocap_pos of a mocap body"
                )
        return names

    @functools.cached_property
    def _default_fields(self) -> dict[str, np.ndarray]:
        data = mujoco.MjData(self._bodies[0])
        return {name: np.array(getattr(data, name)) for name in ("time", *INPUT_FIELDS)}

    def _find_changed_inputs(self, data: mujoco.MjData) -> set[str]:
        defaults = self._default_fields
        return {name for name in INPUT_FIELDS if (getattr(data, name) != defaults[name]).any()}


def randomize_hinges(model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator) -> None:
    """Sets each hinge uniformly within its range, or within [-π, π] if it is unlimited."""
    hinges = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
    ranges = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.pi, np.pi])
    data.qpos[model.jnt_qposadr[hinges]] = rng.uniform(*ranges[hinges].T)


def has_contact(model: mujoco.MjModel, data: mujoco.MjData) -> bool:
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    return bool(data.ncon)


def normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
