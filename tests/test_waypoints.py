"""TLDR's graph of replayed transitions, and the policy that follows it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.csgraph

import exjax
from exjax.agents.tldr import WaypointPolicy
from exjax.agents.waypoints import (
    Route,
    TransitionMemory,
    WaypointPlanner,
    build_adjacency_lists,
    compute_shortest_paths,
)
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.types import Batch

# A U-shaped corridor. Its ends are 1 apart, and 21 steps apart along it.
CORRIDOR = np.float32([(x, 0) for x in range(11)] + [(x, 1) for x in range(10, -1, -1)])


@jax.jit
def plan_corridor_route(states, goal):
    pairs = jnp.stack([states[:-1], states[1:]], 1)
    memory = TransitionMemory(jnp.stack([pairs, pairs[:, ::-1]]), jnp.int32(2))
    return WaypointPlanner(landmark_count=32, lookahead=2).plan_route(memory, lambda x: x, goal)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_waypoints_follow_transitions_around_a_wall(scale):
    states = scale * CORRIDOR
    goal = states[-1] + np.float32(scale / 10)
    route = plan_corridor_route(states, goal)
    expected = [*states[2:-1], goal, goal, goal]
    np.testing.assert_array_equal(jax.vmap(route.get_waypoint)(states), expected)


def test_waypoint_is_the_goal_if_no_transition_connects_landmarks():
    states, goal = np.zeros_like(CORRIDOR), np.float32([3, 4])
    np.testing.assert_array_equal(plan_corridor_route(states, goal).get_waypoint(states[0]), goal)


def test_shortest_paths_match_scipy():
    rng = np.random.default_rng(0)
    points, edges = rng.normal(size=(30, 2)), rng.integers(26, size=(50, 2))
    weights = np.zeros((30, 30))
    weights[*edges.T] = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1)
    target = edges[0, 0]
    expected, predecessors = scipy.sparse.csgraph.dijkstra(weights, False, target, True)
    successors, costs = compute_shortest_paths(
        *build_adjacency_lists(jnp.asarray(points), jnp.asarray(edges)), target
    )
    np.testing.assert_allclose(costs, expected, rtol=1e-5)
    np.testing.assert_array_equal(successors[predecessors >= 0], predecessors[predecessors >= 0])
    assert successors[target] == target


@pytest.mark.parametrize(("batch_count", "expected"), [(2, {1, 2}), (5, {3, 4, 5})])
def test_memory_returns_only_the_latest_written_batches(batch_count, expected):
    memory = WaypointPlanner(landmark_count=1, transition_count=5).init(2, 1)
    for value in range(1, batch_count + 1):
        obs = jnp.full((2, 1), float(value))
        memory = memory.add_batch(Batch(obs, obs, obs[:, 0], obs[:, 0], -obs))
    obs, next_obs = np.asarray(memory.get_pairs())[..., 0].T
    assert set(obs) == expected
    np.testing.assert_array_equal(next_obs, -obs)


def test_default_policy_follows_waypoints_from_the_stall_timeout_onward(monkeypatch):
    config = with_overrides(exjax.load_config("tldr"), {"waypoints.stall_timeout": 2})
    agent = build_experiment(config).agent
    goal, waypoint = jnp.zeros(1), jnp.full(1, 7.0)
    route = Route(jnp.zeros((1, 1)), jnp.ones(1, bool), waypoint[None])
    monkeypatch.setattr(WaypointPlanner, "plan_route", lambda *_: route)
    monkeypatch.setattr(type(agent), "embed_observations", lambda _agent, _state, obs: obs)
    monkeypatch.setattr(type(agent), "reach", lambda _agent, _state, _obs, target, *_: target)
    policy, state = agent.get_goal_policy(), types.SimpleNamespace(memory=())
    assert isinstance(policy, WaypointPolicy)
    carry, targets = policy.init_goal_carry(state, goal), []
    for distance in (5.0, 5.0, 4.0, 4.0, 4.0, 3.0):
        target, carry = policy.act(state, carry, jnp.full(1, distance), None, False)
        targets.append(float(target[0]))
    assert targets == [0, 0, 0, 0, 7, 7]


@pytest.mark.slow
def test_default_config_reaches_goals_behind_walls(tmp_path):
    pytest.importorskip("gymnasium_robotics")
    env = "gymnasium:gymnasium_robotics:PointMaze_Medium-v3"
    overrides = {"env": env, "steps": 100_000, "eval_episodes": 30, "seeds": (101,)}
    summary = exjax.run(with_overrides(exjax.load_config("tldr"), overrides), tmp_path, False)
    assert summary["metrics"]["success_rate"][0] >= 0.9
