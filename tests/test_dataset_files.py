"""Episode boundaries, actions and missing columns in flat dataset files."""

import json
import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_datasets import load_as_table, make_counting_table, write_hdf5

import exjax
from exjax.commands.episode_setup import build_episode_env
from exjax.data import loading, trajectory_sampling
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.spec_only import SpecOnlyEnv
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.datasets import load_seed_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build_offline_experiment(dataset, base="offline", **overrides):
    values = {key.replace("__", "."): value for key, value in overrides.items()}
    return build_experiment(with_overrides(exjax.load_config(base), values | {"dataset": dataset}))


def record_table(env_id, episode_count, **options):
    env, rows = gymnasium.make(env_id, **options), []
    env.action_space.seed(0)
    for seed in range(episode_count):
        obs, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            next_obs, *outcome, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, *outcome))
            obs, is_done = next_obs, any(outcome[1:])
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def make_action_table(actions, obs=(1.0, 1.0, 0.0, 0.0)):
    """Returns one-step episodes. The default `obs` is in a free cell of maze2d-umaze."""
    flags = np.ones(len(actions), bool)
    observations = np.tile(obs, (len(actions), 1))
    return {"observations": observations, "actions": actions, "rewards": flags, "terminals": flags}


@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
def test_flags_are_believed_despite_force_spikes(flag, tmp_path):
    time = np.arange(300) % 100
    spikes = np.where(time % 40 == 20, 1e3, np.sin(time))
    table = make_action_table(np.zeros((300, 1))) | {
        "observations": np.stack([time, spikes, -spikes], 1),
        "terminals": np.zeros(300),
        flag: time == 99,
    }
    buffer = exjax.load_dataset(write_hdf5(tmp_path / "f.h5", table), "gymnasium:Pendulum-v1")
    assert buffer.episode_count == 3


def test_contact_forces_do_not_split_file_without_flags():
    table = record_table("Ant-v5", 2, terminate_when_unhealthy=False, max_episode_steps=300)
    del table["timeouts"]
    env = exjax.make_env("gymnasium:Ant-v5", episode_length=300)
    assert loading.load_table(table, "table", env).episodes.length[0].tolist() == [299] * 2


def test_periodic_resets_are_inferred_without_flags():
    table = record_table("Pendulum-v1", 10)
    del table["timeouts"]
    with pytest.warns(UserWarning, match="no flag at 9 rows, first after row 199"):
        assert loading.load_table(table, "table", None).episodes.length[0].tolist() == [199] * 10


def test_undetectable_boundaries_are_reported():
    table = record_table("Pendulum-v1", 1, max_episode_steps=2000)
    del table["timeouts"]
    with pytest.warns(UserWarning, match="the 2,000 rows are one episode"):
        assert loading.load_table(table, "table", None).episode_count == 1
    table["terminals"][500] = True
    with pytest.warns(UserWarning, match="episodes end only at 'terminals'"):
        assert loading.load_table(table, "table", None).episode_count == 2


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-2, 1e5)])
def test_next_observation_mismatch_is_found_at_any_scale(scale, offset):
    table = make_counting_table((30, 30), (False, False))
    table |= {name: scale * table[name] + offset for name in ("observations", "next_observations")}
    with pytest.warns(UserWarning, match="first after row 29"):
        buffer = loading.load_table(table | {"timeouts": np.zeros(60)}, "table", None)
    assert buffer.episodes.length[0].tolist() == [30, 30]


def test_td_return_ends_at_terminal_flag_within_episode():
    env = SpecOnlyEnv("3x2")
    env.dataset_conventions = DatasetConventions(
        non_reset_flag_names=("terminals",), terminals_end_returns=True
    )
    at_goal = np.isin(np.arange(10), [3, 4, 7])
    table = make_counting_table((7, 3), (False, False)) | {"terminals": at_goal, "rewards": at_goal}
    buffer = loading.load_table(table, "table", env)
    assert buffer.episodes.length[0].tolist() == [7, 3]
    rows = trajectory_sampling.list_all_rows(buffer)
    batch = trajectory_sampling.gather_td_batch(buffer, rows, 3, 0.5)
    np.testing.assert_array_equal(batch.reward, [0, 0.25, 0.5, 1, 1, 0, 0, 1, 0, 0])
    np.testing.assert_array_equal(batch.discount, [0.125, 0, 0, 0, 0, 0.25, 0.5, 0, 0.25, 0.5])


def test_offline_policy_does_not_bootstrap_through_antmaze_goal(tmp_path):
    time = np.arange(200) % 100
    table = {
        "observations": np.outer(time, np.ones(29)),
        "actions": np.zeros((200, 8)),
        "rewards": time > 50,
        "terminals": time > 50,
        "timeouts": time == 99,
    }
    file = write_hdf5(tmp_path / "f.h5", table)
    experiment = build_offline_experiment(file, env="d4rl:antmaze-large")
    dataset = load_seed_dataset(experiment, None, {}).dataset
    batch = jax.jit(experiment.agent.sample)(dataset, jax.random.key(0))
    np.testing.assert_array_equal(batch.discount == 0, batch.obs[:, 0] > 46)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"discrete_action": True}, "'discrete_action' is true"),
        ({"actions": np.arange(45) % 5}, "'actions' has integers"),
    ],
)
def test_discrete_actions_are_refused(columns, message, tmp_path):
    with pytest.raises(exjax.InputError, match=message):
        exjax.load_dataset(write_hdf5(tmp_path / "f.h5", make_counting_table() | columns))


