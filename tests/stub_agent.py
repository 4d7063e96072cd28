"""An agent whose state is a known function of its seed and step, and an environment for it."""

import jax
import jax.numpy as jnp

from exjax.agents.base import Agent
from exjax.envs.base import Env, Outcome
from exjax.types import Spec

WIDTH = 3


class StubAgent(Agent):
    """Each update adds 1 to every weight, so its return decreases with the step."""

    def init(self, key, spec):
        return {"weights": jax.random.uniform(key, (WIDTH,)) * 64 // 1}

    def act(self, state, carry, obs, key, explore):
        return jnp.full_like(obs, -state["weights"][0] / 128), carry

    def sample(self, buffer, key):
        return {}

    def update(self, state, batch, key):
        return {"weights": state["weights"] + 1}, {}


class StubEnv(Env):
    spec = Spec(obs_size=1, action_size=1, episode_length=2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, state, action):
        return state + 1, Outcome(state + 1, action[0], jnp.array(False))
