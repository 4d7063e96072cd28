"""`exjax export-policy`."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GOAL_MAZE, ROOT, StepCounterEnv, make_small_config, read_directory, slow
from untrained_runs import write_untrained_run

import exjax
from exjax import cli
from exjax.agents.base import Agent
from exjax.commands import export_policy
from exjax.runs.config.loading import with_overrides

STORED = ROOT / "tests" / "stored"
BATCH_SIZES = (1, 2, 37)
CONSUMER = """
import sys
sys.modules["exjax"] = None  # Makes importing it an error.
import jax, numpy as np, onnx, onnxruntime

onnx.checker.check_model("policy.onnx", full_check=True)
session = onnxruntime.InferenceSession("policy.onnx")
exported = jax.export.deserialize(bytearray(open("policy.jaxexport", "rb").read()))
assert exported.platforms == ("cpu", "cuda")
for size in sys.argv[1:]:
    inputs = dict(np.load(f"inputs_{size}.npz"))
    outputs = session.run(["action"], inputs)[0], exported.call(*inputs.values())
    np.save(f"outputs_{size}.npy", np.stack(outputs))
"""


class AngleEnv(StepCounterEnv):
    def __init__(self):
        super().__init__()
        self.spec = dataclasses.replace(self.spec, angles=(1,))


class SortingAgent(Agent):
    def init(self, key, spec):
        return {"weights": jnp.ones(2)}

    def act(self, state, carry, obs, key, explore):
        return jnp.tanh(jnp.sort(obs * state["weights"])), carry

    def sample(self, buffer, key):
        return {}

    def update(self, state, batch, key):
        return state, {}


class RecurrentAgent(SortingAgent):
    def begin_episode(self, state, buffer, key):
        return jnp.zeros(2)

    def act(self, state, carry, obs, key, explore):
        return jnp.tanh(obs + carry), obs


def make_config(base, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return with_overrides(exjax.load_config(base), overrides)


def make_diffusion_config(name):
    return make_config(
        "finetune_diffusion", env=GOAL_MAZE, pretrained=STORED / "format_1_pretrained",
        agent__name=name,
    )  # fmt: skip


CONFIGS = {
    "sac_skills_angles": lambda: make_small_config(
        "exdm_maze", env=f"{__file__}:AngleEnv", inputs__wrap_angles=True, reward__name="diayn",
    ) | {"agent": {"name": "sac"}},
    "uniform": lambda: make_small_config(reward__name="random"),
    "bc": lambda: make_config("offline", agent__name="bc", inputs__quantiles=4),
    "idql": lambda: make_config("offline", agent__name="idql", agent__sampler_steps=3),
    "finetuned_aps": lambda: make_config("finetune", env=GOAL_MAZE, scratch={})
    | {"reward": {"name": "aps"}, "agent": {"name": "sac"}},
    "finetuned_qsm": lambda: make_diffusion_config("qsm"),
    "qrl": lambda: make_config("tldr", env=GOAL_MAZE, goal_agent__name="qrl"),
}  # fmt: skip


def run_onnx(path, **inputs):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(["action"], inputs)[0]


def run_jax(path, **inputs):
    return jax.export.deserialize(bytearray(path.read_bytes())).call(*inputs.values())


@pytest.mark.parametrize(
    "kind",
    [
        *("format_2", "format_1_tldr", "sac_skills_angles", "idql"),
        *(slow(f"format_1_{kind}") for kind in ("gaussian", "diffusion", "metra", "offline")),
        *map(slow, ("uniform", "bc", "finetuned_aps", "finetuned_qsm", "qrl")),
    ],
)
def test_exported_files_equal_act_in_a_process_without_exjax(kind, tmp_path):
    pytest.importorskip("onnxruntime")
    workdir = STORED / kind
    if kind in CONFIGS:
        workdir = write_untrained_run(tmp_path / "run", CONFIGS[kind]())
    for suffix in ("onnx", "jaxexport"):
        exjax.export_policy(workdir, tmp_path / f"policy.{suffix}")
    run, generator = exjax.load(workdir), np.random.default_rng(1)
    names = ("obs", "goal") if run.config["method"] in ("tldr", "metra") else ("obs",)
    shape = (export_policy.CHECKED_ROW_COUNT, run.env.spec.obs_size)  # `act` is compiled for it.
    inputs = {name: 4 * generator.standard_normal(shape, np.float32) for name in names}
    expected = run.act(**inputs)
    assert np.ptp(expected, axis=0).max() > 0.02
    for size in BATCH_SIZES:
        np.savez(tmp_path / f"inputs_{size}", **{name: x[:size] for name, x in inputs.items()})
    command = [sys.executable, "-c", CONSUMER, *map(str, BATCH_SIZES)]
    subprocess.run(command, cwd=tmp_path, check=True)
    for size in BATCH_SIZES:
        for actions in np.load(tmp_path / f"outputs_{size}.npy"):
            np.testing.assert_allclose(actions, expected[:size], atol=1e-3, strict=True)


@pytest.mark.parametrize(("suffix", "execute"), [("onnx", run_onnx), ("jaxexport", run_jax)])
def test_noise_input_selects_the_sample_of_each_row(suffix, execute, tmp_path):
    pytest.importorskip("onnxruntime")
    workdir, path = STORED / "format_1_diffusion", tmp_path / f"policy.{suffix}"
    assert cli.main(["export-policy", str(workdir), "--out", str(path), "--noise-input"]) == 0
    obs = np.zeros((export_policy.CHECKED_ROW_COUNT, 2), np.float32)
    samples, indices = np.asarray(exjax.load(workdir).act(obs)), np.int32([9, 2, 9, 40])
    assert np.ptp(samples[indices], axis=0).min() > 0.02
    actions = execute(path, obs=obs[:4], noise_index=indices)
    np.testing.assert_allclose(actions, samples[indices], atol=1e-3)


def test_seed_and_step_select_a_snapshot(pretrained, tmp_path, capsys):
    path, obs = tmp_path / "policy.jaxexport", np.float32([[0.3, -0.2]])
    arguments = ["export-policy", str(pretrained), "--out", str(path), "--seed", "1", "--step"]
    assert cli.main([*arguments, "300"]) == 2
    assert "no snapshot of seed 1 at step 300; it has steps [200, 400]" in capsys.readouterr().err
    assert cli.main([*arguments, "200"]) == 0
    assert "obs: float32[batch, 2] -> action: float32[batch, 2]" in capsys.readouterr().out
    actions, snapshot = run_jax(path, obs=obs), exjax.load(pretrained, 1, step=200)
    np.testing.assert_allclose(actions, snapshot.act(obs), atol=1e-6)
    for other in (exjax.load(pretrained, 1), exjax.load(pretrained, 0, step=200)):
        assert not np.allclose(actions, other.act(obs), atol=1e-4)
    with pytest.raises(exjax.InputError, match="snapshot at step 200 has no buffer"):
        _ = snapshot.buffer


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    (path := tmp_path / "policy.jaxexport").write_text("previous")
    with pytest.raises(exjax.InputError, match="exists; choose another name"):
        exjax.export_policy(STORED / "format_2", path)
    assert path.read_text() == "previous"
    exjax.export_policy(STORED / "format_2", path, overwrite=True)
    assert run_jax(path, obs=np.zeros((3, 2), np.float32)).shape == (3, 2)


@pytest.mark.parametrize(
    ("source", "file_name", "message"),
    [
        ("format_2", "policy.pt", r"suffix must be \.onnx or \.jaxexport"),
        ("format_1_planner", "policy.jaxexport", "method 'plan' cannot be exported"),
        slow("format_1_goal_planner", "policy.jaxexport", "'plan_to_goals' cannot be exported"),
        ("RecurrentAgent", "policy.jaxexport", "RecurrentAgent' cannot be exported"),
        ("SortingAgent", "policy.onnx", r"JAX's sort operation; use a \.jaxexport"),
    ],
)
def test_unsupported_export_is_refused_by_name(source, file_name, message, tmp_path):
    pytest.importorskip("onnxruntime")
    workdir = STORED / source
    if source.endswith("Agent"):
        config = {"method": f"{__file__}:{source}", "env": GOAL_MAZE, "steps": 20}
        workdir = write_untrained_run(tmp_path / "run", config)
    with pytest.raises(exjax.InputError, match=message):
        exjax.export_policy(workdir, tmp_path / "output" / file_name)
    assert not (tmp_path / "output").exists()


def test_policy_that_differs_from_act_is_not_written(tmp_path, monkeypatch):
    translation = pytest.importorskip("exjax.utils.onnx_conversion.translation")
    monkeypatch.setitem(translation.ELEMENTWISE_OPERATORS, "tanh", "Sin")
    (path := tmp_path / "policy.onnx").write_text("previous")
    with pytest.raises(exjax.RunError, match="differs from act"):
        exjax.export_policy(STORED / "format_2", path, overwrite=True)
    assert read_directory(tmp_path) == {path: b"previous"}


def test_env_units_are_refused_without_an_action_space(tmp_path):
    with pytest.raises(exjax.InputError, match="env_units needs a Gymnasium action space"):
        exjax.export_policy(STORED / "format_2", tmp_path / "policy.jaxexport", env_units=True)
