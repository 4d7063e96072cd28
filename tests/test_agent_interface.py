"""Properties of every built-in agent and learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_goals
import test_planning
from helpers import GOAL_MAZE, make_finetuning_config, make_small_config

import exjax
from exjax.learners.base import Learner
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.config.unread import check_settings_are_read
from exjax.types import Spec
from exjax.utils import imports, registry

KEY = jax.random.key(0)
SPEC = Spec(obs_size=2, action_size=2, episode_length=20)
OFFLINE = {"env": "d4rl:maze2d-umaze", "dataset": None}
CONFIGS = {
    "explore": make_small_config(),
    "explore_sac": make_small_config(agent__name="sac", reward__name="diayn"),
    "finetune": make_small_config(
        "finetune", env=GOAL_MAZE, reward__name="aps", agent__name="ddpg"
    ),
    "finetune_diffusion": make_finetuning_config(
        "finetune_diffusion", None, **{"reward.name": "exdm"}
    ),
    "tldr": test_goals.make_goal_config(),
    "metra": test_goals.make_goal_config("metra"),
    "plan": test_planning.make_planner_config(**OFFLINE),
    "plan_to_goals": test_planning.make_planner_config("goal_planner", **OFFLINE),
    "offline": with_overrides(exjax.load_config("offline"), {"agent.name": "idql"}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_act_accepts_traced_explore(name):
    agent = exjax.make_agent(CONFIGS[name])

    def act(explore):
        state = agent.init(KEY, SPEC)
        carry = agent.begin_episode(state, None, KEY)
        return jax.jit(agent.act)(state, carry, jnp.ones(2), KEY, explore)[0]

    assert jax.eval_shape(act, True).shape == (2,)


def test_traced_explore_matches_python_bool():
    settings = {"agent.name": "sac", "reward.name": "diayn", "reward.skill_period": 1}
    agent = exjax.make_agent(make_small_config("finetune", env=GOAL_MAZE, **settings))

    @jax.jit
    def act(traced):
        state = agent.init(KEY, SPEC)
        policy = state.learner.policy
        average = jax.tree.map(lambda x: x + 0.1, policy.actor.average)
        policy = policy.replace(actor=policy.actor.replace(average=average))
        state = state.replace(learner=state.learner.replace(policy=policy))
        carry = agent.begin_episode(state, None, KEY)
        return [agent.act(state, carry, jnp.ones(2), KEY, x) for x in (True, False, *traced)]

    results = act((True, False))
    assert not np.allclose(results[0][0], results[1][0])
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-6), results[:2], results[2:])


def test_every_learner_implements_learner_interface():
    for learners in (
        registry.GOAL_LEARNERS,
        registry.DIFFUSION_LEARNERS,
        registry.OFFLINE_LEARNERS,
    ):
        assert all(
            issubclass(imports.resolve_name("agent", name, learners), Learner) for name in learners
        )


def test_policy_network_setting_is_rejected_in_finetuning():
    offline = with_overrides(CONFIGS["offline"], {"agent.net.width": 8})
    check_settings_are_read(offline, build_experiment(offline))
    config = with_overrides(
        CONFIGS["finetune_diffusion"], {"agent.name": "dql", "agent.net.width": 8}
    )
    with pytest.raises(exjax.InputError, match=r"agent\.net\.width would have no effect"):
        check_settings_are_read(config, build_experiment(config))
