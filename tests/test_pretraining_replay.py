"""Fine-tuning's replay of the pre-training run's steps."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    GOAL_MAZE,
    RANDOM_AGENT,
    StepCounterEnv,
    assert_identical,
    load_loop_state,
    make_finetuning_config,
    train_agent,
)

import exjax
from exjax.agents.finetuning.gaussian import FineTuner
from exjax.data import d4rl_writer
from exjax.data.extraction import extract_steps
from exjax.experiments import urlb_bodies, urlb_diffusion, urlb_steps, urlb_table
from exjax.learners.ddpg import DDPG
from exjax.rewards.diayn import DIAYN
from exjax.rewards.random import ZeroReward
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.runs.storage.run_directory import RunDirectory
from exjax.utils.prng import make_key

ENV = StepCounterEnv(length=5, terminates=True)
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals")


@pytest.fixture(scope="module")
def wrapped_buffer():
    """23 steps in each of 3 environments, of which the latest 20 are stored."""
    return train_agent(ENV, RANDOM_AGENT, 23, num_envs=3, capacity=60).buffer


def list_rows(buffer):
    table = d4rl_writer.from_buffer(buffer)
    return sorted(map(tuple, np.column_stack([table[name] for name in COLUMNS])))


def test_extracted_steps_keep_successors_and_termination(wrapped_buffer):
    assert list_rows(extract_steps(wrapped_buffer, jnp.full(3, 23), 70)) == list_rows(
        wrapped_buffer
    )
    table = d4rl_writer.from_buffer(extract_steps(wrapped_buffer, jnp.full(3, 12), 12))
    assert sorted(table["observations"][:, 1]) == sorted([3, 4, 0, 1] * 3)  # Steps 8 to 11.
    np.testing.assert_array_equal(table["next_observations"], table["observations"] + [0, 1])
    np.testing.assert_array_equal(table["terminals"], table["observations"][:, 1] == 4)
    assert extract_steps(wrapped_buffer, jnp.full(3, 3), 12) is None


@pytest.mark.parametrize(("new_steps", "expected"), [(6000, 0.25), (300, 0.925)])
def test_batch_has_the_given_fraction_of_pretraining_steps(wrapped_buffer, new_steps, expected):
    agent = FineTuner(
        learner=DDPG(actor_width=2, critic_width=2),
        reward=ZeroReward(),
        batch_size=4000,
        pretraining_replay_size=60,
        pretraining_replay_fraction=0.25,
    )
    replay = extract_steps(wrapped_buffer, wrapped_buffer.step_count, 60)
    replay = replay.replace(steps=replay.steps._replace(action=replay.steps.action + 10))
    buffer = wrapped_buffer.replace(step_count=jnp.full(3, new_steps // 3), pretraining=replay)
    sample = jax.jit(FineTuner.sample)
    batch = sample(agent, buffer, make_key(0))
    is_replayed = batch.action[:, 0] > 5
    assert is_replayed.mean() == pytest.approx(expected, abs=0.03)
    assert np.isin(batch.discount[is_replayed], np.float32([0, agent.discount])).all()  # One step.
    empty_replay = replay.replace(step_count=jnp.zeros(1, jnp.int32))
    batch = sample(agent, buffer.replace(pretraining=empty_replay), make_key(0))
    assert (batch.action < 5).all()


def test_pretraining_steps_get_skills(wrapped_buffer):
    agent = FineTuner(learner=DDPG(actor_width=2, critic_width=2), reward=DIAYN())
    replay = extract_steps(wrapped_buffer, wrapped_buffer.step_count, 60)
    skills = jax.jit(
        lambda key: agent.add_step_extras(agent.init(key, ENV.spec), replay, key).steps.extras
    )(make_key(0))["skill"][0]
    assert (skills.sum(1) == 1).all()
    assert len(np.unique(skills, axis=0)) > 1


def test_each_seed_replays_its_own_steps_and_counts_only_new_ones(pretrained, tmp_path):
    config = make_finetuning_config("finetune", pretrained, seeds=1, steps=200)
    exjax.run(config, tmp_path, False)
    loaded_run = exjax.load(tmp_path)
    assert list_rows(loaded_run.buffer.pretraining) == list_rows(exjax.load(pretrained, 1).buffer)
    assert loaded_run.buffer.step_count.sum() == 200
    assert loaded_run.visits.sum() < 400
    assert exjax.export(tmp_path, tmp_path / "out.h5") == 200


@pytest.mark.slow
@pytest.mark.parametrize("base", ["finetune", "finetune_diffusion"])
def test_mapped_seeds_and_make_train_replay_the_same_steps(pretrained, tmp_path, base):
    overrides = {"steps": 120, "num_envs": 2, "capacity": 50}
    config = make_finetuning_config(base, pretrained, seeds=(0, 1), group_size=2, **overrides)
    exjax.run(config, tmp_path, False)
    train = exjax.make_train(make_finetuning_config(base, pretrained, seeds=1, **overrides))
    state, _ = jax.jit(train)(jax.random.key(1))
    expected = list_rows(exjax.load(pretrained, 1).buffer)
    assert list_rows(exjax.load(tmp_path, 1).buffer.pretraining) == expected
    assert list_rows(state.buffer.pretraining) == expected


def test_snapshot_replays_no_later_step(pretrained):
    experiment = build_experiment(
        make_finetuning_config("finetune", pretrained, pretrained_step=200)
    )
    replay = PretrainedCheckpoint(str(pretrained), 200).load_replay(0, experiment)
    expected = exjax.load(pretrained, 0).buffer.steps.action[:, :50].reshape(200, -1)
    np.testing.assert_array_equal(replay.steps.action[0], expected)


def test_snapshot_without_buffer_trains_on_new_steps(pretrained, tmp_path, capsys):
    source = shutil.copytree(pretrained, tmp_path / "source")
    shutil.rmtree(source / "checkpoints")
    config = make_finetuning_config("finetune", source, pretrained_step=200, steps=120)
    assert np.isfinite(exjax.run(config, tmp_path / "run", False)["metrics"]["return"]).all()
    assert "only new steps are replayed" in capsys.readouterr().err


def test_run_resumes_exactly_after_pretraining_is_extended(pretrained, tmp_path):
    source = shutil.copytree(pretrained, tmp_path / "source")
    config = make_finetuning_config("finetune", source, pretrained_step=400, steps=200)
    exjax.run(config, tmp_path / "expected", False)
    exjax.run(config | {"steps": 100}, tmp_path / "resumed", False)
    exjax.run(RunDirectory(source).read_config() | {"steps": 500}, source, False)
    exjax.run(config, tmp_path / "resumed", False)
    assert_identical(*(load_loop_state(tmp_path / name, 0) for name in ("expected", "resumed")))


def test_replay_needs_known_rewards_and_replaces_default_warmup(pretrained):
    def resolve_config(base="finetune", **overrides):
        values = {"env": GOAL_MAZE, "pretrained": pretrained} | overrides
        config = build_experiment(with_overrides(exjax.load_config(base), values)).config
        return config["pretraining_replay_size"], config["warmup"]

    assert resolve_config() == resolve_config("finetune_diffusion") == (400, 0)
    assert resolve_config(pretraining_replay_size=50, warmup=20) == (50, 20)
    assert resolve_config(pretraining_replay=False) == (None, 4000)
    assert resolve_config("finetune:paper") == (None, 4000)
    assert resolve_config(pretrained=None) == (None, 4000)
    assert resolve_config(env="maze:square_a", reward_function=lambda *_: 0) == (None, 4000)
    with pytest.raises(exjax.InputError, match=r"no effect, since .* another task"):
        resolve_config(env="maze:square_a", reward_function=lambda *_: 0, pretraining_replay=True)
    with pytest.raises(exjax.InputError, match="no effect, since pretraining_replay is false"):
        resolve_config(pretraining_replay=False, pretraining_replay_fraction=0.1)


@pytest.mark.parametrize("experiment", [urlb_bodies, urlb_diffusion, urlb_steps, urlb_table])
def test_urlb_experiments_replay_no_pretraining_step(experiment):
    stages = experiment.get_stages()
    runs = [run for name in stages.keys() - {"pretrain"} for run in stages[name].values()]
    assert {run["pretraining_replay"] for run in runs} == {False}
