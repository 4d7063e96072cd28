"""The conformance test for intrinsic rewards, built-in or user-defined."""

import functools

import chex
import jax
import jax.numpy as jnp

from exjax.agents.explorer import Explorer
from exjax.envs.base import Env, Outcome
from exjax.errors import InputError
from exjax.learners.ddpg import DDPG
from exjax.rewards.base import Reward, get_uniform_batch
from exjax.training.compiler_options import get_compiler_options
from exjax.training.online import LoopState, OnlineLoop, OnlineLoopConfig
from exjax.types import Array, Batch, Key, PyTree, Spec
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import index_tree, is_all_finite, stack_trees

BATCH_SIZE = 40


class PointTestEnv(Env):
    """A point in three dimensions. Its two bodies move at different speeds."""

    spec = Spec(obs_size=3, action_size=2, episode_length=15, terminates=False, bodies=2)

    def reset(self, key: Key) -> tuple[PyTree, Array]:
        body_key, start_key = jax.random.split(key)
        position = jax.random.normal(start_key, (3,))
        return (position, jax.random.randint(body_key, (), 0, 2)), position

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, Outcome]:
        position, body = state
        position += (1 + body) * jnp.append(action, action.prod()) / 4
        return (position, body), Outcome(position, jnp.float32(0), jnp.array(False))

    def extras(self, state: PyTree) -> dict[str, Array]:
        return {"body": state[1]}


def create_warm_state(loop: OnlineLoop, agent: Explorer) -> LoopState:
    """Returns an initial loop state after 40 uniform random steps in each environment."""
    return jax.lax.fori_loop(
        0,
        40,
        lambda step, state: loop.collect_step(agent, state, make_key(step), jnp.array(True)),
        loop.init(agent, make_key(0)),
    )


@functools.partial(jax.jit, compiler_options=get_compiler_options(runs_once=True))
def create_example(reward: Reward) -> tuple[PyTree, Batch]:
    """Returns an initial agent state, and a replayed batch with a uniform reference batch."""
    agent = _create_agent(reward)
    state = create_warm_state(
        OnlineLoop(PointTestEnv(), OnlineLoopConfig(num_envs=8, capacity=400)), agent
    )
    return state.agent, agent.sample(state.buffer, make_key(1))


def check_reward(reward: Reward) -> None:
    """Raises `AssertionError`, with the reason, unless `reward` satisfies the interface."""
    try:
        state, batch = create_example(reward)
    except InputError as error:
        raise AssertionError(str(error)) from error
    agent, key = _create_agent(reward), make_key(2)

    def update_agent(agent: Explorer, batch: Batch) -> PyTree:
        new_state, metrics = agent.update(state, batch, key)
        assert all(value.shape == () for value in metrics.values()), "metrics must be scalars"
        before, after = jax.tree.map(jax.typeof, (state, new_state))
        assert before == after, "update must keep the state's structure, shapes and types"
        return new_state, metrics, agent.reward.reward(new_state.reward, batch, key)

    for example_batch in (batch, get_uniform_batch(batch)):
        values = jax.eval_shape(reward.reward, state.reward, example_batch, key)
        assert values.shape == (BATCH_SIZE,), f"reward must have shape [batch], not {values.shape}"
        jax.eval_shape(update_agent, agent, example_batch)

    # Mapped over its float settings, as in a sweep, and over batches.
    constant_batch = batch.map_observations(jnp.zeros_like)
    rewarded_batch = batch.replace(reward=batch.reward + 1)
    results = jax.jit(
        jax.vmap(update_agent), compiler_options=get_compiler_options(runs_once=True)
    )(stack_trees([agent] * 3), stack_trees([batch, constant_batch, rewarded_batch]))
    result, constant_result, rewarded_result = (
        index_tree(jax.device_get(results), index) for index in range(3)
    )
    assert is_all_finite(result), "an update gave NaN or infinity"
    assert is_all_finite(constant_result), "an update gave NaN or infinity on identical states"
    chex.assert_trees_all_close(
        result[2],
        rewarded_result[2],
        rtol=1e-5,
        custom_message="it must not read the task's reward",
    )


def _create_agent(reward: Reward) -> Explorer:
    learner = DDPG(actor_width=8, critic_width=8)
    return Explorer(learner=learner, reward=reward, batch_size=BATCH_SIZE, recency=2.0)
