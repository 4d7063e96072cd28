import jax
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax.agents.scripted import ShortestPathTable, WaypointController
from exjax.data import d4rl_writer
from exjax.runs.datasets import generate_dataset
from exjax.training import episode_metrics
from exjax.training.evaluation import run_episodes


def make_mujoco_step(env):
    mujoco = pytest.importorskip("mujoco")
    walls = "".join(
        f'<geom type="box" pos="{x - 0.2} {y - 0.2} 0" size=".5 .5 .2"/>'
        for x, y in np.argwhere(~env.free)
    )
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><option timestep=".01" gravity="0 0 0"/>
        <default><joint type="slide" damping="1"/><geom margin=".001" condim="1"/></default>
        <worldbody>{walls}<body><geom size=".1"/>
        <joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/></body></worldbody>
        <actuator><motor joint="x" gear="100"/><motor joint="y" gear="100"/></actuator></mujoco>"""
    )
    data = mujoco.MjData(model)

    def step(state, action):
        data.qpos, data.qvel, data.ctrl = state[:2], np.clip(state[2:], -5, 5), action
        mujoco.mj_step(model, data)
        return [*data.qpos, *data.qvel, data.ncon]

    return step


def test_steps_match_mujoco_including_contacts():
    env = exjax.make_env("d4rl:maze2d-medium")
    actions = np.random.default_rng(0).uniform(-1, 1, (100, 2)).repeat(30, axis=0)
    _, (states, next_states) = jax.lax.scan(
        lambda state, action: (next_state := env.step(state, action)[0], (state, next_state)),
        env.reset(jax.random.key(0))[0],
        jnp.asarray(actions),
    )
    expected = np.array(list(map(make_mujoco_step(env), np.asarray(states), actions, strict=True)))
    assert {0, 1, 2} <= set(expected[:, 4])
    np.testing.assert_allclose(next_states, expected[:, :4], atol=2e-3)


def test_generated_data_visits_every_cell_without_contacts():
    env = exjax.make_env("d4rl:maze2d-medium")
    table = d4rl_writer.from_buffer(generate_dataset(env, 48_000))
    obs, next_obs = table["observations"], table["next_observations"]
    assert table["timeouts"].sum() == 16
    assert set(map(tuple, np.round(obs[:, :2] + 0.2))) == set(map(tuple, np.argwhere(env.free)))
    contact_free_velocity = (4.18879 * np.clip(obs[:, 2:], -5, 5) + table["actions"]) / 4.19879
    assert np.mean(np.abs(next_obs[:, 2:] - contact_free_velocity) < 1e-4) > 0.999
    np.testing.assert_array_equal(table["rewards"], np.hypot(*(next_obs[:, :2] - 6).T) <= 0.5)


def test_normalized_and_first_hit_scores_match_closed_form():
    env = exjax.make_env("d4rl:maze2d-umaze")
    transitions = run_episodes(
        env,
        WaypointController(timeout_steps=300),
        ShortestPathTable.from_env(env),
        jax.random.key(0),
        8,
    )
    rewards = np.asarray(transitions.reward)
    first_hit_returns = np.where(rewards.any(0), 300 - rewards.argmax(0), 0)
    actual = jax.tree.map(float, episode_metrics.compute_task_metrics(env, transitions))
    expected = {"normalized_score_first_hit": first_hit_returns, "normalized_score": rewards.sum(0)}
    assert actual.keys() == {"return", *expected}
    for name, returns in expected.items():
        assert actual[name] == pytest.approx(100 * (returns.mean() - 23.85) / 138.01, abs=1e-3)
    assert actual["normalized_score_first_hit"] > actual["normalized_score"] + 10


def test_waypoint_controller_requires_maze2d(tmp_path):
    assert exjax.rollout("waypoint", tmp_path / "f.h5", "d4rl:maze2d-umaze", episodes=2) == 600
    with pytest.raises(exjax.InputError, match="drives only d4rl:maze2d"):
        exjax.rollout("waypoint", tmp_path / "g.h5", "maze:square_a")
