"""C MuJoCo, called from the compiled loop. Its float64 state is passed as uint32 bits."""

import collections
import functools
from collections.abc import Sequence

import jax
import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from exjax.envs.host_callbacks import call_on_host
from exjax.envs.physics.view import DERIVED_FIELDS, StateVectorLayout, scale_to_control_range
from exjax.types import Array
from exjax.utils.backend import count_cores

#: Waking a thread costs about as much as one small simulation's step.
SIMULATIONS_PER_THREAD = 4
#: A simulation with its own `MjData` reuses the stages that ended its last step, but takes memory.
MAX_PERSISTENT = 256


class CBackend:
    calls_host = True

    def __init__(self, bodies: Sequence[mujoco.MjModel], substeps: int) -> None:
        self._bodies, self._substeps, self._layout = bodies, substeps, StateVectorLayout(bodies[0])
        self._idle: dict[int, list[_SimulationBatch]] = collections.defaultdict(list)

    def create_state(self, bits: Array, vector: Array) -> Array:
        """Returns the state that `step` takes, given its float64 `bits` and float32 `vector`."""
        return bits

    def step(
        self, state: Array, body: Array, action: Array, inputs: dict[str, Array]
    ) -> Sequence[Array]:
        """Returns the next state and its `View` vector. Both are NaN if the step is unstable.

        `inputs` are fields of `MjData`. They have the same names in every call.
        """
        step_batch = functools.partial(self._step_batch, tuple(inputs))
        vector = jax.ShapeDtypeStruct((self._layout.size,), np.float32)
        return call_on_host(step_batch, [state, vector], state, body, action, *inputs.values())

    def _step_batch(
        self,
        input_names: Sequence[str],
        bits: np.ndarray,
        body: np.ndarray,
        action: np.ndarray,
        *inputs: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        model, previous_state = self._bodies[0], bits.view(np.float64)
        simulations = self._acquire_batch(len(bits))
        batch, state = simulations.batch, simulations.state
        state[:], batch.warning[:] = previous_state, 0
        for name, values in zip(input_names, inputs, strict=True):
            batch.bind(name)[:] = values
        if not np.array_equal(body, simulations.body):
            simulations.body = body.copy()
            batch.set_models([self._bodies[index] for index in body])

        is_stable = np.isfinite(previous_state.sum(1) + action.sum(1))
        try:
            self._run_control_step(
                batch, None if is_stable.all() else np.flatnonzero(is_stable), action
            )
        except SimulationError as error:
            is_stable[error.ids] = False
        # On an invalid value, MuJoCo resets the simulation and only increments a warning count.
        is_stable &= ~batch.warning.reshape(len(bits), -1).any(1)

        qpos_delta = state[:, : model.nq] - previous_state[:, : model.nq]
        vector = np.concatenate([state, *simulations.derived, qpos_delta], axis=1)
        self._idle[len(bits)].append(simulations)
        vector[~is_stable] = np.nan
        return vector[:, : state.shape[1]].copy().view(np.uint32), vector

    def _run_control_step(self, batch: Batch, ids: np.ndarray | None, action: np.ndarray) -> None:
        """Runs one control step of the simulations in `ids`, or of all if it is None."""
        batch.ctrl = scale_to_control_range(self._bodies[0], action)
        batch.step(ids, self._substeps, mujoco.mjtStage.mjSTAGE_VEL)

    def _acquire_batch(self, count: int) -> _SimulationBatch:
        """Takes a batch from the pool. A `Batch` is not thread-safe, and XLA calls concurrently."""
        try:
            return self._idle[count].pop()
        except IndexError:
            return _SimulationBatch(self._bodies[0], count)


class _SimulationBatch:
    """A `Batch`, and array views of its fields with one row per simulation."""

    def __init__(self, model: mujoco.MjModel, count: int) -> None:
        threads = min(count_cores(), max(count // SIMULATIONS_PER_THREAD, 1))
        self.batch = batch = Batch(model, count, threads, persistent=count <= MAX_PERSISTENT)
        # Column 0 is the simulation time.
        self.state = batch.state[:, 1 : 1 + StateVectorLayout(model).state_size]
        self.derived = [batch.bind(name).reshape(count, -1) for name in DERIVED_FIELDS]
        self.body = np.zeros(count, np.int32)
