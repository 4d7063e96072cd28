"""Times a Gymnasium step through exjax and through `SyncVectorEnv`, in interleaved rounds.

Run `python -m benchmarks.gymnasium_steps`. Both sides reset finished episodes.
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import numpy as np

import exjax
from exjax.training.devices import select_device
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import reduce_any_across_vmap

ENVIRONMENTS = "Pendulum-v1", "HalfCheetah-v5", "gymnasium_robotics:PointMaze_UMaze-v3"


@contextlib.contextmanager
def open_exjax_loop(name: str, actions: np.ndarray) -> Iterator[Callable[[], None]]:
    """Yields a function that applies the [time, environment, action_size] `actions`."""
    env, count = exjax.make_env(f"gymnasium:{name}"), actions.shape[1]

    def step(carry: Any, action: jax.Array) -> tuple[Any, None]:
        state, outcome = jax.vmap(env.step)(carry[0], action)
        done = outcome.terminated | outcome.truncated

        def reset_done() -> Any:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(make_key(0), state.seed)
            return jax.vmap(env.reset_if)(done, state, outcome.obs, keys)

        is_any_done = reduce_any_across_vmap(done)
        return jax.lax.cond(is_any_done, reset_done, lambda: (state, outcome.obs)), None

    run_steps = jax.jit(lambda carry: jax.lax.scan(step, carry, actions)[0], donate_argnums=0)
    with env.open_resources(), jax.default_device(select_device({})):
        carry = jax.jit(jax.vmap(env.reset))(jax.random.split(make_key(0), count))

        def run_round() -> None:
            nonlocal carry
            carry = jax.block_until_ready(run_steps(carry))

        yield run_round


@contextlib.contextmanager
def open_vector_loop(name: str, actions: np.ndarray) -> Iterator[Callable[[], None]]:
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(name)] * actions.shape[1])
    scaled_actions = actions * envs.single_action_space.high

    def run_round() -> None:
        for action in scaled_actions:
            envs.step(action)

    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield run_round


def measure_seconds(function: Callable[[], None]) -> tuple[float, float]:
    """Returns the process CPU time and the wall time of one call."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    function()
    return time.process_time() - cpu_start, time.perf_counter() - wall_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=ENVIRONMENTS)
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 10, 64])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=640, help="environment steps per round")
    arguments = parser.parse_args()
    print("µs per environment step, in the fastest round")
    print(
        "| Environment | Copies | exjax CPU | SyncVectorEnv CPU | exjax wall | SyncVectorEnv wall |"
    )
    for name in arguments.envs:
        action_size = exjax.make_env(f"gymnasium:{name}").spec.action_size
        for count in arguments.counts:
            shape = -(-arguments.steps // count), count, action_size
            actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
            with open_exjax_loop(name, actions) as ours, open_vector_loop(name, actions) as theirs:
                rounds = [
                    [measure_seconds(ours), measure_seconds(theirs)]
                    for _ in range(1 + arguments.rounds)
                ]
            # The first round compiles.
            micros = 1e6 * np.min(rounds[1:], axis=0).T.ravel() / (shape[0] * count)
            print(f"| {name} | {count} | {' | '.join(f'{x:.1f}' for x in micros)} |", flush=True)


if __name__ == "__main__":
    main()
