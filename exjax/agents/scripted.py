"""Policies that need no training: uniform random actions, and maze2d's waypoint controller."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

from exjax.agents.base import Policy
from exjax.data.buffer import Buffer
from exjax.envs.base import Env
from exjax.envs.maze.maze2d import Maze2d
from exjax.errors import InputError
from exjax.settings import Count
from exjax.types import Array, Key, PyTree
from exjax.utils.tree_utils import select_tree


class UniformRandomPolicy(Policy):
    action_size: Count  # The dimension of an action.

    def act(
        self, state: None, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        return jax.random.uniform(key, (self.action_size,), minval=-1), carry


MOVES = np.array([[0, -1], [0, 1], [-1, 0], [1, 0]])  # In the order that breaks ties.
ARRIVAL_RADIUS, JITTER = 0.1, 0.2


class ShortestPathTable(NamedTuple):
    """The controller's state: the free cells, and the shortest paths between them."""

    cells: Array  # [cell, (x, y)]
    next_cell: Array  # [from, to]

    @classmethod
    def from_env(cls, env: Env) -> ShortestPathTable:
        if not isinstance(env, Maze2d):
            raise InputError("the waypoint controller drives only d4rl:maze2d-*")
        cells = np.argwhere(env.free)
        is_adjacent = np.all(
            cells[:, None, None] + MOVES[:, None] == cells, axis=-1
        )  # [from, move, to]
        path_lengths = csgraph.shortest_path(is_adjacent.any(1), unweighted=True)
        neighbors = is_adjacent.argmax(-1)
        best_move = np.where(
            is_adjacent.any(-1)[..., None], path_lengths[neighbors], np.inf
        ).argmin(1)
        next_cell = np.take_along_axis(neighbors, best_move, axis=1)
        np.fill_diagonal(next_cell, np.arange(len(cells)))
        return cls(jnp.float32(cells), jnp.int32(next_cell))


class WaypointCarry(NamedTuple):
    target: Array  # The index of the target cell.
    cell: Array  # The index of the waypoint's cell.
    waypoint: Array
    steps_left: Array


class WaypointController(Policy):
    timeout_steps: Count  # Steps after which an unreached target is resampled.

    def begin_episode(
        self, state: ShortestPathTable, buffer: Buffer | None, key: Key
    ) -> WaypointCarry:
        return WaypointCarry(jnp.int32(0), jnp.int32(0), jnp.zeros(2), jnp.int32(0))

    def act(
        self, state: ShortestPathTable, carry: WaypointCarry, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, WaypointCarry]:
        position, velocity = obs[:2], obs[2:]
        uniform = jax.random.uniform(key, (3,))

        def advance_waypoint(target: Array, cell: Array, steps_left: Array) -> WaypointCarry:
            cell = state.next_cell[cell, target]
            jitter = jnp.where(cell == target, 0.0, JITTER * uniform[:2])
            return WaypointCarry(target, cell, state.cells[cell] - jitter, steps_left)

        current_cell = jnp.abs(state.cells - position).sum(-1).argmin()
        new_target_carry = advance_waypoint(
            jnp.int32(uniform[2] * len(state.cells)), current_cell, jnp.int32(self.timeout_steps)
        )
        at_target = jnp.linalg.norm(position - state.cells[carry.target]) <= ARRIVAL_RADIUS
        at_waypoint = jnp.linalg.norm(position - carry.waypoint) < ARRIVAL_RADIUS
        carry = select_tree(
            at_waypoint, advance_waypoint(carry.target, carry.cell, carry.steps_left), carry
        )
        carry = select_tree(at_target | (carry.steps_left == 0), new_target_carry, carry)
        action = jnp.clip(10 * (carry.waypoint - position) - velocity, -1, 1)
        return action, carry._replace(steps_left=carry.steps_left - 1)
