"""On random spaces, an environment, its Minari recording and a loaded policy agree."""

import tempfile
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from untrained_runs import write_untrained_run

import exjax
from exjax.agents.base import Agent

minari = pytest.importorskip("minari")

STEP_COUNT = 3
ENV_ID = "RandomSpaces-v0"


class ProjectionAgent(Agent):
    """Each action element depends on each observation element, with another weight."""

    def init(self, key, spec):
        return {"weights": jnp.zeros((spec.obs_size, spec.action_size))}

    def act(self, state, carry, obs, key, explore):
        return jnp.sin(obs @ state["weights"]), carry

    def sample(self, buffer, key):
        return {}

    def update(self, state, batch, key):
        return state, {}


def nest_spaces(leaves):
    def create_containers(children):
        items = st.lists(
            st.tuples(st.sampled_from(["z", "a", "m", "B"]), children),
            min_size=1,
            max_size=3,
            unique_by=lambda item: item[0],
        )
        tuples = st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        return items.map(spaces.Dict) | tuples  # A list of items keeps its order.

    nested = st.recursive(leaves, create_containers, max_leaves=3)
    return create_containers(nested) | leaves


@st.composite
def draw_action_box(draw):
    shape = draw(SHAPES)
    size = int(np.prod(shape))
    low = draw(st.lists(st.integers(-20, 20), min_size=size, max_size=size))
    widths = draw(st.lists(st.sampled_from([3, 0.5, 0, 40]), min_size=size, max_size=size))
    dtype = draw(st.sampled_from([np.float64, np.float32, np.float16]))
    bounds = (np.asarray(x, dtype).reshape(shape) for x in (low, np.add(low, widths)))
    return spaces.Box(*bounds, dtype=dtype)


SHAPES = st.sampled_from([(2,), (2, 3), (1,), (2, 1, 2), ()])
OBSERVATION_LEAVES = st.builds(
    lambda shape, dtype: spaces.Box(0, 9, shape, dtype),
    SHAPES,
    st.sampled_from([np.float64, np.float32, np.int32, np.uint8]),
) | st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2))


def create_scripted_env(observation_space, action_space, observations, received_actions):
    class ScriptedEnv(gymnasium.Env):
        def reset(self, seed=None, options=None):
            self.time = 0
            return observations[0], {}

        def step(self, action):
            received_actions.append(action)
            self.time += 1
            return observations[self.time], 0.0, False, False, {}

    ScriptedEnv.observation_space, ScriptedEnv.action_space = observation_space, action_space
    return ScriptedEnv


def assert_action_equals(space, action, normalized):
    assert action in space
    flat_space = spaces.flatten_space(space)
    low, high = np.float64(flat_space.low), np.float64(flat_space.high)
    expected = low + (normalized + 1) / 2 * (high - low)
    np.testing.assert_allclose(spaces.flatten(space, action), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for authors and links.
@settings(max_examples=12, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(nest_spaces(OBSERVATION_LEAVES), nest_spaces(draw_action_box()))
def test_environment_recording_and_policy_agree(observation_space, action_space):
    observation_space.seed(0)
    observations, received = [observation_space.sample() for _ in range(STEP_COUNT + 1)], []
    vectors = np.float32([spaces.flatten(observation_space, obs) for obs in observations])
    env_class = create_scripted_env(observation_space, action_space, observations, received)
    spec = gymnasium.envs.registration.EnvSpec(ENV_ID, env_class, max_episode_steps=STEP_COUNT)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", directory)
        patch.setitem(gymnasium.registry, ENV_ID, spec)
        config = {"method": f"{__name__}:ProjectionAgent", "env": f"gymnasium:{ENV_ID}"}
        run = exjax.load(write_untrained_run(Path(directory, "run"), config | {"steps": 20}))
        normalized = np.sin(vectors @ np.asarray(run.state["weights"]))[:STEP_COUNT]

        actions = [run.act_in_env(obs) for obs in observations[:STEP_COUNT]]
        for action, expected in zip(actions, normalized, strict=True):
            assert_action_equals(action_space, action, expected)

        @jax.jit
        def run_episode(actions):
            state, obs = run.env.reset(jax.random.key(0))
            return jnp.vstack([obs, jax.lax.scan(run.env.step, state, actions)[1].obs])

        np.testing.assert_array_equal(run_episode(normalized), vectors)
        for action, expected in zip(received[-STEP_COUNT:], normalized, strict=True):
            assert_action_equals(action_space, action, expected)

        collector = minari.DataCollector(env_class())
        collector.reset(seed=0)
        for action in actions:
            collector.step(action)
        collector.create_dataset("recording-v0")
        collector.close()
        steps = jax.device_get(exjax.load_dataset("recording-v0", run.env).steps)
        np.testing.assert_array_equal(steps.obs[0, :STEP_COUNT], vectors[:STEP_COUNT])
        for action, recorded in zip(actions, steps.action[0], strict=False):
            assert_action_equals(action_space, action, recorded)
