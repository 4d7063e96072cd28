"""Reference dm_control and Gymnasium environments, with formulas for the tasks that they lack."""

import tempfile
import warnings
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import numpy as np
from dm_control import composer, suite
from dm_control.manipulation import reach
from dm_control.manipulation.shared import workspaces
from dm_control.utils.rewards import tolerance

from exjax.utils.prng import make_key


class Oracle:
    def get_state(self):
        names = ("qpos", "qvel", "act", "qacc_warmstart")
        return {name: np.array(getattr(self.data, name)) for name in names}


def compute_linear_tolerance(x, bound, margin, at_margin):
    return tolerance(x, (bound, np.inf), margin, "linear", at_margin)


class DMCOracle(Oracle):
    def __init__(self, name, mass=1.0):
        self.domain, _, self.task = name.partition("_")
        suite_task = {"humanoid": "run_pure_state", "hopper": "hop"}.get(self.domain, self.task)
        suite_task = suite_task if (self.domain, suite_task) in suite.ALL_TASKS else "walk"
        self.env = suite.load(self.domain, suite_task, {"random": 0})
        self.physics, self.data = self.env.physics, self.env.physics.data
        self.physics.model.body_mass[:] *= mass
        self.physics.model.body_subtreemass[:] *= mass
        self.repeat = 2 if self.domain == "humanoid" or suite_task == "escape" else 1
        self.rng = np.random.default_rng(1)
        if suite_task == "escape":
            type(self.physics).contexts = None
            self.env.task._random = FixedTerrain(0)

    def reset(self):
        return self.flatten_obs(self.env.reset().observation)

    def perturb_state(self):
        """Sets an upright, moving state, where the reward is not constant."""
        qpos, qvel = self.data.qpos, self.data.qvel
        if self.domain in ("walker", "hopper"):
            qpos[2:] /= 8
        elif self.task == "escape":
            qpos[:2] = self.rng.uniform(-20, 20, 2)
            qpos[2] = (
                self.physics.model.hfield_data.reshape(201, 201)[self.get_terrain_index()] * 5 + 0.6
            )
        else:
            qpos[2] -= 0.1
        qvel[:] = self.rng.normal(0, 1.5, len(qvel))
        self.physics.forward()

    def get_terrain_index(self):
        return tuple(np.round((self.data.qpos[1::-1] + 30) / 0.3).astype(int))

    def step(self, action):
        low, high = self.physics.model.actuator_ctrlrange.T
        control = (high + low) / 2 + action * ((high - low) / 2)
        steps = [self.env.step(control) for _ in range(self.repeat)]
        return (
            self.flatten_obs(steps[-1].observation),
            self.compute_reward(sum(s.reward for s in steps)),
            False,
        )

    def flatten_obs(self, observation):
        torso = [self.physics.named.data.xpos["torso"]] if self.task == "escape" else []
        return np.hstack([*torso, *map(np.ravel, observation.values())])

    def compute_reward(self, suite_reward):
        physics, task = self.physics, (self.domain, self.task)
        spin = physics.named.data.subtree_angmom["torso", "y"]
        if task == ("walker", "flip"):
            height_reward = tolerance(physics.torso_height(), (1.2, np.inf), 0.6)
            standing = (3 * height_reward + (1 + physics.torso_upright()) / 2) / 4
            return standing * (5 * compute_linear_tolerance(spin, 5, 5, 0) + 1) / 6
        if task == ("quadruped", "stand"):
            return suite.quadruped._upright_reward(physics)
        if task == ("quadruped", "jump"):
            height = physics.named.data.sensordata["center_of_mass"][2]
            return suite.quadruped._upright_reward(physics) * compute_linear_tolerance(
                height, 1, 1, 0.5
            )
        if self.domain == "hopper" and self.task != "hop":
            return (
                tolerance(physics.height(), (0.6, 2))
                * {
                    "hop_backward": compute_linear_tolerance(-physics.speed(), 2, 1, 0.5),
                    "flip": compute_linear_tolerance(spin, 5, 5, 0),
                    "flip_backward": compute_linear_tolerance(-spin, 5, 5, 0),
                }[self.task]
            )
        return suite_reward


class FixedTerrain(np.random.RandomState):
    """dm_control draws its bumps with `uniform`, and nothing else."""

    def uniform(self, *arguments):
        return np.random.RandomState(0).uniform(*arguments)


