"""The tuned offline defaults do not depend on the units of observations or rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_datasets import make_counting_table

import exjax
from exjax.data import loading
from exjax.preprocessing.observations import DatasetPreprocessor, ObservationPreprocessor
from exjax.training.offline import annotate_dataset
from exjax.types import Batch, Spec

KEY, SPEC = jax.random.key(0), Spec(3, 2, 100)
RNG = np.random.default_rng(0)
#: A slow entry, a fast one, and a constant one.
OBS = np.stack([np.sin(np.arange(4097) / 30), RNG.normal(size=4097), np.full(4097, 0.7)], 1)


def fit_inputs(inputs, obs):
    state, obs = inputs.init(KEY, SPEC), jnp.float32(obs)
    for start in range(4):
        batch = Batch(obs[start:-1:4], None, None, None, obs[start + 1 :: 4], {})
        state = inputs.update(state, batch)
    return state


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e-12, 0), (1e6, 0), (1, 1e5)])
def test_running_statistics_standardize_any_scale(scale, offset):
    inputs = ObservationPreprocessor(standardize=True, scale_invariant=True, favour_slow=True)
    obs = OBS * [scale, 1, scale] + offset
    state, expected_state = fit_inputs(inputs, obs), fit_inputs(inputs, OBS)
    scaled = inputs.scale(state, jnp.float32(obs))
    expected = (OBS[:, :2] - OBS[:, :2].mean(0)) / OBS[:, :2].std(0)
    np.testing.assert_allclose(scaled[:, :2], expected, atol=0.03)
    np.testing.assert_allclose(
        state.slow_feature_weights, expected_state.slow_feature_weights, atol=0.01
    )
    # A constant entry has no effect, even if it differs at test time.
    assert inputs.scale(state, jnp.float32(obs[0] + 1))[2] == 0


def test_denormalization_inverts_scaling():
    inputs, obs = DatasetPreprocessor(scale_invariant=True), jnp.float32(1e-6 * OBS)
    state = fit_inputs(inputs, obs)
    restored = inputs.denormalize_observations(state, inputs.scale(state, obs))
    np.testing.assert_allclose(restored, obs, atol=1e-11)


@pytest.mark.parametrize("rewards", [np.sin(np.arange(45.0)), np.ones(45)])
def test_offline_defaults_give_equal_batches_in_any_units(rewards):
    agent, table = exjax.make_agent("offline"), make_counting_table() | {"rewards": rewards}

    @jax.jit
    def prepare_batch(data):
        inputs = agent.inputs.fitted(agent.inputs.init(KEY, SPEC), data.buffer)
        batch = agent.inputs.scale_batch(inputs, agent.sample(data, KEY))
        _, batch = agent.task_reward.scale_rewards(agent.task_reward.init(), batch)
        return jnp.column_stack([batch.obs, batch.reward])

    def load_batch(scale):
        names = "observations", "next_observations", "rewards"
        buffer = loading.load_table(table | {n: scale * table[n] for n in names}, "table", None)
        return prepare_batch(annotate_dataset(agent, buffer, SPEC))

    for scale in (1e-9, 1e6):
        np.testing.assert_allclose(load_batch(scale), load_batch(1), atol=1e-3)


def test_iql_policy_loss_ignores_scale_of_advantages():
    learner = exjax.make_agent("offline").learner
    state = learner.init(KEY, 3, 2)
    obs, action = jnp.float32(OBS[:64]), jnp.float32(RNG.uniform(-1, 1, (64, 2)))
    batch = Batch(obs, action, jnp.zeros(64), jnp.zeros(64), obs, {})

    @jax.jit
    def compute_loss(scale):
        def scale_output_layer(network):
            return jax.tree.map(lambda x: scale * x if x.shape[-1] == 1 else x, network)

        value = state.critics.value.replace(model=scale_output_layer(state.critics.value.model))
        critics = state.critics.replace(
            target=scale_output_layer(state.critics.target), value=value
        )
        return learner.update(state.replace(critics=critics), batch, KEY)[1]["policy_loss"]

    np.testing.assert_allclose(compute_loss(0.01), compute_loss(100.0), rtol=1e-3)
