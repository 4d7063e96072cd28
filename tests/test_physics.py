"""Compares each task with dm_control or Gymnasium, using `oracles`."""

import functools
import re

import jax
import numpy as np
import pytest
from helpers import assert_identical, slow
from scipy import stats

import exjax
from exjax.utils import registry
from exjax.utils.prng import make_key

pytest.importorskip("dm_control")
import gymnasium
import mujoco
import oracles

STEP_COUNT = 60
DMCOracle = [f"dmc:{name}" for name in registry.ENVIRONMENTS["dmc"].names if "mass" not in name]
MASS = ["dmc:walker_mass_walk", "dmc:walker_mass_flip", "dmc:quadruped_mass_jump"]
GYM = [n for n in registry.list_environment_names() if n.startswith(("gym:", "d4rl:", "antmaze:"))]
GYM = [name for name in GYM if not re.search("kitchen|maze2d", name)]  # Tested separately.
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def step_from(env, states, actions, **infos):
    stacked = {name: np.array([state[name] for state in states]) for name in states[0]}
    return jax.jit(jax.vmap(env.step))(env.restore_state(stacked | infos, make_key(0)), actions)[1]


def sample_actions(env):
    return np.random.default_rng(0).uniform(-1, 1, (STEP_COUNT, env.spec.action_size)).astype("f")


@pytest.mark.parametrize("name", DMCOracle + MASS + GYM)
def test_observations_and_rewards_match_from_shared_states(name):
    env = exjax.make_env(name)
    oracle, actions = oracles.make_oracle(name, env), sample_actions(env)
    states, expected = [], []
    for time, action in enumerate(actions):
        if time % 4 == 0:
            oracle.reset()
        if time % 4 == 0 and time > 8:
            oracle.perturb_state()
        states.append(oracle.get_state())
        expected.append(oracle.step(action.astype(float)))
    outcome = step_from(env, states, actions, body=env.spec.bodies - 1)
    obs, rewards, terminated = map(np.array, zip(*expected, strict=True))
    assert_close(outcome.obs, obs)
    assert_close(outcome.reward, rewards)
    np.testing.assert_array_equal(outcome.terminated, terminated)
    assert (np.ptp(rewards) > 0.01) == env.has_reward
    assert terminated.any() == env.spec.terminates


@pytest.mark.parametrize("name", ["dmc:walker_run", "dmc:quadruped_walk"])
def test_trajectory_matches_dm_control(name):
    """Contacts amplify rounding errors, so this passes only if the state is bit-exact."""
    env = exjax.make_env(name)
    oracle, actions = oracles.make_oracle(name, env), np.tile(sample_actions(env), (5, 1))
    oracle.reset()
    start = env.restore_state(oracle.get_state(), make_key(0))
    actual = jax.lax.scan(env.step, start, actions)[1].obs
    assert_close(actual, [oracle.step(action.astype(float))[0] for action in actions])


def test_step_is_independent_of_previous_host_calls():
    action = np.full(6, 0.5, "f")
    used, fresh = (exjax.make_env("dmc:walker_mass_run") for _ in range(2))
    state = used.step(used.reset(make_key(0))[0], action)[0]
    heavier = state._replace(episode=state.episode._replace(body=np.int32(4)))
    assert_identical(used.step(heavier, action), fresh.step(heavier, action))
    assert_identical(used.step(state, action), fresh.step(state, action))
    assert not np.allclose(used.step(state, action)[1].obs, used.step(heavier, action)[1].obs)


@pytest.mark.parametrize(
    "name",
    [
        *("dmc:walker_walk", "dmc:hopper_hop", "dmc:quadruped_walk", "dmc:quadruped_escape"),
        *("dmc:humanoid_run", "dmc:jaco_reach_bottom_right", "d4rl:hopper", "d4rl:walker2d"),
        *("d4rl:halfcheetah", "gym:ant"),
    ],
)
def test_start_distribution_matches_reference(name):
    env, count = exjax.make_env(name), 40 if "jaco" in name else 300
    oracle = oracles.make_oracle(name, env)
    actual = np.asarray(jax.jit(jax.vmap(env.reset))(jax.random.split(make_key(0), count))[1])
    expected = np.array([oracle.reset() for _ in range(count)])
    assert len(np.unique(actual, axis=0)) == count
    varies = np.ptp(expected, axis=0) > 1e-3
    np.testing.assert_allclose(actual[:, ~varies], expected[:, ~varies], atol=1e-3)
    p_values = stats.ks_2samp(actual[:, varies].round(4), expected[:, varies].astype("f").round(4))[
        1
    ]
    assert p_values.min() > 0.01 / len(p_values)


