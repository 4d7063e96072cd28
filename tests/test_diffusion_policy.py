"""Diffusion sampling, and the learners that fine-tune a diffusion policy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    StepCounterEnv,
    assert_identical,
    load_loop_state,
    make_finetuning_config,
    train_agent,
)
from scipy import stats

import exjax
from exjax.diffusion.denoising import (
    NoiseSampler,
    compute_alpha,
    compute_diffusion_bc_loss,
    compute_sigma,
    condition_denoiser,
)
from exjax.diffusion.sampler import sample_actions, solve
from exjax.learners import cep
from exjax.learners.base import InitOptions
from exjax.learners.diffusion.cep_distillation import CEPDistillationLearner
from exjax.learners.diffusion.dipo import DIPO, refine_actions
from exjax.learners.diffusion.dql import DQL, compute_relative_value
from exjax.learners.diffusion.idql import IDQL
from exjax.learners.diffusion.qsm import QSM
from exjax.learners.iql import IQL
from exjax.networks.guidance import GuidanceNetConfig
from exjax.networks.model import Network
from exjax.networks.score import ScoreNet, ScoreNetConfig
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.types import Batch
from exjax.utils import registry
from exjax.utils.prng import make_key

KEY = make_key(0)
SMALL = {"agent.critic.width": 8, "agent.sampler_steps": 3}
SMALL_GUIDE = SMALL | {"agent.energy_net.width": 8, "agent.support_size": 4}


def make_mixture_denoiser(weights, means, deviations):
    """Returns the exact denoiser of a one-dimensional Gaussian mixture."""

    def predict_noise(x, t, condition=None, key=None):
        a, s = compute_alpha(t)[..., None], compute_sigma(t)[..., None]
        variance, residual = a**2 * np.square(deviations) + s**2, x - a * np.array(means)
        responsibility = jax.nn.softmax(
            np.log(weights) - (residual**2 / variance + jnp.log(variance)) / 2
        )
        return s * jnp.sum(responsibility * residual / variance, -1, keepdims=True)

    return predict_noise


def test_sampler_matches_reference_values():
    normal, starts = make_mixture_denoiser([1.0], [0.3], [0.2]), jnp.array([[0.0], [1.0]])
    np.testing.assert_allclose(solve(normal, starts, 15)[:, 0], [0.299717, 0.434672], atol=2e-5)
    for steps, expected_range in {5: 0.063, 50: 0.182, 400: 0.2}.items():
        assert np.ptp(solve(normal, starts, steps)) == pytest.approx(expected_range, abs=1e-3)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_sampler_calls_denoiser_once_per_step_and_respects_bound(steps):
    times = []

    def predict_large_noise(x, t):
        jax.debug.callback(times.append, t)
        return -50 * x

    samples = solve(predict_large_noise, jax.random.normal(KEY, (100, 2)), steps, bound=1.0)
    assert np.abs(samples).max() == 1
    jax.effects_barrier()
    np.testing.assert_allclose(times, np.linspace(1, 0.001, steps + 1)[:-1], rtol=1e-6)


def make_bandit_batch(actions, reward):
    """Returns a batch with a single state, in which every action terminates the episode."""
    obs = jnp.zeros((len(actions), 1))
    return Batch(obs, actions, reward, jnp.zeros(len(actions)), obs)


def run_steps(step, state, count):
    return jax.lax.fori_loop(0, count, lambda i, s: step(s, jax.random.fold_in(KEY, i)), state)


@pytest.mark.parametrize(("expectile", "discount"), [(0.5, 0.0), (0.7, 0.5), (0.9, 0.0)])
def test_iql_recovers_an_expectile(expectile, discount):
    actions = jnp.linspace(-1, 1, 64)[:, None]
    batch = make_bandit_batch(actions, jnp.exp(actions[:, 0])).replace(
        discount=jnp.full(64, discount)
    )
    iql = IQL(width=16, expectile=expectile, learning_rate=1e-2, target_rate=0.1)
    state = run_steps(lambda s, _: iql.update(s, batch)[0], iql.init(KEY, 1, 1), 600)
    expected = stats.expectile(np.asarray(batch.reward), expectile) / (1 - discount)
    assert state.value.model(jnp.zeros(1))[0] == pytest.approx(expected, rel=0.02)


def test_cloning_loss_of_zero_prediction_equals_noise_variance():
    obs, actions = jnp.zeros((4000, 1)), jnp.zeros((4000, 3))
    loss = compute_diffusion_bc_loss(lambda x, t, **_: 0 * x, obs, actions, KEY)
    assert loss == pytest.approx(3, rel=0.05)


class FakeCritics:
    """Replaces `IQLState` with the exact function `q`, as a single head."""

    def __init__(self, q):
        self.compute_target_q, self.q = (lambda obs, action: q(action)), self
        self.model = lambda obs, action: q(action)[None]


def create_small_policy(width=16, blocks=1):
    net_config = ScoreNetConfig(
        width=width, blocks=blocks, hidden=0, time_width=0, dropout=0.0, prediction_type="velocity"
    )
    return Network.create(ScoreNet(net_config), KEY, jnp.zeros(1), jnp.ones(()), jnp.zeros(1))


@pytest.mark.slow
def test_guided_and_distilled_samples_follow_the_prior_times_exp_q():
    """With Q/β = b·a − c·a²/2, each Gaussian mode of the prior turns into another Gaussian."""
    weights, means, deviations = np.array([[0.7, 0.3], [-0.5, 0.5], [0.1, 0.15]])
    b, c, beta = 1.5, 12.0, 0.5
    precision = deviations**-2 + c
    new_means = (means / deviations**2 + b) / precision
    exponent = (precision * new_means**2 - (means / deviations) ** 2) / 2
    mass = weights * np.exp(exponent) / (deviations * np.sqrt(precision))

    prior = make_mixture_denoiser(weights, means, deviations)
    critics = FakeCritics(lambda a: beta * (b * a - c * a**2 / 2)[..., 0])
    net_config = GuidanceNetConfig(width=32, layers=3, time_width=0)
    steps = {"sampler_steps": 400, "support_steps": 400}
    learner = CEPDistillationLearner(beta=beta, support_size=64, energy_net=net_config, **steps)
    initial_state = learner.init(
        KEY, 1, 1, InitOptions(diffusion_policy=create_small_policy(48, 2))
    )

    def build_state(policy, energy):
        guide = initial_state.guide.replace(prior=prior, energy=energy)
        return initial_state.replace(policy=policy, critics=critics, guide=guide)

    pool = learner.sample_support(
        build_state(initial_state.policy, None), jnp.zeros((256, 1)), KEY
    ).reshape(-1, 1)

    def update_policy(rate, parts, key):
        support = jax.random.choice(jax.random.fold_in(key, 9), pool, (32, 64))
        batch = make_bandit_batch(support[:, 0], jnp.zeros(32)).with_extras(support=support)
        rates = {"learning_rate": rate, "energy_learning_rate": rate}
        state, _ = CEPDistillationLearner(**vars(learner) | rates).update_policy(
            build_state(*parts), batch, key
        )
        return state.policy, state.guide.energy

    rates = jnp.geomspace(1e-2, 1e-4, 10_000)
    parts = (initial_state.policy, initial_state.guide.energy)
    keys = jax.random.split(KEY, len(rates))
    parts, _ = jax.lax.scan(lambda p, x: (update_policy(x[0], p, x[1]), None), parts, (rates, keys))

    state, obs = build_state(*parts), jnp.zeros((4000, 1))
    for denoiser in (
        learner.teacher(state.guide, obs),
        condition_denoiser(state.policy.model, obs),
    ):
        samples = np.asarray(sample_actions(denoiser, KEY, obs.shape, learner.sampler_steps))[:, 0]
        modes = samples[samples < -0.05], samples[samples >= -0.05]
        assert len(modes[1]) / len(samples) == pytest.approx(mass[1] / mass.sum(), abs=0.05)
        np.testing.assert_allclose([mode.mean() for mode in modes], new_means, rtol=0.1)
        np.testing.assert_allclose([mode.std() for mode in modes], precision**-0.5, rtol=0.1)


def test_cep_loss_and_softmax_value_match_closed_form():
    support, logits = jnp.array([[[1.0]], [[3.0]]]), jnp.log(jnp.array([[1.0], [3.0]]))
    loss = cep.cep_loss(lambda a, t: a[..., 0], support, logits, jnp.zeros(1), support)
    assert loss == pytest.approx(np.log(np.e + np.e**3) - (1 * 1 + 3 * 3) / 4, rel=1e-5)
    assert cep.compute_softmax_value(2 * logits, 2.0) == pytest.approx(
        0.75 * 2 * np.log(3), rel=1e-5
    )


QUADRATIC_CRITICS = FakeCritics(lambda a: -((a[..., 0] - 0.5) ** 2) - 1)
UNIFORM_BATCH = make_bandit_batch(jnp.linspace(-1, 1, 256)[:, None], jnp.zeros(256))


def test_idql_selects_sample_with_highest_q():
    learner, obs = IDQL(candidates=6), jnp.zeros((5, 1))
    state = learner.init(KEY, 1, 1, InitOptions(diffusion_policy=create_small_policy())).replace(
        critics=QUADRATIC_CRITICS
    )
    state = state.replace(
        policy=state.policy.replace(model=make_mixture_denoiser([1.0], [0.0], [0.5]))
    )
    samples = np.asarray(sample_actions(state.policy.model, KEY, (6, 5, 1), learner.sampler_steps))[
        ..., 0
    ]
    best = samples[np.abs(samples - 0.5).argmin(0), np.arange(5)]
    np.testing.assert_array_equal(learner.act(state, obs, KEY, False)[:, 0], best)


def test_dql_gradient_propagates_through_sampler():
    """The policy is N(m, 0.05²), so the Q term's gradient in m is about 2·(m − 0.5)/|Q|."""

    def compute_loss(weight, mean):
        def policy(x, t, **_):
            a, s = compute_alpha(t)[..., None], compute_sigma(t)[..., None]
            return s * (x - a * mean) / (a**2 * 0.05**2 + s**2)

        return DQL(q_weight=weight).loss(policy, QUADRATIC_CRITICS, UNIFORM_BATCH, KEY)

    gradient = jax.grad(lambda mean: compute_loss(1.0, mean) - compute_loss(0.0, mean))(0.0)
    assert gradient == pytest.approx(-1 / 1.25, rel=0.02)
    assert compute_relative_value(jnp.array([[1.0, 3.0], [-8.0, 2.0]]), 0) == pytest.approx(2 / 5)


