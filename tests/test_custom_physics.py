"""A user's `Physical` subclass, written with the imports and hooks of the built-in hopper."""

import numpy as np
import pytest
from helpers import assert_identical

import exjax
from exjax.utils.prng import make_key

pytest.importorskip("dm_control")

SOURCE = """
import jax.numpy as jnp

from exjax.envs.physics.base import Episode, Physical
from exjax.envs.physics.dmc import ramp, suite_spec, with_angular_momentum
from exjax.envs.physics.starts import randomize_hinges
from exjax.envs.physics.view import View


class UserHopper(Physical):
    substeps = 4
    angles = (1,)
    camera = "cam0"
    randomize = staticmethod(randomize_hinges)

    def __init__(self):
        super().__init__(with_angular_momentum(suite_spec("hopper")).compile())

    def observe(self, view: View):
        touch = self.sensor(view, "touch_toe", "touch_heel")
        return jnp.hstack([view.qpos[1:], view.qvel, jnp.log1p(touch)])

    def reward(self, view: View, action, episode: Episode):
        return ramp(view.xipos[self.model.body("torso").id, 2] + 1)
"""


def test_user_subclass_steps_like_built_in_hopper(tmp_path):
    (path := tmp_path / "user_hopper.py").write_text(SOURCE)
    actual, expected = (
        env.step(env.reset(make_key(0))[0], np.ones(4))[1]
        for env in map(exjax.make_env, (f"{path}:UserHopper", "dmc:hopper_hop"))
    )
    assert_identical(actual.obs, expected.obs)
    assert actual.reward == 1
