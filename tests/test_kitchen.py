import dataclasses

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import load_loop_state
from test_datasets import make_counting_table, write_hdf5
from test_planning import make_planner_config

import exjax
from exjax.agents.planner.value_targets import ValueTargetConfig
from exjax.data import loading, trajectory_sampling
from exjax.types import Spec
from exjax.utils.tree_utils import is_all_finite

pytest.importorskip("gymnasium_robotics")
import mujoco
from gymnasium_robotics.envs.franka_kitchen import kitchen_env
from gymnasium_robotics.utils import mujoco_utils

from exjax.envs.physics.kitchen import D4RLKitchen, EndEffectorKitchen
from exjax.envs.physics.kitchen_subtasks import START, check_subtasks

KEY = jax.random.key(0)
TASKS = {
    "partial": ["microwave", "kettle", "light switch", "slide cabinet"],
    "mixed": ["microwave", "kettle", "light switch", "bottom burner"],
}


@pytest.fixture
def reference_env(monkeypatch):
    """gymnasium-robotics' environment. Its joint getters fail an assertion on MuJoCo 4."""
    monkeypatch.setattr(mujoco_utils, "get_joint_qpos", lambda m, d, name: d.joint(name).qpos)
    monkeypatch.setattr(mujoco_utils, "get_joint_qvel", lambda m, d, name: d.joint(name).qvel)
    return kitchen_env.KitchenEnv(TASKS["mixed"], object_noise_ratio=0, robot_noise_ratio=0)


@pytest.fixture(scope="module")
def kitchen():
    return exjax.make_env("d4rl:kitchen-partial")


@pytest.fixture(scope="module")
def end_effector_env():
    return EndEffectorKitchen()


def with_achieved_subtasks(qpos, *names):
    """Returns `qpos` with the subtasks `names` at gymnasium-robotics' goal positions."""
    qpos = qpos.copy()
    for name in names:
        qpos[kitchen_env.OBS_ELEMENT_INDICES[name]] = kitchen_env.OBS_ELEMENT_GOALS[name]
    return qpos


def create_rest_state(env, qpos):
    return env.restore_state({"qpos": qpos}, KEY)