def test_qsm_loss_is_zero_when_score_matches_q_gradient():
    def compute_loss(sign):
        return QSM().loss(
            lambda a, t, **_: sign * 10 * 2 * (a - 0.5), QUADRATIC_CRITICS, UNIFORM_BATCH, KEY
        )

    assert compute_loss(1) == pytest.approx(0, abs=1e-8)
    assert compute_loss(-1) > 100


def test_dipo_clones_actions_after_gradient_ascent():
    actions, policy = jnp.array([[-0.9], [0.9]]), create_small_policy()
    linear_critics = FakeCritics(lambda a: a[..., 0])
    batch = make_bandit_batch(actions, jnp.zeros(2))
    expected_actions = jnp.array([[-0.9 + 20 * 0.03], [1.0]])
    np.testing.assert_allclose(
        refine_actions(linear_critics.model, batch.obs, actions, 20, 0.03, 0.1),
        expected_actions,
        atol=1e-3,
    )
    expected = float(compute_diffusion_bc_loss(policy, batch.obs, expected_actions, KEY))
    assert DIPO().loss(policy, linear_critics, batch, KEY) == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def finetuned_run(pretrained, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("diffusion")
    exjax.run(
        make_finetuning_config("finetune_diffusion", pretrained, **SMALL_GUIDE),
        workdir,
        progress=False,
    )
    return workdir


def test_prior_is_frozen_while_policy_trains(pretrained, finetuned_run):
    new, old = exjax.load(finetuned_run).state, PretrainedCheckpoint(str(pretrained), 400).load(0)
    assert_identical(
        (new.learner.guide.prior, new.inputs), (old.reward.action_denoiser.model, old.inputs)
    )
    assert new.learner.policy.steps == new.learner.guide.energy.steps > 0
    first_layers = [
        n.params["data"]["kernel"]
        for n in (new.learner.policy.model, old.reward.action_denoiser.model)
    ]
    assert 0 < np.abs(np.subtract(*first_layers)).max() < 0.1


def test_run_resumes_exactly_and_evaluates_with_other_sampler_steps(
    pretrained, finetuned_run, tmp_path
):
    for steps in (200, 400):
        config = make_finetuning_config(
            "finetune_diffusion", pretrained, steps=steps, **SMALL_GUIDE
        )
        summary = exjax.run(config, tmp_path, progress=False)
    assert_identical(load_loop_state(tmp_path, 0), load_loop_state(finetuned_run, 0))
    same, other = (
        exjax.evaluate(finetuned_run, {"agent.sampler_steps": n})["metrics"] for n in (3, 9)
    )
    assert same["return"] == pytest.approx(summary["metrics"]["return"])
    assert other != same


def test_stored_support_matches_its_observation(pretrained):
    """Each support action equals the sum of its observation, which identifies the state."""

    class ObservationEncodingLearner(CEPDistillationLearner):
        def sample_support(self, state, obs, key):
            return jnp.full((4, 1), obs.sum())

    agent = exjax.make_agent(
        make_finetuning_config("finetune_diffusion", pretrained, **SMALL_GUIDE)
    )
    parts = {
        "learner": ObservationEncodingLearner(**vars(agent.learner)),
        "inputs": type(agent.inputs)(),
    }
    agent = type(agent)(**vars(agent) | parts | {"batch_size": 200})
    buffer = train_agent(
        StepCounterEnv(length=7), agent, 25, num_envs=2, warmup=50, capacity=36
    ).buffer
    batch = agent.sample(buffer, KEY)
    has_next_support = np.asarray(batch.extras["has_next_support"])
    assert 0 < has_next_support.mean() < 1
    np.testing.assert_allclose(batch.extras["support"][:, 0, 0], batch.obs.sum(1))
    next_support = batch.extras["next_support"][:, 0, 0]
    np.testing.assert_allclose(
        next_support[has_next_support], batch.next_obs.sum(1)[has_next_support]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *({"agent.name": name} | SMALL for name in registry.DIFFUSION_LEARNERS if name != "exdm"),
        SMALL_GUIDE | {"agent.backup": "softmax", "agent.distil_on": "support"},
    ],
    ids=lambda overrides: overrides.get("agent.name", "softmax"),
)
def test_every_learner_trains_under_vmap_and_loads(pretrained, tmp_path, overrides):
    config = make_finetuning_config(
        "finetune_diffusion", pretrained, seeds=(0, 1), group_size=2, **overrides
    )
    assert exjax.run(config, tmp_path, progress=False)["seeds"] == [0, 1]
    loaded = exjax.load(tmp_path, 1)
    assert loaded.state.learner.policy.steps > 0
    actions = np.asarray(loaded.act(np.zeros((50, 2))))
    assert len(np.unique(actions, axis=0)) > 1


