"""Goal-conditioned agents: TLDR, METRA and their learners."""

import dataclasses
import json

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import RANDOM_AGENT, StepCounterEnv, assert_identical, load_loop_state, train_agent

import exjax
from exjax.agents.hindsight_relabeling import HindsightRelabeler
from exjax.agents.metra import compute_metra_reward
from exjax.agents.tldr import TLDRCarry, progress
from exjax.cli import main
from exjax.data import d4rl_writer
from exjax.data.buffer import Transition
from exjax.learners import qrl, sac
from exjax.learners.temporal_distance import TemporalDistanceEncoder, spread_loss, step_slack
from exjax.preprocessing.observations import ObservationPreprocessor
from exjax.rewards.tldr import TemporalNovelty
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.training import episode_metrics
from exjax.training.goal_evaluation import compute_distance_metrics
from exjax.types import Batch, Spec
from exjax.utils.tree_utils import is_all_finite

KEY = jax.random.key(0)
SMALL_OVERRIDES = {
    "steps": 800,
    "warmup": 200,
    "episode_length": 20,
    "log_every": 400,
    "eval_episodes": 1,
}
SMALL_OVERRIDES |= {"batch_size": 16, "inputs.frequencies": 2, "encoder.width": 8, "capacity": 1000}
SMALL_TLDR_OVERRIDES = {"goal_candidate_count": 32}
SMALL_TLDR_OVERRIDES |= {"waypoints.landmark_count": 16, "waypoints.transition_count": 512}
WIDTHS = {"actor_width": 8, "critic_width": 8}


def make_goal_config(base="tldr", **overrides):
    learners = ("agent", "goal_agent") if base == "tldr" else ("agent",)
    small = {f"{learner}.{key}": size for learner in learners for key, size in WIDTHS.items()}
    small |= SMALL_TLDR_OVERRIDES if base == "tldr" else {}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return with_overrides(exjax.load_config(base), SMALL_OVERRIDES | small | overrides)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("tldr")
    exjax.run(make_goal_config(), workdir, False)
    return workdir


def test_squashed_gaussian_density_matches_change_of_variables():
    mean, log_std, noise = np.random.default_rng(0).normal(size=(3, 5, 2)) / 2
    action, log_prob = sac.sample_squashed_gaussian(jnp.hstack([mean, log_std]), jnp.asarray(noise))
    np.testing.assert_allclose(action, np.tanh(mean + np.exp(log_std) * noise), atol=1e-6)
    gaussian = scipy.stats.norm.logpdf(np.arctanh(action), mean, np.exp(log_std))
    np.testing.assert_allclose(log_prob, (gaussian - np.log(1 - action**2)).sum(-1), atol=1e-3)


def test_sac_converges_to_best_bandit_action_and_target_entropy():
    learner = sac.SAC(actor_width=16, critic_width=32, learning_rate=5e-3, target_entropy=-1.0)
    obs = jnp.ones((64, 1))

    def train_step(state, key):
        action = jax.random.uniform(key, (64, 1), minval=-1)
        batch = Batch(obs, action, -((action[:, 0] - 0.4) ** 2), jnp.zeros(64), obs)
        return learner.update(state, batch, jax.random.fold_in(key, 1))

    state, metrics = jax.lax.scan(train_step, learner.init(KEY, 1, 1), jax.random.split(KEY, 1000))
    assert float(learner.act(state, obs[0], KEY, False)[0]) == pytest.approx(0.4, abs=0.05)
    assert float(metrics["entropy"][-200:].mean()) == pytest.approx(-1, abs=0.1)


def test_encoder_losses_and_goal_reward_match_closed_form():
    distance = np.array([0.0, 500.0, 900.0])
    expected = np.mean(100 * np.log1p(np.exp((500 - distance) / 100)))
    assert float(spread_loss(jnp.asarray(distance), 500, 100)) == pytest.approx(expected)
    steps = jnp.array([[0.0, 0, 0, 0], [4, 0, 0, 0]])
    assert float(step_slack(0 * steps, steps, 1e-3)) == pytest.approx((1e-3 - 3) / 2)
    assert progress(jnp.array([3.0, 4]), jnp.array([0.0, 1]), jnp.zeros(2)) == 4