def test_antmaze_layouts_and_goals_match_paper():
    large, ultra = exjax.make_env("antmaze:large"), exjax.make_env("antmaze:ultra")
    assert [env.bins.reachable.sum() for env in (large, ultra)] == [736, 1424]
    boxes = [np.sum(env.model.geom_type == mujoco.mjtGeom.mjGEOM_BOX) for env in (large, ultra)]
    assert boxes == [62, 103]
    goals = {(20, 0), (16, 8), (36, 8), (4, 16), (12, 24), (20, 24), (32, 24)}
    assert set(map(tuple, large.goal_set.positions.tolist())) == goals
    assert (ultra.goal_set.count, ultra.goal_set.positions.max(0).tolist()) == (21, [52, 36])
    assert [env.spec.episode_length for env in (large, ultra)] == [300, 600]

    env = exjax.make_env("d4rl:antmaze-medium")
    offsets = np.asarray(jax.vmap(env.draw_goal)(jax.random.split(make_key(0), 4000))) - 20
    np.testing.assert_allclose(offsets.mean(0), 0.75, atol=0.02)
    np.testing.assert_allclose(offsets.var(0), (1 + 0.25) / 12, atol=0.01)


def test_normalized_score_matches_d4rl():
    scoring = exjax.make_env("d4rl:hopper").return_scoring
    scores = scoring.compute_metrics(np.array([-20.272305, 3234.3]))
    assert scores["normalized_score"] == pytest.approx(50)


def test_mass_scales_speed_reproduces_published_reward():
    env = exjax.make_env("dmc:walker_mass_walk", bodies=(0.2, 1.8), mass_scales_speed=True)
    oracle = oracles.DMCOracle("walker_walk", mass=1.8)
    oracle.reset()
    oracle.physics.data.qvel[:], oracle.physics.data.qpos[:] = np.eye(9)[1] / 4, np.eye(9)[0]
    oracle.physics.forward()
    state, action = oracle.get_state(), np.zeros((1, 6), "f")
    oracle.step(action[0])
    expected = (5 * 1.8 * oracle.physics.horizontal_velocity() + 1) / 6
    assert_close(step_from(env, [state], action, body=1).reward, expected)


def compute_mjx_errors(name):
    """Returns [(qvel, obs, reward), state]: MJX's relative error along a C MuJoCo rollout."""
    c, mjx = (exjax.make_env(name, physics=physics) for physics in ("c", "mjx"))
    actions = np.tile(sample_actions(c), (4, 1))
    start = c.reset_initial(make_key(0), c.spec.bodies - 1)[0]
    if "antmaze" in name:  # Heading into a corner.
        qpos = np.array(start.infos["qpos"]) - 1.1 * (np.arange(15) < 2)
        start = c.restore_state({"qpos": qpos, "qvel": -1.1 * (np.arange(14) < 2)}, make_key(0))
    visited = jax.lax.scan(lambda s, a: (c.step(s, a)[0], s.infos), start, actions)[1]
    infos = {key: np.asarray(x[::6]) for key, x in visited.items()} | {"body": c.spec.bodies - 1}

    def step_states(env):
        state, outcome = jax.jit(jax.vmap(env.step))(
            env.restore_state(infos, make_key(0)), actions[::6]
        )
        return state.infos["qvel"], outcome.obs, outcome.reward[:, None]

    pairs = zip(step_states(c), step_states(mjx), strict=True)
    return np.array([np.max(abs(a - b) / (1 + abs(a)), axis=1) for a, b in pairs])


#: The bounds on the median and the maximum error that docs/environments.md states.
PLANAR, SPATIAL, MAZE = (1e-4, 1e-3), (1e-4, 0.5), (5e-2, 1.0)
MJX_MODELS = {
    **dict.fromkeys(["dmc:walker_flip", "dmc:walker_mass_run", "gym:halfcheetah"], PLANAR),
    **dict.fromkeys(["d4rl:hopper", "d4rl:walker2d"], PLANAR),
    **dict.fromkeys(["dmc:quadruped_jump", "dmc:quadruped_mass_walk"], SPATIAL),
    **dict.fromkeys(["dmc:humanoid_run", "gym:ant"], SPATIAL),
    **dict.fromkeys(["antmaze:large", "antmaze:ultra", "d4rl:antmaze-medium"], MAZE),
}