def test_default_env_refuses_foreign_data(tmp_path):
    actions = np.linspace([-1.0, -1], [1, 1], 100)
    file = write_hdf5(tmp_path / "a.h5", make_action_table(actions))
    assert build_offline_experiment(file).config["env"] == "d4rl:maze2d-umaze"
    file = write_hdf5(tmp_path / "b.h5", make_action_table(5 * actions))
    with pytest.raises(exjax.InputError, match=r"70% .* outside the environment's bounds \[-1, 1"):
        load_seed_dataset(build_offline_experiment(file), None, {})
    file = write_hdf5(tmp_path / "c.h5", make_action_table(actions, (-1.0, 1, 0, 0)))
    with pytest.raises(exjax.InputError, match=r"c\.h5: 100% of the states are inside"):
        build_offline_experiment(file, "sage")


def test_source_run_replaces_default_env(finished_run):
    expected = json.loads((finished_run / "config.json").read_text())["env"]
    assert build_offline_experiment(finished_run).config["env"] == expected


@pytest.mark.parametrize("bounds", [(-2, 2), (-0.5, 0.5), (999, 1001)])
def test_outlier_action_is_clipped_and_scale_is_stored(bounds, tmp_path):
    actions = np.linspace(*bounds, 200)[:, None]
    file = write_hdf5(tmp_path / "f.h5", make_action_table(np.vstack([actions, [[1e6]]])))
    experiment = build_offline_experiment(file, env=None)
    with pytest.warns(UserWarning, match="1 of 201 actions, first at step 200, are outliers"):
        normalized = load_seed_dataset(experiment, None, {}).dataset.buffer.steps.action[0, :200]
    assert np.ptp(normalized) >= 1
    stored = build_experiment(json.loads(json.dumps(experiment.config)))
    np.testing.assert_allclose(stored.env.action_codec.decode(normalized), actions, atol=1e-4)


def test_evaluation_refuses_env_with_other_action_units(tmp_path):
    def build_pendulum(low, high):
        table = make_action_table(np.linspace([low], [high], 50), (0.0, 0.0, 0.0))
        experiment = build_offline_experiment(write_hdf5(tmp_path / "f.h5", table), env=None)
        return build_episode_env(experiment, {"env": "gymnasium:Pendulum-v1"})

    assert build_pendulum(-1.99, 1.99).spec.episode_length == 200
    with pytest.raises(exjax.InputError, match="train with env=gymnasium:Pendulum-v1"):
        build_pendulum(-1.0, 1.0)


@pytest.fixture
def ogbench_file(tmp_path):
    table = make_counting_table([201] * 3, [True] * 3)
    columns = {name: table[name] for name in ("observations", "actions", "terminals")}
    np.savez_compressed(tmp_path / "maze.npz", **columns, qpos=table["observations"])
    return tmp_path / "maze.npz"


def test_ogbench_terminals_mark_last_rows(ogbench_file):
    buffer = exjax.load_dataset(ogbench_file)
    assert buffer.episodes.length[0].tolist() == [200] * 3
    assert not buffer.episodes.terminated.any()
    assert not jnp.any(buffer.steps.reward)
    np.testing.assert_array_equal(buffer.episodes.last_obs[0, 1], [1200, 800, 7])


def test_npz_file_in_d4rl_layout_loads(tmp_path):
    np.savez(tmp_path / "f.npz", **make_counting_table())
    np.testing.assert_equal(load_as_table(tmp_path / "f.npz"), make_counting_table())


def test_pickled_or_truncated_npz_is_refused(ogbench_file, tmp_path):
    np.savez(tmp_path / "objects.npz", observations=np.array([{}, {}]))
    ogbench_file.write_bytes(ogbench_file.read_bytes()[:-200])
    for file in (tmp_path / "objects.npz", ogbench_file):
        with pytest.raises(exjax.InputError, match=re.escape(f"{file}: not a valid .npz file")):
            exjax.load_dataset(file)


@pytest.mark.parametrize(
    ("base", "overrides", "needs_rewards"),
    [
        ("offline", {"agent__name": "bc"}, False),
        ("goal_planner", {}, False),
        ("offline", {}, True),
        ("sage", {}, True),
    ],
)
def test_missing_rewards_are_refused_only_if_read(base, overrides, needs_rewards, ogbench_file):
    experiment = build_offline_experiment(ogbench_file, base, env=None, **overrides)
    if needs_rewards:
        with pytest.raises(exjax.InputError, match=r"maze\.npz: missing key 'rewards'"):
            load_seed_dataset(experiment, None, {})
    else:
        assert load_seed_dataset(experiment, None, {}).dataset.buffer.rows == 600
