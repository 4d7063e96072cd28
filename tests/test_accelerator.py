"""Properties of the compiled loop on an accelerator, checked without one."""

import re

import jax
import numpy as np
import pytest
from helpers import (
    GOAL_MAZE,
    RANDOM_AGENT,
    assert_identical,
    load_loop_state,
    make_small_config,
    slow,
)
from test_methods import ONLINE, config, mark_configs  # noqa: F401

import exjax
from exjax.data import d4rl_writer
from exjax.runs.config.experiment import build_experiment
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training import compiler_options
from exjax.training.online import OnlineLoop, OnlineLoopConfig
from exjax.utils.prng import make_key


def lower_chunk(values, platforms):
    experiment = build_experiment(values)
    loop, agent, shapes = experiment.loop, experiment.agent, experiment.shapes
    starts = jax.eval_shape(loop.sample_starts, shapes.key, 0)
    traced = jax.jit(loop.run_chunk).trace(
        agent, shapes, 0, 1, loop.make_example_data(agent), starts
    )
    return [traced.lower(lowering_platforms=(platform,)).as_text() for platform in platforms]


def find_host_callbacks(module_text):
    return re.findall(r"custom_call @\w*callback|stablehlo\.(?:send|recv)", module_text)


@pytest.fixture
def gpu_backend(monkeypatch):
    """JAX's caches hold traces of the CPU's code paths, and must not keep the GPU's."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


@mark_configs(*ONLINE, "sage", "iql", *map(slow, ["bc", "dql", "idql"]))
def test_each_agent_lowers_for_cuda_and_tpu_without_host_callbacks(config, gpu_backend):  # noqa: F811
    for module_text in lower_chunk(config, ["cuda", "tpu"]):
        assert "stablehlo.dot_general" in module_text
        assert not find_host_callbacks(module_text)


@pytest.mark.parametrize(("physics", "has_callback"), [("mjx", False), ("c", True)])
def test_only_c_physics_has_host_callbacks(physics, has_callback, gpu_backend):
    pytest.importorskip("mujoco")
    values = make_small_config(env="d4rl:hopper", physics=physics, reward__name="random")
    (module_text,) = lower_chunk(values, ["cpu"])
    assert bool(find_host_callbacks(module_text)) == has_callback


def test_xla_flags_override_compiler_options(monkeypatch):
    assert compiler_options.get_compiler_options() == {}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    expected = compiler_options.CUDA_OPTIONS.keys() - {"xla_gpu_enable_command_buffer"}
    assert compiler_options.get_compiler_options().keys() == expected


def test_pooled_starts_are_independent_and_do_not_depend_on_chunks():
    """C physics substitutes for MJX, which takes far longer to compile."""
    pytest.importorskip("dm_control")
    env = exjax.make_env("dmc:walker_mass", episode_length=3)
    env.only_reset_calls_host = True
    loop = OnlineLoop(env, OnlineLoopConfig(num_envs=4, capacity=400, keep_physics=True))
    run_iterations = jax.jit(
        lambda state, start, stop: loop.run_iterations(RANDOM_AGENT, state, start, stop)
    )
    initial_state = jax.jit(loop.init)(RANDOM_AGENT, make_key(0))
    uninterrupted = run_iterations(initial_state, 0, 75)
    assert_identical(
        uninterrupted,
        run_iterations(run_iterations(run_iterations(initial_state, 0, 7), 7, 9), 9, 75),
    )

    hinge_angles = d4rl_writer.from_buffer(uninterrupted.buffer)["infos/qpos"][::3, 2]
    assert len(set(hinge_angles)) == 100
    quantiles = np.sort(hinge_angles + np.pi) / (2 * np.pi)  # The torso's pitch is uniform.
    assert np.abs(quantiles - np.linspace(0, 1, 100)).max() < 0.16
    bodies = uninterrupted.buffer.steps.extras["body"][:, :75:3]
    np.testing.assert_array_equal(bodies, (np.arange(4)[:, None] + np.arange(25)) % 5)


@pytest.mark.slow
def test_mjx_run_resumes_exactly_within_pool_period(tmp_path):
    pytest.importorskip("mujoco")
    values = make_small_config(
        env="d4rl:hopper", physics="mjx", eval_episodes=1, seeds=(0, 1), group_size=2
    )
    exjax.run(values, tmp_path / "uninterrupted", False)
    for steps in (200, 400):
        exjax.run(values | {"steps": steps}, tmp_path / "resumed", False)
    assert_identical(
        *(load_loop_state(tmp_path / name, 1) for name in ("uninterrupted", "resumed"))
    )


@pytest.mark.parametrize(("steps", "tolerance"), [(132, 1e-4), slow(3000, 1e-6)])
def test_make_train_matches_run(steps, tolerance, tmp_path):
    """The quick tests' XLA flags round the two programs differently, which training amplifies."""
    schedule = {"steps": steps, "log_every": steps // 3, "eval_every": 2 * steps // 3}
    values = make_small_config(env=GOAL_MAZE, seeds=3, **schedule)
    exjax.run(values, tmp_path, False)
    state, metrics = jax.jit(exjax.make_train(values))(jax.random.key(3))
    rows = RunDirectory(tmp_path).read_rows()
    assert metrics.keys() == set().union(*rows) - {"seed"}
    for name, actual in metrics.items():
        expected = [row.get(name, np.nan) for row in rows]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)
    np.testing.assert_allclose(
        state.buffer.steps.obs, exjax.load(tmp_path).buffer.steps.obs, atol=tolerance
    )


def test_make_train_maps_over_seeds_and_hyperparameters():
    train = exjax.make_train(make_small_config(reward__name="rnd", steps=200))
    keys = jax.vmap(jax.random.key)(np.array([0, 0, 0, 1]))
    rates = {"agent.learning_rate": np.array([1e-3, 1e-3, 0.1, 1e-3])}
    losses = jax.jit(jax.vmap(train))(keys, rates)[1]["critic_loss"][:, -1].tolist()
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert all(losses[0] != pytest.approx(other, rel=1e-2) for other in losses[2:])


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"agent.learning_rat": 0.1}, "did you mean 'agent.learning_rate'"),
        ({"batch_size": 8}, "batch_size decides the form"),
        ({"discount": np.ones(2)}, r"shape \(2,\)"),
    ],
)
def test_make_train_rejects_invalid_hyperparameters(hyperparameters, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.make_train(make_small_config())(jax.random.key(0), hyperparameters)
