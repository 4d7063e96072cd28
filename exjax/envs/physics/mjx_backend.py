"""MJX: MuJoCo in JAX, in float32, with each model's own solver settings."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from exjax.envs.host_callbacks import wrap_device_step
from exjax.envs.physics.view import (
    DERIVED_FIELDS,
    STATE_FIELDS,
    StateVectorLayout,
    scale_to_control_range,
)
from exjax.types import Array

with contextlib.redirect_stdout(None):  # MJX prints that Warp, which this does not use, is missing.
    from mujoco import mjx

#: The stages that update poses and velocities after the last substep, without changing forces.
KINEMATIC_STAGES = (mjx.kinematics, mjx.com_pos, mjx.com_vel, mjx.sensor_pos, mjx.sensor_vel)
MASS_FIELDS = ("body_mass", "body_subtreemass")


class MJXBackend:
    calls_host = False

    def __init__(self, bodies: Sequence[mujoco.MjModel], substeps: int) -> None:
        self._bodies, self._substeps, self._layout = bodies, substeps, StateVectorLayout(bodies[0])
        # Host arrays, so that a program for any device can embed them as constants.
        self._templates = jax.device_get(
            tuple(
                # MJX defaults to jax.devices()[0], which only process 0 can address.
                convert(bodies[0], device=jax.local_devices()[0], impl="jax")
                for convert in (mjx.put_model, mjx.make_data)
            )
        )
        self.step = wrap_device_step(jax.jit(self._run_control_step))

    def create_state(self, bits: Array, vector: Array) -> Array:
        """Returns the state that `step` takes, given its float64 `bits` and float32 `vector`."""
        return vector[: self._layout.state_size]

    def _run_control_step(
        self, state: Array, body: Array, action: Array, inputs: dict[str, Array]
    ) -> tuple[Array, Array]:
        model, template = jax.tree.map(jnp.asarray, self._templates)
        if len(self._bodies) > 1:
            masses = {f: jnp.array([getattr(b, f) for b in self._bodies]) for f in MASS_FIELDS}
            model = model.replace(**{field: masses[field][body] for field in MASS_FIELDS})
        template = template.replace(ctrl=scale_to_control_range(self._bodies[0], action))

        def run_substep(_: Array, fields: dict[str, Array]) -> dict[str, Array]:
            data = mjx.step(model, template.replace(**fields))
            return {name: getattr(data, name) for name in fields}

        initial_fields = self._layout.unpack_state(state) | {"sensordata": template.sensordata}
        initial_fields |= {k: x.astype(getattr(template, k).dtype) for k, x in inputs.items()}
        data: Any = template.replace(
            **jax.lax.fori_loop(0, self._substeps, run_substep, initial_fields)
        )
        for stage in KINEMATIC_STAGES:
            data = stage(model, data)
        fields = [getattr(data, name).ravel() for name in STATE_FIELDS + DERIVED_FIELDS]
        vector = jnp.concatenate([*fields, data.qpos - initial_fields["qpos"]])
        # The divergence test of C MuJoCo.
        vector = jnp.where(jnp.all(jnp.abs(vector) < mujoco.mjMAXVAL), vector, jnp.nan)
        return vector[: len(state)], vector