def test_temporal_distance_matches_step_count():
    """The ends of the U-shaped path are 2 units apart in space, and 22 steps apart."""
    path = jnp.float32([*((x, 0) for x in range(11)), (10, 1), *((10 - x, 2) for x in range(11))])
    path = (path - path.mean(0)) / path.std(0)
    encoder = TemporalDistanceEncoder(
        width=32, output_scale=5.0, learning_rate=2e-3, initial_lagrange_multiplier=100.0
    )

    def train_step(state, key):
        index = jax.random.randint(key, (32,), 0, len(path) - 1)
        return encoder.update(state, path[index], path[index + 1])

    state, _ = jax.lax.scan(train_step, encoder.init(KEY, 2), jax.random.split(KEY, 1500))
    np.testing.assert_allclose(encoder.distance(state, path[0], path), np.arange(23), atol=2.5)


def test_novelty_matches_numpy():
    phi, next_phi = np.random.default_rng(0).normal(size=(2, 20, 4)).astype(np.float32)
    batch, reward = Batch(phi, None, None, None, next_phi), TemporalNovelty(neighbours=3)
    state, _ = reward.update(reward.init(KEY, None), batch, KEY)
    before, after = (np.sort(scipy.spatial.distance.cdist(x, phi))[:, :3] for x in (phi, next_phi))
    mean_distance = np.mean([before, after])
    rho = [np.log1p(np.maximum(d / mean_distance - 1e-4, 0).mean(1)) for d in (before, after)]
    np.testing.assert_allclose(reward.reward(state, batch, KEY), rho[1] - rho[0], atol=1e-4)


def test_interval_union_length_matches_grid_count():
    low, high = np.random.default_rng(0).integers(0, 12, (2, 200, 5))
    cells = np.arange(12)[:, None, None]
    expected = ((low <= cells) & (cells < high)).any(-1).sum(0)
    np.testing.assert_array_equal(
        qrl.compute_union_length(jnp.float32(low), jnp.float32(high)), expected
    )


def test_hindsight_goals_are_later_states_of_same_episode_after_buffer_wraps():
    buffer = train_agent(
        StepCounterEnv(length=7), RANDOM_AGENT, 100, num_envs=3, capacity=90
    ).buffer
    index = buffer.draw(KEY, 4000)
    exploring = jnp.arange(4000) % 2 == 0
    batch = buffer.get_n_step_batch(index, 1, 1.0).with_extras(
        exploring=exploring, goal=-jnp.ones((4000, 2))
    )
    extras = HindsightRelabeler().relabel_goals(buffer, index, batch, jax.random.key(1)).extras
    goal, obs = np.asarray(extras["goal"]), np.asarray(batch.obs)
    keeps_goal = goal[:, 0] == -1
    assert not keeps_goal[::2].any()
    assert keeps_goal[1::2].mean() == pytest.approx(0.2, abs=0.03)
    np.testing.assert_array_equal(goal[~keeps_goal, 0], obs[~keeps_goal, 0])
    offset = (goal - obs)[:, 1]
    assert set(offset[~keeps_goal]) == set(range(1, 8))
    np.testing.assert_array_equal(extras["arrived"], ~keeps_goal & (offset == 1))


def test_slow_feature_weights_suppress_fast_entries():
    inputs = ObservationPreprocessor(standardize=True, favour_slow=True)
    rng = np.random.default_rng(0)
    obs = np.stack([np.cumsum(rng.normal(size=2000)), rng.normal(size=2000)], -1)
    batch = Batch(obs[:-1], None, None, None, obs[1:])
    slow, fast = inputs.update(inputs.init(KEY, Spec(2, 1, 10)), batch).slow_feature_weights
    assert slow > 0.95 > 0.01 > fast


@pytest.mark.parametrize(("name", "bins", "goals"), [("large", 736, 7), ("ultra", 1424, 21)])
def test_pointmaze_matches_paper_layout_and_blocks_walls(name, bins, goals):
    env = exjax.make_env(f"pointmaze:{name}")
    assert (env.bins.reachable.sum(), env.goal_set.count) == (bins, goals)
    assert all(env.blocks.is_free(goal) for goal in env.goal_set.sample_positions(KEY))
    np.testing.assert_allclose(env.step(jnp.zeros(2), jnp.array([1.0, 5]))[0], [0.6, 0.6])
    np.testing.assert_allclose(env.step(jnp.array([-1.7, 0]), -jnp.ones(2))[0], [-1.7, -0.6])


def test_goal_success_uses_any_step_and_goal_distance_uses_last():
    env = exjax.make_env("pointmaze:large")
    path = jnp.zeros((3, 2, 2)).at[..., 0].set(jnp.array([[0, 0], [4.6, 4.4], [8, 5]]))
    goals = jnp.broadcast_to(jnp.array([5.0, 0]), (3, 2, 2))
    valid = jnp.array([[True, True], [True, True], [True, False]])
    transitions = Transition(*[None] * 3, path, None, None, valid, {}, {"goal": goals})
    assert jax.tree.map(
        float, episode_metrics.compute_task_metrics(env, transitions)
    ) == pytest.approx({"goals_reached": 7 / 2, "goal_distance": (3 + 0.6) / 2})


