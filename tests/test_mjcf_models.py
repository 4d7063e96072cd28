"""`mujoco:model.xml`, and what a user's `Physical` subclass keeps from a reset."""

import shutil

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import STUB_FILE, assert_refused, create_stub_config
from test_export_policy import make_config
from test_reward_function import write_reward

import exjax
from exjax.agents.scripted import UniformRandomPolicy
from exjax.data.pixel_columns import join_frame_stacks, split_frame_stacks
from exjax.envs.physics.mjcf import compute_model_hash
from exjax.runs.config.experiment import build_experiment
from exjax.training.evaluation import evaluate
from exjax.types import FrameStack
from exjax.utils.prng import make_key

mujoco = pytest.importorskip("mujoco")

MODEL = """<mujoco><compiler meshdir="assets"/><option timestep="0.005"/>
<asset><mesh name="block" file="block.obj"/></asset><include file="parts/body.xml"/>
<actuator><motor name="push" joint="x" ctrlrange="0 4"/><motor joint="x" ctrlrange="-1 1"/>
</actuator><keyframe><key name="far" qpos="5"/><key name="home" qpos="2"/></keyframe></mujoco>"""
BODY = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>
<geom type="mesh" mesh="block" mass="1" contype="0" conaffinity="0"/></body></worldbody></mujoco>"""
MESH = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
TASKS = """
import jax.numpy as jnp
import mujoco
from exjax.envs.physics.base import Physical

XML = '''<mujoco><option timestep="0.01"/><worldbody><body mocap="true" pos="0 7 0"/>
<body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
<actuator><motor joint="x" ctrlrange="-1 1"/><motor joint="x" ctrlrange="-1 1"/></actuator>
<sensor><clock name="clock"/></sensor></mujoco>'''

class Cart(Physical):
    substeps, episode_length = 2, 3
    def __init__(self, **options):
        super().__init__(mujoco.MjModel.from_xml_string(XML), **options)
        self.low = 1
    def randomize(self, model, data, rng):
        data.mocap_pos[0, 0] = rng.uniform(self.low, 2)
    def observe(self, view):
        return jnp.hstack([view.qpos, view.xpos[1, 0]])
    def reward(self, view, action, episode):
        return -view.xpos[1, 0]

class Pushed(Cart):
    def randomize(self, model, data, rng):
        super().randomize(model, data, rng)
        data.qfrc_applied[0] = 3
    def observe(self, view):
        return jnp.hstack([view.xpos[1, :2], view.qvel, self.sensor(view, "clock")])

class Doubled(Cart):
    def reward(self, view, action, episode):
        return 2 * view.xpos[1, 0]

class Slower(Doubled):
    substeps = 3

class NoOptions(Cart):
    def __init__(self):
        super().__init__()

class RandomMass(Cart):
    def randomize(self, model, data, rng):
        model.body_mass[2] = rng.uniform(1, 2)

class RandomGravity(Cart):
    def randomize(self, model, data, rng):
        self.model.opt.gravity[0] = rng.normal()
