"""A whole run as one pure function, for `jax.jit` and `jax.vmap`."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from exjax.agents.base import Agent, OfflineAgent
from exjax.errors import InputError, make_unknown_name_error
from exjax.runs import datasets
from exjax.runs.config import validation
from exjax.runs.config.experiment import Experiment, build_experiment
from exjax.runs.config.loading import flatten_config
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.runs.storage.run_directory import is_run
from exjax.training.inheritance import inherit_state
from exjax.training.loop import LoopState
from exjax.training.offline import annotate_dataset
from exjax.training.schedule import LogSchedule
from exjax.types import Key, Metrics
from exjax.utils.backend import set_matmul_precision
from exjax.utils.prng import convert_key
from exjax.utils.tree_utils import make_zeros_like


class TrainFunction(Protocol):
    def __call__(
        self, key: Key, hyperparameters: Mapping[str, Any] | None = None
    ) -> tuple[LoopState, Metrics]: ...


def make_train(config: Any) -> TrainFunction:
    """Returns a pure `train(key, hyperparameters) -> (state, metrics)` for a config or its name.

    `train(jax.random.key(n))` runs the loop that `exjax.run` uses for seed n, and writes no file.
    `hyperparameters` maps dotted float keys, such as `agent.learning_rate`, to scalars. Each
    metric has one entry per log row, at `metrics["step"]`, and is NaN in rows that do not have it.
    """
    experiment = build_experiment(config)
    loop, run_config = experiment.loop, experiment.run_config
    loop.env.check_machine()
    snapshot, replay, buffer = _load_inputs(experiment)
    schedule = LogSchedule(
        run_config.steps, loop.steps_per_iteration, run_config.log_every, run_config.eval_every
    )
    steps, evaluates = map(np.array, zip(*schedule.list_rows(), strict=True))
    boundaries = np.concatenate([[0], steps // loop.steps_per_iteration])

    def train(
        key: Key, hyperparameters: Mapping[str, Any] | None = None
    ) -> tuple[LoopState, Metrics]:
        agent: Any = _apply_hyperparameters(experiment, hyperparameters or {})
        # As in `exjax.run`, these are inputs, which XLA must not fold into the arithmetic.
        agent, input_replay, input_buffer = jax.lax.optimization_barrier((agent, replay, buffer))

        @jax.jit  # Caches the trace, which `eval_shape` and `cond` share.
        def evaluate_state(state: LoopState) -> Metrics:
            return loop.evaluate(agent, state.agent, state.key, run_config.eval_episodes, data)

        def run_row(state: LoopState, row: tuple[Any, ...]) -> tuple[LoopState, Metrics]:
            start, stop, is_evaluated = row
            state = loop.run_iterations(agent, state, start, stop, data)
            nan_scores = optax.tree.full_like(
                evaluate_state.eval_shape(state), jnp.nan, jnp.float32
            )
            scores = jax.lax.cond(
                is_evaluated,
                lambda: optax.tree.cast(evaluate_state(state), jnp.float32),
                lambda: nan_scores,
            )
            metrics = scores | loop.compute_log_metrics(state.metric_accumulator, state.visits)
            zero_accumulator = make_zeros_like(state.metric_accumulator)
            return state.replace(metric_accumulator=zero_accumulator), metrics

        with set_matmul_precision(run_config.precision):
            data = input_buffer and annotate_dataset(agent, input_buffer, loop.env.spec)
            state = loop.init(agent, convert_key(key), data)
            if snapshot is not None:
                state = inherit_state(agent, state, snapshot, input_replay)
            state = jax.lax.optimization_barrier(state)
            rows = boundaries[:-1], boundaries[1:], evaluates
            state, metrics = jax.lax.scan(run_row, state, rows)
        return state, metrics | {"step": jnp.asarray(steps)}

    return train


def _load_inputs(experiment: Experiment) -> tuple[Any, Any, Any]:
    """Returns the pre-trained parameters and steps, and the dataset's buffer. Any may be None."""
    config, (seed, *other_seeds) = experiment.config, experiment.run_config.seeds
    pretrained, is_replay = config.get("pretrained"), is_run(config.get("dataset"))
    if other_seeds and (pretrained or is_replay):
        raise InputError(
            f"seeds={experiment.run_config.seeds}: make_train reads one seed of the run in "
            f"{'pretrained' if pretrained else 'dataset'} for every key; set seeds to that seed"
        )
    snapshot = replay = None
    if pretrained:
        checkpoint = PretrainedCheckpoint(pretrained, config["pretrained_step"])
        snapshot, replay = checkpoint.load(seed), checkpoint.load_replay(seed, experiment)
    if not isinstance(experiment.agent, OfflineAgent):
        return snapshot, replay, None
    data = datasets.load_seed_dataset(experiment, seed if is_replay else None, {})
    return snapshot, replay, data.dataset.buffer


def _apply_hyperparameters(experiment: Experiment, hyperparameters: Mapping[str, Any]) -> Agent:
    agent, values = experiment.agent, flatten_config(hyperparameters)
    top_level_keys = {field: key for key, field in validation.get_config_keys(type(agent)).items()}
    leaves = {
        ".".join([top_level_keys[first.name], *(entry.name for entry in remaining_path)]): leaf
        for (first, *remaining_path), leaf in jax.tree.leaves_with_path(agent)
    }
    for key, value in values.items():
        if key not in leaves and key in flatten_config(experiment.config):
            raise InputError(f"{key} decides the form of the program; set it in the config")
        if key not in leaves:
            raise make_unknown_name_error("hyperparameter", key, leaves)
        if jnp.shape(value):
            raise InputError(f"{key} has shape {jnp.shape(value)}; pass a scalar, or use jax.vmap")
    floats = [jnp.asarray(value, jnp.float32) for value in (leaves | values).values()]
    return jax.tree.unflatten(jax.tree.structure(agent), floats)
