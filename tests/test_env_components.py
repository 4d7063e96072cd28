"""The optional components of an environment, as a user's subclass declares them."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import StepCounterEnv
from PIL import Image

import exjax
from exjax.analysis import video
from exjax.envs.planar_goals import FixedGoals
from exjax.training import start_pool
from exjax.training.goal_evaluation import sample_goals
from exjax.utils.prng import make_key


def test_frames_can_be_a_method(tmp_path):
    class RenderedEnv(StepCounterEnv):
        def frames(self, steps, stride):
            return (np.full((10, 10, 3), value, np.uint8) for value in steps["rewards"][::stride])

    steps = {"rewards": np.array([50, 200]), "terminals": np.array([False, True])}
    video.write_video(
        tmp_path / "video.gif", RenderedEnv(), steps | {"timeouts": np.zeros(2, bool)}
    )
    with Image.open(tmp_path / "video.gif") as image:
        assert (image.n_frames, image.convert("RGB").getpixel((5, 5))) == (2, (50, 50, 50))


def test_planar_goal_distance_uses_env_position():
    class ScaledEnv(StepCounterEnv):
        def position(self, obs):
            return obs / 10

    env = ScaledEnv()
    env.goal_set = FixedGoals(env, np.array([[0, 4], [6, 8]]))
    goals = sample_goals(env, make_key(0), 1)
    np.testing.assert_allclose(env.goal_set.compute_distance(jnp.zeros(2), goals), [0.4, 1], 1e-6)
    assert env.goal_set.is_reached(jnp.zeros(2), goals).tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "physics", "expected"),
    [("gym:ant", "c", None), ("gym:ant", "mjx", 200), ("pixels:gym:ant", "mjx", None)],
)
def test_start_pool_is_used_only_where_steps_stay_on_the_device(name, physics, expected):
    pytest.importorskip("mujoco.mjx")
    assert start_pool.get_period(exjax.make_env(name, physics=physics)) == expected


def test_cheetah_masses_match_gymnasium_without_deprecation_warning():
    pytest.importorskip("mujoco")
    gymnasium = pytest.importorskip("gymnasium")
    with warnings.catch_warnings(action="ignore"), gymnasium.make("HalfCheetah-v5") as reference:
        expected = reference.unwrapped.model
    with warnings.catch_warnings(action="error"):
        model = exjax.make_env("gym:halfcheetah").model
    for name in ("body_mass", "body_inertia", "body_subtreemass", "dof_invweight0"):
        np.testing.assert_array_equal(getattr(model, name), getattr(expected, name))
    assert model.stat.meaninertia == pytest.approx(expected.stat.meaninertia, rel=1e-12)
