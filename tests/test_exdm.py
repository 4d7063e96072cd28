"""ExDM's reward against closed forms, and the layers that it uses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import exjax
from exjax.diffusion import denoising
from exjax.diffusion.denoising import NoiseSampler, make_antithetic_pairs
from exjax.diffusion.sampler import solve
from exjax.networks import layers
from exjax.networks.score import ScoreNetConfig
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.exdm import ExDM, apply_exponential_transform, score_reward
from exjax.runs.config.loading import with_overrides
from exjax.types import Batch, Spec

MEAN, VARIANCE = np.array([0.5, -1.0]), 0.25
STATES = jnp.array([[0.5, -1.0], [1.0, -0.5], [-0.5, -1.0]])


def predict_gaussian_noise(x_t, t, noise_schedule=denoising.VP_SCHEDULE):
    alpha, sigma = noise_schedule.alpha(t)[..., None], noise_schedule.sigma(t)[..., None]
    return sigma * (x_t - alpha * MEAN) / (alpha**2 * VARIANCE + sigma**2)


def compute_expected_error(state, noising):
    def compute_error(quantile):
        t = float(noising.compute_time(quantile))
        alpha2 = np.exp(-9.95 * t**2 - 0.1 * t)
        variance = alpha2 * VARIANCE + 1 - alpha2
        offset = np.sum((np.asarray(state) - MEAN) ** 2)
        return (2 * (alpha2 * VARIANCE) ** 2 + alpha2 * (1 - alpha2) * offset) / variance**2

    return integrate.quad(compute_error, 0, 1)[0]


def test_schedule_matches_paper_values():
    t = jnp.array([0.001, 0.1, 0.5, 1.0])
    np.testing.assert_allclose(
        denoising.compute_alpha(t), [0.99994503, 0.9467218, 0.28118288, 0.00657159], 1e-5
    )
    np.testing.assert_allclose(
        denoising.compute_sigma(t), [0.01048542, 0.32205254, 0.9596542, 0.99997841], 1e-5
    )


@pytest.mark.parametrize(
    "noising", [NoiseSampler(), NoiseSampler(t_min=0.009, t_max=0.4, spacing="log")]
)
def test_score_reward_matches_gaussian_closed_form(noising):
    key, expected = jax.random.key(0), [compute_expected_error(state, noising) for state in STATES]
    independent = noising.independent(key, 40_000, STATES.shape)
    np.testing.assert_allclose(
        score_reward(predict_gaussian_noise, STATES, *independent), expected, 0.03
    )
    paired = make_antithetic_pairs(*noising.sample_stratified(key, 200, STATES.shape))
    np.testing.assert_allclose(
        score_reward(predict_gaussian_noise, STATES, *paired), expected, 0.02
    )


def test_score_reward_and_solver_use_given_schedule():
    """For N(MEAN, VARIANCE·I) under α = cos 1.5t, which differs from the default at every t > 0."""
    cosine = denoising.NoiseSchedule(lambda t: jnp.cos(1.5 * t), lambda t: jnp.sin(1.5 * t))
    denoiser = functools.partial(predict_gaussian_noise, noise_schedule=cosine)
    noise = np.random.default_rng(0).normal(size=(1, 3, 2)).astype(np.float32)
    alpha, sigma = np.cos(0.75), np.sin(0.75)
    centered = alpha * (STATES - MEAN) + sigma * noise[0]
    expected = np.sum((sigma * centered / (alpha**2 * VARIANCE + sigma**2) - noise[0]) ** 2, -1)
    reward = score_reward(denoiser, STATES, jnp.full((1, 1), 0.5), noise, cosine)
    np.testing.assert_allclose(reward, expected, rtol=1e-4)

    # The exact flow preserves the z-score under each marginal.
    alpha, sigma = np.cos(1.5), np.sin(1.5)
    z_scores = (noise[0] - alpha * MEAN) / np.sqrt(alpha**2 * VARIANCE + sigma**2)
    samples = solve(denoiser, noise[0], 200, schedule=cosine)
    np.testing.assert_allclose(samples, MEAN + VARIANCE**0.5 * z_scores, atol=2e-3)


def test_trained_reward_approaches_closed_form():
    net = ScoreNetConfig(
        width=24, blocks=1, hidden=0, time_width=0, dropout=0.0, prediction_type="noise"
    )
    method = ExDM(
        state_net=net,
        learning_rate=5e-3,
        draws=400,
        antithetic_sampling=True,
        ema_rate=0.02,
        action_score=False,
    )

    def make_batch(states):
        return Batch(states, states, states[:, 0], states[:, 0], states)

    def train_step(state, key):
        data_key, key = jax.random.split(key)
        data = MEAN + VARIANCE**0.5 * jax.random.normal(data_key, (128, 2))
        return method.update(state, make_batch(data), key)

    key = jax.random.key(0)
    state, _ = jax.lax.scan(
        train_step, method.init(key, Spec(2, 2, 50)), jax.random.split(key, 1200)
    )
    expected = [compute_expected_error(state, method.noising) for state in STATES]
    np.testing.assert_allclose(method.reward(state, make_batch(STATES), key), expected, rtol=0.1)


def test_exdm_coverage_exceeds_random_actions(tmp_path):
    """Over three seeds, ExDM's coverage is 0.31 to 0.33, and random actions' is 0.18 to 0.19."""
    loop = {"episode_length": 25, "steps": 20_000, "log_every": 20_000, "updates_per_step": 0.1}
    sizes = {
        **{"batch_size": 32, "inputs.frequencies": 8, "reward.draws": 4},
        **{"agent.actor_width": 32, "agent.critic_width": 32},
        **{"reward.state_net.width": 32, "reward.state_net.blocks": 1},
    }
    coverage = {}
    for name, overrides in {"exdm": sizes, "random": {"reward.name": "random"}}.items():
        config = with_overrides(exjax.load_config("exdm_maze"), loop | overrides)
        (coverage[name],) = exjax.run(config, tmp_path / name, False)["metrics"]["coverage"]
    assert coverage["exdm"] > 1.4 * coverage["random"]


def test_exponential_transform_centers_and_caps():
    reward = apply_exponential_transform(jnp.array([0.0, 1.0, 8.0]), 2.0)
    np.testing.assert_allclose(reward, np.exp([-6.0, -4.0, 3.0]), rtol=1e-5)


def test_paper_config_matches_reference_parameter_counts():
    agent = exjax.make_agent("exdm_maze:paper")
    state = jax.eval_shape(lambda: agent.init(jax.random.key(0), Spec(2, 2, 50)))
    parts = (
        state.learner.actor,
        state.learner.critic,
        state.reward.state_denoiser,
        state.reward.action_denoiser,
    )
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(part.model)) for part in parts]
    frequencies = 32
    assert sizes == [1_056_770, 2_108_418, 1_637_122 + frequencies, 1_637_634 + frequencies]
    assert exjax.make_agent("exdm_maze").reward.action_score is False


def test_fast_layers_match_definitions():
    x = np.linspace(-30, 30, 2001, dtype=np.float32)
    exact = x.astype(float)
    np.testing.assert_allclose(layers.mish(x), exact * np.tanh(np.log1p(np.exp(exact))), 1e-5, 1e-6)
    np.testing.assert_allclose(layers.approximate_sin_2pi(x), np.sin(2 * np.pi * exact), atol=2e-6)
    dropped = layers.apply_dropout(jnp.ones((400, 255)), 0.1, jax.random.key(0))
    assert (np.mean(dropped == 0), dropped.mean()) == pytest.approx((0.1, 1), abs=0.005)


def test_running_moments_match_numpy_without_count_overflow():
    data = np.random.default_rng(0).normal(3, 2, (5, 40, 2)).astype(np.float32)
    moments = RunningStatistics.create((2,))
    for batch in data:
        moments = moments.update(batch)
    np.testing.assert_allclose(moments.mean, data.mean((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, data.var((0, 1)), rtol=1e-5)
    assert moments.replace(batch_count=jnp.int32(2**24)).update(data[0]).batch_count == 2**24 + 1
    assert moments.replace(batch_count=jnp.int32(2**31 - 1)).update(data[0]).batch_count > 0
