"""The memory estimate against XLA's own allocations, and the limits of cgroups."""

import jax
import pytest
from helpers import GOAL_MAZE, make_small_config

from exjax.runs.config.experiment import build_experiment
from exjax.training import cgroups, memory_estimate

MIB = 2**20


def get_temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_estimate_bounds_allocation_of_large_batch():
    experiment = build_experiment(make_small_config(batch_size=2_000_000))
    loop, agent, shapes = experiment.loop, experiment.agent, experiment.shapes
    allocated = get_temporary_bytes(loop.run_iterations, agent, shapes, 0, 1)
    assert allocated <= memory_estimate.estimate_memory_bytes(loop, agent, shapes) <= 4 * allocated


def test_estimate_bounds_allocation_of_many_evaluation_episodes():
    experiment, count = build_experiment(make_small_config(env=GOAL_MAZE)), 100_000_000
    loop, agent, shapes = experiment.loop, experiment.agent, experiment.shapes
    allocated = get_temporary_bytes(
        lambda state, key: loop.evaluate(agent, state, key, count, None), shapes.agent, shapes.key
    )
    # The estimate assumes that the policy has the widest layer of the agent, so it is loose here.
    assert (
        allocated
        <= memory_estimate.estimate_memory_bytes(loop, agent, shapes, count)
        <= 16 * allocated
    )


def test_evaluation_without_a_task_needs_no_memory():
    experiment = build_experiment(make_small_config())
    arguments = experiment.loop, experiment.agent, experiment.shapes
    assert memory_estimate.estimate_memory_bytes(
        *arguments, 100_000_000
    ) == memory_estimate.estimate_memory_bytes(*arguments)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param(
            "0::/job/step\n",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": MIB,
                "job/memory.max": 10 * MIB,
                "job/memory.current": 6 * MIB,
                "job/memory.stat": f"active_file {MIB}\ninactive_file {2 * MIB}",
            },
            id="v2, limit on an ancestor",
        ),
        pytest.param(
            "5:cpu,cpuacct:/docker/id\n4:memory:/docker/id\n0::/\n",
            {
                "memory/memory.limit_in_bytes": 10 * MIB,
                "memory/memory.usage_in_bytes": 6 * MIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * MIB}",
            },
            id="v1, container",
        ),
    ],
)
def test_available_memory_respects_cgroup_limits(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT_POINT", tmp_path)
    assert memory_estimate.get_available_bytes() > 10 * MIB
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert memory_estimate.get_available_bytes() == 7 * MIB
