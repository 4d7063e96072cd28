"""URLB's reaching tasks: a Jaco arm and a brick, assembled from dm_control's parts."""

import contextlib
import functools
import threading
import warnings
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.physics.base import Episode, Physical
from exjax.envs.physics.dmc import compute_gaussian_tolerance
from exjax.envs.physics.view import View
from exjax.types import Array

with warnings.catch_warnings(action="ignore"):  # dm_control warns if there is no display.
    from dm_control import composer, mjcf
    from dm_control.entities import props
    from dm_control.manipulation import reach
    from dm_control.manipulation.shared import arenas, observations, robots, workspaces

ARM_JOINT_COUNT, JOINT_COUNT = 6, 9
TARGET_RADIUS = 0.05
BRICK_SENSORS = ("angular_velocity", "linear_velocity", "orientation", "position")


class JacoScene:
    """dm_control's reach task with the brick at (x, y). It provides the model and start states."""

    def __init__(self, x: float, y: float) -> None:
        settings, position = observations.PERFECT_FEATURES, (x, y, 0.001)
        workspace = SimpleNamespace(
            target_bbox=workspaces.BoundingBox(position, position),
            tcp_bbox=workspaces.BoundingBox((-0.1, -0.1, 0.2), (0.1, 0.1, 0.4)),
            arm_offset=robots.ARM_OFFSET,
        )
        self.brick = props.Duplo()
        self.brick.initialize_episode_mjcf(np.random.RandomState(0))  # Sets a constant stud size.
        parts = arenas.Standard(), robots.make_arm(settings), robots.make_hand(settings), self.brick
        self.task = reach.Reach(*parts, settings, workspace, control_timestep=0.04)
        self.physics = mjcf.Physics.from_mjcf_model(self.task.root_entity.mjcf_model)
        self._lock = threading.Lock()

    def randomize_state(self, data: mujoco.MjData, rng: np.random.Generator) -> None:
        """Writes a start state to `data`: an inverse-kinematics hand pose and a settled brick."""
        random_state = np.random.RandomState(rng.integers(2**32))
        with self._lock:
            while True:
                with contextlib.suppress(composer.EpisodeInitializationError):
                    with self.physics.reset_context():
                        self.task.initialize_episode(self.physics, random_state)
                    data.qpos, data.qvel = self.physics.data.qpos, self.physics.data.qvel
                    return


@functools.cache
def _get_scene(task: str) -> JacoScene:
    return JacoScene(x=-0.09 if "left" in task else 0.09, y=0.09 if "top" in task else -0.09)


class Jaco(Physical):
    substeps = 20
    episode_length = 250
    camera = "front_close"
    mjx_lacks = "contacts between cylinders and meshes, and the no-slip solver"

    def __init__(self, task: str, **options: Any) -> None:
        self._scene = scene = _get_scene(task)
        model, brick = scene.physics.model.ptr, scene.brick.mjcf_model
        self._pinch = model.site(scene.task.hand.tool_center_point.full_identifier).id
        self._brick = model.body(mjcf.get_attachment_frame(brick).full_identifier).id
        self._torques = [sensor.full_identifier for sensor in scene.task.arm.joint_torque_sensors]
        self._brick_sensors = [brick.find("sensor", name).full_identifier for name in BRICK_SENSORS]
        super().__init__(model, **options)

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        self._scene.randomize_state(data, rng)

    def observe(self, view: View) -> Array:
        angles, axes = view.qpos[:ARM_JOINT_COUNT], self.model.jnt_axis[:ARM_JOINT_COUNT]
        torques = jnp.sum(self.sensor(view, *self._torques).reshape(-1, 3) * axes, -1)
        return jnp.hstack(
            [
                jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).ravel(),
                jnp.sign(torques) * jnp.log1p(jnp.abs(torques)),
                view.qvel[:ARM_JOINT_COUNT],
                view.qpos[ARM_JOINT_COUNT:JOINT_COUNT],
                view.qvel[ARM_JOINT_COUNT:JOINT_COUNT],
                view.site_xpos[self._pinch],
                view.site_xmat[self._pinch].ravel(),
                self.sensor(view, *self._brick_sensors),
            ]
        )

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        distance = jnp.linalg.norm(view.site_xpos[self._pinch] - view.xpos[self._brick])
        return compute_gaussian_tolerance((distance - TARGET_RADIUS) / TARGET_RADIUS)


make = Jaco
