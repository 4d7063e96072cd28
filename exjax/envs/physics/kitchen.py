"""Franka Kitchen on gymnasium-robotics' model: D4RL's two tasks, and TLDR's six goals."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.base import Outcome
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.physics import end_effector_backend
from exjax.envs.physics.base import Episode, Physical, PhysicsState
from exjax.envs.physics.kitchen_subtasks import (
    D4RL_TASKS,
    START,
    TLDR_GOALS,
    Subtask,
    check_subtasks,
    set_subtask_pose,
)
from exjax.envs.physics.margins import compile_model
from exjax.envs.physics.rendering import reduce_mesh
from exjax.envs.physics.subtask_goals import SubtaskGoals
from exjax.envs.physics.view import View
from exjax.envs.return_scoring import ReturnScoring
from exjax.errors import InputError
from exjax.types import Array, Key
from exjax.utils import imports

ARM_JOINT_COUNT = 9  # Including the two fingers.
MAX_JOINT_SPEED = 2.0  # The joint speed at an action of 1.
NOISE_SCALE = 0.1  # D4RL's factor on the amplitudes in the robot's file.
LIGHT_THRESHOLD = -0.015  # Below this joint position, the shade no longer occludes the lamp.
MESH_CELL_SIZE = 0.012  # Half a pixel. The arm's full meshes would take most of a frame's time.


class KitchenTaskState(NamedTuple):
    done: Array  # [subtask]
    arm: Array  # The last observed arm joint positions.
    key: Key


def find_assets() -> Path:
    return (
        imports.require_package("gymnasium_robotics", "kitchen")
        / "envs"
        / "assets"
        / "kitchen_franka"
    )


def load_scene() -> mujoco.MjSpec:
    """Returns the scene with TLDR's camera: 1.86 from its target, and tilted 60° down."""
    spec = mujoco.MjSpec.from_file(str(find_assets() / "kitchen_assets" / "kitchen_env_model.xml"))
    up, back = np.array([0, 3**0.5, 1]) / 2, np.array([0, -1, 3**0.5]) / 2
    position = np.array([-0.3, 0.5, 2.0]) + 1.86 * back
    spec.worldbody.add_camera(name=Kitchen.camera, pos=position, xyaxes=[1, 0, 0, *up])
    return spec


class Kitchen(Physical):
    """Every episode has the same start. Each subtask has reward 1 when it is first achieved."""

    substeps = 40
    camera = "above"
    mjx_lacks = "contacts between cylinders and meshes"
    subtasks: tuple[Subtask, ...]

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        data.qpos = START

    def observe(self, view: View) -> Array:
        return view.qpos

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        """Returns 0. `step` adds the subtask rewards, which depend on the episode's history."""
        return jnp.float32(0)

    def step(self, state: PhysicsState, action: Array) -> tuple[PhysicsState, Outcome]:
        next_state, outcome = super().step(state, action)
        newly_achieved = check_subtasks(self.subtasks, outcome.obs) & ~state.memory.done
        memory = state.memory._replace(done=state.memory.done | newly_achieved)
        return next_state._replace(memory=memory), outcome._replace(
            reward=outcome.reward + newly_achieved.sum()
        )

    def update_lights(self, model: mujoco.MjModel, qpos: np.ndarray) -> None:
        """Toggles the lamp, since the switch only moves a shade and shadows are not rendered."""
        model.light("ovenlight").active = qpos[model.joint("light_joint").qposadr] < LIGHT_THRESHOLD

    def init_memory(self, qpos: Array, key: Key) -> KitchenTaskState:
        return KitchenTaskState(jnp.zeros(len(self.subtasks), bool), qpos[:ARM_JOINT_COUNT], key)


class D4RLKitchen(Kitchen):
    """Actions are joint velocities. It observes noisy positions, and then the task's goal pose."""

    episode_length = 280
    return_scoring = ReturnScoring((0.0, 4.0))

    def __init__(
        self,
        task: str,
        noise: float = NOISE_SCALE,
        sum_contact_margins: bool | None = None,
        **options: Any,
    ) -> None:
        self.task, self.subtasks = task, D4RL_TASKS[task]
        self.goal = set_subtask_pose(np.zeros_like(START), *self.subtasks)
        self.dataset_conventions = DatasetConventions(
            reset_detection_slice=slice(0, ARM_JOINT_COUNT),
            validate_observations=self._validate_goal_columns,
        )
        robot = ElementTree.parse(find_assets() / "franka_assets" / "franka_config.xml").getroot()
        joints = [joint.attrib for joint in robot[: len(START)]]
        self._bounds = np.array(
            [joint["pos_bound"].split() for joint in joints[:ARM_JOINT_COUNT]], float
        ).T
        self._noise = noise * np.array([joint["pos_noise_amp"] for joint in joints], float)
        super().__init__(compile_model(load_scene(), sum_contact_margins), **options)
        self.spec = dataclasses.replace(
            self.spec, terminates=True, stride=4, final_reward_repeats=True
        )

    def observe(self, view: View) -> Array:
        return jnp.hstack([view.qpos, self.goal])

    def step(self, state: PhysicsState, action: Array) -> tuple[PhysicsState, Outcome]:
        """As in D4RL, position targets are relative to the noisy observed joint positions."""
        target = state.memory.arm + MAX_JOINT_SPEED * self.step_seconds * jnp.clip(action, -1, 1)
        low, high = self.model.actuator_ctrlrange.T
        command = 2 * (jnp.clip(target, *self._bounds) - low) / (high - low) - 1
        next_state, outcome = super().step(state, command)

        key, noise_key = jax.random.split(state.memory.key)
        noise = self._noise * jax.random.uniform(noise_key, START.shape, minval=-1)
        obs, done = outcome.obs.at[: len(START)].add(noise), next_state.memory.done
        next_state = next_state._replace(memory=KitchenTaskState(done, obs[:ARM_JOINT_COUNT], key))
        return next_state, outcome._replace(obs=obs, terminated=done.all())

    def _validate_goal_columns(self, obs: np.ndarray) -> None:
        """Rejects another task's goal: normalization amplifies any change in a constant column."""
        if not np.allclose(obs[:, len(START) :], self.goal, atol=1e-4):
            raise InputError(
                f"columns 30 to 59 of its observations are not the goal of kitchen-{self.task}; "
                "set env to the dataset's task"
            )


class EndEffectorKitchen(Kitchen):
    """Actions move the hand. A goal is the start with one object moved."""

    episode_length = 50
    subtasks = tuple(TLDR_GOALS.values())
    goal_set = SubtaskGoals(subtasks)

    def __init__(self, physics: str | None = None, sum_contact_margins: bool | None = None) -> None:
        model = compile_model(
            end_effector_backend.add_mocap_weld(load_scene(), "panda0_link7"), sum_contact_margins
        )
        for mesh in range(model.nmesh):
            if model.mesh(mesh).name.endswith(
                "_viz"
            ):  # Visual meshes have no collisions and no mass.
                reduce_mesh(model, mesh, MESH_CELL_SIZE)
        super().__init__(model, physics=physics)
        self.spec = dataclasses.replace(self.spec, action_size=7)

    def _get_backend_class(self) -> Any:
        super()._get_backend_class()  # Raises unless `physics` is "c".
        return end_effector_backend.EndEffectorBackend
