"""Each baseline reward against a NumPy oracle that follows its paper."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_small_config, slow
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, softmax

import exjax
from exjax import testing
from exjax.data.buffer import BufferIndex
from exjax.learners.base import InitOptions
from exjax.networks.model import Network
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards import lsd
from exjax.rewards.base import Reward, get_uniform_batch
from exjax.rewards.knn import compute_knn_distances
from exjax.rewards.skills import Skills
from exjax.training import liveness
from exjax.training.online import OnlineLoop, OnlineLoopConfig
from exjax.utils import registry

KEY = jax.random.key(3)
SMALL_SETTINGS = {
    "width": 6,
    "features": 5,
    "skill_size": 3,
    "neighbours": 4,
    "code_size": 2,
    "vae_width": 6,
}
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)
norm = functools.partial(np.linalg.norm, axis=-1)


def make_small_reward(name, **overrides):
    shared = {f"reward__shared__{key}": value for key, value in SMALL_SETTINGS.items()}
    return exjax.make_agent(make_small_config(reward__name=name, **shared | overrides)).reward


def make_trained_reward(name):
    """Returns the method, its state after one update, and a uniform batch."""
    method = make_small_reward(name)
    state, batch = testing.create_example(method)
    updated_state, _ = jax.jit(method.update)(state.reward, get_uniform_batch(batch), KEY)
    return method, updated_state, jax.device_get(get_uniform_batch(batch))


def assert_reward_and_loss(method, state, batch, reward, loss=None):
    assert_close(jax.jit(method.reward)(state, batch, KEY), reward)
    if loss is not None:
        assert_close(jax.jit(method.update)(state, batch, KEY)[1]["reward_loss"], loss)


def apply_dense(layer, x):
    return x @ np.asarray(layer["kernel"], float) + np.asarray(layer.get("bias", 0))


def apply_mlp(net, *inputs):
    params, x = getattr(net, "params", net), np.concatenate(inputs, -1)
    for index in range(len(params)):
        x = apply_dense(params[f"Dense_{index}"], np.maximum(x, 0) if index else x)
    return x


def apply_trunk(params, *inputs):
    x = apply_dense(params["Dense_0"], np.concatenate(inputs, -1))
    layer_norm = params["LayerNorm_0"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return np.tanh(x * layer_norm["scale"] + layer_norm["bias"])


def normalize_rows(x):
    return x / norm(x)[:, None]


def compute_smallest_distances(features, k):
    """Returns each row's `k` smallest distances, including the 0 to itself."""
    return np.sort(cdist(features, features))[:, :k]


def compute_entropy(distances, clip):
    return np.log1p(np.maximum(distances - clip, 0).mean(-1))


def compute_log_q(logits, batch):
    return log_softmax(logits, -1)[batch.extras["skill"] == 1]


def test_icm_matches_numpy():
    method, state, batch = make_trained_reward("icm")
    error = norm(batch.next_obs - apply_mlp(state.model, batch.obs, batch.action))
    assert_reward_and_loss(method, state, batch, np.log1p(error), error.mean())


def test_rnd_matches_numpy_and_keeps_target_fixed():
    method, state, batch = make_trained_reward("rnd")
    x = np.clip(
        (batch.next_obs - batch.next_obs.mean(0)) / np.sqrt(batch.next_obs.var(0) + 1e-5), -5, 5
    )
    error = np.mean(
        (apply_mlp(state.model.target, x) - apply_mlp(state.model.predictor, x)) ** 2, -1
    )
    assert_reward_and_loss(method, state, batch, error, error.mean())
    assert_close(
        apply_mlp(method.update(state, batch, KEY)[0].model.target, x),
        apply_mlp(state.model.target, x),
    )


def test_disagreement_matches_numpy():
    method, state, batch = make_trained_reward("disagreement")
    predictions = np.array([apply_mlp(member, batch.obs, batch.action) for member in state.model])
    variance = np.sum((predictions - predictions.mean(0)) ** 2, 0) / 4
    assert_reward_and_loss(
        method, state, batch, variance.mean(-1), norm(predictions - batch.next_obs).mean()
    )


