"""Scheduled AdamW against its equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from exjax.networks.model import Network, TrainState
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.score import ScoreNet, ScoreNetConfig


def test_steps_match_adamw_with_traced_hyperparameters():
    adamw = AdamWConfig(
        learning_rate=0.1,
        warmup=0.25,
        final_learning_rate_fraction=0.1,
        weight_decay=0.5,
        max_gradient_norm=2.0,
    )
    step = jax.jit(
        lambda config, train_state: config.minimize_loss(
            train_state, lambda x: jnp.sum(x**2) / 2, 10
        )[0]
    )
    expected, first_moment, second_moment = np.array([1.0, -2.0]), 0, 0
    train_state = TrainState.create(jnp.float32(expected))
    for count in range(1, 11):
        cosine = (1 + np.cos(np.pi * max(count - 3.5, 0) / 7.5)) / 2
        rate = 0.1 * (count / 2.5 if count < 2.5 else 0.1 + 0.9 * cosine)
        gradient = expected * min(1, 2 / np.linalg.norm(expected))
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        scale = np.sqrt(second_moment / (1 - 0.999**count)) + 1e-8
        expected = expected - rate * (first_moment / (1 - 0.9**count) / scale + 0.5 * expected)
        train_state = step(adamw, train_state)
        np.testing.assert_allclose(train_state.model, expected, rtol=1e-4)
    assert train_state.steps == 10


def test_weight_decay_skips_exactly_the_parameters_without_a_gradient():
    inputs = jnp.ones(2), jnp.float32(0.5), jnp.ones(3)
    module = ScoreNet(ScoreNetConfig(width=4, blocks=1, frequencies=2))
    network = jax.eval_shape(lambda: Network.create(module, jax.random.key(0), *inputs))
    rng = np.random.default_rng(0)
    network = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f"), network)

    @jax.jit
    def compute_step(network):
        adamw = AdamWConfig(learning_rate=0.1, weight_decay=1.0)
        decayed, _ = adamw.minimize_loss(TrainState.create(network), lambda _: jnp.float32(0), 10)
        return decayed.model, jax.grad(lambda net: net(*inputs).sum())(network)

    factors = []
    for before, after, gradient in zip(
        *map(jax.tree.leaves, (network, *compute_step(network))), strict=True
    ):
        factors.append(0.9 if gradient.any() else 1)
        np.testing.assert_allclose(after, factors[-1] * before, rtol=1e-6)
    assert factors.count(1) == 2