def test_missing_action_denoiser_error_names_setting(finished_run, pretrained, tmp_path):
    run = functools.partial(exjax.run, workdir=tmp_path)
    config = make_finetuning_config("finetune_diffusion", pretrained)
    with pytest.raises(exjax.InputError, match=r"no action score net.*reward\.action_score=true"):
        run(config | {"pretrained": str(finished_run)})
    with pytest.raises(exjax.InputError, match="set pretrained"):
        run(config | {"pretrained": None})


def test_local_support_fits_the_energy_where_the_prior_has_no_samples():
    learner = CEPDistillationLearner(
        beta=0.1,
        support_size=2,
        local_support_size=6,
        noising=NoiseSampler(t_min=0.001, t_max=0.002),
        energy_net=GuidanceNetConfig(width=16, layers=2, time_width=0),
        energy_optimizer="soap",
        energy_learning_rate=1e-2,
    )
    state = learner.init(KEY, 1, 1, InitOptions(diffusion_policy=create_small_policy(4, 1)))
    batch = make_bandit_batch(jnp.full((16, 1), 0.5), jnp.zeros(16))
    batch = batch.with_extras(support=jnp.full((16, 2, 1), -0.9))

    def update_guide(guide, key):
        current = state.replace(guide=guide, critics=QUADRATIC_CRITICS)
        return learner.update_policy(current, batch, key)[0].guide, None

    guide, _ = jax.lax.scan(update_guide, state.guide, jax.random.split(KEY, 800))
    actions = jnp.array([[0.5], [0.2], [0.8]])
    energy = guide.energy.model(actions, jnp.full(3, 0.0015), obs=jnp.zeros((3, 1)))
    # As t nears 0, f = Q/β + const, with Q = −(a − 0.5)² − 1.
    np.testing.assert_allclose(energy[1:] - energy[0], -(0.3**2) / 0.1, atol=0.15)