def test_lbs_matches_numpy():
    method, state, batch = make_trained_reward("lbs")
    prior, posterior, decoder, surprise = state.model
    latent = apply_mlp(posterior, batch.obs, batch.action, batch.next_obs)
    kl = norm(latent - apply_mlp(prior, batch.obs, batch.action)) ** 2 / 2
    predicted_kl = apply_mlp(surprise, batch.obs, batch.action).ravel()
    loss = (
        kl
        + norm(batch.next_obs - apply_mlp(decoder, latent)) ** 2 / 2
        + (predicted_kl - kl) ** 2 / 2
    )
    assert_reward_and_loss(method, state, batch, predicted_kl, loss.mean())


def test_apt_matches_numpy():
    method, state, batch = make_trained_reward("apt")
    encoder, forward, inverse = state.train_state.model
    features = apply_trunk(encoder.params, batch.obs)
    next_features = apply_trunk(encoder.params, batch.next_obs)
    loss = norm(next_features - apply_mlp(forward, features, batch.action))
    loss += norm(batch.action - np.tanh(apply_mlp(inverse, features, next_features)))
    assert_reward_and_loss(
        method,
        state,
        batch,
        compute_entropy(compute_smallest_distances(next_features, 4), 0),
        loss.mean(),
    )


def test_re3_matches_numpy():
    method, state, batch = make_trained_reward("re3")
    assert_reward_and_loss(
        method,
        state,
        batch,
        np.log1p(compute_smallest_distances(apply_mlp(state, batch.next_obs), 5)[:, 4]),
    )


def test_mepol_matches_numpy_with_and_without_uniform_batch():
    method, state, batch = make_trained_reward("mepol")
    assert_reward_and_loss(
        method, state, batch, np.log1p(compute_smallest_distances(batch.next_obs, 5)[:, 4])
    )
    recent = batch.replace(next_obs=batch.obs[::-1] + 1).with_extras(reference=batch)
    assert_reward_and_loss(
        method, state, recent, np.log1p(np.sort(cdist(recent.next_obs, batch.next_obs))[:, 3])
    )


def test_diayn_matches_numpy():
    method, state, batch = make_trained_reward("diayn")
    likelihood = compute_log_q(apply_mlp(state.model, batch.next_obs), batch)
    assert_reward_and_loss(method, state, batch, likelihood + np.log(3), -likelihood.mean())


def test_smm_matches_numpy():
    method, state, batch = make_trained_reward("smm")
    x = np.hstack([batch.next_obs, batch.extras["skill"]])
    mean, log_variance = np.hsplit(apply_mlp(state.vae.model.encoder, x), 2)
    code = mean + np.exp(log_variance / 2) * jax.random.normal(KEY, mean.shape)
    error = (x - apply_mlp(state.vae.model.decoder, code)) ** 2
    likelihood = compute_log_q(apply_mlp(state.discriminator.model, batch.next_obs), batch)
    assert_reward_and_loss(
        method, state, batch, error.sum(-1) + np.log(3) + likelihood, -likelihood.mean()
    )
    kl = -0.5 * np.sum(1 + log_variance - mean**2 - np.exp(log_variance), -1)
    assert_close(method.update(state, batch, KEY)[1]["vae_loss"], error.mean() + 0.5 * kl.mean())


def test_aps_reward_and_critic_match_numpy():
    method, state, batch = make_trained_reward("aps")
    phi, w = apply_mlp(state.train_state.model, batch.next_obs), batch.extras["skill"]
    distances, aligned = compute_smallest_distances(phi, 4), np.sum(w * normalize_rows(phi), -1)
    assert_reward_and_loss(
        method,
        state,
        batch,
        compute_entropy(distances / distances.mean(), 1e-4) + aligned,
        -aligned.mean(),
    )

    obs = np.hstack([batch.obs, w])
    critic = Network.create(method.critic(6, 2, False), KEY, obs, batch.action)
    hidden = apply_trunk(critic.params["trunk"], obs, batch.action)
    assert_close(
        critic(obs, batch.action)[1], np.sum(w * apply_mlp(critic.params["MLP_1"], hidden), -1)
    )


@pytest.mark.parametrize("name", ["aps", "cesd"])
def test_custom_critic_uses_critic_norm_setting(name):
    agent = exjax.make_agent(make_small_config(reward__name=name, agent__critic_norm=True))
    options = InitOptions(agent.reward.critic)
    state = jax.eval_shape(lambda: agent.learner.init(KEY, 20, 2, options))
    heads = {key: layer for key, layer in state.target.params.items() if key != "trunk"}
    assert "LayerNorm" in str(jax.tree.structure(heads))


