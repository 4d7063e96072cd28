"""dm_control's quadruped: URLB's tasks, and TLDR's escape and colored-floor tasks."""

import math
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np
from scipy import ndimage

from exjax.envs.physics.base import ArenaBounds, Episode, Physical
from exjax.envs.physics.dmc import ramp, suite_spec
from exjax.envs.physics.starts import InitialStateSampler, has_contact, normalize_vector
from exjax.envs.physics.view import View
from exjax.envs.planar_goals import UniformGoals
from exjax.types import Array, Key

TORSO = 1
LEGS = ("front_left", "front_right", "back_right", "back_left")
TOE_SENSORS = [f"{kind}_toe_{leg}" for kind in ("force", "torque") for leg in LEGS]
RANGEFINDERS = [f"rf_{row}{column}" for row in range(4) for column in range(5)]
BOWL_RADIUS = 30
FLOOR_HALF_SIZE = 15


class Quadruped(Physical):
    substeps = 4
    camera = "y"

    def __init__(self, task: str, **options: Any) -> None:
        self.task = task
        super().__init__(self.build_model(suite_spec("quadruped")), **options)

    def build_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        for element in (spec.geom("terrain"), *map(spec.sensor, RANGEFINDERS)):
            spec.delete(element)
        return _remove_fetch_props(spec).compile()

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        """Samples a uniform orientation, at the lowest contact-free height in steps of 0.01."""
        data.qpos[:7] = 0, 0, 0, *normalize_vector(rng.normal(size=4))
        _resolve_penetration(model, data)

    def observe(self, view: View) -> Array:
        return jnp.hstack(
            [
                view.qpos[7:],
                view.qvel[6:],
                view.act,
                self.sensor(view, "velocimeter"),
                view.xmat[TORSO, 2, 2],
                self.sensor(view, "imu_accel", "imu_gyro"),
                jnp.arcsinh(self.sensor(view, *TOE_SENSORS)),
            ]
        )

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        upright = (1 + view.xmat[TORSO, 2, 2]) / 2
        if self.task == "stand":
            return upright
        speed, height = self.sensor(view, "velocimeter")[0], self.sensor(view, "center_of_mass")[2]
        progress = {"walk": speed / 0.5, "run": speed / 5, "jump": height}[self.task]
        return upright * ramp((1 + progress) / 2)


class CircleGoals(UniformGoals):
    """Evenly spaced on the circle within `bounds`, with the rangefinder readings of each goal."""

    env: QuadrupedEscape

    def sample_positions(self, key: Key) -> Array:
        angles = jnp.linspace(0, 2 * jnp.pi, self.count, endpoint=False)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1) * jnp.array(self.bounds)

    def create_observation(self, position: Array, key: Key) -> Array:
        return self.env.compute_standing_obs(position, key)


class QuadrupedEscape(Quadruped):
    """dm_control's task, with the torso's position observed and one terrain for every episode."""

    repeat = 2
    episode_length = 200
    field = ArenaBounds(coverage=(32, 32), goals=(10, 10), goal_count=48)
    goal_set_class = CircleGoals
    mjx_lacks = "rays against a height field, and its contacts with cylinders and ellipsoids"

    def build_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        model = _remove_fetch_props(spec).compile()
        side = model.hfield_nrow[0]
        x, y = np.meshgrid(*2 * [np.linspace(-1, 1, side)])
        bowl = (1 - np.cos(2 * np.pi * np.hypot(x, y).clip(0.04, 1))) / 2
        bumps = np.random.RandomState(0).uniform(0.15, 1, (30, 30))
        model.hfield_data = np.ravel(bowl * ndimage.zoom(bumps, side / 30))
        return model

    def observe(self, view: View) -> Array:
        position, rays = view.xpos[TORSO], self.sensor(view, *RANGEFINDERS)
        origin = -jnp.sum(position[:, None] * view.xmat[TORSO], 0)
        ranges = jnp.where(rays < 0, 1.0, jnp.tanh(rays))
        return jnp.hstack([position, super().observe(view), origin, ranges])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        upright = ramp((1 + view.xmat[TORSO, 2, 2]) / (1 + math.cos(math.radians(20))))
        distance = jnp.linalg.norm(view.site_xpos[self.model.site("workspace").id])
        return upright * ramp(distance / BOWL_RADIUS)

    def compute_standing_obs(self, position: Array, key: Key) -> Array:
        """Returns the observation when upright on the terrain at the (x, y) `position`."""
        _, vector, _ = InitialStateSampler([self.model], _set_standing_pose).draw(
            jnp.array(True), jnp.int32(0), key, position
        )
        return self.observe(self._layout.unpack_view(vector))

    def get_goal_qpos(self, goal: Array) -> Array:
        return jnp.float32(self.model.qpos0).at[:3].set(goal[:3])


class SettledGoals(UniformGoals):
    """A goal's pose follows one zero action from a start state."""

    def create_observation(self, position: Array, key: Key) -> Array:
        _, outcome = self.env.step(self.env.reset(key)[0], jnp.zeros(self.env.spec.action_size))
        return outcome.obs.at[:2].set(position)


class ColoredFloorQuadruped(Quadruped):
    """TLDR's pixel task: the floor's color encodes the position, and there is no reward."""

    repeat = 2
    episode_length = 200
    has_reward = False
    field = ArenaBounds(coverage=(32, 32), goals=(FLOOR_HALF_SIZE, FLOOR_HALF_SIZE))
    goal_set_class = SettledGoals

    def __init__(
        self, physics: str | None = None, num_envs: int = 1, bin_size: float | None = None
    ) -> None:
        super().__init__("stand", physics=physics, num_envs=num_envs, bin_size=bin_size)

    def build_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        spec.material("grid").texuniform = False  # One copy of the texture spans the floor.
        model = super().build_model(spec)
        model.geom("floor").size[:2] = FLOOR_HALF_SIZE
        texture = model.texture("grid")
        rows, columns = 255 * np.indices(2 * [texture.width[0]]) // texture.width[0]
        colors = np.stack([rows, columns, np.full_like(rows, 128)], -1).ravel()
        model.tex_data[texture.adr[0] :][: colors.size] = colors
        return model

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        data.qpos[:7] = 0, 0, 0, *normalize_vector(np.eye(4)[0] + rng.normal(0, 0.02, 4))
        _resolve_penetration(model, data)

    def observe(self, view: View) -> Array:
        return view.qpos

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        return jnp.float32(0)


def _set_standing_pose(
    model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator, position: np.ndarray
) -> None:
    # Start above the terrain, since a body entirely below it has no contacts.
    data.qpos[:3] = *position, model.hfield_size[0, 2] + 1
    while not has_contact(model, data):
        data.qpos[2] -= 0.05
    _resolve_penetration(model, data)


def _resolve_penetration(model: mujoco.MjModel, data: mujoco.MjData) -> None:
    while has_contact(model, data):
        data.qpos[2] += 0.01


def _remove_fetch_props(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """Deletes the walls, ball and target of dm_control's fetch task from `spec`."""
    walls = (spec.geom(f"wall_{side}") for side in ("px", "py", "nx", "ny"))
    for element in (*walls, spec.body("ball"), spec.site("target")):
        spec.delete(element)
    spec.geom("floor").size[:2] = 100  # Affects rendering only: a plane is infinite.
    return spec


def make(task: str, **options: Any) -> Quadruped:
    return (QuadrupedEscape if task == "escape" else Quadruped)(task, **options)