def test_distance_correlation_matches_scipy_spearman():
    class EuclideanAgent:
        def distance(self, state, obs, goal):
            return jnp.linalg.norm(obs - goal, axis=-1)

    env = exjax.make_env("pointmaze:large")
    positions, path_lengths = env.wall_map.get_shortest_paths()
    assert (len(path_lengths), path_lengths.max()) == (46, 19)
    pairs = scipy.spatial.distance.pdist(positions), scipy.spatial.distance.squareform(path_lengths)
    correlation = compute_distance_metrics(env, EuclideanAgent(), None, KEY)["distance_correlation"]
    assert float(correlation) == pytest.approx(scipy.stats.spearmanr(*pairs).statistic, abs=1e-3)


def test_run_writes_goal_metrics_and_figures(run):
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    names = {"coverage", "bins", "goals_reached", "goal_distance", "distance_correlation"}
    assert metrics.keys() == names
    assert metrics["bins"][0] == pytest.approx(736 * metrics["coverage"][0])
    figures = {path.stem for path in (run / "figures").iterdir()}
    assert {"visits", "paths", "steps_from_start"} <= figures


def test_episodes_target_stored_states_and_explore_after_switch(run):
    table = d4rl_writer.from_buffer(exjax.load(run).buffer)
    exploring, goals = table["infos/exploring"].reshape(-1, 20), table["infos/goal"][::20]
    assert exploring[:8].all()
    assert (np.diff(exploring.astype(int)) >= 0).all()
    assert 0 < exploring[8:, -1].mean() < 1
    assert all((table["next_observations"] == goal).all(1).any() for goal in goals[8:])
    goal_norm = np.linalg.norm(goals[8:], axis=1).mean()
    assert goal_norm > 1.5 * np.linalg.norm(table["observations"][:160], axis=1).mean()


def test_run_resumes_exactly(run, tmp_path):
    exjax.run(make_goal_config(steps=400), tmp_path, False)
    exjax.run(make_goal_config(), tmp_path, False)
    assert_identical(load_loop_state(run, 0), load_loop_state(tmp_path, 0))


