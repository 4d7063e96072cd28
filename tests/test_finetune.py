"""Fine-tuning a pre-trained Gaussian policy on a task reward."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    StepCounterEnv,
    assert_identical,
    format_flags,
    get_named_leaves,
    load_loop_state,
    make_finetuning_config,
    make_small_config,
    slow,
    train_agent,
)

import exjax
from exjax.agents.finetuning.gaussian import FineTuner
from exjax.agents.finetuning.skill_selection import SkillSelectionState
from exjax.cli import main
from exjax.learners.ddpg import DDPG
from exjax.networks.model import remove_optimizer_state
from exjax.preprocessing.observations import ObservationPreprocessor
from exjax.preprocessing.rewards import TaskRewardNormalizer
from exjax.rewards.random import ZeroReward
from exjax.rewards.skills import Skills
from exjax.runs.config.loading import with_overrides
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.runs.storage.run_directory import RunDirectory
from exjax.types import Batch, Spec
from exjax.utils import registry
from exjax.utils.prng import make_key

KEY = make_key(0)


@pytest.fixture(scope="module")
def finetuned_run(pretrained, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("tuned")
    exjax.run(make_finetuning_config("finetune", pretrained, seeds=(0, 1)), workdir, progress=False)
    return workdir


def test_snapshot_contains_only_parameters_of_its_step(pretrained, tmp_path):
    exjax.run(
        with_overrides(RunDirectory(pretrained).read_config(), {"steps": 200}), tmp_path, False
    )
    snapshot = PretrainedCheckpoint(str(pretrained), 200).load(1)
    assert_identical(snapshot, remove_optimizer_state(exjax.load(tmp_path, 1).state))
    names = (pretrained / "snapshots" / "seed_1" / "200" / "_METADATA").read_text()
    assert "learner.actor" in names
    assert "optimizer_state" not in names
    assert "buffer" not in names


@pytest.mark.parametrize("step", [200, None])
def test_each_seed_inherits_its_own_actor_and_critic_trunk(pretrained, tmp_path, step):
    config = make_finetuning_config(
        "finetune", pretrained, seeds=1, steps=100, pretrained_step=step
    )
    exjax.run(config, tmp_path, progress=False)
    new = exjax.load(tmp_path).state
    old = PretrainedCheckpoint(str(pretrained), step or 400).load(1)
    assert_identical((new.learner.actor.model, new.inputs), (old.learner.actor.model, old.inputs))
    critic, old_critic = (state.learner.critic.model.params for state in (new, old))
    assert_identical(critic["trunk"], old_critic["trunk"])
    assert_identical(critic, new.learner.target.params)
    assert not np.allclose(*(q["MLP_0"]["Dense_0"]["kernel"] for q in (critic, old_critic)))
    assert new.learner.actor.steps == new.learner.critic.steps == 0


def test_summary_has_final_best_and_mean_returns(finetuned_run):
    run_directory = RunDirectory(finetuned_run)
    curves = [
        [r["return"] for r in run_directory.read_rows() if r["seed"] == seed] for seed in (0, 1)
    ]
    assert np.shape(curves) == (2, 4)
    assert np.ptp(curves, axis=1).all()
    metrics = run_directory.read_summary()["metrics"]
    assert metrics["return"] == [curve[-1] for curve in curves]
    assert metrics["return_best"] == np.max(curves, axis=1).tolist()
    assert metrics["return_curve_mean"] == pytest.approx(np.mean(curves, axis=1))
    assert exjax.evaluate(finetuned_run)["metrics"]["return"] == pytest.approx(metrics["return"])


def test_run_resumes_exactly_after_pretrained_checkpoints_are_deleted(
    pretrained, finetuned_run, tmp_path
):
    source = shutil.copytree(pretrained, tmp_path / "source")
    for steps in (200, 400):
        exjax.run(
            make_finetuning_config("finetune", source, seeds=1, steps=steps),
            tmp_path / "run",
            False,
        )
        shutil.rmtree(source / "checkpoints", ignore_errors=True)
    shutil.rmtree(source)
    assert_identical(load_loop_state(tmp_path / "run", 1), load_loop_state(finetuned_run, 1))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pretrained": "nowhere"}, "nowhere is not a run"),
        ({"seeds": (0, 7)}, r"no snapshot of seed 7.*has seeds \[0, 1\]"),
        ({"pretrained_step": 300}, r"at step 300.*one of \[200, 400\]"),
        ({"pretrained": None, "pretrained_step": 200}, "no effect without pretrained"),
        ({"env": "helpers:StepCounterEnv"}, r"sizes are \(2, 2\) and \(2, 1\)"),
        ({"env": "maze:square_a"}, "has no reward"),
        ({"agent.actor_width": 16}, "agent.actor_width is 16 here.*pre-trained with 8"),
        ({"agent.ddpg.actor_width": 16}, "agent.actor_width is 16 here"),
        ({"reward.name": "rnd"}, "reward.name is 'rnd' here.*pre-trained with 'exdm'"),
    ],
)
def test_incompatible_snapshot_is_rejected(pretrained, tmp_path, overrides, message):
    config = with_overrides(make_finetuning_config("finetune", pretrained), overrides)
    with pytest.raises(exjax.InputError, match=message):
        exjax.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_finetuned_run_is_rejected_as_pretrained(finetuned_run, tmp_path):
    with pytest.raises(exjax.InputError, match="not a run of an exploring agent"):
        exjax.run(make_finetuning_config("finetune", finetuned_run), tmp_path)


def test_sweep_stage_supplies_pretrained_run_and_report_names_its_method(
    pretrained, finetuned_run, tmp_path
):
    first = RunDirectory(pretrained).read_config() | {"seeds": (0,)}
    finetuning_config = make_finetuning_config("finetune", pretrained) | {
        "pretrained": "sweep:first/a"
    }
    stages = {
        "first": {"a": first},
        "second": {
            "finetuned": finetuning_config,
            "scratch": finetuning_config | {"pretrained": None},
        },
    }
    (path := tmp_path / "experiment.py").write_text(f"def get_stages():\n    return {stages!r}\n")
    exjax.sweep(path, tmp_path, progress=False)
    assert_identical(
        load_loop_state(tmp_path / "second" / "finetuned", 0), load_loop_state(finetuned_run, 0)
    )
    assert exjax.report(tmp_path / "second").comparisons["return"].methods == ["exdm", "scratch"]


def create_explorer_and_finetuner(name):
    explorer = exjax.make_agent(make_small_config(reward__name=name))
    parts = {part: getattr(explorer, part) for part in ("learner", "reward", "inputs")}
    return explorer, FineTuner(**parts, batch_size=8)


@pytest.mark.parametrize("name", registry.REWARDS)
def test_finetuner_inherits_state_of_every_reward(name):
    explorer, agent = create_explorer_and_finetuner(name)
    old = jax.eval_shape(
        lambda: remove_optimizer_state(explorer.init(KEY, Spec(3, 2, 9, bodies=2)))
    )
    new = jax.eval_shape(lambda: agent.init(KEY, Spec(3, 2, 9)))
    assert jax.eval_shape(agent.inherit, new, old) == new


@pytest.mark.parametrize(
    ("name", "varies_over_steps", "varies_over_envs"),
    [
        ("diayn", True, True),
        slow("lsd", True, True),
        slow("smm", False, True),
        ("cic", False, False),
        slow("becl", False, False),
        slow("cesd", False, False),
    ],
)
def test_skill_selection_follows_rule_of_method(name, varies_over_steps, varies_over_envs):
    agent = create_explorer_and_finetuner(name)[1]
    state = train_agent(StepCounterEnv(length=60), agent, 60, num_envs=12, warmup=720, capacity=720)
    skills = np.asarray(state.buffer.steps.extras["skill"])
    assert np.ptp(skills, axis=1).any() == varies_over_steps
    assert np.ptp(skills, axis=0).any() == varies_over_envs
    assert (skills == 0.5).all() if name == "cic" else (skills.sum(-1) == 1).all()


def test_aps_skill_is_least_squares_fit_after_first_nonzero_reward():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4096, 5)) @ rng.normal(size=(5, 5))
    reward = features @ rng.normal(size=5) + rng.normal(size=4096)
    initial = SkillSelectionState.create(Skills("sphere", 5, 5, "fitted"), KEY)
    without_reward = initial.fit_skill(features, 0 * reward)
    assert not without_reward.chosen
    np.testing.assert_array_equal(without_reward.skill, initial.skill)
    with_reward = without_reward.fit_skill(features, reward)
    expected = np.linalg.lstsq(features, reward)[0]
    assert with_reward.chosen
    np.testing.assert_allclose(with_reward.skill, expected / np.linalg.norm(expected), atol=2e-3)


def test_aps_acts_with_latest_fitted_skill():
    agent = create_explorer_and_finetuner("aps")[1]
    state = train_agent(StepCounterEnv(), agent, 30, warmup=20)
    assert state.agent.skill.chosen
    _, carry = agent.act(state.agent, agent.begin_episode(None, None, KEY), jnp.ones(2), KEY, False)
    np.testing.assert_array_equal(carry.skill, state.agent.skill.skill)


def test_reward_centering_shifts_all_values_equally_with_termination():
    """A chain of three steps into a terminal state, whose values follow in closed form."""
    reward, discount = np.array([1.0, 5.0, 3.0]), np.array([0.9, 0.9, 0.0])
    batch = Batch(None, None, jnp.array(reward), jnp.array(discount), None)
    normalizer = TaskRewardNormalizer(scaling="center")
    _, scaled = normalizer.scale_rewards(normalizer.init(), batch)
    to_values = np.linalg.inv(np.eye(3) - np.diag(discount[:2], 1))
    shift = to_values @ (reward - scaled.reward)
    np.testing.assert_allclose(shift, reward.sum() / (1 - discount).sum(), rtol=1e-5)
    assert scaled.reward.mean() == pytest.approx(0, abs=1e-6)


def test_actor_updates_once_per_period_and_warmup_can_use_policy():
    learner = DDPG(actor_width=8, critic_width=8, critic_norm=True, actor_every=3, noise=0.0)
    agent = FineTuner(learner=learner, reward=ZeroReward(), batch_size=8)
    state = train_agent(
        StepCounterEnv(labelled=False), agent, 30, updates_per_step=1, warmup_actions="policy"
    )
    assert (state.agent.learner.critic.steps, state.agent.learner.actor.steps) == (10, 4)
    first_episodes = state.buffer.steps.action[0, :20].reshape(4, 5)
    assert not np.ptp(first_episodes, axis=0).any()


@pytest.mark.parametrize(("part", "copied_count"), [("none", 0), ("trunk", 4), ("whole", 12)])
def test_inherit_critic_selects_copied_parameters(part, copied_count):
    learner = DDPG(actor_width=4, critic_width=4)
    new = learner.init(KEY, 3, 2)
    old = dataclasses.replace(new, critic=jax.tree.map(lambda x: x + 1, new.critic))
    inherited, source = (
        get_named_leaves(s.critic.model) for s in (learner.inherit(new, old, part), old)
    )
    assert sum(np.array_equal(inherited[name], source[name]) for name in inherited) == copied_count


def test_wrap_angles_is_invariant_to_full_rotations():
    pytest.importorskip("dm_control")
    env = exjax.make_env("dmc:hopper_hop")
    inputs = ObservationPreprocessor(wrap_angles=True, standardize=True)
    qpos = np.tile(np.linspace(0.1, 0.7, 7), (3, 1))
    qpos[:, 2] += 2 * np.pi * np.array([0, 1, -2])
    states = env.restore_state({"qpos": qpos}, KEY)
    obs = jax.vmap(env.step)(states, jnp.zeros((3, 4)))[1].obs
    assert np.ptp(obs, axis=0).max() > 18
    state = inputs.update(inputs.init(KEY, env.spec), Batch(obs, None, None, None, obs))
    np.testing.assert_allclose(state.moments.mean, obs[0], atol=1e-4)
    np.testing.assert_allclose(inputs.scale(state, obs), 0, atol=0.05)


@pytest.mark.slow
def test_held_out_bodies_have_separate_return(tmp_path):
    pytest.importorskip("dm_control")
    config = make_finetuning_config(
        "finetune", None, env="dmc:walker_mass_stand", steps=100, eval_episodes=1
    )
    metrics = exjax.run(config, tmp_path, progress=False)["metrics"]
    held_out_metrics = exjax.evaluate(tmp_path, {"bodies": "held_out"})["metrics"]
    assert metrics["return_held_out"] == pytest.approx(held_out_metrics["return"])
    assert metrics["return_held_out"] != pytest.approx(metrics["return"])


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.REWARDS)
def test_every_reward_pretrains_and_finetunes(name, tmp_path):
    pytest.importorskip("dm_control")
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    pretraining = format_flags(
        **{"env": "dmc:walker_mass", "reward.name": name, "eval_episodes": 1}
    )
    assert main(["run", "exdm_urlb", "--workdir", first, *pretraining]) == 0
    exjax.run(
        make_finetuning_config("finetune", first, env="dmc:walker_mass_walk"),
        second,
        progress=False,
    )
    loaded = exjax.load(second)
    assert loaded.config["reward"]["name"] == name
    assert loaded.state.learner.critic.steps > 0
    assert 0 < RunDirectory(second).read_summary()["metrics"]["return_held_out"][0] < 20
