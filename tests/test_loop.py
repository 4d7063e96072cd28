"""The online loop: storage, update counts, chunking and user-defined agents."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    RANDOM_AGENT,
    StepCounterEnv,
    TaskReward,
    assert_identical,
    get_named_leaves,
    make_small_config,
    slow,
    train_agent,
)

import exjax
from exjax.agents.base import Agent
from exjax.agents.explorer import Explorer
from exjax.data import d4rl_writer
from exjax.learners import ddpg, sac
from exjax.networks.model import TrainState, mlp
from exjax.runs.config.experiment import build_experiment
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.training.compilation import PerDeviceJit
from exjax.training.online import OnlineLoopConfig
from exjax.types import Batch
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import index_tree, is_all_finite

SMALL_DDPG = ddpg.DDPG(actor_width=8, critic_width=16, learning_rate=5e-3, target_rate=0.2)
SMALL_SAC = sac.SAC(actor_width=8, critic_width=16, learning_rate=5e-3, target_rate=0.2)
TASK_AGENT = Explorer(learner=SMALL_DDPG, reward=TaskReward(), batch_size=32, discount=0.9)


def test_resets_are_not_stored_and_initial_states_differ():
    state = train_agent(StepCounterEnv(), RANDOM_AGENT, 250)
    table = d4rl_writer.from_buffer(state.buffer)
    np.testing.assert_array_equal(
        table["next_observations"] - table["observations"], [[0, 1]] * 250
    )
    assert len(set(table["observations"][:, 0])) == 50
    assert (state.metric_accumulator.episodes, state.metric_accumulator.returns) == (50, 250)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, (1 - 0.9**5) / 0.1)])
@pytest.mark.parametrize("learner", [SMALL_DDPG, slow(SMALL_SAC)], ids=["ddpg", "sac"])
def test_critic_bootstraps_on_truncation_but_not_termination(learner, terminates, value):
    env = StepCounterEnv(terminates=terminates, labelled=False)
    agent = dataclasses.replace(TASK_AGENT, learner=learner)
    critic = train_agent(env, agent, 1500, updates_per_step=1).agent.learner.critic.model
    np.testing.assert_allclose(critic(jnp.zeros((1, 2)), jnp.zeros((1, 1))), value, rtol=0.04)


def test_unstable_step_is_counted_and_not_stored():
    state = train_agent(StepCounterEnv(poisoned_step=3), TASK_AGENT, 100, num_envs=3)
    table = d4rl_writer.from_buffer(state.buffer)
    assert 0 < state.metric_accumulator.unstable == 300 - len(table["rewards"])
    assert is_all_finite((state.buffer, state.agent, state.metric_accumulator))
    np.testing.assert_array_equal(
        np.unique(table["next_observations"] - table["observations"], axis=0), [[0, 1]]
    )


def test_visits_count_initial_and_next_observations():
    env = exjax.make_env("maze:square_a", episode_length=10)
    state = train_agent(env, RANDOM_AGENT, 35, num_envs=2)
    table = d4rl_writer.from_buffer(state.buffer)
    is_episode_start = np.roll(table["timeouts"], 1)
    points = np.concatenate([table["observations"][is_episode_start], table["next_observations"]])
    expected = np.histogramdd(
        points, env.bins.reachable.shape, np.reshape(env.bins.extent, (2, 2))
    )[0]
    np.testing.assert_array_equal(state.visits, expected)


@pytest.mark.parametrize(("env_count", "rate"), [(1, 0.5), (10, 0.3), (7, 0.2), (1, 5), (64, 0.01)])
def test_updates_per_step_do_not_depend_on_the_number_of_environments(env_count, rate):
    loop_config = OnlineLoopConfig(num_envs=env_count, updates_per_step=rate, warmup=10 * env_count)
    update_counts = loop_config.count_updates(jnp.arange(1010))
    assert update_counts[:10].sum() == 0
    assert update_counts.sum() == round(rate * env_count * 1000)


def test_loop_is_invariant_to_chunking_and_vmap(tmp_path):
    """One trace serves all chunks, and a vmapped seed matches a single one."""
    experiment, traces = build_experiment(make_small_config()), []
    loop, agent = experiment.loop, experiment.agent
    init = jax.jit(lambda seed: loop.init(agent, make_key(seed)))

    @jax.jit
    def run_iterations(state, start, stop):
        traces.append(1)
        return loop.run_iterations(agent, state, start, stop)

    uninterrupted = run_iterations(init(1), 0, 40)
    (store := CheckpointStore(tmp_path)).save(
        31, run_iterations(run_iterations(init(1), 0, 7), 7, 31)
    )
    assert_identical(uninterrupted, run_iterations(store.load(31, experiment.shapes), 31, 40))
    assert len(traces) == 1

    stacked_states = jax.tree.map(lambda *xs: jnp.stack(xs), init(0), init(1))
    mapped = jax.jit(jax.vmap(lambda state: loop.run_iterations(agent, state, 0, 40)))(
        stacked_states
    )
    actual, expected = get_named_leaves(index_tree(mapped, 1)), get_named_leaves(uninterrupted)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-3, rtol=2e-3, err_msg=name)


def test_per_device_jit_recompiles_for_new_shapes_and_structures():
    compute_sum, device = PerDeviceJit(lambda x: sum(map(jnp.sum, x)), "highest"), jax.devices()[0]
    assert [compute_sum(device, x) for x in ([np.ones(2)], [np.ones(3)], [np.ones(2)] * 2)] == [
        2,
        3,
        4,
    ]


def test_mapping_init_over_seeds_batches_no_qr():
    """XLA's CPU threads can deadlock on those, so a test that ran them would hang, not fail."""
    experiment = build_experiment(make_small_config(reward__name="cesd"))
    init = jax.vmap(lambda seed: experiment.agent.init(make_key(seed), experiment.env.spec))
    text = jax.jit(init).lower(jnp.arange(3)).as_text()
    calls = [line for line in text.splitlines() if "geqrf" in line]
    assert calls
    assert all('num_batch_dims = "0"' in line for line in calls)