@pytest.mark.parametrize("name", ["dmc:hopper_flip", *map(slow, MJX_MODELS)])
def test_mjx_agrees_with_c_over_one_step(name):
    errors, (median_bound, max_bound) = compute_mjx_errors(name), MJX_MODELS.get(name, PLANAR)
    assert np.median(errors, 1).max() < median_bound
    assert errors.max() < max_bound


@pytest.mark.slow
def test_mjx_antmaze_walls_block_and_elliptic_cones_remove_error(monkeypatch):
    from exjax.envs.physics.antmaze import AntMaze

    def build_with_elliptic_cones(self, spec, build=AntMaze.build_model):
        spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
        return build(self, spec)

    env = exjax.make_env("antmaze:large", physics="mjx")
    start = env.restore_state({"qpos": env.model.qpos0, "qvel": -6 * np.eye(14)[0]}, make_key(0))
    x = jax.lax.scan(env.step, start, np.zeros((10, 8)))[1].obs[:, 0]
    assert -1.75 < x.min() < -1

    monkeypatch.setattr(AntMaze, "build_model", build_with_elliptic_cones)
    assert np.median(compute_mjx_errors("antmaze:large"), 1).max() < 1e-4


@pytest.mark.parametrize("name", ["dmc:jaco_reach_top_left", "dmc:quadruped_escape"])
def test_mjx_is_rejected_for_unsupported_models(name, monkeypatch):
    with pytest.raises(exjax.InputError, match="MJX lacks"):
        exjax.make_env(name, physics="mjx")
    monkeypatch.setattr("exjax.envs.physics.base.is_cpu_backend", lambda: False)
    assert exjax.make_env(name, num_envs=4096).physics == "c"


def test_default_physics_depends_on_device_and_env_count(monkeypatch):
    assert exjax.make_env("dmc:hopper_hop", num_envs=4096).physics == "c"
    monkeypatch.setattr("exjax.envs.physics.base.is_cpu_backend", lambda: False)
    backends = [exjax.make_env("dmc:hopper_hop", num_envs=n).physics for n in (16, 4096)]
    assert backends == ["c", "mjx"]


@pytest.mark.parametrize("name", [name for name in GYM if "antmaze" in name])
def test_ant_mazes_default_to_c_on_an_accelerator(name, monkeypatch):
    monkeypatch.setattr("exjax.envs.physics.base.is_cpu_backend", lambda: False)
    assert exjax.make_env(name, num_envs=4096).physics == "c"


@pytest.mark.parametrize("logger", ["default", "handler", "file"])
def test_unstable_step_is_logged_only_to_configured_destination(logger, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    previous_handler, previous_config = mujoco.get_mju_user_warning(), mujoco.MjLogConfig.get()
    messages, log_config = [], mujoco.MjLogConfig.get()
    log_config.logto_file = True
    log_config.logfile = "user.log" if logger == "file" else "MUJOCO_LOG.TXT"
    log_config.set()
    mujoco.set_mju_user_warning(messages.append if logger == "handler" else None)
    try:
        env = exjax.make_env("d4rl:halfcheetah")
        state = env.restore_state({"qpos": np.zeros(9), "qvel": 1e9 * np.eye(9)[4]}, make_key(0))
        assert np.isnan(env.step(state, np.zeros(6))[1].obs).all()
    finally:
        mujoco.set_mju_user_warning(previous_handler)
        previous_config.set()
    assert [path.name for path in tmp_path.iterdir()] == (["user.log"] if logger == "file" else [])
    assert bool(messages) == (logger == "handler")


@pytest.mark.parametrize("shares_buffers", [True, False], ids=["buffer_callback", "pure_callback"])
def test_unstable_simulation_does_not_affect_other_copies(shares_buffers, monkeypatch):
    monkeypatch.setattr("exjax.envs.host_callbacks.is_cpu_backend", lambda: shares_buffers)
    env, qvel = exjax.make_env("d4rl:halfcheetah"), np.zeros((2, 2, 9))
    qvel[0, 1, 3], qvel[1, 0, 4] = np.nan, 1e9
    states = env.restore_state({"qpos": np.zeros((2, 2, 9)), "qvel": qvel}, make_key(0))
    obs = jax.jit(jax.vmap(jax.vmap(env.step)))(states, np.zeros((2, 2, 6)))[1].obs
    np.testing.assert_array_equal(np.isnan(obs).any(-1), [[False, True], [True, False]])
    reference = gymnasium.make("HalfCheetah-v5").unwrapped
    assert_close(obs[1, 1], reference.step(np.zeros(6))[0])
