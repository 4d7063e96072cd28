"""The online loop: steps in several environments and updates, fused in one program."""

import dataclasses
import math
from fractions import Fraction
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from annotated_types import Ge, Le

from exjax.agents.base import Agent
from exjax.data.buffer import MAX_ROWS, Buffer
from exjax.envs.base import Env
from exjax.errors import InputError
from exjax.settings import STATIC, Count, NonNegativeInt, Settings
from exjax.training import rollout, start_pool
from exjax.training.loop import Loop, LoopState, MetricAccumulator, run_updates
from exjax.types import Array, Key, Metrics, PyTree


class OnlineLoopConfig(Settings):
    """Steps are environment steps, counted over all of a seed's environments."""

    num_envs: Count = 1  # The number of parallel environments per seed.
    #: Gradient updates per environment step.
    updates_per_step: Annotated[float, Ge(0.001), Le(1000), STATIC] = 0.5
    warmup: NonNegativeInt = 4000  # Steps before the first update.
    warmup_actions: Literal["uniform", "policy"] = "uniform"  # The source of actions in warmup.
    capacity: Count = 1_000_000  # The replay buffer's size in steps.
    keep_physics: bool = False  # Also stores qpos and qvel, so that steps can be relabeled.

    def check_consistency(self) -> None:
        if self.capacity > MAX_ROWS * self.num_envs:
            raise InputError(
                f"capacity={self.capacity} is over the limit of {MAX_ROWS:,} steps per environment"
            )
        if self.updates_per_step * self.num_envs > 2**20:
            raise InputError(f"updates_per_step × num_envs is over the limit of {2**20:,}")

    @property
    def warmup_iterations(self) -> int:
        return -(-self.warmup // self.num_envs)

    @property
    def updates_per_iteration(self) -> Fraction:
        return Fraction(self.updates_per_step * self.num_envs).limit_denominator(1000)

    def count_updates(self, iteration: Array) -> Array:
        """Returns the number of updates in `iteration`. A fractional rate is spread evenly."""
        numerator, denominator = self.updates_per_iteration.as_integer_ratio()
        phase = (iteration - self.warmup_iterations) % denominator
        is_training = iteration >= self.warmup_iterations
        return is_training * (
            (phase + 1) * numerator // denominator - phase * numerator // denominator
        )


@dataclasses.dataclass(frozen=True)
class OnlineLoop(Loop):
    """An iteration is one step in every environment, and then the updates that are due."""

    env: Env
    loop_config: OnlineLoopConfig

    def __hash__(self) -> int:
        return hash((id(self.env), self.loop_config))  # A user's environment may not be hashable.

    @property
    def steps_per_iteration(self) -> int:  # type: ignore[override]
        return self.loop_config.num_envs

    @property
    def warmup_iterations(self) -> int:  # type: ignore[override]
        return self.loop_config.warmup_iterations

    def init(self, agent: Agent, key: Key, data: None = None) -> LoopState:
        agent_key, rollout_key, key = jax.random.split(key, 3)
        env, loop_config = self.env, self.loop_config
        state = agent.init(agent_key, env.spec)
        rollout_states = rollout.start_episodes(
            env, agent, state, rollout_key, loop_config.num_envs
        )

        carry, env_state = jax.tree.map(
            lambda x: x[0], (rollout_states.carry, rollout_states.env_state)
        )
        extras = rollout.get_step_extras(env, agent, carry, env_state, loop_config.keep_physics)
        if loop_config.keep_physics and "qpos" not in extras:
            raise InputError("keep_physics needs an environment with qpos and qvel")
        buffer = Buffer.empty(
            env.spec,
            loop_config.capacity,
            loop_config.num_envs,
            extras,
            agent.episode_extras(carry),
        )
        buffer = agent.extend_buffer(buffer, state, env.spec)

        metric_accumulator = MetricAccumulator.create(agent, state, buffer, key)
        visits = jnp.zeros(env.bins.reachable.shape, jnp.int32) if env.bins else None
        visits = self._count_visits(visits, rollout_states.obs, rollout_states.time == 0)
        return LoopState(state, buffer, rollout_states, visits, metric_accumulator, key)

    @property
    def start_pool_period(self) -> int | None:  # type: ignore[override]
        return start_pool.get_period(self.env)

    def sample_starts(self, key: Key, iteration: int | Array) -> PyTree:
        return start_pool.sample_pool(self.env, self.loop_config.num_envs, key, iteration)

    def run_chunk(
        self, agent: Any, state: LoopState, start: Array, stop: Array, data: None, starts: PyTree
    ) -> LoopState:
        def run_iteration(iteration: Array, state: LoopState) -> LoopState:
            collect_key, update_key = jax.random.split(jax.random.fold_in(state.key, iteration))
            is_warmup = iteration < self.loop_config.warmup_iterations
            uniform = is_warmup & (self.loop_config.warmup_actions == "uniform")
            state = self.collect_step(agent, state, collect_key, uniform, starts)
            if not agent.learns:
                return state
            updates = self.loop_config.count_updates(iteration)
            max_updates = math.ceil(self.loop_config.updates_per_iteration)
            return run_updates(agent, state, state.buffer, update_key, updates, max_updates)

        return jax.lax.fori_loop(start, stop, run_iteration, state)

    def compute_log_metrics(
        self, metric_accumulator: MetricAccumulator, visits: Array | None
    ) -> Metrics:
        metrics = {"unstable_steps": metric_accumulator.unstable} | super().compute_log_metrics(
            metric_accumulator, visits
        )
        if self.env.has_reward:
            metrics["train_return"] = metric_accumulator.returns / metric_accumulator.episodes
        if self.env.bins and visits is not None:
            metrics |= self.env.bins.scores(visits)
        return metrics

    def collect_step(
        self, agent: Agent, state: LoopState, key: Key, uniform: Array, starts: PyTree = None
    ) -> LoopState:
        """Steps every environment once, stores the transitions, and resets finished episodes."""
        step_key, restart_key = jax.random.split(key)
        env, metric_accumulator = self.env, state.metric_accumulator
        stepped_states, transition = rollout.step_episodes(
            env,
            agent,
            state.agent,
            state.rollout_states,
            jax.random.split(step_key, self.loop_config.num_envs),
            uniform=uniform,
            infos=self.loop_config.keep_physics,
        )
        buffer = state.buffer.add(transition)
        rollout_states = rollout.reset_episodes(
            env, agent, state.agent, buffer, stepped_states, transition.done, restart_key, starts
        )

        visited_obs = jnp.concatenate([transition.next_obs, rollout_states.obs])
        visits = self._count_visits(
            state.visits, visited_obs, jnp.concatenate([transition.valid, transition.done])
        )
        is_completed = transition.done & transition.valid
        metric_accumulator = metric_accumulator._replace(
            returns=metric_accumulator.returns
            + jnp.sum(stepped_states.total_reward, where=is_completed),
            episodes=metric_accumulator.episodes + is_completed.sum(),
            unstable=metric_accumulator.unstable + jnp.sum(~transition.valid),
        )
        return state.replace(
            buffer=buffer,
            rollout_states=rollout_states,
            visits=visits,
            metric_accumulator=metric_accumulator,
        )

    def _count_visits(self, visits: Array | None, obs: Array, mask: Array) -> Array | None:
        if self.env.bins is None or visits is None:
            return None
        return self.env.bins.count(visits, self.env.position(obs), mask)