def test_ddpg_losses_match_known_values():
    q = jnp.array([[1.0, 4.0], [3.0, 2.0]])
    target = ddpg.td_target(jnp.array([1.0, 0.5]), jnp.array([0.5, 0.0]), q)
    np.testing.assert_allclose(target, [1.5, 0.5])
    assert ddpg.compute_critic_loss(q, target) == (0.25 + 12.25) / 2 + (2.25 + 2.25) / 2
    obs = jnp.array([[2.0], [0.0]])
    assert ddpg.compute_ddpg_actor_loss(lambda x: x, lambda *_: q, obs, 0 * obs, 0.25) == -1.5 + 0.5
    value, slope = jax.value_and_grad(ddpg.add_action_noise)(0.0, 3.0)
    assert (value, slope) == (1, 1)


@pytest.mark.parametrize("learner", [SMALL_DDPG, SMALL_SAC], ids=["ddpg", "sac"])
def test_skipped_actor_step_reports_latest_actor_loss(learner):
    obs, action = np.float32(np.random.default_rng(0).normal(size=(2, 8, 2)))
    batch, key = Batch(obs, action, obs[:, 0], jnp.full(8, 0.9), obs[::-1]), make_key(0)
    delayed, state = dataclasses.replace(learner, actor_every=2), learner.init(key, 2, 2)
    update, losses = jax.jit(type(learner).update), []
    for _ in range(2):
        expected = float(update(learner, state, batch, key)[1]["actor_loss"])
        for _ in range(2):
            state, metrics = update(delayed, state, batch, key)
            assert metrics["actor_loss"] == pytest.approx(expected, rel=1e-4)
        losses.append(expected)
    assert losses[0] != pytest.approx(losses[1])


def test_reward_with_trailing_axis_raises_input_error():
    class ColumnReward(TaskReward):
        def reward(self, state, batch, key):
            return batch.reward[:, None]

    agent = dataclasses.replace(TASK_AGENT, reward=ColumnReward())
    with pytest.raises(exjax.InputError, match=r"(?m)^ColumnReward.* shape \(32, 1\); .*\(32,\)$"):
        train_agent(StepCounterEnv(), agent, 1)


class GoalAgent(Agent):
    """Learns inverse dynamics from replayed steps, and acts toward goals from the buffer."""

    learning_rate: float = 1e-2

    def init(self, key, spec):
        return TrainState.create(mlp(key, 4, 32, 2))

    def begin_episode(self, state, buffer, key):
        if buffer is None:
            return {"goal": jnp.zeros(2)}
        return {"goal": buffer.at(buffer.draw(key, 1))[0].obs[0]}

    def act(self, state, carry, obs, key, explore):
        noise = explore * 0.5 * jax.random.normal(key, (2,))
        return jnp.clip(state.model(obs, carry["goal"]) + noise, -1, 1), carry

    def episode_extras(self, carry):
        return carry

    def sample(self, buffer, key):
        index = buffer.draw(key, 64)
        return dataclasses.replace(
            buffer.get_n_step_batch(index, 1, 1.0), next_obs=buffer.get_obs_after(index, 1)
        )

    def update(self, state, batch, key):
        def compute_loss(policy):
            return jnp.mean((policy(batch.obs, batch.next_obs) - batch.action) ** 2)

        state, value = state.minimize_loss(compute_loss, self.learning_rate)
        return state, {"loss": value}


def test_user_defined_goal_conditioned_agent_trains_and_loads(tmp_path):
    (maze_path := tmp_path / "room.txt").write_text(".....\n.....\n..S..\n.....\n.....")
    config = {"method": f"{__file__}:GoalAgent", "env": f"maze:{maze_path}", "steps": 4000}
    exjax.run(config | {"num_envs": 4, "warmup": 400, "capacity": 4000}, tmp_path / "run", False)
    maze_path.unlink()

    loaded_run, goal, position = exjax.load(tmp_path / "run"), jnp.array([1.2, -1.4]), jnp.zeros(2)
    for _ in range(6):
        position, _ = loaded_run.env.step(position, loaded_run.act(position, carry={"goal": goal}))
    assert jnp.linalg.norm(position - goal) < 0.3
    table = d4rl_writer.from_buffer(loaded_run.buffer)
    goals = np.unique(table["infos/goal"], axis=0)
    assert len(goals) > 70
    assert all((table["observations"] == goal).all(1).any() for goal in goals if goal.any())