def test_lsd_matches_exact_spectral_norm():
    method, state, batch = make_trained_reward("lsd")
    rng = np.random.default_rng(0)
    net = jax.tree.map(lambda p: p + rng.normal(size=p.shape).astype("f"), state.phi.model)
    directions = jax.lax.fori_loop(
        0, 500, lambda _, d: lsd.run_power_iteration(net, d), state.directions
    )
    params = {
        name: {
            "kernel": layer["kernel"] / np.linalg.norm(layer["kernel"], 2),
            "bias": layer["bias"],
        }
        for name, layer in net.params.items()
    }
    feature_delta = apply_mlp(params, batch.next_obs) - apply_mlp(params, batch.obs)
    reward = np.sum(feature_delta * np.where(batch.extras["skill"], 1, -1 / 2), -1)
    assert_reward_and_loss(
        method,
        lsd.LSDState(state.phi.replace(model=net), directions),
        batch,
        reward,
        -reward.mean(),
    )


def compute_contrastive_loss(encoders, batch):
    states = [apply_mlp(encoders.state, obs) for obs in (batch.obs, batch.next_obs)]
    similarity = (
        normalize_rows(apply_mlp(encoders.skill, batch.extras["skill"]))
        @ normalize_rows(apply_mlp(encoders.transition, *states)).T
    )
    return -np.diag(log_softmax(similarity / 0.5, -1)).mean()


def test_cic_matches_numpy():
    method, state, batch = make_trained_reward("cic")
    distances = compute_smallest_distances(
        apply_mlp(state.train_state.model.state, batch.next_obs), 4
    )
    reward = compute_entropy(distances / distances.std(), 5e-4)
    assert_reward_and_loss(
        method, state, batch, reward, compute_contrastive_loss(state.train_state.model, batch)
    )


def test_becl_matches_numpy():
    method, state, batch = make_trained_reward("becl")
    assert state.optimizer_state.count == 3
    features = normalize_rows(
        apply_mlp(state.model.head, apply_mlp(state.model.encoder, batch.next_obs))
    )
    skill, rho = batch.extras["skill"].argmax(-1), []
    for row in range(len(skill)):
        other_rows = np.roll(np.arange(len(skill)), -row)[1:]
        probabilities = softmax(features[other_rows] @ features[row] / 0.5)
        rho.append(probabilities[skill[other_rows] == skill[row]][0])
    assert_reward_and_loss(method, state, batch, rho)
    assert_close(method.loss(state.model, batch, KEY), -np.log(rho).mean())


def test_cesd_reward_and_critic_match_numpy():
    method, state, batch = make_trained_reward("cesd")
    encoders, prototypes = state.train_state.model
    features, next_features = (
        apply_mlp(encoders.state, obs) for obs in (batch.obs, batch.next_obs)
    )
    scores = [
        normalize_rows(x) @ normalize_rows(np.asarray(prototypes)).T / 0.1
        for x in (features, next_features)
    ]
    targets = np.exp(scores[1])
    for _ in range(6):
        targets /= targets.sum(0) * 3
        targets /= targets.sum(1, keepdims=True) * len(targets)
    loss = -np.sum(targets * len(targets) * log_softmax(scores[0], -1), -1).mean()

    member = method.label(state, batch, KEY).extras["member"]
    cluster, skill = np.argmax(member, -1), batch.extras["skill"].argmax(-1)
    np.testing.assert_array_equal(cluster, jax.random.categorical(KEY, scores[1]))
    reward, deviation = np.zeros(len(skill)), compute_smallest_distances(next_features, 4).std()
    for c in (c for c in range(3) if np.sum(cluster == c) > 4):
        in_cluster = cluster == c
        reward[in_cluster] = compute_entropy(
            compute_smallest_distances(next_features[in_cluster], 4) / deviation, 5e-4
        )
        reward[in_cluster] += 1 / (1 + np.sum(skill[in_cluster] != c))
    assert reward.any()
    assert_reward_and_loss(
        method, state, batch, reward, loss + compute_contrastive_loss(encoders, batch)
    )

    obs = np.hstack([batch.obs, batch.extras["skill"]])
    critic = Network.create(method.critic(0, 2, False), KEY, obs, batch.action)
    hidden = apply_trunk(critic.params["trunk"], batch.obs, batch.action)
    first_layer = critic.params["DenseGeneral_0"]
    for head_index, member_argument in ((skill, None), (cluster, member)):
        layer = np.einsum("bi,ibo->bo", hidden, first_layer["kernel"][:, 1, head_index])
        values = np.sum(np.maximum(layer, 0) * critic.params["weights"][1, head_index], -1)
        assert_close(critic(obs, batch.action, member_argument)[1], values)


