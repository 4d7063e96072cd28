"""SAGE's gate, feasibility test, encoder and latent dynamics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from exjax.networks.model import TrainState
from exjax.networks.transformer import Attention, TransformerConfig
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.sage import energy, feasibility, gate, jepa, predictor

KEY = jax.random.key(0)
NET_CONFIG = TransformerConfig(width=8, depth=1, heads=2, expansion=1)
choose = jax.jit(gate.choose)


@given(st.integers(0, 10**6), st.integers(1, 100), st.sampled_from([0.0, 0.1, 3.0]))
def test_gate_filters_by_energy_then_maximizes_penalized_score(seed, percent, penalty):
    scores, energies = np.random.default_rng(seed).normal(size=(2, 50))
    kept_indices = np.argsort(energies)[: math.ceil(percent / 2)]
    best = max(kept_indices, key=lambda plan: scores[plan] - penalty * energies[plan])
    assert choose(scores, energies, percent / 100, penalty) == best


def test_gate_supports_batches_and_skips_nan():
    scores = jnp.array([[jnp.nan, 1, 2], [9, 1, 2]])
    energies = jnp.array([[0.0, 0, 0], [jnp.nan, 0, 0]])
    assert gate.choose(scores, energies, keep=1.0).tolist() == [2, 2]


def test_auroc_matches_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    positive, negative = rng.integers(2, 9, (30, 4)), rng.integers(0, 7, (30, 4))
    mask = rng.random((30, 4)) < 0.5
    u = scipy.stats.mannwhitneyu(positive[mask], negative[mask]).statistic
    auroc = feasibility.compute_auroc(jnp.float32(positive), jnp.float32(negative), mask)
    assert float(auroc) == pytest.approx(u / mask.sum() ** 2)


def test_swap_changes_four_consecutive_actions_and_true_dynamics_detects_it():
    actions = jax.random.uniform(KEY, (100, 16, 1), minval=-1)
    clean = feasibility.Windows(jnp.cumsum(jnp.pad(actions, ((0, 0), (1, 0), (0, 0))), 1), actions)
    swap = feasibility.perturb_windows(clean, jnp.roll(actions, 1, axis=0), jax.random.key(1))[
        "swap"
    ]
    changed = np.asarray(swap.windows.actions != actions)[..., 0]
    np.testing.assert_array_equal(changed, swap.changed)
    assert {tuple(np.diff(np.flatnonzero(row))) for row in changed} == {(1, 1, 1)}
    assert set(changed.argmax(1)) == set(range(13))

    def compute_true_errors(windows):
        return jnp.abs(jnp.diff(windows.states, axis=1) - windows.actions)[..., 0]

    assert feasibility.compute_corruption_auroc(compute_true_errors, clean, swap) == pytest.approx(
        1
    )
    assert feasibility.compute_corruption_auroc(
        lambda w: w.states[:, 1:, 0], clean, swap
    ) == pytest.approx(0.5)


def test_feasibility_aurocs_separate_true_from_action_independent_dynamics():
    actions = jax.random.uniform(KEY, (20, 6, 1), minval=-1)
    clean = feasibility.Windows(jnp.cumsum(jnp.pad(actions, ((0, 0), (1, 0), (0, 0))), 1), actions)

    def make_dynamics_state(f):
        return predictor.LatentDynamicsState(
            TrainState(f, None), RunningStatistics.create(), RunningStatistics.create()
        )

    baselines = energy.BaselineModels(
        jnp.asarray, make_dynamics_state(lambda z, a: z), TrainState(lambda s, a: a, None)
    )
    state = energy.EnergyState(
        jepa.JEPAState(None, jnp.asarray), make_dynamics_state(jnp.add), baselines
    )
    donor_actions = jnp.roll(actions, 1, axis=0)
    aurocs = jax.jit(lambda: energy.Energy().test(state, jnp.asarray, clean, donor_actions, KEY))()
    detected = ["auroc", "auroc_action_noise", "auroc_displaced", "auroc_state_forward"]
    expected = dict.fromkeys(detected, 1) | {"auroc_random_latent": 0.5}
    assert jax.tree.map(float, aurocs) == pytest.approx(expected)


def test_jepa_loss_matches_numpy():
    *views, y = np.random.default_rng(0).normal(1, 2, size=(3, 30, 6))
    expected = []
    for p in views:
        cosine = np.sum(p * y, 1) / np.linalg.norm(p, axis=1) / np.linalg.norm(y, axis=1)
        covariance = np.cov(p.T)
        expected.append(
            np.mean(2 - 2 * cosine) / 6
            + np.mean((np.sqrt(np.diag(covariance) + 1e-4) - 1) ** 2)
            + 0.1 * (np.sum(covariance**2) - np.sum(np.diag(covariance) ** 2)) / 36
            + 0.05 * (np.mean(p**2) - 1) ** 2
        )
    loss = jepa.compute_jepa_loss(jnp.array(views).reshape(2, 10, 3, 6), y.reshape(10, 3, 6))
    assert float(loss) == pytest.approx(np.mean(expected), 1e-5)


def test_mask_context_zeroes_three_entries_and_one_step():
    masked = np.asarray(jepa.JEPA().mask_context(jnp.ones((20, 16, 11)), KEY))
    assert set((masked.max(1) == 0).sum(1)) == {3}
    assert set((masked.max(2) == 0).sum(1)) == {1}
    assert set(masked.sum((1, 2))) == {15 * 8}


def test_teacher_is_moving_average_of_student():
    model = jepa.JEPA(width=8, net=NET_CONFIG, first_momentum=0.5, last_momentum=0.9)
    state, states = jax.jit(model.init)(KEY, jnp.zeros(3)), jax.random.normal(KEY, (4, 21, 3))
    after, _ = jax.jit(lambda s: model.update(s, lambda x: x, states, KEY, total_steps=2))(state)
    old, new, student = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(network)])
        for network in (state.teacher, after.teacher, after.student.model.encoder)
    )
    assert np.abs(student - old).max() > 1e-5
    np.testing.assert_allclose(new - old, 0.3 * (student - old), atol=5e-7)


def test_inactive_stage_loss_is_nan():
    model = energy.Energy(
        encoder=jepa.JEPA(width=8, net=NET_CONFIG, window=2, max_target_offset=1, targets=1),
        predictor=predictor.LatentDynamicsLearner(net=NET_CONFIG, window=1, rollout_steps=1),
        baselines=False,
    )
    states = jax.random.normal(KEY, (4, 3, 2))
    batch = states, feasibility.Windows(states[:, :2], states[:, :1])

    @jax.jit
    def compute_losses():
        def update(state, _):
            return model.update(state, lambda x: x, batch, KEY, total=5)

        return jax.lax.scan(update, model.init(KEY, 2, 2, lambda x: x), length=3)[1]

    losses = compute_losses()
    assert np.isnan(losses["jepa_loss"]).tolist() == [False, True, True]
    assert np.isnan(losses["predictor_loss"]).tolist() == [True, False, True]


def test_latent_dynamics_losses_and_gradient_match_closed_form():
    """With f(z, a) = w·z + a, four steps from z = 1 under a = 0 end at w⁴."""
    latents, actions = jnp.ones((2, 7, 1)), jnp.zeros((2, 6, 1))

    def make_dynamics(w):
        return lambda z, a: w * z + a

    np.testing.assert_allclose(predictor.step_errors(make_dynamics(1.5), latents, actions), 0.5)
    rollout = jax.value_and_grad(
        lambda w: predictor.rollout_loss(make_dynamics(w), latents, actions, 4)
    )
    assert rollout(2.0) == (2**4 - 1, 4 * 2**3)
    for action_error, loss in [(0.03, 0.07), (0.5, 0)]:
        actual = predictor.mismatch_loss(make_dynamics(1.0), latents, actions + action_error, 0.1)
        assert float(actual) == pytest.approx(loss, abs=1e-6)
    total_loss = predictor.compute_latent_dynamics_loss(
        make_dynamics(2.0), latents, actions, actions + 0.5, 4, 0.1, 3.0, margin=2.0
    )
    assert float(total_loss) == pytest.approx(1 + 0.1 * (2**4 - 1) + 3 * (2 - 1.5))


def test_latent_dynamics_is_causal():
    f = jax.jit(predictor.LatentDynamicsLearner(net=NET_CONFIG).init, static_argnums=(1, 2))(
        KEY, 4, 2
    ).train_state.model
    latents, actions = jax.random.normal(KEY, (6, 4)), jax.random.normal(KEY, (6, 2))
    for jacobian in jax.jit(jax.jacfwd(f.__call__, (0, 1)))(latents, actions):
        np.testing.assert_array_equal(np.abs(jacobian).sum((1, 3)) > 0, np.tri(6))


def test_attention_matches_jax_reference():
    x = jax.random.normal(KEY, (3, 5, 8))
    output, variables = Attention(heads=2).init_with_output(KEY, x)
    qkv_kernel, output_kernel = (variables["params"][f"Dense_{i}"]["kernel"] for i in range(2))
    parts = [part.reshape(3, 5, 2, 4) for part in jnp.split(x @ qkv_kernel, 3, axis=-1)]
    expected = jax.nn.dot_product_attention(*parts).reshape(x.shape) @ output_kernel
    np.testing.assert_allclose(output, expected, atol=1e-5)
