import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax.data import d4rl_writer
from exjax.data.buffer import Buffer, BufferIndex, Transition
from exjax.types import Spec

ENV_COUNT, ROW_COUNT = 2, 12
add = jax.jit(Buffer.add)


def fill_buffer(steps, seed=0):
    """Returns a buffer and a list of the same steps. Observations are (env, episode, step)."""
    rng = np.random.default_rng(seed)
    buffer = Buffer.empty(
        Spec(3, 1, 7, True), ENV_COUNT * ROW_COUNT, ENV_COUNT, {}, {"goal": jnp.zeros(())}
    )
    obs, history = np.array([[env, 0, 0] for env in range(ENV_COUNT)], np.float32), []
    for _ in range(steps):
        terminated, reward = rng.random(ENV_COUNT) < 0.2, rng.random(ENV_COUNT, np.float32)
        next_obs = obs + np.float32([0, 0, 1])
        done = terminated | (next_obs[:, 2] == 7)
        history.append(
            Transition(
                obs,
                obs[:, 2:],
                reward,
                next_obs,
                terminated,
                done,
                np.ones(ENV_COUNT, bool),
                {},
                {"goal": obs[:, 1]},
            )
        )
        buffer = add(buffer, history[-1])
        obs = np.where(done[:, None], obs * np.float32([1, 1, 0]) + np.float32([0, 1, 0]), next_obs)
    return buffer, history


@pytest.mark.parametrize(("n", "period"), [(1, None), (3, None), (5, None), (3, 2)])
def test_n_step_batches_match_reference_after_three_wraps(n, period):
    buffer, history = fill_buffer(3 * ROW_COUNT + 5)
    env, step = (x.ravel() for x in np.mgrid[:ENV_COUNT, len(history) - ROW_COUNT : len(history)])
    batch = jax.device_get(buffer.get_n_step_batch(BufferIndex(env, step), n, 0.9, period))
    for row, (e, t) in enumerate(zip(env, step, strict=True)):
        window = []
        for transition in history[t : t + n]:
            window.append(transition)
            if transition.done[e] or (period and transition.next_obs[e, 2] % period == 0):
                break
        np.testing.assert_array_equal(batch.obs[row], window[0].obs[e])
        np.testing.assert_array_equal(batch.next_obs[row], window[-1].next_obs[e])
        reward = sum(0.9**k * transition.reward[e] for k, transition in enumerate(window))
        discount = 0 if window[-1].terminated[e] else 0.9 ** len(window)
        assert (batch.reward[row], batch.discount[row]) == pytest.approx((reward, discount))
        assert batch.extras["goal"][row] == batch.obs[row, 1]


@pytest.mark.parametrize("finished_only", [False, True])
def test_draw_is_uniform_over_stored_steps(finished_only):
    buffer, history = fill_buffer(2 * ROW_COUNT + 3)
    index = buffer.draw(jax.random.key(0), 20_000, finished_only)
    expected = {
        (env, t)
        for env in range(ENV_COUNT)
        for t in range(len(history) - ROW_COUNT, len(history))
        if not finished_only or any(transition.done[env] for transition in history[t:])
    }
    indices, counts = np.unique(np.stack(index, 1), axis=0, return_counts=True)
    assert set(map(tuple, indices)) == expected
    np.testing.assert_allclose(counts, 20_000 / len(expected), rtol=0.15)


def test_recency_is_exponent_of_sampled_age():
    buffer, history = fill_buffer(ROW_COUNT)
    age = len(history) - 1 - buffer.draw(jax.random.key(0), 20_000, recency=3.0).step
    assert np.mean(age < ROW_COUNT / 2) == pytest.approx(0.5 ** (1 / 3), abs=0.01)


@pytest.mark.parametrize("steps", [ROW_COUNT - 1, ROW_COUNT, ROW_COUNT + 1, 3 * ROW_COUNT])
def test_export_contains_every_step_near_capacity(steps):
    buffer, history = fill_buffer(steps)
    table = d4rl_writer.from_buffer(buffer)
    expected = {
        tuple(transition.obs[env]): (transition, env)
        for transition in history[-ROW_COUNT:]
        for env in range(ENV_COUNT)
    }
    assert sorted(map(tuple, table["observations"])) == sorted(expected)
    for row, obs in enumerate(table["observations"]):
        transition, env = expected[tuple(obs)]
        np.testing.assert_array_equal(table["next_observations"][row], transition.next_obs[env])
        assert table["terminals"][row] == transition.terminated[env]
        assert table["timeouts"][row] == (
            (transition.done[env] or transition is history[-1]) and not transition.terminated[env]
        )
    unflagged = np.flatnonzero(~(table["terminals"] | table["timeouts"]))
    np.testing.assert_array_equal(
        table["next_observations"][unflagged], table["observations"][unflagged + 1]
    )
    for env in range(ENV_COUNT):
        env_observations = [tuple(obs) for obs in table["observations"] if obs[0] == env]
        assert env_observations == sorted(env_observations)
