"""Rendering the poses of random episodes, and the size of a buffer of frames."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from timing import Measurement, make_experiment

from exjax.agents.scripted import UniformRandomPolicy
from exjax.envs.base import Env
from exjax.training.evaluation import run_episodes
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import count_bytes

CAPACITY = 300_000
COPIES = 8
KEY = make_key(2**30)  # No run's.


def run_random_episodes(env: Env, episodes: int) -> Any:
    policy = UniformRandomPolicy(action_size=env.spec.action_size)
    return jax.block_until_ready(
        jax.jit(lambda key: run_episodes(env, policy, None, key, episodes))(KEY)
    )


def run_benchmark() -> Iterator[Measurement]:
    for name in ("pixels:quadruped", "pixels:kitchen"):
        experiment = make_experiment("tldr_pixels:paper", env=name, capacity=CAPACITY)
        camera, size = experiment.env.camera, count_bytes(experiment.shapes.buffer)
        poses = np.asarray(run_random_episodes(experiment.env.task, COPIES).step_extras["qpos"])
        camera.images(poses[0])
        start_time = time.process_time()  # Over all threads, so that it is one core's time.
        frames = sum(len(camera.images(step)) for step in poses)
        seconds = (time.process_time() - start_time) / frames
        note = f"{1 / seconds:.0f} a second; {CAPACITY:,} steps take {size / 1e9:.2f} GB"
        yield Measurement(f"A frame of {name}", seconds, note=note)
