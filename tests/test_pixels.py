import copy
import dataclasses
import functools
import importlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, load_loop_state, slow

import exjax
from exjax.agents.scripted import UniformRandomPolicy
from exjax.data import d4rl_writer
from exjax.data.buffer import Buffer, BufferIndex, Transition
from exjax.networks import cnn
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.training.evaluation import run_episodes
from exjax.training.goal_evaluation import sample_goals
from exjax.types import FrameStack, Spec
from exjax.utils.tree_utils import count_bytes

pytest.importorskip("dm_control")
pytest.importorskip("gymnasium_robotics")
import mujoco

KEY = jax.random.key(0)
SMALL_SETTINGS = {"steps": 48, "num_envs": 2, "warmup": 16, "episode_length": 4, "log_every": 24}
SMALL_SETTINGS |= {"capacity": 30, "batch_size": 4, "updates_per_step": 0.25, "encoder.width": 8}
SMALL_SETTINGS |= {"cnn.channels": (2,), "cnn.kernels": (8,), "cnn.strides": (16,)}


def make_pixel_config(method="tldr", variant="tuned", **overrides):
    learners = ("agent", "goal_agent") if method == "tldr" else ("agent",)
    sizes = {f"{learner}.{part}_width": 8 for learner in learners for part in ("actor", "critic")}
    sizes |= {"goal_candidate_count": 8, "reward.neighbours": 2} if method == "tldr" else {}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return with_overrides(
        exjax.load_config(f"{method}_pixels:{variant}"),
        SMALL_SETTINGS | sizes | overrides,
    )


@pytest.fixture
def renderer(monkeypatch):
    """Enables OSMesa. Other tests run without it, since state-based runs must not need it."""
    try:
        context = importlib.import_module("mujoco.osmesa").GLContext
    except ImportError, AttributeError:
        pytest.skip("rendering needs OSMesa (on Debian, libosmesa6)")
    monkeypatch.setattr(mujoco, "GLContext", context, raising=False)


@pytest.fixture(scope="module")
def quadruped():
    return exjax.make_env("pixels:quadruped")


@pytest.mark.parametrize("on_cpu", [True, False])
def test_convolution_matches_loop_reference(on_cpu, monkeypatch):
    monkeypatch.setattr(cnn, "is_cpu_backend", lambda: on_cpu)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 10, 10, 3)), rng.normal(size=(3, 3, 3, 5))
    expected = np.zeros((2, 4, 4, 5))
    for row, column in np.ndindex(4, 4):
        expected[:, row, column] = np.tensordot(x[:, 2 * row :, 2 * column :][:, :3, :3], kernel, 3)
    np.testing.assert_allclose(
        cnn.apply_convolution(*map(jnp.float32, (x, kernel)), 2), expected, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("method", "features", "cnns"), [("tldr", 1024, 7), ("metra", 1536, 4)])
def test_paper_networks_each_have_paper_cnn(method, features, cnns):
    state = build_experiment(f"{method}_pixels:paper").shapes.agent
    assert state.encoder.phi.model.params["head"]["Dense_0"]["kernel"].shape == (features, 1024)
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    assert sum(".model" in name and "kernel_0" in name for name in names) == cnns


def test_buffer_stores_one_frame_per_step_and_rebuilds_stacks():
    stack, rng = FrameStack(state_size=1, side=1), np.random.default_rng(0)
    spec = Spec(3 * stack.frame_size, 1, 3, pixels=stack)
    buffer, add, history = Buffer.empty(spec, 11, 1), jax.jit(Buffer.add), []
    assert buffer.steps.obs.shape == (1, 13, 7)

    def sample_frame():
        return rng.integers(256, size=7, dtype=np.uint8)

    for length in [2, 9, 1, 6, 1, 8]:
        frames = 3 * [sample_frame()]
        for time in range(length):
            frames.append(sample_frame())
            obs, next_obs, last = (
                np.hstack(frames[-4:-1]),
                np.hstack(frames[-3:]),
                time + 1 == length,
            )
            step = obs, np.zeros(1, "f"), np.float32(0), next_obs, False, last, True
            buffer = add(buffer, Transition(*(np.array([x]) for x in step), {}, {}))
            history.append((obs, next_obs))
            if len(history) < 11:
                continue
            # After every step, so that the buffer wraps at each index of an episode.
            table, expected = d4rl_writer.from_buffer(buffer), np.array(history[-11:])
            np.testing.assert_array_equal(table["observations"], expected[:, 0])
            np.testing.assert_array_equal(table["next_observations"], expected[:, 1])
    future_obs = buffer.get_obs_after(
        BufferIndex(jnp.zeros(3, int), jnp.full(3, 19)), jnp.array([2, 8, 50])
    )
    np.testing.assert_array_equal(future_obs, [history[21][0], history[-1][1], history[-1][1]])


