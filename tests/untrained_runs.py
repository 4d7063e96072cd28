"""Run directories with random parameters, which need no training program to be compiled."""

import jax
import numpy as np

from exjax.runs.config.experiment import build_experiment
from exjax.runs.storage.run_directory import RunDirectory


def write_untrained_run(workdir, config):
    """Writes `config`, and a checkpoint that has only an agent state."""
    experiment, generator = build_experiment(config), np.random.default_rng(0)

    def draw_array(path, leaf):
        if not np.issubdtype(leaf.dtype, np.floating):
            return np.ones(leaf.shape, leaf.dtype)
        if "variance" in jax.tree_util.keystr(path):
            return generator.uniform(0.5, 2, leaf.shape).astype(leaf.dtype)
        fan_in = leaf.shape[-2] if leaf.ndim > 1 else 4
        array = generator.normal(0, fan_in**-0.5, leaf.shape).astype(leaf.dtype)
        return np.sort(array) if "edges" in jax.tree_util.keystr(path) else array

    directory = RunDirectory(workdir)
    with directory.acquire_lock():
        directory.write_config(experiment.config)
    state = jax.tree.map_with_path(draw_array, experiment.shapes.agent)
    directory.get_checkpoints(0).save(experiment.run_config.steps, {"agent": state})
    return workdir
