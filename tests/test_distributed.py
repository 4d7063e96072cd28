"""Device selection in the processes of `--distributed`."""

import os
import socket
import subprocess
import sys

import jax
import pytest

from exjax.runs import distributed

#: The second of four tasks on one node.
SLURM = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_LOCALID": "1"}
SCRIPT = """
import sys
import jax
import numpy as np
import exjax
from exjax.runs.distributed import initialize_distributed

address, index, name = sys.argv[1:]
initialize_distributed(coordinator_address=address, num_processes=2, process_id=int(index))
env = exjax.make_env(name, physics=None if name.startswith("brax") else "mjx")
state, _ = jax.jit(env.reset)(jax.random.key(0))
obs = jax.jit(env.step)(state, np.ones(env.spec.action_size, "f"))[1].obs
assert np.isfinite(obs).all()
print(obs.tolist())
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (SLURM, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        (SLURM | {"ROCR_VISIBLE_DEVICES": "3"}, [0]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "h100:2"}, [0, 1]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2", "SLURM_STEP_NUM_NODES": "4"}, [0, 1, 2]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "1"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0", "JAX_LOCAL_DEVICE_IDS": "0"}, None),
        (
            SLURM
            | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_NTASKS": "1", "OMPI_COMM_WORLD_RANK": "1"},
            None,
        ),
    ],
)
def test_process_selects_local_device_ids(variables, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        distributed.initialize_distributed(num_processes=4)
    assert calls == [{"local_device_ids": expected, "num_processes": 4}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dmc:hopper_hop", "brax:inverted_pendulum"])
def test_every_process_steps_mjx(name):
    pytest.importorskip("brax" if name.startswith("brax") else "dm_control")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, address, index, name], **options)
        for index in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=400) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert len({stdout.splitlines()[-1] for stdout, _ in outputs}) == 1
