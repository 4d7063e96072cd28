"""`env_kwargs`, `observation_keys` and `coverage.*`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GOAL_MAZE, assert_refused, create_stub_config, make_small_config

import exjax
from exjax.runs.config.descriptions import describe_config
from exjax.runs.config.environment import build_env
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import parse_value, with_overrides

SOURCE = """
import jax.numpy as jnp
from exjax.envs.base import Env, Outcome
from exjax.types import Spec

class Drift(Env):
    spec = Spec(3, 3, 4, False)
    def __init__(self, speed=1.0, layout=None):
        self.speed, self.layout = speed, layout
    def reset(self, key):
        return jnp.zeros(3), jnp.zeros(3)
    def step(self, state, action):
        state = state + self.speed * jnp.array([1.0, 0.0, 0.01])
        return state, Outcome(state, jnp.float32(1), jnp.array(False))

class Keyed(Drift):
    def __init__(self, size, env_kwargs=None, observation_keys=None):
        super().__init__(layout=(env_kwargs, observation_keys))

def create_keyed(env_kwargs=None, observation_keys=None):
    return Keyed(1, env_kwargs, observation_keys)
"""
COVERAGE = {"indices": (0, 2), "low": (-1.2, -0.07), "high": (0.6, 0.07), "bin_count": (40, 20)}


@pytest.fixture(scope="module")
def env_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("env") / "drift.py").write_text(SOURCE)
    return path


def count_visits(env, observations):
    positions = env.position(jnp.float32(observations))
    visits = jnp.zeros(env.bins.reachable.shape, jnp.int32)
    return np.asarray(env.bins.count(visits, positions, jnp.ones(len(positions), bool)))


def test_env_kwargs_reach_a_class_as_json_values(env_file):
    flags = {"env_kwargs": '{"layout": {"rows": [(1, 0), [1, "r"]]}}', "env_kwargs.speed": "5.0"}
    overrides = {key: parse_value(text) for key, text in flags.items()}
    config = with_overrides(create_stub_config(env=f"{env_file}:Drift"), overrides)
    experiment = build_experiment(config)
    assert experiment.env.layout == {"rows": [[1, 0], [1, "r"]]}
    assert repr(experiment.env.speed) == "5.0"
    assert build_env(json.loads(json.dumps(experiment.config))) is experiment.env
    assert build_experiment(with_overrides(config, {"env_kwargs.speed": 2})).env.speed == 2
    rows = {row.key: row for row in describe_config(config)}
    assert rows["env_kwargs"].description and rows["coverage.low"].description


@pytest.mark.parametrize("keys", ["b,a", ["b", "a"]])
def test_a_builder_with_the_parameters_receives_them_whole(env_file, keys):
    config = {"env": f"{env_file}:create_keyed", "env_kwargs": {"g": 5}, "observation_keys": keys}
    assert build_env(config).layout == ({"g": 5}, ("b", "a"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"sped": 1}}, "env_kwargs.sped: .*unexpected"),
        ({"env_kwargs": {"speed": print}}, "env_kwargs=.*cannot store"),
        ({"env_kwargs": {"layout": {1: 2}}}, "env_kwargs=.*cannot store"),
        ({"env_kwargs": 5}, "env_kwargs=5: it should map"),
        ({"env": "maze:square_a", "env_kwargs": {"a": 1}}, "no setting 'env_kwargs'"),
        ({"observation_keys": ["a"]}, "no setting 'observation_keys'"),
        ({"coverage": {"low": 0}}, "^coverage.low has no effect without coverage.indices"),
        ({"coverage": {"indices": 0, "low": 0}}, "set coverage.high"),
        ({"coverage": COVERAGE | {"indices": (0, 3)}}, "coverage.indices.*has 3 entries"),
        ({"coverage": COVERAGE | {"indices": (0, 1, 2)}}, "coverage.indices.*1 or 2"),
        ({"coverage": COVERAGE | {"indices": (1, 1)}}, "coverage.indices.*distinct"),
        ({"coverage": COVERAGE | {"low": (0, 0, 0)}}, "coverage.low.*one for each"),
        ({"coverage": COVERAGE | {"low": 0.1}}, "coverage.low.*below coverage.high"),
        ({"coverage": COVERAGE | {"bin_count": 0}}, "coverage.bin_count=0"),
        ({"coverage": COVERAGE | {"bin_count": 10**6}}, "coverage.bin_count.*limit"),
        ({"coverage": COVERAGE, "bin_size": 1}, "bin_size has no effect"),
    ],
)
def test_invalid_settings_are_named(env_file, settings, message):
    with pytest.raises(exjax.InputError, match=message):
        build_env({"env": f"{env_file}:Drift"} | settings)


def test_a_missing_argument_is_named(env_file):
    with pytest.raises(exjax.InputError, match=r"'size'.*env_kwargs"):
        exjax.make_env(f"{env_file}:Keyed")


def test_rectangular_bins_include_the_bounds_and_nothing_beyond(env_file):
    env = exjax.make_env(f"{env_file}:Drift", coverage=COVERAGE)
    inside = np.random.default_rng(0).uniform([-1.2, 5, -0.07], [0.6, 9, 0.07], (200, 3))
    inside = np.vstack([inside, [-1.2, 0, -0.07], [0.6, 0, 0.07]])
    outside = [[0.61, 0, 0], [0, 0, -0.0701], [np.nan, 0, 0], [1e30, 0, 0]]
    expected, _ = np.histogramdd(inside[:, ::2], (40, 20), [(-1.2, 0.6), (-0.07, 0.07)])
    np.testing.assert_array_equal(count_visits(env, np.vstack([inside, outside])), expected)


def test_one_index_gives_one_row_of_bins(env_file):
    coverage = {"indices": 1, "low": 0, "high": 4, "bin_count": 4}
    env = exjax.make_env(f"{env_file}:Drift", coverage=coverage)
    visits = count_visits(env, [[9, 0.5, 9], [9, 3.5, 9], [9, 4.5, 9]])
    assert visits.tolist() == [[1], [0], [0], [1]]
    assert env.bins.scores(visits)["coverage"] == 0.5


def test_goals_are_in_the_chosen_entries_and_relative_to_their_ranges(env_file):
    goals = exjax.make_env(f"{env_file}:Drift", coverage=COVERAGE).goal_set
    positions = goals.sample_positions(jax.random.key(0))
    assert (positions >= np.array(COVERAGE["low"])).all()
    assert (positions <= np.array(COVERAGE["high"])).all()
    goal = goals.create_observation(jnp.array([0.5, 0.05]), jax.random.key(0))
    np.testing.assert_allclose(goal, [0.5, 0, 0.05])
    observations = jnp.array([[0.45, 7, 0.05], [0.5, 0, 0.0]])
    assert goals.is_reached(observations, goal).tolist() == [True, False]


def test_an_environments_own_goals_keep_their_position():
    env = exjax.make_env(GOAL_MAZE, coverage={"indices": 1, "low": -9, "high": 9})
    assert env.goal_set.compute_distance(jnp.array([3.0, 4.0]), jnp.zeros(2)) == 5


def test_a_run_stores_the_settings_and_refuses_to_resume_with_others(env_file, tmp_path):
    settings = {"env_kwargs": {"speed": 0.25, "layout": [[1]]}, "coverage": COVERAGE}
    config = create_stub_config(env=f"{env_file}:Drift", **settings)
    exjax.run(config, tmp_path, False)
    loaded_run = exjax.load(tmp_path)
    assert loaded_run.env.layout == [[1]]
    assert np.count_nonzero(loaded_run.visits) == 3  # x = 0, 0.25 and 0.5. 0.75 is out of range.
    for key, value in {"env_kwargs.speed": 2, "coverage.bin_count": 7}.items():
        assert_refused(with_overrides(config, {key: value}), tmp_path, key)


def test_fine_tuning_inherits_the_settings_in_the_same_environment(env_file, tmp_path):
    env = f"{env_file}:Drift"
    settings = {"env_kwargs": {"speed": 3, "layout": [1]}, "coverage": COVERAGE}
    planned = {tmp_path: build_experiment(make_small_config(env=env, **settings))}
    config = with_overrides(exjax.load_config("finetune"), {"env": env, "pretrained": tmp_path})
    experiment = build_experiment(with_overrides(config, {"env_kwargs.speed": 4}), planned)
    assert (experiment.env.speed, experiment.env.layout) == (4, [1])
    assert experiment.env.bins.indices == (0, 2)
    other = build_experiment(with_overrides(config, {"env": f"{env_file}:create_keyed"}), planned)
    assert other.config["env_kwargs"] == {} and other.env.bins is None
