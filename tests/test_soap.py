"""The SOAP optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from exjax.learners.ddpg import DDPG
from exjax.learners.iql import IQL
from exjax.learners.sac import SAC
from exjax.networks.model import TrainState
from exjax.networks.overrides import apply_overrides
from exjax.networks.soap import BASIS_PERIOD, MAX_INPUT_SIZE, SOAPState, scale_by_soap
from exjax.utils.prng import make_key

KEY = make_key(0)


def compute_directions(optimizer, gradients):
    def update(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    state = optimizer.init(jax.tree.map(lambda x: x[0], gradients))
    return jax.lax.scan(update, state, gradients)[1]


def draw_gradients(shape, seed=0):
    """Returns gradients whose rows are correlated, with well separated eigenvalues."""
    rng, size = np.random.default_rng(seed), shape[0]
    mixing = np.linalg.qr(rng.normal(size=(size, size)))[0] * np.geomspace(1, 0.05, size)
    return np.float32(mixing @ rng.normal(size=(2 * BASIS_PERIOD + 20, *shape)))


def test_directions_match_numpy():
    gradients = draw_gradients((3, 5))
    mu, nu, covariance, basis, expected = np.zeros((3, 5)), np.zeros((3, 5)), 0, np.eye(3), []
    for step, g in enumerate(np.float64(gradients), 1):
        if step % 4 == 0:
            covariance = 0.95 * covariance + 0.05 * g @ g.T
        if step % 100 == 0:
            previous, basis = basis, np.linalg.eigh(covariance)[1]
            nu = (basis.T @ previous) ** 2 @ nu
        mu, nu = 0.9 * mu + 0.1 * g, 0.99 * nu + 0.01 * (basis.T @ g) ** 2
        expected.append(basis @ (basis.T @ mu / (1 - 0.9**step) / np.sqrt(nu / (1 - 0.99**step))))
    np.testing.assert_allclose(compute_directions(scale_by_soap(), gradients), expected, atol=1e-3)


def test_vectors_and_wide_layers_get_adams_direction():
    rng = np.random.default_rng(0)
    shapes = [(), (4,), (2, 3, 4), (MAX_INPUT_SIZE + 1, 1)]
    gradients = [np.float32(rng.normal(size=(BASIS_PERIOD + 5, *shape))) for shape in shapes]
    actual = compute_directions(scale_by_soap(), gradients)
    expected = compute_directions(optax.scale_by_adam(b2=0.99), gradients)
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-6)


def test_mapped_seeds_equal_single_ones_and_nan_stays_in_its_seed():
    gradients = np.stack([draw_gradients((3, 5), seed) for seed in range(2)])
    gradients[1, 3] = np.nan
    mapped = jax.vmap(lambda g: compute_directions(scale_by_soap(), g))(gradients)
    expected = compute_directions(scale_by_soap(), gradients[0])
    np.testing.assert_allclose(mapped[0], expected, atol=1e-3)
    assert np.isnan(mapped[1, -1]).all()


def test_soap_fits_correlated_inputs_faster_than_adam():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    x = np.float32(rng.normal(size=(256, 16)) * np.geomspace(1, 0.01, 16) @ rotation)
    solution = np.float32(rng.normal(size=(16, 64)))

    def compute_weight_error(optimizer):
        def update(_, state):
            return state.minimize_loss(lambda w: jnp.mean((x @ (w - solution)) ** 2), 0.01)[0]

        state = jax.lax.fori_loop(0, 1600, update, TrainState.create(0 * solution, optimizer))
        return jnp.mean((state.model - solution) ** 2)

    assert compute_weight_error("soap") < compute_weight_error("adam") / 10


@pytest.mark.parametrize("learner_class", [DDPG, SAC])
def test_critic_keeps_soap_through_inheritance_and_other_overrides(learner_class):
    sizes = {"actor_width": 4, "critic_width": 4}
    learner = learner_class(**sizes, critic_optimizer="soap")

    def create_state():
        state = apply_overrides(learner.init(KEY, 3, 2), KEY, {}, {"actor": optax.sgd(0.1)})
        return learner.inherit(state, learner_class(**sizes).init(KEY, 3, 2), "whole")

    assert isinstance(jax.eval_shape(create_state).critic.optimizer_state, SOAPState)


def test_iql_uses_soap_for_both_networks():
    state = jax.eval_shape(lambda: IQL(width=4, optimizer="soap").init(KEY, 3, 2))
    assert isinstance(state.q.optimizer_state, SOAPState)
    assert isinstance(state.value.optimizer_state, SOAPState)
