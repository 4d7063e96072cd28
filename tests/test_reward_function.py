"""The setting `reward_function` in training, evaluation, rollouts and export."""

import shutil

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    StepCounterEnv,
    assert_refused,
    create_stub_config,
    make_finetuning_config,
    make_small_config,
)

import exjax
from exjax.cli import main
from exjax.data import d4rl_writer
from exjax.envs import reward_function
from exjax.errors import RunError
from exjax.runs import datasets
from exjax.runs.config.environment import build_env
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.loaded_run import load_visit_counts
from exjax.runs.storage.run_directory import RunDirectory

#: Each argument has its own weight, so that swapped arguments change the result.
WEIGHTED_SUM = "obs[0] + 10 * action[0] + 100 * next_obs[0]"


def write_reward(directory, expression, parameters="obs, action, next_obs"):
    path = directory / "task.py"
    imports = "import jax.numpy as jnp\nimport numpy as np\n"
    path.write_text(f"{imports}def reward({parameters}):\n    return {expression}\n")
    return f"{path}:reward"


def assert_weighted_sum(table):
    obs, action, next_obs = (
        table[name][:, 0] for name in ("observations", "actions", "next_observations")
    )
    expected = obs + 10 * action + 100 * next_obs
    np.testing.assert_allclose(table["rewards"][:], expected, rtol=1e-5, atol=1e-3)


def test_finetuning_learns_from_reward_function_in_env_without_reward(finished_run, tmp_path):
    overrides = {"env": "maze:square_a", "reward_function": write_reward(tmp_path, WEIGHTED_SUM)}
    config = make_finetuning_config("finetune", finished_run, steps=120, **overrides)
    summary = exjax.run(config, tmp_path / "run", False)
    buffer = exjax.load(tmp_path / "run").buffer
    assert_weighted_sum(d4rl_writer.from_buffer(buffer))
    assert_weighted_sum(d4rl_writer.from_buffer(buffer.pretraining))
    assert buffer.pretraining.step_count == 400
    assert summary["metrics"]["return"][0] != 0


def test_evaluation_and_rollout_report_reward_function(finished_run, tmp_path):
    overrides = {"reward_function": write_reward(tmp_path, "2")}
    assert exjax.evaluate(finished_run, overrides, seed=0)["metrics"]["return"] == [2 * 20]
    flags = [f"--config.reward_function={write_reward(tmp_path, WEIGHTED_SUM)}"]
    assert main(["rollout", str(finished_run), "--out", str(tmp_path / "out.h5"), *flags]) == 0
    with h5py.File(tmp_path / "out.h5") as file:
        assert_weighted_sum(file)


@pytest.mark.parametrize("flag", ["--relabel", "--config.reward_function"])
def test_export_relabels_with_reward_function(finished_run, tmp_path, flag):
    name, path = write_reward(tmp_path, WEIGHTED_SUM), tmp_path / "out.h5"
    assert main(["export", str(finished_run), "--out", str(path), flag, name]) == 0
    with h5py.File(path) as file:
        assert_weighted_sum(file)
        assert len(file["rewards"]) == 400


def test_offline_run_trains_on_a_file_without_rewards(tmp_path):
    with h5py.File(dataset := tmp_path / "data.hdf5", "w") as file:
        file["observations"] = file["actions"] = np.linspace(-1, 1, 50)[:, None]
        file["terminals"], file["timeouts"] = np.zeros(50, bool), np.arange(50) % 10 == 9
    overrides = {"dataset": dataset, "env": None, "steps": 2, "log_every": 2, "batch_size": 4}
    sizes = {"agent.width": 4, "agent.critic.width": 4}
    config = with_overrides(exjax.load_config("offline"), overrides | sizes)
    assert_refused(config, tmp_path / "run", "missing key 'rewards'.*set reward_function")
    config["reward_function"] = write_reward(tmp_path, WEIGHTED_SUM)
    assert exjax.run(config, tmp_path / "run", False)["seeds"] == [0]
    assert np.isfinite(exjax.load(tmp_path / "run").act([0.0])).all()


@pytest.mark.parametrize("base", ["offline", "sage"])
def test_offline_dataset_has_rewards_of_reward_function(finished_run, tmp_path, base):
    overrides = {"dataset": finished_run, "reward_function": write_reward(tmp_path, WEIGHTED_SUM)}
    config = with_overrides(exjax.load_config(base), overrides | {"env": None})
    data = datasets.load_seed_dataset(build_experiment(config), 0, {})
    assert_weighted_sum(d4rl_writer.from_buffer(data.dataset.buffer))


def test_benchmark_conventions_do_not_apply_to_reward_function():
    config = {"env": "d4rl:maze2d-umaze"}
    env = build_env(config | {"reward_function": lambda obs, action, next_obs: obs[0]})
    assert env.return_scoring.compute_metrics(jnp.ones(2)).keys() == {"return"}
    assert not (env.return_scoring.uses_first_hit_score)
    assert not (env.spec.has_sparse_goal_reward)
    assert build_env(config).return_scoring.reference_returns


def create_terminating_env():
    return StepCounterEnv(length=3, terminates=True)


def test_reward_function_keeps_termination(tmp_path):
    overrides = {"reward_function": lambda obs, action, next_obs: 5, "episode_length": 10}
    env_name = f"{__name__}:create_terminating_env"
    exjax.rollout("random", tmp_path / "out.h5", env_name, episodes=1, overrides=overrides)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["terminals"][:].tolist() == [False, False, True]
        assert file["rewards"][:].tolist() == [5, 5, 5]


