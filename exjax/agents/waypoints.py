"""Shortest paths over replayed transitions, for goals that a greedy goal policy cannot reach.

A Euclidean embedding cannot represent every shortest-path metric, so the distance to a goal has
local minima behind obstacles. The edges of this graph are observed transitions, which do not cross
obstacles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from exjax.networks.layers import compute_safe_norm
from exjax.settings import Count, NonNegativeInt, Settings
from exjax.types import Array, Batch

MAX_DEGREE = 16  # A landmark keeps this many of its shortest edges.
MAX_CANDIDATE_COUNT = 8192  # Landmarks are selected from about this many states.


class TransitionMemory(struct.PyTreeNode):
    """A ring buffer of the latest training batches."""

    pairs: Array  # s and s', [slot, batch, 2, obs_size].
    batch_count: Array

    def add_batch(self, batch: Batch) -> TransitionMemory:
        slot = self.batch_count % len(self.pairs)
        pairs = self.pairs.at[slot].set(jnp.stack([batch.obs, batch.next_obs], 1))
        return TransitionMemory(pairs, self.batch_count + 1)

    def get_pairs(self) -> Array:
        """Returns [transition, 2, obs_size]. Written slots repeat in place of unwritten ones."""
        slots = jnp.arange(len(self.pairs)) % jnp.maximum(self.batch_count, 1)
        return self.pairs[slots].reshape(-1, *self.pairs.shape[2:])


class Route(NamedTuple):
    """For one goal, the waypoint to pursue from each landmark."""

    embeddings: Array  # Of the landmarks, [landmark, D].
    is_connected: Array  # Whether a path leads to the goal, [landmark].
    waypoints: Array  # [landmark, obs_size].

    def get_waypoint(self, embedding: Array) -> Array:
        """Returns the waypoint of the connected landmark that is nearest to `embedding`, [D]."""
        return self.waypoints[_find_nearest(self.embeddings, embedding, self.is_connected)]


class WaypointPlanner(Settings):
    landmark_count: NonNegativeInt = 0  # Nodes of the graph. 0 disables waypoints.
    transition_count: Count = 65_536  # Replayed transitions that the graph is built from.
    lookahead: Count = 4  # Edges between the nearest landmark and the waypoint.
    #: Steps without a new minimum of the goal distance, after which an episode follows waypoints.
    stall_timeout: NonNegativeInt = 10

    def init(self, batch_size: int, obs_size: int) -> TransitionMemory | None:
        if not self.landmark_count:
            return None
        slot_count = -(-self.transition_count // batch_size)
        return TransitionMemory(jnp.zeros((slot_count, batch_size, 2, obs_size)), jnp.int32(0))

    def plan_route(
        self, memory: TransitionMemory, embed: Callable[[Array], Array], goal: Array
    ) -> Route:
        """Returns the route to `goal`. `embed` maps [..., obs_size] to [..., D]."""
        pairs = memory.get_pairs()
        candidates = pairs[:: -(-len(pairs) // MAX_CANDIDATE_COUNT), 0]
        landmarks = candidates[select_farthest_points(embed(candidates), self.landmark_count)]
        embeddings = embed(landmarks)
        # Batches bound the memory of the [transition, 2, landmark] distances.
        edges = jax.lax.map(
            lambda pair: _assign_landmarks(embeddings, embed(pair)), pairs, batch_size=512
        )
        neighbors, lengths = build_adjacency_lists(embeddings, edges)
        target = _find_nearest(embeddings, embed(goal), jnp.isfinite(lengths).any(1))
        successors, costs = compute_shortest_paths(neighbors, lengths, target)
        indices = jax.lax.fori_loop(
            0, self.lookahead, lambda _, x: successors[x], jnp.arange(self.landmark_count)
        )
        waypoints = jnp.where((indices == target)[:, None], goal, landmarks[indices])
        return Route(embeddings, jnp.isfinite(costs), waypoints)


def select_farthest_points(points: Array, count: int) -> Array:
    """Returns `count` indices of `points` [point, d], each farthest from the previous ones."""

    def select_point(distances: Array, _: None) -> tuple[Array, Array]:
        index = distances.argmax()
        return jnp.minimum(distances, jnp.sum((points - points[index]) ** 2, -1)), index

    return jax.lax.scan(select_point, jnp.full(len(points), jnp.inf), length=count)[1]


def build_adjacency_lists(points: Array, edges: Array) -> tuple[Array, Array]:
    """Returns neighbor indices and edge lengths, both [node, degree]. Padding is infinitely long.

    Args:
        points: The nodes' coordinates, [node, d].
        edges: Pairs of node indices, [edge, 2]. They are undirected, and self-loops are ignored.
    """
    count = len(points)
    is_edge = jnp.zeros((count, count), bool).at[edges[:, 0], edges[:, 1]].set(True)
    is_edge = (is_edge | is_edge.T) & ~jnp.eye(count, dtype=bool)
    lengths = jnp.where(is_edge, compute_safe_norm(points[:, None] - points), jnp.inf)
    negated_lengths, neighbors = jax.lax.top_k(-lengths, min(MAX_DEGREE, count))
    return neighbors, -negated_lengths


def compute_shortest_paths(neighbors: Array, lengths: Array, target: Array) -> tuple[Array, Array]:
    """Returns each node's successor and path length to `target`, both [node], by Bellman-Ford.

    `target` is its own successor. A node with no path has an infinite length.
    """
    is_target = jnp.arange(len(neighbors)) == target

    def relax_edges(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        costs = jnp.fmin(carry[0], (lengths + carry[0][neighbors]).min(1))
        return costs, (costs < carry[0]).any()

    initial_carry = jnp.where(is_target, 0.0, jnp.inf), jnp.array(True)
    costs, _ = jax.lax.while_loop(lambda carry: carry[1], relax_edges, initial_carry)
    best = (lengths + costs[neighbors]).argmin(1)
    return jnp.where(is_target, target, neighbors[jnp.arange(len(best)), best]), costs


def _assign_landmarks(landmarks: Array, points: Array) -> Array:
    scores = jnp.sum(landmarks**2, -1) - 2 * jnp.matmul(points, landmarks.T, precision="highest")
    return scores.argmin(-1)


def _find_nearest(points: Array, query: Array, mask: Array) -> Array:
    return jnp.where(mask, jnp.sum((points - query) ** 2, -1), jnp.inf).argmin()
