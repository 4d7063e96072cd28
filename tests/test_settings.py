"""Settings that are constructed in Python, and their descriptions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax.agents.explorer import Explorer
from exjax.cli import main
from exjax.diffusion.denoising import NoiseSampler
from exjax.learners.ddpg import DDPG
from exjax.rewards.random import ZeroReward
from exjax.runs.config.descriptions import describe_config, get_descriptions
from exjax.settings import Settings
from exjax.utils import registry


@pytest.mark.parametrize(
    ("cls", "fields", "message"),
    [
        (DDPG, {"learning_rate": -1}, "learning_rate=-1: it should be greater than 0"),
        (DDPG, {"learning_rate": np.array([0.1, -1.0])}, "greater than 0"),
        (DDPG, {"noise": float("nan")}, "finite"),
        (DDPG, {"actor_width": "8"}, "valid integer"),
        (NoiseSampler, {"t_min": 0.9, "t_max": 0.5}, "above t_max"),
        (Explorer, {"learner": "ddpg", "reward": ZeroReward()}, "instance of Learner"),
    ],
)
def test_constructor_rejects_invalid_values(cls, fields, message):
    with pytest.raises(exjax.InputError, match=message):
        cls(**fields)


def test_tracers_and_placeholder_leaves_are_accepted():
    sampler = NoiseSampler(spacing="log")
    assert jax.tree.map(lambda _: "leaf", sampler).t_min == "leaf"
    assert jax.tree.map(lambda value: -value, sampler).t_max == -1
    replace_t_min = jax.vmap(lambda t_min: dataclasses.replace(sampler, t_min=t_min))
    batched = jax.eval_shape(replace_t_min, jax.ShapeDtypeStruct((3,), jnp.float32))
    assert (batched.t_min.shape, batched.spacing) == ((3,), "log")


class DescribedSettings(Settings):
    trailing: int = 1  # At the end of the line.
    #: On two
    #: lines.
    leading: str = "# not a comment"
    missing: int = 3


class RedeclaredSettings(DescribedSettings):
    trailing: int = 2


def test_descriptions_are_read_from_comments_and_inherited():
    expected = {"trailing": "At the end of the line.", "leading": "On two lines."}
    assert get_descriptions(DescribedSettings) == get_descriptions(RedeclaredSettings) == expected


def test_config_command_prints_resolved_values_and_descriptions(capsys):
    assert main(["config", "exdm_maze", "--config.agent.ddpg.actor_every=3"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert lines["agent.actor_every"].split()[:4] == ["agent.actor_every", "=", "3", "#"]
    assert get_descriptions(DDPG)["actor_every"] in lines["agent.actor_every"]
    assert all(name in lines["reward.name"] for name in registry.REWARDS)


@pytest.mark.parametrize(
    ("name", "unset_key"), [("finetune_diffusion", "pretrained"), ("goal_planner", "dataset")]
)
def test_config_is_described_without_pretrained_or_dataset(name, unset_key):
    values = {setting.key: setting.value for setting in describe_config(name)}
    assert (values[unset_key], values["seeds"]) == (None, (0,))
    assert "reward.name" not in values
