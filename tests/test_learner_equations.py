"""The learners' equations against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from exjax.agents.metra import compute_metra_encoder_loss
from exjax.diffusion.denoising import NoiseSchedule
from exjax.learners import cep, iql, sac
from exjax.learners.offline import compute_weighted_bc_loss
from exjax.learners.temporal_distance import TemporalDistanceEncoder, compute_tldr_encoder_loss
from exjax.types import Batch

KEY = jax.random.key(0)


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def sample_squashed(outputs, noise):
    mean, log_std = np.split(np.float64(outputs), 2, axis=-1)
    raw = mean + np.exp(log_std) * noise
    log_prob = stats.norm.logpdf(raw, mean, np.exp(log_std)) + 2 * np.log(np.cosh(raw))
    return np.float32(np.tanh(raw)), log_prob.sum(-1)


def test_sac_update_has_the_entropy_term_in_its_target_and_actor_loss():
    learner = sac.SAC(actor_width=4, critic_width=4, temperature=0.7, learning_rate=0.01)
    obs, action, next_obs = sample_normal(3, 6, 2)
    batch = Batch(obs, action, obs[:, 0], np.float32([0.9, 0.9, 0, 0.5, 0.9, 0]), next_obs)
    old = jax.jit(lambda: learner.init(KEY, 2, 2))()
    new, metrics = jax.jit(learner.update)(old, batch, KEY)
    noise, actor = np.asarray(jax.random.normal(KEY, (2, 6, 2))), old.policy.actor.train_state.model

    next_action, log_prob = sample_squashed(actor(next_obs), noise[0])
    value = np.min(old.target(next_obs, next_action), 0) - 0.7 * log_prob
    errors = old.critic.model(obs, action) - (batch.reward + batch.discount * value)
    assert metrics["critic_loss"] == pytest.approx(
        float(np.square(errors).mean(1).sum() / 2), rel=1e-3
    )

    action, log_prob = sample_squashed(actor(obs), noise[1])
    expected = np.mean(0.7 * log_prob - np.asarray(new.critic.model(obs, action)).min(0))
    assert metrics["actor_loss"] == pytest.approx(expected, rel=1e-3)
    assert metrics["entropy"] == pytest.approx(-log_prob.mean(), rel=1e-3)
    # The entropy is above its target, and Adam's first step has the length of the learning rate.
    assert new.policy.temperature == pytest.approx(0.7 * np.exp(-0.01), rel=1e-5)


@pytest.mark.parametrize(("step_length", "sign"), [(20.0, 1), (0.0, -1)])
def test_tldr_dual_steps_are_adam_on_the_slack(step_length, sign):
    encoder = TemporalDistanceEncoder(
        width=8, slack=0.5, initial_lagrange_multiplier=3.0, multiplier_learning_rate=0.1
    )
    obs, direction = sample_normal(2, 6, 2)
    next_obs, state = obs + step_length * direction, jax.jit(lambda: encoder.init(KEY, 2))()
    update = jax.jit(TemporalDistanceEncoder.update)
    expected = np.log(3)
    first_moment = 0
    second_moment = 0
    for step in (1, 2, 3):
        change = np.subtract(*(encoder.encode_states(state, x) for x in (next_obs, obs)))
        slack = np.minimum(0.5, 1 - np.square(change).sum(1) / 4).mean()
        first_moment, second_moment = (
            0.9 * first_moment + 0.1 * slack,
            0.999 * second_moment + 0.001 * slack**2,
        )
        expected -= (
            0.1 * first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.999**step))
        )
        state, metrics = update(encoder, state, obs, next_obs)
        assert metrics["step_slack"] == pytest.approx(slack, rel=1e-4)
        assert state.log_multiplier.model == pytest.approx(expected, rel=1e-4)
    assert np.sign(state.log_multiplier.model - np.log(3)) == sign


def test_encoder_losses_match_numpy():
    phi, next_phi, skill = sample_normal(3, 6, 4)
    slack = np.minimum(0.1, 1 - np.square(next_phi - phi).sum(1) / 4).mean()
    distance = np.linalg.norm(phi - next_phi[[5, 0, 1, 2, 3, 4]], axis=1)
    spread = np.mean(2 * np.log1p(np.exp((5 - distance) / 2)))
    tldr = compute_tldr_encoder_loss(phi, next_phi, 3.0, 0.1, 5.0, 2.0)
    np.testing.assert_allclose(tldr, [spread - 3 * slack, slack], rtol=1e-5)
    metra = compute_metra_encoder_loss(phi, next_phi, 3.0, 0.1, skill)
    np.testing.assert_allclose(metra[0], -np.vdot(next_phi - phi, skill) / 6 - 3 * slack, rtol=1e-5)


def test_iql_losses_match_closed_form():
    q, value = jnp.array([[1.0, 4.0], [3.0, 2.0]]), jnp.array([3.0, 1.0])
    assert iql.compute_iql_value_loss(value, q, 0.7) == pytest.approx((0.3 * 4 + 0.7 * 1) / 2)
    reward, discount = jnp.array([0.5, 1.0]), jnp.array([0.5, 0.0])
    assert iql.compute_iql_critic_loss(q, reward, discount, value) == (1 + 9 + 1 + 1) / 4


def test_cep_uses_the_given_schedule():
    schedule = NoiseSchedule(alpha=lambda t: 1 - t, sigma=lambda t: t)
    support, noise, logits = sample_normal(3, 4, 5, 1)
    t, logits = jnp.full(5, 0.25), logits[..., 0]
    noised = 0.75 * support + 0.25 * noise

    def compute_energy(action, t):
        return 3 * action[..., 0]

    def predict_zero(action, t):
        return 0 * action

    terms = special.softmax(logits, 0) * special.log_softmax(3 * noised[..., 0], 0)
    loss = cep.cep_loss(compute_energy, support, logits, t, noise, schedule)
    assert loss == pytest.approx(-terms.sum(0).mean(), rel=1e-5)
    np.testing.assert_allclose(
        cep.guided(predict_zero, compute_energy, 2.0, schedule)(support[0], t), -1.5
    )
    loss = cep.distillation_loss(lambda a, t: a, predict_zero, support[0], t, noise[0], schedule)
    assert loss == pytest.approx(np.square(noised[0]).mean(), rel=1e-5)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda row, column: iql.compute_iql_value_loss(column, row[None], 0.7),
        lambda row, column: iql.compute_iql_critic_loss(row[None], row, column, row),
        lambda row, column: sac.compute_sac_target(row, row, row[None], column, 0.1),
        lambda row, column: compute_weighted_bc_loss(column, column, column, 1.0),
        lambda row, column: compute_tldr_encoder_loss(row, row, 1.0),
    ],
)
def test_equation_rejects_shape_that_would_broadcast(compute_loss):
    with pytest.raises(AssertionError, match="Chex"):
        compute_loss(jnp.ones(3), jnp.ones((3, 1)))
