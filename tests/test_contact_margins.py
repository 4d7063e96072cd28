"""Contact margins against the rule of MuJoCo before 3.5, applied to the unmodified model."""

import jax
import numpy as np
import pytest
from helpers import make_small_config

import exjax
from exjax.runs.config.experiment import build_experiment

pytest.importorskip("gymnasium_robotics")
import mujoco

NAMES = ["gym:ant", "antmaze:large", "d4rl:antmaze-medium", "d4rl:hopper", "d4rl:kitchen-mixed"]
PARAMETERS = ("dim", "friction", "solref", "solimp")


def make_model(name, **options):
    if name == "pixels:kitchen":
        return exjax.make_env(name, **options).task.model
    return exjax.make_env(name, **options).model


def find_contacts(model, qpos):
    """Returns the deepest contact of each pair of geoms."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    return {
        tuple(sorted(contact.geom)): {
            name: np.array(getattr(contact, name))
            for name in ("dist", "includemargin", *PARAMETERS)
        }
        for contact in sorted(data.contact, key=lambda contact: -contact.dist)
    }


@pytest.mark.parametrize("name", [*NAMES, "pixels:kitchen"])
def test_contact_margin_is_maximum_of_geom_margins(name):
    model, original = make_model(name), make_model(name, sum_contact_margins=True)
    rng, combinations = np.random.default_rng(0), set()
    for _ in range(100):
        qpos = original.qpos0 + rng.uniform(-3, 3, original.nq)
        actual, summed = find_contacts(model, qpos), find_contacts(original, qpos)
        assert actual.keys() <= summed.keys()
        for pair, contact in summed.items():
            margins = original.geom_margin[list(pair)]
            assert contact["includemargin"] == pytest.approx(margins.sum())
            if contact["dist"] < 0:
                combinations.add(tuple(sorted(margins)))
                assert actual[pair]["includemargin"] == pytest.approx(margins.max())
                for parameter in PARAMETERS:
                    np.testing.assert_allclose(actual[pair][parameter], contact[parameter])
    assert len(combinations) == (3 if "kitchen" in name else 1)


def test_mjx_uses_maximum_margin():
    from mujoco import mjx

    model = exjax.make_env("d4rl:hopper", physics="mjx").model
    data = jax.jit(mjx.collision)(mjx.put_model(model), mjx.make_data(model))
    np.testing.assert_allclose(data._impl.contact.includemargin, 0.001)


@pytest.mark.parametrize(
    "domain",
    ["walker_walk", "hopper_hop", "quadruped_escape", "humanoid_run", "jaco_reach_top_left"],
)
def test_dm_control_models_have_at_most_one_body_with_margins(domain):
    pytest.importorskip("dm_control")
    model = make_model(f"dmc:{domain}")
    assert len(set(model.geom_bodyid[model.geom_margin > 0])) <= 1


def test_config_selects_summed_margins():
    envs = [
        build_experiment(make_small_config(env="gym:ant", sum_contact_margins=value)).env
        for value in (None, True)
    ]
    assert [env.model.geom("floor").margin for env in envs] == [0.005, 0.01]


@pytest.mark.parametrize("name", ["d4rl:walker2d", "d4rl:maze2d-umaze", "maze:square_a"])
def test_sum_contact_margins_is_rejected_without_margins(name):
    with pytest.raises(exjax.InputError, match="no setting 'sum_contact_margins'"):
        exjax.make_env(name, sum_contact_margins=True)
