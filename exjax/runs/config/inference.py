"""Loads a stored run's experiment for inference, which needs only the environment's spaces."""

import dataclasses

import jax.numpy as jnp

from exjax.agents.base import OfflineAgent
from exjax.envs.base import Env
from exjax.envs.unavailable import UnavailableEnv
from exjax.errors import InputError
from exjax.runs.config import user_code, validation
from exjax.runs.config.experiment import Experiment, RunConfig, load_experiment, resolve_method
from exjax.runs.config.gymnasium_migration import compute_flattened_spec
from exjax.runs.config.stored_spaces import read_spec
from exjax.runs.config.subclass_migration import migrate_subclass_settings
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.loop import Loop
from exjax.training.offline import OfflineLoop
from exjax.training.online import OnlineLoop, OnlineLoopConfig
from exjax.types import Array, Key, PyTree


class _ShapeOnlyEnv(UnavailableEnv):
    """Its `reset` gives a loop the shapes of the agent's state and of the buffer."""

    def reset(self, key: Key) -> tuple[PyTree, Array]:
        return (), jnp.zeros(self.spec.obs_size)


@dataclasses.dataclass(frozen=True, eq=False)
class _InferenceExperiment(Experiment):
    unavailable_env: UnavailableEnv

    @property
    def env(self) -> Env:
        return self.unavailable_env


def load_experiment_for_inference(directory: RunDirectory) -> Experiment:
    """As `load_experiment`, with an `UnavailableEnv` if only the environment cannot be built.

    If the config has the spaces, that executes none of the environment's code.
    """
    try:
        return load_experiment(directory)
    except InputError as error:
        config, reason = directory.read_config(), str(error)
        spec = read_spec(config)
        unused_code = {"env": None} if spec else {}
        user_code.check_code_allowed(config | unused_code, directory.path)
        if (spec := spec or compute_flattened_spec(config)) is None:
            raise
    config = migrate_subclass_settings(config)
    method, _ = resolve_method(config)
    agent, _ = validation.build_part(method, config)
    run_config, _ = validation.build_part(RunConfig, config)
    shape_env = _ShapeOnlyEnv(spec, reason)
    loop: Loop = (
        OfflineLoop(shape_env)
        if isinstance(agent, OfflineAgent)
        else OnlineLoop(shape_env, validation.build_part(OnlineLoopConfig, config)[0])
    )
    return _InferenceExperiment(config, run_config, loop, agent, UnavailableEnv(spec, reason))
