"""Slurm jobs, against stub shell scripts for Slurm's commands."""

import os
import pickle

import pytest
from helpers import make_small_config, write_experiment

import exjax
from exjax.commands import slurm
from exjax.envs.maze.thin_wall_maze import Maze
from exjax.runs.config.loading import parse_value

pytest.importorskip("submitit")

#: Each call reports the next line of `states`. The line `RESULT` makes the job write its result.
SACCT = """
state=$(head -n 1 states)
[ "$(wc -l < states)" -gt 1 ] && tail -n +2 states > rest && mv rest states
[ "$state" = RESULT ] && cp result.pkl slurm/7_0_result.pkl && state=COMPLETED
printf 'JobID|State|NodeList\\n7|%s|node\\n' "$state"
"""
STUBS = {
    "srun": "",
    "scancel": "",
    "sbatch": 'cp "$1" script.sh; echo Submitted batch job 7',
    "sacct": SACCT,
    "squeue": "cat queue",
}


@pytest.fixture
def set_states(tmp_path, monkeypatch):
    (bin_directory := tmp_path / "bin").mkdir()
    for name, body in STUBS.items():
        (bin_directory / name).write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{body}\n")
        (bin_directory / name).chmod(0o755)
    (tmp_path / "result.pkl").write_bytes(pickle.dumps(("success", None)))
    monkeypatch.setenv("PATH", f"{bin_directory}{os.pathsep}{os.environ['PATH']}")
    for name in ("MIN_POLL_SECONDS", "RESULT_TIMEOUT_SECONDS"):
        monkeypatch.setattr(slurm, name, 0)

    def write_states(*states, queue=""):
        (tmp_path / "states").write_text("".join(f"{state}\n" for state in states))
        (tmp_path / "queue").write_text(queue)

    return write_states


def run_job(directory, **options):
    (error,) = slurm.SlurmLauncher(directory / "slurm", options).run_jobs(
        [slurm.SlurmJob({}, directory)]
    )
    return error


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        *[("90", 90), ("90:01", 91), ("2:00:00", 120), ("1-12", 2160), ("1-0:30", 1470)],
        *[("2-01:02:03", 2943), ("UNLIMITED", 0)],
    ],
)
def test_time_limit_is_submitted_in_minutes(tmp_path, set_states, text, minutes):
    set_states("RESULT")
    assert run_job(tmp_path, time=parse_value(text), account=parse_value("1e3")) is None
    script = (tmp_path / "script.sh").read_text()
    assert f"#SBATCH --time={minutes}\n" in script
    assert "#SBATCH --account=1e3\n" in script
    submission = pickle.loads((tmp_path / "slurm" / "7_submitted.pkl").read_bytes())
    assert submission._timeout_min == minutes


@pytest.mark.parametrize("text", ["2h", "1:2:3:4", "1.5"])
def test_launcher_rejects_invalid_time_limit(tmp_path, set_states, text):
    with pytest.raises(exjax.InputError, match=f"time={text} must be"):
        run_job(tmp_path, time=parse_value(text))


@pytest.mark.parametrize(
    "state", ["SUSPENDED", "CONFIGURING", "REQUEUE_HOLD", "RESIZING", "STAGE_OUT", "STOPPED"]
)
def test_launcher_waits_for_job_in_nonterminal_state(tmp_path, set_states, state):
    set_states(*[state] * 4, "RESULT")
    assert run_job(tmp_path) is None


@pytest.mark.parametrize("state", ["PREEMPTED", "NODE_FAIL"])
def test_launcher_waits_for_requeued_job(tmp_path, set_states, state):
    set_states(*[state] * 4, "RESULT", queue="PENDING")
    assert run_job(tmp_path) is None


@pytest.mark.parametrize("state", ["PREEMPTED", "CANCELLED by 1000", "OUT_OF_MEMORY", "TIMEOUT"])
def test_launcher_reports_job_that_ends_without_result(tmp_path, set_states, state):
    set_states("RUNNING", state)
    assert f"job 7 ended as {state.split()[0]};" in run_job(tmp_path)


def test_submitting_node_needs_no_renderer(tmp_path, set_states, monkeypatch):
    def check_machine(self):
        raise exjax.InputError("no renderer")

    monkeypatch.setattr(Maze, "check_machine", check_machine)
    set_states("RESULT")
    path = write_experiment(tmp_path, {"s": {"run": make_small_config()}})
    with pytest.raises(exjax.RunError, match="no renderer"):
        exjax.sweep(path, tmp_path / "local")
    (entry,) = exjax.sweep(path, tmp_path, slurm={})
    assert entry.error is None
