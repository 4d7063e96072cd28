"""Our SAC loop beside rejax's, with equal environment, networks, batch, buffer and update rate."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import rejax
from gymnax.environments.classic_control import Pendulum
from rejax.buffers import ReplayBuffer
from timing import Measurement, TrainingHarness, time_interleaved

from exjax.envs.base import Env, Outcome
from exjax.runs.config.experiment import build_experiment
from exjax.training.compiler_options import get_compiler_options
from exjax.types import Array, Key, Spec
from exjax.utils.backend import count_cores, is_cpu_backend

ENVS, CAPACITY, WARMUP, ITERATIONS = 8, 2**17, 2048, 50
WIDTHS, BATCH = (64, 256), 256


class PendulumEnv(Env):
    """The pendulum that rejax steps."""

    spec = Spec(obs_size=3, action_size=1, episode_length=200, terminates=False)
    pendulum = Pendulum()

    def reset(self, key: Key) -> tuple[Any, Array]:
        obs, state = self.pendulum.reset_env(key, self.pendulum.default_params)
        return _remove_weak_types(state), obs

    def step(self, state: Any, action: Array) -> tuple[Any, Outcome]:
        params = self.pendulum.default_params
        obs, state, reward, *_ = self.pendulum.step_env(None, state, 2 * action, params)
        return _remove_weak_types(state), Outcome(obs, reward, jnp.array(False))


def _remove_weak_types(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)


class WithReplacement(ReplayBuffer):
    """rejax draws without replacement, which ranks its whole buffer at every update."""

    def sample(self, num: int, rng: Key) -> Any:
        index = jax.random.randint(rng, (num,), 0, self.num_entries)
        return jax.tree.map(lambda column: column[index], self.data)


def make_rejax_call(width: int, seeds: int, with_replacement: bool) -> Callable[[], None]:
    algorithm = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(width, width),
        num_envs=ENVS,
        batch_size=BATCH,
        buffer_size=CAPACITY,
        fill_buffer=WARMUP,
    )

    def init(key: Key) -> Any:
        state = algorithm.init_state(key)
        buffer = (
            WithReplacement(**vars(state.replay_buffer))
            if with_replacement
            else state.replay_buffer
        )
        return _remove_weak_types(state.replace(replay_buffer=buffer))

    def run_iterations(state: Any, iterations: int) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    start = jax.jit(
        lambda: init(keys[0]) if seeds == 1 else jax.vmap(init)(keys),
        compiler_options=get_compiler_options(runs_once=True),
    )
    run = jax.jit(
        run_iterations if seeds == 1 else jax.vmap(run_iterations, (0, None)), donate_argnums=0
    )
    states = [run(start(), WARMUP // ENVS)]
    return lambda: states.append(jax.block_until_ready(run(states.pop(), ITERATIONS)))


def make_exjax_call(width: int, seeds: int) -> Callable[[], None]:
    """As `exjax run` places seeds: a core each on a CPU, and one array axis on an accelerator."""
    agent = {"name": "sac", "actor_width": width, "critic_width": width, "critic_norm": False}
    config = {
        "method": "finetune",
        "env": f"{__file__}:PendulumEnv",
        "steps": ENVS,
        "num_envs": ENVS,
    }
    config |= {"updates_per_step": 1 / ENVS, "warmup": WARMUP, "capacity": CAPACITY}
    config |= {"batch_size": BATCH, "n_step": 1, "reward": {"name": "random"}}
    experiment = build_experiment(config | {"agent": agent | {"actor_activation": "relu"}})
    if not is_cpu_backend():
        return functools.partial(TrainingHarness(experiment, seeds).run_iterations, ITERATIONS)
    workers = [
        [TrainingHarness(experiment, worker=worker) for _ in range(worker, seeds, count_cores())]
        for worker in range(min(seeds, count_cores()))
    ]
    pool = concurrent.futures.ThreadPoolExecutor(len(workers))
    return lambda: list(pool.map(lambda own: [t.run_iterations(ITERATIONS) for t in own], workers))


def run_benchmark() -> Iterator[Measurement]:
    for width, seeds in itertools.product(WIDTHS, (1, 4)):
        calls = {
            with_replacement: make_rejax_call(width, seeds, with_replacement)
            for with_replacement in (False, True)
        }
        own, rejax_own, with_replacement = time_interleaved(
            {"": make_exjax_call(width, seeds)} | calls, rounds=3
        ).values()
        description, note = (
            f"SAC {width} wide, seeds: {seeds}",
            f"{with_replacement / own:.2f}x with replacement",
        )
        yield Measurement(description, own / ITERATIONS, "rejax", rejax_own / ITERATIONS, note)