def test_loaded_policy_accepts_arbitrary_goal(run, tmp_path):
    loaded, obs = exjax.load(run), np.random.default_rng(0).normal(size=(5, 2))
    goal = loaded.goal_at([8, 0])
    actions = loaded.act(obs, goal=goal)
    carry = TLDRCarry(goal, jnp.int32(9))
    np.testing.assert_allclose(actions[3], loaded.act(obs[3], carry=carry), atol=1e-6)
    assert not np.allclose(actions, loaded.act(obs, goal=[0, 8]))
    np.testing.assert_allclose(loaded.distance(obs, obs), 0, atol=1e-4)

    assert main(["rollout", str(run), "--goal", "8,0", "--out", str(tmp_path / "out.h5")]) == 0
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(np.unique(file["infos/goal"], axis=0), [[8, 0]])


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ([1, 2, 3], r"goals have 2 entries, but these have shape \(3,\)"),
        (1.0, "goals have 2 entries"),
        (np.zeros((4, 2)), r"goals of shape \(4, 2\) do not pair"),
        ([np.nan, 0], "NaN"),
    ],
)
def test_invalid_goal_raises_input_error(run, goal, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.load(run).act(np.zeros((5, 2)), goal=goal)


def test_explorer_rejects_goal(finished_run):
    with pytest.raises(exjax.InputError, match="has no goal policy"):
        exjax.load(finished_run).act([0, 0], goal=[1, 1])


QRL = {f"goal_agent__{key}": 4 for key in ("latent_size", "components", "intervals")}
VARIANTS = {
    "metra": make_goal_config("metra"),
    "one_hot": make_goal_config("metra", skill_space="one_hot"),
    "sparse": make_goal_config(goal_reward="sparse"),
    "qrl": make_goal_config(goal_agent__name="qrl", **QRL),
    **{name: make_goal_config(reward__name=name) for name in ("rnd", "apt", "disagreement")},
}


@pytest.mark.parametrize(("name", "direction"), [("metra", [0, 1]), ("one_hot", [-1, 1])])
def test_metra_reward_is_displacement_along_skill(name, direction):
    step = np.array([2.0, 5])
    actual = exjax.make_agent(VARIANTS[name]).get_direction(jnp.array([0.0, 1]))
    assert compute_metra_reward(step, 2 * step, actual) == step @ direction


def test_qrl_critic_loss_matches_numpy():
    obs, action, next_obs = np.random.default_rng(0).normal(size=(3, 6, 2))

    def compute_asymmetric_distance(start, end):
        return np.maximum(end - start, 0).sum(-1)

    critic = qrl.Quasimetric(lambda x: x, lambda _, a: a, compute_asymmetric_distance)
    predicted = obs + action
    loss, violation = qrl.compute_qrl_critic_loss(
        critic, obs, action, next_obs, 3.0, 5.0, 2.0, 0.25, 0.1
    )
    excess = np.mean(np.maximum(compute_asymmetric_distance(obs, next_obs) - 1, 0) ** 2) - 0.25**2
    spread = np.mean(
        2 * np.log1p(np.exp((5 - compute_asymmetric_distance(obs, np.roll(next_obs, 1, 0))) / 2))
    )
    errors = np.mean(
        np.square(
            [
                compute_asymmetric_distance(predicted, next_obs),
                compute_asymmetric_distance(next_obs, predicted),
            ]
        )
    )
    np.testing.assert_allclose([loss, violation], [spread + 3 * excess + errors / 10, excess], 1e-5)


@pytest.mark.parametrize("discount", [0.5, 0.0])
def test_goal_batch_has_zero_discount_only_at_termination_and_state_features_as_goal(discount):
    class BatchRecordingSAC(sac.SAC):
        def update(self, state, batch, key):
            return state, {"batch": batch}

    agent = exjax.make_agent(make_goal_config(discount=discount))
    env = StepCounterEnv(length=3, terminates=True)
    buffer = train_agent(env, RANDOM_AGENT, 30).buffer
    steps = buffer.steps._replace(extras={"exploring": jnp.ones(buffer.steps.reward.shape, bool)})
    goals = {"goal": jnp.zeros((*buffer.episodes.length.shape, 2))}
    buffer = buffer.replace(steps=steps, episodes=buffer.episodes._replace(extras=goals))
    agent = dataclasses.replace(agent, goal_learner=BatchRecordingSAC(**vars(agent.goal_learner)))

    @jax.jit
    def run_update():
        batch = agent.sample(buffer, KEY)
        state = agent.init(KEY, env.spec)
        at_goal = batch.with_extras(goal=batch.obs)
        return batch.next_obs[:, 1] == 3, agent.update(state, at_goal, KEY)[1]["goal_batch"]

    terminated, goal_batch = run_update()
    assert 0 < terminated.mean() < 1
    np.testing.assert_allclose(goal_batch.discount, agent.goal_discount * ~terminated)
    np.testing.assert_allclose(goal_batch.extras["goal"], goal_batch.obs[:, :2], atol=1e-6)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_logs_scalars(name):
    metrics = build_experiment(VARIANTS[name]).shapes.metric_accumulator.metrics
    assert {"critic_loss", "intrinsic_reward"} <= metrics.keys()
    assert {value.shape for value in metrics.values()} == {()}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_trains_under_vmap(name, tmp_path):
    config = VARIANTS[name] | {"env": "maze:square_a", "seeds": (0, 1), "group_size": 2}
    summary = exjax.run(config, tmp_path, False)["metrics"]
    assert is_all_finite(load_loop_state(tmp_path, 1).agent)
    assert len(set(summary["goal_distance"])) == 2
    evaluated = exjax.evaluate(tmp_path)["metrics"]["goal_distance"]
    assert evaluated == pytest.approx(summary["goal_distance"], rel=0.02)


@pytest.mark.slow
def test_environment_without_position_trains_and_reports_no_coverage(tmp_path):
    summary = exjax.run(
        make_goal_config(env="helpers:StepCounterEnv", episode_length=None), tmp_path, False
    )
    assert not {"coverage", "bins", "goals_reached"} & summary["metrics"].keys()
    loaded = exjax.load(tmp_path)
    assert loaded.act([0.5, 0], goal=[0.5, 3]).shape == (1,)
    with pytest.raises(exjax.InputError, match="has no positions"):
        loaded.goal_at([0, 0])


@pytest.mark.slow
def test_default_config_reaches_pointmaze_goals(tmp_path):
    config = with_overrides(exjax.load_config("tldr"), {"steps": 300_000})
    metrics = exjax.run(config, tmp_path, False)["metrics"]
    assert metrics["coverage"][0] > 0.95
    assert metrics["goals_reached"][0] > 5
    assert metrics["distance_correlation"][0] > 0.9
