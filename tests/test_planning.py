"""The diffusion planner, its scorers, and offline training runs."""

import dataclasses
import json
import shutil
import signal

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import struct
from helpers import assert_identical, find_shared_file, load_loop_state
from test_datasets import make_counting_table, write_hdf5

import exjax
from exjax.agents.planner.agent import PlannerCarry
from exjax.agents.planner.distance_scorer import TemporalDistanceScorer
from exjax.agents.planner.inverse_dynamics import InverseDynamics, InverseDynamicsState
from exjax.agents.planner.scorers import PlanCritic, ScorerBatch, ValueSumScorer
from exjax.agents.planner.trajectory_diffusion import TrajectoryDiffusion, TrajectoryDiffusionState
from exjax.agents.planner.value_targets import ValueTargetConfig
from exjax.cli import main
from exjax.data import loading, trajectory_sampling
from exjax.data.buffer import Transition
from exjax.diffusion.denoising import NoiseSampler
from exjax.learners.offline import compute_weighted_bc_loss
from exjax.networks.model import EMATrainState, TrainState
from exjax.networks.optimizers import AdamWConfig
from exjax.preprocessing.observations import DatasetPreprocessor
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.replica_group import Replica
from exjax.runs.run import Run
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training import episode_metrics
from exjax.training.offline import annotate_dataset
from exjax.types import Batch, Spec

KEY = jax.random.key(0)
NET = {"width": 4, "depth": 1, "heads": 1, "expansion": 1}
SMALL_OVERRIDES = {
    **{"steps": 20, "log_every": 5, "eval_episodes": 4, "batch_size": 4, "candidates": 5},
    **{"inputs.frequencies": 2, "plans.horizon": 3, "plans.sampler_steps": 2, "plans.net": NET},
    **{"inverse.net.width": 4, "inverse.net.blocks": 0, "inverse.sampler_steps": 2},
    **{"energy.encoder.net": NET, "energy.encoder.width": 4, "energy.encoder.window": 4},
    **{"energy.predictor.net": NET, "energy.predictor.window": 4, "energy.test_windows": 16},
    **{"energy.predictor.rollout_steps": 1, "energy.baselines": False},
}


