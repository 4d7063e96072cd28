"""Invariants that every method must satisfy."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_goals
import test_planning
from helpers import (
    GOAL_MAZE,
    assert_identical,
    load_loop_state,
    make_finetuning_config,
    make_small_config,
    slow,
)
from test_diffusion_policy import SMALL_GUIDE

import exjax
from exjax.data.buffer import Buffer
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.replica_group import ReplicaGroup
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.offline import annotate_dataset
from exjax.utils import registry
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import count_bytes

ONLINE = ["exdm", "sac", "finetune", "finetune_diffusion", "tldr", "metra"]
OFFLINE = ["sage", *registry.OFFLINE_LEARNERS]
MAZE2D = {"env": "d4rl:maze2d-umaze", "generated_steps": 3000, "episode_length": 40}


@pytest.fixture
def config(request):
    match name := request.param:
        case "exdm" | "sac":
            return make_small_config(env=GOAL_MAZE, agent__name="sac" if name == "sac" else "ddpg")
        case "finetune" | "finetune_diffusion":
            overrides = {} if name == "finetune" else SMALL_GUIDE
            return make_finetuning_config(name, request.getfixturevalue("pretrained"), **overrides)
        case "tldr" | "metra":
            return test_goals.make_goal_config(name, log_every=200)
        case "sage":
            return test_planning.make_planner_config(**MAZE2D)
    values = {"agent.name": name, "steps": 20, "log_every": 5, "eval_episodes": 4, "batch_size": 8}
    return with_overrides(exjax.load_config("offline"), MAZE2D | values)


def mark_configs(*names):
    return pytest.mark.parametrize("config", names, indirect=True)


@mark_configs("bc", *map(slow, [*ONLINE, "sage", "iql", "dql", "idql"]))
def test_training_is_invariant_to_interrupts_logging_and_evaluation(config, tmp_path, monkeypatch):
    baseline, interrupted, write = (
        tmp_path / "baseline",
        tmp_path / "interrupted",
        MetricsLogger.write_row,
    )
    scores = exjax.run(config | {"eval_every": 0}, baseline, False)["metrics"]

    frequent_logging = config | {
        "log_every": config["steps"] // 10,
        "eval_every": config["steps"] // 5,
    }
    with monkeypatch.context() as patch:
        patch.setattr(
            MetricsLogger,
            "write_row",
            lambda *row: (write(*row), signal.raise_signal(signal.SIGINT)),
        )
        for _ in range(6):
            with pytest.raises(KeyboardInterrupt):
                exjax.run(frequent_logging, interrupted, False)
    assert (
        scores.items()
        <= exjax.run(frequent_logging | {"save_seconds": 0}, interrupted, False)["metrics"].items()
    )
    assert_identical(
        *(
            load_loop_state(run, 0).replace(metric_accumulator=None)
            for run in (baseline, interrupted)
        )
    )
    steps = [row["step"] for row in RunDirectory(interrupted).read_rows()]
    assert steps == [config["steps"] * tenth // 10 for tenth in range(1, 11)]


@pytest.mark.slow
@mark_configs(*ONLINE, *OFFLINE)
def test_vmapped_seed_matches_single_seed_despite_nan_in_another(config, tmp_path, monkeypatch):
    exjax.run(config | {"seeds": 1}, tmp_path / "single", False)
    inject_nan_into_seed_0(monkeypatch)
    with pytest.raises(exjax.RunError, match="seed 0 failed"):
        exjax.run(config | {"seeds": (0, 1), "group_size": 2}, tmp_path / "mapped", False)
    summary = RunDirectory(tmp_path / "mapped").read_summary()
    assert (summary["seeds"], list(summary["failed"])) == ([1], ["0"])
    assert {len(scores) for scores in summary["metrics"].values()} == {1}

    # The first row with losses, since the learned policy's actions amplify rounding errors.
    expected, mapped = (
        next(
            row
            for row in RunDirectory(tmp_path / run).read_rows()
            if any("loss" in key for key in row)
        )
        for run in ("single", "mapped")
    )
    assert mapped == pytest.approx(expected, rel=0.01, abs=1e-3)


def inject_nan_into_seed_0(monkeypatch):
    def create_nan_state(group, device, index, first_state=ReplicaGroup._create_initial_state):
        state = first_state(group, device, index)
        if group.replicas[index].seed:
            return state
        nan_state = jax.tree.map(lambda x: x * np.nan if x.dtype == np.float32 else x, state.agent)
        return state.replace(agent=nan_state)

    monkeypatch.setattr(ReplicaGroup, "_create_initial_state", create_nan_state)


def compile_chunk(config, row_count, seeds):
    """Returns the agent, a compiled chunk, the state's init function and the buffer's shapes."""
    offline = "dataset" in config
    experiment = build_experiment(config if offline else config | {"capacity": row_count})
    loop, agent, spec = experiment.loop, experiment.agent, experiment.env.spec
    data = None
    if offline:
        data = jax.eval_shape(
            lambda: annotate_dataset(agent, Buffer.empty(spec, row_count, 1), spec)
        )

    def map_over_seeds(function, *axes):
        return function if seeds == 1 else jax.vmap(function, axes)

    def init(data):
        init_seeds = map_over_seeds(lambda seed: loop.init(agent, make_key(seed), data), 0)
        return init_seeds(0 if seeds == 1 else jnp.arange(seeds))

    shapes = jax.eval_shape(init, data)
    advance = jax.jit(
        map_over_seeds(loop.run_iterations, None, 0, None, None, None), donate_argnums=1
    )
    program = advance.lower(agent, shapes, 0, 1, data).compile()
    return agent, program, init, (data or shapes).buffer


@pytest.mark.parametrize("seeds", [1, 4])
@mark_configs("exdm", *map(slow, [*ONLINE[1:], "sage", "iql"]))
def test_chunk_does_not_copy_buffer(config, seeds):
    _, program, _, buffer = compile_chunk(config, 4_000_000, seeds)
    assert program.memory_analysis().temp_size_in_bytes < count_bytes(buffer) / 20


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 4])
@mark_configs("exdm", "tldr")
def test_step_time_is_independent_of_buffer_capacity(config, seeds):
    def measure_seconds(row_count):
        agent, program, init, _ = compile_chunk(config, row_count, seeds)
        state = jax.block_until_ready(program(agent, jax.jit(init)(None), 0, 100, None))
        start_time = time.process_time()
        jax.block_until_ready(program(agent, state, 100, 2100, None))
        return time.process_time() - start_time

    assert measure_seconds(10**6) < 3 * measure_seconds(10**4)
