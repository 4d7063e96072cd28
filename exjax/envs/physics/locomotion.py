"""Gymnasium's locomotion tasks: TLDR's (position observed, no termination) and D4RL's."""

from typing import Any, ClassVar

import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.physics.base import ArenaBounds, Episode, Physical
from exjax.envs.physics.margins import compile_model
from exjax.envs.physics.observation_statistics import ANT, HALF_CHEETAH
from exjax.envs.physics.view import View
from exjax.envs.planar_goals import UniformGoals
from exjax.envs.return_scoring import ReturnScoring
from exjax.types import Array, Key
from exjax.utils import imports


class LocomotionEnv(Physical):
    """The reward is the speed along x, plus a bonus, minus the cost of the action."""

    file: ClassVar[str]
    action_cost: ClassVar[float]
    camera = "track"

    def __init__(self, sum_contact_margins: bool | None = None, **options: Any) -> None:
        self.sum_contact_margins = sum_contact_margins
        assets = imports.require_package("gymnasium", "mujoco") / "envs" / "mujoco" / "assets"
        super().__init__(
            self.build_model(mujoco.MjSpec.from_file(str(assets / self.file))), **options
        )

    def build_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        # MuJoCo deprecates the attribute `settotalmass`, which half_cheetah.xml has.
        total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
        model = compile_model(spec, self.sum_contact_margins)
        if total_mass > 0:
            _set_total_mass(model, total_mass)
        return model

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        data.qpos += rng.uniform(-0.1, 0.1, model.nq)
        data.qvel = rng.normal(0, 0.1, model.nv)

    def observe(self, view: View) -> Array:
        return jnp.hstack([view.qpos, view.qvel])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        speed = view.moved[0] / self.step_seconds
        return speed + self.compute_bonus(view) - self.action_cost * jnp.sum(action**2)

    def compute_bonus(self, view: View) -> Array | float:
        return 0.0


class Ant(LocomotionEnv):
    file, substeps, action_cost = "ant.xml", 5, 0.5
    episode_length, statistics = 200, ANT
    field: ClassVar[ArenaBounds | None] = ArenaBounds(coverage=(128, 128), goals=(50, 50))

    def compute_bonus(self, view: View) -> Array:
        return jnp.float32((view.qpos[2] >= 0.2) & (view.qpos[2] <= 1))


class LineGoals(UniformGoals):
    """For a planar model, whose observation has an x and no y."""

    def create_observation(self, position: Array, key: Key) -> Array:
        return self.env.reset(key)[1].at[0].set(position[0])


class HalfCheetah(LocomotionEnv):
    file, substeps, action_cost = "half_cheetah.xml", 5, 0.1
    episode_length, statistics = 200, HALF_CHEETAH
    field: ClassVar[ArenaBounds | None] = ArenaBounds(coverage=(256, 0), goals=(100, 0))
    goal_set_class = LineGoals

    def position(self, obs: Array) -> Array:
        return obs[..., :2] * jnp.array([1, 0])


class D4RLHalfCheetah(HalfCheetah):
    episode_length, field, statistics = 1000, None, ()
    return_scoring = ReturnScoring((-280.178953, 12135.0))

    def observe(self, view: View) -> Array:
        return super().observe(view)[1:]


class TerminatingLocomotionEnv(LocomotionEnv):
    """A locomotion task that terminates when the robot falls."""

    substeps, action_cost = 4, 0.001

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        data.qpos += rng.uniform(-0.005, 0.005, model.nq)
        data.qvel = rng.uniform(-0.005, 0.005, model.nv)

    def observe(self, view: View) -> Array:
        return jnp.hstack([view.qpos[1:], jnp.clip(view.qvel, -10, 10)])

    def compute_bonus(self, view: View) -> float:
        return 1.0


class D4RLHopper(TerminatingLocomotionEnv):
    file = "hopper.xml"
    return_scoring = ReturnScoring((-20.272305, 3234.3))

    def terminated(self, view: View, episode: Episode) -> Array:
        bounded = jnp.all(jnp.abs(jnp.hstack([view.qpos[2:], view.qvel])) < 100)
        return ~((view.qpos[1] > 0.7) & (jnp.abs(view.qpos[2]) < 0.2) & bounded)


class D4RLWalker(TerminatingLocomotionEnv):
    file = "walker2d.xml"
    return_scoring = ReturnScoring((1.629008, 4592.3))

    def terminated(self, view: View, episode: Episode) -> Array:
        return ~((view.qpos[1] > 0.8) & (view.qpos[1] < 2) & (jnp.abs(view.qpos[2]) < 1))


def _set_total_mass(model: mujoco.MjModel, total_mass: float) -> None:
    mujoco.mj_setTotalmass(model, total_mass)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    # `mj_setConst` leaves these stale, and the solver's tolerance is relative to `meaninertia`.
    model.stat.meaninertia, model.stat.meanmass = model.dof_M0.mean(), model.body_mass[1:].mean()