def make_planner_config(base="sage", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return with_overrides(exjax.load_config(base), SMALL_OVERRIDES | overrides)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "umaze.h5"
    exjax.rollout("waypoint", file, "d4rl:maze2d-umaze", episodes=10)
    return make_planner_config(dataset=file, env="d4rl:maze2d-umaze", episode_length=40)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sage")
    exjax.run(config, workdir, False)
    return workdir


def test_learning_rate_has_linear_warmup_and_cosine_decay():
    rates = AdamWConfig(
        learning_rate=2.0, warmup=0.2, final_learning_rate_fraction=0.1
    ).compute_learning_rate(jnp.array([0, 9, 60, 100]), 100)
    np.testing.assert_allclose(rates, [0.1, 1, 1.1, 0.2], rtol=1e-5)


def test_weighted_cloning_loss_matches_closed_form():
    loss = compute_weighted_bc_loss(jnp.zeros((2, 2)), jnp.ones((2, 2)), jnp.array([-1.0, 9]), 2.0)
    assert float(loss) == pytest.approx(np.exp(-2) + 100)


def test_distance_score_matches_closed_form():
    plans = jnp.array([[[0.0], [1], [4]], [[0], [-1], [5]]])
    carry = PlannerCarry.from_goal(
        jnp.array([4.0]), horizon=3, history_length=2
    ).append_observation(jnp.ones(1))

    def compute_scores(**weights):
        return TemporalDistanceScorer(
            use_euclidean_distance=True, patience=0.5, **weights
        ).score_plans(None, None, plans, carry)

    np.testing.assert_allclose(compute_scores(), [2, 1 / 3], 1e-5)
    np.testing.assert_allclose(
        compute_scores() - compute_scores(jump_weight=1.0), [1.5 / 3, 4.5 / 3], 1e-5
    )
    revisit_penalty = [2 / 3, 2 / 3 * np.exp(-4)]
    np.testing.assert_allclose(
        compute_scores() - compute_scores(trail_weight=1.0), revisit_penalty, atol=1e-5
    )


class LinearNetwork(struct.PyTreeNode):
    """Replaces a network with one that NumPy can reproduce: x·W, with any condition appended."""

    weights: jax.Array

    def __call__(self, x, t, condition=None, key=None):
        return (x if condition is None else jnp.concatenate([x, condition], -1)) @ self.weights


class LinearCritic(struct.PyTreeNode):
    weights: jax.Array

    def __call__(self, plans):
        return jnp.sum(plans * self.weights, (1, 2))


def compute_vp_coefficients(t):
    """Returns α and σ, each [batch, 1], for β(t) = 0.1 + 19.9t."""
    alpha = np.exp(-0.5 * (0.1 * np.float64(t) + 19.9 * np.float64(t) ** 2 / 2))[:, None]
    return alpha, np.sqrt(1 - alpha**2)


@pytest.mark.parametrize(("relative", "prediction_type"), [(False, "noise"), (True, "velocity")])
def test_plan_diffusion_loss_matches_numpy(relative, prediction_type):
    rng = np.random.default_rng(0)
    plans, returns = rng.normal(1, 2, (5, 3, 2)), rng.uniform(-1, 1, 5)
    weights = rng.normal(size=(6 if relative else 2, 2))
    model = TrajectoryDiffusion(
        horizon=3, relative=relative, prediction_type=prediction_type, return_weight=0.7
    )

    @jax.jit
    def compute_loss(plans):
        state = TrajectoryDiffusionState(
            EMATrainState.create(LinearNetwork(jnp.array(weights))), None
        )
        return model.update(model.fit_scale(state, plans), jnp.sin, plans, returns, KEY, 10)[1]

    (t,), (noise,) = jax.device_get(model.noising.independent(KEY, 1, (5, 4)))
    alpha, sigma = (c[..., None] for c in compute_vp_coefficients(t))
    origin, noise = plans[:, :1] * relative, noise.reshape(5, 2, 2)
    offset_rms = np.sqrt(np.mean((plans[:, 1:] - origin) ** 2, 0))
    x_t = alpha * (plans[:, 1:] - origin) / offset_rms + sigma * noise
    tokens = np.sin(origin + offset_rms * x_t)
    if relative:
        tokens = np.concatenate([x_t, tokens, np.sin(plans[:, [0, 0]])], -1)
    predicted = tokens @ weights
    if prediction_type == "velocity":
        predicted = sigma * x_t + alpha * predicted
    errors = np.mean((predicted - noise) ** 2, (1, 2))
    expected = np.mean(np.exp(0.7 * (returns - 1)) * errors)
    assert float(compute_loss(plans)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("conditioning", ["concatenated", "relative_xy", "delta"])
def test_inverse_dynamics_loss_matches_numpy(conditioning):
    rng = np.random.default_rng(0)
    obs, target = rng.normal(size=(2, 5, 3))
    actions, weights = rng.uniform(-1, 1, (5, 2)), rng.normal(size=(8, 2))
    model = InverseDynamics(conditioning=conditioning)

    @jax.jit
    def compute_loss(batch):
        state = InverseDynamicsState(
            EMATrainState.create(LinearNetwork(jnp.array(weights))), None, 2
        )
        state = model.fit_scale(state, batch.obs, batch.next_obs)
        return model.update(state, jnp.sin, batch, KEY, 10)[1]

    position, delta = obs * [1, 1, 0], target - obs
    condition = {
        "concatenated": [np.sin(obs), np.sin(target)],
        "relative_xy": [np.sin(obs - position), np.sin(target - position)],
        "delta": [np.sin(obs), delta / np.sqrt(np.mean(delta**2, 0))],
    }[conditioning]
    (t,), (noise,) = jax.device_get(NoiseSampler().independent(jax.random.split(KEY)[0], 1, (5, 2)))
    alpha, sigma = compute_vp_coefficients(t)
    predicted = np.hstack([alpha * actions + sigma * noise, *condition]) @ weights
    expected = np.sum((predicted - noise) ** 2) / 5
    loss = compute_loss(Batch(obs, actions, None, None, target))
    assert float(loss) == pytest.approx(expected, rel=1e-4)


def test_plan_critic_converges_to_least_squares_solution():
    rng = np.random.default_rng(0)
    plans, returns = rng.normal(size=(20, 3, 2)), rng.uniform(-1, 1, 20)
    solution, (residual,), *_ = np.linalg.lstsq(plans.reshape(20, 6), returns)
    scorer = PlanCritic(optimizer=AdamWConfig(learning_rate=0.03))
    batch = ScorerBatch(jnp.array(plans), jnp.array(returns), None)
    state, metrics = jax.lax.scan(
        lambda state, _: scorer.update(state, batch, 300),
        TrainState.create(LinearCritic(jnp.zeros((3, 2)))),
        length=300,
    )
    losses = np.asarray(metrics["scorer_loss"])
    np.testing.assert_allclose(losses[[0, -1]], [np.mean(returns**2), residual / 20], rtol=1e-4)
    scores = scorer.score_plans(state, lambda x: 2 * x, batch.plans, None)
    np.testing.assert_allclose(scores, 2 * plans.reshape(20, 6) @ solution, atol=1e-3)


def test_quantile_encoding_separates_sides_of_thin_wall():
    x = np.float32([*np.linspace(-1, 1, 800), *[-0.005, 0.005] * 100])[:, None]
    table = {"observations": x, "next_observations": x, "actions": x, "rewards": x}
    buffer = loading.load_table(table | {"terminals": np.ones(1000)}, "table", None)
    inputs = DatasetPreprocessor(quantiles=20)
    state = inputs.fitted(inputs.init(KEY, Spec(1, 1, 1)), buffer)
    left, right, distant = inputs.prepared(state, jnp.array([[-0.005], [0.005], [0.5]]))[:, 1:]
    assert np.abs(right - left).max() > 0.5
    assert float(distant.mean()) == pytest.approx(np.mean(x < 0.5) - 0.5, abs=0.01)


def test_goal_objective_charges_only_steps_before_goal():
    table = make_counting_table([8], [False]) | {"rewards": np.float32(np.arange(8) == 4)}
    buffer = loading.load_table(table, "table", None)
    spec = Spec(3, 2, 8, has_sparse_goal_reward=True)
    objective, index = ValueTargetConfig(discount=0.5), trajectory_sampling.list_all_rows(buffer)
    strides = objective.gather_strides(
        buffer, objective.compute_return_annotations(buffer, spec), index, spec, stride=3
    )
    np.testing.assert_allclose(strides.reward, [-1.75, -1.75, -1.5, -1, 0, -1.75, -1.5, -1])
    np.testing.assert_allclose(strides.discount, [1 / 8, 1 / 8, 0, 0, 0, 1 / 8, 1 / 4, 1 / 2])


@pytest.mark.parametrize(("latched", "score"), [(False, 2 + 0), (True, 2 + 2)])
def test_value_scorer_converges_to_fixed_point(latched, score):
    """Two absorbing states, with rewards 1 and 0."""
    scorer = ValueSumScorer(
        width=8, target_rate=0.2, optimizer=AdamWConfig(learning_rate=1e-2), latched=latched
    )
    obs = jnp.eye(2)
    batch = ScorerBatch(None, None, Batch(obs, None, obs[0], jnp.full(2, 0.5), obs))
    state = jax.lax.fori_loop(
        0, 500, lambda _, state: scorer.update(state, batch, 500)[0], scorer.init(KEY, obs)
    )
    plan = obs[jnp.array([[1, 0, 1]])]
    np.testing.assert_allclose(scorer.score_plans(state, lambda x: x, plan, None), score, atol=0.02)


def test_sweep_points_share_buffer_but_not_returns(config, tmp_path):
    points = exjax.grid(config, {"objective.discount": [0.5, 0.9]}, **{"objective.goal": False})
    runs = [Run(build_experiment(point), tmp_path / name) for name, point in points.items()]
    loaded = {}
    for run in runs:
        with run.open_directory(loaded):
            pass
    first, second = (run.data[0].dataset for run in runs)
    assert first.buffer is second.buffer
    assert Replica(runs[0], 0).get_group_key() != Replica(runs[1], 0).get_group_key()


def test_sampled_windows_keep_stride_and_episode():
    experiment = build_experiment(
        make_planner_config(env="none:3x2", dataset=__file__, stride=3, batch_size=500)
    )
    table = make_counting_table([40, 2, 25] * 20, [False] * 60)
    data = annotate_dataset(
        experiment.agent, loading.load_table(table, "table", None), experiment.env.spec
    )
    batch = jax.jit(type(experiment.agent).sample)(experiment.agent, data, KEY)
    episode, step = np.divmod(np.asarray(batch.plans[..., 0], int), 1000)
    assert (episode == episode[:, :1]).all()
    last = np.array([40, 2, 25])[episode % 3]
    np.testing.assert_array_equal(step, np.minimum(step[:, :1] + [0, 3, 6], last))
    assert not np.ptp(np.asarray(batch.energy[0][..., 0]) // 1000, axis=1).any()
    states, actions = batch.energy[1]
    assert set(np.diff(states[..., 0]).flat) == {3}
    np.testing.assert_allclose(actions, np.sin(states[:, :-1, :2]), atol=1e-2)


def test_ablation_interval_matches_paired_t_test():
    env = exjax.make_env("gymnasium:Pendulum-v1")
    rewards = np.random.default_rng(0).random((2, 3, 9))
    ends, valid = jnp.zeros((3, 9), bool).at[-1].set(True), jnp.ones((3, 9), bool)
    transitions = [Transition(None, None, r, None, None, ends, valid, {}, {}) for r in rewards]
    metrics = episode_metrics.compare_ablation(env, "gate", *transitions)
    expected = scipy.stats.ttest_rel(*rewards.sum(1)).confidence_interval()
    bounds = [float(metrics[f"effect_of_gate_{end}"]) for end in ("low", "high")]
    assert bounds == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "start", "end", "crosses"),
    [
        ("d4rl:maze2d-umaze", (1, 1), (1, 3), False),
        ("d4rl:maze2d-umaze", (1, 1), (3, 1), True),
        ("d4rl:maze2d-umaze", (1, 1), (-4, 1), True),
        ("maze:square_a", (0, 0), (0.3, 0.3), False),
        ("maze:square_a", (0, 0), (-0.8, 0), True),
    ],
)
def test_crosses_wall_detects_intersections(name, start, end, crosses):
    assert exjax.make_env(name).crosses_wall(jnp.float32(start), jnp.float32(end)) == crosses


def test_run_trains_all_stages_and_evaluates_gate_ablation(run):
    rows = RunDirectory(run).read_rows()
    assert [row.get("jepa_loss", 0) > 0 for row in rows] == [True, False, False, False]
    energy = exjax.load(run).state.energy
    fractions = (
        exjax.load_config("sage").energy[f"{s}_step_fraction"] for s in ("encoder", "predictor")
    )
    assert [energy.jepa.student.steps, energy.predictor.train_state.steps] == [
        20 * s for s in fractions
    ]
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    (score,) = metrics["normalized_score_first_hit"]
    (ungated,) = metrics["normalized_score_first_hit_no_gate"]
    assert metrics["effect_of_gate"] == pytest.approx([score - ungated], abs=1e-3)
    assert {"auroc", "normalized_score", "plans_through_walls"} <= metrics.keys()
    assert (run / "figures" / "plans.png").is_file()


def test_plans_start_at_observation_and_gate_settings_select_plan(run):
    loaded, obs = exjax.load(run), jnp.array([1.0, 2, 0, 0.5])
    decide = jax.jit(lambda planner: planner.select_plan(loaded.state, obs, KEY))

    def select_with_gate(**settings):
        gate = dataclasses.replace(loaded.agent.gate, **settings)
        return decide(dataclasses.replace(loaded.agent, gate=gate))

    unfiltered, strict = select_with_gate(keep=1.0, penalty=0.0), select_with_gate(keep=0.01)
    np.testing.assert_allclose(unfiltered.plans[:, 0], [obs] * 5, atol=1e-5)
    assert (unfiltered.chosen, strict.chosen) == (
        unfiltered.scores.argmax(),
        unfiltered.energies.argmin(),
    )


def test_interrupted_run_resumes_exactly_and_rejects_changed_dataset(
    config, run, tmp_path, monkeypatch
):
    file = shutil.copy(config["dataset"], tmp_path)
    config, workdir = config | {"dataset": file}, tmp_path / "run"
    write = MetricsLogger.write_row
    with monkeypatch.context() as patch:
        patch.setattr(
            MetricsLogger,
            "write_row",
            lambda *row: (write(*row), signal.raise_signal(signal.SIGINT)),
        )
        with pytest.raises(KeyboardInterrupt):
            exjax.run(config, workdir, False)
    assert exjax.load(workdir).step == 5

    def scale_first_action(factor):
        with h5py.File(file, "a") as data:
            data["actions"][0] *= factor

    scale_first_action(0.5)
    with pytest.raises(exjax.InputError, match="has changed since"):
        exjax.run(config, workdir, False)
    scale_first_action(2)
    exjax.run(config, workdir, False)
    assert_identical(load_loop_state(run, 0), load_loop_state(workdir, 0))
    with pytest.raises(exjax.InputError, match="steps is 20 there and 40 here"):
        exjax.run(config | {"steps": 40}, workdir, False)


def test_dataset_without_usable_window_fails_before_creating_workdir(tmp_path, capsys):
    file = write_hdf5(tmp_path / "short.h5", make_counting_table([6] * 50, [False] * 50))
    flags = [f"--config.dataset={file}", "--config.env=None"]
    assert main(["run", "sage", "--workdir", str(tmp_path / "run"), *flags]) == 2
    assert f"{file}: no usable window" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_evaluate_applies_gate_override_and_matches_summary(run):
    summary = RunDirectory(run).read_summary()["metrics"]
    ungated = exjax.evaluate(run, {"gate.on": False})["metrics"]
    for name in ("return", "plans_through_walls"):
        assert ungated[name] == pytest.approx(summary[f"{name}_no_gate"], abs=0.02)
    with pytest.raises(exjax.InputError, match="keeps no buffer"):
        exjax.export(run, run / "steps.h5")


@pytest.mark.slow
def test_degenerate_dataset_trains_without_environment(tmp_path):
    """Constant columns, short episodes among long ones, out-of-range actions and no reward."""
    table = make_counting_table([200, 1, 3] * 5, [False, True, False] * 5)
    table |= {"actions": 5 * table["actions"], "rewards": 0 * table["rewards"]}
    config = make_planner_config(
        dataset=write_hdf5(tmp_path / "f.h5", table), env=None, scorer__name="critic"
    )
    exjax.run(config | {"seeds": (0, 1), "group_size": 2}, tmp_path / "run", False)
    loaded, obs = exjax.load(tmp_path / "run"), jnp.array([5.0, -5, 7])
    candidates = loaded.agent.select_plan(loaded.state, obs, KEY)
    np.testing.assert_allclose(candidates.plans[..., 2], 7, atol=1e-4)
    assert np.isfinite([candidates.energies, candidates.scores]).all()


@pytest.mark.slow
def test_energy_detects_swapped_actions_in_pendulum_dataset(tmp_path):
    values = {"dataset": find_shared_file("offline/pendulum_v1.1.0.h5"), "env": None, "steps": 1500}
    summary = exjax.run(with_overrides(exjax.load_config("sage"), values), tmp_path, False)
    assert summary["metrics"]["auroc"][0] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bc", "iql", "dql", "idql"])
def test_offline_learner_on_bimodal_bandit(name, tmp_path):
    """The data's actions are ±0.5, and the positive one has reward 1."""
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(2000, 3)), rng.choice([-0.5, 0.5], (2000, 1))
    table = {"observations": obs, "actions": action, "rewards": action > 0}
    file = write_hdf5(tmp_path / "f.h5", table | {"terminals": np.ones(2000)})
    values = {"dataset": file, "env": None, "steps": 1000, "agent.name": name, "batch_size": 64}
    exjax.run(with_overrides(exjax.load_config("offline"), values), tmp_path / "run", False)
    chosen = np.asarray(exjax.load(tmp_path / "run").act(obs[:500], KEY))
    if name == "bc":
        assert np.mean(chosen > 0) == pytest.approx(0.5, abs=0.2)
        assert np.median(np.abs(chosen)) == pytest.approx(0.5, abs=0.1)
    else:
        assert np.mean(chosen > 0.3) > 0.9
