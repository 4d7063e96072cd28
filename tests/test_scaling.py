"""Several devices, several processes, and jobs that a cluster stops and requeues."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    ROOT,
    build_command,
    format_flags,
    get_named_leaves,
    load_loop_state,
    make_small_config,
    run_command,
    slow,
    wait_until,
    write_experiment,
)

import exjax
from exjax.commands import slurm
from exjax.runs.config.experiment import build_experiment, build_experiment_for_directory
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.compilation import CompiledLoop
from exjax.utils import backend

SEEDS = (0, 1, 2, 3, 4)
#: Rounding errors grow once the learned policy acts, so these runs end soon after the warmup.
SHORT_RUN = {"seeds": SEEDS, "warmup": 192, "steps": 200, "updates_per_step": 0.625}
# The weights move by five times the tolerance. Rounding could switch one of a wide net's ReLUs.
SHORT_RUN |= {"agent.learning_rate": 1e-4, "reward.learning_rate": 1e-4}
SHORT_RUN |= {"reward.state_net.activation": "mish"}
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}


def start_process(*arguments, devices=1):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(build_command(*arguments, "--quiet"), env=env, **pipes)


def start_two_processes(*arguments, devices=1):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    distributed_flags = (f"--distributed={address},2,{index}" for index in range(2))
    return [start_process(*arguments, flag, devices=devices) for flag in distributed_flags]


def wait_for_success(*processes):
    outputs = [process.communicate(timeout=800) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def assert_close(first, second, seeds=SEEDS):
    for expected, actual in zip(
        *(RunDirectory(run).read_rows() for run in (first, second)), strict=True
    ):
        assert expected == pytest.approx(actual, rel=TOLERANCE["rtol"], abs=TOLERANCE["atol"])
    for seed in seeds:
        expected, actual = (get_named_leaves(load_loop_state(run, seed)) for run in (first, second))
        for name in expected:
            np.testing.assert_allclose(expected[name], actual[name], **TOLERANCE, err_msg=name)


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("one_device")
    exjax.run(make_small_config(**SHORT_RUN), workdir, False)
    return workdir


@pytest.mark.parametrize("distribution", [slow("devices"), "processes"])
def test_distributed_run_matches_single_device_and_resumes_on_it(
    distribution, single_device_run, tmp_path
):
    workdir = tmp_path / "distributed"
    arguments = "run", "exdm_maze", "--workdir", workdir, *format_flags(**SHORT_RUN)
    processes = (
        [start_process(*arguments, devices=4)]
        if distribution == "devices"
        else start_two_processes(*arguments)
    )
    assert len(set(wait_for_success(*processes))) == 1
    assert RunDirectory(workdir).read_summary()["seeds"] == list(SEEDS)
    assert_close(single_device_run, workdir)

    reference_workdir = shutil.copytree(single_device_run, tmp_path / "reference")
    for run in (reference_workdir, workdir):
        exjax.run(make_small_config(**SHORT_RUN | {"steps": 204}), run, False)
    assert_close(reference_workdir, workdir)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["d4rl:hopper", "gymnasium:Pendulum-v1"])
def test_host_simulators_resume_on_several_devices(env, tmp_path):
    values = SHORT_RUN | {"env": env, "seeds": (0, 1, 2)}
    for name in ("reference", "distributed"):
        exjax.run(make_small_config(**values | {"steps": 100}), tmp_path / name, False)
    exjax.run(make_small_config(**values), tmp_path / "reference", False)
    arguments = "run", "exdm_maze", "--workdir", tmp_path / "distributed", *format_flags(**values)
    wait_for_success(start_process(*arguments, devices=2))
    expected, actual = (
        exjax.load(tmp_path / name, 2).buffer.steps for name in ("reference", "distributed")
    )
    np.testing.assert_allclose(expected.obs, actual.obs, atol=1e-2)


@pytest.mark.slow
def test_distributed_sweep_reports_failures_in_every_process(tmp_path, single_device_run):
    points = exjax.grid(make_small_config(**SHORT_RUN), {"agent.learning_rate": [1e-4, 1e30]})
    stable_name, diverging_name = (f"rates/{name}" for name in points)
    dependent_runs = {
        name: make_small_config(label=f"sweep:{run}")
        for name, run in {"dependent": stable_name, "blocked": diverging_name}.items()
    }
    path = write_experiment(tmp_path, {"rates": points, "later": dependent_runs})
    for process in start_two_processes("sweep", path, "--workdir", tmp_path, devices=2):
        assert "2 of 4 runs failed" in process.communicate(timeout=800)[1]
        assert process.returncode == 1
    assert_close(single_device_run, tmp_path / stable_name)
    assert len(RunDirectory(tmp_path / diverging_name).read_summary()["failed"]) == len(SEEDS)
    assert RunDirectory(tmp_path / "later" / "dependent").read_summary()["seeds"] == [0]


@pytest.mark.slow
def test_offline_run_on_two_devices_matches_one_device(tmp_path):
    exjax.rollout("waypoint", file := tmp_path / "data.h5", "d4rl:maze2d-umaze", episodes=2)
    values = {"dataset": file, "steps": 10, "seeds": "0,1,2", "eval_episodes": 2}
    arguments = "run", "offline", *(f"--config.{key}={value}" for key, value in values.items())
    wait_for_success(
        *(start_process(*arguments, "--workdir", tmp_path / str(n), devices=n) for n in (1, 2))
    )
    single_device_rows, two_device_rows = (
        RunDirectory(tmp_path / name).read_rows() for name in "12"
    )
    assert [r["policy_loss"] for r in single_device_rows] == pytest.approx(
        [r["policy_loss"] for r in two_device_rows], 1e-3
    )


def test_accelerator_uses_highest_matmul_precision(monkeypatch):
    monkeypatch.setattr(backend, "is_cpu_backend", lambda: False)
    experiment = build_experiment(make_small_config())
    advance = CompiledLoop(experiment.loop, 1, 1, experiment.run_config.precision).advance
    module_text = advance.lower(experiment.agent, experiment.shapes, 0, 1, None, None).as_text()
    products = [text for text in module_text.splitlines() if "dot_general" in text]
    assert products
    assert all("HIGHEST" in text for text in products)


def test_resumed_run_keeps_stored_physics_backend(tmp_path):
    pytest.importorskip("mujoco")
    config, directory = make_small_config(env="d4rl:hopper", num_envs=400), RunDirectory(tmp_path)
    directory.write_config(build_experiment(config | {"physics": "mjx"}).config)
    assert (
        build_experiment(config).env.physics,
        build_experiment_for_directory(directory, config).env.physics,
    ) == ("c", "mjx")


@pytest.fixture
def restore_signal_handlers():
    numbers = signal.SIGUSR2, signal.SIGINT, signal.SIGTERM
    previous_handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR2, [100]), (signal.SIGTERM, [])])
def test_slurm_job_saves_checkpoint_before_requeue(
    number, requeued, tmp_path, monkeypatch, restore_signal_handlers
):
    steps = []
    signal.signal(signal.SIGUSR2, lambda *_: steps.append(exjax.load(tmp_path).step))
    monkeypatch.setattr(MetricsLogger, "write_row", lambda *_: signal.raise_signal(number))
    with pytest.raises(SystemExit):
        slurm.SlurmJob(make_small_config(), tmp_path)()
    assert (steps, exjax.load(tmp_path).step) == (requeued, 100)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--slurm=partition", "not KEY=VALUE"),
        ("--slurm=time=5", "srun"),
        ("--distributed=3", "not HOST:PORT,COUNT,INDEX"),
    ],
)
def test_invalid_cluster_option_prints_one_error_line(option, message, tmp_path):
    path = write_experiment(tmp_path, {"s": {"a": make_small_config()}})
    result = run_command(
        "sweep", path, "--workdir", tmp_path / "out", option, env=os.environ | {"PATH": ""}
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.skipif("EXJAX_TEST_SLURM" not in os.environ, reason="tests/with_slurm.sh runs this")
def test_slurm_sweep_resumes_after_time_limit_and_preemption(tmp_path):
    long_config = make_small_config(steps=20_000, save_seconds=1000, log_every=20)
    stages = {
        "first": {"long": long_config},
        "second": {"dependent": make_small_config(label="sweep:first/long")},
    }
    path, directory = write_experiment(tmp_path, stages), RunDirectory(tmp_path / "first" / "long")
    sweep = start_process(
        "sweep", path, "--workdir", tmp_path, "--slurm", "cpus_per_task=1", "time=30"
    )
    job_id = sweep.stderr.readline().removeprefix("Slurm job ").partition(":")[0]

    def get_job_state():
        return subprocess.check_output(["squeue", "-hj", job_id, "-o%T"], text=True).strip()

    saved_step = 0
    for stop_command in (["scancel", "--signal=USR2", job_id], ["scontrol", "requeue", job_id]):
        wait_until(
            lambda at=saved_step: any(row["step"] > at for row in directory.read_rows()), sweep
        )
        subprocess.run(stop_command, check=True)
        wait_until(lambda: get_job_state() == "PENDING", sweep)
        previous_step, saved_step = saved_step, directory.get_checkpoints(0).get_latest_step()
        assert previous_step < saved_step < 20_000
        subprocess.run(["scontrol", "update", f"job={job_id}", "starttime=now"], check=True)
    wait_for_success(sweep)

    exjax.run(long_config, tmp_path / "reference", False)
    assert_close(directory.path, tmp_path / "reference", [0])
    assert RunDirectory(tmp_path / "second" / "dependent").read_summary()["seeds"] == [0]


@pytest.mark.slow
def test_accelerator_benchmark_passes_on_cpu():
    pytest.importorskip("dm_control")
    script = ROOT / "benchmarks" / "accelerator.py"
    command = [sys.executable, script, "seeds", "learning"]
    assert subprocess.check_output(command, text=True).count(" ok ") == 3