def test_steps_match_gymnasium_robotics_from_shared_states(reference_env):
    env, rng = D4RLKitchen("mixed", noise=0, sum_contact_margins=True), np.random.default_rng(0)
    np.testing.assert_allclose(env.reset(KEY)[1][:30], reference_env.robot_env.init_qpos, atol=1e-7)
    # Each action is repeated 10 times, which drives the arm into contacts and joint limits.
    actions = np.repeat(rng.uniform(-1.2, 1.2, (24, 9)), 10, axis=0).astype("f")
    before, after, contact_step_count, data = [], [], 0, reference_env.data
    for time, action in enumerate(actions):
        if time % 40 == 0:
            reference_env.reset()
        before.append([data.qpos.copy(), data.qvel.copy(), data.qacc_warmstart.copy()])
        reference_env.step(action.astype(float))
        after.append([data.qpos.copy(), data.qvel.copy()])
        bodies = reference_env.model.geom_bodyid[data.contact.geom].ravel()
        contact_step_count += any(
            reference_env.model.body(body).name.startswith("panda") for body in bodies
        )
    names = "qpos", "qvel", "qacc_warmstart"
    states = env.restore_state(
        dict(zip(names, map(np.array, zip(*before, strict=True)), strict=True)), KEY
    )
    next_states, outcome = jax.jit(jax.vmap(env.step))(states, actions)
    qpos, qvel = map(np.array, zip(*after, strict=True))
    assert contact_step_count > 20
    np.testing.assert_allclose(outcome.obs[:, :30], qpos, atol=1e-5)
    np.testing.assert_allclose(next_states.infos["qvel"], qvel, atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_each_subtask_is_rewarded_once_and_all_four_terminate(task):
    env, names = exjax.make_env(f"d4rl:kitchen-{task}"), TASKS[task]
    poses = np.array(
        [
            START,
            *(with_achieved_subtasks(START, name) for name in names),
            with_achieved_subtasks(START, *names),
        ]
    )
    np.testing.assert_array_equal(
        check_subtasks(env.subtasks, poses), [[0] * 4, *np.eye(4), [1] * 4]
    )

    step, zero_actions = jax.jit(jax.vmap(env.step)), jnp.zeros((6, 9))
    states, outcome = step(create_rest_state(env, poses), zero_actions)
    np.testing.assert_array_equal(outcome.reward, [0, 1, 1, 1, 1, 4])
    np.testing.assert_array_equal(outcome.terminated, [0, 0, 0, 0, 0, 1])
    np.testing.assert_array_equal(step(states, zero_actions)[1].reward, 0)
    np.testing.assert_allclose(outcome.obs[0, 30:], with_achieved_subtasks(np.zeros(30), *names))


def test_observation_noise_matches_d4rl(kitchen):
    def compute_noise(key):
        state, outcome = kitchen.step(kitchen.reset(key)[0], jnp.zeros(9))
        return outcome.obs[:30] - state.infos["qpos"]

    max_noise = np.abs(jax.jit(jax.vmap(compute_noise))(jax.random.split(KEY, 48))).max(0)
    np.testing.assert_allclose(max_noise[[0, 8, 19, 22]], [0.01, 0.01, 0.0005, 0.01], rtol=0.15)


def test_each_goal_is_reached_only_at_its_pose(end_effector_env):
    goals = end_effector_env.goal_set.sample_positions(KEY)
    np.testing.assert_array_equal(
        end_effector_env.goal_set.is_reached(goals[:, None], goals[None]), np.eye(6)
    )
    assert not end_effector_env.goal_set.is_reached(end_effector_env.reset(KEY)[1], goals).any()
    np.testing.assert_allclose(
        end_effector_env.goal_set.compute_distance(goals, goals), 0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("goal", "entry", "inside", "outside"),
    [
        (0, 9, [-0.39, -1.5], [-0.37]),
        (1, 17, [-0.26, -0.7], [-0.24]),
        (2, 19, [0.28, 0.44], [0.26]),
        (3, 21, [0.31, 0.69], [0.29, 0.71]),
        (4, 22, [-0.31, -0.69], [-0.29, -0.71]),
        (5, 24, [0.56, 0.94], [0.54, 0.96]),
    ],
)
def test_goal_thresholds_match_lexa(end_effector_env, goal, entry, inside, outside):
    pose = end_effector_env.goal_set.sample_positions(KEY)[goal]
    actual = [
        bool(end_effector_env.goal_set.is_reached(pose.at[entry].set(value), pose))
        for value in inside + outside
    ]
    assert actual == [True] * len(inside) + [False] * len(outside)


def test_end_effector_follows_actions_and_nan_affects_one_copy(end_effector_env):
    actions = jnp.vstack([jnp.zeros(7), jnp.eye(7), jnp.full(7, jnp.nan)])
    _, outcome = jax.jit(jax.vmap(end_effector_env.step, (None, 0)))(
        end_effector_env.reset(KEY)[0], actions
    )
    assert np.isnan(outcome.obs[-1]).all()
    data, positions, quats = mujoco.MjData(end_effector_env.model), [], []
    for data.qpos in np.asarray(outcome.obs[:-1]):
        mujoco.mj_kinematics(end_effector_env.model, data)
        positions.append(data.body("panda0_link7").xpos.copy())
        quats.append(data.body("panda0_link7").xquat.copy())
    np.testing.assert_allclose(
        np.array(positions[1:4]) - positions[0], 0.07 * np.eye(3), atol=0.012
    )
    # The first Euler angle is about the vertical, and its offset is subtracted.
    rotation = np.zeros(4)
    mujoco.mju_mulQuat(rotation, quats[4], quats[0] * [1, -1, -1, -1])
    assert rotation[3] < -2 * np.abs(rotation[1:3]).max()
    left, right = (outcome.obs[7] - outcome.obs[0])[7:9]
    assert left > 0.003 > abs(right)


def make_demonstrations(episodes=6, length=60):
    """Returns a table like D4RL's: no timeouts or next observations, float flags, array `infos`."""
    rng, rows = np.random.default_rng(0), episodes * length
    actions = rng.uniform(-1, 1, (episodes, length, 9))
    qpos = START + rng.uniform(-5e-4, 5e-4, (episodes, length, 30))
    qpos[..., :9] += 0.05 * actions.cumsum(1)
    qpos[:, -4:, 23:25] += np.outer([1, 2, 3, 4], [0.01, 0.1])  # The kettle, at rest until now.
    time = np.arange(rows) % length
    goal = np.tile(with_achieved_subtasks(np.zeros(30), *TASKS["partial"]), (rows, 1))
    return {
        "observations": np.hstack([qpos.reshape(rows, 30), goal]).astype("f"),
        "actions": actions.reshape(rows, 9).astype("f"),
        "rewards": np.zeros(rows, "f"),
        "terminals": np.float32(time == length - 1),
        "infos": np.arange(rows) // length,
    }


@pytest.mark.filterwarnings("error")
def test_object_motion_is_not_detected_as_reset(kitchen, tmp_path):
    buffer = exjax.load_dataset(write_hdf5(tmp_path / "demos.h5", make_demonstrations()), kitchen)
    np.testing.assert_array_equal(buffer.episodes.length, [[60] * 6])


def test_dataset_of_other_task_is_rejected(tmp_path):
    with pytest.raises(exjax.InputError, match="not the goal of kitchen-mixed"):
        exjax.load_dataset(
            write_hdf5(tmp_path / "demos.h5", make_demonstrations()), "d4rl:kitchen-mixed"
        )


def test_final_reward_repeats_until_time_limit():
    rewards = np.float32([0, 1, 2, 0, 0, 1, 1, 3])
    buffer = loading.load_table(
        make_counting_table([3, 5], [True] * 2) | {"rewards": rewards}, "table", None
    )
    spec, target_config = Spec(3, 2, 6, final_reward_repeats=True), ValueTargetConfig(discount=0.9)
    padded = [[0, 1, 2, 2, 2, 2], [0, 0, 1, 1, 3, 3]]
    returns = np.array(
        [
            np.polyval(r[t:][::-1], 0.9)
            for r, n in zip(padded, [3, 5], strict=True)
            for t in range(n)
        ]
    )
    annotations, rows = (
        target_config.compute_return_annotations(buffer, spec),
        trajectory_sampling.list_all_rows(buffer),
    )
    scaled = 2 * (returns - returns.min()) / np.ptp(returns) - 1
    np.testing.assert_allclose(annotations.returns, scaled, atol=1e-5)
    strides = target_config.gather_strides(buffer, annotations, rows, spec, stride=2)
    np.testing.assert_allclose(
        strides.reward + strides.discount * np.roll(returns, -2), returns, 1e-5
    )
    unpadded = target_config.compute_return_annotations(
        buffer, dataclasses.replace(spec, final_reward_repeats=False)
    )
    assert not np.allclose(unpadded.returns, scaled, atol=0.1)


@pytest.mark.slow
def test_planner_stays_finite_on_zero_reward_dataset(tmp_path):
    file = write_hdf5(tmp_path / "demos.h5", make_demonstrations())
    config = make_planner_config("sage_kitchen", dataset=file, eval_episodes=2)
    metrics = exjax.run(config | {"episode_length": 64}, tmp_path / "run", False)["metrics"]
    assert {"normalized_score", "auroc"} <= metrics.keys()
    assert np.isfinite(list(metrics.values())).all()
    assert is_all_finite(load_loop_state(tmp_path / "run", 0).agent)

    run = exjax.load(tmp_path / "run")
    with h5py.File(file) as data:
        obs = data["observations"][7]
    selection = jax.jit(run.agent.select_plan)(run.state, obs, KEY)
    assert is_all_finite(selection)
    np.testing.assert_allclose(selection.plans[..., 30:] - obs[30:], 0, atol=1e-3)