def test_edited_file_is_not_resumed_executed_or_cached(tmp_path):
    config = create_stub_config(reward_function=write_reward(tmp_path, "1.0"))
    assert exjax.run(config, tmp_path / "first", False)["metrics"]["return"] == [2]
    name = write_reward(tmp_path, "3.25")
    with pytest.raises(exjax.InputError, match=r"reward_function would execute .*exjax allow"):
        exjax.evaluate(tmp_path / "first")
    scores = exjax.evaluate(tmp_path / "first", {"reward_function": name})
    assert scores["metrics"]["return"] == [6.5]
    assert_refused(config | {"steps": 8}, tmp_path / "first", r"task\.py has changed")
    assert exjax.run(config, tmp_path / "second", False)["metrics"]["return"] == [6.5]


def test_callable_is_identified_by_its_program(tmp_path, monkeypatch):
    weights = [1.0]
    config = create_stub_config(reward_function=lambda obs, action, next_obs: weights[0])
    assert exjax.run(config, tmp_path, False)["metrics"]["return"] == [2]
    weights[0] = 4.0
    assert_refused(config | {"steps": 8}, tmp_path, "reward_function is '<callable")
    assert exjax.evaluate(tmp_path)["metrics"]["return"] == [2]

    monkeypatch.setattr(reward_function, "_callables_by_name", {})  # As in a new process.
    assert exjax.load(tmp_path).act([0.0]).shape == (1,)
    with pytest.raises(exjax.InputError, match="callable in another process"):
        exjax.evaluate(tmp_path)
    weights[0] = 1.0
    assert exjax.run(config | {"steps": 8}, tmp_path, False)["metrics"]["return"] == [2]


@pytest.mark.parametrize(
    ("expression", "parameters", "message"),
    [
        ("obs", "obs, action, next_obs", r"returned float32\[1\], expected a real scalar"),
        ("None", "obs, action, next_obs", "returned a NoneType"),
        ("obs[0], obs[0]", "obs, action, next_obs", "returned a tuple"),
        ("obs[0]", "obs", "too many positional arguments"),
        ("obs[3]", "obs, action, next_obs", "out of bounds"),
        ("obs[:, 0]", "obs, action, next_obs", "IndexError"),
        ("1.0 if obs[0] > 0 else 0.0", "obs, action, next_obs", "cannot be traced"),
        ("np.tanh(obs[0])", "obs, action, next_obs", "cannot be traced"),
        ("jnp.log(obs[0])", "obs, action, next_obs", "NaN or infinity at 4 of 4 steps"),
        ("(", "obs, action, next_obs", "SyntaxError"),
    ],
)
def test_invalid_function_is_rejected_before_writing(tmp_path, expression, parameters, message):
    config = create_stub_config(reward_function=write_reward(tmp_path, expression, parameters))
    assert_refused(config, tmp_path / "run", rf"^reward_function=[^\n]*{message}[^\n]*$")


@pytest.mark.parametrize("value", ["task.py", "missing.py:reward", "math:pi", "math:missing", 3])
def test_invalid_name_is_rejected(tmp_path, value):
    assert_refused(create_stub_config(reward_function=value), tmp_path, "^reward_function=")


def test_nan_after_the_first_step_is_reported(tmp_path):
    name = write_reward(tmp_path, "jnp.where(obs[0] > 0, jnp.nan, 0.0)")
    message = r"reward_function=.*task\.py:reward returned NaN or infinity"
    with pytest.raises(RunError, match=f"{message} by step"):
        exjax.run(create_stub_config(reward_function=name), tmp_path / "failed", False)
    with pytest.raises(RunError, match=f"{message} in an evaluation"):
        exjax.run(create_stub_config(reward_function=name, steps=1), tmp_path / "short", False)

    exjax.run(create_stub_config(), workdir := tmp_path / "run", False)
    with pytest.raises(exjax.InputError, match=f"{message} in an evaluation"):
        exjax.evaluate(workdir, {"reward_function": name})
    with pytest.raises(exjax.InputError, match=f"{message} at 2 of 4 steps"):
        exjax.export(workdir, tmp_path / "out.h5", relabel=name)
    with pytest.raises(exjax.InputError, match=f"{message} at 10 of 20 steps"):
        exjax.rollout(workdir, tmp_path / "out.h5", overrides={"reward_function": name})
    assert not (tmp_path / "out.h5").exists()


def test_nan_on_pretraining_steps_is_rejected_before_writing(pretrained, tmp_path):
    name = write_reward(tmp_path, "jnp.sqrt(action[0])")
    config = make_finetuning_config("finetune", pretrained, reward_function=name)
    assert_refused(config, tmp_path / "run", r"NaN or infinity at \d+ of 400 steps of seed 0")


def test_reward_function_is_rejected_where_unread(tmp_path):
    overrides = {"reward_function": write_reward(tmp_path, "1.0")}
    for config in make_small_config(), exjax.load_config("tldr"):
        config = with_overrides(config, overrides | {"env": "maze:square_a"})
        assert_refused(config, tmp_path / "run", "reward_function would have no effect")


def test_reading_visit_counts_does_not_execute_reward_function(finished_run, tmp_path):
    directory = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    (path := tmp_path / "task.py").write_text("raise RuntimeError('executed')\n")
    directory.write_config(directory.read_config() | {"reward_function": f"{path}:reward"})
    assert load_visit_counts(directory, 0)[1].sum() >= 400
