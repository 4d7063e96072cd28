"""Flax modules and optax optimizers of the user's own, in built-in agents."""

import re
import shlex

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    GOAL_MAZE,
    ROOT,
    assert_identical,
    format_flags,
    load_loop_state,
    make_finetuning_config,
    make_small_config,
)
from test_agent_interface import CONFIGS, SPEC

import exjax
from exjax.cli import main
from exjax.networks.model import Network, TrainState
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.overrides import find_networks, find_train_states
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.runs.train_function import make_train

KEY = jax.random.key(0)
DOCS = (ROOT / "docs" / "custom-networks.md").read_text()


class Linear(nn.Module):
    size: int = 2

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.size)(obs)


class LinearCritic(nn.Module):
    head_count: int = 2

    @nn.compact
    def __call__(self, obs, action):
        hidden = nn.Dense(4, name="trunk")(jnp.concatenate([obs, action], -1))
        return nn.Dense(self.head_count)(hidden).T


class LinearDenoiser(nn.Module):
    @nn.compact
    def __call__(self, x_t, t, condition=None, key=None):
        return nn.Dense(x_t.shape[-1])(x_t)


class Wrapper(nn.Module):
    inner: nn.Module

    def __call__(self, *inputs, **options):
        return self.inner(*inputs, **options)


def create_optimizer():
    return optax.sgd(1e-2, momentum=0.9)


def get_state_shapes(config):
    return jax.eval_shape(lambda: exjax.make_agent(config).init(KEY, SPEC))


def list_networks(state):
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, Network))
    return [node for node in nodes if isinstance(node, Network)]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_network_and_optimizer_is_replaced_with_its_copies(name):
    experiment, overrides = build_experiment(CONFIGS[name]), {}

    def collect_overrides():
        state = experiment.agent.init(KEY, experiment.env.spec)
        overrides["networks"] = {k: Wrapper(v.module) for k, v in find_networks(state).items()}
        overrides["optimizers"] = dict.fromkeys(find_train_states(state), create_optimizer)

    jax.eval_shape(collect_overrides)
    state = build_experiment(
        with_overrides(CONFIGS[name], overrides)
    ).shapes.agent  # Traces an update.
    assert {type(network.module) for network in list_networks(state)} == {Wrapper}
    assert not any(
        ".optimizer_state.mu" in jax.tree_util.keystr(p)
        for p, _ in jax.tree.leaves_with_path(state)
    )


def test_override_replaces_only_named_network_and_its_target():
    config = make_small_config(agent__name="sac")
    custom = with_overrides(config, {"networks.critic": LinearCritic(), "agent.critic_heads": 2})
    old, new = (exjax.make_agent(variant).init(KEY, SPEC) for variant in (config, custom))
    assert new.learner.critic.model.module == new.learner.target.module == LinearCritic()
    assert_identical(new.learner.critic.model, new.learner.target)
    assert_identical((old.learner.policy, old.reward), (new.learner.policy, new.reward))


def test_custom_optimizer_ignores_learning_rate_and_skips_frozen_arrays():
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))
    train_state = TrainState.create(
        {"trained": jnp.float32(2), "frozen": jnp.float32(3)}, optimizer
    )

    def compute_loss(model):
        return model["trained"] ** 2

    for result, _ in (
        train_state.minimize_loss(compute_loss, 7.0),
        AdamWConfig().minimize_loss(train_state, compute_loss, 10),
    ):
        assert result.model == pytest.approx({"trained": 2 - 0.1 * (4 + 1), "frozen": 3})
        assert result.steps == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"networks.policy": Linear()},
            "networks.policy; choose from actor, critic, reward.state_denoiser",
        ),
        ({"optimizers.target": optax.sgd(1)}, "optimizers.target; choose from actor, critic"),
        ({"networks.actor": Linear(3)}, r"Linear returns shape \(1, 3\) .*; expected \(1, 2\)"),
        ({"networks.critic": Linear()}, "networks.critic: Linear failed on inputs of shape"),
        (
            {"networks.reward.state_denoiser": LinearCritic()},
            "unexpected keyword argument 'condition'",
        ),
        ({"networks.actor": nn.BatchNorm(True)}, "batch_stats.*expected only 'params'"),
        ({"networks.actor": optax.sgd(1)}, "expected a flax.linen.Module"),
        ({"optimizers.actor": Linear()}, "expected an optax.GradientTransformation"),
        ({"optimizers.actor.name": "optax:sgd"}, "failed with no arguments.*learning_rate"),
        ({"networks.actor": "parts.py:Actor"}, "expected PATH.name="),
        ({"networks.actor.name": "missing.py:Actor"}, "no such file"),
        ({"networks": 3}, "a group of settings"),
    ],
)
def test_invalid_override_raises_one_line_error(overrides, message):
    with pytest.raises(exjax.InputError, match=message) as error:
        get_state_shapes(make_small_config(**overrides))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"networks.actor": Linear()}, "networks.actor is a Python object.*networks.actor.name"),
        ({"networks.actro.name": f"{__file__}:Linear"}, "unknown path networks.actro"),
    ],
)
def test_rejected_run_creates_no_workdir(overrides, message, tmp_path):
    with pytest.raises(exjax.InputError, match=message):
        exjax.run(make_small_config(**overrides), tmp_path / "run", False)
    assert not (tmp_path / "run").exists()