"""


@pytest.fixture
def model_file(tmp_path):
    for name, text in {"cart.xml": MODEL, "parts/body.xml": BODY, "assets/block.obj": MESH}.items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    return tmp_path / "model" / "cart.xml"


@pytest.fixture(scope="module")
def task_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tasks") / "tasks.py").write_text(TASKS)
    return path


@pytest.mark.parametrize("physics", ["c", "mjx"])
def test_a_model_starts_at_its_keyframe_and_scales_actions(model_file, physics):
    env = exjax.make_env(f"mujoco:{model_file}", physics=physics)
    state, obs = env.reset(make_key(0))
    assert 0 < np.abs(obs - np.array([2, 0])).max() <= 0.01
    _, outcome = env.step(state, jnp.array([0.5, 0]))
    assert outcome.obs[1] - obs[1] == pytest.approx(3 * 0.02, rel=1e-4)
    assert (env.physics, env.has_reward) == (physics, False)


def test_a_model_is_fine_tuned_on_a_reward_function(model_file, tmp_path):
    config = make_config("finetune", env=f"mujoco:{model_file}", episode_length=3)
    with pytest.raises(exjax.InputError, match="no reward to fine-tune on; set reward_function"):
        build_experiment(config)
    config["reward_function"] = write_reward(tmp_path, "2")
    experiment = build_experiment(config)
    metrics, _ = jax.jit(
        lambda key: evaluate(experiment.env, UniformRandomPolicy(action_size=2), None, key, 1)
    )(make_key(0))
    assert metrics["return"] == 6


def test_env_kwargs_configure_a_model(model_file):
    model_file.write_text(MODEL.replace('ctrlrange="0 4"', ""))
    options = {"substeps": 10, "keyframe": "far", "start_noise": 0, "control_limit": 8}
    env = exjax.make_env(f"mujoco:{model_file}", env_kwargs=options)
    state, obs = env.reset(make_key(0))
    assert obs.tolist() == [5, 0]
    assert env.step(state, jnp.array([0.5, 0]))[1].obs[1] == pytest.approx(4 * 0.05)


@pytest.mark.parametrize(
    ("text", "env_kwargs", "message"),
    [
        ("<mujoco>", {}, "cart.xml: .*line 1"),
        (MODEL.replace("timestep", "timstep"), {}, "cart.xml: .*timstep"),
        (MODEL.replace("block.obj", "lost.obj"), {}, "lost.obj"),
        (MODEL.replace('ctrlrange="0 4"', ""), {}, "push has no ctrlrange.*control_limit"),
        (BODY.replace('type="mesh" mesh="block"', 'size="1"'), {}, "no actuator"),
        (MODEL, {"keyframe": "hom"}, "env_kwargs.keyframe"),
        (MODEL, {"substep": 2}, "env_kwargs.substep"),
        (MODEL, {"substeps": 0}, "env_kwargs.substeps=0"),
    ],
    ids=range(8),
)
def test_an_invalid_model_is_refused_in_one_line(model_file, text, env_kwargs, message):
    model_file.write_text(text)
    with pytest.raises(exjax.InputError, match=message) as error:
        exjax.make_env(f"mujoco:{model_file}", env_kwargs=env_kwargs)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["cart.xml", "parts/body.xml", "assets/block.obj"])
def test_the_hash_covers_every_file(model_file, name):
    original_hash = compute_model_hash(model_file)
    with (model_file.parent / name).open("a") as file:
        file.write("\n")
    assert compute_model_hash(model_file) != original_hash


def test_a_run_identifies_its_model_by_content(model_file, tmp_path, monkeypatch):
    workdir = tmp_path / "run"
    monkeypatch.chdir(model_file.parent)
    exjax.run(create_stub_config(env="mujoco:cart.xml"), workdir, False)
    monkeypatch.chdir(STUB_FILE.parent)
    assert exjax.export(workdir, tmp_path / "steps.h5") == 4

    moved_file = shutil.move(model_file.parent, tmp_path / "moved") / "cart.xml"
    exjax.run(create_stub_config(env=f"mujoco:{moved_file}", steps=8), workdir, False)
    assert exjax.load(workdir).step == 8

    (moved_file.parent / "parts/body.xml").write_text(BODY.replace('mass="1"', 'mass="2"'))
    assert_refused(create_stub_config(env=f"mujoco:{moved_file}", steps=12), workdir, "changed")
    with pytest.raises(exjax.InputError, match="has changed since the run"):
        exjax.evaluate(workdir)
    saved = exjax.load(workdir)  # The policy needs only the stored sizes and control ranges.
    obs = np.zeros(2, np.float32)
    np.testing.assert_allclose(saved.act_in_env(obs), [2, 0] + [2, 1] * np.array(saved.act(obs)))


@pytest.mark.parametrize("physics", ["c", "mjx"])
def test_steps_keep_mocap_poses_forces_and_time(task_file, physics):
    env = exjax.make_env(f"{task_file}:Pushed", physics=physics)
    step = jax.jit(jax.vmap(lambda state: env.step(state, jnp.zeros(2))))
    for seed in range(2):  # The second episode reuses the first one's simulations.
        state, start = jax.jit(jax.vmap(env.reset))(jax.random.split(make_key(seed)))
        assert start[0, 0] != start[1, 0]
        for seconds in (0.02, 0.04):
            state, outcome = step(state)
            expected = [[x, 7, 3 * seconds, seconds] for x in start[:, 0]]
            np.testing.assert_allclose(outcome.obs, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "field"), [("RandomMass", "body_mass"), ("RandomGravity", "opt.gravity")]
)
def test_model_changes_at_reset_are_refused(task_file, name, field):
    with pytest.raises(exjax.InputError, match=f"randomize changes {field} of the model"):
        exjax.make_env(f"{task_file}:{name}")


def test_a_subclass_without_options_accepts_only_its_own_back_end(task_file):
    assert exjax.make_env(f"{task_file}:NoOptions", physics="c").physics == "c"
    with pytest.raises(exjax.InputError, match="no setting 'physics'"):
        exjax.make_env(f"{task_file}:NoOptions", physics="mjx")
    with pytest.raises(exjax.InputError, match="no setting 'bodies'"):
        exjax.make_env(f"{task_file}:Cart", bodies="all")


def test_a_subclass_reopens_and_another_relabels_it(task_file, tmp_path):
    workdir, path = tmp_path / "run", tmp_path / "steps.h5"
    exjax.run(create_stub_config(env=f"{task_file}:Cart", keep_physics=True), workdir, False)
    exjax.export(workdir, path, relabel=f"{task_file}:Doubled")
    with h5py.File(path) as file:
        np.testing.assert_allclose(file["rewards"], 2 * file["observations"][:, 1], rtol=1e-6)
    with pytest.raises(exjax.InputError, match="same MuJoCo model"):
        exjax.export(workdir, tmp_path / "other.h5", relabel=f"{task_file}:Slower")


def test_brax_environment_without_a_model_steps():
    pytest.importorskip("brax")
    env = exjax.make_env("brax:fast")
    state, outcome = env.step(env.reset(make_key(0))[0], jnp.ones(1))
    assert outcome.obs[1] == pytest.approx(0.02)
    assert env.infos(state) == {}


def test_frame_stacks_are_written_as_images_and_states():
    stack = FrameStack(2)
    images = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    obs = np.concatenate([stack.pack_frame(images[i], jnp.full(2, i)) for i in range(3)])
    table = split_frame_stacks({"observations": obs[None]}, stack)
    np.testing.assert_array_equal(table["observations"], [np.concatenate(images, -1)])
    assert table["infos/state"].tolist() == [[2, 2]]
    np.testing.assert_array_equal(
        stack.images(join_frame_stacks(table["observations"], stack))[0], images
    )
