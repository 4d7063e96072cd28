"""The explorer's settings for arbitrary environments, which the config `exdm` enables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GOAL_MAZE, make_small_config

import exjax
from exjax.agents.explorer import Explorer
from exjax.data.buffer import Buffer, BufferIndex, Transition
from exjax.data.restart_windows import redirect_to_start
from exjax.learners.ddpg import DDPG
from exjax.preprocessing.entry_speeds import compute_entry_weights, compute_fourier_weights
from exjax.preprocessing.observations import ObservationPreprocessor
from exjax.rewards.base import SingleStateReward
from exjax.rewards.exdm import ExDM, ExDMState
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.types import Batch, Spec
from exjax.utils.prng import make_key

SPEC = Spec(1, 1, 4)
SLOW_INPUTS = ObservationPreprocessor(standardize=True, favour_slow=True)


class FirstEntryReward(SingleStateReward):
    def reward(self, state, batch, key):
        return self.get_states(batch)[:, 0]


class BatchRecordingLearner(DDPG):
    def update(self, state, batch, key):
        return state, {"batch": batch}


def create_explorer(**settings):
    learner = BatchRecordingLearner(actor_width=2, critic_width=2)
    reward = FirstEntryReward(reward_state="next_obs")
    return Explorer(learner=learner, reward=reward, batch_size=32, **settings)


def create_episode_buffer(capacity=8, terminated=True):
    """Returns one episode with the observations 10 to 14."""
    buffer = Buffer.empty(SPEC, capacity, 1)
    for step in range(4):
        obs, is_last = np.full((1, 1), 10.0 + step), np.array([step == 3])
        flags = is_last & terminated, is_last, np.array([True])
        transition = Transition(obs, np.zeros((1, 1)), np.zeros(1), obs + 1, *flags, {}, {})
        buffer = jax.jit(Buffer.add)(buffer, transition)
    return buffer


@pytest.mark.parametrize(
    ("speed", "expected"),
    [
        ([0.01, 0.01, 1.0, 1.0], [1, 1, 0, 0]),
        ([0.0, 0.01, 0.01, 1e-7], [0, 1, 1, 0]),  # Static entries are not the slowest.
        ([0.001, 1.0], [1, 1]),  # One slow entry does not exclude all others.
        ([0.0, 0.3], [0, 2**0.5]),
        ([0.0, 0.0], [1, 1]),
        ([0.1] * 50, [0.2] * 50),
    ],
)
def test_entry_weights_favor_slow_moving_entries(speed, expected):
    np.testing.assert_allclose(compute_entry_weights(jnp.array(speed), 0.0), expected, atol=0.02)


def test_fast_entries_keep_minimum_weight():
    weights = compute_entry_weights(jnp.array([0.001, 0.001, 1.0]), 0.5)
    np.testing.assert_allclose(weights[2] / weights[0], 0.5, atol=0.02)


@pytest.mark.parametrize(("size", "expected_norm"), [(2, 2**0.5), (50, 0.2 * 2**0.5)])
def test_fourier_frequencies_fall_with_slow_entry_count(size, expected_norm):
    weights = compute_fourier_weights(jnp.full(size, 0.1))
    np.testing.assert_allclose(jnp.linalg.norm(weights), expected_norm, rtol=1e-5)


def test_exdm_reward_ignores_entry_with_zero_weight():
    reward = ExDM(antithetic_sampling=True)
    state = ExDMState(None, lambda x_t, t: x_t**2, None)
    extras = {"entry_weights": jnp.array([2**0.5, 0.0])}
    obs = jnp.array([[1.0, 0.0], [1.0, 9.0], [2.0, 0.0]])
    batch = Batch(obs, None, None, None, obs, extras)
    first, second, third = jax.jit(lambda key: reward.reward(state, batch, key))(make_key(0))
    np.testing.assert_allclose(first, second, rtol=1e-5)
    assert third > 2 * first


@pytest.mark.parametrize(
    ("capacity", "terminated", "expected_obs"), [(8, True, 10), (3, True, 11), (8, False, 14)]
)
def test_terminated_window_continues_at_oldest_state_of_episode(capacity, terminated, expected_obs):
    @jax.jit
    def redirect_windows(buffer):
        index = BufferIndex(jnp.zeros(3, int), jnp.array([1, 2, 3]))
        return redirect_to_start(buffer, index, buffer.get_n_step_batch(index, 2, 0.5), 0.5)

    windows = redirect_windows(create_episode_buffer(capacity, terminated))
    np.testing.assert_array_equal(windows.next_obs[:, 0], [13, expected_obs, expected_obs])
    np.testing.assert_array_equal(windows.discount, [0.25, 0.25, 0.5])


def test_restart_rewards_terminal_state_and_bootstraps_from_start():
    agent = create_explorer(terminal_value="restart", n_step=1, discount=0.5)

    @jax.jit
    def get_learner_batch(buffer, key):
        return agent.update(agent.init(key, SPEC), agent.sample(buffer, key), key)[1]["batch"]

    batch = jax.device_get(get_learner_batch(create_episode_buffer(), make_key(0)))
    is_last = batch.obs[:, 0] == 13
    assert set(batch.reward[is_last]) == {14}
    assert set(batch.next_obs[is_last, 0]) == {10}
    assert set(batch.discount) == {0.5}


@pytest.mark.parametrize(("step_size", "expected_length"), [(1, 10), (40, 2)])
def test_window_length_follows_speed_of_observations(step_size, expected_length):
    agent = create_explorer(max_time_scale=5, n_step=2, discount=0.9, inputs=SLOW_INPUTS)
    # A sine with a relative speed of 0.01·`step_size`.
    buffer = Buffer.empty(Spec(1, 1, 10_000), 5000, 1)
    time = np.arange(5000, dtype=np.int32)[None]
    buffer = buffer.replace(
        steps=buffer.steps._replace(obs=np.sin(0.01 * step_size * time)[..., None], time=time),
        episodes=buffer.episodes._replace(length=buffer.episodes.length.at[0, 0].set(5000)),
        step_count=jnp.array([5000]),
        current_episode_length=jnp.array([5000]),
    )
    buffer = buffer.replace(steps=buffer.steps._replace(reward=jnp.ones((1, 5000))))
    batch = jax.jit(agent.sample)(buffer, make_key(0))
    step_discounts = 0.81 ** (np.arange(expected_length) / expected_length)
    np.testing.assert_allclose(np.median(batch.reward), step_discounts.sum(), rtol=1e-4)
    np.testing.assert_allclose(np.median(batch.discount), 0.81, rtol=1e-4)


@pytest.mark.parametrize(("speed", "hold_steps"), [(0.5, 1), (0.001, 9)])
def test_action_noise_is_held_if_observations_change_slowly(speed, hold_steps):
    agent = create_explorer(max_time_scale=5, n_step=2, inputs=SLOW_INPUTS)

    @jax.jit
    def sample_actions(key):
        state = agent.init(key, SPEC)
        deltas = state.inputs.delta_statistics.replace(variance=jnp.array([speed**2]))
        state = state.replace(inputs=state.inputs.replace(delta_statistics=deltas))

        def sample_action(carry, key):
            return agent.act(state, carry, jnp.zeros(1), key, True)[::-1]

        carry = agent.begin_episode(state, None, key)
        return jax.lax.scan(sample_action, carry, jax.random.split(key, 4000))[1][:, 0]

    actions = np.asarray(sample_actions(make_key(0)))
    np.testing.assert_allclose(np.mean(np.diff(actions) != 0), 1 / hold_steps, rtol=0.15)
    np.testing.assert_allclose(actions.std(), agent.learner.noise, rtol=0.15)


@pytest.mark.parametrize("settings", [{"slow_novelty": True}, {"max_time_scale": 2}])
def test_settings_that_need_speed_statistics_are_refused_without_them(settings):
    with pytest.raises(exjax.InputError, match=r"needs inputs\.favour_slow=True"):
        create_explorer(**settings)


@pytest.mark.parametrize("reward_name", ["exdm", "diayn"])
def test_exdm_config_traces_with_and_without_skills(reward_name):
    train = exjax.make_train(make_small_config("exdm", reward__name=reward_name))
    state, _ = jax.eval_shape(train, make_key(0))
    assert ("skill" in state.buffer.steps.extras) == (reward_name == "diayn")


@pytest.mark.parametrize("name", ["finetune", "finetune_diffusion"])
def test_fine_tuning_inherits_from_exdm_config(name, tmp_path):
    pretrained = build_experiment(make_small_config("exdm", env=GOAL_MAZE))
    config = with_overrides(exjax.load_config(name), {"env": GOAL_MAZE, "pretrained": tmp_path})
    experiment = build_experiment(config, {tmp_path: pretrained})
    state = jax.eval_shape(
        experiment.agent.inherit, experiment.shapes.agent, pretrained.shapes.agent
    )
    assert jax.tree.structure(state) == jax.tree.structure(experiment.shapes.agent)
    assert experiment.agent.inputs.adapt_frequencies
