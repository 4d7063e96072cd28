"""The factory of `dmc:` environments, and utilities for tasks on dm_control's models."""

import functools
import importlib
from typing import Any

import jax.numpy as jnp
import mujoco

from exjax.envs.physics.base import Physical
from exjax.errors import InputError, make_unknown_name_error
from exjax.types import Array
from exjax.utils import imports

#: The factors on every body's mass (Ying et al., 2024).
MASSES = {
    "walker": {"training": (0.2, 0.6, 1.0, 1.4, 1.8), "held_out": (0.4, 0.8, 1.2, 1.6)},
    "quadruped": {"training": (0.4, 0.8, 1.0, 1.4), "held_out": (0.6, 1.2)},
}


def make(
    name: str,
    physics: str | None = None,
    num_envs: int = 1,
    bodies: str | tuple[float, ...] | None = None,
    mass_scales_speed: bool | None = None,
    bin_size: float | None = None,
) -> Physical:
    domain, _, task = name.partition("_")
    options: dict[str, Any] = {"physics": physics, "num_envs": num_envs, "bin_size": bin_size}
    if task.startswith("mass"):
        task = task.removeprefix("mass").removeprefix("_") or "stand"
        mass_sets = MASSES[domain] | {"all": sum(MASSES[domain].values(), ())}
        if isinstance(bodies, str) and bodies not in mass_sets:
            raise make_unknown_name_error("set of bodies", bodies, mass_sets)
        options["masses"] = (
            mass_sets[bodies] if isinstance(bodies, str) else bodies or mass_sets["training"]
        )
    elif bodies is not None:
        raise InputError(f"dmc:{name} has one body; bodies is for walker_mass and quadruped_mass")
    if mass_scales_speed is not None:
        if not name.startswith("walker_mass"):
            raise InputError(f"dmc:{name} has no setting 'mass_scales_speed'")
        options["mass_scales_speed"] = mass_scales_speed
    build = functools.partial(importlib.import_module(f"exjax.envs.physics.{domain}").make, task)
    env = build(**options)
    if "masses" in options and bodies in (None, "training"):
        env.held_out = build(**options | {"masses": MASSES[domain]["held_out"]})
    return env


def suite_spec(domain: str) -> mujoco.MjSpec:
    return mujoco.MjSpec.from_file(
        str(imports.require_package("dm_control", "dmc") / "suite" / f"{domain}.xml")
    )


def with_angular_momentum(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """Adds the sensor `angular_momentum`, of the whole body about its center of mass."""
    spec.add_sensor(
        name="angular_momentum",
        type=mujoco.mjtSensor.mjSENS_SUBTREEANGMOM,
        objtype=mujoco.mjtObj.mjOBJ_BODY,
        objname="torso",
    )
    return spec


def ramp(x: Array) -> Array:
    """Returns dm_control's linear tolerance, for `x` scaled so that it rises over [0, 1]."""
    return jnp.clip(x, 0, 1)


def compute_gaussian_tolerance(shortfall: Array) -> Array:
    """Returns dm_control's Gaussian tolerance: 1 at `shortfall` <= 0, and 0.1 at 1."""
    return 0.1 ** (jnp.maximum(shortfall, 0) ** 2)