class JacoOracle(Oracle):
    def __init__(self, name):
        position = (
            {"left": -0.09, "right": 0.09}[name.split("_")[-1]],
            0.09 - 0.18 * ("bottom" in name),
        )
        box = workspaces.BoundingBox((*position, 0.001), (*position, 0.001))
        original = reach._DUPLO_WORKSPACE
        reach._DUPLO_WORKSPACE = original._replace(target_bbox=box)
        task, reach._DUPLO_WORKSPACE = reach.reach_duplo_features(), original
        self.env = composer.Environment(task, random_state=0, recompile_mjcf_every_episode=False)
        self.rng = np.random.default_rng(1)

    @property
    def data(self):
        return self.env.physics.data

    def reset(self):
        return self.flatten_obs(self.env.reset().observation)

    def perturb_state(self):
        """Moves the brick into the air, near the hand."""
        hand = self.env.physics.bind(self.env.task.hand.tool_center_point).xpos
        self.data.qpos[9:12] = hand - [0, 0, self.rng.uniform(0.03, 0.1)]
        self.env.physics.forward()

    def step(self, action):
        step = self.env.step(action * self.env.physics.model.actuator_ctrlrange[:, 1])
        return self.flatten_obs(step.observation), step.reward, False

    def flatten_obs(self, observation):
        return np.hstack([np.ravel(value) for value in observation.values()])


class GymOracle(Oracle):
    def __init__(self, name, **options):
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns that v4 is outdated.
            self.env = gymnasium.make(name, **options).unwrapped
        # All geoms of these models share one margin, so the sum of two halves is their maximum.
        (margin,) = set(self.env.model.geom_margin)
        self.env.model.geom_margin[:] = margin / 2
        self.env.reset(seed=0)
        self.data, self.rng = self.env.data, np.random.default_rng(1)

    def reset(self):
        return self.env.reset()[0]

    def perturb_state(self):
        """Moves far from the origin, where float32 cannot resolve a step, and tips the body."""
        self.data.qpos[0] += 500
        self.data.qpos[1:3] += self.rng.uniform(0, [0.5, 1.2])
        self.data.qvel[:] = self.rng.normal(0, 4, len(self.data.qvel))

    def step(self, action):
        return self.env.step(action)[:3]


class AntOracle(GymOracle):
    def __init__(self, **options):
        options |= {"exclude_current_positions_from_observation": False}
        options |= {"include_cfrc_ext_in_observation": False}
        super().__init__("Ant-v5", terminate_when_unhealthy=False, **options)

    def step(self, action):
        before = self.data.qpos[0]
        obs, *_, info = self.env.step(action)
        speed = (self.data.qpos[0] - before) / self.env.dt
        return obs, speed + info["reward_survive"] + info["reward_ctrl"], False


class AntMazeOracle(AntOracle):
    """Gymnasium's ant file, edited as D4RL's is."""

    def __init__(self, rows, goal):
        tree = ElementTree.parse(Path(gymnasium.__file__).parent / "envs/mujoco/assets/ant.xml")
        tree.find("option").set("timestep", "0.02")
        tree.find("default/geom").attrib |= {"solimp": ".8 .8 .01", "solref": ".02 1"}
        for motor in tree.find("actuator"):
            motor.set("gear", "30")
        for column, row in np.argwhere(np.array([list(row) for row in rows]).T == "#"):
            box = {"type": "box", "size": "2 2 1", "pos": f"{4 * column - 4} {4 * row - 4} 1"}
            ElementTree.SubElement(tree.find("worldbody"), "geom", box, conaffinity="1")
        with tempfile.NamedTemporaryFile(suffix=".xml") as file:
            tree.write(file.name)
            super().__init__(xml_file=file.name)
        self.goal = goal

    def perturb_state(self):
        """Moves the ant against the walls by the start, or near the goal."""
        at_goal = self.goal is not None and self.rng.uniform() < 0.5
        self.data.qpos[:2] = (self.goal if at_goal else -1.3) + self.rng.uniform(-0.3, 0.3, 2)

    def step(self, action):
        obs = self.env.step(action)[0]
        reached = self.goal is not None and np.linalg.norm(obs[:2] - self.goal) <= 0.5
        return obs, float(reached), reached


def make_oracle(name, env):
    family, _, task = name.partition(":")
    if "antmaze" in name:
        goal = np.asarray(env.draw_goal(make_key(0))) if family == "d4rl" else None
        return AntMazeOracle(env.drawing.split(), goal)
    if family == "dmc":
        mass = {"walker": 1.8, "quadruped": 1.4}[task.split("_")[0]] if "mass" in task else 1
        return JacoOracle(task) if "jaco" in task else DMCOracle(task.replace("_mass", ""), mass)
    if name == "gym:ant":
        return AntOracle()
    gym_name = {"hopper": "Hopper", "walker2d": "Walker2d", "halfcheetah": "HalfCheetah"}[task]
    return GymOracle(f"{gym_name}-v4", exclude_current_positions_from_observation=family == "d4rl")
