"""Residual critics, annealing, and a diffusion policy's evaluation temperature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax.learners.annealing import Annealing
from exjax.learners.ddpg import DDPG
from exjax.learners.diffusion.qsm import QSM
from exjax.learners.iql import IQL
from exjax.learners.sac import SAC
from exjax.networks.model import Network
from exjax.networks.residual import ResidualCritic
from exjax.networks.score import ScoreNetConfig
from exjax.types import Batch
from exjax.utils.prng import make_key

KEY = make_key(0)
RNG = np.random.default_rng(0)
OBS, ACTION = RNG.normal(size=(64, 3)), RNG.uniform(-1, 1, (64, 2))
#: Every step is terminal, so Q equals the reward.
BATCH = Batch(*map(jnp.float32, (OBS, ACTION, OBS[:, 0] * ACTION[:, 0], np.zeros(64), OBS)))


def test_residual_critic_matches_numpy():
    critic = Network.create(ResidualCritic(8, 1, 1), KEY, BATCH.obs, BATCH.action)

    def apply_layer(name, x):
        return x @ np.array(critic.params[name]["kernel"])  # Biases start at 0.

    def apply_layer_norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    x = apply_layer("trunk", OBS) + apply_layer("trunk_action", ACTION)
    x += apply_layer("Dense_1", np.maximum(apply_layer("Dense_0", apply_layer_norm(x)), 0))
    expected = apply_layer("Dense_2", apply_layer_norm(x)).T
    np.testing.assert_allclose(critic(BATCH.obs, BATCH.action), expected, atol=1e-4)
    assert critic(BATCH.obs, jnp.zeros((5, 64, 2))).shape == (1, 5, 64)


@pytest.mark.parametrize("learner_class", [DDPG, SAC])
def test_residual_critic_fits_terminal_rewards(learner_class):
    learner = learner_class(actor_width=4, critic_width=16, critic_blocks=1, learning_rate=5e-3)
    state = jax.lax.fori_loop(
        0, 400, lambda _, state: learner.update(state, BATCH, KEY)[0], learner.init(KEY, 3, 2)
    )
    assert state.critic.model.module == ResidualCritic(16, 2, 1)
    assert jnp.abs(state.critic.model(BATCH.obs, BATCH.action) - BATCH.reward).mean() < 0.05


def test_iql_takes_a_residual_critic():
    assert IQL(width=8, q_blocks=2).init(KEY, 3, 2).q.model.module == ResidualCritic(8, 2, 2)


@pytest.mark.parametrize(("update_count", "factor"), [(0, 1), (50, 0.6), (100, 0.2), (900, 0.2)])
def test_annealing_scales_action_noise_and_step_size(update_count, factor):
    sizes = {"actor_width": 4, "critic_width": 4}
    annealed = DDPG(**sizes, annealing=Annealing(updates=100))
    constant = DDPG(**sizes, noise=0.2 * factor, learning_rate=1e-4 * factor)
    state = constant.init(KEY, 3, 2)
    optimizer_state = state.critic.optimizer_state._replace(count=jnp.int32(update_count))
    state = state.replace(critic=state.critic.replace(optimizer_state=optimizer_state))

    @jax.jit
    def act_and_update(learner):
        updated, _ = learner.update(state, BATCH, KEY)
        return learner.act(state, BATCH.obs, KEY, True), updated.actor.model, updated.critic.model

    leaves = (jax.tree.leaves(act_and_update(learner)) for learner in (annealed, constant))
    for actual, expected in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_evaluation_temperature_applies_only_in_evaluation():
    net = ScoreNetConfig(width=8, blocks=1, prediction_type="velocity")
    learner = QSM(net=net, critic=IQL(width=4), sampler_steps=3, evaluation_temperature=0.0)
    state, obs = learner.init(KEY, 3, 2), jnp.zeros((16, 3))
    assert np.ptp(learner.act(state, obs, KEY, False), axis=0).max() < 1e-6
    assert np.ptp(learner.act(state, obs, KEY, True), axis=0).min() > 0.1