def test_peac_matches_numpy():
    method, state, batch = make_trained_reward("peac")
    history, gru = batch.extras["history"], state.model.params["GRUCell_0"]
    logits = []
    for row in range(len(batch.obs)):
        h = np.zeros(6)
        pairs = np.hstack([history.obs[:, row], history.action[:, row]])
        for x in pairs[history.extras["present"][:, row]]:
            r, z = (
                expit(apply_dense(gru[f"i{g}"], x) + apply_dense(gru[f"h{g}"], h)) for g in "rz"
            )
            h = (1 - z) * np.tanh(apply_dense(gru["in"], x) + r * apply_dense(gru["hn"], h)) + z * h
        logits.append(apply_dense(state.model.params["Dense_0"], np.maximum(h, 0)))
    reward = -log_softmax(logits, -1)[np.arange(len(logits)), batch.extras["body"]]
    assert_reward_and_loss(method, state, batch, reward, reward.mean())


def test_peac_history_stops_at_episode_start():
    agent = exjax.make_agent(make_small_config(reward__name="peac"))
    loop = OnlineLoop(testing.PointTestEnv(), OnlineLoopConfig(capacity=100))
    buffer = jax.jit(lambda: testing.create_warm_state(loop, agent).buffer)()
    history = agent.reward.gather(
        buffer, BufferIndex(jnp.zeros(2, int), jnp.array([12, 18])), None, KEY
    )["history"]
    np.testing.assert_array_equal(history.obs[:, 0], buffer.steps.obs[0, 2:12])
    np.testing.assert_array_equal(
        history.obs[:, 1][history.extras["present"][:, 1]], buffer.steps.obs[0, 15:18]
    )


@pytest.mark.parametrize(
    "name", [name if name in ("exdm", "smm", "cesd") else slow(name) for name in registry.REWARDS]
)
def test_builtin_reward_passes_conformance_check(name):
    testing.check_reward(make_small_reward(name))


class WrongShape(Reward):
    def reward(self, state, batch, key):
        return batch.next_obs


class TaskRewardReader(Reward):
    def reward(self, state, batch, key):
        return batch.reward


class DividesByZero(Reward):
    def reward(self, state, batch, key):
        return 1 / jnp.linalg.norm(batch.next_obs - batch.obs, axis=-1)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (WrongShape(), "shape"),
        (TaskRewardReader(), "task's reward"),
        (DividesByZero(), "identical states"),
    ],
)
def test_conformance_check_rejects_faulty_reward(reward, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_reward(reward)


def test_knn_distances_are_exact_without_pairwise_difference_array():
    points = np.random.default_rng(0).normal(1000, 1, (200, 64)).astype(np.float32)
    distances = compute_knn_distances(points, points, 5)
    assert not distances[:, 0].any()
    assert_close(distances, compute_smallest_distances(points, 5))
    traced = jax.make_jaxpr(lambda x: compute_knn_distances(x, x, 5))(points)
    assert max(array.size for array in liveness.iterate_arrays(traced.jaxpr)) == 200 * 5 * 64


def test_skill_is_resampled_every_period():
    skills = Skills("sphere", 4, period=3)

    def advance_skill(carry, key):
        carry = skills.update_carry(carry, key)
        return carry, carry.skill

    sampled_skills = jax.lax.scan(advance_skill, skills.init_carry(KEY), jax.random.split(KEY, 9))[
        1
    ]
    assert np.diff(sampled_skills, axis=0).any(-1).tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    assert_close(norm(sampled_skills), 1)


def test_reward_scaling_modes():
    batch = jnp.array([1.0, 5.0])
    for scaling, expected in {
        "none": [3, 15],
        "divide": [1.5, 7.5],
        "standardize": [-3, 3],
    }.items():
        assert_close(
            TaskRewardReader(scaling=scaling, scale=3.0).scale_rewards(
                RunningStatistics.create(), batch
            )[1],
            expected,
        )