def test_lsd_has_no_replaceable_reward_network():
    with pytest.raises(exjax.InputError, match=r"(?m)choose from actor, critic$"):
        get_state_shapes(make_small_config(reward__name="lsd", networks__reward__phi=Linear(16)))


def test_make_train_uses_the_optimizer():
    config = make_small_config(
        steps=200, networks__actor=Linear(), optimizers__actor=optax.scale(jnp.nan)
    )
    state, _ = jax.jit(make_train(config))(KEY)
    assert np.isnan(state.agent.learner.actor.model.params["Dense_0"]["bias"]).all()


def test_documented_examples_run(tmp_path, monkeypatch):
    (code,), (command,) = (
        re.findall(f"```{kind}\n(.*?)```", DOCS, re.S) for kind in ("python", "bash")
    )
    exec(code, {"__name__": __name__})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(code.partition("config =")[0])
    assert main([*shlex.split(command)[1:], *format_flags(steps=200)]) == 0
    monkeypatch.chdir(ROOT)
    learner = exjax.load(tmp_path / "runs" / "custom").state.learner
    assert type(learner.actor.model.module).__name__ == "Actor"
    assert isinstance(learner.critic.optimizer, optax.GradientTransformation)
    assert learner.critic.steps > 0


CUSTOM = {
    "networks.actor.name": f"{__file__}:Linear",
    "networks.critic.name": f"{__file__}:LinearCritic",
    "networks.reward.state_denoiser.name": f"{__file__}:LinearDenoiser",
    "networks.reward.action_denoiser.name": f"{__file__}:LinearDenoiser",
    "optimizers.actor.name": f"{__file__}:create_optimizer",
}


def create_custom_config(**overrides):
    settings = {"env": GOAL_MAZE, "snapshots": 200, "agent.critic_heads": 2}
    return make_small_config("exdm_urlb", **CUSTOM | settings | overrides)


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("custom")
    exjax.run(create_custom_config(), workdir, False)
    return workdir


def test_run_with_overrides_resumes_exactly(custom_run, tmp_path):
    for steps in (200, 400):
        exjax.run(create_custom_config(steps=steps), tmp_path, False)
    assert_identical(load_loop_state(tmp_path, 0), load_loop_state(custom_run, 0))


def test_fine_tuning_inherits_modules_and_has_its_own_optimizers(custom_run, tmp_path):
    settings = {"optimizers.actor.name": "optax:set_to_zero", "pretrained_step": 200, "steps": 200}
    exjax.run(make_finetuning_config("finetune", custom_run, **settings), tmp_path, False)
    new = exjax.load(tmp_path).state.learner
    old = PretrainedCheckpoint(str(custom_run), 200).load(0).learner
    assert new.actor.steps > 0
    assert_identical(new.actor.model, old.actor.model)
    assert type(new.target.module).__name__ == "LinearCritic"


def test_diffusion_fine_tuning_inherits_the_policy_module(custom_run):
    settings = {"optimizers.policy": create_optimizer()}
    experiment = build_experiment(
        make_finetuning_config("finetune_diffusion", custom_run, **settings)
    )
    state, snapshot = experiment.shapes.agent, PretrainedCheckpoint(str(custom_run), 200).load(0)
    assert type(state.learner.guide.prior.module).__name__ == "LinearDenoiser"
    assert jax.eval_shape(experiment.agent.inherit, state, snapshot) == state


def test_fine_tuning_rejects_a_module_that_was_not_pretrained(pretrained):
    experiment = build_experiment(
        make_finetuning_config("finetune", pretrained, **{"networks.actor": Linear()})
    )
    with pytest.raises(exjax.InputError, match=r"networks\.actor is a Linear that differs"):
        experiment.agent.inherit(
            experiment.shapes.agent, PretrainedCheckpoint(str(pretrained), 200).load(0)
        )