@pytest.mark.parametrize("name", ["quadruped", slow("kitchen"), slow("d4rl:hopper")])
def test_buffer_of_300000_steps_is_below_4_5_gb(name):
    buffer = build_experiment(
        make_pixel_config(env=f"pixels:{name}", episode_length=None, capacity=300_000)
    ).shapes.buffer
    assert buffer.episodes.extras["goal"].dtype == buffer.steps.obs.dtype == np.uint8
    assert 300_000 * 64 * 64 * 3 < count_bytes(buffer) < 4.5e9


@pytest.mark.usefixtures("renderer")
def test_frames_are_stacked_oldest_first_and_match_mujoco_renderer(quadruped, monkeypatch):
    (state, first), step = jax.jit(quadruped.reset)(KEY), jax.jit(quadruped.step)
    actual, poses = [], [quadruped.infos(state)["qpos"]]
    for _ in range(3):
        state, outcome = step(state, jnp.ones(12))
        actual.append(quadruped.stack.images(outcome.obs))
        poses.append(quadruped.infos(state)["qpos"])
    np.testing.assert_array_equal(quadruped.position(outcome.obs), poses[-1][:2])

    monkeypatch.setattr(mujoco.rendering.classic.gl_context, "GLContext", mujoco.GLContext, False)
    model, expected = copy.copy(quadruped.task.model), []
    model.vis.quality.offsamples, data = 0, mujoco.MjData(model)
    with mujoco.Renderer(model, 64, 64) as reference_renderer:
        reference_renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        reference_renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        for data.qpos in poses:
            mujoco.mj_forward(model, data)
            reference_renderer.update_scene(data, "y")
            expected.append(reference_renderer.render())
    expected = np.array(expected)
    assert len(np.unique(expected, axis=0)) == 4
    stacks = expected[[[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]]
    np.testing.assert_array_equal([quadruped.stack.images(first), *actual], stacks)


@pytest.mark.usefixtures("renderer")
def test_floor_color_encodes_position_and_rendering_is_thread_safe(quadruped):
    goals = jax.jit(lambda: sample_goals(quadruped, KEY, 1))()
    x, y = np.asarray(quadruped.position(goals)).T
    images = quadruped.stack.images(goals)[:, -1]
    red, green, _ = images[:, -4:].mean((1, 2)).T
    inside = y < 11  # Further north, the camera is off the floor.
    assert np.corrcoef(y[inside], red[inside])[0, 1] < -0.99
    assert np.corrcoef(x[inside], green[inside])[0, 1] > 0.99
    with ThreadPoolExecutor(2) as pool:
        repeated = list(
            pool.map(quadruped.camera.render_images, 2 * [quadruped.stack.get_state(goals)])
        )
    np.testing.assert_array_equal(repeated, [images, images])


@pytest.mark.usefixtures("renderer")
def test_each_kitchen_goal_image_differs_from_start():
    env = exjax.make_env("pixels:kitchen")
    goals, start = jax.jit(lambda: (sample_goals(env, KEY, 1), env.reset(KEY)[1]))()
    difference = np.int32(env.stack.images(goals)[:, -1]) - env.stack.images(start)[-1]
    changed = (np.abs(difference).max(-1) > 16).sum((1, 2))
    assert ((changed > 40) & (changed < 600)).all()
    np.testing.assert_array_equal(
        jax.jit(env.goal_set.is_reached)(goals[:, None], goals), np.eye(6)
    )


@pytest.mark.usefixtures("renderer")
def test_unstable_simulation_returns_nan_reward(quadruped):
    _, outcome = jax.jit(quadruped.step)(jax.jit(quadruped.reset)(KEY)[0], jnp.full(12, jnp.nan))
    assert np.isnan(outcome.reward)


@pytest.mark.parametrize("method", ["tldr", slow("metra")])
def test_network_outputs_depend_on_images_and_not_on_packed_state(method):
    experiment = build_experiment(make_pixel_config(method))
    agent, spec = experiment.agent, experiment.env.spec

    @jax.jit
    def compute_outputs(obs):
        state = agent.init(KEY, spec)
        return agent.reach(state, obs, obs[::-1], KEY, False), agent.distance(state, obs, obs[::-1])

    images = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)

    def pack_observations(images, state_value):
        frames = [spec.pixels.pack_frame(image, jnp.full(23, state_value)) for image in images]
        return jnp.stack([spec.pixels.repeat_frame(frame) for frame in frames])

    baseline = compute_outputs(pack_observations(images, 0.0))
    assert_identical(baseline, compute_outputs(pack_observations(images, 7.3)))
    for one, other in zip(
        baseline, compute_outputs(pack_observations(images // 2, 0.0)), strict=True
    ):
        assert not np.allclose(one, other)


@pytest.mark.usefixtures("renderer")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["tldr", "metra"])
@pytest.mark.parametrize("variant", ["tuned", "kitchen"])
def test_pixel_run_trains_resumes_exactly_evaluates_and_exports(method, variant, tmp_path):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    summary = exjax.run(make_pixel_config(method, variant), uninterrupted, False)["metrics"]
    exjax.run(make_pixel_config(method, variant, steps=24), resumed, False)
    halfway_kernel = exjax.load(resumed).state.encoder.phi.model.params["CNNEncoder_0"]["kernel_0"]
    exjax.run(make_pixel_config(method, variant), resumed, False)
    assert_identical(load_loop_state(uninterrupted, 0), load_loop_state(resumed, 0))

    loaded_run = exjax.load(uninterrupted)
    assert not np.array_equal(
        loaded_run.state.encoder.phi.model.params["CNNEncoder_0"]["kernel_0"], halfway_kernel
    )
    repeated = exjax.evaluate(uninterrupted)["metrics"]
    assert repeated["goal_distance"] == pytest.approx(summary["goal_distance"], rel=1e-3)
    assert repeated["goals_reached"] == [0]

    assert exjax.export(uninterrupted, tmp_path / "steps.h5") == 30
    with h5py.File(tmp_path / "steps.h5") as file:
        obs = file["observations"][:5]
    goal = sample_goals(loaded_run.env, KEY, 1)[0]
    assert loaded_run.act(obs, goal=goal).shape == (5, loaded_run.env.spec.action_size)


@pytest.mark.slow
@pytest.mark.usefixtures("renderer")
@pytest.mark.parametrize("name", ["dmc:walker_mass", "dmc:quadruped_escape", "antmaze:large"])
def test_pixel_wrapper_preserves_task_dynamics(name):
    task, env = (exjax.make_env(each, episode_length=3) for each in (name, f"pixels:{name}"))

    def collect_observations(env, key):
        transitions = run_episodes(
            env, UniformRandomPolicy(action_size=env.spec.action_size), None, key, episodes=2
        )
        goals = sample_goals(env, key, 1)[:2] if env.goal_set else transitions.obs
        return transitions.next_obs, goals

    states, stacks = (
        jax.jit(jax.vmap(functools.partial(collect_observations, each)))(jax.random.split(KEY))
        for each in (task, env)
    )
    for state, obs in zip(states, stacks, strict=True):
        np.testing.assert_allclose(env.stack.get_state(obs), state, rtol=1e-5, atol=1e-5)
        newest = np.asarray(env.stack.images(obs))[..., -1, :, :, :].reshape(-1, 64 * 64 * 3)
        assert len(np.unique(newest, axis=0)) > 1
        assert newest.std(1).min() > 10


@pytest.mark.slow
def test_buffer_addresses_rows_beyond_2_gib():
    spec = dataclasses.replace(exjax.make_env("pixels:quadruped").spec, episode_length=10**6)

    @jax.jit
    def write_and_read_rows(obs):
        buffer = Buffer.empty(spec, 300_000, 8).replace(step_count=jnp.full(8, 37_000))
        false_mask = jnp.zeros(8, bool)
        step = Transition(
            obs, jnp.zeros((8, 12)), jnp.zeros(8), obs, false_mask, false_mask, ~false_mask, {}, {}
        )
        return buffer.add(step).at(BufferIndex(jnp.arange(8), jnp.full(8, 37_000)))[0].obs

    obs = np.tile(np.random.default_rng(0).integers(256, size=(8, 12380), dtype=np.uint8), 3)
    np.testing.assert_array_equal(write_and_read_rows(obs), obs)


def test_missing_renderer_fails_before_writing_output(tmp_path):
    with pytest.raises(exjax.InputError, match="libosmesa6"):
        exjax.run(make_pixel_config(env="pixels:dmc:hopper_hop"), tmp_path / "run", False)
    with pytest.raises(exjax.InputError, match="libosmesa6"):
        exjax.rollout("random", tmp_path / "steps.h5", "pixels:dmc:hopper_hop")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_pixel_config(env="pixels:quadrupde"), "did you mean 'quadruped'"),
        (make_pixel_config(env="pixels:maze:square_a"), "is not a MuJoCo task"),
        (make_pixel_config(cnn__kernels=(8, 4)), "an entry for every layer"),
        (make_pixel_config(cnn__kernels=(65,)), "does not fit the 64 pixels"),
        (
            make_pixel_config(heading=1.0, inputs__standardize=True),
            "inputs.standardize, heading cannot be used",
        ),
        (make_pixel_config("metra") | {"agent": {"name": "ddpg"}}, "a learner other than sac"),
        (make_pixel_config() | {"reward": {"name": "rnd"}}, "a reward other than tldr"),
        ({**exjax.load_config("exdm_maze"), "env": "pixels:quadruped"}, "only TLDR and METRA"),
    ],
)
def test_unsupported_pixel_settings_are_rejected(config, message):
    with pytest.raises(exjax.InputError, match=message):
        build_experiment(config)
